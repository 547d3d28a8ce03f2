//! Runs a decoded kernel: one block at a time, and in a block one warp at a time, from wait to wait.

mod block;
mod census;
mod ordering;
mod overlap;
mod shared;
mod space;
mod warp;
mod wgmma;

use std::collections::VecDeque;
use std::ops::Range;

pub use block::Block;
pub use census::{Access, Census};
pub use overlap::RecentWrites;
pub use shared::{ASYNC_ROW_BYTES, Shared, Writing};
pub use space::{Space, aligned, copied};
use warp::{Register, Stop};
pub use warp::{Warp, lanes_of, per_lane, uniform};
pub use wgmma::InFlight;

use crate::memory::{Memory, POISON};
use crate::ptx::Module;

/// One register of every lane in a warp.
pub type Lanes = [u64; 32];
pub type Mask = u32;
/// An index into a warp's registers.
pub type Slot = usize;
/// A memory operand: the register with its base, and an offset.
pub type Address = (Slot, u64);
pub type Run = Box<dyn Fn(&mut Warp, &mut Block, Mask) -> Result<(), Trap> + Send>;

pub struct Trap {
    pub lane: usize,
    pub cause: String,
}

impl Trap {
    /// Blames the first of some lanes.
    pub fn of(lanes: Mask, cause: String) -> Self {
        Self { lane: lanes.trailing_zeros() as usize, cause }
    }
}

pub struct Operation {
    pub line: u32,
    /// A predicate, and whether it is negated.
    pub guard: Option<(Slot, bool)>,
    pub action: Action,
}

pub enum Action {
    Each(Run),
    /// Waits until its members have arrived.
    Together(Members, Run),
    /// Sets this predicate. If it is false in any lane, the other warps get a turn.
    Poll(Slot, Run),
    Branch(usize),
    Exit,
    BlockBarrier,
}

#[derive(Clone, Copy)]
pub enum Members {
    All,
    Alive,
    Named(Slot),
}

/// What a slot holds before a block starts. An index is an axis: 0 for x, up to 2 for z.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Number(u64),
    Lane,
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    /// Whether it is a programmatic dependent launch.
    pub overlaps: bool,
}

pub struct Kernel {
    pub code: Vec<Operation>,
    pub slots: usize,
    pub presets: Vec<(Slot, Preset)>,
    pub parameters: Vec<Range<usize>>,
    /// Each shared variable's address and size. A size of zero stands for the launch's dynamic shared memory.
    pub shared: Vec<(u32, usize)>,
    pub local_per_thread: usize,
    pub most_threads: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    /// Kept from launch to launch, since filling in their constants takes longer than many kernels do.
    pub warps: Vec<Warp>,
}

impl Kernel {
    pub fn run(
        &mut self,
        module: &Module,
        (shape, first_block): (Shape, usize),
        parameters: &[u8],
        (memory, recent_writes): (&mut Memory, Option<&mut RecentWrites>),
        shared: &mut Shared,
        census: Option<&mut Census>,
    ) -> Result<(), String> {
        let threads = shape.block.iter().product::<u32>() as usize;
        let mut warps = self.prepare_warps(shape, threads.div_ceil(32));
        let sized = |&(address, size)| (address, if size == 0 { shape.dynamic_shared } else { size });
        shared.arrange(self.shared.iter().map(sized));
        let (local, local_per_thread) = (vec![0; threads * self.local_per_thread], self.local_per_thread);
        let mut block = Block {
            memory,
            shared,
            census,
            parameters,
            local,
            local_per_thread,
            recent_writes,
            overlaps: shape.overlaps,
            waited: 0,
            has_waited: false,
        };
        let axes = self.presets.iter().filter_map(|&(slot, preset)| match preset {
            Preset::Block(axis) => Some((slot, axis)),
            _ => None,
        });
        let axes: Vec<(Slot, usize)> = axes.collect();

        // Some blocks run before both their neighbours and some after, so a kernel that relies on an order fails.
        let count: usize = shape.grid.iter().map(|&extent| extent as usize).product();
        for index in
            (1..count).step_by(2).rev().chain((0..count).step_by(2)).filter(|&index| index >= first_block)
        {
            let place = coordinates(index, shape.grid);
            let used = &mut warps[..threads.div_ceil(32)];
            for warp in used.iter_mut() {
                warp.start(Mask::MAX >> (warp.first_thread + 32).saturating_sub(threads));
                axes.iter().for_each(|&(slot, axis)| warp.registers[slot] = [place[axis]; 32]);
            }
            if let Err((thread, at, cause)) = self.run_block(used, &mut block, index % 2 == 0) {
                *block.shared = Shared::default();
                let (line, text) = (self.code[at].line, module.line(self.code[at].line));
                return Err(format!("block {place:?}, thread {thread}, PTX line {line} `{text}`: {cause}"));
            }
        }
        self.warps = warps;
        if shape.overlaps && !block.has_waited && first_block == 0 {
            return Err(
                "no thread runs griddepcontrol.wait, so the next kernel could overtake earlier ones".into()
            );
        }
        Ok(())
    }

