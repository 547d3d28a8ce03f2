//! Safetensors files. Their headers are checked on opening; their data is read in slices, and never mapped.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::Metadata;
use sconce_ops::{Quantized, RowSource};
use serde::Deserialize;

use super::{Checkpoint, Entry, TensorStore, is_inside, read_text};
use crate::loader::{DRAFTER, HEAD};
use crate::quantization::{Setting, StoredLinear};

const SINGLE: &str = "model.safetensors";
/// Parts of names, each with what a checkpoint may have in its place.
const OTHER_SPELLINGS: [(&str, &str); 11] = [
    // EAGLE-3's one layer.
    ("layers.0.", "midlayer."),
    // An export of a multimodal model's text part may have this level or not, whatever its config says.
    (".language_model.", "."),
    // Mixtral's experts, once transformers has stacked them.
    (".block_sparse_moe.", ".mlp."),
    // The first BERT releases.
    ("LayerNorm.weight", "LayerNorm.gamma"),
    ("LayerNorm.bias", "LayerNorm.beta"),
    // Gemma 3, as versions of transformers name its modules.
    ("language_model.model.", "model.language_model."),
    ("lm_head.", "language_model.lm_head."),
    ("multi_modal_projector.", "model.multi_modal_projector."),
    ("vision_tower.", "model.vision_tower."),
    ("vision_tower.vision_model.", "model.vision_tower."),
    ("vision_tower.vision_model.", "vision_tower."),
];
/// A model that was saved without a head lacks this level.
const BASE_MODELS: [&str; 3] = ["model.", "bert.", "roberta."];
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
        Self::of(path, file)
    }

    fn of(path: PathBuf, file: File) -> Result<Self> {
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
    shards: Vec<Arc<Shard>>,
    /// Each tensor's shard, and whether it has been asked for.
    tensors: HashMap<String, (usize, AtomicBool)>,
    /// Remembered, since finding out reads both tensors whole.
    head_differs: OnceLock<bool>,
    /// The shards of a drafter with a checkpoint of its own. Its tensors are found under [`DRAFTER`].
    pub(crate) drafter: Option<Arc<Self>>,
}

impl Shards {
    pub const INDEX: &str = "model.safetensors.index.json";

    /// A shard is not fetched if all its tensors are left out.
    pub(crate) fn open(checkpoint: &Checkpoint, is_left_out: impl Fn(&str) -> bool) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let names: BTreeSet<String> = match checkpoint.file(Self::INDEX)? {
            Some(path) => {
                let index: Index = serde_json::from_str(&read_text(&path)?)
                    .with_context(|| format!("{} is damaged. Download it again", path.display()))?;
                index
                    .weight_map
                    .into_iter()
                    .filter(|(name, _)| !is_left_out(name))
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
            checkpoint.required(name)
        };
        Self::of_files(names.iter().map(open).collect::<Result<_>>()?)
    }

    pub(crate) fn of_files(paths: Vec<PathBuf>) -> Result<Self> {
        paths.into_iter().map(|path| Shard::open(path).map(Arc::new)).collect::<Result<_>>().map(Self::of)
    }

    fn of(mut shards: Vec<Arc<Shard>>) -> Self {
        // If two shards have a tensor of one name, the earlier one's is used.
        let mut names = HashSet::new();
        shards.retain(|shard| {
            shard.header.offset_keys().into_iter().filter(|name| names.insert(name.clone())).count() > 0
        });
        let tensors = shards.iter().enumerate().rev().flat_map(|(index, shard)| {
            shard.header.offset_keys().into_iter().map(move |name| (name, (index, false.into())))
        });
        Self { tensors: tensors.collect(), shards, head_differs: OnceLock::new(), drafter: None }
    }

    /// The tensors of open files, of which the last counts most, and those of `base` that they lack.
    pub(crate) fn overlay(files: &[File], base: Option<&Self>) -> Result<Self> {
        let new = files
            .iter()
            .rev()
            .map(|file| Ok(Arc::new(Shard::of("the trainer's broadcast".into(), file.try_clone()?)?)));
        let old = base.into_iter().flat_map(|base| &base.shards).cloned().map(Ok);
        new.chain(old).collect::<Result<_>>().map(Self::of)
    }

    pub(crate) fn find(&self, name: &str) -> Option<Entry<'_>> {
        if let Some((drafter, name)) = self.drafter.as_ref().zip(name.strip_prefix(DRAFTER)) {
            return drafter.find(name);
        }
        let (name, (shard, is_asked_for)) = self.tensors.get_key_value(name).or_else(|| {
            let others = OTHER_SPELLINGS.into_iter().filter(|(own, _)| name.contains(own));
            let bare = BASE_MODELS.into_iter().filter_map(|level| name.strip_prefix(level).map(String::from));
            others
                .map(|(own, other)| name.replace(own, other))
                .chain(bare)
                .find_map(|other| self.tensors.get_key_value(&other))
        })?;
        is_asked_for.store(true, Ordering::Relaxed);
        let Shard { path, file, data_start, header, .. } = &*self.shards[*shard];
        let info = header.info(name)?;
        let start = data_start + info.data_offsets.0 as u64;
        Some(Entry { name: name.clone(), dtype: info.dtype, shape: &info.shape, path, file, start })
    }

    /// Whether the tensor is a bias that changes no result, as GPTQ's exporters write for every layer.
    pub(crate) fn is_zero_bias(&self, name: &str) -> bool {
        let Some((_, is_asked_for)) = self.tensors.get(name).filter(|_| name.ends_with(".bias")) else {
            return false;
        };
        let elements = self.find(name).and_then(|entry| entry.elements().ok());
        let is_zero = elements.is_some_and(|elements| elements.iter().all(|&element| element == 0.0));
        is_asked_for.store(is_zero, Ordering::Relaxed);
        is_zero
    }

    pub(crate) fn entry(&self, name: &str) -> Result<Entry<'_>> {
        if let Some((drafter, name)) = self.drafter.as_ref().zip(name.strip_prefix(DRAFTER)) {
            return drafter.entry(name).context("the drafter");
        }
        self.find(name).with_context(|| {
            format!("the checkpoint has no tensor {name}. Check that config.json belongs to these weights")
        })
    }

    /// Whether both this embedding and a head are stored, and are not the same.
    pub(crate) fn head_differs_from(&self, embedding: &str) -> Result<bool> {
        if let Some(&known) = self.head_differs.get() {
            return Ok(known);
        }
        let head = ["weight", "weight_packed", "qweight"]
            .into_iter()
            .find_map(|leaf| self.find(&format!("{HEAD}.{leaf}")));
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
            .or_else(|| self.drafter.as_ref()?.overwritten())
    }

    /// The tensors that nothing has asked for.
    pub fn unused(&self) -> BTreeSet<String> {
        let unused =
            self.tensors.iter().filter(|(_, (_, is_asked_for))| !is_asked_for.load(Ordering::Relaxed));
        unused.map(|(name, _)| name.clone()).collect()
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
        StoredLinear { shards: self, module, stacked: None, is_interleaved: false, shape, setting }.open()
    }

    fn scale(&self, name: &str) -> Result<Option<f32>> {
        self.find(name).as_ref().map(Entry::scale).transpose()
    }

    fn shards(&self) -> Option<&Shards> {
        Some(self)
    }
}
