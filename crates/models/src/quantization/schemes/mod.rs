//! Quantized linear layers in a checkpoint. Each scheme is one file, which knows a layer by the tensors that it has.

mod compressed_int;
mod fp8;
mod gptq;
mod integer;
mod mxfp4;
mod nvfp4;

use anyhow::{Result, bail};
use sconce_ops::Quantized;

use super::Setting;
use crate::checkpoint::{Entry, Shards};

/// `None` if the layer is not of the scheme. An error if it is, and is damaged.
type Open = for<'a> fn(&StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>>;

const SCHEMES: [Open; 5] = [mxfp4::open, fp8::open, nvfp4::open, compressed_int::open, gptq::open];

pub struct StoredLinear<'a, 'b> {
    pub shards: &'a Shards,
    pub module: &'b str,
    /// If the module's tensors have all experts: this one's index, and their number.
    pub stacked: Option<(usize, usize)>,
    /// Whether the rows of its two halves, the gate and up projections, are stored interleaved.
    pub is_interleaved: bool,
    /// Outputs and inputs.
    pub shape: (usize, usize),
    /// What the config says of it.
    pub setting: Option<Setting>,
}

impl<'a> StoredLinear<'a, '_> {
    /// `None` if the weight is not quantized.
    pub fn open(&self) -> Result<Option<Box<dyn Quantized + 'a>>> {
        let schemes = if self.is_interleaved { &[mxfp4::open as Open][..] } else { &SCHEMES };
        let found = schemes.iter().find_map(|open| open(self).transpose()).transpose()?;
        if let (None, Some(packed)) = (&found, self.optional("weight_packed")) {
            bail!(
                "{packed} is stored as {:?}, which is neither NVFP4's packing nor that of integers",
                packed.dtype()
            );
        }
        Ok(found)
    }

    fn quantizes_activations(&self) -> bool {
        self.setting.is_none_or(|setting| setting.quantizes_activations)
    }

    /// Stacked tensors are parameters of one module, which have their projection's name in place of `weight`.
    fn name(&self, leaf: &str) -> String {
        match self.stacked {
            None => format!("{}.{leaf}", self.module),
            Some(_) => {
                self.module.to_owned()
                    + &leaf.strip_prefix("weight").map_or(format!("_{leaf}"), str::to_owned)
            }
        }
    }

    fn optional(&self, leaf: &str) -> Option<Entry<'a>> {
        let entry = self.shards.find(&self.name(leaf));
        let Some((index, count)) = self.stacked else { return entry };
        let entry = entry.or_else(|| self.shards.find(&format!("{}_{leaf}", self.module)))?;
        Some(entry.unstacked(index, count))
    }

    fn needed(&self, leaf: &str) -> Result<Entry<'a>> {
        self.optional(leaf).map_or_else(|| self.shards.entry(&self.name(leaf)), Ok)
    }
}
