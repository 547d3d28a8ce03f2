//! The grammar of tool calls, written as each model's template writes them.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::custom::pattern_of;
use super::json::{JsonStyle, check_size, close};
use super::lark::{ANY_TEXT, Lark, literal};
use super::values::{self, check_word};
use crate::reasoning::harmony;
use crate::schema::{Fuel, Schema};
use crate::tools::gemma::{FUNCTION_GEMMA, GEMMA4};
use crate::tools::{Offer, ToolFormat, custom, hermes, llama_json, mistral, name_of, qwen_xml};

pub struct Calls<'a> {
    pub offer: &'a Offer,
    /// The tools that may be called, in OpenAI's form.
    pub tools: Vec<&'a Value>,
    /// The arguments of a tool that is not strict follow its schema too.
    pub follow_all_schemas: bool,
    pub style: &'a JsonStyle,
}

impl Calls<'_> {
    /// Unless calls are forced, the alternative is `answer`, or else any text before them or without them. With
    /// `channels`, it all begins in the header of a harmony message.
    pub(super) fn write(&self, answer: Option<String>, channels: bool, lark: &mut Lark) -> Result<String> {
        check_size(self.tools.iter().map(|tool| &tool["function"]["parameters"]))?;
        let (fuel, format) = (Fuel::default(), self.offer.format);
        let mut forms: Vec<Vec<String>> = Vec::new();
        for tool in &self.tools {
            let name = name_of(tool).unwrap_or_default();
            let options = self
                .after_opening(name, tool, &fuel, lark)
                .with_context(|| format!("in the tool {name:?}"))?;
            forms.resize(options.len(), Vec::new());
            forms.iter_mut().zip(options).for_each(|(form, option)| form.push(option));
        }
        let forms = Vec::from_iter(forms.iter().map(|options| lark.rule(&options.join(" | "))));
        let series = |form: usize, between: &str| {
            let call = forms.get(form).map_or("", String::as_str);
            if self.offer.parallel {
                format!("{call} ({} {call})*", literal(between))
            } else {
                call.to_owned()
            }
        };
        let tagged = |opening, separator: &str| (opening, series(0, &format!("{separator}{opening}")));
        let (opening, calls) = match format {
            ToolFormat::Hermes | ToolFormat::QwenXml => tagged(hermes::OPEN, "\n"),
            ToolFormat::FunctionGemma => tagged(FUNCTION_GEMMA.open, ""),
            ToolFormat::Gemma4 => tagged(GEMMA4.open, ""),
            ToolFormat::LlamaJson => tagged(llama_json::OPEN, "; "),
            // The token that ends a call ends the output.
            ToolFormat::Harmony => (harmony::CALL, forms.concat()),
            ToolFormat::Mistral => (
                mistral::OPEN,
                format!(r#"({} | ("[" | " [") {} "]")"#, series(0, mistral::OPEN), series(1, ", ")),
            ),
            ToolFormat::Pythonic => ("[", format!(r#"{} "]""#, series(0, ", "))),
        };
        let at_once = match format {
            // In JSON's own tokens, or the lexer could never end the `{` of an answer.
            ToolFormat::LlamaJson => {
                format!(r#"{}? "{{" "\"name\"" ":" " " {calls}"#, literal(llama_json::TAG))
            }
            _ => format!("{} {calls}", literal(opening)),
        };
        Ok(match answer {
            _ if self.offer.forced => at_once,
            Some(answer) => format!("{answer} | {at_once}"),
            None if channels => {
                let preamble = lark.text_through(harmony::END, &[]);
                let [last, commentary, assistant] =
                    [harmony::FINAL, harmony::COMMENTARY, harmony::ASSISTANT].map(literal);
                format!("{last} {ANY_TEXT} | ({commentary} {preamble} {assistant})? {at_once}")
            }
            // A bracket later in the text is no call.
            None if format == ToolFormat::Pythonic => format!(r"/(?s:[^\[].*)?/ | {at_once}"),
            None => format!("{ANY_TEXT} | {} {calls}", lark.text_through(opening, &[])),
        })
    }

    /// The grammar of one call after its opening tag, in each form that the format has.
    fn after_opening(&self, name: &str, tool: &Value, fuel: &Fuel, lark: &mut Lark) -> Result<Vec<String>> {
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
            format @ (ToolFormat::FunctionGemma | ToolFormat::Gemma4) => {
                let tags = if format == ToolFormat::Gemma4 { GEMMA4 } else { FUNCTION_GEMMA };
                let before = check_word(name, "{").map(|()| format!("call:{name}"))?;
                (before, values::gemma(tags.quote, schema, strict, lark)?, tags.close.into())
            }
            ToolFormat::Pythonic => (
                check_word(name, "(").map(|()| format!("{name}("))?,
                values::keywords(schema, strict, lark)?,
                ")".into(),
            ),
            ToolFormat::Harmony => {
                [" ", "<"].iter().try_for_each(|end| check_word(name, end))?;
                let [plain, typed] = [String::new(), format!(" {}json", harmony::CONSTRAIN)]
                    .map(|kind| literal(&format!("{name}{kind}{}", harmony::MESSAGE)));
                return Ok(vec![format!("({plain} | {typed}) {}", json()?)]);
            }
            ToolFormat::Mistral => {
                ["[", "{"].iter().try_for_each(|end| check_word(name, end))?;
                let (arguments, id) = (json()?, "/[a-zA-Z0-9]{9}/");
                let [plain, with_id] =
                    [mistral::ARGUMENTS, mistral::ID].map(|tag| literal(&format!("{name}{tag}")));
                let listed = literal(&format!("{{\"name\": {quoted}, \"arguments\": "));
                return Ok(vec![
                    format!("({plain} | {with_id} {id} {}) {arguments}", literal(mistral::ARGUMENTS)),
                    format!(r#"{listed} {arguments} (", \"id\": \"" {id} "\"")? "}}""#),
                ]);
            }
        };
        Ok(vec![format!("{} {arguments} {}", literal(&before), literal(&after))])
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
