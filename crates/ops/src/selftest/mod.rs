//! Holds a fast form to the reference, on seeded random numbers. The tests run these cases over many shapes,
//! `sconce doctor` runs [`self_tests`] on the operator's own device, and a GPU server runs some before it listens.

mod attention;
mod bf16;
mod decode;
mod delta;
mod fused;
mod linear;
mod lora;
mod moe;
mod quant;
mod rowwise;
mod sampling;
mod vision;

use std::fmt::Debug;

use candle_core::{DType, Device, Result, Tensor};
use fastrand::Rng;

pub use self::attention::Attention;
pub use self::bf16::{InBf16, bf16_self_tests};
pub use self::decode::Decode;
pub use self::delta::Delta;
pub use self::fused::FusedGemm;
pub use self::linear::Linear;
pub use self::lora::Adapters;
pub use self::moe::Experts;
pub use self::quant::QuantLinear;
pub use self::rowwise::Rowwise;
pub use self::sampling::Sampling;
pub use self::vision::Vision;
#[cfg(feature = "cuda")]
use crate::cuda::{Cuda, Gpu};
#[cfg(any(feature = "cuda", test))]
use crate::plan::{Capacity, Paths};
use crate::{Activation, Backend, CacheShape, Cpu, DeviceRunner, Format, Precision, Reference};

/// A run or a span of a token and up to these many drafts takes a GPU's kernels for decoding.
#[cfg(any(feature = "cuda", test))]
const DRAFTS: usize = 15;

/// A back end whose kernels are tested.
pub enum TestBackend {
    Cpu(Cpu),
    #[cfg(feature = "cuda")]
    Gpu(Gpu, Precision, Paths),
}

impl TestBackend {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn backend(&self, room: TestLimits) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Cpu(cpu) => Box::new(cpu.clone()),
            #[cfg(feature = "cuda")]
            Self::Gpu(gpu, precision, paths) => {
                Box::new(Cuda::new(gpu.clone(), *precision, room.capacity(*paths))?)
            }
        })
    }
}

/// The most that a case asks of a back end at once.
#[derive(Clone, Copy)]
pub struct TestLimits {
    pub rows: usize,
    pub length: usize,
    pub vocabulary: usize,
    pub quantized_inputs: usize,
    pub graphs: bool,
}

impl TestLimits {
    pub const MIN: Self = Self { rows: 1, length: 1, vocabulary: 1, quantized_inputs: 0, graphs: false };

    /// Room for the largest of some batches, which have these numbers of rows.
    fn for_batches(rows: &[usize]) -> Self {
        Self { rows: rows.iter().copied().fold(1, usize::max), ..Self::MIN }
    }

    #[cfg(any(feature = "cuda", test))]
    pub(crate) fn capacity(self, paths: Paths) -> Capacity {
        let Self { rows, length, vocabulary, quantized_inputs, graphs } = self;
        Capacity {
            partial_logits: 0,
            rows,
            sequences: rows.min(64),
            drafts: DRAFTS,
            length,
            vocabulary,
            row_bytes: usize::MAX,
            graphs,
            quantized_inputs,
            paths,
        }
    }
}

pub trait Case: Debug {
    fn name(&self) -> String;
    fn limits(&self) -> TestLimits;
    fn run(&self, test: &mut TestRun) -> Result<()>;
    /// The error that F32 arithmetic may have.
    fn limit(&self) -> f32;
    /// How many roundings to the activations' type may add to it.
    fn roundings(&self) -> f32 {
        1.0
    }
}

/// One run of a case: its random numbers, and what it has put out.
pub struct TestRun<'a> {
    backend: &'a dyn Backend,
    /// The tested back end's, also while the reference runs, so that both get the same numbers.
    precision: Precision,
    is_reference: bool,
    rng: Rng,
    /// Shapes, tokens and ranks, which must be equal.
    exact: Vec<usize>,
    pub elements: Vec<f32>,
}

impl<'a> TestRun<'a> {
    /// `in_place_of` is the tested back end's precision, if `backend` is the reference.
    pub fn run(case: &dyn Case, backend: &'a dyn Backend, in_place_of: Option<Precision>) -> Result<Self> {
        let (precision, is_reference) = (in_place_of.unwrap_or(backend.precision()), in_place_of.is_some());
        let mut test = Self {
            backend,
            precision,
            is_reference,
            rng: Rng::with_seed(1),
            exact: Vec::new(),
            elements: Vec::new(),
        };
        case.run(&mut test).map(|()| test)
    }

    /// F32 numbers on the host, from `-spread` to `spread`, that the tested back end's type holds exactly.
    fn random(&mut self, shape: &[usize], spread: f32) -> Result<Tensor> {
        let elements = (0..shape.iter().product()).map(|_| (self.rng.f32() * 2.0 - 1.0) * spread).collect();
        self.rounded(&Tensor::from_vec(elements, shape, &Device::Cpu)?)
    }

    fn rounded(&self, host: &Tensor) -> Result<Tensor> {
        host.to_dtype(self.precision.dtype())?.to_dtype(DType::F32)
    }

    fn on_device(&self, host: &Tensor) -> Result<Tensor> {
        host.force_contiguous()?.to_device(self.backend.device())
    }

    fn activations(&self, host: &Tensor) -> Result<Activation> {
        self.on_device(&host.to_dtype(self.backend.precision().dtype())?).map(Activation::from)
    }

    fn random_activations(&mut self, shape: &[usize], spread: f32) -> Result<Activation> {
        let host = self.random(shape, spread)?;
        self.activations(&host)
    }

