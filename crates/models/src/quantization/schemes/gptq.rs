//! GPTQ's and AWQ's integers, which AutoRound writes too. Their tensors have the same names, and are transposed.

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use sconce_ops::{Format, Quantized};

use super::StoredLinear;
use super::integer::{Integer, Layout, Tensors};
use crate::quantization::{Packing, Setting};

pub fn open<'a>(layer: &StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let Some(qweight) = layer.optional("qweight") else { return Ok(None) };
    let (format, layout, is_reordered) = match layer.setting {
        Some(Setting { format: Format::Int(format), packing: Packing::Awq, .. }) => {
            (format, Layout::Awq, false)
        }
        Some(Setting {
            format: Format::Int(format),
            packing: Packing::Gptq { zeros_less },
            is_reordered,
            ..
        }) => (format, Layout::Gptq(zeros_less), is_reordered),
        _ => bail!("{qweight} is packed as by GPTQ or AWQ, but the quantization_config says neither"),
    };
    let (shape @ (rows, inputs), per_word) = (layer.shape, 32 / format.bits);
    ensure!(
        inputs.is_multiple_of(per_word) && (layout != Layout::Awq || rows.is_multiple_of(per_word)),
        "{qweight} cannot be whole words of a weight of {rows}x{inputs}"
    );
    let words = |leaf: &str, shape: &[usize]| layer.needed(leaf)?.typed(Dtype::I32)?.shaped(shape);
    let (groups, packed) = (
        format.groups(inputs),
        if layout == Layout::Awq { [inputs, rows / per_word] } else { [inputs / per_word, rows] },
    );
    let scales = layer.needed("scales")?.shaped(&[groups, rows])?;
    scales.clone().floats()?;
    // Exporters disagree on what a symmetric weight's `qzeros` hold, so those are passed over.
    let _ = layer.optional("qzeros");
    let tensors = Tensors {
        qweight: words("qweight", &packed)?,
        scales,
        zero_points: (!format.symmetric)
            .then(|| words("qzeros", &[groups, rows.div_ceil(per_word)]))
            .transpose()?,
        group_indices: (is_reordered || layer.optional("g_idx").is_some())
            .then(|| words("g_idx", &[inputs]))
            .transpose()?,
    };
    Ok(Some(Integer::boxed(format, shape, layout, tensors)))
}
