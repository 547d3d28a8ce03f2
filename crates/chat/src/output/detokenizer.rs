//! Bytes to text, a token at a time, never giving out part of a character.

/// A run of tokens that each end inside a character is held back only up to this size, since the text of every
/// alternative of every token repeats what is held.
const MOST_HELD_BYTES: usize = 32;

#[derive(Default)]
pub struct Detokenizer {
    /// The bytes of the latest tokens, while they end inside a character.
    held: Vec<u8>,
}

impl Detokenizer {
    /// The text that these bytes would release.
    pub fn peek(&self, bytes: &[u8]) -> String {
        let all = [&self.held, bytes].concat();
        String::from_utf8_lossy(&all[..released(&all)]).into_owned()
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.held.extend(bytes);
        let count = released(&self.held);
        String::from_utf8_lossy(self.held.drain(..count).as_slice()).into_owned()
    }

    /// The whole characters that are still held.
    pub fn finish(&mut self) -> String {
        let held = std::mem::take(&mut self.held);
        String::from_utf8_lossy(&held[..held.len() - unfinished(&held)]).into_owned()
    }
}

/// How many of these bytes can be given out as text now.
fn released(bytes: &[u8]) -> usize {
    match unfinished(bytes) {
        1.. if bytes.len() <= MOST_HELD_BYTES => 0,
        open => bytes.len() - open,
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
    fn a_run_of_tokens_that_end_inside_characters_is_not_held_for_ever() {
        let (mut detokenizer, bytes) = (Detokenizer::default(), "世".repeat(1000).into_bytes());
        let mut text = detokenizer.push(&bytes[..1]);
        for piece in bytes[1..].chunks(3) {
            assert!(detokenizer.peek(b".").len() <= MOST_HELD_BYTES + 3);
            text += &detokenizer.push(piece);
        }
        assert_eq!(text.as_bytes(), bytes);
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
