use std::sync::Arc;

use fastrand::Rng;
use serde_json::{Value, json};

use super::ToolFormat::*;
use super::*;
use crate::Delta;
use crate::testing::*;

fn parser(format: ToolFormat, tools: &[Value]) -> CallParser {
    let usage = ToolUse { choice: ToolChoice::Auto, parallel: true };
    CallParser::new(Arc::new(Offer::new(format, tools, &usage, false)))
}

/// The answer, and whether it consists of complete calls.
fn read<'a>(mut parser: CallParser, pieces: impl IntoIterator<Item = &'a str>, cut: bool) -> (Delta, bool) {
    let (mut whole, mut last) = (Delta::default(), Delta::default());
    for piece in pieces {
        let mut part = Delta::default();
        parser.push(piece, &mut part);
        assert!(parser.held.len() < 2 * MAX_WORD_BYTES);
        join(&mut whole, part);
    }
    let called = parser.finish(cut, &mut last);
    join(&mut whole, last);
    (whole, called)
}

/// Every tag of every format, whole and in part, and all that JSON escapes.
#[rustfmt::skip]
const MARKUP: [&str; 50] = [
    "<tool_call>", "</tool_call>", "<function=", "</function>", "<parameter=", "</parameter>", "<start_function_call>",
    "<end_function_call>", "call:", "<escape>", "<|python_tag|>", "<", ">", "</", "{", "}", "[", "]", "\"", "\\", ":",
    ",", ";", "\n", "\n", " ", "\t", "\u{1}", "\"name\"", "\"arguments\"", "\"parameters\"", "f", "k", "123", "-1.5",
    "true", "null", "é🦙", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|message|>", "[TOOL_CALLS]", "[ARGS]", "[f(", ")", "=",
    "'", "\\u", "\\x4",
];

/// Three formats cannot tell the end of a string from a string that holds its own end and what comes after one.
fn is_ambiguous(format: ToolFormat, text: &str) -> bool {
    let (end, after): (_, &[&str]) = match format {
        QwenXml => ("</parameter>", &["<parameter=", "</function>", "</tool_call>"]),
        FunctionGemma => ("<escape>", &[",", "}", "]", "<end_function_call>"]),
        Gemma4 => ("<|\"|>", &[",", "}", "]", "<tool_call|>"]),
        Hermes | LlamaJson | Harmony | Mistral | Pythonic => return false,
    };
    text.split(end).skip(1).any(|rest| after.iter().any(|next| rest.trim_start().starts_with(next)))
}

fn random_value(rng: &mut Rng, format: ToolFormat, depth: usize) -> Value {
    match rng.usize(..if depth < 3 { 9 } else { 7 }) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => (rng.i64(..) >> rng.u32(..64)).into(),
        3 => ((rng.f64() - 0.5) * 10f64.powi(rng.i32(-9..25))).into(),
        4..7 => {
            std::iter::repeat_with(|| jumble(rng, &MARKUP, 6)).find(|text| !is_ambiguous(format, text)).into()
        }
        7 => (0..rng.usize(..4)).map(|_| random_value(rng, format, depth + 1)).collect(),
        _ => random_object(rng, format, depth + 1),
    }
}

fn random_object(rng: &mut Rng, format: ToolFormat, depth: usize) -> Value {
    let mut keys = vec!["name", "arguments", "a b", "Zoë", "x-1.y", "parameters"];
    rng.shuffle(&mut keys);
    keys[..rng.usize(..5)].iter().map(|&key| (key, random_value(rng, format, depth))).collect()
}

