//! The first page of a TIFF file. The image crate would refuse much of what scanners write: palettes, JPEG in YCbCr,
//! and the fax codings.

use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use hayro_ccitt::{DecodeSettings, EncodingMode};
use image::RgbImage;
use image::metadata::Orientation;
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{SampleFormat, Tag};

use super::colour::{Matrix, over_white, to_byte};

const MAX_SAMPLE_BYTES: usize = 512 << 20;
const T4_OPTIONS: Tag = Tag::Unknown(292);
/// Values of `PhotometricInterpretation`.
const WHITE_IS_ZERO: u64 = 0;
const BLACK_IS_ZERO: u8 = 1;
const PALETTE: u64 = 3;

pub fn is_tiff(file: &[u8]) -> bool {
    matches!(file, [b'I', b'I', 42 | 43, 0, ..] | [b'M', b'M', 0, 42 | 43, ..])
}

pub struct Tiff<'a> {
    file: &'a [u8],
    decoder: Decoder<Cursor<&'a [u8]>>,
}

impl<'a> Tiff<'a> {
    pub fn open(file: &'a [u8]) -> Result<Self> {
        let mut limits = Limits::default();
        limits.decoding_buffer_size = MAX_SAMPLE_BYTES;
        Ok(Self { file, decoder: Decoder::new(Cursor::new(file))?.with_limits(limits) })
    }

    fn number(&mut self, tag: Tag) -> Option<u64> {
        self.decoder.find_tag_unsigned_vec(tag).ok()??.first().copied()
    }

    pub fn dimensions(&mut self) -> Result<(u32, u32)> {
        Ok(self.decoder.dimensions()?)
    }

    pub fn orientation(&mut self) -> Orientation {
        let code = self.number(Tag::Orientation).and_then(|code| u8::try_from(code).ok());
        code.and_then(Orientation::from_exif).unwrap_or(Orientation::NoTransforms)
    }

    pub fn decode(mut self) -> Result<RgbImage> {
        if let Some(compression @ 2..=4) = self.number(Tag::Compression) {
            return self.fax(compression);
        }
        ensure!(self.number(Tag::FillOrder) != Some(2), "its bits are in reverse order");
        if self.number(Tag::PhotometricInterpretation) != Some(PALETTE) {
            return self.samples(None);
        }
        let (palette, file) = (self.decoder.get_tag_u16_vec(Tag::ColorMap)?, self.as_grey()?);
        Tiff::open(&file)?.samples(Some(&palette))
    }

    /// A copy of the file that declares its palette indices to be grey levels, which the library can read.
    fn as_grey(&mut self) -> Result<Vec<u8>> {
        let (is_little, is_big_tiff) = (self.file[0] == b'I', self.file[2..4].contains(&43));
        let (count_bytes, entry_bytes, value_at) = if is_big_tiff { (8, 20, 12) } else { (2, 12, 8) };
        let tag = Tag::PhotometricInterpretation.to_u16();
        let tag = if is_little { tag.to_le_bytes() } else { tag.to_be_bytes() };
        let (start, mut file) =
            (self.decoder.ifd_pointer().context("it has no page")?.0 as usize, self.file.to_vec());
        let mut entries =
            file.get_mut(start + count_bytes..).unwrap_or_default().chunks_exact_mut(entry_bytes);
        let entry = entries.find(|entry| entry.starts_with(&tag)).context("its palette is damaged")?;
        entry[value_at + usize::from(!is_little)] = BLACK_IS_ZERO;
        Ok(file)
    }

