//! A model whose sizes are known, and whose weights are not yet read.

use anyhow::{Context, Result, bail};
use sconce_engine::{CacheGroup, CacheLayout};
use sconce_ops::{Backend, CacheShape, Footprint, Precision};
use serde_json::Value;

use crate::architectures::{self, Blueprint};
use crate::config::{self, Config};
use crate::layers::AttentionConfig;
use crate::weights::Manifest;
use crate::{Runner, TensorStore};

pub struct Model {
    architecture: &'static str,
    precision: Precision,
    blueprint: Blueprint,
    manifest: Manifest,
}

impl Model {
    /// `config` is the contents of `config.json`.
    pub fn declare(config: &Config) -> Result<Self> {
        let config = &config::text_model(config);
        let (architecture, build) = architectures::find(config)?;
        if let Some(quantization) = config.get("quantization_config").filter(|value| !value.is_null()) {
            let method =
                quantization.get("quant_method").and_then(Value::as_str).unwrap_or("an unnamed method");
            bail!(
                "the checkpoint is quantised with {method}, which is not supported. Use a BF16, F16 or F32 release"
            );
        }
        let manifest = Manifest::default();
        let blueprint = build(config, &manifest.root())?;
        Ok(Self { architecture, precision: config::precision(config), blueprint, manifest })
    }

    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    /// How the config says that the weights are stored.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn vocab_size(&self) -> usize {
        self.blueprint.vocab_size
    }

    /// The longest context that the model is made for.
    pub fn max_len(&self) -> usize {
        self.blueprint.max_len
    }

    pub fn parameters(&self) -> usize {
        self.manifest.parameters()
    }

    /// The 16-bit numbers that a forward pass may hold for each row.
    pub fn numbers_per_row(&self) -> usize {
        self.blueprint.numbers_per_row
    }

    /// The name and shape of each tensor that it will read.
    pub fn tensors(&self) -> Vec<(String, Vec<usize>)> {
        self.manifest.tensors()
    }

    pub fn overflows_f16(&self) -> bool {
        self.blueprint.overflows_f16
    }

    /// The state, if there is one, comes last.
    pub fn cache_groups(&self, footprint: Footprint) -> Vec<CacheGroup> {
        let state = self.blueprint.delta.map(|_| CacheGroup::State(footprint.state_blocks));
        self.blueprint.cache.groups.iter().copied().chain(state).collect()
    }

    pub fn cache_shape(&self, precision: Precision) -> CacheShape {
        let Blueprint { attention, delta, ref cache, .. } = self.blueprint;
        let AttentionConfig { heads, kv_heads, head_dim, gated, .. } = attention;
        let window =
            |group: &CacheGroup| if let CacheGroup::Window(window) = *group { Some(window) } else { None };
        let windows = cache.groups.iter().map(window).collect();
        CacheShape {
            layers: cache.layers_per_block,
            heads,
            kv_heads,
            head_dim,
            precision,
            windows,
            gated,
            delta,
        }
    }

    pub fn load(
        self,
        store: &dyn TensorStore,
        backend: Box<dyn Backend>,
        cache: Precision,
        blocks: usize,
    ) -> Result<Runner> {
        let shape = self.cache_shape(cache);
        let layout = CacheLayout { groups: self.cache_groups(backend.footprint(&shape)?), blocks };
        let stepper = backend.stepper(&shape, blocks).context("cannot make the KV cache")?;
        self.manifest.load(store, backend.as_ref())?;

        Ok(Runner::new(self.blueprint.network, backend, stepper, layout))
    }
}
