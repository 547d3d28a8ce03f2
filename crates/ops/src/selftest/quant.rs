//! A case for GEMMs with quantized weights.

use std::io;
use std::ops::Range;

use candle_core::{Result, Tensor};
use fastrand::Rng;

use super::{Case, TestLimits, TestRun, on_host};
use crate::{
    ActFn, ActQuant, Backend, DummyWeights, Epilogue, FP4_GROUP, FP4_VALUES, FP8_MAX, Format, GemmInput,
    IntGroup, LinearWeight, Norm, Precision, Prologue, Quantized, SCALE_BLOCK, Shard, fp8_code, fp8_value,
};

/// The widest row that a GPU's norm takes.
const WIDEST_NORM: usize = 16384;
/// The global scale of NVFP4 activations.
const GLOBAL_SCALE: f32 = 300.0;

pub(super) struct Stored {
    format: Format,
    shape: (usize, usize),
    qweight: Vec<u8>,
    group_scales: Vec<u8>,
    scales: Vec<f32>,
    input_order: Option<Vec<u32>>,
}

impl Stored {
    /// With every code but NaN, and scales that keep a GEMM near 1.
    pub fn new(rng: &mut Rng, format: Format, shape @ (rows, inputs): (usize, usize)) -> Self {
        let max = if matches!(format, Format::Fp8Rows | Format::Fp8Blocks) { 0x7e } else { 0x7f };
        let qweight =
            (0..rows * format.qweight_bytes(inputs)).map(|_| rng.u8(..=max) | rng.u8(..) & 0x80).collect();
        let typical = match format {
            Format::Fp8Rows | Format::Fp8Blocks => 100.0,
            Format::Nvfp4 => 300.0,
            Format::Int(int) => f32::from(int.midpoint()),
        };
        let scale = |rng: &mut Rng| (0.5 + rng.f32()) / typical / (inputs as f32).sqrt();
        let (group_scales, scales) = match format {
            Format::Int(int) => {
                // Both 16-bit types hold these scales, of which AutoRound makes half negative.
                let group = |_| IntGroup {
                    scale: Precision::F16.round(Precision::Bf16.round(scale(rng)))
                        * if rng.bool() { 1.0 } else { -1.0 },
                    zero_point: if int.symmetric { int.midpoint() } else { rng.u8(..) >> (8 - int.bits) },
                };
                (
                    bytemuck::cast_slice(&Vec::from_iter((0..rows * int.groups(inputs)).map(group))).into(),
                    vec![1.0],
                )
            }
            _ => (
                (0..rows * format.group_scale_bytes(inputs)).map(|_| rng.u8(..=0x7e)).collect(),
                (0..format.scale_count(shape)).map(|_| scale(rng)).collect(),
            ),
        };
        Self { format, shape, qweight, group_scales, scales, input_order: None }
    }

    /// With its columns in the order that the seed gives.
    pub fn shuffled(self, seed: u64) -> Self {
        let mut order = Vec::from_iter(0..self.shape.1 as u32);
        Rng::with_seed(seed).shuffle(&mut order);
        Self { input_order: Some(order), ..self }
    }
}

impl Quantized for Stored {
    fn format(&self) -> Format {
        self.format
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.qweight[rows.start * bytes.len() / rows.len()..][..bytes.len()]);
        Ok(())
    }

    fn read_group_scales(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.group_scales[rows.start * bytes.len() / rows.len()..][..bytes.len()]);
        Ok(())
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        Ok(self.scales.clone())
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(Some(if self.format == Format::Nvfp4 { GLOBAL_SCALE } else { 1.0 }))
    }

    fn input_order(&self) -> io::Result<Option<Vec<u32>>> {
        Ok(self.input_order.clone())
    }
}

/// What is left of activations once they are quantized.
fn fake_quantize(x: &Tensor, ActQuant { format, global_scale }: ActQuant) -> Result<Tensor> {
    let span = match format {
        Format::Fp8Rows | Format::Int(_) => x.dim(1)?,
        Format::Fp8Blocks => SCALE_BLOCK,
        Format::Nvfp4 => FP4_GROUP,
    };
    let mut elements = x.flatten_all()?.to_vec1::<f32>()?;
    for group in elements.chunks_mut(span) {
        let max = group.iter().fold(0f32, |max, x| max.max(x.abs()));
        let scale = match format {
            Format::Nvfp4 => fp8_value(fp8_code(global_scale * max / 6.0)),
            _ => max / FP8_MAX,
        };
        for x in group {
            *x = match format {
                _ if scale == 0.0 => 0.0,
                Format::Nvfp4 => {
                    let size = (*x * global_scale / scale).abs();
                    // The even codes come first, to win ties.
                    let nearest = [0, 2, 4, 6, 1, 3, 5, 7].map(|code| FP4_VALUES[code]).into_iter();
                    let nearest = nearest.min_by(|a, b| (a - size).abs().total_cmp(&(b - size).abs()));
                    nearest.unwrap_or_default().copysign(*x) * scale / global_scale
                }
                _ => fp8_value(fp8_code(*x / scale)) * scale,
            };
        }
    }
    Tensor::from_vec(elements, x.shape(), x.device())
}

