//! With the `cuda` feature, compiles `kernels/`, which is a link so that the package has it too.
//!
//! Each file becomes one PTX module, and that same PTX becomes machine code for each card: what the simulator
//! interprets is the source of everything that ships. A file's folder names its target: `sm89` is for that card and all
//! later ones, and one such as `sm90a` is for that card alone. A file for older cards becomes a second module for sm_90
//! and later, whose PTX has programmatic dependent launch.

#[path = "../src/abi/mod.rs"]
mod abi;
mod toolkit;

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use self::toolkit::{Version, find, run};

/// Machine code also runs on the later cards of its major version. Any other card compiles the PTX.
const CARDS: [u32; 3] = [80, 89, 90];
const BLACKWELL_CARDS: [u32; 2] = [100, 120];
/// Its cuBLASLt is the first with all the scale modes.
const OLDEST_TOOLKIT: Version = Version(12, 9, 0);
/// What candle and cudarc tell the linker to link.
const LIBRARIES: [&str; 8] = ["cuda", "cudart", "cublas", "cublasLt", "curand", "nccl", "nvrtc", "moe"];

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
    fs::write(out.join("abi.cuh"), abi::header()).expect("OUT_DIR is writable");
    let sources = sources();
    let reports: String = thread::scope(|scope| {
        let (out, assemblers) = (&out, &assemblers);
        let jobs: Vec<_> =
            sources.iter().map(|source| scope.spawn(move || compile(source, out, assemblers))).collect();
        jobs.into_iter().map(|job| job.join().expect("a kernel did not compile")).collect()
    });
    fs::write(out.join("ptxas.log"), reports).expect("OUT_DIR is writable");

    let modules: String = sources.iter().map(|source| source.entry(&out)).collect();
    fs::write(out.join("modules.rs"), format!("&[{modules}]")).expect("OUT_DIR is writable");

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

struct Source {
    file: PathBuf,
    /// As nvcc spells it after `sm_`.
    target: String,
    capability: u32,
    /// The last card that takes this module.
    last_card: u32,
}

fn sources() -> Vec<Source> {
    let list = |folder: &Path| fs::read_dir(folder).expect("the kernels are in the repository").flatten();
    let files = list(Path::new("kernels"))
        .filter(|entry| entry.path().is_dir())
        .flat_map(|folder| list(&folder.path()));
    let source = |file: PathBuf| {
        let target = file.parent()?.file_name()?.to_str()?.strip_prefix("sm")?.to_owned();
        let capability = target.trim_end_matches('a').parse().ok()?;
        (file.extension() == Some(OsStr::new("cu"))).then_some(Source {
            file,
            target,
            capability,
            last_card: capability,
        })
    };
    let with_twin = |source: Source| match source.capability {
        _ if source.is_specific() => vec![source],
        90.. => vec![Source { last_card: u32::MAX, ..source }],
        _ => vec![
            Source { file: source.file.clone(), target: "90".into(), capability: 90, last_card: u32::MAX },
            Source { last_card: 89, ..source },
        ],
    };
    files.filter_map(|entry| source(entry.path())).flat_map(with_twin).collect()
}

impl Source {
    fn name(&self) -> String {
        self.file.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    fn is_specific(&self) -> bool {
        self.target.ends_with('a')
    }

    fn output(&self, out: &Path, extension: &str) -> PathBuf {
        out.join(format!("{}.sm{}.{extension}", self.name(), self.target))
    }

    /// In `cuda::kernels`' list.
    fn entry(&self, out: &Path) -> String {
        let (name, capability, is_specific, image) =
            (self.name(), self.capability, self.is_specific(), self.output(out, "fatbin"));
        format!(
            "Module {{ name: {name:?}, capability: {capability}, is_specific: {is_specific}, image: include_bytes!({image:?}) }},"
        )
    }
}

/// Writes the file's fatbin, and returns what ptxas reports of registers and spills.
fn compile(source: &Source, out: &Path, assemblers: &[(u32, PathBuf)]) -> String {
    // Clippy has a build folder of its own and runs no kernel, so it is spared the minutes that they take.
    if cfg!(clippy) {
        fs::write(source.output(out, "fatbin"), []).expect("OUT_DIR is writable");
        return String::new();
    }
    let (ptx, target) = (source.output(out, "ptx"), &source.target);
    run(Command::new(find("nvcc"))
        .args(["-std=c++17", "-O3", &format!("-arch=compute_{target}"), "-Ikernels/common", "-I"])
        .arg(out)
        .args(["-ptx", "-o"])
        .args([&ptx, &source.file]));

    let mut pack = Command::new(find("fatbinary"));
    pack.args([&format!("--create={}", source.output(out, "fatbin").display()), "--compress=false"]);
    let mut report = String::new();
    for (card, ptxas) in
        assemblers.iter().filter(|(card, _)| (source.capability..=source.last_card).contains(card))
    {
        let mut ptxas = Command::new(ptxas);
        // Only those two have the shared memory for as many blocks as these ask for, so the others need not spare registers.
        if ["skinny_gemm", "moe_tiles"].iter().any(|name| source.name().starts_with(name))
            && ![90, 100].contains(card)
        {
            ptxas.args(["--override-directive-values", "--minnctapersm", "1"]);
        }
        let card = if *card == source.capability { target.clone() } else { card.to_string() };
        let cubin = source.output(out, &format!("{card}.cubin"));
        report += &run(ptxas.args(["-v", &format!("-arch=sm_{card}"), "-o"]).args([&cubin, &ptx]));
        pack.arg(format!("--image3=kind=elf,sm={card},file={}", cubin.display()));
    }
    run(pack.arg(format!("--image3=kind=ptx,sm={target},file={}", ptx.display())));
    report
}
