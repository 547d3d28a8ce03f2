//! The speed of the two kernels that matter, on each instruction set: `cargo bench --bench kernels [-- WORDS]`.
//! Only the cases whose label has all those words are run.
//!
//! Each figure is the best of several passes over more data than the processor's caches hold.

use std::time::Instant;

use candle_core::{DType, Device, Result, Tensor};
use sconce_ops::*;

const WORKING_SET: usize = 256 << 20;
const PASSES: usize = 7;

fn is_wanted(label: &str) -> bool {
    std::env::args().skip(1).all(|word| word == "--bench" || label.contains(&word))
}

fn ones(rows: usize, width: usize) -> Result<sconce_ops::Activation> {
    Tensor::ones((rows, width), DType::F32, &Device::Cpu).map(Into::into)
}

/// `call` runs the kernel on one of `layers` sets of data, and does these many `flops` over these many `bytes`.
fn report(
    label: &str,
    layers: usize,
    flops: usize,
    bytes: usize,
    call: impl Fn(usize) -> Result<Activation>,
) -> Result<()> {
    let mut best = f64::MAX;
    for _ in 0..PASSES {
        let began = Instant::now();
        (0..layers).try_for_each(|layer| call(layer).map(drop))?;
        best = best.min(began.elapsed().as_secs_f64() / layers as f64);
    }
    println!("{label:48} {:7.1} GFLOP/s {:6.1} GB/s", flops as f64 / best / 1e9, bytes as f64 / best / 1e9);
    Ok(())
}

fn linear(
    (cpu, set): (&Cpu, &str),
    format: Option<Format>,
    shape @ (outputs, inputs): (usize, usize),
) -> Result<()> {
    let label = |rows| {
        format!(
            "{set} {} {outputs}x{inputs}, rows: {rows}.",
            format.map_or("BF16".into(), |format| format.to_string())
        )
    };
    let cases = Vec::from_iter([1usize, 4, 8, 16, 512].into_iter().filter(|&rows| is_wanted(&label(rows))));
    if cases.is_empty() {
        return Ok(());
    }
    let bytes = outputs
        * format.map_or(2 * inputs, |format| format.qweight_bytes(inputs) + format.scale_bytes(inputs));
    let (dense, quantized) = (
        DummyWeights::new(Precision::Bf16).shaped(shape),
        format.map(|format| QuantizedNoise::new(format, shape, false)),
    );
    let part = quantized.as_ref().map_or(Shard::Dense(&dense), |quantized| Shard::Quantized(quantized));
    let weights =
        (0..WORKING_SET / bytes).map(|_| cpu.linear_weight(&[part], 0)).collect::<Result<Vec<_>>>()?;
    for rows in cases {
        let (x, layers) = (ones(rows, inputs)?, weights.len().div_ceil(rows.div_ceil(16)));
        report(&label(rows), layers, 2 * rows * outputs * inputs, bytes, |layer| {
            weights[layer].linear(&x, None)
        })?;
    }
    Ok(())
}

fn attention((cpu, set): (&Cpu, &str), heads: usize, kv_heads: usize, head_dim: usize) -> Result<()> {
    const CONTEXT: usize = 2048;
    let label = |rows| format!("{set} attention {heads}/{kv_heads}x{head_dim} over {CONTEXT}, rows: {rows}.");
    let cases = Vec::from_iter([1usize, 512].into_iter().filter(|&rows| is_wanted(&label(rows))));
    if cases.is_empty() {
        return Ok(());
    }
    let bytes = 4 * CONTEXT * kv_heads * head_dim;
    let (layers, precision) = (WORKING_SET / bytes, Precision::Bf16);
    let table: Vec<u32> = (0..(CONTEXT / PAGE_TOKENS) as u32).collect();
    let shape = CacheShape::plain(layers, heads, kv_heads, head_dim, precision);
    let (mut device_runner, kv_layer) =
        (cpu.device_runner(&shape, table.len())?, |layer| KvLayer::new(0, layer));
    let last = |rows| Batch {
        tokens: vec![InputToken::Known(0); rows],
        groups: vec![vec![Span { start: CONTEXT - rows, rows, table: &table }]],
        logits_indices: vec![0],
        ..Batch::default()
    };
    let (qkv, cos_sin) = (ones(CONTEXT, (heads + 2 * kv_heads) * head_dim)?, ones(CONTEXT, head_dim)?);
    for layer in 0..layers {
        device_runner.forward(&last(CONTEXT), &mut |inputs| {
            inputs.cache.write(kv_layer(layer), &qkv, None, &cos_sin)
        })?;
    }
    for rows in cases {
        let (layers, flops) =
            (layers.div_ceil(rows.div_ceil(16)), 4 * rows * (CONTEXT - rows / 2) * heads * head_dim);
        device_runner.forward(&last(rows), &mut |inputs| {
            let queries = ones(rows, heads * head_dim)?;
            report(&label(rows), layers, flops, bytes, |layer| {
                inputs.cache.attend(kv_layer(layer), &queries, 0.1.into())
            })?;
            Ok(queries)
        })?;
    }
    Ok(())
}

fn main() -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let fastest = Cpu::new(Isa::available()[0], threads)?;
    let mut sets = Vec::from_iter(
        Bf16Dot::available()
            .into_iter()
            .map(|dot| (fastest.with_bf16_dot(dot), format!("{} dot", dot.name()))),
    );
    for isa in Isa::available() {
        sets.push((Cpu::new(isa, threads)?, isa.name().into()));
    }
    for (cpu, name) in &sets {
        let cpu = (cpu, name.as_str());
        // The shapes of SmolLM2-135M, and of a 7B model.
        for shape in [(576, 576), (3072, 576), (576, 1536), (3584, 18944)] {
            linear(cpu, None, shape)?;
        }
        Format::ALL.into_iter().try_for_each(|format| linear(cpu, Some(format), (3584, 18944)))?;
        attention(cpu, 9, 3, 64)?;
        attention(cpu, 16, 8, 128)?;
        attention(cpu, 28, 4, 128)?;
    }
    Ok(())
}
