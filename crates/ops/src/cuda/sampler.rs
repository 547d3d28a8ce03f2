//! Runs the sampling kernel through buffers of a fixed size. Jobs that do not fit wait for the earlier ones, so no
//! request's settings can ask for more memory.

use candle_core::{DType, Result, Tensor, bail};

use super::Cuda;
use super::jobs::{Clerk, JOB_WORDS, Job, Receipt, Task};
use super::memory::{Buffer, Pinned, address};
use crate::plan::{order_words, verdict_words};
use crate::{Pick, PickResults, Report, Scores};

const THREADS: usize = 1024;
/// The kernel's keys have this room for an id.
const MOST_TOKENS: usize = 1 << 23;

/// A buffer on each side, of which the first `used` words belong to launches that have not been read.
struct Lane {
    host: Pinned,
    device: Buffer,
    used: usize,
}

impl Lane {
    fn new(cuda: &Cuda, words: usize) -> Result<Self> {
        let device = Buffer::new(&cuda.gpu.device, DType::U32, words)?;
        Ok(Self { host: Pinned::new(&cuda.gpu, words)?, device, used: 0 })
    }

    fn has_room(&self, words: usize) -> bool {
        self.used + words <= self.device.tensor.elem_count()
    }
}

/// Jobs that are not launched yet.
#[derive(Default)]
struct Launch {
    jobs: Vec<Job>,
    words: Vec<u32>,
    verdict_words: usize,
}

pub struct Sampler {
    cuda: Cuda,
    clerk: Clerk,
    orders: Lane,
    verdicts: Lane,
    /// The tokens of the latest step's picks.
    pub drawn: Buffer,
    unread: Vec<Receipt>,
    results: PickResults,
}

impl Sampler {
    pub fn new(cuda: &Cuda) -> Result<Self> {
        let capacity = &cuda.capacity;
        if capacity.vocabulary > MOST_TOKENS {
            bail!(
                "on a GPU the vocabulary may have at most {MOST_TOKENS} tokens, not {}",
                capacity.vocabulary
            );
        }
        Ok(Self {
            cuda: cuda.clone(),
            clerk: Clerk::new(capacity.vocabulary),
            orders: Lane::new(cuda, order_words(capacity))?,
            verdicts: Lane::new(cuda, verdict_words(capacity))?,
            drawn: Buffer::new(&cuda.gpu.device, DType::U32, capacity.rows)?,
            unread: Vec::new(),
            results: Vec::new(),
        })
    }

    pub fn sample(&mut self, logits: &Tensor, picks: &[Pick]) -> Result<()> {
        let earlier = self.results.len() + self.unread.len();
        if earlier + picks.len() > self.cuda.capacity.rows {
            bail!("a step has more picks than it can have rows");
        }
        self.submit(logits, picks.iter().zip(earlier..).map(|(pick, drawn)| Task::Choose(pick, drawn)))
    }

    pub fn collect(&mut self) -> Result<PickResults> {
        self.read()?;
        Ok(std::mem::take(&mut self.results))
    }

    pub fn score(&mut self, logits: &Tensor, tokens: &[u32], report: &Report) -> Result<Vec<Scores>> {
        // The picks of the step before may not have been collected yet.
        let picks = self.results.len() + self.unread.len();
        self.submit(
            logits,
            tokens.iter().enumerate().map(|(row, &token)| Task::Score { row, token, report }),
        )?;
        self.read()?;
        let spoilt = Scores { score: f32::NAN, rank: 1, alternatives: Vec::new() };
        let scores = self.results.drain(picks..).map(|result| result.ok().and_then(|picked| picked.scores));
        Ok(scores.map(|scores| scores.unwrap_or_else(|| spoilt.clone())).collect())
    }

    fn submit<'a>(&mut self, logits: &Tensor, tasks: impl Iterator<Item = Task<'a>>) -> Result<()> {
        let (rows, mut launch) = (logits.dim(0)?, Launch::default());
        for task in tasks {
            let order = self.clerk.order(task, rows)?;
            let words = (launch.jobs.len() + 1) * JOB_WORDS + launch.words.len() + order.words.len() + 1;
            let fits = self.orders.has_room(words)
                && self.verdicts.has_room(launch.verdict_words + order.verdict_words());
            if !fits || launch.jobs.len() == self.cuda.capacity.logit_rows() {
                self.start(logits, std::mem::take(&mut launch))?;
                self.read()?;
            }
            let (job, receipt) = order.place(launch.words.len(), self.verdicts.used + launch.verdict_words);
            launch.jobs.push(job);
            launch.words.extend(&order.words);
            launch.verdict_words += order.verdict_words();
            self.unread.push(receipt);
        }
        self.start(logits, launch)
    }

    fn start(&mut self, logits: &Tensor, launch: Launch) -> Result<()> {
        let count = launch.jobs.len();
        if count == 0 {
            return Ok(());
        }
        let verdicts = self.verdicts.used..self.verdicts.used + launch.verdict_words;
        if !self.verdicts.has_room(verdicts.len()) {
            bail!("a pick asks for {} words of scores", verdicts.len());
        }
        let places = Places {
            jobs: self.orders.device.at(self.orders.used),
            words: self.orders.device.at(self.orders.used + count * JOB_WORDS),
            results: self.verdicts.device.address,
            drawn: self.drawn.address,
        };
        let words = [bytemuck::cast_slice(&launch.jobs), launch.words.as_slice()].concat();
        // SAFETY: the words past `used` were last copied before verdicts that have since been read. The clerk has
        // checked every row and token, and the verdicts have room.
        unsafe {
            self.orders.host.send(self.orders.used, &words, &self.orders.device)?;
            self::launch(&self.cuda, logits, count, places)?;
        }
        // A job begins with a 64-bit field.
        self.orders.used += words.len().next_multiple_of(2);
        self.verdicts.used = verdicts.end;
        self.verdicts.host.fetch(verdicts, &self.verdicts.device)
    }

    /// Waits for all launches, and frees their room.
    fn read(&mut self) -> Result<()> {
        let verdicts = self.verdicts.host.settled()?;
        self.results.extend(self.unread.drain(..).map(|receipt| receipt.read(verdicts)));
        (self.orders.used, self.verdicts.used) = (0, 0);
        Ok(())
    }
}

/// The addresses that the kernel takes beside its rows.
#[repr(C)]
pub struct Places {
    pub jobs: u64,
    pub words: u64,
    pub results: u64,
    pub drawn: u64,
}

/// # Safety
/// There are `count` jobs, and all that they name is within `logits` and the buffers at these `places`.
pub unsafe fn launch(cuda: &Cuda, logits: &Tensor, count: usize, places: Places) -> Result<()> {
    #[repr(C)]
    struct Args {
        logits: u64,
        work: u64,
        places: Places,
        vocabulary: i32,
    }

    let vocabulary = cuda.capacity.vocabulary;
    if logits.dim(1)? != vocabulary {
        bail!("{logits:?} does not fit a vocabulary of {vocabulary}");
    }
    let (_loan, work) = cuda.pool.lend(DType::F32, (count, vocabulary), cuda.capacity.logit_rows())?;
    let args = Args { logits: address(logits, DType::F32)?, work, places, vocabulary: vocabulary as i32 };
    // SAFETY: each block has a row of `work`, and the caller vouches for the rest.
    unsafe { cuda.kernels.sample.launch([count, 1, 1], THREADS, args) }
}
