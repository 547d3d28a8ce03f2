//! The server over a tiny hybrid model whose replies another program writes. `scripts/agents` uses it.
//!
//! usage: scripted_model TOKENIZER_JSON CHAT_TEMPLATE MAX_MODEL_LEN SERVED_NAME
//!
//! It prints its address. Then, for each prompt, it prints a line of JSON and reads the reply as a JSON string. The
//! model, its cache and any grammar run as usual: only the choice among the allowed tokens is dictated.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use sconce_chat::{
    ChatTemplate, Frontend, Parsers, ReasoningFormat, TemplateSettings, Tokenizer, ToolFormat,
};
use sconce_engine::*;
use sconce_models::testing::write_checkpoint;
use sconce_models::{Checkpoint, Model, read_json};
use sconce_ops::{Cpu, Isa, Precision};
use sconce_server::{CacheInfo, Metrics, ServerConfig, Socket};
use sconce_worker::Runner;
use serde_json::json;

const EOS: &str = "<|im_end|>";

struct Scripted {
    runner: Runner,
    tokenizer: Tokenizer,
    vocab_size: usize,
    /// Where each sequence has begun to compute, by how far it has come.
    starts: HashMap<usize, usize>,
    replies: HashMap<Vec<u32>, String>,
}

impl Scripted {
    /// The longest token that the mask allows and that continues the reply.
    fn next_token(&mut self, request: &SampleRequest) -> Result<u32, Fault> {
        let cached = self.starts.remove(&(request.prompt.len() + request.output.len()));
        if request.output.is_empty() {
            let prompt = self.tokenizer.decode(request.prompt)?;
            println!("{}", json!({ "prompt": prompt, "tokens": request.prompt.len(), "cached": cached }));
            let line = std::io::stdin().lines().next().ok_or("the script has ended")??;
            self.replies.insert(request.prompt.into(), serde_json::from_str(&line)?);
        }
        let written: usize = request.output.iter().map(|&id| self.tokenizer.bytes(id).len()).sum();
        let rest = &self.replies[request.prompt].as_bytes()[written..];
        let rest = if rest.is_empty() { EOS.as_bytes() } else { rest };
        let is_allowed =
            |id: &u32| request.mask.is_none_or(|mask| mask[*id as usize / 32] >> (id % 32) & 1 == 1);
        let fitting = (0..self.vocab_size as u32).filter(|&id| rest.starts_with(self.tokenizer.bytes(id)));
        let longest = fitting.filter(is_allowed).max_by_key(|&id| self.tokenizer.bytes(id).len());
        Ok(longest.unwrap_or_else(|| panic!("the grammar forbids {:?}", String::from_utf8_lossy(rest))))
    }
}

impl Executor for Scripted {
    fn cache_layout(&self) -> &CacheLayout {
        self.runner.cache_layout()
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        for span in spans {
            let began = self.starts.remove(&span.start).unwrap_or(span.start);
            self.starts.insert(span.start + span.rows(), began);
        }
        self.runner.forward(spans)
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.runner.drafts()
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        let mut masks = vec![vec![0; self.vocab_size.div_ceil(32)]; requests.len()];
        for (request, mask) in requests.iter().zip(&mut masks) {
            let id = self.next_token(request)?;
            mask[id as usize / 32] = 1 << (id % 32);
        }
        let dictated = requests.iter().zip(&masks).map(|(request, mask)| SampleRequest {
            mask: Some(mask),
            banned: Vec::new(),
            later_uniforms: Vec::new(),
            ..*request
        });
        self.runner.sample(&Vec::from_iter(dictated))
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        self.runner.collect()
    }
}

fn runner(vocab_size: usize, max_model_len: usize) -> Result<Runner, Fault> {
    let folder = tempfile::tempdir()?;
    let sizes = json!({
        "vocab_size": vocab_size, "max_position_embeddings": max_model_len, "hidden_size": 32, "intermediate_size": 32,
        "num_hidden_layers": 2, "head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1,
        "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    });
    write_checkpoint(folder.path(), "Qwen3_5", sizes)?;
    let checkpoint = Checkpoint::open(&folder.path().to_string_lossy(), "", &Default::default())?;
    let model = Model::declare(&read_json(&folder.path().join("config.json"))?, Default::default())?;
    let (shards, cpu) = (model.open_shards(&checkpoint)?, Cpu::new(Isa::available()[0], 1)?);
    Ok(Runner::load(model, &shards, Box::new(cpu), Precision::F32, 2 * max_model_len / PAGE_TOKENS)?)
}

#[tokio::main]
async fn main() -> Result<(), Fault> {
    let [_, tokenizer, template, max_model_len, name] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: scripted_model TOKENIZER_JSON CHAT_TEMPLATE MAX_MODEL_LEN SERVED_NAME".into());
    };
    let (source, max_model_len) = (std::fs::read_to_string(tokenizer)?, max_model_len.parse()?);
    let tokenizer = Tokenizer::new(&source)?;
    let vocab_size = (0..).take_while(|&id| tokenizer.entry(id).is_some()).count();
    let model = Scripted {
        runner: runner(vocab_size, max_model_len)?,
        tokenizer: Tokenizer::new(&source)?,
        vocab_size,
        starts: HashMap::new(),
        replies: HashMap::new(),
    };
    let config = EngineConfig {
        max_num_seqs: 4,
        max_num_batched_tokens: 2048,
        prefix_caching: true,
        priorities: false,
        overlap: false,
        seed: 0,
        speculation: None,
    };
    let limits = Limits { vocab_size, max_model_len, max_logprobs: 0, max_choices: 1, max_image_tokens: 0 };
    let engine = Engine::start(config, limits, Box::new(model), Arc::new(()))?;
    let template = ChatTemplate::new(TemplateSettings {
        source: Some(std::fs::read_to_string(template)?),
        tokenizer_config: serde_json::from_value(json!({ "eos_token": EOS }))?,
        ..Default::default()
    });
    let parsers = Parsers {
        tools: ToolFormat::of_template(&template),
        reasoning: ReasoningFormat::of_template(&template),
        ..Parsers::default()
    };
    let frontend = Frontend::new(engine, tokenizer, template, Default::default(), parsers, None);

    let (socket, minutes) = (Socket::bind("127.0.0.1", 0)?, Duration::from_secs(300));
    println!("{}", json!(socket.address().to_string()));
    let config = ServerConfig {
        served_names: vec![name.clone()],
        response_role: "assistant".into(),
        max_stop_strings: 4,
        stream_interval: 1,
        store_responses: true,
        keep_alive: minutes,
        client_timeout: minutes,
        step_timeout: minutes,
        ..ServerConfig::default()
    };
    let cache = CacheInfo { device: "CPU", prefix_caching: true, ..CacheInfo::default() };
    let metrics = Arc::new(Metrics::new(name, max_model_len, &cache, None)?);
    Ok(sconce_server::serve(socket, config, frontend, metrics).await?)
}
