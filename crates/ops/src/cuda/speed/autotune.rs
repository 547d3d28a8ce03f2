//! Times the kernels that can do the same job, at a model's own shapes, and chooses among them.

use std::time::{Duration, Instant};

use candle_core::{Result, Tensor};

use super::{Bench, QWEN_7B, Sizes};
use crate::cuda::Gpu;
use crate::plan::skinny::ROWS;
use crate::plan::{GemmChoice, KernelChoices, Path, Paths};
use crate::{
    ActFn, Activation, DeltaShape, Format, GemmInput, KvGroup, LinearWeight, Norm, PAGE_TOKENS, Precision,
    Prologue,
};

/// No timing starts after this long, so that all of them end within about a second.
const BUDGET: Duration = Duration::from_millis(700);
/// The share of the default's time that another kernel has to beat, so that noise seldom changes a choice.
const MARGIN: f64 = 0.97;
const MAX_PROMPT: usize = 2048;

/// The parts of a model that are timed.
#[derive(Clone, Copy)]
pub struct Workload {
    pub precision: Precision,
    /// The hidden and inner sizes of its MLP.
    pub mlp: (usize, usize),
    pub format: Option<Format>,
    /// Its attention's shape, and the cache's type.
    pub attention: (KvGroup, Precision),
    pub delta: Option<DeltaShape>,
    /// The most rows in a step.
    pub max_rows: usize,
}

impl Workload {
    pub(super) fn of(sizes: Sizes) -> Self {
        let (precision, group) = (Precision::Bf16, sizes.kv_group());
        Self {
            precision,
            mlp: (group.heads * group.head_dim, sizes.inner),
            format: None,
            attention: (group, precision),
            delta: Some(sizes.delta()),
            max_rows: sizes.prompt,
        }
    }
}

/// Chooses among the `paths` that have passed their self-tests. What there is no time for keeps its default.
pub fn autotune(gpu: &Gpu, paths: Paths, workload: Workload) -> Result<KernelChoices> {
    let prompt = workload.max_rows.min(MAX_PROMPT).next_multiple_of(ROWS[3].max(PAGE_TOKENS));
    let sizes = Sizes {
        prompt,
        calls: 2,
        working_set: 100 << 20,
        quantized: [workload.mlp.0.max(workload.mlp.1); 2],
        ..QWEN_7B
    };
    let mut tuner = Tuner { gpu, paths, sizes, workload, deadline: Instant::now() + BUDGET };
    tuner.gemm()?;
    if gpu.card.capability == 90 && paths.uses(Path::WgmmaAttention) {
        let (group, cache) = workload.attention;
        let other = KernelChoices { wgmma: false, ..tuner.paths.choices };
        tuner.choose(&[other], |bench| Ok(bench.attention_seconds(group, cache, (1, prompt, prompt))?[1]))?;
    }
    if let Some(delta) = workload.delta {
        let other = KernelChoices { splits_delta: false, ..tuner.paths.choices };
        tuner.choose(&[other], |bench| bench.delta_seconds(delta, (1, 1)))?;
    }
    Ok(tuner.paths.choices)
}

struct Tuner<'a> {
    gpu: &'a Gpu,
    /// With the best choices so far.
    paths: Paths,
    sizes: Sizes,
    workload: Workload,
    deadline: Instant,
}

impl Tuner<'_> {
    fn choose(&mut self, others: &[KernelChoices], time: impl Fn(&Bench) -> Result<f64>) -> Result<()> {
        let mut best = None;
        for &choices in [self.paths.choices].iter().chain(others) {
            if Instant::now() > self.deadline {
                break;
            }
            let paths = self.paths.choosing(choices);
            let seconds = time(&Bench::typed(self.gpu, self.sizes, paths, self.workload.precision)?)?;
            tracing::debug!("{choices} takes {:.1} us", seconds * 1e6);
            match best {
                None => best = Some(seconds * MARGIN),
                Some(least) if seconds < least => (best, self.paths) = (Some(seconds), paths),
                Some(_) => {}
            }
        }
        Ok(())
    }

    /// A whole MLP with its norm, since only the skinny GEMM spares the launches around it.
    fn gemm(&mut self) -> Result<()> {
        let Workload { mlp: (hidden, inner), format, precision, max_rows, .. } = self.workload;
        let owner = Bench::typed(self.gpu, self.sizes, self.paths, precision)?;
        let bytes = 3 * inner * format.map_or(2 * hidden, |format| format.qweight_bytes(hidden));
        let mlp =
            |_| Ok([owner.weight((2 * inner, hidden), format)?, owner.weight((hidden, inner), format)?]);
        let mlps = (0..owner.copies(bytes)).map(mlp).collect::<Result<Vec<_>>>()?;
        let norm = Norm { weight: &Tensor::new(vec![1f32; hidden], &self.gpu.device)?, eps: 1e-6 };
        let has_library =
            format.map_or(self.paths.uses(Path::Cublas), |format| self.paths.native(format).is_some());
        // The most rows first, where the default is least sure to win.
        for (size, rows) in
            ROWS.into_iter().enumerate().rev().filter(|(_, rows)| rows / 2 < max_rows.max(ROWS[0]))
        {
            let larger = ROWS.get(size + 1).map(|&rows| GemmChoice::skinny(rows));
            let others = Vec::from_iter(
                larger.into_iter().chain(has_library.then_some(GemmChoice::Library)).map(|choice| {
                    let mut choices = self.paths.choices;
                    choices.gemm[size] = choice;
                    choices
                }),
            );
            // The smallest tile mostly serves one row.
            let x = owner.activations(if size == 0 { 1 } else { rows }, hidden)?;
            self.choose(&others, |bench| {
                let cuda = &bench.cuda;
                let all = || -> Result<Activation> {
                    let (mut residual, mut input) = (None, GemmInput::from(x.view()));
                    for [gate_up, down] in &mlps {
                        let inner = gate_up.on(cuda).gemm_before(
                            cuda,
                            input,
                            None,
                            Prologue::GatedActivation(ActFn::Silu),
                        )?;
                        input = down.on(cuda).gemm_before(
                            cuda,
                            inner,
                            None,
                            Prologue::AddNorm { residual: &mut residual, norm, max_weight: 1.0 },
                        )?;
                    }
                    input.compute(cuda)
                };
                bench.seconds(1, |_| all())
            })?;
        }
        Ok(())
    }
}
