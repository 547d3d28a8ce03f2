//! Downloads a blob, in as many tries as it takes, and verifies it before it gets its name.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow};
use aws_lc_rs::digest::{self, Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use indicatif::ProgressBar;
use reqwest::StatusCode;

use super::cache::Blob;
use super::client::{Client, HubError, Metadata, text};
use crate::checkpoint::progress;

/// How many tries in a row may fail without getting further than an earlier one.
const TRIES: u32 = 5;
/// The pause doubles with each such failure.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const BUFFER_BYTES: usize = 1 << 20;

/// Repeats `attempt` after transient errors. `reached` tells how many bytes have arrived so far.
pub fn with_retries<T>(
    name: &str,
    reached: impl Fn() -> u64,
    mut attempt: impl FnMut() -> Result<T, HubError>,
) -> Result<T, HubError> {
    let (mut failures, mut furthest) = (0, reached());
    loop {
        let (error, asked) = match attempt() {
            Err(HubError::Transient(error, asked)) => (error, asked),
            other => return other,
        };
        failures = if reached() > furthest { 1 } else { failures + 1 };
        furthest = furthest.max(reached());
        if failures == TRIES {
            return Err(error.into());
        }
        let pause = asked.unwrap_or(FIRST_PAUSE * (1 << (failures - 1))).min(LONGEST_PAUSE);
        tracing::warn!("Fetching {name} has failed, and is tried again in {pause:?}: {error:#}");
        std::thread::sleep(pause);
    }
}

/// Returns false if the blob was there already.
pub fn download(client: &Client, name: &str, metadata: &Metadata, blob: &Blob) -> Result<bool, HubError> {
    if blob.whole.exists() && is_intact(&blob.whole, metadata).context("cannot read the cached file")? {
        return Ok(false);
    }
    let (bar, mut was_damaged) = (progress::bar(name, metadata.size), false);
    let received = || fs::metadata(&blob.incomplete).map_or(0, |file| file.len());
    let result = with_retries(name, received, || {
        receive(client, name, metadata, &blob.incomplete, &bar)?;
        if is_intact(&blob.incomplete, metadata).context("cannot read the download")? {
            return Ok(());
        }
        // Otherwise the next try, or another program, would resume after wrong bytes.
        fs::remove_file(&blob.incomplete).context("cannot delete the download")?;
        let error = anyhow!("what has arrived lacks the size or the hash that the hub has named");
        Err(if std::mem::replace(&mut was_damaged, true) { error.into() } else { HubError::transient(error) })
    });
    bar.finish_and_clear();
    if received() == 0 && result.is_err() {
        let _it_may_be_gone = fs::remove_file(&blob.incomplete);
    }
    result?;
    fs::rename(&blob.incomplete, &blob.whole).context("cannot name the download")?;
    Ok(true)
}

/// Appends what the file at `path` lacks.
fn receive(
    client: &Client,
    name: &str,
    metadata: &Metadata,
    path: &Path,
    bar: &ProgressBar,
) -> Result<(), HubError> {
    let unwritable = || format!("cannot write {}", path.display());
    let mut file = File::options().append(true).create(true).open(path).with_context(unwritable)?;
    let had = file.metadata().with_context(unwritable)?.len();
    if metadata.size == Some(had) {
        return Ok(file.sync_all().with_context(unwritable)?);
    }
    let asked = if metadata.size.is_some_and(|size| had < size) { had } else { 0 };
    let mut response = client.get(&metadata.commit, name, asked)?;
    let first = if response.status() == StatusCode::PARTIAL_CONTENT { asked } else { 0 };
    let range = text(response.headers(), "content-range");
    let due = metadata.size.map(|size| size - first);
    if range.is_some_and(|range| !range.starts_with(&format!("bytes {first}-")))
        || response.content_length().zip(due).is_some_and(|(length, due)| length != due)
    {
        return Err(HubError::transient(anyhow!(
            "the answer is not the {} bytes that are due",
            due.unwrap_or(0)
        )));
    }
    file.set_len(first).with_context(unwritable)?;
    bar.set_position(first);
    // One byte too many is enough to fail the check.
    let (mut body, mut buffer) =
        ((&mut response).take(due.map_or(u64::MAX, |due| due + 1)), vec![0; BUFFER_BYTES]);
    while let count @ 1.. = body.read(&mut buffer).map_err(HubError::transient)? {
        file.write_all(&buffer[..count]).with_context(unwritable)?;
        bar.inc(count as u64);
    }
    if due.is_some() && body.limit() > 1 {
        return Err(HubError::transient(anyhow!("the answer has ended early")));
    }
    // Without the sync, a crash could leave the blob renamed but its bytes unwritten.
    Ok(file.sync_all().with_context(unwritable)?)
}

/// The hub's ETag is a large file's SHA-256, and a small file's id in Git. Some mirrors have a plain SHA-1, or no hash.
fn is_intact(path: &Path, metadata: &Metadata) -> io::Result<bool> {
    let (size, etag) = (fs::metadata(path)?.len(), metadata.etag.to_ascii_lowercase());
    if metadata.size.is_some_and(|expected| expected != size) {
        return Ok(false);
    }
    let has = |algorithm, prefix: &str| hash(algorithm, prefix, path).map(|hash| hash == etag);
    match etag.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(etag.len()) {
        Some(64) => has(&SHA256, ""),
        Some(40) => {
            Ok(has(&SHA1_FOR_LEGACY_USE_ONLY, &format!("blob {size}\0"))?
                || has(&SHA1_FOR_LEGACY_USE_ONLY, "")?)
        }
        _ => Ok(metadata.size.is_some()),
    }
}

fn hash(algorithm: &'static Algorithm, prefix: &str, path: &Path) -> io::Result<String> {
    let (mut bytes, mut buffer) = (prefix.as_bytes().chain(File::open(path)?), vec![0; BUFFER_BYTES]);
    let mut context = digest::Context::new(algorithm);
    while let count @ 1.. = bytes.read(&mut buffer)? {
        context.update(&buffer[..count]);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_etag_tells_the_file_from_another() {
        let (right, wrong) =
            (tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
        fs::write(&right, "abc").and(fs::write(&wrong, "abd")).unwrap();
        // From sha256sum, git hash-object and sha1sum.
        for (etag, size, expected) in [
            ("ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad", None, [true, false]),
            ("f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f", Some(3), [true, false]),
            ("A9993E364706816ABA3E25717850C26C9CD0D89D", Some(3), [true, false]),
            ("no-hash", Some(3), [true, true]),
            ("no-hash", Some(4), [false, false]),
            ("no-hash", None, [false, false]),
        ] {
            let metadata = Metadata { commit: String::new(), etag: etag.into(), size };
            assert_eq!(
                [&right, &wrong].map(|file| is_intact(file.path(), &metadata).unwrap()),
                expected,
                "{etag}"
            );
        }
    }
}
