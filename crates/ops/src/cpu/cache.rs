//! The layout of the KV cache, and the write into it.
//!
//! A block holds, for each layer and KV head, a page of keys and then a page of values. Both are laid out for
//! lanes that run across outputs: a group of keys is two dimensions of all 16 tokens, and a group of values is
//! 32 dimensions of one token.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};

use super::memory::Region;
use super::prefetch::prefetch_for_writing;
use super::simd::{Element, GROUP, HALF};
use super::{Cpu, Floats, attention, delta, math};
use crate::attention::HEAD_PADDING;
use crate::host::{HostCache, HostKvLayer};
use crate::{
    BlockCopy, CacheShape, DeltaShape, DeltaWeights, KvGroup, Norm, PAGE_TOKENS, QkNorm, Softmax, StateSpan,
};

pub const MAX_HEAD_DIM: usize = 512;
const _: () = assert!(HEAD_PADDING == GROUP);
const _: () = assert!(PAGE_TOKENS == HALF, "a page's tokens fill the lanes of half a group");

/// Numbers in one head's page of keys, or of values.
fn page_len(group: &KvGroup) -> usize {
    group.head_dim.next_multiple_of(GROUP) * PAGE_TOKENS
}

/// Elements that one layer has in a block, which are enough for the widest group.
fn layer_len(shape: &CacheShape) -> usize {
    shape.groups.iter().map(|group| 2 * group.kv_heads * page_len(group)).max().unwrap_or(0)
}

pub fn block_bytes(shape: &CacheShape) -> usize {
    shape.layers * layer_len(shape) * shape.precision.bytes()
}

pub struct PagedCache<E> {
    pub cpu: Cpu,
    shape: CacheShape,
    blocks: usize,
    layer_len: usize,
    arena: Region,
    /// The second tier, and its number of blocks.
    offloaded: Option<(Region, usize)>,
    element: PhantomData<E>,
}

impl<E: Element> PagedCache<E> {
    pub fn new(cpu: &Cpu, shape: &CacheShape, blocks: usize) -> Result<Self> {
        let is_unusable = |dim: &usize| !dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(dim);
        if let Some(dim) = shape.groups.iter().map(|group| group.head_dim).find(is_unusable) {
            bail!("the head size must be even and at most {MAX_HEAD_DIM}, not {dim}");
        }
        let arena = Region::reserve(block_bytes(shape).saturating_mul(blocks))?;
        Ok(Self {
            cpu: cpu.clone(),
            shape: shape.clone(),
            blocks,
            layer_len: layer_len(shape),
            arena,
            offloaded: None,
            element: PhantomData,
        })
    }

    #[inline(always)]
    fn offset(&self, block: usize, layer: usize, group: &KvGroup, head: usize) -> usize {
        assert!(
            block < self.blocks
                && layer < self.shape.layers
                && (head + 1) * 2 * page_len(group) <= self.layer_len
        );
        (block * self.shape.layers + layer) * self.layer_len + head * 2 * page_len(group)
    }

    /// One head's keys and values.
    #[inline(always)]
    pub fn page(&self, block: u32, layer: usize, group: &KvGroup, head: usize) -> (&[E], &[E]) {
        let len = page_len(group);
        self.arena.as_slice()[self.offset(block as usize, layer, group, head)..][..2 * len].split_at(len)
    }

    /// Asks to own what a token's keys and values are stored in. In decoding, each is in a block that has left the caches.
    #[inline(always)]
    fn prefetch(
        &self,
        (block, slot): (usize, usize),
        HostKvLayer { layer, first_head, group, .. }: HostKvLayer,
    ) {
        for head in first_head..first_head + group.kv_heads {
            let (keys, values) = self.page(block as u32, layer, &group, head);
            prefetch_for_writing(keys.as_ptr(), keys.len());
            for tokens in values.chunks(PAGE_TOKENS * GROUP) {
                prefetch_for_writing(tokens[slot * GROUP..].as_ptr(), GROUP);
            }
        }
    }

