//! The stand-in for cuBLAS.

use half::{bf16, f16};
use sconce_gpu_sim::{Element, Gemm, Matrix};

use crate::harness::{Bench, assert_fault};

const M: usize = 11;
const N: usize = 3;
const K: usize = 19;

/// Small whole numbers, so that every sum is exact in every type.
fn entry(row: usize, column: usize) -> f32 {
    ((row * row + 3 * column) % 5) as f32 - 2.0
}

pub fn encode(element: Element, value: f32) -> Vec<u8> {
    match element {
        Element::F32 => value.to_le_bytes().into(),
        Element::F16 => f16::from_f32(value).to_le_bytes().into(),
        Element::Bf16 => bf16::from_f32(value).to_le_bytes().into(),
        Element::E4m3 | Element::E2m1 => unreachable!("only cuBLASLt takes these"),
    }
}

/// Column-major bytes, with a NaN between columns.
fn stored(element: Element, rows: usize, columns: usize, value: impl Fn(usize, usize) -> f32) -> Vec<u8> {
    let column = |column| (0..rows).flat_map(|row| encode(element, value(row, column))).collect();
    (0..columns).map(column).collect::<Vec<Vec<u8>>>().join(&encode(element, f32::NAN)[..])
}

fn matrix(bench: &mut Bench, element: Element, (rows, columns): (usize, usize), transposed: bool) -> Matrix {
    let (leading, bytes) = match transposed {
        false => (rows + 1, stored(element, rows, columns, entry)),
        true => (columns + 1, stored(element, columns, rows, |column, row| entry(row, column))),
    };
    Matrix { address: bench.stored(&bytes), element, leading, transposed }
}

fn product(bench: &mut Bench, input: Element, output: Element, transposed: [bool; 2]) -> Gemm {
    let (a, b) = (matrix(bench, input, (M, K), transposed[0]), matrix(bench, input, (K, N), transposed[1]));
    Gemm { m: M, n: N, k: K, a, b, c: matrix(bench, output, (M, N), false), alpha: 2.0, beta: 1.0 }
}

#[test]
fn products_are_right_in_every_layout_and_type() {
    let sum = |row, column| (0..K).map(|inner| entry(row, inner) * entry(inner, column)).sum::<f32>();
    for (input, output) in
        [(Element::Bf16, Element::Bf16), (Element::F16, Element::F16), (Element::Bf16, Element::F32)]
    {
        for transposed in [[true, false], [false, false], [false, true], [true, true]] {
            let mut bench = Bench::new();
            let gemm = product(&mut bench, input, output, transposed);
            bench.device.gemm(gemm, bench.stream).unwrap();
            let expected = stored(output, M, N, |row, column| 2.0 * sum(row, column) + entry(row, column));
            let mut found = vec![0; expected.len()];
            bench.device.download(&mut found, gemm.c.address, bench.stream).unwrap();
            assert_eq!(found, expected, "{gemm:?}");
        }
    }
}

#[test]
fn weights_can_be_in_mapped_memory() {
    let mut bench = Bench::new();
    let gemm = Gemm { beta: 0.0, n: 1, ..product(&mut bench, Element::Bf16, Element::F32, [false, false]) };
    let (c, bytes) = (Matrix { address: bench.output, ..gemm.c }, stored(Element::Bf16, M, K, entry));
    let [whole, short] =
        [&bytes[..], &bytes[2..]].map(|bytes| Matrix { address: bench.mapped(bytes), ..gemm.a });
    bench.device.gemm(Gemm { a: whole, c, ..gemm }, bench.stream).unwrap();
    let sum = |row| (0..K).map(|inner| entry(row, inner) * entry(inner, 0)).sum::<f32>();
    assert_eq!(bench.results(M), Ok((0..M).map(|row| (2.0 * sum(row)).to_bits()).collect()));
    assert_fault(bench.device.gemm(Gemm { a: short, ..gemm }, bench.stream), "matrix A: out of bounds");
}

#[test]
fn unwritten_output_matters_only_if_it_is_added_to() {
    for beta in [0.0, 1.0] {
        let mut bench = Bench::new();
        let gemm = product(&mut bench, Element::Bf16, Element::F32, [true, false]);
        let c = Matrix { address: bench.output, ..gemm.c };
        bench.device.gemm(Gemm { c, beta, ..gemm }, bench.stream).unwrap();
        assert_eq!(f32::from_bits(bench.results(1).unwrap()[0]).is_nan(), beta == 1.0);
    }
}

#[test]
fn bad_arguments_are_faults() {
    let mut bench = Bench::new();
    let good = product(&mut bench, Element::Bf16, Element::Bf16, [true, false]);
    for (bad, cause) in [
        (Gemm { a: Matrix { leading: K - 1, ..good.a }, ..good }, "the leading dimension of A is 18"),
        (Gemm { n: N + 1, ..good }, "matrix B: out of bounds"),
        (Gemm { n: 1, b: Matrix { address: good.b.address + 1, ..good.b }, ..good }, "matrix B: misaligned"),
        (Gemm { c: good.b, ..good }, "matrix C overlaps an input"),
        (Gemm { c: Matrix { element: Element::F16, ..good.c }, ..good }, "Bf16 by Bf16 into F16"),
        (Gemm { a: Matrix { element: Element::E4m3, ..good.a }, ..good }, "E4m3 by Bf16"),
    ] {
        assert_fault(bench.device.gemm(bad, bench.stream), cause);
    }
}
