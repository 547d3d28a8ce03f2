//! Small heads that run on the host: a classifier over hidden states, and sentence-transformers' `Dense` modules.

use anyhow::{Result, bail};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use serde::Deserialize;

use crate::checkpoint::{Checkpoint, read_json};
use crate::config::{self, Config};

/// The number of partial sums in a dot product, which lets the compiler vectorize it.
const LANES: usize = 16;

/// A linear layer in F32. A row's result does not depend on other rows.
pub struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
    has_tanh: bool,
}

impl Dense {
    pub(crate) fn new(shape: (usize, usize), biased: bool, has_tanh: bool, vb: &VarBuilder) -> Result<Self> {
        let bias = biased.then(|| vb.get(shape.0, "bias")).transpose()?;
        Ok(Self { weight: vb.get(shape, "weight")?, bias, has_tanh })
    }

    /// The module in this folder of the checkpoint, for vectors of `inputs`.
    pub fn of_module(checkpoint: &Checkpoint, folder: &str, inputs: usize) -> Result<Self> {
        #[derive(Deserialize)]
        struct DenseConfig {
            out_features: usize,
            bias: Option<bool>,
            activation_function: Option<String>,
        }

        let config: DenseConfig =
            config::parse(&read_json(&checkpoint.required(&format!("{folder}/config.json"))?)?)?;
        let has_tanh = match config.activation_function.as_deref().and_then(|name| name.rsplit('.').next()) {
            None | Some("Tanh") => true,
            Some("Identity") => false,
            Some(other) => bail!("sconce does not support the activation {other}"),
        };
        let tensors = candle_core::safetensors::load(
            checkpoint.required(&format!("{folder}/model.safetensors"))?,
            &Device::Cpu,
        )?;
        let vb = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        Self::new((config.out_features, inputs), config.bias != Some(false), has_tanh, &vb.pp("linear"))
    }

    pub fn outputs(&self) -> usize {
        self.weight.dims()[0]
    }

    /// `rows` and the result are in row-major order.
    pub fn forward(&self, rows: &[f32]) -> candle_core::Result<Vec<f32>> {
        let (inputs, (storage, _)) = (self.weight.dim(1)?, self.weight.storage_and_layout());
        let candle_core::Storage::Cpu(storage) = &*storage else {
            candle_core::bail!("a head must be on the host")
        };
        let bias = self.bias.as_ref().map_or(Ok(vec![0.0; self.outputs()]), Tensor::to_vec1)?;
        let weights = storage.as_slice::<f32>()?.chunks_exact(inputs).zip(bias);
        let output = |row: &[f32], (weights, bias): (&[f32], f32)| {
            let mut sums = [0.0; LANES];
            for (row, weights) in row.chunks(LANES).zip(weights.chunks(LANES)) {
                sums.iter_mut()
                    .zip(row.iter().zip(weights))
                    .for_each(|(sum, (x, weight))| *sum += x * weight);
            }
            let sum = bias + sums.iter().sum::<f32>();
            if self.has_tanh { sum.tanh() } else { sum }
        };
        Ok(rows
            .chunks_exact(inputs)
            .flat_map(|row| weights.clone().map(move |weights| output(row, weights)))
            .collect())
    }
}

/// The name of each of a classifier's outputs.
pub fn labels(config: &Config) -> Vec<String> {
    let named = config.get("id2label").and_then(|labels| labels.as_object());
    let count =
        config.get("num_labels").and_then(|count| count.as_u64()).map(|count| count.min(1 << 20) as usize);
    let label = |id: usize| {
        named
            .and_then(|named| named.get(&id.to_string())?.as_str())
            .map_or(format!("LABEL_{id}"), String::from)
    };
    (0..count.or(named.map(|named| named.len())).unwrap_or(2).max(1)).map(label).collect()
}
