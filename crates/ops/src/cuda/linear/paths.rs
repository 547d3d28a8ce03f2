//! Which arithmetic a card has for many rows and a quantized weight.

use crate::Format;
use crate::plan::{DeviceInfo, Native};

impl Native {
    /// All that the card can run for this format, the fastest first.
    pub fn possible(card: &DeviceInfo, format: Format) -> Vec<Self> {
        if let Format::Int(_) = format {
            return Vec::new();
        }
        let library = if format == Format::Nvfp4 { card.capability >= 100 } else { card.capability == 90 };
        let own = format != Format::Nvfp4 && card.capability >= 89;
        [(Self::Library, library), (Self::Own, own)]
            .into_iter()
            .filter_map(|(path, has)| has.then_some(path))
            .collect()
    }

    /// sm_90 and sm_100 only imitate the FP8 instruction of our kernel, and multiply dequantized weights faster.
    pub(in crate::cuda) fn is_worthwhile(self, card: &DeviceInfo) -> bool {
        self == Self::Library || !(90..120).contains(&card.capability)
    }
}
