//! Paged attention that reads the cache in place.
//!
//! A tile is a few queries that share a KV head, so they share each read. The context is cut at fixed
//! positions into segments, each with a softmax of its own, and these are merged first to last. One task may do
//! all of a tile's segments, or each may get a thread: the arithmetic is the same.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};

use super::cache::{MAX_HEAD_DIM, PagedCache};
use super::memory::Output;
use super::simd::dot::Bf16Dot;
use super::simd::{Element, GROUP, HALF, Kernel, MAX_ROWS, PairOps, Simd, accumulate, with_rows};
use super::{Floats, math};
use crate::host::HostKvLayer;
use crate::{KvGroup, PAGE_TOKENS, Softmax, Span};

const SEGMENT: usize = 256;
/// Scores are made two vectors at a time, which may run a page past the segment.
const SCORES_STRIDE: usize = SEGMENT + PAGE_TOKENS;
/// No power of two, or a tile's queries would compete for the same lines of L1.
const QUERY_STRIDE: usize = MAX_HEAD_DIM + 16;
/// With fewer tiles than this for each thread, the segments become tasks of their own.
const TILES_PER_THREAD: usize = 4;

struct Tile<'a> {
    span: &'a Span<'a>,
    /// The span's first row in the batch.
    batch_row: usize,
    kv_head: usize,
    /// Counted token by token, and within a token by the heads of the group.
    queries: Range<usize>,
}

/// Attention over some of the keys, not yet divided by the sum of its weights.
struct Partial {
    /// Each query's largest score, and the sum of its weights relative to that.
    norms: [(f32, f32); MAX_ROWS],
    values: Vec<f32>,
}

impl Partial {
    fn new(queries: usize, dim: usize) -> Self {
        Self { norms: [(f32::NEG_INFINITY, 0.0); MAX_ROWS], values: vec![0.0; queries * dim] }
    }

    #[inline(always)]
    fn merge(&mut self, later: &Self, dim: usize) {
        let rows = self.values.chunks_exact_mut(dim).zip(later.values.chunks_exact(dim));
        for ((values, more), ((max, sum), &(later_max, later_sum))) in
            rows.zip(self.norms.iter_mut().zip(&later.norms))
        {
            if later_sum == 0.0 {
                continue;
            }
            let top = max.max(later_max);
            let (keep, add) = (math::exp(*max - top), math::exp(later_max - top));
            (*max, *sum) = (top, *sum * keep + later_sum * add);
            for (value, more) in values.iter_mut().zip(more) {
                *value = *value * keep + more * add;
            }
        }
    }
}

struct Call<'a, E> {
    cache: &'a PagedCache<E>,
    /// With it, queries and weights are rounded to BF16.
    dot: Option<Bf16Dot>,
    shape: KvGroup,
    layer: usize,
    first_head: usize,
    queries: &'a [f32],
    /// Query heads for each KV head.
    group: usize,
    scale: f32,
    value_scale: f32,
    sinks: Option<&'a [f32]>,
    /// For each row of the batch.
    visible: Vec<Range<usize>>,
}

pub fn attend<E: Element>(
    cache: &PagedCache<E>,
    kv_layer: HostKvLayer,
    queries: &Tensor,
    Softmax { scale, sinks }: Softmax,
) -> Result<Tensor> {
    let (cpu, (rows, width)) = (&cache.cpu, queries.dims2()?);
    let kv_width = kv_layer.group.kv_heads * kv_layer.group.head_dim;
    if !width.is_multiple_of(kv_width) || rows != kv_layer.spans.iter().map(|span| span.rows).sum::<usize>() {
        bail!("attend: {:?} does not fit the batch or {:?}", queries.shape(), kv_layer.group);
    }
    if sinks.is_some_and(|sinks| sinks.dims() != [width / kv_layer.group.head_dim]) {
        bail!("attend: {sinks:?} does not have a sink for each head");
    }
    let (queries, sinks) = (&*Floats::of(queries)?, sinks.map(Floats::of).transpose()?);
    let (scale, value_scale) = (scale * kv_layer.scales[0], kv_layer.scales[1]);
    let call = &Call {
        cache,
        dot: cpu.bf16_dot.filter(|_| E::IS_BF16),
        shape: kv_layer.group,
        layer: kv_layer.layer,
        queries,
        group: width / kv_width,
        scale,
        value_scale,
        first_head: kv_layer.first_head,
        sinks: sinks.as_deref(),
        visible: kv_layer.visible_keys(),
    };
    let (tiles, out) = (call.tiles(kv_layer.spans), Output::new(rows * width));

    if tiles.len() >= TILES_PER_THREAD * cpu.pool.threads() {
        cpu.pool.run(tiles.len(), &|index| {
            let tile = &tiles[index];
            call.finish(tile, &call.attend(tile, call.segments(tile)), &out);
        });
    } else {
        let tasks: Vec<_> =
            tiles.iter().flat_map(|tile| call.segments(tile).map(move |at| (tile, at))).collect();
        let partials = cpu.pool.map(tasks.len(), |index| {
            let (tile, at) = tasks[index];
            call.attend(tile, at..at + 1)
        });
        let mut partials = partials.iter();
        for tile in &tiles {
            let mut whole = Partial::new(tile.queries.len(), call.padded_dim());
            for partial in partials.by_ref().take(call.segments(tile).len()) {
                whole.merge(partial, call.padded_dim());
            }
            call.finish(tile, &whole, &out);
        }
    }
    // SAFETY: the tiles cover every head of every row.
    Tensor::from_vec(unsafe { out.finish() }, (rows, width), &Device::Cpu)
}

