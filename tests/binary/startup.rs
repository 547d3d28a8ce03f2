//! A start that cannot work says why, and what to do.

use serde_json::json;

use crate::harness::*;

#[test]
fn each_obstacle_has_one_message_with_its_remedy() {
    let (folder, taken) = (checkpoint(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    // Without weights, these can only be found before the weights are read.
    std::fs::remove_file(folder.path().join("shard-0.safetensors")).unwrap();
    for (flags, phrases) in [
        (format!("--port {}", taken.local_addr().unwrap().port()).as_str(), ["already in use", "--port"]),
        ("--kv-cache-memory-bytes 100K", ["512 tokens needs", "lower --max-model-len"]),
        ("--max-model-len 1K", ["512 tokens", "VLLM_ALLOW_LONG_MAX_MODEL_LEN"]),
        (r#"--hf-overrides {"architectures":["Mamba"]}"#, ["Mamba", "LlamaForCausalLM"]),
        ("--device cuda:99", ["cuda:99", "--device cpu"]),
        ("-tp 3", ["--tensor-parallel-size 3", "The sizes that work are 1, 2"]),
        ("-tp 2 -pp 4", ["--pipeline-parallel-size 4", "--tensor-parallel-size 8"]),
        ("-dp 4 -dpl 2", ["--data-parallel-size-local", "behind a router"]),
        ("--kv-offloading-size 1 --no-enable-prefix-caching", ["offloading", "--no-enable-prefix-caching"]),
        ("--kv-offloading-size 1e9", ["--kv-offloading-size", "Lower it"]),
        ("--chat-template nowhere.jinja", ["nowhere.jinja", "Check the path"]),
        ("--chat-template {%if", ["--chat-template", "syntax error"]),
        ("--override-generation-config.top_p 7", ["top_p", "--generation-config vllm"]),
        ("--ssl-certfile nowhere.pem", ["nowhere.pem", "cannot read"]),
        ("--uds nowhere/socket", ["--uds nowhere/socket", "folder does not exist"]),
        (r#"--allowed-origins ["*"] --allowed-methods ["("]"#, ["--allowed-methods", "cannot have"]),
        ("--tokenizer ./nowhere", ["./nowhere", "Check the path"]),
        ("--enable-auto-tool-choice", ["--tool-call-parser", "chat template"]),
        ("--fingerprint-mode custom", ["--fingerprint-value", "needs"]),
        ("--kv-cache-dtype fp8 --kv-cache-dtype-skip-layers 0", ["--kv-cache-dtype-skip-layers", "bfloat16"]),
        ("", ["no shard-0.safetensors", "download"]),
    ] {
        let message = refusal(&mut command(folder.path(), flags));
        let dummy = if flags.is_empty() { "" } else { "--load-format dummy" };
        assert_eq!(refusal(&mut command(folder.path(), &format!("{flags} {dummy} --dry-run"))), message);
        assert!(
            message.lines().count() == 1 && phrases.iter().all(|phrase| message.contains(phrase)),
            "{message}"
        );
    }
    assert!(refusal(&mut command(folder.path().join("gone"), "")).contains("does not exist"));
    assert!(
        refusal(command(folder.path(), "").env("VLLM_MAX_N_SEQUENCES", "many"))
            .contains("VLLM_MAX_N_SEQUENCES")
    );
}

#[test]
fn a_dry_run_reads_the_tokenizer_and_the_shapes_and_makes_no_socket() {
    let folder = checkpoint();
    let socket = folder.path().join("socket");
    drop(std::os::unix::net::UnixListener::bind(&socket).unwrap());
    assert!(
        command(folder.path(), "--dry-run --uds").arg(&socket).output().unwrap().status.success()
            && socket.exists()
    );
    let both = |flags: &str| {
        ["", "--dry-run"].map(|dry| refusal(&mut command(folder.path(), &format!("{flags} {dry}"))))
    };
    let [start, dry_run] = both("--hf-overrides.intermediate_size 64");
    assert!(start == dry_run && start.contains("mlp"), "{start}{dry_run}");
    std::fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
    let [start, dry_run] = both("");
    assert!(start == dry_run && start.contains("tokenizer.json"), "{start}{dry_run}");
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_build_without_cuda_says_so_where_there_is_a_gpu() {
    let (folder, driver) = (checkpoint(), tempfile::tempdir().unwrap());
    for (status, says_so) in [(0, true), (100, false)] {
        std::fs::write(
            driver.path().join("driver.c"),
            format!("int cuInit(unsigned flags) {{ return {status}; }}"),
        )
        .unwrap();
        let mut compile = std::process::Command::new("cc");
        assert!(
            compile
                .args(["-shared", "-o", "libcuda.so.1", "driver.c"])
                .current_dir(&driver)
                .status()
                .unwrap()
                .success()
        );
        let server =
            Server::start(command(folder.path(), "--device auto").env("LD_LIBRARY_PATH", driver.path()));
        assert_eq!(server.start_log.contains("--features cuda"), says_so, "{}", server.start_log);
    }
}

#[test]
fn dummy_weights_with_a_tokenizer_from_elsewhere_and_a_longer_context() {
    let (whole, bare) = (checkpoint(), tempfile::tempdir().unwrap());
    std::fs::copy(whole.path().join("config.json"), bare.path().join("config.json")).unwrap();
    let flags = r#"--load-format dummy --rope-scaling {"rope_type":"yarn","factor":4} --tokenizer"#;
    let server = Server::start(command(bare.path(), flags).arg(whole.path()));
    assert_eq!(server.ok(CHAT, &chat(json!({})))["usage"]["completion_tokens"], 8);
    assert_eq!(server.ok("/tokenize", &json!({ "prompt": "" }))["max_model_len"], 2048);
}

#[test]
fn a_model_without_a_chat_template_still_completes_text() {
    let folder = checkpoint();
    std::fs::remove_file(folder.path().join("tokenizer_config.json")).unwrap();
    let server = Server::on(&folder, "");
    let (status, reply) = server.post(CHAT, &chat(json!({})));
    assert!(status == 400 && reply.to_string().contains("--chat-template"), "{reply}");
    assert_eq!(server.complete(json!({}))["finish_reason"], "length");

    write_template(&folder, "\u{feff}{% if true %}\r\nQ\r\n{% endif %}\r\n");
    let server = Server::on(&folder, "");
    assert_eq!(server.ok("/tokenize", &chat(json!({})))["tokens"], json!(b"Q\n"));
}

#[test]
fn dtype_sets_the_type_of_the_cache() {
    for (flags, dtype) in [
        ("", "bfloat16"),
        ("--dtype float32", "float32"),
        ("--dtype float --kv-cache-dtype float16", "float16"),
    ] {
        Server::tiny(flags).assert_cache_dtype(dtype);
    }
}

#[test]
fn a_new_rope_base_wins_wherever_the_config_has_its_own() {
    let own = json!({ "rope_theta": 5000 });
    for (family, spelling) in [
        ("Llama", json!({ "rope_parameters": own })),
        ("Qwen3_5", json!({ "text_config": { "rope_parameters": own } })),
        ("Gemma3", json!({ "rope_parameters": { "full_attention": own } })),
    ] {
        let [plain, nested] = [json!({}), spelling].map(|changes| {
            let folder = checkpoint_with(family, changes);
            ["", "--rope-theta 7"].map(|flags| Server::on(&folder, flags).complete(json!({ "logprobs": 0 })))
        });
        assert!(plain == nested && plain[0] != plain[1], "{family}");
    }
}

#[test]
fn a_shard_with_only_tensors_that_are_never_loaded_is_not_needed() {
    let folder = checkpoint();
    let path = folder.path().join("model.safetensors.index.json");
    let index = std::fs::read_to_string(&path)
        .unwrap()
        .replace(r#"map":{"#, r#"map":{"mtp.fc.weight":"absent.safetensors","#);
    std::fs::write(path, index).unwrap();
    assert_eq!(Server::on(&folder, "").complete(json!({}))["finish_reason"], "length");
}
