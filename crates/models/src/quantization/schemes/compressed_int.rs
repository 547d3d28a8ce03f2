//! compressed-tensors' integers: `pack-quantized` in words, and `int-quantized` in bytes.

use anyhow::{Result, bail, ensure};
use safetensors::Dtype;
use sconce_ops::{Format, IntFormat, Quantized};

use super::StoredLinear;
use super::integer::{Integer, Layout, Tensors};
use crate::checkpoint::Entry;
use crate::quantization::Setting;

/// The activations of W8A8 stay as they are, which is more exact.
pub fn open<'a>(layer: &StoredLinear<'a, '_>) -> Result<Option<Box<dyn Quantized + 'a>>> {
    let stored = |leaf, dtype| layer.optional(leaf).filter(|weight| weight.dtype() == dtype);
    let (qweight, layout) = match (stored("weight_packed", Dtype::I32), stored("weight", Dtype::I8)) {
        (Some(qweight), _) => (qweight, Layout::Packed),
        (None, Some(qweight)) => (qweight, Layout::Signed),
        (None, None) => return Ok(None),
    };
    let Some(Setting { format: Format::Int(format), is_reordered, .. }) = layer.setting else {
        bail!("{qweight} has integers, but the quantization_config has none");
    };
    let format = if layout == Layout::Signed { IntFormat { bits: 8, ..format } } else { format };
    let (shape @ (rows, inputs), per_element) = (layer.shape, qweight.dtype().bitsize() / format.bits);
    ensure!(
        inputs.is_multiple_of(per_element),
        "{qweight} cannot be whole words of a weight of {rows}x{inputs}"
    );
    let groups = format.groups(inputs);
    // Without groups, a scale or a zero point is stored for each row or once for the tensor.
    let for_each_group = |entry: Entry<'a>| match format.group_size {
        None if entry.len() == 1 || entry.shape() == [rows] => Ok(entry),
        _ => entry.shaped(&[rows, groups]),
    };
    let scales = for_each_group(layer.needed("weight_scale")?)?;
    scales.clone().floats()?;
    let zero_points = || match layer.needed("weight_zero_point")? {
        entry if entry.dtype() == Dtype::I8 => for_each_group(entry),
        entry => entry.typed(Dtype::I32)?.shaped(&[rows.div_ceil(32 / format.bits), groups]),
    };
    let group_indices = || layer.needed("weight_g_idx")?.typed(Dtype::I32)?.shaped(&[inputs]);
    let tensors = Tensors {
        qweight: qweight.shaped(&[rows, inputs / per_element])?,
        scales,
        zero_points: (!format.symmetric).then(zero_points).transpose()?,
        group_indices: (is_reordered || layer.optional("weight_g_idx").is_some())
            .then(group_indices)
            .transpose()?,
    };
    Ok(Some(Integer::boxed(format, shape, layout, tensors)))
}