impl<E: Element> Call<'_, E> {
    fn tiles<'a>(&self, spans: &'a [Span]) -> Vec<Tile<'a>> {
        let (mut tiles, mut batch_row, size) =
            (Vec::new(), 0, self.dot.map_or(self.cache.cpu.isa.rows(), Bf16Dot::rows));
        for span in spans {
            let count = span.rows * self.group;
            for kv_head in 0..self.shape.kv_heads {
                // The longest come first, so that the threads finish together.
                let starts = (0..count).step_by(size).rev();
                tiles.extend(starts.map(|at| Tile {
                    span,
                    batch_row,
                    kv_head,
                    queries: at..count.min(at + size),
                }));
            }
            batch_row += span.rows;
        }
        tiles
    }

    fn attend(&self, tile: &Tile, segments: Range<usize>) -> Partial {
        let task = Segments { call: self, tile, segments };
        match self.dot {
            Some(dot) if const { E::IS_BF16 } => dot.run(task),
            _ => self.cache.cpu.isa.run(task),
        }
    }

    #[inline(always)]
    fn padded_dim(&self) -> usize {
        self.shape.head_dim.next_multiple_of(GROUP)
    }

    /// Where a query stands in the input, and its result in the output.
    #[inline(always)]
    fn offset(&self, tile: &Tile, query: usize) -> usize {
        let kv_head = (tile.batch_row + query / self.group) * self.shape.kv_heads + tile.kv_head;
        (kv_head * self.group + query % self.group) * self.shape.head_dim
    }

    /// The positions that one query sees.
    #[inline(always)]
    fn visible(&self, tile: &Tile, query: usize) -> Range<usize> {
        self.visible[tile.batch_row + query / self.group].clone()
    }

    /// The positions that any of the tile's queries sees.
    #[inline(always)]
    fn keys(&self, tile: &Tile) -> Range<usize> {
        self.visible(tile, tile.queries.start).start..self.visible(tile, tile.queries.end - 1).end
    }

    fn segments(&self, tile: &Tile) -> Range<usize> {
        let keys = self.keys(tile);
        keys.start / SEGMENT..keys.end.div_ceil(SEGMENT)
    }

    fn finish(&self, tile: &Tile, whole: &Partial, out: &Output) {
        let rows = whole.values.chunks_exact(self.padded_dim()).zip(whole.norms);
        for (query, (values, (max, sum))) in tile.queries.clone().zip(rows) {
            // SAFETY: each query belongs to one tile.
            let out = unsafe { out.part(self.offset(tile, query), self.shape.head_dim) };
            let sink = self.sinks.map(|sinks| sinks[tile.kv_head * self.group + query % self.group]);
            let share = self.value_scale / (sum + sink.map_or(0.0, |sink| math::exp(sink - max)));
            out.iter_mut().zip(values).for_each(|(out, value)| *out = value * share);
        }
    }
}

/// One task: a tile over consecutive segments.
struct Segments<'a, E> {
    call: &'a Call<'a, E>,
    tile: &'a Tile<'a>,
    segments: Range<usize>,
}

impl<E: Element> Kernel for Segments<'_, E> {
    type Output = Partial;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) -> Partial {
        // SAFETY: the caller vouches for `S`.
        with_rows!(S, self.tile.queries.len(), ROWS => unsafe { self.attend::<S, ROWS>() })
    }
}

