//! BERT and the RoBERTas: encoders with absolute positions, and a LayerNorm after each block.
//!
//! All layers reuse a cache of one layer, which holds no more than a step.

use std::num::{NonZeroU16, NonZeroU32};
use std::sync::Arc;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use candle_nn::VarBuilder;
use sconce_ops::{Gelu, KvGroup, KvLayer, Mask, Rope};
use serde::Deserialize;
use serde_json::json;

use crate::causal_lm::{AbsolutePositions, CausalLm, DecoderLayer};
use crate::classifier::{Dense, labels};
use crate::config::{self, Config, with_defaults};
use crate::layers::{Deferred, Embedding, LayerNorm, Linear, Residual, Step};
use crate::loader::{Head, Loader};
use crate::rope;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Bert,
    Roberta,
}

#[derive(Deserialize)]
struct BertConfig {
    vocab_size: NonZeroU32,
    hidden_size: NonZeroU16,
    intermediate_size: NonZeroU16,
    num_hidden_layers: NonZeroU16,
    num_attention_heads: NonZeroU16,
    max_position_embeddings: NonZeroU16,
    type_vocab_size: NonZeroU16,
    pad_token_id: u16,
    layer_norm_eps: f32,
    hidden_act: String,
    position_embedding_type: String,
}

/// Adds the embeddings of positions and token types to those of the words.
struct Embeddings {
    /// The sum of the two embeddings for each position and token type, as [`AbsolutePositions`] lays them out.
    table: Tensor,
    norm: LayerNorm,
}

impl DecoderLayer for Embeddings {
    fn forward(&self, step: &mut Step, x: Deferred, _: &mut Residual) -> candle_core::Result<Deferred> {
        // Interpolating a table at its own size only looks its rows up.
        let side = self.table.dim(0)?;
        let placed = step.backend.interpolate(&self.table, (side, side), &step.inputs.positions)?;
        Ok(self.norm.forward(step.backend, (x.compute(step)?, placed))?.0.into())
    }
}

struct Layer {
    qkv: Linear,
    output: Linear,
    intermediate: Linear,
    down: Linear,
    norms: [LayerNorm; 2],
    gelu: Gelu,
    kv_layer: KvLayer,
    rope: Arc<Rope>,
    scale: f32,
}

impl DecoderLayer for Layer {
    fn forward(&self, step: &mut Step, x: Deferred, _: &mut Residual) -> candle_core::Result<Deferred> {
        let (input, cos_sin) = (x.compute(step)?, step.cos_sin(&self.rope)?);
        let mut x = self.qkv.forward(step, input.view())?;
        x = step.inputs.cache.write(self.kv_layer, &x, None, &cos_sin)?;
        x = step.inputs.cache.attend(self.kv_layer, &x, self.scale.into())?;
        let (x, _) = self.norms[0].forward(step.backend, (self.output.forward(step, x)?, input))?;
        let x = step.drop_unused_rows(x.into(), &mut None)?.compute(step)?;
        let inner = self.intermediate.activated(step, x.view().into(), Some(self.gelu))?;
        Ok(self.norms[1].forward(step.backend, (self.down.forward(step, inner)?, x))?.0.into())
    }
}

