//! Requests for one repository's files, and what their answers mean.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::Response;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};

use super::cache::is_commit;
use super::settings::HubSettings;

const MAX_REDIRECTS: usize = 10;
const COMMIT: &str = "x-repo-commit";
/// A large file's ETag and size are in these headers of the hub's redirect to its storage.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

#[derive(Debug, thiserror::Error)]
pub enum HubError {
    #[error("the hub answers {0}")]
    Denied(StatusCode),
    #[error("the hub has no such repository or revision")]
    NoRevision,
    /// Holds the commit, if the hub has named it.
    #[error("the hub has no such file")]
    NoFile(Option<String>),
    /// A retry may work. Holds the hub's `Retry-After`, if it has sent one.
    #[error("{0:#}")]
    Transient(anyhow::Error, Option<Duration>),
    #[error("{0:#}")]
    Permanent(#[from] anyhow::Error),
}

impl HubError {
    pub fn transient(error: impl Into<anyhow::Error>) -> Self {
        Self::Transient(error.into(), None)
    }
}

pub struct Metadata {
    pub commit: String,
    /// Checked to be safe as a file name.
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client {
    /// The repository's URL.
    url: Url,
    authorization: Option<HeaderValue>,
    etag_timeout: Duration,
    download_timeout: Duration,
    /// Made for the first request, since it reads the system's certificates.
    http: OnceLock<reqwest::Result<reqwest::blocking::Client>>,
}

pub fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Client {
    pub fn new(id: &str, token: Option<&str>, settings: &HubSettings) -> Result<Self> {
        let endpoint = &settings.endpoint;
        let url = Url::parse(&format!("{endpoint}/{id}"))
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let bearer = |token: String| HeaderValue::try_from(format!("Bearer {token}"));
        let mut authorization =
            settings.token(token).map(bearer).transpose().context("the hub token has a control character")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        Ok(Self {
            url: url.with_context(|| format!("HF_ENDPOINT is {endpoint:?}: write an http or https URL"))?,
            authorization,
            etag_timeout: settings.etag_timeout,
            download_timeout: settings.download_timeout,
            http: OnceLock::new(),
        })
    }

    pub fn metadata(&self, revision: &str, name: &str) -> Result<Metadata, HubError> {
        let (response, mut headers) = self.send(Method::HEAD, revision, name, 0)?;
        headers.extend(response.headers().clone());
        let lacks = |what| anyhow!("the answer has no usable {what}, so it is not a hub's");
        let commit = text(&headers, COMMIT)
            .filter(|commit| is_commit(commit))
            .ok_or_else(|| lacks("X-Repo-Commit"))?;
        let etag = text(&headers, LINKED_ETAG).or(text(&headers, "etag"));
        let etag = etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| !etag.is_empty() && !etag.starts_with('.') && !etag.contains('/'));
        let size = text(&headers, LINKED_SIZE).or(text(response.headers(), "content-length"));
        Ok(Metadata {
            commit: commit.to_owned(),
            etag: etag.ok_or_else(|| lacks("ETag"))?.to_owned(),
            size: size.and_then(|size| size.parse().ok()),
        })
    }

    /// Asks for the file from byte `first` on. If the status is 200, the body is the whole file instead.
    pub fn get(&self, commit: &str, name: &str, first: u64) -> Result<Response, HubError> {
        self.send(Method::GET, commit, name, first).map(|(response, _)| response)
    }

    /// Follows redirects, and returns the answer and the headers of the redirects that have led to it.
    fn send(
        &self,
        method: Method,
        revision: &str,
        name: &str,
        first: u64,
    ) -> Result<(Response, HeaderMap), HubError> {
        let http = self.http.get_or_init(|| {
            let builder = reqwest::blocking::Client::builder().redirect(Policy::none());
            builder
                .timeout(self.download_timeout)
                .user_agent(concat!("sconce/", env!("CARGO_PKG_VERSION")))
                .build()
        });
        let http = http.as_ref().map_err(|error| anyhow!("cannot make an HTTP client: {error}"))?;
        let (mut url, mut earlier) = (self.url.clone(), HeaderMap::new());
        if let Ok(mut path) = url.path_segments_mut() {
            path.extend(["resolve", revision]).extend(name.split('/'));
        }
        for _ in 0..=MAX_REDIRECTS {
            let is_hub = url.origin() == self.url.origin();
            let mut request =
                http.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            // The token is not for the hosts that store the files.
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_hub) {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            if method == Method::HEAD {
                request = request.timeout(self.etag_timeout);
            } else if first > 0 {
                request = request.header(header::RANGE, format!("bytes={first}-"));
            }
            // A redirect's URL is signed, so it stays out of the log.
            let response = request.send().map_err(|error| HubError::transient(error.without_url()))?;
            let headers = response.headers();
            let Some(location) = text(headers, "location").filter(|_| response.status().is_redirection())
            else {
                return check_status(&response).map(|()| (response, earlier));
            };
            if method == Method::HEAD
                && [COMMIT, LINKED_ETAG, LINKED_SIZE].iter().all(|&name| headers.contains_key(name))
            {
                return Ok((response, earlier));
            }
            url = url.join(location).context("the hub redirects to no URL")?;
            earlier.extend(headers.clone());
        }
        Err(anyhow!("the hub redirects over {MAX_REDIRECTS} times").into())
    }
}

fn check_status(response: &Response) -> Result<(), HubError> {
    let (status, headers) = (response.status(), response.headers());
    let answers = || anyhow!("the hub answers {status}");
    Err(match status.as_u16() {
        200 | 206 => return Ok(()),
        401 | 403 => HubError::Denied(status),
        404 if text(headers, "x-error-code").is_some_and(|code| code != "EntryNotFound") => {
            HubError::NoRevision
        }
        404 => HubError::NoFile(text(headers, COMMIT).map(str::to_owned)),
        408 | 429 | 500.. => {
            let pause = text(headers, "retry-after").and_then(|seconds| seconds.parse().ok());
            HubError::Transient(answers(), pause.map(Duration::from_secs))
        }
        _ => answers().into(),
    })
}
