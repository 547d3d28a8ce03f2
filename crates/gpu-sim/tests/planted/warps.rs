//! Divergence, and the instructions that lanes do together.

use crate::harness::{Bench, POISON, assert_fault, each, run};

const LOW_HALF: &str = "setp.lt.u32 %p0, %t, 16;";

#[test]
fn lanes_meet_again_after_loops_of_different_lengths() {
    let body = "mov.u32 %r1, 0; again: setp.ge.u32 %p0, %r1, %t; @%p0 bra done;
        add.u32 %r1, %r1, 1; add.u32 %r0, %r0, %r1; bra again;
        done: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;";
    assert_eq!(run(64, body), each(64, |t| (t ^ 1) * ((t ^ 1) + 1) / 2));
}

#[test]
fn a_shuffle_waits_for_lanes_that_are_further_down() {
    let body = "bra start; meet: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra end;
        start: mov.u32 %r1, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra meet; add.u32 %r1, %r1, 100; bra meet; end:";
    assert_eq!(run(32, body), each(32, |t| if t < 16 { t + 116 } else { t - 16 }));
}

#[test]
fn a_value_outlives_the_loop_iteration_that_set_it() {
    // `%r2` is last mentioned before `%r3` is first, so only the backward branch forbids them to share a slot.
    let body = "mov.u32 %r1, 0; mov.u32 %r2, 7; again: add.u32 %r0, %r0, %r2; add.u32 %r3, %r1, 1;
        mov.u32 %r1, %r3; setp.lt.u32 %p0, %r1, 3; @%p0 bra again;";
    assert_eq!(run(1, body), Ok(vec![21]));
}

#[test]
fn braces_scope_registers() {
    assert_eq!(run(1, "mov.u32 %r0, 1; { .reg .b32 %r0; mov.u32 %r0, 2; }"), Ok(vec![1]));
}

#[test]
fn shuffles_keep_to_their_segments() {
    let shuffle = |how: &str| run(32, &format!("shfl.sync.{how}, -1; @!%p0 add.u32 %r0, %r0, 100;"));
    assert_eq!(
        shuffle("up.b32 %r0|%p0, %t, 2, 0x1800"),
        each(32, |t| if t % 8 < 2 { t + 100 } else { t - 2 })
    );
    assert_eq!(
        shuffle("down.b32 %r0|%p0, %t, 3, 0x181f"),
        each(32, |t| if t % 8 < 5 { t + 3 } else { t + 100 })
    );
    assert_eq!(shuffle("idx.b32 %r0|%p0, %t, 9, 0x181f"), each(32, |t| t / 8 * 8 + 1));
}

#[test]
fn a_lane_that_takes_no_part_gives_poison() {
    let from = |lane| run(16, &format!("shfl.sync.idx.b32 %r0, %t, {lane}, 31, -1;"));
    assert_eq!(from(15), each(16, |_| 15));
    assert_eq!(from(16), each(16, |_| POISON));
}

#[test]
fn reductions_are_unsigned_and_over_the_members() {
    let body = |how| {
        format!(
            "{LOW_HALF} selp.b32 %r1, 0xffff, 0xffff0000, %p0; sub.u32 %r2, %t, 1; redux.sync.{how}.u32 %r0, %r2, %r1;"
        )
    };
    assert_eq!(run(32, &body("max")), each(32, |t| if t < 16 { u32::MAX } else { 30 }));
    assert_eq!(run(32, &body("min")), each(32, |t| if t < 16 { 0 } else { 15 }));
}

#[test]
fn votes_count_the_members() {
    let vote = |how| run(32, &format!("{LOW_HALF} selp.b32 %r1, 0xffff, 0xffff0000, %p0; vote.sync.{how};"));
    assert_eq!(vote("ballot.b32 %r0, !%p0, -1"), each(32, |_| 0xFFFF_0000));
    assert_eq!(vote("any.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1"), each(32, |_| 1));
    assert_eq!(vote("all.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1"), each(32, |_| 0));
    assert_eq!(vote("all.pred %p1, %p0, %r1; selp.b32 %r0, 1, 0, %p1"), each(32, |t| (t < 16).into()));
}

#[test]
fn a_member_mask_must_match_the_lanes_that_come() {
    let among =
        |mask| run(32, &format!("{LOW_HALF} @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, {mask}; bar.sync 0;"));
    assert_eq!(among("0xffff"), each(32, |t| if t < 16 { t ^ 1 } else { 0 }));
    assert_fault(among("0xffffffff"), "deadlock: lanes 0x0000ffff wait here");
    assert_fault(among("0xff"), "the lane is not in its own member mask");
}

#[test]
fn matrix_instructions_need_a_whole_warp() {
    let load =
        "st.shared.u32 [%cell], 3; bar.sync 0; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile];";
    assert_eq!(run(32, load), each(32, |_| 3));
    assert_fault(
        run(32, &format!("{LOW_HALF} @%p0 ret; {load}")),
        "needs a whole warp, but only lanes 0xffff0000",
    );
}

#[test]
fn a_block_barrier_is_the_same_for_all_who_have_not_exited() {
    let split = |at, rest| run(64, &format!("setp.lt.u32 %p0, %t, {at}; {rest} mov.u32 %r0, 1;"));
    assert_eq!(split(40, "@%p0 ret; bar.sync 0;"), each(64, |t| if t < 40 { POISON } else { 1 }));
    assert_fault(split(32, "@%p0 bar.sync 0; bar.sync 0;"), "divergent barrier");
    assert_fault(split(16, "@%p0 bar.sync 0; bar.sync 0;"), "deadlock");
}

#[test]
fn waiting_for_another_block_is_a_deadlock() {
    let body = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0; @%p0 st.global.u32 [%in], 0;
        spin: ld.volatile.global.u32 %r0, [%in]; setp.ne.u32 %p0, %r0, 0; @%p0 bra spin;";
    assert_eq!(Bench::new().run(1, 1, body), Ok(vec![0]));
    assert_fault(Bench::new().run(2, 1, body), "deadlock: the loop does not end");
}

#[test]
fn every_block_runs_once_and_in_no_simple_order() {
    // The first thread appends its block's number, as a hexadecimal digit, to a word that starts as 100.
    let body = "mov.u32 %r1, %ctaid.x; ld.global.u32 %r0, [%in];
        mad.lo.u32 %r0, %r0, 16, %r1; st.global.u32 [%in], %r0;";
    assert_eq!(Bench::new().run(5, 1, body), Ok(vec![100 << 20 | 0x31024]));
}

#[test]
fn a_trap_is_a_fault() {
    let trap_at = |thread| run(8, &format!("setp.eq.u32 %p0, %t, {thread}; @%p0 trap;"));
    assert_eq!(trap_at(8), each(8, |_| 0));
    assert_fault(trap_at(5), "thread 5");
}
