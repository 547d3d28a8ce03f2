//! With the `cuda` feature, compiles `kernels/`, which is a link so that the package has it too.
//!
//! Each file becomes one PTX module, and that same PTX becomes machine code for each card: what the simulator
//! interprets is the source of everything that ships.

mod toolkit;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use self::toolkit::{Version, find, run};

/// Machine code also runs on the later cards of its major version. Any other card compiles the PTX.
const CARDS: [u32; 3] = [80, 89, 90];
const BLACKWELL_CARDS: [u32; 2] = [100, 120];
/// The files with FP8 instructions, which start at sm_89.
const FROM_SM_89: [&str; 2] = ["fp8_gemm.cu", "quantize.cu"];
/// Its cuBLASLt is the first with all the scale modes.
const OLDEST_TOOLKIT: Version = Version(12, 9, 0);
/// What candle and cudarc tell the linker to link.
const LIBRARIES: [&str; 7] = ["cuda", "cudart", "cublas", "cublasLt", "curand", "nvrtc", "moe"];

fn main() {
    println!("cargo::rerun-if-changed=build");
    if env::var_os("CARGO_FEATURE_CUDA").is_none() {
        return;
    }
    let (out, nvcc) = (PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")), find("nvcc"));
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed={}", nvcc.display());
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    println!("cargo::rerun-if-env-changed=SCONCE_BLACKWELL_PTXAS");
    let version = Version::of(&nvcc);
    if version < OLDEST_TOOLKIT {
        return println!("cargo::error=sconce needs CUDA 12.9 or later, and {} is {version}", nvcc.display());
    }

    let assemblers = assemblers();
    let entries = fs::read_dir("kernels").expect("the kernels are in the repository").flatten();
    let sources = entries.map(|entry| entry.path()).filter(|path| path.extension() == Some(OsStr::new("cu")));
    let reports: String = thread::scope(|scope| {
        let (out, assemblers) = (&out, &assemblers);
        let jobs: Vec<_> =
            sources.map(|source| scope.spawn(move || compile(&source, out, assemblers))).collect();
        jobs.into_iter().map(|job| job.join().expect("a kernel did not compile")).collect()
    });
    fs::write(out.join("ptxas.log"), reports).expect("OUT_DIR is writable");

    // Empty linker scripts hide the real libraries from the linker: `cuda::loader` defines their functions.
    for library in LIBRARIES {
        fs::write(out.join(format!("lib{library}.so")), "/* Empty */\n").expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-search=native={}", out.display());

    let cards: Vec<u32> = assemblers.iter().map(|(card, _)| *card).collect();
    let (Version(major, minor, _), cublas) = (version, cublas_folder(&nvcc, version));
    let build = format!(
        "Build {{ nvcc: \"{version}\", cuda: Version({major}, {minor}), cards: &{cards:?}, cublas_folder: {cublas:?} }}"
    );
    fs::write(out.join("build.rs"), build).expect("OUT_DIR is writable");
}

/// Each card that gets machine code, and the `ptxas` that makes it.
fn assemblers() -> Vec<(u32, PathBuf)> {
    let own = find("ptxas");
    let newer = env::var_os("SCONCE_BLACKWELL_PTXAS").map_or(own.clone(), PathBuf::from);
    let (mut assemblers, version) = (CARDS.map(|card| (card, own.clone())).to_vec(), Version::of(&newer));
    if version.miscompiles_blackwell() {
        println!(
            "cargo::warning=ptxas {version} can miscompile for Blackwell, so this build has no machine code for \
             sm_100 and sm_120. For those cards, build with CUDA 13.2.2 or later, or name its ptxas in \
             SCONCE_BLACKWELL_PTXAS"
        );
    } else {
        assemblers.extend(BLACKWELL_CARDS.map(|card| (card, newer.clone())));
    }
    assemblers
}

/// Where this toolkit has its cuBLAS, which is seldom on the loader's path.
fn cublas_folder(nvcc: &Path, version: Version) -> Option<PathBuf> {
    let beside_nvcc = nvcc.canonicalize().ok().and_then(|file| Some(file.parent()?.parent()?.to_owned()));
    let homes = env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(beside_nvcc);
    let mut folders = homes.flat_map(|home| ["lib64", "lib"].map(|name| home.join(name)));
    folders.find(|folder| folder.join(format!("libcublas.so.{}", version.0)).exists())
}

/// Writes the file's fatbin, and returns what ptxas reports of registers and spills.
fn compile(source: &Path, out: &Path, assemblers: &[(u32, PathBuf)]) -> String {
    let product =
        |extension: &str| out.join(source.file_name().unwrap_or_default()).with_extension(extension);
    let (ptx, oldest) =
        (product("ptx"), if FROM_SM_89.iter().any(|name| source.ends_with(name)) { 89 } else { 80 });
    run(Command::new(find("nvcc"))
        .args(["-std=c++17", "-O3", &format!("-arch=compute_{oldest}"), "-ptx", "-o"])
        .args([&ptx, source]));

    let mut pack = Command::new(find("fatbinary"));
    pack.args([&format!("--create={}", product("fatbin").display()), "--compress=false"]);
    let mut report = String::new();
    for (card, ptxas) in assemblers.iter().filter(|(card, _)| *card >= oldest) {
        let cubin = product(&format!("{card}.cubin"));
        report +=
            &run(Command::new(ptxas).args(["-v", &format!("-arch=sm_{card}"), "-o"]).args([&cubin, &ptx]));
        pack.arg(format!("--image3=kind=elf,sm={card},file={}", cubin.display()));
    }
    run(pack.arg(format!("--image3=kind=ptx,sm={oldest},file={}", ptx.display())));
    report
}
