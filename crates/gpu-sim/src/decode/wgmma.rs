//! `wgmma` on 16-bit numbers, with the 128-byte swizzle.

use half::f16;

use super::{Decoded, Decoder, boxed, each, exactly};
use crate::error::fault;
use crate::machine::{ASYNC_ROW_BYTES, Action, Block, InFlight, Members, Slot, Trap, Warp};

const DEPTH: usize = 16;
const SWIZZLE_128: u64 = 1;

pub fn instruction(it: &mut Decoder) -> Decoded {
    it.require_sm_90a()?;
    it.require(&["sync", "aligned"])?;
    let run = match it.one_of(&["fence", "commit_group", "wait_group", "mma_async"])? {
        "fence" => boxed(|warp, _, _| {
            warp.wgmma.fence(warp.registers.0.len());
            Ok(())
        }),
        "commit_group" => boxed(|warp, _, _| {
            warp.wgmma.commit();
            Ok(())
        }),
        "wait_group" => {
            let newest = it.number()?;
            boxed(move |warp, block, _| {
                warp.wgmma.wait(newest, &mut warp.registers, block.shared, warp.first_thread / 32);
                Ok(())
            })
        }
        _ => {
            let gemm = Gemm::decode(it)?;
            boxed(move |warp, block, active| gemm.start(warp, block).map_err(|cause| Trap::of(active, cause)))
        }
    };
    Ok(Action::Together(Members::All, run))
}

/// Wraps any other instruction of a kernel that has `wgmma`, which must leave the registers of those in flight alone.
pub fn guarded(action: Action, is_move: bool, results: Vec<Slot>, sources: Vec<Slot>) -> Action {
    let check = move |warp: &mut Warp, active| {
        // A move of a whole register is only a new name for it.
        let renamed = if let (true, [_], &[source]) = (is_move, &results[..], &sources[..]) {
            Some(source)
        } else {
            None
        };
        if renamed.is_none() && sources.iter().any(|&slot| InFlight::is_ticket(&warp.registers[slot])) {
            return Err(Trap::of(active, "reads the result of a wgmma that has not been waited for".into()));
        }
        let needs_fence = renamed.is_none_or(|source| !warp.wgmma.is_fenced(source));
        results.iter().for_each(|&slot| warp.wgmma.note_write(slot, needs_fence));
        Ok(())
    };
    match action {
        Action::Each(run) => {
            each(move |warp, block, active| check(warp, active).and_then(|()| run(warp, block, active)))
        }
        Action::Together(members, run) => Action::Together(
            members,
            boxed(move |warp, block, active| check(warp, active).and_then(|()| run(warp, block, active))),
        ),
        other => other,
    }
}

enum Left {
    Registers([Slot; 4]),
    Shared { descriptor: Slot, transposed: bool },
}

struct Gemm {
    sums: Vec<Slot>,
    a: Left,
    b: Slot,
    b_transposed: bool,
    adds: (Slot, bool),
    is_bf16: bool,
}

impl Gemm {
    fn decode(it: &mut Decoder) -> Decoded<Self> {
        let sums = it.destinations()?;
        // The order of these modifiers matters, so they are matched whole.
        let [shape, "f32", input @ ("bf16" | "f16"), second] = it.modifiers[..] else { return it.unknown() };
        if shape != format!("m64n{}k{DEPTH}", 2 * sums.len()) || second != input {
            return it.unknown();
        }
        it.modifiers.clear();
        let (a, b, adds) = (it.sources()?, it.source()?, it.predicate()?);
        if (it.number()?, it.number()?) != (1, 1) {
            fault!("negated inputs are not modelled");
        }
        let a = match a[..] {
            [descriptor] => Left::Shared { descriptor, transposed: it.number()? == 1 },
            _ => Left::Registers(exactly(a)?),
        };
        Ok(Self { sums, a, b, b_transposed: it.number()? == 1, adds, is_bf16: input == "bf16" })
    }

    fn upcast(&self, bits: u16) -> f32 {
        if self.is_bf16 { f32::from_bits(u32::from(bits) << 16) } else { f16::from_bits(bits).to_f32() }
    }

