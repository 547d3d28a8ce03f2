//! Activations through NCCL, and the kernels before and after an all-gather.

use candle_core::{DType, Result, bail};

use super::Cuda;
use super::memory::address;
use crate::abi::{BestLogitArgs, JoinArgs, SpreadArgs};
use crate::{Activation, LogitIds};

const THREADS: usize = 256;
const BEST_THREADS: usize = 1024;
const WORDS_PER_THREAD: usize = 4;

fn grid(rows: usize, words: usize) -> [usize; 3] {
    [rows, words.div_ceil(WORDS_PER_THREAD * THREADS), 1]
}

pub fn all_reduce(cuda: &Cuda, x: &Activation) -> Result<()> {
    let x = x.tensor();
    // SAFETY: the count and the type are the tensor's.
    unsafe { cuda.communicator()?.all_reduce(cuda.input(x)?, x.elem_count(), x.dtype()) }
}

pub fn all_gather(cuda: &Cuda, x: &Activation, width: usize) -> Result<Activation> {
    let (communicator, dtype, rows) = (cuda.communicator()?, x.tensor().dtype(), x.rows());
    let (all, each) = (x.width() * communicator.rank.size(), 4 / dtype.size_in_bytes());
    if width > all || !width.is_multiple_of(each) || !x.width().is_multiple_of(each) {
        bail!("all_gather: {x:?} does not make rows of {width}");
    }
    let ((_loan, gathered), (result, out)) =
        (cuda.lend(dtype, (rows, all))?, cuda.lend(dtype, (rows, width))?);
    let (own_words, words) = (x.width() / each, width / each);
    let args = JoinArgs { gathered, out, own_words: own_words as i32, words: words as i32 };
    // SAFETY: both slots have these rows, and the widths have been checked.
    unsafe {
        communicator.all_gather(address(x.tensor(), dtype)?, gathered, 4 * rows * own_words)?;
        cuda.kernels.join_columns.launch(grid(rows, words), THREADS, args)?;
    }
    Ok(result)
}

pub fn best_logits(cuda: &Cuda, logits: &Activation, ids: &LogitIds) -> Result<Activation> {
    let (table, first_id, count) = match ids {
        LogitIds::Range(ids) => (0, ids.start, ids.len()),
        LogitIds::Table(ids) => (address(ids, DType::U32)?, 0, ids.dims1()?),
    };
    if !(1..=logits.width()).contains(&count) {
        bail!("best_logits: {logits:?} does not have {count} columns");
    }
    let (result, out) = cuda.lend(DType::F32, (logits.rows(), LogitIds::BEST_WIDTH))?;
    let args = BestLogitArgs {
        logits: address(logits.tensor(), DType::F32)?,
        ids: table,
        out,
        stride: logits.width() as i32,
        count: count as i32,
        first_id: first_id as u32,
        unused: 0,
    };
    // SAFETY: the count has been checked, and the result has a row for each block.
    unsafe { cuda.kernels.best_logit.launch([logits.rows(), 1, 1], BEST_THREADS, args) }.map(|()| result)
}

pub fn spread_logits(cuda: &Cuda, best: &Activation, vocabulary: usize) -> Result<Activation> {
    let (result, out) = cuda.lend(DType::F32, (best.rows(), vocabulary))?;
    let args = SpreadArgs {
        best: address(best.tensor(), DType::F32)?,
        out,
        candidates: (best.width() / LogitIds::BEST_WIDTH) as i32,
        vocabulary: vocabulary as i32,
    };
    // SAFETY: both have these rows, of the widths that the arguments give.
    unsafe { cuda.kernels.spread_logits.launch(grid(best.rows(), vocabulary), THREADS, args) }
        .map(|()| result)
}
