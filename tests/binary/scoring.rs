//! Batches, beams, scores and decisions, against plain completions.

use serde_json::{Value, json};

use crate::harness::*;

/// The ids and logprobs of the tokens that may follow the prompt, best first.
fn next_logprobs(server: &Server, prompt: &[u32]) -> Vec<(u32, f64)> {
    let ask =
        json!({ "prompt": prompt, "max_tokens": 1, "logprobs": 300, "return_tokens_as_token_ids": true });
    let top = server.complete(ask)["logprobs"]["top_logprobs"][0].take();
    top.as_object()
        .unwrap()
        .iter()
        .map(|(token, logprob)| (token[9..].parse().unwrap(), logprob.as_f64().unwrap()))
        .collect()
}

fn assert_close(got: &Value, expected: f64) {
    assert!((got.as_f64().unwrap() / expected - 1.0).abs() < 1e-4, "{got} for {expected}");
}

#[test]
fn a_batch_answers_each_conversation_as_it_would_alone() {
    let (server, path) = (Server::tiny(""), "/v1/chat/completions/batch");
    let chats = ["Hi", "Good day"].map(|text| json!([{ "role": "user", "content": text }]));
    let reply = server.ok(path, &chat(json!({ "messages": chats, "n": 1, "stream": false })));
    for (index, messages) in chats.iter().enumerate() {
        let alone = server.ok(CHAT, &chat(json!({ "messages": messages })))["choices"][0].take();
        assert_eq!(reply["choices"][index], merged(alone, json!({ "index": index })));
    }
    let asks = json!({ "prompt_logprobs": 1, "return_token_ids": true, "return_prompt_text": true });
    let reply = server.ok(path, &chat(merged(json!({ "messages": chats }), asks.clone())));
    let alone = server.ok(CHAT, &chat(merged(json!({ "messages": chats[1] }), asks)));
    for field in ["prompt_logprobs", "prompt_token_ids", "prompt_text"] {
        assert!(reply["choices"][1][field] == alone[field] && !alone[field].is_null(), "{field}");
    }
    for (name, value) in [("n", json!(2)), ("stream", json!(true)), ("messages", json!([]))] {
        assert_refused(&server, path, &merged(json!({ "messages": chats }), json!({ name: value })), name);
    }
}

#[test]
fn beam_search_keeps_the_likeliest_sequences_at_each_step() {
    let (server, mut beams) = (Server::tiny("--max-logprobs 300"), vec![(vec![7], 0.0)]);
    for _ in 0..4 {
        let longer = |(tokens, sum): (Vec<u32>, f64)| {
            next_logprobs(&server, &tokens)
                .into_iter()
                .map(move |(id, logprob)| ([&tokens[..], &[id]].concat(), sum + logprob))
        };
        beams = beams.into_iter().flat_map(longer).collect();
        beams.sort_by(|a, b| b.1.total_cmp(&a.1));
        beams.truncate(3);
    }
    let ask = text(
        json!({ "prompt": [7], "use_beam_search": true, "n": 3, "max_tokens": 4, "return_token_ids": true, "logprobs": 0 }),
    );
    let reply = server.ok(TEXT, &ask);
    for (choice, (tokens, sum)) in reply["choices"].as_array().unwrap().iter().zip(&beams) {
        assert_eq!(json!([choice["token_ids"], choice["finish_reason"]]), json!([tokens[1..], "length"]));
        assert_close(
            &json!(
                choice["logprobs"]["token_logprobs"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .filter_map(Value::as_f64)
                    .sum::<f64>()
            ),
            *sum,
        );
    }
    assert_eq!((server.stream(TEXT, &ask).len(), &reply["usage"]["completion_tokens"]), (12, &json!(12)));

    // A sequence that ends at once has lost the least.
    let first = next_logprobs(&server, &[7])[1].0;
    let best =
        server.complete(merged(ask.clone(), json!({ "stop_token_ids": [first], "length_penalty": 0 })));
    assert_eq!(json!([best["token_ids"], best["stop_reason"]]), json!([[first], first]));
    assert_refused(&server, TEXT, &merged(ask, json!({ "guided_regex": "a" })), "use_beam_search");
}

#[test]
fn a_score_is_the_probability_of_the_first_label() {
    let server = Server::tiny("--max-logprobs 300");
    let odds = |prompt: &[u32], label| {
        next_logprobs(&server, prompt).into_iter().find(|one| one.0 == label).unwrap().1.exp()
    };
    let ask = json!({ "query": "a", "items": ["b", [99, 100]], "label_token_ids": [9, 5] });
    let score =
        |fields| server.ok("/generative_scoring", &merged(ask.clone(), fields))["data"][1]["score"].take();
    assert_close(
        &score(json!({})),
        odds(&[97, 99, 100], 9) / (odds(&[97, 99, 100], 9) + odds(&[97, 99, 100], 5)),
    );
    assert_close(&score(json!({ "apply_softmax": false, "item_first": true })), odds(&[99, 100, 97], 9));
    let named = server.ok("/generative_scoring", &merged(ask.clone(), json!({ "request_id": "own" })));
    assert_eq!(named["id"], "generative-scoring-own");
    assert_refused(
        &server,
        "/generative_scoring",
        &merged(ask.clone(), json!({ "priority": "high" })),
        "priority",
    );
    for name in ["items", "label_token_ids"] {
        assert_refused(&server, "/generative_scoring", &merged(ask.clone(), json!({ name: [] })), name);
    }
}

#[test]
fn decisions_come_from_the_odds_of_their_letters() {
    let server = Server::tiny("--max-logprobs 300");
    let questions = json!({
        "team": { "type": "choice", "instructions": "Who?", "criteria": { "sales": "Money", "help": null } },
        "urgent": { "type": "noul", "instructions": "Now?" },
        "mood": { "type": "score", "instructions": "How?", "criteria": ["calm", "cross", "wild"] },
    });
    let reply = server
        .ok("/v1/systemone", &json!({ "state": { "a": 1 }, "questions": questions, "request_id": "own" }));
    assert_eq!(reply["id"], "decision-own");
    let text = "{\"a\":1}\n\nQuestion: Who?\nA. sales: Money\nB. help\nAnswer with the letter alone.";
    let prompt =
        server.ok("/tokenize", &json!({ "messages": [{ "role": "user", "content": text }] }))["tokens"]
            .take();
    let next = next_logprobs(&server, &serde_json::from_value::<Vec<u32>>(prompt).unwrap());
    let [sales, help] = [65, 66].map(|letter| next.iter().find(|one| one.0 == letter).unwrap().1.exp());
    let [team, urgent, mood] = ["team", "urgent", "mood"].map(|id| &reply["answers"][id]);
    assert_eq!(team["choice"], if sales > help { "sales" } else { "help" });
    assert_close(&team["probabilities"]["sales"], sales / (sales + help));
    assert_close(&reply["diagnostics"]["team"]["label_mass"], sales + help);
    assert_eq!((&urgent["noul"], &mood["legend"]["2"]), (&urgent["probabilities"]["yes"], &json!("wild")));
    assert_close(
        &mood["score"],
        ["1", "2", "2"].map(|level| mood["probabilities"][level].as_f64().unwrap()).iter().sum(),
    );
    let one_level = json!({ "state": "", "questions": { "q": { "type": "score", "criteria": ["a"] } } });
    assert_refused(&server, "/v1/systemone", &one_level, "2 to 10 levels");
}
