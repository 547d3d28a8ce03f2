//! Text to tokens and back.
//!
//! Every dialect of the server turns its wire type into one [`TextRequest`]. [`Frontend::prepare`] renders and
//! tokenizes it and compiles its grammar, and [`Frontend::generate`] returns the [`Delta`]s of one incremental
//! pipeline. A whole reply is that same stream with one delta for each choice, so the two cannot differ.

mod attachments;
mod beams;
mod conversation;
mod defaults;
mod frontend;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod grammar;
mod images;
mod output;
mod parsers;
mod plan;
pub mod pooling;
mod prompts;
mod reasoning;
mod request;
mod schema;
mod template;
#[cfg(test)]
mod testing;
mod tokenizer;
mod tools;
mod truncation;

pub use attachments::{Attachment, Fetched, File, Modality, stand_in};
pub use beams::BeamSearch;
pub use conversation::{Conversation, Message, Part, ToolCall};
pub use defaults::Defaults;
pub use frontend::Frontend;
pub use grammar::{Format, JsonStyle, Structure};
pub use images::{Clip, ImageRules, PixelBounds, Processor, Sizing, VideoSettings};
pub use output::{
    Candidate, ChoiceRecord, Delta, End, Generation, Logprob, OutputRules, Pace, Recorder, StopReason, Usage,
};
pub use parsers::Parsers;
pub use plan::Guidance;
pub use pooling::Pooler;
pub use reasoning::ReasoningFormat;
pub use request::{Input, Prepared, Prompt, Rendered, TextRequest};
pub use template::{ChatTemplate, ContentFormat, EFFORTS, TemplateSettings};
pub use tokenizer::{Tokenizer, TokenizerConfig};
pub use tools::{CallDelta, StrictLevel, ToolChoice, ToolFormat, ToolUse, as_function};
pub use truncation::Truncation;
