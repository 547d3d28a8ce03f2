//! A case for writing the cache and attending over it, in ragged batches with shuffled pages.

use candle_core::{Device, Result, Tensor};

use super::{Case, TestLimits, TestRun, on_host};
use crate::{
    Backend, Batch, CacheShape, DeviceRunner, InputToken, KvGroup, KvLayer, Mask, Norm, PAGE_TOKENS,
    Precision, Projected, QkNorm, Reference, Rope, Softmax, Span,
};

/// Rows that are only written go in steps of this many.
const FILLING_ROWS: usize = 256;
const SCALE: f32 = 0.7;
const KV_LAYER: KvLayer = KvLayer { scales: [0.004, 0.011], ..KvLayer::new(0, 1) };

#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    pub group: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rotated: usize,
    pub normed: bool,
    pub gated: bool,
    /// With images, the second and third quarters of each span are one.
    pub mask: Mask,
    pub sinks: bool,
    /// As in Gemma 4, whose values are normed if its keys are, and whose narrower layers are packed.
    pub projected: Projected,
    pub window: Option<usize>,
    /// If it is set, no sequence's `context` may be empty.
    pub skips_first: bool,
    /// The cache's type where activations are F32. 16-bit ones have a cache of their own type, unless this is FP8.
    pub precision: Precision,
    /// For each sequence, the tokens that it has before the first step.
    pub context: &'a [usize],
    /// For each step, the rows of each sequence.
    pub steps: &'a [&'a [usize]],
}

impl Attention<'_> {
    pub const PLAIN: Self = Self {
        group: 3,
        kv_heads: 2,
        head_dim: 64,
        rotated: 64,
        normed: false,
        gated: false,
        mask: Mask::Causal,
        sinks: false,
        projected: Projected::KeysAndValues,
        window: None,
        skips_first: false,
        precision: Precision::F32,
        context: &[0, 0],
        steps: &[&[15, 1], &[1, 1], &[1, 30], &[238, 1], &[1, 1], &[1, 1], &[30, 5], &[1, 1]],
    };

    pub const TOWER: Self =
        Self { group: 1, head_dim: 72, rotated: 72, mask: Mask::Bidirectional, ..Self::PLAIN };

    fn length(&self, sequence: usize) -> usize {
        self.context[sequence] + self.steps.iter().map(|rows| rows[sequence]).sum::<usize>()
    }
}

struct Layer {
    device_runner: Box<dyn DeviceRunner>,
    group: KvGroup,
    kv_layer: KvLayer,
    rope: Rope,
    norm_weights: Option<[Tensor; 2]>,
    sinks: Option<Tensor>,
}

impl Layer {
    /// Returns the queries. If it `attends`, their results follow, and how far the fused form is from those.
    fn step(&mut self, test: &TestRun, spans: Vec<Span>, qkv: &Tensor, attends: bool) -> Result<Tensor> {
        let firsts =
            spans.iter().scan(0, |row, span| Some((std::mem::replace(row, *row + span.rows), span.rows)));
        let images = firsts.map(|(first, rows)| first + rows / 4..first + 3 * rows / 4);
        let batch = Batch {
            images: images
                .filter(|rows| self.group.mask == Mask::BidirectionalImages && !rows.is_empty())
                .collect(),
            tokens: vec![InputToken::Known(0); qkv.dim(0)?],
            groups: vec![spans],
            logits_indices: vec![0],
            ..Batch::default()
        };
        let cos_sin = Reference.cos_sin(&self.rope, &batch.positions_on_host()?)?;
        let norm = self.norm_weights.as_ref().map(|weights| {
            let [query, key] = weights.each_ref().map(|weight| Norm { weight, eps: 1e-6 });
            QkNorm { query, key, norms_values: self.kv_layer.projected != Projected::KeysAndValues }
        });
        // So that the scores of the widest heads are no larger than those of the others.
        let scale = SCALE * (256.0 / self.group.head_dim as f32).min(1.0);
        let softmax = Softmax { scale, sinks: self.sinks.as_ref() };
        let result = self.device_runner.forward(&batch, &mut |inputs| {
            let (mut projected, cos_sin) = (test.activations(qkv)?, test.on_device(cos_sin.tensor())?.into());
            if self.kv_layer.projected == Projected::OnlyQueries {
                let earlier = KvLayer { projected: Projected::KeysAndValues, ..self.kv_layer };
                inputs.cache.write(earlier, &projected, norm, &cos_sin)?;
                projected = test.activations(
                    &qkv.narrow(1, 0, self.group.projected_width(Projected::OnlyQueries))?.contiguous()?,
                )?;
            }
            let fused = match attends {
                true => inputs.cache.fused_attention(self.kv_layer, &projected, norm, &cos_sin, softmax)?,
                false => None,
            };
            // What the fused form has stored is under test, and must stay.
            let written = KvLayer { layer: usize::from(fused.is_none()), ..self.kv_layer };
            let queries = on_host(&inputs.cache.write(written, &projected, norm, &cos_sin)?)?;
            if !attends {
                return Ok(queries.into());
            }
            // The reference starts from rounded queries too.
            let results = on_host(&inputs.cache.attend(
                self.kv_layer,
                &test.activations(&test.rounded(&queries)?)?,
                softmax,
            )?)?;
            let difference = match fused {
                None => results.zeros_like()?,
                Some(fused) if self.group.gated => {
                    let gated = Reference.gate_heads(
                        &results.clone().into(),
                        &qkv.clone().into(),
                        self.group.head_dim,
                    )?;
                    (on_host(&fused)? - gated.tensor())?
                }
                Some(fused) => (on_host(&fused)? - &results)?,
            };
            Ok(Tensor::cat(&[queries, results, difference], 1)?.into())
        })?;
        Ok(result.tensor().clone())
    }

