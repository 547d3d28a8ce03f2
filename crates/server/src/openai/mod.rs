//! OpenAI's dialects, with vLLM's extensions. Responses and Anthropic's Messages are translated to its chat.

pub mod batch;
pub mod chat;
pub mod completions;
pub mod content;
pub mod logprobs;
pub mod messages;
pub mod models;
pub mod options;
pub mod reply;
pub mod responses;
pub mod structure;
pub mod tool_calls;
pub mod tools;
