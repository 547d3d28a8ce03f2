//! The cache's tier in pinned host memory, and the stream that copies blocks to it and back.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::Result;
use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::sys::CUresult;
use candle_core::cuda::cudarc::driver::{CudaEvent, CudaStream, DriverError, result};

use super::Cuda;
use super::kernels::Kernel;
use super::pages::Pages;
use super::pinned::Pinned;
use crate::BlockCopy;
use crate::abi::BlockCopyArgs;
use crate::plan::page_bytes;

/// With 256 KiB in flight they fill a PCIe link, and leave the rest of the card to the steps.
const THREAD_BLOCKS: usize = 16;
const THREADS: usize = 256;

struct Unfinished {
    ticket: u64,
    end: CudaEvent,
    pairs: usize,
}

pub struct HostBlocks {
    cuda: Cuda,
    stream: Arc<CudaStream>,
    kernel: Kernel<BlockCopyArgs>,
    /// The arguments that all copies share. Its `first` is the next free place in the ring.
    args: BlockCopyArgs,
    /// How many blocks the device has, and how many the host.
    blocks: [usize; 2],
    ring: Pinned,
    unfinished: VecDeque<Unfinished>,
    _memory: Pinned,
}

impl HostBlocks {
    pub fn new(cuda: &Cuda, pages: &Pages, host_blocks: usize) -> Result<Self> {
        let (gpu, layers, page_bytes) = (&cuda.gpu, pages.shape.layers, page_bytes(&pages.shape));
        let blocks = pages.arena.tensor.elem_count() / (layers * page_bytes);
        let (memory, ring_pairs) = (Pinned::mapped(gpu, host_blocks * layers * page_bytes / 4)?, 4 * blocks);
        let (ring, stream) = (Pinned::mapped(gpu, 2 * ring_pairs)?, gpu.stream.context().new_stream().w()?);
        let args = BlockCopyArgs {
            device: pages.arena.address,
            host: memory.device_address()?,
            pairs: ring.device_address()?,
            layer_chunks: bytemuck::cast((blocks * page_bytes / 16) as u64),
            ring: ring_pairs as u32,
            layers: layers as u32,
            page_chunks: (page_bytes / 16) as u32,
            first: 0,
            count: 0,
            to_host: 0,
        };
        let kernel = cuda.kernels.copy_blocks.on(stream.clone());
        let (blocks, unfinished) = ([blocks, host_blocks], VecDeque::new());
        Ok(Self { cuda: cuda.clone(), stream, kernel, args, blocks, ring, unfinished, _memory: memory })
    }

    pub fn copy(&mut self, copy @ BlockCopy { ticket, to_host, pairs }: BlockCopy) -> Result<()> {
        copy.check(self.blocks)?;
        let room = self.args.ring as usize;
        while self.unfinished.iter().map(|copy| copy.pairs).sum::<usize>() + pairs.len() > room
            && let Some(oldest) = self.unfinished.pop_front()
        {
            oldest.end.synchronize().w()?;
        }
        let (ring, first) = (self.ring.settled()?.as_chunks_mut().0, self.args.first as usize);
        pairs.iter().zip(first..).for_each(|(&pair, at)| ring[at % room] = pair);

        self.stream.wait(&self.cuda.gpu.stream.record_event(None).w()?).w()?;
        let args = BlockCopyArgs { count: pairs.len() as u32, to_host: to_host.into(), ..self.args };
        // SAFETY: the blocks have been checked, and no unfinished copy has these places of the ring.
        unsafe { self.kernel.launch([THREAD_BLOCKS, 1, 1], THREADS, args) }?;
        self.args.first = ((first + pairs.len()) % room) as u32;
        self.unfinished.push_back(Unfinished {
            ticket,
            end: self.stream.record_event(None).w()?,
            pairs: pairs.len(),
        });
        Ok(())
    }

    pub fn await_copies(&self, ticket: u64) -> Result<()> {
        let last = self.unfinished.iter().rfind(|copy| copy.ticket <= ticket);
        last.map_or(Ok(()), |copy| self.cuda.gpu.stream.wait(&copy.end).w())
    }

    pub fn unfinished_copy(&mut self) -> Result<Option<u64>> {
        while let Some(oldest) = self.unfinished.front() {
            self.cuda.gpu.bound()?;
            // SAFETY: the event is live.
            match unsafe { result::event::query(oldest.end.cu_event()) } {
                Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => return Ok(Some(oldest.ticket)),
                ended => ended.w()?,
            }
            self.unfinished.pop_front();
        }
        Ok(None)
    }
}

impl Drop for HostBlocks {
    /// Both tiers' memory is freed after this.
    fn drop(&mut self) {
        self.stream.context().record_err(self.stream.synchronize());
    }
}
