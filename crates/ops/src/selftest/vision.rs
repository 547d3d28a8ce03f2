//! A case for what only a vision tower has.

use candle_core::{Device, Result, Tensor};

use super::{Case, TestLimits, TestRun};
use crate::{Gelu, Norm};

#[derive(Clone, Copy, Debug)]
pub struct Vision {
    pub grid: (usize, usize),
    pub width: usize,
}

impl Case for Vision {
    fn name(&self) -> String {
        "the vision tower's norm, GELU and positions".into()
    }

    fn limits(&self) -> TestLimits {
        TestLimits { rows: self.grid.0 * self.grid.1, ..TestLimits::MIN }
    }

    fn limit(&self) -> f32 {
        2e-6
    }

    fn run(&self, test: &mut TestRun) -> Result<()> {
        let (backend, shape) = (test.backend, [self.limits().rows, self.width]);
        let on_host = |x: Tensor| x.to_dtype(backend.precision().dtype());
        let x = test.random(&shape, 1.0)?;
        let mut x = backend.upload(&on_host(test.rounded(&(x + 0.7)?)?)?)?;
        let other = on_host(test.random(&[3, self.width], 1.0)?)?;
        backend.overwrite(&mut x, shape[0] - 2, &other.narrow(0, 1, 2)?)?;
        test.keep(&backend.download(&x.narrow(1..shape[0])?)?.into())?;

        let (residual, bias) = (test.random_activations(&shape, 1.0)?, test.random_vector(self.width)?);
        let norm = Norm { weight: &test.random_vector(self.width)?, eps: 0.01 };
        let (normed, sum) = backend.add_layer_norm(&x, &residual, norm, &bias)?;
        test.keep(&normed)?;
        test.keep(&sum)?;
        for (form, spread) in [(Gelu::Tanh, 4.0), (Gelu::Tanh, 200.0), (Gelu::Erf, 4.0), (Gelu::Erf, 200.0)] {
            let x = test.random_activations(&shape, spread)?;
            test.keep(&backend.gelu(x, form)?)?;
        }

        let across = self.grid.1 as u32;
        let positions = (0..shape[0] as u32).flat_map(|row| [9, row / across, row % across]);
        let positions = test.on_device(&Tensor::from_iter(positions, &Device::Cpu)?.reshape(((), 3))?)?;
        let table = test.random(&[5, 5, self.width], 1.0)?;
        test.keep(&backend.interpolate(&test.on_device(&table)?, self.grid, &positions)?)
    }
}
