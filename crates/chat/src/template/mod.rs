//! Renders a conversation as transformers' `apply_chat_template` does.

mod builtins;
mod effort;
mod jinja;
mod json;
mod methods;
mod operators;
mod python;
mod repair;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use sconce_engine::Invalid;
use serde_json::{Map, Value, json};

pub use self::effort::EFFORTS;
use self::jinja::Jinja;
use self::python::is_space;
use self::repair::{OMISSIONS, REPAIRS, Repair};
use crate::reasoning::harmony;
use crate::tokenizer::named_tokens;
use crate::{Conversation, Message, Part, as_function};

/// Marks where an open message ends. Its space shows whether the template trims.
const OPEN_END: &str = "SCONCE_OPEN_END ";

/// The text with which a template is tried. A template that prints a list of parts escapes its control character,
/// which gives it away.
const PROBE: &str = "\u{1}probe";

/// How a message's content reaches the template.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentFormat {
    /// One string, with parts joined by line feeds.
    Text,
    /// A list of parts.
    Parts,
    /// A string, unless there are several parts.
    Either,
}

#[derive(Clone, Default)]
pub struct TemplateSettings {
    /// The contents of `tokenizer_config.json`, which has the special tokens and perhaps the template.
    pub tokenizer_config: Map<String, Value>,
    /// Replaces the config's template.
    pub source: Option<String>,
    /// `None` finds out by trying the template.
    pub content_format: Option<ContentFormat>,
    pub variables: Map<String, Value>,
}

struct Template {
    jinja: Jinja,
    format: ContentFormat,
    source: String,
    knows_developer: bool,
    /// The template takes a list of parts in a system message too.
    lists_instructions: bool,
    /// The repairs that every chat needs, since the template would silently drop something without them.
    repairs: Vec<Repair>,
}

pub struct ChatTemplate {
    /// The model's template, or why there is none.
    default: Result<Template, String>,
    for_tools: Option<Template>,
    content_format: Option<ContentFormat>,
    variables: Map<String, Value>,
    eos_token: Option<String>,
    /// The effort that the template gets for each of [`EFFORTS`]. It is found when a request first needs it.
    efforts: OnceLock<[&'static str; 7]>,
}

impl ChatTemplate {
    /// A model without a usable template can still complete text, so that is no error: see [`Self::problem`].
    pub fn new(settings: TemplateSettings) -> Self {
        let TemplateSettings { tokenizer_config: config, source, content_format, .. } = &settings;
        let special_tokens = named_tokens(config).map(|(name, text, _)| (name.to_owned(), Value::from(text)));
        let mut variables: Map<String, Value> = special_tokens.collect();
        let eos_token = variables.get("eos_token").and_then(Value::as_str).map(str::to_owned);
        variables.extend(settings.variables.clone());

        // The config has one template, or a list of named ones.
        let configured = config.get("chat_template").filter(|_| source.is_none());
        let named = |name: &str| {
            configured?.as_array()?.iter().find(|entry| entry["name"] == name)?["template"].as_str()
        };
        let compile = |source: &str| Template::new(source, *content_format, &variables);
        let default = source.as_deref().or(configured.and_then(Value::as_str)).or(named("default"));
        let default = default
            .context("the model has no chat template. Pass one with --chat-template, or use /v1/completions");
        let (default, for_tools) =
            match (default.and_then(compile), named("tool_use").map(compile).transpose()) {
                (Ok(default), Ok(for_tools)) => (Ok(default), for_tools),
                (Err(error), _) | (_, Err(error)) => (Err(format!("{error:#}")), None),
            };
        Self {
            default,
            for_tools,
            content_format: *content_format,
            variables,
            eos_token,
            efforts: OnceLock::new(),
        }
    }

    /// Why chats cannot be rendered, if they cannot.
    pub fn problem(&self) -> Option<&str> {
        self.default.as_ref().err().map(String::as_str)
    }

    pub fn mentions(&self, text: &str) -> bool {
        self.default.as_ref().is_ok_and(|template| template.source.contains(text))
    }

