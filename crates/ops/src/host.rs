//! Steps for the back ends that compute in host memory, where every call has finished when it returns.

use candle_core::{Device, Result, Tensor};

use crate::{
    Batch, CacheShape, DeltaWeights, DeviceRunner, InputToken, Inputs, KvCache, KvLayer, LogprobsSpec,
    Network, QkNorm, Rows, SampleResults, SampleRow, Span, StateSpan, TokenLogprobs,
};

/// Where an attention layer keeps a batch's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct HostKvLayer<'a> {
    /// The layer's place within a block.
    pub layer: usize,
    /// What the stored keys and values have been divided by.
    pub scales: [f32; 2],
    /// The position of the earliest key that any row sees.
    pub first_key: usize,
    pub spans: &'a [Span<'a>],
}

impl HostKvLayer<'_> {
    /// Each row's block, and its slot in the page.
    pub fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(Span::slots)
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

    fn attend(
        &self,
        kv_layer: HostKvLayer,
        queries: &Tensor,
        scale: f32,
        window: Option<usize>,
    ) -> Result<Tensor>;

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        runs: &[StateSpan],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor>;

    fn shift(&mut self, runs: &[StateSpan], x: &Tensor) -> Result<Tensor>;
}

/// [`DeviceRunner`]'s sampling, with the results at once.
pub trait HostSampler: Send {
    fn sample(&self, logits: &Tensor, picks: &[SampleRow]) -> Result<SampleResults>;

    fn score(&self, logits: &Tensor, tokens: &[u32], report: &LogprobsSpec) -> Result<Vec<TokenLogprobs>>;
}

pub struct HostRunner<S> {
    sampler: S,
    cache: Box<dyn HostCache>,
    shape: CacheShape,
    picked: SampleResults,
    /// The tokens of the latest sample rows, which outlast their collection.
    drawn: Vec<u32>,
}

impl<S: HostSampler + 'static> HostRunner<S> {
    pub fn boxed(sampler: S, cache: Box<dyn HostCache>, shape: &CacheShape) -> Box<dyn DeviceRunner> {
        Box::new(Self { sampler, cache, shape: shape.clone(), picked: Vec::new(), drawn: Vec::new() })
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
        qkv: &Tensor,
        norm: Option<QkNorm>,
        cos_sin: &Tensor,
    ) -> Result<Rows> {
        Ok(self.cache.write(self.kv_layer(kv_layer), qkv, norm, cos_sin)?.into())
    }

    fn attend(&self, kv_layer: KvLayer, queries: &Tensor, scale: f32) -> Result<Rows> {
        Ok(self
            .cache
            .attend(self.kv_layer(kv_layer), queries, scale, self.shape.windows[kv_layer.group])?
            .into())
    }

    fn gated_delta_rule(&mut self, layer: usize, projected: &Tensor, weights: DeltaWeights) -> Result<Rows> {
        Ok(self.cache.gated_delta_rule(layer, &self.batch.runs, projected, weights)?.into())
    }

    fn shift(&mut self, x: &Tensor) -> Result<Rows> {
        Ok(self.cache.shift(&self.batch.runs, x)?.into())
    }
}

impl<S: HostSampler> DeviceRunner for HostRunner<S> {
    fn logit_rows(&self) -> usize {
        64
    }

    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Rows> {
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            InputToken::Known(token) => token,
            InputToken::OnDevice(pick) => self.drawn[pick],
        });
        network(Inputs {
            tokens: Tensor::from_iter(tokens, &Device::Cpu)?,
            positions: batch.positions_on_host()?,
            logits_indices: Tensor::new(batch.logits_indices.as_slice(), &Device::Cpu)?,
            cache: &mut BatchCache { cache: self.cache.as_mut(), shape: &self.shape, batch },
        })
    }

    fn sample(&mut self, logits: &Tensor, picks: &[SampleRow]) -> Result<()> {
        self.picked.extend(self.sampler.sample(logits, picks)?);
        // A failed sample row may be fed to one more step, whose result is dropped.
        self.drawn =
            self.picked.iter().map(|result| result.as_ref().map_or(0, |picked| picked.token)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<SampleResults> {
        Ok(std::mem::take(&mut self.picked))
    }

    fn score(
        &mut self,
        logits: &Tensor,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> Result<Vec<TokenLogprobs>> {
        self.sampler.score(logits, tokens, report)
    }
}
