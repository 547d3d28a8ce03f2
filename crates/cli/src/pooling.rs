//! Decides whether a model pools, and how, from the flags and its checkpoint.

use anyhow::{Context, Result, anyhow, bail, ensure};
use sconce_chat::pooling::{Activation, Finishing, LabelTokens, Pooler, Projection, Task};
use sconce_chat::{ChatTemplate, Tokenizer};
use sconce_engine::PoolingType;
use sconce_models::{Checkpoint, Dense, Head, Model, labels, own_head};
use serde_json::Value;

use crate::args::pooling::{Convert, OlderTask, PoolerConfig, PoolingName, Runner};
use crate::args::{Object, ServeArgs};
use crate::sentence_transformers::{self, Pipeline};

/// What is known about pooling before the model is declared.
pub struct Pooling {
    pub head: Head,
    pipeline: Pipeline,
    /// For a language model that classifies: the words whose logits are those of the labels.
    label_words: Vec<String>,
    settings: PoolerConfig,
}

/// `None` if the model is to generate text.
pub fn decide(checkpoint: &Checkpoint, config: &Object, args: &ServeArgs) -> Result<Option<Pooling>> {
    let (flags, own) = (&args.pooling, own_head(config));
    let (runner, convert) = match flags.task {
        OlderTask::Auto => (flags.runner, flags.convert),
        OlderTask::Generate => (Runner::Generate, flags.convert),
        OlderTask::Embed => (Runner::Pooling, Convert::Embed),
        OlderTask::Classify => (Runner::Pooling, Convert::Classify),
        OlderTask::Score => (Runner::Pooling, flags.convert),
    };
    let is_asked_for = matches!(convert, Convert::Embed | Convert::Classify);
    let modules =
        if runner == Runner::Generate { Vec::new() } else { sentence_transformers::modules(checkpoint)? };
    let pools = match runner {
        Runner::Auto => is_asked_for || own != Head::Language || sentence_transformers::pools(&modules),
        runner => runner == Runner::Pooling,
    };
    if !pools {
        ensure!(
            !is_asked_for && flags.pooler_config.is_none(),
            "--convert and --pooler-config need --runner pooling"
        );
        return Ok(None);
    }
    let mut pipeline = Pipeline::read(checkpoint, &modules)?;
    let mut label_words = match config.get("classifier_from_token") {
        Some(words) => serde_json::from_value::<Option<_>>(words.clone())
            .context("classifier_from_token")?
            .unwrap_or_default(),
        None => Vec::new(),
    };
    let head = match (convert, own) {
        (Convert::Embed, _) => {
            (pipeline.label_tokens, label_words) = (None, Vec::new());
            Head::None
        }
        _ if pipeline.label_tokens.is_some() || !label_words.is_empty() => Head::Language,
        (Convert::Classify, Head::Language | Head::None) => Head::SequenceClassifier,
        (_, Head::Language) => Head::None,
        (_, own) => own,
    };
    Ok(Some(Pooling { head, pipeline, label_words, settings: flags.pooler_config.unwrap_or_default() }))
}

impl Pooling {
    /// The longest input that the model was trained for, if that is not what its positions allow.
    pub fn max_len(&self) -> Option<usize> {
        self.pipeline.max_seq_length
    }

