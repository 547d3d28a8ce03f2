//! What the loader would read of real releases. A declared model has no weights yet, so nothing is allocated.

use std::collections::BTreeMap;

use super::*;

/// Each tensor's type and shape, by name.
fn listing(folder: &Path) -> BTreeMap<String, (String, Vec<usize>)> {
    let mut tensors = BTreeMap::new();
    for line in read_text(&folder.join("tensors.tsv")).unwrap().lines() {
        let fields: Vec<&str> = line.split('\t').collect();
        let numbers = |text: &str| serde_json::from_str::<Vec<usize>>(text).unwrap();
        for index in fields.get(3).map_or(vec![0], |indices| numbers(indices)) {
            tensors.insert(
                fields[0].replace('*', &index.to_string()),
                (fields[1].to_owned(), numbers(fields[2])),
            );
        }
    }
    tensors
}

#[test]
fn it_asks_for_exactly_the_tensors_of_the_text_model() {
    for (release, count) in
        [("Qwen3.8-27B", 1199), ("Qwen2.5-7B-Instruct", 339), ("functiongemma-270m-it", 236)]
    {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/releases").join(release);
        let (mut stored, model) =
            (listing(&folder), Model::declare(&read_json(&folder.join("config.json")).unwrap()).unwrap());
        assert_eq!((stored.len(), model.precision()), (count, Precision::Bf16), "{release}");
        for (name, shape) in model.tensors() {
            assert_eq!(stored.remove(&name), Some(("BF16".into(), shape)), "{name} of {release}");
        }
        stored.retain(|name, _| !name.starts_with("model.visual.") && !name.starts_with("mtp."));
        assert_eq!(stored, BTreeMap::new(), "{release}");
    }
}
