//! minijinja's operators cannot be replaced, so where they differ from Jinja's, the source is rewritten to call
//! functions: around the operands of `~`, for `%` after a string, and around what a `for` loops over.

use std::collections::BTreeMap;

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

pub const AS_TEXT: &str = "_as_text";
pub const AS_ITEMS: &str = "_as_items";
pub const PERCENT: &str = "_percent";

const KEYWORDS: [&str; 8] = ["and", "or", "not", "if", "else", "in", "recursive", "for"];

/// A source with faults stays as it is, for the compiler to name them.
pub fn rewritten(source: &str, syntax: SyntaxConfig) -> String {
    let Ok(tokens) = tokenize(source, false, syntax).collect::<Result<Vec<_>, _>>() else {
        return source.into();
    };
    let tokens = Tokens(tokens);
    // The calls to insert, by first and last token. The longer of two that begin together is the outer one.
    let mut calls = BTreeMap::new();
    let mut wrap = |first: usize, last: usize, opening: String, closing: &'static str| {
        if first <= last && last < tokens.0.len() {
            calls.insert((first, usize::MAX - last, closing == ")"), (last, opening, closing));
        }
    };
    let mut percents = Vec::new();
    for (at, (token, span)) in tokens.0.iter().enumerate() {
        match token {
            Token::Tilde => {
                let start = tokens.reach(at, -1, |at| tokens.ends_term(at));
                let end = tokens.reach(at, 1, |at| tokens.ends_term(at));
                wrap(start, at - 1, format!("{AS_TEXT}("), ")");
                wrap(at + 1, end, format!("{AS_TEXT}("), ")");
            }
            Token::Mod if matches!(tokens.get(at - 1), Some(Token::Str(_) | Token::String(_))) => {
                let is_factor = |at| {
                    matches!(tokens.get(at), Some(Token::Mul | Token::Div | Token::FloorDiv | Token::Mod))
                };
                wrap(
                    at + 1,
                    tokens.reach(at, 1, |at| tokens.ends_term(at) || is_factor(at)),
                    format!("|{PERCENT}("),
                    ")",
                );
                percents.push(span.start_offset as usize);
            }
            Token::Ident("for") if matches!(tokens.get(at - 1), Some(Token::BlockStart)) => {
                let word = |at, words: &[&str]| tokens.keyword(at).is_some_and(|word| words.contains(&word));
                let before = tokens.reach(at, 1, |at| word(at, &["in"])) + 1;
                wrap(
                    before + 1,
                    tokens.reach(before, 1, |at| word(at, &["if", "recursive"])),
                    format!("{AS_ITEMS}(("),
                    "))",
                );
            }
            _ => {}
        }
    }

    let (mut openings, mut closings) = (BTreeMap::<_, String>::new(), BTreeMap::<_, String>::new());
    for ((first, ..), (last, opening, closing)) in calls {
        *openings.entry(tokens.0[first].1.start_offset as usize).or_default() += &format!(" {opening}");
        *closings.entry(tokens.0[last].1.end_offset as usize).or_default() += closing;
    }
    let mut out = String::new();
    for (offset, symbol) in source.char_indices() {
        out.extend(closings.remove(&offset).into_iter().chain(openings.remove(&offset)));
        out.extend(Some(symbol).filter(|_| percents.binary_search(&offset).is_err()));
    }
    out
}

struct Tokens<'a>(Vec<(Token<'a>, Span)>);

impl Tokens<'_> {
    fn get(&self, at: usize) -> Option<&Token<'_>> {
        self.0.get(at).map(|(token, _)| token)
    }

    /// The keyword at this token, unless it is a name that only looks like one, as in `x.if` or `x is not in(y)`.
    fn keyword(&self, at: usize) -> Option<&str> {
        let Token::Ident(word) = *self.get(at)? else { return None };
        match (self.get(at.wrapping_sub(2)), self.get(at - 1)?) {
            (_, Token::Dot | Token::Pipe | Token::Ident("is"))
            | (Some(Token::Ident("is")), Token::Ident("not")) => None,
            (_, Token::BlockStart) => Some(word),
            _ => KEYWORDS.contains(&word).then_some(word),
        }
    }

    /// Whether the token binds no tighter than `~`.
    fn ends_term(&self, at: usize) -> bool {
        use Token::*;
        match self.get(at) {
            Some(Tilde | Comma | Colon | Assign | Eq | Ne | Gt | Gte | Lt | Lte) => true,
            // After an operand these add or subtract. Elsewhere they are signs, which bind tighter.
            Some(Plus | Minus) => match self.get(at - 1) {
                Some(Ident(_)) => self.keyword(at - 1).is_none(),
                other => matches!(
                    other,
                    Some(
                        Str(_)
                            | String(_)
                            | Int(_)
                            | Int128(_)
                            | Float(_)
                            | ParenClose
                            | BracketClose
                            | BraceClose
                    )
                ),
            },
            _ => self.keyword(at).is_some(),
        }
    }

    /// The furthest token in a direction before a `stop`, within the same brackets and the same tag.
    fn reach(&self, from: usize, direction: isize, stop: impl Fn(usize) -> bool) -> usize {
        use Token::*;
        let (mut at, mut depth) = (from, 0);
        loop {
            let next = at.wrapping_add_signed(direction);
            match self.get(next) {
                None | Some(VariableStart | VariableEnd | BlockStart | BlockEnd) => return at,
                Some(ParenOpen | BracketOpen | BraceOpen) => depth += direction,
                Some(ParenClose | BracketClose | BraceClose) => depth -= direction,
                _ if depth == 0 && stop(next) => return at,
                _ => {}
            }
            if depth < 0 {
                return at;
            }
            at = next;
        }
    }
}
