use std::collections::BTreeSet;

use serde_json::json;

use sconce_worker::Length;

use super::values::{cores, size};
use super::*;

fn parse_line(line: &str) -> Result<(ServeArgs, Remarks), String> {
    parse_serve(line).map_err(|error| format!("{error:#}"))
}

fn args(line: &str) -> ServeArgs {
    parse_line(line).unwrap().0
}

fn with_config(contents: impl AsRef<[u8]>, line: &str) -> Result<ServeArgs, String> {
    let file = tempfile::Builder::new().suffix(".yaml").tempfile().unwrap();
    std::fs::write(&file, contents).unwrap();
    let (mut args, _) = parse_line(&format!("--config {} {line}", file.path().display()))?;
    args.config = None;
    Ok(args)
}

#[test]
fn every_spelling_of_a_flag_is_the_same_flag() {
    let canonical = format!("{:?}", args("m --max-model-len 16384 --gpu-memory-utilization 0.5"));
    for line in [
        "--model m --max_model_len=16K --gpu-memory-util 0.5",
        "--max-model-len 1 --device-memory-utilization=.5 m --max-model 16.384k",
    ] {
        assert_eq!(format!("{:?}", args(line)), canonical, "{line}");
    }
    assert_eq!(args("m --kv-cache-memory 1.5g").engine.kv_cache_memory_bytes, Some(1_500_000_000));
    assert_eq!(args("m --max-model-len -1").engine.max_model_len, Some(Length::Auto));
    assert_eq!(args("m --max-logprobs -1").chat.max_logprobs, usize::MAX);
    assert_eq!(args("--hf-token --port 1 m").loading.hf_token, None);
}

#[test]
fn switches_turn_off_and_the_last_wins() {
    let (args, remarks) = parse_line(
        "m --enable-prefix-caching --no-enable_prefix_caching --async-scheduling --no-async-sched",
    )
    .unwrap();
    assert_eq!((args.engine.enable_prefix_caching, args.engine.async_scheduling), (Some(false), Some(false)));
    assert_eq!(remarks.repeated, ["enable-prefix-caching", "async-scheduling"]);
}

#[test]
fn lists_run_to_the_next_flag() {
    let args = args("m --served-model-name a b --api-key=k=1 --port 1");
    assert_eq!(
        (args.http.served_model_name, args.http.api_key),
        (vec!["a".into(), "b".into()], vec!["k=1".into()])
    );
}

#[test]
fn dotted_keys_nest_merge_and_keep_their_underscores() {
    let line = r#"m --hf_overrides {"a":{"x":1}} --hf-overrides.a.y_z 2K --hf-overrides.b=yarn --hf-overrides.c+ 1,q
        --hf-overrides.c+ true --hf-overrides.d -0.5"#;
    let expected = json!({ "a": { "x": 1, "y_z": 2048 }, "b": "yarn", "c": [1, "q", true], "d": -0.5 });
    assert_eq!(json!(args(line).loading.hf_overrides), expected);
}

#[test]
fn flags_that_only_tune_vllm_are_accepted_and_listed() {
    let line = r#"m -O2 -cc.mode=none --enforce-eager --kernel-config {"a":0} -tp None -dcp 1 --no-enable-lora
        --cudagraph-capture-sizes 1 2 --swap-space 4 --task generate"#;
    let ignored = "compilation-config cudagraph-capture-sizes decode-context-parallel-size kernel-config swap-space tensor-parallel-size";
    assert_eq!(parse_line(line).unwrap().1.ignored.join(" "), ignored);
    let moot = r#"m --mamba-ssm-cache-dtype float32 --monokernel --model-share-config {}
        --media-io-kwargs {"video":{"num_frames":4},"image":{"rgba_background_color":[255,255,255]}}"#;
    assert_eq!(
        parse_line(moot).unwrap().1.ignored,
        ["mamba-ssm-cache-dtype", "model-share-config", "monokernel"]
    );
    for level in ["-O3", "-O=3", "-O 3"] {
        assert_eq!(parse_line(&format!("{level} m")).unwrap().1.given, ["--optimization-level 3"]);
    }
}

