//! A real model from the hub. The first run downloads 270 MB into the standard cache.

use serde_json::json;

use crate::harness::*;

#[test]
fn smollm2_answers_whole_streamed_and_in_a_batch() {
    let server =
        Server::start(&mut command("HuggingFaceTB/SmolLM2-135M-Instruct", "--enable-prompt-tokens-details"));
    let messages = json!([{ "role": "user", "content": "What is the capital of France?" }]);
    let request = chat(json!({ "messages": messages, "max_tokens": 6, "logprobs": true }));

    let reply = server.ok(CHAT, &request);
    let choice = &reply["choices"][0];
    assert_eq!(choice["message"]["content"], "The capital of France is Paris");
    assert_eq!(reply["usage"]["prompt_tokens"], 37);
    // transformers gives -0.185 in float32; the cache here is bfloat16.
    assert!((choice["logprobs"]["content"][0]["logprob"].as_f64().unwrap() + 0.185).abs() < 0.02, "{choice}");

    let chunks = server.stream(CHAT, &request);
    let streamed: String =
        chunks.iter().map(|chunk| chunk["choices"][0]["delta"]["content"].as_str().unwrap()).collect();
    assert_eq!(streamed, "The capital of France is Paris");

    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let again = server.ok(CHAT, &request);
                assert_eq!(again["choices"], reply["choices"]);
                assert_eq!(again["usage"]["prompt_tokens_details"]["cached_tokens"], 32);
            });
        }
    });
    let ended = server.ok(CHAT, &merged(request, json!({ "ignore_eos": false, "max_tokens": 200 })));
    assert_eq!(ended["choices"][0]["finish_reason"], "stop");
    assert_eq!(server.metric("vllm:prompt_tokens_total", "SmolLM2"), 7.0 * 37.0);
}

#[test]
fn smollm2_accepts_every_greedy_draft_of_its_own() {
    let model = "HuggingFaceTB/SmolLM2-135M-Instruct";
    let flags = format!("--spec-method draft_model --spec-model {model} --spec-tokens 4 -sc.back_off false");
    let server = Server::start(&mut command(model, &flags));
    server.ok(CHAT, &chat(json!({ "max_tokens": 41 })));
    server.wait_until_idle();
    let counts = ["draft", "accepted"]
        .map(|kind| server.metric(&format!("vllm:spec_decode_num_{kind}_tokens_total"), ""));
    assert_eq!(counts, [32.0; 2]);
}
