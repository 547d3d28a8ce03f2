//! What the user typed. vLLM's spellings are brought to one canonical form, which clap then types and documents.

mod catalog;
mod drafts;
mod foreign;
mod given;
mod http;
mod kv_cache;
mod logs;
mod lora;
mod media;
mod parallel;
pub mod parsing;
pub mod pooling;
mod serve;
#[cfg(test)]
mod tests;
pub mod values;
mod yaml;

use std::path::Path;

use anyhow::{Result, bail, ensure};
use clap::{Args, CommandFactory, Parser};

use self::catalog::{Arity, Catalog, Treatment};
pub use self::drafts::{DrafterSource, Drafting};
use self::given::{Given, Setting};
pub use self::http::Security;
pub use self::logs::LogFormat;
pub use self::serve::*;
pub use self::values::Object;
use crate::tools::bench::BenchArgs;
use crate::tools::chat::ChatArgs;

/// The flags whose values stay out of the log.
const SECRET: [&str; 2] = ["api-key", "hf-token"];

#[derive(Parser, Debug)]
#[command(name = "sconce", version, about = "An inference server for large language models")]
pub enum Command {
    /// Serves a model over the OpenAI and Anthropic APIs, with the flags of `vllm serve`
    #[command(after_help = "vLLM's spellings all work: underscores, --no-SWITCH, unique prefixes, \
        --flag.key VALUE, and sizes such as 16k. A flag of vLLM that is not listed here is ignored with a \
        log line if it only tunes vLLM's internals, and refused otherwise. docs/from-vllm.md lists them.")]
    Serve(Box<ServeArgs>),
    /// Describes the build and the device, and tests and times every kernel
    Doctor(DoctorArgs),
    /// Measures any OpenAI-compatible server under load
    Bench(Box<BenchArgs>),
    /// Chats with a running server
    Chat(ChatArgs),
    /// Prints a script for shell completion, as in: source <(sconce completions bash)
    Completions { shell: clap_complete::Shell },
    /// Reads a PDF for the server
    #[command(hide = true)]
    PdfText { max_bytes: u64 },
}

#[derive(Args, Debug)]
pub struct DoctorArgs {
    /// The device to test: auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = values::device)]
    pub device: sconce_worker::DeviceChoice,
    /// Print one JSON object in place of the tables
    #[arg(long)]
    pub json: bool,
}

/// What to say about the arguments once there is a log.
#[derive(Debug, Default)]
pub struct Remarks {
    given: Vec<String>,
    ignored: Vec<String>,
    repeated: Vec<String>,
}

impl Remarks {
    pub fn log(&self) {
        tracing::info!("sconce {}, non-default args: {:?}", env!("CARGO_PKG_VERSION"), self.given);
        self.ignored.iter().for_each(|name| tracing::info!("--{name} is accepted and has no effect"));
        self.repeated
            .iter()
            .for_each(|name| tracing::warn!("--{name} is given more than once, and the last wins"));
    }
}

/// `words` are the arguments after the program's name. However `serve` is given its model, it ends up in `model_tag`.
pub fn parse(words: &[String]) -> Result<(Command, Remarks)> {
    let mut remarks = Remarks::default();
    let canonical = match words.split_first() {
        Some((first, rest)) if first == "serve" => {
            match rest.iter().any(|word| word == "-h" || word.starts_with("--help")) {
                true => vec!["serve".into(), "--help".into()],
                false => canonical_words(gather(rest)?, &mut remarks)?,
            }
        }
        Some((first, rest)) if first == "bench" => bench_words(rest),
        _ => words.to_vec(),
    };
    Ok((Command::try_parse_from(["sconce".into()].into_iter().chain(canonical))?, remarks))
}

/// Accepts vLLM's spellings: `bench serve` for `bench`, and underscores in flags.
fn bench_words(words: &[String]) -> Vec<String> {
    let dashed = |word: &String| match word.split_once('=').unwrap_or((word, "")) {
        (flag, _) if flag.starts_with("--") => flag.replace('_', "-") + &word[flag.len()..],
        _ => word.clone(),
    };
    let words = words.strip_prefix(&["serve".into()]).unwrap_or(words);
    ["bench".into()].into_iter().chain(words.iter().map(dashed)).collect()
}

