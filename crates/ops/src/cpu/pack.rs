//! The layout of a weight in memory.
//!
//! A panel is 32 output channels. It holds one group per input, so a GEMM reads it front to back with the
//! channels in the vector lanes, and no sum ever crosses lanes. The runs of all panels are dealt in turn to a few
//! planes: a core gets up to half as much again from several streams of memory as from one.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{Result, Tensor, bail};

use super::Cpu;
use super::compress::{Codebook, Uncompressed};
use super::memory::Region;
use super::prefetch::Prefetch;
use super::qweight::{Code, RUN, Staging};
use super::scales::Scales;
use super::simd::{Element, GROUP, Kernel, Simd};

pub const PLANES: usize = 4;
const CODEBOOKS_AHEAD: usize = 32;

/// Planes take turns in the order 0, 1, 3, 2. At a constant stride, Zen 5's prefetcher would go on past the last one, and
/// evict useful lines for whatever lies there.
#[inline(always)]
pub fn plane_of(turn: usize) -> usize {
    let turn = turn % PLANES;
    turn ^ turn >> 1
}

pub struct Packed<C> {
    pub cpu: Cpu,
    pub outputs: usize,
    pub inputs: usize,
    /// In a panel.
    pub runs: usize,
    pub scales: Scales,
    /// For each run of each panel, if they are compressed.
    codebooks: Vec<Codebook>,
    /// The input that each column stands for, if they are not in order.
    pub input_order: Option<Vec<u32>>,
    planes: Region,
    plane_len: usize,
    code: PhantomData<C>,
}

impl<C: Code> Packed<C> {
    /// `fill` gets each panel's index, and its runs as zeros.
    pub fn new(
        cpu: &Cpu,
        shape: (usize, usize),
        fill: impl Fn(usize, &mut [&mut [C::Unit]]) -> io::Result<()> + Sync,
    ) -> Result<Self> {
        Self::with_codebooks(cpu, shape, |panel, runs| fill(panel, runs).map(|()| Vec::new()))
    }

    /// The same, where `fill` returns the codebooks of those runs.
    pub fn with_codebooks(
        cpu: &Cpu,
        (outputs, inputs): (usize, usize),
        fill: impl Fn(usize, &mut [&mut [C::Unit]]) -> io::Result<Vec<Codebook>> + Sync,
    ) -> Result<Self> {
        let (count, runs) = (outputs.div_ceil(GROUP), inputs.div_ceil(RUN));
        let plane_len = (count * runs).div_ceil(PLANES) * C::RUN_LEN;
        let planes = cpu.slabs.take(PLANES * plane_len * size_of::<C::Unit>())?;
        // SAFETY: the run lies within the region, which nothing reads yet, and is its panel's task's alone.
        let run = |index: usize| unsafe {
            let start = planes.start::<C::Unit>().add(place::<C>(index, plane_len));
            std::slice::from_raw_parts_mut(start, C::RUN_LEN)
        };
        let fill =
            |panel: usize| fill(panel, &mut Vec::from_iter((panel * runs..(panel + 1) * runs).map(run)));
        let mut codebooks = Vec::with_capacity(if C::HAS_CODEBOOKS { count * runs } else { 0 });
        for of_panel in cpu.pool.map(count, fill) {
            codebooks.extend(of_panel?);
        }
        let (cpu, scales) = (cpu.clone(), Scales::default());
        Ok(Self {
            cpu,
            outputs,
            inputs,
            runs,
            scales,
            codebooks,
            input_order: None,
            planes,
            plane_len,
            code: PhantomData,
        })
    }

    /// A row's numbers in the order of the columns, made in `room` if that differs.
    pub fn in_order<'a>(&self, row: &'a [f32], room: &'a mut Vec<f32>) -> &'a [f32] {
        let Some(order) = &self.input_order else { return row };
        room.clear();
        room.extend(order.iter().map(|&input| row[input as usize]));
        room
    }

    #[inline(always)]
    pub fn piece(&self, panel: usize, runs: Range<usize>) -> Runs<'_, C> {
        Runs {
            planes: &self.planes.as_slice()[..PLANES * self.plane_len],
            panel,
            panel_start: panel * self.runs,
            runs,
            scales: &self.scales,
            codebooks: &self.codebooks,
        }
    }
}

/// Where a run begins, counted over all panels.
#[inline(always)]
pub fn place<C: Code>(run: usize, plane_len: usize) -> usize {
    plane_of(run) * plane_len + run / PLANES * C::RUN_LEN
}

/// Consecutive runs of one panel, which its methods count from 0.
#[derive(Clone)]
pub struct Runs<'a, C: Code> {
    planes: &'a [C::Unit],
    panel: usize,
    /// Among the runs of all panels.
    panel_start: usize,
    /// Within the panel.
    runs: Range<usize>,
    scales: &'a Scales,
    codebooks: &'a [Codebook],
}

impl<'a, C: Code> Runs<'a, C> {
    #[inline(always)]
    pub fn unscaled(planes: &'a [C::Unit], len: usize) -> Self {
        Self { planes, panel: 0, panel_start: 0, runs: 0..len, scales: Scales::NONE, codebooks: &[] }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.runs.end - self.runs.start
    }

    /// Among the runs of all panels.
    #[inline(always)]
    fn index(&self, run: usize) -> usize {
        self.panel_start + self.runs.start + run
    }

    #[inline(always)]
    fn offset(&self, run: usize) -> usize {
        place::<C>(self.index(run), self.planes.len() / PLANES)
    }

    #[inline(always)]
    pub fn at(&self, run: usize) -> *const C::Unit {
        self.planes.as_ptr().wrapping_add(self.offset(run))
    }

