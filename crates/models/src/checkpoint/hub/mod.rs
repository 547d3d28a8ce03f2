//! Files from the Hugging Face hub, through its standard cache.

mod cache;
mod check;
mod client;
mod download;
mod settings;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};

use self::cache::Cache;
use self::check::{Check, Presumed, Verdict};
use self::client::{Client, HubError, Metadata};
use self::download::{download, with_retries};
pub use self::settings::HubSettings;
use super::is_inside;

#[derive(Clone, Default)]
pub struct HubOptions {
    pub revision: Option<String>,
    /// In place of `HF_TOKEN` and the stored token.
    pub token: Option<String>,
    pub cache_dir: Option<PathBuf>,
    pub settings: HubSettings,
    /// Files that will be looked for. Whether a cached model has them is asked along with its latest commit.
    pub optional_files: Vec<&'static str>,
}

/// A dry run has come to weights that the hub has and the cache lacks.
#[derive(Debug, thiserror::Error)]
#[error("a dry run does not download {0}")]
pub struct NotDownloaded(String);

/// The parts of a [`Hub`] that do not depend on the commit.
struct Repository {
    id: String,
    /// A file that every commit has. It is fetched first, and fixes the commit.
    anchor: String,
    /// The branch, tag or commit that the user has asked for.
    revision: String,
    client: Arc<Client>,
    cache: Cache,
    settings: HubSettings,
}

pub struct Hub {
    repository: Arc<Repository>,
    /// All files are of this one version, so cached ones need no request.
    commit: String,
    /// Set if the commit comes from a cached branch, which the hub has yet to confirm.
    check: Option<Check>,
    absent: Mutex<HashSet<String>>,
}

impl Hub {
    /// Waits for the hub only if the cache has nothing of this revision.
    pub fn open(id: &str, anchor: &str, options: &HubOptions) -> Result<Self> {
        let (settings, revision) = (&options.settings, options.revision.as_deref().unwrap_or("main"));
        ensure!(!revision.is_empty() && is_inside(revision), "{revision:?} is no revision. Check --revision");
        let repository = Arc::new(Repository {
            id: id.to_owned(),
            anchor: anchor.to_owned(),
            revision: revision.to_owned(),
            client: Client::new(id, options.token.as_deref(), settings)?.into(),
            cache: Cache::new(options.cache_dir.as_ref().unwrap_or(&settings.cache), id),
            settings: settings.clone(),
        });
        let cache = &repository.cache;
        let commit = match cache.commit_of(revision).filter(|commit| cache.file(commit, anchor).is_some()) {
            Some(commit) => commit,
            None if settings.offline => bail!(
                "{id} is no folder, and its revision {revision} is not in the hub cache. \
                 Unset HF_HUB_OFFLINE to download it"
            ),
            None => return Self::at_latest(repository),
        };
        let (mut check, mut absent) = (None, Vec::new());
        if !settings.offline && commit != revision {
            let is_unknown =
                |name: &&str| cache.file(&commit, name).is_none() && !cache.is_absent(&commit, name);
            absent.extend(options.optional_files.iter().copied().filter(is_unknown));
            let presumed = Presumed { id, anchor, branch: revision, commit: &commit, absent: &absent };
            check = Some(check::begin(&repository.client, presumed));
        }
        Ok(Self {
            repository,
            commit,
            check,
            absent: Mutex::new(absent.into_iter().map(str::to_owned).collect()),
        })
    }

    /// The same revision as the hub has it now.
    pub fn latest(&self) -> Result<Self> {
        Self::at_latest(self.repository.clone())
    }

    fn at_latest(repository: Arc<Repository>) -> Result<Self> {
        let Repository { anchor, revision, cache, .. } = &*repository;
        let found = repository.metadata(revision, anchor).and_then(|metadata| {
            repository.download(anchor, &metadata)?;
            Ok(metadata.commit)
        });
        let commit = found.map_err(|error| repository.explain(error, anchor))?;
        let is_first = cache.commit_of(revision).is_none();
        let hub = Self { repository, commit, check: None, absent: Mutex::default() };
        if is_first {
            hub.update_ref();
        }
        Ok(hub)
    }

