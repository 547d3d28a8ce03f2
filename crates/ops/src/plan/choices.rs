//! Where two kernels that both work can do a job, which one does.

use std::fmt;
use std::str::FromStr;

use super::skinny::ROWS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmChoice {
    /// The skinny GEMM, with its tile for these many rows.
    Skinny(u8),
    /// The kernel that takes many rows, if the weight has one that reads it only once.
    Library,
}

impl GemmChoice {
    pub(crate) fn skinny(rows: usize) -> Self {
        Self::Skinny(rows as u8)
    }
}

/// As text it is, for example, `gemm=8/16/64/library,attention=wgmma,delta=split`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelChoices {
    /// For up to 8, 16, 32 and 64 rows.
    pub gemm: [GemmChoice; ROWS.len()],
    /// Whether prefill attention uses `wgmma`, on a card that has it.
    pub wgmma: bool,
    /// Whether several blocks share a head of the delta rule, where there are few.
    pub splits_delta: bool,
}

impl Default for KernelChoices {
    fn default() -> Self {
        Self { gemm: ROWS.map(GemmChoice::skinny), wgmma: true, splits_delta: true }
    }
}

impl KernelChoices {
    pub(crate) fn gemm(self, rows: usize) -> GemmChoice {
        self.gemm.get(ROWS.partition_point(|&max| max < rows)).copied().unwrap_or(GemmChoice::Library)
    }
}

impl fmt::Display for KernelChoices {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let gemm = self.gemm.map(|choice| match choice {
            GemmChoice::Skinny(rows) => rows.to_string(),
            GemmChoice::Library => "library".into(),
        });
        let attention = if self.wgmma { "wgmma" } else { "mma" };
        let delta = if self.splits_delta { "split" } else { "whole" };
        write!(out, "gemm={},attention={attention},delta={delta}", gemm.join("/"))
    }
}

impl FromStr for KernelChoices {
    type Err = String;

    /// What the text leaves out has its default.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut choices = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            match part.split_once('=').map(|(name, value)| (name.trim(), value.trim())) {
                None if part == "default" => {}
                Some(("attention", value @ ("wgmma" | "mma"))) => choices.wgmma = value == "wgmma",
                Some(("delta", value @ ("split" | "whole"))) => choices.splits_delta = value == "split",
                Some(("gemm", value)) if value.split('/').count() == ROWS.len() => {
                    for ((choice, rows), word) in choices.gemm.iter_mut().zip(ROWS).zip(value.split('/')) {
                        *choice = match word.trim().parse() {
                            Ok(tile) if tile >= rows && ROWS.contains(&tile) => GemmChoice::skinny(tile),
                            _ if word.trim() == "library" => GemmChoice::Library,
                            _ => {
                                return Err(format!(
                                    "for {rows} rows, {word:?} is neither library nor one of {ROWS:?} from {rows} up"
                                ));
                            }
                        };
                    }
                }
                _ => {
                    return Err(format!(
                        "{part:?} is none of default, gemm=A/B/C/D, attention=wgmma|mma and delta=split|whole"
                    ));
                }
            }
        }
        Ok(choices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn choices_are_read_as_they_are_written_and_a_mistake_is_named() {
        let text = "gemm=16/16/64/library,attention=mma,delta=whole";
        assert_eq!(text.parse::<KernelChoices>().unwrap().to_string(), text);
        assert_eq!("default".parse(), Ok(KernelChoices::default()));
        assert_eq!(
            " attention = mma, ".parse(),
            Ok(KernelChoices { wgmma: false, ..KernelChoices::default() })
        );
        for (wrong, named) in
            [("gemm=8/8/32/64", "for 16 rows"), ("gemm=8/16", "gemm=8/16"), ("delta=1", "delta=1")]
        {
            assert!(wrong.parse::<KernelChoices>().unwrap_err().contains(named));
        }
    }
}
