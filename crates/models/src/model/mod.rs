//! A model whose sizes are known, and whose weights are not yet read.

mod inspection;

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{Backend, CacheShape, EncoderWorkspace, Format, Mask, Precision, Trace};

use crate::adapters::{AdapterReader, LoraRoom};
use crate::cache_plan::CachePlan;
use crate::causal_lm::CausalLm;
use crate::checkpoint::{Checkpoint, Shards, TensorStore};
use crate::classifier::{Dense, labels};
use crate::config::{self, Config};
use crate::drafters::SeparateDrafter;
use crate::loader::{
    DRAFTER, HEAD, Head, Indivisible, LinearSpec, Loader, Manifest, Parallelism, Reader, Recorder, Role,
    Wanted, WeightTraffic, is_of_tower,
};
use crate::quantization::Scheme;
use crate::vision::{Resizing, VisionTokens, VisionTower};
use crate::{arena_plan, families};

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

/// All that a model is declared from.
#[derive(Clone)]
struct Origin {
    config: Config,
    options: Options,
    drafter: Option<SeparateDrafter>,
}

impl Origin {
    fn wanted(&self, text: &Config, scheme: Option<&Scheme>, rank: usize) -> Wanted {
        let Options { mtp, images, max_model_len, head, lora, parallelism, .. } = self.options;
        let bidirectional =
            head != Head::Language && text.get("is_causal").is_some_and(|causal| causal == false);
        let (vision, reorders_inputs) = (images.is_some(), scheme.is_some_and(Scheme::reorders_inputs));
        Wanted {
            drafter: mtp,
            vision,
            max_model_len,
            head,
            bidirectional,
            lora,
            parallelism,
            rank,
            reorders_inputs,
        }
    }

    fn with_parallelism(&self, parallelism: Parallelism) -> Self {
        Self { options: Options { parallelism, ..self.options }, ..self.clone() }
    }
}

/// No machine has more cards.
const MOST_RANKS: usize = 16;

/// The family's network, with a decoder's classifier or a separate drafter if one is wanted.
fn build(
    config: &Config,
    drafter: Option<&SeparateDrafter>,
    vb: &VarBuilder,
    cx: &mut Loader,
) -> Result<CausalLm> {
    let mut lm = families::find(config)?.1(config, vb, cx)?;
    lm.loras = cx.loras().iter().map(|(spec, lora)| (spec.split.clone(), lora.clone())).collect();
    lm.rank = cx.wanted.rank;
    if let Some(drafter) = drafter {
        lm = drafter.add_to(lm, vb, cx)?;
    }
    let head = cx.wanted.head;
    if head != Head::Language {
        cx.pass_over(HEAD.into());
    }
    match head {
        Head::None => ["score", "classifier"].into_iter().for_each(|module| cx.pass_over(module.into())),
        Head::SequenceClassifier | Head::TokenClassifier if lm.classifier.is_empty() => {
            let shape = (labels(config).len(), lm.embed_tokens.shape.1);
            lm.classifier.push(Dense::new(shape, head == Head::TokenClassifier, false, &vb.pp("score"))?);
        }
        _ => {}
    }
    Ok(lm)
}

/// What the first pass over a family's constructor has found.
#[derive(Clone)]
struct ModelSpec {
    vocab_size: usize,
    /// Of the final hidden states, after any classifier.
    output_width: usize,
    /// Whether its positions end at `max_len` for good.
    has_absolute_positions: bool,
    /// The weights that take adapters.
    adapted: Vec<LinearSpec>,
    max_len: usize,
    overflows_f16: bool,
    /// It has blanks for weights.
    tower: Option<Arc<dyn VisionTower>>,
    cache: CachePlan,
    /// Of 16-bit activations, in the language model and in the tower.
    row_bytes: [usize; 2],
    partial_logits: usize,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ImageRoom {
    /// Of the largest image.
    pub tokens: usize,
    /// Of host memory, for images that have been encoded.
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
    /// The first that inspection has found missing.
    missing_cache_scale: Option<String>,
}

/// Bytes that are to stay in host memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offloaded {
    pub experts: usize,
    pub embedding: usize,
    pub tower: usize,
    /// Those that every step reads.
    pub layers: usize,
}

impl Model {
    /// `config` is the contents of `config.json`.
    pub fn declare(config: &Config, options: Options) -> Result<Self> {
        Self::declare_with_drafter(config, options, None)
    }

