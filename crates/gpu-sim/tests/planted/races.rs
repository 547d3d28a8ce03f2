//! Races in shared memory, and asynchronous copies.

use crate::harness::{Bench, assert_fault, each, inputs, run};

const BLOCK_BARRIER: &str = "bar.sync 0;";
const WARP_BARRIER: &str = "bar.warp.sync 0xffffffff;";

/// Sets `%r1` to the cell of thread `%t ^ distance`.
fn partner(distance: u32) -> String {
    format!("xor.b32 %r1, %t, {distance}; mov.u32 %r2, tile; mad.lo.u32 %r1, %r1, 4, %r2;")
}

fn swap(distance: u32, barrier: &str) -> String {
    format!("{} st.shared.u32 [%cell], %t; {barrier} ld.shared.u32 %r0, [%r1];", partner(distance))
}

#[test]
fn warps_need_a_block_barrier_between_a_write_and_a_read() {
    assert_eq!(run(64, &swap(32, BLOCK_BARRIER)), each(64, |t| t ^ 32));
    assert_fault(run(64, &swap(32, "")), "shared-memory race");
    assert_fault(run(64, &swap(32, WARP_BARRIER)), "shared-memory race");
}

#[test]
fn lanes_need_a_warp_barrier_between_a_write_and_a_read() {
    assert_eq!(run(64, &swap(1, WARP_BARRIER)), each(64, |t| t ^ 1));
    assert_fault(run(32, &swap(1, "")), "shared-memory race: reads what thread 1 wrote");
    let half = "setp.lt.u32 %p0, %t, 16; @%p0 bar.warp.sync 0xffff;";
    assert_fault(run(32, &swap(16, half)), "shared-memory race");
}

#[test]
fn a_buffer_cannot_be_reused_while_others_may_still_read_it() {
    let reuse = |distance, barrier| {
        run(64, &format!("{} {barrier} st.shared.u32 [%cell], 0;", swap(distance, BLOCK_BARRIER)))
    };
    assert_eq!(reuse(32, BLOCK_BARRIER), each(64, |t| t ^ 32));
    assert_eq!(reuse(1, WARP_BARRIER), each(64, |t| t ^ 1));
    assert_fault(reuse(32, WARP_BARRIER), "shared-memory race");
    assert_fault(reuse(1, ""), "overwrites what thread 33 read");
}

#[test]
fn the_last_reader_does_not_hide_earlier_ones() {
    // Thread 31 is the last to read in its warp, which is the last to run.
    let update = |threads, barrier| {
        let start = "st.shared.u32 [tile], 5; bar.sync 0; setp.eq.u32 %p0, %t, 31;";
        run(threads, &format!("{start} ld.shared.u32 %r0, [tile]; {barrier} @%p0 st.shared.u32 [tile], 6;"))
    };
    assert_eq!(update(32, WARP_BARRIER), each(32, |_| 5));
    assert_eq!(update(64, BLOCK_BARRIER), each(64, |_| 5));
    assert_fault(update(32, ""), "and others read");
    assert_fault(update(64, WARP_BARRIER), "and others read");
}

#[test]
fn writes_conflict_only_on_the_same_byte_with_different_values() {
    let all_write =
        |value| run(64, &format!("st.shared.u32 [tile], {value}; bar.sync 0; ld.shared.u32 %r0, [tile];"));
    assert_eq!(all_write("9"), each(64, |_| 9));
    assert_fault(all_write("%t"), "overwrites what thread 32 wrote");
    let bytes = "mov.u32 %r1, tile; add.u32 %r1, %r1, %t; st.shared.u8 [%r1], %t;";
    assert_eq!(run(4, &format!("{bytes} bar.sync 0; ld.shared.u32 %r0, [tile];")), each(4, |_| 0x0302_0100));
}

#[test]
fn atomics_race_with_plain_accesses_but_not_with_each_other() {
    let count = |before, after| {
        let add = "atom.shared.add.u32 %r1, [tile], 2;";
        run(64, &format!("st.shared.u32 [tile], 0; {before} {add} {after} ld.shared.u32 %r0, [tile];"))
    };
    assert_eq!(count(BLOCK_BARRIER, BLOCK_BARRIER), each(64, |_| 128));
    assert_fault(count("", BLOCK_BARRIER), "shared-memory race: overwrites");
    assert_fault(count(BLOCK_BARRIER, ""), "shared-memory race: reads");
}

