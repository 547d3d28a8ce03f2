//! A model whose sizes are known, and whose weights are not yet read.
//!
//! [`declaration`] makes one from a config, [`inspection`] corrects it by the checkpoint's headers, and [`loading`] reads
//! its weights. This file has what the memory plan and the server ask of it in between.

mod declaration;
mod inspection;
mod loading;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use sconce_ops::{CacheShape, EncoderWorkspace, Format, Mask, Precision};

use self::declaration::Origin;
use crate::adapters::{AdapterReader, LoraRoom};
use crate::cache_plan::CachePlan;
use crate::loader::{Head, LinearSpec, Manifest, Parallelism, Role, WeightTraffic};
use crate::vision::{Resizing, VisionTokens, VisionTower};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Quantize a checkpoint that is not quantized.
    pub to_fp8: bool,
    /// Load the head that drafts.
    pub mtp: bool,
    /// Load the vision tower, if there is one.
    pub images: Option<ImageRoom>,
    /// The longest sequence that will be served, if not the model's own limit.
    pub max_model_len: Option<usize>,
    pub head: Head,
    pub lora: Option<LoraRoom>,
    pub parallelism: Parallelism,
}

/// What the first pass over a family's constructor has found.
#[derive(Clone)]
struct ModelSpec {
    vocab_size: usize,
    output_width: usize,
    has_absolute_positions: bool,
    /// The weights that take adapters.
    adapted: Vec<LinearSpec>,
    max_len: usize,
    overflows_f16: bool,
    /// The vision tower, with blanks for weights.
    tower: Option<Arc<dyn VisionTower>>,
    cache: CachePlan,
    /// The bytes of 16-bit activations for each row of the language model, and for each row of the tower.
    row_bytes: usize,
    tower_row_bytes: usize,
    partial_logits: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ImageRoom {
    /// The number of tokens in the largest image.
    pub tokens: usize,
    /// The host memory for images that have been encoded.
    pub cache_bytes: usize,
}

#[derive(Clone)]
pub struct Model {
    architecture: &'static str,
    precision: Precision,
    spec: ModelSpec,
    manifest: Manifest,
    images: ImageRoom,
    origin: Origin,
    rank: usize,
    /// What [`Self::offload`] was given.
    offloading: Option<(usize, Precision)>,
    /// The first scale of an FP8 cache that inspection has found missing.
    missing_cache_scale: Option<String>,
}

/// Bytes that are to stay in host memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offloaded {
    pub experts: usize,
    pub embedding: usize,
    pub tower: usize,
    /// The weights that every step reads.
    pub layers: usize,
}

impl Model {
    /// It may have `expert_parallel` though that was not asked for, if the experts are too narrow to split.
    pub fn parallelism(&self) -> Parallelism {
        self.origin.options.parallelism
    }

    /// The same model as another rank has it.
    pub fn for_rank(&self, rank: usize) -> Self {
        let mut own = Self { rank, ..self.clone() };
        own.manifest.set_rank(rank);
        if let Some((budget, dense)) = self.offloading {
            own.offload(budget, dense);
        }
        own
    }

    /// The value for the field of this name in [`sconce_ops::plan::Capacity`].
    pub fn partial_logits(&self) -> usize {
        self.spec.partial_logits
    }

    /// How prompts mark images and how those are resized, if the model has a vision tower.
    pub fn vision(&self) -> Option<(VisionTokens, Resizing)> {
        self.spec.tower.as_ref().map(|tower| (tower.tokens(), tower.resizing()))
    }

    /// Lowers [`Self::max_len`], for a model that was trained on shorter inputs than its positions allow.
    pub fn limit_length(&mut self, most: usize) {
        self.spec.max_len = self.spec.max_len.min(most);
    }

    /// Gives up the room for larger images.
    pub fn limit_image_tokens(&mut self, most: usize) {
        self.images.tokens = self.images.tokens.min(most);
        self.origin.options.images = self.origin.options.images.map(|_| self.images);
    }

    /// Whether an image's tokens see each other, so that no step may end among them.
    pub fn has_bidirectional_images(&self) -> bool {
        self.has_mask(Mask::BidirectionalImages)
    }

    /// Whether all of a prompt's tokens see each other, so that it takes one step and keeps no cache.
    pub fn is_bidirectional(&self) -> bool {
        self.has_mask(Mask::Bidirectional)
    }

    fn has_mask(&self, mask: Mask) -> bool {
        self.cache_shape(self.precision).groups.iter().any(|group| group.mask == mask)
    }

    pub fn head(&self) -> Head {
        self.origin.options.head
    }

    /// The width of the final hidden states, after any classifier.
    pub fn output_width(&self) -> usize {
        self.spec.output_width
    }

    /// Whether it has a table of positions, and so cannot go beyond [`Self::max_len`].
    pub fn has_absolute_positions(&self) -> bool {
        self.spec.has_absolute_positions
    }

    pub fn adapter_slots(&self) -> usize {
        self.origin.options.lora.map_or(0, |room| room.slots)
    }

    /// `None` unless the model takes adapters. They are kept in `precision`.
    pub fn adapter_reader(&self, precision: Precision) -> Option<AdapterReader> {
        Some(AdapterReader {
            linears: self.spec.adapted.clone(),
            max_rank: self.origin.options.lora?.max_rank,
            precision,
        })
    }

    /// How many rows a step may have beyond its budget, to reach the end of an image whose tokens see each other.
    pub fn extra_rows(&self) -> usize {
        if self.has_bidirectional_images() { self.images.tokens } else { 0 }
    }

