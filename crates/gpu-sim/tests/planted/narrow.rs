//! Instructions on 16-bit and 8-bit floats, held to definitions that share nothing with the simulator's.

use half::{bf16, f16};
use sconce_gpu_sim::{Result, Status};

use crate::harness::{Bench, assert_fault, ptx, scramble, shape};

const TO_E4M3: &str = "cvt.rn.satfinite.e4m3x2.f32 %h0, %r1, %r2; cvt.u32.u16 %r0, %h0;";
const FROM_E4M3: &str = "cvt.u16.u32 %h0, %r1; cvt.rn.f16x2.e4m3x2 %r0, %h0;";

/// Runs a thread for each case, whose words it finds in `%r1` to `%r8`. Their number is a multiple of 32.
fn run_cases<const N: usize>(card: &str, target: &str, body: &str, cases: &[[u32; N]]) -> Result<Vec<u32>> {
    let mut bench = Bench::on(card);
    bench.input =
        bench.stored(&Vec::from_iter(cases.as_flattened().iter().flat_map(|word| word.to_le_bytes())));
    bench.output = bench.device.allocate(4 * cases.len(), None)?;
    let mut text = format!(
        "mov.u32 %r1, %ctaid.x; mad.wide.u32 %out, %r1, 128, %out; mad.lo.u32 %r1, %r1, 32, %t;
        ld.param.u64 %in, [buffers]; mad.wide.u32 %in, %r1, {}, %in;",
        4 * N
    );
    text.extend((0..N).map(|index| format!("ld.global.u32 %r{}, [%in+{}];", index + 1, 4 * index)));
    let module = bench.device.load_module(ptx("", &(text + body)).replace("sm_80", target).as_bytes())?;
    let function = bench.device.function(module, "planted")?;
    bench.launch(function, shape(cases.len() as u32 / 32, 32))?;
    bench.results(cases.len())
}

