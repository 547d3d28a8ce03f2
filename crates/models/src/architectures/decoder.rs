//! The stack of residual blocks that every family is a variation of.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use sconce_ops::{Rope, Rows, Stage};

use super::block::{Block, Mixer};
use super::design::{Design, Mixing, Sizes};
use super::mtp::Mtp;
use super::{Architecture, ModelSpec};
use crate::cache_plan::CachePlan;
use crate::layers::{Attention, DeltaNet, Linear, Pass, RmsNorm};
use crate::weights::{HEAD, MTP, MatrixSlot, Role, Weights};

struct Decoder {
    embedding: Linear,
    embedding_scale: f32,
    ropes: Vec<Rope>,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    /// With the copy of the head that it drafts from, if that is loaded.
    drafter: Option<(Mtp, MatrixSlot)>,
}

pub fn build(sizes: &Sizes, design: Design, weights: &Weights) -> Result<ModelSpec> {
    let Design { root, ref layers, attention, ref ropes, max_len, norm, tied, gemma, .. } = design;
    let (vocab_size, inner) = (sizes.vocab_size.get() as usize, sizes.intermediate_size.get() as usize);
    let (hidden, model) = (attention.hidden, weights.at(root));
    let (mut windows, mut delta) = (Vec::new(), None);
    for mixing in layers {
        match *mixing {
            Mixing::Attention { window, .. } => windows.push(window),
            Mixing::Delta(shape) => delta = Some(shape),
        }
    }
    ensure!(!windows.is_empty(), "config.json: at least one layer must have full attention");
    let drafts = delta.is_some_and(|shape| shape.carried > 0);
    windows.extend(drafts.then_some(None));
    let cache = CachePlan::new(&windows);

    let embedding = Linear::table(
        &model,
        "embed_tokens",
        (vocab_size, hidden),
        if tied { Role::TiedEmbedding } else { Role::Embedding },
    );
    let mut attending = 0;
    let blocks = layers.iter().enumerate().map(|(index, mixing)| {
        let layer = model.at("layers").at(index);
        let mixer = match *mixing {
            Mixing::Attention { rope, .. } => {
                attending += 1;
                Mixer::Attention(
                    Attention::new(&layer.at("self_attn"), attention, cache.slot_mapping[attending - 1]),
                    rope,
                )
            }
            Mixing::Delta(shape) => Mixer::Delta(DeltaNet::new(
                &layer.at("linear_attn"),
                shape,
                hidden,
                norm.eps,
                index - attending,
            )),
        };
        Block::new(&layer, &design, inner, mixer)
    });

    // Four of the hidden size are a norm's inputs and results. A head for drafts holds one more, and two joined.
    // Rotations are F32.
    let cos_sin: usize = ropes.iter().map(|rope| 4 * rope.frequencies.len()).sum();
    let recurrent = delta.map_or(0, |shape| shape.projected_width() + shape.value_width());
    let elements_per_row =
        if drafts { 7 } else { 4 } * hidden + attention.elements_per_row() + recurrent + 3 * inner + cos_sin;
    let (blocks, final_norm) = (blocks.collect(), RmsNorm::new(&model, "norm", hidden, norm));
    let head = match tied {
        true => embedding.clone(),
        false => Linear::table(weights, HEAD, (vocab_size, hidden), Role::Head),
    };
    let drafter = drafts.then(|| {
        let mtp = Mtp::new(
            &weights.at(MTP.trim_end_matches('.')),
            &design,
            inner,
            cache.slot_mapping[windows.len() - 1],
        );
        (mtp, weights.draft_copy())
    });
    let network = Box::new(Decoder {
        embedding,
        embedding_scale: if gemma { (hidden as f32).sqrt() } else { 1.0 },
        ropes: design.ropes,
        blocks,
        norm: final_norm,
        head,
        drafter,
    });
    Ok(ModelSpec {
        network,
        vocab_size,
        max_len,
        attention,
        delta,
        overflows_f16: gemma,
        tower: None,
        cache,
        elements_per_row,
    })
}

impl Architecture for Decoder {
    fn forward(&self, stage: Stage, pass: &mut Pass) -> candle_core::Result<Rows> {
        let cos_sin = self.ropes.iter().map(|rope| pass.backend.cos_sin(rope, &pass.inputs.positions));
        let cos_sin = cos_sin.collect::<candle_core::Result<Vec<_>>>()?;
        // The model was trained with the scale rounded like its activations.
        let scale = pass.backend.precision().round(self.embedding_scale);
        let embed = |pass: &Pass| pass.embed(&self.embedding, scale);
        if stage == Stage::Draft {
            let Some((mtp, _)) = &self.drafter else {
                candle_core::bail!("the model has no head for drafts")
            };
            return mtp.draft(pass, embed(pass)?, &cos_sin);
        }

        let (mut x, mut residual) = (embed(pass)?, None);
        for (index, block) in self.blocks.iter().enumerate() {
            let only_wanted = index + 1 == self.blocks.len() && self.drafter.is_none();
            let (result, sum) = block.forward(pass, (x, residual), &cos_sin, only_wanted)?;
            (x, residual) = (result, Some(sum));
        }
        x = self.norm.forward(pass, &x, residual.take().as_deref())?.0;
        let Some((mtp, _)) = &self.drafter else { return Ok(x) };
        mtp.follow(pass, embed(pass)?, &x, &cos_sin)?;
        pass.logits_indices(&x)
    }

    fn logits(&self, stage: Stage, hidden: &Tensor) -> candle_core::Result<Rows> {
        match self.drafter.as_ref().filter(|_| stage == Stage::Draft).and_then(|(_, copy)| copy.get().ok()) {
            Some(copy) => copy.logits(hidden),
            None => self.head.logits(hidden),
        }
    }
}
