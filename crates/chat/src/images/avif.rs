//! AVIF: an AV1 frame or a grid of them, and perhaps the same again for transparency.

use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{RgbImage, imageops};
use re_rav1d::dav1d::pixel::YUVRange;
use re_rav1d::dav1d::{Decoder, Picture, PixelLayout, PlanarImageComponent, Settings};

use super::colour::{Matrix, over_white, to_byte};
use super::heif::{Heif, Item, Reader};

const ALPHA: &[u8] = b"urn:mpeg:mpegB:cicp:systems:auxiliary:alpha";
const MAX_TILES: usize = 1024;
/// A progressive image has up to four layers.
const MAX_FRAMES: usize = 4;

pub struct Avif<'a>(Heif<'a>);

impl<'a> Avif<'a> {
    pub fn open(file: &'a [u8]) -> Result<Self> {
        Heif::read(file).map(Self)
    }

    fn primary(&self) -> Result<&Item<'a>> {
        self.0.item(self.0.primary)
    }

    pub fn dimensions(&self) -> Result<(u32, u32)> {
        self.primary()?.size()
    }

    /// An image is first rotated anticlockwise, and then mirrored: top to bottom, or left to right.
    pub fn orientation(&self) -> Result<Orientation> {
        use Orientation::*;
        let item = self.primary()?;
        let byte = |kind| item.properties(kind).next().map(|mut own| own.number(1)).transpose();
        let turns = 4 - (byte(b"irot")?.unwrap_or(0) & 3) as usize;
        let mirrored = [FlipHorizontal, Rotate90FlipH, FlipVertical, Rotate270FlipH];
        Ok(match byte(b"imir")?.map(|axis| axis & 1) {
            None => [NoTransforms, Rotate90, Rotate180, Rotate270][turns % 4],
            Some(0) => mirrored[(turns + 2) % 4],
            Some(_) => mirrored[turns % 4],
        })
    }

    pub fn decode(&self) -> Result<RgbImage> {
        let primary = self.primary()?;
        let mut colours = self.render(primary, false)?;
        let is_alpha = |item: &&Item| {
            item.references.contains(&(*b"auxl", self.0.primary))
                && item
                    .properties(b"auxC")
                    .any(|kind| kind.0.get(4..).is_some_and(|name| name.starts_with(ALPHA)))
        };
        if let Some(alpha) = self.0.items.values().find(is_alpha) {
            ensure!(alpha.size()? == colours.dimensions(), "its transparency has another size");
            let premultiplied = primary.references.iter().any(|(kind, _)| kind == b"prem");
            for (pixel, alpha) in colours.pixels_mut().zip(self.render(alpha, true)?.pixels()) {
                pixel.0 = over_white(pixel.0, alpha[0], premultiplied);
            }
        }
        Ok(colours)
    }

    /// Decodes one frame or a grid of them. With `grey`, only luma is read, as for transparency.
    fn render(&self, item: &Item, grey: bool) -> Result<RgbImage> {
        let (width, height) = item.size()?;
        if &item.kind != b"grid" {
            return frame(item, coding(item), grey);
        }
        let tiles =
            item.references.iter().filter(|(kind, _)| kind == b"dimg").map(|&(_, id)| self.0.item(id));
        let (tiles, layout) = (tiles.collect::<Result<Vec<_>>>()?, item.data());
        let [_, _, rows, columns, ..] = layout[..] else { bail!("its grid is cut off") };
        let (rows, columns) = (u64::from(rows) + 1, u64::from(columns) + 1);
        ensure!(
            tiles.len() as u64 == rows * columns && tiles.len() <= MAX_TILES,
            "its grid has a wrong number of tiles"
        );
        let size @ (tile_width, tile_height) = tiles[0].size()?;
        let (all_width, all_height) = (columns * u64::from(tile_width), rows * u64::from(tile_height));
        let covers = |tiled: u64, side: u32| (u64::from(side)..=2 * u64::from(side) + 512).contains(&tiled);
        ensure!(covers(all_width, width) && covers(all_height, height), "its tiles do not fit its size");
        let mut whole = RgbImage::new(width, height);
        for (index, tile) in (0..).zip(tiles) {
            ensure!(tile.size()? == size, "its tiles differ in size");
            let (x, y) = (index % columns * u64::from(tile_width), index / columns * u64::from(tile_height));
            let pixels = frame(tile, coding(item).or(coding(tile)), grey)?;
            imageops::replace(&mut whole, &pixels, x as i64, y as i64);
        }
        Ok(whole)
    }
}

/// The number of the matrix in ITU-T H.273, and whether the levels have their full range.
fn coding(item: &Item) -> Option<(u8, bool)> {
    item.properties(b"colr").find_map(|colours| match colours.0.strip_prefix(b"nclx")? {
        &[_, _, _, _, _, matrix, range, ..] => Some((matrix, range >> 7 == 1)),
        _ => None,
    })
}

