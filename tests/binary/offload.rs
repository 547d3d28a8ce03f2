//! The KV cache's tier in host memory.

use serde_json::{Value, json};

use crate::harness::*;

pub const OFFLOADING: &str = "--kv-offloading-size 0.25";
const CONVERSATIONS: usize = 8;

/// Takes conversations in turn. Returns the replies, and the share of their earlier tokens that were computed again.
pub fn converse(server: &Server, first_turn: usize) -> (Vec<Value>, f64) {
    let mut histories = Vec::from_iter(
        (0..CONVERSATIONS)
            .map(|index| Vec::from_iter((0..first_turn).map(|at| json!((index + at * at) % 251)))),
    );
    let (mut replies, mut lengths, mut earlier) = (Vec::new(), [0; CONVERSATIONS], 0);
    for turn in 0..3 {
        for (history, length) in histories.iter_mut().zip(&mut lengths) {
            let reply = server.complete(
                json!({ "prompt": history, "max_tokens": 2, "logprobs": 1, "return_token_ids": true }),
            );
            history.extend(reply["token_ids"].as_array().unwrap().clone());
            earlier += std::mem::replace(length, history.len());
            history.extend(vec![json!(turn); 14]);
            replies.push(reply);
        }
    }
    (replies, 1.0 - server.metric("vllm:prompt_tokens_cached_total", "") / earlier as f64)
}

#[test]
fn restored_results_are_those_of_the_device_s_own_cache() {
    for (family, flags) in [
        ("Llama", "--num-gpu-blocks-override 48"),
        ("Gemma3", "--num-gpu-blocks-override 64 -tp 2"),
        ("Qwen3_5", "--num-gpu-blocks-override 220 -tp 2"),
    ] {
        let (folder, split) = (checkpoint_of(family), flags.find("-tp").map_or("", |at| &flags[at..]));
        let expected = converse(&Server::on(&folder, split), 321);
        let server = Server::in_dev_mode(&folder, &format!("{OFFLOADING} {flags}"));
        assert_eq!(converse(&server, 321), expected, "{family}");
        server.wait_until_idle();
        let restored = server.metric("vllm:external_prefix_cache_hits_total", "");
        assert!(
            restored > 2000.0 && restored <= server.metric("vllm:external_prefix_cache_queries_total", ""),
            "{family}: {restored}"
        );
        assert_eq!(server.metric("vllm:prompt_tokens_cached_by_source_total", "\"host\""), restored);
        assert_eq!(server.metric("vllm:prompt_tokens_by_source_total", "external_kv_transfer"), restored);
        for name in ["load_bytes_total", "store_bytes_total", "cpu_cache_usage_perc"] {
            assert!(server.metric(&format!("vllm:kv_offload_{name}"), "") > 0.0, "{name}");
        }
    }
}

#[test]
fn a_reset_a_sleep_and_new_weights_each_empty_it() {
    let folder = checkpoint();
    let server = Server::in_dev_mode(
        &folder,
        &format!("{OFFLOADING} --num-gpu-blocks-override 33 --enable-prompt-tokens-details"),
    );
    let cached = |token: u32| {
        server.ok(TEXT, &text(json!({ "prompt": vec![token; 490] })))["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64()
    };
    for paths in [&["/reset_prefix_cache"][..], &["/sleep", "/wake_up"], &["/collective_rpc"]] {
        assert_eq!([1, 2, 1].map(|token| cached(token).unwrap_or(0)), [0, 0, 480], "{paths:?}");
        server.wait_until_idle();
        paths.iter().for_each(|path| drop(server.ok(path, &json!({ "method": "reload_weights" }))));
    }
    assert_eq!(cached(2).unwrap_or(0), 0);
}
