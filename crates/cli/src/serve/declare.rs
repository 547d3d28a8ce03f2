//! What a start and a dry run both work out before any weight is read.

use anyhow::{Result, ensure};
use sconce_chat::ImageRules;
use sconce_engine::Limits;
use sconce_models::{Checkpoint, Head, Model, Options, Shards};
use sconce_worker::CacheSize;

use crate::args::values::Quantization;
use crate::args::{Object, ServeArgs};
use crate::drafts::Drafts;
use crate::environment::Environment;
use crate::pooling::{self, Pooling};
use crate::{images, model_config};

pub fn limits(model: &Model, plan: &CacheSize, args: &ServeArgs, environment: &Environment) -> Limits {
    Limits {
        vocab_size: model.vocab_size(),
        max_model_len: plan.max_model_len,
        max_logprobs: args.chat.max_logprobs,
        max_choices: environment.max_choices,
        max_image_tokens: model.max_image_tokens(),
    }
}

pub fn log_plan(kind: &str, plan: &CacheSize) {
    let (tokens, length) = (plan.tokens, plan.max_model_len);
    tracing::info!("{kind} KV cache size: {tokens} tokens");
    tracing::info!(
        "Maximum concurrency for {length} tokens per request: {:.2}x",
        tokens as f64 / length as f64
    );
}

/// What follows from the checkpoint's config files and the flags, without its weights.
pub struct Declared {
    pub config: Object,
    pub model: Model,
    pub images: Option<ImageRules>,
    pub pooling: Option<Pooling>,
}

pub fn declare(checkpoint: &Checkpoint, drafts: Option<&Drafts>, args: &ServeArgs) -> Result<Declared> {
    let loading = &args.loading;
    let config = model_config::read(checkpoint, loading)?;
    let pooling = pooling::decide(checkpoint, &config, args)?;
    ensure!(pooling.is_none() || drafts.is_none(), "a model that pools has no use for drafts");
    let head = pooling.as_ref().map_or(Head::Language, |pooling| pooling.head);
    let images = images::room(args).filter(|_| pooling.is_none() && config.contains_key("vision_config"));
    let max_model_len = args.engine.stated_max_model_len();
    let mut model = Model::declare_with_drafter(
        &config,
        Options {
            images,
            to_fp8: loading.quantization == Some(Quantization::Fp8),
            mtp: drafts.is_some_and(Drafts::needs_mtp_head),
            max_model_len,
            head,
            lora: args.lora.room()?,
            parallelism: args.parallel.parallelism(),
        },
        drafts.and_then(|drafts| Some(drafts.separate.as_ref()?.drafter.clone())),
    )?;
    if let Some(length) = pooling.as_ref().and_then(Pooling::max_len).filter(|_| max_model_len.is_none()) {
        model.limit_length(length);
    }
    ensure!(
        model.is_stored_quantized() || loading.quantization != Some(Quantization::Stored),
        "the checkpoint is not quantized, and only --quantization fp8 quantizes one as it loads"
    );
    let images = images::rules(checkpoint, &mut model, args)?;
    Ok(Declared { config, model, images, pooling })
}

/// Fetches and opens the weights, a separate drafter's too, and fits the model to them.
pub fn inspect(model: &mut Model, checkpoint: &Checkpoint, drafts: Option<&Drafts>) -> Result<Shards> {
    if let Some(separate) = drafts.and_then(|drafts| drafts.separate.as_ref()) {
        model.open_drafter(&separate.checkpoint)?;
    }
    let shards = model.open_shards(checkpoint)?;
    model.inspect(&shards).map(|()| shards)
}
