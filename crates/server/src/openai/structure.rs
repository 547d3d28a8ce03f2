//! The fields that constrain the answer's form: `response_format`, `structured_outputs` and the older `guided_*`.

use sconce_chat::{Format, JsonStyle, Structure};
use sconce_engine::Invalid;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

/// At most one of them may ask for a constraint.
#[derive(Deserialize, ToSchema)]
pub struct StructureFields {
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    /// The older name of `structured_outputs.json`.
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    guided_whitespace_pattern: Option<String>,
    structural_tag: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema {
        json_schema: NamedSchema,
    },
    /// With `structures` and `triggers`, or with `format`.
    StructuralTag {
        #[serde(flatten)]
        #[schema(value_type = Object)]
        tag: Map<String, Value>,
    },
}

/// Its `name` and `strict` change nothing.
#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    /// Without it, any object.
    schema: Option<Value>,
}

/// Has exactly one constraint.
#[derive(Default, Deserialize, ToSchema)]
struct StructuredOutputs {
    /// A JSON schema, or its text.
    json: Option<Value>,
    json_object: Option<bool>,
    /// For the whole answer.
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// GBNF or Lark.
    grammar: Option<String>,
    /// As in `response_format`, or its text.
    structural_tag: Option<Value>,
    disable_any_whitespace: Option<bool>,
    disable_additional_properties: Option<bool>,
    /// A regular expression for what may stand between two of JSON's tokens.
    whitespace_pattern: Option<String>,
}

impl StructureFields {
    pub fn convert(self, default: &JsonStyle) -> Result<Option<Structure>, Invalid> {
        const OUTPUTS: &str = "structured_outputs";
        let any_object = || json!({ "type": "object" });
        let response_format = self.response_format.and_then(|format| match format {
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(Format::JsonSchema(any_object())),
            ResponseFormat::JsonSchema { json_schema } => {
                Some(Format::JsonSchema(json_schema.schema.unwrap_or_else(any_object)))
            }
            ResponseFormat::StructuralTag { tag } => Some(Format::StructuralTag(tag.into())),
        });
        let (has_outputs, outputs) =
            (self.structured_outputs.is_some(), self.structured_outputs.unwrap_or_default());
        let asked = [
            ("response_format", response_format),
            (OUTPUTS, document(OUTPUTS, outputs.json)?.map(Format::JsonSchema)),
            (OUTPUTS, (outputs.json_object == Some(true)).then(|| Format::JsonSchema(any_object()))),
            (OUTPUTS, outputs.regex.map(Format::Regex)),
            (OUTPUTS, outputs.choice.map(Format::Choice)),
            (OUTPUTS, outputs.grammar.map(Format::Grammar)),
            (OUTPUTS, document(OUTPUTS, outputs.structural_tag)?.map(Format::StructuralTag)),
            ("guided_json", document("guided_json", self.guided_json)?.map(Format::JsonSchema)),
            ("guided_regex", self.guided_regex.map(Format::Regex)),
            ("guided_choice", self.guided_choice.map(Format::Choice)),
            ("guided_grammar", self.guided_grammar.map(Format::Grammar)),
            ("structural_tag", document("structural_tag", self.structural_tag)?.map(Format::StructuralTag)),
        ];
        let style = JsonStyle {
            fixed_whitespace: outputs.disable_any_whitespace.unwrap_or(default.fixed_whitespace),
            closed_objects: outputs.disable_additional_properties.unwrap_or(default.closed_objects),
            whitespace_pattern: outputs.whitespace_pattern.or(self.guided_whitespace_pattern),
        };
        let mut asked = asked.into_iter().filter_map(|(param, format)| Some((param, format?)));
        match (asked.next(), asked.next()) {
            (Some((first, _)), Some((second, _))) => Err(Invalid::new(
                second,
                format!("adds a constraint to that of {first}, and only one is allowed"),
            )),
            (None, _) if has_outputs => Err(Invalid::new(
                OUTPUTS,
                "must have one of json, json_object, regex, choice, grammar and structural_tag",
            )),
            (only, _) => Ok(only.map(|(param, format)| Structure { param, format, style })),
        }
    }
}

/// A chat's `response_format`, from another dialect's format, which has its schema beside its type.
pub fn response_format(flat: Value) -> Value {
    json!({ "type": flat["type"], "json_schema": flat })
}

/// JSON, which may come as its text.
fn document(param: &'static str, value: Option<Value>) -> Result<Option<Value>, Invalid> {
    /// The limits on a body do not see into its strings.
    const MAX_TEXT_BYTES: usize = 2 << 20;
    match value {
        Some(Value::String(text)) if text.len() > MAX_TEXT_BYTES => {
            Err(Invalid::new(param, format!("has over {} MiB of text", MAX_TEXT_BYTES >> 20)))
        }
        Some(Value::String(text)) => serde_json::from_str(&text)
            .map(Some)
            .map_err(|error| Invalid::new(param, format!("has text that is not JSON: {error}"))),
        value => Ok(value),
    }
}
