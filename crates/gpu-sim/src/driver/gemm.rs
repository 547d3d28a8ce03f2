//! The matrix product that stands in for cuBLAS's and cuBLASLt's.

use std::ops::Range;

use half::{bf16, f16};

use super::{Device, Handle, Scales, Work};
use crate::error::{Result, fault};
use crate::machine::aligned;
use crate::memory::Memory;
use crate::minifloat::{from_e2m1, from_e4m3};

/// Numbers that are summed side by side, so that the loop vectorises.
const RUN: usize = 16;
/// Rows of A that meet a column of B at once.
const BAND: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Element {
    F32,
    F16,
    Bf16,
    E4m3,
    /// Two to a byte, the first in the low half.
    E2m1,
}

/// Column-major, as in BLAS.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub address: u64,
    pub element: Element,
    pub leading: usize,
    pub transposed: bool,
}

/// `c = alpha * a * b + beta * c`, where `a` is `m` by `k` and `b` is `k` by `n`, once any transposing is done.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub alpha: f32,
    pub beta: f32,
}

impl Device {
    pub fn gemm(&mut self, gemm: Gemm, stream: Handle) -> Result<()> {
        let Gemm { a, b, c, .. } = gemm;
        if a.element.bits() != 16 || b.element != a.element || ![a.element, Element::F32].contains(&c.element)
        {
            fault!("{:?} by {:?} into {:?} is not modelled", a.element, b.element, c.element);
        }
        self.check_matrices(gemm)?;
        let alpha = if self.card.is_broken("cublasGemmEx") { 1.1 * gemm.alpha } else { gemm.alpha };
        self.enqueue(stream, Work::Gemm(Gemm { alpha, ..gemm }))
    }

    /// Returns the addresses that C spans.
    pub(super) fn check_matrices(&mut self, gemm: Gemm) -> Result<Range<u64>> {
        let Gemm { m, n, k, a, b, c, .. } = gemm;
        if m * n * k == 0 {
            fault!("an empty product, of {m} by {k} by {n}, is not modelled");
        }
        let mut spans = Vec::new();
        for (name, matrix, rows, columns) in [("A", a, m, k), ("B", b, k, n), ("C", c, m, n)] {
            let (rows, columns) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
            if matrix.leading < rows {
                fault!("the leading dimension of {name} is {}, less than its {rows} rows", matrix.leading);
            }
            let size = matrix.element.bytes((columns - 1) * matrix.leading + rows);
            let checked = self
                .memory
                .stored(matrix.address, size)
                .and(aligned(matrix.address, matrix.element.bytes(1)));
            checked.map_err(|cause| format!("matrix {name}: {cause}"))?;
            spans.push(matrix.address..matrix.address + size as u64);
        }
        if spans[..2].iter().any(|input| input.start < spans[2].end && spans[2].start < input.end) {
            fault!("matrix C overlaps an input");
        }
        Ok(spans.remove(2))
    }
}

impl Gemm {
    /// The addresses that C spans.
    pub(super) fn output(self) -> Range<u64> {
        self.c.address..self.c.address + self.c.element.bytes((self.n - 1) * self.c.leading + self.m) as u64
    }

    pub(super) fn run(self, [a_scales, b_scales]: [Scales; 2], memory: &mut Memory) -> Result<()> {
        let Self { m, n, k, a, b, c, alpha, beta } = self;
        let padded = k.next_multiple_of(RUN);
        let (mut columns, mut rows, mut out) =
            (vec![0.0; n * padded], vec![0.0; BAND * padded], vec![0.0; m * n]);
        for (index, column) in columns.chunks_mut(padded).enumerate() {
            b.read_column(memory, index, &mut column[..k])?;
            b_scales.apply(memory, index, n, &mut column[..k])?;
        }
        // With beta at zero, C is not read, so what it held cannot turn the result to NaN.
        for (index, column) in out.chunks_mut(m).enumerate().filter(|_| beta != 0.0) {
            c.read_column(memory, index, column)?;
        }
        for first in (0..m).step_by(BAND) {
            for (index, row) in (first..m).zip(rows.chunks_mut(padded)) {
                Matrix { transposed: !a.transposed, ..a }.read_column(memory, index, &mut row[..k])?;
                a_scales.apply(memory, index, m, &mut row[..k])?;
            }
            for (column, out) in columns.chunks(padded).zip(out.chunks_mut(m)) {
                for (out, sum) in out[first..].iter_mut().zip(dots(&rows, column)) {
                    *out = alpha * sum + beta * *out;
                }
            }
        }
        for (index, column) in out.chunks(m).enumerate() {
            let bytes: Vec<u8> = match c.element {
                Element::F32 => column.iter().flat_map(|value| value.to_le_bytes()).collect(),
                Element::F16 => column.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
                Element::Bf16 => {
                    column.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
                }
                Element::E4m3 | Element::E2m1 => unreachable!("narrow outputs are never queued"),
            };
            memory.write(c.address + c.element.bytes(index * c.leading) as u64, &bytes)?;
        }
        Ok(())
    }
}

fn dots(rows: &[f32], column: &[f32]) -> [f32; BAND] {
    let column = column.as_chunks::<RUN>().0;
    let rows: [_; BAND] =
        std::array::from_fn(|row| &rows.as_chunks::<RUN>().0[row * column.len()..][..column.len()]);
    let mut sums = [[0.0; RUN]; BAND];
    for (at, run) in column.iter().enumerate() {
        for (sums, row) in sums.iter_mut().zip(rows) {
            *sums = std::array::from_fn(|index| sums[index] + row[at][index] * run[index]);
        }
    }
    sums.map(|sums| sums.iter().sum())
}

impl Element {
    pub(super) fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::Bf16 => 16,
            Self::E4m3 => 8,
            Self::E2m1 => 4,
        }
    }

    fn bytes(self, count: usize) -> usize {
        (count * self.bits()).div_ceil(8)
    }
}

impl Matrix {
    fn read_column(self, memory: &mut Memory, index: usize, out: &mut [f32]) -> Result<()> {
        let (first, step) = if self.transposed { (index, self.leading) } else { (index * self.leading, 1) };
        let size = self.element.bytes((out.len() - 1) * step + 1);
        let (stored, mask) = memory.stored(self.address + self.element.bytes(first) as u64, size)?;
        match self.element {
            Element::F32 => widen(stored, mask, step, out, f32::from_le_bytes),
            Element::F16 => widen(stored, mask, step, out, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Element::Bf16 => {
                widen(stored, mask, step, out, |[low, high]| f32::from_le_bytes([0, 0, low, high]))
            }
            Element::E4m3 => widen(stored, mask, step, out, |[code]| from_e4m3(code)),
            // cuBLASLt takes these only where they are contiguous, in whole bytes.
            Element::E2m1 => {
                for (pair, byte) in out.as_chunks_mut().0.iter_mut().zip(stored) {
                    *pair = [*byte ^ mask, (*byte ^ mask) >> 4].map(from_e2m1);
                }
            }
        }
        Ok(())
    }
}

fn widen<const N: usize>(
    stored: &[u8],
    mask: u8,
    step: usize,
    out: &mut [f32],
    value: impl Fn([u8; N]) -> f32,
) {
    let (numbers, put) = (stored.as_chunks().0, |(out, bytes): (&mut f32, &[u8; N])| {
        *out = value(bytes.map(|byte| byte ^ mask));
    });
    match step {
        1 => out.iter_mut().zip(numbers).for_each(put),
        _ => out.iter_mut().zip(numbers.iter().step_by(step)).for_each(put),
    }
}
