//! OpenAI's custom tools, whose input is free text. Templates know only functions, so the model sees and calls a
//! function with one string parameter, and the client gets that string.

use serde_json::{Value, json};

pub const PARAMETER: &str = "input";

/// The tool as a template gets it. A function stays as it is.
pub fn as_function(tool: &Value) -> Value {
    if tool["type"] != "custom" {
        return tool.clone();
    }
    let (custom, grammar) = (&tool["custom"], &tool["custom"]["format"]["grammar"]);
    let description = match (grammar["syntax"].as_str(), grammar["definition"].as_str()) {
        (Some("regex"), Some(definition)) => {
            format!("Text that matches this regular expression: {definition}")
        }
        (_, Some(definition)) => format!("Text that follows this Lark grammar:\n{definition}"),
        (_, None) => "Free text".into(),
    };
    let input = json!({ "type": "string", "description": description });
    json!({ "type": "function", "function": {
        "name": custom["name"], "description": custom["description"].as_str().unwrap_or_default(),
        "parameters": { "type": "object", "properties": { PARAMETER: input }, "required": [PARAMETER] },
    } })
}

/// The tool as the parser and the grammar get it. A custom one is strict, so that its calls have that one string.
pub fn as_callable(tool: &Value) -> Value {
    let mut callable = as_function(tool);
    if tool["type"] == "custom" {
        (callable["type"], callable["grammar"]) =
            ("custom".into(), tool["custom"]["format"]["grammar"].clone());
        callable["function"]["strict"] = true.into();
    }
    callable
}

/// Takes the string out of `{"input": "…"}` as that is written.
#[derive(Default)]
pub struct InputReader {
    /// The number of unescaped quotes so far. The string lies between the third and the fourth.
    quotes: usize,
    /// An unfinished escape, from its backslash on. It may be a pair of surrogates.
    escape: String,
}

impl InputReader {
    pub fn push(&mut self, json: &str) -> String {
        let mut input = String::new();
        for next in json.chars() {
            if self.quotes == 3 && (next == '\\' || !self.escape.is_empty()) {
                self.escape.push(next);
                input.extend(self.take_escape());
            } else if next == '"' {
                self.quotes += 1;
            } else if self.quotes == 3 {
                input.push(next);
            }
        }
        input
    }

    fn take_escape(&mut self) -> Option<String> {
        const SURROGATE_PAIR_BYTES: usize = 12;
        let text = match serde_json::from_str(&format!("\"{}\"", self.escape)) {
            Ok(text) => text,
            Err(_) if self.escape.len() < SURROGATE_PAIR_BYTES => return None,
            Err(_) => self.escape.clone(),
        };
        self.escape.clear();
        Some(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_unescaped_wherever_its_json_is_cut() {
        let json = r#"{"input": "a\n\"b\\\u00e9\ud83d\ude00é/"}"#;
        for (at, _) in json.char_indices() {
            let mut reader = InputReader::default();
            assert_eq!(reader.push(&json[..at]) + &reader.push(&json[at..]), "a\n\"b\\é😀é/");
        }
    }
}