#[test]
fn what_is_lacking_or_mistyped_is_refused_by_name() {
    for (line, phrase) in [
        ("m --nnodes 2", "--nnodes 2 asks for serving one model from several processes"),
        ("m -tp 0", "--tensor-parallel-size"),
        ("m --weight-transfer-config.backend ipc", "\"ipc\" is not supported"),
        ("m --enable-prompt-embeds --grpc", "embeddings as input, which sconce does not support; --grpc"),
        ("m --ec-events-config.topic a", r#"--ec-events-config {"topic":"a"}"#),
        ("m --tool-call-parser glm45", "hermes, qwen3_xml"),
        ("m --structured-outputs-config.colour red", "the key colour"),
        ("m --structured-outputs-config.reasoning_parser glm45", "no reasoning parser"),
        ("m --kv-cache-dtype int8", "'int8' for '--kv-cache-dtype"),
        ("m --masked-token-ids 7 8", "--masked-token-ids 7 8 asks for masking"),
        ("m --mamba-ssm-cache-dtype float16", "--mamba-ssm-cache-dtype float16 asks for a narrower type"),
        (
            "m --media-io-kwargs.image.rgba_background_color [0,0,0]",
            "[0,0,0] for image.rgba_background_color",
        ),
        ("m --reasoning-effort-map.huge high", "none of none, minimal"),
        ("m --no-such-flag", "--no-such-flag is no flag"),
        ("m --max-num 4", "ambiguous"),
        ("m -port 1", "two dashes"),
        ("m --port", "--port needs a value"),
        ("m --max-model-len 1.5K", "--max-model-len"),
        ("m --max-num-batched-tokens 0", "at least 1"),
        ("m --device tpu", "cuda:N"),
        ("m --hf-overrides {a}", "JSON object"),
        ("m --enforce-eager=maybe", "true or false"),
        ("m --model n", "one model"),
    ] {
        let message = parse_line(line).unwrap_err();
        assert!(message.contains(phrase), "{line}: {message}");
    }
}

#[test]
fn parsers_go_by_all_of_vllms_names() {
    use super::parsing::{ReasoningParser, ToolCallParser};
    let line = r#"m --enable-auto-tool-choice --tool-call-parser qwen3_coder --enable-reasoning --guided-decoding-backend x
        --structured-outputs-config {"backend":"xgrammar","reasoning_parser":"deepseek_r1"}"#;
    let parsing = args(line).parsing;
    assert_eq!(
        (parsing.tool_call_parser, parsing.enable_auto_tool_choice),
        (ToolCallParser::Qwen3Xml, Some(true))
    );
    assert_eq!(
        parsing.structured_outputs_config.unwrap().reasoning_parser,
        Some(ReasoningParser::DeepseekR1)
    );
    assert_eq!(args("m --tool-call-parser llama4_json").parsing.tool_call_parser, ToolCallParser::Llama3Json);
}

#[test]
fn a_checkpoint_s_own_quantization_may_be_named() {
    for method in ["awq", "compressed-tensors", "modelopt", "mxfp4"] {
        let quantization = args(&format!("m -q {method}")).loading.quantization;
        assert_eq!(quantization, Some(values::Quantization::Stored), "{method}");
    }
}

#[test]
fn secrets_stay_out_of_the_log() {
    assert_eq!(
        parse_line("m --api-key a b --hf-tok c").unwrap().1.given,
        ["--api-key ***", "--hf-token ***"]
    );
}

const CONFIG: &str = "# A comment
model: org/model
max_model_len: 16K
port: 1234   # another
revision: 0012e45
served-model-name:
  - 1.10
  - no
enable-prefix-caching: false
enforce-eager: True
enable-log-requests: yes
enable-lora: false
tokenizer:
hf-overrides:
  rope_scaling: {factor: 4.0}
";

#[test]
fn a_config_file_means_what_its_flags_mean_however_it_is_saved() {
    let expected = args(
        r#"org/model --max-model-len 16384 --port 1234 --revision 0012e45 --served-model-name 1.10 no
        --no-enable-prefix-caching --enforce-eager --enable-log-requests
        --hf-overrides {"rope_scaling":{"factor":4.0}}"#,
    );
    let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [
        CONFIG.into(),
        format!("---\n{}", CONFIG.trim_end().replace(": ", ":\u{a0}")).into_bytes(),
        windows.into_bytes(),
        utf16,
    ] {
        assert_eq!(format!("{:?}", with_config(contents, "").unwrap()), format!("{expected:?}"));
    }
    assert_eq!(with_config("# nothing\n", "m").unwrap().http.port, 8000);
}

#[test]
fn the_command_line_wins_over_the_config_file() {
    let args =
        with_config(CONFIG, "other --port 1 --enable-prefix-caching --hf-overrides.rope_scaling.type yarn")
            .unwrap();
    assert_eq!(
        (args.model_tag.unwrap(), args.http.port, args.engine.enable_prefix_caching),
        ("other".into(), 1, Some(true))
    );
    assert_eq!(
        json!(args.loading.hf_overrides),
        json!({ "rope_scaling": { "factor": 4.0, "type": "yarn" } })
    );
}

#[test]
fn a_mistake_in_a_config_file_is_placed() {
    for (contents, phrases) in [
        ("port: 1\nmax-modle-len: 2\n", ["max-modle-len", "line 2"]),
        ("host: a\n\nport: http\n", ["'http' for '--port", "line 3"]),
        ("host: a\ndtype: “half”\n", ["possible values", "line 2"]),
        ("port: 1\nhost: a\nport: 2\n", ["port", "line 3"]),
        ("port: 1\nenforce-eager: sometimes\n", ["true or false", "line 2"]),
        ("port: 1\n  host: [a\n", [".yaml", "line 2"]),
    ] {
        let message = with_config(contents, "m").unwrap_err();
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    }
}

#[test]
fn the_manual_lists_every_flag_under_what_becomes_of_it() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/from-vllm.md")).unwrap();
    let listed = |heading: &str| {
        let section = manual
            .split("\n### ")
            .find(|section| section.starts_with(heading))
            .unwrap()
            .split("\n## ")
            .next()
            .unwrap();
        BTreeSet::from_iter(section.split("`--").skip(1).map(|rest| rest.split(['`', ' ']).next().unwrap()))
    };
    let names =
        |list: &'static str| list.split_whitespace().map(|entry| entry.split(['=', '+']).next().unwrap());
    let command = Command::command();
    let own = command.find_subcommand("serve").unwrap().get_arguments().filter_map(clap::Arg::get_long);
    assert_eq!(&listed("The same") | &listed("sconce's own"), own.collect());
    assert_eq!(listed("Ignored"), names(foreign::IGNORED).collect());
    assert_eq!(listed("Refused"), foreign::REFUSED.iter().flat_map(|group| names(group.1)).collect());
}

#[test]
fn a_card_s_size_is_in_gib_however_it_is_spelled() {
    for text in ["80", "80G", "80g", "80GB", "80 GiB", "81920M", "81920MiB", "85899345920"] {
        assert_eq!(values::card_size(text).unwrap(), 80 << 30, "{text}");
    }
    assert!(["0", "80M", "big", "-1"].iter().all(|text| values::card_size(text).is_err()));
}

#[test]
fn sizes_and_core_lists() {
    let sizes = ["7", "16k", "16K", "1.5g", "2G", "0.001k", "1.1m"].map(|text| size(text).unwrap());
    assert_eq!(sizes, [7, 16_000, 16_384, 1_500_000_000, 2 << 30, 1, 1_100_000]);
    assert!(
        ["", "k", "1.5", "1.5K", "-1", "4GB", "99999999999T", "1é"].iter().all(|text| size(text).is_err())
    );
    assert_eq!(["auto", "0-3,8", "0-1|2-9"].map(|text| cores(text).unwrap()), [None, Some(5), Some(2)]);
}
