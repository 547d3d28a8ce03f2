//! The flags of speculative decoding.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use sconce_engine::{MAX_DRAFTS, Method};
use sconce_models::DrafterKind;
use serde_json::Value;

use super::values::{Object, json_object};

/// vLLM's default for both `prompt_lookup_min` and `prompt_lookup_max`.
const DEFAULT_LOOKUP: usize = 5;
const LONGEST_LOOKUP: usize = 256;
const METHODS: &str = "mtp, eagle3, draft_model or ngram";

#[derive(Args, Debug)]
#[command(next_help_heading = "Speculative decoding")]
pub struct Drafts {
    /// Such as {"method": "mtp", "num_speculative_tokens": 3}. docs/speculation.md has the other keys
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    speculative_config: Option<Object>,
    /// Sets `method` in --speculative-config: mtp, eagle3, draft_model or ngram
    #[arg(long, value_name = "METHOD")]
    spec_method: Option<String>,
    /// Sets `model` in --speculative-config: the drafter's hub id or folder
    #[arg(long, value_name = "MODEL")]
    spec_model: Option<String>,
    /// Sets `num_speculative_tokens` in --speculative-config
    #[arg(long, value_name = "N")]
    spec_tokens: Option<usize>,
}

/// What those flags ask for, checked as far as that is possible without a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Drafting {
    pub method: Method,
    /// The most drafts in a step. `None` leaves that to the drafter's checkpoint.
    pub tokens: Option<usize>,
    pub source: Option<DrafterSource>,
    pub backs_off: bool,
    /// The keys that change nothing here.
    pub ignored: Vec<String>,
}

/// Where to find a drafter that has a checkpoint of its own.
#[derive(Clone, Debug, PartialEq)]
pub struct DrafterSource {
    /// `None` if the checkpoint's config or name has to tell.
    pub kind: Option<DrafterKind>,
    /// `None` if it is in the served model's folder or repository.
    pub model: Option<String>,
    pub revision: Option<String>,
    pub subfolder: Option<String>,
    pub ranks: Option<usize>,
}

impl Drafts {
    pub fn resolve(&self, model: &str) -> Result<Option<Drafting>> {
        let mut config = self.speculative_config.clone().unwrap_or_default();
        config.extend(self.spec_method.clone().map(|method| ("method".into(), method.into())));
        config.extend(self.spec_model.clone().map(|model| ("model".into(), model.into())));
        config.extend(self.spec_tokens.map(|tokens| ("num_speculative_tokens".into(), tokens.into())));
        config.retain(|_, value| !value.is_null());
        (!config.is_empty()).then(|| read(config, model).context("--speculative-config")).transpose()
    }
}

