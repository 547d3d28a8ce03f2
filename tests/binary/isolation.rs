//! One request must not take the memory, the batch or the steps that others need.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::harness::*;
use crate::images::{RED, data_url, seeing_checkpoint, showing};

const MIB: usize = 1 << 20;

fn charged(server: &Server) -> usize {
    let bytes = server.metric("sconce_request_memory_bytes", "");
    assert!(bytes >= 0.0, "more was released than charged: {bytes}");
    bytes as usize
}

fn assert_over_budget(server: &Server, path: &str, body: &Value, status: u16) {
    let reply = server.post(path, body);
    assert!(
        reply.0 == status && reply.1.to_string().contains("--request-memory-bytes"),
        "{:.300}",
        reply.1.to_string()
    );
}

#[test]
fn what_cannot_fit_is_refused_and_leaves_nothing_charged() {
    let server = Server::tiny("--request-memory-bytes 8M --max-logprobs 200");
    let grammar = json!({ "choice": ["a".repeat(50_000)] });
    for fields in [
        json!({ "user": "a".repeat(2 * MIB) }),
        json!({ "stop_token_ids": vec![1; 100_000] }),
        json!({ "prompt": "a".repeat(100_000), "truncate_prompt_tokens": 5 }),
        json!({ "n": 8000, "max_tokens": 1 }),
        json!({ "n": 100, "structured_outputs": grammar }),
        json!({ "logprobs": 200, "max_tokens": 400 }),
        json!({ "prompt": "a".repeat(400), "prompt_logprobs": 200 }),
        json!({ "prompt": "a".repeat(400), "echo": true, "logprobs": 1, "n": 50 }),
        // This one may end at once, so only its output shows that it is too large.
        json!({ "logprobs": 200, "max_tokens": 400, "ignore_eos": false, "allowed_token_ids": [97] }),
    ] {
        assert_over_budget(&server, TEXT, &text(fields), 413);
        eventually("it is released", || charged(&server) == 0);
    }
}

#[test]
fn a_stream_lets_go_of_what_it_has_sent() {
    let server = Server::in_dev_mode(checkpoint(), "--max-num-seqs 1");
    let stream = server.begin(&text(json!({ "logprobs": 20, "max_tokens": 400, "n": 200, "stream": true })));
    let mut chunks =
        BufReader::new(stream).lines().map_while(Result::ok).filter(|line| line.starts_with("data:"));
    // Their logprobs take several MiB.
    assert!(chunks.nth(2000).is_some());
    // Paused, the engine cannot outrun the reader.
    server.ok("/pause?mode=keep&clear_cache=false", &json!({}));
    std::thread::spawn(|| chunks.count());
    eventually("only the choices are charged", || (1..MIB).contains(&charged(&server)));
}

#[test]
fn unfinished_uploads_are_charged_and_leave_room_for_small_requests() {
    let server = Server::tiny("--request-memory-bytes 32M");
    let upload = |count: usize| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        write!(connection, "POST {TEXT} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", 9 * MIB).unwrap();
        connection.write_all(&vec![b' '; 2 * MIB]).unwrap();
        eventually("it is charged", || charged(&server) == count * 9 * MIB);
        connection
    };
    let uploads = [1, 2, 3].map(upload);
    assert_over_budget(&server, TEXT, &text(json!({ "user": "a".repeat(2 * MIB) })), 503);
    server.complete(json!({}));
    drop(uploads);
    eventually("they are released", || charged(&server) == 0);
    server.complete(json!({ "user": "a".repeat(2 * MIB) }));
}

#[test]
fn images_are_charged_while_they_wait() {
    let flags = "--request-memory-bytes 4M --mm-processor-kwargs.min_pixels 262144 --mm-processor-kwargs.max_pixels 262144";
    let folder = seeing_checkpoint(json!({}));
    let server = Server::in_dev_mode(&folder, flags);
    let body = showing(&[&data_url(RED)]);
    server.ok("/pause", &json!({}));
    std::thread::scope(|scope| {
        for count in 1..=2 {
            scope.spawn(|| server.ok(CHAT, &body));
            server.wait_until_queued(count);
        }
        let (held, status) = (charged(&server), server.post(CHAT, &body).0);
        server.ok("/resume", &json!({}));
        assert!(held > MIB && status == 503, "{held} bytes, {status}");
    });
    eventually("they are released", || charged(&server) == 0);
}

#[test]
fn background_responses_are_charged_and_never_forgotten_while_they_run() {
    let server = Server::in_dev_mode(checkpoint(), "--request-memory-bytes 16M");
    server.ok("/pause", &json!({}));
    let body = json!({ "input": "a", "max_output_tokens": 2, "background": true, "metadata": { "a": "a".repeat(MIB / 4) } });
    let replies = (0..100).map(|_| server.post(RESPONSES, &body)).take_while(|reply| reply.0 == 200);
    let paths =
        Vec::from_iter(replies.map(|reply| format!("{RESPONSES}/{}", reply.1["id"].as_str().unwrap())));
    assert!(
        (8..16).contains(&paths.len()) && paths.iter().all(|path| server.get(path).0 == 200),
        "{}",
        paths.len()
    );
    assert_over_budget(&server, RESPONSES, &body, 503);
    server.ok("/resume", &json!({}));
    eventually("only the store's part is held", || (MIB..=4 * MIB).contains(&charged(&server)));
}

#[test]
fn what_a_reply_would_repeat_or_search_has_a_limit() {
    let server = Server::tiny("");
    assert_refused(&server, TEXT, &text(json!({ "request_id": "a".repeat(513) })), "512 bytes");
    assert_refused(&server, TEXT, &text(json!({ "stop": "a".repeat(20_000) })), "16384 bytes");
}

#[test]
fn a_short_request_passes_one_with_many_choices() {
    let server = Server::tiny("--max-num-seqs 4");
    let _large = server.begin(&endless(false));
    server.wait_until_running();
    server.complete(json!({}));
    assert!(server.metric("vllm:num_requests_waiting", "") > 2000.0);
}

#[test]
fn one_abort_ends_a_beam_search_over_several_prompts() {
    let server = Server::in_dev_mode(checkpoint(), "");
    let body = text(
        json!({ "prompt": vec!["a"; 200], "use_beam_search": true, "n": 4, "max_tokens": 500, "request_id": "b" }),
    );
    for _ in 0..10 {
        let mut connection = server.begin(&body);
        server.wait_until_running();
        assert_eq!(server.ok("/abort_requests", &json!({ "request_ids": ["cmpl-b"] }))["aborted"], 1);
        assert!(
            read_until(&mut connection, "total_tokens").matches(r#""finish_reason":"abort""#).count() > 400
        );
        server.wait_until_idle();
    }
}
