//! Turns a custom tool's grammar into a `pattern` for its one parameter.
//!
//! A call holds that text escaped or between tags, where llguidance can enforce a regular expression but no grammar.
//! So rules are expanded in place. Repetition is exact, also where a rule calls itself first or last. Other recursion
//! is unrolled as deep as the size allows, which admits less than the grammar does, but never more.

mod parser;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use self::parser::{Expression, Grammar};
use super::{check_length, pattern};
use crate::schema::Fuel;

const MAX_UNROLLING: usize = 8;
/// The most steps of expanding one grammar. Eight of them cost one unit of [`Fuel`].
const MAX_STEPS: usize = 200_000;
const MAX_PATTERN_BYTES: usize = 64 << 10;
/// The parser of regular expressions allows 250 levels of nesting, and each level here makes up to three.
const MAX_DEPTH: usize = 72;

/// `grammar` has a `syntax` and a `definition`.
pub fn pattern_of(grammar: &Value, fuel: &Fuel) -> Result<String> {
    let definition = grammar["definition"].as_str().context("its grammar has no definition")?;
    check_length(definition.len())?;
    match grammar["syntax"].as_str() {
        Some("regex") => Ok(pattern::anchored(definition)),
        Some("lark") => unrolled(parser::parse(definition)?, fuel).map(|whole| pattern::anchored(&whole)),
        _ => bail!("its grammar's syntax must be lark or regex"),
    }
}

fn unrolled(Grammar { rules, ignored }: Grammar, fuel: &Fuel) -> Result<String> {
    let rules = rules.into_iter().map(|(name, body)| (name.clone(), as_loops(&name, body))).collect();
    let ignored = Expression::Choice(ignored).repeated(0, None);
    let mut expander = Expander {
        rules: &rules,
        steps: 0,
        ignored: String::new(),
        open: Vec::new(),
        spare: 0,
        is_cut: false,
    };
    expander.ignored = expander.expand(&ignored, true, 0)?.unwrap_or_default();
    let mut deepest = None;
    for unrolling in 0..=MAX_UNROLLING {
        (expander.spare, expander.is_cut) = (unrolling, false);
        match expander.expand(&Expression::Name("start".into()), false, 0) {
            Ok(whole) => deepest = whole,
            Err(_) if deepest.is_some() => break,
            Err(error) => return Err(error),
        }
        if !expander.is_cut {
            break;
        }
    }
    fuel.spend(expander.steps / 8)?;
    Ok(deepest.context("no text follows its grammar")? + &expander.ignored)
}

/// Arden's rule: `a: a x | y a | z` is `y* z x*`.
fn as_loops(name: &str, body: Expression) -> Expression {
    let is_call =
        |part: Option<&Expression>| matches!(part, Some(Expression::Name(called)) if called == name);
    let (mut before, mut middle, mut after) = (Vec::new(), Vec::new(), Vec::new());
    for mut parts in body.into_branches().into_iter().map(Expression::into_parts) {
        // `x (y a)?` is `x | x y a`.
        if let Some(Expression::Repeat { inner, least: 0, most: Some(1) }) = parts.last()
            && let tail = inner.clone().into_parts()
            && is_call(tail.last())
        {
            parts.pop();
            middle.push(Expression::Sequence(parts.clone()));
            parts.extend(tail);
        }
        if is_call(parts.first()) {
            after.push(Expression::Sequence(parts.split_off(1)));
        } else if is_call(parts.last()) {
            parts.pop();
            before.push(Expression::Sequence(parts));
        } else {
            middle.push(Expression::Sequence(parts));
        }
    }
    let any_number = |branches| Expression::Choice(branches).repeated(0, None);
    Expression::Sequence(vec![any_number(before), Expression::Choice(middle), any_number(after)])
}

struct Expander<'a> {
    rules: &'a HashMap<String, Expression>,
    steps: usize,
    /// What `%ignore` allows before each terminal.
    ignored: String,
    /// The rules that are being expanded.
    open: Vec<&'a str>,
    /// How often a rule may be entered again while it is open.
    spare: usize,
    /// A recursion has been cut off, so deeper unrolling would admit more.
    is_cut: bool,
}

