//! Launches that are recorded once, and replayed with one call.

use candle_core::cuda::WrapErr;
use candle_core::cuda::cudarc::driver::CudaGraph;
use candle_core::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use candle_core::{Error, Result};

use super::Gpu;

pub struct Graph(CudaGraph);

// SAFETY: a graph may be used from any thread, as long as it is one at a time, and this type is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// `work` is not run, and may not allocate, copy from the host or wait.
    pub fn record<T>(gpu: &Gpu, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        let result = work();
        // The flags have no name for none, and this one does nothing to a graph without allocations.
        let graph =
            gpu.stream.end_capture(CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH);
        let (result, graph) =
            (result?, graph.w()?.ok_or_else(|| Error::msg("the driver recorded no graph"))?);
        graph.upload().w()?;
        Ok((Self(graph), result))
    }

    pub fn replay(&self) -> Result<()> {
        self.0.launch().w()
    }
}
