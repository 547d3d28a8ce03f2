//! Each kernel's speed, beside the two ceilings of the card that it runs on.

use std::time::Instant;

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::result::memcpy_dtod_async;
use candle_core::{DType, Device, Result, Tensor};

use super::graph::Graph;
use super::memory::Buffer;
use super::{Cuda, Gpu};
use crate::trials::{self, GREEDY, Room};
use crate::{
    Activation, Backend, Batch, CacheShape, Fed, Filters, Matrix, Noise, Norm, PAGE_TOKENS, Penalties, Pick,
    Precision, Rope, Rows, Seat, Span,
};

/// Each time is the median of these many replays.
const REPLAYS: usize = 5;

#[derive(Clone, Copy, Debug)]
pub struct Ceilings {
    /// Of a copy, counting what it reads and what it writes.
    pub bytes_per_second: f64,
    /// Of a large cuBLAS product.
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
    inner: usize,
    vocabulary: usize,
    prompt: usize,
    /// The side of the ceiling's product.
    square: usize,
    /// Calls in one replay.
    calls: usize,
    /// What the calls of one replay read between them, so that it does not come from L2.
    working_set: usize,
}

const HEAD_DIM: usize = 128;
const STREAMS: usize = 32;
const QWEN_7B: Sizes = Sizes {
    heads: 28,
    kv_heads: 4,
    inner: 18944,
    vocabulary: 152_064,
    prompt: 4096,
    square: 8192,
    calls: 16,
    working_set: 256 << 20,
};
const TOY: Sizes = Sizes {
    heads: 2,
    kv_heads: 1,
    inner: 256,
    vocabulary: 512,
    prompt: 64,
    square: 256,
    calls: 1,
    working_set: 1 << 16,
};

/// The shapes are those of Qwen2.5-7B, or tiny on a device that lacks the memory or would take minutes.
pub fn measure(gpu: &Gpu) -> Result<(Ceilings, Vec<Speed>)> {
    let capable = gpu.card.free_bytes > 6 << 30 && Bench::new(gpu, TOY)?.ceilings()?.flops_per_second > 1e11;
    let sizes = if capable { QWEN_7B } else { TOY };
    let (ceilings, mut speeds) = (Bench::new(gpu, sizes)?.ceilings()?, Vec::new());
    for family in [Bench::linear, Bench::rowwise, Bench::attention, Bench::sampling] {
        speeds.extend(family(&Bench::new(gpu, sizes)?)?);
    }
    Ok((ceilings, speeds))
}

struct Bench {
    cuda: Cuda,
    sizes: Sizes,
    noise: Noise,
}

impl Bench {
    fn new(gpu: &Gpu, sizes: Sizes) -> Result<Self> {
        let room = Room { rows: sizes.prompt, length: 8 * sizes.prompt, vocabulary: sizes.vocabulary };
        let cuda = Cuda::new(gpu.clone(), Precision::Bf16, room.capacity())?;
        Ok(Self { cuda, sizes, noise: Noise::new(Precision::Bf16) })
    }

    fn weight(&self, outputs: usize, inputs: usize) -> Result<Box<dyn Matrix>> {
        self.cuda.matrix(&[&self.noise.shaped((outputs, inputs))])
    }

    /// Random, since zeros draw less power and so run faster.
    fn activations(&self, rows: usize, width: usize) -> Result<Tensor> {
        let noise = self.noise.shaped((rows, width));
        self.cuda.uploader.upload(&self.cuda, &[&noise], width)?.tensor.reshape((rows, width))
    }

    /// How many copies of data of this size the calls take turns with.
    fn copies(&self, bytes: usize) -> usize {
        self.sizes.working_set.div_ceil(bytes).min(8 * self.sizes.calls)
    }