    /// Its sizes are those of one rank.
    pub fn declare_with_drafter(
        config: &Config,
        options: Options,
        drafter: Option<SeparateDrafter>,
    ) -> Result<Self> {
        let origin = Origin { config: config.clone(), options, drafter };
        // Experts that are too narrow to cut can still be dealt out whole.
        let declare = |ranks: usize| {
            let asked = Parallelism { ranks, ..options.parallelism };
            Self::of(origin.with_parallelism(asked)).or_else(|error| match error.is::<Indivisible>() {
                true => Self::of(origin.with_parallelism(Parallelism { expert_parallel: true, ..asked }))
                    .or(Err(error)),
                false => Err(error),
            })
        };
        let ranks = options.parallelism.ranks;
        match declare(ranks) {
            Err(error) if error.is::<Indivisible>() => {
                let sizes =
                    (1..=MOST_RANKS).filter(|&size| declare(size).is_ok()).map(|size| size.to_string());
                let sizes = Vec::from_iter(sizes).join(", ");
                bail!("--tensor-parallel-size {ranks}: {error:#}. The sizes that work are {sizes}")
            }
            declared => declared,
        }
    }

    fn of(origin: Origin) -> Result<Self> {
        let (Options { to_fp8, mtp, images, .. }, config) =
            (origin.options, &config::text_model(&origin.config));
        let ((architecture, _), scheme) = (families::find(config)?, Scheme::read(config)?);
        let traces = [(); 2].map(|()| Trace::new(Precision::Bf16));
        let recorder = Recorder::new(traces.each_ref());
        let mut cx = Loader::new(&recorder, None, origin.wanted(config, scheme.as_ref(), 0));
        let lm = build(config, origin.drafter.as_ref(), &recorder.var_builder(), &mut cx)?;
        ensure!(
            !mtp || lm.drafter.is_some(),
            "this {architecture} has no MTP head to draft with. The methods ngram, eagle3 and draft_model need none"
        );
        let adapted = cx.loras().iter().map(|(spec, _)| spec.clone()).collect();
        let cache = cx.into_cache_specs();
        arena_plan::trace(&lm, &cache.unplanned(), traces.each_ref())?;
        let spec = ModelSpec {
            vocab_size: lm.embed_tokens.shape.0,
            output_width: lm.classifier.last().map_or(lm.embed_tokens.shape.1, Dense::outputs),
            has_absolute_positions: lm.positions.is_some(),
            adapted,
            max_len: lm.max_len,
            overflows_f16: lm.overflows_f16,
            partial_logits: lm.partial_logits(),
            tower: lm.vision,
            cache: CachePlan::new(&cache),
            row_bytes: traces.each_ref().map(Trace::row_bytes),
        };
        let manifest = Manifest::new(
            recorder.finish(),
            scheme,
            origin.drafter.as_ref().map(SeparateDrafter::scheme).transpose()?,
            to_fp8,
        );
        manifest.check_cuts()?;
        let mut images = images.filter(|_| spec.tower.is_some()).unwrap_or_default();
        images.tokens =
            images.tokens.min(spec.max_len).min(spec.tower.as_ref().map_or(0, |tower| tower.max_tokens()));
        let precision = config::precision(config);
        Ok(Self {
            architecture,
            precision,
            spec,
            manifest,
            images,
            origin,
            rank: 0,
            offloading: None,
            missing_cache_scale: None,
        })
    }

    /// Declares it again after a change to its origin.
    fn redeclare(&mut self) -> Result<()> {
        let max_len = self.max_len();
        *self = Self::of(self.origin.clone())?;
        self.limit_length(max_len);
        Ok(())
    }

    /// Fetches and opens the weights of its separate drafter, which tell whether that has an embedding and a head.
    pub fn open_drafter(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let drafter = self.origin.drafter.as_mut().context("the model has no separate drafter")?;
        drafter.shards =
            Some(Shards::open(checkpoint, |name| name.starts_with(DRAFTER) || is_of_tower(name))?.into());
        self.redeclare()
    }

    /// It may have whole experts though that was not asked for.
    pub fn parallelism(&self) -> Parallelism {
        self.origin.options.parallelism
    }

    /// Another rank's share of it.
    pub fn for_rank(&self, rank: usize) -> Self {
        let mut own = Self { rank, ..self.clone() };
        own.manifest.set_rank(rank);
        self.offloading.map(|(budget, dense)| own.offload(budget, dense));
        own
    }

    /// As [`sconce_ops::plan::Capacity`] wants it.
    pub fn partial_logits(&self) -> usize {
        self.spec.partial_logits
    }

    /// If the model has a tower.
    pub fn vision(&self) -> Option<(VisionTokens, Resizing)> {
        self.spec.tower.as_ref().map(|tower| (tower.tokens(), tower.resizing()))
    }

