//! A 16-bit segment.

use candle_core::Result;

use super::{Piece, read_pieces};
use crate::Shard;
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
        let elements = cuda.uploader.upload(&cuda.gpu, load, |rows, bytes| {
            read_pieces(pieces, rows, bytes, |part, rows, bytes| {
                match part {
                    Shard::Dense(source) if source.precision() == cuda.precision => {
                        source.read(rows, bytes)?
                    }
                    Shard::Dense(source) => {
                        cuda.precision.encode(source.upcast(rows)?.flatten_all()?.to_vec1()?, bytes)
                    }
                    Shard::Quantized(_) => candle_core::bail!("a segment has one format"),
                }
                Ok(())
            })
        })?;
        Ok(Self { elements, outputs, inputs })
    }
}
