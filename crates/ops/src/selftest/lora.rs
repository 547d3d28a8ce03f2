//! A case for LoRA adapters of several ranks, in one batch with rows that have none.

use candle_core::{Device, Result, Tensor};

use super::{Case, TestLimits, TestRun};
use crate::{LoraPart, LoraShape};

/// For each slot, the rank of each part, or 0.
const RANKS: [[usize; 3]; 3] = [[24, 0, 1], [8, 16, 0], [0, 3, 17]];
const PARTS: [usize; 3] = [264, 37, 3];
const PADDING: usize = 8;

#[derive(Debug)]
pub struct Adapters {
    pub inputs: usize,
    pub rows: &'static [usize],
}

impl Case for Adapters {
    fn name(&self) -> String {
        "LoRA adapters".into()
    }

    fn limits(&self) -> TestLimits {
        TestLimits::for_batches(self.rows)
    }

    fn limit(&self) -> f32 {
        1e-5
    }

    /// Between the two matrices, and the result.
    fn roundings(&self) -> f32 {
        2.0
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let inputs = self.inputs;
        let lora = test.backend.lora(&LoraShape {
            inputs,
            parts: PARTS.into(),
            slots: RANKS.len(),
            max_rank: 24,
        })?;
        for (round, &rows) in self.rows.iter().enumerate() {
            // Each round has them in other slots, over what the last has left.
            for (index, ranks) in RANKS.into_iter().enumerate() {
                let mut parts = Vec::new();
                for (rank, outputs) in ranks.into_iter().zip(PARTS) {
                    let a = test.random(&[rank.max(1), inputs], (inputs as f32).sqrt().recip())?;
                    parts.push(
                        Some(LoraPart { a, b: test.random(&[rank.max(1), outputs], 0.3)? })
                            .filter(|_| rank > 0),
                    );
                }
                lora.load((index + round) % RANKS.len(), &parts)?;
            }
            let adapters =
                Tensor::from_iter((0..rows).map(|_| test.rng.u32(..=RANKS.len() as u32)), &Device::Cpu)?;
            let x = test.random_activations(&[rows, inputs], 1.0)?;
            let y = test.random_activations(&[rows, PARTS.iter().sum::<usize>() + PADDING], 1.0)?;
            test.keep(&lora.add(test.backend, &x, y, &test.on_device(&adapters)?)?)?;
        }
        Ok(())
    }
}
