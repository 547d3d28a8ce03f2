//! The server's settings, from the flags and the environment.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sconce_engine::{MemoryBudget, QueueLimits};
use sconce_server::{Cors, KvEventsConfig, MediaConfig, ServerConfig, Tls, TraceConfig, VERSION};
use tracing::Level;

use crate::args::values::not_empty;
use crate::args::{FingerprintMode, Loading, LogprobsMode, Security, ServeArgs};
use crate::environment::Environment;

pub fn server_config(model: String, args: &ServeArgs, environment: &Environment) -> Result<ServerConfig> {
    let ServeArgs { chat, media, http, security, logs, .. } = args;
    let names = Vec::from_iter(http.served_model_name.iter().filter(|name| !name.is_empty()).cloned());
    let api_keys = match (&http.api_key[..], &environment.api_key) {
        ([], Some(key)) => vec![not_empty(key).context("VLLM_API_KEY")?],
        (keys, _) => keys.to_vec(),
    };
    let access_log =
        !logs.disable_uvicorn_access_log && logs.uvicorn_log_level.is_none_or(|level| level.0 >= Level::INFO);
    let unlogged = logs.disable_access_log_for_endpoints.iter().flat_map(|paths| paths.split(','));
    let Security { allowed_origins: origins, allowed_methods: methods, allowed_headers: headers, .. } =
        security;
    let cors = (!origins.0.is_empty())
        .then(|| Cors::new(&origins.0, &methods.0, &headers.0, security.allow_credentials));
    let (queue, root) = (QueueLimits::default(), http.root_path.trim_matches('/'));
    let kv_events = args
        .kv_cache
        .kv_events_config
        .clone()
        .map(|settings| KvEventsConfig::read(settings.into(), environment.integer_block_hashes));
    Ok(ServerConfig {
        tensor_parallel_size: args.parallel.parallelism().ranks,
        kv_events: kv_events.transpose().context("--kv-events-config")?.flatten(),
        weight_transfer: args.parallel.weight_transfer_config.is_some(),
        queue: QueueLimits {
            requests: http.max_num_queued_reqs.unwrap_or(queue.requests),
            tokens: http.max_num_queued_tokens.unwrap_or(queue.tokens),
        },
        memory: MemoryBudget::new(http.request_memory_bytes),
        tls: tls(security)?,
        cors: cors.transpose()?,
        root_path: if root.is_empty() { String::new() } else { format!("/{root}") },
        keep_alive: environment.keep_alive,
        client_timeout: environment.client_timeout,
        step_timeout: environment.step_timeout,
        traces: given(&logs.otlp_traces_endpoint).map(|url| traces(url, environment)).transpose()?,
        served_names: if names.is_empty() { vec![model.clone()] } else { names },
        fingerprint: fingerprint(&model, args)?,
        model,
        api_keys,
        max_stop_strings: environment.max_stop_strings,
        adapters: None,
        max_prompts: environment.max_prompts,
        max_tokenize_tokens: chat.max_tokenize_tokens.or(environment.max_tokenize_tokens),
        media: MediaConfig {
            domains: media.allowed_media_domains.clone(),
            folder: media.allowed_local_media_path.clone().and_then(|folder| folder.0),
            timeout: environment.fetch_timeout,
            video_timeout: environment.video_fetch_timeout,
            // The server runs this to read PDFs. On Linux the path holds even after an upgrade has replaced the file.
            program: if cfg!(target_os = "linux") {
                "/proc/self/exe".into()
            } else {
                std::env::current_exe()?
            },
            follow_redirects: environment.follow_redirects,
        },
        trust_request_mm_kwargs: media.trust_request_mm_kwargs,
        response_role: chat.response_role.clone(),
        effort_map: chat.reasoning_effort_map.clone().unwrap_or_default(),
        disabled_thinking_effort: Some(chat.anthropic_disabled_thinking_effort.clone())
            .filter(|effort| effort != "auto"),
        logprobs_mode: sconce_engine::LogprobsMode {
            processed: matches!(
                chat.logprobs_mode,
                LogprobsMode::ProcessedLogprobs | LogprobsMode::ProcessedLogits
            ),
            logits: matches!(chat.logprobs_mode, LogprobsMode::RawLogits | LogprobsMode::ProcessedLogits),
        },
        trust_request_chat_template: chat.trust_request_chat_template,
        exclude_tools_when_tool_choice_none: chat.exclude_tools_when_tool_choice_none,
        tokens_as_ids: chat.return_tokens_as_token_ids,
        prompt_tokens_details: chat.enable_prompt_tokens_details,
        force_include_usage: chat.enable_force_include_usage,
        stream_interval: chat.stream_interval.get(),
        sse_keep_alive: Some(http.sse_keep_alive_interval).filter(|interval| !interval.is_zero()),
        dev_mode: environment.dev_mode,
        scale_out: http.enable_scale_out || environment.dev_mode,
        store_responses: environment.store_responses,
        track_load: http.enable_server_load_tracking,
        request_id_headers: http.enable_request_id_headers,
        openapi: !http.disable_fastapi_docs,
        shutdown_timeout: http.shutdown_timeout,
        access_log_except: access_log.then(|| unlogged.map(|path| path.trim().to_owned()).collect()),
        stats_interval: (!logs.disable_log_stats).then_some(environment.stats_interval),
        log_requests: logs.enable_log_requests,
        log_outputs: logs.enable_log_outputs,
        max_log_len: logs.max_log_len,
    })
}

