//! Embeddings, classes and scores over HTTP.

use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::*;

const EMBEDDINGS: &str = "/v1/embeddings";

fn write(folder: &Path, name: &str, contents: Value) {
    std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    std::fs::write(folder.join(name), contents.to_string()).unwrap();
}

/// An encoder whose tokenizer puts a token before a text and after each, as BERT's does.
fn encoder(class: &str, changes: Value) -> TempDir {
    let folder = checkpoint_with(
        "Bert",
        merged(json!({ "architectures": [class], "max_position_embeddings": 40 }), changes),
    );
    let mut tokenizer: Value =
        std::fs::read_to_string(folder.path().join("tokenizer.json")).unwrap().parse().unwrap();
    tokenizer["post_processor"] =
        json!({ "type": "BertProcessing", "cls": ["<|im_start|>", 256], "sep": ["<|im_end|>", 257] });
    write(folder.path(), "tokenizer.json", tokenizer);
    folder
}

fn list_modules(folder: &Path, modules: &[(&str, &str)]) {
    let module = |(path, class): &(&str, &str)| json!({ "path": path, "type": format!("sentence_transformers.models.{class}") });
    write(folder, "modules.json", modules.iter().map(module).collect());
}

fn numbers(value: &Value) -> Vec<f64> {
    serde_json::from_value(value.clone()).unwrap()
}

fn embedding(server: &Server, body: Value) -> Vec<f64> {
    numbers(&server.ok(EMBEDDINGS, &body)["data"][0]["embedding"])
}

fn assert_close(got: &[f64], expected: &[f64]) {
    assert!(
        got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5),
        "{got:?} for {expected:?}"
    );
}

fn unit(vector: &[f64]) -> Vec<f64> {
    let length = vector.iter().map(|value| value * value).sum::<f64>().sqrt();
    vector.iter().map(|value| value / length).collect()
}

