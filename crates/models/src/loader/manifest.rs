//! A model's declared weights, with the format and the place that each is to have, and so their size.

use std::collections::BTreeSet;

use anyhow::Result;
use sconce_ops::{FP4_GROUP, Format, Precision, SCALE_BLOCK};

use super::spec::{Declared, LinearSpec, Role};
use super::split::{Indivisible, Split};
use crate::checkpoint::cut_multiples;
use crate::quantization::{Scheme, Setting};

/// Smaller layers, such as those that steer the delta net's decay, save nothing in FP8 and suffer most from it.
const MIN_ONLINE_ROWS: usize = 64;

/// The weights that a step of one row reads, from which the cost of drafts is estimated.
#[derive(Clone, Copy, Debug, Default)]
pub struct WeightTraffic {
    pub elements: f64,
    pub bytes: f64,
    /// The part of `bytes` that belongs to the experts that the row chooses.
    pub expert_bytes: f64,
    /// The bytes that one pass of the drafter reads. The other fields count only the main model.
    pub draft_bytes: f64,
}

#[derive(Clone)]
pub struct Manifest {
    pub(super) declared: Declared,
    /// The rank whose share it describes. Rank 0 has the largest.
    pub(super) rank: usize,
    scheme: Option<Scheme>,
    /// `Some` if the drafter has a checkpoint of its own, with that checkpoint's scheme if it is quantized.
    drafter_scheme: Option<Option<Scheme>>,
    /// Whether 16-bit projections become FP8 as they are read.
    online: bool,
    /// For each linear weight, the format of each module.
    pub(super) formats: Vec<Vec<Option<Format>>>,
    /// For each linear weight, how many of its first rows stay in host memory.
    pub(super) offloaded_rows: Vec<usize>,
    /// Whether drafts, if there are any, come from a quantized copy of the head.
    copies_head: bool,
}

fn row_bytes(format: Option<Format>, columns: usize, dense: Precision) -> usize {
    format.map_or(columns.saturating_mul(dense.bytes()), |format| {
        format.qweight_bytes(columns) + format.scale_bytes(columns)
    })
}

/// A name without the level `language_model`, which only some checkpoints have.
fn short(name: &str) -> String {
    name.replace("language_model.", "")
}

impl Manifest {
    pub fn new(
        declared: Declared,
        scheme: Option<Scheme>,
        drafter_scheme: Option<Option<Scheme>>,
        online: bool,
    ) -> Self {
        let offloaded_rows = vec![0; declared.linears.len()];
        let mut manifest = Self {
            declared,
            rank: 0,
            online,
            scheme,
            drafter_scheme,
            formats: Vec::new(),
            offloaded_rows,
            copies_head: true,
        };
        let formats = |spec: &LinearSpec| {
            let format = |(module, rows): &(String, usize)| match manifest.goes_online(spec, *rows) {
                true => Some(Format::Fp8Rows),
                false => manifest.setting(spec, module).map(|setting| setting.format),
            };
            spec.modules.iter().map(format).collect()
        };
        manifest.formats = manifest.declared.linears.iter().map(formats).collect();
        manifest
    }

    pub fn has_formats_of(&self, other: &Self) -> bool {
        self.formats == other.formats
    }

    pub fn scheme(&self) -> Option<&Scheme> {
        self.scheme.as_ref()
    }

    fn scheme_of(&self, spec: &LinearSpec) -> Option<&Scheme> {
        self.drafter_scheme.as_ref().filter(|_| spec.is_of_drafter()).unwrap_or(&self.scheme).as_ref()
    }

    /// This also forgets what is offloaded.
    pub fn set_rank(&mut self, rank: usize) {
        self.rank = rank;
        self.offloaded_rows.fill(0);
    }

    /// Refuses a split that goes through a block of scales.
    pub fn check_cuts(&self) -> Result<()> {
        for (spec, formats) in self.declared.linears.iter().zip(&self.formats) {
            for (index, &format) in formats.iter().enumerate() {
                let Some(format) = format else { continue };
                let (parts, axis) = match &spec.split {
                    Split::Rows(parts) => (&parts[index][..], 0),
                    Split::Columns(part) => (std::slice::from_ref(part), 1),
                    Split::Whole | Split::Owned(_) => continue,
                };
                let (multiple, module) = (cut_multiples(format)[axis], &spec.modules[index].0);
                let is_cut = parts.iter().any(|part| !part.is_whole());
                if let Some(part) = parts.iter().find(|part| is_cut && !part.each.is_multiple_of(multiple)) {
                    let (len, what) = (part.len, ["outputs", "inputs"][axis]);
                    let problem = format!(
                        "cannot divide the {len} {what} of {module} in blocks of {multiple}, as {format} needs"
                    );
                    return Err(Indivisible(problem).into());
                }
            }
        }
        Ok(())
    }

