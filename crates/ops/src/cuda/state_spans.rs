//! A batch's runs over recurrent states, as the kernels take them.

use std::collections::HashMap;

use crate::StateSpan;
use crate::abi::{DELTA_STEP_ROWS, DELTA_TILE_ROWS, DeltaTile, StateSpan as DeviceSpan};
use crate::plan::{Capacity, Path};

/// The tables and stops of a step's runs.
#[derive(Default)]
pub struct StateWords {
    pub words: Vec<u32>,
    /// The place of each table, by its address on the host. A round's passes have the same few.
    tables: HashMap<usize, u32>,
}

impl StateWords {
    fn append(&mut self, part: &[u32]) -> u32 {
        self.words.extend(part);
        (self.words.len() - part.len()) as u32
    }

    fn table(&mut self, table: &[u32]) -> u32 {
        let place = *self.tables.entry(table.as_ptr().addr()).or_insert(self.words.len() as u32);
        if place as usize == self.words.len() { self.append(table) } else { place }
    }
}

/// The runs of a token and its drafts, and the longer ones. Their tables and stops are appended to `words`.
///
/// Without `delta_chunks`, each longer one is cut into pieces that `delta_step` takes one after another.
pub fn describe(runs: &[StateSpan], capacity: &Capacity, words: &mut StateWords) -> [Vec<DeviceSpan>; 2] {
    let (mut work, mut first_row) = ([Vec::new(), Vec::new()], 0);
    let (few, whole) = (DELTA_STEP_ROWS.min(1 + capacity.drafts), capacity.paths.uses(Path::DeltaChunks));
    for run in runs {
        let writes: Vec<[u32; 2]> =
            run.writes.iter().map(|&(rows, table)| [rows as u32, words.table(table)]).collect();
        let Some(&[rows, own_at]) = writes.last() else { continue };
        let mut source = run.source.map(|table| words.table(table));
        let piece = if whole { rows.max(1) } else { DELTA_STEP_ROWS as u32 };
        for begin in (0..rows).step_by(piece as usize) {
            let end = rows.min(begin + piece);
            let within = writes.iter().filter(|stop| (begin + 1..=end).contains(&stop[0]));
            let writes: Vec<u32> = within
                .chain((end < rows).then_some(&[end, own_at]))
                .flat_map(|&[at, table]| [at - begin, table])
                .collect();
            work[usize::from(run.rows() > few)].push(DeviceSpan {
                first_row: first_row + begin as i32,
                rows: (end - begin) as i32,
                source: source.replace(own_at).map_or(-1, |at| at as i32),
                writes: words.append(&writes) as i32,
                stop_count: writes.len() as i32 / 2,
            });
        }
        first_row += rows as i32;
    }
    if whole {
        // A block's time goes with its rows, and blocks start in order.
        work[1].sort_by_key(|work| std::cmp::Reverse(work.rows));
    }
    work
}

/// Cuts runs into tiles for the chunked kernels. No tile crosses one of the stops, which `words` has.
pub fn tiles(runs: &[DeviceSpan], words: &[u32]) -> Vec<DeltaTile> {
    let mut tiles = Vec::new();
    for (run, span) in (0..).zip(runs) {
        let mut first = 0;
        for &[end, _] in &words[span.writes as usize..].as_chunks().0[..span.stop_count as usize] {
            let (end, most) = (end as i32, DELTA_TILE_ROWS as i32);
            tiles.extend((first..end).step_by(DELTA_TILE_ROWS).map(|begin| DeltaTile {
                run,
                begin,
                rows: most.min(end - begin),
            }));
            first = end;
        }
    }
    tiles
}
