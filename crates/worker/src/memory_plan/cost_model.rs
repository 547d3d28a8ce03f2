//! What drafts cost on a device, by arithmetic alone. The figures err towards drafting less.

use sconce_engine::Costs;
use sconce_models::WeightTraffic;

/// Whatever the weights' format, a CPU multiplies by about this many rows in the time that it takes to read them.
const CPU_FREE_ROWS: f64 = 3.5;
/// The operations that a GPU does in the time of reading a byte: an RTX 5090's. Larger cards do more.
const GPU_OPERATIONS_PER_BYTE: f64 = 120.0;
/// What a step takes however small its model, as the bytes that would be read in that time.
const CPU_IDLE_BYTES: f64 = 8e6;
const GPU_IDLE_BYTES: f64 = 8e8;
/// The share of that which a pass of the drafter takes.
const PASS_IDLE_SHARE: f64 = 0.125;

/// Times, as the bytes that would be read in them.
pub struct CostModel {
    /// For one row.
    arithmetic: f64,
    /// For an empty step.
    idle: f64,
}

impl CostModel {
    pub fn of_cpu(traffic: WeightTraffic) -> Self {
        Self { arithmetic: traffic.bytes / CPU_FREE_ROWS, idle: CPU_IDLE_BYTES }
    }

    pub fn of_gpu(traffic: WeightTraffic) -> Self {
        Self { arithmetic: 2.0 * traffic.elements / GPU_OPERATIONS_PER_BYTE, idle: GPU_IDLE_BYTES }
    }

    pub fn costs(self, traffic: WeightTraffic, state_bytes: usize) -> Costs {
        let Self { arithmetic, idle } = self;
        let pass = if traffic.draft_bytes > 0.0 { traffic.draft_bytes + PASS_IDLE_SHARE * idle } else { 0.0 };
        // At worst, a row shares none of its experts.
        let [arithmetic, row, pass] = [arithmetic, state_bytes as f64 + traffic.expert_bytes, pass]
            .map(|bytes| (bytes / (traffic.bytes + idle)) as f32);
        Costs { arithmetic, row, pass }
    }
}