impl<'a> Expander<'a> {
    /// `None` if no text matches. `depth` counts the groups around the result.
    fn expand(&mut self, expression: &Expression, in_terminal: bool, depth: usize) -> Result<Option<String>> {
        self.steps += 1 + self.ignored.len() / 256;
        ensure!(self.steps <= MAX_STEPS, "its grammar is too complex");
        ensure!(depth.max(self.open.len()) < MAX_DEPTH, "its grammar nests over {MAX_DEPTH} deep");
        let ignored = if in_terminal { String::new() } else { self.ignored.clone() };
        let mut all = |parts: &[Expression], depth| {
            let (mut expanded, mut bytes) = (Vec::new(), 0);
            for part in parts {
                expanded.push(self.expand(part, in_terminal, depth)?);
                bytes += expanded.last().and_then(Option::as_ref).map_or(0, String::len);
                ensure!(bytes <= MAX_PATTERN_BYTES, "its grammar expands to over {MAX_PATTERN_BYTES} bytes");
            }
            Ok(expanded)
        };
        Ok(match expression {
            Expression::Pattern(text) => {
                self.steps += text.len() / 256;
                Some(ignored + text)
            }
            Expression::Sequence(parts) => all(parts, depth)?.into_iter().collect(),
            Expression::Choice(branches) => {
                let branches = all(branches, depth + usize::from(branches.len() > 1))?;
                match &Vec::from_iter(branches.into_iter().flatten())[..] {
                    [] => None,
                    [only] => Some(only.clone()),
                    several => Some(format!("(?:{})", several.join("|"))),
                }
            }
            Expression::Repeat { inner, least, most } => match self.expand(inner, in_terminal, depth + 1)? {
                None => (*least == 0).then(String::new),
                Some(inner) => Some(format!(
                    "(?:{inner}){{{least},{}}}",
                    most.map(|most| most.to_string()).unwrap_or_default()
                )),
            },
            Expression::Name(name) if name.contains(char::is_uppercase) => {
                self.call(name, true, depth)?.map(|text| ignored + &text)
            }
            Expression::Name(name) => self.call(name, in_terminal, depth)?,
        })
    }

    fn call(&mut self, name: &str, in_terminal: bool, depth: usize) -> Result<Option<String>> {
        let (name, body) = self
            .rules
            .get_key_value(name)
            .with_context(|| format!("its grammar does not define {name:?}"))?;
        if self.open.iter().filter(|open| **open == name).count() > self.spare {
            self.is_cut = true;
            return Ok(None);
        }
        self.open.push(name);
        let expanded = self.expand(body, in_terminal, depth);
        self.open.pop();
        expanded
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn compiled(definition: &str) -> Result<regex::Regex> {
        let pattern = pattern_of(&json!({ "syntax": "lark", "definition": definition }), &Fuel::default())?;
        Ok(regex::Regex::new(&pattern)?)
    }

    #[test]
    fn a_lark_grammar_becomes_a_pattern_for_the_same_texts() {
        let many = vec!["1"; 500].join(",");
        let sums = "?start: sum\nsum: sum \"+\" product -> add\n  | product\nproduct: atom (\"*\" atom)*\n\
                    atom: INT | \"(\" sum \")\" // any\n%import common (INT, WS_INLINE)\n%ignore WS_INLINE";
        for (definition, good, bad) in [
            (sums, &["1 + 22*(3+(4 *(5+6))) ", "7"][..], &["1 2", "(1", "1+", ""][..]),
            ("start: ITEM (\",\" start)?\nITEM.2: \"0\"..\"9\"", &[&many], &["1,", "a"]),
            ("start: \"ab\"i~2..3 [/x\\/./s] \"\\n\"{1,2}", &["aBAb\n", "ababx/\n\n\n"], &["ab\n", "abab"]),
            ("# a comment\r\n!start: A+ |\r\n%import common.LETTER -> A\r\n", &["", "aZ"], &["1"]),
        ] {
            let pattern = compiled(definition).unwrap();
            good.iter().for_each(|text| assert!(pattern.is_match(text), "{definition} refuses {text:?}"));
            bad.iter().for_each(|text| assert!(!pattern.is_match(text), "{definition} takes {text:?}"));
        }
    }

    #[test]
    fn a_grammar_that_cannot_be_used_says_why() {
        let doubling: String = (0..40).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)).collect();
        for (definition, phrase) in [
            ("a: \"x\"", "does not define \"start\""),
            ("start: \"x\" start", "no text"),
            ("start: \"x\"\nb: (\"y\"", "line 2"),
            ("start: A\n%import common.NOTHING -> A", "NOTHING"),
            ("start: /^a/", "assertion"),
            (&format!("start: r0\n{doubling}r40: \"x\""), "too complex"),
            (&format!("start: r30\n{doubling}r40: \"{}\"", "x".repeat(100)), "expands to over"),
            (&format!("start: {}", "(".repeat(10_000)), "nests"),
        ] {
            let error = format!("{:#}", compiled(definition).unwrap_err());
            assert!(error.contains(phrase), "{error}");
        }
    }
}