    /// Of one call, replayed from a graph as in a decode step. `call` is told which of `copies` to use.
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
        let source_address = self.cuda.input(&source)?;
        // SAFETY: both buffers have these many bytes, and outlive the replays.
        let copy = self.seconds(1, |_| unsafe {
            memcpy_dtod_async(target.address, source_address, bytes, gpu.bound()?).w()
        })?;
        let (weight, x) = (self.weight(square, square)?, self.activations(prompt, square)?);
        let product = self.seconds(1, |_| weight.linear(&x, None))?;
        Ok(Ceilings {
            bytes_per_second: 2.0 * bytes as f64 / copy,
            flops_per_second: (2 * prompt * square * square) as f64 / product,
        })
    }

    fn linear(&self) -> Result<Vec<Speed>> {
        let Sizes { heads, kv_heads, inner, prompt, .. } = self.sizes;
        let (hidden, mut speeds) = (heads * HEAD_DIM, Vec::new());
        let joined = (heads + 2 * kv_heads) * HEAD_DIM;
        for (outputs, inputs) in [(joined, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] {
            let weights = (0..self.copies(2 * outputs * inputs)).map(|_| self.weight(outputs, inputs));
            let weights = weights.collect::<Result<Vec<_>>>()?;
            for rows in [1, 8, STREAMS, prompt] {
                let x = self.activations(rows, inputs)?;
                speeds.push(Speed {
                    kernel: "linear",
                    shape: vec![("rows", rows), ("outputs", outputs), ("inputs", inputs)],
                    seconds: self.seconds(weights.len(), |copy| weights[copy].linear(&x, None))?,
                    bytes: 2 * (outputs * inputs + rows * (outputs + inputs)),
                    flops: 2 * rows * outputs * inputs,
                });
            }
        }
        Ok(speeds)
    }

    fn rowwise(&self) -> Result<Vec<Speed>> {
        let (cuda, Sizes { heads, inner, prompt, .. }) = (&self.cuda, self.sizes);
        let (hidden, mut speeds) = (heads * HEAD_DIM, Vec::new());
        let (weight, table) = (Tensor::new(vec![1f32; hidden], cuda.device())?, self.weight(prompt, hidden)?);
        for rows in [1, prompt] {
            let (x, residual) = (self.activations(rows, hidden)?, self.activations(rows, hidden)?);
            let (gate_up, ids) =
                (self.activations(rows, 2 * inner)?, Tensor::from_iter(0..rows as u32, cuda.device())?);
            let mut time = |kernel, width, bytes_each: usize, call: &dyn Fn() -> Result<Rows>| {
                let (shape, bytes) = (vec![("rows", rows), ("width", width)], bytes_each * rows * width);
                self.seconds(1, |_| call())
                    .map(|seconds| speeds.push(Speed { kernel, shape, seconds, bytes, flops: 0 }))
            };
            time("embedding", hidden, 4, &|| table.gather(&ids))?;
            time("add_norm", hidden, 8, &|| {
                Ok(cuda.add_norm(&x, Some(&residual), Norm { weight: &weight, eps: 1e-6 })?.0)
            })?;
            time("gated_activation", inner, 6, &|| cuda.gated_activation(&gate_up, Activation::Silu))?;
            time("rotations", HEAD_DIM, 4, &|| cuda.rotations(&rope(), &ids))?;
        }
        Ok(speeds)
    }

    fn attention(&self) -> Result<Vec<Speed>> {
        let (Sizes { heads, kv_heads, prompt, .. }, mut speeds) = (self.sizes, Vec::new());
        let width = (heads + 2 * kv_heads) * HEAD_DIM;
        for (sequences, rows, keys) in
            [(1, 1, prompt / 4), (1, 1, 8 * prompt), (STREAMS, 1, prompt / 4), (1, prompt, prompt)]
        {
            let cached_bytes = 4 * sequences * keys * kv_heads * HEAD_DIM;
            let (layers, precision) = (self.copies(cached_bytes), Precision::Bf16);
            let shape =
                CacheShape { layers, heads, kv_heads, head_dim: HEAD_DIM, precision, windows: vec![None] };
            let mut blocks: Vec<u32> = (0..(sequences * keys / PAGE_TOKENS) as u32).collect();
            fastrand::Rng::with_seed(0).shuffle(&mut blocks);
            let mut stepper = self.cuda.stepper(&shape, blocks.len())?;
            let (seat, tables) = (|layer| Seat { group: 0, layer }, blocks.chunks(keys / PAGE_TOKENS));

            let filling = tables.clone().flat_map(|table| {
                (0..keys)
                    .step_by(prompt)
                    .map(move |start| vec![Span { start, rows: prompt.min(keys), table }])
            });
            let timed = tables.map(|table| Span { start: keys - rows, rows, table }).collect();
            let mut seconds = [0.0; 2];
            for (spans, is_timed) in filling.map(|spans| (spans, false)).chain([(timed, true)]) {
                let count = spans.iter().map(|span| span.rows).sum();
                let qkv = self.activations(count, width)?;
                let batch =
                    Batch { tokens: vec![Fed::Known(0); count], groups: vec![spans], wanted: vec![0] };
                stepper.forward(&batch, &mut |inputs| {
                    let rotations = self.cuda.rotations(&rope(), &inputs.positions)?;
                    let mut write = |layer| inputs.cache.write(seat(layer), &qkv, None, &rotations);
                    let queries = write(0)?;
                    (1..layers).try_for_each(|layer| write(layer).map(drop))?;
                    if is_timed {
                        seconds[0] = self.seconds(layers, write)?;
                        seconds[1] =
                            self.seconds(layers, |layer| inputs.cache.attend(seat(layer), &queries, 0.1))?;
                    }
                    Ok(queries)
                })?;
            }
            let (all_rows, head) =
                (sequences * rows, [("heads", heads), ("kv_heads", kv_heads), ("head_dim", HEAD_DIM)]);
            let shape = [[("sequences", sequences), ("rows", rows), ("keys", keys)], head].concat();
            let bytes = 4 * all_rows * width;
            speeds.push(Speed {
                kernel: "cache_write",
                shape: shape.clone(),
                seconds: seconds[0],
                bytes,
                flops: 0,
            });
            speeds.push(Speed {
                kernel: "attention",
                shape,
                seconds: seconds[1],
                bytes: cached_bytes + 4 * all_rows * heads * HEAD_DIM,
                flops: 4 * all_rows * (keys - rows / 2) * heads * HEAD_DIM,
            });
        }
        Ok(speeds)
    }

    /// With the host's share and both copies, which is what a step pays.
    fn sampling(&self) -> Result<Vec<Speed>> {
        let (vocabulary, mut rng) = (self.sizes.vocabulary, fastrand::Rng::with_seed(0));
        let bell = |_| 4.0 * (rng.f32() + rng.f32() + rng.f32() - 1.5);
        let logits = Tensor::from_iter((0..STREAMS * vocabulary).map(bell), &Device::Cpu)?;
        let logits = logits.reshape((STREAMS, vocabulary))?.to_device(self.cuda.device())?;
        let history: Vec<u32> = (0..800).map(|_| rng.u32(..vocabulary as u32)).collect();
        let filtered = Pick {
            penalties: Penalties { prompt: &history, repetition: 1.05, ..GREEDY.penalties },
            filters: Some(Filters { temperature: 0.7, min_p: 0.0, top_k: Some(20), top_p: 0.8 }),
            uniform: 0.5,
            ..GREEDY
        };
        let mut stepper = trials::sampler(&self.cuda)?;
        let time = |(kernel, pick): (&'static str, Pick)| {
            let picks: Vec<Pick> = (0..STREAMS).map(|row| Pick { row, ..pick }).collect();
            let seconds =
                self.median(|| stepper.sample(&logits, &picks).and_then(|()| stepper.collect().map(drop)))?;
            let shape = vec![("rows", STREAMS), ("vocabulary", vocabulary)];
            Ok(Speed { kernel, shape, seconds, bytes: 4 * STREAMS * vocabulary, flops: 0 })
        };
        [("sample_greedy", GREEDY), ("sample_filtered", filtered)].into_iter().map(time).collect()
    }
}

fn rope() -> Rope {
    Rope { frequencies: (0..HEAD_DIM / 2).map(|index| 0.8f32.powi(index as i32)).collect(), magnitude: 1.0 }
}
