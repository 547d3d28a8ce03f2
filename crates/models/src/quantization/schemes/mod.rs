//! Quantized linear layers in a checkpoint. Each scheme is one file, which knows a layer by the tensors that it has.

mod fp8;
mod nvfp4;

use anyhow::{Result, bail};
use sconce_ops::Quantized;

use crate::checkpoint::{Entry, Shards};

/// `None` if the layer is not of the scheme. An error if it is, and is damaged.
type Open = for<'a> fn(&StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>>;

const SCHEMES: [Open; 2] = [fp8::open, nvfp4::open];

pub struct StoredLinear<'a, 'b> {
    pub shards: &'a Shards,
    pub module: &'b str,
    /// Outputs and inputs.
    pub shape: (usize, usize),
    /// Whether the config has it made for activations that are quantized too.
    pub quantizes_activations: bool,
}

impl<'a> StoredLinear<'a, '_> {
    /// `None` if the weight is not quantized.
    pub fn open(&self) -> Result<Option<Box<dyn Quantized + 'a>>> {
        let found = SCHEMES.iter().find_map(|open| open(self).transpose()).transpose()?;
        if let (None, Some(packed)) = (&found, self.optional("weight_packed")) {
            bail!("{packed} is stored as {:?}, and only NVFP4 is supported in that packing", packed.dtype());
        }
        Ok(found)
    }

    fn optional(&self, leaf: &str) -> Option<Entry<'a>> {
        self.shards.find(&format!("{}.{leaf}", self.module))
    }

    fn needed(&self, leaf: &str) -> Result<Entry<'a>> {
        self.shards.entry(&format!("{}.{leaf}", self.module))
    }
}
