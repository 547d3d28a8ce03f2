//! Turns a tiny checkpoint into each exporter's quantized layout, with arithmetic that the loader does not share.

use std::path::Path;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use serde_json::{Value, json};

use super::{IntExporter, save_tensors, take_tensors};
use crate::read_json;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exporter {
    Fp8Tensor,
    Fp8Blocks,
    CompressedTensor,
    CompressedChannel,
    CompressedBlocks,
    CompressedNvfp4,
    ModelOptFp8,
    /// With its settings in `hf_quant_config.json`.
    ModelOptNvfp4,
    /// FP8 attention, and weight-only NVFP4 for the MLPs and the head.
    ModelOptMixed,
    /// Weight-only FP8, by tensor for attention and in blocks for the MLPs. Only `hf_quant_config.json` lists them.
    ModelOptWeightOnly,
    Int(IntExporter),
}

use Exporter::*;

impl Exporter {
    pub const FLOATS: [Self; 10] = [
        Fp8Tensor,
        Fp8Blocks,
        CompressedTensor,
        CompressedChannel,
        CompressedBlocks,
        CompressedNvfp4,
        ModelOptFp8,
        ModelOptNvfp4,
        ModelOptMixed,
        ModelOptWeightOnly,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        Self::FLOATS.into_iter().chain(IntExporter::ALL.map(Int))
    }

