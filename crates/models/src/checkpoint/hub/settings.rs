//! The variables that huggingface_hub reads, with its order and its defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use tempfile::TempDir;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer timeouts are cut to this, since they could overflow a clock.
const LONGEST_TIMEOUT_SECONDS: f64 = 1e6;

/// A temporary folder, which is made on first use and deleted when it is dropped.
pub type Scratch = LazyLock<std::io::Result<TempDir>>;

#[derive(Clone, Default)]
pub struct HubSettings {
    /// Without a `/` at its end.
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) offline: bool,
    pub(super) symlinks: bool,
    /// The timeout for the answer to a `HEAD`.
    pub(super) etag_timeout: Duration,
    /// The timeout for each read of a download.
    pub(super) download_timeout: Duration,
    /// In a dry run, downloads go here in place of the cache.
    pub(super) scratch: Option<Arc<Scratch>>,
    token: Option<String>,
    token_file: Option<PathBuf>,
}

impl HubSettings {
    /// `variables` is the environment, without those whose value is empty.
    pub fn read(variables: &BTreeMap<String, String>) -> Result<Self> {
        let first = |names: &[&str]| names.iter().find_map(|&name| variables.get(name));
        let is_on = |names: &[&str]| {
            first(names)
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.trim().to_lowercase()))
        };
        let timeout = |name: &str| {
            let Some(text) = variables.get(name) else { return Ok(DEFAULT_TIMEOUT) };
            let seconds = text.trim().parse::<f64>().ok().filter(|&seconds| seconds >= 0.0);
            seconds.with_context(|| format!("{name} is {text:?}: write a number of seconds")).map(|seconds| {
                let timeout = Duration::from_secs_f64(seconds.min(LONGEST_TIMEOUT_SECONDS));
                if timeout.is_zero() { DEFAULT_TIMEOUT } else { timeout }
            })
        };
        let path = |names: &[&str]| first(names).map(|text| expand(text, variables));
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| expand("~/.cache", variables));
        let home = path(&["HF_HOME"]).unwrap_or(caches.join("huggingface"));
        let endpoint = first(&["HF_ENDPOINT"]).map_or("https://huggingface.co", |url| url.trim());
        let sends_token = !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            symlinks: !is_on(&["HF_HUB_DISABLE_SYMLINKS"]),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            scratch: None,
            token: first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).filter(|_| sends_token).cloned(),
            token_file: sends_token.then(|| path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"))),
        })
    }

    /// From now on the cache is only read, and no weights are downloaded.
    pub fn begin_dry_run(&mut self) {
        self.scratch = Some(Arc::new(LazyLock::new(tempfile::tempdir)));
    }

    /// The `given` token, or else the environment's, or else the stored one.
    pub(super) fn token(&self, given: Option<&str>) -> Option<String> {
        let clean = |token: &str| {
            Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty())
        };
        let stored = || clean(&std::fs::read_to_string(self.token_file.as_ref()?).ok()?);
        given.and_then(clean).or_else(|| clean(self.token.as_ref()?)).or_else(stored)
    }
}

/// Expands `~`, `$NAME` and `${NAME}` as huggingface_hub does, since no shell has done so for a container's variables.
fn expand(path: &str, variables: &BTreeMap<String, String>) -> PathBuf {
    static NAMES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"\$([A-Za-z0-9_]+)|\$\{([^}]*)\}").expect("the pattern is a constant"));
    let value = |found: &Captures| {
        let name = found.get(1).or(found.get(2)).map_or("", |name| name.as_str());
        variables.get(name).map_or(&found[0], String::as_str).to_owned()
    };
    let path = if path.contains('$') { NAMES.replace_all(path, value) } else { path.into() };
    let home = || variables.get("HOME").map(PathBuf::from).or_else(std::env::home_dir);
    let path = PathBuf::from(&*path);
    path.strip_prefix("~").ok().and_then(|rest| Some(home()?.join(rest))).unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &str) -> Result<HubSettings> {
        let pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
        HubSettings::read(&pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    #[test]
    fn the_cache_is_where_huggingface_hub_has_it() {
        for (variables, cache) in [
            ("", "/u/.cache/huggingface/hub"),
            ("XDG_CACHE_HOME=/x", "/x/huggingface/hub"),
            ("XDG_CACHE_HOME=/x HF_HOME=~/hf", "/u/hf/hub"),
            ("HF_HOME=/h HUGGINGFACE_HUB_CACHE=$HOME/${A}/$B A=a", "/u/a/$B"),
            ("HUGGINGFACE_HUB_CACHE=/old HF_HUB_CACHE=/new/~", "/new/~"),
        ] {
            assert_eq!(read(&format!("HOME=/u {variables}")).unwrap().cache, PathBuf::from(cache));
        }
    }

    #[test]
    fn the_flag_s_token_comes_first_and_the_stored_one_last() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "stored\r\n").unwrap();
        std::fs::write(home.path().join("other"), " other\n").unwrap();
        for (variables, given, token) in [
            ("", None, Some("stored")),
            ("HF_TOKEN_PATH=~/other", Some(""), Some("other")),
            ("HF_TOKEN_PATH=~/none", None, None),
            ("HUGGING_FACE_HUB_TOKEN=old", None, Some("old")),
            ("HUGGING_FACE_HUB_TOKEN=old HF_TOKEN=new\n HF_HUB_DISABLE_IMPLICIT_TOKEN=0", None, Some("new")),
            ("HF_TOKEN=new HF_HUB_DISABLE_IMPLICIT_TOKEN=True", None, None),
            ("HF_TOKEN=new HF_HUB_DISABLE_IMPLICIT_TOKEN=1", Some("given"), Some("given")),
        ] {
            let settings = read(&format!("HOME={} HF_HOME=~ {variables}", home.path().display())).unwrap();
            assert_eq!(settings.token(given).as_deref(), token, "{variables}");
        }
    }

    #[test]
    fn a_timeout_is_a_number_of_any_size() {
        let seconds =
            |text| read(&format!("HF_HUB_ETAG_TIMEOUT={text}")).ok().map(|read| read.etag_timeout.as_secs());
        assert_eq!(
            ["2", "0", "1e30", "-1", "soon"].map(seconds),
            [Some(2), Some(10), Some(1_000_000), None, None]
        );
    }
}