    /// # Safety
    /// Nothing else reads or writes this slot meanwhile.
    #[inline(always)]
    unsafe fn store(
        &self,
        (block, slot): (usize, usize),
        HostKvLayer { layer, first_head, group, scales, .. }: HostKvLayer,
        head: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let keys = self.arena.start::<E>().wrapping_add(self.offset(block, layer, &group, first_head + head));
        let values = keys.wrapping_add(page_len(&group));
        for (index, (key, value)) in key.chunks(GROUP).zip(value.chunks(GROUP)).enumerate() {
            let (key, value) = (narrow::<E>(key, scales[0]), narrow::<E>(value, scales[1]));
            let mut placed = [E::zeroed(); GROUP];
            for (dim, value) in value.into_iter().enumerate() {
                placed[E::place(dim)] = value;
            }
            // SAFETY: `offset` checked the page, which is padded to whole groups of dimensions.
            unsafe {
                values.add((index * PAGE_TOKENS + slot) * GROUP).cast::<[E; GROUP]>().write(placed);
                let keys = keys.add(index * HALF * GROUP + E::place(slot));
                for (pair, &[even, odd]) in key.as_chunks().0.iter().enumerate() {
                    *keys.add(pair * GROUP) = even;
                    *keys.add(pair * GROUP + E::place(HALF)) = odd;
                }
            }
        }
    }
}

/// Up to a group of numbers as the cache has them, padded with zeros.
#[inline(always)]
fn narrow<E: Element>(wide: &[f32], scale: f32) -> [E; GROUP] {
    let (mut whole, mut narrow) = ([0.0; GROUP], [E::zeroed(); GROUP]);
    match wide.first_chunk() {
        Some(group) => whole = *group,
        None => whole[..wide.len()].copy_from_slice(wide),
    }
    for dim in 0..GROUP {
        narrow[dim] = E::downcast(whole[dim] / scale);
    }
    narrow
}

#[inline(always)]
fn norm_and_rotate(head: &[f32], norm: Option<(&[f32], f32)>, rotation: &[f32], out: &mut [f32]) {
    match norm {
        Some((weight, eps)) => math::rms_norm(head, weight, eps, out),
        None => out.copy_from_slice(head),
    }
    let rotate = |a: f32, b: f32, cos: f32, sin: f32| (a * cos - b * sin, b * cos + a * sin);
    let (cos, sin) = rotation.split_at(rotation.len() / 2);
    let (first, second) = out.split_at_mut(cos.len());
    // In whole vectors, since the compiler's own loop would be longer than most heads.
    let whole = cos.len() / HALF * HALF;
    for at in (0..whole).step_by(HALF) {
        let vector = |numbers: &[f32]| -> [f32; HALF] { numbers[at..at + HALF].as_chunks().0[0] };
        let (mut a, mut b, cos, sin) = (vector(first), vector(second), vector(cos), vector(sin));
        for lane in 0..HALF {
            (a[lane], b[lane]) = rotate(a[lane], b[lane], cos[lane], sin[lane]);
        }
        first[at..at + HALF].copy_from_slice(&a);
        second[at..at + HALF].copy_from_slice(&b);
    }
    for at in whole..cos.len() {
        (first[at], second[at]) = rotate(first[at], second[at], cos[at], sin[at]);
    }
}

fn borrow<'a>(norm: Option<Norm<'a>>) -> Result<Option<(Floats<'a>, f32)>> {
    norm.map(|norm| Ok((Floats::of(norm.weight)?, norm.eps))).transpose()
}

