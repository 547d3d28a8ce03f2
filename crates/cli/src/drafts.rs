//! Resolves `--speculative-config` against the drafter's checkpoint, and against what drafts cost.

use anyhow::{Context, Result, bail, ensure};
use sconce_engine::{Costs, MAX_DRAFTS, Method, Speculation};
use sconce_models::{Checkpoint, DrafterKind, HubOptions, SeparateDrafter, Shards, read_json};
use serde_json::Value;

use crate::args::{DrafterSource, Drafting, ServeArgs};
use crate::environment::Environment;
use crate::files;

pub struct Drafts {
    drafting: Drafting,
    pub tokens: usize,
    pub separate: Option<Separate>,
}

/// A draft model or an EAGLE-3 head, which has a checkpoint of its own.
pub struct Separate {
    pub checkpoint: Checkpoint,
    pub drafter: SeparateDrafter,
    description: String,
    /// How many drafts it was trained for, if its config says.
    tokens: Option<usize>,
}

impl Drafts {
    pub fn open(model: &str, args: &ServeArgs, environment: &Environment) -> Result<Option<Self>> {
        let Some(drafting) = args.drafts.resolve(model)? else { return Ok(None) };
        let separate =
            drafting.source.as_ref().map(|source| Separate::open(source, model, args, environment));
        let separate = separate.transpose().context("--speculative-config")?;
        let tokens = drafting.tokens.or(separate.as_ref().and_then(|separate| separate.tokens));
        Ok(Some(Self {
            tokens: tokens.context("--speculative-config: it needs num_speculative_tokens")?,
            drafting,
            separate,
        }))
    }

    pub fn needs_mtp_head(&self) -> bool {
        self.drafting.method == Method::Drafter && self.separate.is_none()
    }

    pub fn speculation(&self, costs: Costs) -> Speculation {
        let Drafting { method, backs_off, ref ignored, .. } = self.drafting;
        let tokens = self.tokens;
        let source = match (method, &self.separate) {
            (Method::Drafter, Some(separate)) => separate.description.clone(),
            (Method::Drafter, None) => "the MTP head".into(),
            (Method::Ngram { shortest, .. }, _) => format!("earlier matches of {shortest} tokens or more"),
        };
        let when = if backs_off { "where they are likely to pay" } else { "whether or not they pay" };
        tracing::info!("Speculative decoding: up to {tokens} drafts a step from {source}, {when}");
        if !ignored.is_empty() {
            tracing::info!("These keys of --speculative-config have no effect: {ignored:?}");
        }
        Speculation { method, tokens, costs: backs_off.then_some(costs) }
    }
}

impl Separate {
    fn open(
        source: &DrafterSource,
        served: &str,
        args: &ServeArgs,
        environment: &Environment,
    ) -> Result<Self> {
        let name = source.model.as_deref().unwrap_or(served);
        let revision =
            source.revision.clone().or(args.loading.revision.clone().filter(|_| source.model.is_none()));
        let prefix = source
            .subfolder
            .as_ref()
            .map_or(String::new(), |folder| format!("{}/", folder.trim_matches('/')));
        let optional_files = if prefix.is_empty() { vec![Shards::INDEX] } else { Vec::new() };
        let options =
            HubOptions { optional_files, ..files::hub_options(&args.loading, environment, revision) };
        let checkpoint =
            files::confirmed(Checkpoint::open(name, &format!("{prefix}{}", files::CONFIG), &options)?)?
                .within(prefix);
        let config = read_json(&checkpoint.required(files::CONFIG)?)?;
        let json = Value::from(config.clone());
        let (kind, ranks) = (kind_of(source.kind, &json, name)?, args.parallel.parallelism().ranks);
        ensure!(
            source.ranks.is_none_or(|own| own == 1 || own == ranks),
            "draft_tensor_parallel_size must be 1, or equal --tensor-parallel-size"
        );
        // By default a draft model is not split among ranks, since its all-reduces would cost more than reading its
        // weights. An EAGLE-3 head is split, since its one layer is as wide as the served model's.
        let is_split = source.ranks.map_or(kind == DrafterKind::Eagle3, |own| own > 1);
        let tokens = json["speculators_config"]["proposal_methods"][0]["speculative_tokens"].as_u64();
        Ok(Self {
            checkpoint,
            drafter: SeparateDrafter::new(kind, config, is_split),
            description: format!(
                "the {} {name:?}",
                if kind == DrafterKind::Eagle3 { "EAGLE-3 head" } else { "model" }
            ),
            tokens: tokens.map(|tokens| (tokens as usize).clamp(1, MAX_DRAFTS)),
        })
    }
}

/// The config decides where it can. Older EAGLE-3 heads have a Llama's config, and are known by the model's name.
fn kind_of(asked: Option<DrafterKind>, config: &Value, name: &str) -> Result<DrafterKind> {
    let class =
        config["speculators_model_type"].as_str().or(config["architectures"][0].as_str()).unwrap_or_default();
    let mentions = |text: &str, word: &str| text.to_ascii_lowercase().contains(word);
    let is_eagle3 = mentions(class, "eagle3") || config.get("draft_vocab_size").is_some();
    let is_other = config.get("speculators_model_type").is_some()
        || ["eagle", "dflash", "medusa"].iter().any(|word| mentions(class, word));
    match asked {
        _ if is_other && !mentions(class, "eagle3") => {
            bail!("drafting with {class:?} is not supported. Use an EAGLE-3 head or a causal model")
        }
        Some(DrafterKind::Model) if is_eagle3 => {
            bail!("{name:?} is an EAGLE-3 head, so its method is eagle3")
        }
        Some(kind) => Ok(kind),
        None if is_eagle3 || mentions(name, "eagle3") => Ok(DrafterKind::Eagle3),
        None => Ok(DrafterKind::Model),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn without_a_method_the_config_or_the_name_tells_it() {
        let llama = json!({ "architectures": ["LlamaForCausalLM"] });
        for (config, name, kind) in [
            (&llama, "a/small", DrafterKind::Model),
            (&llama, "a/EAGLE3-8B", DrafterKind::Eagle3),
            (&json!({ "architectures": ["LlamaForCausalLMEagle3"] }), "a/b", DrafterKind::Eagle3),
            (&json!({ "speculators_model_type": "eagle3" }), "a/b", DrafterKind::Eagle3),
        ] {
            assert_eq!(kind_of(None, config, name).unwrap(), kind);
        }
        let refusal = |asked, config| kind_of(asked, &config, "a/b").unwrap_err().to_string();
        assert!(
            refusal(None, json!({ "architectures": ["DFlashDraftModel"] }))
                .contains("\"DFlashDraftModel\" is not supported")
        );
        assert!(
            refusal(Some(DrafterKind::Model), json!({ "draft_vocab_size": 8 }))
                .contains("its method is eagle3")
        );
    }
}
