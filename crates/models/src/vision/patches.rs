//! An image's pixels, as the tower takes them.

use candle_core::{Device, Result, Tensor, WithDType, bail};
use half::{bf16, f16};
use sconce_ops::{Position, Precision};

use super::Image;

/// Pixels along a patch's side, and patches along a token's.
pub const PATCH: usize = 16;
pub const MERGE: usize = 2;
pub const TOKEN_SIDE: usize = MERGE * PATCH;
/// In a patch. A still image fills all of them.
pub const FRAMES: usize = 2;
const PATCH_ELEMENTS: usize = 3 * FRAMES * PATCH * PATCH;

/// Each patch's row and column, token by token.
pub fn order(image: &Image) -> Vec<Position> {
    let (columns, each) = (image.grid.1, MERGE * MERGE);
    let place = |index: usize| {
        let (token, within) = (index / each, index % each);
        [0, token / columns * MERGE + within / MERGE, token % columns * MERGE + within % MERGE]
            .map(|at| at as u32)
    };
    (0..each * image.tokens().len()).map(place).collect()
}

/// A row for each patch, with numbers from -1 to 1 by channel, frame, line and pixel.
pub fn cut(image: &Image, precision: Precision) -> Result<Tensor> {
    let bytes =
        [image.grid.0, image.grid.1].into_iter().fold(3 * TOKEN_SIDE * TOKEN_SIDE, usize::saturating_mul);
    if image.pixels.len() != bytes {
        bail!("an image of {:?} tokens cannot have {} bytes", image.grid, image.pixels.len());
    }
    let order = &order(image);
    match precision {
        Precision::Bf16 => cut_as::<bf16>(image, order),
        Precision::F16 => cut_as::<f16>(image, order),
        Precision::F32 | Precision::Fp8 => cut_as::<f32>(image, order),
    }
}

fn cut_as<T: WithDType>(image: &Image, order: &[Position]) -> Result<Tensor> {
    let levels: [T; 256] = std::array::from_fn(|level| T::from_f64(level as f64 / 127.5 - 1.0));
    let (width, (pixels, _)) = (image.grid.1 * TOKEN_SIDE, image.pixels.as_chunks::<3>());
    let mut elements = Vec::with_capacity(order.len() * PATCH_ELEMENTS);
    for &[_, row, column] in order {
        for channel in 0..3 {
            for line in row as usize * PATCH..(row as usize + 1) * PATCH {
                let line = &pixels[line * width + column as usize * PATCH..][..PATCH];
                elements.extend(line.iter().map(|pixel| levels[usize::from(pixel[channel])]));
            }
            (1..FRAMES).for_each(|_| elements.extend_from_within(elements.len() - PATCH * PATCH..));
        }
    }
    Tensor::from_vec(elements, (order.len(), PATCH_ELEMENTS), &Device::Cpu)
}
