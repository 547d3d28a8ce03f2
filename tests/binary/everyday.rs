//! `sconce bench`, `chat`, `completions` and `serve --dry-run`.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::harness::*;

/// Returns whether the command succeeds, and its output and errors.
fn run(command: &mut Command, input: &str) -> (bool, String, String) {
    let piped = command
        .env("NO_PROXY", "127.0.0.1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped.spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn bench_counts_what_the_server_counts_and_fails_if_requests_do() {
    let (server, folder) = (Server::tiny("--api-key k"), tempfile::tempdir().unwrap());
    let bench = |flags: &str| {
        let line = format!(
            "bench serve --base-url {} --num_prompts 6 --random-input-len 9 --random-output-len 5 {flags}",
            server.address
        );
        run(sconce().args(line.split_whitespace()).env("OPENAI_API_KEY", "k").current_dir(&folder), "")
    };
    let result: Value = bench("--json --max-concurrency 2 --random-range-ratio 0.5").1.parse().unwrap();
    let counted =
        ["prompt", "generation"].map(|kind| server.metric(&format!("vllm:{kind}_tokens_total"), "") as u64);
    assert_eq!(
        json!([result["total_input_tokens"], result["total_output_tokens"], result["completed"]]),
        json!([counted[0], counted[1], 6])
    );
    assert!(
        result["p99_ttft_ms"].as_f64() <= result["p99_e2el_ms"].as_f64() && result["mean_tpot_ms"].is_f64(),
        "{result}"
    );

    let (_, table, _) = bench(
        "--backend openai-chat --request-rate 200 --save-result --result-dir new --result-filename r.json",
    );
    let saved: Value = std::fs::read_to_string(folder.path().join("new/r.json")).unwrap().parse().unwrap();
    assert!(table.contains("Time to first token") && saved["total_output_tokens"] == 30, "{table}");
    let (succeeded, _, errors) = bench("--random-prefix-len 600");
    assert!(!succeeded && errors.contains("6 of 6") && errors.contains("maximum context length"), "{errors}");
}

#[test]
fn chat_keeps_the_conversation_and_prints_no_control_characters() {
    let server = Server::tiny("--override-generation-config {\"max_new_tokens\":40,\"temperature\":0}");
    let chat =
        |flags: &[&str], input| run(sconce().args(["chat", "--url", &server.address]).args(flags), input);
    let answer =
        |messages: Value| server.ok(CHAT, &json!({ "messages": messages }))["choices"][0]["message"].take();
    let user = json!({ "role": "user", "content": "Hi" });
    let first = answer(json!([user]));
    let [first, second] = [first.clone(), answer(json!([user, first, user]))].map(|message| {
        let text = message["content"].as_str().unwrap();
        assert!(text.contains(char::is_control));
        text.replace(|one: char| one.is_control() && !"\n\t".contains(one), "") + "\n"
    });
    assert_eq!(chat(&[], "Hi\r\n\nHi\n/clear\nHi").1, format!("{first}{second}{first}"));
    assert_eq!(chat(&["-q", "Hi"], "").1, first);
    let (succeeded, _, errors) = chat(&["--model-name", "other", "-q", "Hi"], "");
    assert!(!succeeded && errors.contains("404"), "{errors}");
}

#[test]
fn a_dry_run_needs_only_the_config_and_finds_the_length_that_just_fits() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("config.json"),
        include_str!("../releases/Qwen3.8-27B-NVFP4/config.json"),
    )
    .unwrap();
    let plan =
        |flags: &str| run(&mut command(folder.path(), &format!("--dry-run --dry-run-gpu 32G {flags}")), "");
    let (succeeded, log, _) = plan("--max-model-len auto --kv-cache-dtype bfloat16");
    let longest: usize = log.split("fits is ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    assert!(succeeded && log.contains("GiB of weights") && (16_384..262_144).contains(&longest), "{log}");
    let fits = [0, 1000]
        .map(|more| plan(&format!("--max-model-len {} --kv-cache-dtype bfloat16", longest + more)).0);
    assert_eq!(fits, [true, false]);

    let (_, log, _) = run(
        &mut command(checkpoint().path(), "--dry-run --kv-cache-memory-bytes 64K --max-model-len 100"),
        "",
    );
    // A token takes 512 bytes.
    assert!(log.contains("fits is 128 tokens, of the 512") && !log.contains("Listening"), "{log}");
}

#[test]
fn completions_know_the_flags_and_help_is_grouped() {
    let script = run(sconce().args(["completions", "bash"]), "").1;
    let complete = "COMP_WORDS=(sconce serve --max-model-l); COMP_CWORD=2; _sconce sconce --max-model-l serve; echo $COMPREPLY";
    assert_eq!(run(&mut Command::new("bash"), &format!("{script}\n{complete}")).1, "--max-model-len\n");
    let help = run(sconce().args(["serve", "--help"]), "").1;
    assert!(
        ["Model:", "Images and videos:", "HTTP:", "TLS and CORS:"].iter().all(|group| help.contains(group)),
        "{help}"
    );
}
