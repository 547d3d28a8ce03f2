//! How a request's tokens are chosen, and when it stops.

use crate::Finish;
use crate::constraint::allows;

#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// 0 is greedy, and turns the three filters off.
    pub temperature: f32,
    pub top_p: f32,
    /// At least 1.
    pub top_k: Option<usize>,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub seed: Option<u64>,
    pub logit_bias: Vec<(u32, f32)>,
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Token sequences that the output may not complete.
    pub bad_words: Vec<Vec<u32>>,
    pub logprobs: Option<Logprobs>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_p: 1.0,
            top_k: None,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            seed: None,
            logit_bias: Vec::new(),
            allowed_token_ids: None,
            bad_words: Vec::new(),
            logprobs: None,
        }
    }
}

/// Which alternatives to report beside each token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Logprobs {
    pub top: usize,
    /// Reported in place of the best ones.
    pub token_ids: Option<Vec<u32>>,
    pub mode: LogprobsMode,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LogprobsMode {
    /// After biases, penalties, temperature and filters, not before.
    pub processed: bool,
    /// Logits, not log-probabilities.
    pub logits: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stopping {
    /// Lowered to the room that each prompt leaves. With 0, the prompt is only scored.
    pub max_tokens: usize,
    pub min_tokens: usize,
    pub eos_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// Sorted, once the request is made.
    pub stop_token_ids: Vec<u32>,
    pub repetition: Option<Repetition>,
}

/// Stops an output that ends in `min_count` copies of one pattern of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repetition {
    pub min_pattern_size: usize,
    pub max_pattern_size: usize,
    pub min_count: usize,
}

impl Repetition {
    /// Whether the output ends in such copies. The time is linear in the output, whatever the sizes.
    fn ends(&self, output: &[u32]) -> bool {
        let longest = self.max_pattern_size.min(output.len() / self.min_count);
        let back = |index: usize| output[output.len() - 1 - index];
        // Knuth, Morris and Pratt's table of the reversed output. A prefix less its border is its shortest period.
        let mut borders = vec![0; longest * self.min_count];
        for index in 1..borders.len() {
            let mut border = borders[index - 1];
            while border > 0 && back(index) != back(border) {
                border = borders[border - 1];
            }
            borders[index] = border + usize::from(back(index) == back(border));
        }
        (self.min_pattern_size.max(1)..=longest).any(|size| {
            let length = size * self.min_count;
            size.is_multiple_of(length - borders[length - 1])
        })
    }
}

impl Stopping {
    /// Why `output` ends with its last token, if it does.
    pub(crate) fn finish(&self, output: &[u32], max_tokens: usize) -> Option<Finish> {
        let last = output.last()?;
        if !self.ignore_eos && self.eos_token_ids.contains(last) {
            Some(Finish::Eos)
        } else if self.stop_token_ids.binary_search(last).is_ok() {
            Some(Finish::StopToken(*last))
        } else if output.len() >= max_tokens {
            Some(Finish::Length)
        } else {
            let repeats =
                output.len() >= self.min_tokens && self.repetition.is_some_and(|rule| rule.ends(output));
            repeats.then_some(Finish::Repetition)
        }
    }
}

/// The tokens that may not stand at a `position`, after as much of the `output` as is known.
pub(crate) fn banned_after(
    (output, position): (&[u32], usize),
    sampling: &Sampling,
    stopping: &Stopping,
    mask: Option<&[u32]>,
) -> Vec<u32> {
    let words = sampling.bad_words.iter().filter_map(|word| word.split_last());
    let mut banned: Vec<u32> =
        words.filter(|(_, rest)| output.ends_with(rest)).map(|(&last, _)| last).collect();
    if position < stopping.min_tokens {
        let others =
            stopping.eos_token_ids.iter().filter(|id| stopping.stop_token_ids.binary_search(id).is_err());
        let stops = others.chain(&stopping.stop_token_ids);
        // A grammar that is complete wins over `min_tokens`.
        let goes_on = |mask: &[u32]| {
            let allowed: u32 = mask.iter().map(|word| word.count_ones()).sum();
            allowed as usize > stops.clone().filter(|&&id| allows(mask, id)).count()
        };
        if mask.is_none_or(goes_on) {
            banned.extend(stops);
        }
    }
    banned
}