    /// A `palette` has all reds, then all greens, then all blues.
    fn samples(mut self, palette: Option<&[u16]>) -> Result<RgbImage> {
        let ((width, height), kind) = (self.dimensions()?, self.decoder.colortype()?);
        let (bits, channels) = (usize::from(kind.bit_depth()), usize::from(kind.num_samples()));
        let colours = match kind {
            ColorType::Gray(_) | ColorType::GrayA(_) | ColorType::Multiband { num_samples: 2, .. } => 1,
            ColorType::RGB(_) | ColorType::RGBA(_) | ColorType::YCbCr(_) => 3,
            ColorType::CMYK(_) | ColorType::CMYKA(_) => 4,
            other => bail!("its colours are {other:?}, which is not supported"),
        };
        ensure!(
            matches!(bits, 1 | 2 | 4 | 8 | 16),
            "it has {bits} bits for a sample, which is not supported"
        );
        ensure!(palette.is_none_or(|palette| palette.len() == 3 << bits), "its palette is damaged");
        let (extra, mut samples) = (self.number(Tag::ExtraSamples), DecodingResult::U8(Vec::new()));
        let layout = self.decoder.read_image_to_buffer(&mut samples)?;
        ensure!(layout.sample_format == SampleFormat::Uint, "its samples are not unsigned integers");
        let samples = samples.as_buffer(0);
        let (bytes, is_planar) = (samples.as_bytes(), layout.planes > 1);
        let [row_bytes, plane_bytes] =
            [layout.row_stride, layout.plane_stride].map(|stride| stride.map_or(0, usize::from));
        let in_row = if is_planar { 1 } else { channels };
        let whole = (channels / in_row - 1) * plane_bytes + height as usize * row_bytes;
        ensure!(whole <= bytes.len() && 8 * row_bytes >= width as usize * in_row * bits, "it is too large");

        Ok(RgbImage::from_fn(width, height, |x, y| {
            let sample = |channel: usize| {
                let (plane, index) =
                    if is_planar { (channel, x as usize) } else { (0, x as usize * channels + channel) };
                let at = &bytes[plane * plane_bytes + y as usize * row_bytes + index * bits / 8..];
                match bits {
                    16 => usize::from(u16::from_ne_bytes([at[0], at[1]])),
                    _ => usize::from(at[0]) >> (8 - bits - index * bits % 8) & ((1 << bits) - 1),
                }
            };
            let level = |channel| sample(channel) as f32 / ((1 << bits) - 1) as f32;
            let colour = match (palette, kind, colours) {
                (Some(palette), ..) => {
                    [0, 1, 2].map(|colour| f32::from(palette[(colour << bits) + sample(0)] >> 8) / 255.0)
                }
                (_, ColorType::YCbCr(_), _) => {
                    Matrix::BT601.rgb(level(0), [1, 2].map(|channel| level(channel) - 128.0 / 255.0))
                }
                (.., 1) => [level(0); 3],
                (.., 3) => [0, 1, 2].map(level),
                _ => [0, 1, 2].map(|ink| (1.0 - level(ink)) * (1.0 - level(3))),
            };
            // `ExtraSamples` is 0 for a channel that is no alpha, and 1 for a premultiplied alpha.
            let alpha = if channels > colours && extra != Some(0) { to_byte(level(colours)) } else { 255 };
            over_white(colour.map(to_byte), alpha, extra == Some(1)).into()
        }))
    }

    /// Compression 2 is Group 3 without the ends of lines, 3 is with them, and 4 is Group 4.
    fn fax(mut self, compression: u64) -> Result<RgbImage> {
        let (width, height) = self.dimensions()?;
        let encoding = match (compression, self.number(T4_OPTIONS).unwrap_or(0) & 1) {
            (4, _) => EncodingMode::Group4,
            (3, 1) => EncodingMode::Group3_2D,
            _ => EncodingMode::Group3_1D,
        };
        let is_reversed = self.number(Tag::FillOrder) == Some(2);
        let photometric = self.number(Tag::PhotometricInterpretation).unwrap_or(WHITE_IS_ZERO);
        let paper = if photometric == WHITE_IS_ZERO { 255 } else { 0 };
        let strip_rows =
            self.number(Tag::RowsPerStrip).unwrap_or(u64::MAX).clamp(1, height.max(1).into()) as u32;
        let offsets = self
            .decoder
            .get_tag_u64_vec(Tag::StripOffsets)
            .context("a fax coding in tiles is not supported")?;
        let lengths = self.decoder.get_tag_u64_vec(Tag::StripByteCounts)?;
        ensure!(
            lengths.iter().map(|&length| u128::from(length)).sum::<u128>() <= self.file.len() as u128,
            "it is cut off"
        );

        let mut page = Page { pixels: Vec::new(), width: width as usize, paper };
        for ((offset, length), top) in
            offsets.into_iter().zip(lengths).zip((0..height).step_by(strip_rows as usize))
        {
            let strip = self
                .file
                .get(offset as usize..)
                .and_then(|rest| rest.get(..length as usize))
                .context("it is cut off")?;
            let strip: Vec<u8> =
                strip.iter().map(|&byte| if is_reversed { byte.reverse_bits() } else { byte }).collect();
            let settings = DecodeSettings {
                columns: width,
                rows: strip_rows.min(height - top),
                end_of_block: false,
                end_of_line: compression == 3,
                rows_are_byte_aligned: compression == 2,
                encoding,
                strict: false,
                cancel: None,
            };
            hayro_ccitt::decode(&strip, &mut page, &settings)?;
        }
        RgbImage::from_raw(width, height, page.pixels).context("it lacks some of its lines")
    }
}

struct Page {
    pixels: Vec<u8>,
    width: usize,
    /// The level that each line begins with.
    paper: u8,
}

impl hayro_ccitt::Decoder for Page {
    fn push_row(&mut self, changes: &[u32]) {
        let (start, mut level) = (self.pixels.len(), self.paper);
        for end in changes.iter().map(|&change| self.width.min(change as usize)).chain([self.width]) {
            self.pixels.resize(self.pixels.len().max(start + 3 * end), level);
            level = !level;
        }
    }
}
