//! The three ways in which replies write log-probabilities.

use sconce_chat::{Candidate, Logprob};
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use utoipa::ToSchema;

/// The lowest logprob that is written, since JSON has no infinity.
const FLOOR: f32 = -9999.0;

#[derive(Clone, Copy)]
pub enum Naming {
    Text,
    Ids,
}

impl Naming {
    fn of(self, candidate: &Candidate) -> String {
        match self {
            Self::Text => candidate.text.clone(),
            Self::Ids => format!("token_id:{}", candidate.id),
        }
    }
}

fn floored(candidate: &Candidate) -> f32 {
    candidate.logprob.max(FLOOR)
}

/// A JSON object that keeps its order, and the first of entries with the same key.
pub struct Entries<V>(Vec<(String, V)>);

impl<V: Serialize> Serialize for Entries<V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut map, mut seen) = (serializer.serialize_map(None)?, std::collections::HashSet::new());
        for (key, value) in self.0.iter().filter(|(key, _)| seen.insert(key)) {
            map.serialize_entry(key, value)?;
        }
        map.end()
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprobs {
    pub content: Vec<ChatLogprob>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatLogprob {
    #[serde(flatten)]
    token: TopLogprob,
    top_logprobs: Vec<TopLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TopLogprob {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

impl ChatLogprobs {
    pub fn new(logprobs: &[Logprob], naming: Naming) -> Self {
        let entry = |candidate: &Candidate| TopLogprob {
            token: naming.of(candidate),
            logprob: floored(candidate),
            bytes: candidate.text.clone().into(),
        };
        let position = |logprob: &Logprob| ChatLogprob {
            token: entry(&logprob.token),
            top_logprobs: logprob.alternatives.iter().map(entry).collect(),
        };
        Self { content: logprobs.iter().map(position).collect() }
    }
}

#[derive(Default, Serialize, ToSchema)]
pub struct TextLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    /// In characters.
    text_offset: Vec<usize>,
    #[schema(value_type = Vec<Option<std::collections::HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Entries<f32>>>,
}

impl TextLogprobs {
    /// Lists `top` alternatives at most, and moves `offset` past the token.
    pub fn push(&mut self, logprob: &Logprob, top: usize, naming: Naming, offset: &mut usize) {
        let (token, scored) = (&logprob.token, logprob.rank > 0);
        let candidates = [token].into_iter().chain(logprob.alternatives.iter().take(top));
        self.tokens.push(naming.of(token));
        self.token_logprobs.push(scored.then(|| floored(token)));
        self.top_logprobs
            .push(scored.then(|| Entries(candidates.map(|one| (naming.of(one), floored(one))).collect())));
        self.text_offset.push(*offset);
        *offset += token.text.chars().count();
    }
}

#[derive(Serialize, ToSchema)]
pub struct RankedLogprob {
    logprob: f32,
    rank: u32,
    decoded_token: String,
}

/// Null for the first token, and then each position's token and alternatives by id.
#[derive(Serialize, ToSchema)]
#[schema(value_type = Vec<Option<std::collections::HashMap<String, RankedLogprob>>>)]
pub struct PromptLogprobs(Vec<Option<Entries<RankedLogprob>>>);

impl PromptLogprobs {
    pub fn new(logprobs: &[Logprob], top: usize) -> Self {
        let entry = |(one, rank): (&Candidate, u32)| {
            (
                one.id.to_string(),
                RankedLogprob { logprob: floored(one), rank, decoded_token: one.text.clone() },
            )
        };
        let position = |logprob: &Logprob| {
            let candidates = [(&logprob.token, logprob.rank)]
                .into_iter()
                .chain(logprob.alternatives.iter().take(top).zip(1..));
            (logprob.rank > 0).then(|| Entries(candidates.map(entry).collect()))
        };
        Self(logprobs.iter().map(position).collect())
    }
}
