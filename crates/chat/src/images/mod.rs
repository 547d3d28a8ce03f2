//! A chat's images and videos: from their files to their places in the prompt.

mod avif;
mod colour;
mod heif;
mod picture;
mod processor;
mod size;
mod tiff;
mod video;

use std::borrow::Cow;
use std::fmt::Write;
use std::sync::Arc;

use sconce_engine::{Charge, Invalid, Limits, MediaItem, OverBudget};

pub(crate) use self::picture::Picture;
pub use self::processor::{Processor, Sizing};
pub use self::size::PixelBounds;
pub use self::video::{Clip, VideoSettings};
use crate::{File, Modality, Tokenizer};

/// While it is decoded and turned upright, a picture is there twice in RGB.
pub(crate) const DECODING_BYTES_PER_PIXEL: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct ImageRules {
    /// The placeholder tokens whose embeddings the vision tower's features replace.
    pub image_token: u32,
    pub video_token: Option<u32>,
    /// The tokens before and after the placeholders.
    pub start_token: u32,
    pub end_token: u32,
    pub processor: Processor,
    pub images_per_prompt: usize,
    pub videos_per_prompt: usize,
}

enum Source<'a> {
    /// An image of which only the header has been read.
    Picture(Picture<'a>, Sizing),
    Frames(&'a Arc<[u8]>),
}

/// An image or a pair of frames, whose size is known.
pub struct Placed<'a> {
    source: Source<'a>,
    /// Its index among the request's files of its modality.
    index: usize,
    /// The index of its one placeholder token, before placeholders are expanded.
    written_at: usize,
    /// The index of its first token in the expanded prompt.
    start: usize,
    grid: (usize, usize),
}

impl ImageRules {
    /// Writes what the family's processor puts around each image and pair of frames, and one token for its features.
    pub(crate) fn mark<'a>(
        self,
        text: &'a str,
        files: &[&File],
        tokenizer: &Tokenizer,
    ) -> Result<Cow<'a, str>, Invalid> {
        let [image, start, end] = [self.image_token, self.start_token, self.end_token]
            .map(|id| tokenizer.entry(id).unwrap_or_default());
        let text: Cow<str> = match self.processor.images {
            Sizing::Area(_) => text.into(),
            Sizing::Square { .. } => text.replace(&start, &format!("\n\n{start}{image}{end}\n\n")).into(),
            Sizing::SoftTokens { .. } => text.replace(&image, &format!("{start}{image}{end}")).into(),
        };
        let clips = Vec::from_iter(files.iter().filter_map(|file| file.clip()));
        let Some(video) = self.video_token.filter(|_| !clips.is_empty()).and_then(|id| tokenizer.entry(id))
        else {
            return Ok(text);
        };
        check_places(Modality::Video, clips.len(), text.matches(&video).count())?;
        let (mut marked, mut clips) = (String::new(), clips.into_iter());
        for piece in text.split(&video) {
            marked += piece;
            for (seconds, _) in clips.next().iter().flat_map(|clip| &clip.pairs) {
                _ = write!(marked, "<{seconds:.1} seconds>{start}{video}{end}");
            }
        }
        Ok(marked.into())
    }

    /// Gives each image and pair of frames as many of the prompt's tokens as it takes.
    pub(crate) fn place<'a>(
        self,
        files: &[&'a File],
        prompt: &mut Vec<u32>,
        limits: &Limits,
    ) -> Result<Vec<Placed<'a>>, Invalid> {
        let places = |modality, token: Option<u32>, count: usize| {
            let places =
                Vec::from_iter((0..prompt.len()).filter(|&at| count > 0 && Some(prompt[at]) == token));
            check_places(modality, count, places.len()).map(|()| places)
        };
        let pictures = Vec::from_iter(files.iter().filter_map(|file| file.bytes()));
        let clips = files.iter().filter_map(|file| file.clip()).enumerate();
        let pairs = Vec::from_iter(
            clips.flat_map(|(index, clip)| clip.pairs.iter().map(move |pair| (index, clip.grid, &pair.1))),
        );
        let mut placed = Vec::new();
        for (index, written_at) in
            places(Modality::Image, Some(self.image_token), pictures.len())?.into_iter().enumerate()
        {
            let image =
                self.measure(pictures[index]).map_err(|error| Modality::Image.refused(index, error))?;
            placed.push(Placed { index, written_at, ..image });
        }
        for (written_at, (index, grid, pixels)) in
            places(Modality::Video, self.video_token, pairs.len())?.into_iter().zip(pairs)
        {
            placed.push(Placed { source: Source::Frames(pixels), index, written_at, start: 0, grid });
        }
        placed.sort_by_key(|image| image.written_at);
        let (mut expanded, mut copied) = (Vec::new(), 0);
        for image in &mut placed {
            expanded.extend(&prompt[copied..image.written_at]);
            let tokens = image.tokens();
            image.start = expanded.len();
            if tokens > limits.max_model_len {
                return Err(Invalid::too_long(limits.max_model_len, image.start + tokens, false));
            }
            limits.check_image_tokens(image.index + 1, tokens)?;
            expanded.resize(image.start + tokens, prompt[image.written_at]);
            copied = image.written_at + 1;
        }
        prompt.splice(..copied, expanded);
        Ok(placed)
    }

    fn measure(self, file: &[u8]) -> anyhow::Result<Placed<'_>> {
        let (picture, sizing) = (Picture::open(file)?, self.processor.images);
        let (height, width) = picture.size();
        let grid = sizing.grid(height, width)?;
        Ok(Placed { source: Source::Picture(picture, sizing), index: 0, written_at: 0, start: 0, grid })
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
            Ok(placed) if placed.tokens() > limits.max_image_tokens.min(limits.max_model_len) => {
                return Ok(Some("is too large".into()));
            }
            // The pixels are not kept, so the smallest size will do.
            Ok(placed) => Placed { grid: (1, 1), ..placed },
        };
        let _loan = memory.borrow(placed.pixels().0 * DECODING_BYTES_PER_PIXEL)?;
        Ok(placed.decode().err().map(|error| format!("{error:#}")))
    }
}

