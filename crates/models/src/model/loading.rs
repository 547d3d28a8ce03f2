//! Opens a declared model's shards, and reads its weights in the second pass over the family's constructor.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use sconce_ops::{Backend, Precision};

use super::Model;
use super::declaration::build;
use crate::causal_lm::CausalLm;
use crate::checkpoint::{Checkpoint, Shards, TensorStore};
use crate::config;
use crate::loader::{DRAFTER, Loader, Reader, is_of_tower};

impl Model {
    /// Fetches and opens the weights of its separate drafter, which tell whether that has an embedding and a head.
    pub fn open_drafter(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let drafter = self.origin.drafter.as_mut().context("the model has no separate drafter")?;
        drafter.shards =
            Some(Shards::open(checkpoint, |name| name.starts_with(DRAFTER) || is_of_tower(name))?.into());
        self.redeclare()
    }

    /// Fetches and opens the shards that have weights of this model.
    pub fn open_shards(&self, checkpoint: &Checkpoint) -> Result<Shards> {
        let (has_mtp, has_tower) = (self.manifest.has_own_drafter(), self.spec.tower.is_some());
        let is_left_out =
            |name: &str| (!has_mtp && name.starts_with(DRAFTER)) || (!has_tower && is_of_tower(name));
        Shards::open(checkpoint, is_left_out).map(|shards| self.with_drafter_shards(shards))
    }

    /// The tensors of these safetensors files, of which later ones win, and those of `base` that they lack.
    pub fn overlay_shards(&self, files: &[File], base: Option<&Shards>) -> Result<Shards> {
        Shards::overlay(files, base).map(|shards| self.with_drafter_shards(shards))
    }

    fn with_drafter_shards(&self, mut shards: Shards) -> Shards {
        shards.drafter = self.origin.drafter.as_ref().and_then(|drafter| drafter.shards.clone());
        shards
    }

    /// Builds the network again, this time with weights. The second back end is the vision tower's.
    pub fn load(
        &mut self,
        store: &dyn TensorStore,
        backends: [&dyn Backend; 2],
        cache: Precision,
    ) -> Result<CausalLm> {
        ensure!(
            !self.has_own_head_in(store)?,
            "the stored lm_head is not tied, and the model was not inspected"
        );
        self.check_tensors(store)?;
        if let Some(name) = self.missing_cache_scale.as_ref().filter(|_| cache == Precision::Fp8) {
            tracing::warn!(
                "The checkpoint lacks {name}, so the FP8 cache takes 1 for missing scales, which may cost accuracy. \
                 --kv-cache-dtype bfloat16 needs none"
            );
        }
        let config = &config::text_model(&self.origin.config);
        let reader = Reader::new(&self.manifest, store, backends, cache)?;
        let wanted = self.origin.wanted(config, self.manifest.scheme(), self.rank);
        let mut cx = Loader::new(&reader, Some(&self.spec.cache), wanted);
        build(config, self.origin.drafter.as_ref(), &reader.var_builder(), &mut cx)
    }
}
