//! What INT4 weights, experts and LoRA adapters do to decoding, through real servers with random weights:
//! `cargo bench --bench variants`.

#[expect(dead_code)]
#[path = "../tests/binary/harness.rs"]
mod harness;
#[expect(dead_code)]
mod turns;

use std::time::Instant;

use sconce_models::testing::write_adapter;
use serde_json::{Value, json};

use self::harness::*;

const OUTPUT: usize = 32;
const ADAPTERS: usize = 4;

/// Output tokens a second, with a client for each of `models`.
fn rate(server: &Server, models: &[Value]) -> f64 {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for (token, model) in models.iter().enumerate() {
            scope.spawn(move || {
                server.complete(json!({ "model": model, "prompt": [token], "max_tokens": OUTPUT }))
            });
        }
    });
    (models.len() * OUTPUT) as f64 / began.elapsed().as_secs_f64()
}

/// Compares Qwen3 with and without changes to its config. The 0.6B has a `hidden` of 1,024, and the 1.7B twice that.
fn beside_qwen3(label: &str, hidden: usize, changes: Value) {
    let plain = json!({
        "architectures": ["Qwen3ForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 151_936, "hidden_size": hidden,
        "num_hidden_layers": 28, "intermediate_size": 3 * hidden, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 1024, "tie_word_embeddings": true,
    });
    let servers = [plain.clone(), merged(plain, changes)].map(|config| {
        let folder = checkpoint();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Server::on(&folder, "--load-format dummy")
    });
    turns::compare(label, |kind| rate(&servers[kind], &[Value::Null]));
}

/// Compares adapters on every projection of a model with SmolLM2-135M's shapes, and a server without `--enable-lora`.
fn adapters() {
    let base = checkpoint_with(
        "Llama",
        json!({
            "vocab_size": 49_152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30,
            "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true,
        }),
    );
    let folder = tempfile::tempdir().unwrap();
    let mut flags = format!("--enable-lora --max-loras {ADAPTERS} --lora-modules");
    for index in 0..ADAPTERS {
        let path = folder.path().join(index.to_string());
        let targets = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
        write_adapter(&path, base.path(), index as u64, 16, &targets).unwrap();
        flags += &format!(" {index}={}", path.display());
    }
    let servers = ["", &flags].map(|flags| Server::on(&base, flags));
    let models =
        [vec![Value::Null; 16], Vec::from_iter((0..16).map(|at| (at % ADAPTERS).to_string().into()))];
    turns::compare("4 adapters, 16 clients", |kind| rate(&servers[kind], &models[kind]));
}

fn main() {
    turns::heading(["plain", "variant"]);
    let int4 = json!({ "quant_method": "gptq", "bits": 4, "group_size": 128, "sym": true });
    beside_qwen3("INT4, 0.6B", 1024, json!({ "quantization_config": int4 }));
    beside_qwen3("INT4, 1.7B", 2048, json!({ "quantization_config": int4 }));
    beside_qwen3(
        "4 experts of 16",
        1024,
        json!({
            "architectures": ["Qwen3MoeForCausalLM"], "num_experts": 16, "num_experts_per_tok": 4,
            "moe_intermediate_size": 768,
        }),
    );
    adapters();
}
