//! Talks to any OpenAI-compatible server.

use anyhow::{Context, Result, bail};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

pub struct Client {
    http: reqwest::Client,
    /// The server's URL, without `/v1`.
    base: String,
}

impl Client {
    pub fn new(url: &str, key: Option<&str>, headers: &[String]) -> Result<Self> {
        let mut all = HeaderMap::new();
        if let Some(key) = key {
            all.insert(AUTHORIZATION, format!("Bearer {key}").parse().context("the API key")?);
        }
        for header in headers {
            let (name, value) = header.split_once('=').context("write a --header as NAME=VALUE")?;
            all.insert(name.parse::<HeaderName>()?, value.parse::<HeaderValue>()?);
        }
        let base = url.trim_end_matches('/').trim_end_matches("/v1");
        let base = if base.contains("://") { base.into() } else { format!("http://{base}") };
        Ok(Self { http: reqwest::Client::builder().default_headers(all).build()?, base })
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let unreachable = |error| {
            let error = anyhow::Error::new(error);
            anyhow::anyhow!("cannot reach {}: {}", self.base, error.root_cause())
        };
        let response = request.send().await.map_err(unreachable)?;
        let status = response.status();
        if !status.is_success() {
            let text = response.text().await?;
            let reply: Value = text.parse().unwrap_or_default();
            bail!(
                "the server answers {status}: {:.500}",
                printable(reply["error"]["message"].as_str().unwrap_or(&text))
            );
        }
        Ok(response)
    }

    /// The model that is named, or else the first that the server lists.
    pub async fn model(&self, named: Option<&String>) -> Result<String> {
        if let Some(name) = named {
            return Ok(name.clone());
        }
        let models: Value =
            self.send(self.http.get(format!("{}/v1/models", self.base))).await?.json().await?;
        models["data"][0]["id"].as_str().map(String::from).context("the server lists no model")
    }

    /// Hands over each chunk as it comes.
    pub async fn stream(
        &self,
        path: &str,
        body: &Value,
        mut take: impl FnMut(Value) -> Result<()>,
    ) -> Result<()> {
        let mut response = self.send(self.http.post(format!("{}{path}", self.base)).json(body)).await?;
        let (mut unread, mut ended) = (Vec::new(), false);
        while let Some(bytes) = response.chunk().await? {
            unread.extend(bytes);
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            for data in
                unread[..whole].split(|&byte| byte == b'\n').filter_map(|line| line.strip_prefix(b"data:"))
            {
                if data.trim_ascii() == b"[DONE]" {
                    ended = true;
                    continue;
                }
                let chunk: Value =
                    serde_json::from_slice(data).context("the server has sent an event that is not JSON")?;
                if let Some(error) = chunk.get("error").filter(|error| !error.is_null()) {
                    bail!("the server has failed: {}", error.get("message").unwrap_or(error));
                }
                ended |= chunk["choices"][0]["finish_reason"].is_string();
                take(chunk)?;
            }
            unread.drain(..whole);
        }
        ended.then_some(()).context("the stream was cut off")
    }
}

/// Drops the control characters that a terminal would take for commands.
pub fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && !['\n', '\t'].contains(&character), "")
}
