//! Packs sample rows as `sampling.cu` takes them, and reads its results.

use std::ops::Range;

use bytemuck::Zeroable;
use candle_core::{Result, bail};

use super::history::History;
use crate::abi::{DeviceSampleRow, DeviceSampledToken, Edit, HistoryEntry, U64};
use crate::{LogprobsSpec, Penalties, SampleError, SampleRow, SampledToken, TokenLogprobs};

const NONE: i32 = -1;
const NOT_FINITE: i32 = -1;
/// The mass of the best token.
const UNIT_MASS: f64 = (1u64 << 40) as f64;

pub const ROW_WORDS: usize = size_of::<DeviceSampleRow>() / 4;

const SAMPLED_WORDS: usize = size_of::<DeviceSampledToken>() / 4;

impl DeviceSampleRow {
    fn sampled_words(&self) -> usize {
        SAMPLED_WORDS + 2 * self.alternatives.max(0) as usize
    }
}

/// A number in `[0, 1)` as a fraction of 2^64.
pub fn fixed_point(uniform: f64) -> U64 {
    bytemuck::cast((uniform * 2f64.powi(64)) as u64)
}

/// What the kernel is to do with a row.
#[derive(Clone, Copy)]
pub enum Task<'a> {
    /// Choose, and keep the token at this place on the device. Without a history, the penalties become edits.
    Choose(&'a SampleRow<'a>, usize, Option<&'a History>),
    Score {
        row: usize,
        token: u32,
        report: &'a LogprobsSpec<'a>,
    },
}

/// One row, whose places count from the start of its own `words` and of its own result.
pub struct PackedArgs {
    sample_row: DeviceSampleRow,
    pub words: Vec<u32>,
    normalised: bool,
}

impl PackedArgs {
    pub fn sampled_words(&self) -> usize {
        self.sample_row.sampled_words()
    }

    /// Both ranges are final places: of the history, and of the tokens that follow it.
    pub fn penalize(&mut self, history: Range<usize>, fed: Range<usize>) {
        let row = &mut self.sample_row;
        (row.history, row.history_count) =
            (history.start as i32, (4 * history.len() / size_of::<HistoryEntry>()) as i32);
        (row.fed, row.fed_count) = (fed.start as i32, fed.len() as i32);
    }

    /// Moves the row's words and its result to these places. Returns the row, and where to read that result.
    pub fn place(&self, words: usize, sampled: usize) -> (DeviceSampleRow, OutputRange) {
        let moved = |place: i32| if place == NONE { NONE } else { place + words as i32 };
        let DeviceSampleRow { mask, grammar, edits, listed, draft, .. } = self.sample_row;
        let sample_row = DeviceSampleRow {
            mask: moved(mask),
            grammar: moved(grammar),
            edits: moved(edits),
            listed: moved(listed),
            draft: moved(draft),
            sampled: sampled as i32,
            ..self.sample_row
        };
        (sample_row, OutputRange { sample_row, normalised: self.normalised })
    }

    fn append(&mut self, words: &[u32]) -> i32 {
        self.words.extend(words);
        (self.words.len() - words.len()) as i32
    }
}

pub struct OutputRange {
    sample_row: DeviceSampleRow,
    normalised: bool,
}

impl OutputRange {
    /// The index of the word after its result.
    pub fn end(&self) -> usize {
        self.sample_row.sampled as usize + self.sample_row.sampled_words()
    }

    pub fn read(&self, results: &[u32]) -> std::result::Result<SampledToken, SampleError> {
        let (sampled, rest) = results[self.sample_row.sampled as usize..].split_at(SAMPLED_WORDS);
        let DeviceSampledToken { total_mass: [low, high], token, logit, best, rank } =
            bytemuck::cast_slice(sampled)[0];
        let token = match token {
            0.. => token as u32,
            NOT_FINITE => return Err(SampleError::NotFinite),
            _ => return Err(SampleError::AllBanned),
        };
        let scores = usize::try_from(self.sample_row.alternatives).ok().map(|count| {
            let log_sum = ((u64::from(high) << 32 | u64::from(low)) as f64 / UNIT_MASS).ln();
            let score = |logit: f32| {
                if self.normalised { (f64::from(logit) - f64::from(best) - log_sum) as f32 } else { logit }
            };
            let pairs = rest.as_chunks().0[..count].iter();
            let mut alternatives: Vec<_> =
                pairs.map(|&[token, logit]| (token, f32::from_bits(logit))).collect();
            if self.sample_row.listed == NONE {
                alternatives.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            }
            alternatives.iter_mut().for_each(|(_, logit)| *logit = score(*logit));
            TokenLogprobs { score: score(logit), rank, alternatives }
        });
        Ok(SampledToken { token, scores })
    }
}

pub struct Packer {
    /// For each token, its place in `edits`, if the edit there is for that token. So it needs no clearing.
    places: Vec<u32>,
    edits: Vec<Edit>,
}

