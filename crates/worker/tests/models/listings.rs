//! What the loader asks of real releases. Inspecting finds and checks every tensor, and reads none.

use sconce_models::testing::write_release;
use sconce_ops::Format::{Fp8Blocks, Fp8Rows, Nvfp4};

use super::*;

#[test]
fn it_asks_for_exactly_the_tensors_of_the_text_model() {
    for (release, count, formats, gib) in [
        ("Qwen3.8-27B", 1199, &[][..], 50.1),
        ("Qwen3.8-27B-FP8", 1606, &[Fp8Blocks], 27.5),
        ("Qwen3.8-27B-NVFP4", 1968, &[Fp8Rows, Nvfp4], 20.2),
        ("Qwen3.5-35B-A3B", 693, &[], 64.6),
        ("Qwen2.5-7B-Instruct", 339, &[], 14.2),
        ("functiongemma-270m-it", 236, &[], 0.5),
    ] {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(write_release(folder.path(), release).unwrap(), count);
        let (mut model, shards) = open(folder.path(), Options::default()).unwrap();
        let estimate = model.weight_bytes(Precision::Bf16);
        model.inspect(&shards).unwrap();

        let mut unused = shards.unused();
        unused.retain(|name| !name.starts_with("model.visual.") && !name.starts_with("mtp."));
        assert!(unused.is_empty(), "{release}: {unused:?}");
        assert_eq!(
            (model.precision(), Vec::from_iter(model.formats())),
            (Precision::Bf16, formats.to_vec()),
            "{release}"
        );
        // The config alone, which is all that dummy weights have, gives the same formats.
        assert_eq!(model.weight_bytes(Precision::Bf16), estimate, "{release}");
        assert!((estimate as f64 / f64::from(1 << 30) - gib).abs() < 0.1, "{release} has {estimate} bytes");
    }
}

#[test]
fn with_drafts_and_images_it_asks_for_every_tensor() {
    for (release, copy_mib) in [("Qwen3.8-27B", 1213), ("Qwen3.8-27B-FP8", 1213), ("Qwen3.8-27B-NVFP4", 682)]
    {
        let folder = tempfile::tempdir().unwrap();
        write_release(folder.path(), release).unwrap();
        let (mut model, shards) =
            open(folder.path(), Options { mtp: true, images: Some(IMAGES), ..Options::default() }).unwrap();
        model.inspect(&shards).unwrap();
        assert!(shards.unused().is_empty(), "{release}");
        assert_eq!(model.draft_copy_bytes() >> 20, copy_mib, "{release}");
    }
}
