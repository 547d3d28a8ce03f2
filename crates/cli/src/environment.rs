//! vLLM's environment variables, and our own.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sconce_models::HubSettings;
use sconce_ops::Isa;
use sconce_ops::plan::KernelChoices;

use crate::args::values::{LogLevel, cores, count, gibibytes, positive_limit, seconds, size};

pub struct Environment {
    pub api_key: Option<String>,
    pub allow_long_max_model_len: bool,
    pub max_stop_strings: usize,
    pub max_choices: usize,
    pub max_prompts: usize,
    pub max_tokenize_tokens: Option<usize>,
    pub allow_lora_updates: bool,
    pub fetch_timeout: Duration,
    pub video_fetch_timeout: Duration,
    pub follow_redirects: bool,
    pub dev_mode: bool,
    pub store_responses: bool,
    pub keep_alive: Duration,
    pub client_timeout: Duration,
    pub step_timeout: Duration,
    pub traces_over_http: bool,
    pub service_name: String,
    pub log_level: Option<LogLevel>,
    pub stats_interval: Duration,
    pub cpu_cache_bytes: Option<usize>,
    pub cpu_threads: Option<usize>,
    pub cpu_isa: Isa,
    pub batch_invariant: bool,
    pub kernel_choices: Option<KernelChoices>,
    pub integer_block_hashes: bool,
    pub hub: HubSettings,
    unused: Vec<String>,
}

/// The variables that have not been read yet. An empty one counts as unset.
struct Variables(BTreeMap<String, String>);

impl Variables {
    fn timeout(&mut self, name: &str, default_seconds: u64) -> Result<Duration> {
        let positive =
            |text: &str| Some(seconds(text)?).filter(|time| !time.is_zero()).context("it must be above 0");
        Ok(self.take(name, positive)?.unwrap_or(Duration::from_secs(default_seconds)))
    }

    fn take<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T>) -> Result<Option<T>> {
        self.0
            .remove(name)
            .map(|value| parse(value.trim()).with_context(|| format!("{name} is {value:?}")))
            .transpose()
    }
}

impl Environment {
    pub fn read(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let text = |text: OsString| text.to_string_lossy().into_owned();
        let mut variables = Variables(variables.map(|(name, value)| (text(name), text(value))).collect());
        // An empty key is kept, so that the start fails: it usually means that a secret has gone missing.
        let api_key = variables.0.remove("VLLM_API_KEY");
        variables.0.retain(|_, value| !value.is_empty());
        Ok(Self {
            api_key,
            allow_long_max_model_len: variables
                .take("VLLM_ALLOW_LONG_MAX_MODEL_LEN", switch)?
                .unwrap_or(false),
            allow_lora_updates: variables.take("VLLM_ALLOW_RUNTIME_LORA_UPDATING", switch)?.unwrap_or(false),
            max_stop_strings: variables.take("VLLM_MAX_STOP_STRINGS", size)?.unwrap_or(4),
            max_choices: variables.take("VLLM_MAX_N_SEQUENCES", count)?.unwrap_or(16384),
            max_prompts: variables.take("VLLM_MAX_COMPLETION_PROMPTS", count)?.unwrap_or(1024),
            max_tokenize_tokens: variables.take("VLLM_MAX_TOKENIZE_TOKENS", positive_limit)?,
            video_fetch_timeout: variables.timeout("VLLM_VIDEO_FETCH_TIMEOUT", 30)?,
            fetch_timeout: variables.timeout("VLLM_IMAGE_FETCH_TIMEOUT", 5)?,
            follow_redirects: variables.take("VLLM_MEDIA_URL_ALLOW_REDIRECTS", switch)?.unwrap_or(true),
            dev_mode: variables.take("VLLM_SERVER_DEV_MODE", switch)?.unwrap_or(false),
            store_responses: variables.take("VLLM_ENABLE_RESPONSES_API_STORE", switch)?.unwrap_or(true),
            keep_alive: variables.timeout("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", 75)?,
            client_timeout: variables.timeout("SCONCE_CLIENT_TIMEOUT", 60)?,
            step_timeout: variables.timeout("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300)?,
            traces_over_http: (variables.0.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"))
                .or(variables.0.get("OTEL_EXPORTER_OTLP_PROTOCOL"))
                .is_some_and(|protocol| protocol.starts_with("http")),
            service_name: variables.0.remove("OTEL_SERVICE_NAME").unwrap_or("sconce".into()),
            log_level: variables.take("VLLM_LOGGING_LEVEL", str::parse)?,
            stats_interval: (variables.take("VLLM_LOG_STATS_INTERVAL", seconds)?)
                .filter(|interval| !interval.is_zero())
                .unwrap_or(Duration::from_secs(10)),
            cpu_cache_bytes: variables.take("VLLM_CPU_KVCACHE_SPACE", gibibytes)?.filter(|&bytes| bytes > 0),
            cpu_threads: variables.take("VLLM_CPU_OMP_THREADS_BIND", cores)?.flatten(),
            cpu_isa: variables.take("SCONCE_CPU_ISA", isa)?.unwrap_or(Isa::available()[0]),
            batch_invariant: variables.take("VLLM_BATCH_INVARIANT", switch)?.unwrap_or(false),
            kernel_choices: variables
                .take("SCONCE_KERNELS", |text| text.parse().map_err(anyhow::Error::msg))?,
            integer_block_hashes: variables
                .take("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", switch)?
                .unwrap_or(true),
            hub: HubSettings::read(&variables.0)?,
            unused: variables.0.into_keys().filter(|name| name.starts_with("VLLM_")).collect(),
        })
    }

    pub fn log_unused(&self) {
        if !self.unused.is_empty() {
            tracing::info!("These variables have no effect: {:?}", self.unused);
        }
    }
}

fn switch(text: &str) -> Result<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => bail!("write 1 or 0"),
    }
}

fn isa(text: &str) -> Result<Isa> {
    let available = Isa::available();
    let names: Vec<&str> = available.iter().map(|isa| isa.name()).collect();
    available
        .into_iter()
        .find(|isa| isa.name() == text)
        .with_context(|| format!("this processor has {}", names.join(", ")))
}