    /// Makes this the commit that an offline start finds.
    pub fn update_ref(&self) {
        let Repository { id, revision, cache, settings, .. } = &*self.repository;
        if self.check.is_none()
            && settings.scratch.is_none()
            && cache.commit_of(revision).is_none_or(|commit| commit != self.commit && commit != *revision)
            && let Err(error) = cache.write_ref(revision, &self.commit)
        {
            tracing::warn!("Cannot note the latest commit of {id} in {}: {error}", cache.folder().display());
        }
    }

    fn verdict(&self) -> Verdict {
        self.check.as_deref().copied().unwrap_or(Verdict::Latest)
    }

    pub fn is_offline(&self) -> bool {
        self.repository.settings.offline || self.verdict() == Verdict::Unanswered
    }

    pub fn is_outdated(&self) -> bool {
        self.verdict() == Verdict::Outdated
    }

    pub fn confirm(&self) -> Result<()> {
        ensure!(!self.is_outdated(), "the cached copy of {} is outdated", self.repository.id);
        Ok(())
    }

    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        let (repository, commit) = (&self.repository, &self.commit);
        let absent = || self.absent.lock().unwrap_or_else(PoisonError::into_inner);
        ensure!(is_inside(name), "{name:?} is outside the checkpoint");
        if absent().contains(name) {
            return Ok(None);
        }
        if let Some(path) = repository.cache.file(commit, name) {
            return Ok(Some(path));
        }
        if repository.cache.is_absent(commit, name) || self.is_offline() {
            return Ok(None);
        }
        self.confirm()?;
        let is_dry_run = repository.settings.scratch.is_some();
        let result = match repository.metadata(commit, name) {
            Ok(_) if is_dry_run && name.ends_with(".safetensors") => bail!(NotDownloaded(name.to_owned())),
            Ok(metadata) => repository.download(name, &Metadata { commit: commit.clone(), ..metadata }),
            Err(HubError::NoFile(named)) => {
                // A proxy's 404 names no commit, and must not outlast this start.
                if named.as_ref() == Some(commit) && !is_dry_run {
                    let _it_is_asked_again = repository.cache.note_absence(commit, name);
                }
                absent().insert(name.to_owned());
                return Ok(None);
            }
            Err(error) => Err(error),
        };
        result.map(Some).map_err(|error| repository.explain(error, name))
    }
}

impl Repository {
    fn metadata(&self, revision: &str, name: &str) -> Result<Metadata, HubError> {
        with_retries(name, || 0, || self.client.metadata(revision, name))
    }

    fn download(&self, name: &str, metadata: &Metadata) -> Result<PathBuf, HubError> {
        let scratch = self.settings.scratch.as_ref().map(|scratch| scratch.as_ref().as_ref()).transpose();
        let scratch = scratch.map_err(|error| anyhow!("cannot make a temporary folder: {error}"))?;
        let scratch = scratch.map(|folder| Cache::new(folder.path(), &self.id));
        let (cache, commit) = (scratch.as_ref().unwrap_or(&self.cache), &metadata.commit);
        let unwritable = || format!("cannot write to {}", cache.folder().display());
        if let Some(path) = cache.file(commit, name) {
            return Ok(path);
        }
        let blob = cache.lock(&metadata.etag, name).with_context(unwritable)?;
        // Whoever held the lock may have downloaded the file.
        if let Some(path) = cache.file(commit, name) {
            return Ok(path);
        }
        let is_new = download(&self.client, name, metadata, &blob)?;
        Ok(cache.link(&blob, (commit, name), is_new, self.settings.symlinks).with_context(unwritable)?)
    }

    fn explain(&self, error: HubError, file: &str) -> anyhow::Error {
        let Self { id, revision, .. } = self;
        match error {
            HubError::Denied(_) => anyhow!(
                "{id} is no folder, and on the hub it is gated, private or does not exist ({error} for {file}). Check \
                 the id, ask for access at https://huggingface.co/{id}, and pass a token in HF_TOKEN or --hf-token"
            ),
            HubError::NoRevision | HubError::NoFile(_) => anyhow!(
                "{id} is no folder, and the hub has no {file} for it at revision {revision}. \
                 Check the id and --revision"
            ),
            HubError::Transient(..) | HubError::Permanent(_) => anyhow!(
                "cannot download {file} of {id}: {error}. Check the network, the disk and HF_ENDPOINT"
            ),
        }
    }
}
