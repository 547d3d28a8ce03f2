//! Models of about 0.6B with dummy weights, through the real server: `cargo bench --bench sizes`.

#[expect(dead_code)]
#[path = "../tests/binary/harness.rs"]
mod harness;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use serde_json::{Value, json};

use self::harness::*;

const ROUNDS: usize = 3;
const OUTPUT: usize = 32;

fn models() -> [(&'static str, Value, &'static str); 3] {
    let common = json!({
        "torch_dtype": "bfloat16", "hidden_size": 1024, "max_position_embeddings": 8192, "tie_word_embeddings": true,
    });
    let qwen3 = json!({
        "architectures": ["Qwen3ForCausalLM"], "vocab_size": 151_936, "num_hidden_layers": 28,
        "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    });
    let hybrid = json!({
        "architectures": ["Qwen3_5ForCausalLM"], "vocab_size": 248_320, "num_hidden_layers": 24,
        "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    let [qwen3, hybrid] = [qwen3, hybrid].map(|own| merged(common.clone(), own));
    [("Qwen3-0.6B", qwen3.clone(), ""), ("the same in FP8", qwen3, "-q fp8"), ("Qwen3.5, 0.8B", hybrid, "")]
}

fn seconds(server: &Server, prompt: &[u32], output: usize) -> f64 {
    let began = Instant::now();
    server.complete(json!({ "prompt": prompt, "max_tokens": output }));
    began.elapsed().as_secs_f64()
}

/// Tokens a second of a new prompt, and then of output after it, for which all but its last token is cached.
fn rates(server: &Server, length: usize) -> [f64; 2] {
    let prompt = Vec::from_iter((0..=length).map(|_| fastrand::u32(..100_000)));
    [length as f64 / seconds(server, &prompt, 1), OUTPUT as f64 / seconds(server, &prompt, OUTPUT)]
}

fn beside_a_busy_thread<T>(measure: impl FnOnce() -> T) -> T {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                std::hint::spin_loop()
            }
        });
        let result = measure();
        done.store(true, Ordering::Relaxed);
        result
    })
}

fn main() {
    println!("Tokens a second of prefill and then of decoding, as the best of {ROUNDS} rounds");
    println!("{:16}{:>16}{:>16}{:>16}", "After", "256 tokens", "4,096 tokens", "256, core taken");
    for (name, config, flags) in models() {
        let folder = checkpoint();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let server = Server::on(&folder, &format!("--load-format dummy {flags}"));
        let round =
            || [rates(&server, 256), rates(&server, 4096), beside_a_busy_thread(|| rates(&server, 256))];
        let rounds = [(); ROUNDS].map(|()| round());
        let best = |at: usize| rounds.iter().map(|round| round.as_flattened()[at]).fold(0.0, f64::max);
        println!("{name:16}{}", String::from_iter((0..6).map(|at| format!("{:8.1}", best(at)))));
    }
}
