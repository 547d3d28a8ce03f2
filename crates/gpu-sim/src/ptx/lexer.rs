//! Cuts PTX into words, strings and single marks.

use crate::error::fault;

#[derive(Clone)]
pub struct Lexer<'a> {
    pub rest: &'a str,
    pub line: u32,
}

impl<'a> Lexer<'a> {
    /// The next token, which is empty at the end of the text.
    pub fn peek(&mut self) -> &'a str {
        loop {
            let bytes = self.rest.as_bytes();
            let through = |end: &str| self.rest[1..].find(end).map_or(bytes.len(), |at| at + 1 + end.len());
            let skipped = match bytes {
                [] => return "",
                [byte, ..] if byte.is_ascii_whitespace() => 1,
                [b'/', b'/', ..] => through("\n"),
                [b'/', b'*', ..] => through("*/"),
                [b'"', ..] => return &self.rest[..through("\"")],
                _ => match &self.rest[..word_length(bytes)] {
                    "" => return &self.rest[..self.rest.ceil_char_boundary(1)],
                    // Debugging directives end with their line, not with a semicolon.
                    ".loc" | ".file" => through("\n"),
                    word => return word,
                },
            };
            self.line += bytes[..skipped].iter().filter(|&&byte| byte == b'\n').count() as u32;
            self.rest = &self.rest[skipped..];
        }
    }

    pub fn take(&mut self) -> Result<&'a str, String> {
        let token = self.peek();
        if token.is_empty() {
            fault!("the PTX ends too soon");
        }
        self.rest = &self.rest[token.len()..];
        Ok(token)
    }

    /// Takes the next token if it is this one.
    pub fn accept(&mut self, token: &str) -> bool {
        self.peek() == token && self.take().is_ok()
    }

    pub fn expect(&mut self, token: &str) -> Result<(), String> {
        if self.accept(token) { Ok(()) } else { fault!("expected `{token}` but found `{}`", self.peek()) }
    }

    /// The bits of an integer or of a float in hexadecimal.
    pub fn number(&mut self) -> Result<u64, String> {
        let negative = self.accept("-");
        let token = self.take()?;
        let (digits, radix) = match token.trim_end_matches('U').split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => (digits, 16),
            _ => (token.trim_end_matches('U'), if token.starts_with('0') { 8 } else { 10 }),
        };
        let Ok(bits) = u64::from_str_radix(digits, radix) else { fault!("unknown kind of number `{token}`") };
        Ok(if negative { bits.wrapping_neg() } else { bits })
    }

    /// Skips a declaration, up to its semicolon or the end of its body.
    pub fn skip_declaration(&mut self) -> Result<(), String> {
        let mut depth = 0;
        loop {
            match self.take()? {
                "{" => depth += 1,
                "}" if depth > 1 => depth -= 1,
                "}" => return Ok(()),
                ";" if depth == 0 => return Ok(()),
                _ => {}
            }
        }
    }
}

fn word_length(bytes: &[u8]) -> usize {
    let mut length = 0;
    loop {
        length += match &bytes[length..] {
            [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => 1,
            [b':', b':', ..] => 2,
            _ => return length,
        };
    }
}
