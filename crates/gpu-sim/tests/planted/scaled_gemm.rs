//! The stand-in for cuBLASLt. Scales are laid out here by walking memory in order, not by computing offsets.

use sconce_gpu_sim::ScaleMode::{self, Block128x128, OuterVector, Scalar, Vector16, Vector128};
use sconce_gpu_sim::{BlasLt, Element, Error, Gemm, Matrix, Result, Scales, Status};

use crate::gemm::encode;
use crate::harness::{Bench, assert_fault, scramble};
use crate::narrow::e4m3;

/// None is a whole number of blocks or tiles, and each is over one.
const M: usize = 136;
const N: usize = 144;
const K: usize = 160;
/// Between columns of the output.
const GAP: usize = 8;
const REFUSED: Result<()> = Err(Error::Status(Status::NotSupported));

const OUTER: [ScaleMode; 2] = [OuterVector; 2];
const BLOCKS: [ScaleMode; 2] = [Block128x128, Vector128];
const NVFP4: [ScaleMode; 2] = [Vector16; 2];

fn card_for(modes: [ScaleMode; 2]) -> &'static str {
    if modes == NVFP4 { "sm_120" } else { "sm_90" }
}

/// A or B. Its numbers and scales have few bits, so that every sum is exact.
#[derive(Clone, Copy)]
struct Input {
    mode: ScaleMode,
    lines: usize,
}

impl Input {
    fn code(self, line: usize, inner: usize) -> u8 {
        let random = scramble((self.lines + line) * K + inner) as u8;
        if self.mode == Vector16 { random % 16 } else { 0x38 | random & 0x87 }
    }

    /// As an E4M3 code, of 1, 1.5, 2 or 3.
    fn scale(self, line: usize, inner: usize) -> u8 {
        let (line, run) = match self.mode {
            Scalar => return 0x3C,
            OuterVector => (line, 0),
            Vector128 => (line, inner / 128),
            Block128x128 => return 0x38 + 4 * (line / 128 * 2 + inner / 128) as u8,
            Vector16 => (line, inner / 16),
        };
        0x38 | scramble((self.lines + line) * 16 + run) as u8 & 0xC
    }

    fn line(self, line: usize, scaled: bool) -> Vec<f64> {
        let number = |code: u8| match self.mode {
            Vector16 if code < 8 => [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code)],
            Vector16 => -[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][usize::from(code - 8)],
            _ => e4m3(code),
        };
        let scale = |inner| if scaled { e4m3(self.scale(line, inner)) } else { 1.0 };
        (0..K).map(|inner| number(self.code(line, inner)) * scale(inner)).collect()
    }

    fn number_bytes(self) -> Vec<u8> {
        let codes = Vec::from_iter(grid(self.lines, K).map(|(line, inner)| self.code(line, inner)));
        if self.mode == Vector16 {
            codes.chunks(2).map(|pair| pair[1] << 4 | pair[0]).collect()
        } else {
            codes
        }
    }

    fn scale_bytes(self) -> Vec<u8> {
        let single = |line, inner| {
            (if inner < K { e4m3(self.scale(line, inner)) as f32 } else { f32::NAN }).to_le_bytes()
        };
        let tiled = |line, inner| if line < self.lines && inner < K { self.scale(line, inner) } else { 0 };
        let tile = |(down, across): (usize, usize)| {
            let lines = grid(32, 4).map(move |(lane, quarter)| 128 * down + 32 * quarter + lane);
            lines.flat_map(move |line| [0, 16, 32, 48].map(|inner| tiled(line, 64 * across + inner)))
        };
        match self.mode {
            Scalar => single(0, 0).into(),
            OuterVector => (0..self.lines).flat_map(|line| single(line, 0)).collect(),
            Vector128 => grid(2, self.lines).flat_map(|(run, line)| single(line, 128 * run)).collect(),
            Block128x128 => grid(2, 4).flat_map(|(band, run)| single(128 * band, 128 * run)).collect(),
            Vector16 => grid(2, 3).flat_map(tile).collect(),
        }
    }
}

fn grid(outer: usize, inner: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..outer * inner).map(move |index| (index / inner, index % inner))
}

struct Product {
    bench: Bench,
    inputs: [Input; 2],
    gemm: Gemm,
    scales: [Scales; 2],
}

impl Product {
    fn new(modes: [ScaleMode; 2]) -> Self {
        Self::on(card_for(modes), modes, Element::F32, Bench::stored)
    }