/// Half of the parameters may also be null.
fn schema_of(rng: &mut Rng, arguments: &Value) -> Value {
    let property = |(key, value): (&String, &Value)| {
        let kind = match value {
            Value::Null => return (key.clone(), json!({ "type": ["string", "null"] })),
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_i64() => "integer",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let nullable = json!({ "anyOf": [{ "type": kind }, { "$ref": "#/$defs/nothing" }] });
        (key.clone(), if rng.bool() && value != "null" { nullable } else { json!({ "type": kind }) })
    };
    let properties: Value = arguments.as_object().unwrap().iter().map(property).collect();
    json!({ "type": "object", "properties": properties, "$defs": { "nothing": { "type": "null" } } })
}

fn round_trips(format: ToolFormat) {
    let mut rng = Rng::with_seed(1);
    for (name, _) in RELEASES.into_iter().filter(|&(_, its)| its == format) {
        let template = release(name);
        for _ in 0..400 {
            let names = ["get_weather", "files.read-all", "é"].into_iter().take(rng.usize(1..=3));
            let calls: Vec<_> =
                names.map(|name| (name.to_owned(), random_object(&mut rng, format, 0))).collect();
            let tools: Vec<_> =
                calls.iter().map(|(name, arguments)| tool(name, schema_of(&mut rng, arguments))).collect();
            // Llama's template has no text beside a call, and one call in a message.
            let text =
                if format == LlamaJson { "" } else { ["", "If a < b {then}\n\n\"so\""][rng.usize(..2)] };
            let answer = match format {
                Harmony => {
                    text.to_owned()
                        + &calls.chunks(1).map(|call| written(&template, "", call)).collect::<String>()
                }
                LlamaJson => {
                    calls.chunks(1).map(|call| written(&template, text, call)).collect::<Vec<_>>().join("; ")
                }
                _ => written(&template, text, &calls),
            };
            let whole = read(parser(format, &tools), [&*answer], false);
            assert_eq!(
                (&*whole.0.text, calls_of(&whole.0), whole.1),
                (text, calls, true),
                "{name}: {answer}"
            );
            for _ in 0..3 {
                assert_eq!(
                    read(parser(format, &tools), chunks(&mut rng, &answer), false),
                    whole,
                    "{name}: {answer}"
                );
            }
            let cut = &answer[..answer.ceil_char_boundary(rng.usize(..answer.len()))];
            let (part, _) = read(parser(format, &tools), chunks(&mut rng, cut), true);
            assert!(
                text.starts_with(part.text.trim_end_matches(['<', '[']).trim_end()),
                "{name}: {cut} gave {part:?}"
            );
            let mut pairs = part.calls.iter().zip(&whole.0.calls);
            assert!(pairs.all(|(part, whole)| whole.arguments.starts_with(&part.arguments)), "{name}: {cut}");
        }
    }
}

#[test]
fn hermes_reads_back_what_its_templates_write_however_it_is_cut() {
    round_trips(Hermes);
}

#[test]
fn qwen3_xml_reads_back_what_its_templates_write_however_it_is_cut() {
    round_trips(QwenXml);
}

#[test]
fn functiongemma_reads_back_what_its_template_writes_however_it_is_cut() {
    round_trips(FunctionGemma);
}

#[test]
fn llama3_json_reads_back_what_its_template_writes_however_it_is_cut() {
    round_trips(LlamaJson);
}

#[test]
fn gemma4_reads_back_what_its_template_writes_however_it_is_cut() {
    round_trips(Gemma4);
}

#[test]
fn harmony_reads_back_what_its_template_writes_however_it_is_cut() {
    round_trips(Harmony);
}

#[test]
fn mistral_reads_back_what_its_templates_write_however_it_is_cut() {
    round_trips(Mistral);
}

#[test]
fn pythonic_reads_back_json_and_python_s_own_literals_however_they_are_cut() {
    round_trips(Pythonic);
    let (mut rng, template) = (Rng::with_seed(3), release("Llama-3.2-pythonic"));
    assert_eq!(ToolFormat::of_template(&template), Some(Pythonic));
    for _ in 0..400 {
        // This template quotes a string only inside a list or a dictionary.
        let calls = [(
            "f".to_owned(),
            json!({ "list": [random_value(&mut rng, Pythonic, 0)], "n": rng.i32(..), "k": "a b" }),
        )];
        let answer = written(&template, "", &calls);
        let (whole, called) = read(parser(Pythonic, &tools()), chunks(&mut rng, &answer), false);
        assert_eq!((calls_of(&whole), called), (calls.to_vec(), true), "{answer}");
    }
}

fn tools() -> [Value; 1] {
    let properties = json!({
        "k": { "type": "string" }, "n": { "type": "int" }, "maybe": { "type": ["string", "null"] },
        "list": { "type": "array" }, "any": {},
    });
    [tool("f", json!({ "properties": properties }))]
}

/// A call's text before the value of its string `k`, and after it.
fn around_a_string(format: ToolFormat) -> [&'static str; 2] {
    match format {
        Hermes => [r#"<tool_call>{"name": "f", "arguments": {"k": ""#, r#""}}</tool_call>"#],
        QwenXml => {
            ["<tool_call>\n<function=f>\n<parameter=k>\n", "\n</parameter>\n</function>\n</tool_call>"]
        }
        FunctionGemma => ["<start_function_call>call:f{k:<escape>", "<escape>}<end_function_call>"],
        LlamaJson => [r#"{"name": "f", "parameters": {"k": ""#, r#""}}"#],
        Gemma4 => ["<|tool_call>call:f{k:<|\"|>", "<|\"|>}<tool_call|>"],
        Harmony => [r#"<|channel|>commentary to=functions.f<|message|>{"k": ""#, r#""}"#],
        Mistral => [r#"[TOOL_CALLS]f[ARGS]{"k": ""#, r#""}"#],
        Pythonic => ["[f(k='", "')]"],
    }
}

#[test]
fn any_text_reads_the_same_in_pieces() {
    let (mut rng, tools) = (Rng::with_seed(2), tools());
    for format in ToolFormat::ALL {
        let [before, after] = around_a_string(format);
        let pieces =
            [&MARKUP[..], &[before, before, after, "<parameter=any>", "<parameter=list>", "n:"]].concat();
        for _ in 0..4000 {
            let (text, cut) = (
                before[..rng.usize(..=before.len())].to_owned() + &jumble(&mut rng, &pieces, 14),
                rng.bool(),
            );
            let whole = read(parser(format, &tools), [&*text], cut);
            assert_eq!(
                read(parser(format, &tools), chunks(&mut rng, &text), cut),
                whole,
                "{format:?}: {text:?}"
            );
        }
    }
}

/// `read` checks that a parser looks again at a bounded amount, so its time is linear. Quadratic time would be hours.
#[test]
fn a_megabyte_argument_streams_as_it_comes() {
    for format in ToolFormat::ALL {
        let [before, after] = around_a_string(format);
        for piece in ["wo \t", "<e</"] {
            let pieces = [before].into_iter().chain(std::iter::repeat_n(piece, 1 << 18));
            let (unfinished, _) = read(parser(format, &tools()), pieces.clone(), true);
            assert!(unfinished.calls[0].arguments.len() >= 1 << 20, "{format:?}");
            let (whole, _) =
                read(parser(format, &tools()), [&*pieces.chain([after]).collect::<String>()], false);
            assert!(calls_of(&whole) == [("f".into(), json!({ "k": piece.repeat(1 << 18) }))], "{format:?}");
        }
    }
}

#[test]
fn a_megabyte_of_markup_is_not_read_twice() {
    for format in ToolFormat::ALL {
        let [before, _] = around_a_string(format);
        let opening = before.rsplit_once(['k', '"']).unwrap().0;
        for (start, piece) in
            [("", " "), ("", before), (opening, "k:[{"), (opening, "any>1"), (opening, "{\"name\"")]
        {
            let pieces = [start].into_iter().chain(std::iter::repeat_n(piece, (1 << 18) / piece.len()));
            let whole = read(parser(format, &tools()), [&*pieces.clone().collect::<String>()], false);
            assert!(read(parser(format, &tools()), pieces, false) == whole, "{format:?} {piece}");
        }
    }
}

#[test]
fn what_models_get_slightly_wrong_is_still_read() {
    let xml = |parameters: &str| format!("<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>");
    let gemma = |arguments: &str| format!("<start_function_call>call:f{arguments}<end_function_call>");
    let cases = [
        (Hermes, r#"<tool_call>{"name":"f"}"#.into(), json!({})),
        (
            Hermes,
            r#"<tool_call> {"arguments": {"n": 1}, "id": [0], "name": "f"} </tool_call> bye"#.into(),
            json!({ "n": 1 }),
        ),
        (
            Hermes,
            r#"<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>"#.into(),
            json!({ "n": 1 }),
        ),
        (Hermes, r#"<tool_call>{"name": "f", "arguments": null}</tool_call>"#.into(), json!({})),
        (
            Hermes,
            "<tool_call>{\"name\": \"f\", \"arguments\": {\"k\": \"a\nb\"}\n</tool_call>".into(),
            json!({ "k": "a\nb" }),
        ),
        (
            LlamaJson,
            r#"<|python_tag|> { "type": "function", "name": "f", "arguments": {"n": 1} }"#.into(),
            json!({ "n": 1 }),
        ),
        (Harmony, "<|channel|>commentary to=functions.f<|message|> ".into(), json!({})),
        (Mistral, r#"[TOOL_CALLS] [ {"name": "f", "arguments": {"n": 1}} ]"#.into(), json!({ "n": 1 })),
        (Mistral, r#"[TOOL_CALLS]f{"n": 1}"#.into(), json!({ "n": 1 })),
        (Mistral, r#"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}"#.into(), json!({ "n": 1 })),
        (
            Pythonic,
            "[ f(n=\"2\"list=(1, {2: None},), k = '''it's\n\\d''',)]".into(),
            json!({ "n": 2, "list": [1, { "2": null }], "k": "it's\n\\d" }),
        ),
        (QwenXml, xml(""), json!({})),
        (QwenXml, "<function=f><parameter=k>a</parameter></function>".into(), json!({ "k": "a" })),
        (QwenXml, xml("<parameter=k>\na\n<parameter=n>\n 2 \n"), json!({ "k": "a", "n": 2 })),
        (
            QwenXml,
            xml("<parameter=k>\n\"</function>\n<parameter=z>\n</parameter>\n"),
            json!({ "k": "\"</function>\n<parameter=z>" }),
        ),
        (QwenXml, xml("<parameter=maybe>\n123\n</parameter>\n"), json!({ "maybe": "123" })),
        (QwenXml, xml("<parameter=maybe>\nNone\n</parameter>\n"), json!({ "maybe": null })),
        (
            QwenXml,
            xml("<parameter=n>\nmany\n</parameter><parameter=z>7</parameter>"),
            json!({ "n": "many", "z": "7" }),
        ),
        (QwenXml, xml("<parameter=any>\n[1\n</parameter>\n"), json!({ "any": "[1" })),
        (
            QwenXml,
            xml("<parameter=any>[\"</parameter></function>\"]</parameter>"),
            json!({ "any": ["</parameter></function>"] }),
        ),
        (FunctionGemma, gemma("{}"), json!({})),
        (
            FunctionGemma,
            gemma("{ n: <escape>2<escape>, maybe:<escape>123<escape> }"),
            json!({ "n": 2, "maybe": "123" }),
        ),
        (
            FunctionGemma,
            gemma("{<escape>k<escape>:bare word,list:[1,[null"),
            json!({ "k": "bare word", "list": [1, [null]] }),
        ),
    ];
    for (format, text, arguments) in cases {
        let (whole, called) = read(parser(format, &tools()), [&*text], false);
        assert_eq!(
            (&*whole.text, calls_of(&whole), called),
            ("", vec![("f".into(), arguments)], true),
            "{text}"
        );
    }
}

#[test]
fn what_never_becomes_a_call_is_text() {
    for (format, text) in [
        (Hermes, "Write <tool_call> before a call. \n"),
        (Hermes, r#"<tool_call>{"no": "name"}</tool_call>"#),
        (QwenXml, "<tool_call> <function=\n> <tool_"),
        (FunctionGemma, "<start_function_call>nothing"),
        (Mistral, "[TOOL_CALLS] is a token, and [TOOL_CALLS][1] is no call"),
        (Pythonic, "[g(x) for x in [f]] [1]"),
        (LlamaJson, r#"{"name": "Bob", "age": 3}"#),
        (LlamaJson, r#"if a { b } {"example": {"name": "f", "parameters": {}}}"#),
    ] {
        let (whole, called) = read(parser(format, &tools()), [text], false);
        assert_eq!((&*whole.text, whole.calls.len(), called), (text, 0, false));
    }
}

#[test]
fn a_call_that_the_model_abandons_is_not_complete_and_only_the_first_may_count() {
    for format in ToolFormat::ALL {
        let [before, after] = around_a_string(format);
        let (whole, called) = read(parser(format, &tools()), [before, "a"], false);
        assert_eq!((&*whole.text, &*whole.calls[0].arguments, called), ("", r#"{"k": "a"#, false));

        let usage = ToolUse { choice: ToolChoice::Auto, parallel: false };
        let single = CallParser::new(Arc::new(Offer::new(format, &tools(), &usage, false)));
        let (whole, called) = read(single, [before, "a", after, before, "b", after], false);
        assert_eq!((calls_of(&whole), called), (vec![("f".into(), json!({ "k": "a" }))], true));
    }
}
