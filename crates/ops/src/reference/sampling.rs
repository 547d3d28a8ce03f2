//! Sampling by sorting the whole vocabulary, with sums in F64.

use candle_core::Tensor;

use super::Reference;
use crate::host::HostSampler;
use crate::{Filters, LogprobsSpec, SampleError, SampleResults, SampleRow, SampledToken, TokenLogprobs};

impl HostSampler for Reference {
    fn sample(&self, logits: &Tensor, requests: &[SampleRow]) -> candle_core::Result<SampleResults> {
        let rows = logits.to_vec2::<f32>()?;
        Ok(requests.iter().map(|request| sample(&rows[request.row], request)).collect())
    }

    fn score(
        &self,
        logits: &Tensor,
        tokens: &[u32],
        report: &LogprobsSpec,
    ) -> candle_core::Result<Vec<TokenLogprobs>> {
        let rows = logits.to_vec2::<f32>()?;
        Ok(rows.iter().zip(tokens).map(|(row, &token)| score(row, token, report)).collect())
    }
}

fn best_first(logits: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    let log_sum = logits.iter().map(|&logit| (f64::from(logit) - max).exp()).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - max - log_sum).collect()
}

fn adjusted(mut logit: f32, token: u32, request: &SampleRow) -> f32 {
    if request.allowed.is_some_and(|allowed| !allowed.contains(&token)) || request.banned.contains(&token) {
        return f32::NEG_INFINITY;
    }
    logit += request.bias.iter().filter(|(id, _)| *id == token).map(|(_, bias)| bias).sum::<f32>();
    let penalties = request.penalties;
    let count = penalties.output.iter().filter(|&&id| id == token).count();
    if count > 0 || penalties.prompt.contains(&token) {
        logit = penalties.repeated(logit);
    }
    if count > 0 { logit - (penalties.frequency * count as f32 + penalties.presence) } else { logit }
}

fn filter(logits: &mut [f32], filters: Filters) {
    logits.iter_mut().for_each(|logit| *logit /= filters.temperature);
    let order = best_first(logits);
    let min = logits[order[0]] + filters.min_p.ln();
    for (rank, &token) in order.iter().enumerate() {
        if logits[token] < min || filters.top_k.is_some_and(|k| rank >= k) {
            logits[token] = f32::NEG_INFINITY;
        }
    }
    if filters.top_p < 1.0 {
        let (logprobs, mut before) = (log_softmax(logits), 0.0);
        for token in order {
            if before >= f64::from(filters.top_p) {
                logits[token] = f32::NEG_INFINITY;
            }
            before += logprobs[token].exp();
        }
    }
}

fn sample(raw: &[f32], request: &SampleRow) -> Result<SampledToken, SampleError> {
    if raw.iter().any(|logit| !logit.is_finite()) {
        return Err(SampleError::NotFinite);
    }
    let allows = |id: usize| {
        request.grammar.is_none_or(|mask| mask.get(id / 32).is_some_and(|word| word & 1 << (id % 32) != 0))
    };
    let raw: &Vec<f32> =
        &(0..raw.len()).map(|id| if allows(id) { raw[id] } else { f32::NEG_INFINITY }).collect();
    let mut logits: Vec<f32> =
        raw.iter().zip(0..).map(|(&logit, token)| adjusted(logit, token, request)).collect();
    let mut token = best_first(&logits)[0];
    if logits[token] == f32::NEG_INFINITY {
        return Err(SampleError::AllBanned);
    }
    if let Some(filters) = request.filters {
        filter(&mut logits, filters);
        let mut reached = 0.0;
        let crosses = |logprob: &f64| {
            reached += logprob.exp();
            reached > request.uniform
        };
        token = log_softmax(&logits).iter().position(crosses).unwrap_or(token);
    }
    let token = token as u32;
    let scores =
        request.report.map(|report| score(if report.processed { &logits } else { raw }, token, &report));
    Ok(SampledToken { token, scores })
}

fn score(logits: &[f32], token: u32, report: &LogprobsSpec) -> TokenLogprobs {
    let logprobs = log_softmax(logits);
    let value = |id: u32| if report.normalised { logprobs[id as usize] as f32 } else { logits[id as usize] };
    let listed = match report.tokens {
        Some(tokens) => tokens.to_vec(),
        None => best_first(logits).into_iter().take(report.top).map(|id| id as u32).collect(),
    };
    TokenLogprobs {
        score: value(token),
        rank: 1 + logits.iter().filter(|&&logit| logit > logits[token as usize]).count() as u32,
        alternatives: listed.into_iter().map(|id| (id, value(id))).collect(),
    }
}
