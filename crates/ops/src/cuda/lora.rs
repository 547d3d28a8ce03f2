//! The operations of `lora.cu`.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::memory::{Buffer, address};
use super::rowwise::chunks;
use super::{Cuda, transfer};
use crate::abi::{LORA_PARTS, LORA_ROWS, LORA_THREADS, LoraArgs};
use crate::{Activation, Backend, Lora, LoraPart, LoraShape};

pub struct GpuLora {
    cuda: Cuda,
    shape: LoraShape,
    /// This buffer and the next three are laid out as [`LoraArgs`] says.
    a: Buffer,
    b: Buffer,
    ranks: Buffer,
    ends: Tensor,
}

impl GpuLora {
    pub fn new(cuda: &Cuda, shape: &LoraShape) -> Result<Self> {
        if shape.parts.len() > LORA_PARTS {
            bail!("a weight with adapters may merge {LORA_PARTS} modules at most");
        }
        let (device, ranks) = (&cuda.gpu.device, shape.slots * shape.padded_rank());
        let lora = Self {
            cuda: cuda.clone(),
            shape: shape.clone(),
            a: Buffer::new(device, cuda.precision.dtype(), ranks * shape.parts.len() * shape.inputs)?,
            b: Buffer::new(device, cuda.precision.dtype(), ranks * shape.parts.iter().sum::<usize>())?,
            ranks: Buffer::new(device, DType::F32, shape.slots * LORA_PARTS)?,
            ends: Tensor::from_iter(
                (1..=shape.parts.len()).map(|count| shape.parts[..count].iter().sum::<usize>() as u32),
                device,
            )?,
        };
        (0..shape.slots).try_for_each(|slot| lora.load(slot, &vec![None; shape.parts.len()]))?;
        Ok(lora)
    }
}

impl Lora for GpuLora {
    fn load(&self, slot: usize, parts: &[Option<LoraPart>]) -> Result<()> {
        let Self { cuda, shape, .. } = self;
        shape.check(slot, parts)?;
        let (room, mut ranks) = (shape.padded_rank(), [0.0; LORA_PARTS]);
        let send = |buffer: &Buffer, first: usize, host: &Tensor| {
            transfer::overwrite(
                cuda,
                &buffer.tensor,
                first,
                &host.to_dtype(buffer.tensor.dtype())?.flatten_all()?,
            )
        };
        let mut first_output = slot * shape.parts.iter().sum::<usize>();
        for (index, (part, outputs)) in parts.iter().zip(&shape.parts).enumerate() {
            if let Some(LoraPart { a, b }) = part {
                send(&self.a, (slot * parts.len() + index) * room * shape.inputs, a)?;
                send(&self.b, first_output * room, b)?;
                ranks[index] = a.dim(0)? as f32;
            }
            first_output += outputs;
        }
        send(&self.ranks, slot * LORA_PARTS, &Tensor::new(&ranks, &Device::Cpu)?)
    }

    fn add(
        &self,
        _backend: &dyn Backend,
        x: &Activation,
        y: Activation,
        adapters: &Tensor,
    ) -> Result<Activation> {
        let Self { cuda, shape, .. } = self;
        let (rows, parts, room, outputs) =
            (y.rows(), shape.parts.len(), shape.padded_rank(), shape.parts.iter().sum());
        if x.tensor().dims() != [rows, shape.inputs] || adapters.dims() != [rows] || y.width() < outputs {
            bail!("lora: {rows} rows of {} do not fit their inputs or {shape:?}", y.width());
        }
        let (_shrunk, shrunk) = cuda.output(rows, parts * room)?;
        let args = || -> Result<_> {
            Ok(LoraArgs {
                x: cuda.input(x.tensor())?,
                y: cuda.input(y.tensor())?,
                adapters: address(adapters, DType::U32)?,
                a: self.a.address,
                b: self.b.address,
                ranks: self.ranks.address,
                shrunk,
                rows: rows as i32,
                chunks: chunks(shape.inputs)? as i32,
                width: y.width() as i32,
                parts: parts as i32,
                max_rank: room as i32,
                ends: address(&self.ends, DType::U32)?,
                outputs: outputs as i32,
            })
        };
        let grid = |blocks| [rows.div_ceil(LORA_ROWS), blocks, shape.slots];
        // SAFETY: the shapes are checked above, `load` has checked the ranks, and the caller has given up `y`.
        unsafe {
            cuda.kernels.lora_shrink.launch(grid(parts * room / 16), LORA_THREADS, args()?)?;
            cuda.kernels.lora_expand.launch(grid(outputs.div_ceil(LORA_THREADS)), LORA_THREADS, args()?)?;
        }
        Ok(y)
    }
}
