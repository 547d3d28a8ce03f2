//! TLS, CORS, Unix sockets, a root path and traces. Every peer is on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use rcgen::{CertifiedKey, generate_simple_self_signed};
use reqwest::blocking::Client;
use reqwest::{Certificate, Identity};
use serde_json::json;

use crate::harness::*;

#[test]
fn tls_is_served_and_a_client_s_certificate_is_checked_if_asked_for() {
    let folder = checkpoint();
    let [own, client, stranger] = ["own", "client", "stranger"].map(|name| {
        let CertifiedKey { cert, signing_key } = generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let both = (cert.pem() + &signing_key.serialize_pem()).replace('\n', "\r\n");
        std::fs::write(folder.path().join(name), &both).unwrap();
        (cert.pem(), both)
    });
    let answers = |flags: &str| {
        let server = Server::start(command(folder.path(), flags).current_dir(&folder));
        [None, Some(&client), Some(&stranger)].map(|identity| {
            let mut builder = Client::builder()
                .no_proxy()
                .tls_certs_only([Certificate::from_pem(own.0.as_bytes()).unwrap()]);
            if let Some((_, both)) = identity {
                builder = builder.identity(Identity::from_pem(both.as_bytes()).unwrap());
            }
            builder.build().unwrap().get(format!("https://{}/health", server.address)).send().is_ok()
        })
    };
    assert_eq!(answers("--ssl-certfile own"), [true; 3]);
    assert_eq!(
        answers("--ssl-certfile own --ssl-keyfile own --ssl-ca-certs client --ssl-cert-reqs 2"),
        [false, true, false]
    );
    assert_eq!(answers("--ssl-certfile own --ssl-ca-certs client --ssl-cert-reqs 1"), [true, true, false]);
    for (flags, phrase) in [
        ("--ssl-keyfile own", "need an --ssl-certfile"),
        ("--ssl-certfile own --ssl-keyfile client", "do not make a pair"),
        ("--ssl-certfile config.json --ssl-keyfile own", "no PEM certificate"),
        ("--ssl-certfile own --ssl-cert-reqs 2", "--ssl-ca-certs"),
    ] {
        let message = refusal(command(folder.path(), flags).current_dir(&folder));
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn a_connection_outlives_a_refusal_that_came_before_its_body() {
    let server = Server::tiny("--api-key key");
    let mut connection = TcpStream::connect(&server.address).unwrap();
    for (path, key, refusal) in
        [(CHAT, "wrong", "Unauthorized"), ("/absent", "key", "Not Found"), ("/version", "key", "Not Allowed")]
    {
        write!(
            connection,
            "POST {path} HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\ncontent-length: 2\r\n\r\n"
        )
        .unwrap();
        read_until(&mut connection, &format!("{refusal}\"}}"));
        connection.write_all(b"{}").unwrap();
    }
    connection.write_all(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n").unwrap();
    read_until(&mut connection, "200 OK");
}

#[test]
fn only_the_listed_origins_are_allowed_and_their_preflight_needs_no_key() {
    let allowed = |server: &Server, method, origin| {
        let reply =
            server.send(method, CHAT, &[("origin", origin), ("access-control-request-method", "POST")], b"");
        (
            reply.status().as_u16(),
            reply.headers().get("access-control-allow-origin").is_some_and(|value| value == origin),
        )
    };
    let listed = Server::tiny(r#"--api-key k --allowed-origins ["https://a.example/"]"#);
    assert_eq!(
        ["https://a.example", "https://b.example"].map(|origin| allowed(&listed, "OPTIONS", origin)),
        [(200, true), (200, false)]
    );
    assert_eq!(allowed(&listed, "POST", "https://a.example"), (401, true));
    assert_eq!(
        allowed(
            &Server::tiny(r#"--allowed-origins ["*"] --allow-credentials"#),
            "OPTIONS",
            "https://b.example"
        ),
        (200, true)
    );
    assert_eq!(allowed(&Server::tiny(""), "OPTIONS", "https://a.example"), (405, false));
}

#[test]
fn a_root_path_may_be_passed_on_or_stripped_and_the_key_guards_both() {
    let server = Server::tiny("--root-path llm/ --api-key k");
    let statuses = ["/health", "/llm/health?a=b", "/llm/v1/models", "/v1/models", "/llmhealth"]
        .map(|path| server.get(path).0);
    assert_eq!(statuses, [200, 200, 401, 401, 401]);
    assert!(server.get("/llm/openapi.json").1.contains(r#""servers":[{"url":"/llm"}]"#));
}

#[test]
fn a_unix_socket_is_taken_over_only_from_a_dead_server() {
    let folder = checkpoint();
    let file = folder.path().join("socket");
    let start = || {
        let mut command = command(folder.path(), "--uds");
        command.arg(&file);
        command
    };
    let first = Server::start(&mut start());
    assert!(refusal(&mut start()).contains("in use"));
    drop(first);
    let (mut second, mut reply) = (Server::start(&mut start()), String::new());
    let mut connection = UnixStream::connect(&file).unwrap();
    connection.write_all(b"GET /v1/models HTTP/1.0\r\n\r\n").unwrap();
    connection.read_to_string(&mut reply).unwrap();
    second.signal();
    assert!(
        reply.contains("max_model_len") && second.process.wait().unwrap().success() && !file.exists(),
        "{reply}"
    );
}

#[test]
fn a_request_s_span_joins_its_caller_s_trace_without_the_prompt() {
    let (collector, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), checkpoint());
    let mut command = command(
        folder.path(),
        &format!("--otlp-traces-endpoint http://{}/v1/traces", collector.local_addr().unwrap()),
    );
    command.env("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf").env("OTEL_BSP_SCHEDULE_DELAY", "10");
    let server = Server::start(command.env("NO_PROXY", "127.0.0.1"));
    // The trace's id is bytes that can be read as text.
    let parent = format!("00-{}-{}-01", "74".repeat(16), "73".repeat(8));
    let body = text(json!({ "prompt": "private", "request_id": "mine" })).to_string();
    server.send(
        "POST",
        TEXT,
        &[("content-type", "application/json"), ("traceparent", &parent)],
        body.as_bytes(),
    );

    let received = read_until(&mut collector.accept().unwrap().0, "gen_ai.latency.e2e");
    for phrase in [
        "POST /v1/traces",
        "llm_request",
        "cmpl-mine",
        "gen_ai.usage.prompt_tokens",
        &"t".repeat(16),
        &"s".repeat(8),
    ] {
        assert!(received.contains(phrase) && !received.contains("private"), "{phrase} in {received}");
    }
}
