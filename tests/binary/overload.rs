//! Too many requests, requests that are too large, and clients that stall.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::json;

use crate::harness::*;

#[test]
fn a_full_queue_refuses_with_a_time_to_retry_until_it_has_room() {
    for (flag, limit) in [("reqs", 100), ("tokens", 5)] {
        let (folder, flags) = (checkpoint(), format!("--max-num-queued-{flag} {limit}"));
        let server = Server::in_dev_mode(&folder, &flags);
        server.ok("/pause", &json!({}));
        let connection = server.begin(&endless(false));
        eventually("it waits", || server.metric("vllm:num_requests_waiting", "") > 100.0);
        for (path, kind) in [(TEXT, "Service Unavailable"), (MESSAGES, "overloaded_error")] {
            let reply = server.send("POST", path, &[("content-type", "application/json")], b"{}");
            assert!(reply.status() == 503 && reply.headers()["retry-after"] == "1", "{reply:?}");
            assert!(reply.body().contains(kind) && reply.body().contains(flag), "{reply:?}");
        }
        assert_eq!([server.get("/health").0, server.post("/tokenize", &text(json!({}))).0], [200; 2]);
        assert_eq!(server.metric("vllm:admission_rejections_total", flag), 2.0);
        drop(connection);
        server.ok("/resume", &json!({}));
        eventually("it has room", || server.post(TEXT, &text(json!({ "n": 200, "max_tokens": 1 }))).0 == 200);
    }
}

#[test]
fn too_many_messages_tools_or_tokens_are_refused() {
    let server = Server::tiny("");
    let tool = json!({ "function": { "name": "f" } });
    for (fields, phrase) in [
        (json!({ "messages": vec![json!({ "role": "user" }); 16_385] }), "16384 at most"),
        (json!({ "tools": vec![tool; 2049] }), "2048 at most"),
        (json!({ "messages": [{ "role": "user", "content": "a".repeat(3 << 20) }] }), "at least"),
    ] {
        assert_refused(&server, CHAT, &chat(fields), phrase);
    }
}

#[test]
fn a_client_that_stops_sending_or_reading_is_dropped() {
    let folder = checkpoint();
    let mut command = command(folder.path(), "--max-logprobs 300");
    let server =
        Server::start(command.env("SCONCE_CLIENT_TIMEOUT", "0.5").env("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "0.5"));
    let head = "POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: 9\r\n";
    for (sent, answer) in [
        ("", ""),
        (head, ""),
        (&format!("{head}\r\n{{"), "HTTP/1.1 408"),
        ("GET /health HTTP/1.1\r\n\r\n", "HTTP/1.1 200"),
    ] {
        let (mut connection, mut reply) = (TcpStream::connect(&server.address).unwrap(), String::new());
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.write_all(sent.as_bytes()).unwrap();
        connection.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with(answer), "{reply}");
    }
    // Large chunks soon fill the sockets' buffers.
    let _unread = server.begin(&merged(endless(true), json!({ "logprobs": 300 })));
    eventually("it is aborted", || server.metric("vllm:request_success_total", "abort") > 0.0);
    server.wait_until_idle();
}

#[test]
fn words_that_never_recur_do_not_fill_memory() {
    let server = Server::tiny("");
    let mut rng = fastrand::Rng::with_seed(1);
    let mut resident_after = |requests: usize| {
        for _ in 0..requests {
            let words = (0..25 * 250).map(|at| if at % 250 == 0 { ' ' } else { rng.lowercase() });
            server.ok("/tokenize", &json!({ "prompt": String::from_iter(words) }));
        }
        server.resident_mib()
    };
    // To remember them all would take 80 MiB.
    let (before, after) = (resident_after(100), resident_after(400));
    assert!(after < before + 30, "{before} MiB, then {after} MiB");
}

#[test]
fn a_short_soak() {
    println!("{}", crate::soak::soak(1500, 48));
}
