//! The counts of a launch's traffic.

use std::io::{Read, pipe};

use crate::harness::{Bench, shape};

/// Of one warp, whose frame stores 128 bytes.
fn census(body: &str) -> String {
    let ((mut lines, writer), mut bench, mut text) = (pipe().unwrap(), Bench::new(), String::new());
    bench.device.census = Some(Box::new(writer));
    let function = bench.function("", body).unwrap();
    bench.launch(function, shape(1, 32)).unwrap();
    bench.results(1).unwrap();
    drop(bench);
    lines.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_sector_counts_once_however_often_it_is_loaded() {
    let twice = "ld.global.u32 %r0, [%in]; ld.global.u32 %r0, [%in+4];";
    assert_eq!(
        census(twice),
        "planted blocks=1 threads=32 shared=256 read=160 written=128 loaded=256 wide=0 turns=0 conflicts=0\n"
    );
    let wide = "setp.lt.u32 %p0, %t, 3; mad.wide.u32 %in, %t, 12, %in; @%p0 ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in];";
    assert!(census(wide).contains("read=64 written=128 loaded=48 wide=48"));
}

#[test]
fn only_different_words_of_one_bank_conflict() {
    let load = |stride: u32, lanes: u32, access: &str| {
        let place =
            format!("rem.u32 %r1, %t, {lanes}; mov.u32 %r2, tile; mad.lo.u32 %r1, %r1, {stride}, %r2;");
        census(&format!("{place} {access}, [%r1];")).split_once("turns=").unwrap().1.to_owned()
    };
    let (word, four) = ("ld.shared.u32 %r0", "ld.shared.v4.u32 {%r0, %r3, %r4, %r5}");
    assert_eq!(load(4, 32, word), "1 conflicts=0\n");
    assert_eq!(load(0, 32, word), "1 conflicts=0\n");
    assert_eq!(load(8, 32, word), "2 conflicts=1\n");
    assert_eq!(load(16, 16, four), "4 conflicts=0\n");
    assert_eq!(load(32, 8, four), "8 conflicts=4\n");
    assert_eq!(load(32, 8, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}"), "2 conflicts=1\n");
}
