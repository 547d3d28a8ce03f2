//! The layer of a vision transformer that has LayerNorms and biases.

use candle_core::Result;
use candle_nn::VarBuilder;
use sconce_ops::{Activation, Gelu};

use super::{KV_LAYER, Stream};
use crate::layers::{LayerNorm, Linear, Step, projections};
use crate::loader::{LinearSpec, Loader, Role};

#[derive(Clone, Copy)]
pub struct BlockConfig {
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    pub eps: f32,
    /// The modules' names.
    pub norms: [&'static str; 2],
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    pub mlp: [&'static str; 2],
}

pub struct Block {
    norms: [LayerNorm; 2],
    qkv: Linear,
    output: Linear,
    mlp: [Linear; 2],
    scale: f32,
}

impl Block {
    pub fn new(config: BlockConfig, vb: &VarBuilder, cx: &Loader) -> anyhow::Result<Self> {
        let BlockConfig { width, inner, heads, eps, norms, qkv, output, mlp } = config;
        let linear = |modules: &[(&str, usize)], inputs| {
            Linear::biased(LinearSpec { role: Role::Tower, ..projections(modules, inputs, vb) }, vb, cx)
        };
        let norm = |module| LayerNorm::new(width, eps, &vb.pp(module), cx);
        Ok(Self {
            norms: [norm(norms[0])?, norm(norms[1])?],
            qkv: linear(&Vec::from_iter(qkv.iter().map(|&module| (module, 3 * width / qkv.len()))), width)?,
            output: linear(&[(output, width)], width)?,
            mlp: [linear(&[(mlp[0], inner)], width)?, linear(&[(mlp[1], width)], inner)?],
            scale: ((width / heads) as f32).powf(-0.5),
        })
    }

    pub fn forward(&self, step: &mut Step, stream: Stream, cos_sin: &Activation) -> Result<Stream> {
        let Self { norms, qkv, output, mlp: [up, down], scale } = self;
        let (mut x, sum) = norms[0].forward(step.backend, stream)?;
        x = qkv.forward(step, x)?;
        x = step.inputs.cache.write(KV_LAYER, &x, None, cos_sin)?;
        x = step.inputs.cache.attend(KV_LAYER, &x, (*scale).into())?;
        let (x, sum) = norms[1].forward(step.backend, (output.forward(step, x)?, sum))?;
        Ok((down.forward(step, up.gemm(step.backend, x.into(), Some(Gelu::Tanh))?)?, sum))
    }
}