#[test]
fn ldmatrix_waits_for_no_write_but_is_over_for_its_own_warp() {
    let load = |threads, before, after| {
        let rows = "and.b32 %r1, %t, 7; mov.u32 %r2, tile; mad.lo.u32 %r1, %r1, 16, %r2;";
        let load = "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%r1];";
        run(
            threads,
            &format!("{rows} st.shared.u32 [%cell], %t; {before} {load} {after} st.shared.u32 [%cell], 0;"),
        )
    };
    assert_eq!(load(32, WARP_BARRIER, ""), each(32, |t| t));
    assert_eq!(load(64, BLOCK_BARRIER, BLOCK_BARRIER), each(64, |t| t % 32));
    assert_fault(load(32, "", ""), "shared-memory race: reads");
    assert_fault(load(64, BLOCK_BARRIER, ""), "shared-memory race: overwrites");
}

const COPY: &str = "cp.async.ca.shared.global [%cell], [%in], 4;";

#[test]
fn an_asynchronous_copy_lands_only_at_its_wait() {
    let read_after = |steps| run(64, &format!("{COPY} {steps} ld.shared.u32 %r0, [%cell];"));
    for enough in [
        "cp.async.wait_all;",
        "cp.async.commit_group; cp.async.wait_group 0;",
        "cp.async.commit_group; cp.async.commit_group; cp.async.wait_group 1;",
    ] {
        assert_eq!(read_after(enough), Ok(inputs(64)));
    }
    for too_little in
        [BLOCK_BARRIER, "cp.async.wait_group 0;", "cp.async.commit_group; cp.async.wait_group 1;"]
    {
        assert_fault(
            read_after(too_little),
            "reads the destination of a cp.async that has not been waited for",
        );
    }
    assert_fault(read_after("st.shared.u32 [%cell], 0;"), "overwrites the destination of a cp.async");
}

#[test]
fn others_see_a_copy_only_after_a_barrier_that_follows_the_wait() {
    let read_after = |steps| run(64, &format!("{} {COPY} {steps} ld.shared.u32 %r0, [%r1];", partner(1)));
    assert_eq!(read_after("cp.async.wait_all; bar.sync 0;"), each(64, |t| 100 + (t ^ 1)));
    assert_fault(read_after("bar.sync 0; cp.async.wait_all;"), "shared-memory race");
}

#[test]
fn a_short_copy_reads_no_more_than_it_says_and_fills_with_zeros() {
    let copy = |offset, filled| {
        let copy =
            format!("cp.async.cg.shared.global [tile], [%in+{offset}], 16, {filled}; cp.async.wait_all;");
        run(4, &format!("setp.eq.u32 %p0, %t, 0; @%p0 {copy} bar.sync 0; ld.shared.u32 %r0, [%cell];"))
    };
    assert_eq!(copy(16, 8), Ok(vec![104, 105, 0, 0]));
    assert_eq!(copy(256, 0), Ok(vec![0; 4]));
    assert_fault(copy(256, 4), "out of bounds");
    assert_fault(copy(0, 20), "the source size 20 is more");
}

#[test]
fn an_eight_byte_copy_can_be_short_too() {
    let copy = |offset, filled| {
        let copy =
            format!("cp.async.ca.shared.global [tile], [%in+{offset}], 8, {filled}; cp.async.wait_all;");
        run(3, &format!("setp.eq.u32 %p0, %t, 0; @%p0 {copy} bar.sync 0; ld.shared.u32 %r0, [%cell];"))
    };
    assert_eq!(copy(248, 8), Ok(vec![162, 163, u32::MAX]));
    assert_eq!(copy(8, 4), Ok(vec![102, 0, u32::MAX]));
    assert_eq!(copy(256, 0), Ok(vec![0, 0, u32::MAX]));
    assert_fault(copy(256, 8), "out of bounds");
    assert_fault(copy(4, 8), "misaligned");
}

#[test]
fn a_block_inherits_no_history() {
    let body = format!("{} bar.sync 0; {COPY}", swap(32, BLOCK_BARRIER));
    assert_eq!(Bench::new().run(3, 64, &body), each(64, |t| t ^ 32));
}

#[test]
fn races_are_judged_rightly_after_the_clock_starts_over() {
    let spin = "mov.u32 %r3, 0; again: bar.warp.sync 3; add.u32 %r3, %r3, 1; setp.lt.u32 %p0, %r3, 1100000; \
                @%p0 bra again;";
    assert_eq!(run(2, &swap(1, spin)), Ok(vec![1, 0]));
    assert_fault(run(2, &format!("{spin} {}", swap(1, ""))), "shared-memory race");
}
