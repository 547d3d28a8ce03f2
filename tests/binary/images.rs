//! Images over HTTP. Downloads go only to a stand-in on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use sconce_models::testing::{IMAGE_TOKEN, seeing, with_tower};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

pub const RED: &[u8] = include_bytes!("../pictures/rgb.png");
pub const GREY: &[u8] = include_bytes!("../pictures/grey.jpg");
/// The pictures have 2 tokens, and so are enlarged to 2 by 3.
pub const SMALL: &str = r#"--mm-processor-kwargs {"min_pixels":4096,"max_pixels":16384}"#;

pub fn seeing_checkpoint(changes: Value) -> TempDir {
    let changes = merged(merged(with_tower(), json!({ "max_position_embeddings": 4096 })), changes);
    let folder = checkpoint_with("Qwen3_5", changes);
    write_template(&folder, include_str!("../templates/Qwen3.8-27B.jinja"));
    std::fs::write(folder.path().join("rgb.png"), RED).unwrap();
    folder
}

/// Percent-encoded. The outside suites send base64.
pub fn data_url(file: &[u8]) -> String {
    file.iter().fold("data:image/png,".into(), |url, byte| format!("{url}%{byte:02x}"))
}

pub fn showing(urls: &[&str]) -> Value {
    let images =
        urls.iter().map(|url| json!({ "type": "image_url", "image_url": { "url": url, "detail": "auto" } }));
    let content = Value::from_iter(images.chain([json!({ "type": "text", "text": "What is it?" })]));
    chat(json!({ "messages": [{ "role": "user", "content": content }], "logprobs": true, "max_tokens": 3 }))
}

pub fn scores(server: &Server, urls: &[&str]) -> Value {
    server.ok(CHAT, &showing(urls))["choices"][0]["logprobs"].take()
}

/// Starts a host of pictures on loopback, and returns its port.
fn stand_in() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let answer = move |mut stream: std::net::TcpStream| {
        let head: Vec<String> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let path = head[0].split(' ').nth(1).unwrap();
        let (status, header) = match path {
            "/picture" | "/stalls" => ("200 OK", format!("content-length: {}", RED.len())),
            "/moved" => ("302 Found", "location: /picture".into()),
            "/loops" => ("302 Found", "location: /loops".into()),
            "/leaves" => ("302 Found", format!("location: http://localhost:{port}/picture")),
            "/huge" => ("200 OK", "content-length: 99000000".into()),
            "/endless" => ("200 OK", "x: y".into()),
            _ => ("404 Not Found", "content-length: 0".into()),
        };
        write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\n{header}\r\n\r\n")?;
        match path {
            "/picture" => stream.write_all(RED),
            "/endless" => std::iter::repeat(()).try_for_each(|()| stream.write_all(&[0; 1 << 16])),
            "/stalls" => std::io::copy(&mut stream, &mut std::io::sink()).map(drop),
            _ => Ok(()),
        }
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(std::thread::spawn(move || answer(stream))));
    });
    port
}

#[test]
fn one_picture_gives_one_answer_by_any_url_and_is_encoded_once() {
    let (folder, port) = (seeing_checkpoint(json!({})), stand_in());
    let pictures = folder.path().display();
    let flags = format!("{SMALL} --allowed-media-domains localhost --allowed-local-media-path {pictures}");
    let server = Server::start(command(folder.path(), &flags).env("VLLM_LOG_STATS_INTERVAL", "0.05"));
    let expected = scores(&server, &[&data_url(RED)]);
    for url in [
        format!("http://localhost:{port}/picture"),
        format!("http://localhost:{port}/moved"),
        format!("file://{pictures}/rgb.png"),
    ] {
        assert_eq!(scores(&server, &[&url]), expected, "{url}");
    }
    // It has the same size, and so the same tokens, all of which the prefix cache has.
    assert_ne!(scores(&server, &[&data_url(GREY)]), expected);
    assert_eq!(
        ["queries", "hits"].map(|name| server.metric(&format!("vllm:mm_cache_{name}_total"), "")),
        [5.0, 3.0]
    );
    server.logged("MM cache hit rate: 60.0%");

    let both = showing(&[&data_url(RED), &data_url(GREY)]);
    let tokens = server.ok("/tokenize", &both)["tokens"].take();
    assert_eq!(tokens.as_array().unwrap().iter().filter(|&token| token == IMAGE_TOKEN).count(), 12);
    assert_eq!(
        server.ok(CHAT, &merged(both, json!({ "return_token_ids": true })))["prompt_token_ids"],
        tokens
    );
}

