//! Cuts a batch's attention into tiles for the kernels of `attention.cuh`, so that every multiprocessor has work however few and
//! long the sequences are.

use std::ops::Range;

use candle_core::{Result, bail};

use super::{Capacity, DeviceInfo, Path, Paths};
use crate::abi::{DECODE_WARP_BYTES, Merge, PARTIAL_EXTRA, Queries, Tile, VALUE_SLICE};
use crate::{CacheShape, KvGroup, Mask, PAGE_TOKENS, Precision, Span};

/// A head of another size is padded to the next, up to [`VALUE_SLICE`].
pub const HEAD_SIZES: [usize; 4] = [64, 128, 256, 512];
/// The indices of the two kinds of attention kernel, in every pair of forms, tiles or merges.
pub const DECODE: usize = 0;
pub const PREFILL: usize = 1;
/// The most parts that a context is split into, since a merge reads them one after another.
const MAX_PARTS: usize = 144;

/// One of the kernels' shapes.
#[derive(Clone, Copy)]
pub struct Form {
    pub queries: usize,
    pub shared_bytes: usize,
    /// How many blocks keep a multiprocessor busy.
    blocks: usize,
    /// A part with fewer keys would cost more to merge than it saves.
    min_keys: usize,
    /// A part has a multiple of these many keys.
    key_step: usize,
}

impl Form {
    pub fn decode(size: usize) -> Self {
        let shared_bytes = 4 * DECODE_WARP_BYTES + 2 * size * 16;
        Self { queries: 16, shared_bytes, blocks: 1, min_keys: 128, key_step: PAGE_TOKENS }
    }

    /// As the `SHAPE` lines of `attention_prefill.cu` have it.
    pub fn prefill(size: usize) -> Self {
        let (queries, keys) = match size {
            64 => (128, 64),
            128 => (128, 32),
            256 => (64, 32),
            _ => (64, 16),
        };
        Self {
            queries,
            shared_bytes: 2 * size * (queries + 2 * keys),
            blocks: 2,
            min_keys: 512,
            key_step: 64,
        }
    }

    /// As the `SHAPE` lines of `attention_wgmma.cu` have it. The barriers come last.
    pub fn wgmma(size: usize) -> Self {
        let (keys, buffers) = match size {
            64 => (128, 6),
            128 => (128, 4),
            _ => (64, 4),
        };
        Self {
            queries: 128,
            shared_bytes: 2 * size * (128 + buffers * keys) + 256,
            blocks: 1,
            min_keys: 512,
            key_step: keys,
        }
    }
}

impl Tile {
    fn origin(&self) -> usize {
        self.key_begin as usize / PAGE_TOKENS * PAGE_TOKENS
    }

    fn keys(&self) -> usize {
        self.key_end as usize - self.origin()
    }
}

/// The first key that a token at this position sees.
fn earliest_key(position: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window))
}

#[derive(Default)]
pub struct Work {
    /// For decode and for prefill.
    pub tiles: [Vec<Tile>; 2],
    pub merges: [Vec<Merge>; 2],
}

#[derive(Clone)]
pub struct Tiler {
    /// An index into [`HEAD_SIZES`].
    pub size: usize,
    pub group: usize,
    /// How many slices a head's values are cut into. Each has blocks of its own.
    pub slices: usize,
    pub uses_wgmma: bool,
    pub forms: [Form; 2],
    /// How many tiles of each form the card runs at once.
    room: [usize; 2],
    elements_per_partial: usize,
    /// A span of a token and its drafts takes the form for few queries, which is all that a graph has.
    decoding_rows: usize,
    mask: Mask,
    paths: Paths,
}

/// The F32 elements that the partial results of any group can take.
pub fn partial_elements(tilers: &[Tiler]) -> usize {
    tilers.iter().map(Tiler::partial_elements).max().unwrap_or(1)
}

impl Tiler {
    /// One for each group of the cache.
    pub fn for_groups(card: &DeviceInfo, shape: &CacheShape, capacity: &Capacity) -> Result<Vec<Self>> {
        shape.groups.iter().map(|group| Self::new(card, group, shape.precision, capacity)).collect()
    }

