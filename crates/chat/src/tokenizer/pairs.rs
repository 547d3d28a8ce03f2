//! One text or two within a limit, with the special tokens and token types that the tokenizer gives them.

use sconce_engine::Invalid;
use tokenizers::{Encoding, PostProcessor, Token};

use super::{Tokenizer, check_size, untokenizable};

/// Tokens, and the index of the first whose type is 1.
pub type Segments = (Vec<u32>, Option<usize>);

/// How many tokens of each text stay, if the longer always loses a token until both fit in `room`.
pub fn longest_first(lengths: [usize; 2], room: usize) -> [usize; 2] {
    let (shorter, mut kept) = (usize::from(lengths[0] > lengths[1]), [0; 2]);
    kept[shorter] = lengths[shorter].min(room / 2);
    kept[1 - shorter] = lengths[1 - shorter].min(room - kept[shorter]);
    kept
}

impl Tokenizer {
    /// `within` is a limit on the result, and whether the texts then lose their starts and not their ends.
    pub(crate) fn join(
        &self,
        first: Vec<u32>,
        second: Option<Vec<u32>>,
        add_special_tokens: bool,
        within: Option<(usize, bool)>,
    ) -> Result<Segments, Invalid> {
        let processor = self.inner.get_post_processor().filter(|_| add_special_tokens);
        let added = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
        let (most, drops_start) = within.unwrap_or((usize::MAX, false));
        let kept =
            longest_first([first.len(), second.as_ref().map_or(0, Vec::len)], most.saturating_sub(added));
        let encoding = |ids: Vec<u32>, segment: usize| {
            let start = if drops_start { ids.len() - kept[segment] } else { 0 };
            let tokens =
                ids[start..][..kept[segment]].iter().map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), segment as u32)
        };
        let (first, second) = (encoding(first, 0), second.map(|ids| encoding(ids, 1)));
        let joined = self.inner.post_process(first, second, add_special_tokens).map_err(untokenizable)?;
        Ok((joined.get_ids().into(), joined.get_type_ids().iter().position(|&kind| kind == 1)))
    }

    /// The text before the token at index `count`.
    pub(crate) fn prefix<'a>(&self, text: &'a str, count: usize) -> Result<&'a str, Invalid> {
        check_size(text)?;
        let encoding = self.inner.encode(text, false).map_err(untokenizable)?;
        Ok(encoding
            .get_offsets()
            .get(count)
            .map_or(text, |&(start, _)| &text[..text.floor_char_boundary(start)]))
    }
}

#[test]
fn the_longer_text_loses_its_tokens_first() {
    for (lengths, room, kept) in [
        ([3, 20], 10, [3, 7]),
        ([20, 3], 10, [7, 3]),
        ([8, 8], 9, [4, 5]),
        ([9, 0], 4, [4, 0]),
        ([2, 3], 10, [2, 3]),
    ] {
        assert_eq!(longest_first(lengths, room), kept);
    }
}
