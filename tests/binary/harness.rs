//! Starts the binary on a free port and talks to it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
/// Only so that a hang fails: no test depends on how long anything takes.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// A tiny random Llama whose tokens are bytes.
pub fn checkpoint() -> TempDir {
    checkpoint_of("Llama")
}

pub fn checkpoint_of(family: &str) -> TempDir {
    checkpoint_with(family, json!({}))
}

/// `changes` go into its config.
pub fn checkpoint_with(family: &str, changes: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    sconce_models::testing::write_checkpoint(folder.path(), family, changes).unwrap();
    folder
}

pub fn write_template(folder: &TempDir, template: &str) {
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
}

pub fn command(model: impl AsRef<std::ffi::OsStr>, flags: &str) -> Command {
    let mut command = sconce();
    command.arg("serve").arg(model).args(["--host", "127.0.0.1", "--port", "0"]);
    if !flags.contains("--device") {
        command.args(["--device", "cpu"]);
    }
    command.args(flags.split_whitespace());
    command
}

pub fn sconce() -> Command {
    // For a machine that the tests were copied to.
    let mut command =
        Command::new(std::env::var_os("SCONCE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_sconce").into()));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("VLLM_")) {
        command.env_remove(name);
    }
    command
}

/// The message of a start that has to fail.
pub fn refusal(command: &mut Command) -> String {
    Server::try_start(command).err().expect("the server started")
}

pub fn merged(mut base: Value, fields: Value) -> Value {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    base
}

/// A greedy text completion of exactly 8 tokens, unless `fields` say otherwise.
pub fn text(fields: Value) -> Value {
    merged(json!({ "prompt": "Hello", "temperature": 0, "max_tokens": 8, "ignore_eos": true }), fields)
}

pub fn chat(fields: Value) -> Value {
    merged(text(json!({ "prompt": null, "messages": [{ "role": "user", "content": "Hi" }] })), fields)
}

pub fn user(content: impl Into<Value>) -> Value {
    json!({ "role": "user", "content": content.into() })
}

/// Hours of work, so that only an abort can end it.
pub fn endless(stream: bool) -> Value {
    text(json!({ "n": 4000, "max_tokens": 500, "stream": stream }))
}

pub fn assert_refused(server: &Server, path: &str, body: &Value, phrase: &str) {
    let (status, reply) = server.post(path, body);
    assert_eq!((status, &reply["error"]["code"]), (400, &json!(400)), "{body:.300} gave {reply}");
    assert!(reply["error"]["message"].as_str().unwrap().contains(phrase), "{body:.300} gave {reply}");
}

/// Reads until the phrase has come, and returns all that was read.
pub fn read_until(connection: &mut TcpStream, phrase: &str) -> String {
    let (mut received, mut bytes) = (String::new(), [0; 4096]);
    while !received.contains(phrase) {
        let count = connection.read(&mut bytes).unwrap();
        assert!(count > 0, "no {phrase} in {received}");
        received += &String::from_utf8_lossy(&bytes[..count]);
    }
    received
}

/// Parses a stream whose events are named by their `type`.
pub fn named_events(stream: &str) -> Vec<Value> {
    let event = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").expect(event).split_once("\ndata: ").unwrap();
        Some(data.parse::<Value>().unwrap()).filter(|data| data["type"] == name).expect(event)
    };
    stream.split_terminator("\n\n").map(event).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "never: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub struct Server {
    pub process: Child,
    pub address: String,
    /// All that it logged before it listened.
    pub start_log: String,
    log: std::sync::Mutex<Receiver<String>>,
    agent: ureq::Agent,
}

impl Server {
    pub fn on(folder: impl AsRef<Path>, flags: &str) -> Self {
        Self::start(&mut command(folder.as_ref(), flags))
    }

    pub fn in_dev_mode(folder: impl AsRef<Path>, flags: &str) -> Self {
        Self::start(command(folder.as_ref(), flags).env("VLLM_SERVER_DEV_MODE", "1"))
    }

    pub fn tiny(flags: &str) -> Self {
        Self::on(checkpoint(), flags)
    }

    /// With a real release's chat template, and room for its prompts.
    pub fn tiny_with(template: &str, flags: &str) -> Self {
        let folder = checkpoint();
        write_template(&folder, template);
        Self::start(command(folder.path(), flags).args(["--hf-overrides.max_position_embeddings", "4096"]))
    }

    pub fn start(command: &mut Command) -> Self {
        Self::try_start(command).unwrap_or_else(|message| panic!("{message}"))
    }