    pub fn pooler(
        self,
        checkpoint: &Checkpoint,
        config: &Object,
        model: &Model,
        tokenizer: &Tokenizer,
        template: &ChatTemplate,
    ) -> Result<Pooler> {
        let Self { head, pipeline, label_words, settings } = self;
        let label_tokens = label_tokens(&label_words, config, tokenizer)?.or(pipeline.label_tokens);
        let mut tasks = match head {
            Head::None => vec![Task::Embed, Task::TokenEmbed],
            Head::Language | Head::SequenceClassifier => vec![Task::Classify],
            Head::TokenClassifier => vec![Task::TokenClassify],
        };
        let by_token = tasks.last().copied().filter(|_| settings.pooling_type == Some(PoolingName::All));
        if let Some(first) = settings.task.or(by_token) {
            ensure!(
                tasks.contains(&first),
                "--pooler-config: this model cannot do the task {}",
                first.name()
            );
            tasks.sort_by_key(|&task| task != first);
        }
        let kind = match (settings.pooling_type, pipeline.kind) {
            (Some(PoolingName::Cls), _) => PoolingType::Cls,
            (Some(PoolingName::Last), _) => PoolingType::Last,
            (Some(PoolingName::Mean), _) => PoolingType::Mean,
            (_, Some(kind)) => kind.map_err(|modes| {
                anyhow!("sconce does not pool by {modes}. Pass a pooling_type in --pooler-config")
            })?,
            (_, None) if model.has_absolute_positions() => PoolingType::Cls,
            (_, None) => PoolingType::Last,
        };
        let (mut width, mut layers) = (model.output_width(), Vec::new());
        for folder in &pipeline.dense {
            layers.push(
                Dense::of_module(checkpoint, folder, width)
                    .with_context(|| format!("cannot use {folder}"))?,
            );
            width = layers.last().map_or(width, Dense::outputs);
        }
        let projection: Projection =
            Box::new(move |rows| Ok(layers.iter().try_fold(rows, |rows, dense| dense.forward(&rows))?));
        let labels = match &label_tokens {
            Some(LabelTokens::Each(ids)) => {
                ids.iter().map(|&id| tokenizer.entry(id).unwrap_or_default()).collect()
            }
            Some(LabelTokens::Contrast([_, yes])) => vec![tokenizer.entry(*yes).unwrap_or_default()],
            None => labels(config),
        };
        let embeds = head == Head::None;
        ensure!(
            !embeds || settings.logit_mean.or(settings.logit_sigma).is_none(),
            "--pooler-config: an embedding has no logits"
        );
        let sizes = serde_json::from_value(config.get("matryoshka_dimensions").cloned().unwrap_or_default());
        let any_size = config.get("is_matryoshka").is_some_and(|is| is == true).then(Vec::new);
        let pooler = Pooler {
            tasks,
            kind,
            width: if label_tokens.is_some() { labels.len() } else { width },
            label_tokens,
            projection,
            matryoshka: Option::or(sizes.context("matryoshka_dimensions")?, any_size),
            activation: if embeds {
                Activation::Normalize
            } else {
                classifier_activation(config, labels.len())?
            },
            labels,
            logit_mean_and_sigma: (settings.logit_mean.unwrap_or(0.0), settings.logit_sigma.unwrap_or(1.0)),
            finishing: Finishing {
                dimensions: settings.dimensions,
                use_activation: settings
                    .use_activation
                    .unwrap_or(!embeds || !pipeline.has_pooling || pipeline.normalizes),
            },
            lowercase: pipeline.lowercase,
            prompts: pipeline.prompts,
            renders_pairs: !embeds && ["\"query\"", "'query'"].iter().any(|role| template.mentions(role)),
        };
        if let Some(count) = settings.dimensions {
            pooler.check_dimensions(pooler.tasks[0], count).context("--pooler-config")?;
        }
        tracing::info!(
            "Pooling for the task {}: {kind:?}, with {} output(s)",
            pooler.tasks[0].name(),
            pooler.width
        );
        if head == Head::Language && !pooler.renders_pairs {
            tracing::warn!(
                "The template has no role `query`, so a query and its document are only joined. Pass the reranker's in --chat-template"
            );
        }
        Ok(pooler)
    }
}

fn label_tokens(words: &[String], config: &Object, tokenizer: &Tokenizer) -> Result<Option<LabelTokens>> {
    let id = |word: &String| {
        tokenizer.id(word).with_context(|| format!("classifier_from_token: {word:?} is no token"))
    };
    let ids = words.iter().map(id).collect::<Result<Vec<_>>>()?;
    Ok(match ids[..] {
        [] => None,
        [no, yes] if config.get("method").is_none_or(|method| method != "no_post_processing") => {
            Some(LabelTokens::Contrast([no, yes]))
        }
        _ => Some(LabelTokens::Each(ids)),
    })
}

fn classifier_activation(config: &Object, labels: usize) -> Result<Activation> {
    let named = [
        config.get("sentence_transformers").and_then(|own| own.get("activation_fn")),
        config.get("sbert_ce_default_activation_function"),
    ];
    let class = named.into_iter().find_map(|name| name?.as_str()?.rsplit('.').next());
    Ok(match (config.get("problem_type").and_then(Value::as_str), class) {
        (Some("regression"), _) => Activation::Identity,
        (Some("multi_label_classification"), _) | (_, Some("Sigmoid")) => Activation::Sigmoid,
        (_, Some("Identity")) => Activation::Identity,
        (_, None) if labels == 1 => Activation::Sigmoid,
        (_, None | Some("Softmax")) => Activation::Softmax,
        (_, Some(other)) => bail!("config.json: sconce does not support the activation {other}"),
    })
}
