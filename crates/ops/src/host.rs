//! Steps for the back ends that compute in host memory, where every call has finished when it returns.

use candle_core::{Device, Result, Tensor};

use crate::{
    Batch, CacheShape, DeltaWeights, Fed, Inputs, KvCache, Network, Pick, PickResults, QkNorm, Report, Rows,
    Run, Scores, Seat, Span, Stepper,
};

/// Where an attention layer keeps a batch's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Site<'a> {
    /// The layer's place within a block.
    pub layer: usize,
    /// What the stored keys and values have been divided by.
    pub scales: [f32; 2],
    /// The position of the earliest key that any row sees.
    pub first_key: usize,
    pub spans: &'a [Span<'a>],
}

impl Site<'_> {
    /// Each row's block, and its slot in the page.
    pub fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(Span::slots)
    }
}

/// [`KvCache`] for any batch.
pub trait HostCache: Send {
    fn write(&mut self, site: Site, qkv: &Tensor, norm: Option<QkNorm>, rotations: &Tensor)
    -> Result<Tensor>;

    fn attend(&self, site: Site, queries: &Tensor, scale: f32, window: Option<usize>) -> Result<Tensor>;

    fn recur(
        &mut self,
        layer: usize,
        runs: &[Run],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor>;

    fn shift(&mut self, runs: &[Run], x: &Tensor) -> Result<Tensor>;
}

/// [`Stepper`]'s sampling, with the results at once.
pub trait HostSampler: Send {
    fn sample(&self, logits: &Tensor, picks: &[Pick]) -> Result<PickResults>;

    fn score(&self, logits: &Tensor, tokens: &[u32], report: &Report) -> Result<Vec<Scores>>;
}

pub struct HostStepper<S> {
    sampler: S,
    cache: Box<dyn HostCache>,
    shape: CacheShape,
    picked: PickResults,
    /// The tokens of the latest picks, which outlast their collection.
    drawn: Vec<u32>,
}

impl<S: HostSampler + 'static> HostStepper<S> {
    pub fn boxed(sampler: S, cache: Box<dyn HostCache>, shape: &CacheShape) -> Box<dyn Stepper> {
        Box::new(Self { sampler, cache, shape: shape.clone(), picked: Vec::new(), drawn: Vec::new() })
    }
}

struct BatchCache<'a> {
    cache: &'a mut dyn HostCache,
    shape: &'a CacheShape,
    batch: &'a Batch<'a>,
}

impl<'a> BatchCache<'a> {
    fn site(&self, seat: Seat) -> Site<'a> {
        Site {
            layer: seat.layer,
            scales: seat.scales_in(self.shape.precision),
            first_key: seat.skips_first.into(),
            spans: &self.batch.groups[seat.group],
        }
    }
}

impl KvCache for BatchCache<'_> {
    fn write(&mut self, seat: Seat, qkv: &Tensor, norm: Option<QkNorm>, rotations: &Tensor) -> Result<Rows> {
        Ok(self.cache.write(self.site(seat), qkv, norm, rotations)?.into())
    }

    fn attend(&self, seat: Seat, queries: &Tensor, scale: f32) -> Result<Rows> {
        Ok(self.cache.attend(self.site(seat), queries, scale, self.shape.windows[seat.group])?.into())
    }

    fn recur(&mut self, layer: usize, projected: &Tensor, weights: DeltaWeights) -> Result<Rows> {
        Ok(self.cache.recur(layer, &self.batch.runs, projected, weights)?.into())
    }

    fn shift(&mut self, x: &Tensor) -> Result<Rows> {
        Ok(self.cache.shift(&self.batch.runs, x)?.into())
    }
}

impl<S: HostSampler> Stepper for HostStepper<S> {
    fn logit_rows(&self) -> usize {
        64
    }

    fn forward(&mut self, batch: &Batch, network: Network) -> Result<Rows> {
        let tokens = batch.tokens.iter().map(|fed| match *fed {
            Fed::Known(token) => token,
            Fed::Drawn(pick) => self.drawn[pick],
        });
        network(Inputs {
            tokens: Tensor::from_iter(tokens, &Device::Cpu)?,
            positions: batch.positions_on_host()?,
            wanted: Tensor::new(batch.wanted.as_slice(), &Device::Cpu)?,
            cache: &mut BatchCache { cache: self.cache.as_mut(), shape: &self.shape, batch },
        })
    }

    fn sample(&mut self, logits: &Tensor, picks: &[Pick]) -> Result<()> {
        self.picked.extend(self.sampler.sample(logits, picks)?);
        // A failed pick may be fed to one more step, whose result is dropped.
        self.drawn =
            self.picked.iter().map(|result| result.as_ref().map_or(0, |picked| picked.token)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<PickResults> {
        Ok(std::mem::take(&mut self.picked))
    }

    fn score(&mut self, logits: &Tensor, tokens: &[u32], report: &Report) -> Result<Vec<Scores>> {
        self.sampler.score(logits, tokens, report)
    }
}
