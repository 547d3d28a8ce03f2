//! The CPU's dot products of BF16 pairs: this processor's, if it has any, and their portable twins.

use candle_core::{Device, Tensor};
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
