//! The flags of speculative decoding.

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use sconce_engine::{MAX_DRAFTS, Method};
use serde_json::Value;

use super::values::{Object, json_object};

/// vLLM's, for both ends of the range.
const DEFAULT_LOOKUP: usize = 5;
const LONGEST_LOOKUP: usize = 256;

#[derive(Args, Debug)]
#[command(next_help_heading = "Speculative decoding")]
pub struct Drafts {
    /// With the keys method, num_speculative_tokens, prompt_lookup_min, prompt_lookup_max and back_off
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    speculative_config: Option<Object>,
    /// Short for its key `method`: mtp or ngram
    #[arg(long, value_name = "METHOD")]
    spec_method: Option<String>,
    /// Short for its key `num_speculative_tokens`
    #[arg(long, value_name = "N")]
    spec_tokens: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drafting {
    pub method: Method,
    pub tokens: usize,
    pub backs_off: bool,
    /// The keys that change nothing here.
    pub ignored: Vec<String>,
}

impl Drafts {
    pub fn resolve(&self, model: &str) -> Result<Option<Drafting>> {
        let mut config = self.speculative_config.clone().unwrap_or_default();
        config.extend(self.spec_method.clone().map(|method| ("method".into(), method.into())));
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
    let (least, most) =
        (count("prompt_lookup_min", LONGEST_LOOKUP)?, count("prompt_lookup_max", LONGEST_LOOKUP)?);
    let shortest = least.or(most).unwrap_or(DEFAULT_LOOKUP);
    let longest = most.unwrap_or(shortest);
    ensure!(
        shortest <= longest,
        "prompt_lookup_min is {shortest}, more than prompt_lookup_max, which is {longest}"
    );

    // Older scripts name the method as the model.
    let (other, lookup) =
        (config.shift_remove("model").filter(|other| other != model), Method::Ngram { shortest, longest });
    let method =
        config.shift_remove("method").or(other.clone()).context("it needs a method: mtp or ngram")?;
    let method = match method.as_str().unwrap_or_default() {
        "ngram" | "[ngram]" | "ngram_gpu" => lookup,
        name if other.is_none() && (name == "mtp" || name.ends_with("_mtp")) => Method::Mtp,
        _ => bail!(
            "drafting with {} is not supported. Use the method mtp, with the model's own head, or ngram",
            other.unwrap_or(method)
        ),
    };
    let backs_off = config.shift_remove("back_off").unwrap_or(true.into());
    Ok(Drafting {
        method,
        tokens: tokens
            .or((method == Method::Mtp).then_some(1))
            .context("ngram needs num_speculative_tokens")?,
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
        let words: Vec<String> = format!("serve m {flags}").split_whitespace().map(String::from).collect();
        crate::args::parse_serve(&words).unwrap().0.drafts.resolve("m").map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn each_spelling_gives_its_method() {
        let lookup = |shortest, longest| Method::Ngram { shortest, longest };
        for (flags, method, tokens) in [
            (r#"-sc {"method":"mtp","num_speculative_tokens":3,"model":"m"}"#, Method::Mtp, 3),
            ("-sc.method qwen3_next_mtp", Method::Mtp, 1),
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
                Ok(Some(Drafting { method, tokens, backs_off: true, ignored: Vec::new() }))
            );
        }
        let drafting =
            resolve(r#"-sc {"method":"mtp","back_off":false,"attention_backend":"X"}"#).unwrap().unwrap();
        assert_eq!((drafting.backs_off, drafting.ignored), (false, vec!["attention_backend".into()]));
        assert_eq!([resolve(""), resolve("-sc {}")], [Ok(None), Ok(None)]);
    }

    #[test]
    fn what_cannot_be_done_is_refused_by_name() {
        for (flags, phrase) in [
            ("--spec-tokens 2", "needs a method"),
            ("--spec-method ngram", "needs num_speculative_tokens"),
            ("--spec-method eagle3", "drafting with \"eagle3\""),
            ("-sc.method mtp -sc.model other/one", "drafting with \"other/one\""),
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
