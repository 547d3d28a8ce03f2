//! What an operator relies on: aborts, limits on memory, keys, metrics, logs and signals.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn hanging_up_aborts_and_frees_everything() {
    let server = Server::tiny("--enable-server-load-tracking --max-num-seqs 4");
    for (stream, aborts_before) in [(true, 0.0), (false, 1.0)] {
        let connection = server.begin(&endless(stream));
        server.wait_until_running();
        assert_eq!(server.get("/load").1, r#"{"server_load":1}"#);
        drop(connection);
        eventually("it is counted", || server.metric("vllm:request_params_n_count", "") > aborts_before);
        server.wait_until_idle();
        eventually("no load", || server.get("/load").1 == r#"{"server_load":0}"#);
    }
    assert_eq!(server.metric("vllm:request_success_total", ""), 8000.0);
    assert!(server.metric("vllm:request_success_total", "\"abort\"") > 4000.0);
}

#[test]
fn a_lower_priority_number_overtakes_a_client_that_reads_nothing() {
    let server = Server::tiny("--scheduling-policy priority --max-num-seqs 1");
    let _stalled = server.begin(&endless(true));
    eventually("it runs", || server.metric("vllm:num_requests_waiting", "") > 0.0);
    server.complete(json!({ "priority": -1 }));
    let headers = [("content-type", "application/json"), ("x-vllm-priority", "-1")];
    assert_eq!(server.send("POST", TEXT, &headers, text(json!({})).to_string().as_bytes()).status(), 200);
    assert!(server.metric("vllm:num_requests_waiting", "") > 0.0);
}

#[test]
fn a_tight_cache_preempts_and_changes_no_reply() {
    let body = text(json!({ "prompt": ["a", "b", "c"], "max_tokens": 100, "logprobs": 1 }));
    let tight = Server::tiny("--num-gpu-blocks-override 8 --max-model-len auto");
    assert_eq!(tight.ok(TEXT, &body)["choices"], Server::tiny("").ok(TEXT, &body)["choices"]);
    assert!(tight.metric("vllm:num_preemptions_total", "") > 0.0);
    assert!(tight.get("/v1/models").1.contains(r#""max_model_len":128"#));
}

#[cfg(target_os = "linux")]
#[test]
fn the_cache_takes_memory_only_as_it_is_used() {
    let server = Server::tiny("--kv-cache-memory-bytes 8G");
    server.complete(json!({}));
    let resident = server.metric("process_resident_memory_bytes", "");
    assert!(resident < 200e6, "{resident}");
}

#[test]
fn keys_guard_all_but_the_probes_and_the_docs() {
    let from_environment = Server::start(command(checkpoint().path(), "").env("VLLM_API_KEY", "second"));
    for server in [Server::tiny("--api-key first second"), from_environment] {
        let status = |key| server.send("GET", "/v1/models", &[("authorization", key)], b"").status().as_u16();
        assert_eq!(
            ["Bearer second", "bearer second", "Bearer secon", "second"].map(status),
            [200, 200, 401, 401]
        );
        assert_eq!(server.post(TEXT, &text(json!({}))), (401, json!({ "error": "Unauthorized" })));
        assert_eq!(server.send("GET", "/load", &[("x-api-key", "second")], b"").status(), 200);
        assert_eq!(server.post(MESSAGES, &json!({})).1["error"]["type"], "authentication_error");
        let document: Value = server.get("/openapi.json").1.parse().unwrap();
        let mut open = Vec::from_iter(
            document["paths"]
                .as_object()
                .unwrap()
                .keys()
                .filter(|path| server.post_bytes(&path.replace("{id}", "a"), b"").0 != 401),
        );
        open.sort();
        assert_eq!(open, ["/health", "/metrics", "/ping", "/version"]);
        assert_eq!(["/health", "/docs", "/redoc"].map(|path| server.get(path).0), [200; 3]);
    }
}

#[test]
fn what_users_write_stays_text_in_logs_and_labels() {
    let folder = checkpoint();
    let mut command =
        command(folder.path(), "--enable-log-requests --enable-log-outputs --enable-request-id-headers");
    let server =
        Server::start(command.args(["--served-model-name", "a\"b\\"]).env("VLLM_LOG_STATS_INTERVAL", "0.02"));
    server.complete(json!({ "request_id": "x\nERROR", "logit_bias": { "10": 100 }, "max_tokens": 2 }));
    assert!(server.logged("Received request").contains(r#""cmpl-x\nERROR""#));
    assert!(server.logged("Generated response").contains(r#"output "\n\n""#));
    assert_eq!(server.metric("vllm:generation_tokens_total", r#"model_name="a\"b\\""#), 2.0);

    assert_eq!(
        server.send("GET", "/odd", &[("x-request-id", "mine")], b"").headers()["x-request-id"],
        "mine"
    );
    assert_eq!(server.metric("http_requests_total", r#"handler="none",method="GET",status="4xx""#), 1.0);
    assert!(server.get("/metrics").1.contains("# TYPE http_request_size_bytes summary"));
    server.complete(json!({}));
    server.logged("Running: 0 reqs, Waiting: 0 reqs, CPU KV cache usage: 0.0%, Prefix cache hit rate: 0.0%");
}

#[test]
fn the_openapi_document_is_whole_and_its_routes_exist() {
    let server = Server::tiny("--served-model-name org/name --enable-scale-out");
    let source = server.get("/openapi.json").1;
    let document: Value = serde_json::from_str(&source).unwrap();
    for reference in source.split("\"$ref\":\"#").skip(1).map(|rest| rest.split('"').next().unwrap()) {
        assert!(document.pointer(reference).is_some(), "{reference}");
    }
    for (path, item) in document["paths"].as_object().unwrap() {
        for (method, operation) in item.as_object().unwrap() {
            assert!(
                operation["responses"]
                    .as_object()
                    .unwrap()
                    .values()
                    .all(|response| response["description"].is_string())
            );
            let status =
                server.send(&method.to_uppercase(), &path.replace("{id}", "org/name"), &[], b"").status();
            let stored = path.starts_with("/v1/responses/{id}") && status == 404;
            assert!(stored || [200, 400].contains(&status.as_u16()), "{method} {path}: {status}");
        }
    }
    assert!(source.contains("logprob_token_ids") && source.contains("stop_reason"));
}

#[test]
fn sigterm_lets_requests_finish_and_turns_others_away() {
    let folder = checkpoint();
    let mut server = Server::in_dev_mode(&folder, "");
    server.ok("/pause", &json!({}));
    let mut connections = [false, true].map(|stream| server.begin(&text(json!({ "stream": stream }))));
    server.wait_until_queued(2);
    server.signal();
    assert!(server.logged("Shutting down").contains("25s"));
    assert_eq!([server.get("/health").0, server.post(TEXT, &text(json!({}))).0], [503; 2]);
    server.ok("/resume", &json!({}));
    connections.iter_mut().for_each(|connection| _ = read_until(connection, r#""finish_reason":"length""#));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn what_outlasts_the_shutdown_timeout_is_aborted() {
    let folder = checkpoint();
    let mut server = Server::in_dev_mode(&folder, "--shutdown-timeout 0");
    server.ok("/pause", &json!({}));
    let mut connection = server.begin(&text(json!({ "stream": true })));
    server.wait_until_queued(1);
    server.signal();
    assert!(read_until(&mut connection, "[DONE]").contains(r#""finish_reason":"abort""#));
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_second_signal_stops_a_drain() {
    let mut server = Server::tiny("--shutdown-timeout 100000");
    let mut connection = server.begin(&endless(false));
    server.wait_until_running();
    server.signal();
    server.logged("Shutting down");
    assert!(server.get("/health").0 == 503 && server.process.try_wait().unwrap().is_none());
    server.signal();
    assert!(server.process.wait().unwrap().success() && connection.read_exact(&mut [0]).is_err());
}

#[test]
fn an_empty_key_or_host_stops_the_start() {
    let folder = checkpoint();
    let (config, serve) = (folder.path().join("flags.yaml"), || command(folder.path(), ""));
    for flags in [&["--api-key", ""][..], &["--api-key", "a", " "], &["--allowed-media-domains", ""]] {
        let message = refusal(serve().args(flags));
        assert!(message.contains(flags[0]) && message.contains("empty"), "{message}");
    }
    for value in ["", "\"\"", "[]", "[\"\"]"] {
        std::fs::write(&config, format!("api-key: {value}")).unwrap();
        assert!(refusal(serve().arg("--config").arg(&config)).contains("api-key"), "{value}");
    }
    for value in ["", "\n"] {
        assert!(refusal(serve().env("VLLM_API_KEY", value)).contains("VLLM_API_KEY: it is empty"));
    }
    assert_eq!(
        Server::start(serve().args(["--api-key", "a"]).env("VLLM_API_KEY", "")).get("/v1/models").0,
        401
    );
}

#[test]
fn clients_abort_by_id_only_with_the_operator_s_leave() {
    for (flags, status) in [("", 403), ("--enable-scale-out", 200)] {
        let server = Server::tiny(flags);
        let mut connection = server.begin(&merged(endless(false), json!({ "request_id": "1" })));
        server.wait_until_running();
        assert_eq!(
            server.post_bytes("/inference/v1/abort_requests", br#"{"request_ids":["cmpl-1"]}"#).0,
            status
        );
        match status {
            200 => _ = read_until(&mut connection, r#""finish_reason":"abort""#),
            _ => assert_eq!(server.metric("vllm:request_success_total", "abort"), 0.0),
        }
    }
}

#[test]
fn the_log_says_why_a_request_was_refused_without_its_text() {
    let server = Server::tiny("--disable-uvicorn-access-log --api-key key");
    let private = format!("private \" {}", "private ".repeat(300));
    for (path, key, body, reason) in [
        (
            TEXT,
            "key",
            text(json!({ "prompt": "private", "frequency_penalty": 9 })),
            "frequency_penalty must be",
        ),
        (
            CHAT,
            "key",
            json!({ "messages": private }),
            "body.messages: invalid type: string …, expected a sequence",
        ),
        (MESSAGES, "key", json!({}), "body.max_tokens"),
        (TEXT, "key", text(json!({ "model": "a\nERROR" })), r"`a\nERROR` does not exist"),
        (TEXT, "private", json!({}), "Its key is none of --api-key"),
        ("/v1/other", "key", json!({}), "no such route"),
        ("/health", "key", json!({}), "another method"),
    ] {
        let headers = [("content-type", "application/json"), ("x-api-key", key)];
        server.send("POST", path, &headers, body.to_string().as_bytes());
        let line = server.logged(&format!("POST {path} "));
        assert!(line.contains(reason) && !line.contains("private"), "{line}");
    }
    let mut connection = std::net::TcpStream::connect(&server.address).unwrap();
    connection.write_all(b"GET /health HTTP/1.1\r\nno header\r\n\r\n").unwrap();
    assert!(server.logged("no HTTP/1.1 request").contains("header"));
}

#[test]
fn logits_that_are_not_finite_fail_their_request_alone() {
    let folder = checkpoint();
    let expected = Server::on(&folder, "").complete(json!({}));
    // The embedding of token 1 becomes NaN.
    let path = folder.path().join("shard-0.safetensors");
    let mut shard = std::fs::read(&path).unwrap();
    let data = 8 + usize::from_le_bytes(shard[..8].try_into().unwrap());
    let header: Value = serde_json::from_slice(&shard[8..data]).unwrap();
    let table = data + header["model.embed_tokens.weight"]["data_offsets"][0].as_u64().unwrap() as usize;
    shard[table + 192..][..192].fill(0xff);
    std::fs::write(path, shard).unwrap();

    let server = Server::on(&folder, "");
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(server.complete(json!({})), expected));
            scope.spawn(|| {
                let (status, reply) = server.post(TEXT, &text(json!({ "prompt": [5, 1, 5] })));
                assert!(status == 500 && reply.to_string().contains("not finite"), "{reply}");
            });
        }
    });
    let events = server.named_events(RESPONSES, &json!({ "input": "\u{1}" }));
    assert_eq!(events[events.len() - 1]["response"]["status"], "failed");
    assert_eq!((server.get("/health").0, server.metric("vllm:request_success_total", "error")), (200, 9.0));
}

#[test]
fn json_logs_are_objects_without_keys_or_prompts() {
    let server = Server::tiny("--log-format json --api-key hidden --enable-log-requests");
    let (headers, body) = (
        [("content-type", "application/json"), ("x-api-key", "hidden")],
        text(json!({ "prompt": "private" })),
    );
    server.send("POST", &format!("{TEXT}?key=hidden"), &headers, body.to_string().as_bytes());
    let log =
        format!("{}{}\n{}", server.start_log, server.logged("Received request"), server.logged("200 OK"));
    for line in log.lines().map(|line| line.parse::<Value>().unwrap()) {
        assert!(["timestamp", "level", "message"].iter().all(|key| line[key].is_string()), "{line}");
    }
    assert!(!log.contains("hidden") && !log.contains("private"), "{log}");
}
