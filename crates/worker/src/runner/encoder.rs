//! Turns a step's images into the rows that stand in for their tokens, and keeps those on the host.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, Tensor, bail};
use hashlink::LinkedHashMap;
use sconce_engine::{MediaItem, Span};
use sconce_models::{Image, ImageRoom, Step, Stream, VisionTower};
use sconce_ops::{Activation, Backend, Batch, DeviceRunner, InputToken, PAGE_TOKENS};

pub fn as_image(item: &MediaItem) -> Image<'_> {
    Image { start: item.start, grid: item.grid(), pixels: item.payload() }
}

/// Rows on the host, each with the place of its first in the batch.
pub type Features = Vec<(usize, Tensor)>;

/// A slice takes so many patches through one layer for each token that a step may have. A token costs the smallest
/// language models more than that.
const PATCHES_PER_TOKEN: usize = 16;

/// An image that is part of the way through the tower.
struct Partial {
    hash: [u8; 32],
    layers: usize,
    stream: Stream,
    /// The DeepStack features of those layers.
    deepstack: Vec<Tensor>,
}

pub struct Encoder {
    tower: Arc<dyn VisionTower>,
    backend: Box<dyn Backend>,
    device_runner: Box<dyn DeviceRunner>,
    max_tokens: usize,
    /// Encoded images by their hashes, from the one that was used longest ago.
    kept: LinkedHashMap<[u8; 32], Tensor>,
    kept_bytes: usize,
    max_bytes: usize,
    partial: Option<Partial>,
    /// The image that was encoded last, until a step has taken its last row.
    unused: Option<[u8; 32]>,
}

/// The language model's back end, and how many rows it is sure to take.
pub type Merging<'a> = (&'a dyn Backend, usize);

impl Encoder {
    pub fn new(tower: Arc<dyn VisionTower>, backend: Box<dyn Backend>, room: ImageRoom) -> Result<Self> {
        let ImageRoom { tokens: max_tokens, cache_bytes: max_bytes } = room;
        let pages = (tower.patching().per_token() * max_tokens).div_ceil(PAGE_TOKENS);
        let device_runner = backend.device_runner(&tower.cache_shape(backend.precision()), pages)?;
        Ok(Self {
            tower,
            backend,
            device_runner,
            max_tokens,
            kept: LinkedHashMap::new(),
            kept_bytes: 0,
            max_bytes,
            partial: None,
            unused: None,
        })
    }

    pub fn knows(&self, image: &MediaItem) -> bool {
        self.kept.contains_key(image.hash())
    }

    pub fn forget(&mut self) {
        self.kept.clear();
        (self.kept_bytes, self.partial, self.unused) = (0, None, None);
    }

    /// Makes the device take all the memory that images need.
    pub fn warm_up(&mut self, merging: Merging) -> Result<()> {
        let tokens = self.max_tokens.min(16);
        let black = MediaItem::new(
            0,
            (1, tokens),
            vec![0; 3 * self.tower.patching().token_side().pow(2) * tokens].into(),
        );
        // In the smallest slices, which hold the most between them.
        while self.run_slice(&black, 0, merging)?.is_none() {}
        Ok(())
    }

    pub fn features(&mut self, spans: &[Span]) -> Result<Features> {
        let (mut features, mut first_row, mut unfinished) = (Vec::new(), 0, Vec::new());
        for span in spans {
            for image in span.images {
                let tokens = image.tokens();
                let rows = tokens.start.max(span.start)..tokens.end.min(span.start + span.tokens.len());
                if !rows.is_empty() {
                    let Some(kept) = self.kept.to_back(image.hash()) else {
                        bail!("{image:?} is not encoded")
                    };
                    let part = kept.narrow(0, rows.start - tokens.start, rows.len())?;
                    self.unused.take_if(|unused| unused == image.hash() && rows.end == tokens.end);
                    features.push((first_row + rows.start - span.start, part));
                    unfinished.extend((rows.end < tokens.end).then_some(image.hash()));
                }
            }
            first_row += span.rows();
        }
        // An image that a later step is sure to need stays, however small the cache.
        unfinished.extend(&self.unused);
        while self.kept_bytes > self.max_bytes
            && let Some(oldest) = self.kept.keys().find(|hash| !unfinished.contains(hash)).copied()
        {
            self.kept_bytes -= self.kept.remove(&oldest).as_ref().map_or(0, bytes);
        }
        Ok(features)
    }

    /// Encodes one slice, as [`sconce_engine::Executor::encode`] says.
    pub fn encode(&mut self, image: &MediaItem, step_tokens: usize, merging: Merging) -> Result<()> {
        if let Some(encoded) = self.run_slice(image, step_tokens, merging)? {
            self.kept_bytes += bytes(&encoded);
            self.kept_bytes -= self.kept.insert(*image.hash(), encoded).as_ref().map_or(0, bytes);
            self.unused = Some(*image.hash());
        }
        Ok(())
    }

    /// Takes the image through at least one more layer. After the last it returns the image's rows.
    fn run_slice(
        &mut self,
        image: &MediaItem,
        step_tokens: usize,
        (main, max_rows): Merging,
    ) -> Result<Option<Tensor>> {
        let Self { tower, backend, device_runner, partial, .. } = self;
        let (hash, positions) = (*image.hash(), tower.patching().positions(&as_image(image)));
        let (first, mut stream, mut deepstack) = match partial.take().filter(|partial| partial.hash == hash) {
            Some(Partial { layers, stream, deepstack, .. }) => (layers, Some(stream), deepstack),
            None => (0, None, Vec::new()),
        };
        let rows = positions.len();
        let next_merge = tower.deepstack_depths().get(deepstack.len()).copied();
        let last = next_merge
            .unwrap_or(tower.depth())
            .min(first + (step_tokens.saturating_mul(PATCHES_PER_TOKEN) / rows).max(1));
        let table = Vec::from_iter(0..rows.div_ceil(PAGE_TOKENS) as u32);
        let batch = Batch {
            tokens: vec![InputToken::Known(0); rows],
            positions,
            groups: vec![vec![sconce_ops::Span { start: 0, rows, table: &table }]],
            logits_indices: vec![0],
            ..Batch::default()
        };
        let mut residual = None;
        let seen = device_runner.forward(&batch, &mut |inputs| {
            let step = &mut Step::new(backend.as_ref(), inputs, &[]);
            let begun = stream.take().map_or_else(|| tower.embed(step, &as_image(image)), Ok)?;
            let (x, sum) = tower.forward(step, begun, first..last)?;
            if last == tower.depth() {
                return tower.finish(step, (x, sum));
            }
            residual = Some(sum);
            Ok(x)
        })?;
        let chunk = tower.patching().per_token() * max_rows;
        let merged = |merge: &dyn Fn(Range<usize>) -> Result<Activation>| {
            let parts =
                (0..rows).step_by(chunk).map(|first| main.download(&merge(first..rows.min(first + chunk))?));
            Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)
        };
        let Some(residual) = residual else {
            deepstack.insert(0, merged(&|own| tower.merge(main, &seen.narrow(own)?))?);
            return Tensor::cat(&deepstack, 1).map(Some);
        };
        if next_merge == Some(last) {
            let index = deepstack.len();
            deepstack.push(merged(&|own| {
                tower.merge_deepstack(main, index, &(seen.narrow(own.clone())?, residual.narrow(own)?))
            })?);
        }
        *partial = Some(Partial { hash, layers: last, stream: (seen, residual), deepstack });
        Ok(None)
    }
}

fn bytes(features: &Tensor) -> usize {
    features.elem_count() * features.dtype().size_in_bytes()
}
