//! The text that a schema allows in a string, for formats that write it without escapes.

use anyhow::{Context, Result};
use llguidance::derivre::{ExprRef, Regex, RegexAst, RegexBuilder};
use serde_json::Value;

use super::lark::{ANY_BYTES, Lark, literal};
use super::pattern;
use crate::schema::{Fuel, Shape};

const DATE: &str = r"([0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)-02-29)";
const TIME: &str =
    r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const UUID: &str = r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}";
/// The most work for finding one text that fits, in llguidance's units of about 100 ns.
const SEARCH_FUEL: u64 = 1_000_000;

/// The regular expression of a `format`. Other formats only describe a string, as JSON Schema has it by default.
pub fn format_expression(format: &str) -> Option<String> {
    match format {
        "date" => Some(DATE.into()),
        "time" => Some(TIME.into()),
        "date-time" => Some(format!("{DATE}T{TIME}")),
        "uuid" => Some(UUID.into()),
        _ => None,
    }
}

/// The regular expression of a `minLength` and a `maxLength`. `None` if they allow any text.
pub fn length_expression(least: usize, most: Option<usize>) -> Option<String> {
    let upper = most.map(|most| most.to_string()).unwrap_or_default();
    (least > 0 || most.is_some()).then(|| format!("(?s:.{{{least},{upper}}})"))
}

/// The conditions on a text, as regular expressions that can stand between Lark's slashes.
#[derive(Clone, Default)]
pub struct Text<'a> {
    /// It matches each of these.
    pub wanted: Vec<String>,
    /// And none of these.
    pub unwanted: Vec<String>,
    /// It does not begin with a match of these.
    pub unwanted_starts: Vec<String>,
    /// It holds none of these tags.
    pub forbidden: &'a [&'a str],
}

impl Text<'_> {
    pub fn matching(wanted: Vec<String>) -> Self {
        Self { wanted, ..Self::default() }
    }

    pub fn matcher(&self) -> Result<Regex> {
        let any = || RegexAst::ExprRef(ExprRef::ANY_BYTE_STRING);
        let expression = |source: &String| RegexAst::Regex(source.clone());
        let unwanted = (self.unwanted.iter().map(expression))
            .chain(self.unwanted_starts.iter().map(|start| RegexAst::Concat(vec![expression(start), any()])))
            .chain(
                self.forbidden
                    .iter()
                    .map(|&tag| RegexAst::Concat(vec![any(), RegexAst::Literal(tag.into()), any()])),
            );
        let all = self.wanted.iter().map(expression).chain(unwanted.map(|one| RegexAst::Not(one.into())));
        let mut builder = RegexBuilder::new();
        let all = builder.mk(&RegexAst::And(all.collect()))?;
        builder
            .into_regex_limited(all, SEARCH_FUEL)
            .context("a string's pattern, format and length are too complex together")
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.matcher()?.always_empty())
    }

    /// `None` if no text fits: a reply that had come as far as such a terminal could not go on.
    pub fn terminal(&self, lark: &mut Lark) -> Result<Option<String>> {
        if !self.wanted.is_empty() && self.is_empty()? {
            return Ok(None);
        }
        let mut conditions = vec![lark.text_without(self.forbidden)];
        conditions.extend(self.wanted.iter().map(|one| format!("/{one}/")));
        conditions.extend(self.unwanted.iter().map(|one| format!("~/{one}/")));
        conditions.extend(self.unwanted_starts.iter().map(|start| format!("~(/{start}/ {ANY_BYTES})")));
        Ok(Some(lark.terminal(&conditions.join(" & "))))
    }
}

/// A terminal for the shape's strings that are also such a `text`. `None` if there are none.
pub fn unescaped(shape: &Shape, mut text: Text, fuel: &Fuel, lark: &mut Lark) -> Result<Option<String>> {
    match shape.bounds("minLength", "maxLength")? {
        (least, Some(most)) if least > most => return Ok(None),
        (least, most) => text.wanted.extend(length_expression(least, most)),
    }
    for pattern in shape.all("pattern") {
        text.wanted.extend(pattern::conditions(pattern.as_str().context("pattern must be a string")?, fuel)?);
    }
    text.wanted.extend(shape.all("format").filter_map(Value::as_str).filter_map(format_expression));
    if !text.wanted.is_empty() || shape.values.is_some() {
        // Making a matcher is worth that many steps of reading a schema.
        fuel.spend(128)?;
    }
    let Some(values) = &shape.values else { return text.terminal(lark) };
    let mut matcher = text.matcher()?;
    let listed: Vec<_> = values
        .iter()
        .filter_map(|value| value.as_str())
        .filter(|value| matcher.is_match(value))
        .map(literal)
        .collect();
    Ok((!listed.is_empty()).then(|| lark.terminal(&listed.join(" | "))))
}