/// The `system_fingerprint`. Servers with the same settings have the same one, whatever their addresses and secrets.
fn fingerprint(model: &str, args: &ServeArgs) -> Result<Option<String>> {
    let ServeArgs { loading, engine, drafts, chat, parsing, media, .. } = args;
    match chat.fingerprint_mode {
        FingerprintMode::None => Ok(None),
        FingerprintMode::Custom => chat
            .fingerprint_value
            .clone()
            .context("--fingerprint-mode custom needs a --fingerprint-value")
            .map(Some),
        FingerprintMode::Full => {
            let loading = Loading {
                hf_token: None,
                download_dir: None,
                device: sconce_worker::DeviceChoice::Auto,
                ..loading.clone()
            };
            let settings = format!(
                "{:?}",
                (model, loading, engine, args.parallel.parallelism(), drafts, chat, parsing, media)
            );
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(settings);
            Ok(Some(format!("vllm-{VERSION}-{:08x}", hash as u32)))
        }
    }
}

/// Scripts pass an empty string for a flag that they do not use.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn tls(args: &Security) -> Result<Option<Tls>> {
    let [chain, key, authorities] =
        [&args.ssl_certfile, &args.ssl_keyfile, &args.ssl_ca_certs].map(|file| given(file).map(Path::new));
    let Some(chain) = chain else {
        ensure!(
            key.is_none() && authorities.is_none() && args.ssl_cert_reqs == 0,
            "the --ssl flags need an --ssl-certfile"
        );
        return Ok(None);
    };
    let clients = (args.ssl_cert_reqs > 0)
        .then(|| authorities.context("--ssl-cert-reqs needs --ssl-ca-certs"))
        .transpose()?;
    Tls::new(chain, key.unwrap_or(chain), clients.map(|authorities| (authorities, args.ssl_cert_reqs == 2)))
        .map(Some)
}

fn traces(url: &str, environment: &Environment) -> Result<TraceConfig> {
    let (over_http, service) = (environment.traces_over_http, environment.service_name.clone());
    let endpoint = match url.split_once("://").unwrap_or(("http", url)) {
        ("http" | "grpc", rest) => format!("http://{rest}"),
        ("https", _) if over_http => url.into(),
        _ => bail!(
            "--otlp-traces-endpoint takes grpc:// or http://, and https:// with OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf"
        ),
    };
    reqwest::Url::parse(&endpoint).context("--otlp-traces-endpoint")?;
    Ok(TraceConfig { endpoint, over_http, service })
}
