//! The command line. Arguments come in two stages: `args` holds what the user typed, and `serve` resolves it
//! against the model and the machine, and wires the other crates together.

mod adapters;
mod args;
mod doctor;
mod drafts;
mod environment;
mod files;
mod images;
mod logging;
mod model_config;
mod pdf_text;
mod pooling;
mod sentence_transformers;
mod serve;
mod server_config;
mod text;
mod tools;
mod worker_config;

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;

pub fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => match error.downcast::<clap::Error>() {
            Ok(usage) => usage.exit(),
            Err(error) => {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            }
        },
    }
}

fn run() -> anyhow::Result<()> {
    let words = std::env::args_os().skip(1).map(|word| word.into_string());
    let words = words
        .collect::<Result<Vec<_>, _>>()
        .map_err(|word| anyhow::anyhow!("the argument {word:?} is not UTF-8"))?;
    let (command, remarks) = args::parse(&words)?;
    let environment = environment::Environment::read(std::env::vars_os())?;
    match command {
        args::Command::Serve(args) => {
            logging::start(args.logs.log_level.or(environment.log_level), args.logs.log_format);
            remarks.log();
            environment.log_unused();
            serve::serve(*args, environment)
        }
        args::Command::Doctor(args) => doctor::doctor(&args, &environment),
        args::Command::Bench(args) => tools::run(tools::bench::bench(*args)),
        args::Command::Chat(args) => tools::run(tools::chat::chat(args)),
        args::Command::PdfText { max_bytes } => pdf_text::pdf_text(max_bytes),
        args::Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut args::Command::command(), "sconce", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}
