//! One repository in huggingface_hub's cache, which other programs read and write at the same time.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock      held while that blob is written
//! models--OWNER--NAME/blobs/ETAG            whole and verified; ETAG.incomplete until then
//!                     snapshots/COMMIT/FILE a link to its blob
//!                     .no_exist/COMMIT/FILE empty: the commit has no such file
//!                     refs/BRANCH           the commit
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

/// The mode of huggingface_hub's locks, which lets a group share a cache.
const SHARED_MODE: u32 = 0o664;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

/// A blob that this process may write, until this is dropped.
pub struct Blob {
    pub whole: PathBuf,
    pub incomplete: PathBuf,
    etag: String,
    _lock: Option<File>,
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

impl Cache {
    pub fn new(root: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let of_ref =
            || Some(fs::read_to_string(self.folder.join("refs").join(revision)).ok()?.trim().to_owned());
        Some(revision.to_owned())
            .filter(|revision| is_commit(revision))
            .or_else(of_ref)
            .filter(|commit| is_commit(commit))
    }

    /// Replaces the file atomically, so that no reader finds it empty.
    pub fn write_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.folder.join("refs").join(revision);
        make_parent(&path)?;
        let mut file = tempfile::Builder::new()
            .permissions(PermissionsExt::from_mode(0o666))
            .tempfile_in(&self.folder)?;
        file.write_all(commit.as_bytes())?;
        file.persist(path)?;
        Ok(())
    }

    fn pointer(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    pub fn file(&self, commit: &str, name: &str) -> Option<PathBuf> {
        Some(self.pointer(commit, name)).filter(|path| path.is_file())
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).is_file()
    }

    pub fn note_absence(&self, commit: &str, name: &str) -> io::Result<()> {
        let path = self.absence(commit, name);
        make_parent(&path).and_then(|()| fs::write(path, ""))
    }

    /// Locks a blob, and waits for as long as another process downloads it. `name` is its file's, for the log.
    pub fn lock(&self, etag: &str, name: &str) -> io::Result<Blob> {
        let (blobs, path) = (self.folder.join("blobs"), self.locks.join(format!("{etag}.lock")));
        fs::create_dir_all(&blobs)?;
        let lock = loop {
            make_parent(&path)?;
            let file = File::options().append(true).create(true).open(&path);
            // Another user's lock can be taken without the right to write it.
            let file = file.or_else(|error| File::open(&path).map_err(|_| error))?;
            let _only_its_owner_can = file.set_permissions(PermissionsExt::from_mode(SHARED_MODE));
            match file.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("Waiting for another download of {name}, which holds {}", path.display());
                    file.lock()?;
                }
                // Some network file systems have no locks.
                Err(TryLockError::Error(_)) => break None,
            }
            // Some versions of Python's filelock delete the file as they release it.
            if file.metadata()?.nlink() > 0 {
                break Some(file);
            }
        };
        let own = if lock.is_some() { String::new() } else { format!(".{:08x}", fastrand::u32(..)) };
        let incomplete = blobs.join(format!("{etag}{own}.incomplete"));
        Ok(Blob { whole: blobs.join(etag), incomplete, etag: etag.to_owned(), _lock: lock })
    }

    /// Links a whole blob into a snapshot. Where symlinks are off or fail, a blob that `is_new` is moved there, and any
    /// other is copied.
    pub fn link(
        &self,
        blob: &Blob,
        (commit, name): (&str, &str),
        is_new: bool,
        symlinks: bool,
    ) -> io::Result<PathBuf> {
        let pointer = self.pointer(commit, name);
        make_parent(&pointer)?;
        if pointer.is_file() {
            return Ok(pointer);
        }
        // A link whose blob has been deleted.
        if pointer.is_symlink() {
            fs::remove_file(&pointer)?;
        }
        let target = format!("{}blobs/{}", "../".repeat(1 + Path::new(name).components().count()), blob.etag);
        match symlinks.then(|| symlink(target, &pointer)) {
            Some(Ok(())) => {}
            Some(Err(error)) if error.kind() == ErrorKind::AlreadyExists => {}
            _ if is_new => fs::rename(&blob.whole, &pointer)?,
            _ => fs::copy(&blob.whole, &blob.incomplete)
                .and_then(|_| fs::rename(&blob.incomplete, &pointer))?,
        }
        Ok(pointer)
    }
}
