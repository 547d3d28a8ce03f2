//! What this crate's tests share: real templates, a small tokenizer, and random text.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::parsers::TAGS;
use crate::reasoning::Splitter;
use crate::reasoning::harmony::{ANALYSIS, Channels};
use crate::tools::gemma::GEMMA4;
use crate::{ChatTemplate, Conversation, Delta, Message, TemplateSettings, Tokenizer, ToolCall, ToolFormat};

pub const RELEASES: [(&str, ToolFormat); 11] = [
    ("Qwen2.5-7B-Instruct", ToolFormat::Hermes),
    ("Qwen3-8B", ToolFormat::Hermes),
    ("Qwen3.5-27B", ToolFormat::QwenXml),
    ("Qwen3.8-27B", ToolFormat::QwenXml),
    ("functiongemma-270m-it", ToolFormat::FunctionGemma),
    ("Llama-3.2-3B-Instruct", ToolFormat::LlamaJson),
    ("gemma-4-31B-it", ToolFormat::Gemma4),
    ("gpt-oss-20b", ToolFormat::Harmony),
    ("Mistral-Nemo-Instruct-2407", ToolFormat::Mistral),
    ("Ministral-3-14B-Reasoning-2512", ToolFormat::Mistral),
    ("pythonic", ToolFormat::Pythonic),
];

pub fn template(source: &str) -> ChatTemplate {
    ChatTemplate::new(TemplateSettings { source: Some(source.into()), ..TemplateSettings::default() })
}

/// The chat template of a released model.
pub fn release(name: &str) -> ChatTemplate {
    let path = format!("{}/../../tests/templates/{name}.jinja", env!("CARGO_MANIFEST_DIR"));
    let source = Some(std::fs::read_to_string(path).unwrap());
    let tokenizer_config = Map::from_iter([("eos_token".to_owned(), "</s>".into())]);
    ChatTemplate::new(TemplateSettings { source, tokenizer_config, ..TemplateSettings::default() })
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({ "type": "function", "function": { "name": name, "description": "", "parameters": parameters } })
}

/// What a model that follows its template writes for this text and these calls, after any reasoning.
pub fn written(template: &ChatTemplate, text: &str, calls: &[(String, Value)]) -> String {
    let call = |(name, arguments): &(String, Value)| ToolCall {
        id: None,
        name: name.clone(),
        arguments: arguments.as_object().unwrap().clone(),
    };
    let mut conversation = Conversation {
        messages: vec![Message::new("user", "Go.")],
        variables: Map::from_iter([("enable_thinking".to_owned(), false.into())]),
        add_generation_prompt: true,
        ..Conversation::default()
    };
    let prompt = template.render(&conversation).unwrap();
    conversation.add_generation_prompt = false;
    // Some templates have no text before a call, though their models may write it.
    let is_dropped = [GEMMA4.close, ANALYSIS, "[TOOL_CALLS][\""].iter().any(|mark| template.mentions(mark));
    let (dropped, text) = if is_dropped { (text, "") } else { ("", text) };
    conversation
        .messages
        .push(Message { tool_calls: calls.iter().map(call).collect(), ..Message::new("assistant", text) });
    let whole = template.render(&conversation).unwrap();
    let answer = whole.strip_prefix(prompt.trim_end_matches("<|channel>thought\n<channel|>")).unwrap();
    let ends =
        ["<|im_end|>\n", "<start_function_response>", "<|eot_id|>", "<|tool_response>", "<|call|>", "</s>"];
    let answer = ends.iter().find_map(|end| answer.strip_suffix(end)).unwrap();
    match template.mentions(ANALYSIS) {
        true => dropped.to_owned() + &Channels::new(false).push(answer, &mut String::new()),
        false => dropped.to_owned() + answer,
    }
}

/// The names and arguments of a whole choice's calls.
pub fn calls_of(delta: &Delta) -> Vec<(String, Value)> {
    let parsed = |text| serde_json::from_str(text).unwrap_or_else(|error| panic!("{error} in {text}"));
    delta.calls.iter().map(|call| (call.name.clone().unwrap(), parsed(&call.arguments))).collect()
}

/// Adds a streamed part to those before it, as a client does.
pub fn join(whole: &mut Delta, part: Delta) {
    whole.reasoning += &part.reasoning;
    whole.text += &part.text;
    for call in part.calls {
        assert_eq!(call.index + 1, whole.calls.len() + usize::from(call.name.is_some()));
        match whole.calls.get_mut(call.index) {
            Some(begun) => begun.arguments += &call.arguments,
            None => whole.calls.push(call),
        }
    }
    whole.token_ids.extend(part.token_ids);
    (whole.end, whole.unanswered) = (part.end, part.unanswered);
}

pub fn jumble(rng: &mut Rng, pieces: &[&str], most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

pub fn chunks<'a>(rng: &mut Rng, mut text: &'a str) -> Vec<&'a str> {
    let (mut chunks, longest) = (Vec::new(), [1, 4, 30][rng.usize(..3)]);
    while !text.is_empty() {
        let chunk;
        (chunk, text) = text.split_at(text.ceil_char_boundary(rng.usize(1..=longest)));
        chunks.push(chunk);
    }
    chunks
}

/// How a tokenizer has the tags of reasoning and calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tags {
    Spelled,
    Added,
    Special,
}

impl Tags {
    pub const ALL: [Self; 3] = [Self::Spelled, Self::Added, Self::Special];
}

/// Tokens that reach across the ends of tags and of JSON's tokens.
const PIECES: [&str; 16] = [
    ">Ċ", ">ĊĊ", ">{", ">ĊĊ{", "ĊĊ", "ĊĊĊ", "Ċ{", "Ċ</", "</", "think", "k>", "\":", "\",", "\"}", "ĠĠ",
    "null",
];
/// The first EOS is a special token, and the second only an added one, as FunctionGemma's is.
pub const EOS: [u32; 2] = [272, 273];
pub const PADDING: u32 = 274;
/// The model's size, which has rows that no token uses.
pub const VOCAB_SIZE: usize = 305;

/// A byte-level tokenizer without merges, whose ids below 256 are the bytes.
pub fn tokenizer(tags: Tags) -> Arc<Tokenizer> {
    let mut stand_ins = '\u{100}'..;
    let bytes = (0..=255u8).map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte).to_string(),
        _ => stand_ins.next().unwrap().to_string(),
    });
    let vocab: Map<String, Value> =
        bytes.chain(PIECES.map(String::from)).zip((0..).map(Value::from)).collect();
    let own = [("<|eos|>", true), ("<|over|>", false), ("<|pad|>", true)].into_iter();
    let added =
        own.chain(TAGS.map(|tag| (tag, tags == Tags::Special)).into_iter().filter(|_| tags != Tags::Spelled));
    let added = added.zip(EOS[0]..).map(|((content, special), id)| {
        json!({
            "id": id, "content": content, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let file = json!({
        "added_tokens": added.collect::<Value>(), "pre_tokenizer": byte_level, "decoder": byte_level,
        "model": { "type": "BPE", "vocab": vocab, "merges": [] },
    });
    Arc::new(Tokenizer::new(&file.to_string()).unwrap())
}
