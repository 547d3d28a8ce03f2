//! A chat's images, videos and documents, and the notes that stand in for those that the model cannot have.
//!
//! A client sends its whole history with every turn. So an error for a file in it would end the conversation for good.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use sconce_engine::Invalid;

use crate::{Clip, Conversation, ImageRules, Message, Part, VideoSettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Modality {
    Image,
    Video,
    Document,
}

impl Modality {
    pub(crate) fn noun(self) -> &'static str {
        ["image", "video", "document"][self as usize]
    }

    /// The error for a file that cannot be used. `index` counts the request's files of this modality from 0.
    pub fn refused(self, index: usize, problem: impl Display) -> Invalid {
        Invalid::worded("messages", format!("{self:?} {} {problem:#}", index + 1))
    }

    /// How many files of this modality a prompt may have. `None` if the model takes none.
    fn limit(self, rules: Option<ImageRules>) -> Option<usize> {
        let most = if self == Self::Image { rules?.images_per_prompt } else { rules?.videos_per_prompt };
        Some(most).filter(|&most| most > 0)
    }

    /// Refuses more files than the limit. It is only for files that their sender can still leave out.
    pub(crate) fn check_count(self, count: usize, rules: Option<ImageRules>) -> Result<(), Invalid> {
        let noun = self.noun();
        let problem = match self.limit(rules) {
            None if count > 0 => format!(
                "have a part of type {noun}_url, but this model takes no {noun}s, or is served without them"
            ),
            Some(most) if count > most => {
                format!("have {count} {noun}s, but --limit-mm-per-prompt allows at most {most}")
            }
            _ => return Ok(()),
        };
        Err(Invalid::new("messages", problem))
    }
}

/// A file that has to be fetched.
#[derive(Clone)]
pub struct Attachment {
    pub url: Arc<str>,
    pub modality: Modality,
    /// The request fails without this file, since its sender can still mend it. A document, and a file in the history
    /// or in a tool's result, gets a note in its place instead.
    pub is_required: bool,
    pub video: VideoSettings,
}

pub enum File {
    /// An image's file, or a document's text in UTF-8.
    Bytes(Vec<u8>),
    Video(Clip),
}

impl File {
    pub(crate) fn bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    pub(crate) fn clip(&self) -> Option<&Clip> {
        if let Self::Video(clip) = self { Some(clip) } else { None }
    }

    /// The bytes of memory that the file takes.
    pub fn capacity(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.capacity(),
            Self::Video(clip) => clip.frames() * clip.frame_bytes(),
        }
    }
}

/// A file, or why it could not be fetched.
pub type Fetched = Result<File, String>;

/// What the model reads in place of something that it cannot have.
pub fn stand_in(what: &str, reason: impl Display) -> String {
    format!("[{what} is left out here: {reason:#}]")
}

fn leave_out(part: &mut Part, modality: Modality, reason: impl Display) {
    *part = Part::Text(stand_in(["An image", "A video", "A document"][modality as usize], reason));
}

impl Conversation {
    /// Each part that is a file, in order.
    fn files(&mut self) -> impl Iterator<Item = (&mut Part, Attachment)> {
        let earlier = &self.messages[..self.messages.len().saturating_sub(1)];
        let answered = earlier.iter().rposition(|message| message.role == "assistant").unwrap_or(0);
        self.messages.iter_mut().enumerate().flat_map(move |(index, message)| {
            let is_past = index < answered || message.role == "tool";
            message.parts.iter_mut().filter_map(move |part| {
                let (modality, url) = part.file()?;
                let is_required = !is_past && modality != Modality::Document;
                let attachment =
                    Attachment { url: url.clone(), modality, is_required, video: VideoSettings::default() };
                Some((part, attachment))
            })
        })
    }

    /// Leaves out the oldest images and videos beyond those that a prompt may have, and returns the files that are left.
    pub(crate) fn attachments(&mut self, rules: Option<ImageRules>) -> Result<Vec<Attachment>, Invalid> {
        for modality in [Modality::Image, Modality::Video] {
            let (limit, noun) = (modality.limit(rules), modality.noun());
            let most = limit.unwrap_or(0);
            let mut count = self.files().filter(|(_, file)| file.modality == modality).count();
            if count > most {
                tracing::info!("A chat has {count} {noun}(s), and the model takes {most}");
            }
            // Agents attach screenshots unasked, so a model without vision gets a note even for a new image.
            let may_drop_required = limit.is_none() && modality == Modality::Image;
            for (part, file) in self.files().filter(|(_, file)| file.modality == modality) {
                if count <= most {
                    break;
                }
                if file.is_required && !may_drop_required {
                    continue;
                }
                match limit {
                    None => leave_out(part, modality, format_args!("you cannot see {noun}s")),
                    Some(_) => {
                        leave_out(part, modality, format_args!("you are shown only the latest {most}"))
                    }
                }
                count -= 1;
            }
            modality.check_count(count, rules)?;
        }
        let video = rules.and_then(|rules| rules.processor.videos).unwrap_or_default();
        Ok(self.files().map(|(_, attachment)| Attachment { video, ..attachment }).collect())
    }
}

/// A chat whose documents have become text, with each of its images and videos.
#[derive(Clone)]
pub(crate) struct Attached<'a> {
    pub chat: Conversation,
    pub media: Vec<&'a File>,
}

impl<'a> Attached<'a> {
    /// `files` are the chat's [attachments](Conversation::attachments), in their order.
    pub fn new(mut chat: Conversation, files: &'a [Fetched]) -> Self {
        let mut media = Vec::new();
        for ((part, Attachment { modality, .. }), file) in chat.files().zip(files) {
            match (file, modality) {
                (Err(problem), _) => leave_out(part, modality, format_args!("it {problem}")),
                (Ok(File::Bytes(text)), Modality::Document) => {
                    *part = Part::Text(String::from_utf8_lossy(text).into())
                }
                (Ok(file), _) => media.push(file),
            }
        }
        Self { chat, media }
    }

    /// Leaves out the past images in which `inspect` finds a problem. Returns whether there were any.
    pub fn drop_broken_images<E>(
        &mut self,
        inspect: impl Fn(&[u8]) -> Result<Option<String>, E>,
    ) -> Result<bool, E> {
        let before = std::mem::take(&mut self.media);
        for ((part, Attachment { is_required, .. }), &file) in self.chat.files().zip(&before) {
            match file.bytes().filter(|_| !is_required).map(&inspect).transpose()?.flatten() {
                Some(problem) => leave_out(part, Modality::Image, format_args!("it {problem}")),
                None => self.media.push(file),
            }
        }
        Ok(self.media.len() < before.len())
    }

    pub fn drop_messages(&mut self, range: Range<usize>) {
        let before = |end: usize| self.chat.messages[..end].iter().flat_map(Message::media).count();
        self.media.drain(before(range.start)..before(range.end));
        self.chat.messages.drain(range);
    }
}
