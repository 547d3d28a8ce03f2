//! Tests of the real binary, over HTTP on loopback.

mod adapters;
mod agents;
mod checkpoints;
mod control;
mod deployments;
mod dialects;
mod doctor;
mod drafts;
mod errors;
mod everyday;
mod flags;
mod generation;
#[cfg(feature = "cuda")]
mod gpu;
mod harness;
mod histories;
mod hub;
mod hybrid;
mod images;
mod isolation;
mod network;
mod offload;
mod operating;
mod overload;
mod parallel;
mod pooling;
mod quantized;
mod replicas;
mod scoring;
#[cfg(feature = "cuda")]
mod simulated;
mod smollm;
mod soak;
mod startup;
mod structured;
mod tokens;
mod tools;
mod videos;
