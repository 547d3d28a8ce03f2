//! The prefix cache of a model with a recurrent state, as a client sees it.

use serde_json::{Value, json};

use crate::harness::*;

/// Like Qwen3.5's, it drops the reasoning that came before the last user message.
const TEMPLATE: &str = "{% set last = namespace(user=0) %}\
    {% for message in messages %}{% if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}\
    {% for message in messages %}<|im_start|>{{ message.role }}\n\
    {% if message.role == 'assistant' and loop.index0 > last.user %}<think>{{ message.reasoning }}</think>{% endif %}\
    {{ message.content }}<|im_end|>{% endfor %}<|im_start|>assistant\n<think>";

/// A server with the cache, and one without.
struct Pair {
    cached: Server,
    cold: Server,
}

impl Pair {
    fn start() -> Self {
        let folder = checkpoint_of("Qwen3_5");
        write_template(&folder, TEMPLATE);
        let flags = "--enable-prompt-tokens-details --hf-overrides.max_position_embeddings 2048 --language-model-only";
        let [cached, cold] = ["", "--no-enable-prefix-caching"]
            .map(|caching| Server::on(&folder, &format!("{flags} {caching}")));
        Self { cached, cold }
    }

    fn cached_tokens(&self, path: &str, body: &Value) -> usize {
        let (reply, expected) = (self.cached.ok(path, body), self.cold.ok(path, body));
        assert!(!reply["choices"][0]["logprobs"].is_null());
        assert_eq!(reply["choices"], expected["choices"]);
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap_or(0) as usize
    }
}

#[test]
fn a_shared_beginning_comes_from_the_cache_from_the_third_request() {
    let servers = Pair::start();
    for (length, cached) in [(300, 288), (1500, 1488)] {
        let request = |own: usize| {
            let prompt: Vec<usize> = (0..length).map(|at| (at + length) % 251).chain([own; 50]).collect();
            servers.cached_tokens(TEXT, &text(json!({ "prompt": prompt, "logprobs": 2 })))
        };
        assert_eq!([1, 2, 3, 4].map(request), [0, 0, cached, cached]);
    }
    assert_eq!(servers.cached.metric("vllm:prefix_cache_hits_total", ""), 2.0 * (288.0 + 1488.0));
}

#[test]
fn each_turn_reuses_what_it_shares_with_the_last_even_when_reasoning_is_dropped() {
    let says = |role: &str, length: usize| json!({ "role": role, "content": "x".repeat(length), "reasoning": "y".repeat(90) });
    let mut messages = vec![says("user", 100), says("assistant", 40), says("user", 75)];
    messages.extend((0..3).flat_map(|call| [says("assistant", 20 + call), says("tool", 60)]));
    messages.extend([says("assistant", 30), says("user", 20)]);
    // Also on a server that first meets the conversation in the middle of its tool calls.
    for first in [1, 7] {
        let (servers, mut before) = (Pair::start(), Vec::new());
        for count in (first..=messages.len()).step_by(2) {
            let body = chat(json!({ "messages": messages[..count], "logprobs": true }));
            let tokens = servers.cold.ok("/tokenize", &body)["tokens"].as_array().unwrap().clone();
            let common = tokens.iter().zip(&before).take_while(|(now, then)| now == then).count();
            let cached = servers.cached_tokens(CHAT, &body);
            assert!(cached <= common && common <= cached + 32, "{cached} of {common} with {count} messages");
            assert!(count == first || common > 100);
            before = tokens;
        }
    }
}
