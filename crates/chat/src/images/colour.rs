//! The arithmetic of colours that several formats share.

use anyhow::{Result, bail};

/// A level from 0 to 1 in 8 bits.
pub fn to_byte(level: f32) -> u8 {
    (level * 255.0).round() as u8
}

/// Composites a transparent pixel onto a white background.
pub fn over_white(colour: [u8; 3], alpha: u8, premultiplied: bool) -> [u8; 3] {
    colour.map(|level| match premultiplied {
        true => level.saturating_add(255 - alpha),
        false => 255 - ((u16::from(255 - level) * u16::from(alpha) + 127) / 255) as u8,
    })
}

/// From YCbCr to RGB, by the shares of red and of blue in luma.
#[derive(Clone, Copy)]
pub struct Matrix(f32, f32);

impl Matrix {
    pub const BT601: Self = Self(0.299, 0.114);

    /// The matrix with this number in ITU-T H.273. `None` if the planes are already green, blue and red.
    pub fn numbered(number: u8) -> Result<Option<Self>> {
        Ok(Some(match number {
            0 => return Ok(None),
            1 => Self(0.2126, 0.0722),
            // libavif takes the unspecified one for BT.601 too.
            2 | 5 | 6 => Self::BT601,
            4 => Self(0.30, 0.11),
            7 => Self(0.212, 0.087),
            9 => Self(0.2627, 0.0593),
            other => bail!("its colours have matrix {other} of ITU-T H.273, which is not supported"),
        }))
    }

    /// Luma and the result go from 0 to 1, and the two differences from -0.5 to 0.5.
    pub fn rgb(self, luma: f32, [blue, red]: [f32; 2]) -> [f32; 3] {
        let (red, blue) = (luma + 2.0 * (1.0 - self.0) * red, luma + 2.0 * (1.0 - self.1) * blue);
        [red, (luma - self.0 * red - self.1 * blue) / (1.0 - self.0 - self.1), blue]
    }
}
