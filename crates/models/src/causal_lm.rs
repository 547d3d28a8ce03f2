//! What a family builds: an embedding, a stack of its layers, a norm and a head, and perhaps a drafter and a vision tower.

use std::sync::Arc;

use candle_core::{Result, bail};
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Backend, LinearWeight, Stage};

use crate::layers::{Deferred, Embedding, Residual, RmsNorm, Step};
use crate::loader::Loader;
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

pub struct CausalLm {
    pub(crate) embed_tokens: Embedding,
    pub(crate) layers: Vec<Box<dyn DecoderLayer>>,
    pub(crate) norm: RmsNorm,
    pub(crate) lm_head: Arc<dyn LinearWeight>,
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
        let (lm_head, layers) =
            (embed_tokens.lm_head(root, cx)?, layers.into_iter().map(|layer| Box::new(layer) as _).collect());
        Ok(Self {
            embed_tokens,
            layers,
            norm,
            lm_head,
            drafter: None,
            vision: None,
            max_len,
            overflows_f16: false,
            softcap: None,
        })
    }

    pub(crate) fn with_drafter(self, drafter: impl Drafter, cx: &Loader) -> anyhow::Result<Self> {
        let head = cx.draft_head()?.unwrap_or_else(|| self.lm_head.clone());
        Ok(Self { drafter: Some((Box::new(drafter), head)), ..self })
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
            step.may_drop_rows = !all_rows && index + 1 == self.layers.len();
            x = layer.forward(step, x, residual)?;
            if step.has_deepstack(index, self.embed_tokens.shape.1) {
                x = step.add_deepstack(&x.compute(step)?, index)?.into();
            }
        }
        // In case the last layer has not.
        let x = step.drop_unused_rows(x, residual)?;
        self.norm.add_norm_alone(step, x, residual)
    }

    /// Apart from `forward`, so that the logits of many rows can be made a few rows at a time.
    pub fn logits(&self, backend: &dyn Backend, stage: Stage, hidden: &Activation) -> Result<Activation> {
        let logits = match (stage, &self.drafter) {
            (Stage::Draft, Some((_, head))) => head.logits(hidden)?,
            _ => self.lm_head.logits(hidden)?,
        };
        match self.softcap {
            Some(cap) => backend.softcap(logits, cap),
            None => Ok(logits),
        }
    }
}