    pub fn eos_token(&self) -> Option<&str> {
        self.eos_token.as_deref()
    }

    pub fn render(&self, conversation: &Conversation) -> Result<String, Invalid> {
        let unrenderable =
            |problem: String| Invalid::new("messages", format!("cannot be rendered: {problem}"));
        if conversation.messages.is_empty() {
            return Err(Invalid::new("messages", "must not be empty"));
        }
        if conversation.continue_final_message && conversation.add_generation_prompt {
            return Err(Invalid::new(
                "continue_final_message",
                "and add_generation_prompt cannot both be true",
            ));
        }
        let own = conversation
            .template
            .as_deref()
            .map(|source| Template::new(source, self.content_format, &self.variables));
        let own = own
            .transpose()
            .map_err(|error| Invalid::new("chat_template", format!("is unusable: {error:#}")))?;
        let template = match own.as_ref().or(self.for_tools.as_ref().filter(|_| conversation.tools.is_some()))
        {
            Some(template) => template,
            None => self.default.as_ref().map_err(|problem| unrenderable(problem.clone()))?,
        };
        let mut chat = Cow::Borrowed(conversation);
        for repair in &template.repairs {
            repair(&mut chat.to_mut().messages);
        }
        template.render(&chat, &self.variables).or_else(|error| {
            let mut chat = chat.into_owned();
            let rendered = REPAIRS.iter().find_map(|repair| {
                repair(&mut chat.messages).then(|| template.render(&chat, &self.variables).ok())?
            });
            rendered.ok_or_else(|| unrenderable(format!("{error:#}")))
        })
    }

    /// The effort that the template knows and that is nearest to this one of [`EFFORTS`].
    pub fn nearest_effort<'a>(&self, effort: &'a str) -> &'a str {
        let (Ok(template), Some(level)) = (&self.default, EFFORTS.iter().position(|&name| name == effort))
        else {
            return effort;
        };
        if self.mentions(harmony::ANALYSIS) {
            return effort::OF_HARMONY[level];
        }
        let render = |effort: &str| {
            let variables =
                [("reasoning_effort", effort.into()), ("enable_thinking", (effort != "none").into())];
            let chat = Conversation {
                messages: vec![Message::new("user", ".")],
                variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
                add_generation_prompt: true,
                ..Conversation::default()
            };
            template.render(&chat, &self.variables).ok()
        };
        self.efforts.get_or_init(|| effort::nearest_known(&template.source, render))[level]
    }

    /// A variable as the template would get it: the request's, or else the server's.
    pub(crate) fn variable<'a>(&'a self, conversation: &'a Conversation, name: &str) -> Option<&'a Value> {
        conversation.variables.get(name).or(self.variables.get(name))
    }
}

/// Whether a template's source has this word in quotes.
fn has_string_literal(source: &str, word: &str) -> bool {
    source.contains(&format!("'{word}'")) || source.contains(&format!("\"{word}\""))
}

impl Template {
    fn new(source: &str, format: Option<ContentFormat>, variables: &Map<String, Value>) -> Result<Self> {
        let jinja = Jinja::compile(source).context("the chat template does not compile")?;
        let knows_developer = has_string_literal(source, "developer");
        let mut template = Self {
            jinja,
            format: ContentFormat::Text,
            source: source.into(),
            knows_developer,
            lists_instructions: true,
            repairs: Vec::new(),
        };
        template.format = format.unwrap_or_else(|| template.find_format(variables));
        let render =
            |messages| template.render(&Conversation { messages, ..Conversation::default() }, variables).ok();
        let instructions = Message { parts: vec![PROBE.into(); 2], ..Message::new("system", "") };
        let listed = render(vec![instructions, Message::new("user", ".")]);
        let omitted = OMISSIONS
            .iter()
            .filter(|(probe, _)| render(probe(true)).is_some_and(|with| Some(with) == render(probe(false))));
        template.repairs = omitted.map(|&(_, repair)| repair).collect();
        template.lists_instructions = listed.is_none_or(|listed| !listed.contains("\\x01"));
        Ok(template)
    }

