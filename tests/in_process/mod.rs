//! The whole server in this process, over any engine.

use std::sync::Arc;
use std::time::Duration;

use sconce_chat::{ChatTemplate, Frontend, TemplateSettings, Tokenizer};
use sconce_engine::Engine;
use sconce_models::testing::write_checkpoint;
use sconce_models::{read_json, read_text};
use sconce_server::{CacheInfo, Metrics, ServerConfig, Socket};
use serde_json::json;
use tokio::time::sleep;

/// A frontend with the tokenizer and the template of the tiny checkpoints.
pub fn frontend(engine: Engine) -> Frontend {
    let folder = tempfile::tempdir().unwrap();
    write_checkpoint(folder.path(), "Llama", json!({})).unwrap();
    let tokenizer = Tokenizer::new(&read_text(&folder.path().join("tokenizer.json")).unwrap()).unwrap();
    let tokenizer_config = read_json(&folder.path().join("tokenizer_config.json")).unwrap();
    let template = ChatTemplate::new(TemplateSettings { tokenizer_config, ..Default::default() });
    Frontend::new(engine, tokenizer, template, Default::default(), Default::default(), None)
}

/// Returns the server's URL once it answers, and a task that tells whether it has ended without an error.
pub async fn serve(frontend: Frontend, step_timeout: Duration) -> (String, tokio::task::JoinHandle<bool>) {
    let socket = Socket::bind("127.0.0.1", 0).unwrap();
    let (url, minutes) = (format!("http://{}", socket.address()), Duration::from_secs(300));
    let config = ServerConfig {
        served_names: vec!["m".into()],
        max_prompts: 1,
        stream_interval: 1,
        keep_alive: minutes,
        client_timeout: minutes,
        step_timeout,
        ..ServerConfig::default()
    };
    let metrics = Arc::new(Metrics::new("m", 512, &CacheInfo::default(), None).unwrap());
    let server =
        tokio::spawn(async { sconce_server::serve(socket, config, frontend, metrics).await.is_ok() });
    while health(&url).await.is_none() {
        sleep(Duration::from_millis(5)).await;
    }
    (url, server)
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

pub async fn health(url: &str) -> Option<u16> {
    Some(client().get(format!("{url}/health")).send().await.ok()?.status().as_u16())
}