    fn prepare_warps(&mut self, shape: Shape, count: usize) -> Vec<Warp> {
        let mut warps = std::mem::take(&mut self.warps);
        let kept = warps.len();
        warps.resize_with(count.max(kept), Warp::default);
        for (index, warp) in warps[..count].iter_mut().enumerate() {
            warp.first_thread = 32 * index;
            warp.registers.0.resize(self.slots, Register([u64::MAX; 32]));
            for &(slot, preset) in &self.presets {
                warp.registers[slot] = match preset {
                    Preset::Number(number) if index >= kept => [number; 32],
                    Preset::Number(_) | Preset::Block(_) => continue,
                    Preset::Lane => per_lane(|lane| lane as u64),
                    Preset::Thread(axis) => {
                        per_lane(|lane| coordinates(32 * index + lane, shape.block)[axis])
                    }
                    Preset::BlockSize(axis) => [shape.block[axis].into(); 32],
                    Preset::GridSize(axis) => [shape.grid[axis].into(); 32],
                };
            }
        }
        warps
    }

    /// An error gives the thread, the index of the operation and the cause.
    fn run_block(
        &self,
        warps: &mut [Warp],
        block: &mut Block,
        backwards: bool,
    ) -> Result<(), (usize, usize, String)> {
        block.shared.start_block();
        block.local.fill(POISON);
        loop {
            let (mut barrier, count) = (None, warps.len());
            let mut turns: VecDeque<usize> =
                (0..count).map(|turn| if backwards { count - 1 - turn } else { turn }).collect();
            while let Some(turn) = turns.pop_front() {
                let warp = &mut warps[turn];
                block.waited = warp.waited;
                let stop = warp.run(&self.code, block);
                match stop.map_err(|(at, Trap { lane, cause })| (warp.first_thread + lane, at, cause))? {
                    Stop::Ended => {}
                    Stop::Polling => turns.push_back(turn),
                    Stop::AtBarrier(at) => match barrier.replace(at) {
                        Some(other) if other != at => {
                            let cause = format!(
                                "divergent barrier: another warp waits at line {}",
                                self.code[other].line
                            );
                            return Err((warp.first_thread, at, cause));
                        }
                        _ => {}
                    },
                }
            }
            if barrier.is_none() {
                break;
            }
            block.shared.block_barrier();
        }
        if block.shared.is_dirty() {
            warps.iter_mut().for_each(|warp| warp.land_copies(block.shared, Mask::MAX, None));
        }
        Ok(())
    }
}

fn coordinates(index: usize, [width, height, _]: [u32; 3]) -> [u64; 3] {
    let (index, width, height) = (index as u64, u64::from(width), u64::from(height));
    [index % width, index / width % height, index / (width * height)]
}
