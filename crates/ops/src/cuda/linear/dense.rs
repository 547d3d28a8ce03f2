//! A 16-bit segment.

use candle_core::Result;

use super::pieces::{Piece, read_codes};
use crate::cuda::Cuda;
use crate::cuda::upload::{Load, Resident};

pub struct Dense {
    pub elements: Resident,
    pub outputs: usize,
    pub inputs: usize,
}

impl Dense {
    pub(super) fn new(cuda: &Cuda, pieces: &[Piece], (outputs, inputs): (usize, usize)) -> Result<Self> {
        let load = Load { rows: outputs, row_bytes: 2 * inputs, on_host: pieces[0].on_host };
        let elements =
            cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| read_codes(cuda, pieces, rows, bytes))?;
        Ok(Self { elements, outputs, inputs })
    }
}
