//! A mixture of experts, routed on the host. Only the experts' GEMMs run on the device.

use std::sync::Arc;

use candle_core::{Device, Result, Tensor};

use super::{load, store};
use crate::{ActFn, Activation, Backend, LinearWeight};

pub struct Expert {
    pub gate_up: Arc<dyn LinearWeight>,
    pub down: Arc<dyn LinearWeight>,
}

#[derive(Clone, Copy)]
pub struct Moe<'a> {
    pub experts: &'a [Expert],
    pub top_k: usize,
    /// Whether the weights of a row's chosen experts are scaled to add up to 1.
    pub renormalize: bool,
    pub act_fn: ActFn,
}

/// A row's results are added in the order of the experts, so its sum does not depend on the other rows.
pub fn moe<B: Backend + ?Sized>(
    backend: &B,
    x: &Activation,
    router_logits: &Activation,
    moe: Moe,
) -> Result<Activation> {
    let probabilities = candle_nn::ops::softmax_last_dim(&load(backend, router_logits)?)?.to_vec2::<f32>()?;
    // Each expert's rows, and their weights.
    let mut routed = vec![(Vec::new(), Vec::new()); moe.experts.len()];
    for (row, probabilities) in (0u32..).zip(probabilities) {
        let mut chosen = Vec::from_iter(0..moe.experts.len());
        chosen.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
        chosen.truncate(moe.top_k);
        let total =
            if moe.renormalize { chosen.iter().map(|&expert| probabilities[expert]).sum() } else { 1.0 };
        for expert in chosen {
            routed[expert].0.push(row);
            routed[expert].1.push(probabilities[expert] / total);
        }
    }
    let x = load(backend, x)?;
    let mut sum = vec![0.0; x.elem_count()];
    for (Expert { gate_up, down }, (rows, weights)) in moe.experts.iter().zip(routed) {
        if rows.is_empty() {
            continue;
        }
        let own = store(backend, x.index_select(&Tensor::new(&rows[..], &Device::Cpu)?, 0)?)?;
        let inner = backend.gated_activation(&gate_up.linear(&own, None)?, moe.act_fn)?;
        let results = load(backend, &down.linear(&inner, None)?)?.to_vec2::<f32>()?;
        for ((row, weight), result) in rows.into_iter().zip(weights).zip(results) {
            let sum = &mut sum[row as usize * result.len()..];
            sum.iter_mut().zip(result).for_each(|(sum, element): (&mut f32, _)| *sum += weight * element);
        }
    }
    store(backend, Tensor::from_vec(sum, x.shape(), &Device::Cpu)?)
}
