//! A chat's images: from their files to their places in the prompt.

mod avif;
mod colour;
mod heif;
mod picture;
mod size;
mod tiff;

use sconce_engine::{Charge, Invalid, Limits, MediaItem, OverBudget};

use self::size::TOKEN_SIDE;

pub(crate) use self::picture::Picture;
pub use self::size::PixelBounds;

/// While it is decoded and turned upright, a picture is there twice in RGB.
pub(crate) const DECODING_BYTES_PER_PIXEL: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct ImageRules {
    /// A template writes it once for each image.
    pub token: u32,
    pub bounds: PixelBounds,
    pub per_prompt: usize,
}

/// An image whose size is known, and which is not decoded yet.
pub struct Placed<'a> {
    picture: Picture<'a>,
    /// Its index among the tokens that the template has written.
    written_at: usize,
    start: usize,
    grid: (usize, usize),
}

/// `index` counts the request's images from 0.
pub fn bad_image(index: usize, problem: impl std::fmt::Display) -> Invalid {
    Invalid::worded("messages", format!("Image {} {problem:#}", index + 1))
}

impl ImageRules {
    /// Gives each image as many of the prompt's tokens as it takes.
    pub(crate) fn place<'a>(
        self,
        files: &[&'a [u8]],
        prompt: &mut Vec<u32>,
        limits: &Limits,
    ) -> Result<Vec<Placed<'a>>, Invalid> {
        let marks = Vec::from_iter((0..prompt.len()).filter(|&at| prompt[at] == self.token));
        if marks.len() != files.len() {
            let problem = format!(
                "have {} image(s), but the prompt has {} place(s) for one. The chat template must write the image token \
                 once for each, and no text may spell it",
                files.len(),
                marks.len()
            );
            return Err(Invalid::new("messages", problem));
        }
        let (mut placed, mut expanded, mut copied) = (Vec::new(), Vec::new(), 0);
        for (index, (file, written_at)) in files.iter().zip(marks).enumerate() {
            let (picture, grid) = self.measure(file).map_err(|error| bad_image(index, error))?;
            expanded.extend(&prompt[copied..written_at]);
            let (start, tokens) = (expanded.len(), grid.0 * grid.1);
            if tokens > limits.max_model_len {
                return Err(Invalid::too_long(limits.max_model_len, start + tokens, false));
            }
            limits.check_image_tokens(index + 1, tokens)?;
            expanded.resize(start + tokens, self.token);
            placed.push(Placed { picture, written_at, start, grid });
            copied = written_at + 1;
        }
        prompt.splice(..copied, expanded);
        Ok(placed)
    }

    fn measure(self, file: &[u8]) -> anyhow::Result<(Picture<'_>, (usize, usize))> {
        let picture = Picture::open(file)?;
        let (height, width) = picture.size();
        Ok((picture, self.bounds.grid(height, width)?))
    }

    /// Decodes a file, to tell why no prompt could have it.
    pub(crate) fn problem(
        self,
        file: &[u8],
        limits: &Limits,
        memory: &Charge,
    ) -> Result<Option<String>, OverBudget> {
        let placed = match self.measure(file) {
            Err(error) => return Ok(Some(format!("{error:#}"))),
            Ok((_, grid)) if grid.0 * grid.1 > limits.max_image_tokens.min(limits.max_model_len) => {
                return Ok(Some("is too large".into()));
            }
            Ok((picture, grid)) => Placed { picture, written_at: 0, start: 0, grid },
        };
        let _loan = memory.borrow(placed.pixels().0 * DECODING_BYTES_PER_PIXEL)?;
        Ok(placed.picture.pixels(1, 1).err().map(|error| format!("{error:#}")))
    }
}

/// How many tokens the first `written` of the template's have become.
pub(crate) fn expanded(placed: &[Placed], written: usize) -> usize {
    let before = placed.iter().filter(|image| image.written_at < written);
    written + before.map(|image| image.grid.0 * image.grid.1 - 1).sum::<usize>()
}

/// For a prompt of which only the tokens at `kept` are left.
pub(crate) fn decode(placed: Vec<Placed>, kept: std::ops::Range<usize>) -> Result<Vec<MediaItem>, Invalid> {
    let decode = |(index, Placed { picture, start, grid, .. })| {
        if start < kept.start || start + grid.0 * grid.1 > kept.end {
            return Err(bad_image(index, "would be cut by truncate_prompt_tokens"));
        }
        let pixels = picture.pixels((grid.0 * TOKEN_SIDE) as u32, (grid.1 * TOKEN_SIDE) as u32);
        Ok(MediaItem::new(start - kept.start, grid, pixels.map_err(|error| bad_image(index, error))?.into()))
    };
    placed.into_iter().enumerate().map(decode).collect()
}

impl Placed<'_> {
    /// The pixels of its file, and those that the model sees.
    pub(crate) fn pixels(&self) -> (usize, usize) {
        let (height, width) = self.picture.size();
        (height as usize * width as usize, self.grid.0 * self.grid.1 * TOKEN_SIDE * TOKEN_SIDE)
    }
}
