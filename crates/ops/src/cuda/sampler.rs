//! Runs the sampling kernel through buffers of a fixed size. Rows that do not fit wait for the earlier ones, so no
//! request's settings can ask for more memory.

use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::memory::{Buffer, address};
use super::pinned::Pinned;
use super::sample_rows::{OutputRange, Packer, ROW_WORDS, Task};
use crate::abi::{DeviceSampleRow, LOGIT_GROUPS, SampleArgs};
use crate::plan::{packed_words, sampled_words};
use crate::{LogprobsSpec, SampleResults, SampleRow, TokenLogprobs};

/// The fewest groups that a block takes.
const MIN_GROUPS: usize = 4;
/// The kernel's keys have 23 bits for a token's id.
const MAX_TOKENS: usize = 1 << 23;

/// A buffer on each side, of which the first `used` words belong to launches that have not been read.
struct StagingBuffer {
    host: Pinned,
    device: Buffer,
    used: usize,
}

impl StagingBuffer {
    fn new(cuda: &Cuda, words: usize) -> Result<Self> {
        let device = Buffer::new(&cuda.gpu.device, DType::U32, words)?;
        Ok(Self { host: Pinned::new(&cuda.gpu, words)?, device, used: 0 })
    }

    fn has_room(&self, words: usize) -> bool {
        self.used + words <= self.device.tensor.elem_count()
    }
}

/// Rows that are not launched yet.
#[derive(Default)]
struct Launch {
    sample_rows: Vec<DeviceSampleRow>,
    words: Vec<u32>,
    sampled_words: usize,
}

pub struct Sampler {
    cuda: Cuda,
    packer: Packer,
    packed_args: StagingBuffer,
    sampled_tokens: StagingBuffer,
    /// The tokens of the latest step's sample rows.
    pub sampled_id: Buffer,
    unread: Vec<OutputRange>,
    results: SampleResults,
}