fn read(mut config: Object, model: &str) -> Result<Drafting> {
    let mut count = |key: &str, most: usize| {
        let check = |value: Value| {
            let count =
                value.as_f64().filter(|count| count.fract() == 0.0 && (1.0..=most as f64).contains(count));
            count
                .map(|count| count as usize)
                .with_context(|| format!("{key} must be from 1 to {most}, not {value}"))
        };
        config.shift_remove(key).map(check).transpose()
    };
    let tokens = count("num_speculative_tokens", MAX_DRAFTS)?;
    let ranks = count("draft_tensor_parallel_size", u8::MAX.into())?;
    let (least, most) =
        (count("prompt_lookup_min", LONGEST_LOOKUP)?, count("prompt_lookup_max", LONGEST_LOOKUP)?);
    let shortest = least.or(most).unwrap_or(DEFAULT_LOOKUP);
    let longest = most.unwrap_or(shortest);
    ensure!(
        shortest <= longest,
        "prompt_lookup_min is {shortest}, more than prompt_lookup_max, which is {longest}"
    );

    let mut text = |key: &str| {
        let check = |value: Value| {
            value.as_str().map(String::from).with_context(|| format!("{key} must be a string, not {value}"))
        };
        config.shift_remove(key).map(check).transpose()
    };
    let (method, named, revision, subfolder) =
        (text("method")?, text("model")?, text("revision")?, text("subfolder")?);
    let has_checkpoint = named.is_some() || subfolder.is_some();
    let is_other = named.as_ref().is_some_and(|named| named != model) || subfolder.is_some();
    let is_mtp = |name: &str| name == "mtp" || name.ends_with("_mtp");
    let source = |kind| {
        Some(DrafterSource {
            kind,
            model: named.clone().filter(|named| named != model),
            revision,
            subfolder,
            ranks,
        })
    };
    // Older scripts name the method as the model.
    let (method, source) = match (method.as_deref(), named.as_deref()) {
        (Some("ngram" | "[ngram]" | "ngram_gpu"), _) | (None, Some("ngram" | "[ngram]")) => {
            (Method::Ngram { shortest, longest }, None)
        }
        (Some(name), _) if is_mtp(name) && !is_other => (Method::Drafter, None),
        (Some(name), _) if is_mtp(name) => {
            bail!("the method mtp takes the served model's own head, and no other model")
        }
        (Some("draft_model"), _) if has_checkpoint => (Method::Drafter, source(Some(DrafterKind::Model))),
        (Some("eagle3"), _) if has_checkpoint => (Method::Drafter, source(Some(DrafterKind::Eagle3))),
        (Some(name @ ("draft_model" | "eagle3")), _) => bail!("the method {name} needs a model"),
        (None, _) if has_checkpoint => (Method::Drafter, source(None)),
        (None, _) => bail!("it needs a method: {METHODS}"),
        (Some(name), _) => bail!("drafting with {name:?} is not supported. Use {METHODS}"),
    };
    ensure!(tokens.is_some() || method == Method::Drafter, "ngram needs num_speculative_tokens");
    let backs_off = config.shift_remove("back_off").unwrap_or(true.into());
    Ok(Drafting {
        method,
        tokens: tokens.or((method == Method::Drafter && source.is_none()).then_some(1)),
        source,
        backs_off: backs_off
            .as_bool()
            .with_context(|| format!("back_off must be true or false, not {backs_off}"))?,
        ignored: config.into_iter().map(|(key, _)| key).collect(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(flags: &str) -> Result<Option<Drafting>, String> {
        let (args, _) = crate::args::parse_serve(&format!("m {flags}")).unwrap();
        args.drafts.resolve("m").map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn each_spelling_gives_its_method() {
        let lookup = |shortest, longest| Method::Ngram { shortest, longest };
        for (flags, method, tokens) in [
            (r#"-sc {"method":"mtp","num_speculative_tokens":3,"model":"m"}"#, Method::Drafter, 3),
            ("-sc.method qwen3_next_mtp", Method::Drafter, 1),
            ("--spec-method ngram --spec-tokens 4", lookup(5, 5), 4),
            (
                r#"-sc {"model":"[ngram]","num_speculative_tokens":2.0,"prompt_lookup_max":3}"#,
                lookup(3, 3),
                2,
            ),
            (
                "-sc.method ngram -sc.prompt_lookup_min 2 -sc.prompt_lookup_max 8 --spec-tokens 15",
                lookup(2, 8),
                15,
            ),
        ] {
            assert_eq!(
                resolve(flags),
                Ok(Some(Drafting {
                    method,
                    tokens: Some(tokens),
                    source: None,
                    backs_off: true,
                    ignored: Vec::new()
                }))
            );
        }
        let drafting =
            resolve(r#"-sc {"method":"mtp","back_off":false,"attention_backend":"X"}"#).unwrap().unwrap();
        assert_eq!((drafting.backs_off, drafting.ignored), (false, vec!["attention_backend".into()]));
        assert_eq!([resolve(""), resolve("-sc {}")], [Ok(None), Ok(None)]);
    }

    #[test]
    fn a_separate_drafter_is_found_by_its_name_or_in_a_subfolder() {
        for (flags, kind, model, subfolder) in [
            ("--spec-model a/b --spec-method eagle3", Some(DrafterKind::Eagle3), Some("a/b"), None),
            ("--spec-model m --spec-method draft_model", Some(DrafterKind::Model), None, None),
            ("-sc.subfolder head", None, None, Some("head")),
        ] {
            let source = resolve(flags).unwrap().unwrap().source.unwrap();
            assert_eq!(
                (source.kind, source.model.as_deref(), source.subfolder.as_deref()),
                (kind, model, subfolder)
            );
        }
    }

    #[test]
    fn what_cannot_be_done_is_refused_by_name() {
        for (flags, phrase) in [
            ("--spec-tokens 2", "needs a method"),
            ("--spec-method ngram", "needs num_speculative_tokens"),
            ("--spec-method medusa", "drafting with \"medusa\""),
            ("--spec-method eagle3", "eagle3 needs a model"),
            ("--spec-method draft_model -sc.model 7", "model must be a string"),
            ("-sc.method mtp -sc.model other/one", "own head, and no other model"),
            ("--spec-method mtp --spec-tokens 16", "from 1 to 15, not 16"),
            (
                "-sc.method ngram -sc.prompt_lookup_min 4 -sc.prompt_lookup_max 2",
                "more than prompt_lookup_max",
            ),
            ("-sc.method mtp -sc.back_off 0", "true or false"),
        ] {
            let message = resolve(flags).unwrap_err();
            assert!(message.starts_with("--speculative-config: ") && message.contains(phrase), "{message}");
        }
    }
}
