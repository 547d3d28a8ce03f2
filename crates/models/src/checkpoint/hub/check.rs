//! Asks the hub whether a cached copy is the latest, while that copy is being read.

use std::sync::mpsc::channel;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::client::{Client, HubError};

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Latest,
    /// The branch has moved on, or has a file that was taken to be absent.
    Outdated,
    Unanswered,
}

/// The hub's verdict. Dereferencing it waits for the answer.
pub type Check = LazyLock<Verdict, Box<dyn FnOnce() -> Verdict + Send>>;

/// What start-up assumes about a cached copy until the hub has answered.
pub struct Presumed<'a> {
    pub id: &'a str,
    /// A file that every commit has.
    pub anchor: &'a str,
    pub branch: &'a str,
    pub commit: &'a str,
    pub absent: &'a [&'a str],
}

pub fn begin(client: &Arc<Client>, Presumed { id, anchor, branch, commit, absent }: Presumed) -> Check {
    let latest = ask(client, anchor, branch);
    let files = Vec::from_iter(absent.iter().map(|name| ask(client, name, commit)));
    let (id, commit) = (id.to_owned(), commit.to_owned());
    LazyLock::new(Box::new(move || match latest().and_then(|answer| Ok(answer?)) {
        Ok(latest) => {
            let are_absent = || files.into_iter().all(|file| matches!(file(), Ok(Err(HubError::NoFile(_)))));
            if latest == commit && are_absent() { Verdict::Latest } else { Verdict::Outdated }
        }
        Err(error) => {
            tracing::warn!("Using the cached copy of {id}, since the hub did not confirm it: {error}");
            Verdict::Unanswered
        }
    }))
}

/// Asks for a file's commit on a thread, and returns a function that waits for the answer. There is no retry and
/// no long wait, since the cached copy will do.
fn ask(
    client: &Arc<Client>,
    name: &str,
    revision: &str,
) -> impl FnOnce() -> Result<Result<String, HubError>> + use<> {
    let (client, name, revision) = (client.clone(), name.to_owned(), revision.to_owned());
    let ((sender, answer), began) = (channel(), Instant::now());
    std::thread::spawn(move || sender.send(client.metadata(&revision, &name)).ok());
    move || Ok(answer.recv_timeout(PATIENCE.saturating_sub(began.elapsed()))?.map(|file| file.commit))
}
