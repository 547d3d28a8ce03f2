//! The grammar of tool calls, written as each model's template writes them.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::custom::pattern_of;
use super::json::{JsonStyle, check_size, close};
use super::lark::{ANY_TEXT, Lark, literal};
use super::values::{self, check_word};
use crate::schema::{Fuel, Schema};
use crate::tools::{Offer, ToolFormat, custom, function_gemma, hermes, llama_json, qwen_xml};

pub struct Calls<'a> {
    pub offer: &'a Offer,
    /// Those that may be called, in OpenAI's form.
    pub tools: Vec<&'a Value>,
    /// The arguments of a tool that is not strict follow its schema too.
    pub follow_all_schemas: bool,
    pub style: &'a JsonStyle,
}

impl Calls<'_> {
    /// Unless calls are forced, the alternative is `answer`, or else any text before them or without them.
    pub(super) fn write(&self, answer: Option<String>, lark: &mut Lark) -> Result<String> {
        check_size(self.tools.iter().map(|tool| &tool["function"]["parameters"]))?;
        let (fuel, mut options) = (Fuel::default(), Vec::new());
        for tool in &self.tools {
            let name = tool["function"]["name"].as_str().unwrap_or_default();
            let option = self.after_opening(name, tool, &fuel, lark);
            options.push(option.with_context(|| format!("in the tool {name:?}"))?);
        }
        let call = lark.rule(&options.join(" | "));
        let (opening, separator) = match self.offer.format {
            ToolFormat::Hermes | ToolFormat::QwenXml => (hermes::OPEN, "\n"),
            ToolFormat::FunctionGemma => (function_gemma::OPEN, ""),
            ToolFormat::LlamaJson => (llama_json::OPEN, "; "),
        };
        let calls = match self.offer.parallel {
            true => format!("{call} ({} {call})*", literal(&format!("{separator}{opening}"))),
            false => call,
        };
        let at_once = match self.offer.format {
            // In JSON's own tokens, or the lexer could never end the `{` of an answer.
            ToolFormat::LlamaJson => {
                format!(r#"{}? "{{" "\"name\"" ":" " " {calls}"#, literal(llama_json::TAG))
            }
            _ => format!("{} {calls}", literal(opening)),
        };
        Ok(match answer {
            _ if self.offer.forced => at_once,
            Some(answer) => format!("{answer} | {at_once}"),
            None => format!("{ANY_TEXT} | {} {calls}", lark.text_through(opening, &[])),
        })
    }

    fn after_opening(&self, name: &str, tool: &Value, fuel: &Fuel, lark: &mut Lark) -> Result<String> {
        check_word(name, "\n")?;
        let function = &tool["function"];
        let strict = function["strict"] == true;
        let mut root = match strict || self.follow_all_schemas {
            true => arguments_schema(&function["parameters"])?,
            false => json!({ "type": "object" }),
        };
        if tool["type"] == "custom" && !tool["grammar"].is_null() {
            root["properties"][custom::PARAMETER]["pattern"] = pattern_of(&tool["grammar"], fuel)?.into();
        }
        let (schema, quoted) = (Schema { root: &root, fuel }, Value::from(name));
        let mut json = || self.style.apply(root.clone(), !strict, fuel).map(|schema| lark.json(schema));
        let (before, arguments, after) = match self.offer.format {
            ToolFormat::Hermes => (
                format!("\n{{\"name\": {quoted}, \"arguments\": "),
                json()?,
                format!("}}\n{}", hermes::CLOSE),
            ),
            ToolFormat::LlamaJson => (format!("{quoted}, \"parameters\": "), json()?, "}".into()),
            ToolFormat::QwenXml => (
                check_word(name, ">").map(|()| format!("\n{}{name}>\n", qwen_xml::FUNCTION))?,
                values::xml(schema, strict, lark)?,
                format!("{}\n{}", qwen_xml::FUNCTION_END, hermes::CLOSE),
            ),
            ToolFormat::FunctionGemma => (
                check_word(name, "{").map(|()| format!("call:{name}"))?,
                values::gemma(schema, strict, lark)?,
                function_gemma::CLOSE.into(),
            ),
        };
        Ok(format!("{} {arguments} {}", literal(&before), literal(&after)))
    }
}

/// Arguments are an object, with no parameters that the tool has never heard of.
fn arguments_schema(parameters: &Value) -> Result<Value> {
    let mut schema = parameters.as_object().cloned().unwrap_or_default();
    if schema.is_empty() {
        schema.insert("properties".into(), json!({}));
    }
    match schema.insert("type".into(), "object".into()) {
        Some(Value::Array(kinds)) if kinds.contains(&"object".into()) => {}
        Some(kind) if kind != "object" => bail!("parameters must have the type \"object\", not {kind}"),
        _ => {}
    }
    close(&mut schema);
    Ok(schema.into())
}
