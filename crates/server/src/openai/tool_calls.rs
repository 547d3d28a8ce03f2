//! Which tools a chat may call, and the calls in its reply.

use sconce_chat::{CallDelta, ToolChoice, ToolUse};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::app::random_id;

#[derive(Deserialize, ToSchema)]
pub struct ToolFields {
    /// `auto` if there are tools.
    tool_choice: Option<ToolChoiceField>,
    /// The older `tool_choice`, for `functions`.
    function_call: Option<ToolChoiceField>,
    /// False allows one call at most.
    parallel_tool_calls: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(
    untagged,
    expecting = r#"expected "none", "auto", "required", allowed_tools or {"type": "function", "function": {"name": ..}}"#
)]
enum ToolChoiceField {
    Mode(ToolMode),
    Named(NamedTool),
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ToolMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum NamedTool {
    Function { function: ToolName },
    Custom { custom: ToolName },
    Bare(ToolName),
}

#[derive(Deserialize, ToSchema)]
struct ToolName {
    name: String,
}

#[derive(Deserialize, ToSchema)]
struct AllowedTools {
    mode: ToolMode,
    tools: Vec<NamedTool>,
}

impl NamedTool {
    fn name(self) -> String {
        let (Self::Function { function: tool } | Self::Custom { custom: tool } | Self::Bare(tool)) = self;
        tool.name
    }
}

impl ToolFields {
    /// `None` if no tool may be called. A request with `functions` `is_legacy`, and its reply has room for one call.
    pub fn convert(self, has_tools: bool, is_legacy: bool) -> Option<ToolUse> {
        let choice = match self.tool_choice.or(self.function_call) {
            None | Some(ToolChoiceField::Mode(ToolMode::Auto)) => {
                Some(ToolChoice::Auto).filter(|_| has_tools)?
            }
            Some(ToolChoiceField::Mode(ToolMode::None)) => return None,
            Some(ToolChoiceField::Mode(ToolMode::Required)) => ToolChoice::Required,
            Some(ToolChoiceField::Named(tool)) => ToolChoice::Named(tool.name()),
            Some(ToolChoiceField::Allowed { allowed_tools: AllowedTools { mode, tools } }) => {
                let required = matches!(mode, ToolMode::Required);
                if !required && (tools.is_empty() || matches!(mode, ToolMode::None)) {
                    return None;
                }
                ToolChoice::Among { names: tools.into_iter().map(NamedTool::name).collect(), required }
            }
        };
        Some(ToolUse { choice, parallel: self.parallel_tool_calls != Some(false) && !is_legacy })
    }
}

/// A call, or in a stream a part of one. Only its first part has an id, a type and a name.
#[derive(Serialize, ToSchema)]
pub struct ReplyToolCall {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<ReplyFunction>,
    /// In place of `function`, with `name` and `input`.
    #[serde(skip_serializing_if = "Option::is_none")]
    custom: Option<Value>,
}

#[derive(Serialize, ToSchema)]
pub struct ReplyFunction {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// JSON text.
    arguments: String,
}

impl ReplyToolCall {
    pub fn whole(call: CallDelta) -> Self {
        Self::new(None, call.name, call.arguments, call.is_custom)
    }

    /// Clients expect the name by itself, before any arguments.
    pub fn parts(CallDelta { index, name, is_custom, arguments }: CallDelta) -> impl Iterator<Item = Self> {
        let head = name.map(|name| Self::new(Some(index), Some(name), String::new(), is_custom));
        head.into_iter()
            .chain((!arguments.is_empty()).then(|| Self::new(Some(index), None, arguments, is_custom)))
    }

    fn new(index: Option<usize>, name: Option<String>, arguments: String, is_custom: bool) -> Self {
        let id = name.as_ref().map(|_| format!("chatcmpl-tool-{}", random_id()));
        let r#type = id.as_ref().map(|_| if is_custom { "custom" } else { "function" });
        if is_custom {
            let custom = name.map(|name| ("name", name)).into_iter().chain([("input", arguments)]).collect();
            return Self { index, id, r#type, function: None, custom: Some(custom) };
        }
        Self { index, id, r#type, function: Some(ReplyFunction { name, arguments }), custom: None }
    }
}