/// A weight of two quantized parts, with a bias where the rows are even.
#[derive(Clone, Copy, Debug)]
pub struct QuantLinear {
    pub format: Format,
    pub outputs: [usize; 2],
    /// The outputs of a 16-bit part that follows the quantized ones.
    pub dense_outputs: usize,
    pub inputs: usize,
    pub offloaded_rows: usize,
    pub rows: &'static [usize],
    /// Whether the tested back end is to quantize the activations.
    pub quantizes_activations: bool,
    /// Whether each part has its columns in an order of its own.
    pub is_shuffled: bool,
}

impl QuantLinear {
    pub const fn unrounded(format: Format) -> Self {
        let rows = &[1, 10, 17, 64, 258];
        Self {
            format,
            outputs: [128, 40],
            dense_outputs: 0,
            inputs: 1184,
            offloaded_rows: 0,
            rows,
            quantizes_activations: false,
            is_shuffled: false,
        }
    }

    pub const fn with_act_quant(format: Format) -> Self {
        Self {
            outputs: [256, 128],
            inputs: 640,
            rows: &[65, 130],
            quantizes_activations: true,
            ..Self::unrounded(format)
        }
    }
}

impl Case for QuantLinear {
    fn name(&self) -> String {
        format!(
            "{}{}, {} activations",
            self.format,
            if self.is_shuffled { " in activation order" } else { "" },
            if self.quantizes_activations { "quantized" } else { "16-bit" }
        )
    }

    fn limits(&self) -> TestLimits {
        TestLimits { quantized_inputs: self.inputs, ..TestLimits::for_batches(self.rows) }
    }

    /// Tensor cores keep only about 14 bits of a running sum of FP8 GEMMs.
    fn limit(&self) -> f32 {
        if self.quantizes_activations { 2e-3 } else { 2e-5 }
    }

    /// The result is rounded. So are integers, and FP8 that is dequantized in memory, by errors that add up at random
    /// to about 0.35 of one rounding, which makes 2 in the worst of many sums.
    fn roundings(&self) -> f32 {
        if self.quantizes_activations || self.format == Format::Nvfp4 { 1.0 } else { 3.0 }
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let backend = test.backend;
        let stored = self.outputs.map(|rows| {
            let stored = Stored::new(&mut test.rng, self.format, (rows, self.inputs));
            if self.is_shuffled { stored.shuffled(test.rng.u64(..)) } else { stored }
        });
        let dense = DummyWeights::new(test.precision).shaped((self.dense_outputs, self.inputs));
        let parts = stored.iter().map(|part| Shard::Quantized(part));
        let parts: Vec<Shard> =
            parts.chain((self.dense_outputs > 0).then_some(Shard::Dense(&dense))).collect();
        let matrix = backend.linear_weight(&parts, self.offloaded_rows)?;
        let bias = test.random_vector(self.outputs[0] + self.outputs[1] + self.dense_outputs)?;
        let global_scale = stored[0].activation_scale()?.unwrap_or(1.0);

        for &rows in self.rows {
            // Zeros have no scale to speak of.
            let kept = (0..rows).map(|row| f32::from(row != 5));
            let mut x = test.random(&[rows, self.inputs], 1.0)?;
            x = x.broadcast_mul(&Tensor::from_iter(kept, x.device())?.unsqueeze(1)?)?;
            if self.quantizes_activations && test.is_reference {
                x = fake_quantize(&x, ActQuant { format: self.format, global_scale })?;
            }
            let x = test.activations(&x)?;
            test.keep(&matrix.linear(&x, rows.is_multiple_of(2).then_some(&bias))?)?;
            if rows <= 32 {
                test.keep(&matrix.logits(&x)?)?;
            }

            // The reference draws these too, to stay in step.
            let norm = Norm { weight: &test.random_vector(self.inputs)?, eps: 1e-6 };
            let gate_up = test.random_activations(&[rows, 2 * self.inputs], 2.0)?;
            if self.quantizes_activations && !test.is_reference {
                let (matrix, mut results) = (matrix.as_ref(), Vec::new());
                for fuses in [true, false].into_iter().filter(|_| self.inputs <= WIDEST_NORM) {
                    let residual = &mut Some(x.view());
                    let input = GemmInput {
                        x: x.view(),
                        prologue: Prologue::AddNorm { residual, norm, max_weight: 1.0 },
                    };
                    results.push(multiply(backend, matrix, input, fuses)?);
                }
                for fuses in [true, false] {
                    let input =
                        GemmInput { x: gate_up.view(), prologue: Prologue::GatedActivation(ActFn::Silu) };
                    results.push(multiply(backend, matrix, input, fuses)?);
                }
                if results.chunks(2).any(|pair| pair[0] != pair[1]) {
                    candle_core::bail!(
                        "a prologue that quantizes its result differs from quantizing afterwards"
                    );
                }
            }
        }
        Ok(())
    }
}

fn multiply(
    backend: &dyn Backend,
    weight: &dyn LinearWeight,
    input: GemmInput,
    fuses: bool,
) -> Result<Vec<Vec<f32>>> {
    let input = if fuses { input } else { input.compute(backend)?.into() };
    on_host(&weight.gemm(backend, input, Epilogue::default())?)?.to_vec2()
}
