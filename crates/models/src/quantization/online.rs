//! FP8 from a wider weight as it is read, with a scale for each row.

use std::io;
use std::ops::Range;
use std::sync::OnceLock;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use sconce_ops::{FP8_MAX, Format, Precision, Quantized, RowSource, fp8_code};

pub struct Online<'a> {
    source: Box<dyn RowSource + 'a>,
    /// Found as each row is read, so that the weight is read once.
    scales: Vec<OnceLock<f32>>,
}

impl<'a> Online<'a> {
    pub fn new(source: Box<dyn RowSource + 'a>) -> Self {
        Self { scales: vec![OnceLock::new(); source.shape().0], source }
    }
}

impl Quantized for Online<'_> {
    fn format(&self) -> Format {
        Format::Fp8Rows
    }

    fn shape(&self) -> (usize, usize) {
        self.source.shape()
    }

    fn read_qweight(&self, rows: Range<usize>, bytes: &mut [u8]) -> io::Result<()> {
        let inputs = self.shape().1;
        let (mut stored, mut wide) = (vec![0u16; inputs], vec![0f32; inputs]);
        for (row, qweight) in rows.zip(bytes.chunks_exact_mut(inputs)) {
            let precision = self.source.precision();
            let bytes = if precision == Precision::F32 {
                bytemuck::cast_slice_mut(&mut wide)
            } else {
                bytemuck::cast_slice_mut(&mut stored)
            };
            self.source.read(row..row + 1, bytes)?;
            match precision {
                Precision::Bf16 => bytemuck::cast_slice::<_, bf16>(&stored).convert_to_f32_slice(&mut wide),
                Precision::F16 => bytemuck::cast_slice::<_, f16>(&stored).convert_to_f32_slice(&mut wide),
                _ => {}
            }
            // Comparing bits as integers vectorizes, and lets a NaN spoil its row where a float maximum would skip it.
            let max = f32::from_bits(wide.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
            let scale = *self.scales[row].get_or_init(|| if max == 0.0 { 1.0 } else { max / FP8_MAX });
            qweight.iter_mut().zip(&wide).for_each(|(code, x)| *code = fp8_code(x / scale));
        }
        Ok(())
    }

    fn read_group_scales(&self, _rows: Range<usize>, _bytes: &mut [u8]) -> io::Result<()> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn scales(&self) -> io::Result<Vec<f32>> {
        let mut qweight = vec![0; self.shape().1];
        for row in (0..self.scales.len()).filter(|&row| self.scales[row].get().is_none()) {
            self.read_qweight(row..row + 1, &mut qweight)?;
        }
        Ok(self.scales.iter().filter_map(OnceLock::get).copied().collect())
    }

    fn activation_scale(&self) -> io::Result<Option<f32>> {
        Ok(Some(1.0))
    }
}
