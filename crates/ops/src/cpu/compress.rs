//! Lossless compression of a BF16 weight to 12 bits a number, since decoding waits for memory.
//!
//! A number's high byte is its sign and most of its exponent, and a run of 1,024 trained weights rarely has over 16 different
//! ones. So a run keeps its low bytes, and a nibble for each number that indexes a table of high bytes. A run with more, about
//! one in 400, is kept as it is.

use super::qweight::{Code, RUN, Staging};
use super::simd::pairs::pair_place;
use super::simd::{GROUP, HALF, Kernel, PairOps, Simd};

/// A run has a pair of inputs for each step.
const NUMBERS_PER_STEP: usize = 2 * GROUP;
const NUMBERS: usize = RUN * NUMBERS_PER_STEP;
/// Those of an uncompressed run that fit the room of a compressed one.
const STEPS_IN_PLACE: usize = Compressed::RUN_LEN / size_of::<[f32; GROUP]>();

pub type HighBytes = [u8; 16];

/// What a compressed weight keeps beside each of its runs.
pub enum Codebook {
    Table(HighBytes),
    /// The run is not compressed, and these are its steps that it has no room for.
    Overflow(Box<[[f32; GROUP]; RUN - STEPS_IN_PLACE]>),
}

/// A run with too many different high bytes.
#[derive(Clone, Copy)]
pub struct Uncompressed<'a> {
    pub in_place: &'a [[f32; GROUP]],
    pub overflow: &'a [[f32; GROUP]],
}

impl<'a> Uncompressed<'a> {
    #[inline(always)]
    pub fn group(self, step: usize) -> &'a [f32; GROUP] {
        step.checked_sub(STEPS_IN_PLACE).map_or_else(|| &self.in_place[step], |step| &self.overflow[step])
    }
}

/// Each two steps of a run are their nibbles and then their low bytes, so that it is read front to back. Both are in
/// the order of [`pair_place`].
#[derive(Clone)]
pub struct Compressed;

impl Code for Compressed {
    type Unit = u8;
    const RUN_LEN: usize = NUMBERS + NUMBERS / 2;
    const HAS_CODEBOOKS: bool = true;

    #[inline(always)]
    unsafe fn load<S: Simd>(run: *const u8, staged: &Staging, step: usize, lane: usize) -> [S::Vector; 2] {
        // SAFETY: the run has those bytes for each step, and staging it has noted its table.
        unsafe {
            let [low, nibbles] = places(step);
            let [low, nibbles] = [run.add(low + 4 * lane), run.add(nibbles + 4 * lane)];
            S::Base::decompress(low, nibbles, step % 2 == 1, &staged.high_bytes)
        }
    }

    #[inline(always)]
    fn number(run: &[u8], staged: &Staging, step: usize, channel: usize) -> Option<f32> {
        let at = pair_place(channel % HALF, channel / HALF);
        let [low, nibbles] = places(step).map(|place| &run[place + at..]);
        let high = |index: usize| staged.high_bytes[usize::from(nibbles[index] >> (step % 2 * 4) & 15)];
        Some(f32::from_le_bytes([low[0], high(0), low[1], high(1)]))
    }
}

/// Of a step's low bytes and of its nibbles.
#[inline(always)]
fn places(step: usize) -> [usize; 2] {
    let nibbles = step / 2 * 3 * NUMBERS_PER_STEP;
    [nibbles + (1 + step % 2) * NUMBERS_PER_STEP, nibbles]
}

/// Compresses the runs of a panel.
pub struct Compress<'a, 'b> {
    pub pairs: &'a [[f32; RUN * GROUP]],
    pub runs: &'a mut [&'b mut [u8]],
}

impl Kernel for Compress<'_, '_> {
    type Output = Vec<Codebook>;

    #[inline(always)]
    unsafe fn run<S: Simd>(self) -> Vec<Codebook> {
        let mut codebooks = Vec::with_capacity(self.pairs.len());
        for (pairs, run) in self.pairs.iter().zip(self.runs) {
            codebooks.push(compress(pairs, run));
        }
        codebooks
    }
}

#[inline(always)]
fn compress(pairs: &[f32; RUN * GROUP], run: &mut [u8]) -> Codebook {
    let (mut ordered, mut low, mut high) = ([[[0.0; 4]; 8]; RUN], [0; NUMBERS], [0; NUMBERS]);
    for (ordered, step) in ordered.iter_mut().zip(pairs.as_chunks::<4>().0.as_chunks::<8>().0) {
        *ordered = [step[0], step[4], step[1], step[5], step[2], step[6], step[3], step[7]];
    }
    for ((low, high), number) in low.iter_mut().zip(&mut high).zip(bytemuck::cast_slice::<_, u16>(&ordered)) {
        [*low, *high] = number.to_le_bytes();
    }
    let Some(table) = distinct(&high) else {
        let (in_place, overflow) = pairs.split_at(STEPS_IN_PLACE * GROUP);
        run.copy_from_slice(bytemuck::cast_slice(in_place));
        return Codebook::Overflow(Box::new(overflow.as_chunks().0.as_chunks().0[0]));
    };
    let [low, high] = [&low, &high].map(|bytes| bytes.as_chunks::<NUMBERS_PER_STEP>().0.as_chunks::<2>().0);
    let steps = run.as_chunks_mut::<NUMBERS_PER_STEP>().0.as_chunks_mut::<3>().0;
    for (([nibbles, own @ ..], low), [even, odd]) in steps.iter_mut().zip(low).zip(high) {
        *own = *low;
        for at in 0..NUMBERS_PER_STEP {
            nibbles[at] = index_in(&table, even[at]) | index_in(&table, odd[at]) << 4;
        }
    }
    Codebook::Table(table)
}

/// In rising order and padded with 255, unless there are too many. It takes a pass for each, which unlike a histogram is
/// vectorised.
#[inline(always)]
fn distinct(bytes: &[u8; NUMBERS]) -> Option<HighBytes> {
    let (mut table, mut floor) = ([u8::MAX; _], 0u8);
    for entry in &mut table {
        // Those below the floor wrap around, to beyond all others.
        let gap = bytes.iter().fold(u8::MAX, |gap, byte| gap.min(byte.wrapping_sub(floor)));
        let Some(next) = floor.checked_add(gap) else { break };
        (*entry, floor) = (next, next.saturating_add(1));
    }
    (bytes.iter().fold(0, |top: u8, &byte| top.max(byte)) <= table[15]).then_some(table)
}

#[inline(always)]
fn index_in(table: &HighBytes, byte: u8) -> u8 {
    table.iter().fold(0, |index, &entry| index + u8::from(entry < byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_holds_any_16_bytes_and_no_more() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..2000 {
            let mut chosen = Vec::from_iter(0..=u8::MAX);
            // Often with both ends, at which the search wraps around.
            chosen.swap(1, 255);
            rng.shuffle(&mut chosen[round % 3..]);
            chosen.truncate(rng.usize(1..20));
            let table = distinct(&std::array::from_fn(|at| chosen[at % chosen.len()]));
            assert_eq!(table.is_some(), chosen.len() <= 16, "{chosen:?}");
            for (table, &byte) in table.iter().cycle().zip(&chosen) {
                assert_eq!(table[usize::from(index_in(table, byte))], byte);
            }
        }
    }
}
