//! The sampling parameters and limits of a request that does not set its own.

use anyhow::{Context, Result};
use sconce_engine::Sampling;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub struct Defaults {
    pub sampling: Sampling,
    pub max_tokens: Option<usize>,
    /// A cap on `max_tokens`, even where the request sets that.
    pub max_tokens_cap: Option<usize>,
    pub eos_token_ids: Vec<u32>,
}

impl Defaults {
    /// Takes the sampling keys of a `generation_config.json`, and returns those that it found. With `binding`,
    /// `max_new_tokens` is a cap as well as a default.
    pub fn adopt(&mut self, config: &Map<String, Value>, binding: bool) -> Result<Map<String, Value>> {
        let mut found = Map::new();
        for (key, value) in config.iter().filter(|(_, value)| !value.is_null()) {
            let number = || value.as_f64().with_context(|| format!("{key} must be a number, not {value}"));
            let count = || Ok::<_, anyhow::Error>(Some(number()? as usize).filter(|&count| count > 0));
            let sampling = &mut self.sampling;
            match key.as_str() {
                "temperature" => sampling.temperature = number()? as f32,
                "top_p" => sampling.top_p = number()? as f32,
                "min_p" => sampling.min_p = number()? as f32,
                "top_k" => sampling.top_k = count()?,
                "presence_penalty" => sampling.presence_penalty = number()? as f32,
                "frequency_penalty" => sampling.frequency_penalty = number()? as f32,
                "repetition_penalty" => sampling.repetition_penalty = number()? as f32,
                "max_new_tokens" => {
                    (self.max_tokens, self.max_tokens_cap) = (count()?, count()?.filter(|_| binding))
                }
                _ => continue,
            }
            found.insert(key.clone(), value.clone());
        }
        Ok(found)
    }

    /// The `max_tokens` in effect. One that is `asked` above `max_len` is not lowered, so that the request is
    /// refused.
    pub(crate) fn output_limit(&self, asked: Option<usize>, max_len: usize) -> usize {
        match asked {
            Some(asked) if asked > max_len => asked,
            _ => asked.or(self.max_tokens).into_iter().chain(self.max_tokens_cap).fold(max_len, usize::min),
        }
    }

    /// Adds the config's `eos_token_id`, which is a number or a list.
    pub fn adopt_eos(&mut self, config: &Map<String, Value>) {
        let Some(value) = config.get("eos_token_id") else { return };
        let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        self.eos_token_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }
}
