//! Constrained output. Every kind of constraint becomes a grammar for llguidance, which works on text: a tag matches
//! whether the model writes it as one token or as several.

mod calls;
mod constraint;
pub(crate) mod custom;
mod deadline;
mod follower;
mod gbnf;
mod json;
mod keys;
mod lark;
mod pattern;
mod rewrite;
mod search;
mod strings;
mod tags;
#[cfg(test)]
mod tests;
mod values;
mod vocabulary;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::api::TopLevelGrammar;
use llguidance::{Matcher, regex_to_lark};
use sconce_engine::Invalid;
use serde_json::Value;

pub(crate) use self::calls::Calls;
pub(crate) use self::constraint::GrammarState;
pub(crate) use self::deadline::deep_thread;
pub use self::json::JsonStyle;
use self::lark::{Lark, literal};
use self::strings::Text;
pub(crate) use self::vocabulary::Vocabulary;
use crate::reasoning::harmony;
use crate::schema::Fuel;

/// The most bytes of a regular expression, a grammar, or all choices together.
const MAX_SOURCE_BYTES: usize = 256 << 10;

/// The form that an answer must have.
#[derive(Clone, Debug)]
pub struct Structure {
    /// The request's field, for errors.
    pub param: &'static str,
    pub format: Format,
    pub style: JsonStyle,
}

#[derive(Clone, Debug)]
pub enum Format {
    JsonSchema(Value),
    Regex(String),
    Choice(Vec<String>),
    /// GBNF or Lark.
    Grammar(String),
    StructuralTag(Value),
}

impl Structure {
    /// To force a token, llguidance writes out all the text that is dictated from there on. A few rules that repeat
    /// each other can make that gigabytes, unless free white space parts them.
    fn can_dictate_without_end(&self) -> bool {
        match self.format {
            Format::Grammar(_) | Format::StructuralTag(_) => true,
            Format::JsonSchema(_) => self.style.fixed_whitespace || self.style.whitespace_pattern.is_some(),
            Format::Regex(_) | Format::Choice(_) => false,
        }
    }

    fn write(&self, lark: &mut Lark) -> Result<String> {
        match &self.format {
            Format::JsonSchema(schema) => {
                json::check_size([schema])?;
                Ok(lark.json(self.style.apply(schema.clone(), false, &Fuel::default())?))
            }
            Format::Regex(pattern) => whole_match(pattern, &Fuel::default(), lark),
            Format::Choice(choices) => {
                ensure!(!choices.is_empty(), "the list of choices is empty");
                check_length(choices.iter().map(|choice| choice.len() + 1).sum())?;
                Ok(lark
                    .terminal(&choices.iter().map(|choice| literal(choice)).collect::<Vec<_>>().join(" | ")))
            }
            Format::Grammar(source) => grammar(source, lark),
            Format::StructuralTag(tag) => {
                json::check_size([tag])?;
                tags::write(tag, &self.style, lark)
            }
        }
    }
}

fn check_length(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_SOURCE_BYTES, "it is over {} KiB", MAX_SOURCE_BYTES >> 10);
    Ok(())
}

/// A regular expression without look-aheads, in Lark. `\d` and `\w` are ASCII, as in a JSON schema's patterns.
fn regex(pattern: &str) -> Result<String> {
    let backslashes = pattern.len() - pattern.trim_end_matches('\\').len();
    ensure!(backslashes.is_multiple_of(2), "the regular expression ends in a backslash");
    Ok(if pattern.is_empty() { literal("") } else { format!("/{}/", regex_to_lark(pattern, "dw")) })
}

/// The texts that a regular expression matches whole. It may have look-aheads.
fn whole_match(source: &str, fuel: &Fuel, lark: &mut Lark) -> Result<String> {
    check_length(source.len())?;
    // The regex crate refuses real look-aheads, but not the same characters in a class or after a backslash.
    let has_look_ahead = (source.contains("(?=") || source.contains("(?!"))
        && regex_syntax::ast::parse::Parser::new().parse(source).is_err();
    if !has_look_ahead {
        return regex(source);
    }
    let text = Text::matching(pattern::conditions(&pattern::anchored(source), fuel)?);
    text.terminal(lark)?.context("no text matches it")
}

fn grammar(source: &str, lark: &mut Lark) -> Result<String> {
    check_length(source.len())?;
    if gbnf::is_gbnf(source) { gbnf::write(source, lark) } else { Ok(lark.nested(source)) }
}

fn unusable(param: &'static str) -> impl Fn(anyhow::Error) -> Invalid {
    move |error| Invalid::new(param, format!("cannot be enforced: {error:#}"))
}

/// Translates a structure and calls into llguidance's grammar. [`Fuel`] bounds the work. With `channels`, the answer
/// is a message of the harmony format.
pub(crate) fn translate(
    structure: Option<&Structure>,
    calls: Option<&Calls>,
    channels: bool,
) -> Result<TopLevelGrammar, Invalid> {
    let mut lark = Lark::default();
    let answer = structure
        .map(|structure| structure.write(&mut lark).map_err(unusable(structure.param)))
        .transpose()?;
    let answer = answer
        .map(|answer| if channels { format!("{} ({answer})", literal(harmony::FINAL)) } else { answer });
    let start = match calls {
        Some(calls) => calls.write(answer, channels, &mut lark).map_err(unusable("tools"))?,
        None => answer.unwrap_or_default(),
    };
    Ok(lark.finish(&if channels { format!("{} ({start})", literal(harmony::ASSISTANT)) } else { start }))
}

/// A matcher that is ready for the answer's first token. With both a structure and calls, the answer is either.
pub(crate) fn compile(
    vocabulary: &Arc<Vocabulary>,
    structure: Option<&Structure>,
    calls: Option<&Calls>,
    channels: bool,
) -> Result<Matcher, Invalid> {
    let unusable = unusable(structure.map_or("tools", |structure| structure.param));
    let grammar = std::thread::scope(|scope| {
        let thread = deep_thread().spawn_scoped(scope, || translate(structure, calls, channels));
        let translated = thread.map_err(|error| unusable(error.into()))?.join();
        translated.map_err(|_| unusable(anyhow!("compiling it has panicked")))?
    })?;
    let (own, forces) = (vocabulary.clone(), !structure.is_some_and(Structure::can_dictate_without_end));
    vocabulary.deadline.run(move || own.matcher(grammar, forces)).map_err(|error| match (structure, calls) {
        (Some(_), Some(_)) => unusable(error.context("it or a tool's schema is at fault")),
        _ => unusable(error),
    })
}
