//! A chat's images and documents, and the notes that stand in for those that the model cannot have.
//!
//! A client sends its whole history with every turn. So an error for a file in it would end the conversation for good.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use sconce_engine::Invalid;

use crate::{Conversation, Message, Part};

/// A file that has to be fetched.
#[derive(Clone)]
pub struct Attachment {
    pub url: Arc<str>,
    pub kind: AttachmentKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AttachmentKind {
    /// The request fails without it, since its sender can still mend it.
    NewImage,
    /// It is in the history, or in a tool's result.
    PastImage,
    Document,
}

/// An image's file or a document's text in UTF-8, or why there is none.
pub type Fetched = Result<Vec<u8>, String>;

/// What the model reads in place of something that it cannot have.
pub fn stand_in(what: &str, reason: impl Display) -> String {
    format!("[{what} is left out here: {reason:#}]")
}

fn leave_out(part: &mut Part, reason: impl Display) {
    let what = if matches!(part, Part::Document(_)) { "A document" } else { "An image" };
    *part = Part::Text(stand_in(what, reason));
}

impl Conversation {
    /// Each part that is a file, in order.
    fn files(&mut self) -> impl Iterator<Item = (&mut Part, Attachment)> {
        let earlier = &self.messages[..self.messages.len().saturating_sub(1)];
        let answered = earlier.iter().rposition(|message| message.role == "assistant").unwrap_or(0);
        self.messages.iter_mut().enumerate().flat_map(move |(index, message)| {
            let is_past = index < answered || message.role == "tool";
            message.parts.iter_mut().filter_map(move |part| {
                let (url, kind) = match &part {
                    Part::Text(_) => return None,
                    Part::Image(url) if is_past => (url.clone(), AttachmentKind::PastImage),
                    Part::Image(url) => (url.clone(), AttachmentKind::NewImage),
                    Part::Document(url) => (url.clone(), AttachmentKind::Document),
                };
                Some((part, Attachment { url, kind }))
            })
        })
    }

    /// Leaves out the oldest images beyond the `most` that a prompt may have, and returns the files that are left.
    pub(crate) fn attachments(&mut self, most: Option<usize>) -> Result<Vec<Attachment>, Invalid> {
        let count = self.messages.iter().flat_map(Message::images).count();
        let mut excess = count.saturating_sub(most.unwrap_or(0));
        if excess > 0 {
            tracing::info!("A chat has {count} image(s), and the model takes {}", most.unwrap_or(0));
        }
        for (part, Attachment { kind, .. }) in self.files() {
            match (kind, most) {
                _ if excess == 0 => break,
                (AttachmentKind::Document, _) | (AttachmentKind::NewImage, Some(_)) => continue,
                (_, None) => leave_out(part, "you cannot see images"),
                (_, Some(most)) => leave_out(part, format_args!("you are shown only the latest {most}")),
            }
            excess -= 1;
        }
        match most {
            Some(most) if excess > 0 => Err(too_many_images(most + excess, most)),
            _ => Ok(self.files().map(|(_, attachment)| attachment).collect()),
        }
    }
}

pub(crate) fn too_many_images(count: usize, most: usize) -> Invalid {
    Invalid::new("messages", format!("have {count} images, but --limit-mm-per-prompt allows at most {most}"))
}

/// A chat whose documents have become text, with the file of each of its images.
#[derive(Clone)]
pub(crate) struct Attached<'a> {
    pub chat: Conversation,
    pub images: Vec<&'a [u8]>,
}

impl<'a> Attached<'a> {
    /// `files` are those of its [attachments](Conversation::attachments).
    pub fn new(mut chat: Conversation, files: &'a [Fetched]) -> Self {
        let mut images = Vec::new();
        for ((part, Attachment { kind, .. }), file) in chat.files().zip(files) {
            match (file, kind) {
                (Err(problem), _) => leave_out(part, format_args!("it {problem}")),
                (Ok(text), AttachmentKind::Document) => {
                    *part = Part::Text(String::from_utf8_lossy(text).into())
                }
                (Ok(file), _) => images.push(&file[..]),
            }
        }
        Self { chat, images }
    }

    /// Leaves out the past images in which `inspect` finds a problem. Returns whether there were any.
    pub fn drop_broken_images<E>(
        &mut self,
        inspect: impl Fn(&[u8]) -> Result<Option<String>, E>,
    ) -> Result<bool, E> {
        let before = std::mem::take(&mut self.images);
        for ((part, Attachment { kind, .. }), &file) in self.chat.files().zip(&before) {
            match if kind == AttachmentKind::PastImage { inspect(file)? } else { None } {
                Some(problem) => leave_out(part, format_args!("it {problem}")),
                None => self.images.push(file),
            }
        }
        Ok(self.images.len() < before.len())
    }

    pub fn drop_messages(&mut self, range: Range<usize>) {
        let before = |end: usize| self.chat.messages[..end].iter().flat_map(Message::images).count();
        self.images.drain(before(range.start)..before(range.end));
        self.chat.messages.drain(range);
    }
}
