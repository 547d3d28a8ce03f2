//! Logits against candle-transformers, which shares no code with our families.

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::{gemma3, llama, mistral, phi3, qwen2, qwen3};
use serde::de::DeserializeOwned;

use super::*;

/// Takes tokens and the position of the first, and gives the logits after the last.
type Peer = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>>;

fn files<T: DeserializeOwned>(folder: &Path) -> (T, VarBuilder<'static>) {
    let shard = |index| {
        candle_core::safetensors::load(folder.join(format!("shard-{index}.safetensors")), &Device::Cpu)
    };
    let tensors = (0..2).flat_map(|index| shard(index).unwrap()).collect();
    let config = serde_json::from_value(read_json(&folder.join("config.json")).unwrap().into()).unwrap();
    (config, VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu))
}

/// Compares the whole vocabulary's logits after a prompt, and after each of a few more tokens.
fn compare(folder: &Path, prompt_len: usize, max_tokens: usize, mut peer: Peer) {
    let mode = LogprobsMode { processed: false, logits: true };
    let logprobs = Some(Logprobs { top: VOCAB_SIZE, token_ids: None, mode });
    let prompt = random_tokens(1, prompt_len);
    let request =
        [spec(prompt.clone(), max_tokens, Sampling { logprobs, temperature: 0.0, ..Sampling::default() })];
    let replies = [cpu(2), Box::new(sconce_ops::Reference)].map(|backend| {
        generate(&start(load(folder, backend, Precision::F32, 100).unwrap(), CONFIG), &request).remove(0)
    });

    let (mut input, mut position) = (prompt, 0);
    for step in 0..max_tokens {
        let logits = peer(&Tensor::new(vec![input.clone()], &Device::Cpu).unwrap(), position).unwrap();
        let expected = logits.flatten_all().unwrap().to_vec1::<f32>().unwrap();
        for reply in &replies {
            let got = &reply.choices[0][step].scores.as_ref().unwrap().alternatives;
            assert_eq!(got.len(), expected.len());
            let worst =
                got.iter().map(|&(id, logit)| (logit - expected[id as usize]).abs()).fold(0.0, f32::max);
            assert!(worst < 5e-4, "step {step} is off by {worst}");
        }
        position += input.len();
        input = vec![replies[0].choices[0][step].id];
    }
}

#[test]
fn llama_with_llama3_rope_scaling() {
    let scaling = json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    });
    for changes in
        [json!({ "rope_scaling": scaling }), json!({ "tie_word_embeddings": true, "num_key_value_heads": 6 })]
    {
        let folder = checkpoint("Llama", changes);
        let (config, weights) = files::<llama::LlamaConfig>(folder.path());
        let config = config.into_config(false);
        let mut cache = llama::Cache::new(true, DType::F32, &config, &Device::Cpu).unwrap();
        let model = llama::Llama::load(weights, &config).unwrap();
        compare(folder.path(), 70, 5, Box::new(move |tokens, at| model.forward(tokens, at, &mut cache)));
    }
}

#[test]
fn mistral_with_and_without_a_window() {
    // candle applies the window only to a prompt, and counts it without the token itself.
    for (window, max_tokens) in [(None, 5), (Some(20), 1)] {
        let folder = checkpoint("Mistral", json!({ "sliding_window": window }));
        let (config, weights) = files::<mistral::Config>(folder.path());
        let config = mistral::Config { sliding_window: window.map(|window| window - 1), ..config };
        let mut model = mistral::Model::new(&config, weights).unwrap();
        compare(folder.path(), 70, max_tokens, Box::new(move |tokens, at| model.forward(tokens, at)));
    }
}

#[test]
fn qwen2_with_biases_and_a_window_that_is_off() {
    let folder = checkpoint(
        "Qwen2",
        json!({ "sliding_window": 8, "use_sliding_window": false, "max_window_layers": 0 }),
    );
    let (config, weights) = files::<qwen2::Config>(folder.path());
    // candle does not read the switch.
    let mut model =
        qwen2::ModelForCausalLM::new(&qwen2::Config { sliding_window: 512, ..config }, weights).unwrap();
    compare(folder.path(), 70, 5, Box::new(move |tokens, at| model.forward(tokens, at)));
}

#[test]
fn qwen3_with_head_norms_and_a_tied_head() {
    for attention_bias in [false, true] {
        let changes = json!({
            "head_dim": 64, "tie_word_embeddings": true, "attention_bias": attention_bias,
            "use_sliding_window": false, "max_window_layers": 2,
        });
        let folder = checkpoint("Qwen3", changes);
        let (config, weights) = files::<qwen3::Config>(folder.path());
        let mut model = qwen3::ModelForCausalLM::new(&config, weights).unwrap();
        compare(folder.path(), 70, 5, Box::new(move |tokens, at| model.forward(tokens, at)));
    }
}

#[test]
fn gemma3_with_its_two_ropes() {
    // candle scales by the head size, and applies the window to a prompt, counted without the token itself.
    let changes = json!({ "query_pre_attn_scalar": 32, "attention_bias": false, "num_key_value_heads": 1 });
    let folder = checkpoint("Gemma3", changes);
    let (config, weights) = files::<gemma3::Config>(folder.path());
    let mut model =
        gemma3::Model::new(false, &gemma3::Config { sliding_window: 23, ..config }, weights).unwrap();
    compare(folder.path(), 70, 1, Box::new(move |tokens, at| model.forward(tokens, at)));
}

#[test]
fn phi3() {
    let folder = checkpoint("Phi3", json!({}));
    let (config, weights) = files(folder.path());
    let mut model = phi3::Model::new(&config, weights).unwrap();
    compare(folder.path(), 40, 4, Box::new(move |tokens, position| model.forward(tokens, position)));
}
