//! Programmatic dependent launch, `mbarrier` and `wgmma`.

use sconce_gpu_sim::{Result, Shape};

use crate::harness::{Bench, assert_fault, each, ptx, shape};

const WAIT: &str = "griddepcontrol.wait;";

/// Runs the bodies one after another, each but the first with dependent launch.
fn chain(threads: u32, bodies: &[&str]) -> Result<Vec<u32>> {
    let mut bench = Bench::on("sm_90");
    for (index, body) in bodies.iter().enumerate() {
        let module = bench.device.load_module(ptx("", body).replace("sm_80", "sm_90a").as_bytes())?;
        let function = bench.device.function(module, "planted")?;
        bench
            .launch(function, Shape { overlaps: index > 0, dynamic_shared: 10 << 10, ..shape(1, threads) })?;
    }
    bench.results(threads.min(64) as usize)
}

#[test]
fn before_its_wait_a_kernel_may_read_only_what_no_earlier_one_writes() {
    let (first, read) = ("mov.u32 %r0, 7;", "ld.global.u32 %r0, [%out];");
    assert_eq!(chain(32, &[first, &format!("{WAIT} {read}")]), each(32, |_| 7));
    assert_eq!(chain(32, &[first, &format!("ld.global.u32 %r0, [%in]; {WAIT}")]), each(32, |t| 100 + t));
    assert_fault(chain(32, &[first, &format!("{read} {WAIT}")]), "reads what an earlier kernel writes");
    // The kernel before the last may still be running too.
    assert_fault(
        chain(32, &[first, &format!("{WAIT} ret;"), &format!("{read} {WAIT}")]),
        "an earlier kernel",
    );
    assert_fault(chain(32, &[first, &format!("{WAIT} ld.global.nc.u32 %r0, [%out];")]), "as read-only");
}

#[test]
fn a_kernel_has_to_wait_before_it_writes_or_ends() {
    let (first, write) = ("ld.global.u32 %r0, [%in];", "st.global.u32 [%in], 0;");
    assert_eq!(chain(32, &[first, &format!("{WAIT} {write}")]), each(32, |_| 0));
    assert_fault(chain(32, &[first, &format!("{write} {WAIT}")]), "writes global memory before");
    assert_fault(chain(32, &[first, "ret;"]), "no thread runs griddepcontrol.wait");
}

#[test]
fn an_mbarrier_orders_one_warp_s_writes_before_another_s_reads() {
    let hand_over = |arrivals: u32, parity: u32, before: &str, after: &str| {
        let body = format!(
            "setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [dynamic], {arrivals}; bar.sync 0;
            setp.ge.u32 %p1, %t, 32; @%p1 bra POLL;
            {before} mbarrier.arrive.shared.b64 _, [dynamic]; {after} bra END;
            POLL: mbarrier.try_wait.parity.shared.b64 %p2, [dynamic], {parity}; @!%p2 bra POLL;
            ld.shared.u32 %r0, [%cell+-128]; END:"
        );
        chain(64, &[&body])
    };
    let write = "st.shared.u32 [%cell], %t;";
    assert_eq!(hand_over(32, 0, write, ""), each(64, |t| t.saturating_sub(32)));
    assert_fault(hand_over(32, 0, "", write), "shared-memory race");
    // A new barrier has just ended an odd phase, so this waits for nothing.
    assert_fault(hand_over(32, 1, write, ""), "shared-memory race");
    assert_fault(hand_over(33, 0, write, ""), "mbarrier");
    assert_fault(chain(32, &["mbarrier.arrive.shared.b64 _, [dynamic];"]), "has not been initialized");
}

/// Ones by ones, 16 deep, with one line of the protocol replaced.
fn product(line: &str, instead: &str) -> Result<Vec<u32>> {
    let body = "mov.u32 %r1, dynamic; mad.lo.u32 %r2, %t, 16, %r1; mov.u32 %r3, 0x3f803f80;
        st.shared.v4.u32 [%r2], {%r3, %r3, %r3, %r3};
        fence.proxy.async.shared::cta; bar.sync 0;
        bfe.u32 %r1, %r1, 4, 14; cvt.u64.u32 %d0, %r1; or.b64 %d0, %d0, 0x4000004000000000;
        mov.u32 %r4, 0; mov.u32 %r5, 0; mov.u32 %r6, 0; mov.u32 %r7, 0; setp.eq.u32 %p0, 0, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r4, %r5, %r6, %r7}, {%r3, %r3, %r3, %r3}, %d0, %p0, 1, 1, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        cvt.rzi.u32.f32 %r0, %r4;
        bar.sync 0; st.shared.u32 [%r2], 0;
        setp.ge.u32 %p1, %t, 64; @%p1 ret;";
    assert!(body.contains(line));
    chain(128, &[&body.replacen(line, instead, 1)])
}

#[test]
fn wgmma_needs_each_of_its_fences_and_waits() {
    assert_eq!(product("", ""), each(64, |_| 16));
    for (line, instead, cause) in [
        ("fence.proxy.async.shared::cta;", "", "no fence.proxy.async"),
        ("bar.sync 0;", "", "may still read"),
        ("wgmma.fence.sync.aligned;", "", "since the last wgmma.fence"),
        ("wgmma.commit_group.sync.aligned;", "", "has not been waited for"),
        ("wait_group.sync.aligned 0;", "wait_group.sync.aligned 1;", "has not been waited for"),
        ("wgmma.wait_group.sync.aligned 0;", "bar.sync 0; st.shared.u32 [dynamic], 0;", "may still read"),
        ("bar.sync 0; st.shared.u32", "st.shared.u32", "overwrites what"),
    ] {
        assert_fault(product(line, instead), cause);
    }
}
