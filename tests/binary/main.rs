//! Tests of the real binary, over HTTP on loopback.

mod errors;
mod generation;
mod harness;
mod hub;
mod operating;
mod smollm;
mod startup;
