//! Text to tokens and back.
//!
//! Every dialect of the server turns its wire type into one [`TextRequest`]. [`Frontend::prepare`] renders and
//! tokenizes it, and [`Frontend::generate`] returns the [`Delta`]s of one incremental pipeline. A whole reply is
//! that same stream with one delta for each choice, so the two cannot differ.

mod conversation;
mod defaults;
mod frontend;
mod output;
mod template;
mod tokenizer;

pub use conversation::{Conversation, Message, ToolCall};
pub use defaults::Defaults;
pub use frontend::{Frontend, Input, Prepared, Prompt, TextRequest, Truncation};
pub use output::{
    Candidate, ChoiceRecord, Delta, End, Generation, Logprob, OutputRules, Pace, Recorder, StopReason, Usage,
};
pub use template::{ChatTemplate, ContentFormat, TemplateSettings};
pub use tokenizer::Tokenizer;
