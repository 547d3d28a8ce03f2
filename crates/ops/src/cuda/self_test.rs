//! The start-up self-test: holds all that a model will launch to the reference, and leaves out what fails.

use std::collections::BTreeSet;

use candle_core::{Result, bail};

use super::Gpu;
use crate::plan::{Native, Path, Paths};
use crate::selftest::{
    self, Attention, Case, Decode, Delta, Experts, FusedGemm, Linear, QuantLinear, Rowwise, Sampling,
    TestBackend, Vision,
};
use crate::{CacheShape, DeltaShape, Format, KvGroup, Mask, Precision, Projected};

/// Added to a case's limit. A card's approximate instructions and its order of sums move a result's last bits, which
/// must not stop a server. A wrong kernel is off by far more.
const MARGIN: f32 = 1e-3;

/// What a model will use of a GPU.
pub struct Needs {
    pub precision: Precision,
    /// The model's own cache, and its vision tower's.
    pub caches: Vec<CacheShape>,
    pub formats: BTreeSet<Format>,
    /// The formats of experts, with `None` for 16 bits.
    pub expert_formats: BTreeSet<Option<Format>>,
    /// The format of the copy of the head that drafts come from, whose activations are never quantized.
    pub draft_format: Option<Format>,
    /// Whether activations may be quantized too.
    pub native: bool,
    pub offloads: bool,
    pub adapters: bool,
    pub graphs: bool,
    /// All the paths that it may take.
    pub paths: Paths,
}

impl Needs {
    /// The needs of all models together.
    pub fn all(precision: Precision) -> Self {
        let plain = |head_dim, precision| CacheShape::plain(1, 1, 1, head_dim, precision);
        let sizes = crate::plan::tiles::HEAD_SIZES.into_iter();
        let mut caches: Vec<_> =
            sizes.flat_map(|size| [plain(size, precision), plain(size, Precision::Fp8)]).collect();
        let Delta { key_heads, value_heads, key_dim, value_dim, carried, .. } = Delta::PLAIN;
        caches[0].delta = Some(DeltaShape { layers: 1, key_heads, value_heads, key_dim, value_dim, carried });
        caches.push(CacheShape::of(
            1,
            KvGroup { mask: Mask::Bidirectional, ..KvGroup::plain(1, 1, 72) },
            precision,
        ));
        Self {
            precision,
            caches,
            formats: Format::ALL.into(),
            expert_formats: selftest::all_formats().collect(),
            draft_format: None,
            native: true,
            offloads: true,
            adapters: true,
            graphs: true,
            paths: Paths::default(),
        }
    }

    /// The cases, each as small as will reach its kernels, with the paths to try leaving out if it fails.
    fn cases(&self) -> Vec<(Box<dyn Case>, &'static [Path])> {
        let (stored, offloaded_rows) = ([self.precision; 2], if self.offloads { 128 } else { 0 });
        let linear =
            Linear { stored, outputs: [128, 24], inputs: 1160, offloaded_rows, rows: &[1, 9, 30, 64, 66] };
        let mut cases: Vec<(Box<dyn Case>, &[Path])> = vec![
            (Box::new(Rowwise { rows: 3, width: 3584 }), &[Path::Rowwise]),
            (Box::new(linear), &[Path::SkinnyGemm, Path::Cublas]),
            (Box::new(FusedGemm::small(None)), &[Path::Fusion]),
            (Box::new(Sampling { vocabulary: 9000, rounds: 1, requests: 6 }), &[]),
            (Box::new(Decode { graphs: self.graphs }), &[Path::Graphs]),
        ];
        if self.adapters {
            cases.push((Box::new(selftest::Adapters { inputs: 296, rows: &[1, 35] }), &[]));
        }
        for format in BTreeSet::from_iter(self.formats.iter().copied().chain(self.draft_format)) {
            // Four bits need more inputs before its sums are split.
            let inputs = if format.bits() == 4 { 2080 } else { 1056 };
            let case =
                QuantLinear { inputs, outputs: [128, 8], offloaded_rows, ..QuantLinear::unrounded(format) };
            cases.push((Box::new(case), &[Path::QuantizedGemm, Path::Dequantize]));
            cases.push((Box::new(FusedGemm::small(Some(format))), &[Path::Fusion]));
            if let Format::Int(_) = format {
                cases
                    .push((Box::new(QuantLinear { is_shuffled: true, inputs: 96, rows: &[2], ..case }), &[]));
            }
        }
        for &format in &self.expert_formats {
            let case = Experts { offloaded: if self.offloads { 2 } else { 0 }, ..Experts::small(format) };
            cases.push((Box::new(case), &[Path::MoeDecode, Path::Fusion]));
            cases.push((
                Box::new(Experts { rows: &[1, 10], ..Experts::biased(format) }),
                &[Path::MoeDecode, Path::Fusion],
            ));
            if let Some(Format::Int(_)) = format {
                cases.push((Box::new(Experts { is_shuffled: true, rows: &[2], ..case }), &[]));
            }
        }
        let mut groups = Vec::new();
        for (shape, &group) in
            self.caches.iter().flat_map(|shape| shape.groups.iter().map(move |group| (shape, group)))
        {
            // Groups that differ only in their windows reach the same kernels.
            let kind = (group.head_dim, group.gated, group.mask, shape.precision);
            if groups.contains(&kind) {
                continue;
            }
            groups.push(kind);
            let (head_dim, fp8) = (group.head_dim, shape.precision == Precision::Fp8);
            let short = Attention {
                group: 2,
                head_dim,
                // The last bit of a rotation or a norm can tip a key over to the next FP8 number.
                rotated: if fp8 { 4 } else { head_dim },
                normed: !fp8,
                gated: group.gated,
                mask: group.mask,
                window: shape.groups.iter().any(|group| group.window.is_some()).then_some(24),
                precision: shape.precision,
                steps: &[&[37, 1], &[1, 4]],
                ..Attention::PLAIN
            };
            // Enough keys that both kernels split them.
            let long =
                Attention { kv_heads: 1, window: None, context: &[1010], steps: &[&[17], &[1]], ..short };
            let unusual = Attention {
                sinks: true,
                projected: Projected::KeysAsValues,
                steps: &[&[18, 1], &[1, 1]],
                ..short
            };
            let paths = &[
                Path::Fusion,
                Path::SplitKv,
                Path::DecodeAttention,
                Path::WgmmaAttention,
                Path::PrefillAttention,
            ];
            cases.extend([short, long, unusual].map(|case| (Box::new(case) as _, &paths[..])));
            if shape.delta.is_some() {
                let case = Delta { steps: &[&[49, 1], &[1, 4]], ..Delta::PLAIN };
                cases.push((Box::new(case), &[Path::DeltaStep, Path::DeltaChunks]));
            }
            if group.mask == Mask::Bidirectional {
                cases.push((Box::new(Vision { grid: (2, 3), width: 1152 }), &[Path::Vision]));
            }
        }
        cases
    }
}

