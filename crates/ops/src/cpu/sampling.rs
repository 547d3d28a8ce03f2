//! Sampling in a few passes over a row, without ever sorting the vocabulary.

use std::borrow::Cow;
use std::cmp::Ordering;

use super::math;
use crate::{Filters, LogprobsSpec, Penalties, SampleError, SampleRow, SampledToken, TokenLogprobs};

const BANNED: f32 = f32::NEG_INFINITY;
/// Weights are summed in F32 within a run of this length, and in F64 across runs.
const RUN: usize = 256;

type Candidate = (u32, f32);

fn best_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

#[inline(always)]
pub fn sample(raw: &[f32], request: &SampleRow) -> Result<SampledToken, SampleError> {
    if !math::all_finite(raw) {
        return Err(SampleError::NotFinite);
    }
    let masked = request.grammar.map(|mask| masked(raw, mask));
    let raw = masked.as_deref().unwrap_or(raw);
    let mut logits = restricted(raw, request);
    if request.penalties.apply() {
        penalise(logits.to_mut(), request.penalties);
    }
    let max = math::max(&logits);
    if max == BANNED {
        return Err(SampleError::AllBanned);
    }
    let token = match request.filters {
        None => position(&logits, max),
        Some(filters) => {
            filter(logits.to_mut(), max, filters);
            sample_index(&weights(&logits, max / filters.temperature), request.uniform)
        }
    };
    let token = token.ok_or(SampleError::NotFinite)? as u32;
    let Some(report) = &request.report else { return Ok(SampledToken { token, scores: None }) };
    Ok(SampledToken {
        token,
        scores: Some(score(if report.processed { &logits } else { raw }, token, report)),
    })
}

#[inline(always)]
pub fn score(logits: &[f32], token: u32, report: &LogprobsSpec) -> TokenLogprobs {
    let (mut max, mut log_sum) = (0.0, 0.0);
    if report.normalised {
        max = math::max(logits);
        log_sum = total(&weights(logits, max)).ln() as f32;
    }
    let scored = |id: u32| (id, logits[id as usize] - max - log_sum);
    let alternatives = match report.tokens {
        Some(tokens) => tokens.iter().map(|&id| scored(id)).collect(),
        None => best(logits, report.top).into_iter().map(|(id, _)| scored(id)).collect(),
    };
    let own = logits[token as usize];
    let rank = 1 + logits.iter().map(|&logit| u32::from(logit > own)).sum::<u32>();
    TokenLogprobs { score: scored(token).1, rank, alternatives }
}

fn masked(raw: &[f32], mask: &[u32]) -> Vec<f32> {
    let mut logits = vec![BANNED; raw.len()];
    for ((logits, raw), &word) in
        logits.chunks_mut(32).zip(raw.chunks(32)).zip(mask).filter(|(_, word)| **word != 0)
    {
        for (bit, (logit, &raw)) in logits.iter_mut().zip(raw).enumerate() {
            *logit = if word >> bit & 1 == 1 { raw } else { BANNED };
        }
    }
    logits
}

#[inline(always)]
fn position(logits: &[f32], wanted: f32) -> Option<usize> {
    let run = logits
        .chunks(RUN)
        .position(|run| run.iter().fold(false, |found, &logit| found | (logit == wanted)))?;
    Some(run * RUN + logits[run * RUN..].iter().position(|&logit| logit == wanted)?)
}

fn restricted<'a>(raw: &'a [f32], request: &SampleRow) -> Cow<'a, [f32]> {
    if request.allowed.is_none() && request.banned.is_empty() && request.bias.is_empty() {
        return raw.into();
    }
    let mut logits = if request.allowed.is_some() { vec![BANNED; raw.len()] } else { raw.to_vec() };
    for &token in request.allowed.unwrap_or_default() {
        logits[token as usize] = raw[token as usize];
    }
    for &token in request.banned {
        logits[token as usize] = BANNED;
    }
    for &(token, bias) in request.bias {
        logits[token as usize] += bias;
    }
    logits.into()
}

fn penalise(logits: &mut [f32], penalties: Penalties) {
    if penalties.repetition != 1.0 {
        let mut seen = vec![false; logits.len()];
        for token in penalties.prompt.iter().chain(penalties.output).map(|&token| token as usize) {
            if !std::mem::replace(&mut seen[token], true) {
                logits[token] = penalties.repeated(logits[token]);
            }
        }
    }
    if penalties.frequency != 0.0 || penalties.presence != 0.0 {
        let mut output = penalties.output.to_vec();
        output.sort_unstable();
        for same in output.chunk_by(|a, b| a == b) {
            logits[same[0] as usize] -= penalties.frequency * same.len() as f32 + penalties.presence;
        }
    }
}

