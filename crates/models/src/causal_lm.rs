//! What a family builds: an embedding, a stack of its layers, a norm and a head, and perhaps a drafter and a vision tower.
//! A model that pools has a classifier in place of the head, or neither.

use std::sync::Arc;

use anyhow::Context;
use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, Lora, NeededLogits, Pointwise, Position, Stage};

use crate::adapters::AdapterWeights;
use crate::classifier::Dense;
use crate::layers::{Deferred, Embedding, LmHead, Residual, RmsNorm, Step};
use crate::loader::{Head, Loader, Split};
use crate::vision::VisionTower;

pub trait DecoderLayer: Send + 'static {
    /// Takes and returns rows that are yet to be added to the residual stream.
    fn forward(&self, step: &mut Step, x: Deferred, residual: &mut Residual) -> Result<Deferred>;
}

/// A small network that guesses the model's next tokens. It declares its own cache.
pub trait Drafter: Send + 'static {
    /// The layers whose inputs it reads, in ascending order. With `None` it reads the final hidden states.
    fn tapped_layers(&self) -> Option<&[usize]> {
        None
    }

    /// Fills its cache from the model's `states` for all rows of a step, overwriting whatever drafts have left there.
    fn follow(&self, step: &mut Step, states: Vec<Activation>) -> Result<()>;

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
    pub(crate) lm_head: Option<LmHead>,
    /// The layers that the final hidden states go through on the host, in order.
    pub classifier: Vec<Dense>,
    pub positions: Option<AbsolutePositions>,
    /// The split and the adapter slots of each linear weight that takes adapters, in the order of [`AdapterWeights`].
    pub(crate) loras: Vec<(Split, Arc<dyn Lora>)>,
    pub(crate) rank: usize,
    /// The drafter, and the head that gives its logits.
    pub(crate) drafter: Option<(Box<dyn Drafter>, LmHead)>,
    pub vision: Option<Arc<dyn VisionTower>>,
    /// The longest context that it is made for.
    pub(crate) max_len: usize,
    pub(crate) overflows_f16: bool,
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

    /// A model without a final norm or a head.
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
            rank: 0,
        }
    }

    /// Adds a drafter. Without a `head` of its own, it uses the model's, or a quantized copy of that.
    pub(crate) fn with_drafter(
        self,
        drafter: impl Drafter,
        head: Option<LmHead>,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let mut own = self.lm_head.clone().context("a model that pools has no use for drafts")?;
        if head.is_none()
            && let Some(copy) = cx.draft_head()?
        {
            own.weight = copy;
        }
        Ok(Self { drafter: Some((Box::new(drafter), head.unwrap_or(own))), ..self })
    }

    pub(crate) fn with_softcap(mut self, softcap: Option<f32>) -> Self {
        self.lm_head.iter_mut().for_each(|head| head.softcap = softcap);
        self
    }

    /// The sum of [`LmHead::partial_logits`] over the model's head and the drafter's.
    pub fn partial_logits(&self) -> usize {
        self.lm_head
            .iter()
            .chain(self.drafter.as_ref().map(|(_, head)| head))
            .map(LmHead::partial_logits)
            .sum()
    }

    pub fn has_lm_head(&self) -> bool {
        self.lm_head.is_some()
    }

    /// Puts an adapter in a slot. From the next step on, it applies to the rows that name the slot.
    pub fn load_adapter(&self, slot: usize, adapter: &AdapterWeights) -> Result<()> {
        let mut loras = self.loras.iter().enumerate();
        loras.try_for_each(|(index, (split, lora))| lora.load(slot, &adapter.of(index, split, self.rank)?))
    }

    /// The kinds of forward pass that it has.
    pub fn stages(&self) -> Vec<Stage> {
        [Stage::Main].into_iter().chain(self.drafter.as_ref().map(|_| Stage::Draft)).collect()
    }

    /// Fills the cache, and returns the final hidden states of the rows that need logits.
    pub fn forward(&self, stage: Stage, step: &mut Step) -> Result<Activation> {
        match (stage, &self.drafter) {
            (Stage::Main, None) => Ok(self.hidden_states(step, false, &[])?.0),
            (Stage::Main, Some((drafter, _))) => match drafter.tapped_layers() {
                Some(layers) => {
                    let (hidden, tapped) = self.hidden_states(step, false, layers)?;
                    drafter.follow(step, tapped).map(|()| hidden)
                }
                None => {
                    let (hidden, _) = self.hidden_states(step, true, &[])?;
                    drafter.follow(step, vec![hidden.view()])?;
                    step.logits_rows(&hidden)
                }
            },
            (Stage::Draft, Some((drafter, _))) => drafter.draft(step),
            (Stage::Draft, None) => bail!("the model has no drafter"),
        }
    }

    /// Returns the final hidden states, and the residual stream as it enters each of the `tapped` layers.
    pub(crate) fn hidden_states(
        &self,
        step: &mut Step,
        all_rows: bool,
        tapped: &[usize],
    ) -> Result<(Activation, Vec<Activation>)> {
        let (mut x, residual) = (Deferred::from(self.embed_tokens.forward(step)?), &mut Residual::None);
        let mut streams = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            for _ in tapped.iter().filter(|&&layer| layer == index) {
                let latest = x.compute(step)?;
                let sum = Pointwise { added: residual.as_ref(), ..Pointwise::IDENTITY };
                streams.push(step.backend.pointwise(&latest, sum)?);
                x = latest.into();
            }
            // With adapters no layer may drop rows, since their slots are listed for the rows of the whole batch.
            step.may_drop_rows = !all_rows && self.loras.is_empty() && index + 1 == self.layers.len();
            x = layer.forward(step, x, residual)?;
            if step.has_deepstack(index, self.embed_tokens.shape.1) {
                x = step.add_deepstack(&x.compute(step)?, index)?.into();
            }
        }
        // Drops the rows here if the last layer has not.
        step.may_drop_rows |= !all_rows && !self.loras.is_empty();
        let x = step.drop_unused_rows(x, residual)?;
        let hidden = match &self.norm {
            Some(norm) => norm.add_norm_alone(step, x, residual)?,
            None => x.compute(step)?,
        };
        Ok((hidden, streams))
    }

    /// This is separate from `forward`, so that the logits of many rows can be made a few rows at a time.
    pub fn logits(
        &self,
        backend: &dyn Backend,
        stage: Stage,
        hidden: &Activation,
        needed: NeededLogits,
    ) -> Result<Activation> {
        match (stage, &self.drafter, &self.lm_head) {
            (Stage::Draft, Some((_, head)), _) | (_, _, Some(head)) => head.logits(backend, hidden, needed),
            (.., None) => bail!("the model has no lm_head"),
        }
    }
}
