//! Functions that candle and cudarc link to but that sconce never calls. sconce refuses a library without them.

macro_rules! unmodelled {
    ($($name:ident)*) => {$(
        // SAFETY: in a process that loads the simulator, nothing else defines NVIDIA's names.
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> ! {
            super::abort(format_args!("{} is not modelled", stringify!($name)))
        }
    )*};
}

unmodelled! {
    cuCtxDestroy_v2 cuMemcpyPeerAsync cuModuleLoad
    cublasDgemmStridedBatched cublasGemmStridedBatchedEx cublasSgemmStridedBatched
}
