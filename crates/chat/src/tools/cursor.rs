//! Looks ahead in text that may not be complete. Every look is bounded, which keeps the parsers linear.

/// The longest name of a tool or a parameter.
pub const MAX_WORD_BYTES: usize = 256;
const MAX_SPACE_BYTES: usize = 32;

/// A parser cannot go on until more text has come.
pub struct Wait;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub text: &'a str,
    /// No more text will come.
    pub last: bool,
}

impl<'a> Cursor<'a> {
    /// Moves past the pattern if it comes next. In it, `~` is optional white space and `$` the end of the output.
    pub fn eat(&mut self, pattern: &str) -> Result<bool, Wait> {
        let (text, mut at) = (self.text.as_bytes(), 0);
        for wanted in pattern.bytes() {
            if wanted == b'~' {
                at += text[at..]
                    .iter()
                    .take(MAX_SPACE_BYTES)
                    .take_while(|byte| byte.is_ascii_whitespace())
                    .count();
            }
            match (wanted, text.get(at)) {
                (_, None) if !self.last => return Err(Wait),
                (b'~', _) | (b'$', None) => {}
                (_, Some(&byte)) if byte == wanted && wanted != b'$' => at += 1,
                _ => return Ok(false),
            }
        }
        self.text = &self.text[at..];
        Ok(true)
    }

    /// Whether any of the patterns comes next, without moving past it.
    pub fn sees(self, patterns: &[&str]) -> Result<bool, Wait> {
        for pattern in patterns {
            if { self }.eat(pattern)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves past `before`, a word on one line, and `after`, if they come next. Returns the word.
    pub fn enclosed(&mut self, before: &str, after: &str) -> Result<Option<&'a str>, Wait> {
        let mut ahead = *self;
        if !ahead.eat(before)? {
            return Ok(None);
        }
        let word = ahead.text;
        loop {
            let length = word.len() - ahead.text.len();
            if ahead.eat(after)? {
                *self = ahead;
                return Ok(Some(&word[..length]));
            }
            if length >= MAX_WORD_BYTES || ahead.text.is_empty() || ahead.next()? == '\n' {
                return Ok(None);
            }
        }
    }

    pub fn peek(self) -> Result<char, Wait> {
        self.text.chars().next().ok_or(Wait)
    }

    pub fn next(&mut self) -> Result<char, Wait> {
        self.peek().inspect(|next| self.text = &self.text[next.len_utf8()..])
    }

    /// Moves past one character, and then up to the next of `stops`.
    pub fn run(&mut self, stops: &[char]) -> Result<&'a str, Wait> {
        let first = self.peek()?.len_utf8();
        let end = self.text[first..].find(stops).map_or(self.text.len(), |stop| first + stop);
        let run;
        (run, self.text) = self.text.split_at(end);
        Ok(run)
    }
}
