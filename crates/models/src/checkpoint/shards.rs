//! Safetensors files. Their headers are checked on opening; their data is read in slices, and never mapped.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

use safetensors::tensor::Metadata;
use sconce_ops::{Quantized, RowSource};
use serde::Deserialize;

use super::{Checkpoint, Entry, TensorStore, is_inside, read_text};
use crate::loader::HEAD;
use crate::quantization::{Setting, StoredLinear};

const SINGLE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 100 << 20;

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
    header: Metadata,
    modified: Option<SystemTime>,
}

fn modified(file: &File) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        match Self::read_header(&file) {
            Ok((data_start, header)) => {
                Ok(Self { modified: modified(&file), path, file, data_start, header })
            }
            Err(problem) => {
                bail!("{} is damaged: {problem}. Delete it and download it again", path.display())
            }
        }
    }

    fn read_header(file: &File) -> Result<(u64, Metadata)> {
        let (size, mut prefix) = (file.metadata()?.len(), [0; 8]);
        ensure!(size >= 8, "it is cut off at {size} bytes");
        file.read_exact_at(&mut prefix, 0)?;
        ensure!(&prefix != b"version ", "it is a Git LFS pointer (`git lfs pull` fetches the data)");
        let length = u64::from_le_bytes(prefix);
        ensure!(length <= MAX_HEADER_BYTES, "it is not in the safetensors format");
        ensure!(8 + length <= size, "it is cut off at {size} bytes");
        let mut header = vec![0; length as usize];
        file.read_exact_at(&mut header, 8)?;
        let header: Metadata = serde_json::from_slice(&header)?;
        let whole = (8 + length).saturating_add(header.data_len() as u64);
        ensure!(whole <= size, "it is cut off at {size} of {whole} bytes");
        Ok((8 + length, header))
    }
}

pub struct Shards {
    shards: Vec<Shard>,
    asked_for: Mutex<BTreeSet<String>>,
    /// Remembered, since finding out reads both tensors whole.
    head_differs: OnceLock<bool>,
}

impl Shards {
    pub const INDEX: &str = "model.safetensors.index.json";

    /// A shard is not fetched if all its tensors' names begin with one of `left_out`.
    pub(crate) fn open(checkpoint: &Checkpoint, left_out: &[&str]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let names: BTreeSet<String> = match checkpoint.file(Self::INDEX)? {
            Some(path) => {
                let index: Index = serde_json::from_str(&read_text(&path)?)
                    .with_context(|| format!("{} is damaged. Download it again", path.display()))?;
                let loaded = |name: &str| !left_out.iter().any(|prefix| name.starts_with(prefix));
                index
                    .weight_map
                    .into_iter()
                    .filter(|(name, _)| loaded(name))
                    .map(|(_, shard)| shard)
                    .collect()
            }
            None if checkpoint.file(SINGLE)?.is_some() => [SINGLE.to_owned()].into(),
            None => bail!(
                "{} has neither {SINGLE} nor {}. Use a safetensors release of the model, and download all of it",
                checkpoint.name,
                Self::INDEX
            ),
        };
        checkpoint.prefetch(&Vec::from_iter(names.iter().map(String::as_str)));
        let open = |name: &String| {
            ensure!(
                is_inside(name),
                "{} names the shard {name:?}, which is outside the checkpoint",
                Self::INDEX
            );
            Shard::open(checkpoint.required(name)?)
        };
        let shards = names.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { shards, asked_for: Mutex::default(), head_differs: OnceLock::new() })
    }

    fn asked_for(&self) -> MutexGuard<'_, BTreeSet<String>> {
        self.asked_for.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn find(&self, name: &str) -> Option<Entry<'_>> {
        // An export of a multimodal model's text part may have this level or not, whatever its config says.
        let entry =
            [name.to_owned(), name.replace(".language_model.", ".")].into_iter().find_map(|name| {
                let (shard, info) =
                    self.shards.iter().find_map(|shard| Some((shard, shard.header.info(&name)?)))?;
                Some(Entry { name, info, path: &shard.path, file: &shard.file, data_start: shard.data_start })
            })?;
        self.asked_for().insert(entry.name.clone());
        Some(entry)
    }

    pub(crate) fn entry(&self, name: &str) -> Result<Entry<'_>> {
        self.find(name).with_context(|| {
            format!("the checkpoint has no tensor {name}. Check that config.json belongs to these weights")
        })
    }

    /// Whether both this embedding and a head are stored, and are not the same.
    pub(crate) fn head_differs_from(&self, embedding: &str) -> Result<bool> {
        if let Some(&known) = self.head_differs.get() {
            return Ok(known);
        }
        let head =
            ["weight", "weight_packed"].into_iter().find_map(|leaf| self.find(&format!("{HEAD}.{leaf}")));
        let differs = match head.zip(self.find(&format!("{embedding}.weight"))) {
            Some((head, embedding)) => !head.equals(&embedding)?,
            None => false,
        };
        Ok(*self.head_differs.get_or_init(|| differs))
    }

    /// A file that has been written to since it was opened. One that is deleted or replaced can still be read.
    pub fn overwritten(&self) -> Option<&Path> {
        self.shards
            .iter()
            .find(|shard| modified(&shard.file) != shard.modified)
            .map(|shard| shard.path.as_path())
    }

    /// The tensors that nothing has asked for.
    pub fn unused(&self) -> BTreeSet<String> {
        let all: BTreeSet<String> = self.shards.iter().flat_map(|shard| shard.header.offset_keys()).collect();
        &all - &self.asked_for()
    }
}

impl TensorStore for Shards {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        Ok(Box::new(self.entry(name)?.shaped(shape)?.floats()?))
    }

    fn quantized(
        &self,
        module: &str,
        shape: (usize, usize),
        setting: Option<Setting>,
    ) -> Result<Option<Box<dyn Quantized + '_>>> {
        let quantizes_activations = setting.is_none_or(|setting| setting.quantizes_activations);
        StoredLinear { shards: self, module, shape, quantizes_activations }.open()
    }

    fn scale(&self, name: &str) -> Result<Option<f32>> {
        self.find(name).as_ref().map(Entry::scale).transpose()
    }

    fn shards(&self) -> Option<&Shards> {
        Some(self)
    }
}
