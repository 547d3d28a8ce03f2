//! Cuts a batch's attention into tiles for `attention.cu`, so that every multiprocessor has work however few and
//! long the sequences are.

use candle_core::{Result, bail};

use super::{Capacity, DeviceInfo, Path, Paths};
use crate::abi::{Merge, Queries, Tile};
use crate::{CacheShape, KvGroup, PAGE_TOKENS, Span};

/// A head of another size is padded to the next.
pub const HEAD_SIZES: [usize; 3] = [64, 128, 256];
/// What one block of `merge_partials` takes.
const MAX_PARTS: usize = 128;
/// Every kernel's round of keys divides it.
const KEY_STEP: usize = 64;
/// What the driver takes of shared memory for each block.
const RESERVED_SHARED_BYTES: usize = 1024;

/// One of the kernel's shapes.
#[derive(Clone, Copy)]
pub struct Form {
    pub name: &'static str,
    pub queries: usize,
    pub shared_bytes: usize,
    /// How many blocks the registers of a multiprocessor hold.
    max_blocks: usize,
    /// A part with fewer keys would cost more to merge than it saves.
    min_keys: usize,
}

impl Form {
    /// For a few queries, whose warps share out the keys, and for many.
    pub fn both(size: usize) -> [Self; 2] {
        // As the `SHAPE` lines of `attention.cu` have them. Keys in shared memory are stages times a round.
        let (queries, few_keys, many_keys, max_blocks) = match size {
            64 => (128, 4 * 64, 2 * 64, 4),
            128 => (128, 4 * 64, 2 * 32, 4),
            _ => (64, 2 * 64, 2 * 32, 2),
        };
        let bytes = |rows: usize| 2 * size * rows;
        [
            Self {
                name: "decode",
                queries: 16,
                shared_bytes: bytes(16 + few_keys),
                max_blocks,
                min_keys: 128,
            },
            Self {
                name: "prefill",
                queries,
                shared_bytes: bytes(queries + many_keys),
                max_blocks: 2,
                min_keys: 512,
            },
        ]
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

#[derive(Default)]
pub struct Work {
    /// In the order of [`Form::both`].
    pub tiles: [Vec<Tile>; 2],
    pub merges: Vec<Merge>,
}

pub struct Tiler {
    /// An index into [`HEAD_SIZES`].
    pub size: usize,
    pub group: usize,
    forms: [Form; 2],
    /// How many tiles of each form the card runs at once.
    room: [usize; 2],
    elements_per_partial: usize,
    /// A span of a token and its drafts takes the form for few queries, which is all that a graph has.
    decoding_rows: usize,
    causal: bool,
    paths: Paths,
}

/// The F32 elements that the partial results of any group can take.
pub fn partial_elements(tilers: &[Tiler]) -> usize {
    tilers.iter().map(Tiler::partial_elements).max().unwrap_or(1)
}

impl Tiler {
    /// One for each group of the cache.
    pub fn for_groups(card: &DeviceInfo, shape: &CacheShape, capacity: &Capacity) -> Result<Vec<Self>> {
        shape.groups.iter().map(|group| Self::new(card, group, capacity)).collect()
    }

    fn new(card: &DeviceInfo, shape: &KvGroup, capacity: &Capacity) -> Result<Self> {
        let head_dim = shape.head_dim;
        let Some(size) = HEAD_SIZES.iter().position(|&size| size >= head_dim && head_dim.is_multiple_of(8))
        else {
            bail!(
                "on a GPU the head size must be a multiple of 8 up to 256, not {head_dim}. Pass --device cpu"
            );
        };
        let forms = Form::both(HEAD_SIZES[size]);
        let room = forms.map(|form| {
            let blocks = card.shared_bytes_per_multiprocessor / (form.shared_bytes + RESERVED_SHARED_BYTES);
            (blocks.min(form.max_blocks) * card.multiprocessors / shape.kv_heads).max(1)
        });
        let (group, elements_per_partial) = (shape.heads / shape.kv_heads, shape.kv_heads * (head_dim + 2));
        Ok(Self {
            size,
            group,
            forms,
            room,
            elements_per_partial,
            decoding_rows: 1 + capacity.drafts,
            causal: shape.causal,
            paths: capacity.paths,
        })
    }

    fn partial_elements(&self) -> usize {
        (self.room[0] * self.forms[0].queries + self.room[1] * self.forms[1].queries)
            * self.elements_per_partial
    }

    /// The most tiles of one form, and merges of them, that a batch of these many rows can have.
    pub fn max(&self, form: usize, rows: usize) -> (usize, usize) {
        let whole = rows * self.group.div_ceil(self.forms[form].queries);
        (whole + self.room[form], whole.min(self.room[form] / 2))
    }

    /// Appends to `tables` the part of each span's table that its tiles read.
    pub fn cut(&self, spans: &[Span], window: Option<usize>, tables: &mut Vec<u32>) -> Work {
        let (mut work, mut first_row) = (Work::default(), 0);
        let earliest = |position: usize| window.map_or(0, |window| (position + 1).saturating_sub(window));
        for span in spans {
            let first_page = earliest(span.start) / PAGE_TOKENS;
            let table = tables.len() as i32 - first_page as i32;
            tables.extend(&span.table[first_page..(span.start + span.rows).div_ceil(PAGE_TOKENS)]);
            // Rows that stand at the end see all keys.
            let (all, end) = (span.rows * self.group, span.start + span.rows);
            let position = if self.causal { span.start } else { end };
            let many = span.rows > self.decoding_rows && all > 2 * self.forms[0].queries;
            let form = usize::from(many && self.paths.uses(Path::PrefillAttention));
            work.tiles[form].extend((0..all).step_by(self.forms[form].queries).map(|begin| {
                let count = self.forms[form].queries.min(all - begin);
                Tile {
                    queries: Queries { first_row, begin: begin as i32, count: count as i32, partial: -1 },
                    position: position as i32,
                    table,
                    key_begin: earliest(span.start + begin / self.group) as i32,
                    key_end: end.min(position + (begin + count - 1) / self.group + 1) as i32,
                }
            }));
            first_row += span.rows as i32;
        }
        let mut partials = 0;
        for (form, tiles) in work.tiles.iter_mut().enumerate() {
            *tiles = self.split(form, tiles, &mut partials, &mut work.merges);
            // Blocks start in order, and the card should not end up waiting for one long tile.
            tiles.sort_by_key(|tile| std::cmp::Reverse(tile.keys()));
        }
        work
    }

    /// No part is shorter than a fair share of all the keys, so there are no more parts than `room`.
    fn split(&self, form: usize, tiles: &[Tile], partials: &mut i32, merges: &mut Vec<Merge>) -> Vec<Tile> {
        let all_keys: usize = tiles.iter().map(Tile::keys).sum();
        let share = all_keys.div_ceil(self.room[form]).max(self.forms[form].min_keys);
        let mut parts = Vec::with_capacity(tiles.len());
        for tile in tiles {
            let step =
                tile.keys().div_ceil((tile.keys() / share).clamp(1, MAX_PARTS)).next_multiple_of(KEY_STEP);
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
    fn tiles_cover_each_query_s_keys_once_and_stay_within_their_bounds() {
        let (mut rng, table) = (fastrand::Rng::with_seed(1), vec![0; 20_000]);
        for _ in 0..300 {
            let (group, window) = (rng.usize(1..40), rng.bool().then(|| rng.usize(1..3000)));
            let room = [rng.usize(1..600), rng.usize(1..300)];
            let tiler = Tiler {
                size: 1,
                group,
                forms: Form::both(128),
                room,
                elements_per_partial: 1,
                decoding_rows: rng.usize(1..9),
                causal: true,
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
            let work = tiler.cut(&spans, window, &mut Vec::new());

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
            let max = [0, 1].map(|form| tiler.max(form, positions.len()));
            assert!(work.tiles[0].len() <= max[0].0 && work.tiles[1].len() <= max[1].0);
            assert!(work.merges.len() <= max[0].1 + if work.tiles[1].is_empty() { 0 } else { max[1].1 });
            assert!(work.merges.iter().all(|merge| (2..=MAX_PARTS as i32).contains(&merge.parts)));
        }
    }
}
