//! The scales and zero points of a packed weight. Each channel has its own, so that its parts need not end where panels
//! or blocks do.

use candle_core::Result;
use half::f16;

use super::qweight::{Code, RUN, affine};
use super::simd::{Element, GROUP, Simd};
use crate::quant::scale_at;
use crate::{Format, IntGroup, Quantized, SCALE_BLOCK};

/// Each list has a group for every stretch of every panel, or is empty.
#[derive(Default)]
pub struct Scales {
    wide: Vec<[f32; GROUP]>,
    /// In place of those, for integers whose scales it holds exactly.
    narrow: Vec<[f16; GROUP]>,
    zero_points: Vec<[u8; GROUP]>,
    /// A stretch is `1 << shift` runs.
    shift: u32,
    /// In a panel.
    stretches: usize,
}

impl Scales {
    pub const NONE: &Self =
        &Self { wide: Vec::new(), narrow: Vec::new(), zero_points: Vec::new(), shift: 0, stretches: 0 };

    pub fn read<C: Code>(parts: &[&dyn Quantized], (outputs, inputs): (usize, usize)) -> Result<Self> {
        let (format, whole_row) = (parts[0].format(), inputs.next_power_of_two().max(RUN));
        let (span, has_zero_points) = match format {
            Format::Fp8Blocks => (SCALE_BLOCK, false),
            Format::Int(int) => (int.group_size.unwrap_or(whole_row), !int.symmetric),
            Format::Fp8Rows | Format::Nvfp4 => (whole_row, false),
        };
        let (stretches, mut channel) = (inputs.div_ceil(span), 0);
        let count = outputs.div_ceil(GROUP) * stretches;
        let (mut wide, mut zero_points) =
            (vec![[0.0; GROUP]; count], vec![[0; GROUP]; if has_zero_points { count } else { 0 }]);
        for &part in parts {
            let (rows, scales) = (part.shape().0, part.scales()?);
            let mut groups = vec![IntGroup { scale: 1.0, zero_point: 0 }; rows * stretches];
            if let Format::Int(_) = format {
                part.read_group_scales(0..rows, bytemuck::cast_slice_mut(&mut groups))?;
            }
            for (row, groups) in groups.chunks(stretches).enumerate() {
                for (stretch, group) in groups.iter().enumerate() {
                    let (place, lane) = (channel / GROUP * stretches + stretch, channel % GROUP);
                    wide[place][lane] = group.scale
                        * scale_at(part, &scales, row, stretch * span)
                        * C::SHORTFALL.unwrap_or(1.0);
                    if has_zero_points {
                        zero_points[place][lane] = group.zero_point;
                    }
                }
                channel += 1;
            }
        }
        let mut narrow = Vec::new();
        if C::MIDPOINT.is_some()
            && wide.as_flattened().iter().all(|&scale| f16::from_f32(scale).to_f32() == scale)
        {
            narrow = std::mem::take(&mut wide).iter().map(|group| group.map(f16::from_f32)).collect();
        }
        Ok(Self { wide, narrow, zero_points, shift: (span / RUN).ilog2(), stretches })
    }

    /// How many runs share their scales.
    pub fn runs_per_stretch(&self) -> usize {
        1 << self.shift
    }

    #[inline(always)]
    pub fn zero_points<C: Code>(&self, panel: usize, run: usize) -> &[u8; GROUP] {
        let midpoints = const { &[if let Some(midpoint) = C::MIDPOINT { midpoint } else { 0 }; GROUP] };
        self.zero_points.get(panel * self.stretches + (run >> self.shift)).unwrap_or(midpoints)
    }

    /// What the codes of a run are multiplied by and what is then added, for the channels `lane..` and `HALF + lane..`.
    ///
    /// # Safety
    /// The processor has `S`, and `lane + S::LANES <= HALF`.
    #[inline(always)]
    pub unsafe fn load<S: Simd, C: Code>(
        &self,
        panel: usize,
        run: usize,
        lane: usize,
    ) -> [[S::Vector; 2]; 2] {
        let place = panel * self.stretches + (run >> self.shift);
        // SAFETY: by the caller's promise, and each load is of a whole group.
        unsafe {
            let zeros = [S::splat(0.0); 2];
            let scales = match self.narrow.get(place).filter(|_| C::MIDPOINT.is_some()) {
                Some(narrow) => f16::load::<S>(narrow.as_ptr(), lane),
                None => f32::load::<S>(self.wide[place].as_ptr(), lane),
            };
            let Some(midpoint) = C::MIDPOINT else { return [scales, zeros] };
            let shifts = match self.zero_points.get(place) {
                Some(own) => affine::<S>(u8::load::<S>(own.as_ptr(), lane), [[S::splat(-1.0); 2], zeros]),
                None => [S::splat(-f32::from(midpoint)); 2],
            };
            [scales, affine::<S>(shifts, [scales, zeros])]
        }
    }
}
