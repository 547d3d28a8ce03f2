//! From a file to upright RGB pixels of the right size.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};

use anyhow::{Context, Result, anyhow, bail, ensure};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

use super::avif::Avif;
use super::colour::over_white;
use super::heif::has_brand;
use super::tiff::{Tiff, is_tiff};

/// A little more than the 108 million of phones' full-size photos.
const MAX_PIXELS: u64 = 1 << 27;
const UNREADABLE: &str = "is not a whole PNG, JPEG, WebP, GIF, AVIF, TIFF, BMP, ICO, PNM or JPEG 2000 file";

enum Decoder<'a> {
    Plain(Box<dyn ImageDecoder + 'a>),
    Avif(Avif<'a>),
    Tiff(Box<Tiff<'a>>),
}

/// A file of which only the header has been read.
pub struct Picture<'a> {
    decoder: Decoder<'a>,
    /// The width and height as stored, before the picture is turned upright.
    dimensions: (u32, u32),
    orientation: Orientation,
}

/// Some decoders panic on damage that they have not foreseen.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(anyhow!("its decoder has given up")))
        .context(UNREADABLE)
}

impl<'a> Picture<'a> {
    pub fn open(file: &'a [u8]) -> Result<Self> {
        if !has_brand(file, &[b"avif"]) && has_brand(file, &[b"heic", b"heix"]) {
            bail!("is HEIC, which is not supported. Convert it to JPEG");
        }
        let picture = guarded(|| Self::read_header(file))?;
        let (width, height) = picture.dimensions;
        ensure!(
            u64::from(width) * u64::from(height) <= MAX_PIXELS,
            "is {width} by {height} pixels, and may have {MAX_PIXELS} at most"
        );
        Ok(picture)
    }

    fn read_header(file: &'a [u8]) -> Result<Self> {
        if has_brand(file, &[b"avif", b"avis"]) {
            let avif = Avif::open(file)?;
            return Ok(Self {
                dimensions: avif.dimensions()?,
                orientation: avif.orientation()?,
                decoder: Decoder::Avif(avif),
            });
        }
        if is_tiff(file) {
            let mut tiff = Box::new(Tiff::open(file)?);
            return Ok(Self {
                dimensions: tiff.dimensions()?,
                orientation: tiff.orientation(),
                decoder: Decoder::Tiff(tiff),
            });
        }
        let file = png_of_icon(file).unwrap_or(file);
        let mut decoder: Box<dyn ImageDecoder> = match file {
            [0, 0, 0, 12, b'j', b'P', ..] | [0xff, 0x4f, 0xff, 0x51, ..] => {
                Box::new(hayro_jpeg2000::Image::new(file, &Default::default())?)
            }
            _ => Box::new(ImageReader::new(Cursor::new(file)).with_guessed_format()?.into_decoder()?),
        };
        ensure!(!is_cut_off_jpeg(file), "it is cut off");
        // Viewers show a picture whose metadata is damaged.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        Ok(Self { dimensions: decoder.dimensions(), orientation, decoder: Decoder::Plain(decoder) })
    }

    /// The height and width of the upright picture.
    pub fn size(&self) -> (u32, u32) {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let (width, height) = self.dimensions;
        match self.orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => (width, height),
            _ => (height, width),
        }
    }

    /// Upright 8-bit RGB of this height and width. Of an animation or a document, it is the first frame or page.
    pub fn pixels(self, size: (u32, u32), filter: FilterType) -> Result<Vec<u8>> {
        let mut picture = guarded(|| match self.decoder {
            Decoder::Plain(decoder) => Ok(DynamicImage::from_decoder(decoder)?),
            Decoder::Avif(avif) => avif.decode().map(DynamicImage::from),
            Decoder::Tiff(tiff) => tiff.decode().map(DynamicImage::from),
        })?;
        picture.apply_orientation(self.orientation);
        let rgb = if picture.has_alpha() { flattened(picture) } else { picture.into_rgb8() };
        resized(&rgb, (rgb.height(), rgb.width()), size, filter)
    }
}

/// Resizes 8-bit RGB from one height and width to another.
pub(super) fn resized(rgb: &[u8], from: (u32, u32), to: (u32, u32), filter: FilterType) -> Result<Vec<u8>> {
    let source = TypedImageRef::<U8x3>::from_buffer(from.1, from.0, rgb)?;
    let mut resized = vec![0; 3 * to.0 as usize * to.1 as usize];
    // The untyped call would compile the kernels of every pixel type.
    Resizer::new().resize_typed(
        &source,
        &mut TypedImage::from_buffer(to.1, to.0, &mut resized)?,
        &ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)),
    )?;
    Ok(resized)
}