    fn try_start(command: &mut Command) -> Result<Self, String> {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, (lines, log)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| lines.send(line))
        });
        // An error with backtraces can fill the pipe.
        let errors = process.stderr.take().unwrap();
        let errors = std::thread::spawn(move || std::io::read_to_string(errors).unwrap());
        let mut start_log = String::new();
        let mut lines = log.iter().inspect(|line| start_log += &format!("{line}\n"));
        let Some(address) = lines.find_map(|line| {
            Some(line.split_once("Listening on ")?.1.split_once("://")?.1.split('"').next()?.to_owned())
        }) else {
            let (status, message) = (process.wait().unwrap(), errors.join().unwrap());
            assert!(matches!(status.code(), Some(1 | 2)), "{status}: {message}");
            return Err(message);
        };
        let config = ureq::Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None)
            .timeout_global(Some(PATIENCE));
        Ok(Self { process, address, start_log, log: log.into(), agent: config.build().into() })
    }

    /// The next line of the log that has this phrase.
    pub fn logged(&self, phrase: &str) -> String {
        let log = self.log.lock().unwrap();
        std::iter::repeat_with(|| log.recv_timeout(PATIENCE).unwrap())
            .find(|line| line.contains(phrase))
            .unwrap()
    }

    /// Returns the reply with its body unread.
    pub fn request(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> ureq::http::Response<ureq::Body> {
        let request =
            ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.agent.run(request.body(body).unwrap()).unwrap()
    }

    pub fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> ureq::http::Response<String> {
        self.request(method, path, headers, body).map(|mut body| body.read_to_string().unwrap())
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let response = self.send("GET", path, &[], b"");
        (response.status().as_u16(), response.into_body())
    }

    pub fn post_bytes(&self, path: &str, body: &[u8]) -> (u16, String) {
        let response = self.send("POST", path, &[("content-type", "application/json")], body);
        (response.status().as_u16(), response.into_body())
    }

    pub fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let (status, reply) = self.post_bytes(path, body.to_string().as_bytes());
        (status, serde_json::from_str(&reply).unwrap())
    }

    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body);
        assert_eq!(status, 200, "{body} gave {reply}");
        reply
    }

    /// The first choice of a text completion.
    pub fn complete(&self, fields: Value) -> Value {
        self.ok(TEXT, &text(fields))["choices"][0].take()
    }

    pub fn detokenize(&self, tokens: &Value) -> String {
        self.ok("/detokenize", &json!({ "tokens": tokens }))["prompt"].as_str().unwrap().into()
    }

    /// The prompt that a route makes of a request.
    pub fn render(&self, path: &str, body: &Value) -> String {
        self.detokenize(&self.ok(&format!("{path}/render"), body)["token_ids"])
    }

    fn post_streaming(&self, path: &str, body: &Value) -> (u16, String) {
        self.post_bytes(path, merged(body.clone(), json!({ "stream": true })).to_string().as_bytes())
    }

    /// The chunks of a completion's stream.
    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let (status, events) = self.post_streaming(path, body);
        assert_eq!(status, 200, "{events}");
        let events = events.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The events of a stream of the Responses or Messages API.
    pub fn named_events(&self, path: &str, body: &Value) -> Vec<Value> {
        named_events(&self.post_streaming(path, body).1)
    }

    /// Sends a text completion and reads nothing. Dropping the connection hangs up.
    pub fn begin(&self, body: &Value) -> TcpStream {
        let (mut connection, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = format!(
            "POST {TEXT} HTTP/1.1\r\nhost: test\r\ncontent-type: application/json\r\ncontent-length: {}",
            body.len()
        );
        write!(connection, "{head}\r\n\r\n{body}").unwrap();
        connection
    }

    pub fn resident_mib(&self) -> i64 {
        let pages = std::fs::read_to_string(format!("/proc/{}/statm", self.process.id())).unwrap();
        pages.split(' ').nth(1).unwrap().parse::<i64>().unwrap() / 256
    }

    /// Sends SIGTERM.
    pub fn signal(&self) {
        let kill = format!("kill {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait_until_running(&self) {
        eventually("a sequence runs", || self.metric("vllm:num_requests_running", "") > 0.0);
    }

    pub fn wait_until_queued(&self, sequences: u32) {
        eventually("the sequences wait", || {
            self.metric("vllm:num_requests_waiting", "") == f64::from(sequences)
        });
    }

    pub fn assert_cache_dtype(&self, dtype: &str) {
        assert_eq!(self.metric("vllm:cache_config_info", &format!("cache_dtype=\"{dtype}\"")), 1.0);
    }

    pub fn wait_until_idle(&self) {
        for gauge in ["vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"] {
            eventually(gauge, || self.metric(gauge, "") == 0.0);
        }
    }

    /// The sum of the series of this name whose labels contain `label`.
    pub fn metric(&self, name: &str, label: &str) -> f64 {
        let metrics = self.get("/metrics").1;
        let lines = metrics
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|a, b| a + b)
            .expect(name)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
