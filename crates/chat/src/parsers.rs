//! The formats in which a model writes tool calls and reasoning, and how they are detected from its chat template.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::reasoning::harmony::{self, Channels};
use crate::reasoning::{self, ReasoningFormat, Splitter};
use crate::tools::{CallParser, Offer, ToolFormat, gemma, hermes, llama_json, mistral};
use crate::{
    ChatTemplate, Conversation, Delta, JsonStyle, Message, StrictLevel, ToolCall, ToolChoice, ToolUse,
};

/// The tags of reasoning and of calls. They count as text even where a tokenizer has them as special tokens.
pub(crate) const TAGS: [&str; 23] = [
    reasoning::THINK.open,
    reasoning::THINK.close,
    hermes::OPEN,
    hermes::CLOSE,
    gemma::FUNCTION_GEMMA.open,
    gemma::FUNCTION_GEMMA.close,
    gemma::FUNCTION_GEMMA.quote,
    llama_json::TAG,
    reasoning::GEMMA4.open,
    reasoning::GEMMA4.close,
    gemma::GEMMA4.open,
    gemma::GEMMA4.close,
    gemma::GEMMA4.quote,
    reasoning::MISTRAL.open,
    reasoning::MISTRAL.close,
    mistral::OPEN,
    mistral::ID,
    mistral::ARGUMENTS,
    harmony::START,
    harmony::CHANNEL,
    harmony::CONSTRAIN,
    harmony::MESSAGE,
    harmony::END,
];

#[derive(Clone, Debug, Default)]
pub struct Parsers {
    pub tools: Option<ToolFormat>,
    /// The model may only call tools when it is told to.
    pub refuse_auto_choice: bool,
    pub strict_level: StrictLevel,
    pub reasoning: Option<ReasoningFormat>,
    /// A structure governs the reasoning as well as the answer.
    pub constrain_reasoning: bool,
    /// The layout of constrained JSON, unless a request sets its own.
    pub json_style: JsonStyle,
}

impl ToolFormat {
    /// Renders a call with the template, and finds the format whose parser reads it back.
    pub fn of_template(template: &ChatTemplate) -> Option<Self> {
        const QUESTION: &str = "What does the probe find?";
        let schema =
            json!({ "type": "object", "properties": { "depth": { "type": "integer", "description": "" } } });
        let function = json!({ "name": "probe", "description": "Probes", "parameters": schema });
        let tools = vec![json!({ "type": "function", "function": function })];
        let arguments = Map::from_iter([("depth".to_owned(), Value::from(7))]);
        let call =
            ToolCall { id: Some("probecall".into()), name: "probe".into(), arguments: arguments.clone() };
        let answer = Message { tool_calls: vec![call], ..Message::new("assistant", "") };
        let messages = vec![Message::new("user", QUESTION), answer];
        let rendered = template.render(&Conversation {
            messages,
            tools: Some(tools.clone()),
            ..Conversation::default()
        });
        let rendered = rendered.ok()?;
        let (_, answer) = rendered.rsplit_once(QUESTION)?;

        Self::ALL.into_iter().find(|&format| {
            let usage = ToolUse { choice: ToolChoice::Auto, parallel: true };
            let (mut parser, mut delta) =
                (CallParser::new(Arc::new(Offer::new(format, &tools, &usage, false))), Delta::default());
            match format {
                Self::Harmony => {
                    parser.push(&Channels::new(false).push(answer, &mut String::new()), &mut delta)
                }
                _ => parser.push(answer, &mut delta),
            }
            // Llama's parser needs no tag, so it finds the JSON in other formats too. Only Llama calls the arguments
            // `parameters`.
            let is_own = format != Self::LlamaJson || answer.contains("\"parameters\"");
            is_own
                && parser.finish(false, &mut delta)
                && matches!(&delta.calls[..], [call] if call.name.as_deref() == Some("probe")
                    && serde_json::from_str::<Map<_, _>>(&call.arguments).is_ok_and(|read| read == arguments))
        })
    }
}

impl ReasoningFormat {
    /// Some formats of reasoning follow from the format of calls. Otherwise a model reasons if its template can end a
    /// prompt in `<think>` or `</think>`. To mention those tags is not enough.
    pub fn of_template(template: &ChatTemplate) -> Option<Self> {
        let calls = ToolFormat::of_template(template);
        match calls {
            Some(ToolFormat::Gemma4) => return Some(Self::Gemma4),
            Some(ToolFormat::Harmony) => return Some(Self::Harmony),
            Some(ToolFormat::Mistral) if template.mentions(reasoning::MISTRAL.open) => {
                return Some(Self::Mistral);
            }
            _ => {}
        }
        let [on, off] = [true, false].map(|thinking| {
            let conversation = Conversation {
                messages: vec![Message::new("user", "Why?")],
                variables: Map::from_iter([("enable_thinking".to_owned(), thinking.into())]),
                add_generation_prompt: true,
                ..Conversation::default()
            };
            Self::Qwen3.left_open(&template.render(&conversation).ok()?)
        });
        let calls_like_qwen = matches!(calls, Some(ToolFormat::Hermes | ToolFormat::QwenXml));
        on.or(off).map(|_| if on != off || calls_like_qwen { Self::Qwen3 } else { Self::DeepseekR1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{RELEASES, release, template};

    #[test]
    fn real_templates_give_their_formats_away() {
        for (name, format) in RELEASES {
            use ReasoningFormat::*;
            let reasoning =
                [("Qwen3", Qwen3), ("gemma-4", Gemma4), ("gpt-oss", Harmony), ("Ministral", Mistral)];
            let reasoning =
                reasoning.into_iter().find(|(start, _)| name.starts_with(start)).map(|(_, format)| format);
            let template = release(name);
            let found = (ToolFormat::of_template(&template), ReasoningFormat::of_template(&template));
            assert_eq!(found, (Some(format), reasoning), "{name}");
        }
    }

    #[test]
    fn a_mention_of_tags_or_another_kind_of_json_is_not_enough() {
        let calls =
            "{% for call in message.tool_calls or [] %}[CALLS]{{ call.function | tojson }}{% endfor %}";
        for (prompt_end, reasoning) in [("", None), ("<think>\n", Some(ReasoningFormat::DeepseekR1))] {
            let turn = format!("{{{{ message.content.split('</think>')[-1] }}}}{calls}");
            let template = template(&format!(
                "<tool_call>{{% for message in messages %}}{turn}{{% endfor %}}{prompt_end}"
            ));
            assert_eq!(
                (ToolFormat::of_template(&template), ReasoningFormat::of_template(&template)),
                (None, reasoning)
            );
        }
    }
}
