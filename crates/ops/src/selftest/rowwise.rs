//! A case for the operations that take each row by itself.

use candle_core::{Device, Result, Tensor};

use super::{Case, TestLimits, TestRun};
use crate::{ActFn, LogitIds, Norm, PerLayerInputs, Pointwise, Rope};

#[derive(Clone, Copy, Debug)]
pub struct Rowwise {
    pub rows: usize,
    pub width: usize,
}

impl Case for Rowwise {
    fn name(&self) -> String {
        "norms, activations and rotations".into()
    }

    fn limits(&self) -> TestLimits {
        TestLimits { rows: self.rows, vocabulary: 2100, ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        2e-6
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let (backend, shape) = (test.backend, [self.rows, self.width]);
        let (x, residual) = (test.random_activations(&shape, 1.0)?, test.random_activations(&shape, 1.0)?);
        let norm = Norm { weight: &test.random_vector(self.width)?, eps: 0.01 };
        for residual in [Some(&residual), None] {
            let (normed, sum) = backend.add_norm(&x, residual, norm)?;
            test.keep(&normed)?;
            test.keep(&sum)?;
        }
        for (activation, spread) in [(ActFn::Silu, 4.0), (ActFn::Silu, 200.0), (ActFn::GeluTanh, 4.0)] {
            let gate_up = test.random_activations(&shape, spread)?;
            test.keep(&backend.gated_activation(&gate_up, activation)?)?;
        }
        let projected = test.random_activations(&[self.rows, 2 * self.width + 8], 4.0)?;
        test.keep(&backend.gate_heads(&x, &projected, self.width / 2)?)?;
        let frequencies = test.random(&[self.width / 2], 1.0)?.to_vec1()?;
        let rope = Rope { frequencies, axes: (0..3).cycle().take(self.width / 2).collect(), magnitude: 1.2 };
        let positions = Tensor::arange_step(0, 900 * self.rows as u32, 300, &Device::Cpu)?;
        let positions = test.on_device(&positions.reshape(((), 3))?)?;
        test.keep(&backend.cos_sin(&rope, &positions)?)?;
        test.keep(&backend.concat(&x, &projected)?)?;
        test.keep(&backend.pointwise(&x, Pointwise { scale: 0.7, ..Pointwise::adding(&residual) })?)?;
        test.keep(&backend.pointwise(&x, Pointwise { min: -0.25, max: 0.5, ..Pointwise::IDENTITY })?)?;
        let embedded = test.random_activations(&[self.rows, projected.width()], 1.0)?;
        let inputs = PerLayerInputs { embedded: &embedded, projected: &projected, norm, layer: 1 };
        test.keep(&backend.gate_per_layer_inputs(&x, inputs)?)?;
        let logits = test.random(&[self.rows, 1027], 40.0).and_then(|logits| test.on_device(&logits))?;
        let (few, table) = (logits.narrow(0, 0, self.rows.min(3))?.into(), (0..1027).map(|id| 2000 - id));
        for ids in
            [LogitIds::Range(700..1725), LogitIds::Table(Tensor::from_iter::<u32>(table, backend.device())?)]
        {
            test.keep(&backend.spread_logits(&backend.best_logits(&few, &ids)?, 2001)?)?;
        }
        test.keep(&backend.softcap(logits.into(), 3.0)?)?;
        let backwards = Tensor::from_iter((0..self.rows as u32).rev(), backend.device())?;
        test.keep(&backend.select(&x, &backwards)?)
    }
}
