//! Weights that a trainer broadcasts over NCCL, as with vLLM's `nccl` backend. Every card takes part, and the first
//! writes what it gets to a safetensors file without a name. From there they are loaded like any others.

mod store;

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use sconce_engine::{Broadcasts, Rendezvous, TrainerGroup};
use sconce_ops::cuda::{Gpu, Receiver};
use serde_json::json;

use crate::placement::in_parallel;

pub struct Trainer {
    /// One for each rank.
    receivers: Vec<Receiver>,
}

fn dtype(name: &str) -> Result<Dtype> {
    Ok(match name.trim_start_matches("torch.") {
        "bfloat16" => Dtype::BF16,
        "float16" | "half" => Dtype::F16,
        "float32" | "float" => Dtype::F32,
        "float8_e4m3fn" => Dtype::F8_E4M3,
        "uint8" => Dtype::U8,
        "int8" => Dtype::I8,
        "int32" => Dtype::I32,
        "int64" => Dtype::I64,
        other => bail!("no checkpoint that sconce reads has tensors of {other:?}"),
    })
}

/// The header of a file with the tensors in their order, and the size of each broadcast.
fn lay_out(Broadcasts { tensors, packed_bytes }: &Broadcasts) -> Result<(Vec<u8>, Vec<usize>)> {
    let (mut header, mut sizes, mut end) = (serde_json::Map::new(), Vec::<usize>::new(), 0usize);
    for (name, dtype_name, shape) in tensors {
        let dtype = dtype(dtype_name)?;
        let size = shape.iter().try_fold(dtype.bitsize() / 8, |size, &extent| size.checked_mul(extent));
        let size = size
            .filter(|&size| end.checked_add(size).is_some())
            .with_context(|| format!("{name:?} is too large"))?;
        let entry = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + size] });
        ensure!(header.insert(name.clone(), entry).is_none(), "{name:?} is named twice");
        end += size;
        match (sizes.last_mut(), packed_bytes) {
            (Some(open), Some(most)) if *open <= *most => *open += size,
            _ => sizes.push(size),
        }
    }
    let header = serde_json::to_vec(&header)?;
    Ok(([&(header.len() as u64).to_le_bytes(), &header[..]].concat(), sizes))
}

impl Trainer {
    pub fn join(gpus: &[Gpu], replica: usize, group: &TrainerGroup, patience: Duration) -> Result<Self> {
        let receivers =
            in_parallel(gpus.iter().zip(group.rank_offset + replica * gpus.len()..), |(gpu, rank)| {
                let id = match &group.rendezvous {
                    Rendezvous::Id(id) => **id,
                    Rendezvous::Store(host, port) => {
                        store::unique_id((host, *port), patience).with_context(|| {
                            format!("cannot use the trainer's store at {host:?}, port {port}")
                        })?
                    }
                };
                Receiver::join(gpu, id, (rank, group.world_size), patience)
                    .context("cannot join the trainer's group")
            })?;
        Ok(Self { receivers })
    }

    /// Returns the file, if it `keeps` the tensors.
    pub fn receive(&self, broadcasts: &Broadcasts, keeps: bool) -> Result<Option<File>> {
        let (header, sizes) = lay_out(broadcasts)?;
        let mut file = keeps.then(tempfile::tempfile).transpose().context("cannot make a file in TMPDIR")?;
        file.iter_mut().try_for_each(|file| file.write_all(&header))?;
        let mut first = file.as_mut();
        in_parallel(self.receivers.iter().map(|receiver| (receiver, first.take())), |(receiver, file)| {
            receiver
                .receive(&sizes, file.map(|file| file as _))
                .context("cannot receive the weights, or keep them in TMPDIR")
        })?;
        Ok(file)
    }
}