    /// `store` places the inputs and their scales. The output starts as ones.
    fn on(card: &str, modes: [ScaleMode; 2], output: Element, store: fn(&mut Bench, &[u8]) -> u64) -> Self {
        let mut bench = Bench::on(card);
        let inputs = [Input { mode: modes[0], lines: M }, Input { mode: modes[1], lines: N }];
        let [a, b] = inputs.map(|input| Matrix {
            address: store(&mut bench, &input.number_bytes()),
            element: if input.mode == Vector16 { Element::E2m1 } else { Element::E4m3 },
            leading: K,
            transposed: input.lines == M,
        });
        let scales =
            inputs.map(|input| Scales { mode: input.mode, address: store(&mut bench, &input.scale_bytes()) });
        let address = bench.stored(&encode(output, 1.0).repeat((M + GAP) * N));
        let c = Matrix { address, element: output, leading: M + GAP, transposed: false };
        Self { bench, inputs, gemm: Gemm { m: M, n: N, k: K, a, b, c, alpha: 0.5, beta: 0.0 }, scales }
    }

    fn queue(&mut self) -> Result<()> {
        self.bench.device.scaled_gemm(self.gemm, self.scales, self.bench.stream)
    }

    fn overwrite(&mut self, address: u64, byte: u8, size: usize) {
        self.bench.device.fill(address, byte, size, self.bench.stream).unwrap();
    }

    fn output(&mut self) -> Vec<u8> {
        let mut bytes = encode(self.gemm.c.element, 0.0).repeat((M + GAP) * N);
        self.bench.device.download(&mut bytes, self.gemm.c.address, self.bench.stream).unwrap();
        bytes
    }

    fn expected(&self, scales_a: bool) -> Vec<u8> {
        let rows = Vec::from_iter((0..M).map(|row| self.inputs[0].line(row, scales_a)));
        let mut values = Vec::new();
        for column in (0..N).map(|column| self.inputs[1].line(column, true)) {
            let sums = rows.iter().map(|row| row.iter().zip(&column).map(|(a, b)| a * b).sum::<f64>());
            values.extend(sums.map(|sum| self.gemm.alpha * sum as f32 + self.gemm.beta).chain([1.0; GAP]));
        }
        values.into_iter().flat_map(|value| encode(self.gemm.c.element, value)).collect()
    }

    /// The columns of a single-precision output that differ from the expected ones.
    fn wrong_columns(&mut self) -> Vec<usize> {
        let (found, expected, size) = (self.output(), self.expected(true), 4 * (M + GAP));
        (0..N).filter(|column| found[column * size..][..size] != expected[column * size..][..size]).collect()
    }
}

#[test]
fn products_are_right_in_every_mode_and_leave_the_gaps_alone() {
    for modes in [[Scalar; 2], OUTER, BLOCKS, [Vector128, Block128x128], [Vector128; 2], NVFP4] {
        for (output, beta) in [(Element::F32, 0.0), (Element::Bf16, 1.0), (Element::F16, 0.0)] {
            let mut product = Product::on(card_for(modes), modes, output, Bench::stored);
            product.gemm.beta = beta;
            product.queue().unwrap();
            assert!(product.output() == product.expected(true), "{modes:?} into {output:?}");
        }
    }
}

#[test]
fn inputs_and_scales_can_be_in_mapped_memory() {
    for modes in [BLOCKS, NVFP4] {
        let mut product = Product::on(card_for(modes), modes, Element::F32, Bench::mapped);
        product.queue().unwrap();
        assert_eq!(product.wrong_columns(), []);
    }
}

#[test]
fn each_card_has_its_own_modes() {
    for (modes, cards) in [
        ([Scalar; 2], &["sm_89", "sm_90", "sm_120"][..]),
        (OUTER, &["sm_90"]),
        (BLOCKS, &["sm_90"]),
        (NVFP4, &["sm_120"]),
        ([Block128x128; 2], &[]),
        ([OuterVector, Scalar], &[]),
        ([OuterVector, Vector128], &[]),
        ([Vector16, Scalar], &[]),
    ] {
        for card in ["sm_80", "sm_89", "sm_90", "sm_120"] {
            let queued = Product::on(card, modes, Element::Bf16, Bench::stored).queue();
            assert_eq!(queued, if cards.contains(&card) { Ok(()) } else { REFUSED }, "{modes:?} on {card}");
        }
    }
}

