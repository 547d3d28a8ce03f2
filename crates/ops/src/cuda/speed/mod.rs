//! Each kernel's speed, beside the two ceilings of the card that it runs on.

mod autotune;
mod cases;

use std::time::Instant;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memcpy_dtod_async;
use candle_core::{DType, Result, Tensor};

pub use self::autotune::{Workload, autotune};
use super::graph::Graph;
use super::linear::Weight;
use super::memory::Buffer;
use super::{Cuda, Gpu};
use crate::plan::{KernelChoices, Paths};
use crate::selftest::TestLimits;
use crate::{
    DeltaShape, DummyWeights, Format, KvGroup, LinearWeight, Precision, QuantizedNoise, RowSource, Shard,
};

/// Each time is the median of these many replays.
const REPLAYS: usize = 5;
const HEAD_DIM: usize = 128;

#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// The rate of a copy, counting what it reads and what it writes.
    pub bytes_per_second: f64,
    /// The rate of a large cuBLAS GEMM.
    pub flops_per_second: f64,
}

#[derive(Clone, Debug)]
pub struct Speed {
    pub kernel: &'static str,
    pub shape: Vec<(&'static str, usize)>,
    pub seconds: f64,
    /// The least that it has to read and write.
    pub bytes: usize,
    pub flops: usize,
}

impl Speed {
    /// The share of whichever ceiling is nearer.
    pub fn share(&self, ceilings: Ceilings) -> f64 {
        (self.bytes as f64 / ceilings.bytes_per_second).max(self.flops as f64 / ceilings.flops_per_second)
            / self.seconds
    }
}

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    kv_heads: usize,
    /// The delta net's key heads and value heads.
    delta_heads: [usize; 2],
    inner: usize,
    /// The hidden and inner sizes for quantized weights.
    quantized: [usize; 2],
    /// How many experts there are and a row takes, and their hidden and inner sizes.
    moe: [usize; 4],
    vocabulary: usize,
    prompt: usize,
    /// The side of the ceiling's GEMM.
    square: usize,
    /// Calls in one replay.
    calls: usize,
    /// What the calls of one replay read between them, so that it does not come from L2.
    working_set: usize,
}

impl Sizes {
    fn kv_group(self) -> KvGroup {
        KvGroup::plain(self.heads, self.kv_heads, HEAD_DIM)
    }

    fn delta(self) -> DeltaShape {
        let [key_heads, value_heads] = self.delta_heads;
        DeltaShape { layers: 1, key_heads, value_heads, key_dim: HEAD_DIM, value_dim: HEAD_DIM, carried: 0 }
    }
}

const QWEN_7B: Sizes = Sizes {
    heads: 28,
    kv_heads: 4,
    delta_heads: [16, 48],
    inner: 18944,
    quantized: [5120, 17408],
    moe: [256, 8, 2048, 512],
    vocabulary: 152_064,
    prompt: 4096,
    square: 8192,
    calls: 16,
    working_set: 256 << 20,
};
const TOY: Sizes = Sizes {
    heads: 2,
    kv_heads: 1,
    delta_heads: [2, 4],
    inner: 256,
    quantized: [128, 128],
    moe: [4, 2, 128, 32],
    vocabulary: 512,
    prompt: 64,
    // Enough that a real card's time is not all latency.
    square: 1024,
    calls: 1,
    working_set: 1 << 16,
};

/// The shapes are those of Qwen2.5-7B, or tiny on a device that lacks the memory or would take minutes.
pub fn measure(
    gpu: &Gpu,
    paths: Paths,
    pinned: Option<KernelChoices>,
) -> Result<(Ceilings, KernelChoices, Vec<Speed>)> {
    let capable =
        gpu.card.free_bytes > 6 << 30 && Bench::new(gpu, TOY, paths)?.ceilings()?.flops_per_second > 1e11;
    let sizes = if capable { QWEN_7B } else { TOY };
    let (ceilings, mut speeds) = (Bench::new(gpu, sizes, paths)?.ceilings()?, Vec::new());
    let paths = paths.choosing(pinned.map_or_else(|| autotune(gpu, paths, Workload::of(sizes)), Ok)?);
    for family in [
        Bench::linear,
        Bench::quantized,
        Bench::experts,
        Bench::rowwise,
        Bench::attention,
        Bench::delta,
        Bench::sampling,
    ] {
        speeds.extend(family(&Bench::new(gpu, sizes, paths)?)?);
    }
    Ok((ceilings, paths.choices, speeds))
}

