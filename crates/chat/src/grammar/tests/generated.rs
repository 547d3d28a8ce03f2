//! Schemas as zod, pydantic and other generators write them.

use serde_json::json;

use super::calls::{strict, trial};
use super::*;
use crate::{ToolChoice, ToolFormat};

const EMAIL: &str =
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
const PASSWORD: &str = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[@$!%*?&])[A-Za-z\d@$!%*?&]{8,}$";
const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,8}|(?=[\d.]{1,11}0*$)\d{0,8}\.\d{0,2}0*$)";

fn object_of(field: &Value) -> Value {
    let tree =
        json!({ "type": "array", "items": { "$ref": "#/$defs/tree", "deprecated": true, "x-order": 1 } });
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": { "v": field },
        "required": ["v"], "additionalProperties": false,
        "$defs": { "colour": { "enum": ["red", "blue"], "type": "string" }, "tree": tree },
    })
}

fn forced(format: ToolFormat, field: &Value) -> Result<Trial, Invalid> {
    trial(Tags::Added, format, ToolChoice::Named("f".into()), &[strict(tool("f", object_of(field)))])
}

/// Each with values that fit, and values that do not.
fn fields() -> Vec<(Value, Value, Value)> {
    let (number, colour) = (json!({ "type": "integer" }), json!({ "$ref": "#/$defs/colour" }));
    let record =
        |names: Value| json!({ "type": "object", "propertyNames": names, "additionalProperties": number });
    let text = |pattern: &str| json!({ "type": "string", "pattern": pattern });
    vec![
        (
            json!({ "type": "string", "format": "email", "pattern": EMAIL, "maxLength": 254 }),
            json!(["a.b@c.de"]),
            json!([".a@c.de", "a..b@c.de", "a"]),
        ),
        (
            json!({ "type": "string", "pattern": PASSWORD, "maxLength": 2000 }),
            json!(["aaaaB1!a"]),
            json!(["aaaaB1aa", "aB1!"]),
        ),
        (text(DECIMAL), json!(["-1.50", "7"]), json!(["", "+."])),
        (
            json!({ "type": "string", "format": "time", "pattern": r"^\d\d:\d\d$" }),
            json!(["12:30"]),
            json!(["12"]),
        ),
        (json!({ "type": "string", "format": "path", "enum": null }), json!(["/a"]), json!([])),
        (json!({ "anyOf": [{ "not": {} }, number] }), json!([1]), json!(["a"])),
        (record(json!({ "type": "string" })), json!([{}, { "a": 1, "b": 2 }]), json!([{ "a": "b" }])),
        (record(colour.clone()), json!([{ "blue": 1 }]), json!([{ "green": 1 }, { "red": "a" }])),
        (
            record(json!({ "pattern": "^a(?!b)", "maxLength": 3 })),
            json!([{ "a@": 1 }]),
            json!([{ "ab": 1 }, { "aaaa": 1 }]),
        ),
        (
            json!({ "type": "object", "properties": { "a1": { "maximum": 5 } }, "patternProperties": { r"^a\d$": number } }),
            json!([{ "a1": 1, "a2": 7 }]),
            json!([{ "a1": "x" }, { "a1": 7 }, { "a2": "x" }]),
        ),
        (
            json!({ "type": "object", "additionalProperties": number, "minProperties": 1, "maxProperties": 2 }),
            json!([{ "a": 1 }, { "a": 1, "b": 1 }]),
            json!([{}, { "a": 1, "b": 1, "c": 1 }]),
        ),
        (
            json!({ "type": "object", "allOf": [{ "properties": { "a": number } }], "unevaluatedProperties": false }),
            json!([{ "a": 1 }]),
            json!([{ "b": 1 }]),
        ),
        (
            json!({ "type": "array", "uniqueItems": false, "maxItems": 2_147_483_647 }),
            json!([[1, 1]]),
            json!([]),
        ),
        (
            json!({ "type": "array", "uniqueItems": true, "items": colour }),
            json!([[], ["red", "blue"]]),
            json!([["red", "red"]]),
        ),
        (json!({ "type": "list", "minItems": 1.0, "if": {}, "dependencies": {} }), json!([[1]]), json!([[]])),
        (json!({ "$ref": "#/$defs/tree" }), json!([[[], [[]]]]), json!([[1]])),
        (
            json!({ "type": "integer", "minimum": i64::MIN, "maximum": u64::MAX }),
            json!([-7, 9_007_199_254_740_991u64]),
            json!([0.5]),
        ),
        (
            json!({ "type": "number", "minimum": f64::MIN, "maximum": f64::MAX }),
            json!([-7, 0.25]),
            json!(["a"]),
        ),
    ]
}

