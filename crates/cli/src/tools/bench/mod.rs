//! `sconce bench`: sends a seeded load, and times each chunk.

mod args;
mod load;
mod report;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::args::Backend;
pub use self::args::BenchArgs;
use self::load::Load;
use self::report::Timing;
use super::client::Client;

async fn time(client: &Client, path: &str, body: &Value) -> Result<Timing> {
    let (began, mut chunks, mut usage) = (Instant::now(), Vec::new(), Value::Null);
    let note = |mut chunk: Value| {
        // The role comes in a chunk of its own, which may be early.
        let (choice, delta) = (&chunk["choices"][0], &chunk["choices"][0]["delta"]);
        let is_only_role = delta["role"].is_string() && delta["content"].as_str().is_none_or(str::is_empty);
        if choice.is_object() && !is_only_role {
            chunks.push(began.elapsed().as_secs_f64());
        }
        if chunk["usage"].is_object() {
            usage = chunk["usage"].take();
        }
        Ok(())
    };
    client.stream(path, body, note).await?;
    ensure!(!chunks.is_empty(), "the server has sent no token");
    let count = |name: &str| usage[name].as_u64().context("the server does not report usage in streams");
    Ok(Timing { chunks, input_tokens: count("prompt_tokens")?, output_tokens: count("completion_tokens")? })
}

/// Makes the file's folder before the run, so that a bad path does not cost the results.
fn result_file(args: &BenchArgs) -> Result<Option<PathBuf>> {
    let dated = || jiff::ZonedDateTime::now().strftime("bench-%Y%m%d-%H%M%S.json").to_string();
    let name = args.result_filename.clone().or_else(|| args.save_result.then(dated));
    let file = name.map(|name| args.result_dir.join(name));
    if let Some(folder) = file.as_deref().and_then(Path::parent) {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    Ok(file)
}

pub async fn bench(args: BenchArgs) -> Result<()> {
    // Each request in flight is an open file. If the limit cannot be raised, the run goes on with the old one.
    _ = rlimit::increase_nofile_limit(u64::MAX);
    let url = args.base_url.clone().unwrap_or(format!("{}:{}", args.host, args.port));
    let client = Arc::new(Client::new(&url, args.api_key.as_deref(), &args.header)?);
    let model = client.model(args.served_model_name.as_ref().or(args.model.as_ref())).await?;
    let usual = if args.backend == Backend::OpenaiChat { "/v1/chat/completions" } else { "/v1/completions" };
    let path: Arc<str> = args.endpoint.as_deref().unwrap_or(usual).into();
    let is_chat = args.backend == Backend::OpenaiChat || path.ends_with("chat/completions");
    let (mut load, file) = (Load::new(&args, &model, is_chat), result_file(&args)?);
    for _ in 0..args.num_warmups {
        time(&client, &path, &load.request()).await.context("a warm-up request has failed")?;
    }

    let bar =
        if args.disable_tqdm { ProgressBar::hidden() } else { ProgressBar::new(args.num_prompts as u64) };
    bar.set_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {elapsed} of about {duration}")?);
    let slots =
        Arc::new(Semaphore::new(args.max_concurrency.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS)));
    let (began, mut due, mut requests) = (Instant::now(), Duration::ZERO, JoinSet::new());
    for _ in 0..args.num_prompts {
        let (body, client, path, bar) = (load.request(), client.clone(), path.clone(), bar.clone());
        if !due.is_zero() {
            tokio::time::sleep_until(began + due).await;
        }
        let slot = slots.clone().acquire_owned().await?;
        requests.spawn(async move {
            let timing = time(&client, &path, &body).await;
            bar.inc(1);
            drop(slot);
            timing
        });
        due += load.pause();
    }
    let (timings, failures): (Vec<_>, Vec<_>) =
        requests.join_all().await.into_iter().partition(Result::is_ok);
    let (timings, seconds) = (Vec::from_iter(timings.into_iter().flatten()), began.elapsed().as_secs_f64());
    bar.finish_and_clear();

    let summary = report::summary(&args, &model, &timings, seconds);
    if !timings.is_empty() {
        println!("{}", if args.json { summary.to_string() } else { report::table(&args, &summary) });
        if let Some(file) = file {
            std::fs::write(&file, format!("{summary:#}\n"))
                .with_context(|| format!("cannot write {}", file.display()))?;
        }
    }
    let count = failures.len();
    failures
        .into_iter()
        .try_for_each(|failure| failure.map(drop))
        .with_context(|| format!("{count} of {} requests have failed, the first", args.num_prompts))
}