pub fn load(family: Family, json: &Config, root: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
    ensure!(cx.wanted.head != Head::Language, "an encoder generates no text. Pass --runner pooling");
    let is_bert = family == Family::Bert;
    let defaults = json!({
        "vocab_size": 30_522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "max_position_embeddings": 512, "type_vocab_size": 2, "pad_token_id": u16::from(!is_bert), "layer_norm_eps": 1e-12,
        "hidden_act": "gelu", "position_embedding_type": "absolute",
    });
    let config: BertConfig = config::parse(&with_defaults(json, defaults))?;
    let [hidden, inner, depth, heads, stored_positions, types] = [
        config.hidden_size,
        config.intermediate_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.max_position_embeddings,
        config.type_vocab_size,
    ]
    .map(|size| usize::from(size.get()));
    let gelu = match config.hidden_act.as_str() {
        "gelu" => Gelu::Erf,
        "gelu_new" | "gelu_pytorch_tanh" => Gelu::Tanh,
        other => anyhow::bail!("config.json: the hidden_act {other} is not supported"),
    };
    let kind = config.position_embedding_type;
    ensure!(kind == "absolute", "config.json: the position_embedding_type {kind} is not supported");
    // RoBERTa counts its positions from after the pad token's id.
    let first = if is_bert { 0 } else { usize::from(config.pad_token_id) + 1 };
    ensure!(
        hidden.is_multiple_of(heads) && first < stored_positions,
        "config.json: the heads or the positions do not fit"
    );

    let model = root.pp(if is_bert { "bert" } else { "roberta" });
    let (vb, eps) = (model.pp("embeddings"), config.layer_norm_eps);
    let words =
        Embedding::new((config.vocab_size.get() as usize, hidden), false, &vb.pp("word_embeddings"), cx)?;
    let positions = AbsolutePositions { length: stored_positions - first, types: types.min(2) };
    let by_position = vb.get((stored_positions, hidden), "position_embeddings.weight")?;
    let by_position = by_position.narrow(0, first, positions.length)?;
    let by_type = vb.get((types, hidden), "token_type_embeddings.weight")?.narrow(0, 0, positions.types)?;
    let (sums, side) = (by_position.broadcast_add(&by_type.unsqueeze(1)?)?.flatten_to(1)?, positions.side());
    let table =
        cx.vector(sums.pad_with_zeros(0, 0, side * side - sums.dim(0)?)?)?.reshape((side, side, hidden))?;
    let mut layers: Vec<Box<dyn DecoderLayer>> =
        vec![Box::new(Embeddings { table, norm: LayerNorm::new(hidden, eps, &vb.pp("LayerNorm"), cx)? })];

    let kv_layer =
        cx.kv_layer(KvGroup { mask: Mask::Bidirectional, ..KvGroup::plain(heads, heads, hidden / heads) })?;
    let rope = Arc::new(rope::identity());
    for index in 0..depth {
        let vb = model.pp("encoder.layer").pp(index);
        let linear = |module, outputs, inputs| Linear::new(&[(module, outputs)], inputs, true, &vb, cx);
        let norm = |module| LayerNorm::new(hidden, eps, &vb.pp(module), cx);
        let qkv = ["query", "key", "value"].map(|name| (name, hidden));
        layers.push(Box::new(Layer {
            qkv: Linear::new(&qkv, hidden, true, &vb.pp("attention.self"), cx)?,
            output: linear("attention.output.dense", hidden, hidden)?,
            intermediate: linear("intermediate.dense", inner, hidden)?,
            down: linear("output.dense", hidden, inner)?,
            norms: [norm("attention.output.LayerNorm")?, norm("output.LayerNorm")?],
            gelu,
            kv_layer,
            rope: rope.clone(),
            scale: ((hidden / heads) as f32).powf(-0.5),
        }));
    }

    // The heads of pretraining.
    for module in ["pooler", "bert.pooler", "roberta.pooler", "cls"] {
        cx.pass_over(module.into());
    }
    let scores = |module: &str| Dense::new((labels(json).len(), hidden), true, false, &root.pp(module));
    let pooler = |module: &str| Dense::new((hidden, hidden), true, true, &root.pp(module));
    let classifier = match cx.wanted.head {
        Head::SequenceClassifier if is_bert => vec![pooler("bert.pooler.dense")?, scores("classifier")?],
        Head::SequenceClassifier => vec![pooler("classifier.dense")?, scores("classifier.out_proj")?],
        Head::TokenClassifier => vec![scores("classifier")?],
        Head::Language | Head::None => Vec::new(),
    };
    Ok(CausalLm { classifier, positions: Some(positions), ..CausalLm::bare(words, layers, positions.length) })
}