struct Bench {
    cuda: Cuda,
    sizes: Sizes,
    noise: DummyWeights,
}

impl Bench {
    fn new(gpu: &Gpu, sizes: Sizes, paths: Paths) -> Result<Self> {
        Self::typed(gpu, sizes, paths, Precision::Bf16)
    }

    fn typed(gpu: &Gpu, sizes: Sizes, paths: Paths, precision: Precision) -> Result<Self> {
        let room = TestLimits {
            rows: sizes.prompt,
            length: 8 * sizes.prompt,
            vocabulary: sizes.vocabulary,
            quantized_inputs: sizes.quantized[1],
            graphs: false,
        };
        let cuda = Cuda::new(gpu.clone(), precision, room.capacity(paths))?;
        Ok(Self { cuda, sizes, noise: DummyWeights::new(precision) })
    }

    fn weight(&self, shape: (usize, usize), format: Option<Format>) -> Result<Weight> {
        match format {
            Some(format) => {
                Weight::new(&self.cuda, &[Shard::Quantized(&QuantizedNoise::new(format, shape, true))], 0)
            }
            None => Weight::new(&self.cuda, &[Shard::Dense(&self.noise.shaped(shape))], 0),
        }
    }

    /// Random, since zeros draw less power and so run faster.
    fn activations(&self, rows: usize, width: usize) -> Result<crate::Activation> {
        let mut bytes = vec![0; 2 * rows * width];
        self.noise.shaped((rows, width)).read(0..rows, &mut bytes)?;
        Tensor::from_raw_buffer(&bytes, self.cuda.precision.dtype(), &[rows, width], &self.cuda.gpu.device)
            .map(Into::into)
    }

    /// How many copies of data of this size the calls take turns with.
    fn copies(&self, bytes: usize) -> usize {
        self.sizes.working_set.div_ceil(bytes).min(8 * self.sizes.calls)
    }

    /// Times one call, replayed from a graph as in a decode step. `call` is told which of `copies` to use.
    fn seconds<T>(&self, copies: usize, mut call: impl FnMut(usize) -> Result<T>) -> Result<f64> {
        let (gpu, calls) = (&self.cuda.gpu, self.sizes.calls.next_multiple_of(copies));
        call(0)?;
        let (graph, ()) =
            Graph::record(gpu, || (0..calls).try_for_each(|index| call(index % copies).map(drop)))?;
        Ok(self.median(|| graph.replay())? / calls as f64)
    }

    fn median(&self, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
        let mut times = [0.0; REPLAYS];
        self.cuda.gpu.stream.synchronize().w()?;
        for time in &mut times {
            let began = Instant::now();
            work()?;
            self.cuda.gpu.stream.synchronize().w()?;
            *time = began.elapsed().as_secs_f64();
        }
        times.sort_by(f64::total_cmp);
        Ok(times[REPLAYS / 2])
    }

    fn ceilings(&self) -> Result<Ceilings> {
        let Sizes { prompt, square, working_set, .. } = self.sizes;
        let (gpu, bytes) = (&self.cuda.gpu, 4 * working_set);
        let (source, target) =
            (self.activations(bytes / 2048, 1024)?, Buffer::new(&gpu.device, DType::U8, bytes)?);
        let source_address = self.cuda.input(source.tensor())?;
        // SAFETY: both buffers have these many bytes, and outlive the replays.
        let copy = self.seconds(1, |_| unsafe {
            memcpy_dtod_async(target.address, source_address, bytes, gpu.bound()?).w()
        })?;
        let (weight, x) = (self.weight((square, square), None)?, self.activations(prompt, square)?);
        let product = self.seconds(1, |_| weight.linear(&x, None))?;
        Ok(Ceilings {
            bytes_per_second: 2.0 * bytes as f64 / copy,
            flops_per_second: (2 * prompt * square * square) as f64 / product,
        })
    }
}