/// A number in `[0, 1)` that depends on nothing but its arguments, so neither batching nor preemption can
/// change a seeded output.
pub(crate) fn uniform(seed: u64, choice: usize, position: usize) -> f64 {
    (mix(mix(mix(0, seed), choice as u64), position as u64) >> 11) as f64 / (1u64 << 53) as f64
}

/// Folds `value` into `state` with the SplitMix64 finaliser.
pub(crate) fn mix(state: u64, value: u64) -> u64 {
    let mut bits = (state ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eos_comes_before_stop_tokens_and_both_before_length() {
        let stopping = Stopping { eos_token_ids: vec![2], stop_token_ids: vec![2, 5], ..Stopping::default() };
        let finishes = [2, 5, 7].map(|last| stopping.finish(&[1, last], 2));
        assert_eq!(finishes, [Finish::Eos, Finish::StopToken(5), Finish::Length].map(Some));
        assert_eq!(Stopping { ignore_eos: true, ..stopping }.finish(&[2], 9), Some(Finish::StopToken(2)));
    }

    #[test]
    fn repetition_needs_whole_copies_of_an_allowed_size() {
        let rule = Repetition { min_pattern_size: 2, max_pattern_size: 3, min_count: 3 };
        assert!(rule.ends(&[9, 1, 2, 1, 2, 1, 2]));
        assert!(!rule.ends(&[9, 9, 2, 1, 2, 1, 2]));
        assert!(!rule.ends(&[1, 1, 1, 1, 1]));
        assert!(!rule.ends(&[1, 2, 3, 4].repeat(3)));

        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let output = Vec::from_iter((0..rng.usize(..14)).map(|_| rng.u32(..2)));
            let (min, max, min_count) = (rng.usize(..4), rng.usize(3..7), rng.usize(2..4));
            let repeats = |size| {
                size <= output.len() && output.ends_with(&output[output.len() - size..].repeat(min_count))
            };
            let rule = Repetition { min_pattern_size: min, max_pattern_size: max, min_count };
            assert_eq!(rule.ends(&output), (min.max(1)..=max).any(repeats), "{rule:?} {output:?}");
        }
    }

    #[test]
    fn bad_words_ban_their_last_token_and_min_tokens_bans_stopping() {
        let sampling = Sampling { bad_words: vec![vec![4], vec![1, 2, 3]], ..Sampling::default() };
        let stopping = Stopping {
            min_tokens: 2,
            eos_token_ids: vec![0],
            stop_token_ids: vec![8],
            ..Stopping::default()
        };
        assert_eq!(banned_after((&[2], 1), &sampling, &stopping, None), [4, 0, 8]);
        assert_eq!(banned_after((&[2], 1), &sampling, &stopping, Some(&[0b1_0000_0011])), [4, 0, 8]);
        assert_eq!(banned_after((&[2], 1), &sampling, &stopping, Some(&[0b1_0000_0001])), [4]);
        assert_eq!(banned_after((&[1, 2], 2), &sampling, &stopping, None), [4, 3]);
    }

    #[test]
    fn draws_are_uniform_along_seeds_choices_and_positions() {
        let axes: [fn(usize) -> f64; 3] =
            [|at| uniform(at as u64, 0, 0), |at| uniform(7, at, 0), |at| uniform(7, 1, at)];
        for axis in axes {
            let mut pairs = [0; 16];
            for at in (0..32_000).step_by(2) {
                pairs[(axis(at) * 4.0) as usize * 4 + (axis(at + 1) * 4.0) as usize] += 1;
            }
            assert!(pairs.iter().all(|count| (880..1120).contains(count)), "{pairs:?}");
        }
    }
}
