//! Any header before a tiny checkpoint's real data must load, or be refused.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use sconce_models::testing::{edit_tensors, write_checkpoint};
use sconce_models::{Checkpoint, HubOptions, Model, Options, read_json};
use sconce_ops::{Precision, Reference};
use serde_json::json;
use tempfile::TempDir;

/// The checkpoint, and the header and the data of its one file.
static TINY: LazyLock<(TempDir, Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let sizes = json!({
        "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1,
        "num_key_value_heads": 1, "vocab_size": 4, "tie_word_embeddings": true,
    });
    write_checkpoint(folder.path(), "Llama", sizes).unwrap();
    edit_tensors(folder.path(), |_| ()).unwrap();
    let file = fs::read(folder.path().join("model.safetensors")).unwrap();
    let (length, rest) = file.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(usize::from_le_bytes(*length));
    (folder, header.into(), data.into())
});

// The first two bytes say where in the real header the rest goes, and the third how much of it that replaces.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((folder, real, data), &[low, high, replaced, ref new @ ..]) = (&*TINY, bytes) else { return };
    let start = usize::from(u16::from_le_bytes([low, high])) % real.len();
    let header = [&real[..start], new, &real[real.len().min(start + usize::from(replaced))..]].concat();
    let file = [&header.len().to_le_bytes()[..], &header, data].concat();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();

    let checkpoint =
        Checkpoint::open(folder.path().to_str().unwrap(), "config.json", &HubOptions::default()).unwrap();
    let mut model =
        Model::declare(&read_json(&folder.path().join("config.json")).unwrap(), Options::default()).unwrap();
    let _may_refuse = model.open_shards(&checkpoint).and_then(|shards| {
        model.inspect(&shards)?;
        model.load(&shards, [&Reference; 2].map(|backend| backend as _), Precision::F32)
    });
});
