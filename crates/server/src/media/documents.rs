//! The text of a document. A PDF is read by a child process, since no library bounds its time, memory or stack.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hashlink::LruCache;
use sconce_chat::stand_in;
use sconce_engine::Charge;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::Semaphore;

/// A PDF's header may come this late.
const HEADER_BYTES: usize = 1024;
const MAX_TEXT_BYTES: usize = 2 << 20;
const MAX_TIME: Duration = Duration::from_secs(10);
const MAX_READER_BYTES: usize = 256 << 20;
const READERS_AT_ONCE: usize = 2;
/// The texts of PDFs are cached, since an agent sends a document again with every turn.
const CACHE_BYTES: usize = 16 << 20;
const CACHE_ENTRIES: usize = 4096;

pub struct Documents {
    /// The program that has the command `pdf-text`.
    program: PathBuf,
    reader_bytes: usize,
    turns: Semaphore,
    texts: Mutex<LruCache<blake3::Hash, String>>,
}

impl Documents {
    pub fn new(program: PathBuf, budget_bytes: usize) -> Self {
        Self {
            program,
            reader_bytes: MAX_READER_BYTES.min(budget_bytes / 3),
            turns: Semaphore::new(READERS_AT_ONCE),
            texts: Mutex::new(LruCache::new(CACHE_ENTRIES)),
        }
    }

    fn texts(&self) -> MutexGuard<'_, LruCache<blake3::Hash, String>> {
        self.texts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The document's text in UTF-8. Its capacity is charged to `memory` in place of the file's.
    pub async fn text(&self, file: Vec<u8>, memory: &Charge) -> Result<Vec<u8>> {
        let inspect = move || {
            let is_pdf = file[..file.len().min(HEADER_BYTES)].windows(5).any(|bytes| bytes == b"%PDF-");
            ensure!(is_pdf || str::from_utf8(&file).is_ok(), "is neither a PDF nor text in UTF-8");
            Ok((is_pdf.then(|| blake3::hash(&file)), file))
        };
        let (hash, file) = tokio::task::spawn_blocking(inspect).await??;
        let Some(hash) = hash else { return Ok(file) };
        let known = self.texts().get(&hash).cloned();
        let text = match known {
            Some(text) => text,
            None => {
                let text = self.read_pdf(&file, memory).await?;
                let mut texts = self.texts();
                texts.insert(hash, text.clone());
                let mut bytes: usize = texts.iter().map(|(_, text)| text.len()).sum();
                while bytes > CACHE_BYTES {
                    bytes -= texts.remove_lru().map_or(bytes, |(_, text)| text.len());
                }
                text
            }
        };
        memory.shrink(file.capacity());
        memory.grow(text.capacity())?;
        Ok(text.into())
    }

    /// As much of a PDF's text as the reader yields within the limits.
    async fn read_pdf(&self, file: &[u8], memory: &Charge) -> Result<String> {
        let _turn = self.turns.acquire().await?;
        memory.grow(self.reader_bytes)?;
        let text = self.run_reader(file).await;
        memory.shrink(self.reader_bytes);
        text
    }

    async fn run_reader(&self, file: &[u8]) -> Result<String> {
        let mut command = Command::new(&self.program);
        command.args(["pdf-text", &self.reader_bytes.to_string()]).env_clear().kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().context("cannot be read, since the reader of PDFs does not start")?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("the reader has no pipes")?;
        let mut bytes = Vec::new();
        let exchange = async {
            input.write_all(file).await?;
            drop(input);
            output.take(MAX_TEXT_BYTES as u64).read_to_end(&mut bytes).await?;
            anyhow::Ok(child.wait().await?.success())
        };
        let is_whole = matches!(tokio::time::timeout(MAX_TIME, exchange).await, Ok(Ok(true)));
        let text = String::from_utf8_lossy(&bytes).trim().to_owned();
        Ok(match (is_whole && bytes.len() < MAX_TEXT_BYTES, text.is_empty()) {
            (true, false) => text,
            (true, true) => stand_in("A PDF", "it has no text, and may be a scan"),
            (false, true) => stand_in("A PDF", "it is damaged, locked or too complex to read"),
            (false, false) => {
                format!("{text}\n{}", stand_in("The rest of this PDF", "it is damaged or too long"))
            }
        })
    }
}
