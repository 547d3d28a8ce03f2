//! An image's pixels, as a tower takes them.

use candle_core::{DType, Device, Result, Tensor, WithDType, bail};
use half::{bf16, f16};
use sconce_ops::{Activation, Backend, Position, Precision};

use super::Image;

#[derive(Clone, Copy)]
pub struct Patching {
    /// Pixels along a patch's side, and patches along a token's.
    pub patch: usize,
    pub merge: usize,
    /// The number of frames in a patch. A still image fills all of them.
    pub frames: usize,
    /// Whether a patch's numbers go by line, pixel and channel, and not by channel, frame, line and pixel.
    pub channels_last: bool,
}

impl Patching {
    /// The pixels along a token's side.
    pub fn token_side(self) -> usize {
        self.merge * self.patch
    }

    pub fn per_token(self) -> usize {
        self.merge * self.merge
    }

    fn elements(self) -> usize {
        3 * self.frames * self.patch * self.patch
    }

    /// The zeros after a patch's numbers, which make its row as long as a GPU wants.
    pub(super) fn padding(self) -> usize {
        self.elements().next_multiple_of(8) - self.elements()
    }

    /// Each patch's row and column, token by token.
    pub fn positions(self, image: &Image) -> Vec<Position> {
        let (columns, each, merge) = (image.grid.1, self.per_token(), self.merge);
        let place = |index: usize| {
            let (token, within) = (index / each, index % each);
            [0, token / columns * merge + within / merge, token % columns * merge + within % merge]
                .map(|at| at as u32)
        };
        (0..each * image.tokens().len()).map(place).collect()
    }

    /// A row for each patch, with numbers from -1 to 1.
    pub(super) fn cut(self, backend: &dyn Backend, image: &Image) -> Result<Activation> {
        let bytes = [image.grid.0, image.grid.1]
            .into_iter()
            .fold(3 * self.token_side().pow(2), usize::saturating_mul);
        if ![bytes, bytes.saturating_mul(self.frames)].contains(&image.pixels.len()) {
            bail!("an image of {:?} tokens cannot have {} bytes", image.grid, image.pixels.len());
        }
        let frames = Vec::from_iter(image.pixels.chunks(bytes).cycle().take(self.frames));
        backend.upload(&match backend.precision() {
            Precision::Bf16 => self.cut_as::<bf16>(image, &frames)?,
            Precision::F16 => self.cut_as::<f16>(image, &frames)?,
            Precision::F32 | Precision::Fp8 => self.cut_as::<f32>(image, &frames)?,
        })
    }

    fn cut_as<T: WithDType>(self, image: &Image, frames: &[&[u8]]) -> Result<Tensor> {
        let levels: [T; 256] = std::array::from_fn(|level| T::from_f64(level as f64 / 127.5 - 1.0));
        let (positions, width, side) = (self.positions(image), image.grid.1 * self.token_side(), self.patch);
        let (channels, step) = if self.channels_last { (1, 1) } else { (3, 3) };
        let mut elements = Vec::with_capacity(positions.len() * (self.elements() + self.padding()));
        for &[_, row, column] in &positions {
            for (channel, frame) in
                (0..channels).flat_map(|channel| frames.iter().map(move |frame| (channel, frame)))
            {
                for line in row as usize * side..(row as usize + 1) * side {
                    let line = &frame[3 * (line * width + column as usize * side)..][..3 * side];
                    elements.extend(
                        line[channel..].iter().step_by(step).map(|&level| levels[usize::from(level)]),
                    );
                }
            }
            elements.resize(elements.len() + self.padding(), T::from_f64(0.0));
        }
        Tensor::from_vec(elements, (positions.len(), self.elements() + self.padding()), &Device::Cpu)
    }

    /// The mean of each token's patches, in F32 on the host. It runs once for an image, whose features go to the host
    /// anyway.
    pub(super) fn pool(self, backend: &dyn Backend, patches: &Activation) -> Result<Tensor> {
        backend
            .download(patches)?
            .to_dtype(DType::F32)?
            .reshape(((), self.per_token(), patches.width()))?
            .mean(1)
    }
}