    fn settings(self, layers: Value) -> Value {
        let compressed = |weights: Value| {
            let group = json!({ "targets": ["Linear"], "weights": weights, "input_activations": { "dynamic": true } });
            json!({ "quant_method": "compressed-tensors", "config_groups": { "group_0": group }, "ignore": ["lm_head"] })
        };
        let fp8 = |strategy: &str| json!({ "type": "float", "num_bits": 8, "strategy": strategy, "block_structure": [128, 128] });
        match self {
            Int(exporter) => exporter.settings(),
            Fp8Tensor => json!({ "quant_method": "fp8", "activation_scheme": "static" }),
            Fp8Blocks => json!({ "quant_method": "fp8", "weight_block_size": [128, 128] }),
            CompressedTensor => compressed(fp8("tensor")),
            CompressedChannel => compressed(fp8("channel")),
            CompressedBlocks => compressed(fp8("block")),
            CompressedNvfp4 => compressed(
                json!({ "type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16 }),
            ),
            ModelOptFp8 => json!({ "quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"] }),
            ModelOptNvfp4 => json!({ "quant_algo": "NVFP4", "exclude_modules": ["lm_head"] }),
            ModelOptWeightOnly => json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": layers }),
            ModelOptMixed => json!({
                "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers,
                "kv_cache_scheme": { "type": "float", "num_bits": 8 },
            }),
        }
    }
}

/// Rewrites `folder`, and writes to `twin` the same model with the quantized weights in F32.
pub fn quantize(folder: &Path, twin: &Path, exporter: Exporter) -> Result<()> {
    let (mut quantized, mut layers) = (take_tensors(folder)?, json!({}));
    let mut wide = quantized.clone();
    for (name, weight) in &mut wide {
        let module = name.trim_end_matches(".weight");
        let in_mlp = module.contains("mlp") || module == "lm_head";
        if !(module.ends_with("_proj") || (module == "lm_head" && exporter == ModelOptMixed)) {
            continue;
        }
        quantized.remove(name);
        let fp4 =
            matches!(exporter, CompressedNvfp4 | ModelOptNvfp4) || (exporter == ModelOptMixed && in_mlp);
        let (algorithm, layout) = match exporter {
            ModelOptWeightOnly if in_mlp => ("FP8_PB_WO", exporter),
            ModelOptWeightOnly => ("W8A16_FP8", ModelOptFp8),
            _ => (if fp4 { "W4A16_NVFP4" } else { "FP8" }, exporter),
        };
        let (stored, upcast) = match (exporter, weight.to_dtype(DType::F32)?) {
            (Int(exporter), weight) => exporter.export(module, &weight),
            (_, weight) => (if fp4 { nvfp4 } else { fp8 })(&weight, layout),
        }?;
        for (leaf, tensor) in stored {
            quantized.entry(format!("{module}.{leaf}")).or_insert(tensor);
        }
        layers[module] = json!({ "quant_algo": algorithm });
        for leaf in ["k", "v"] {
            if exporter == ModelOptMixed && module.ends_with(&format!(".{leaf}_proj")) {
                quantized.insert(format!("{module}.{leaf}_scale"), Tensor::new(1f32, &Device::Cpu)?);
            }
        }
        *weight = upcast;
    }
    save_tensors(folder, &quantized)?;
    if exporter == Int(IntExporter::W8A8) {
        let bytes = std::fs::read(folder.join("model.safetensors"))?;
        let signed = regex::bytes::Regex::new(r#""dtype":"U8""#)?.replace_all(&bytes, br#""dtype":"I8""#);
        std::fs::write(folder.join("model.safetensors"), signed)?;
    }
    save_tensors(twin, &wide)?;
    for name in ["config.json", "tokenizer.json"] {
        std::fs::copy(folder.join(name), twin.join(name))?;
    }
    let (mut config, settings) = (read_json(&folder.join("config.json"))?, exporter.settings(layers));
    if matches!(exporter, ModelOptNvfp4 | ModelOptWeightOnly) {
        std::fs::write(folder.join("hf_quant_config.json"), json!({ "quantization": settings }).to_string())?;
    }
    let inline = match exporter {
        ModelOptNvfp4 => return Ok(()),
        ModelOptWeightOnly => json!({ "quant_method": "modelopt", "quant_algo": "MIXED_PRECISION" }),
        _ => settings,
    };
    config.insert("quantization_config".into(), inline);
    Ok(std::fs::write(folder.join("config.json"), Value::Object(config).to_string())?)
}

/// The module's tensors by their last names, and the weight that they stand for.
pub(super) type Exported = (Vec<(&'static str, Tensor)>, Tensor);

fn fp8(weight: &Tensor, exporter: Exporter) -> Result<Exported> {
    let (rows, inputs) = weight.dims2()?;
    let (leaf, [height, width], shape) = match exporter {
        Fp8Blocks => ("weight_scale_inv", [128, 128], vec![rows.div_ceil(128), inputs.div_ceil(128)]),
        CompressedBlocks => ("weight_scale", [128, 128], vec![rows.div_ceil(128), inputs.div_ceil(128)]),
        ModelOptWeightOnly => {
            ("weight_scale", [128, 128], vec![rows.div_ceil(128), 1, inputs.div_ceil(128), 1])
        }
        CompressedChannel => ("weight_scale", [1, inputs], vec![rows, 1]),
        CompressedTensor => ("weight_scale", [rows, inputs], vec![1]),
        _ => ("weight_scale", [rows, inputs], vec![]),
    };
    // Any scales will do that differ from place to place, and do not overflow.
    let min = weight.abs()?.max_all()?.to_scalar::<f32>()? / 400.0;
    let scales: Vec<f32> =
        (0..shape.iter().product()).map(|index: usize| min * (1 + index % 5) as f32).collect();
    let spread = (0..rows * inputs)
        .map(|index| scales[index / inputs / height * inputs.div_ceil(width) + index % inputs / width]);
    let spread = Tensor::from_iter(spread, &Device::Cpu)?.reshape((rows, inputs))?;
    let qweight = (weight / &spread)?.to_dtype(DType::F8E4M3)?;
    let upcast = (qweight.to_dtype(DType::F32)? * spread)?;
    let mut stored =
        vec![("weight", qweight), (leaf, Tensor::from_vec(scales, shape.as_slice(), &Device::Cpu)?)];
    stored.extend(shape.is_empty().then_some(("input_scale", Tensor::new(0.02f32, &Device::Cpu)?)));
    Ok((stored, upcast))
}

fn nvfp4(weight: &Tensor, exporter: Exporter) -> Result<Exported> {
    const SIZES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let (rows, inputs) = weight.dims2()?;
    let global = 6.0 * 400.0 / weight.abs()?.max_all()?.to_scalar::<f32>()?;
    let groups = (weight.reshape((rows, (), 16))? * f64::from(global))?;
    let group_scales = (groups.abs()?.max_keepdim(D::Minus1)? / 6.0)?.to_dtype(DType::F8E4M3)?;
    let factors = group_scales.to_dtype(DType::F32)?;
    let scaled = groups.broadcast_div(&factors)?.flatten_all()?.to_vec1::<f32>()?;
    let code =
        |x: &f32| SIZES.iter().rposition(|&size| size <= x.abs()).unwrap_or(0) as u8 + 8 * u8::from(*x < 0.0);
    let qweight: Vec<u8> = scaled.iter().map(code).collect();
    let values = qweight.iter().map(|&code| SIZES[usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 });
    let upcast = Tensor::from_iter(values, &Device::Cpu)?.reshape(groups.shape())?.broadcast_mul(&factors)?;
    let packed = Tensor::from_iter(qweight.chunks(2).map(|pair| pair[0] + 16 * pair[1]), &Device::Cpu)?
        .reshape((rows, ()))?;
    let mut stored = match exporter {
        CompressedNvfp4 => vec![
            ("weight_packed", packed),
            ("weight_global_scale", Tensor::new(&[global], &Device::Cpu)?),
            ("input_global_scale", Tensor::new(&[100f32], &Device::Cpu)?),
        ],
        _ => vec![
            ("weight", packed),
            ("weight_scale_2", Tensor::new(1.0 / global, &Device::Cpu)?),
            ("input_scale", Tensor::new(0.01f32, &Device::Cpu)?),
        ],
    };
    stored.push(("weight_scale", group_scales.squeeze(2)?));
    Ok((stored, (upcast.reshape((rows, inputs))? / f64::from(global))?))
}
