//! The CPU's dot products of BF16 pairs: this processor's, if it has any, and their portable twins.

use candle_core::{Device, Tensor};
use half::bf16;
use sconce_ops::selftest::*;
use sconce_ops::*;

fn dots() -> impl Iterator<Item = Bf16Dot> {
    Bf16Dot::available().into_iter().chain([Bf16Dot::PORTABLE, Bf16Dot::EMULATED_AMX])
}

fn cpu(dot: Bf16Dot, threads: usize) -> Cpu {
    Cpu::new(Isa::available()[0], threads).unwrap().with_bf16_dot(dot)
}

fn agree_by(dot: Bf16Dot, case: &dyn Case) {
    let finding = judge(case, &TestBackend::Cpu(cpu(dot, 3))).unwrap();
    assert!(finding.passed(), "{case:?} by {dot:?}: {finding:?}");
}

fn agree(case: &dyn Case) {
    dots().for_each(|dot| agree_by(dot, case));
}

#[test]
fn gemms_are_right_in_every_format() {
    dots().for_each(|dot| {
        bf16_self_tests(dot, Format::ALL).iter().for_each(|case| agree_by(dot, case.as_ref()))
    });
    let rows = &[1, 2, 5, 12, 13, 16, 17, 32, 33, 97];
    for (outputs, inputs) in [([32, 64], 64), ([5, 70], 37), ([1, 1], 2), ([130, 200], 100), ([16, 1], 18944)]
    {
        agree(&InBf16::exact(Linear {
            stored: [Precision::Bf16; 2],
            outputs,
            inputs,
            offloaded_rows: 0,
            rows,
        }));
    }
    for format in Format::ALL {
        let case = QuantLinear { rows, dense_outputs: 8, ..QuantLinear::unrounded(format) };
        dots().for_each(|dot| agree_by(dot, &InBf16::quantized(case, dot)));
    }
}

#[test]
fn attention_is_right() {
    let plain = Attention { precision: Precision::Bf16, ..Attention::PLAIN };
    for case in [
        plain,
        Attention { group: 7, head_dim: 128, context: &[600, 3], ..plain },
        Attention { group: 1, head_dim: 18, rotated: 18, window: Some(37), sinks: true, ..plain },
        Attention { group: 2, head_dim: 64, window: Some(37), context: &[270, 31], sinks: true, ..plain },
        Attention { mask: Mask::BidirectionalImages, head_dim: 72, ..plain },
    ] {
        agree(&InBf16::rounding(case));
    }
}

#[test]
fn a_row_gets_the_same_bits_in_any_batch() {
    let (shape, mut rng) = ((70, 2304), fastrand::Rng::with_seed(1));
    let x = Tensor::from_iter((0..100 * shape.1).map(|_| rng.f32() - 0.5), &Device::Cpu).unwrap();
    let (x, dummy) = (x.reshape((100, shape.1)).unwrap(), DummyWeights::new(Precision::Bf16));
    let (dense, quantized) =
        (dummy.shaped(shape), Format::ALL.map(|format| QuantizedNoise::new(format, shape, false)));
    for shard in quantized.iter().map(|weight| Shard::Quantized(weight)).chain([Shard::Dense(&dense)]) {
        let product = |cpu: Cpu, rows| {
            let product = cpu
                .linear_weight(&[shard], 0)
                .unwrap()
                .linear(&x.narrow(0, 0, rows).unwrap().into(), None)
                .unwrap();
            Reference.download(&product).unwrap().to_vec2::<f32>().unwrap()
        };
        for dot in dots() {
            let all = product(cpu(dot, 1), 100);
            assert!(all != product(Cpu::new(Isa::available()[0], 1).unwrap(), 100));
            assert!(
                (1..=14).chain([17, 33, 100]).all(|rows| product(cpu(dot, 2), rows) == all[..rows]),
                "{:?} by {dot:?}",
                shard.format()
            );
        }
    }
}

struct Matrix(Vec<bf16>, (usize, usize));

impl RowSource for Matrix {
    fn precision(&self) -> Precision {
        Precision::Bf16
    }

    fn shape(&self) -> (usize, usize) {
        self.1
    }

    fn read(&self, rows: std::ops::Range<usize>, bytes: &mut [u8]) -> std::io::Result<()> {
        bytes.copy_from_slice(bytemuck::cast_slice(&self.0[rows.start * self.1.1..rows.end * self.1.1]));
        Ok(())
    }
}

