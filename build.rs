//! With the `cuda` feature, lets the binary find the cuBLAS of the toolkit that built it, which is seldom on the
//! loader's path. `LD_LIBRARY_PATH` still comes first.

use std::env;
use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-env-changed=CUDA_HOME");
    if env::var_os("CARGO_FEATURE_CUDA").is_some() {
        let toolkit = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
        for folder in ["lib64", "lib"].map(|name| toolkit.join(name)).iter().filter(|folder| folder.is_dir())
        {
            println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags,-rpath,{}", folder.display());
        }
    }
}
