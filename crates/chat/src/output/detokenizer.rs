//! Bytes to text, a token at a time, never giving out part of a character.

#[derive(Default)]
pub struct Detokenizer {
    /// The bytes of the latest tokens, while they end inside a character.
    held: Vec<u8>,
}

impl Detokenizer {
    /// The text that these bytes would release.
    pub fn peek(&self, bytes: &[u8]) -> String {
        if self.stays_open(bytes) {
            String::new()
        } else {
            String::from_utf8_lossy(&[&self.held, bytes].concat()).into_owned()
        }
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        let text = self.peek(bytes);
        self.held.extend(bytes);
        if !text.is_empty() {
            self.held.clear();
        }
        text
    }

    /// The whole characters that are still held.
    pub fn finish(&mut self) -> String {
        let held = std::mem::take(&mut self.held);
        String::from_utf8_lossy(&held[..held.len() - unfinished(&held)]).into_owned()
    }

    fn stays_open(&self, bytes: &[u8]) -> bool {
        unfinished(&[&self.held[self.held.len().saturating_sub(3)..], bytes].concat()) > 0
    }
}

/// How many of the last bytes begin a character that more bytes could complete.
fn unfinished(bytes: &[u8]) -> usize {
    let tail =
        bytes[bytes.len().saturating_sub(3)..].utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_that_completes_a_character_carries_it() {
        let mut detokenizer = Detokenizer::default();
        let pieces: [&[u8]; 5] = [b"a\xf0", b"\x9f\xa6", b"\x99", b"\xff", b"b\xc3"];
        assert_eq!(pieces.map(|piece| detokenizer.push(piece)), ["", "", "a🦙", "\u{fffd}", ""]);
        assert_eq!(detokenizer.finish(), "b");
    }

    #[test]
    fn any_cut_of_any_bytes_gives_the_text_of_the_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        let alphabet = "aé世🦙".as_bytes();
        for _ in 0..2000 {
            let mut bytes: Vec<u8> =
                (0..4).flat_map(|_| alphabet[rng.usize(..5)..rng.usize(5..=10)].to_vec()).collect();
            bytes.push(b'.');
            let mut detokenizer = Detokenizer::default();
            let text: String = bytes.chunks(rng.usize(1..5)).map(|piece| detokenizer.push(piece)).collect();
            assert_eq!(text, String::from_utf8_lossy(&bytes));
        }
    }
}