#[test]
fn they_are_enforced_in_answers_and_in_strict_calls() {
    let formats = RELEASES
        .into_iter()
        .filter(|(name, _)| ["Qwen3-8B", "Qwen3.5-27B", "functiongemma-270m-it"].contains(name));
    let templates: Vec<_> = formats.map(|(name, format)| (release(name), format)).collect();
    for (field, good, bad) in fields() {
        let values = [(good, true), (bad, false)].into_iter().flat_map(|(values, fits)| {
            values.as_array().unwrap().iter().map(|value| (json!({ "v": value }), fits)).collect::<Vec<_>>()
        });
        let explained = |error: Invalid| panic!("{field}: {}", error.message);
        let answer = Trial::of(Format::JsonSchema(object_of(&field))).unwrap_or_else(explained);
        let calls: Vec<_> =
            templates.iter().map(|(_, format)| forced(*format, &field).unwrap_or_else(explained)).collect();
        for (value, fits) in values {
            assert_eq!(answer.spell(&value.to_string()).is_some(), fits, "{value} in {field}");
            for ((template, _), call) in templates.iter().zip(&calls) {
                let text = written(template, "", &[("f".into(), value.clone())]);
                assert_eq!(call.spell(&text).is_some(), fits, "{text} in {field}");
            }
        }
    }
}

#[test]
fn no_mask_fails_in_a_string_of_bounded_length() {
    let mut rng = Rng::with_seed(1);
    for format in [ToolFormat::QwenXml, ToolFormat::FunctionGemma, ToolFormat::Hermes] {
        for most in [200, 65_536] {
            for field in [
                json!({ "type": "string", "maxLength": most }),
                json!({ "type": ["string", "null", "array", "number"], "minLength": 20, "maxLength": most }),
                json!({ "type": "string", "pattern": EMAIL, "maxLength": most }),
                json!({ "type": "string", "pattern": PASSWORD, "maxLength": most }),
                json!({ "type": "string", "pattern": "ab", "maxLength": most }),
                json!({ "type": "string", "format": "uri", "maxLength": most }),
                json!({ "type": "string", "format": "email", "maxLength": most }),
            ] {
                let trial =
                    forced(format, &field).unwrap_or_else(|error| panic!("{field}: {}", error.message));
                let (mut constraint, mut written) = (trial.grammar.start(), Vec::new());
                for _ in 0..150 {
                    let id = trial.pick(&mut rng, &allowed(&mut *constraint), &written);
                    if EOS.contains(&id) {
                        constraint = trial.grammar.start();
                    }
                    constraint.advance(id).unwrap();
                    written.extend(trial.tokenizer.bytes(id));
                }
            }
        }
    }
}

#[test]
fn a_simple_pattern_leaves_a_long_string_its_length() {
    for pattern in [r"^\S+$", r"\S", r"^(?!\s*$).+", "ab"] {
        let conditions = pattern::conditions(pattern, &Fuel::default()).unwrap();
        let found =
            search::survey(&Vec::from_iter(conditions.iter().map(String::as_str)), 0, &Fuel::default())
                .unwrap();
        assert!(found.longest >= 65_536, "{pattern}: {}", found.longest);
    }
}

#[test]
fn a_long_string_outlives_the_lexer_s_states() {
    let trial = Trial::of(Format::JsonSchema(json!({ "type": "string", "maxLength": 30_000 }))).unwrap();
    let mut constraint = trial.grammar.start();
    for byte in std::iter::once(b'"').chain([b'a'; 30_000]) {
        constraint.mask().unwrap();
        constraint.advance(byte.into()).unwrap();
    }
    assert_eq!(allowed(&mut *constraint), [u32::from(b'"')]);
}

#[test]
fn a_string_that_nothing_fits_is_never_begun() {
    for format in [ToolFormat::QwenXml, ToolFormat::FunctionGemma] {
        for field in [
            json!({ "type": "string", "pattern": "^a{5}$", "maxLength": 2 }),
            json!({ "enum": ["<escape></parameter>"] }),
        ] {
            assert!(forced(format, &field).err().unwrap().message.contains("no arguments fit"));
            let optional = [strict(tool("f", json!({ "properties": { "v": field } })))];
            let trial = trial(Tags::Added, format, ToolChoice::Named("f".into()), &optional).unwrap();
            for seed in 0..8 {
                assert_eq!(
                    calls_of(&trial.read(&trial.sample(&mut Rng::with_seed(seed)).unwrap()))[0].1,
                    json!({})
                );
            }
        }
    }
}

#[test]
fn only_a_strict_tool_is_refused_for_a_pattern_that_cannot_be_enforced() {
    let field = json!({ "type": "string", "pattern": "(?<!a)b" });
    for format in ToolFormat::ALL {
        assert!(forced(format, &field).err().unwrap().message.contains("look-behinds"));
        assert!(trial(Tags::Added, format, ToolChoice::Required, &[tool("f", object_of(&field))]).is_ok());
    }
}

#[test]
fn a_regex_may_have_look_aheads() {
    Trial::of(Format::Regex("(?!ab)(?=.*c)[a-c]{3}".into()))
        .unwrap()
        .assert_takes(&["acb", "ccc"], &["abc", "aaa", "accc"]);
}
