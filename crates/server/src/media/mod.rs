//! Gets the files that a request's images, videos and documents stand for, under limits on time and bytes.

mod documents;
mod hosts;
mod videos;

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use data_url::DataUrl;
use futures_util::{StreamExt, TryStreamExt};
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use sconce_chat::{Attachment, Fetched, File, Modality};
use sconce_engine::{Charge, Limits, OverBudget, Refused};
use tokio::task::spawn_blocking;

use self::documents::Documents;
use self::hosts::Hosts;
use self::videos::Videos;
use crate::body::append;

const MAX_FILE_BYTES: usize = 32 << 20;
const MAX_REQUEST_BYTES: usize = 256 << 20;
const MAX_REDIRECTS: usize = 5;
/// How many files of one request are fetched at once.
const FETCHES_AT_ONCE: usize = 16;
/// After this long, no further file is fetched that the request can do without.
const OPTIONAL_FILES_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub struct MediaConfig {
    pub domains: Vec<String>,
    /// The canonical form of `--allowed-local-media-path`.
    pub folder: Option<PathBuf>,
    /// sconce itself, which reads PDFs in a process of their own.
    pub program: PathBuf,
    /// The time to fetch one image or document.
    pub timeout: Duration,
    pub video_timeout: Duration,
    pub follow_redirects: bool,
}

pub struct Fetcher {
    config: MediaConfig,
    hosts: Hosts,
    documents: Documents,
    videos: Videos,
    /// Made for the first download, since it reads the system's certificates.
    client: OnceLock<reqwest::Result<Client>>,
}

impl Fetcher {
    pub fn new(config: MediaConfig, budget_bytes: usize, limits: &Limits) -> Self {
        let documents = Documents::new(config.program.clone(), budget_bytes);
        Self {
            hosts: Hosts::new(&config.domains),
            documents,
            videos: Videos::new(limits),
            config,
            client: OnceLock::new(),
        }
    }

    /// Each file's capacity is charged to `memory`.
    pub async fn fetch(
        &self,
        attachments: Vec<Attachment>,
        memory: &Charge,
    ) -> Result<Vec<Fetched>, Refused> {
        let (total, deadline) = (&AtomicUsize::new(0), Instant::now() + OPTIONAL_FILES_TIMEOUT);
        // An error names a file by its place among those of its modality.
        let mut counts = [0; 3];
        let one = |attachment: Attachment| {
            let Attachment { modality, is_required, .. } = attachment;
            let index = counts[modality as usize];
            counts[modality as usize] += 1;
            async move {
                let contents = match !is_required && Instant::now() > deadline {
                    true => Err(anyhow!("has not had its turn within {OPTIONAL_FILES_TIMEOUT:?}")),
                    false => self.contents(attachment, total, memory).await,
                };
                match contents.map_err(anyhow::Error::downcast::<OverBudget>) {
                    Ok(file) => Ok(Ok(file)),
                    Err(Ok(over)) => Err(Refused::Memory(over)),
                    Err(Err(error)) if is_required => Err(modality.refused(index, error).into()),
                    Err(Err(error)) => Ok(Err(format!("{error:#}"))),
                }
            }
        };
        futures_util::stream::iter(attachments).map(one).buffered(FETCHES_AT_ONCE).try_collect().await
    }

    async fn contents(&self, attachment: Attachment, total: &AtomicUsize, memory: &Charge) -> Result<File> {
        let Attachment { url, modality, video, .. } = attachment;
        let timeout =
            if modality == Modality::Video { self.config.video_timeout } else { self.config.timeout };
        let file = tokio::time::timeout(timeout, self.file(url, memory)).await;
        let file = file.unwrap_or_else(|_| Err(anyhow!("has not arrived within {timeout:?}")))?;
        let fits = total.fetch_add(file.len(), Ordering::Relaxed) + file.len() <= MAX_REQUEST_BYTES;
        ensure!(fits, "takes the request's files over {} MiB", MAX_REQUEST_BYTES >> 20);
        Ok(match modality {
            Modality::Image => File::Bytes(file),
            Modality::Video => File::Video(self.videos.clip(file, video, memory).await?),
            Modality::Document => File::Bytes(self.documents.text(file, memory).await?),
        })
    }

    async fn file(&self, url: Arc<str>, memory: &Charge) -> Result<Vec<u8>> {
        let memory = memory.clone();
        if DataUrl::process(&url).is_ok() {
            return spawn_blocking(move || {
                memory.grow(url.len())?;
                let mut file = Vec::with_capacity(url.len());
                let keep = |bytes: &[u8]| file.write_all(bytes);
                DataUrl::process(&url)?.decode(keep).map_err(|error| anyhow!("has bad base64: {error}"))?;
                Ok(file)
            })
            .await?;
        }
        let url = Url::parse(&url).context("needs a URL that begins with data:, http:, https: or file:")?;
        match (url.scheme(), self.config.folder.clone()) {
            ("file", None) => bail!("is a local file, which needs --allowed-local-media-path"),
            ("file", Some(folder)) => spawn_blocking(move || read_within(&folder, &url, &memory)).await?,
            _ => self.download(url, &memory).await.context("cannot be fetched"),
        }
    }

    async fn download(&self, url: Url, memory: &Charge) -> Result<Vec<u8>> {
        self.hosts.check(&url)?;
        let client =
            self.client.get_or_init(|| self.new_client()).as_ref().map_err(|error| anyhow!("{error}"))?;
        let mut response = client.get(url).send().await.map_err(reqwest::Error::without_url)?;
        ensure!(response.status().is_success(), "the host answers {}", response.status());
        let declared = response.content_length();
        check_size(declared.unwrap_or(0) as usize)?;
        let mut file = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            check_size(file.len() + chunk.len())?;
            append(&mut file, &chunk, declared, memory)?;
        }
        Ok(file)
    }

    fn new_client(&self) -> reqwest::Result<Client> {
        let (hosts, most) =
            (self.hosts.clone(), if self.config.follow_redirects { MAX_REDIRECTS } else { 0 });
        let redirects = Policy::custom(move |attempt| match hosts.check(attempt.url()) {
            Err(refusal) => attempt.error(refusal),
            Ok(()) if attempt.previous().len() > most => {
                attempt.error(format!("{most} redirects are allowed"))
            }
            Ok(()) => attempt.follow(),
        });
        // A proxy would resolve names itself, unchecked.
        let builder = Client::builder().no_proxy().dns_resolver(self.hosts.clone()).redirect(redirects);
        builder.referer(false).user_agent(concat!("sconce/", env!("CARGO_PKG_VERSION"))).build()
    }
}

fn check_size(bytes: usize) -> Result<()> {
    ensure!(bytes <= MAX_FILE_BYTES, "it is over {} MiB", MAX_FILE_BYTES >> 20);
    Ok(())
}

fn read_within(folder: &Path, url: &Url, memory: &Charge) -> Result<Vec<u8>> {
    // Every cause has the same message, so that it does not tell which files exist elsewhere.
    let path = url.to_file_path().ok().and_then(|path| path.canonicalize().ok());
    let path = path.filter(|path| path.starts_with(folder) && path.is_file());
    let path = path.context("is not a file under --allowed-local-media-path")?;
    let read = || {
        let source = std::fs::File::open(path)?;
        let size = source.metadata()?.len() as usize;
        check_size(size)?;
        memory.grow(size)?;
        let mut file = Vec::with_capacity(size);
        source.take(size as u64).read_to_end(&mut file)?;
        anyhow::Ok(file)
    };
    read().context("cannot be read")
}
