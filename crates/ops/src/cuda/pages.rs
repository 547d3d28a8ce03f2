//! The KV cache's memory, laid out as `cache.cuh` says.
//!
//! A block's pages of different layers lie apart, each among its own layer's: one launch then touches a small share
//! of the memory, which spares the TLB.

use candle_core::{DType, Error, Result, bail};

use super::Cuda;
use super::memory::Buffer;
use super::staging::Layout;
use crate::plan::page_bytes;
use crate::plan::tiles::{Tiler, partial_elements};
use crate::{CacheShape, KvGroup, KvLayer, Precision};

pub struct Pages {
    pub shape: CacheShape,
    pub arena: Buffer,
    pub partials: Buffer,
    pub tilers: Vec<Tiler>,
    page_bytes: usize,
}

impl Pages {
    pub fn new(cuda: &Cuda, shape: &CacheShape, blocks: usize, tilers: &[Tiler]) -> Result<Self> {
        if ![cuda.precision, Precision::Fp8].contains(&shape.precision) {
            bail!(
                "the cache is {}, and the activations are {}",
                shape.precision.name(),
                cuda.precision.name()
            );
        }
        let device = &cuda.gpu.device;
        Ok(Self {
            shape: shape.clone(),
            arena: Buffer::new(device, DType::U8, blocks.saturating_mul(shape.layers * page_bytes(shape)))?,
            partials: Buffer::new(device, DType::F32, partial_elements(tilers))?,
            tilers: tilers.to_vec(),
            page_bytes: page_bytes(shape),
        })
    }

    pub fn group(&self, kv_layer: KvLayer) -> Result<KvGroup> {
        self.shape
            .groups
            .get(kv_layer.group)
            .copied()
            .ok_or_else(|| Error::msg(format!("the cache has no {kv_layer:?}")))
    }

    pub fn page_rows(&self, head_dim: usize) -> i32 {
        (self.page_bytes / (head_dim * self.shape.precision.bytes())) as i32
    }
}

/// The cache with a batch that has been sent to `staged`.
pub struct BatchCache<'a> {
    pub cuda: &'a Cuda,
    pub pages: &'a Pages,
    pub staged: &'a Buffer,
    pub layout: &'a Layout,
}
