//! Where NVIDIA's libraries may be.

use std::path::{Path, PathBuf};
use std::{env, fs};

use crate::cuda::BUILD;

/// WSL2 and GKE put the driver where the dynamic loader may not look.
pub const OF_DRIVER: [&str; 2] = ["/usr/lib/wsl/lib", "/usr/local/nvidia/lib64"];

/// In order: an empty one for the dynamic loader's own search, NVIDIA's wheels, and toolkits.
pub fn of_library(name: &str) -> Vec<PathBuf> {
    let variables = |names: [&'static str; 2]| {
        names.into_iter().filter_map(env::var_os).map(PathBuf::from).filter(|folder| folder.is_absolute())
    };
    let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.to_owned()));
    let base = own.as_deref().and_then(base_of_virtual_environment);
    let pythons = own.into_iter().chain(base).chain(variables(["VIRTUAL_ENV", "CONDA_PREFIX"]));
    let wheels = pythons.chain(["/usr/local".into()]).flat_map(|prefix| of_wheels(&prefix, name));
    let toolkits = variables(["CUDA_HOME", "CONDA_PREFIX"]).chain(["/usr/local/cuda".into()]);
    let toolkits = toolkits.flat_map(|home| ["lib64", "lib"].map(|name| home.join(name)));
    let folders = wheels.chain(BUILD.cublas_folder.map(PathBuf::from)).chain(toolkits);
    [PathBuf::new()].into_iter().chain(folders.filter(|folder| folder.is_dir())).collect()
}

/// With `--system-site-packages`, pip counts what that Python has as installed.
fn base_of_virtual_environment(prefix: &Path) -> Option<PathBuf> {
    let settings = fs::read_to_string(prefix.join("pyvenv.cfg")).ok()?;
    Some(Path::new(settings.lines().find_map(|line| line.strip_prefix("home = "))?).parent()?.to_owned())
}

/// Under a Python's prefix, or under the folder of `pip install --target`.
fn of_wheels(prefix: &Path, name: &str) -> Vec<PathBuf> {
    let entries = ["lib", "lib64"].into_iter().flat_map(|name| fs::read_dir(prefix.join(name))).flatten();
    let pythons =
        entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    let sites =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)));
    // NCCL's wheel has a folder of its own, as every one had until CUDA 12.
    let packages = [format!("nvidia/cu{}/lib", BUILD.cuda.0), format!("nvidia/{name}/lib")];
    sites
        .chain([prefix.to_owned()])
        .flat_map(|site| packages.each_ref().map(|name| site.join(name)))
        .collect()
}