    fn new(card: &DeviceInfo, shape: &KvGroup, cache: Precision, capacity: &Capacity) -> Result<Self> {
        let head_dim = shape.head_dim;
        let multiple = if head_dim > VALUE_SLICE { VALUE_SLICE } else { 8 };
        let Some(size) =
            HEAD_SIZES.iter().position(|&size| size >= head_dim && head_dim.is_multiple_of(multiple))
        else {
            bail!(
                "on a GPU the head size must be 512, or a multiple of 8 up to 256, not {head_dim}. Pass --device cpu"
            );
        };
        let slices = head_dim.div_ceil(VALUE_SLICE);
        let uses_wgmma = card.capability == 90
            && slices == 1
            && capacity.paths.uses(Path::WgmmaAttention)
            && capacity.paths.choices.wgmma
            && (head_dim * cache.bytes()).is_multiple_of(16);
        let prefill = if uses_wgmma { Form::wgmma } else { Form::prefill };
        let forms = [Form::decode(HEAD_SIZES[size]), prefill(HEAD_SIZES[size])];
        let room = forms.map(|form| (form.blocks * card.multiprocessors / (shape.kv_heads * slices)).max(1));
        let (group, elements_per_partial) =
            (shape.heads / shape.kv_heads, shape.kv_heads * (head_dim + PARTIAL_EXTRA));
        Ok(Self {
            size,
            group,
            slices,
            uses_wgmma,
            forms,
            room,
            elements_per_partial,
            decoding_rows: 1 + capacity.drafts,
            mask: shape.mask,
            paths: capacity.paths,
        })
    }

    fn partial_elements(&self) -> usize {
        let queries = |form: usize| self.room[form] * self.forms[form].queries;
        (queries(DECODE) + queries(PREFILL)) * self.elements_per_partial
    }

    /// The most tiles of one form, and merges of them, that a batch of these many rows can have.
    pub fn max(&self, form: usize, rows: usize) -> (usize, usize) {
        let whole = match form {
            DECODE => rows * self.group.div_ceil(self.forms[DECODE].queries),
            _ => (rows * self.group).div_ceil(self.forms[PREFILL].queries) + rows / self.min_prefill_rows(),
        };
        (whole + self.room[form], whole.min(self.room[form] / 2))
    }

    /// The fewest rows that take the prefill kernel. Fewer are a token and its drafts, or fill at most two decode
    /// tiles.
    fn min_prefill_rows(&self) -> usize {
        self.decoding_rows.max(2 * self.forms[DECODE].queries / self.group) + 1
    }

    /// `place` gets each span's index and the pages that its tiles read, and returns where the device has their blocks.
    pub fn cut(
        &self,
        spans: &[Span],
        (window, images): (Option<usize>, &[Range<usize>]),
        mut place: impl FnMut(usize, Range<usize>) -> usize,
    ) -> Work {
        let (mut work, mut first_row) = (Work::default(), 0);
        let earliest = |position: usize| earliest_key(position, window);
        for (index, span) in spans.iter().enumerate() {
            let first_page = earliest(span.start) / PAGE_TOKENS;
            let pages = first_page..(span.start + span.rows).div_ceil(PAGE_TOKENS);
            let table = place(index, pages) as i32 - first_page as i32;
            for (rows, is_bidirectional) in self.mask.pieces(first_row as usize, span.rows, images) {
                let queries_end = rows.end * self.group;
                let least_end = if is_bidirectional { span.start + rows.end } else { 0 };
                let is_prefill =
                    rows.len() >= self.min_prefill_rows() && self.paths.uses(Path::PrefillAttention);
                let form = if is_prefill { PREFILL } else { DECODE };
                work.tiles[form].extend(
                    (rows.start * self.group..queries_end).step_by(self.forms[form].queries).map(|begin| {
                        let count = self.forms[form].queries.min(queries_end - begin);
                        Tile {
                            queries: Queries {
                                first_row,
                                begin: begin as i32,
                                count: count as i32,
                                partial: -1,
                            },
                            position: span.start as i32,
                            table,
                            key_begin: earliest(span.start + begin / self.group) as i32,
                            key_end: least_end.max(span.start + (begin + count - 1) / self.group + 1) as i32,
                            least_end: least_end as i32,
                            merge: -1,
                        }
                    }),
                );
            }
            first_row += span.rows as i32;
        }
        let mut partials = 0;
        for (form, tiles) in work.tiles.iter_mut().enumerate() {
            *tiles = self.split(form, tiles, &mut partials, &mut work.merges[form]);
            // Blocks start in order, and the card should not end up waiting for one long tile.
            tiles.sort_by_key(|tile| std::cmp::Reverse(tile.keys()));
        }
        work
    }

    /// A tile of [`Self::cut`] as it is if its span starts so many tokens later. They must be fewer than a page, so that
    /// only the first and the last part of a split context change.
    pub fn moved(&self, tile: Tile, tokens: usize, window: Option<usize>) -> Tile {
        let position =
            |query: i32| (tile.position + (tile.queries.begin + query) / self.group as i32) as usize;
        let is_last_part = tile.key_end as usize > position(tile.queries.count - 1);
        Tile {
            position: tile.position + tokens as i32,
            key_begin: tile.key_begin.max(earliest_key(position(0) + tokens, window) as i32),
            key_end: tile.key_end + if is_last_part { tokens as i32 } else { 0 },
            ..tile
        }
    }