#[test]
fn the_checkpoint_s_files_decide_pooling_normalizing_and_length() {
    let folder = encoder("BertModel", json!({ "matryoshka_dimensions": [8] }));
    let plain = Server::on(&folder, "");
    let rows = plain
        .ok("/pooling", &json!({ "input": "abc", "task": "token_embed", "use_activation": false }))["data"]
        [0]["data"]
        .take();
    let rows = Vec::from_iter(rows.as_array().unwrap().iter().map(numbers));
    assert_close(&embedding(&plain, json!({ "input": "abc" })), &unit(&rows[0]));
    assert_close(
        &embedding(&plain, json!({ "input": [256, 97, 98, 99, 257], "dimensions": 8 })),
        &unit(&rows[0][..8]),
    );

    list_modules(folder.path(), &[("", "Transformer"), ("1_Pooling", "Pooling")]);
    write(
        folder.path(),
        "1_Pooling/config.json",
        json!({ "pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true }),
    );
    write(folder.path(), "sentence_bert_config.json", json!({ "max_seq_length": 5, "do_lower_case": true }));
    let server = Server::on(&folder, "");
    let mean = Vec::from_iter((0..96).map(|at| rows.iter().map(|row| row[at] / 5.0).sum()));
    assert_close(&embedding(&server, json!({ "input": "aBC" })), &mean);
    assert_close(&embedding(&server, json!({ "input": "abcdef", "truncate_prompt_tokens": -1 })), &mean);
    let from_the_left = json!({ "input": "abcdef", "truncate_prompt_tokens": 2, "truncation_side": "left" });
    assert_eq!(embedding(&server, from_the_left), embedding(&server, json!({ "input": [[102, 257]] })));
    for (body, phrase) in [
        (json!({ "input": ["a", "abcd"] }), "the input at index 1 has at least 6 tokens"),
        (json!({ "input": [] }), "1 to 1024"),
        (json!({ "input": [[]] }), "must not be empty"),
        (json!({ "input": [300] }), "token id 300"),
        (json!({ "input": "a", "dimensions": 9 }), "one of [8]"),
        (json!({ "input": "a", "normalize": true }), "use_activation"),
        (json!({ "input": "a", "truncate_prompt_tokens": 6 }), "5 at most"),
        (json!({}), "input or messages"),
    ] {
        assert_refused(&server, EMBEDDINGS, &body, phrase);
    }
    assert_refused(&server, "/classify", &json!({ "input": "a" }), "only embed and token_embed");
    assert_refused(&server, CHAT, &chat(json!({})), "generates no text");

    let last = Server::on(&folder, r#"--pooler-config {"pooling_type":"LAST","use_activation":true}"#);
    assert_close(&embedding(&last, json!({ "input": "abc" })), &unit(&rows[4]));
    assert!(refusal(&mut command(folder.path(), "--pooler-config.step_tag_id 1")).contains("step_tag_id"));
    assert!(
        refusal(command(folder.path(), "--max-model-len 41").env("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1"))
            .contains("40 positions")
    );
}

#[test]
fn a_decoder_embeds_when_it_is_told_to_in_every_encoding() {
    let folder = checkpoint();
    assert_refused(&Server::tiny(""), EMBEDDINGS, &json!({ "input": "a" }), "--runner pooling");
    let server = Server::on(&folder, "--runner pooling --served-model-name é");
    let batch = server.ok(EMBEDDINGS, &json!({ "input": ["Hi", "<|im_start|>user\nHi<|im_end|>\n"] }));
    assert_eq!(batch["usage"]["prompt_tokens"], 2 + 10);
    let [first, second] = [0, 1].map(|index| numbers(&batch["data"][index]["embedding"]));
    assert_eq!(embedding(&server, json!({ "messages": [{ "role": "user", "content": "Hi" }] })), second);
    assert_eq!(server.metric("vllm:prompt_tokens_total", ""), 22.0);

    let body = json!({ "input": ["a", "Hi"], "encoding_format": "bytes", "endianness": "big" }).to_string();
    let mut reply =
        server.request("POST", EMBEDDINGS, &[("content-type", "application/json")], body.as_bytes());
    assert_eq!(reply.status(), 200);
    let metadata: Value = reply.headers()["metadata"].to_str().unwrap().parse().unwrap();
    assert_eq!(
        (&metadata["model"], &metadata["data"][1]["start"], &metadata["data"][1]["shape"]),
        (&json!("é"), &json!(384), &json!([96]))
    );
    let bytes = reply.body_mut().read_to_vec().unwrap();
    assert_close(
        &Vec::from_iter(bytes[384..].as_chunks().0.iter().map(|&bytes| f32::from_be_bytes(bytes).into())),
        &first,
    );

    let cohere = server.ok(
        "/v2/embed",
        &json!({ "texts": ["Hi"], "input_type": "search_query", "embedding_types": ["float", "ubinary"] }),
    );
    assert_eq!(numbers(&cohere["embeddings"]["float"][0]), first);
    assert_eq!(
        cohere["embeddings"]["ubinary"][0][0],
        first[..8].iter().fold(0, |bits, &value| 2 * bits + u8::from(value >= 0.0))
    );
    let score =
        server.ok(
            "/score",
            &json!({ "queries": "Hi", "documents": ["Hi", "<|im_start|>user\nHi<|im_end|>\n"] }),
        )["data"]
            .take();
    assert_close(
        &[0, 1].map(|at| score[at]["score"].as_f64().unwrap()),
        &[1.0, first.iter().zip(&second).map(|(a, b)| a * b).sum()],
    );
}

#[test]
fn a_cross_encoder_ranks_pairs_and_a_classifier_names_its_labels() {
    let folder = encoder("BertForSequenceClassification", json!({ "id2label": { "0": "fit" } }));
    let server = Server::on(&folder, "");
    let score = |body: Value| server.ok("/v1/score", &body)["data"][0]["score"].as_f64().unwrap();
    let documents = ["one", "two two", "3"];
    let scores = documents.map(|document| score(json!({ "text_1": "query", "text_2": document })));
    let logit = score(json!({ "text_1": "query", "text_2": "one", "use_activation": false }));
    assert_close(&[1.0 / (1.0 + (-logit).exp())], &scores[..1]);
    assert_eq!(
        score(
            json!({ "data_1": "query!", "data_2": "two two two", "max_tokens_per_query": 5, "max_tokens_per_doc": 7 })
        ),
        scores[1]
    );
    assert_eq!(
        score(json!({ "queries": ["query"], "items": ["two two two"], "truncate_prompt_tokens": 15 })),
        scores[1]
    );
    // The same tokens, all of one type.
    let joined = server.ok("/classify", &json!({ "input": "query<|im_end|>one" }))["data"][0].take();
    assert!(joined["label"] == "fit" && joined["probs"][0] != scores[0], "{joined}");

    let mut order = [0, 1, 2];
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let expected = order.map(|index| json!({ "index": index, "document": { "text": documents[index] }, "relevance_score": scores[index] }));
    for path in ["/rerank", "/v1/rerank", "/v2/rerank", "/invocations"] {
        assert_eq!(
            server.ok(path, &json!({ "query": "query", "documents": documents, "top_n": 2 }))["results"],
            json!(expected[..2])
        );
    }
    assert_refused(
        &server,
        "/score",
        &json!({ "queries": ["a", "b"], "documents": documents }),
        "as many as the 3",
    );

    let folder = encoder("BertForSequenceClassification", json!({ "id2label": { "0": "no", "1": "yes" } }));
    let server = Server::on(&folder, "");
    let class = server.ok("/classify", &json!({ "input": "a" }))["data"][0].take();
    let probs = numbers(&class["probs"]);
    assert!(
        (probs[0] + probs[1] - 1.0).abs() < 1e-6
            && class["label"] == ["no", "yes"][usize::from(probs[1] > probs[0])],
        "{class}"
    );
    assert_refused(&server, "/rerank", &json!({ "query": "a", "documents": ["b"] }), "one label");
}

#[test]
fn a_language_model_ranks_by_two_logits_at_the_end_of_its_template() {
    let folder = checkpoint();
    let template = r#"{{ instruction }}:{% for m in messages if m.role in ["query", "document"] %}{{ m.content }}|{% endfor %}?"#;
    write_template(&folder, template);
    let labels = json!({ "query": "do:ab|cd|?", "items": [""], "label_token_ids": [b'y', b'n'] });
    let expected =
        Server::on(&folder, "").ok("/generative_scoring", &labels)["data"][0]["score"].as_f64().unwrap();
    list_modules(folder.path(), &[("", "Transformer"), ("1_LogitScore", "LogitScore")]);
    write(
        folder.path(),
        "1_LogitScore/config.json",
        json!({ "true_token_id": b'y', "false_token_id": b'n' }),
    );
    let server = Server::on(&folder, "");
    let body =
        json!({ "queries": "ab", "documents": "cdefg", "instruction": "do", "truncate_prompt_tokens": 10 });
    assert_close(&[server.ok("/score", &body)["data"][0]["score"].as_f64().unwrap()], &[expected]);
}
