//! The device as the driver presents it, in safe Rust.

mod capture;
mod collectives;
mod gemm;
mod modules;
mod pinned;
mod scaled_gemm;
mod scales;
mod streams;
mod transfers;

use std::collections::HashMap;
use std::io::Write;

use collectives::Communicator;
pub use collectives::{Collective, Operation};
pub use gemm::{Element, Gemm, Matrix};
use modules::{Function, Loaded};
use pinned::Pinned;
pub use scales::{ScaleMode, Scales};
use streams::{Event, Stream, Work};
pub use transfers::Place;

use crate::card::Card;
use crate::error::{Result, fault};
pub use crate::machine::Shape;
use crate::machine::Shared;
use crate::memory::Memory;

/// Names a stream, an event or the like. None is used twice, so a stale one is always noticed.
pub type Handle = usize;

const SERIES_SHIFT: u32 = 32;
const ORDINAL_SHIFT: u32 = 40;

/// The device that has given out a handle. The default stream is every device's.
pub(crate) fn owner_of(handle: Handle) -> Option<usize> {
    (handle != Device::DEFAULT_STREAM).then_some(handle >> ORDINAL_SHIFT)
}

pub struct Device {
    pub card: Card,
    /// Gets a line of counts for each kernel that runs.
    pub census: Option<Box<dyn Write + Send>>,
    /// Whether a planted hang has begun, after which the card never gets to another collective.
    pub hangs: bool,
    memory: Memory,
    shared: Shared,
    pinned: Table<Pinned>,
    streams: Table<Stream>,
    events: Table<Event>,
    graphs: Table<Vec<Work>>,
    executables: Table<Vec<Work>>,
    modules: Table<Loaded>,
    functions: Table<Function>,
    communicators: Table<std::sync::Arc<Communicator>>,
}

impl Device {
    pub fn new(card: Card) -> Self {
        let ordinal = card.ordinal;
        let mut streams = Table::new("stream", 1, ordinal);
        streams.items.insert(Self::DEFAULT_STREAM, Stream::default());
        Self {
            memory: Memory::new(card.memory_bytes.saturating_sub(card.taken_bytes), ordinal),
            hangs: false,
            communicators: Table::new("communicator", 9, ordinal),
            card,
            census: None,
            shared: Shared::default(),
            pinned: Table::new("pinned buffer", 2, ordinal),
            streams,
            events: Table::new("event", 3, ordinal),
            graphs: Table::new("graph", 4, ordinal),
            executables: Table::new("executable graph", 5, ordinal),
            modules: Table::new("module", 6, ordinal),
            functions: Table::new("function", 7, ordinal),
        }
    }

    /// Adds a line to the census, if one is being taken. It is one write, so that lines of several processes do not mix.
    fn write_census(&mut self, line: &str) -> Result<()> {
        if let Some(out) = &mut self.census {
            out.write_all(line.as_bytes()).map_err(|error| format!("cannot write the census: {error}"))?;
        }
        Ok(())
    }
}

/// The live objects of one kind.
pub(crate) struct Table<T> {
    kind: &'static str,
    items: HashMap<Handle, T>,
    last: Handle,
}

impl<T> Table<T> {
    /// Tables with different `series`, or of different devices, share no handles.
    pub fn new(kind: &'static str, series: Handle, ordinal: usize) -> Self {
        Self { kind, items: HashMap::new(), last: ordinal << ORDINAL_SHIFT | series << SERIES_SHIFT }
    }

    pub fn add(&mut self, item: T) -> Handle {
        self.last += 1;
        self.items.insert(self.last, item);
        self.last
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        let Some(item) = self.items.get_mut(&handle) else {
            match (handle >> ORDINAL_SHIFT, self.last >> ORDINAL_SHIFT) {
                (owner, own) if owner == own || owner >= Card::MOST => {
                    fault!("{handle:#x} is not a live {}", self.kind)
                }
                (owner, own) => fault!(
                    "the {} {handle:#x} is device {owner}'s, and the call is on device {own}",
                    self.kind
                ),
            }
        };
        Ok(item)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<()> {
        self.get(handle)?;
        self.items.remove(&handle);
        Ok(())
    }
}
