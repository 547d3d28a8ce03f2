//! The requests of a run and the pauses between them, all from one seed.

use std::time::Duration;

use fastrand::Rng;
use serde_json::{Value, json};

use super::BenchArgs;

const WORDS: &str = "time year people way day man thing woman life child world school state family student group country \
    problem hand part place case week company system program question work government number night point home water room \
    mother area money story fact month lot right study book eye job word business issue side kind head house service friend \
    father power hour game line end member law car city name team minute idea body back parent face level office door \
    health person art war history party result change morning reason research girl moment air teacher force food music";

pub struct Load<'a> {
    args: &'a BenchArgs,
    model: &'a str,
    is_chat: bool,
    rng: Rng,
    words: Vec<&'static str>,
    prefix: String,
}

impl<'a> Load<'a> {
    pub fn new(args: &'a BenchArgs, model: &'a str, is_chat: bool) -> Self {
        let (rng, words) = (Rng::with_seed(args.seed), WORDS.split(' ').collect());
        let mut load = Self { args, model, is_chat, rng, words, prefix: String::new() };
        load.prefix = load.text(args.random_prefix_len);
        load
    }

    fn text(&mut self, words: usize) -> String {
        (0..words).flat_map(|_| [" ", self.words[self.rng.usize(..self.words.len())]]).collect()
    }

    pub fn request(&mut self) -> Value {
        let args = self.args;
        let [words, tokens] = [args.random_input_len, args.random_output_len].map(|length| {
            let spread = (length as f64 * args.random_range_ratio) as usize;
            self.rng.usize(length - spread..=length + spread)
        });
        let prompt = self.prefix.clone() + &self.text(words);
        let mut body = json!({
            "model": self.model, "max_tokens": tokens, "ignore_eos": true,
            "stream": true, "stream_options": { "include_usage": true },
            "temperature": args.temperature, "top_p": args.top_p, "top_k": args.top_k,
        });
        match self.is_chat {
            true => body["messages"] = json!([{ "role": "user", "content": prompt }]),
            false => body["prompt"] = prompt.into(),
        }
        args.extra_body.iter().flatten().for_each(|(name, value)| body[name] = value.clone());
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        body
    }

    /// The time until the next request, as in a Poisson process.
    pub fn pause(&mut self) -> Duration {
        Duration::from_secs_f64((1.0 - self.rng.f64()).ln().abs() / self.args.request_rate)
    }
}