pub fn e4m3(code: u8) -> f64 {
    let (exponent, fraction) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let magnitude = match exponent {
        0 => fraction * 2_f64.powi(-6),
        15 if code & 7 == 7 => f64::NAN,
        _ => (1.0 + fraction) * 2_f64.powi(exponent - 7),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}

fn mma(a: &str) -> String {
    format!(
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {{%r9, %r10, %r11, %r12}}, {{{a}}}, {{%r5, %r6}}, {{%r7, %r7, %r7, %r7}};"
    )
}

#[test]
fn fp8_needs_sm_89_of_both_the_module_and_the_card() {
    for body in [TO_E4M3, FROM_E4M3, &mma("%r1, %r2, %r3, %r4")] {
        let run = |card, target| run_cases(card, target, body, &[[0; 7]; 32]);
        for card in ["sm_89", "sm_90", "sm_120"] {
            assert_eq!(run(card, "sm_89"), Ok(vec![0; 32]));
            assert_fault(run(card, "sm_80"), "FP8 needs `.target sm_89`");
        }
        assert_fault(run("sm_80", "sm_80"), "FP8 needs `.target sm_89`");
        assert_eq!(run("sm_80", "sm_89"), Err(Status::NoBinaryForGpu.into()));
    }
}

#[test]
fn a_target_that_ends_in_a_runs_on_that_card_alone() {
    let run = |card, target| run_cases(card, target, TO_E4M3, &[[0; 7]; 32]);
    for (card, target) in [("sm_90", "sm_90a"), ("sm_120", "sm_120a")] {
        assert_eq!(run(card, target), Ok(vec![0; 32]));
    }
    for card in ["sm_89", "sm_120"] {
        assert_eq!(run(card, "sm_90a"), Err(Status::NoBinaryForGpu.into()));
    }
}

#[test]
fn rounding_to_e4m3_finds_the_nearest_finite_code() {
    let finite = Vec::from_iter((0..0x7F).map(e4m3));
    let nearest = |bits: u32| {
        let magnitude = f64::from(f32::from_bits(bits).abs());
        // Far above the largest code, the distances would all round to the same number.
        let distance = |code: u32| ((finite[code as usize] - magnitude.min(1e6)).abs().to_bits(), code % 2);
        if magnitude.is_nan() {
            0x7F
        } else {
            (0..0x7F).min_by_key(|&code| distance(code)).unwrap() | bits >> 31 << 7
        }
    };
    // Every code and every tie ends in 16 zero bits, so this takes each of them and both its neighbours.
    let cases = Vec::from_iter((0..=0xFFFF).flat_map(|top| [0, 1, 0xFFFF].map(|low| top << 16 | low)));
    let cases = cases.as_chunks::<2>().0;
    for (&[high, low], found) in cases.iter().zip(run_cases("sm_89", "sm_89", TO_E4M3, cases).unwrap()) {
        assert_eq!(found, nearest(high) << 8 | nearest(low), "{high:#x} and {low:#x}");
    }
}

#[test]
fn every_e4m3_code_widens_exactly() {
    let cases = Vec::from_iter((0..=255).map(|code| [(code ^ 0x55) << 8 | code]));
    let wide = |code: u32| match e4m3(code as u8) {
        value if value.is_nan() => 0x7FFF,
        value => u32::from(f16::from_f64(value).to_bits()),
    };
    let expected = cases.iter().map(|&[pair]| wide(pair >> 8) << 16 | wide(pair)).collect();
    assert_eq!(run_cases("sm_89", "sm_89", FROM_E4M3, &cases), Ok(expected));
}

#[test]
fn the_fp8_product_takes_its_fragments_as_the_manual_lays_them_out() {
    // Magnitudes below 2, subnormals among them, keep every sum exact.
    let a = |row: usize, inner: usize| scramble(row * 32 + inner) as u8 & 0xBF;
    let b = |inner: usize, column: usize| scramble(512 + column * 32 + inner) as u8 & 0xBF;
    let lanes = Vec::from_iter((0..32).map(|lane| {
        let (group, first) = (lane / 4, lane % 4 * 4);
        let of_a = |row, from| u32::from_le_bytes(std::array::from_fn(|index| a(row, first + from + index)));
        let of_b = |from| u32::from_le_bytes(std::array::from_fn(|index| b(first + from + index, group)));
        let [top, bottom] = [group, group + 8];
        [of_a(top, 0), of_a(bottom, 0), of_a(top, 16), of_a(bottom, 16), of_b(0), of_b(16), 3_f32.to_bits()]
    }));
    for index in 0..4 {
        let expected = Vec::from_iter((0..32).map(|lane| {
            let (row, column) = (lane / 4 + index / 2 * 8, lane % 4 * 2 + index % 2);
            let sum: f64 = (0..32).map(|inner| e4m3(a(row, inner)) * e4m3(b(inner, column))).sum();
            (3.0 + sum as f32).to_bits()
        }));
        let run = |a| {
            run_cases("sm_89", "sm_89", &format!("{} mov.b32 %r0, %r{};", mma(a), 9 + index), &lanes).unwrap()
        };
        assert_eq!(run("%r1, %r2, %r3, %r4"), expected);
        assert_ne!(run("%r1, %r3, %r2, %r4"), expected);
    }
}

/// `a * b + c` in whole numbers, rounded once. `None` if the terms are too far apart for that, or not finite.
fn exact_fma(fraction_bits: i32, codes: [u32; 3]) -> Option<f64> {
    let top = (1 << (15 - fraction_bits)) - 1;
    let finest = 1 - top / 2 - fraction_bits;
    let [a, b, c] = codes.map(|code| {
        let (exponent, fraction) = (code as i32 >> fraction_bits & top, code & ((1 << fraction_bits) - 1));
        let whole = i128::from(fraction | u32::from(exponent > 0) << fraction_bits);
        (exponent < top)
            .then(|| (if code & 0x8000 == 0 { whole } else { -whole }, finest + exponent.max(1) - 1))
    });
    let (product, c) = ((a?.0 * b?.0, a?.1 + b?.1), c?);
    let unit = (product.1.abs_diff(c.1) < 100).then_some(product.1.min(c.1))?;
    let sum = (product.0 << (product.1 - unit)) + (c.0 << (c.1 - unit));
    let dropped = (sum.abs().checked_ilog2().unwrap_or(0) as i32 - fraction_bits).max(finest - unit).max(0);
    let (kept, twice_rest) = (sum.abs() >> dropped, 2 * (sum.abs() % (1 << dropped)));
    let rounded = kept + i128::from(twice_rest + kept % 2 > 1 << dropped && dropped > 0);
    Some((sum.signum() * rounded) as f64 * 2_f64.powi(unit + dropped))
}

#[test]
fn paired_fused_multiply_adds_round_once() {
    let from_bf16: fn(u32) -> f64 = |code| bf16::from_bits(code as u16).to_f64();
    let from_f16: fn(u32) -> f64 = |code| f16::from_bits(code as u16).to_f64();
    for (name, fraction_bits, value, largest) in
        [("bf16x2", 7, from_bf16, 0x7F7F), ("f16x2", 10, from_f16, 0x7BFF)]
    {
        // Short fractions make ties common, and cleared exponents make subnormals so.
        let masks = [0xFFFF, 0xFFFF << (fraction_bits / 2), 0x8000 | ((1 << fraction_bits) - 1), 0xFFFF];
        let code = |index: usize| scramble(index) & 0xFFFF & masks[scramble(index) as usize >> 30];
        let word = |index: usize| code(2 * index) << 16 | code(2 * index + 1);
        let cases =
            Vec::from_iter((0..1 << 16).map(|case| [0, 1, 2].map(|operand| word(3 * case + operand))));
        let body = format!("fma.rn.{name} %r0, %r1, %r2, %r3;");
        let mut compared = 0;
        for (case, found) in cases.iter().zip(run_cases("sm_80", "sm_80", &body, &cases).unwrap()) {
            for shift in [0, 16] {
                let Some(exact) = exact_fma(fraction_bits, case.map(|word| word >> shift & 0xFFFF)) else {
                    continue;
                };
                let expected = if exact.abs() > value(largest) { exact * f64::INFINITY } else { exact };
                assert_eq!(value(found >> shift), expected, "{name} of {case:x?}");
                compared += 1;
            }
        }
        assert!(compared > cases.len() / 2, "only {compared} sums of {name} were compared");
    }
}

#[test]
fn an_addend_too_small_for_a_double_still_breaks_a_tie() {
    // 1.5 * (1 + 2^-7) is halfway between two numbers, and the addends are the smallest of each sign.
    let cases = [[0x3FC0_3FC0, 0x3F81_3F81, 0x0001_8001]; 32];
    assert_eq!(
        run_cases("sm_80", "sm_80", "fma.rn.bf16x2 %r0, %r1, %r2, %r3;", &cases),
        Ok(vec![0x3FC2_3FC1; 32])
    );
}
