//! Files from the Hugging Face hub, through its standard cache.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use hf_hub::progress::Progress;
use hf_hub::{HFClient, HFError};

use super::check::{self, Check, Presumed, Repository, Verdict};
use super::progress::Bar;

#[derive(Clone, Default)]
pub struct HubOptions {
    pub revision: Option<String>,
    /// In place of `HF_TOKEN` and the stored token.
    pub token: Option<String>,
    pub cache_dir: Option<PathBuf>,
    pub offline: bool,
    /// Files that will be looked for. Whether a cached model has them is asked along with its latest commit.
    pub optional_files: Vec<&'static str>,
}

pub struct Hub {
    id: String,
    anchor: String,
    repository: Repository,
    /// As it was asked for.
    revision: String,
    /// All files are of this one version, so cached ones need no request.
    commit: String,
    offline: bool,
    /// If the commit is only the one that the cache knows for a branch.
    check: Option<Check>,
    absent: Mutex<HashSet<String>>,
}

impl Hub {
    /// Waits for the hub only if the cache has nothing of this revision.
    pub fn open(id: &str, anchor: &str, options: &HubOptions) -> Result<Self> {
        let mut client = HFClient::builder().retry_max_attempts(2);
        if let Some(token) = &options.token {
            client = client.token(token);
        }
        if let Some(cache_dir) = &options.cache_dir {
            client = client.cache_dir(cache_dir);
        }
        let (owner, name) = hf_hub::split_id(id);
        let mut hub = Self {
            id: id.to_owned(),
            anchor: anchor.to_owned(),
            repository: client.build_sync()?.model(owner, name),
            revision: options.revision.clone().unwrap_or_else(|| "main".into()),
            commit: String::new(),
            offline: options.offline,
            check: None,
            absent: Mutex::default(),
        };
        hub.commit = match hub.cached(anchor, &hub.revision) {
            Ok(path) => commit_of(&path),
            Err(error) if hub.offline => return Err(hub.explain(error, anchor)),
            Err(_) => return hub.latest(),
        };
        if !hub.offline && hub.commit != hub.revision {
            let is_unknown = |name: &&str| {
                matches!(hub.cached(name, &hub.commit), Err(HFError::LocalEntryNotFound { .. }))
            };
            let absent = &Vec::from_iter(options.optional_files.iter().copied().filter(is_unknown));
            let presumed = Presumed { id, anchor, branch: &hub.revision, commit: &hub.commit, absent };
            hub.check = Some(check::begin(&hub.repository, presumed));
            hub.absent = Mutex::new(absent.iter().map(|&name| name.to_owned()).collect());
        }
        Ok(hub)
    }

    /// The same revision as the hub has it now.
    pub fn latest(&self) -> Result<Self> {
        let download = self.repository.download_file().filename(&self.anchor).revision(&self.revision);
        // Forced, or an unchanged anchor would keep the cache at its old commit.
        let path = download.force_download(true).send().map_err(|error| self.explain(error, &self.anchor))?;
        Ok(Self {
            id: self.id.clone(),
            anchor: self.anchor.clone(),
            repository: self.repository.clone(),
            revision: self.revision.clone(),
            commit: commit_of(&path),
            offline: false,
            check: None,
            absent: Mutex::default(),
        })
    }

    fn verdict(&self) -> Verdict {
        self.check.as_deref().copied().unwrap_or(Verdict::Latest)
    }

    pub fn is_offline(&self) -> bool {
        self.offline || self.verdict() == Verdict::Unanswered
    }

    pub fn is_outdated(&self) -> bool {
        self.verdict() == Verdict::Outdated
    }

    pub fn confirm(&self) -> Result<()> {
        ensure!(!self.is_outdated(), "the cached copy of {} is outdated", self.id);
        Ok(())
    }

    fn cached(&self, name: &str, revision: &str) -> Result<PathBuf, HFError> {
        self.repository.download_file().filename(name).revision(revision).local_files_only(true).send()
    }

    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let absent = || self.absent.lock().unwrap_or_else(PoisonError::into_inner);
        if absent().contains(name) {
            return Ok(None);
        }
        let result = match self.cached(name, &self.commit) {
            Err(HFError::LocalEntryNotFound { .. }) if !self.is_offline() => {
                self.confirm()?;
                let download = self.repository.download_file().filename(name).revision(&self.commit);
                download.progress(Progress::new(Bar::new(name))).send()
            }
            cached => cached,
        };
        match result {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {
                absent().insert(name.to_owned());
                Ok(None)
            }
            Err(error) => Err(self.explain(error, name)),
        }
    }

    fn explain(&self, error: HFError, file: &str) -> anyhow::Error {
        let (id, revision) = (&self.id, &self.revision);
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => anyhow!(
                "{id} is no folder, and on the hub it is gated, private or does not exist. Check the id, ask for \
                 access at https://huggingface.co/{id}, and pass a token in HF_TOKEN or --hf-token"
            ),
            HFError::RepoNotFound { .. }
            | HFError::RevisionNotFound { .. }
            | HFError::EntryNotFound { .. } => anyhow!(
                "{id} is no folder, and the hub has no {file} for it at revision {revision}. \
                 Check the id and --revision"
            ),
            HFError::LocalEntryNotFound { .. } => anyhow!(
                "{id} is no folder, and its revision {revision} is not in the hub cache. \
                 Unset HF_HUB_OFFLINE to download it"
            ),
            error => anyhow!(
                "cannot download {file} of {id}: {error}. Check the network, the disk and HF_ENDPOINT"
            ),
        }
    }
}

/// The cache keeps a file as `snapshots/COMMIT/NAME`.
fn commit_of(path: &Path) -> String {
    path.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
}