impl Sampler {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let capacity = &cuda.capacity;
        if capacity.vocabulary > MAX_TOKENS {
            bail!(
                "on a GPU the vocabulary may have at most {MAX_TOKENS} tokens, not {}",
                capacity.vocabulary
            );
        }
        Ok(Self {
            cuda: cuda.clone(),
            packer: Packer::new(capacity.vocabulary),
            packed_args: StagingBuffer::new(cuda, packed_words(capacity))?,
            sampled_tokens: StagingBuffer::new(cuda, sampled_words(capacity))?,
            sampled_id: Buffer::new(&cuda.gpu.device, DType::U32, capacity.rows)?,
            unread: Vec::new(),
            results: Vec::new(),
        })
    }

    /// In `sampled_id`, the tokens follow the `in_graph` that the step's graph has sampled.
    pub fn sample(&mut self, logits: &Tensor, requests: &[SampleRow], in_graph: usize) -> Result<()> {
        let earlier = in_graph + self.results.len() + self.unread.len();
        if earlier + requests.len() > self.cuda.capacity.rows {
            bail!("a step has more sample rows than it can have rows");
        }
        self.submit(
            logits,
            requests
                .iter()
                .zip(earlier..)
                .map(|(request, sampled_id)| Task::Choose(request, sampled_id, None)),
        )
    }

    pub fn collect(&mut self) -> Result<SampleResults> {
        self.read()?;
        Ok(std::mem::take(&mut self.results))
    }

    pub fn score(
        &mut self,
        logits: &Tensor,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> Result<Vec<TokenLogprobs>> {
        // The sample rows of the step before may not have been collected yet.
        let requests = self.results.len() + self.unread.len();
        self.submit(
            logits,
            tokens.iter().enumerate().map(|(row, &token)| Task::Score { row, token, report }),
        )?;
        self.read()?;
        let spoilt = TokenLogprobs { score: f32::NAN, rank: 1, alternatives: Vec::new() };
        let scores =
            self.results.drain(requests..).map(|result| result.ok().and_then(|sampled| sampled.scores));
        Ok(scores.map(|scores| scores.unwrap_or_else(|| spoilt.clone())).collect())
    }

    fn submit<'a>(&mut self, logits: &Tensor, tasks: impl Iterator<Item = Task<'a>>) -> Result<()> {
        let (rows, mut launch) = (logits.dim(0)?, Launch::default());
        for task in tasks {
            let packed = self.packer.pack(task, rows)?;
            let words =
                (launch.sample_rows.len() + 1) * ROW_WORDS + launch.words.len() + packed.words.len() + 1;
            let fits = self.packed_args.has_room(words)
                && self.sampled_tokens.has_room(launch.sampled_words + packed.sampled_words());
            if !fits || launch.sample_rows.len() == self.cuda.capacity.logit_rows() {
                self.start(logits, std::mem::take(&mut launch))?;
                self.read()?;
            }
            let (sample_row, output_range) =
                packed.place(launch.words.len(), self.sampled_tokens.used + launch.sampled_words);
            launch.sample_rows.push(sample_row);
            launch.words.extend(&packed.words);
            launch.sampled_words += packed.sampled_words();
            self.unread.push(output_range);
        }
        self.start(logits, launch)
    }

    fn start(&mut self, logits: &Tensor, launch: Launch) -> Result<()> {
        let count = launch.sample_rows.len();
        if count == 0 {
            return Ok(());
        }
        let sampled_tokens = self.sampled_tokens.used..self.sampled_tokens.used + launch.sampled_words;
        if !self.sampled_tokens.has_room(sampled_tokens.len()) {
            bail!("a sample row asks for {} words of scores", sampled_tokens.len());
        }
        let places = Places {
            sample_rows: self.packed_args.device.at(self.packed_args.used),
            words: self.packed_args.device.at(self.packed_args.used + count * ROW_WORDS),
            results: self.sampled_tokens.device.address,
            sampled_id: self.sampled_id.address,
        };
        let words = [bytemuck::cast_slice(&launch.sample_rows), launch.words.as_slice()].concat();
        // SAFETY: the words past `used` were last copied before results that have since been read. The packer has
        // checked every row and token, and the results have room.
        unsafe {
            self.packed_args.host.send(self.packed_args.used, &words, &self.packed_args.device)?;
            self::launch(&self.cuda, logits, count, places)?;
        }
        // A row begins with a 64-bit field.
        self.packed_args.used += words.len().next_multiple_of(2);
        self.sampled_tokens.used = sampled_tokens.end;
        self.sampled_tokens.host.fetch(sampled_tokens, &self.sampled_tokens.device)
    }

    /// Waits for all launches, and frees their room.
    fn read(&mut self) -> Result<()> {
        let sampled_tokens = self.sampled_tokens.host.settled()?;
        self.results.extend(self.unread.drain(..).map(|output_range| output_range.read(sampled_tokens)));
        (self.packed_args.used, self.sampled_tokens.used) = (0, 0);
        Ok(())
    }
}

/// The addresses that the kernel takes beside its rows.
pub struct Places {
    pub sample_rows: u64,
    pub words: u64,
    pub results: u64,
    pub sampled_id: u64,
}

/// # Safety
/// There are `count` rows, and all that they name is within `logits` and the buffers at these `places`.
pub unsafe fn launch(cuda: &Cuda, logits: &Tensor, count: usize, places: Places) -> Result<()> {
    let vocabulary = cuda.capacity.vocabulary;
    if logits.dim(1)? != vocabulary {
        bail!("{logits:?} does not fit a vocabulary of {vocabulary}");
    }
    let (_loan, work) = cuda.arena.lend(DType::F32, (count, vocabulary), cuda.capacity.logit_rows())?;
    let Places { sample_rows, words, results, sampled_id } = places;
    let group_size = vocabulary.div_ceil(LOGIT_GROUPS).next_multiple_of(32);
    let blocks = (cuda.gpu.card.multiprocessors / count).min(vocabulary / group_size / MIN_GROUPS).max(1);
    let args = SampleArgs {
        logits: address(logits, DType::F32)?,
        work,
        sample_rows,
        words,
        results,
        sampled_id,
        maxima: cuda.gpu.workspace.address,
        counters: cuda.reductions.counters.address,
        vocabulary: vocabulary as i32,
        group_size: group_size as i32,
    };
    // SAFETY: `work`, the workspace and the counters have room for these rows, and the caller vouches for the rest.
    unsafe { cuda.kernels.sample.launch([count, blocks, 1], LOGIT_GROUPS, args) }
}
