//! Each operation in plain candle: slow, and easy to check by eye. These are [`Backend`]'s default bodies, the reference
//! for every kernel, and the last fallback of a GPU's self-test.
//!
//! They compute on the host in F32, so they need no kernel and no memory of the device. On a GPU each call waits for
//! the device, and so a step that has one is never captured in a graph.

mod moe;

use candle_core::{D, DType, Device, Result, Tensor, bail};

pub use self::moe::moe;
use crate::{ActFn, Activation, Backend, Gelu, LogitIds, Norm, PerLayerInputs, Pointwise, Rope};

fn load<B: Backend + ?Sized>(backend: &B, x: &Activation) -> Result<Tensor> {
    backend.download(x)?.to_dtype(DType::F32)
}

/// Makes an activation of a result on the host, rounded to the activations' type.
pub fn store<B: Backend + ?Sized>(backend: &B, host: Tensor) -> Result<Activation> {
    backend.upload(&host.to_dtype(backend.precision().dtype())?.contiguous()?)
}

pub fn rms_norm(x: &Tensor, norm: Norm) -> Result<Tensor> {
    let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(norm.eps))?.sqrt()?;
    x.broadcast_div(&rms)?.broadcast_mul(norm.weight)
}

pub fn add_norm<B: Backend + ?Sized>(
    backend: &B,
    x: &Activation,
    residual: Option<&Activation>,
    norm: Norm,
) -> Result<(Activation, Activation)> {
    let x = load(backend, x)?;
    let sum = residual.map_or(Ok(x.clone()), |residual| x + load(backend, residual)?)?;
    let normed = rms_norm(&sum, Norm { weight: &backend.to_host(norm.weight)?, ..norm })?;
    Ok((store(backend, normed)?, store(backend, sum)?))
}

pub fn add_layer_norm<B: Backend + ?Sized>(
    backend: &B,
    x: &Activation,
    residual: &Activation,
    norm: Norm,
    bias: &Tensor,
) -> Result<(Activation, Activation)> {
    let sum = (load(backend, x)? + load(backend, residual)?)?;
    let centred = sum.broadcast_sub(&sum.mean_keepdim(1)?)?;
    let normed = rms_norm(&centred, Norm { weight: &backend.to_host(norm.weight)?, ..norm })?;
    Ok((store(backend, normed.broadcast_add(&backend.to_host(bias)?)?)?, store(backend, sum)?))
}

pub fn gelu<B: Backend + ?Sized>(backend: &B, x: Activation, form: Gelu) -> Result<Activation> {
    let host = load(backend, &x)?;
    drop(x);
    store(backend, if form == Gelu::Tanh { host.gelu() } else { host.gelu_erf() }?)
}

/// The table's lines from one line of the grid to the next, down and across.
pub fn interpolation_steps(table: &Tensor, (height, width): (usize, usize)) -> Result<[f32; 2]> {
    let (side, across, _) = table.dims3()?;
    if side != across || side == 0 {
        bail!("interpolate: {table:?} is not square");
    }
    Ok([height, width].map(|lines| (side - 1) as f32 / lines.saturating_sub(1).max(1) as f32))
}

pub fn interpolate<B: Backend + ?Sized>(
    backend: &B,
    table: &Tensor,
    grid: (usize, usize),
    positions: &Tensor,
) -> Result<Activation> {
    let (table, positions) = (backend.to_host(table)?, backend.to_host(positions)?);
    let (lines, steps) =
        (Tensor::arange(0.0, table.dim(0)? as f32, &Device::Cpu)?, interpolation_steps(&table, grid)?);
    // Each line of the table counts by how near it is.
    let shares = |axis: usize| {
        let at = (positions.narrow(1, 1 + axis, 1)?.to_dtype(DType::F32)? * f64::from(steps[axis]))?;
        (1.0 - at.broadcast_sub(&lines)?.abs()?)?.relu()
    };
    let shares = shares(0)?.unsqueeze(2)?.broadcast_mul(&shares(1)?.unsqueeze(1)?)?;
    store(backend, shares.flatten_from(1)?.matmul(&table.flatten_to(1)?)?)
}

pub fn gated_activation<B: Backend + ?Sized>(
    backend: &B,
    gate_up: &Activation,
    act_fn: ActFn,
) -> Result<Activation> {
    let halves = load(backend, gate_up)?.chunk(2, 1)?;
    let gate = match act_fn {
        ActFn::Silu => halves[0].silu()?,
        ActFn::GeluTanh => halves[0].gelu()?,
    };
    store(backend, (gate * &halves[1])?)
}

