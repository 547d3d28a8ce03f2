//! The FP8 and FP4 products that cuBLASLt's manual says it accepts.

use super::{Device, Element, Gemm, Handle, ScaleMode, Scales, Work};
use crate::card::BlasLt;
use crate::error::{Result, Status, fault};

const ALIGNMENT: usize = 16;

impl Device {
    /// What the heuristic answers. `scales` are A's and B's, here and below.
    pub fn has_algorithm(&self, gemm: Gemm, scales: [Scales; 2]) -> Result<bool> {
        let Gemm { n, a, b, .. } = gemm;
        if self.card.blas_lt == BlasLt::Refuses || self.card.blas_lt == BlasLt::RefusesLong && n > 128 {
            return Ok(false);
        }
        if a.element.bits() > 8 && b.element.bits() > 8 {
            fault!("{:?} by {:?} is not modelled in cuBLASLt", a.element, b.element);
        }
        Ok(has_kernel(self.card.architecture, gemm, scales) && is_aligned(gemm, scales))
    }

    pub fn scaled_gemm(&mut self, gemm: Gemm, mut scales: [Scales; 2], stream: Handle) -> Result<()> {
        if !self.has_algorithm(gemm, scales)? {
            return Err(Status::NotSupported.into());
        }
        let Gemm { m, n, k, .. } = gemm;
        let output = self.check_matrices(gemm)?;
        for (name, scales, lines) in [("A", scales[0], m), ("B", scales[1], n)] {
            let size = scales.bytes(lines, k);
            if size > 0 {
                let checked = self.memory.stored(scales.address, size);
                checked.map_err(|cause| format!("the scales of {name}: {cause}"))?;
            }
            if scales.address < output.end && output.start < scales.address + size as u64 {
                fault!("matrix C overlaps the scales of {name}");
            }
        }
        if self.card.blas_lt == BlasLt::Miscomputes {
            scales[0] = Scales::default();
        }
        self.enqueue(stream, Work::ScaledGemm(gemm, scales))
    }
}

fn has_kernel(architecture: u32, gemm: Gemm, scales: [Scales; 2]) -> bool {
    use ScaleMode::{Block128x128, OuterVector, Scalar, Vector16, Vector128};
    let Gemm { m, n, a, b, c, .. } = gemm;
    let has_modes = match (a.element, scales.map(|scales| scales.mode)) {
        (Element::E4m3, [Scalar, Scalar]) => architecture >= 89,
        (Element::E4m3, [OuterVector, OuterVector]) => architecture == 90,
        (Element::E4m3, [Vector128, Vector128 | Block128x128] | [Block128x128, Vector128]) => {
            // The manual has 4 for both. TransformerEngine has found that a B with vector scales needs 8.
            let columns = if scales[1].mode == Vector128 { 8 } else { 4 };
            architecture == 90 && m.is_multiple_of(4) && n.is_multiple_of(columns)
        }
        (Element::E2m1, [Vector16, Vector16]) => architecture >= 100,
        _ => false,
    };
    has_modes && b.element == a.element && c.element.bits() >= 16 && a.transposed && !b.transposed
}

/// Every column of every matrix must start and end on a boundary. So `n` is free, and `m` and `k` are not.
fn is_aligned(gemm: Gemm, scales: [Scales; 2]) -> bool {
    let Gemm { m, k, a, b, c, .. } = gemm;
    let matrices = [(a, k), (b, k), (c, m)].iter().all(|&(matrix, rows)| {
        let whole = |count: usize| (count * matrix.element.bits()).is_multiple_of(8 * ALIGNMENT);
        matrix.address.is_multiple_of(ALIGNMENT as u64) && whole(rows) && whole(matrix.leading)
    });
    matrices
        && scales.iter().all(|scales| {
            scales.address.is_multiple_of(if scales.mode == ScaleMode::Scalar { 4 } else { ALIGNMENT as u64 })
        })
}
