//! The first pass over a family's constructor, which finds a model's sizes from its config alone.

use anyhow::{Result, bail, ensure};
use candle_nn::VarBuilder;
use sconce_ops::{Precision, Trace};

use super::{Model, ModelSpec, Options};
use crate::cache_plan::CachePlan;
use crate::causal_lm::CausalLm;
use crate::classifier::{Dense, labels};
use crate::config::{self, Config};
use crate::drafters::SeparateDrafter;
use crate::loader::{HEAD, Head, Indivisible, Loader, Manifest, Parallelism, Recorder, Wanted};
use crate::quantization::Scheme;
use crate::{arena_plan, families};

/// All that a model is declared from.
#[derive(Clone)]
pub struct Origin {
    pub config: Config,
    pub options: Options,
    pub drafter: Option<SeparateDrafter>,
}

impl Origin {
    pub fn wanted(&self, text: &Config, scheme: Option<&Scheme>, rank: usize) -> Wanted {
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

/// The largest `--tensor-parallel-size` that an error suggests.
const MOST_RANKS: usize = 16;

/// The family's network, with a decoder's classifier or a separate drafter if one is wanted.
pub fn build(
    config: &Config,
    drafter: Option<&SeparateDrafter>,
    vb: &VarBuilder,
    cx: &mut Loader,
) -> Result<CausalLm> {
    let (_, build_family) = families::find(config)?;
    let mut lm = build_family(config, vb, cx)?;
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

impl Model {
    /// `config` is the contents of `config.json`.
    pub fn declare(config: &Config, options: Options) -> Result<Self> {
        Self::declare_with_drafter(config, options, None)
    }

    /// The model's sizes are those of one rank.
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
        let Options { to_fp8, mtp, images, .. } = origin.options;
        let config = &config::text_model(&origin.config);
        let (architecture, _) = families::find(config)?;
        let scheme = Scheme::read(config)?;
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
            row_bytes: traces[0].row_bytes(),
            tower_row_bytes: traces[1].row_bytes(),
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
    pub(super) fn redeclare(&mut self) -> Result<()> {
        let max_len = self.max_len();
        *self = Self::of(self.origin.clone())?;
        self.limit_length(max_len);
        Ok(())
    }
}
