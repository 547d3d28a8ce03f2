//! The bodies of the targets in `fuzz/`. They check that no input panics, and that a text is parsed alike whole and
//! in pieces.

use std::sync::{Arc, LazyLock};

use serde_json::{Value, json};

use crate::grammar::{self, Calls};
use crate::images::Picture;
use crate::reasoning::{Phase, ReasoningFormat, Split};
use crate::tools::{CallParser, Offer};
use crate::{Delta, Format, JsonStyle, Structure, ToolChoice, ToolFormat, ToolUse};

/// Larger images would only slow the search.
const MOST_PIXELS: u64 = 1 << 16;
const FREELY: ToolUse = ToolUse { choice: ToolChoice::Auto, parallel: true };

/// The bits of the first byte choose a target's options, and the rest is its text.
fn choices_and_text(bytes: &[u8]) -> Option<(usize, &str)> {
    let (&choices, text) = bytes.split_first()?;
    Some((choices.into(), str::from_utf8(text).ok()?))
}

fn characters(text: &str) -> Vec<&str> {
    text.split_inclusive(|_| true).collect()
}

pub fn tool_calls(bytes: &[u8]) {
    static OFFERS: LazyLock<[Arc<Offer>; 8]> = LazyLock::new(|| {
        let kinds = ["string", "integer", "number", "boolean", "array", "object"];
        let properties = Value::from_iter(kinds.map(|kind| (&kind[..1], json!({ "type": kind }))));
        let tools = [json!({ "function": { "name": "f", "parameters": { "properties": properties } } })];
        ToolFormat::ALL.map(|format| Offer::new(format, &tools, &FREELY, false).into())
    });
    let Some((choices, text)) = choices_and_text(bytes) else { return };
    let read = |pieces: &[&str]| {
        let (mut parser, mut delta) = (CallParser::new(OFFERS[choices % 8].clone()), Delta::default());
        pieces.iter().for_each(|piece| parser.push(piece, &mut delta));
        (parser.finish(choices & 8 != 0, &mut delta), delta.text, delta.calls)
    };
    assert_eq!(read(&characters(text)), read(&[text]));
}

pub fn reasoning(bytes: &[u8]) {
    let Some((choices, text)) = choices_and_text(bytes) else { return };
    let read = |pieces: &[&str]| {
        use ReasoningFormat::*;
        let (format, call_ends_it) = ([Qwen3, Gemma4, Mistral, Harmony][choices / 2 % 4], choices % 2 == 1);
        let phase = if format == Qwen3 {
            Phase::reasoning(call_ends_it)
        } else {
            Phase::Opening { open: 0, call_ends_it }
        };
        let (mut splitter, mut reasoning) =
            (Split { format, phase, is_constrained: false }.splitter(), String::new());
        let answer: String = pieces.iter().map(|piece| splitter.push(piece, &mut reasoning)).collect();
        (answer + &splitter.finish(&mut reasoning), reasoning)
    };
    assert_eq!(read(&characters(text)), read(&[text]));
}

fn translate(format: Format) {
    let structure = Structure { param: "it", format, style: JsonStyle::default() };
    let _may_refuse = grammar::translate(Some(&structure), None, false);
}

pub fn gbnf(bytes: &[u8]) {
    let Ok(source) = str::from_utf8(bytes) else { return };
    translate(Format::Grammar(source.into()));
    // The same text as the Lark grammar of a custom tool.
    let lark = json!({ "syntax": "lark", "definition": source });
    let _may_refuse = grammar::custom::pattern_of(&lark, &Default::default());
}

/// Runs on the large stack that the server compiles on, since a pattern's look-aheads can nest thousands deep.
pub fn schema(bytes: &[u8]) {
    std::thread::scope(|scope| {
        grammar::deep_thread().spawn_scoped(scope, || translate_schema(bytes)).expect("a thread starts");
    })
}

/// Translates the text as an answer's schema, a tool's schema, a structural tag or a regular expression.
fn translate_schema(bytes: &[u8]) {
    let Some((choices, text)) = choices_and_text(bytes) else { return };
    match (choices % 8, serde_json::from_str::<Value>(text)) {
        (7, _) => translate(Format::Regex(text.into())),
        (_, Err(_)) => {}
        (format @ ..4, Ok(schema)) => {
            let tool =
                json!({ "function": { "name": "f", "parameters": schema, "strict": choices & 8 != 0 } });
            // Bit 6 picks the second half of the formats.
            let format = ToolFormat::ALL[format + (choices & 64) / 16];
            let (offer, style) = (Offer::new(format, [&tool], &FREELY, true), JsonStyle::default());
            let calls = Calls { offer: &offer, tools: vec![&tool], follow_all_schemas: true, style: &style };
            let _may_refuse = grammar::translate(None, Some(&calls), false);
        }
        (4, Ok(tag)) => translate(Format::StructuralTag(tag)),
        (_, Ok(schema)) => translate(Format::JsonSchema(schema)),
    }
}

pub fn image(bytes: &[u8]) {
    let Ok(picture) = Picture::open(bytes) else { return };
    let (height, width) = picture.size();
    if u64::from(height) * u64::from(width) <= MOST_PIXELS {
        let pixels = picture.pixels((2, 2), fast_image_resize::FilterType::CatmullRom);
        assert!(pixels.map_or(true, |pixels| pixels.len() == 2 * 2 * 3));
    }
}

#[test]
fn the_seeds_pass_whole_and_cut_short() {
    let targets = [
        ("tool_calls", tool_calls as fn(&[u8])),
        ("reasoning", reasoning),
        ("gbnf", gbnf),
        ("schema", schema),
    ];
    for (name, target) in targets {
        let seeds =
            std::fs::read_to_string(format!("{}/../../fuzz/seeds/{name}", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        for seed in seeds.lines().map(|line| line.replace("\\n", "\n")) {
            (0..=seed.len()).for_each(|length| target(&seed.as_bytes()[..length]));
        }
    }
    image(include_bytes!("../../../tests/pictures/rgb.avif"));
}