    /// No part is shorter than a fair share of all the keys, so there are no more parts than `room`.
    fn split(&self, form: usize, tiles: &[Tile], partials: &mut i32, merges: &mut Vec<Merge>) -> Vec<Tile> {
        let all_keys: usize = tiles.iter().map(Tile::keys).sum();
        let share = all_keys.div_ceil(self.room[form]).max(self.forms[form].min_keys);
        let mut parts = Vec::with_capacity(tiles.len());
        for tile in tiles {
            let step = tile
                .keys()
                .div_ceil((tile.keys() / share).clamp(1, MAX_PARTS))
                .next_multiple_of(self.forms[form].key_step);
            if step >= tile.keys() || !self.paths.uses(Path::SplitKv) {
                parts.push(*tile);
                continue;
            }
            let queries = Queries { partial: *partials, ..tile.queries };
            merges.push(Merge { queries, parts: tile.keys().div_ceil(step) as i32 });
            for begin in (tile.origin() as i32..tile.key_end).step_by(step) {
                parts.push(Tile {
                    queries: Queries { partial: *partials, ..queries },
                    key_begin: begin.max(tile.key_begin),
                    key_end: tile.key_end.min(begin + step as i32),
                    merge: merges.len() as i32 - 1,
                    ..*tile
                });
                *partials += queries.count;
            }
        }
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_row_s_long_context_is_spread_over_an_h100() {
        let table = vec![0; 2048];
        for kv_heads in [1, 2, 4, 8] {
            let capacity = crate::selftest::TestLimits::MIN.capacity(Paths::default());
            let group = KvGroup::plain(4 * kv_heads, kv_heads, 128);
            let tiler = Tiler::new(&DeviceInfo::h100(80 << 30, 80 << 30), &group, Precision::Bf16, &capacity)
                .unwrap();
            let work = tiler.cut(&[Span { start: 32_767, rows: 1, table: &table }], (None, &[]), |_, _| 0);
            assert!(work.tiles[0].len() * kv_heads >= 128, "{kv_heads}: {}", work.tiles[0].len());
        }
    }

    #[test]
    fn tiles_cover_each_query_s_keys_once_and_stay_within_their_bounds() {
        let (mut rng, table) = (fastrand::Rng::with_seed(1), vec![0; 20_000]);
        for _ in 0..300 {
            let (group, window) = (rng.usize(1..40), rng.bool().then(|| rng.usize(1..3000)));
            let room = [rng.usize(1..600), rng.usize(1..300)];
            let tiler = Tiler {
                size: 1,
                group,
                uses_wgmma: false,
                forms: [Form::decode(128), Form::prefill(128)],
                room,
                elements_per_partial: 1,
                decoding_rows: rng.usize(1..9),
                mask: Mask::Causal,
                slices: 1,
                paths: Paths::default(),
            };
            let mut below = |max_bits: usize| {
                let bits = rng.usize(..=max_bits);
                rng.usize(..1 << bits)
            };
            let spans: Vec<Span> = (0..=below(4))
                .map(|_| Span { start: below(18), rows: 1 + below(6), table: &table })
                .collect();
            let positions: Vec<usize> =
                spans.iter().flat_map(|span| span.start..span.start + span.rows).collect();
            let work = tiler.cut(&spans, (window, &[]), |_, _| 0);

            let earliest = |position: usize| (position + 1).saturating_sub(window.unwrap_or(usize::MAX));
            let mut seen = vec![0; positions.len() * group];
            for Tile { queries, key_begin, key_end, .. } in work.tiles.iter().flatten() {
                assert!(
                    (queries.partial + queries.count) as usize <= tiler.partial_elements()
                        || queries.partial < 0
                );
                for query in queries.begin..queries.begin + queries.count {
                    let index = queries.first_row as usize * group + query as usize;
                    let position = positions[index / group];
                    let (from, to) =
                        (earliest(position).max(*key_begin as usize), (position + 1).min(*key_end as usize));
                    seen[index] += to.saturating_sub(from);
                }
            }
            for (index, seen) in seen.into_iter().enumerate() {
                assert_eq!(seen, positions[index / group] + 1 - earliest(positions[index / group]));
            }
            for form in [0, 1] {
                let (tiles, merges) = tiler.max(form, positions.len());
                assert!(work.tiles[form].len() <= tiles && work.merges[form].len() <= merges);
                for (index, merge) in (0..).zip(&work.merges[form]) {
                    let parts = work.tiles[form].iter().filter(|tile| tile.merge == index).count();
                    assert!(parts == merge.parts as usize && (2..=MAX_PARTS).contains(&parts));
                }
            }
        }
    }
}
