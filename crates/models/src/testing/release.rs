//! A real release without its weights: its config, and a sparse file that has its tensors' names, types and shapes.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::read_text;

/// `name` is a folder of `tests/releases`. Returns how many tensors it has. All are zeros, but single numbers are
/// above 0, as scales have to be.
pub fn write_release(folder: &Path, name: &str) -> Result<usize> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/releases").join(name);
    std::fs::copy(source.join("config.json"), folder.join("config.json"))?;
    let mut tensors = Vec::new();
    for line in read_text(&source.join("tensors.tsv"))?.lines() {
        let fields: Vec<&str> = line.split('\t').collect();
        let (dtype, shape): (Dtype, Vec<usize>) =
            (serde_json::from_value(fields[1].into())?, serde_json::from_str(fields[2])?);
        let indices: Vec<usize> = serde_json::from_str(fields.get(3).unwrap_or(&"[0]"))?;
        tensors.extend(
            indices.iter().map(|index| (fields[0].replace('*', &index.to_string()), dtype, shape.clone())),
        );
    }
    tensors.sort_by_key(|(_, _, shape)| shape.iter().product::<usize>());

    let (mut header, mut end, mut scalar_bytes) = (Map::new(), 0, 0);
    for (name, dtype, shape) in &tensors {
        let (start, elements) = (end, shape.iter().product::<usize>());
        end += elements * dtype.bitsize() / 8;
        scalar_bytes = if elements == 1 { end } else { scalar_bytes };
        header.insert(name.clone(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
    }
    let header = Value::Object(header).to_string();
    let mut file = std::fs::File::create(folder.join("model.safetensors"))?;
    file.write_all(
        &[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0x3f; scalar_bytes]].concat(),
    )?;
    file.set_len((8 + header.len() + end) as u64).context("cannot make a sparse file")?;
    Ok(tensors.len())
}
