//! Decoding with `ngram` drafts beside plain decoding, through two real servers:
//! `cargo bench --bench drafts [-- MODEL [FLAGS]]`.
//!
//! The servers take turns with the same requests, whose prompts are in the prefix cache.

#[expect(dead_code)]
#[path = "../tests/binary/harness.rs"]
mod harness;
mod turns;

use std::time::Instant;

use serde_json::{Value, json};

use self::harness::*;

const NGRAM: &str = "--spec-method ngram --spec-tokens 8 -sc.prompt_lookup_max 3";
const PASSAGE: &str = "The ferry left the harbour at six, an hour late, because a lorry had stalled on the ramp. Most \
    passengers went below to sleep, but a few stayed on deck to watch the lighthouse pass. By noon, the wind had \
    turned to the north, and the captain chose the longer route between the islands. Nobody complained, since the \
    cook had made fish soup, and the seals were out on the rocks.";
const TOPICS: [&str; 4] =
    ["a lighthouse keeper", "how bread is made", "the planet Mars", "why leaves change colour"];

/// Output tokens a second, for these requests at once.
fn rate(server: &Server, requests: &[Value]) -> f64 {
    let began = Instant::now();
    let tokens: f64 = std::thread::scope(|scope| {
        let ask = |request| {
            scope.spawn(move || server.ok(CHAT, request)["usage"]["completion_tokens"].as_f64().unwrap())
        };
        requests.iter().map(ask).collect::<Vec<_>>().into_iter().map(|client| client.join().unwrap()).sum()
    });
    tokens / began.elapsed().as_secs_f64()
}

fn main() {
    let servers = ["", NGRAM].map(|flags| Server::start(&mut turns::served(flags)));
    let ask = |text: String, temperature: f32, seed: usize| {
        chat(
            json!({ "messages": [{ "role": "user", "content": text }], "max_tokens": 80, "temperature": temperature, "seed": seed }),
        )
    };
    let copying = ask(format!("Repeat this text word for word.\n\n{PASSAGE}"), 0.0, 0);
    let reply = servers[1].ok(CHAT, &copying)["choices"][0]["message"]["content"].take();
    assert!(reply.as_str().unwrap().contains(&PASSAGE[..200]), "the model does not copy: {reply}");

    let writing =
        Vec::from_iter((0..16).map(|seed| ask(format!("Write about {}.", TOPICS[seed % 4]), 0.8, seed)));
    turns::heading(["plain", "ngram"]);
    for (label, requests) in
        [("copying", &[copying][..]), ("writing", &writing[..1]), ("writing, 16 clients", &writing)]
    {
        turns::compare(label, |kind| rate(&servers[kind], requests));
    }
}
