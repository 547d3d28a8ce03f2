//! What the decoder refuses, and the corners of what it accepts. Calibration covers the matrix instructions' layouts.

use crate::harness::{assert_fault, run};

/// Each case leaves its result in `%r0`.
#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        assert_eq!(run(1, &format!("{body};")), Ok(vec![expected]), "{body}");
    }
}

#[test]
fn nothing_unknown_is_ignored() {
    check(&[("add.s32 %r0, 1, 2", 3)]);
    for (body, cause) in [
        ("sad.s32 %r0, 1, 2, 3;", "PTX line 9 `sad.s32 %r0, 1, 2, 3;`: unknown instruction `sad`"),
        ("ret; wgmma.fence.sync.aligned;", "it needs `.target sm_90a`"),
        ("testp.finite.f32 %p0, %r0;", "unknown instruction `testp`"),
        ("add.sat.s32 %r0, 1, 2;", "unknown modifier `.sat`"),
        ("max.NaN.f32 %r0, %r0, %r0;", "unknown modifier `.NaN`"),
        ("mul.rz.f32 %r0, %r0, %r0;", "unknown modifier `.rz`"),
        ("cvt.rz.f16.f32 %h0, %r0;", "unknown modifier `.rz`"),
        ("cvt.rn.satfinite.e5m2x2.f32 %h0, %r0, %r0;", "unknown modifier"),
        ("cp.async.cg.shared.global [tile], [%in], 8;", "`.cg` copies 16 bytes, not 8"),
        ("setp.lt.and.s32 %p0, 1, 2, %p1;", "unknown modifier `.and`"),
        ("ld.global.v2.u32 %r0, [%in];", "unknown modifier `.v2`"),
        ("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%r0}, {%r0}, {%r0}, {%r0};", "m16n8k8"),
        ("cp.async.ca.shared.global [tile], [%in], 4, %p0;", "unknown form of `cp`"),
        ("bar.sync 1;", "named barriers"),
        ("bar.sync 0, 32;", "too many operands"),
        ("add.s32 %r0, 1;", "too few operands"),
        ("mov.u32 %r0, %clock;", "unknown name `%clock`"),
        ("mov.u32 %r16, 0;", "not a declared register"),
        (".param .b32 argument;", "unknown directive `.param`"),
    ] {
        assert_fault(run(1, body), cause);
    }
}

#[test]
fn integers() {
    check(&[
        ("add.u32 %r1, -1, 3; shr.u32 %r0, %r1, 1", 1),
        ("mul.hi.s32 %r0, -2, 3", u32::MAX),
        ("mul.hi.u32 %r0, -2, 3", 2),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 %r0, %d0", u32::MAX - 1),
        ("mad.hi.u32 %r0, 0x80000000, 6, 1", 4),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {_, %r0}, %d0", u32::MAX),
        ("mul.wide.u16 %r0, -1, 2", 0x1FFFE),
        ("div.s32 %r0, -7, 2", -3_i32 as u32),
        ("rem.s32 %r0, -7, 2", u32::MAX),
        ("div.u32 %r0, -7, 2", 0x7FFF_FFFC),
        ("div.u32 %r0, 1, 0", u32::MAX),
        ("min.s32 %r0, -1, 1", u32::MAX),
        ("min.u32 %r0, -1, 1", 1),
        ("max.s32 %r1, -5, -9; abs.s32 %r0, %r1", 5),
        ("setp.lt.s32 %p0, -1, 0; selp.u32 %r0, 1, 2, %p0", 1),
        ("setp.lt.u32 %p0, -1, 0; not.pred %p0, %p0; selp.u32 %r0, 1, 2, %p0", 1),
        ("st.global.u8 [%in], 0x80; ld.global.s8 %r0, [%in]", 0xFFFF_FF80),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        // NVIDIA's manual defines a table as the result for these three operands.
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
        ("lop3.b32 %r0, 0x12345678, 0x000F000F, 0x43004300, 0xEA", 0x4304_4308),
        ("shr.s32 %r0, 0x80000000, 99", u32::MAX),
        ("shf.l.wrap.b32 %r0, 0xA0000000, 1, 36", 0x1A),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r0, 0xABCD, 4, 8", 0xFFFF_FFBC),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfi.b32 %r0, 0xF12, 0xAAAAA, 4, 8", 0xAA12A),
        ("prmt.b32 %r0, 0x33221100, 0x87665544, 0xF714", 0xFF87_1144),
        ("prmt.b32 %r0, 0x7F80017F, 0x80FF0081, 0xBA98", 0x00FF_0000),
        ("prmt.b32 %r0, 0x7F80017F, 0x80FF0081, 0xFFFFFEDC", 0xFFFF_00FF),
        ("popc.b32 %r0, -1", 32),
        ("clz.b32 %r0, 1", 31),
        ("brev.b32 %r0, 3", 0xC000_0000),
        ("bfind.u32 %r0, 5", 2),
        ("bfind.shiftamt.u32 %r0, 5", 29),
        ("mov.b16 %h0, -2; mov.b16 %h1, 1; mov.b32 %r0, {%h0, %h1}", 0x0001_FFFE),
    ]);
}

