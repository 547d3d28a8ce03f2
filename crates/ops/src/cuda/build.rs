//! What the kernels were built with, and so which cards and drivers can run them.

use std::fmt;

use candle_core::{Result, bail};

const FIRST_BLACKWELL: i32 = 100;
/// The CUDA version of driver 615, the first whose compiler is known to be right for nested branches on Blackwell.
const BLACKWELL_JIT: Version = Version(13, 4);

pub const BUILD: Build = include!(concat!(env!("OUT_DIR"), "/build.rs"));

/// A major and minor version of CUDA or of cuBLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

pub struct Build {
    nvcc: &'static str,
    pub(super) cuda: Version,
    /// The compute capabilities with machine code. The driver compiles the PTX for any other.
    cards: &'static [i32],
    /// The toolkit's folder with cuBLAS, if it had one.
    pub(super) cublas_folder: Option<&'static str>,
}

impl Build {
    fn has_machine_code(&self, capability: i32) -> bool {
        self.cards.iter().any(|&card| card / 10 == capability / 10 && card <= capability)
    }

    /// Refuses a card for which there is no code that can be trusted.
    pub(super) fn check(&self, name: &str, capability: i32, driver: Version) -> Result<()> {
        if capability < 80 {
            bail!("{name} is sm_{capability}, and the kernels need sm_80 (Ampere) or later");
        }
        let needed = self.cuda.max(BLACKWELL_JIT);
        if !self.has_machine_code(capability) && driver < needed {
            bail!(
                "this build has no machine code for {name} (sm_{capability}), and the driver, for CUDA {driver}, is \
                 too old to compile it correctly. Install a driver for CUDA {needed} or later{}",
                if self.has_machine_code(FIRST_BLACKWELL) {
                    ""
                } else {
                    ", or build with CUDA 13.2.2 or later, or with its ptxas in SCONCE_BLACKWELL_PTXAS"
                }
            );
        }
        Ok(())
    }
}

impl fmt::Display for Build {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let cards: Vec<String> = self.cards.iter().map(|card| format!("sm_{card}")).collect();
        write!(out, "nvcc {}, for {} and as PTX", self.nvcc, cards.join(", "))?;
        if !self.has_machine_code(FIRST_BLACKWELL) {
            write!(out, "; not for Blackwell, which its ptxas can miscompile (see SCONCE_BLACKWELL_PTXAS)")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_without_machine_code_needs_a_driver_that_compiles_correctly() {
        let stock =
            Build { nvcc: "13.0.88", cuda: Version(13, 0), cards: &[80, 89, 90], cublas_folder: None };
        let newest = Build { cuda: Version(13, 5), cards: &[80, 89, 90, 100, 120], ..stock };
        let refusal = |build: &Build, card, minor| {
            build.check("it", card, Version(13, minor)).err().map(|error| error.to_string())
        };
        for (build, card, minor) in [(&stock, 86, 0), (&stock, 120, 4), (&newest, 103, 0), (&newest, 121, 0)]
        {
            assert_eq!(refusal(build, card, minor), None, "sm_{card}");
        }
        let message = refusal(&stock, 120, 3).unwrap();
        assert!(
            ["13.3", "13.4", "SCONCE_BLACKWELL_PTXAS"].iter().all(|part| message.contains(part)),
            "{message}"
        );
        assert!(refusal(&newest, 110, 4).unwrap().contains("CUDA 13.5 or later"));
        assert!(refusal(&newest, 75, 5).unwrap().contains("Ampere"));
        assert!(stock.to_string().contains("not for Blackwell") && !newest.to_string().contains("Blackwell"));
    }
}
