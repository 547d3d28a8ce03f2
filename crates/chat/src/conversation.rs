//! A chat, free of any dialect's wire format.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::{Modality, Processor};

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    /// The tools in OpenAI's form, which is the one that templates expect.
    pub tools: Option<Vec<Value>>,
    /// Further tools that may be called. The template does not list them, since a message defines them.
    pub unlisted_tools: Vec<Value>,
    pub documents: Option<Vec<Value>>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
    pub add_generation_prompt: bool,
    /// Leave the last message open.
    pub continue_final_message: bool,
    /// A template to use in place of the model's.
    pub template: Option<String>,
    /// The request's own settings for images and videos, in place of the server's.
    pub processor: Option<Processor>,
}

#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    /// An image's URL.
    Image(Arc<str>),
    Video(Arc<str>),
    /// A document's URL. Its text takes its place before the chat is rendered.
    Document(Arc<str>),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The modality and the URL of a part that is a file.
    pub(crate) fn file(&self) -> Option<(Modality, &Arc<str>)> {
        match self {
            Self::Text(_) => None,
            Self::Image(url) => Some((Modality::Image, url)),
            Self::Video(url) => Some((Modality::Video, url)),
            Self::Document(url) => Some((Modality::Document, url)),
        }
    }
}

impl From<&str> for Part {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: String,
    pub parts: Vec<Part>,
    pub name: Option<String>,
    pub reasoning: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub tool_call_id: Option<String>,
}

impl Message {
    pub fn new(role: &str, text: &str) -> Self {
        Self { role: role.into(), parts: vec![text.into()], ..Self::default() }
    }

    /// Whether this is a system or a developer message.
    pub fn instructs(&self) -> bool {
        ["system", "developer"].contains(&self.role.as_str())
    }

    pub fn text(&self) -> String {
        self.parts.iter().filter_map(Part::text).collect::<Vec<_>>().join("\n")
    }

    /// The modality and the URL of each of the message's images and videos.
    pub(crate) fn media(&self) -> impl Iterator<Item = (Modality, &Arc<str>)> {
        self.parts.iter().filter_map(Part::file).filter(|(modality, _)| *modality != Modality::Document)
    }
}

#[derive(Clone, Debug, Default)]
pub struct ToolCall {
    pub id: Option<String>,
    pub name: String,
    pub arguments: Map<String, Value>,
}

impl ToolCall {
    /// The arguments that this JSON text stands for. Text that is no object is kept, so that the model can see what
    /// has gone wrong.
    pub fn parse_arguments(text: &str) -> Map<String, Value> {
        match serde_json::from_str::<Option<_>>(text) {
            Ok(arguments) => arguments.unwrap_or_default(),
            Err(_) if text.trim().is_empty() => Map::new(),
            Err(_) => Map::from_iter([("invalid_json".into(), text.into())]),
        }
    }

    /// The arguments of a custom tool's call.
    pub fn custom_arguments(input: String) -> Map<String, Value> {
        Map::from_iter([(crate::tools::custom::PARAMETER.into(), input.into())])
    }
}
