//! Asks the hub whether a cached copy is the latest, while that copy is being read.

use std::sync::LazyLock;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use anyhow::Result;
use hf_hub::{HFError, HFRepositorySync, RepoTypeModel};

const PATIENCE: Duration = Duration::from_secs(5);

pub type Repository = HFRepositorySync<RepoTypeModel>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Latest,
    /// The branch has moved on, or has a file that was taken to be absent.
    Outdated,
    Unanswered,
}

/// Looking at it waits for the hub.
pub type Check = LazyLock<Verdict, Box<dyn FnOnce() -> Verdict + Send>>;

/// What the start goes by until the hub has answered.
pub struct Presumed<'a> {
    pub id: &'a str,
    /// A file that every commit has.
    pub anchor: &'a str,
    pub branch: &'a str,
    pub commit: &'a str,
    pub absent: &'a [&'a str],
}

pub fn begin(repository: &Repository, Presumed { id, anchor, branch, commit, absent }: Presumed) -> Check {
    let latest = ask(repository, anchor, branch);
    let files = Vec::from_iter(absent.iter().map(|name| ask(repository, name, commit)));
    let (id, commit) = (id.to_owned(), commit.to_owned());
    LazyLock::new(Box::new(move || match latest().and_then(|answer| Ok(answer?)) {
        Ok(latest) => {
            let are_absent =
                || files.into_iter().all(|file| matches!(file(), Ok(Err(HFError::EntryNotFound { .. }))));
            if latest == commit && are_absent() { Verdict::Latest } else { Verdict::Outdated }
        }
        Err(error) => {
            tracing::warn!("Using the cached copy of {id}, since the hub did not confirm it: {error}");
            Verdict::Unanswered
        }
    }))
}

/// Asks for a file's commit, and returns the wait for the answer. On a thread, since the client has no time limit,
/// and a firewall that drops packets would hold it for minutes.
fn ask(
    repository: &Repository,
    name: &str,
    revision: &str,
) -> impl FnOnce() -> Result<Result<String, HFError>> + use<> {
    let (repository, name, revision) = (repository.clone(), name.to_owned(), revision.to_owned());
    let ((sender, answer), began) = (channel(), Instant::now());
    std::thread::spawn(move || {
        sender.send(repository.get_file_metadata().filepath(name).revision(&revision).send()).ok()
    });
    move || Ok(answer.recv_timeout(PATIENCE.saturating_sub(began.elapsed()))?.map(|file| file.commit_hash))
}
