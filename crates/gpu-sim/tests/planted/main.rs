//! Each check is shown to fire on a planted bug, and to let the mended twin pass with the right values.

mod boundary;
mod gemm;
mod harness;
mod instructions;
mod launches;
mod memory;
mod races;
mod streams;
mod warps;
