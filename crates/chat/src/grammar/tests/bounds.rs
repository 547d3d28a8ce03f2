//! Small grammars that would take much time or memory.

use serde_json::json;

use super::*;

#[test]
fn text_that_is_dictated_without_end_is_not_written_out() {
    let schema = json!({ "type": "array", "minItems": 2000, "items": { "const": "a".repeat(100_000) } });
    let mut fixed = structured(Format::JsonSchema(schema));
    fixed.structure.iter_mut().for_each(|structure| structure.style.fixed_whitespace = true);
    let repeated = structured(Format::Grammar("start: line{10000}\nline: /a{100000}/".into()));
    for (guidance, text) in [(fixed, "[\"aaaa"), (repeated, "aaaa")] {
        let mut constraint =
            Trial::new(Tags::Special, Parsers::default(), &guidance, &[]).unwrap().grammar.start();
        for byte in text.bytes().map(u32::from) {
            assert!(allowed(&mut *constraint).contains(&byte));
            constraint.advance(byte).unwrap();
        }
    }
}

#[test]
fn cancelling_ends_one_choice_s_masks() {
    let trial = Trial::of(Format::Regex("a+".into())).unwrap();
    let [mut cancelled, mut other] = [0; 2].map(|_| trial.grammar.start());
    cancelled.canceller().unwrap()();
    assert!(cancelled.mask().is_err() && other.mask().is_ok());
}

#[test]
fn patterns_for_keys_are_counted_over_the_whole_schema() {
    let object = |keys: std::ops::Range<usize>| {
        let patterns = Value::from_iter(keys.map(|key| (format!("^k{key}_$"), json!({}))));
        json!({ "patternProperties": patterns })
    };
    let refusal =
        Trial::of(Format::JsonSchema(json!({ "allOf": [object(0..60), object(60..101)] }))).err().unwrap();
    assert!(refusal.message.contains("over 100 patternProperties"), "{refusal}");
}
