//! A case for the operations that take each row by itself.

use candle_core::{Device, Result, Tensor};

use super::{Case, Room, Trial};
use crate::{Activation, Norm, Rope};

#[derive(Clone, Copy, Debug)]
pub struct Rowwise {
    pub rows: usize,
    pub width: usize,
}

impl Case for Rowwise {
    fn name(&self) -> String {
        "norms, activations and rotations".into()
    }

    fn room(&self) -> Room {
        Room { rows: self.rows, ..Room::LEAST }
    }

    fn limit(&self) -> f32 {
        2e-6
    }

    fn run(&self, trial: &mut Trial) -> Result<()> {
        let (backend, shape) = (trial.backend, [self.rows, self.width]);
        let (x, residual) = (trial.random_activations(&shape, 1.0)?, trial.random_activations(&shape, 1.0)?);
        let norm = Norm { weight: &trial.random_vector(self.width)?, eps: 0.01 };
        for residual in [Some(&residual), None] {
            let (normed, sum) = backend.add_norm(&x, residual, norm)?;
            trial.keep(&normed)?;
            trial.keep(&sum)?;
        }
        for (activation, spread) in
            [(Activation::Silu, 4.0), (Activation::Silu, 200.0), (Activation::GeluTanh, 4.0)]
        {
            let gate_up = trial.random_activations(&shape, spread)?;
            trial.keep(&*backend.gated_activation(&gate_up, activation)?)?;
        }
        let projected = trial.random_activations(&[self.rows, 2 * self.width + 8], 4.0)?;
        trial.keep(&*backend.gate_heads(&x, &projected, self.width / 2)?)?;
        let frequencies = trial.random(&[self.width / 2], 1.0)?.to_vec1()?;
        let rope = Rope { frequencies, axes: (0..3).cycle().take(self.width / 2).collect(), magnitude: 1.2 };
        let positions = Tensor::arange_step(0, 900 * self.rows as u32, 300, &Device::Cpu)?;
        let positions = trial.on_device(&positions.reshape(((), 3))?)?;
        trial.keep(&*backend.rotations(&rope, &positions)?)?;
        trial.keep(&*backend.join(&x, &residual)?)?;
        let backwards = Tensor::from_iter((0..self.rows as u32).rev(), backend.device())?;
        trial.keep(&*backend.select(&x, &backwards)?)
    }
}