impl<E: Element> HostCache for PagedCache<E> {
    fn write(
        &mut self,
        kv_layer: HostKvLayer,
        qkv: &Tensor,
        norm: Option<QkNorm>,
        cos_sin: &Tensor,
    ) -> Result<Tensor> {
        let (slots, (rows, width), turned) =
            (kv_layer.slots().collect::<Vec<_>>(), qkv.dims2()?, cos_sin.dim(1)?);
        let (dim, kv_width) = (kv_layer.group.head_dim, kv_layer.group.kv_heads * kv_layer.group.head_dim);
        if rows != slots.len() || width != kv_layer.group.projected_width(kv_layer.projected) || turned > dim
        {
            bail!("write: {:?} does not fit the batch or {:?}", qkv.shape(), kv_layer.group);
        }
        let (qkv, cos_sin) = (&*Floats::of(qkv)?, &*Floats::of(cos_sin)?);
        let norms = [borrow(norm.map(|norm| norm.query))?, borrow(norm.map(|norm| norm.key))?];
        let [query_norm, key_norm] =
            norms.each_ref().map(|norm| norm.as_ref().map(|(weight, eps)| (&**weight, *eps)));
        let value_eps = norm.filter(|norm| norm.norms_values).map(|norm| norm.key.eps);
        let [queries] = self.cpu.by_costly_rows(
            (rows, kv_layer.group.heads * dim),
            // A token's key has two numbers in each cache line of its page.
            width + PAGE_TOKENS * kv_width,
            #[inline(always)]
            |row, [out]| {
                if let Some(&next) = slots.get(row + 1).filter(|next| next.0 != slots[row].0) {
                    self.prefetch(next, kv_layer);
                }
                let (queries, rest) =
                    qkv[row * width..][..width].split_at(width - kv_layer.projected as usize * kv_width);
                let (keys, values) =
                    (&rest[..kv_width.min(rest.len())], &rest[rest.len().saturating_sub(kv_width)..]);
                let rotation = &cos_sin[row * turned..][..turned];
                for (query, out) in
                    queries.chunks_exact(kv_layer.group.query_stride()).zip(out.chunks_exact_mut(dim))
                {
                    norm_and_rotate(&query[..dim], query_norm, rotation, out);
                }
                let (rotated, normed) = (&mut [0.0; MAX_HEAD_DIM][..dim], &mut [0.0; MAX_HEAD_DIM][..dim]);
                for (head, (key, mut value)) in
                    keys.chunks_exact(dim).zip(values.chunks_exact(dim)).enumerate()
                {
                    norm_and_rotate(key, key_norm, rotation, rotated);
                    if let Some(eps) = value_eps {
                        math::rms_norm(value, &[1.0; MAX_HEAD_DIM], eps, normed);
                        value = normed;
                    }
                    // SAFETY: we hold the cache exclusively, and no two rows of a batch have the same slot.
                    unsafe { self.store(slots[row], kv_layer, head, rotated, value) };
                }
            },
        )?;
        Ok(queries)
    }

    fn attend(&self, kv_layer: HostKvLayer, queries: &Tensor, softmax: Softmax) -> Result<Tensor> {
        attention::attend(self, kv_layer, queries, softmax)
    }

    fn gated_delta_rule(
        &mut self,
        layer: usize,
        runs: &[StateSpan],
        projected: &Tensor,
        weights: DeltaWeights,
    ) -> Result<Tensor> {
        let shape = DeltaShape::checked(self.shape.delta, layer, projected, weights)?;
        let cells = delta::Cells::new(shape, block_bytes(&self.shape))?;
        StateSpan::check(runs, projected.dim(0)?, cells.blocks(), self.blocks)?;
        delta::gated_delta_rule(&self.cpu, &mut self.arena, cells.of_layer(layer), runs, projected, weights)
    }

    fn shift(&mut self, runs: &[StateSpan], x: &Tensor) -> Result<Tensor> {
        let cells = delta::Cells::new(DeltaShape::carrying(self.shape.delta, x)?, block_bytes(&self.shape))?;
        StateSpan::check(runs, x.dim(0)?, cells.blocks(), self.blocks)?;
        delta::shift(&mut self.arena, cells, runs, x)
    }

    fn add_host_blocks(&mut self, blocks: usize) -> Result<()> {
        self.offloaded = Some((Region::reserve(block_bytes(&self.shape).saturating_mul(blocks))?, blocks));
        Ok(())
    }

    fn copy_blocks(&mut self, copy: BlockCopy) -> Result<()> {
        let Some((offloaded, host_blocks)) = &mut self.offloaded else {
            bail!("the cache has no second tier")
        };
        copy.check([self.blocks, *host_blocks])?;
        let size = block_bytes(&self.shape);
        for &[block, host_block] in copy.pairs {
            let own = &mut self.arena.as_bytes_mut()[block as usize * size..][..size];
            let other = &mut offloaded.as_bytes_mut()[host_block as usize * size..][..size];
            if copy.to_host { other.copy_from_slice(own) } else { own.copy_from_slice(other) }
        }
        Ok(())
    }
}
