//! Qwen3.5's head for drafts: one more block, which takes a token and the hidden state before it, and guesses the
//! token that follows.
//!
//! Its keys lie at the position of that token, one later than where it was trained, which a rope does not notice.
//! So a page depends on no later token, and is shared like any other. Position 0 has no hidden state, and is hidden.
//! Only the keys within an image are a step off in time and in height, which cannot change a result.

use candle_core::{Result, Tensor};
use sconce_ops::{KvLayer, Rows};

use super::block::{Block, Mixer};
use super::design::Design;
use crate::layers::{Attention, Linear, Pass, RmsNorm};
use crate::weights::Weights;

pub struct Mtp {
    embedding_norm: RmsNorm,
    hidden_norm: RmsNorm,
    joiner: Linear,
    block: Block,
    norm: RmsNorm,
}

impl Mtp {
    pub fn new(weights: &Weights, design: &Design, inner: usize, kv_layer: KvLayer) -> Self {
        let (hidden, layer) = (design.attention.hidden, weights.at("layers.0"));
        let named = |name| RmsNorm::new(weights, name, hidden, design.norm);
        let attention = Attention::new(
            &layer.at("self_attn"),
            design.attention,
            KvLayer { skips_first: true, ..kv_layer },
        );
        Self {
            embedding_norm: named("pre_fc_norm_embedding"),
            hidden_norm: named("pre_fc_norm_hidden"),
            joiner: Linear::new(weights, &[("fc", hidden)], 2 * hidden, false),
            block: Block::new(&layer, design, inner, Mixer::Attention(attention, 0)),
            norm: named("norm"),
        }
    }

    fn input(&self, pass: &Pass, embedded: Rows, earlier: Rows) -> Result<Rows> {
        let normed = |norm: &RmsNorm, x: Rows| norm.forward(pass, &x, None).map(|results| results.0);
        let (embedded, earlier) =
            (normed(&self.embedding_norm, embedded)?, normed(&self.hidden_norm, earlier)?);
        self.joiner.forward(&*pass.backend.concat(&embedded, &earlier)?)
    }

    /// Fills the head's cache from the main model's rows, in place of whatever drafts have left there.
    pub fn follow(&self, pass: &mut Pass, embedded: Rows, hidden: &Tensor, cos_sin: &[Rows]) -> Result<()> {
        let earlier = pass.inputs.cache.shift(hidden)?;
        let x = self.input(pass, embedded, earlier)?;
        self.block.store(pass, &x, cos_sin)
    }

    /// For one row of each sequence. Its result is also what the sequence's next draft starts from.
    pub fn draft(&self, pass: &mut Pass, embedded: Rows, cos_sin: &[Rows]) -> Result<Rows> {
        // The first shift only fetches, and the second only keeps.
        let earlier = pass.inputs.cache.shift(&embedded)?;
        let x = self.input(pass, embedded, earlier)?;
        let (x, sum) = self.block.forward(pass, (x, None), cos_sin, false)?;
        let result = self.norm.forward(pass, &x, Some(&sum))?.0;
        pass.inputs.cache.shift(&result)?;
        Ok(result)
    }
}