/// Each run of 32 by 32 draws its high bytes from a few, so that some have 16 and some 17. Unless `finite`, any bits occur.
fn spread_weight((outputs, inputs): (usize, usize), finite: bool, rng: &mut fastrand::Rng) -> Matrix {
    let mut numbers = vec![bf16::ZERO; outputs * inputs];
    for top in (0..outputs).step_by(32) {
        for left in (0..inputs).step_by(32) {
            let mut highs =
                Vec::from_iter((0..=255u8).filter(|high| !finite || (56..68).contains(&(high & 127))));
            rng.shuffle(&mut highs);
            highs.truncate([1, 2, 15, 16, 16, 17, 17, 256][rng.usize(..8)]);
            for row in numbers.chunks_mut(inputs).skip(top).take(32) {
                for number in row.iter_mut().skip(left).take(32) {
                    *number = bf16::from_le_bytes([rng.u8(..), highs[rng.usize(..highs.len())]]);
                }
            }
        }
    }
    Matrix(numbers, (outputs, inputs))
}

fn bits(activation: Activation) -> Vec<u32> {
    let numbers = Reference.download(&activation).unwrap().flatten_all().unwrap().to_vec1::<f32>().unwrap();
    numbers.into_iter().map(|number| if number.is_nan() { u32::MAX } else { number.to_bits() }).collect()
}

#[test]
fn a_compressed_weight_keeps_every_number() {
    let mut rng = fastrand::Rng::with_seed(1);
    for shape in [(1, 2), (70, 102), (512, 1024)] {
        let (weight, ids) =
            (spread_weight(shape, false, &mut rng), Tensor::arange(0, shape.0 as u32, &Device::Cpu).unwrap());
        let expected = bits(weight.upcast(0..shape.0).unwrap().into());
        for dot in dots() {
            let packed =
                cpu(dot, 2).compressing_weights(true).linear_weight(&[Shard::Dense(&weight)], 0).unwrap();
            assert!(bits(packed.embedding(&ids, 0, 1.0).unwrap()) == expected, "{shape:?} by {dot:?}");
        }
    }
}

#[test]
fn compression_changes_no_product() {
    let mut rng = fastrand::Rng::with_seed(2);
    for shape in [(1, 2), (70, 102), (96, 900)] {
        let weight = spread_weight(shape, true, &mut rng);
        for (dot, rows) in dots().flat_map(|dot| [1, 2, 8, 12, 13, 16, 100].map(|rows| (dot, rows))) {
            let x = Tensor::from_iter((0..rows * shape.1).map(|_| rng.f32() - 0.5), &Device::Cpu).unwrap();
            let x = x.reshape((rows, shape.1)).unwrap().into();
            let [plain, compressed] = [false, true].map(|compresses| {
                let packed =
                    cpu(dot, 2).compressing_weights(compresses).linear_weight(&[Shard::Dense(&weight)], 0);
                bits(packed.unwrap().linear(&x, None).unwrap())
            });
            assert!(plain == compressed && !plain.contains(&u32::MAX), "{rows} rows of {shape:?} by {dot:?}");
        }
    }
}

#[test]
fn wider_weights_are_rounded_only_if_that_is_asked_for() {
    let x = Tensor::ones((1, 64), candle_core::DType::F32, &Device::Cpu).unwrap().into();
    for precision in [Precision::F16, Precision::F32] {
        let weight = DummyWeights::new(precision).shaped((40, 64));
        let [plain, kept, rounded] = [None, Some(false), Some(true)].map(|rounds| {
            let own = Cpu::new(Isa::available()[0], 1).unwrap();
            let own = rounds.map_or(own, |rounds| cpu(Bf16Dot::PORTABLE, 1).rounding_weights(rounds));
            let product = own.linear_weight(&[Shard::Dense(&weight)], 0).unwrap().linear(&x, None).unwrap();
            Reference.download(&product).unwrap().to_vec2::<f32>().unwrap().concat()
        });
        let largest = plain.iter().fold(0f32, |largest, sum| largest.max(sum.abs()));
        assert!(kept == plain && rounded != plain);
        assert!(rounded.iter().zip(plain).all(|(rounded, plain)| (rounded - plain).abs() < largest / 256.0));
    }
}