/// `line` is what follows `sconce serve`.
#[cfg(test)]
pub fn parse_serve(line: &str) -> Result<(ServeArgs, Remarks)> {
    let words = Vec::from_iter(["serve"].into_iter().chain(line.split_whitespace()).map(String::from));
    match parse(&words)? {
        (Command::Serve(args), remarks) => Ok((*args, remarks)),
        (other, _) => bail!("{other:?}"),
    }
}

/// Checks the value of one of our own flags by itself, so that a config file's error can name its line.
fn check_value(name: &str, values: &[String]) -> Result<()> {
    let words = ["sconce".into(), "serve".into()]
        .into_iter()
        .chain(values.iter().map(|value| format!("--{name}={value}")));
    Command::try_parse_from(words).map(drop).or_else(|error| {
        let text = error.render().to_string();
        let lines = text.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
        bail!("{}", lines.map(str::trim).collect::<Vec<_>>().join(" "))
    })
}

/// The words name the config file but override it, so they are read twice: to find the file, and again on top of it.
fn gather(words: &[String]) -> Result<Given> {
    let command = Command::command();
    let catalog = Catalog::new(command.find_subcommand("serve").unwrap_or(&command));
    let mut given = Given::default();
    given.read_words(&catalog, words)?;
    let named = given.settings.get("model").into_iter().flat_map(|setting| &setting.values);
    let mut models: Vec<&String> = given.positionals.iter().chain(named).collect();
    models.dedup();
    ensure!(models.len() <= 1, "one model can be served, but the arguments name these: {models:?}");
    if let Some(config) = given.settings.get("config") {
        given = yaml::read(&catalog, Path::new(&config.values[0]))?;
        given.read_words(&catalog, words)?;
    }
    Ok(given)
}

/// The words for clap: our own flags in their one spelling. Ignored flags go to `remarks`, and refused ones fail.
fn canonical_words(mut given: Given, remarks: &mut Remarks) -> Result<Vec<String>> {
    let named = given.settings.remove("model").and_then(|mut setting| setting.values.pop());
    let (mut words, mut refusals) = (vec!["serve".to_owned()], Vec::new());
    for (name, Setting { flag, on, values }) in given.settings {
        let shown = match &values[..] {
            [] => format!("--{}{name}", if on { "" } else { "no-" }),
            _ if SECRET.contains(&name.as_str()) => format!("--{name} ***"),
            _ => format!("--{name} {}", values.join(" ")),
        };
        let may_be_unset = foreign::OFTEN_UNSET.split_whitespace().any(|flag| flag == name);
        match flag.treatment {
            Treatment::Own { .. } if may_be_unset && is_harmless(&values, "") => remarks.ignored.push(name),
            Treatment::Own { takes_bool: true } => words.push(format!("--{name}={on}")),
            Treatment::Own { .. } if flag.arity == Arity::Switch => {
                words.extend(on.then(|| format!("--{name}")))
            }
            Treatment::Own { .. } => words.extend(values.iter().map(|value| format!("--{name}={value}"))),
            Treatment::Refused { lack, harmless } if on && !is_harmless(&values, harmless) => {
                refusals.push(format!("{shown} asks for {lack}, which sconce does not support"));
            }
            Treatment::Ignored | Treatment::Refused { .. } => remarks.ignored.push(name),
        }
        remarks.given.push(shown);
    }
    if !refusals.is_empty() {
        bail!(
            "{}. Start it without {}",
            refusals.join("; "),
            if refusals.len() == 1 { "that flag" } else { "those flags" }
        );
    }
    remarks.repeated = given.repeated;
    words.extend(given.positionals.pop().or(named).into_iter().flat_map(|model| ["--".to_owned(), model]));
    Ok(words)
}

/// Whether a flag's value asks for nothing: it is in the comma-separated list `harmless`, or it is what scripts pass
/// for a flag that they do not use.
fn is_harmless(values: &[String], harmless: &str) -> bool {
    matches!(values, [value] if harmless.split(',').chain(["", "None", "{}"]).any(|known| known == value))
}