/// Counts the frames in AV1 data, since frames that are never shown could take unbounded time to decode.
fn check_frames(data: &[u8]) -> Result<()> {
    let (mut units, mut frames) = (Reader(data), 0);
    while let Ok(header) = units.number(1) {
        frames += usize::from(matches!(header >> 3 & 15, 3 | 6));
        ensure!(frames <= MAX_FRAMES, "an image has over {MAX_FRAMES} frames");
        units.bytes(header >> 2 & 1)?;
        if header & 2 == 0 {
            break;
        }
        let mut length = 0;
        for shift in (0..56).step_by(7) {
            let byte = units.number(1)?;
            length |= (byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        units.bytes(length)?;
    }
    ensure!(frames > 0, "an image has no frame");
    Ok(())
}

fn frame(item: &Item, coding: Option<(u8, bool)>, grey: bool) -> Result<RgbImage> {
    ensure!(&item.kind == b"av01", "it has an image of the type {}", item.kind.escape_ascii());
    let (size @ (width, height), data, mut settings) = (item.size()?, item.data(), Settings::new());
    check_frames(&data)?;
    settings.set_n_threads(1);
    settings.set_max_frame_delay(1);
    settings.set_all_layers(false);
    settings.set_frame_size_limit(width.saturating_mul(height).max(1));
    let mut decoder = Decoder::with_settings(&settings)?;
    decoder
        .send_data(data, None, None, None)
        .or_else(|error| if error.is_again() { Ok(()) } else { Err(error) })?;
    let picture = decoder.get_picture().context("a frame is damaged")?;
    ensure!((picture.width(), picture.height()) == size, "a frame has another size than its header gives");

    let is_full = coding.map_or(picture.color_range() == YUVRange::Full, |(_, is_full)| is_full);
    let luma = Plane::new(&picture, PlanarImageComponent::Y);
    let unit = (1 << (picture.bit_depth() - 8)) as f32;
    let (black, luma_range, chroma_range) = if is_full {
        (0.0, 256.0 * unit - 1.0, 256.0 * unit - 1.0)
    } else {
        (16.0 * unit, 219.0 * unit, 224.0 * unit)
    };
    let brightness = |level: f32| (level - black) / luma_range;
    let bytes = |levels: [f32; 3]| levels.map(to_byte).into();
    if grey || picture.pixel_layout() == PixelLayout::I400 {
        return Ok(RgbImage::from_fn(width, height, |x, y| bytes([brightness(luma.at(x, y)); 3])));
    }
    let chroma = [PlanarImageComponent::U, PlanarImageComponent::V].map(|plane| Plane::new(&picture, plane));
    let matrix =
        Matrix::numbered(coding.map_or_else(|| picture.matrix_coefficients() as u8, |(matrix, _)| matrix))?;
    Ok(RgbImage::from_fn(width, height, |x, y| {
        let (luma, [blue, red]) =
            (brightness(luma.at(x, y)), chroma.each_ref().map(|plane| plane.interpolated(x, y)));
        bytes(match matrix {
            None => [brightness(red), luma, brightness(blue)],
            Some(matrix) => matrix.rgb(luma, [blue, red].map(|level| (level - 128.0 * unit) / chroma_range)),
        })
    }))
}

struct Plane {
    bytes: re_rav1d::dav1d::Plane,
    stride: usize,
    is_wide: bool,
    /// Across and down: whether a sample stands for two pixels, and the last sample.
    axes: [(bool, u32); 2],
}

impl Plane {
    fn new(picture: &Picture, component: PlanarImageComponent) -> Self {
        let (is_chroma, layout) = (component != PlanarImageComponent::Y, picture.pixel_layout());
        let axes =
            [(layout != PixelLayout::I444, picture.width()), (layout == PixelLayout::I420, picture.height())]
                .map(|(halved, side)| (is_chroma && halved, (side - 1) >> u32::from(is_chroma && halved)));
        Self {
            bytes: picture.plane(component),
            stride: picture.stride(component) as usize,
            is_wide: picture.bit_depth() > 8,
            axes,
        }
    }

    fn at(&self, x: u32, y: u32) -> f32 {
        let (row, x) = (&self.bytes[y as usize * self.stride..], x as usize);
        if self.is_wide { u16::from_ne_bytes([row[2 * x], row[2 * x + 1]]).into() } else { row[x].into() }
    }

    /// The level at a pixel, from the nearest sample and its neighbour on each axis.
    fn interpolated(&self, x: u32, y: u32) -> f32 {
        let around = |at: u32, (halved, last): (bool, u32)| match (halved, at % 2) {
            (false, _) => (at, at),
            (true, 0) => (at / 2, (at / 2).saturating_sub(1)),
            (true, _) => (at / 2, (at / 2 + 1).min(last)),
        };
        let ((x, other_x), (y, other_y)) = (around(x, self.axes[0]), around(y, self.axes[1]));
        let row = |y| 0.75 * self.at(x, y) + 0.25 * self.at(other_x, y);
        0.75 * row(y) + 0.25 * row(other_y)
    }
}
