//! A plain stream's longest pause beside each of some costly requests: `cargo bench --bench isolation`.
//!
//! It should stay under 5 times the stream's usual step, or 100 ms if that is more.

#[expect(dead_code)]
#[path = "../tests/binary/harness.rs"]
mod harness;

use std::io::Read;
use std::time::{Duration, Instant};

use sconce_models::testing::with_tower;
use serde_json::{Value, json};

use self::harness::*;

/// How long the stream is watched, after which both clients hang up.
const WATCHED: Duration = Duration::from_secs(3);

fn costly() -> Vec<(&'static str, Value)> {
    let constrained = |outputs: Value| json!({ "max_tokens": 500, "structured_outputs": outputs });
    let words = Vec::from_iter((0..5000).map(|index| format!("{index} {}", "word ".repeat(38))));
    let patterns =
        Value::from_iter((0..100).map(|index| (format!("^key{index}_$"), json!({ "type": "integer" }))));
    let large_enum = constrained(json!({ "json": { "enum": words } }));
    vec![
        ("dictated text", constrained(json!({ "grammar": "start: /[xy]/ line{4000}\nline: /a{1000}/" }))),
        ("100 patterns", constrained(json!({ "json": { "type": "object", "patternProperties": patterns } }))),
        ("128 choices of a large enum", merged(large_enum, json!({ "n": 128 }))),
        ("4,000 choices", endless(false)),
        (
            "512 prompts",
            json!({ "prompt": Vec::from_iter((0..512).map(|index| index.to_string().repeat(100))) }),
        ),
        ("logprobs that are not read", merged(endless(true), json!({ "logprobs": 20 }))),
        ("a beam search", json!({ "use_beam_search": true, "n": 64, "max_tokens": 4000 })),
        ("a body of 30 MiB", json!({ "user": "a".repeat(30 << 20) })),
    ]
}

/// A tower as deep as a real one, and a request that has it encode 2,304 patches.
fn seeing() -> (tempfile::TempDir, Value) {
    let mut config = merged(with_tower(), json!({ "max_position_embeddings": 1 << 17 }));
    config["vision_config"]["depth"] = 27.into();
    let folder = checkpoint_with("Qwen3_5", config);
    let template =
        "{% for part in messages[0].content %}{{ '<|image_pad|>' if part.type == 'image' }}{% endfor %}";
    write_template(&folder, template);
    let url = format!("data:image/x-portable-pixmap,P5%20768%20768%20255%20{}", "a".repeat(768 * 768));
    let content = json!([{ "type": "image_url", "image_url": { "url": url } }]);
    (folder, chat(json!({ "messages": [{ "role": "user", "content": content }], "max_tokens": 1 })))
}

/// `send` returns what keeps its request alive.
fn watch<T: Send>(server: &Server, name: &str, send: impl FnOnce() -> T + Send) {
    let mut stream = server.begin(&text(json!({ "max_tokens": 130_000, "stream": true, "logprobs": 0 })));
    read_until(&mut stream, "data:");
    let (mut pauses, began) = (Vec::new(), Instant::now());
    std::thread::scope(|scope| {
        let connection = scope.spawn(send);
        while began.elapsed() < WATCHED {
            let before = Instant::now();
            assert!(stream.read(&mut [0; 1 << 16]).unwrap() > 0, "the stream has ended");
            pauses.push(before.elapsed());
        }
        drop(connection.join().unwrap());
    });
    drop(stream);
    server.wait_until_idle();
    pauses.sort();
    println!("{name:<30}{:>12.1?}{:>15.1?}", pauses[pauses.len() / 2], pauses[pauses.len() - 1]);
}

fn main() {
    let folder = checkpoint_with("Llama", json!({ "max_position_embeddings": 1 << 17 }));
    let server = Server::on(&folder, "");
    println!("{:<30}{:>12}{:>15}", "beside", "usual step", "longest pause");
    for (name, fields) in costly() {
        watch(&server, name, || server.begin(&text(fields)));
    }
    let (folder, request) = seeing();
    let server = Server::on(&folder, "--max-num-batched-tokens 128");
    watch(&server, "an image of 768 by 768", || server.ok(CHAT, &request));
}
