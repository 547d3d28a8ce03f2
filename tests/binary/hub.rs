//! Downloads, against a stand-in for the hub on loopback.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::*;

const WEIGHTS: &str = "shard-1.safetensors";

/// What becomes of a download.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// An error page with this status.
    Page(u16),
    /// The right length, and a wrong byte.
    Damaged,
    /// Half of it, and then the connection closes.
    Cut,
    /// Half of it, and then nothing.
    Stalled,
    /// All of it, whatever range is asked for.
    Whole,
}

/// One gated repository, `org/model`, whose branch `main` is at `commit`. Weights are stored on another host.
struct State {
    files: TempDir,
    commit: String,
    down: bool,
    /// The requests so far, each with the first byte of its range if it has one.
    requests: Vec<String>,
    /// For each file, the faults of its next downloads, in reverse order.
    faults: HashMap<&'static str, Vec<Fault>>,
    storage: String,
}

struct Hub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    home: TempDir,
}

impl Hub {
    fn start() -> Self {
        let listeners = [0; 2].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let (files, commit, requests, faults) = (checkpoint(), "a".repeat(40), Vec::new(), HashMap::new());
        let state = Arc::new(Mutex::new(State { files, commit, down: false, requests, faults, storage }));
        for (listener, state) in listeners.map(|listener| (listener, state.clone())) {
            std::thread::spawn(move || {
                for connection in listener.incoming().flatten() {
                    let state = state.clone();
                    std::thread::spawn(move || converse(connection, &state));
                }
            });
        }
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

    fn with_token(&self, flags: &str) -> Command {
        self.command(&format!("--hf-token secret {flags}"))
    }

    /// Returns the requests since the last call, and forgets them.
    fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    fn fail(&self, name: &'static str, faults: &[Fault]) {
        self.state.lock().unwrap().faults.insert(name, faults.iter().rev().copied().collect());
    }

    fn file(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.state.lock().unwrap().files.path().join(name)).unwrap()
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--org--model").join(path)
    }

    fn cached_weights(&self) -> Option<Vec<u8>> {
        std::fs::read(self.cached(&format!("snapshots/{}/{WEIGHTS}", "a".repeat(40)))).ok()
    }
}

fn etag(file: &[u8]) -> String {
    digest(&SHA256, file).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Every file and folder under it, with what the files hold.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| contents(&path).into_iter().chain([(path.clone(), std::fs::read(path).ok())]))
        .collect()
}

fn converse(mut connection: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some((reply, fault)) = state.lock().unwrap().answer(&head) else { return };
    if connection.write_all(&reply).is_ok() && fault == Some(Fault::Stalled) {
        let _until_the_client_leaves = connection.read(&mut [0]);
    }
}