fn check_places(modality: Modality, files: usize, places: usize) -> Result<(), Invalid> {
    let noun = modality.noun();
    let problem = format!(
        "have {files} {noun}(s), but the prompt has {places} place(s) for one. The chat template must write the {noun} \
         token once for each, and no text may spell it"
    );
    if places == files { Ok(()) } else { Err(Invalid::new("messages", problem)) }
}

/// How many tokens the first `written` ones have become, now that placeholders are expanded.
pub(crate) fn expanded(placed: &[Placed], written: usize) -> usize {
    let before = placed.iter().filter(|image| image.written_at < written);
    written + before.map(|image| image.tokens() - 1).sum::<usize>()
}

/// Decodes the images of a prompt of which truncation has left the tokens in `kept`.
pub(crate) fn decode(placed: Vec<Placed>, kept: std::ops::Range<usize>) -> Result<Vec<MediaItem>, Invalid> {
    let decode = |placed: Placed| {
        let Placed { index, start, grid, .. } = placed;
        let modality =
            if matches!(placed.source, Source::Frames(_)) { Modality::Video } else { Modality::Image };
        if start < kept.start || start + placed.tokens() > kept.end {
            return Err(modality.refused(index, "would be cut by truncate_prompt_tokens"));
        }
        let pixels = placed.decode().map_err(|error| modality.refused(index, error))?;
        Ok(MediaItem::new(start - kept.start, grid, pixels))
    };
    placed.into_iter().map(decode).collect()
}

impl Placed<'_> {
    fn tokens(&self) -> usize {
        self.grid.0 * self.grid.1
    }

    /// The number of pixels that are yet to be decoded, and the number that the model sees.
    pub(crate) fn pixels(&self) -> (usize, usize) {
        match &self.source {
            Source::Picture(picture, sizing) => {
                let (height, width) = picture.size();
                (height as usize * width as usize, self.tokens() * sizing.token_side().pow(2))
            }
            Source::Frames(pixels) => (0, pixels.len() / 3),
        }
    }

    fn decode(self) -> anyhow::Result<Arc<[u8]>> {
        match self.source {
            Source::Picture(picture, sizing) => {
                let [height, width] =
                    [self.grid.0, self.grid.1].map(|tokens| (tokens * sizing.token_side()) as u32);
                Ok(picture.pixels((height, width), sizing.filter())?.into())
            }
            Source::Frames(pixels) => Ok(pixels.clone()),
        }
    }
}
