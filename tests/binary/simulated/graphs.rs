//! What a step uploads, replays, downloads and waits for.

use serde_json::json;

use super::{Calls, Traced};
use crate::drafts::{MTP, NGRAM, with_head};
use crate::gpu::ON_GPU;
use crate::harness::*;

#[test]
fn a_decode_step_is_one_upload_one_graph_and_one_download_of_tokens() {
    let mut traced = Traced::start(&mut command(checkpoint().path(), ON_GPU));
    traced.calls();
    let request = json!({
        "prompt": [1], "max_tokens": 10, "temperature": 1, "top_k": 9, "logprobs": 5, "repetition_penalty": 1.1,
    });
    traced.server.complete(request.clone());
    let calls = traced.calls();
    let counts =
        ["cuMemcpyHtoD", "cuGraphLaunch", "cuLaunchKernel", "cublas"].map(|call| calls.with(call).len());
    assert_eq!(counts, [10, 10, 0, 0], "{calls:?}");
    assert_eq!(calls.bytes("cuMemcpyDtoH"), [24 + 5 * 8; 10]);
    // One for the upload before, and one for the tokens of the step before, when this one is under way.
    let names = calls.0.iter().map(|call| call.split([' ', '_']).next().unwrap());
    let second_step = [
        "cuEventSynchronize",
        "cuMemcpyHtoDAsync",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync",
        "cuEventSynchronize",
    ];
    assert_eq!(Vec::from_iter(names.skip(4).take(5)), second_step);

    // A mask has to wait for the token before it, so the sampler is launched apart.
    traced.server.complete(merged(request, json!({ "structured_outputs": { "regex": "[a-z]{99}" } })));
    let calls = traced.calls();
    assert_eq!(["cuGraphLaunch", "cuLaunchKernel"].map(|call| calls.with(call).len()), [10, 10]);
}

#[test]
fn a_graph_s_samples_count_the_drafts_and_the_token_that_the_host_has_not_seen() {
    let folder = with_head();
    let reply = |flags: &str, settings: &serde_json::Value| {
        let server = Server::start(
            command(folder.path(), &format!("{ON_GPU} --logprobs-mode processed_logits {flags}"))
                .env("VLLM_BATCH_INVARIANT", "1"),
        );
        let request = json!({ "prompt": [97], "max_tokens": 30, "seed": 1, "logprobs": 3, "allowed_token_ids": [97, 98, 99, 257] });
        settings
            .as_array()
            .unwrap()
            .iter()
            .map(|own| server.complete(merged(request.clone(), own.clone())))
            .collect::<Vec<_>>()
    };
    let settings = json!([
        { "repetition_penalty": 1.7 },
        { "frequency_penalty": 0.9, "presence_penalty": 0.4, "logit_bias": { "98": 1 }, "temperature": 1 },
        { "prompt": [[97], [98, 99], vec![99; 13]], "repetition_penalty": 1.2, "frequency_penalty": 0.1, "temperature": 1 },
        { "min_tokens": 5, "logit_bias": { "257": 100 }, "ignore_eos": false },
    ]);
    let expected = reply("--enforce-eager --no-async-scheduling", &settings);
    for flags in ["", MTP, NGRAM] {
        assert_eq!(reply(flags, &settings), expected, "{flags}");
    }
}

#[test]
fn a_step_with_drafts_from_the_prompt_is_one_graph_too() {
    let mut traced = Traced::start(&mut command(checkpoint().path(), &format!("{ON_GPU} {NGRAM}")));
    traced.calls();
    traced.server.complete(json!({ "prompt": [97], "max_tokens": 40, "allowed_token_ids": [97] }));
    let calls = traced.calls();
    let [steps, rest @ ..] = ["cuGraphLaunch", "cuMemcpyHtoD", "cuMemcpyDtoH", "cuLaunchKernel"]
        .map(|call| calls.with(call).len());
    assert!(steps < 20 && rest == [steps, steps, 0], "{calls:?}");
}

#[test]
fn a_round_of_drafts_is_one_upload_one_graph_and_one_download() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    // No draft is this token, so each round gives one. Rounds get shorter as the reply runs out of room.
    let request = json!({ "prompt": [1], "max_tokens": 9, "allowed_token_ids": [97], "presence_penalty": 1 });
    traced.server.complete(request.clone());
    let counts = |calls: &Calls| ["cuGraphLaunch", "cuLaunchKernel"].map(|call| calls.with(call).len());
    let calls = traced.calls();
    assert_eq!(counts(&calls), [9, 0]);
    assert_eq!(calls.bytes("cuMemcpyDtoH"), [0, 3, 3, 3, 3, 3, 2, 1, 0].map(|drafts| 24 * (1 + 2 * drafts)));

    // Only a grammar's own samples come after the graph.
    traced.server.complete(merged(request, json!({ "structured_outputs": { "regex": "a{99}" } })));
    assert_eq!(counts(&traced.calls()), [9, 9]);
}

#[test]
fn a_round_of_drafts_is_launched_before_the_host_has_seen_the_one_before() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    let request =
        json!({ "prompt": [1], "max_tokens": 40, "allowed_token_ids": [97], "presence_penalty": 1 });
    traced.server.complete(request);
    let calls = traced.calls();
    // Each step waits twice: for the upload before its own, and for its results.
    let (mut launches, mut waits, mut overlapped) = (0, 0, Vec::new());
    for call in &calls.0 {
        waits += usize::from(call.starts_with("cuEventSynchronize"));
        if call.starts_with("cuGraphLaunch") {
            launches += 1;
            overlapped.push(waits + 2 == 2 * launches);
        }
    }
    // Each round gives one token. The first follows the prompt, and those after these are too near the reply's end.
    assert_eq!(overlapped[..34], [[false; 2].as_slice(), &[true; 32]].concat(), "{calls:?}");
}

#[test]
fn a_grammar_s_masks_are_made_while_its_round_runs_and_the_next_round_follows_at_once() {
    let mut traced = Traced::start(&mut command(with_head().path(), &format!("{ON_GPU} {MTP}")));
    traced.calls();
    let request = json!({ "prompt": [1], "max_tokens": 40, "structured_outputs": { "regex": "a{99}" } });
    traced.server.complete(request);
    let calls = traced.calls();
    let rounds = Vec::from_iter(calls.0.split(|call| call.starts_with("cuGraphLaunch")));
    for calls in &rounds[4..30] {
        let find = |name: &str| calls.iter().position(|call| call.starts_with(name)).expect(name);
        let (drafts, sampler) = (find("cuStreamWaitEvent"), find("cuLaunchKernel"));
        let waits =
            |calls: &[String]| calls.iter().filter(|call| call.starts_with("cuEventSynchronize")).count();
        // For the two kinds of samples of the round before, for this round's drafts, and for this round's upload.
        let parts = [&calls[..drafts], &calls[drafts..sampler], &calls[sampler..]];
        assert_eq!(parts.map(waits), [2, 1, 1], "{calls:#?}");
    }
}