#[test]
fn floats() {
    const NAN: u32 = 0x7FFF_FFFF;
    check(&[
        // (1 + 2^-23)^2 - (1 + 2^-22) is 2^-46, which an unfused product would lose.
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 2_f32.powi(-46).to_bits()),
        ("fma.rm.f32 %r0, 0f3F800000, 0f3F800000, 0f80000001", 1_f32.next_down().to_bits()),
        ("fma.rp.f32 %r0, 0f3F800000, 0f3F800000, 0f00000001", 1_f32.next_up().to_bits()),
        ("add.rz.f32 %r0, 0fBF800000, 0f00000001", (-1_f32).next_up().to_bits()),
        ("sub.f32 %r0, 0f7F800000, 0f7F800000", NAN),
        ("max.f32 %r0, 0fFFFFFFFF, 0fBF800000", (-1_f32).to_bits()),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 %r0, 0f80000000, 0f40000000", (-2_f32).to_bits()),
        ("ex2.approx.f32 %r0, 0fC3000000", 0x0020_0000),
        ("ex2.approx.ftz.f32 %r0, 0fC3000000", 0),
        ("lg2.approx.f32 %r0, 0f41000000", 3_f32.to_bits()),
        ("rsqrt.approx.f32 %r0, 0f40800000", 0.5_f32.to_bits()),
        ("div.rn.f32 %r0, 0f3F800000, 0f40400000", (1_f32 / 3.0).to_bits()),
        // The divisor's reciprocal is flushed to zero.
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("div.full.f32 %r0, 0f7F000000, 0f7F000000", 1_f32.to_bits()),
        ("fma.rn.bf16x2 %r0, 0x40004040, 0x40004000, 0x3F803F80", 0x40A0_40E0),
        ("setp.ne.f32 %p0, 0fFFFFFFFF, 0f00000000; selp.u32 %r0, 1, 2, %p0", 2),
        ("setp.geu.f32 %p0, 0fFFFFFFFF, 0f00000000; selp.u32 %r0, 1, 2, %p0", 1),
    ]);
}

#[test]
fn conversions() {
    check(&[
        // Both are ties, one of which rounds down to even and one up.
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F80_3F82),
        ("cvt.rn.f16x2.f32 %r0, 0f3F801001, 0f47800000", 0x3C01_7C00),
        ("cvt.f32.f16 %r0, 1", 2_f32.powi(-24).to_bits()),
        ("cvt.rni.f32.f32 %r0, 0f40200000", 2_f32.to_bits()),
        ("cvt.rzi.s32.f32 %r0, 0fC0200000", -2_i32 as u32),
        ("cvt.rmi.u32.f32 %r0, 0fC0200000", 0),
        ("cvt.rpi.s32.f32 %r0, 0f7F800000", i32::MAX as u32),
        ("cvt.rzi.s32.f32 %r0, 0fFFFFFFFF", 0),
        ("cvt.rzi.u64.f32 %d0, 0fFFFFFFFF; mov.b64 {_, %r0}, %d0", 0x8000_0000),
        ("cvt.sat.f32.f32 %r0, 0f40200000", 1_f32.to_bits()),
        ("cvt.rn.f32.u32 %r0, -1", 2_f32.powi(32).to_bits()),
        ("cvt.rn.f64.s32 %d0, -3; mul.f64 %d0, %d0, %d0; cvt.rn.f32.f64 %r0, %d0", 9_f32.to_bits()),
        ("cvt.s32.s8 %r0, 0x180", 0xFFFF_FF80),
        ("cvt.sat.u8.s32 %r0, 300", 255),
    ]);
}

#[test]
fn atomics() {
    // The word starts as 100.
    let after = |atomic| run(4, &format!("{atomic}; bar.sync 0; ld.global.u32 %r0, [%d0];"));
    for (operation, operands, expected) in [
        ("add.u32", "%t", 106),
        ("min.s32", "-1", u32::MAX),
        ("inc.u32", "101", 2),
        ("cas.b32", "100, %t", 0),
    ] {
        let atomic = format!("ld.param.u64 %d0, [buffers]; atom.global.{operation} %r1, [%d0], {operands}");
        assert_eq!(after(atomic), Ok(vec![expected; 4]), "{operation}");
    }
    check(&[("atom.global.exch.b32 %r0, [%in], 1", 100)]);
}
