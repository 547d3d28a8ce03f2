//! The flags of `sconce bench`, under the names of `vllm bench serve`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};

use crate::args::Object;
use crate::args::values::{count, json_object, size};

#[derive(Args, Debug)]
pub struct BenchArgs {
    /// The server's URL, in place of --host and --port
    #[arg(long, value_name = "URL", help_heading = "Server")]
    pub base_url: Option<String>,
    /// The server's address
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    pub host: String,
    /// The server's port
    #[arg(long, default_value_t = 8000, help_heading = "Server")]
    pub port: u16,
    /// `openai` sends text completions, and `openai-chat` chats
    #[arg(long, default_value = "openai", help_heading = "Server")]
    pub backend: Backend,
    /// The route to call [default: that of --backend]
    #[arg(long, value_name = "PATH", help_heading = "Server")]
    pub endpoint: Option<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    pub model: Option<String>,
    /// The same as --model, and wins over it
    #[arg(long, value_name = "NAME", help_heading = "Server")]
    pub served_model_name: Option<String>,
    /// The key, for a server that asks for one
    #[arg(long, value_name = "KEY", env = "OPENAI_API_KEY", hide_env_values = true, help_heading = "Server")]
    pub api_key: Option<String>,
    /// Further headers
    #[arg(long, value_name = "NAME=VALUE", num_args = 1.., help_heading = "Server")]
    pub header: Vec<String>,

    /// Requests to send
    #[arg(long, value_name = "N", default_value = "1000", value_parser = count, help_heading = "Load")]
    pub num_prompts: usize,
    /// Requests a second, at random moments; `inf` sends all at once
    #[arg(long, value_name = "RATE", default_value = "inf", value_parser = rate, help_heading = "Load")]
    pub request_rate: f64,
    /// The most requests in flight [default: no limit]
    #[arg(long, value_name = "N", value_parser = count, help_heading = "Load")]
    pub max_concurrency: Option<usize>,
    /// Further requests that go first, and are not measured
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = "Load")]
    pub num_warmups: usize,
    /// The seed of the prompts. Use another for each run, or the prefix cache will have them
    #[arg(long, default_value_t = 0, help_heading = "Load")]
    pub seed: u64,

    /// Prompts are random common words, each of which is one token to most models
    #[arg(long, value_name = "NAME", default_value = "random", value_parser = ["random"], help_heading = "Requests")]
    pub dataset_name: String,
    /// Words in a prompt, after the shared ones
    #[arg(long, visible_alias = "input-len", value_name = "N", default_value = "1024", value_parser = count, help_heading = "Requests")]
    pub random_input_len: usize,
    /// Tokens in an answer
    #[arg(long, visible_alias = "output-len", value_name = "N", default_value = "128", value_parser = count, help_heading = "Requests")]
    pub random_output_len: usize,
    /// Words with which all prompts begin
    #[arg(long, value_name = "N", default_value = "0", value_parser = size, help_heading = "Requests")]
    pub random_prefix_len: usize,
    /// Both lengths vary by up to this share, either way
    #[arg(long, value_name = "SHARE", default_value = "0", value_parser = share, help_heading = "Requests")]
    pub random_range_ratio: f64,
    /// Has no effect: ignore_eos is always sent, as vLLM does with random prompts
    #[arg(long, help_heading = "Requests")]
    pub ignore_eos: bool,
    /// The sampling temperature [default: the server's]
    #[arg(long, help_heading = "Requests")]
    pub temperature: Option<f64>,
    /// The requests' top_p [default: the server's]
    #[arg(long, help_heading = "Requests")]
    pub top_p: Option<f64>,
    /// The requests' top_k [default: the server's]
    #[arg(long, help_heading = "Requests")]
    pub top_k: Option<i64>,
    /// Further fields for each request. A null removes that field
    #[arg(long, value_name = "JSON", value_parser = json_object, help_heading = "Requests")]
    pub extra_body: Option<Object>,

    /// The latencies to report
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        default_value = "ttft,tpot,itl,e2el",
        help_heading = "Results"
    )]
    pub percentile_metrics: Vec<Latency>,
    /// The percentiles to report, beside the mean and the median
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "90,99", value_parser = percentile, help_heading = "Results")]
    pub metric_percentiles: Vec<f64>,
    /// Print one JSON object in place of the table
    #[arg(long, help_heading = "Results")]
    pub json: bool,
    /// Also write the results to a file, as JSON
    #[arg(long, help_heading = "Results")]
    pub save_result: bool,
    /// The folder for that file
    #[arg(long, value_name = "FOLDER", default_value = ".", help_heading = "Results")]
    pub result_dir: PathBuf,
    /// The name of that file, which implies --save-result [default: bench-DATE-TIME.json]
    #[arg(long, value_name = "NAME", help_heading = "Results")]
    pub result_filename: Option<String>,
    /// No progress bar
    #[arg(long, help_heading = "Results")]
    pub disable_tqdm: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Backend {
    #[value(alias = "vllm")]
    Openai,
    OpenaiChat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Latency {
    /// To the first token
    Ttft,
    /// For each later token, on average over a request
    Tpot,
    /// From one chunk to the next
    Itl,
    /// Of a whole request
    E2el,
}

fn rate(text: &str) -> Result<f64> {
    text.parse().ok().filter(|&rate| rate >= 1e-6).context("write a number above 0, or inf")
}

fn share(text: &str) -> Result<f64> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).context("write a number from 0 to below 1")
}

fn percentile(text: &str) -> Result<f64> {
    text.trim()
        .parse()
        .ok()
        .filter(|share| (0.0..=100.0).contains(share))
        .context("write numbers from 0 to 100")
}
