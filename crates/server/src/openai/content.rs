//! The content of a chat's message: text, images, videos and documents.

use std::sync::Arc;

use sconce_chat::{Part, stand_in};
use sconce_engine::Invalid;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::unsupported;

pub const DOCUMENT_END: &str = "\n</document>\n";

pub fn document_start(title: Option<&str>) -> String {
    title.map_or("<document>\n".into(), |title| format!("<document title={title:?}>\n"))
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of content parts")]
pub enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum ContentPart {
    Text(String),
    Typed(Box<TypedPart>),
}

#[derive(Deserialize, ToSchema)]
pub struct TypedPart {
    r#type: String,
    text: Option<String>,
    refusal: Option<String>,
    image_url: Option<MediaUrl>,
    video_url: Option<MediaUrl>,
    file: Option<File>,
    /// An `input_file` has these itself.
    #[serde(flatten)]
    own_file: File,
}

/// `data:`, `http:`, `https:` or `file:`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum MediaUrl {
    Bare(String),
    Wrapped { url: String },
}

impl MediaUrl {
    fn part(self, of: fn(Arc<str>) -> Part) -> Vec<Part> {
        let (Self::Bare(url) | Self::Wrapped { url }) = self;
        vec![of(url.into())]
    }
}

/// A PDF, or text.
#[derive(Deserialize, ToSchema)]
struct File {
    /// Base64, bare or as a `data:` URL.
    file_data: Option<String>,
    file_url: Option<String>,
    file_id: Option<String>,
    filename: Option<String>,
}

impl Content {
    /// If the message `is_past`, its sender can no longer change it, and a note stands in for what is not supported.
    pub fn convert(self, is_past: bool) -> Result<Vec<Part>, Invalid> {
        let listed = match self {
            Self::Text(text) => return Ok(vec![Part::Text(text)]),
            Self::Parts(listed) => listed,
        };
        let mut parts = Vec::new();
        for part in listed {
            match part {
                ContentPart::Text(text) => parts.push(Part::Text(text)),
                ContentPart::Typed(typed) => parts.extend(typed.convert(is_past)?),
            }
        }
        Ok(parts)
    }
}

impl TypedPart {
    fn convert(self, is_past: bool) -> Result<Vec<Part>, Invalid> {
        let kind = self.r#type;
        let unsupported = |what: String| match is_past {
            true => Ok(vec![Part::Text(stand_in("Something", format_args!("it is {what}")))]),
            false => Err(unsupported("messages", &what)),
        };
        let text = |text| vec![Part::Text(text)];
        let (parts, field) = match (kind.as_str(), self.image_url) {
            ("text" | "input_text" | "output_text", _) => (self.text.map(text), "text"),
            ("refusal", _) => (self.refusal.map(text), "refusal"),
            ("input_image", None) if self.own_file.file_id.is_some() => {
                return unsupported("an image by its file_id".into());
            }
            ("image_url" | "input_image", url) => (url.map(|url| url.part(Part::Image)), "image_url"),
            ("video_url" | "input_video", _) => {
                (self.video_url.map(|url| url.part(Part::Video)), "video_url")
            }
            ("file" | "input_file", _) => (self.file.unwrap_or(self.own_file).convert(), "file_data"),
            _ => return unsupported(format!("a content part of type {kind:?}")),
        };
        parts.ok_or_else(|| {
            Invalid::new("messages", format!("has a content part of type {kind:?} without its {field}"))
        })
    }
}

impl File {
    fn convert(self) -> Option<Vec<Part>> {
        let inline = self
            .file_data
            .map(|data| if data.starts_with("data:") { data } else { format!("data:;base64,{data}") });
        let body = match inline.or(self.file_url) {
            Some(url) => Part::Document(url.into()),
            None => self
                .file_id
                .map(|_| Part::Text(stand_in("A document", "it is stored with another provider")))?,
        };
        Some(vec![Part::Text(document_start(self.filename.as_deref())), body, DOCUMENT_END.into()])
    }
}
