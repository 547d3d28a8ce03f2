use serde_json::json;

use super::*;
use crate::tools::custom::as_callable;
use crate::{End, StrictLevel, ToolChoice, ToolFormat, ToolUse};

pub fn trial(tags: Tags, format: ToolFormat, choice: ToolChoice, tools: &[Value]) -> Result<Trial, Invalid> {
    let guidance = Guidance { tools: Some(ToolUse { choice, parallel: true }), ..Guidance::default() };
    Trial::new(tags, Parsers { tools: Some(format), ..Parsers::default() }, &guidance, tools)
}

pub fn strict(mut tool: Value) -> Value {
    tool["function"]["strict"] = true.into();
    tool
}

/// A validator for the keywords that these tests use.
fn fits(value: &Value, schema: &Value, root: &Value) -> bool {
    let Some(keywords) = schema.as_object() else { return schema == true };
    let (members, items) = (value.as_object().into_iter().flatten(), value.as_array().into_iter().flatten());
    let length = value.as_str().map(|text| text.chars().count()).or(value.as_array().map(Vec::len));
    keywords.iter().all(|(keyword, rule)| {
        let mut listed = rule.as_array().map_or(std::slice::from_ref(rule), Vec::as_slice).iter();
        match keyword.as_str() {
            "type" => listed.any(|kind| match value {
                Value::Null => kind == "null",
                Value::Bool(_) => kind == "boolean",
                Value::Number(number) => {
                    kind == "number" || kind == "integer" && number.as_f64().unwrap().fract() == 0.0
                }
                Value::String(_) => kind == "string",
                Value::Array(_) => kind == "array",
                Value::Object(_) => kind == "object",
            }),
            "$ref" => fits(value, root.pointer(&rule.as_str().unwrap()[1..]).unwrap(), root),
            "anyOf" => listed.any(|option| fits(value, option, root)),
            "allOf" => listed.all(|part| fits(value, part, root)),
            "enum" => listed.any(|one| one == value),
            "const" => rule == value,
            "minimum" => value.as_f64().is_none_or(|number| Some(number) >= rule.as_f64()),
            "maximum" => value.as_f64().is_none_or(|number| Some(number) <= rule.as_f64()),
            "minLength" | "minItems" => length.is_none_or(|length| Some(length as u64) >= rule.as_u64()),
            "maxLength" | "maxItems" => length.is_none_or(|length| Some(length as u64) <= rule.as_u64()),
            "pattern" => value
                .as_str()
                .is_none_or(|text| ::regex::Regex::new(rule.as_str().unwrap()).unwrap().is_match(text)),
            "required" => !value.is_object() || listed.all(|key| value.get(key.as_str().unwrap()).is_some()),
            "properties" => {
                members.clone().all(|(key, member)| rule.get(key).is_none_or(|rule| fits(member, rule, root)))
            }
            "additionalProperties" => members
                .clone()
                .all(|(key, member)| schema["properties"].get(key).is_some() || fits(member, rule, root)),
            "prefixItems" => items.clone().zip(listed).all(|(item, rule)| fits(item, rule, root)),
            "items" => items
                .clone()
                .skip(schema["prefixItems"].as_array().map_or(0, Vec::len))
                .all(|item| fits(item, rule, root)),
            _ => keyword == "$defs",
        }
    })
}

/// Each with a value that fits.
fn parameters() -> Vec<(Value, Value)> {
    let digit = json!({ "type": "integer", "minimum": 1, "maximum": 9 });
    vec![
        (json!({ "type": "string" }), json!("a \"b\"\n</function> <c")),
        (json!({ "type": "string", "minLength": 2, "maxLength": 3 }), json!("é\n")),
        (json!({ "type": "string", "pattern": "^a+$|^b<$" }), json!("aa")),
        (json!({ "type": "string", "pattern": "[^a]1" }), json!("x-1y")),
        (json!({ "type": ["string", "null"] }), json!(null)),
        (json!({ "type": ["string", "null"] }), json!("123")),
        (
            json!({ "anyOf": [{ "type": "string", "maxLength": 2 }, { "type": "integer", "minimum": 10, "maximum": 99 }] }),
            json!(12),
        ),
        (json!({ "enum": ["a\"", "ab", 2, true, null, [1, "x"], { "k": null }] }), json!([1, "x"])),
        (json!({ "type": "boolean" }), json!(false)),
        (json!({ "type": "number", "minimum": -1.5, "maximum": 0.25 }), json!(-0.5)),
        (json!({ "type": "array", "items": digit, "minItems": 3, "maxItems": 5 }), json!([1, 2, 3, 4])),
        (
            json!({ "type": "array", "prefixItems": [{ "type": "string" }, digit], "items": false, "minItems": 1 }),
            json!(["a", 1]),
        ),
        (json!({ "type": "array", "items": { "type": ["string", "null"] } }), json!(["</parameter>", null])),
        (
            json!({ "type": "object", "properties": { "a": { "const": "a" } }, "additionalProperties": digit }),
            json!({ "a": "a", "b": 1 }),
        ),
        (json!({ "$ref": "#/$defs/tree" }), json!({ "kids": [{ "n": 2 }], "n": 1 })),
        (
            json!({ "allOf": [{ "$ref": "#/$defs/tree" }, { "properties": { "n": { "maximum": 2 } } }] }),
            json!({ "n": 2 }),
        ),
    ]
}