    /// Tries one message both ways. A template that expects strings fails on a list, drops it or prints it.
    fn find_format(&mut self, variables: &Map<String, Value>) -> ContentFormat {
        let message = Message { role: "user".into(), parts: vec![PROBE.into()], ..Message::default() };
        let conversation = Conversation { messages: vec![message], ..Conversation::default() };
        let [text, parts] = [ContentFormat::Text, ContentFormat::Parts].map(|format| {
            self.format = format;
            self.render(&conversation, variables).is_ok_and(|rendered| rendered.contains(PROBE))
        });
        match (text, parts) {
            (true, true) => ContentFormat::Either,
            (false, true) => ContentFormat::Parts,
            (_, false) => ContentFormat::Text,
        }
    }

    fn render(&self, conversation: &Conversation, defaults: &Map<String, Value>) -> Result<String> {
        let open = conversation.continue_final_message.then(|| conversation.messages.len() - 1);
        let messages = conversation
            .messages
            .iter()
            .enumerate()
            .map(|(index, message)| self.message(message, open == Some(index)));
        let mut variables = defaults.clone();
        variables.extend(conversation.variables.clone());
        variables.insert("messages".into(), messages.collect());
        variables.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        let tools = conversation.tools.as_ref().map(|tools| tools.iter().map(as_function).collect());
        for (name, list) in [("tools", tools), ("documents", conversation.documents.clone())] {
            let variable = variables.entry(name).or_insert(Value::Null);
            if let Some(list) = list {
                *variable = list.into();
            }
        }

        let rendered = self.jinja.render(&variables)?;
        let Some(open) = open else { return Ok(rendered) };
        let last_part = conversation.messages[open].parts.last().and_then(Part::text).unwrap_or_default();
        let end = rendered
            .rfind(OPEN_END.trim_end())
            .filter(|_| rendered.contains(last_part.trim_matches(is_space)));
        let end = end.context("the template drops or rewrites the message that is to be continued")?;
        let (kept, rest) = rendered.split_at(end);
        Ok(if rest.starts_with(OPEN_END) { kept } else { kept.trim_end_matches(is_space) }.to_owned())
    }

    fn message(&self, message: &Message, open: bool) -> Value {
        let listed = match self.format {
            _ if message.media().next().is_some() => true,
            ContentFormat::Text => false,
            ContentFormat::Parts => true,
            ContentFormat::Either if message.instructs() && !self.lists_instructions => false,
            // In a tool's message, templates take a list for several results.
            ContentFormat::Either => message.parts.len() > 1 && message.role != "tool",
        };
        let mut parts = if listed { message.parts.clone() } else { vec![Part::Text(message.text())] };
        match parts.last_mut() {
            _ if !open => {}
            Some(Part::Text(last)) => *last += OPEN_END,
            _ => parts.push(OPEN_END.into()),
        }
        let listed_part = |part: &Part| match part {
            Part::Text(text) => json!({ "type": "text", "text": text }),
            Part::Image(_) => json!({ "type": "image" }),
            Part::Video(_) => json!({ "type": "video" }),
            Part::Document(_) => json!({ "type": "document" }),
        };
        let content = if listed { parts.iter().map(listed_part).collect() } else { json!(parts[0].text()) };
        let role =
            if message.role == "developer" && !self.knows_developer { "system" } else { &message.role };

        let mut value = json!({ "role": role, "content": content });
        for (key, field) in [
            ("name", &message.name),
            ("tool_call_id", &message.tool_call_id),
            ("reasoning", &message.reasoning),
            ("reasoning_content", &message.reasoning),
            ("thinking", &message.reasoning),
        ] {
            if let Some(field) = field {
                value[key] = field.as_str().into();
            }
        }
        // Templates ask whether the key is there, so an empty list is left out.
        if !message.tool_calls.is_empty() {
            let calls = message.tool_calls.iter().map(|call| {
                let function = json!({ "name": call.name, "arguments": call.arguments });
                json!({ "id": call.id, "type": "function", "function": function })
            });
            value["tool_calls"] = calls.collect();
        }
        value
    }
}
