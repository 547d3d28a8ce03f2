//! Holds each fast form, on every instruction set that this processor has, to the reference.

use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use fastrand::Rng;
use half::{bf16, f16};
use sconce_ops::Precision::{Bf16, F16, F32};
use sconce_ops::*;

fn fast_forms() -> Vec<(String, Cpu)> {
    let form = |isa: Isa, threads| (format!("{} x{threads}", isa.name()), Cpu::new(isa, threads).unwrap());
    Isa::available().into_iter().flat_map(|isa| [form(isa, 1), form(isa, 3)]).collect()
}

fn random(rng: &mut Rng, shape: &[usize]) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|_| rng.f32() * 2.0 - 1.0).collect::<Vec<_>>();
    Tensor::from_vec(numbers, shape, &Device::Cpu).unwrap()
}

fn numbers(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// Runs `case` with the same random numbers on the reference and on each fast form.
fn agree(label: &str, tolerance: f32, case: impl Fn(&dyn Backend, &mut Rng) -> Vec<Tensor>) {
    let expected = case(&Reference, &mut Rng::with_seed(1));
    for (name, cpu) in fast_forms() {
        for (got, expected) in case(&cpu, &mut Rng::with_seed(1)).iter().zip(&expected) {
            assert_eq!(got.dims(), expected.dims(), "{label} on {name}");
            for (got, expected) in numbers(got).into_iter().zip(numbers(expected)) {
                let close = (got - expected).abs() <= tolerance * expected.abs().max(1.0);
                assert!(close, "{label} on {name}: {got} for {expected}");
            }
        }
    }
}

struct Stored(Precision, Tensor);

impl RowSource for Stored {
    fn precision(&self) -> Precision {
        self.0
    }

    fn shape(&self) -> (usize, usize) {
        self.1.dims2().unwrap()
    }

    fn read(&self, rows: Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        let values = numbers(&self.1.narrow(0, rows.start, rows.len()).unwrap());
        for (value, bytes) in values.into_iter().zip(bytes.chunks_mut(self.0.bytes())) {
            match self.0 {
                Bf16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                F32 => bytes.copy_from_slice(&value.to_le_bytes()),
            }
        }
        Ok(())
    }
}

#[test]
fn linear_and_gather() {
    for precisions in [[Bf16, Bf16], [F16, F16], [F32, F32], [Bf16, F16]] {
        for (outputs, inputs) in [([32, 64], 64), ([5, 70], 37), ([1, 1], 1), ([130, 200], 100)] {
            agree(&format!("{precisions:?} {outputs:?}x{inputs}"), 1e-5, |backend, rng| {
                let parts =
                    [0, 1].map(|part| Stored(precisions[part], random(rng, &[outputs[part], inputs])));
                let matrix = backend.matrix(&[&parts[0], &parts[1]]).unwrap();
                let total = outputs[0] + outputs[1];
                let bias = random(rng, &[total]);
                let ids = Tensor::new(&[total as u32 - 1, 0, outputs[0] as u32], &Device::Cpu).unwrap();
                let products = (1..=14).chain([97, 200]).map(|rows| {
                    matrix.linear(&random(rng, &[rows, inputs]), (rows % 2 == 0).then_some(&bias)).unwrap()
                });
                products.chain([matrix.gather(&ids).unwrap()]).collect()
            });
        }
    }
}

#[test]
fn norms_activations_and_rotations() {
    for (rows, width) in [(1, 6), (3, 576), (150, 250)] {
        agree(&format!("{rows}x{width}"), 2e-6, |backend, rng| {
            let (x, residual) = (random(rng, &[rows, width]), random(rng, &[rows, width]));
            let norm = Norm { weight: &random(rng, &[width]), eps: 0.01 };
            let (normed, sum) = backend.add_norm(&x, Some(&residual), norm).unwrap();
            let rope = Rope { frequencies: numbers(&random(rng, &[width / 2])), magnitude: 1.2 };
            let positions = Tensor::arange_step(0, 900 * rows as u32, 900, &Device::Cpu).unwrap();
            let wide = (&x * 4.0).unwrap();
            vec![
                normed,
                sum,
                backend.add_norm(&x, None, norm).unwrap().0,
                backend.gated_activation(&wide, Activation::Silu).unwrap(),
                backend.gated_activation(&(&x * 200.0).unwrap(), Activation::Silu).unwrap(),
                backend.gated_activation(&wide, Activation::GeluTanh).unwrap(),
                backend.rotations(&rope, &positions).unwrap(),
            ]
        });
    }
}

#[derive(Clone, Copy, Debug)]
struct Attention {
    group: usize,
    kv_heads: usize,
    head_dim: usize,
    rotated: usize,
    normed: bool,
    window: Option<usize>,
    precision: Precision,
}

const LENGTH: usize = 530;
const PAGES: usize = LENGTH.div_ceil(PAGE_TOKENS);
const PLAIN: Attention = Attention {
    group: 3,
    kv_heads: 2,
    head_dim: 64,
    rotated: 64,
    normed: false,
    window: None,
    precision: F32,
};

impl Attention {
    /// Feeds two sequences in steps of these many rows each. Returns each sequence's outputs.
    fn run(self, backend: &dyn Backend, rng: &mut Rng, steps: &[[usize; 2]]) -> Vec<Tensor> {
        let Self { kv_heads, head_dim, precision, .. } = self;
        let width = (self.group + 2) * kv_heads * head_dim;
        let mut cache =
            backend.kv_cache(&CacheShape { layers: 2, kv_heads, head_dim, precision }, 2 * PAGES).unwrap();
        let mut blocks: Vec<u32> = (0..2 * PAGES as u32).collect();
        rng.shuffle(&mut blocks);
        let inputs = [random(rng, &[LENGTH, width]), random(rng, &[LENGTH, width])];
        let weights = [random(rng, &[head_dim]), random(rng, &[head_dim])];
        let [query, key] = weights.each_ref().map(|weight| Norm { weight, eps: 1e-6 });
        let rope = Rope { frequencies: numbers(&random(rng, &[self.rotated / 2])), magnitude: 1.0 };
        let rotations = |spans: &[Span]| {
            let positions = spans.iter().flat_map(|span| span.start as u32..(span.start + span.rows) as u32);
            Reference.rotations(&rope, &Tensor::from_iter(positions, &Device::Cpu).unwrap()).unwrap()
        };

        // Whatever an earlier sequence left in a page must not show.
        let spans = [Span { start: 0, rows: blocks.len() * PAGE_TOKENS, table: &blocks }];
        let poison =
            Tensor::full(f32::NAN, (spans[0].rows, width), &Device::Cpu).unwrap().contiguous().unwrap();
        cache.write(Site { layer: 1, spans: &spans }, &poison, None, &rotations(&spans)).unwrap();

        let (mut done, mut outputs) = ([0, 0], [Vec::new(), Vec::new()]);
        for rows in steps {
            let spans = [0, 1].map(|at| Span {
                start: done[at],
                rows: rows[at],
                table: &blocks[at * PAGES..][..PAGES],
            });
            let qkv =
                Tensor::cat(&[0, 1].map(|at| inputs[at].narrow(0, done[at], rows[at]).unwrap()), 0).unwrap();
            let site = Site { layer: 1, spans: &spans };
            let queries =
                cache.write(site, &qkv, self.normed.then_some(QkNorm { query, key }), &rotations(&spans));
            let out = cache.attend(site, &queries.unwrap(), 0.7, self.window).unwrap();
            for at in 0..2 {
                outputs[at].push(out.narrow(0, at * rows[0], rows[at]).unwrap());
                done[at] += rows[at];
            }
        }
        outputs.map(|parts| Tensor::cat(&parts, 0).unwrap()).to_vec()
    }
}

const ATTENTION_CASES: [Attention; 7] = [
    PLAIN,
    Attention { group: 7, kv_heads: 1, head_dim: 32, rotated: 32, precision: Bf16, ..PLAIN },
    Attention { group: 1, head_dim: 20, rotated: 20, precision: F16, ..PLAIN },
    Attention { group: 2, kv_heads: 1, head_dim: 128, rotated: 32, normed: true, ..PLAIN },
    Attention { group: 16, kv_heads: 1, head_dim: 16, rotated: 16, window: Some(24), ..PLAIN },
    Attention { group: 1, window: Some(1), ..PLAIN },
    Attention { kv_heads: 1, window: Some(270), precision: Bf16, ..PLAIN },
];

#[test]
fn attention_over_ragged_batches() {
    for case in ATTENTION_CASES {
        let steps = [[15, 1], [1, 1], [1, 30], [238, 1], [1, 1], [1, 1], [30, 5], [1, 1]];
        agree(&format!("{case:?}"), 2e-5, |backend, rng| case.run(backend, rng, &steps));
    }
}

#[test]
fn attention_is_bit_identical_however_it_is_chunked_and_threaded() {
    for case in ATTENTION_CASES {
        for isa in Isa::available() {
            let bits = |threads, steps: &[[usize; 2]]| -> Vec<u32> {
                let outputs = case.run(&Cpu::new(isa, threads).unwrap(), &mut Rng::with_seed(2), steps);
                outputs.iter().flat_map(numbers).map(f32::to_bits).collect()
            };
            let whole = bits(1, &[[LENGTH, LENGTH]]);
            assert!(whole == bits(3, &[[1, 1]; LENGTH]), "{case:?} on {isa:?}");
            assert!(whole == bits(2, &[[7, 300], [250, 1], [273, 229]]), "{case:?} on {isa:?}");
        }
    }
}

const GREEDY: Pick = Pick {
    row: 0,
    allowed: None,
    banned: &[],
    bias: &[],
    penalties: Penalties { prompt: &[], output: &[], repetition: 1.0, frequency: 0.0, presence: 0.0 },
    filters: None,
    uniform: 0.0,
    report: None,
};

fn assert_same_scores(got: &Scores, expected: &Scores, label: &str) {
    let close = |a: f32, b: f32| a == b || (a - b).abs() <= 2e-6 * b.abs().max(1.0);
    let ids = |scores: &Scores| scores.alternatives.iter().map(|entry| entry.0).collect::<Vec<_>>();
    assert_eq!((got.rank, ids(got)), (expected.rank, ids(expected)), "{label}");
    let alternatives = got.alternatives.iter().zip(&expected.alternatives).all(|(a, b)| close(a.1, b.1));
    assert!(close(got.score, expected.score) && alternatives, "{label}: {got:?} for {expected:?}");
}

#[test]
fn sampling_with_every_setting() {
    let (rng, forms) = (&mut Rng::with_seed(3), fast_forms());
    for round in 0..400 {
        let vocabulary = [3, 100, 1500][round % 3];
        let mut logits = (random(rng, &[2, vocabulary]) * 6.0).unwrap();
        if rng.bool() {
            // Few distinct values, so that ties fall on the filters' edges.
            logits = (logits + 7.0).unwrap().to_dtype(DType::U8).unwrap().to_dtype(DType::F32).unwrap();
        }
        let mut tokens = |count| (0..count).map(|_| rng.u32(..vocabulary as u32)).collect::<Vec<_>>();
        let (allowed, banned, prompt, output, listed) =
            (tokens(40), tokens(2), tokens(30), tokens(60), tokens(3));
        let filters = Filters {
            temperature: [0.01, 0.7, 2.0][rng.usize(..3)],
            min_p: [0.0, 0.05, 1.0][rng.usize(..3)],
            top_k: [None, None, Some(1), Some(20), Some(5000)][rng.usize(..5)],
            top_p: [1.0, 0.001, 0.613, 0.953][rng.usize(..4)],
        };
        let report = Report {
            top: rng.usize(..8),
            tokens: (rng.u8(..4) == 0).then_some(&listed),
            processed: rng.bool(),
            normalised: rng.bool(),
        };
        let pick = Pick {
            row: 1,
            allowed: (rng.u8(..4) == 0).then_some(&allowed),
            banned: &banned,
            bias: &[(1, 2.5)],
            penalties: Penalties {
                prompt: &prompt,
                output: &output,
                repetition: [1.0, 1.3, 1e-38][rng.usize(..3)],
                frequency: [0.0, 0.4][rng.usize(..2)],
                presence: [0.0, -1.1][rng.usize(..2)],
            },
            filters: (rng.u8(..4) > 0).then_some(filters),
            uniform: rng.f64(),
            report: Some(report),
        };
        let expected = Reference.sample(&logits, &[pick]).unwrap().remove(0).unwrap();
        let expected_scores = Reference.score(&logits, &banned, &report).unwrap();
        for (name, cpu) in &forms {
            let label = format!("round {round} on {name}");
            let got = cpu.sample(&logits, &[pick]).unwrap().remove(0).unwrap();
            assert_eq!(got.token, expected.token, "{label}");
            assert_same_scores(&got.scores.unwrap(), expected.scores.as_ref().unwrap(), &label);
            for (got, expected) in cpu.score(&logits, &banned, &report).unwrap().iter().zip(&expected_scores)
            {
                assert_same_scores(got, expected, &label);
            }
        }
    }
}

#[test]
fn a_row_without_a_token_fails_alone() {
    let logits = Tensor::new(&[[0f32, f32::NAN, 1.0], [0.0, 2.0, 1.0]], &Device::Cpu).unwrap();
    let picks =
        [GREEDY, Pick { row: 1, allowed: Some(&[2]), banned: &[2], ..GREEDY }, Pick { row: 1, ..GREEDY }];
    let expected =
        [Err(Unpickable::NotFinite), Err(Unpickable::AllBanned), Ok(Picked { token: 1, scores: None })];
    assert_eq!(Reference.sample(&logits, &picks).unwrap(), expected);
    for (name, cpu) in fast_forms() {
        assert_eq!(cpu.sample(&logits, &picks).unwrap(), expected, "{name}");
    }
}