    /// For a model that was trained on shorter inputs than its positions allow.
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
        self.cache_shape(self.precision).groups.iter().any(|group| group.mask == Mask::BidirectionalImages)
    }

    /// Whether all of a prompt's tokens see each other, so that it takes one step and keeps no cache.
    pub fn is_bidirectional(&self) -> bool {
        self.cache_shape(self.precision).groups.iter().any(|group| group.mask == Mask::Bidirectional)
    }

    pub fn head(&self) -> Head {
        self.origin.options.head
    }

    /// Of the final hidden states, after any classifier.
    pub fn output_width(&self) -> usize {
        self.spec.output_width
    }

    /// Then it cannot go beyond [`Self::max_len`].
    pub fn has_absolute_positions(&self) -> bool {
        self.spec.has_absolute_positions
    }

    pub fn adapter_slots(&self) -> usize {
        self.origin.options.lora.map_or(0, |room| room.slots)
    }

    /// If it takes adapters. They are kept in `precision`.
    pub fn adapter_reader(&self, precision: Precision) -> Option<AdapterReader> {
        Some(AdapterReader {
            linears: self.spec.adapted.clone(),
            max_rank: self.origin.options.lora?.max_rank,
            precision,
        })
    }

    /// How many rows a step may have beyond its budget, to reach the end of such an image.
    pub fn extra_rows(&self) -> usize {
        if self.has_bidirectional_images() { self.images.tokens } else { 0 }
    }

    /// Of the largest image, or 0.
    pub fn max_image_tokens(&self) -> usize {
        self.images.tokens
    }

    /// What the tower needs for that image, with activations of this type.
    pub fn encoder_workspace(&self, precision: Precision) -> Option<(EncoderWorkspace, CacheShape)> {
        let tower = self.spec.tower.as_ref()?;
        let rows = tower.patching().per_token() * self.images.tokens;
        let row_bytes = self.spec.row_bytes[1] * precision.bytes() / Precision::Bf16.bytes();
        Some((EncoderWorkspace { rows, row_bytes }, tower.cache_shape(precision)))
    }

    pub fn image_room(&self) -> ImageRoom {
        self.images
    }

    /// If so, its size is only an estimate until it has been inspected.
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
        shards: &'a Shards,
        module: &str,
        shape: (usize, usize),
    ) -> Result<Option<Box<dyn sconce_ops::Quantized + 'a>>> {
        shards.quantized(module, shape, self.manifest.scheme().and_then(|scheme| scheme.of_stored(module)))
    }

    /// But for the experts'.
    pub fn formats(&self) -> BTreeSet<Format> {
        self.manifest.formats()
    }

    /// With `None` for 16 bits.
    pub fn expert_formats(&self) -> BTreeSet<Option<Format>> {
        self.manifest.expert_formats()
    }

    /// The most inputs of any quantized weight, or 0.
    pub fn quantized_inputs(&self) -> usize {
        self.manifest.quantized_inputs()
    }

    /// Its outputs, its inputs and its format.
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

    /// Offloaded ones and the slots of adapters included. `dense` is the type of those that are not quantized.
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

    /// Of the quantized copy of the head that drafts are to come from, or 0. The weights' bytes leave it out.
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

    /// Fetches and opens the shards that have weights of this model.
    pub fn open_shards(&self, checkpoint: &Checkpoint) -> Result<Shards> {
        let (drafts, sees) = (self.manifest.has_own_drafter(), self.spec.tower.is_some());
        Shards::open(checkpoint, |name| {
            (!drafts && name.starts_with(DRAFTER)) || (!sees && is_of_tower(name))
        })
        .map(|shards| self.with_drafter_shards(shards))
    }

    /// The tensors of these safetensors files, the last first, and those of `base` that they lack.
    pub fn overlay_shards(&self, files: &[File], base: Option<&Shards>) -> Result<Shards> {
        Shards::overlay(files, base).map(|shards| self.with_drafter_shards(shards))
    }

    fn with_drafter_shards(&self, mut shards: Shards) -> Shards {
        shards.drafter = self.origin.drafter.as_ref().and_then(|drafter| drafter.shards.clone());
        shards
    }

    /// What the 16-bit activations of a forward pass take for each row.
    pub fn row_bytes(&self) -> usize {
        self.spec.row_bytes[0]
    }

    pub fn overflows_f16(&self) -> bool {
        self.spec.overflows_f16
    }

    pub fn cache_shape(&self, precision: Precision) -> CacheShape {
        self.spec.cache.shape(precision)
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
        let (config, reader) =
            (&config::text_model(&self.origin.config), Reader::new(&self.manifest, store, backends, cache)?);
        let mut cx = Loader::new(
            &reader,
            Some(&self.spec.cache),
            self.origin.wanted(config, self.manifest.scheme(), self.rank),
        );
        build(config, self.origin.drafter.as_ref(), &reader.var_builder(), &mut cx)
    }
}