#[test]
fn shapes_and_alignments_that_the_library_lacks_are_refused() {
    type Change = fn(&mut Product);
    let cases: [(_, Change, _); 19] = [
        (OUTER, |it| it.gemm.n -= 1, Ok(())),
        (NVFP4, |it| it.gemm.n -= 1, Ok(())),
        (BLOCKS, |it| it.gemm.n -= 2, REFUSED),
        (BLOCKS, |it| it.gemm.n -= 4, REFUSED),
        (BLOCKS, |it| it.gemm.n -= 8, Ok(())),
        (OUTER, |it| it.gemm.m -= 4, REFUSED),
        (OUTER, |it| it.gemm.m -= 8, Ok(())),
        (OUTER, |it| it.gemm.k -= 8, REFUSED),
        (OUTER, |it| it.gemm.k -= 16, Ok(())),
        (NVFP4, |it| it.gemm.k -= 16, REFUSED),
        (NVFP4, |it| it.gemm.k -= 32, Ok(())),
        (OUTER, |it| it.gemm.c.leading -= 4, REFUSED),
        (OUTER, |it| it.gemm.b.address += 8, REFUSED),
        (OUTER, |it| it.gemm.c.address += 8, REFUSED),
        (BLOCKS, |it| it.scales[1].address += 4, REFUSED),
        (OUTER, |it| it.gemm.a.transposed = false, REFUSED),
        (OUTER, |it| it.gemm.b.transposed = true, REFUSED),
        (NVFP4, |it| it.gemm.b.element = Element::Bf16, REFUSED),
        (BLOCKS, |it| (it.gemm.m, it.gemm.c.element) = (128, Element::E4m3), REFUSED),
    ];
    for (index, (modes, change, expected)) in cases.into_iter().enumerate() {
        let mut product = Product::on(card_for(modes), modes, Element::Bf16, Bench::stored);
        change(&mut product);
        assert_eq!(product.queue(), expected, "case {index}");
    }
}

#[test]
fn scales_must_be_allocated_to_the_end_of_their_padding() {
    for modes in [OUTER, BLOCKS, NVFP4] {
        for (index, name) in ["A", "B"].into_iter().enumerate() {
            let mut product = Product::new(modes);
            product.scales[index].address = product.bench.stored(&product.inputs[index].scale_bytes()[1..]);
            assert_fault(product.queue(), &format!("the scales of {name}: out of bounds"));
            product.scales[index].address = 0;
            assert_fault(product.queue(), "0x0 is not a device address");
            product.scales[index].address = product.gemm.c.address;
            assert_fault(product.queue(), &format!("matrix C overlaps the scales of {name}"));
        }
    }
}

#[test]
fn matrices_must_be_allocated_until_the_product_runs() {
    for modes in [OUTER, NVFP4] {
        let mut product = Product::new(modes);
        product.gemm.a.address += 16;
        assert_fault(product.queue(), "matrix A: out of bounds");

        let mut product = Product::new(modes);
        let stream = product.bench.stream;
        product.bench.device.free(product.scales[0].address, Some(stream)).unwrap();
        product.queue().unwrap();
        assert_fault(product.bench.device.synchronize(stream), "queued cublasLtMatmul: use after free");
    }
}

#[test]
fn poison_in_a_column_or_its_scales_stays_in_that_column() {
    // Where a scale of column 130 is.
    for (modes, offset, size) in [(OUTER, 4 * 130, 4), (BLOCKS, 4 * (N + 130), 4), (NVFP4, 3 * 512 + 32, 1)] {
        let mut product = Product::new(modes);
        let column = product.inputs[1].number_bytes().len() / N;
        product.overwrite(product.gemm.b.address + 131 * column as u64, 0xFF, column);
        product.overwrite(product.scales[1].address + offset as u64, 0xFF, size);
        product.queue().unwrap();
        assert_eq!(product.wrong_columns(), [130, 131], "{modes:?}");
    }
}

#[test]
fn poison_in_a_tile_matters_past_k_but_not_past_the_last_column() {
    // The last scale of column 1's last tile, and the first of column 144.
    for (offset, wrong) in [(2 * 512 + 16 + 3, &[1][..]), (3 * 512 + 256, &[])] {
        let mut product = Product::new(NVFP4);
        product.overwrite(product.scales[1].address + offset, 0xFF, 1);
        product.queue().unwrap();
        assert_eq!(product.wrong_columns(), wrong);
    }
}

#[test]
fn a_captured_product_runs_only_with_its_graph() {
    let mut product = Product::new(BLOCKS);
    let stream = product.bench.stream;
    product.bench.device.begin_capture(stream).unwrap();
    product.queue().unwrap();
    let graph = product.bench.device.end_capture(stream).unwrap();
    assert_eq!(product.wrong_columns().len(), N);
    let executable = product.bench.device.instantiate(graph).unwrap();
    product.bench.device.launch_graph(executable, stream).unwrap();
    assert_eq!(product.wrong_columns(), []);
}

#[test]
fn a_bad_release_refuses_or_drops_the_scales_of_a() {
    for modes in [OUTER, BLOCKS, NVFP4] {
        let mut product = Product::new(modes);
        product.bench.device.card.blas_lt = BlasLt::Refuses;
        assert_eq!(product.queue(), REFUSED);
        product.bench.device.card.blas_lt = BlasLt::Miscomputes;
        product.queue().unwrap();
        assert!(product.output() == product.expected(false), "{modes:?}");
        assert_eq!(product.wrong_columns().len(), N);
    }
}