#[test]
fn an_image_that_cannot_be_had_is_named_and_the_server_goes_on() {
    let (folder, port, files) = (seeing_checkpoint(json!({})), stand_in(), tempfile::tempdir().unwrap());
    let pictures = folder.path().display();
    std::os::unix::fs::symlink(format!("{pictures}/rgb.png"), files.path().join("link.png")).unwrap();
    let (inside, good) = (files.path().display(), data_url(RED));
    let flags = format!("{SMALL} --allowed-media-domains 127.0.0.1 --allowed-local-media-path {inside}");
    let server = Server::start(command(folder.path(), &flags).env("VLLM_IMAGE_FETCH_TIMEOUT", "3"));
    let remote = |path: &str| format!("http://127.0.0.1:{port}/{path}");
    for (url, phrase) in [
        (remote("missing"), "404"),
        (remote("stalls"), "has not arrived within 3s"),
        (remote("loops"), "5 redirects"),
        (remote("leaves"), "does not name localhost"),
        (remote("huge"), "over 32 MiB"),
        (remote("endless"), "over 32 MiB"),
        (format!("file://{inside}/link.png"), "not a file under"),
        (format!("file://{inside}/../..{pictures}/rgb.png"), "not a file under"),
        (format!("file://{inside}"), "not a file under"),
        ("picture.png".into(), "begins with data:"),
        ("data:image/png;base64,!".into(), "base64"),
        ("data:image/png;base64,AAAA".into(), "not a whole PNG"),
        (data_url(&RED[..RED.len() - 40]), "not a whole PNG"),
    ] {
        let (status, reply) = server.post(CHAT, &showing(&[&good, &url]));
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(
            status == 400 && message.starts_with("Image 2 ") && message.contains(phrase),
            "{url}: {reply}"
        );
    }
    scores(&server, &[&good]);
}

#[test]
fn by_default_nothing_on_this_machine_can_be_named() {
    let (folder, port) = (seeing_checkpoint(json!({})), stand_in());
    let (server, pictures) = (Server::on(&folder, ""), folder.path().display());
    for (url, phrase) in [
        (format!("http://127.0.0.1:{port}/picture"), "not a public address"),
        (format!("http://localhost:{port}/picture"), "not a public address"),
        (format!("file://{pictures}/rgb.png"), "needs --allowed-local-media-path"),
    ] {
        assert_refused(&server, CHAT, &showing(&[&url]), phrase);
    }
    assert_refused(
        &server,
        CHAT,
        &chat(json!({ "mm_processor_kwargs": { "max_pixels": 9 } })),
        "--trust-request-mm-kwargs",
    );
}

#[test]
fn limits_and_other_media_are_refused_with_the_reason() {
    let (folder, url) = (seeing_checkpoint(json!({})), data_url(RED));
    let flags = format!("{SMALL} --limit-mm-per-prompt.image 2 --trust-request-mm-kwargs");
    let server = Server::on(&folder, &flags);
    let one = showing(&[&url]);
    let said = |role, part: Value| chat(json!({ "messages": [{ "role": role, "content": [part] }] }));
    let mut spelled = one.clone();
    spelled["messages"][0]["content"][1]["text"] = "<|image_pad|>".into();
    for (body, phrase) in [
        (showing(&[&url, &url, &url]), "allows at most 2"),
        (said("user", json!({ "type": "video_url" })), "without its video_url"),
        (said("user", json!({ "type": "input_audio", "input_audio": { "data": "" } })), "input_audio"),
        (said("user", json!({ "type": "image_url" })), "without its image_url"),
        (spelled, "2 place(s)"),
        (merged(one.clone(), json!({ "truncate_prompt_tokens": 37 })), "would be cut"),
        (
            merged(one.clone(), json!({ "mm_processor_kwargs": { "min_pixels": 200_000 } })),
            "room for images of 56",
        ),
        (
            merged(one.clone(), json!({ "mm_processor_kwargs": { "min_pixels": 4e9 } })),
            "maximum context length",
        ),
    ] {
        assert_refused(&server, CHAT, &body, phrase);
    }
    let count =
        |fields| server.ok(CHAT, &merged(one.clone(), fields))["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(count(json!({ "mm_processor_kwargs": { "min_pixels": 1 } })), count(json!({})) - 4);
    assert_eq!(count(json!({ "truncate_prompt_tokens": 57 })), 57);

    let message = refusal(&mut command(folder.path(), "--hf-overrides.vision_config.depth 3"));
    assert!(message.contains("blocks.2") && message.contains("--language-model-only"), "{message}");
}

#[test]
fn gemma_s_images_get_the_marks_and_sizes_of_its_processors() {
    let template = |mark: &str| {
        format!("{{% for part in messages[0].content %}}{{{{ part.text or '{mark}' }}}}{{% endfor %}}")
    };
    for (family, mark, flags, around, count) in [
        ("Gemma3", "<|vision_start|>", "", "\n\n", 9),
        ("Gemma4", "<|image_pad|>", "--mm-processor-kwargs.max_soft_tokens 20", "", 3 * 6),
    ] {
        let folder = checkpoint_with(family, seeing(family));
        write_template(&folder, &template(mark));
        let server = Server::on(&folder, flags);
        let reply = server.ok(CHAT, &merged(showing(&[&data_url(RED)]), json!({ "return_token_ids": true })));
        assert_eq!(
            server.detokenize(&reply["prompt_token_ids"]),
            format!(
                "{around}<|vision_start|>{}<|vision_end|>{around}What is it?",
                "<|image_pad|>".repeat(count)
            )
        );
    }
}