    /// Returns `[DEPTH][count]` numbers, of the rows of A or the columns of B from `first` on.
    fn read(
        &self,
        (warp, block): (&mut Warp, &mut Block),
        (descriptor, transposed): (Slot, bool),
        (first, count): (usize, usize),
    ) -> Result<Vec<f32>, String> {
        let descriptor = warp.registers[descriptor][0];
        let [start, leading, stride] = [0, 16, 32].map(|bit| (descriptor >> bit & 0x3fff) as usize * 16);
        if descriptor >> 62 != SWIZZLE_128 || descriptor >> 49 & 7 != 0 {
            fault!(
                "only the 128-byte swizzle without a base offset is modelled, not the descriptor {descriptor:#x}"
            );
        }
        let (mut numbers, mut rows) = (vec![0.0; DEPTH * count], Vec::new());
        for piece in 0..DEPTH * count / 8 {
            // 16 bytes run along the depth, or if it is transposed, across it.
            let (depth, index) = if transposed {
                (piece / (count / 8), piece % (count / 8) * 8)
            } else {
                (piece % 2 * 8, piece / 2)
            };
            let at = first + index;
            let offset = match transposed {
                true => at / 64 * leading + at % 64 * 2 + depth / 8 * stride + depth % 8 * ASYNC_ROW_BYTES,
                false => at / 8 * stride + at % 8 * ASYNC_ROW_BYTES + depth * 2,
            };
            let plain = start + offset;
            let swizzled = plain ^ (plain >> 3 & 0x70);
            let (bytes, row) = block.shared.read_async(swizzled as u32, warp.first_thread)?;
            if rows.last() != Some(&row) {
                rows.push(row);
            }
            for (step, &pair) in bytes.as_chunks().0.iter().enumerate() {
                numbers[depth * count + index + if transposed { step } else { step * count }] =
                    self.upcast(u16::from_le_bytes(pair));
            }
        }
        warp.wgmma.hold_rows(rows.into_iter());
        Ok(numbers)
    }

    /// A warp has 16 of the rows, in the layout of `mma`.
    fn start(&self, warp: &mut Warp, block: &mut Block) -> Result<(), String> {
        let (columns, adds) = (2 * self.sums.len(), warp.truths(self.adds) != 0);
        let from_registers = if let Left::Registers(slots) = &self.a { &slots[..] } else { &[] };
        let inputs = from_registers.iter().chain(self.sums.iter().filter(|_| adds));
        if !inputs.copied().all(|slot| warp.wgmma.is_fenced(slot)) {
            fault!("takes a register that was written since the last wgmma.fence");
        }
        let a = match self.a {
            Left::Shared { descriptor, transposed } => {
                let first = warp.first_thread / 32 % 4 * 16;
                self.read((warp, block), (descriptor, transposed), (first, 16))?
            }
            Left::Registers(slots) => (0..DEPTH * 16)
                .map(|index| (index / 16, index % 16))
                .map(|(depth, row)| {
                    let pair = warp.registers[slots[depth / 8 * 2 + row / 8]][row % 8 * 4 + depth % 8 / 2];
                    self.upcast((pair >> (depth % 2 * 16)) as u16)
                })
                .collect(),
        };
        let b = self.read((warp, block), (self.b, self.b_transposed), (0, columns))?;
        let mut products = vec![0.0; 16 * columns];
        for (row, sums) in products.chunks_exact_mut(columns).enumerate() {
            for (depth, factors) in b.chunks_exact(columns).enumerate() {
                let weight = a[depth * 16 + row];
                sums.iter_mut().zip(factors).for_each(|(sum, factor)| *sum += weight * factor);
            }
        }
        for (index, &slot) in self.sums.iter().enumerate() {
            let mut sums = if adds { warp.wgmma.addend(&warp.registers[slot]) } else { [0.0; 32] };
            for (lane, sum) in sums.iter_mut().enumerate() {
                let row = lane / 4 + index % 4 / 2 * 8;
                let column = index / 4 * 8 + lane % 4 * 2 + index % 2;
                *sum += products[row * columns + column];
            }
            warp.registers[slot] = warp.wgmma.start(sums);
            warp.wgmma.note_write(slot, false);
        }
        Ok(())
    }
}
