//! The embedding and the LM head, which ranks split by tokens.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, LinearWeight, LogitIds, NeededLogits};

use super::{Step, single};
use crate::loader::{HEAD, Head, Loader, Part, Role};

#[derive(Clone)]
pub struct Embedding {
    weight: Arc<dyn LinearWeight>,
    /// Tokens, and width.
    pub shape: (usize, usize),
    tokens: Part,
    first_id: usize,
    tied: bool,
    scale: f32,
}

fn by_tokens(
    (tokens, width): (Part, usize),
    role: Role,
    vb: &VarBuilder,
    cx: &Loader,
) -> anyhow::Result<Arc<dyn LinearWeight>> {
    cx.linear(single(&[tokens.len, width], role, vb).split_rows(vec![vec![tokens]]))
}

impl Embedding {
    pub fn new(shape: (usize, usize), tied: bool, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let role =
            if tied && cx.wanted.head == Head::Language { Role::TiedEmbedding } else { Role::Embedding };
        let tokens = cx.wanted.parallelism.divide_vocabulary(shape.0);
        let (weight, first_id) =
            (by_tokens((tokens, shape.1), role, vb, cx)?, tokens.of(cx.wanted.rank).start);
        Ok(Self { weight, shape, tokens, first_id, tied, scale: 1.0 })
    }

    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The head: this weight if it is tied, and otherwise the one under the checkpoint's `root`.
    pub fn lm_head(&self, root: &VarBuilder, cx: &Loader) -> anyhow::Result<LmHead> {
        let weight = match self.tied {
            true => self.weight.clone(),
            false => by_tokens((self.tokens, self.shape.1), Role::Head, &root.pp(HEAD), cx)?,
        };
        Ok(LmHead {
            weight,
            ids: LogitIds::Range(self.tokens.of(cx.wanted.rank)),
            width: self.tokens.each,
            ranks: if self.tokens.is_whole() { 1 } else { cx.wanted.parallelism.ranks },
            vocabulary: self.shape.0,
            softcap: None,
        })
    }

    /// The embeddings of the step's tokens. An image's rows get that of token 0.
    pub fn look_up(&self, step: &Step) -> Result<Activation> {
        // The model was trained with the scale rounded like its activations.
        let scale = step.backend.precision().round(self.scale);
        let own = self.weight.embedding(&step.inputs.tokens, self.first_id, scale)?;
        if self.tokens.is_whole() { Ok(own) } else { step.backend.all_reduce(own) }
    }

    /// Like [`Self::look_up`], with images' features in their places.
    pub fn forward(&self, step: &Step) -> Result<Activation> {
        step.with_features(self.look_up(step)?, 0)
    }
}

#[derive(Clone)]
pub struct LmHead {
    pub weight: Arc<dyn LinearWeight>,
    ids: LogitIds,
    /// The number of logits that this rank computes, with any padding.
    width: usize,
    /// The number of ranks that split the head.
    ranks: usize,
    vocabulary: usize,
    /// The bound on the logits' magnitude, for Gemma's soft cap.
    pub softcap: Option<f32>,
}

impl LmHead {
    /// A drafter's head, which has rows only for the tokens `ids`, and is whole on every rank.
    pub fn of_some_tokens(
        ids: Tensor,
        (vocabulary, hidden): (usize, usize),
        vb: &VarBuilder,
        cx: &Loader,
    ) -> anyhow::Result<Self> {
        let width = ids.dims1()?;
        let weight = cx.linear(single(&[width, hidden], Role::Head, &vb.pp(HEAD)))?;
        Ok(Self { weight, ids: LogitIds::Table(ids), width, ranks: 1, vocabulary, softcap: None })
    }

    /// How many numbers a row takes in buffers before its logits span the whole vocabulary. The memory plan counts
    /// them.
    pub fn partial_logits(&self) -> usize {
        let is_whole = self.ranks == 1 && matches!(self.ids, LogitIds::Range(_));
        let gathered = if self.ranks > 1 { self.ranks * (self.width + 2 * LogitIds::BEST_WIDTH) } else { 0 };
        if is_whole { 0 } else { self.width + LogitIds::BEST_WIDTH + gathered }
    }

    /// Every rank gets the same logits, so each can sample them and none has to tell the others.
    pub fn logits(
        &self,
        backend: &dyn Backend,
        hidden: &Activation,
        needed: NeededLogits,
    ) -> Result<Activation> {
        let mut own = self.weight.logits(hidden)?;
        if let Some(cap) = self.softcap {
            own = backend.softcap(own, cap)?;
        }
        match (&self.ids, self.ranks, needed) {
            (LogitIds::Range(_), 1, _) => Ok(own),
            (LogitIds::Range(_), _, NeededLogits::All) => backend.all_gather(&own, self.vocabulary),
            (ids, 1, _) => backend.spread_logits(&backend.best_logits(&own, ids)?, self.vocabulary),
            (ids, ranks, _) => {
                let best =
                    backend.all_gather(&backend.best_logits(&own, ids)?, ranks * LogitIds::BEST_WIDTH)?;
                backend.spread_logits(&best, self.vocabulary)
            }
        }
    }
}