    /// Whether a module of `spec` with so many rows is quantized to FP8 as it is read.
    pub(super) fn goes_online(&self, spec: &LinearSpec, rows: usize) -> bool {
        self.online
            && self.scheme_of(spec).is_none()
            && (spec.role == Role::Projection || spec.role.is_expert())
            && rows >= MIN_ONLINE_ROWS
            && spec.columns().is_multiple_of(16)
    }

    pub(super) fn may_be_quantized(&self, spec: &LinearSpec) -> Option<&Scheme> {
        self.scheme_of(spec).filter(|_| {
            spec.role.is_expert() || matches!(spec.role, Role::Projection | Role::Router | Role::Head)
        })
    }

    /// How the config says that a module is quantized. Exporters leave routers as they are, often without saying so.
    pub(super) fn setting(&self, spec: &LinearSpec, module: &str) -> Option<Setting> {
        self.may_be_quantized(spec).filter(|_| spec.role != Role::Router)?.of(module)
    }

    /// For each of this rank's modules: its linear weight's index, that weight, and the module's rows and format.
    fn modules(&self) -> impl Iterator<Item = (usize, &LinearSpec, usize, Option<Format>)> {
        let all = self.declared.linears.iter().zip(&self.formats).enumerate();
        all.filter(|(_, (spec, _))| spec.is_on(self.rank)).flat_map(|(index, (spec, formats))| {
            spec.module_rows().zip(formats).map(move |(rows, &format)| (index, spec, rows, format))
        })
    }

    pub fn formats(&self) -> BTreeSet<Format> {
        self.modules()
            .filter(|(_, spec, ..)| !spec.role.is_expert())
            .filter_map(|(.., format)| format)
            .collect()
    }

    /// The formats of all ranks' experts.
    pub fn expert_formats(&self) -> BTreeSet<Option<Format>> {
        let experts =
            self.declared.linears.iter().zip(&self.formats).filter(|(spec, _)| spec.role.is_expert());
        experts.flat_map(|(_, formats)| formats).copied().collect()
    }

    /// The head that drafts are to come from a copy of, and the copy's format. That has half the bits: from 16 bits
    /// straight to 4 would lose more drafts than it saves time.
    pub(super) fn draft_copy(&self) -> Option<(&LinearSpec, Format)> {
        let wanted = self.declared.wants_draft_head && self.copies_head;
        let (_, head, _, format) = self.modules().find(|(_, spec, ..)| wanted && spec.role.is_head())?;
        let format = match format {
            None => Format::Fp8Rows,
            Some(Format::Fp8Rows | Format::Fp8Blocks) => Format::Nvfp4,
            Some(Format::Nvfp4 | Format::Int(_)) => return None,
        };
        head.columns().is_multiple_of(2 * FP4_GROUP).then_some((head, format))
    }

    /// The size of the head's copy for drafts, or 0 without one. [`Self::bytes`] leaves it out.
    pub fn draft_copy_bytes(&self) -> usize {
        self.draft_copy().map_or(0, |(head, format)| {
            head.rows().saturating_mul(row_bytes(Some(format), head.columns(), Precision::Bf16))
        })
    }

    pub fn draft_copy_format(&self) -> Option<Format> {
        self.draft_copy().map(|(_, format)| format)
    }

    pub fn drop_draft_copy(&mut self) {
        self.copies_head = false;
    }

    /// Whether it reads a drafter from the model's own checkpoint.
    pub fn has_own_drafter(&self) -> bool {
        self.drafter_scheme.is_none() && self.declared.linears.iter().any(LinearSpec::is_of_drafter)
    }

    /// The module of an embedding that is the head too.
    pub fn tied_embedding(&self) -> Option<&str> {
        self.declared
            .linears
            .iter()
            .find(|spec| spec.role == Role::TiedEmbedding && !spec.is_of_drafter())
            .map(|spec| &*spec.modules[0].0)
    }

    pub fn passes_over(&self, tensor: &str) -> bool {
        let tensor = short(tensor) + ".";
        self.declared.passed_over.iter().any(|passed| tensor.starts_with(&format!("{}.", short(passed))))
    }

