//! What a start makes of files that disagree with each other.

use sconce_models::testing::edit_tensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;
use crate::quantized::on_cpu;

fn edit(folder: &TempDir, file: &str, changes: Value) {
    let path = folder.path().join(file);
    std::fs::write(&path, merged(sconce_models::read_json(&path).unwrap().into(), changes).to_string())
        .unwrap();
}

#[test]
fn a_head_that_the_config_calls_tied_is_used_and_planned_for() {
    let folder = checkpoint_with("Llama", json!({ "hidden_size": 384 }));
    let size = |server: &Server| server.start_log.split("ForCausalLM: ").nth(1).unwrap()[..8].to_owned();
    let untied = (on_cpu(&folder, ""), size(&Server::on(&folder, "")));
    edit(&folder, "config.json", json!({ "tie_word_embeddings": true }));
    let server = Server::on(&folder, "");
    assert!(server.start_log.contains("lm_head differs"));
    assert_eq!((on_cpu(&folder, ""), size(&server)), untied);
    edit_tensors(folder.path(), |tensors| _ = tensors.remove("lm_head.weight")).unwrap();
    assert_ne!(size(&Server::on(&folder, "")), untied.1);
}

#[test]
fn weights_are_left_unread_only_by_the_user_s_overrides() {
    let folder = checkpoint_with("Llama", json!({ "num_hidden_layers": 3, "attention_bias": true }));
    Server::on(&folder, r#"--hf-overrides {"num_hidden_layers":1,"attention_bias":false}"#);
    edit(&folder, "config.json", json!({ "num_hidden_layers": 2 }));
    for flags in ["", "--hf-overrides.rope_theta 7", "--hf-overrides.num_hidden_layers 1"] {
        let message = refusal(&mut command(folder.path(), flags));
        assert!(message.contains("model.layers.2.") && !message.contains("model.layers.1."), "{message}");
    }
    Server::on(&folder, "--hf-overrides.num_hidden_layers 3");
}

#[test]
fn the_tokenizer_s_config_and_a_template_for_tools_are_read() {
    let folder = checkpoint();
    edit(&folder, "config.json", json!({ "model_type": "qwen2" }));
    edit(
        &folder,
        "tokenizer_config.json",
        json!({ "added_tokens_decoder": { "258": { "content": "<new>" } } }),
    );
    std::fs::create_dir(folder.path().join("additional_chat_templates")).unwrap();
    for (file, source) in
        [("chat_template.jinja", "<new>e\u{301}"), ("additional_chat_templates/tool_use.jinja", "T")]
    {
        std::fs::write(folder.path().join(file), source).unwrap();
    }
    let server = Server::on(&folder, "");
    let tokens = |tools: Value| {
        server.ok("/tokenize", &json!({ "messages": [{ "role": "user" }], "tools": tools }))["tokens"].take()
    };
    // Qwen2's class composes the accent.
    assert_eq!(tokens(Value::Null), json!([258, 0xc3, 0xa9]));
    assert_eq!(tokens(json!([{ "function": { "name": "f" } }])), json!([b'T']));
}