impl Packer {
    pub fn new(vocabulary: usize) -> Self {
        Self { places: vec![0; vocabulary], edits: Vec::new() }
    }

    /// Packed arguments have at most five words for each token of the vocabulary, and a few for those that a report lists.
    pub fn pack(&mut self, task: Task, rows: usize) -> Result<PackedArgs> {
        let sample_row = DeviceSampleRow {
            given: NONE,
            mask: NONE,
            grammar: NONE,
            top_k: NONE,
            alternatives: NONE,
            listed: NONE,
            draft: NONE,
            live: 1,
            ..DeviceSampleRow::zeroed()
        };
        let mut packed = PackedArgs { sample_row, words: Vec::new(), normalised: false };
        let (row, report) = match task {
            Task::Choose(request, sampled_id, history) => {
                packed.sample_row.sampled_id = sampled_id as i32;
                self.describe(request, history, &mut packed)?;
                (request.row, request.report.as_ref())
            }
            Task::Score { row, token, report } => {
                packed.sample_row.given = self.known(token)? as i32;
                (row, Some(report))
            }
        };
        if row >= rows {
            bail!("there is no row {row} among {rows} of logits");
        }
        packed.sample_row.row = row as i32;
        if let Some(report) = report {
            (packed.sample_row.processed, packed.normalised) = (report.processed.into(), report.normalised);
            packed.sample_row.alternatives =
                report.tokens.map_or(report.top.min(self.places.len()), <[u32]>::len) as i32;
            if let Some(tokens) = report.tokens {
                tokens.iter().try_for_each(|&token| self.known(token).map(drop))?;
                packed.sample_row.listed = packed.append(tokens);
            }
        }
        Ok(packed)
    }

    fn describe(
        &mut self,
        request: &SampleRow,
        history: Option<&History>,
        packed: &mut PackedArgs,
    ) -> Result<()> {
        if let Some(filters) = request.filters {
            packed.sample_row = DeviceSampleRow {
                uniform: fixed_point(request.uniform),
                temperature: filters.temperature,
                log_min_p: filters.min_p.ln(),
                top_k: filters.top_k.filter(|&k| k < self.places.len()).map_or(NONE, |k| k.max(1) as i32),
                top_p: filters.top_p,
                ..packed.sample_row
            };
        }
        if let Some(draft) = request.draft {
            packed.sample_row.draft = packed.append(&[draft]);
        }
        let mask_words = self.places.len().div_ceil(32);
        if let Some(grammar) = request.grammar {
            packed.sample_row.grammar = packed.append(grammar);
            packed.words.resize(packed.sample_row.grammar as usize + mask_words, 0);
        }
        if let Some(allowed) = request.allowed {
            let mut mask = vec![0; mask_words];
            for &token in allowed {
                mask[self.known(token)? / 32] |= 1 << (token % 32);
            }
            packed.sample_row.mask = packed.append(&mask);
        }
        self.gather_edits(request, history)?;
        let Penalties { repetition, frequency, presence, .. } = request.penalties;
        packed.sample_row = DeviceSampleRow {
            repetition,
            frequency,
            presence,
            edit_count: self.edits.len() as i32,
            ..packed.sample_row
        };
        packed.sample_row.edits = packed.append(bytemuck::cast_slice(&self.edits));
        Ok(())
    }

    /// One edit for each token, so that the kernel needs no atomics and a long history makes no long upload.
    fn gather_edits(&mut self, request: &SampleRow, history: Option<&History>) -> Result<()> {
        let penalties = request.penalties;
        self.edits.clear();
        if history.is_none() && penalties.apply() {
            for &token in penalties.output {
                self.edit(token)?.uses += 2;
            }
        }
        if history.is_none() && penalties.repetition != 1.0 {
            for &token in penalties.prompt {
                self.edit(token)?.uses |= 1;
            }
        }
        for &(token, bias) in request.bias {
            self.edit(token)?.bias += bias;
        }
        for &token in request.banned {
            self.edit(token)?.bias = f32::NEG_INFINITY;
        }
        if let Some(history) = history {
            self.edits.iter_mut().for_each(|edit| edit.uses = history.uses(edit.token));
        }
        Ok(())
    }

    fn edit(&mut self, token: u32) -> Result<&mut Edit> {
        let index = self.known(token)?;
        let place = &mut self.places[index];
        if self.edits.get(*place as usize).is_none_or(|edit| edit.token != token) {
            *place = self.edits.len() as u32;
            self.edits.push(Edit { token, ..Edit::zeroed() });
        }
        Ok(&mut self.edits[*place as usize])
    }

    fn known(&self, token: u32) -> Result<usize> {
        if token as usize >= self.places.len() {
            bail!("there is no token {token} among {}", self.places.len());
        }
        Ok(token as usize)
    }
}
