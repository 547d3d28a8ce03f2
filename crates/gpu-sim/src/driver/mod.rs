//! The device as the driver presents it, in safe Rust.

mod capture;
mod gemm;
mod modules;
mod pinned;
mod scaled_gemm;
mod scales;
mod streams;
mod transfers;

use std::collections::HashMap;
use std::io::Write;

pub use gemm::{Element, Gemm, Matrix};
use modules::{Function, Loaded};
use pinned::Pinned;
pub use scales::{ScaleMode, Scales};
pub use streams::Place;
use streams::{Event, Stream, Work};

use crate::card::Card;
use crate::error::{Result, fault};
pub use crate::machine::Shape;
use crate::machine::Shared;
use crate::memory::Memory;

/// Names a stream, an event or the like. None is used twice, so a stale one is always noticed.
pub type Handle = usize;

pub struct Device {
    pub card: Card,
    /// Gets a line of counts for each kernel that runs.
    pub census: Option<Box<dyn Write + Send>>,
    memory: Memory,
    shared: Shared,
    pinned: Table<Pinned>,
    streams: Table<Stream>,
    events: Table<Event>,
    graphs: Table<Vec<Work>>,
    executables: Table<Vec<Work>>,
    modules: Table<Loaded>,
    functions: Table<Function>,
}

impl Device {
    pub fn new(card: Card) -> Self {
        let mut streams = Table::new("stream", 1);
        streams.items.insert(Self::DEFAULT_STREAM, Stream::default());
        Self {
            memory: Memory::new(card.memory_bytes.saturating_sub(card.taken_bytes)),
            card,
            census: None,
            shared: Shared::default(),
            pinned: Table::new("pinned buffer", 2),
            streams,
            events: Table::new("event", 3),
            graphs: Table::new("graph", 4),
            executables: Table::new("executable graph", 5),
            modules: Table::new("module", 6),
            functions: Table::new("function", 7),
        }
    }
}

/// The live objects of one kind.
pub(crate) struct Table<T> {
    kind: &'static str,
    items: HashMap<Handle, T>,
    last: Handle,
}

impl<T> Table<T> {
    /// Tables with different `series` share no handles.
    pub fn new(kind: &'static str, series: Handle) -> Self {
        Self { kind, items: HashMap::new(), last: series << 32 }
    }

    pub fn add(&mut self, item: T) -> Handle {
        self.last += 1;
        self.items.insert(self.last, item);
        self.last
    }

    pub fn get(&mut self, handle: Handle) -> Result<&mut T> {
        let Some(item) = self.items.get_mut(&handle) else {
            fault!("{handle:#x} is not a live {}", self.kind)
        };
        Ok(item)
    }

    pub fn remove(&mut self, handle: Handle) -> Result<()> {
        self.get(handle)?;
        self.items.remove(&handle);
        Ok(())
    }
}