/// The largest image of an ICO file, if it is a PNG. The library would take only one that has transparency.
fn png_of_icon(file: &[u8]) -> Option<&[u8]> {
    let [0, 0, 1, 0, low, high, ref directory @ ..] = *file else { return None };
    let entries = directory.as_chunks::<16>().0.iter().take(u16::from_le_bytes([low, high]).into());
    // A width of 0 stands for 256.
    let &[.., a, b, c, d] = entries.max_by_key(|entry| entry[0].wrapping_sub(1))?;
    file.get(u32::from_le_bytes([a, b, c, d]) as usize..).filter(|image| image.starts_with(b"\x89PNG"))
}

/// The decoder would fill what is missing with grey. A thumbnail has an end of its own, so the segments before the
/// first scan are skipped.
fn is_cut_off_jpeg(file: &[u8]) -> bool {
    let Some(mut rest) = file.strip_prefix(&[0xff, 0xd8]) else { return false };
    while let [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == [0xff, 0xd9])
}

fn flattened(picture: DynamicImage) -> RgbImage {
    let rgba = picture.into_rgba8();
    RgbImage::from_fn(rgba.width(), rgba.height(), |x, y| {
        let [colour @ .., alpha] = rgba[(x, y)].0;
        over_white(colour, alpha, false).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(name: &str) -> Vec<u8> {
        std::fs::read(format!("{}/../../tests/pictures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    fn names() -> Vec<String> {
        let files =
            std::fs::read_dir(format!("{}/../../tests/pictures", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let mut names: Vec<_> = files.map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !name.ends_with(".py"));
        names.sort();
        assert!(names.len() > 40);
        names
    }

    #[test]
    fn every_kind_of_file_shows_its_four_quarters_upright() {
        let colours = [[200, 30, 30], [30, 200, 30], [30, 30, 200], [255; 3]];
        let greys = [[40; 3], [100; 3], [160; 3], [255; 3]];
        for name in names() {
            let name = &*name;
            let file = file(name);
            let picture = Picture::open(&file).expect(name);
            assert_eq!(
                picture.size(),
                if name.starts_with("large") { (128, 256) } else { (32, 64) },
                "{name}"
            );
            let pixels = picture.pixels((16, 32), FilterType::CatmullRom).expect(name);
            let expected = match name {
                _ if name.starts_with("grey") => greys,
                _ if name.starts_with("bilevel") => [[0; 3], [255; 3], [255; 3], [255; 3]],
                _ => colours,
            };
            for ((y, x), expected) in [(4, 8), (4, 24), (12, 8), (12, 24)].into_iter().zip(expected) {
                let got = &pixels[3 * (32 * y + x)..][..3];
                assert!(
                    got.iter().zip(expected).all(|(got, level)| got.abs_diff(level) <= 3),
                    "{name}: {got:?} for {expected:?}"
                );
            }
        }
    }

    #[test]
    fn a_file_that_is_cut_off_is_refused_and_damage_never_panics() {
        let decode = |file: &[u8]| {
            Picture::open(file).and_then(|picture| picture.pixels((8, 8), FilterType::CatmullRom))
        };
        let mut rng = fastrand::Rng::with_seed(1);
        for name in [
            "alpha.png",
            "rgb.jpg",
            "progressive.jpg",
            "alpha.webp",
            "turned.webp",
            "animated.gif",
            "rgb.avif",
            "palette.bmp",
            "palette.tiff",
        ] {
            let whole = file(name);
            let kept = if name == "animated.gif" { whole.len() / 4 } else { whole.len() - 30 };
            assert!(decode(&whole[..kept]).is_err(), "{name}");
        }
        for name in names() {
            for _ in 0..30 {
                let mut damaged = file(&name);
                let at = rng.usize(..damaged.len());
                damaged[at] = rng.u8(..);
                // A damaged size would only make the test slow.
                if Picture::open(&damaged).is_ok_and(|picture| picture.size().0.max(picture.size().1) <= 256)
                {
                    assert!(decode(&damaged).map_or(true, |pixels| pixels.len() == 192));
                }
            }
        }
    }

    #[test]
    fn heic_is_refused_by_name() {
        let error = Picture::open(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic").err().unwrap();
        assert!(error.to_string().contains("HEIC"));
    }

    #[test]
    fn too_many_pixels_are_refused_from_the_header() {
        let mut huge = file("animated.gif");
        huge[6..10].fill(0xff);
        assert!(Picture::open(&huge).err().unwrap().to_string().contains("65535 by 65535"));
    }
}