    /// The number of tokens in the largest image, or 0.
    pub fn max_image_tokens(&self) -> usize {
        self.images.tokens
    }

    /// The workspace and the cache that the tower needs for the largest image, with activations of this type.
    pub fn encoder_workspace(&self, precision: Precision) -> Option<(EncoderWorkspace, CacheShape)> {
        let tower = self.spec.tower.as_ref()?;
        let rows = tower.patching().per_token() * self.images.tokens;
        let row_bytes = self.spec.tower_row_bytes * precision.bytes() / Precision::Bf16.bytes();
        Some((EncoderWorkspace { rows, row_bytes }, tower.cache_shape(precision)))
    }

    pub fn image_room(&self) -> ImageRoom {
        self.images
    }

    /// Whether its size is only an estimate until it has been inspected.
    pub fn needs_inspection(&self) -> bool {
        self.is_stored_quantized()
            || self.manifest.tied_embedding().is_some()
            || self.origin.drafter.is_some()
    }

    pub fn is_stored_quantized(&self) -> bool {
        self.manifest.scheme().is_some()
    }

    /// One layer of the checkpoint, if it is quantized.
    #[cfg(feature = "testing")]
    pub fn quantized_layer<'a>(
        &self,
        shards: &'a crate::Shards,
        module: &str,
        shape: (usize, usize),
    ) -> Result<Option<Box<dyn sconce_ops::Quantized + 'a>>> {
        use crate::TensorStore;

        shards.quantized(module, shape, self.manifest.scheme().and_then(|scheme| scheme.of_stored(module)))
    }

    /// The formats of the quantized weights other than experts.
    pub fn formats(&self) -> BTreeSet<Format> {
        self.manifest.formats()
    }

    /// The experts' formats, with `None` for those that are not quantized.
    pub fn expert_formats(&self) -> BTreeSet<Option<Format>> {
        self.manifest.expert_formats()
    }

    /// The most inputs of any quantized weight, or 0.
    pub fn quantized_inputs(&self) -> usize {
        self.manifest.quantized_inputs()
    }

    /// The outputs, the inputs and the format of the largest GEMM in a layer.
    pub fn largest_projection(&self) -> Option<(usize, usize, Option<Format>)> {
        self.manifest.largest_projection()
    }

    /// Whether the checkpoint was made for a quantized cache, and is not known to lack its scales.
    pub fn wants_fp8_cache(&self) -> bool {
        self.has_cache_scheme() && self.missing_cache_scale.is_none()
    }

    fn has_cache_scheme(&self) -> bool {
        self.manifest.scheme().is_some_and(|scheme| scheme.cache.is_some())
    }

    /// Refuses an FP8 cache whose scales the checkpoint has in some other form.
    pub fn check_cache(&self, precision: Precision) -> Result<()> {
        match self.manifest.scheme().and_then(|scheme| scheme.cache.as_ref()) {
            Some(Err(name)) if precision == Precision::Fp8 => {
                bail!(
                    "the checkpoint's KV cache scheme {name} is not supported. Pass --kv-cache-dtype bfloat16"
                )
            }
            _ => Ok(()),
        }
    }

    /// Chooses up to `budget` bytes for host memory, starting with what no step reads whole.
    pub fn offload(&mut self, budget: usize, dense: Precision) -> Offloaded {
        self.offloading = Some((budget, dense));
        let mut left = budget;
        let kinds: [&[Role]; 4] = [
            &[Role::Expert],
            &[Role::Embedding],
            &[Role::Tower, Role::Merger],
            &[Role::Projection, Role::SharedExpert, Role::Head, Role::TiedEmbedding],
        ];
        let [experts, embedding, tower, layers] = kinds.map(|roles| {
            let taken = self.manifest.offload(left, dense, roles);
            left -= taken;
            taken
        });
        Offloaded { experts, embedding, tower, layers }
    }

    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    /// How the config says that the weights are stored.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    pub fn vocab_size(&self) -> usize {
        self.spec.vocab_size
    }

    /// The longest context that the model is made for.
    pub fn max_len(&self) -> usize {
        self.spec.max_len
    }

    /// The size of the weights, with offloaded ones and the slots of adapters. `dense` is the type of those that are
    /// not quantized.
    pub fn weight_bytes(&self, dense: Precision) -> usize {
        let slots = self
            .spec
            .adapted
            .iter()
            .filter_map(|spec| Some(spec.lora_shape(self.origin.options.lora?).elements()));
        slots
            .map(|elements| elements.saturating_mul(dense.bytes()))
            .fold(self.manifest.bytes(dense), usize::saturating_add)
    }

    /// The size of the head's quantized copy for drafts, or 0. [`Self::weight_bytes`] leaves it out.
    pub fn draft_copy_bytes(&self) -> usize {
        self.manifest.draft_copy_bytes()
    }

    pub fn draft_copy_format(&self) -> Option<Format> {
        self.manifest.draft_copy_format()
    }

    pub fn drop_draft_copy(&mut self) {
        self.manifest.drop_draft_copy();
    }

    pub fn traffic(&self, dense: Precision) -> WeightTraffic {
        self.manifest.traffic(dense)
    }

    /// What the 16-bit activations of a forward pass take for each row.
    pub fn row_bytes(&self) -> usize {
        self.spec.row_bytes
    }

    pub fn overflows_f16(&self) -> bool {
        self.spec.overflows_f16
    }

    pub fn cache_shape(&self, precision: Precision) -> CacheShape {
        self.spec.cache.shape(precision)
    }
}
