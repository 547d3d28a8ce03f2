//! Paged attention that reads the cache in place.
//!
//! A tile is a few queries that share a KV head, so they share each read. The context is cut at fixed
//! positions into segments, each with a softmax of its own, and these are merged first to last. One task may do
//! all of a tile's segments, or each may get a thread: the arithmetic is the same.

mod amx;
mod softmax;
mod vectors;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;

use candle_core::{Device, Result, Tensor, bail};

use self::softmax::Partial;
use self::vectors::Vectors;
use super::cache::{MAX_HEAD_DIM, PagedCache};
use super::memory::Output;
use super::shares::Shares;
use super::simd::dot::Bf16Dot;
use super::simd::{Element, GROUP, Kernel, MAX_ROWS, PairOps, Simd, with_rows};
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

/// What a task computes in. A thread keeps it, since clearing it would take as long as a short task.
#[repr(align(64))]
struct Workspace {
    queries: [[f32; QUERY_STRIDE]; MAX_ROWS],
    scores: [[f32; SCORES_STRIDE]; MAX_ROWS],
    /// Over the latest segment, and over all of the task's.
    part: Partial,
    whole: Partial,
}

thread_local! {
    static WORKSPACE: RefCell<Box<Workspace>> = RefCell::new(Box::new(Workspace {
        queries: [[0.0; _]; _],
        scores: [[0.0; _]; _],
        part: Partial::default(),
        whole: Partial::default(),
    }));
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

    let is_split = tiles.len() < TILES_PER_THREAD * cpu.pool.threads();
    let tasks = Vec::from_iter(tiles.iter().flat_map(|tile| {
        let all = call.segments(tile);
        let each = if is_split { 1 } else { all.len() };
        all.step_by(each).map(move |first| (tile, first..first + each))
    }));
    let partials = Vec::from_iter(tasks.iter().filter(|_| is_split).map(|_| OnceLock::new()));
    // A thread then mostly reads the keys that it has just written, or has prefetched in the task before.
    let shares = Shares::new(tasks.len(), cpu.pool.threads());
    cpu.pool.run(shares.count(), &|share| {
        WORKSPACE.with_borrow_mut(|workspace| {
            for index in shares.claims(share) {
                let (tile, segments) = tasks[index].clone();
                let (next_tile, next) = tasks.get(index + 1).unwrap_or(&tasks[index]);
                call.attend(Task(
                    Segments { call, tile, segments, next: (next_tile, next.start) },
                    workspace,
                ));
                match partials.get(index) {
                    Some(place) => _ = place.set(workspace.whole.clone()),
                    None => call.finish(tile, &workspace.whole, &out),
                }
            }
        })
    });
    if is_split {
        let (mut partials, mut whole) = (partials.iter().filter_map(OnceLock::get), Partial::default());
        for tile in &tiles {
            whole.reset(tile.queries.len(), call.padded_dim());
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

    fn attend(&self, task: Task<E>) {
        match self.dot {
            // A tile of keys would have the padding of any other head size, which may hold anything.
            Some(dot) if const { E::IS_BF16 } => {
                match dot.amx().filter(|_| self.shape.head_dim == self.padded_dim()) {
                    Some(amx) => amx.run(task),
                    None => dot.run(task),
                }
            }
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

    /// The blocks that the tile sees in one of its segments.
    #[inline(always)]
    fn blocks<'a>(&self, tile: &Tile<'a>, segment: usize) -> &'a [u32] {
        let keys = self.keys(tile);
        let (start, end) = (keys.start.max(segment * SEGMENT), keys.end.min((segment + 1) * SEGMENT));
        &tile.span.table[start / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)]
    }

    #[inline(always)]
    fn page(&self, block: u32, kv_head: usize) -> (&[E], &[E]) {
        self.cache.page(block, self.layer, &self.shape, self.first_head + kv_head)
    }

    fn finish(&self, tile: &Tile, whole: &Partial, out: &Output) {
        let rows = whole.values.chunks_exact(self.padded_dim()).zip(whole.maxes.into_iter().zip(whole.sums));
        for (query, (values, (max, sum))) in tile.queries.clone().zip(rows) {
            // SAFETY: each query belongs to one tile.
            let out = unsafe { out.part(self.offset(tile, query), self.shape.head_dim) };
            let sink = self.sinks.map(|sinks| sinks[tile.kv_head * self.group + query % self.group]);
            let share = self.value_scale / (sum + sink.map_or(0.0, |sink| math::exp(sink - max)));
            out.iter_mut().zip(values).for_each(|(out, value)| *out = value * share);
        }
    }
}

/// A tile over consecutive segments.
struct Segments<'a, E> {
    call: &'a Call<'a, E>,
    tile: &'a Tile<'a>,
    segments: Range<usize>,
    /// The tile and the segment that its thread will probably take next.
    next: (&'a Tile<'a>, usize),
}

