//! Downloads, against a stand-in for the hub on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::json;
use tempfile::TempDir;

use crate::harness::*;

/// One gated repository, `org/model`, whose branch `main` is at `commit`.
struct State {
    files: TempDir,
    commit: String,
    down: bool,
    requests: Vec<String>,
}

struct Hub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    home: TempDir,
}

impl Hub {
    fn start() -> Self {
        let state = Arc::new(Mutex::new(State {
            files: checkpoint(),
            commit: "a".repeat(40),
            down: false,
            requests: Vec::new(),
        }));
        let (listener, served) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|connection| served.lock().unwrap().answer(connection))
        });
        Self { state, endpoint, home: tempfile::tempdir().unwrap() }
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = command("org/model", flags);
        command
            .env_clear()
            .envs(std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH"))
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", self.home.path());
        command
    }

    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }
}

impl State {
    fn answer(&mut self, mut connection: TcpStream) {
        let head: Vec<String> = BufReader::new(&connection)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let Some((method, rest)) = head.first().and_then(|line| line.split_once(" /org/model/resolve/"))
        else {
            return;
        };
        let (revision, name) = rest.trim_end_matches(" HTTP/1.1").split_once('/').unwrap();
        self.requests.push(format!("{method} {name}"));
        let (status, body) = match std::fs::read(self.files.path().join(name)) {
            _ if self.down => (503, Vec::new()),
            _ if !head.iter().any(|line| line.ends_with("Bearer secret")) => (401, Vec::new()),
            Ok(body) if revision == "main" || revision == self.commit => (200, body),
            _ => (404, Vec::new()),
        };
        let commit = if revision == "main" || revision == self.commit {
            format!("x-repo-commit: {}\r\n", self.commit)
        } else {
            String::new()
        };
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status} -\r\n{commit}etag: \"{name}{length}\"\r\ncontent-length: {length}\r\nconnection: close\r\n\r\n"
        );
        let _ = connection.write_all(&[head.as_bytes(), if method == "GET" { &body } else { &[] }].concat());
    }
}

#[test]
fn a_gated_missing_or_uncached_model_says_what_to_do() {
    let hub = Hub::start();
    assert!(refusal(&mut hub.command("")).contains("gated, private or does not exist"));
    assert!(refusal(&mut hub.command("--hf-token secret --revision v9")).contains("revision v9"));
    assert!(refusal(hub.command("").env("HF_HUB_OFFLINE", "1")).contains("Unset HF_HUB_OFFLINE"));
    hub.requests();
    assert!(refusal(&mut hub.command("--hf-token secret --kv-cache-memory-bytes 1K")).contains("KV cache"));
    assert_eq!(hub.requests(), ["HEAD config.json", "GET config.json", "HEAD hf_quant_config.json"]);
}

#[test]
fn a_model_is_downloaded_once_follows_its_branch_and_starts_without_the_hub() {
    let hub = Hub::start();
    std::fs::write(hub.state.lock().unwrap().files.path().join("pytorch_model.bin"), "unneeded").unwrap();
    let start = |command: &mut Command| {
        drop(Server::start(command.env("HF_TOKEN", "secret")));
        hub.requests()
    };
    assert_eq!(start(&mut hub.command("")).iter().filter(|request| request.starts_with("GET")).count(), 6);
    assert!(
        hub.home
            .path()
            .join(format!("hub/models--org--model/snapshots/{}/shard-1.safetensors", "a".repeat(40)))
            .exists()
    );
    assert_eq!(start(&mut hub.command("")), ["HEAD config.json"]);
    assert_eq!(start(&mut hub.command(&format!("--revision {}", "a".repeat(40)))), [""; 0]);
    assert_eq!(start(hub.command("").env("HF_HUB_OFFLINE", "1")), [""; 0]);

    let mut state = hub.state.lock().unwrap();
    std::fs::write(state.files.path().join("chat_template.jinja"), "New").unwrap();
    state.commit = "b".repeat(40);
    drop(state);
    assert!(start(&mut hub.command("")).contains(&"GET chat_template.jinja".into()));

    // What serves is the new commit, and not the cached one that was read while the hub was asked.
    let mut state = hub.state.lock().unwrap();
    std::fs::write(state.files.path().join("chat_template.jinja"), "Newer").unwrap();
    state.commit = "c".repeat(40);
    drop(state);
    let template_tokens = || {
        let server = Server::start(hub.command("").env("HF_TOKEN", "secret"));
        server.ok("/tokenize", &json!({ "messages": [{ "role": "user", "content": "a" }] }))["count"].take()
    };
    assert_eq!(template_tokens(), 5);
    // So does a file that the cache lacks.
    let snapshot = hub.home.path().join("hub/models--org--model/snapshots").join("c".repeat(40));
    std::fs::remove_file(snapshot.join("chat_template.jinja")).unwrap();
    assert_eq!(template_tokens(), 5);

    hub.requests();
    hub.state.lock().unwrap().down = true;
    assert!(start(&mut hub.command("")).iter().all(|request| request == "HEAD config.json"));
}