impl<E: Element> Segments<'_, E> {
    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    unsafe fn attend<S: Simd, const ROWS: usize>(&self) -> Partial {
        let (call, tile, dim) = (self.call, self.tile, self.call.shape.head_dim);
        let mut queries = [[0.0; QUERY_STRIDE]; ROWS];
        for (scaled, query) in queries.iter_mut().zip(tile.queries.clone()) {
            for (scaled, value) in scaled.iter_mut().zip(&call.queries[call.offset(tile, query)..][..dim]) {
                *scaled = value * call.scale;
            }
            // SAFETY: the caller vouches for `S`.
            unsafe { pair_up::<S>(scaled, dim) };
        }
        let mut scores = [[0.0; SCORES_STRIDE]; ROWS];
        let (mut whole, mut part) =
            (Partial::new(ROWS, call.padded_dim()), Partial::new(ROWS, call.padded_dim()));
        let all_keys = call.keys(tile);
        let last_key = all_keys.end.min(self.segments.end * SEGMENT) - 1;
        for segment in self.segments.clone() {
            // From here on, positions count from the segment's start.
            let base = segment * SEGMENT;
            let within = |range: Range<usize>| {
                range.start.clamp(base, base + SEGMENT) - base..range.end.clamp(base, base + SEGMENT) - base
            };
            let (keys, table) = (within(all_keys.clone()), &tile.span.table[base / PAGE_TOKENS..]);
            // SAFETY: the caller vouches for `S`.
            unsafe { self.score::<S, ROWS>(&queries, table, keys.clone(), &mut scores) };
            for (row, query) in tile.queries.clone().enumerate() {
                part.norms[row] = softmax::<S>(
                    &mut scores[row][..keys.end.next_multiple_of(HALF)],
                    within(call.visible(tile, query)),
                );
                // SAFETY: as above.
                unsafe { pair_up::<S>(&mut scores[row], keys.end.next_multiple_of(HALF)) };
            }
            // SAFETY: as above.
            unsafe { self.weigh::<S, ROWS>(&scores, table, keys, last_key - base, &mut part.values) };
            whole.merge(&part, call.padded_dim());
        }
        whole
    }

    /// Scores at least `keys`. The rest of their pages may hold anything, which stays in lanes of its own.
    ///
    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    unsafe fn score<S: Simd, const ROWS: usize>(
        &self,
        queries: &[[f32; QUERY_STRIDE]; ROWS],
        table: &[u32],
        keys: Range<usize>,
        scores: &mut [[f32; SCORES_STRIDE]; ROWS],
    ) {
        let last = (keys.end - 1) / S::LANES * S::LANES;
        for at in (keys.start / S::LANES * S::LANES..keys.end).step_by(2 * S::LANES) {
            let next = last.min(at + S::LANES);
            let [(first, first_values), (second, second_values)] =
                [self.page(table, at), self.page(table, next)];
            let coming = [2, 3].map(|ahead| self.page(table, last.min(at + ahead * S::LANES)).0);
            let coming = [coming[0], first_values, coming[1], second_values];
            // SAFETY: a page of keys has a group for each pair of dimensions, and a row of scores has room for
            // two vectors from any position in the segment.
            unsafe {
                let mut sums = [[S::splat(0.0); 2]; ROWS];
                for pair in 0..self.call.shape.head_dim / 2 {
                    // These are wanted next, and the hardware cannot guess where pages lie.
                    for page in &coming[..if S::LANES < PAGE_TOKENS { 2 } else { 4 }] {
                        S::prefetch(page.as_ptr().add(pair * GROUP).cast());
                    }
                    if S::PAIRS {
                        let a =
                            S::load_f32(first.as_ptr().add(pair * GROUP).cast::<f32>().add(at % PAGE_TOKENS));
                        let b = S::load_f32(
                            second.as_ptr().add(pair * GROUP).cast::<f32>().add(next % PAGE_TOKENS),
                        );
                        accumulate::<S, ROWS>(
                            &mut sums,
                            queries.as_flattened().as_ptr().add(pair),
                            QUERY_STRIDE,
                            [a, b],
                        );
                        continue;
                    }
                    let query = queries.as_flattened().as_ptr().add(2 * pair);
                    let a = E::load::<S>(first.as_ptr().add(pair * GROUP), at % PAGE_TOKENS);
                    let b = E::load::<S>(second.as_ptr().add(pair * GROUP), next % PAGE_TOKENS);
                    accumulate::<S, ROWS>(&mut sums, query, QUERY_STRIDE, [a[0], b[0]]);
                    accumulate::<S, ROWS>(&mut sums, query.add(1), QUERY_STRIDE, [a[1], b[1]]);
                }
                for row in 0..ROWS {
                    S::store(scores[row].as_mut_ptr().add(at), sums[row][0]);
                    S::store(scores[row].as_mut_ptr().add(at + S::LANES), sums[row][1]);
                }
            }
        }
    }

    /// Sums the values of `keys` by their `weights` into `out`, which is `[ROWS, padded_dim]`. Meanwhile it asks for the
    /// next segment's keys, as far as the task's `last_key`.
    ///
    /// # Safety
    /// The processor has `S`.
    #[inline(always)]
    unsafe fn weigh<S: Simd, const ROWS: usize>(
        &self,
        weights: &[[f32; SCORES_STRIDE]; ROWS],
        table: &[u32],
        keys: Range<usize>,
        last_key: usize,
        out: &mut [f32],
    ) {
        let (dim, weights) = (self.call.padded_dim(), weights.as_flattened().as_ptr());
        for pass in 0..dim / (2 * S::LANES) {
            let (group, lane) = (pass * S::LANES / HALF, pass * S::LANES % HALF);
            // SAFETY: a page of values has `dim / GROUP` groups for each token, and `keys` lie in the segment.
            unsafe {
                let mut sums = [[S::splat(0.0); 2]; ROWS];
                for start in (keys.start / PAGE_TOKENS * PAGE_TOKENS..keys.end).step_by(PAGE_TOKENS) {
                    let values = self.page(table, start).1.as_ptr().add(group * PAGE_TOKENS * GROUP);
                    // A full tile mostly has neighbours, which have read those keys already.
                    let coming = if ROWS < S::ROWS {
                        self.page(table, last_key.min(start + SEGMENT)).0.as_ptr()
                    } else {
                        values
                    };
                    let (each, end) = (1 + usize::from(S::PAIRS), keys.end.min(start + PAGE_TOKENS));
                    for step in keys.start.max(start) / each..end.div_ceil(each) {
                        let slot = step * each - start;
                        for slot in (slot..slot + each).filter(|_| ROWS < S::ROWS) {
                            S::prefetch(coming.add((pass * PAGE_TOKENS + slot) * 2 * S::LANES).cast());
                        }
                        let token = values.add(slot * GROUP);
                        let columns = if S::PAIRS {
                            // A slot that has not been written may hold anything, which no weight of 0 would undo.
                            let second = if start + slot + 1 < end { token.add(GROUP) } else { token };
                            S::Base::transpose(
                                S::load_f32(token.cast::<f32>().add(lane)),
                                S::load_f32(second.cast::<f32>().add(lane)),
                            )
                        } else {
                            E::load::<S>(token, lane)
                        };
                        accumulate::<S, ROWS>(&mut sums, weights.add(step), SCORES_STRIDE, columns);
                    }
                }
                for row in 0..ROWS {
                    let lanes = out[row * dim + group * GROUP..][..GROUP].as_mut_ptr().add(lane);
                    S::store(lanes, sums[row][0]);
                    S::store(lanes.add(HALF), sums[row][1]);
                }
            }
        }
    }

    #[inline(always)]
    fn page(&self, table: &[u32], position: usize) -> (&[E], &[E]) {
        self.call.cache.page(
            table[position / PAGE_TOKENS],
            self.call.layer,
            &self.call.shape,
            self.call.first_head + self.tile.kv_head,
        )
    }
}

/// If `S` takes pairs, it makes those of the first `len` numbers, in their place.
///
/// # Safety
/// The processor has `S`.
#[inline(always)]
unsafe fn pair_up<S: Simd>(row: &mut [f32], len: usize) {
    if S::PAIRS {
        let row = row[..len.next_multiple_of(2 * S::LANES)].as_mut_ptr();
        for at in (0..len.div_ceil(2)).step_by(S::LANES) {
            // SAFETY: by the caller's promise, and the row has those whole vectors.
            unsafe { S::store(row.add(at), S::Base::load_rounded(row.add(2 * at))) };
        }
    }
}

/// Turns scores into weights, which are exactly 0 outside `visible`. Returns the largest score and their sum.
#[inline(always)]
fn softmax<S: Simd>(scores: &mut [f32], visible: Range<usize>) -> (f32, f32) {
    if visible.is_empty() {
        scores.fill(0.0);
        return (f32::NEG_INFINITY, 0.0);
    }
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let max = math::max(scores);
    math::exp_shifted(scores, max, S::FUSES);
    (max, math::sum(scores))
}
