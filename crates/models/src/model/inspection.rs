//! Holds a checkpoint's tensors to what the model has declared.

use anyhow::{Context, Result, ensure};

use super::{Model, Options, Origin};
use crate::checkpoint::{Shards, TensorStore};
use crate::config::WITHOUT_OVERRIDES;
use crate::loader::DRAFTER;
use crate::{families, unread};

impl Model {
    /// A copy of the model for other weights, which have to fit the same memory plan.
    pub fn twin(&self, store: &dyn TensorStore) -> Result<Self> {
        let mut twin = self.clone();
        ensure!(
            !twin.has_own_head_in(store)?,
            "the weights have an lm_head of their own, and the served ones are tied"
        );
        twin.check_tensors(store)?;
        ensure!(
            twin.manifest.has_formats_of(&self.manifest),
            "the weights are not quantized as the served ones are"
        );
        Ok(twin)
    }

    /// Checks every tensor's name and shape, and takes each layer's format, the tying of the head and the cache's
    /// default type from what is there. It comes before the memory plan.
    pub fn inspect(&mut self, store: &dyn TensorStore) -> Result<()> {
        if self.has_own_head_in(store)? {
            tracing::warn!(
                "config.json has tie_word_embeddings, but the stored lm_head differs from the embedding, so it is used"
            );
            self.origin.config.insert("tie_word_embeddings".into(), false.into());
            self.redeclare()?;
        }
        self.check_tensors(store)?;
        if let Some(name) = self.missing_cache_scale.as_ref().filter(|_| self.has_cache_scheme()) {
            tracing::warn!(
                "The checkpoint has a KV cache scheme but lacks the scale {name}, so FP8 is not the cache's default"
            );
        }
        Ok(())
    }

    pub(super) fn has_own_head_in(&self, store: &dyn TensorStore) -> Result<bool> {
        let both = store.shards().zip(self.manifest.tied_embedding());
        both.map_or(Ok(false), |(shards, embedding)| shards.head_differs_from(embedding))
    }

    pub(super) fn check_tensors(&mut self, store: &dyn TensorStore) -> Result<()> {
        self.manifest.inspect(store)?;
        let Some(shards) = store.shards() else { return Ok(()) };
        self.missing_cache_scale = self.manifest.missing_cache_scale(shards);
        self.check_all_are_read(shards)
    }

    /// Refuses tensors that nothing reads, except those that only the user's overrides of the config leave out.
    fn check_all_are_read(&self, shards: &Shards) -> Result<()> {
        let mut names = unread::significant(shards.unused(), self.spec.tower.is_some());
        names.retain(|name| !self.manifest.passes_over(name) && !shards.is_zero_bias(name));
        let Origin { config, options, .. } = &self.origin;
        if let Some(own) =
            config.get(WITHOUT_OVERRIDES).and_then(|own| own.as_object()).filter(|_| !names.is_empty())
        {
            match Self::declare(own, Options { head: families::own_head(own), ..*options }) {
                Ok(own) => names.retain(|name| !own.manifest.declares(name)),
                // Another class has other modules, such as a classifier's.
                Err(_) if families::find(own).is_err() => {
                    tracing::warn!("--hf-overrides leaves these weights unread: {}", unread::listed(&names));
                    names.clear();
                }
                Err(_) => {}
            }
        }
        unread::refuse(&names)?;
        let mut names =
            unread::significant(shards.drafter.iter().flat_map(|drafter| drafter.unused()), false);
        names.retain(|name| !self.manifest.passes_over(&format!("{DRAFTER}{name}")));
        names.retain(|name| !shards.drafter.iter().any(|drafter| drafter.is_zero_bias(name)));
        unread::refuse(&names).context("the drafter")
    }
}
