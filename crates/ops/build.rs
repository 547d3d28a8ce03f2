//! With the `cuda` feature, compiles `kernels/`, which is a link so that the package has it too.
//!
//! Each file becomes one PTX module, and that same PTX becomes machine code for each card: what the simulator
//! interprets is the source of everything that ships.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

/// Machine code also runs on the later cards of its major version. Any other card compiles the PTX.
const CARDS: [u32; 5] = [80, 89, 90, 100, 120];
/// The files with FP8 instructions, which start at sm_89.
const FROM_SM_89: [&str; 2] = ["fp8_linear.cu", "rounding.cu"];
const FIRST_BLACKWELL: u32 = 100;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-env-changed=SCONCE_BLACKWELL_PTXAS");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));

    let known = run(Command::new("nvcc").arg("--list-gpu-code"));
    let cards: Vec<u32> =
        CARDS.into_iter().filter(|card| known.lines().any(|line| line == format!("sm_{card}"))).collect();
    let entries = fs::read_dir("kernels").expect("the kernels are in the repository").flatten();
    let sources = entries.map(|entry| entry.path()).filter(|path| path.extension() == Some(OsStr::new("cu")));
    let reports: String = thread::scope(|scope| {
        let (out, cards) = (&out, &cards);
        let jobs: Vec<_> = sources.map(|source| scope.spawn(move || compile(&source, out, cards))).collect();
        jobs.into_iter().map(|job| job.join().expect("a kernel did not compile")).collect()
    });
    fs::write(out.join("ptxas.log"), reports).expect("OUT_DIR is writable");

    let version = run(Command::new("nvcc").arg("--version"));
    let version = version.split_once(", V").and_then(|(_, rest)| rest.lines().next()).unwrap_or("unknown");
    let cards: Vec<String> = cards.iter().map(|card| format!("sm_{card}")).collect();
    println!("cargo::rustc-env=SCONCE_KERNELS=nvcc {version}, for {} and as PTX", cards.join(", "));
}

/// Writes the file's fatbin, and returns what ptxas reports of registers and spills.
fn compile(source: &Path, out: &Path, cards: &[u32]) -> String {
    let product =
        |extension: &str| out.join(source.file_name().unwrap_or_default()).with_extension(extension);
    let (ptx, oldest) =
        (product("ptx"), if FROM_SM_89.iter().any(|name| source.ends_with(name)) { 89 } else { 80 });
    run(Command::new("nvcc")
        .args(["-std=c++17", "-O3", &format!("-arch=compute_{oldest}"), "-ptx", "-o"])
        .args([&ptx, source]));

    let mut pack = Command::new("fatbinary");
    pack.args([&format!("--create={}", product("fatbin").display()), "--compress=false"]);
    let mut report = String::new();
    for &card in cards.iter().filter(|&&card| card >= oldest) {
        let newer = env::var_os("SCONCE_BLACKWELL_PTXAS").filter(|_| card >= FIRST_BLACKWELL);
        let cubin = product(&format!("{card}.cubin"));
        let mut assemble = Command::new(newer.unwrap_or("ptxas".into()));
        report += &run(assemble.args(["-v", &format!("-arch=sm_{card}"), "-o"]).args([&cubin, &ptx]));
        pack.arg(format!("--image3=kind=elf,sm={card},file={}", cubin.display()));
    }
    run(pack.arg(format!("--image3=kind=ptx,sm={oldest},file={}", ptx.display())));
    report
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| {
        panic!("cannot run {:?}: {error}. Put the CUDA toolkit's bin folder on PATH", command.get_program())
    });
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}