fn arguments_schema(parameter: &Value) -> Value {
    let kids = json!({ "type": "array", "items": { "$ref": "#/$defs/tree" }, "maxItems": 1 });
    let number = json!({ "type": "integer", "minimum": 1, "maximum": 9 });
    json!({
        "properties": { "a: b": { "const": 1 }, "p": parameter, "z": { "const": "z" } }, "required": ["p"],
        "$defs": { "tree": { "type": "object", "properties": { "kids": kids, "n": number }, "required": ["n"] } },
    })
}

#[test]
fn a_forced_call_always_fits_its_schema() {
    let (mut rng, huge_number) = (Rng::with_seed(1), ::regex::Regex::new(r"\d[eE]\+?\d{3}").unwrap());
    for format in ToolFormat::ALL {
        for ((parameter, _), tags) in parameters().iter().zip(Tags::ALL.into_iter().cycle()) {
            let schema = arguments_schema(parameter);
            // A harmony header is a list of words.
            let odd_name = if format == ToolFormat::Harmony { "a\"|b" } else { "a \"| b" };
            let tools = [tool("g", json!({})), tool(odd_name, schema.clone())];
            let trial = trial(tags, format, ToolChoice::Named(odd_name.into()), &tools).unwrap();
            let samples: Vec<_> = (0..8).filter_map(|_| trial.sample(&mut rng)).collect();
            assert!(samples.len() > 2, "{format:?} seldom ends {parameter}");
            for tokens in samples {
                let (reply, text) = (trial.read(&tokens), trial.tokenizer.decode(&tokens).unwrap());
                assert_eq!(
                    (&*reply.text, reply.calls.len(), &reply.end),
                    ("", 1, &Some(End::Calls)),
                    "{text}"
                );
                // JSON allows these, but serde_json cannot read them.
                if huge_number.is_match(&text) {
                    continue;
                }
                let (name, arguments) = &calls_of(&reply)[0];
                assert!(
                    name == odd_name && arguments.is_object() && fits(arguments, &schema, &schema),
                    "{text} gave {arguments}"
                );
            }
        }
    }
}

#[test]
fn a_forced_call_may_be_what_the_template_writes() {
    for (name, format) in RELEASES {
        let template = release(name);
        for ((parameter, value), tags) in parameters().into_iter().zip(Tags::ALL.into_iter().cycle()) {
            let tools = [strict(tool("f", arguments_schema(&parameter))), tool("f2", Value::Null)];
            let mut calls =
                vec![("f".to_owned(), json!({ "p": value, "z": "z" })), ("f2".to_owned(), json!({}))];
            calls.truncate(if [ToolFormat::LlamaJson, ToolFormat::Harmony].contains(&format) {
                1
            } else {
                2
            });
            let (text, trial) =
                (written(&template, "", &calls), trial(tags, format, ToolChoice::Required, &tools).unwrap());
            let tokens = trial.spell(&text).unwrap_or_else(|| panic!("{name} may not write {text}"));
            assert_eq!(calls_of(&trial.read(&tokens)), calls);
        }
    }
}

#[test]
fn a_tool_without_parameters_gets_none_and_tags_are_single_tokens() {
    for (format, parameters) in
        ToolFormat::ALL.into_iter().zip([json!(null), json!({}), json!({ "properties": {} })].iter().cycle())
    {
        let trial =
            trial(Tags::Special, format, ToolChoice::Named("f".into()), &[tool("f", parameters.clone())])
                .unwrap();
        let tokens = trial.sample(&mut Rng::with_seed(1)).unwrap();
        assert_eq!(calls_of(&trial.read(&tokens)), [("f".into(), json!({}))]);
        assert!(
            [ToolFormat::LlamaJson, ToolFormat::Pythonic].contains(&format)
                || trial.tokenizer.is_tag(tokens[0])
        );
    }
}

