//! Finding a model's files, in a folder or on the hub, and reading tensors from them.

mod arranged;
mod dummy;
mod entry;
mod flattened;
mod hub;
mod progress;
mod shards;
mod sliced;
mod whole;

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use sconce_ops::{Quantized, RowSource};
use serde_json::{Map, Value};

pub use self::arranged::Arrangement;
pub use self::entry::Entry;
use self::flattened::Flattened;
use self::hub::Hub;
pub use self::hub::{HubOptions, HubSettings, NotDownloaded};
pub use self::shards::Shards;
pub use self::sliced::{Sliced, cut_multiples};
pub use self::whole::WholeTensor;
use crate::quantization::Setting;

/// As many as huggingface_hub downloads at once.
const PARALLEL_DOWNLOADS: usize = 8;

/// Whether the path stays in the folder that it is joined to.
fn is_inside(path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Where a model's tensors come from.
pub trait TensorStore: Sync {
    /// The tensor as rows of its last dimension, or an error that says why it is not there with this shape.
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>>;

    /// Like [`Self::tensor`], but all dimensions after the first make one row.
    fn matrix(&self, name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        let (source, joined) = (self.tensor(name, shape)?, shape[1..shape.len() - 1].iter().product());
        Ok(if joined == 1 { source } else { Box::new(Flattened { source, joined }) })
    }

    /// A linear layer of this shape, if it is quantized. `setting` is what the config says of it.
    fn quantized(
        &self,
        module: &str,
        shape: (usize, usize),
        setting: Option<Setting>,
    ) -> Result<Option<Box<dyn Quantized + '_>>>;

    /// A single positive number, if there is such a tensor.
    fn scale(&self, name: &str) -> Result<Option<f32>>;

    /// `None` for random weights, which have every tensor that is asked for and no other.
    fn shards(&self) -> Option<&Shards> {
        None
    }
}

enum Place {
    Folder(PathBuf),
    Hub(Hub),
}

pub struct Checkpoint {
    name: String,
    place: Place,
    /// Empty, or a subfolder's name with a `/` after it.
    prefix: String,
    /// The errors of a prefetch by file name, each kept until its file is asked for.
    failures: Mutex<HashMap<String, anyhow::Error>>,
}

impl Checkpoint {
    /// `name` is a folder or a hub id. From the hub, `pinned` is fetched first, and fixes the commit. A cached
    /// copy opens at once, so ask for its [`Self::successor`] before relying on what was read.
    pub fn open(name: &str, pinned: &str, options: &HubOptions) -> Result<Self> {
        let path = Path::new(name);
        let place = if path.is_dir() {
            Place::Folder(path.to_owned())
        } else if path.exists() {
            bail!("{name} is a file. Give the folder that holds {pinned}, or a hub id");
        } else if name.starts_with(['/', '.', '~']) || name.matches('/').count() > 1 || name.ends_with('/') {
            bail!("the folder {name} does not exist. Check the path, or give a hub id such as owner/name");
        } else {
            Place::Hub(Hub::open(name, pinned, options)?)
        };
        Ok(Self { name: name.to_owned(), place, prefix: String::new(), failures: Mutex::default() })
    }

    /// The files whose names begin with `prefix`, such as those of a subfolder.
    pub fn within(self, prefix: String) -> Self {
        Self { prefix, ..self }
    }

    /// Waits for the hub's answer, and fails if this is a cached copy that has a [`Self::successor`].
    pub fn confirm(&self) -> Result<()> {
        match &self.place {
            Place::Folder(_) => Ok(()),
            Place::Hub(hub) => hub.confirm(),
        }
    }

    /// The hub's latest version, if this is a cached copy that is outdated.
    pub fn successor(&self) -> Result<Option<Self>> {
        match &self.place {
            Place::Hub(hub) if hub.is_outdated() => {
                tracing::info!("The cached copy of {} is outdated. Going on with the hub's", self.name);
                Ok(Some(Self {
                    name: self.name.clone(),
                    place: Place::Hub(hub.latest()?),
                    prefix: self.prefix.clone(),
                    failures: Mutex::default(),
                }))
            }
            _ => Ok(None),
        }
    }

    /// Makes this the copy that an offline start finds. Call it once all needed files have been fetched: until then, an
    /// offline start should find the earlier copy, which is whole.
    pub fn update_ref(&self) {
        if let Place::Hub(hub) = &self.place {
            hub.update_ref();
        }
    }

    fn failures(&self) -> MutexGuard<'_, HashMap<String, anyhow::Error>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The file's path, after downloading it if need be. `None` if the checkpoint has no such file.
    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            Place::Folder(folder) => {
                Ok(Some(folder.join(&self.prefix).join(name)).filter(|path| path.exists()))
            }
            Place::Hub(hub) => {
                let failure = self.failures().remove(name);
                failure.map_or_else(|| hub.fetch(&format!("{}{name}", self.prefix)), Err)
            }
        }
    }

    pub fn required(&self, name: &str) -> Result<PathBuf> {
        let remedy = || match &self.place {
            Place::Hub(hub) if hub.is_offline() => "It is not in the cache; start once with the hub in reach",
            Place::Hub(_) => "Check the model's id and --revision",
            Place::Folder(_) => "Check the folder, or download the model again",
        };
        self.file(name)?.with_context(|| format!("{} has no {}{name}. {}", self.name, self.prefix, remedy()))
    }

    /// Fetches several files at once, until one fails. Whoever then asks for that one gets its error.
    pub fn prefetch(&self, names: &[&str]) {
        let Place::Hub(hub) = &self.place else { return };
        let names = Mutex::new(names.iter());
        let next = || names.lock().ok()?.next().filter(|_| self.failures().is_empty());
        let work = || {
            while let Some(&name) = next() {
                if let Err(error) = hub.fetch(&format!("{}{name}", self.prefix)) {
                    self.failures().insert(name.to_owned(), error);
                }
            }
        };
        std::thread::scope(|scope| (0..PARALLEL_DOWNLOADS).for_each(|_| drop(scope.spawn(work))));
    }

    /// A JSON object, which is empty if the checkpoint has no such file.
    pub fn optional_json(&self, name: &str) -> Result<Map<String, Value>> {
        self.file(name)?.map_or(Ok(Map::new()), |path| read_json(&path))
    }
}

/// Reads a file as editors save it, with or without a byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "{} is not UTF-8 text. Save it as UTF-8", path.display());
    Ok(text.into_owned())
}

pub fn read_json(path: &Path) -> Result<Map<String, Value>> {
    serde_json::from_str(&read_text(path)?)
        .with_context(|| format!("{} is not a JSON object", path.display()))
}

fn as_rows(shape: &[usize]) -> (usize, usize) {
    shape.split_last().map_or((1, 1), |(&columns, outer)| (outer.iter().product(), columns))
}