    fn random_vector(&mut self, len: usize) -> Result<Tensor> {
        let host = self.random(&[len], 1.0)?;
        self.on_device(&host)
    }

    fn keep(&mut self, result: &Activation) -> Result<()> {
        self.exact.extend(result.tensor().dims());
        self.elements.extend(on_host(result)?.flatten_all()?.to_vec1::<f32>()?);
        Ok(())
    }
}

fn on_host(result: &Activation) -> Result<Tensor> {
    result.tensor().to_device(&Device::Cpu)?.to_dtype(DType::F32)
}

/// A device runner that is only to sample.
pub fn sampler(backend: &dyn Backend) -> Result<Box<dyn DeviceRunner>> {
    let precision = backend.precision();
    backend.device_runner(&CacheShape::plain(1, 1, 1, 8, precision), 1)
}

#[derive(Clone, Copy, Debug)]
pub struct TestResult {
    /// The worst over all numbers: absolute below 1, and relative above. A wrong shape or token makes it infinite.
    pub error: f32,
    pub limit: f32,
}

impl TestResult {
    pub fn passed(self) -> bool {
        self.error <= self.limit
    }
}

pub fn judge(case: &dyn Case, tested: &TestBackend) -> Result<TestResult> {
    let backend = tested.backend(case.limits())?;
    let precision = backend.precision();
    let (got, expected) =
        (TestRun::run(case, backend.as_ref(), None)?, TestRun::run(case, &Reference, Some(precision))?);
    let errors = got.elements.iter().zip(&expected.elements).filter(|(got, expected)| got != expected);
    let errors = errors.map(|(got, expected)| (got - expected).abs() / expected.abs().max(1.0));
    let error = errors.map(|error| if error.is_nan() { f32::INFINITY } else { error }).fold(0.0, f32::max);
    // Half the distance from 1 to the next number.
    let rounding = match precision {
        Precision::Bf16 => 1.0 / 256.0,
        Precision::F16 => 1.0 / 2048.0,
        Precision::F32 | Precision::Fp8 => 0.0,
    };
    let limit = case.limit() + case.roundings() * rounding;
    Ok(TestResult { error: if got.exact == expected.exact { error } else { f32::INFINITY }, limit })
}

/// The formats that have kernels of their own, with `None` for 16-bit weights first.
pub fn all_formats() -> impl Iterator<Item = Option<Format>> {
    [None].into_iter().chain(Format::ALL.map(Some))
}

fn format_name(format: Option<Format>) -> String {
    format.map_or("16 bits".into(), |format| format.to_string())
}

/// Small cases that reach every kernel between them.
pub fn self_tests() -> Vec<Box<dyn Case>> {
    let stored = [Precision::Bf16; 2];
    let mut cases: Vec<Box<dyn Case>> = vec![
        Box::new(Linear { stored, outputs: [200, 64], inputs: 1160, offloaded_rows: 0, rows: &[1, 2, 8] }),
        Box::new(Linear { stored, outputs: [200, 64], inputs: 256, offloaded_rows: 128, rows: &[9, 30, 66] }),
        Box::new(Rowwise { rows: 3, width: 3584 }),
        Box::new(Vision { grid: (2, 6), width: 1152 }),
        Box::new(Adapters { inputs: 296, rows: &[1, 35] }),
        Box::new(Attention { steps: &[&[140, 4]], ..Attention::TOWER }),
    ];
    for (group, head_dim) in [(3, 64), (7, 128), (4, 256)] {
        let plain = Attention { group, kv_heads: 1, head_dim, rotated: head_dim, ..Attention::PLAIN };
        cases.push(Box::new(Attention {
            normed: true,
            gated: head_dim == 256,
            context: &[0, 600],
            steps: &[&[37, 1], &[1, 1]],
            ..plain
        }));
    }
    let few = Attention {
        kv_heads: 1,
        normed: true,
        context: &[0, 600],
        steps: &[&[37, 1], &[1, 1]],
        ..Attention::PLAIN
    };
    let (mask, projected) = (crate::Mask::BidirectionalImages, crate::Projected::KeysAsValues);
    cases.push(Box::new(Attention { head_dim: 512, rotated: 512, mask, projected, ..few }));
    cases.push(Box::new(Attention { sinks: true, projected: crate::Projected::OnlyQueries, ..few }));
    // Little is rotated, since the last bit of a rotation can tip a key over to the next FP8 number.
    cases.push(Box::new(Attention {
        precision: Precision::Fp8,
        rotated: 4,
        context: &[0, 600],
        steps: &[&[37, 1], &[1, 1]],
        ..Attention::PLAIN
    }));
    cases.extend(Format::ALL.map(|format| Box::new(QuantLinear::unrounded(format)) as _));
    cases.extend(all_formats().map(|format| Box::new(FusedGemm::small(format)) as _));
    cases.extend(all_formats().map(|format| Box::new(Experts::small(format)) as _));
    cases.push(Box::new(QuantLinear {
        is_shuffled: true,
        inputs: 288,
        ..QuantLinear::unrounded(Format::INT4)
    }));
    cases.push(Box::new(Experts { is_shuffled: true, ..Experts::small(Some(Format::INT4)) }));
    cases.push(Box::new(Experts::biased(Some(Format::Nvfp4))));
    cases.push(Box::new(Delta { steps: &[&[70, 1], &[1, 4]], ..Delta::PLAIN }));
    cases.push(Box::new(Sampling { vocabulary: 9000, rounds: 2, requests: 6 }));
    cases.push(Box::new(Decode { graphs: false }));
    cases
}
