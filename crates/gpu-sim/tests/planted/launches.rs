//! Modules, and the limits on a launch.

use sconce_gpu_sim::{Result, Shape, Status};

use crate::harness::{Bench, assert_fault, each, ptx, shape};

fn launch(attributes: &str, shape: Shape) -> Result<Vec<u32>> {
    let mut bench = Bench::new();
    // Only the last thread of the last block gets to the end.
    let last = ["tid.y", "tid.z", "ctaid.x", "ctaid.y", "ctaid.z"].map(|index| {
        format!("mov.u32 %r1, %n{index}; sub.u32 %r1, %r1, 1; setp.ne.u32 %p0, %r1, %{index}; @%p0 ret;")
    });
    let function = bench.function(attributes, &(last.concat() + "mov.u32 %r0, %ntid.x;"))?;
    bench.launch(function, shape)?;
    bench.results(shape.block[0] as usize)
}

#[test]
fn grids_and_blocks_have_limits() {
    let sized = |grid, block| launch("", Shape { grid, block, dynamic_shared: 0, overlaps: false });
    assert_eq!(sized([3, 2, 5], [8, 2, 64]), each(8, |_| 8));
    assert_eq!(sized([1, 65535, 1], [1, 1, 1]), Ok(vec![1]));
    assert_fault(sized([1, 65536, 1], [1, 1, 1]), "a grid of [1, 65536, 1] is empty or larger");
    assert_fault(sized([0, 1, 1], [1, 1, 1]), "a grid of [0, 1, 1] is empty");
    assert_fault(sized([1, 1, 1], [1, 0, 1]), "a block of [1, 0, 1] is empty");
    assert_fault(sized([1, 1, 1], [1, 1, 65]), "a block of [1, 1, 65] is empty or larger");
    assert_fault(sized([1, 1, 1], [33, 32, 1]), "1056 threads is over the limit of 1024");
}

#[test]
fn a_kernel_has_limits_of_its_own() {
    assert_eq!(launch(".maxntid 48, 1, 1", shape(1, 48)), each(48, |_| 48));
    assert_fault(launch(".maxntid 48, 1, 1", shape(1, 49)), "49 threads is over the limit of 48");
    assert_eq!(launch(".reqntid 32", shape(1, 32)), each(32, |_| 32));
    assert_fault(launch(".reqntid 32", shape(1, 16)), "is not the required [32, 1, 1]");
}

#[test]
fn much_shared_memory_needs_asking_for_and_a_card_that_has_it() {
    const STATIC: usize = 256;
    let with = |card, allowed_kib: Option<usize>, total: usize| {
        let mut bench = Bench::on(card);
        let last = format!("[dynamic+{}]", total - STATIC - 1);
        let function = bench.function("", &format!("st.shared.u8 {last}, 7; ld.shared.u8 %r0, {last};"))?;
        if let Some(kib) = allowed_kib {
            bench.device.allow_dynamic_shared(function, (kib << 10) - STATIC)?;
        }
        bench.launch(function, Shape { dynamic_shared: total - STATIC, ..shape(1, 1) })?;
        bench.results(1)
    };
    assert_eq!(with("sm_90", None, 48 << 10), Ok(vec![7]));
    assert_fault(with("sm_90", None, (48 << 10) + 1), "49153 bytes of shared memory need cuFuncSetAttribute");
    assert_fault(with("sm_90", Some(64), 65 << 10), "that were set");
    assert_eq!(with("sm_90", Some(227), 227 << 10), Ok(vec![7]));
    for card in ["sm_89", "sm_120"] {
        assert_eq!(with(card, Some(99), 99 << 10), Ok(vec![7]));
        assert_fault(with(card, Some(100), 100 << 10), "over the card's limit of 101376");
    }
}

#[test]
fn a_function_goes_with_its_module() {
    let mut bench = Bench::new();
    let module = bench.device.load_module(ptx("", "mov.u32 %r0, 3;").as_bytes()).unwrap();
    assert_eq!(bench.device.function(module, "other"), Err(Status::NotFound.into()));
    let function = bench.device.function(module, "planted").unwrap();
    bench.launch(function, shape(1, 1)).unwrap();
    bench.device.unload_module(module).unwrap();
    assert_eq!(bench.results(1), Ok(vec![3]));
    assert_fault(bench.launch(function, shape(1, 1)), "is not a live function");
}

/// Entries are a kind (1 for PTX, 2 for machine code), an architecture and contents.
fn fatbin(entries: &[(u32, u32, &[u8])]) -> Vec<u8> {
    let entry = |&(kind, architecture, contents): &(u32, u32, &[u8])| {
        let header = [kind, 32, contents.len() as u32, 0, 0, 0, 0, architecture].map(u32::to_le_bytes);
        [header.as_flattened(), contents].concat()
    };
    let body: Vec<u8> = entries.iter().flat_map(entry).collect();
    [[0xBA55_ED50, 16 << 16 | 1, body.len() as u32, 0].map(u32::to_le_bytes).as_flattened(), &body].concat()
}

#[test]
fn a_card_runs_machine_code_of_its_major_version_and_older_ptx() {
    let load = |card, image: &[u8]| {
        let mut device = Bench::on(card).device;
        device.load_module(image).and_then(|module| device.has_machine_code(module))
    };
    let text = ptx("", "");
    let image = fatbin(&[(2, 80, b"ELF"), (2, 121, b"ELF"), (1, 80, text.as_bytes())]);
    assert_eq!(["sm_89", "sm_90", "sm_120"].map(|card| load(card, &image)), [Ok(true), Ok(false), Ok(false)]);
    assert_eq!(load("sm_89", text.replace("sm_80", "sm_90").as_bytes()), Err(Status::NoBinaryForGpu.into()));
    assert_fault(load("sm_89", &image[..100]), "cut short");
    assert_fault(load("sm_89", &fatbin(&[(1, 80, b"\x28\xb5\x2f\xfd")])), "--compress=false");
    assert_fault(load("sm_89", &fatbin(&[(2, 89, b"ELF")])), "no PTX to interpret");
}