pub struct Tested {
    /// The paths that have passed.
    pub paths: Paths,
    /// For each path that has not: how it failed, and what takes its place.
    pub warnings: Vec<String>,
}

/// An error means that the model cannot be served on this GPU.
pub fn self_test(gpu: &Gpu, needs: &Needs) -> Result<Tested> {
    let (cases, mut tested) = (needs.cases(), Tested { paths: needs.paths, warnings: Vec::new() });
    let mut next = 0;
    while let Some((case, optional)) = cases.get(next) {
        next += 1;
        let failure = |paths| failure(gpu, needs.precision, paths, case.as_ref());
        let Some(how) = failure(tested.paths)? else { continue };
        let mut mended = None;
        for (path, rest) in optional
            .iter()
            .chain(&[Path::DependentLaunch])
            .filter_map(|&path| Some((path, tested.paths.without(path)?)))
        {
            if failure(rest)?.is_none() {
                mended = Some((path.describe(), rest));
                break;
            }
        }
        let Some(((name, instead), rest)) = mended else {
            bail!("the self-test of {} {how}, and there is nothing to fall back on", case.name());
        };
        tested.warnings.push(format!("Serving without {name}, whose self-test {how}: {instead}"));
        // The earlier cases may now take other paths.
        (tested.paths, next) = (rest, 0);
    }
    for &format in needs.formats.iter().filter(|_| needs.native) {
        tested.adopt_native(gpu, needs.precision, format)?;
    }
    Ok(tested)
}

impl Tested {
    fn adopt_native(&mut self, gpu: &Gpu, precision: Precision, format: Format) -> Result<()> {
        let case =
            QuantLinear { outputs: [128, 128], rows: &[65, 66], ..QuantLinear::with_act_quant(format) };
        for path in
            Native::possible(&gpu.card, format).into_iter().filter(|path| path.is_worthwhile(&gpu.card))
        {
            let paths = self.paths.with(format, path);
            let outcome = failure(gpu, precision, paths, &case).map_err(|error| {
                candle_core::Error::msg(format!(
                    "{error}. Pass --linear-backend marlin to do without {}",
                    path.name()
                ))
            })?;
            let Some(how) = outcome else {
                self.paths = paths;
                break;
            };
            self.warnings.push(format!(
                "Serving {} without {}, whose self-test {how}: weights are dequantized",
                format,
                path.name()
            ));
        }
        Ok(())
    }
}

/// How the case fails, if it does. The error is a fault after which the driver refuses all work.
fn failure(gpu: &Gpu, precision: Precision, mut paths: Paths, case: &dyn Case) -> Result<Option<String>> {
    paths.strict = true;
    let how = match selftest::judge(case, &TestBackend::Gpu(gpu.clone(), precision, paths)) {
        Ok(finding) if finding.error <= finding.limit + MARGIN => return Ok(None),
        Ok(finding) => format!("is off by {:.1e}", finding.error),
        Err(error) => format!("has failed ({error})"),
    };
    // The first wait may only return an error that a destructor has put aside.
    match gpu.settle().or_else(|_| gpu.settle()) {
        Ok(()) => Ok(Some(how)),
        Err(fault) => {
            // cudarc panics if cuBLAS's handle cannot be destroyed, which would hide this error.
            std::mem::forget(gpu.clone());
            bail!("the self-test of {} {how}, and has left the GPU unusable: {fault}", case.name())
        }
    }
}