#[inline(always)]
fn filter(logits: &mut [f32], max: f32, filters: Filters) {
    let max = max / filters.temperature;
    let min = max + filters.min_p.ln();
    for logit in logits.iter_mut() {
        let scaled = *logit / filters.temperature;
        *logit = if scaled < min { BANNED } else { scaled };
    }
    if let Some(&last) =
        filters.top_k.filter(|&k| k < logits.len()).map(|k| best(logits, k)).unwrap_or_default().last()
    {
        ban_after(logits, last);
    }
    if filters.top_p < 1.0
        && let Some(last) = nucleus_edge(logits, &weights(logits, max), max, filters.top_p)
    {
        ban_after(logits, last);
    }
}

/// Bans every token that ranks below `last`.
#[inline(always)]
fn ban_after(logits: &mut [f32], (last, edge): Candidate) {
    let (before, after) = logits.split_at_mut(last as usize + 1);
    for logit in before {
        *logit = if *logit < edge { BANNED } else { *logit };
    }
    for logit in after {
        *logit = if *logit <= edge { BANNED } else { *logit };
    }
}

/// The `count` best tokens in order. Most are turned away by one comparison with the worst kept so far.
fn best(logits: &[f32], count: usize) -> Vec<Candidate> {
    let count = count.min(logits.len());
    if count == 0 {
        return Vec::new();
    }
    let (mut kept, mut edge) = (Vec::<Candidate>::new(), None);
    for (token, &logit) in (0..).zip(logits) {
        if edge.is_none_or(|edge| logit > edge) {
            kept.push((token, logit));
            if kept.len() == 2 * count + 32 {
                edge = Some(kept.select_nth_unstable_by(count - 1, best_first).1.1);
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}

/// The token with which the best ones reach `top_p`. A histogram finds its neighbourhood; only that is sorted.
fn nucleus_edge(logits: &[f32], weights: &[f32], max: f32, top_p: f32) -> Option<Candidate> {
    const BINS: usize = 1024;
    const BINS_PER_NAT: f32 = 32.0;
    let bin = |logit: f32| (((max - logit) * BINS_PER_NAT) as usize).min(BINS - 1);
    let live =
        || (0..).zip(logits.iter().copied()).filter(|&(token, _): &Candidate| weights[token as usize] > 0.0);
    let weight = |token: u32| f64::from(weights[token as usize]);

    let mut masses = [0.0; BINS];
    live().for_each(|(token, logit)| masses[bin(logit)] += weight(token));
    let mut wanted = f64::from(top_p) * masses.iter().sum::<f64>();
    let mut reaches = |mass: f64| {
        let enough = mass >= wanted;
        wanted -= if enough { 0.0 } else { mass };
        enough
    };
    let edge_bin = masses.into_iter().position(&mut reaches)?;
    let mut near: Vec<Candidate> = live().filter(|&(_, logit)| bin(logit) == edge_bin).collect();
    near.sort_unstable_by(best_first);
    near.iter().find(|&&(token, _)| reaches(weight(token))).or(near.last()).copied()
}

#[inline(always)]
fn weights(logits: &[f32], max: f32) -> Vec<f32> {
    let mut weights = logits.to_vec();
    math::exp_shifted(&mut weights, max);
    weights
}

#[inline(always)]
fn total(weights: &[f32]) -> f64 {
    let mut total = 0.0;
    for run in weights.chunks(RUN) {
        total += f64::from(math::sum(run));
    }
    total
}

#[inline(always)]
fn sample_index(weights: &[f32], uniform: f64) -> Option<usize> {
    let mut left = uniform * total(weights);
    for (index, run) in weights.chunks(RUN).enumerate() {
        let mass = f64::from(math::sum(run));
        if left < mass {
            let crossing = run.iter().position(|&weight| {
                left -= f64::from(weight);
                left < 0.0
            });
            // Rounding can leave a sliver past the run's last token.
            return crossing
                .or_else(|| run.iter().rposition(|&weight| weight > 0.0))
                .map(|at| index * RUN + at);
        }
        left -= mass;
    }
    weights.iter().rposition(|&weight| weight > 0.0)
}