/// Its result is the workspace's `whole`.
struct Task<'a, E>(Segments<'a, E>, &'a mut Workspace);

impl<E: Element> Kernel for Task<'_, E> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self(task, workspace) = self;
        // SAFETY: the caller vouches for `S`.
        with_rows!(S, task.tile.queries.len(), ROWS => unsafe { task.attend::<S, ROWS>(Vectors, workspace) })
    }
}

/// A task's share of one segment. Positions count from the segment's start.
struct Segment<'a> {
    table: &'a [u32],
    keys: Range<usize>,
    /// The KV head and the blocks of the thread's next segment, whose keys are worth prefetching.
    next: (usize, &'a [u32]),
}

/// The two GEMMs of attention.
///
/// # Safety
/// For both methods: the processor has `S`, and whatever else they take.
trait Products {
    /// Scores at least the keys. The rest of their pages may hold anything, which stays in lanes of its own.
    unsafe fn score<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        queries: &[[f32; QUERY_STRIDE]; ROWS],
        segment: &Segment,
        scores: &mut [[f32; SCORES_STRIDE]; ROWS],
    );

    /// Sums the values of the keys by their `weights` into `out`, which is `[ROWS, padded_dim]`.
    unsafe fn weigh<E: Element, S: Simd, const ROWS: usize>(
        &mut self,
        task: &Segments<E>,
        weights: &[[f32; SCORES_STRIDE]; ROWS],
        segment: &Segment,
        out: &mut [f32],
    );
}

impl<E: Element> Segments<'_, E> {
    /// # Safety
    /// The processor has `S`, and what the `products` take.
    #[inline(always)]
    unsafe fn attend<S: Simd, const ROWS: usize>(
        &self,
        mut products: impl Products,
        workspace: &mut Workspace,
    ) {
        let (call, tile, dim) = (self.call, self.tile, self.call.shape.head_dim);
        let Workspace { queries, scores, part, whole } = workspace;
        let (queries, scores) = (&mut queries.as_chunks_mut().0[0], &mut scores.as_chunks_mut().0[0]);
        for (scaled, query) in queries.iter_mut().zip(tile.queries.clone()) {
            for (scaled, value) in scaled.iter_mut().zip(&call.queries[call.offset(tile, query)..][..dim]) {
                *scaled = value * call.scale;
            }
            // SAFETY: the caller vouches for `S`.
            unsafe { pair_up::<S>(scaled, dim) };
        }
        whole.reset(ROWS, call.padded_dim());
        part.values.resize(whole.values.len(), 0.0);
        let visible: [_; ROWS] = std::array::from_fn(|row| call.visible(tile, tile.queries.start + row));
        let all_keys = call.keys(tile);
        for segment in self.segments.clone() {
            // From here on, positions count from the segment's start.
            let base = segment * SEGMENT;
            let within = |range: Range<usize>| {
                range.start.clamp(base, base + SEGMENT) - base..range.end.clamp(base, base + SEGMENT) - base
            };
            let (table, keys) = (&tile.span.table[base / PAGE_TOKENS..], within(all_keys.clone()));
            let (next_tile, next) =
                if segment + 1 < self.segments.end { (tile, segment + 1) } else { self.next };
            let next = (next_tile.kv_head, call.blocks(next_tile, next));
            let (end, segment) = (keys.end.next_multiple_of(GROUP), Segment { table, keys, next });
            // SAFETY: by the caller's promise.
            unsafe { products.score::<E, S, ROWS>(self, queries, &segment, scores) };
            part.softmax::<S, ROWS, _>(scores, &visible.clone().map(within), end);
            for weights in scores.iter_mut() {
                // SAFETY: as above.
                unsafe { pair_up::<S>(weights, end) };
            }
            // SAFETY: as above.
            unsafe { products.weigh::<E, S, ROWS>(self, scores, &segment, &mut part.values) };
            whole.merge(part, call.padded_dim());
        }
    }

    #[inline(always)]
    fn page(&self, table: &[u32], position: usize) -> (&[E], &[E]) {
        self.call.page(table[position / PAGE_TOKENS], self.tile.kv_head)
    }
}

/// If `S` takes pairs, it makes those of the first `len` numbers, in their place. Zeros fill the last group.
///
/// # Safety
/// The processor has `S`.
#[inline(always)]
unsafe fn pair_up<S: Simd>(row: &mut [f32], len: usize) {
    if S::PAIRS {
        let row = &mut row[..len.next_multiple_of(GROUP)];
        row[len..].fill(0.0);
        let (pairs, row) = (row.len() / 2, row.as_mut_ptr());
        for at in (0..pairs).step_by(S::LANES) {
            // SAFETY: by the caller's promise, and the row has those whole vectors.
            unsafe { S::store(row.add(at), S::Base::load_rounded(row.add(2 * at))) };
        }
    }
}
