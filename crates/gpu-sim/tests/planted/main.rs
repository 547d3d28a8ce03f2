//! Each check is shown to fire on a planted bug, and to let the mended twin pass with the right values.

mod blas;
mod blas_lt;
mod boundary;
mod census;
mod collectives;
mod gemm;
mod harness;
mod hopper;
mod instructions;
mod launches;
mod mapped;
mod memory;
mod narrow;
mod races;
mod scaled_gemm;
mod streams;
mod warps;
