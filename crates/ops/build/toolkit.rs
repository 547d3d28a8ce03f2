//! The CUDA toolkit's programs and their versions.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Major, minor and build, as in `V13.0.88`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    pub fn of(program: &Path) -> Self {
        let text = run(Command::new(program).arg("--version"));
        Self::parse(&text)
            .unwrap_or_else(|| panic!("{} does not print its version: {text}", program.display()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut elements =
            text.split_once(", V")?.1.split(['.', '\n']).map(|number| number.trim().parse().ok());
        Some(Self(elements.next()??, elements.next()??, elements.next()??))
    }

    /// From CUDA 12.8 until 13.2 Update 2, nested divergent branches can leave stale values in registers.
    pub fn miscompiles_blackwell(self) -> bool {
        (Self(12, 8, 0)..Self(13, 2, 86)).contains(&self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// NVIDIA's installers leave the toolkit off `PATH`.
pub fn find(program: &str) -> PathBuf {
    let homes = env::var_os("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(homes.map(|home| Path::new(&home).join("bin")));
    folders.map(|folder| folder.join(program)).find(|file| file.is_file()).unwrap_or_else(|| {
        panic!("--features cuda needs the CUDA toolkit's {program}. Set CUDA_HOME, or build with scripts/with-cuda")
    })
}

/// Returns all that it has printed.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{text}");
    text
}
