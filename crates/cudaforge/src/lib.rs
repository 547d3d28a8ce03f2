//! Stands in for `cudaforge`, through which candle-kernels' build script runs `nvcc`.
//!
//! The real one fails on a machine without a GPU, and then compiles for twenty minutes kernels that sconce never
//! launches. Only environment variables steer it, and `cargo install --git` reads none from a repository.
//!
//! Here every PTX module is empty, so a candle operation on a GPU tensor returns the driver's error.

use std::fs;
use std::io::ErrorKind;
pub use std::io::Result;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub struct KernelBuilder {
    sources: PathBuf,
}

impl KernelBuilder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn source_dir(self, folder: &str) -> Self {
        Self { sources: folder.into() }
    }

    pub fn source_files(self, _files: Vec<&str>) -> Self {
        self
    }

    pub fn exclude(self, _patterns: &[&str]) -> Self {
        self
    }

    pub fn arg(self, _argument: &str) -> Self {
        self
    }

    pub fn build_ptx(self) -> Result<PtxOutput> {
        let mut constants = String::from("// Empty: see sconce's stand-in for cudaforge.\n");
        for entry in fs::read_dir(self.sources)? {
            if let Some(module) = entry?.file_name().to_string_lossy().strip_suffix(".cu") {
                constants +=
                    &format!("#[allow(dead_code)] pub const {}: &str = \"\";\n", module.to_uppercase());
            }
        }
        Ok(PtxOutput(constants))
    }

    /// An archive with no members, so that a call of one of its kernels is an error at link time.
    pub fn build_lib(self, archive: PathBuf) -> Result<()> {
        fs::write(archive, "!<arch>\n")
    }
}

/// Rust source with a constant for each module.
pub struct PtxOutput(String);

impl PtxOutput {
    pub fn write(&self, file: &Path) -> Result<()> {
        fs::write(file, &self.0)
    }
}

pub enum GpuArch {}

impl GpuArch {
    pub fn base(&self) -> usize {
        match *self {}
    }
}

/// Nothing is compiled for any architecture, and the caller has a default.
pub fn detect_compute_cap() -> Result<GpuArch> {
    Err(ErrorKind::Unsupported.into())
}
