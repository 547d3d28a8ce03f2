//! Safetensors files. Their headers are checked on opening; their data is read in slices, and never mapped.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use sconce_ops::{Precision, RowSource};
use serde::Deserialize;

use super::{Checkpoint, TensorStore, read_text};

const SINGLE: &str = "model.safetensors";
const MAX_HEADER_BYTES: u64 = 100 << 20;

struct Shard {
    path: PathBuf,
    file: File,
    data_start: u64,
    header: Metadata,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        match Self::read_header(&file) {
            Ok((data_start, header)) => Ok(Self { path, file, data_start, header }),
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
}

impl Shards {
    pub const INDEX: &str = "model.safetensors.index.json";

    pub fn open(checkpoint: &Checkpoint) -> Result<Self> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: HashMap<String, String>,
        }

        let names: BTreeSet<String> = match checkpoint.file(Self::INDEX)? {
            Some(path) => {
                let index: Index = serde_json::from_str(&read_text(&path)?)
                    .with_context(|| format!("{} is damaged. Download it again", path.display()))?;
                index.weight_map.into_values().collect()
            }
            None if checkpoint.file(SINGLE)?.is_some() => [SINGLE.to_owned()].into(),
            None => bail!(
                "{} has neither {SINGLE} nor {}. Use a safetensors release of the model, and download all of it",
                checkpoint.name,
                Self::INDEX
            ),
        };
        let open = |name: &String| {
            let inside = Path::new(name)
                .components()
                .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
            ensure!(inside, "{} names the shard {name:?}, which is outside the checkpoint", Self::INDEX);
            Shard::open(checkpoint.required(name)?)
        };
        Ok(Self { shards: names.iter().map(open).collect::<Result<_>>()? })
    }
}

impl TensorStore for Shards {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Box<dyn RowSource + '_>> {
        let find = |name: &str| self.shards.iter().find_map(|shard| Some((shard, shard.header.info(name)?)));
        // An export of a multimodal model's text part may have this level or not, whatever its config says.
        let Some((shard, info)) = find(name).or_else(|| find(&name.replace(".language_model.", "."))) else {
            bail!("the checkpoint has no tensor {name}. Check that config.json belongs to these weights");
        };
        let (path, stored) = (shard.path.display(), &info.shape);
        ensure!(
            stored == shape,
            "{name} in {path} has shape {stored:?}, but config.json implies {shape:?}. \
             Check that it belongs to these weights"
        );
        let precision = match info.dtype {
            Dtype::BF16 => Precision::Bf16,
            Dtype::F16 => Precision::F16,
            Dtype::F32 => Precision::F32,
            other => {
                bail!("{name} in {path} is stored as {other:?}. Use a BF16, F16 or F32 release of the model")
            }
        };
        let start = shard.data_start + info.data_offsets.0 as u64;
        Ok(Box::new(Stored { file: &shard.file, start, precision, shape: super::as_rows(shape) }))
    }
}

struct Stored<'a> {
    file: &'a File,
    start: u64,
    precision: Precision,
    shape: (usize, usize),
}

impl RowSource for Stored<'_> {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        self.file
            .read_exact_at(bytes, self.start + (rows.start * self.shape.1 * self.precision.bytes()) as u64)
    }
}