    /// Whether the tensor is a declared vector, or belongs to a declared matrix.
    pub fn declares(&self, tensor: &str) -> bool {
        let tensor = short(tensor);
        // A bias is declared as a vector.
        let owner = tensor.rsplit_once('.').filter(|(_, leaf)| *leaf != "bias").map(|(module, _)| module);
        let mut modules = self.declared.linears.iter().flat_map(|spec| &spec.modules);
        let mut vectors = self.declared.vectors.iter();
        let mut stacks = self.declared.linears.iter().filter_map(|spec| spec.stack.as_ref());
        modules.any(|(module, _)| Some(&*short(module)) == owner)
            || stacks.any(|stack| stack.index == 0 && tensor.starts_with(&short(&stack.name)))
            || vectors.any(|(name, _)| short(name) == tensor)
    }

    pub fn traffic(&self, dense: Precision) -> WeightTraffic {
        let mut traffic =
            WeightTraffic { draft_bytes: self.draft_copy_bytes() as f64, ..WeightTraffic::default() };
        for (_, spec, rows, format) in
            self.modules().filter(|(_, spec, ..)| spec.role != Role::Embedding && !spec.role.is_vision())
        {
            let share = spec
                .stack
                .as_ref()
                .map_or(1.0, |stack| stack.routing.top_k as f64 / stack.routing.experts as f64);
            let (rows, drafts) = (rows as f64 * share, spec.is_of_drafter());
            let bytes = rows * row_bytes(format, spec.columns(), dense) as f64;
            let is_draft_head =
                spec.role.is_head() && self.declared.wants_draft_head && self.draft_copy().is_none();
            if drafts || is_draft_head {
                traffic.draft_bytes += bytes;
            }
            if !drafts {
                traffic.bytes += bytes;
                traffic.expert_bytes += if spec.role == Role::Expert { bytes } else { 0.0 };
                traffic.elements += rows * spec.columns() as f64;
            }
        }
        traffic
    }

    /// The most inputs of any quantized weight but the experts', or 0.
    pub fn quantized_inputs(&self) -> usize {
        self.modules()
            .filter(|(_, spec, _, format)| format.is_some() && !spec.role.is_expert())
            .map(|(_, spec, ..)| spec.columns())
            .chain(self.draft_copy().map(|(head, _)| head.columns()))
            .max()
            .unwrap_or(0)
    }

    /// The outputs, the inputs and the format of the largest of the layers' GEMMs, which is an MLP's first.
    pub fn largest_projection(&self) -> Option<(usize, usize, Option<Format>)> {
        let projections = self.modules().filter(|(_, spec, ..)| spec.role == Role::Projection);
        let shapes = projections.map(|(_, spec, _, format)| (spec.rows(), spec.columns(), format));
        shapes.max_by_key(|&(rows, columns, _)| rows.saturating_mul(columns))
    }

    /// The size of the weights, offloaded ones included. `dense` is the type of those that are not quantized.
    pub fn bytes(&self, dense: Precision) -> usize {
        let matrices = self
            .modules()
            .map(|(_, spec, rows, format)| rows.saturating_mul(row_bytes(format, spec.columns(), dense)));
        let shapes = self.declared.vectors.iter();
        let vectors = shapes.map(|(_, shape)| shape.iter().copied().fold(4, usize::saturating_mul));
        matrices.chain(vectors).fold(0, usize::saturating_add)
    }

    /// Chooses up to `budget` bytes for the host, from the weights that have these roles, in their order.
    /// Returns how many. Scales stay on the device.
    pub fn offload(&mut self, budget: usize, dense: Precision, roles: &[Role]) -> usize {
        let (mut offloaded, mut left) = (self.offloaded_rows.clone(), budget);
        let modules = roles.iter().flat_map(|role| self.modules().filter(|(_, spec, ..)| spec.role == *role));
        for (index, spec, rows, format) in modules {
            let each =
                format.map_or(spec.columns() * dense.bytes(), |format| format.qweight_bytes(spec.columns()));
            // Each of an expert's two weights goes whole or not at all.
            if spec.role.is_expert() && offloaded[index] == 0 && left / each < spec.rows() {
                break;
            }
            // A part of a module ends where a block of scales does.
            let taken = if left / each >= rows { rows } else { left / each / SCALE_BLOCK * SCALE_BLOCK };
            (offloaded[index], left) = (offloaded[index] + taken, left - taken * each);
            if taken < rows {
                break;
            }
        }
        self.offloaded_rows = offloaded;
        budget - left
    }
}
