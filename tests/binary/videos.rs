//! Videos over HTTP. Most of these tests need ffmpeg, and so run only when they are asked for.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;
use crate::images::{RED, data_url, seeing_checkpoint};

/// Five frames of 64 by 32 pixels keep their size.
const BOUNDS: &str = r#"--mm-processor-kwargs {"min_pixels":1024,"max_pixels":16384}"#;

/// A video of 25 frames, 10 a second, each in a grey of its own. The frame numbered `black` is black.
fn video(name: &str, codec: &str, black: u8) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let arguments = format!("-v error -f rawvideo -pix_fmt rgb24 -s 64x32 -r 10 -i - -c:v {codec} {name}");
    let mut ffmpeg = Command::new("ffmpeg");
    let mut ffmpeg =
        ffmpeg.args(arguments.split(' ')).current_dir(&folder).stdin(Stdio::piped()).spawn().unwrap();
    let frames = (0..25).flat_map(|frame| [if frame == black { 0 } else { 9 * frame + 20 }; 3 * 64 * 32]);
    ffmpeg.stdin.take().unwrap().write_all(&Vec::from_iter(frames)).unwrap();
    assert!(ffmpeg.wait().unwrap().success());
    std::fs::read(folder.path().join(name)).unwrap()
}

fn playing(files: &[&[u8]]) -> Value {
    let videos =
        files.iter().map(|file| json!({ "type": "video_url", "video_url": { "url": data_url(file) } }));
    let content =
        Value::from_iter(videos.chain([json!({ "type": "image_url", "image_url": data_url(RED) })]));
    chat(json!({ "messages": [{ "role": "user", "content": content }], "logprobs": true, "max_tokens": 3 }))
}

fn prompt(server: &Server, body: &Value) -> String {
    server.detokenize(&server.ok("/tokenize", body)["tokens"])
}

fn stamped(times: &[&str]) -> String {
    let pair = |time| format!("<{time} seconds><|vision_start|><|video_pad|><|video_pad|><|vision_end|>");
    format!("<|vision_start|>{}<|vision_end|>", String::from_iter(times.iter().map(pair)))
}

#[test]
#[ignore = "needs ffmpeg"]
fn the_sampled_frames_count_and_have_their_times_in_every_container() {
    let folder = seeing_checkpoint(json!({}));
    let server = Server::on(&folder, &format!("{BOUNDS} --enable-scale-out"));
    let kinds = [
        ("v.mp4", "mpeg4 -bf 2"),
        ("v.mkv", "ffv1"),
        ("v.avi", "mpeg4"),
        ("v.ts", "mpeg2video"),
        ("v.flv", "flv"),
        ("v.gif", "gif"),
    ];
    for (name, codec) in kinds {
        let prompt = prompt(&server, &playing(&[&video(name, codec, 99)]));
        assert!(prompt.contains(&stamped(&["0.3", "1.5", "2.4"])), "{name}: {prompt}");
    }
    let body = |black| playing(&[&video("v.mkv", "ffv1", black)]);
    let scores = |black| server.ok(CHAT, &body(black))["choices"][0]["logprobs"].take();
    let plain = scores(99);
    assert_eq!(Vec::from_iter((0..25).filter(|&black| scores(black) != plain)), [0, 6, 12, 18, 24]);

    let rendered = server.ok("/v1/chat/completions/render", &body(99));
    let generated =
        server.ok("/inference/v1/generate", &rendered)["choices"][0]["logprobs"]["content"][2]["logprob"]
            .take();
    assert_eq!(generated, plain["content"][2]["logprob"]);
}

#[test]
#[ignore = "needs ffmpeg"]
fn limits_hold_and_no_file_makes_ffmpeg_open_another() {
    let (folder, file) = (seeing_checkpoint(json!({})), video("v.ts", "mpeg2video", 99));
    let other = folder.path().join("other.ts");
    std::fs::write(&other, &file).unwrap();
    let flags = r#"--limit-mm-per-prompt.video 2 --media-io-kwargs {"video":{"num_frames":2}} --trust-request-mm-kwargs"#;
    let server = Server::on(&folder, &format!("{BOUNDS} {flags}"));
    assert!(prompt(&server, &playing(&[&file, &file])).contains(&stamped(&["1.2"]).repeat(2)));

    let list = format!("ffconcat version 1.0\nfile '{}'\n", other.display());
    let playlist = format!(
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:2.5,\nfile://{}\n#EXT-X-ENDLIST\n",
        other.display()
    );
    for broken in [list.as_bytes(), playlist.as_bytes(), b"", RED] {
        assert_refused(&server, CHAT, &playing(&[&file, broken]), "Video 2 is not an MP4");
    }
    assert_refused(&server, CHAT, &playing(&[&file, &file, &file]), "have 3 videos");
    let huge =
        json!({ "mm_processor_kwargs": { "videos_kwargs": { "min_pixels": 4e9, "max_pixels": 4e9 } } });
    assert_refused(&server, CHAT, &merged(playing(&[&file]), huge), "maximum context length is 4096");
}

#[test]
fn without_ffmpeg_or_a_model_for_it_a_new_video_is_refused_and_a_past_one_left_out() {
    let (folder, body) = (seeing_checkpoint(json!({})), playing(&[b"video"]));
    let mut later = body.clone();
    let turns = ["assistant", "user"].map(|role| json!({ "role": role, "content": "So." }));
    later["messages"].as_array_mut().unwrap().extend(turns);
    for (flags, problem) in [("", "needs ffmpeg"), ("--limit-mm-per-prompt.video 0", "takes no videos")] {
        let server =
            Server::start(command(folder.path(), &format!("{BOUNDS} {flags}")).env("PATH", folder.path()));
        assert_refused(&server, CHAT, &body, problem);
        assert!(prompt(&server, &later).contains("[A video is left out here"));
    }
}