    /// Notes the table of a compressed run, or returns the run if that has none.
    #[inline(always)]
    fn look_up(&self, run: usize, room: &mut Staging) -> Option<Uncompressed<'a>> {
        match C::HAS_CODEBOOKS.then(|| &self.codebooks[self.index(run)])? {
            Codebook::Table(table) => {
                room.high_bytes = *table;
                None
            }
            Codebook::Overflow(overflow) => {
                let in_place = bytemuck::cast_slice(&self.planes[self.offset(run)..][..C::RUN_LEN]);
                Some(Uncompressed { in_place, overflow: &overflow[..] })
            }
        }
    }

    /// Comes before the loads of a run. If a compressed weight keeps that as it is, it returns what to load instead.
    ///
    /// # Safety
    /// The processor has `S`, and `run` is one of these.
    #[inline(always)]
    pub unsafe fn stage<S: Simd>(&self, run: usize, room: &mut Staging) -> Option<Uncompressed<'a>> {
        // SAFETY: by the caller's promise.
        unsafe {
            C::stage::<S>(self.at(run), room);
            if C::HAS_CODEBOOKS {
                let coming = self.index(run + CODEBOOKS_AHEAD);
                S::prefetch(self.codebooks.as_ptr().wrapping_add(coming).cast());
            }
        }
        self.look_up(run, room)
    }

    /// For a pass over these, of the runs that lie so many `ahead`.
    #[inline(always)]
    pub fn prefetch(&self, ahead: usize) -> Prefetch {
        let (bytes, first) = (C::RUN_BYTES / PLANES, self.index(ahead));
        Prefetch {
            start: self.planes.as_ptr().cast::<u8>().wrapping_add(first * bytes),
            plane_bytes: size_of_val(self.planes) / PLANES,
            bytes,
        }
    }

    /// What a run's codes for the channels `lane..` and `HALF + lane..` are multiplied by, and what is then added.
    ///
    /// # Safety
    /// The processor has `S`, `run` is one of these, and `lane + S::LANES <= HALF`.
    #[inline(always)]
    pub unsafe fn factors<S: Simd>(&self, run: usize, lane: usize) -> [[S::Vector; 2]; 2] {
        // SAFETY: by the caller's promise.
        unsafe {
            if C::SHORTFALL.is_none() {
                return [[S::splat(1.0); 2], [S::splat(0.0); 2]];
            }
            let [scales, offsets] = self.scales.load::<S, C>(self.panel, self.runs.start + run, lane);
            [C::refine::<S>(self.at(run), lane, scales), offsets]
        }
    }
}

/// From a panel's rows to its runs. Interleaving the halves of a run moves the top bit of each index to the bottom,
/// so five rounds swap channels and inputs, with nothing but moves that the compiler vectorises.
pub struct Transpose<'a, 'b, E> {
    pub rows: &'a [E],
    pub runs: &'a mut [&'b mut [E]],
}

impl<E: Element> Kernel for Transpose<'_, '_, E> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        let Self { rows, runs } = self;
        let inputs = rows.len() / GROUP;
        let mut buffers = [[E::zeroed(); RUN * GROUP]; 2];
        for (first, run) in (0..).step_by(RUN).zip(runs) {
            let [from, to] = &mut buffers;
            let (mut from, mut to) = (from, to);
            for (channel, row) in rows.chunks_exact(inputs).enumerate() {
                let place = &mut from.as_chunks_mut::<RUN>().0[E::place(channel)];
                match row[first..].first_chunk() {
                    Some(whole) => *place = *whole,
                    None => *place = std::array::from_fn(|at| *row.get(first + at).unwrap_or(&E::zeroed())),
                }
            }
            for _ in 0..GROUP.ilog2() {
                let (low, high) = from.split_at(from.len() / 2);
                for ((pair, &low), &high) in to.as_chunks_mut().0.iter_mut().zip(low).zip(high) {
                    *pair = [low, high];
                }
                (from, to) = (to, from);
            }
            run.copy_from_slice(from);
        }
    }
}

/// [`Code::arrange_pairs`] for a panel's runs.
pub struct ArrangePairs<'a, 'b, C: Code>(pub &'a mut [&'b mut [C::Unit]]);

impl<C: Code> Kernel for ArrangePairs<'_, '_, C> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<S: Simd>(self) {
        for run in self.0 {
            C::arrange_pairs(run);
        }
    }
}

impl<C: Code> Packed<C> {
    /// The rows at these indices. `expand` makes `N` numbers of each that is stored.
    pub fn gather<const N: usize>(
        &self,
        ids: &[u32],
        expand: impl Fn(f32) -> [f32; N] + Sync,
    ) -> Result<Tensor> {
        if C::SHORTFALL.is_some() {
            bail!("an embedding cannot be quantized");
        }
        let [out] = self.cpu.by_rows((ids.len(), N * self.inputs), |row, [out]| {
            let Some(id) = Some(ids[row] as usize).filter(|&id| id < self.outputs) else { return };
            let (panel, channel, mut staged) =
                (self.piece(id / GROUP, 0..self.runs), id % GROUP, Staging::EMPTY);
            for (run, out) in out.as_chunks_mut().0.chunks_mut(RUN).enumerate() {
                let (uncompressed, run) =
                    (panel.look_up(run, &mut staged), &panel.planes[panel.offset(run)..]);
                for (input, out) in out.iter_mut().enumerate() {
                    *out = expand(match uncompressed {
                        Some(run) => run.group(input)[channel],
                        None => C::number(run, &staged, input, channel).unwrap_or_default(),
                    });
                }
            }
        })?;
        Ok(out)
    }
}
