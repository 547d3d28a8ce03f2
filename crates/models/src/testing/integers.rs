//! Each integer exporter's layout, written from the formats' descriptions with no code of the loader's.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::quantized::Exported;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntExporter {
    Awq,
    /// Version 1 with zero points, and the biases of zero that it adds.
    Gptq,
    /// Version 2 of 8 bits, with zero points.
    GptqV2,
    /// Symmetric, in activation order.
    GptqReordered,
    GptqByRows,
    /// With negative scales, and down projections of 8 bits.
    AutoRound,
    /// With zero points, in activation order.
    W4A16,
    W8A16,
    W8A8,
}

use IntExporter::*;

impl IntExporter {
    pub const ALL: [Self; 9] = [Awq, Gptq, GptqV2, GptqReordered, GptqByRows, AutoRound, W4A16, W8A16, W8A8];

    /// Bits, the size of a group, and whether it is symmetric.
    fn format(self, module: &str) -> (usize, Option<usize>, bool) {
        match self {
            Awq | W4A16 => (4, Some(32), false),
            Gptq => (4, Some(64), false),
            GptqV2 => (8, Some(32), false),
            GptqReordered => (4, Some(32), true),
            GptqByRows => (4, None, true),
            AutoRound if module.ends_with("down_proj") => (8, Some(64), true),
            AutoRound => (4, Some(128), true),
            W8A16 => (8, Some(128), true),
            W8A8 => (8, None, false),
        }
    }

    pub(super) fn settings(self) -> Value {
        let (bits, group, symmetric) = self.format("");
        let group_size = group.map_or(-1, |size| size as i64);
        let weights = json!({
            "type": "int", "num_bits": bits, "symmetric": symmetric, "group_size": group,
            "strategy": if group.is_some() { "group" } else { "channel" }, "actorder": (self == W4A16).then_some("group"),
        });
        match self {
            Awq => {
                json!({ "quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": true, "version": "GEMM" })
            }
            Gptq | GptqV2 | GptqReordered | GptqByRows => json!({
                "quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": symmetric, "desc_act": self == GptqReordered,
                "checkpoint_format": (self == GptqV2).then_some("gptq_v2"),
            }),
            AutoRound => json!({
                "quant_method": "auto-round", "bits": bits, "group_size": group_size, "sym": true, "data_type": "int",
                "packing_format": "auto_round:auto_gptq", "block_name_to_quantize": "model.layers,mtp.layers",
                "extra_config": { ".*down_proj": { "bits": 8, "group_size": 64 } },
            }),
            W4A16 | W8A16 | W8A8 => json!({
                "quant_method": "compressed-tensors", "ignore": ["lm_head"],
                "format": if self == W8A8 { "int-quantized" } else { "pack-quantized" },
                "config_groups": { "group_0": {
                    "targets": ["Linear"], "weights": weights, "input_activations": (self == W8A8).then_some(json!({ "num_bits": 8 })),
                } },
            }),
        }
    }

    /// Signed bytes are given as U8, since candle has no I8.
    pub(super) fn export(self, module: &str, weight: &Tensor) -> Result<Exported> {
        let ((rows, inputs), (bits, group, symmetric)) = (weight.dims2()?, self.format(module));
        let (size, levels) = (group.unwrap_or(inputs), 1u32 << bits);
        let (groups, mut group_of) =
            (inputs.div_ceil(size), Vec::from_iter((0..inputs).map(|input| input / size)));
        if matches!(self, GptqReordered | W4A16) {
            // Projections of one input have one order, which differs from expert to expert.
            let owner = module.rsplit_once('.').map_or(module, |(owner, _)| owner);
            fastrand::Rng::with_seed(owner.bytes().map(u64::from).sum()).shuffle(&mut group_of);
        }
        // Any scales will do that differ from place to place, and that 16 bits hold.
        let least = weight.abs()?.max_all()?.to_scalar::<f32>()? * 2.0 / levels as f32;
        let scale = |row: usize, group: usize| {
            let sign = if self == AutoRound && (row + group).is_multiple_of(2) { -1.0 } else { 1.0 };
            half::f16::from_f32(sign * least * (1.0 + ((3 * row + group) % 7) as f32 / 9.0)).to_f32()
        };
        let zero = |row: usize, group: usize| match symmetric {
            true => levels / 2,
            // The ends of the range too, which version 1 wraps.
            false if row < 2 => row as u32 * (levels - 1),
            false => levels / 2 - 2 + (row + 2 * group) as u32 % 5,
        };
        let weight = weight.to_vec2::<f32>()?;
        let code = |row: usize, input: usize| {
            let steps = weight[row][input] / scale(row, group_of[input]) + zero(row, group_of[input]) as f32;
            steps.round().clamp(0.0, (levels - 1) as f32) as u32
        };
        let upcast = table((rows, inputs), |row, input| {
            (code(row, input) as f32 - zero(row, group_of[input]) as f32) * scale(row, group_of[input])
        })?;

        let each = 32 / bits;
        let pack = |word: usize, field: &dyn Fn(usize) -> u32| {
            let at = |index: usize| {
                word * each + if self == Awq { [0, 2, 4, 6, 1, 3, 5, 7][index] } else { index }
            };
            (0..each).fold(0, |packed, index| packed | (field(at(index)) % levels) << (bits * index)) as i32
        };
        let scales =
            table((rows, groups), scale)?.to_dtype(if self == W8A8 { DType::F32 } else { DType::F16 })?;
        let along_inputs = || table((rows, inputs / each), |row, word| pack(word, &|input| code(row, input)));
        let zeros = |less: u32| {
            table((rows / each, groups), |word, group| pack(word, &|row| zero(row, group) + levels - less))
        };
        let indices = Tensor::from_iter(group_of.iter().map(|&group| group as i32), &Device::Cpu)?;
        let stored = match self {
            Awq => vec![
                ("qweight", table((inputs, rows / each), |input, word| pack(word, &|row| code(row, input)))?),
                ("qzeros", zeros(0)?.t()?),
                ("scales", scales.t()?),
            ],
            Gptq | GptqV2 | GptqReordered | GptqByRows | AutoRound => {
                let mut stored = vec![
                    ("qweight", along_inputs()?.t()?),
                    ("qzeros", zeros((self != GptqV2).into())?.t()?),
                    ("scales", scales.t()?),
                ];
                stored.extend((self != AutoRound).then_some(("g_idx", indices)));
                stored.extend(
                    (self == Gptq).then_some(("bias", Tensor::zeros(rows, DType::F16, &Device::Cpu)?)),
                );
                stored
            }
            W4A16 => vec![
                ("weight_packed", along_inputs()?),
                ("weight_scale", scales),
                ("weight_zero_point", zeros(0)?),
                ("weight_g_idx", indices),
            ],
            W8A16 => vec![("weight_packed", along_inputs()?), ("weight_scale", scales)],
            W8A8 => vec![
                ("weight", table((rows, inputs), |row, input| (code(row, input) as i32 - 128) as u8)?),
                ("weight_scale", scales),
                ("weight_zero_point", table((rows, 1), |row, _| (zero(row, 0) as i32 - 128) as u8)?),
            ],
        };
        Ok((stored, upcast))
    }
}

fn table<T: candle_core::WithDType>(
    (rows, columns): (usize, usize),
    number: impl Fn(usize, usize) -> T,
) -> Result<Tensor> {
    let numbers = (0..rows * columns).map(|index| number(index / columns, index % columns));
    Ok(Tensor::from_vec(numbers.collect(), (rows, columns), &Device::Cpu)?)
}
