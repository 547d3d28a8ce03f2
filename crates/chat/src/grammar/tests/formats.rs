use serde_json::json;

use super::*;

fn grammar(source: &str) -> Format {
    Format::Grammar(source.into())
}

fn with_properties(count: usize) -> Value {
    json!({ "properties": (0..count).map(|index| (index.to_string(), json!({}))).collect::<Value>() })
}

#[test]
fn an_object_may_have_two_thousand_optional_properties() {
    Trial::of(Format::JsonSchema(with_properties(2000)))
        .unwrap()
        .assert_takes(&[r#"{"7": 1, "999": 2}"#], &[]);
}

#[test]
fn choices_and_patterns_are_text_whatever_they_hold() {
    let choices = ["a", "ab", "\" | /.*/\n#", "\u{7f}\\", "<|eos|>", "<tool_call>", ""];
    Trial::of(Format::Choice(choices.map(String::from).into()))
        .unwrap()
        .assert_takes(&choices, &["b", "abb", "x"]);
    let trial = Trial::of(Format::Regex("^\\d+/ | /x\nstart: é$".into())).unwrap();
    trial.assert_takes(&["12/ ", " /x\nstart: é"], &["", "12", "٣/ "]);
}

#[test]
fn a_special_token_is_spelled_out_unless_it_is_a_tag() {
    let trial = Trial::of(Format::Choice(vec!["<|pad|><think><|over|>".into()])).unwrap();
    let tokens = trial.sample(&mut Rng::with_seed(1)).unwrap();
    assert_eq!((&*trial.read(&tokens).text, tokens.len()), ("<|pad|><think><|over|>", 7 + 1 + 8 + 1));
}

#[test]
fn json_follows_its_schema_and_its_white_space_is_bounded() {
    let schema = json!({
        "type": "object", "required": ["a"], "$defs": { "a": { "type": "integer", "maximum": 9 } },
        "properties": { "a": { "$ref": "#/$defs/a" }, "more": { "$ref": "#" } },
        "x-guidance": { "whitespace_pattern": " *" },
    });
    let (trial, wide) =
        (Trial::of(Format::JsonSchema(schema.clone())).unwrap(), format!("{{\"a\":\n{}1}}", " ".repeat(17)));
    trial.assert_takes(
        &[r#"{"a":1}"#, "{\n  \"a\": 1,\n  \"more\": {\n    \"a\": -2\n  }\n}", r#"{"a": 1, "b": []}"#],
        &[r#"{"a":10}"#, "{}", r#"{"a":1} "#, r#" {"a":1}"#, r#"{"a":  1}"#, "{\n\n\"a\":1}", &wide],
    );

    let styled = |style| {
        let structure = Some(Structure { param: "it", format: Format::JsonSchema(schema.clone()), style });
        Trial::new(Tags::Added, Parsers::default(), &Guidance { structure, ..Guidance::default() }, &[])
            .unwrap()
    };
    styled(JsonStyle { fixed_whitespace: true, closed_objects: true, whitespace_pattern: None })
        .assert_takes(
            &[r#"{"a": 1, "more": {"a": 2}}"#],
            &[r#"{"a":1}"#, r#"{ "a": 1}"#, r#"{"a": 1, "b": 1}"#],
        );
    styled(JsonStyle { whitespace_pattern: Some("\t".into()), ..JsonStyle::default() })
        .assert_takes(&["{\t\"a\":1}"], &[r#"{"a": 1}"#]);
}

#[test]
fn gbnf_and_lark_are_told_apart_and_followed() {
    let flat = r#"# A comment ::=
        root ::= ( word-1 | "\x41\u00e9\"" ) [^a-c\]]? "!"{2,3} |
            .  # to the end of the line
        word-1 ::= [a-z/-]+ "a""#;
    Trial::of(grammar(flat))
        .unwrap()
        .assert_takes(&["aa!!", "/-a !!!", "Aé\"!!", "\n"], &["a!!", "aab!!", "aa!", ""]);
    let nested = r#"root ::= value
        value ::= ws ("[" (value ("," value)*)? "]" | [0-9]+) ws
        ws ::= | " ""#;
    Trial::of(grammar(nested)).unwrap().assert_takes(&["1", " [ 12 ,[], [3]] "], &["[", "[1,]", "  1"]);
    let lark = "start: \"a::=\" NUMBER+ <|pad|>?\nNUMBER: /[0-9];/";
    Trial::of(grammar(lark)).unwrap().assert_takes(&["a::=1;2;", "a::=1;<|pad|>"], &["a::=", "a::=1"]);
}

#[test]
fn structural_tags_constrain_their_spans_alone() {
    let number = json!({ "type": "integer" });
    let span = |name: &str| json!({ "begin": format!("<f={name}>"), "schema": number, "end": "</f>" });
    Trial::of(Format::StructuralTag(json!({ "structures": [span("a"), span("b")], "triggers": ["<f="] })))
        .unwrap()
        .assert_takes(&["", "<f text", "x<f=a>1</f><f=b>2</f> y"], &["<f=c>1</f>", "x <f=a>y</f>", "<f=a>1"]);

    let text = |value: &str| json!({ "type": "const_string", "value": value });
    let tag = |begin: &str, content: Value| json!({ "type": "tag", "begin": begin, "content": content, "end": ">" });
    let (free, json) =
        (json!({ "type": "any_text" }), json!({ "type": "json_schema", "json_schema": number }));
    let xml = json!({ "type": "qwen_xml_parameter", "json_schema": { "properties": { "n": number }, "required": ["n"] } });
    for (format, good, bad) in [
        (
            json!({ "type": "sequence", "elements": [tag("<think>", free.clone()), free, text("="), json] }),
            "<think>a>b=1",
            "<think>>==1",
        ),
        (json!({ "type": "or", "elements": [text("a"), { "type": "regex", "pattern": "b+" }] }), "bb", "ab"),
        (
            json!({ "type": "plus", "content": { "type": "grammar", "grammar": "root ::= \"ab\"" } }),
            "abab",
            "",
        ),
        (json!({ "type": "any_text", "excludes": ["no"] }), "on", "a no"),
        (
            json!({ "type": "tags_with_separator", "tags": [tag("<", json.clone())], "separator": "," }),
            "<1>,<2>",
            "<1><2>",
        ),
        (
            json!({ "type": "triggered_tags", "triggers": ["<"], "tags": [tag("<a", json)], "at_least_one": true, "stop_after_first": true }),
            "<a1>",
            "<a1> ",
        ),
        (xml, "<parameter=n>\n1\n</parameter>\n", ""),
    ] {
        Trial::of(Format::StructuralTag(json!({ "format": format }))).unwrap().assert_takes(&[good], &[bad]);
    }
}

#[test]
fn what_is_wrong_or_too_large_is_refused_with_its_cause() {
    let deep = (0..65).fold(json!({}), |items, _| json!({ "items": items }));
    let doubling: String = (0..14).map(|index| format!("{index} ::= {0} {0}\n", index + 1)).collect();
    let free_twice =
        json!({ "type": "sequence", "elements": [{ "type": "any_text" }, { "type": "any_text" }] });
    for (format, phrase) in [
        (Format::JsonSchema(json!({ "type": "thing" })), "thing"),
        (Format::JsonSchema(json!({ "type": "array", "uniqueItems": true })), "uniqueItems"),
        (Format::JsonSchema(json!({ "type": "string", "minLength": 2, "maxLength": 1 })), "minLength"),
        (Format::JsonSchema(json!({ "$ref": "#/nowhere" })), "nowhere"),
        (Format::JsonSchema(json!({ "$ref": "#" })), "no token can"),
        (Format::JsonSchema(json!([])), "must be an object"),
        (Format::JsonSchema(deep), "nested over 64"),
        (Format::JsonSchema(with_properties(2001)), "over 2000 properties"),
        (Format::JsonSchema(json!({ "enum": vec![1; 5001] })), "over 5000 entries"),
        (Format::JsonSchema(json!({ "anyOf": vec![with_properties(1700); 3] })), "over 5000 properties"),
        (Format::JsonSchema(json!({ "title": "x".repeat(1 << 20) })), "over 1 MiB"),
        (Format::Regex("(".into()), "unclosed group"),
        (Format::Regex("a\\".into()), "backslash"),
        (Format::Regex("a".repeat(257 << 10)), "over 256 KiB"),
        (Format::Regex("a?".repeat(100_000)), "too many optional parts"),
        (
            Format::JsonSchema(json!({ "pattern": format!("^{}", "a?".repeat(20_000)) })),
            "too many optional parts",
        ),
        (grammar(&format!("root ::= 0\n{doubling}14 ::= \"a\"?")), "too many optional parts"),
        (Format::Choice(Vec::new()), "empty"),
        (grammar("root ::= other"), "the rule other is not defined"),
        (grammar("a ::= \"a\""), "the rule root is not defined"),
        (grammar("root ::= \"a\"\n | [b"), "in line 2: a string or a class is not closed"),
        (grammar(&format!("root ::= {}", "(".repeat(100_000))), "nested over 64"),
        (grammar(&format!("root ::= \"a\"{}", "*".repeat(100_000))), "nested over 64"),
        (grammar("start: a"), "unknown name"),
        (grammar("start[stop=\"x\"]: /.*/"), "stop= and max_tokens="),
        (Format::StructuralTag(json!({})), "structures"),
        (Format::StructuralTag(json!({ "format": free_twice })), "free text must come last"),
    ] {
        let message = Trial::of(format).err().expect(phrase).message;
        assert!(
            message.starts_with("it cannot be enforced: ") && message.contains(phrase),
            "{phrase}: {message}"
        );
    }
}

#[test]
fn the_longest_chain_of_rules_does_not_overflow_the_stack() {
    let chain = |link: fn(usize) -> String| (0..16_000).map(link).collect::<String>();
    let lark = format!("start: a0\n{}a16000: \"x\"", chain(|index| format!("a{index}: a{}\n", index + 1)));
    let gbnf = format!(
        "root ::= 0\n{}16000 ::= y\ny ::= \"x\"",
        chain(|index| format!("{index}::={}|y\n", index + 1))
    );
    for source in [lark, gbnf] {
        Trial::of(grammar(&source)).unwrap().assert_takes(&["x"], &["xx"]);
    }
}
