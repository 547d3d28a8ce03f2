//! What a family builds: an embedding, a stack of its layers, a norm and a head, and perhaps a drafter and a vision tower.
//! A model that pools has a classifier in place of the head, or neither.

use std::sync::Arc;

use anyhow::Context;
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, LinearWeight, Lora, Position, Stage};

use crate::adapters::AdapterWeights;
use crate::classifier::Dense;
use crate::layers::{Deferred, Embedding, Residual, RmsNorm, Step};
use crate::loader::{Head, Loader};
use crate::vision::VisionTower;

pub trait DecoderLayer: Send + 'static {
    /// Takes and returns rows that are yet to be added to the residual stream.
    fn forward(&self, step: &mut Step, x: Deferred, residual: &mut Residual) -> Result<Deferred>;
}

/// A small network that guesses the next tokens from the model's hidden states. It declares its own cache.
pub trait Drafter: Send + 'static {
    /// Fills its cache from the final hidden states of all rows, in place of whatever drafts have left there.
    fn follow(&self, step: &mut Step, hidden: &Activation) -> Result<()>;

    /// The hidden states of the next draft, for one row of each sequence.
    fn draft(&self, step: &mut Step) -> Result<Activation>;
}

/// An encoder's table of embeddings: a row for each token type and position, laid out as a square.
#[derive(Clone, Copy)]
pub struct AbsolutePositions {
    pub(crate) length: usize,
    pub(crate) types: usize,
}

impl AbsolutePositions {
    pub(crate) fn side(self) -> usize {
        (self.types * self.length - 1).isqrt() + 1
    }

    /// Where the token at this index finds its row.
    pub fn of(self, index: usize, is_in_second_segment: bool) -> Position {
        let row = index + if is_in_second_segment { (self.types - 1) * self.length } else { 0 };
        [0, row / self.side(), row % self.side()].map(|part| part as u32)
    }
}

pub struct CausalLm {
    pub(crate) embed_tokens: Embedding,
    pub(crate) layers: Vec<Box<dyn DecoderLayer>>,
    pub(crate) norm: Option<RmsNorm>,
    pub(crate) lm_head: Option<Arc<dyn LinearWeight>>,
    /// For final hidden states on the host, in this order.
    pub classifier: Vec<Dense>,
    pub positions: Option<AbsolutePositions>,
    /// Of each linear weight that takes adapters, in the order of an adapter's own.
    pub(crate) loras: Vec<Arc<dyn Lora>>,
    /// With the head that it drafts from.
    pub(crate) drafter: Option<(Box<dyn Drafter>, Arc<dyn LinearWeight>)>,
    pub vision: Option<Arc<dyn VisionTower>>,
    /// The longest context that it is made for.
    pub(crate) max_len: usize,
    pub(crate) overflows_f16: bool,
    /// No logit is larger in size.
    pub(crate) softcap: Option<f32>,
}

impl CausalLm {
    /// Loads `lm_head` from under `root`, unless it is tied.
    pub(crate) fn new(
        embed_tokens: Embedding,
        layers: Vec<impl DecoderLayer>,
        norm: RmsNorm,
        max_len: usize,
        root: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let lm_head =
            (cx.wanted.head == Head::Language).then(|| embed_tokens.lm_head(root, cx)).transpose()?;
        let layers = layers.into_iter().map(|layer| Box::new(layer) as _).collect();
        Ok(Self { norm: Some(norm), lm_head, ..Self::bare(embed_tokens, layers, max_len) })
    }

    /// Without a final norm or a head.
    pub(crate) fn bare(embed_tokens: Embedding, layers: Vec<Box<dyn DecoderLayer>>, max_len: usize) -> Self {
        Self {
            embed_tokens,
            layers,
            norm: None,
            lm_head: None,
            classifier: Vec::new(),
            positions: None,
            loras: Vec::new(),
            drafter: None,
            vision: None,
            max_len,
            overflows_f16: false,
            softcap: None,
        }
    }

    pub(crate) fn with_drafter(self, drafter: impl Drafter, cx: &Loader) -> anyhow::Result<Self> {
        let head =
            cx.draft_head()?.or(self.lm_head.clone()).context("a model that pools has no use for drafts")?;
        Ok(Self { drafter: Some((Box::new(drafter), head)), ..self })
    }

    pub fn has_lm_head(&self) -> bool {
        self.lm_head.is_some()
    }

    /// Rows that have this slot's number get that adapter, from the next step on.
    pub fn load_adapter(&self, slot: usize, adapter: &AdapterWeights) -> Result<()> {
        self.loras.iter().zip(&adapter.0).try_for_each(|(lora, parts)| lora.load(slot, parts))
    }

    /// The kinds of forward pass that it has.
    pub fn stages(&self) -> Vec<Stage> {
        [Stage::Main].into_iter().chain(self.drafter.as_ref().map(|_| Stage::Draft)).collect()
    }

    /// Fills the cache, and returns the final hidden states of the rows that need logits.
    pub fn forward(&self, stage: Stage, step: &mut Step) -> Result<Activation> {
        match (stage, &self.drafter) {
            (Stage::Main, None) => self.hidden_states(step, false),
            (Stage::Main, Some((drafter, _))) => {
                let hidden = self.hidden_states(step, true)?;
                drafter.follow(step, &hidden)?;
                step.logits_rows(&hidden)
            }
            (Stage::Draft, Some((drafter, _))) => drafter.draft(step),
            (Stage::Draft, None) => bail!("the model has no drafter"),
        }
    }

    fn hidden_states(&self, step: &mut Step, all_rows: bool) -> Result<Activation> {
        let (mut x, residual) = (self.embed_tokens.forward(step)?.into(), &mut None);
        for (index, layer) in self.layers.iter().enumerate() {
            // Adapters go by the rows of the whole batch.
            step.may_drop_rows = !all_rows && self.loras.is_empty() && index + 1 == self.layers.len();
            x = layer.forward(step, x, residual)?;
            if step.has_deepstack(index, self.embed_tokens.shape.1) {
                x = step.add_deepstack(&x.compute(step)?, index)?.into();
            }
        }
        // In case the last layer has not.
        step.may_drop_rows |= !all_rows && !self.loras.is_empty();
        let x = step.drop_unused_rows(x, residual)?;
        match &self.norm {
            Some(norm) => norm.add_norm_alone(step, x, residual),
            None => x.compute(step),
        }
    }

    /// Apart from `forward`, so that the logits of many rows can be made a few rows at a time.
    pub fn logits(&self, backend: &dyn Backend, stage: Stage, hidden: &Activation) -> Result<Activation> {
        let logits = match (stage, &self.drafter, &self.lm_head) {
            (Stage::Draft, Some((_, head)), _) | (_, _, Some(head)) => head.logits(hidden)?,
            (.., None) => bail!("the model has no lm_head"),
        };
        match self.softcap {
            Some(cap) => backend.softcap(logits, cap),
            None => Ok(logits),
        }
    }
}
