//! What is timed, and the least work that each case takes.

use candle_core::{Device, Result, Tensor};

use super::{Bench, HEAD_DIM, Sizes, Speed};
use crate::{
    ActFn, Activation, Backend, Batch, CacheShape, DELTA_TAPS, DeltaShape, DeltaWeights, ExpertShards,
    Filters, Format, InputToken, KvGroup, KvLayer, LinearWeight, MoeShards, Norm, PAGE_TOKENS, Penalties,
    Precision, Prologue, QuantizedNoise, Rope, Routing, SampleRow, Shard, Span, StateSpan,
};
use crate::{GREEDY, selftest};

const STREAMS: usize = 32;

impl Bench {
    pub fn linear(&self) -> Result<Vec<Speed>> {
        let Sizes { heads, kv_heads, inner, prompt, .. } = self.sizes;
        let (hidden, mut speeds) = (heads * HEAD_DIM, Vec::new());
        let joined = (heads + 2 * kv_heads) * HEAD_DIM;
        for (outputs, inputs) in [(joined, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)] {
            let weights =
                (0..self.copies(2 * outputs * inputs)).map(|_| self.weight((outputs, inputs), None));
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

    /// At the shapes of Qwen3.5-27B, with BF16 beside them. Many rows include the rounding of their activations.
    pub fn quantized(&self) -> Result<Vec<Speed>> {
        let (Sizes { quantized: [hidden, inner], prompt, .. }, mut speeds) = (self.sizes, Vec::new());
        let mixed = (hidden * 6 / 5).next_multiple_of(128).min(inner);
        let formats = [
            ("linear", None),
            ("linear_fp8_rows", Some(Format::Fp8Rows)),
            ("linear_fp8_blocks", Some(Format::Fp8Blocks)),
            ("linear_nvfp4", Some(Format::Nvfp4)),
            ("linear_int4", Some(Format::INT4)),
        ];
        for (outputs, inputs) in
            [(2 * hidden + mixed, hidden), (hidden, mixed), (2 * inner, hidden), (hidden, inner)]
        {
            let all_rows = self.activations(prompt, inputs)?;
            for (kernel, format) in formats {
                let bytes = outputs * row_bytes(format, inputs);
                let weight = |_| self.weight((outputs, inputs), format);
                let weights = (0..self.copies(bytes)).map(weight).collect::<Result<Vec<_>>>()?;
                for rows in [1, 16, STREAMS, prompt] {
                    speeds.push(Speed {
                        kernel,
                        shape: vec![("rows", rows), ("outputs", outputs), ("inputs", inputs)],
                        seconds: self.seconds(weights.len(), |copy| {
                            weights[copy].linear(&all_rows.narrow(0..rows)?, None)
                        })?,
                        bytes: bytes + 2 * rows * (outputs + inputs),
                        flops: 2 * rows * outputs * inputs,
                    });
                }
            }
        }
        Ok(speeds)
    }

    /// A whole block, at the shapes of Qwen3.5-35B-A3B. The bytes are of as many experts as random choices come to.
    pub fn experts(&self) -> Result<Vec<Speed>> {
        let (Sizes { moe: [experts, top_k, hidden, inner], prompt, .. }, mut speeds) =
            (self.sizes, Vec::new());
        let routing = Routing {
            experts,
            top_k,
            renormalize: true,
            has_shared_expert: true,
            act_fn: ActFn::Silu,
            clamped: None,
        };
        let (shapes, all_rows) = ([(2 * inner, hidden), (hidden, inner)], self.activations(prompt, hidden)?);
        let router = self.noise.shaped(((experts + 1).next_multiple_of(8), hidden));
        let formats = [
            ("moe", None),
            ("moe_fp8_blocks", Some(Format::Fp8Blocks)),
            ("moe_nvfp4", Some(Format::Nvfp4)),
            ("moe_int4", Some(Format::INT4)),
        ];
        for (kernel, format) in formats {
            let dense = shapes.map(|shape| self.noise.shaped(shape));
            let quantized =
                format.map(|format| shapes.map(|shape| QuantizedNoise::new(format, shape, false)));
            let shard = |which: usize| {
                vec![
                    quantized
                        .as_ref()
                        .map_or(Shard::Dense(&dense[which]), |both| Shard::Quantized(&both[which])),
                ]
            };
            let all = (0..=experts).map(|_| ExpertShards {
                gate_up: shard(0),
                down: shard(1),
                offloaded: [false; 2],
            });
            let moe = self.cuda.moe(&MoeShards {
                routing,
                router: vec![Shard::Dense(&router)],
                experts: all.map(Some).collect(),
                vectors: Default::default(),
            })?;
            let expert_bytes: usize =
                shapes.iter().map(|&(outputs, inputs)| outputs * row_bytes(format, inputs)).sum();
            for rows in [1, 8, STREAMS, prompt] {
                let chosen =
                    1.0 + experts as f64 * (1.0 - (1.0 - top_k as f64 / experts as f64).powi(rows as i32));
                // Other rows choose other experts, so that those do not come from L2.
                let seconds = self.seconds((prompt / rows).min(self.sizes.calls), |turn| {
                    let x = all_rows.narrow(turn * rows..(turn + 1) * rows)?;
                    moe.clone().forward(&self.cuda, x.into(), None)?(Prologue::None)
                })?;
                speeds.push(Speed {
                    kernel,
                    shape: vec![("rows", rows), ("experts", experts), ("hidden", hidden), ("inner", inner)],
                    seconds,
                    bytes: (chosen * expert_bytes as f64) as usize + 2 * hidden * (experts + 2 * rows),
                    flops: 6 * rows * (top_k + 1) * hidden * inner,
                });
            }
        }
        Ok(speeds)
    }

    pub fn rowwise(&self) -> Result<Vec<Speed>> {
        let (cuda, Sizes { heads, inner, prompt, .. }) = (&self.cuda, self.sizes);
        let (hidden, mut speeds) = (heads * HEAD_DIM, Vec::new());
        let (weight, table) =
            (Tensor::new(vec![1f32; hidden], cuda.device())?, self.weight((prompt, hidden), None)?);
        for rows in [1, prompt] {
            let (x, residual) = (self.activations(rows, hidden)?, self.activations(rows, hidden)?);
            let (gate_up, ids) =
                (self.activations(rows, 2 * inner)?, Tensor::from_iter(0..rows as u32, cuda.device())?);
            let mut time = |kernel, width, bytes_each: usize, call: &dyn Fn() -> Result<Activation>| {
                let (shape, bytes) = (vec![("rows", rows), ("width", width)], bytes_each * rows * width);
                self.seconds(1, |_| call())
                    .map(|seconds| speeds.push(Speed { kernel, shape, seconds, bytes, flops: 0 }))
            };
            time("embedding", hidden, 4, &|| table.embedding(&ids, 0, 1.0))?;
            time("add_norm", hidden, 8, &|| {
                Ok(cuda.add_norm(&x, Some(&residual), Norm { weight: &weight, eps: 1e-6 })?.0)
            })?;
            time("gated_activation", inner, 6, &|| cuda.gated_activation(&gate_up, ActFn::Silu))?;
            time("gate_heads", hidden, 6, &|| cuda.gate_heads(&x, &gate_up, HEAD_DIM))?;
            let positions = Tensor::from_iter(0..3 * rows as u32, cuda.device())?.reshape((rows, 3))?;
            time("rotations", HEAD_DIM, 4, &|| cuda.cos_sin(&rope(HEAD_DIM), &positions))?;
        }
        Ok(speeds)
    }

    pub fn attention(&self) -> Result<Vec<Speed>> {
        let (Sizes { heads, kv_heads, prompt, .. }, mut speeds) = (self.sizes, Vec::new());
        let width = (heads + 2 * kv_heads) * HEAD_DIM;
        for (sequences, rows, keys) in
            [(1, 1, prompt / 4), (1, 1, 8 * prompt), (STREAMS, 1, prompt / 4), (1, prompt, prompt)]
        {
            let cached_bytes = 4 * sequences * keys * kv_heads * HEAD_DIM;
            let seconds =
                self.attention_seconds(self.sizes.kv_group(), Precision::Bf16, (sequences, rows, keys))?;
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

    /// Times the cache write, and attention.
    pub fn attention_seconds(
        &self,
        group: KvGroup,
        cache: Precision,
        (sequences, rows, keys): (usize, usize, usize),
    ) -> Result<[f64; 2]> {
        let cached_bytes = 2 * cache.bytes() * sequences * keys * group.kv_heads * group.head_dim;
        // A prompt's time is that of its arithmetic, wherever its keys are.
        let (layers, prompt) = (if rows == 1 { self.copies(cached_bytes) } else { 1 }, self.sizes.prompt);
        let shape = CacheShape::of(layers, group, cache);
        let mut blocks: Vec<u32> = (0..(sequences * keys / PAGE_TOKENS) as u32).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut blocks);
        let mut device_runner = self.cuda.device_runner(&shape, blocks.len())?;
        let (kv_layer, tables) = (|layer| KvLayer::new(0, layer), blocks.chunks(keys / PAGE_TOKENS));

        let filling = tables.clone().flat_map(|table| {
            (0..keys).step_by(prompt).map(move |start| vec![Span { start, rows: prompt.min(keys), table }])
        });
        let timed = tables.map(|table| Span { start: keys - rows, rows, table }).collect();
        let mut seconds = [0.0; 2];
        for (spans, is_timed) in filling.map(|spans| (spans, false)).chain([(timed, true)]) {
            let count = spans.iter().map(|span| span.rows).sum();
            let qkv = self.activations(count, group.projected_width(crate::Projected::KeysAndValues))?;
            let batch = Batch {
                tokens: vec![InputToken::Known(0); count],
                groups: vec![spans],
                logits_indices: vec![0],
                ..Batch::default()
            };
            device_runner.forward(&batch, &mut |inputs| {
                let cos_sin = self.cuda.cos_sin(&rope(group.head_dim), &inputs.positions)?;
                let mut write = |layer| inputs.cache.write(kv_layer(layer), &qkv, None, &cos_sin);
                let queries = write(0)?;
                (1..layers).try_for_each(|layer| write(layer).map(drop))?;
                if is_timed {
                    seconds[0] = self.seconds(layers, write)?;
                    seconds[1] = self.seconds(layers, |layer| {
                        inputs.cache.attend(kv_layer(layer), &queries, 0.1.into())
                    })?;
                }
                Ok(queries)
            })?;
        }
        Ok(seconds)
    }

    /// At the heads of Qwen3.5-27B, or tiny ones.
    pub fn delta(&self) -> Result<Vec<Speed>> {
        let (Sizes { delta_heads: [key_heads, value_heads], prompt, .. }, mut speeds) =
            (self.sizes, Vec::new());
        for (sequences, rows) in [(1, 1), (STREAMS, 1), (1, prompt)] {
            let state_bytes = 4 * sequences * value_heads * HEAD_DIM * HEAD_DIM;
            let (delta, count) = (self.sizes.delta(), sequences * rows);
            let seconds = self.delta_seconds(delta, (sequences, rows))?;
            speeds.push(Speed {
                kernel: "delta_net",
                shape: vec![
                    ("sequences", sequences),
                    ("rows", rows),
                    ("key_heads", key_heads),
                    ("value_heads", value_heads),
                ],
                seconds,
                bytes: 2 * state_bytes + 2 * count * (delta.projected_width() + delta.value_width()),
                flops: 6 * count * value_heads * HEAD_DIM * HEAD_DIM,
            });
        }
        Ok(speeds)
    }

    pub fn delta_seconds(&self, delta: DeltaShape, (sequences, rows): (usize, usize)) -> Result<f64> {
        let layers =
            if rows == 1 { self.copies(4 * sequences * delta.value_width() * delta.key_dim) } else { 1 };
        let delta = DeltaShape { layers, ..delta };
        let plain = CacheShape::plain(16, 4, 4, 256, self.cuda.precision);
        let shape = CacheShape { delta: Some(delta), ..plain };
        let size = self.cuda.footprint(&shape)?.state_blocks;
        let blocks: Vec<u32> = (0..(sequences * size) as u32).collect();
        let (mut device_runner, count) = (self.cuda.device_runner(&shape, blocks.len())?, sequences * rows);

        let vector = |len| Tensor::new(vec![0.5f32; len], self.cuda.device());
        let (scalars, projected) =
            (&vector(delta.value_heads)?, self.activations(count, delta.projected_width())?);
        let norm = Norm { weight: &vector(HEAD_DIM)?, eps: 1e-6 };
        let conv_weight = &vector(DELTA_TAPS * delta.channels())?;
        let weights = DeltaWeights { conv_weight, a_log: scalars, dt_bias: scalars, norm };
        let mut seconds = 0.0;
        // The first pass only fills the states.
        for resumes in [false, true] {
            let run = |table| StateSpan { source: resumes.then_some(table), writes: vec![(rows, table)] };
            let runs = blocks.chunks(size).map(run).collect();
            let batch = Batch {
                tokens: vec![InputToken::Known(0); count],
                runs,
                logits_indices: vec![0],
                ..Batch::default()
            };
            device_runner.forward(&batch, &mut |inputs| {
                seconds =
                    self.seconds(layers, |layer| inputs.cache.gated_delta_rule(layer, &projected, weights))?;
                Ok(projected.view())
            })?;
        }
        Ok(seconds)
    }

    /// With the host's share and both copies, which is what a step pays.
    pub fn sampling(&self) -> Result<Vec<Speed>> {
        let (vocabulary, mut rng) = (self.sizes.vocabulary, fastrand::Rng::with_seed(0));
        let bell = |_| 4.0 * (rng.f32() + rng.f32() + rng.f32() - 1.5);
        let logits = Tensor::from_iter((0..STREAMS * vocabulary).map(bell), &Device::Cpu)?;
        let logits = logits.reshape((STREAMS, vocabulary))?.to_device(self.cuda.device())?;
        let history: Vec<u32> = (0..800).map(|_| rng.u32(..vocabulary as u32)).collect();
        let filtered = SampleRow {
            penalties: Penalties { prompt: &history, repetition: 1.05, ..GREEDY.penalties },
            filters: Some(Filters { temperature: 0.7, min_p: 0.0, top_k: Some(20), top_p: 0.8 }),
            uniform: 0.5,
            ..GREEDY
        };
        let logits = logits.into();
        let mut device_runner = selftest::sampler(&self.cuda)?;
        let time = |(kernel, request): (&'static str, SampleRow)| {
            let requests: Vec<SampleRow> = (0..STREAMS).map(|row| SampleRow { row, ..request }).collect();
            let seconds = self.median(|| {
                device_runner.sample(&logits, &requests).and_then(|()| device_runner.collect().map(drop))
            })?;
            let shape = vec![("rows", STREAMS), ("vocabulary", vocabulary)];
            Ok(Speed { kernel, shape, seconds, bytes: 4 * STREAMS * vocabulary, flops: 0 })
        };
        [("sample_greedy", GREEDY), ("sample_filtered", filtered)].into_iter().map(time).collect()
    }
}

fn row_bytes(format: Option<Format>, inputs: usize) -> usize {
    format.map_or(2 * inputs, |format| format.qweight_bytes(inputs) + format.scale_bytes(inputs))
}

fn rope(head_dim: usize) -> Rope {
    Rope::in_time((0..head_dim / 2).map(|index| 0.8f32.powi(index as i32)).collect(), 1.0)
}
