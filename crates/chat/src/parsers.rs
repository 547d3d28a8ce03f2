//! Which formats of calls and reasoning a model writes, and how its template tells.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::reasoning::{self, ReasoningFormat, left_open};
use crate::tools::{CallParser, Offer, ToolFormat, function_gemma, hermes, llama_json};
use crate::{
    ChatTemplate, Conversation, Delta, JsonStyle, Message, StrictLevel, ToolCall, ToolChoice, ToolUse,
};

/// The tags of reasoning and of calls. They count as text even where a tokenizer has them as special tokens.
pub(crate) const TAGS: [&str; 8] = [
    reasoning::OPEN,
    reasoning::CLOSE,
    hermes::OPEN,
    hermes::CLOSE,
    function_gemma::OPEN,
    function_gemma::CLOSE,
    function_gemma::QUOTE,
    llama_json::TAG,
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
    /// Unless a request has its own.
    pub json_style: JsonStyle,
}

impl ToolFormat {
    /// The format whose parser gets a call back from what the template makes of it.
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
            parser.push(answer, &mut delta);
            // Many formats have JSON somewhere in them, but with other tags around it, and as `arguments`.
            let is_own = format != Self::LlamaJson || answer.contains("\"parameters\"");
            is_own
                && parser.finish(false, &mut delta)
                && matches!(&delta.calls[..], [call] if call.name.as_deref() == Some("probe")
                    && serde_json::from_str::<Map<_, _>>(&call.arguments).is_ok_and(|read| read == arguments))
        })
    }
}

impl ReasoningFormat {
    /// A model reasons if its template can end a prompt in either tag. It may mention them without that.
    pub fn of_template(template: &ChatTemplate) -> Option<Self> {
        let [on, off] = [true, false].map(|thinking| {
            let conversation = Conversation {
                messages: vec![Message::new("user", "Why?")],
                variables: Map::from_iter([("enable_thinking".to_owned(), thinking.into())]),
                add_generation_prompt: true,
                ..Conversation::default()
            };
            left_open(&template.render(&conversation).ok()?)
        });
        let calls_like_qwen =
            || matches!(ToolFormat::of_template(template), Some(ToolFormat::Hermes | ToolFormat::QwenXml));
        on.or(off).map(|_| if on != off || calls_like_qwen() { Self::Qwen3 } else { Self::DeepseekR1 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TemplateSettings;
    use crate::testing::{RELEASES, release};

    #[test]
    fn real_templates_give_their_formats_away() {
        for (name, format) in RELEASES {
            let reasoning = name.starts_with("Qwen3").then_some(ReasoningFormat::Qwen3);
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
            let source =
                Some(format!("<tool_call>{{% for message in messages %}}{turn}{{% endfor %}}{prompt_end}"));
            let template = ChatTemplate::new(TemplateSettings { source, ..TemplateSettings::default() });
            assert_eq!(
                (ToolFormat::of_template(&template), ReasoningFormat::of_template(&template)),
                (None, reasoning)
            );
        }
    }
}