impl State {
    fn answer(&mut self, head: &[String]) -> Option<(Vec<u8>, Option<Fault>)> {
        let (method, path) = head.first()?.trim_end_matches(" HTTP/1.1").split_once(' ')?;
        let is_stored = path.starts_with("/stored/");
        let (revision, name) =
            path.trim_start_matches("/stored").strip_prefix("/org/model/resolve/")?.split_once('/')?;
        let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
        self.requests.extend(
            (!is_stored).then(|| format!("{method} {name} {}", range.unwrap_or_default()).trim().into()),
        );

        let is_known = revision == "main" || revision == self.commit;
        let mut fields = if is_known { format!("x-repo-commit: {}\r\n", self.commit) } else { String::new() };
        let (mut status, mut body) = match std::fs::read(self.files.path().join(name)) {
            _ if self.down => (503, Vec::new()),
            // The other host must not get the token.
            _ if head.iter().any(|line| line.ends_with("Bearer secret")) == is_stored => (401, Vec::new()),
            Ok(body) if is_known => (200, body),
            _ => (404, Vec::new()),
        };
        if status == 200 && name.ends_with(".safetensors") && !is_stored {
            let (etag, size, storage) = (etag(&body), body.len(), &self.storage);
            fields += &format!(
                "x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\nlocation: {storage}/stored{path}\r\n"
            );
            (status, body) = (302, Vec::new());
        }
        fields += &format!("etag: \"{}\"\r\n", etag(&body));
        let fault = self.faults.get_mut(name).filter(|_| method == "GET" && status == 200).and_then(Vec::pop);
        if let Some(first) = range.filter(|_| status == 200 && fault != Some(Fault::Whole)) {
            fields += &format!("content-range: bytes {first}-{}/{}\r\n", body.len() - 1, body.len());
            (status, body) = (206, body.split_off(first.parse().unwrap()));
        }
        match fault {
            Some(Fault::Page(page)) => (status, body) = (page, b"<html>Try again later</html>".to_vec()),
            Some(Fault::Damaged) => *body.last_mut()? ^= 1,
            _ => {}
        }
        let length = body.len();
        let sent = match fault {
            _ if method == "HEAD" => 0,
            Some(Fault::Cut | Fault::Stalled) => length / 2,
            _ => length,
        };
        let head =
            format!("HTTP/1.1 {status} -\r\n{fields}content-length: {length}\r\nconnection: close\r\n\r\n");
        Some(([head.as_bytes(), &body[..sent]].concat(), fault))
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
    assert_eq!(
        hub.requests(),
        ["HEAD config.json", "GET config.json", "HEAD hf_quant_config.json", "HEAD modules.json"]
    );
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
    // A file that the cache lacks is downloaded again.
    let snapshot = hub.home.path().join("hub/models--org--model/snapshots").join("c".repeat(40));
    std::fs::remove_file(snapshot.join("chat_template.jinja")).unwrap();
    assert_eq!(template_tokens(), 5);

    hub.requests();
    hub.state.lock().unwrap().down = true;
    assert!(start(&mut hub.command("")).iter().all(|request| request == "HEAD config.json"));
}

#[test]
fn what_is_not_the_file_never_gets_its_name() {
    for (fault, phrase) in [
        (Fault::Page(503), "503"),
        (Fault::Page(403), "403"),
        (Fault::Page(404), "has no shard-1"),
        (Fault::Page(200), "bytes that are due"),
        (Fault::Damaged, "hash"),
    ] {
        let hub = Hub::start();
        hub.fail(WEIGHTS, &[fault; 20]);
        let message = refusal(&mut hub.with_token(""));
        assert!(message.contains(phrase) && hub.cached_weights().is_none(), "{fault:?}: {message}");
        let etag = etag(&hub.file(WEIGHTS));
        assert!(!contents(&hub.cached("blobs")).keys().any(|path| path.to_string_lossy().contains(&etag)));
        hub.fail(WEIGHTS, &[]);
        Server::start(&mut hub.with_token(""));
        assert_eq!(hub.cached_weights(), Some(hub.file(WEIGHTS)));
    }
}

#[test]
fn a_download_that_fails_goes_on_where_it_ended() {
    let half = Hub::start().file(WEIGHTS).len() / 2;
    for (faults, starts) in [
        (&[Fault::Cut][..], vec![0, half]),
        (&[Fault::Stalled], vec![0, half]),
        (&[Fault::Cut, Fault::Page(429), Fault::Whole], vec![0, half, half]),
        (&[Fault::Cut, Fault::Damaged], vec![0, half, 0]),
    ] {
        let hub = Hub::start();
        hub.fail(WEIGHTS, faults);
        Server::start(
            hub.with_token("")
                .env("HF_HUB_DOWNLOAD_TIMEOUT", if faults == [Fault::Stalled] { "5" } else { "300" }),
        );
        let start = |request: &String| {
            Some(request.strip_prefix(&format!("GET {WEIGHTS}"))?.trim().parse().unwrap_or(0))
        };
        assert_eq!(Vec::<usize>::from_iter(hub.requests().iter().filter_map(start)), starts, "{faults:?}");
        assert_eq!(hub.cached_weights(), Some(hub.file(WEIGHTS)));
    }
}

#[test]
fn another_program_s_download_is_waited_for_and_used() {
    let hub = Hub::start();
    let (file, locks) = (hub.file(WEIGHTS), hub.home.path().join("hub/.locks/models--org--model"));
    std::fs::create_dir_all(&locks).unwrap();
    let lock = std::fs::File::create(locks.join(format!("{}.lock", etag(&file)))).unwrap();
    lock.lock().unwrap();
    let mut process = hub.with_token("").stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(process.stdout.take().unwrap()).lines().map_while(Result::ok);
    let waited = lines
        .any(|line| line.contains("Waiting for another download of shard-1") || line.contains("Listening"));
    std::fs::write(hub.cached("blobs").join(etag(&file)), &file).unwrap();
    lock.unlock().unwrap();
    let listens = lines.any(|line| line.contains("startup complete"));
    process.kill().and(process.wait()).unwrap();
    assert!(waited && listens && !hub.requests().contains(&format!("GET {WEIGHTS}")));
    assert_eq!(hub.cached_weights(), Some(file));
}

#[test]
fn a_wrong_blob_is_replaced_and_a_cache_may_have_no_links() {
    let hub = Hub::start();
    std::fs::create_dir_all(hub.cached("blobs")).unwrap();
    std::fs::write(hub.cached("blobs").join(etag(&hub.file(WEIGHTS))), "An error page").unwrap();
    Server::start(hub.with_token("").env("HF_HUB_DISABLE_SYMLINKS", "1"));
    assert_eq!(hub.cached_weights(), Some(hub.file(WEIGHTS)));
    assert!(contents(hub.home.path()).keys().all(|path| !path.is_symlink()));
}

#[test]
fn a_dry_run_writes_nothing_and_downloads_no_weights() {
    let (hub, temporary) = (Hub::start(), tempfile::tempdir().unwrap());
    let dry_run = || {
        let before = contents(hub.home.path());
        hub.requests();
        let output = hub.with_token("--dry-run").env("TMPDIR", temporary.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(contents(hub.home.path()) == before && contents(temporary.path()).is_empty());
        assert!(!hub.requests().iter().any(|request| request.starts_with("GET shard")));
    };
    dry_run();
    Server::start(&mut hub.with_token(""));
    dry_run();
    hub.state.lock().unwrap().commit = "b".repeat(40);
    dry_run();
}

#[test]
fn a_branch_stays_at_its_whole_copy_until_the_next_one_is_whole() {
    let hub = Hub::start();
    let branch = || std::fs::read_to_string(hub.cached("refs/main")).unwrap();
    Server::start(&mut hub.with_token(""));
    hub.state.lock().unwrap().commit = "b".repeat(40);
    Server::start(&mut hub.with_token("--load-format dummy"));
    refusal(&mut hub.with_token("--chat-template {%if"));
    assert_eq!(branch(), "a".repeat(40));
    Server::start(hub.command("").env("HF_HUB_OFFLINE", "1"));
    Server::start(&mut hub.with_token(""));
    assert_eq!(branch(), "b".repeat(40));
}