#[test]
fn a_strict_tool_constrains_the_calls_that_the_model_chooses_to_make() {
    let schema =
        json!({ "properties": { "day": { "type": "string", "format": "date" } }, "required": ["day"] });
    for (name, format) in RELEASES {
        let call = |text: &str, tool: &str, day: &str| {
            // After text, a list in Python is text too.
            let text = if format == ToolFormat::Pythonic { "" } else { text };
            written(&release(name), text, &[(tool.into(), json!({ "day": day }))])
        };
        let tools = [strict(tool("f", schema.clone())), tool("loose", schema.clone())];
        trial(Tags::Added, format, ToolChoice::Auto, &tools).unwrap().assert_takes(
            &[
                "",
                "No <call> {here}.",
                &call("", "f", "2024-02-29"),
                &call("So.", "f", "2023-12-31"),
                &call("", "loose", "x"),
            ],
            &[
                &call("So.", "f", "2023-02-30"),
                &call("", "g", "2024-02-29"),
                &(call("", "f", "2024-02-29") + "More."),
            ],
        );

        let with = |strict_level, guidance: Guidance| {
            let guidance =
                Guidance { tools: Some(ToolUse { choice: ToolChoice::Auto, parallel: false }), ..guidance };
            Trial::new(
                Tags::Added,
                Parsers { tools: Some(format), strict_level, ..Parsers::default() },
                &guidance,
                &tools[1..],
            )
            .unwrap()
        };
        let (good, bad) = (call("", "loose", "2024-01-01"), call("", "loose", "x"));
        with(StrictLevel::Function, Guidance::default()).assert_takes(&[&bad], &[&call("", "g", "x")]);
        with(StrictLevel::Parameter, Guidance::default()).assert_takes(&[&good], &[&bad]);
        with(
            StrictLevel::Parameter,
            structured(Format::JsonSchema(json!({ "required": ["a"], "type": "object" }))),
        )
        .assert_takes(&[&good, r#"{"a": 1}"#, "{\n  \"a\": 1\n}"], &[&bad, "Text", "{}"]);
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced() {
    let unique = tool("f", json!({ "properties": { "p": { "type": "array", "uniqueItems": true } } }));
    let doubling =
        json!({ "allOf": vec![json!({ "anyOf": [{ "required": ["a"] }, { "required": ["b"] }] }); 40] });
    for format in ToolFormat::ALL {
        let forced =
            |tool: &Value| trial(Tags::Added, format, ToolChoice::Required, std::slice::from_ref(tool));
        assert!(forced(&unique).is_ok());
        let mut cases = vec![
            (strict(unique.clone()), "uniqueItems"),
            (tool("f", json!({ "type": "array" })), "must have the type \"object\""),
            (tool("f", json!({ "properties": { "p": { "type": "thing" } } })), "thing"),
            (tool(&"f".repeat(257), json!({})), "cannot be written"),
        ];
        if [ToolFormat::QwenXml, ToolFormat::FunctionGemma, ToolFormat::Gemma4, ToolFormat::Pythonic]
            .contains(&format)
        {
            cases.extend([
                (tool("f>{(", json!({})), "cannot be written"),
                (tool("f", json!({ "$ref": "#" })), "leads back"),
                (tool("f", doubling.clone()), "too many combinations"),
                (tool("f", json!({ "properties": { "p": false }, "required": ["p"] })), "no arguments fit"),
            ]);
        }
        for (tool, phrase) in cases {
            let message = forced(&tool).err().expect(phrase).message;
            assert!(
                message.starts_with("tools cannot be enforced") && message.contains(phrase),
                "{format:?}: {message}"
            );
        }
    }
}

#[test]
fn a_custom_tool_s_input_follows_its_grammar_in_every_format() {
    let definition = "start: \"go\" LF item+\nitem: /[\"\\\\<é]/ | \"(\" item* \")\" LF\n%import common.LF";
    let format = json!({ "type": "grammar", "grammar": { "syntax": "lark", "definition": definition } });
    let tools = [as_callable(&json!({ "type": "custom", "custom": { "name": "f", "format": format } }))];
    let mut rng = Rng::with_seed(5);
    for (name, format) in RELEASES {
        let trial = trial(Tags::Added, format, ToolChoice::Named("f".into()), &tools).unwrap();
        let call = |input: &str| written(&release(name), "", &[("f".into(), json!({ "input": input }))]);
        let good = "go\n\"(\\((é)\n)\n<)\n";
        assert_eq!(trial.read(&trial.spell(&call(good)).expect(name)).calls[0].arguments, good);
        trial.assert_takes(&[], &[&call("go\n("), &call("go\na")]);
        for tokens in (0..5).filter_map(|_| trial.sample(&mut rng)) {
            let input = trial.read(&tokens).calls.remove(0).arguments;
            assert!(
                input.starts_with("go\n") && input.matches('(').count() == input.matches(")\n").count(),
                "{input:?}"
            );
        }
    }
}
