//! What to do with a row of logits. The fields of [`SampleRow`] stand in the order in which they apply.

use candle_core::Tensor;

#[derive(Clone, Copy, Debug)]
pub struct SampleRow<'a> {
    pub row: usize,
    /// A bit for each token that a grammar allows; missing words ban. Unlike the rest, it shapes raw scores too.
    pub grammar: Option<&'a [u32]>,
    /// If given, every other token is banned.
    pub allowed: Option<&'a [u32]>,
    pub banned: &'a [u32],
    pub bias: &'a [(u32, f32)],
    pub penalties: Penalties<'a>,
    /// `None` takes the likeliest token, and the lowest id among equals.
    pub filters: Option<Filters>,
    /// In `[0, 1)`: where the sample falls in the cumulative distribution, taken in the order of token ids.
    pub uniform: f64,
    /// In a [`crate::PendingSpan`], what takes the place of `uniform` if one draft is accepted, if two are, and so on.
    pub later_uniforms: &'a [f64],
    /// The draft that follows this row, if the host knows it. The device notes for a pending span whether it is right.
    pub draft: Option<u32>,
    pub report: Option<LogprobsSpec<'a>>,
}

/// Takes the likeliest token of the first row as it is, and reports nothing.
pub const GREEDY: SampleRow = SampleRow {
    row: 0,
    grammar: None,
    allowed: None,
    banned: &[],
    bias: &[],
    penalties: Penalties {
        prompt: &[],
        output: &[],
        fed: 0,
        sequence: (0, 0),
        repetition: 1.0,
        frequency: 0.0,
        presence: 0.0,
    },
    filters: None,
    uniform: 0.0,
    later_uniforms: &[],
    draft: None,
    report: None,
};

/// What a row of logits has to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NeededLogits {
    All,
    /// Only its best logit. The others may be anything lower, so ranks need not gather them.
    Best,
}

impl NeededLogits {
    pub fn by(sample_rows: &[SampleRow]) -> Self {
        let takes_best = |row: &SampleRow| {
            matches!(
                row,
                SampleRow {
                    grammar: None,
                    allowed: None,
                    banned: [],
                    bias: [],
                    filters: None,
                    report: None,
                    ..
                }
            ) && !row.penalties.apply()
        };
        if sample_rows.iter().all(takes_best) { Self::Best } else { Self::All }
    }
}

/// The tokens that the first columns of some logits stand for. Any further columns are padding.
#[derive(Clone, Debug)]
pub enum LogitIds {
    Range(std::ops::Range<usize>),
    /// U32, on the device.
    Table(Tensor),
}

impl LogitIds {
    /// The width of a row of [`crate::Backend::best_logits`]: the logit, its token, and padding.
    pub const BEST_WIDTH: usize = 4;
}

#[derive(Clone, Copy, Debug)]
pub struct Penalties<'a> {
    pub prompt: &'a [u32],
    pub output: &'a [u32],
    /// Only for a replay: the output goes on with so many of the batch's tokens, which end with this row's.
    pub fed: usize,
    /// Identifies the sequence, so that a replay counts only the output that is new.
    pub sequence: (u64, usize),
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or output.
    pub repetition: f32,
    /// Subtracted for each time that a token occurs in the output.
    pub frequency: f32,
    /// Subtracted once from each token that occurs in the output.
    pub presence: f32,
}

impl Penalties<'_> {
    /// Whether any of them changes a logit.
    pub fn apply(&self) -> bool {
        (self.repetition, self.frequency, self.presence) != (1.0, 0.0, 0.0)
    }

    /// Keeps a finite logit finite, however extreme the penalty.
    pub(crate) fn repeated(&self, logit: f32) -> f32 {
        let penalised = if logit > 0.0 { logit / self.repetition } else { logit * self.repetition };
        if logit.is_finite() { penalised.clamp(-1e30, 1e30) } else { logit }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Filters {
    pub temperature: f32,
    pub min_p: f32,
    pub top_k: Option<usize>,
    pub top_p: f32,
}

/// Which scores to return beside a token.
#[derive(Clone, Copy, Debug)]
pub struct LogprobsSpec<'a> {
    /// How many of the best tokens to list.
    pub top: usize,
    /// Tokens to list in their place.
    pub tokens: Option<&'a [u32]>,
    /// Score the row as it is sampled from, not as the model gave it.
    pub processed: bool,
    /// Log-probabilities rather than logits.
    pub normalised: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogprobs {
    pub score: f32,
    /// 1 for the best token.
    pub rank: u32,
    pub alternatives: Vec<(u32, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: u32,
    pub scores: Option<TokenLogprobs>,
}

/// One for each sample row, in their order.
pub type SampleResults = Vec<Result<SampledToken, SampleError>>;

/// Why one row gave no token. Other rows are not affected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SampleError {
    NotFinite,
    AllBanned,
}
