//! What a trainer says of its NCCL group and of its broadcasts.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sconce_engine::{Broadcasts, Invalid, Rendezvous, TrainerGroup};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value};

const DEFAULT_PACKED_BYTES: usize = 1 << 30;

/// Whether tensors are joined into larger broadcasts. It may be said for the group, or for each update.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Packing {
    packed: Option<bool>,
    packed_buffer_size_bytes: Option<usize>,
    /// It only says how far the trainer runs ahead.
    #[serde(default, rename = "packed_num_buffers")]
    _buffers: IgnoredAny,
}

/// A key that is not understood may change what is broadcast, so it is refused.
fn read<T: DeserializeOwned>(field: &'static str, object: Map<String, Value>) -> Result<T, Invalid> {
    serde_path_to_error::deserialize(Value::Object(object))
        .map_err(|error| Invalid::new(field, format!("is not valid: {error}")))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InitInfo {
    master_address: Option<String>,
    master_port: Option<u16>,
    nccl_unique_id_b64: Option<String>,
    rank_offset: usize,
    world_size: usize,
    #[serde(flatten)]
    packing: Packing,
}

impl InitInfo {
    /// `ranks` counts the ranks of all replicas.
    pub fn read(object: Map<String, Value>, ranks: usize) -> Result<(TrainerGroup, Packing), Invalid> {
        let invalid = |problem: &str| Invalid::new("init_info", problem);
        let info: Self = read("init_info", object)?;
        let Self { rank_offset, world_size, .. } = info;
        if rank_offset == 0
            || rank_offset.saturating_add(ranks) > world_size
            || i32::try_from(world_size).is_err()
        {
            return Err(invalid(&format!(
                "needs a rank_offset above 0, and a world_size with room for {ranks} ranks from there"
            )));
        }
        let rendezvous = match (info.master_address, info.master_port, info.nccl_unique_id_b64) {
            (Some(host), Some(port), None) => Rendezvous::Store(host, port),
            (None, None, Some(id)) => {
                let id = BASE64_STANDARD.decode(id).ok().and_then(|id| id.try_into().ok());
                Rendezvous::Id(
                    id.ok_or_else(|| invalid("has an nccl_unique_id_b64 that is not 128 bytes in base64"))?,
                )
            }
            _ => return Err(invalid("needs either master_address and master_port, or nccl_unique_id_b64")),
        };
        Ok((TrainerGroup { rendezvous, rank_offset, world_size }, info.packing))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensors {
    names: Vec<String>,
    dtype_names: Vec<String>,
    shapes: Vec<Vec<usize>>,
    is_checkpoint_format: Option<bool>,
    #[serde(flatten)]
    packing: Packing,
}

impl Tensors {
    pub fn read(object: Map<String, Value>, of_group: Packing) -> Result<Broadcasts, Invalid> {
        let Self { names, dtype_names, shapes, is_checkpoint_format, packing } = read("update_info", object)?;
        if [dtype_names.len(), shapes.len()] != [names.len(); 2] {
            return Err(Invalid::new("update_info", "needs as many dtype_names and shapes as names"));
        }
        if is_checkpoint_format == Some(false) {
            return Err(Invalid::new(
                "update_info",
                "must have tensors as a checkpoint has them, not in the layout of vLLM's kernels",
            ));
        }
        let size = packing
            .packed_buffer_size_bytes
            .or(of_group.packed_buffer_size_bytes)
            .unwrap_or(DEFAULT_PACKED_BYTES);
        Ok(Broadcasts {
            tensors: names
                .into_iter()
                .zip(dtype_names)
                .zip(shapes)
                .map(|((name, dtype), shape)| (name, dtype, shape))
                .collect(),
            packed_bytes: (packing.packed.or(of_group.packed) == Some(true)).then_some(size),
        })
    }
}
