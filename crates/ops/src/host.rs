//! Steps for the back ends that compute in host memory, where every call has finished when it returns.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use crate::{
    Activation, Batch, BlockCopy, CacheShape, DeltaWeights, DeviceRunner, InputToken, Inputs, KvCache,
    KvGroup, KvLayer, LogprobsSpec, Network, Projected, QkNorm, SampleResults, SampleRow, Softmax, Span,
    StateSpan, TokenLogprobs,
};

/// Where an attention layer keeps a batch's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct HostKvLayer<'a> {
    /// The layer's place within a block.
    pub layer: usize,
    pub first_head: usize,
    pub group: KvGroup,
    pub projected: Projected,
    /// What the stored keys and values have been divided by.
    pub scales: [f32; 2],
    /// The position of the earliest key that any row sees.
    pub first_key: usize,
    pub spans: &'a [Span<'a>],
    pub images: &'a [Range<usize>],
}

impl HostKvLayer<'_> {
    /// Each row's block, and its slot in the page.
    pub fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(Span::slots)
    }

    /// For each row, the positions of the keys that it sees.
    pub fn visible_keys(&self) -> Vec<Range<usize>> {
        let (mut visible, window) = (Vec::new(), self.group.window.unwrap_or(usize::MAX));
        for span in self.spans {
            for (rows, is_bidirectional) in self.group.mask.pieces(visible.len(), span.rows, self.images) {
                let least_end = if is_bidirectional { span.start + rows.end } else { 0 };
                let ends = rows.map(|row| span.start + row + 1);
                visible.extend(
                    ends.map(|end| end.saturating_sub(window).max(self.first_key)..end.max(least_end)),
                );
            }
        }
        visible
    }
}

/// [`KvCache`] for any batch.
pub trait HostCache: Send {
    fn write(
        &mut self,
        kv_layer: HostKvLayer,
        qkv: &Tensor,
        norm: Option<QkNorm>,
        cos_sin: &Tensor,
    ) -> Result<Tensor>;

    fn attend(&self, kv_layer: HostKvLayer, queries: &Tensor, softmax: Softmax) -> Result<Tensor>;

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        runs: &[StateSpan],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor>;

    fn shift(&mut self, runs: &[StateSpan], x: &Tensor) -> Result<Tensor>;

    fn add_host_blocks(&mut self, _blocks: usize) -> Result<()> {
        bail!("this cache has no blocks to copy")
    }

    fn copy_blocks(&mut self, _copy: BlockCopy) -> Result<()> {
        bail!("this cache has no blocks to copy")
    }
}

/// [`DeviceRunner`]'s sampling, with the results at once.
pub trait HostSampler: Send {
    fn sample(&self, logits: &Tensor, requests: &[SampleRow]) -> Result<SampleResults>;

    fn score(&self, logits: &Tensor, tokens: &[u32], report: &LogprobsSpec) -> Result<Vec<TokenLogprobs>>;
}

pub struct HostRunner<S> {
    sampler: S,
    cache: Box<dyn HostCache>,
    shape: CacheShape,
    sampled: SampleResults,
    /// The tokens of the latest sample rows, which outlast their collection.
    sampled_id: Vec<u32>,
}

impl<S: HostSampler + 'static> HostRunner<S> {
    pub fn boxed(sampler: S, cache: Box<dyn HostCache>, shape: &CacheShape) -> Box<dyn DeviceRunner> {
        Box::new(Self { sampler, cache, shape: shape.clone(), sampled: Vec::new(), sampled_id: Vec::new() })
    }
}

struct BatchCache<'a> {
    cache: &'a mut dyn HostCache,
    shape: &'a CacheShape,
    batch: &'a Batch<'a>,
}

impl<'a> BatchCache<'a> {
    fn kv_layer(&self, kv_layer: KvLayer) -> HostKvLayer<'a> {
        HostKvLayer {
            layer: kv_layer.layer,
            first_head: kv_layer.first_head,
            projected: kv_layer.projected,
            images: &self.batch.images,
            group: self.shape.groups[kv_layer.group],
            scales: kv_layer.scales_in(self.shape.precision),
            first_key: kv_layer.skips_first.into(),
            spans: &self.batch.groups[kv_layer.group],
        }
    }
}

impl KvCache for BatchCache<'_> {
    fn write(
        &mut self,
        kv_layer: KvLayer,
        qkv: &Activation,
        norm: Option<QkNorm>,
        cos_sin: &Activation,
    ) -> Result<Activation> {
        Ok(self.cache.write(self.kv_layer(kv_layer), qkv.tensor(), norm, cos_sin.tensor())?.into())
    }

    fn attend(&self, kv_layer: KvLayer, queries: &Activation, softmax: Softmax) -> Result<Activation> {
        Ok(self.cache.attend(self.kv_layer(kv_layer), queries.tensor(), softmax)?.into())
    }

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        projected: &Activation,
        weights: DeltaWeights,
    ) -> Result<Activation> {
        Ok(self.cache.gated_delta_rule(layer, &self.batch.runs, projected.tensor(), weights)?.into())
    }

    fn shift(&mut self, x: &Activation) -> Result<Activation> {
        Ok(self.cache.shift(&self.batch.runs, x.tensor())?.into())
    }
}

impl<S: HostSampler> DeviceRunner for HostRunner<S> {
    fn logit_rows(&self) -> usize {
        64
    }

    fn add_host_blocks(&mut self, blocks: usize) -> Result<()> {
        self.cache.add_host_blocks(blocks)
    }

    fn copy_blocks(&mut self, copy: BlockCopy) -> Result<()> {
        self.cache.copy_blocks(copy)
    }

    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Activation> {
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            InputToken::Known(token) => token,
            InputToken::OnDevice(sample) => self.sampled_id[sample],
        });
        network(Inputs {
            tokens: Tensor::from_iter(tokens, &Device::Cpu)?,
            positions: batch.positions_on_host()?,
            adapters: Tensor::from_iter(batch.adapters(), &Device::Cpu)?,
            logits_indices: Tensor::new(batch.logits_indices.as_slice(), &Device::Cpu)?,
            cache: &mut BatchCache { cache: self.cache.as_mut(), shape: &self.shape, batch },
        })
    }

    fn sample(&mut self, logits: &Activation, requests: &[SampleRow]) -> Result<()> {
        self.sampled.extend(self.sampler.sample(logits.tensor(), requests)?);
        // A failed sample row may be fed to one more step, whose result is dropped.
        self.sampled_id =
            self.sampled.iter().map(|result| result.as_ref().map_or(0, |sampled| sampled.token)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<SampleResults> {
        Ok(std::mem::take(&mut self.sampled))
    }

    fn score(
        &mut self,
        logits: &Activation,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> Result<Vec<TokenLogprobs>> {
        self.sampler.score(logits.tensor(), tokens, report)
    }
}
