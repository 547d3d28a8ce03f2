//! Integer checkpoints that are damaged.

use candle_core::{DType, Tensor};
use sconce_models::testing::{Exporter, IntExporter, edit_tensors, quantize};

use super::*;

const MODULE: &str = "model.layers.1.mlp.up_proj";

fn damaged(
    exporter: IntExporter,
    leaf: &str,
    damage: impl FnOnce(Tensor) -> Option<Tensor>,
) -> (TempDir, String) {
    let (folder, name) = (
        checkpoint("Qwen2", json!({ "hidden_size": 192, "intermediate_size": 128 })),
        format!("{MODULE}.{leaf}"),
    );
    quantize(folder.path(), tempfile::tempdir().unwrap().path(), Exporter::Int(exporter)).unwrap();
    edit_tensors(folder.path(), |tensors| {
        let changed = damage(tensors.remove(&name).unwrap());
        tensors.extend(changed.map(|tensor| (name.clone(), tensor)));
    })
    .unwrap();
    (folder, name)
}

#[test]
fn a_missing_or_misshapen_scale_is_refused_by_name_before_any_weight_is_read() {
    use IntExporter::*;

    for (exporter, leaf) in [
        (Awq, "scales"),
        (Awq, "qzeros"),
        (Gptq, "scales"),
        (Gptq, "qzeros"),
        (GptqReordered, "g_idx"),
        (AutoRound, "scales"),
        (W4A16, "weight_scale"),
        (W4A16, "weight_zero_point"),
        (W4A16, "weight_g_idx"),
        (W8A16, "weight_scale"),
    ] {
        let damages: [fn(Tensor) -> Option<Tensor>; 3] =
            [|_| None, |tensor| tensor.narrow(0, 0, 1).ok(), |tensor| tensor.to_dtype(DType::U32).ok()];
        for damage in damages {
            let (folder, name) = damaged(exporter, leaf, damage);
            let (mut model, shards) = open(folder.path(), Options::default()).unwrap();
            let message = format!("{:#}", model.inspect(&shards).expect_err(&name));
            assert!(message.contains(&name), "{exporter:?}: {message}");
        }
    }
}

#[test]
fn group_indices_that_make_no_groups_and_a_bias_that_would_be_lost_are_refused_by_name() {
    let (folder, name) = damaged(IntExporter::GptqReordered, "g_idx", |indices| indices.zeros_like().ok());
    let message = refusal(folder.path());
    assert!(message.contains(&name) && message.contains("groups of 32"), "{message}");
    let (folder, name) = damaged(IntExporter::Gptq, "bias", |bias| bias.ones_like().ok());
    let message = refusal(folder.path());
    assert!(message.contains(&format!("unread: {name}. ")), "{message}");
}
