//! Drafters that have a checkpoint of their own. Their tensors are found under [`DRAFTER`], beside the model's.

mod eagle3;
mod model;

use std::sync::Arc;

use anyhow::{Context, Result};
use candle_nn::VarBuilder;

use crate::causal_lm::CausalLm;
use crate::checkpoint::Shards;
use crate::config::Config;
use crate::loader::{DRAFTER, Loader, Parallelism, Wanted};
use crate::quantization::Scheme;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrafterKind {
    /// A smaller causal model.
    Model,
    Eagle3,
}

#[derive(Clone)]
pub struct SeparateDrafter {
    pub(crate) kind: DrafterKind,
    config: Config,
    /// Whether the ranks split it. If not, each has all of it.
    pub(crate) is_split: bool,
    pub(crate) shards: Option<Arc<Shards>>,
}

impl SeparateDrafter {
    /// `config` is the contents of its `config.json`.
    pub fn new(kind: DrafterKind, config: Config, is_split: bool) -> Self {
        Self { kind, config, is_split, shards: None }
    }

    pub(crate) fn scheme(&self) -> Result<Option<Scheme>> {
        let mut scheme = Scheme::read(&crate::config::text_model(&self.config)).context("the drafter")?;
        scheme.iter_mut().for_each(|scheme| scheme.root = DRAFTER);
        Ok(scheme)
    }

    /// Whether its checkpoint has this tensor, or `None` until the checkpoint is open.
    fn has(&self, name: &str) -> Option<bool> {
        self.shards.as_ref().map(|shards| shards.find(name).is_some())
    }

    pub(crate) fn add_to(&self, lm: CausalLm, root: &VarBuilder, cx: &mut Loader) -> Result<CausalLm> {
        let (outer, vb) = (cx.wanted, root.pp(DRAFTER.trim_end_matches('.')));
        let (parallelism, rank) =
            if self.is_split { (outer.parallelism, outer.rank) } else { (Parallelism::default(), 0) };
        let reorders_inputs = self.scheme()?.is_some_and(|scheme| scheme.reorders_inputs());
        cx.wanted = Wanted { vision: false, parallelism, rank, reorders_inputs, ..outer };
        let lm = match self.kind {
            DrafterKind::Model => model::add(&self.config, lm, &vb, cx),
            DrafterKind::Eagle3 => eagle3::add(self, lm, &vb, cx),
        };
        cx.wanted = outer;
        lm.context("the drafter")
    }
}
