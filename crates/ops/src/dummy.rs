//! Random weights of any size, to measure speed and memory without a download.

use std::ops::Range;
use std::sync::Arc;

use crate::{Format, IntGroup, Precision, Quantized, RowSource, fp8_code};

/// A prime, so that rows of any length begin at different places in it.
const PERIOD: usize = 65_521;

#[derive(Clone)]
pub struct DummyWeights {
    precision: Precision,
    shape: (usize, usize),
    /// The matrix is this, repeated: drawing billions of numbers would take longer than reading them.
    period: Arc<[u8]>,
}

impl DummyWeights {
    pub fn new(precision: Precision) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        let elements: Vec<f32> = (0..PERIOD).map(|_| (rng.f32() - 0.5) / 16.0).collect();
        let mut period = vec![0; PERIOD * precision.bytes()];
        precision.encode(elements, &mut period);
        Self { precision, shape: (0, 0), period: period.into() }
    }

    pub fn shaped(&self, shape: (usize, usize)) -> Self {
        Self { shape, ..self.clone() }
    }
}

impl RowSource for DummyWeights {
    fn precision(&self) -> Precision {
        self.precision
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        let (end, beginning) =
            self.period.split_at(rows.start * self.shape.1 % PERIOD * self.precision.bytes());
        for chunk in bytes.chunks_mut(self.period.len()) {
            let (first, second) = chunk.split_at_mut(beginning.len().min(chunk.len()));
            first.copy_from_slice(&beginning[..first.len()]);
            second.copy_from_slice(&end[..second.len()]);
        }
        Ok(())
    }
}

/// Random codes, with scales that make its weights about as large as those of [`DummyWeights`].
pub struct QuantizedNoise {
    format: Format,
    shape: (usize, usize),
    quantizes_activations: bool,
    qweight: DummyWeights,
}

impl QuantizedNoise {
    /// With `quantizes_activations`, it has an activation scale, so a GEMM may quantize its input too.
    pub fn new(format: Format, shape: (usize, usize), quantizes_activations: bool) -> Self {
        // FP8 stays below 2, which also keeps clear of NaN.
        let mask = if matches!(format, Format::Fp8Rows | Format::Fp8Blocks) { 0xbf } else { 0xff };
        let mut rng = fastrand::Rng::with_seed(0);
        let period = (0..PERIOD).map(|_| rng.u8(..) & mask).collect();
        let qweight = DummyWeights {
            precision: Precision::Fp8,
            shape: (shape.0, format.qweight_bytes(shape.1)),
            period,
        };
        Self { format, shape, quantizes_activations, qweight }
    }
}

impl Quantized for QuantizedNoise {
    fn format(&self) -> Format {
        self.format
    }

    fn shape(&self) -> (usize, usize) {
        self.shape
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        self.qweight.read(rows, bytes)
    }

    fn read_group_scales(&self, _rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        match self.format {
            Format::Int(int) => {
                let zero_point = int.midpoint();
                bytemuck::cast_slice_mut(bytes)
                    .fill(IntGroup { scale: 1.0 / 32.0 / f32::from(zero_point), zero_point });
            }
            _ => bytes.fill(fp8_code(0.25)),
        }
        Ok(())
    }

    fn scales(&self) -> std::io::Result<Vec<f32>> {
        let scale = if matches!(self.format, Format::Int(_)) { 1.0 } else { 1.0 / 32.0 };
        Ok(vec![scale; self.format.scale_count(self.shape)])
    }

    fn activation_scale(&self) -> std::io::Result<Option<f32>> {
        Ok(self.quantizes_activations.then_some(if self.format == Format::Nvfp4 { 256.0 } else { 1.0 }))
    }
}
