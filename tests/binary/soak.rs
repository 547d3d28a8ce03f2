//! Mixed requests from many clients, a third of them cancelled or malformed, on a cache that is too small for them.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use sconce_models::testing::with_tower;
use serde_json::{Value, json};

use crate::harness::*;

/// Sooner than the server asks, to keep its queue full.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// The limit on the server's resident memory, of which its requests may take half.
const MOST_MIB: i64 = 512;
const TEMPLATE: &str = "{% for message in messages %}{% for part in message.content %}\
    {{ '<|image_pad|>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}{{ tools | tojson if tools }}";

/// A hybrid model that sees, as small as will do.
fn checkpoint() -> tempfile::TempDir {
    let sizes = json!({
        "hidden_size": 32, "intermediate_size": 32, "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
        "num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    });
    let folder = checkpoint_with("Qwen3_5", merged(with_tower(), sizes));
    write_template(&folder, TEMPLATE);
    folder
}

/// Each image is a new one, so that the cache of images fills.
fn image(rng: &mut Rng) -> Value {
    let pixels: String = (0..12).map(|_| format!("%{:02x}", rng.u8(..))).collect();
    json!({ "type": "image_url", "image_url": { "url": format!("data:image/x-portable-pixmap,P6%202%202%20255%20{pixels}") } })
}

/// A request of a kind that costs more, and so comes less often.
fn costly(rng: &mut Rng, prompt: &str, tokens: usize) -> (&'static str, Value) {
    let messages = json!([{ "role": "user", "content": prompt }]);
    match rng.usize(..8) {
        0 => (TEXT, json!({ "prompt": prompt, "n": 64, "max_tokens": 2 })),
        1 | 2 => {
            let content = json!([image(rng), { "type": "text", "text": prompt }]);
            (CHAT, json!({ "messages": [{ "role": "user", "content": content }] }))
        }
        3 => {
            let schema =
                json!({ "type": "string", "pattern": "^(?!b)[a-z]+$", "maxLength": rng.usize(1..99) });
            (CHAT, json!({ "messages": messages, "structured_outputs": { "json": schema } }))
        }
        4 => {
            (TEXT, json!({ "prompt": prompt, "structured_outputs": { "grammar": "root ::= [a-c]+ \".\"" } }))
        }
        5 => (CHAT, json!({ "messages": messages, "logprobs": true, "top_logprobs": 20 })),
        _ => (RESPONSES, json!({ "input": prompt, "max_output_tokens": tokens, "background": true })),
    }
}

fn request(rng: &mut Rng) -> (&'static str, Value) {
    let words: String = (0..rng.usize(1..40)).map(|_| rng.char('a'..='c')).collect();
    let prompt = ["", "The same beginning, more than a page long. "][rng.usize(..2)].to_owned() + &words;
    let tokens = rng.usize(1..40);
    let messages = json!([{ "role": "user", "content": prompt }]);
    let common =
        json!({ "model": "soak", "max_tokens": tokens, "stream": rng.bool(), "temperature": rng.f32() });
    let (path, own) = match rng.usize(..9) {
        8 => costly(rng, &prompt, tokens),
        0 => (TEXT, json!({ "prompt": prompt, "n": 3, "stop": "a", "repetition_penalty": 1.2 })),
        1 => (TEXT, json!({ "prompt": [prompt, words], "echo": true, "logprobs": 2 })),
        2 => (CHAT, json!({ "messages": messages, "response_format": { "type": "json_object" } })),
        3 => (
            CHAT,
            json!({ "messages": messages, "tools": [{ "function": { "name": "f" } }], "tool_choice": "required" }),
        ),
        4 => (RESPONSES, json!({ "input": prompt, "max_output_tokens": tokens, "store": false })),
        5 => (MESSAGES, json!({ "messages": messages })),
        6 => (
            "/generative_scoring",
            json!({ "query": prompt, "items": ["a", "b"], "label_token_ids": [1, 2] }),
        ),
        _ => (CHAT, json!({ "messages": messages, "top_k": 9, "logprobs": true })),
    };
    (path, merged(common, own))
}

/// Sends one request, which may be malformed or cut short. Returns its status, or "cancelled".
fn exchange(address: &str, rng: &mut Rng) -> String {
    let ((path, body), fate) = (request(rng), rng.usize(..18));
    let body = match fate {
        0 => body.to_string()[1..].into(),
        1 => merged(body, json!({ "model": 5 })).to_string(),
        2 => json!({ "prompt": "a".repeat(5000), "messages": [], "input": 1 }).to_string(),
        _ => body.to_string(),
    };
    let head =
        format!("POST {path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-type: application/json");
    let bytes = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).into_bytes();
    let mut connection = TcpStream::connect(address).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    connection.write_all(&bytes[..if fate == 3 { rng.usize(..bytes.len()) } else { bytes.len() }]).unwrap();
    match fate {
        3 => {}
        4 => std::thread::sleep(Duration::from_millis(rng.u64(..20))),
        5 => connection.read_exact(&mut [0]).unwrap(),
        _ => {
            let mut reply = String::new();
            connection.read_to_string(&mut reply).unwrap();
            let status = &reply[9..12];
            let is_full =
                ["The queue is full", "Other requests hold"].iter().any(|phrase| reply.contains(phrase));
            let expected = if is_full {
                "503"
            } else if fate < 3 {
                "400"
            } else {
                "200"
            };
            let failed_later = status == "200"
                && (reply.contains(r#""error":{"#)
                    || reply.contains("chunked") && !reply.ends_with("0\r\n\r\n"));
            assert!(status == expected && !failed_later, "{path} {body} gave {reply}");
            return status.into();
        }
    }
    "cancelled".into()
}

/// Panics if anything is amiss, and returns its figures.
pub fn soak(requests: usize, clients: usize) -> String {
    let flags = format!(
        "--served-model-name soak --num-gpu-blocks-override 48 --max-num-queued-reqs {clients} --tool-call-parser hermes \
         --enable-server-load-tracking --disable-uvicorn-access-log --request-memory-bytes {}M \
         --mm-processor-cache-gb 0.001 --mm-processor-kwargs {{\"min_pixels\":4096,\"max_pixels\":4096}}",
        MOST_MIB / 2
    );
    let folder = checkpoint();
    let (server, began) = (Server::on(&folder, &flags), Instant::now());
    let (next, outcomes) = (AtomicUsize::new(0), Mutex::new(BTreeMap::<String, usize>::new()));
    let (mut memory, mut slowest_probe) = ([0; 2], Duration::ZERO);
    std::thread::scope(|scope| {
        let client = || {
            while let Some(index) =
                Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&index| index < requests)
            {
                loop {
                    let outcome = exchange(&server.address, &mut Rng::with_seed(index as u64));
                    *outcomes.lock().unwrap().entry(outcome.clone()).or_default() += 1;
                    if outcome != "503" {
                        break;
                    }
                    std::thread::sleep(RETRY_AFTER);
                }
            }
        };
        let threads = Vec::from_iter((0..clients).map(|_| scope.spawn(client)));
        while !threads.iter().all(|thread| thread.is_finished()) {
            for path in ["/health", "/metrics"] {
                let asked = Instant::now();
                assert_eq!(server.get(path).0, 200);
                slowest_probe = slowest_probe.max(asked.elapsed());
            }
            let peak = &mut memory[usize::from(next.load(Ordering::Relaxed) > requests / 2)];
            *peak = server.resident_mib().max(*peak);
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    server.wait_until_idle();
    eventually("no load", || server.get("/load").1 == r#"{"server_load":0}"#);
    let (outcomes, preemptions) =
        (outcomes.into_inner().unwrap(), server.metric("vllm:num_preemptions_total", ""));
    let figures = format!(
        "{requests} requests from {clients} clients in {:.0?}: {outcomes:?}, {preemptions} preemptions. Peak memory was {} MiB in \
         the first half and {} MiB in the second, and the slowest probe took {slowest_probe:.0?}",
        began.elapsed(),
        memory[0],
        memory[1]
    );
    assert!(
        outcomes["200"] > requests / 2
            && preemptions > 0.0
            && memory[1] <= MOST_MIB.min(memory[0] + memory[0] / 4),
        "{figures}"
    );
    figures
}