    fn fill(&mut self, test: &TestRun, table: &[u32], qkv: &Tensor) -> Result<()> {
        for start in (0..qkv.dim(0)?).step_by(FILLING_ROWS) {
            let rows = FILLING_ROWS.min(qkv.dim(0)? - start);
            self.step(test, vec![Span { start, rows, table }], &qkv.narrow(0, start, rows)?, false)?;
        }
        Ok(())
    }
}

impl Case for Attention<'_> {
    fn name(&self) -> String {
        format!(
            "{}cache and attention, heads of {}",
            if self.precision == Precision::Fp8 { "FP8 " } else { "" },
            self.head_dim
        )
    }

    fn limits(&self) -> TestLimits {
        let rows = self.steps.iter().map(|rows| rows.iter().sum()).fold(FILLING_ROWS, usize::max);
        let length = (0..self.context.len()).map(|sequence| self.length(sequence)).fold(0, usize::max);
        TestLimits { rows, length: length.next_multiple_of(PAGE_TOKENS), ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        2e-5
    }

    /// The softmax's weights, times the largest value, and the result. A norm takes values from 1 to the root of 3.
    fn roundings(&self) -> f32 {
        1.0 + if self.normed && self.projected != Projected::KeysAndValues { 3f32.sqrt() } else { 1.0 }
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let Self { kv_heads, head_dim, .. } = *self;
        let (sequences, pages) = (self.context.len(), self.limits().length / PAGE_TOKENS);
        let precision = if test.precision == Precision::F32 || self.precision == Precision::Fp8 {
            self.precision
        } else {
            test.precision
        };
        let heads = self.group * kv_heads;
        let Self { window, gated, mask, projected, .. } = *self;
        let group = KvGroup { heads, kv_heads, head_dim, window, gated, mask };
        let first_head = if projected == Projected::KeysAndValues { 0 } else { kv_heads };
        let mut shape = CacheShape::of(2, group, precision);
        shape.groups.extend((first_head > 0).then_some(KvGroup {
            heads: 2 * heads,
            kv_heads: 2 * kv_heads,
            ..group
        }));
        let mut layer = Layer {
            device_runner: test.backend.device_runner(&shape, sequences * pages)?,
            group,
            kv_layer: KvLayer { skips_first: self.skips_first, projected, first_head, ..KV_LAYER },
            sinks: self
                .sinks
                .then(|| test.random(&[heads], 12.0).and_then(|sinks| test.on_device(&sinks)))
                .transpose()?,
            rope: Rope::in_time(test.random(&[self.rotated / 2], 1.0)?.to_vec1()?, 1.0),
            norm_weights: Some([test.random_vector(head_dim)?, test.random_vector(head_dim)?])
                .filter(|_| self.normed),
        };
        let mut blocks: Vec<u32> = (0..(sequences * pages) as u32).collect();
        test.rng.shuffle(&mut blocks);

        let made = if projected == Projected::OnlyQueries { Projected::KeysAndValues } else { projected };
        let (width, mut inputs) = (group.projected_width(made), Vec::new());
        for (sequence, table) in blocks.chunks(pages).enumerate() {
            inputs.push(test.random(&[self.length(sequence), width], 1.0)?);
            // Whatever an earlier sequence left in a page must not show.
            layer.fill(test, table, &Tensor::full(f32::NAN, (pages * PAGE_TOKENS, width), &Device::Cpu)?)?;
            layer.fill(test, table, &inputs[sequence].narrow(0, 0, self.context[sequence])?)?;
        }

        let (mut done, mut outputs) = (self.context.to_vec(), vec![Vec::new(); sequences]);
        for rows in self.steps {
            for (table, done) in blocks.chunks_mut(pages).zip(&done) {
                let left_behind = (done + 1).saturating_sub(self.window.unwrap_or(usize::MAX)) / PAGE_TOKENS;
                table[..left_behind].fill(u32::MAX);
            }
            let span =
                |at: usize| Span { start: done[at], rows: rows[at], table: &blocks[at * pages..][..pages] };
            let parts = (0..sequences).map(|at| inputs[at].narrow(0, done[at], rows[at]));
            let qkv = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
            let results = layer.step(test, (0..sequences).map(span).collect(), &qkv, true)?;
            for at in 0..sequences {
                outputs[at].push(results.narrow(0, rows[..at].iter().sum(), rows[at])?);
                done[at] += rows[at];
            }
        }
        outputs.iter().try_for_each(|parts| test.keep(&Tensor::cat(parts, 0)?.into()))
    }
}