pub fn gate_heads<B: Backend + ?Sized>(
    backend: &B,
    x: &Activation,
    projected: &Activation,
    head_dim: usize,
) -> Result<Activation> {
    let (rows, width) = (x.rows(), x.width());
    let gates = load(backend, projected)?
        .narrow(1, 0, 2 * width)?
        .reshape((rows, (), 2, head_dim))?
        .narrow(2, 1, 1)?;
    store(backend, (load(backend, x)? * candle_nn::ops::sigmoid(&gates.reshape((rows, width))?)?)?)
}

pub fn pointwise<B: Backend + ?Sized>(backend: &B, x: &Activation, terms: Pointwise) -> Result<Activation> {
    let x = load(backend, x)?;
    let sum = terms.added.map_or(Ok(x.clone()), |added| x + load(backend, added)?)?;
    store(backend, (sum * f64::from(terms.scale))?.clamp(terms.min, terms.max)?)
}

pub fn gate_per_layer_inputs<B: Backend + ?Sized>(
    backend: &B,
    gates: &Activation,
    inputs: PerLayerInputs,
) -> Result<Activation> {
    let first = inputs.first_column(gates)?;
    let own = |all: &Activation| load(backend, all)?.narrow(1, first, gates.width());
    let norm = Norm { weight: &backend.to_host(inputs.norm.weight)?, ..inputs.norm };
    let sum = (own(inputs.embedded)? + rms_norm(&own(inputs.projected)?, norm)?)?;
    store(backend, ((load(backend, gates)?.gelu()? * sum)? * std::f64::consts::FRAC_1_SQRT_2)?)
}

pub fn softcap<B: Backend + ?Sized>(backend: &B, mut logits: Activation, cap: f32) -> Result<Activation> {
    let capped = ((backend.download(&logits)? / f64::from(cap))?.tanh()? * f64::from(cap))?;
    backend.overwrite(&mut logits, 0, &capped).map(|()| logits)
}

pub fn cos_sin<B: Backend + ?Sized>(backend: &B, rope: &Rope, positions: &Tensor) -> Result<Activation> {
    let frequencies = Tensor::new(rope.frequencies.as_slice(), &Device::Cpu)?;
    let along =
        backend.to_host(positions)?.index_select(&Tensor::new(rope.axes.as_slice(), &Device::Cpu)?, 1)?;
    let angles = along.to_dtype(DType::F32)?.broadcast_mul(&frequencies)?;
    backend.upload(
        &(Tensor::cat(&[angles.cos()?, angles.sin()?], 1)? * f64::from(rope.magnitude))?.contiguous()?,
    )
}

pub fn concat<B: Backend + ?Sized>(backend: &B, left: &Activation, right: &Activation) -> Result<Activation> {
    store(backend, Tensor::cat(&[load(backend, left)?, load(backend, right)?], 1)?)
}

pub fn select<B: Backend + ?Sized>(backend: &B, x: &Activation, rows: &Tensor) -> Result<Activation> {
    store(backend, load(backend, x)?.index_select(&backend.to_host(rows)?, 0)?)
}

pub fn best_logits<B: Backend + ?Sized>(
    backend: &B,
    logits: &Activation,
    ids: &LogitIds,
) -> Result<Activation> {
    let ids = match ids {
        LogitIds::Range(ids) => (ids.start as u32..ids.end as u32).collect(),
        LogitIds::Table(ids) => backend.to_host(ids)?.to_vec1::<u32>()?,
    };
    let best = backend.download(logits)?.to_vec2::<f32>()?.into_iter().flat_map(|row| {
        let better = |best: (f32, &'_ u32), next: (f32, &'_ u32)| {
            best.0.is_finite() && (next.0 > best.0 || !next.0.is_finite())
        };
        let best =
            row.into_iter().zip(&ids).reduce(|best, next| if better(best, next) { next } else { best });
        best.map_or([f32::NAN; LogitIds::BEST_WIDTH], |(logit, &id)| [logit, id as f32, 0.0, 0.0])
    });
    backend.upload_logits(&Tensor::from_iter(best, &Device::Cpu)?.reshape((logits.rows(), ()))?)
}

pub fn spread_logits<B: Backend + ?Sized>(
    backend: &B,
    best: &Activation,
    vocabulary: usize,
) -> Result<Activation> {
    let mut logits = vec![-1e30f32; best.rows() * vocabulary];
    for (row, best) in logits.chunks_mut(vocabulary).zip(backend.download(best)?.to_vec2::<f32>()?) {
        for candidate in best.chunks(LogitIds::BEST_WIDTH) {
            row.get_mut(candidate[1] as usize).into_iter().for_each(|logit| *logit = candidate[0]);
        }
    }
    backend.upload_logits(&Tensor::from_vec(logits, (best.rows(), vocabulary), &Device::Cpu)?)
}
