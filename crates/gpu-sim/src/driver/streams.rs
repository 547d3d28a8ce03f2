//! Streams and events. Work runs as late as it may, so that a missing wait shows as wrong data.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::collectives::Queued;
use super::{Device, Gemm, Handle, Place, Scales, Shape};
use crate::error::{Error, Result, Status, fault};
use crate::machine::RecentWrites;

#[derive(Clone)]
pub enum Work {
    Launch {
        function: Handle,
        shape: Shape,
        parameters: Vec<u8>,
    },
    Gemm(Gemm),
    ScaledGemm(Gemm, [Scales; 2]),
    Copy {
        to: Place,
        from: Place,
        size: usize,
    },
    /// A copy from pageable memory, which was read when it was queued.
    Upload {
        to: u64,
        bytes: Vec<u8>,
    },
    Fill {
        to: u64,
        byte: u8,
        size: usize,
    },
    Collective(Queued),
    Free(u64),
    /// A graph's event record node. Each launch records that event anew.
    Record(Handle),
    Reach(Mark),
    Await(Mark),
}

/// A point in a stream.
#[derive(Clone)]
pub struct Mark {
    stream: Handle,
    reached: Arc<OnceLock<Instant>>,
}

#[derive(Default)]
pub struct Stream {
    queue: VecDeque<Work>,
    pub capture: Option<Vec<Work>>,
    pub recent_writes: RecentWrites,
}

pub enum Event {
    Unrecorded,
    Recorded { mark: Mark, polled: bool },
    Captured { stream: Handle },
}

impl Device {
    pub const DEFAULT_STREAM: Handle = 0;

    pub fn create_stream(&mut self) -> Handle {
        self.streams.add(Stream::default())
    }

    pub fn destroy_stream(&mut self, stream: Handle) -> Result<()> {
        self.synchronize(stream)?;
        self.streams.remove(stream)
    }

    pub(super) fn enqueue(&mut self, stream: Handle, work: Work) -> Result<()> {
        match self.streams.get(stream)? {
            Stream { capture: Some(graph), .. } => graph.push(work),
            Stream { queue, .. } => queue.push_back(work),
        }
        Ok(())
    }

    pub fn synchronize(&mut self, stream: Handle) -> Result<()> {
        self.forbid_in_capture(stream, "waiting for the stream")?;
        while self.step(stream)? {}
        self.streams.get(stream)?.recent_writes = RecentWrites::default();
        Ok(())
    }

    pub fn synchronize_context(&mut self) -> Result<()> {
        if self.streams.items.values().any(|stream| stream.capture.is_some()) {
            fault!(
                "waiting for the context is illegal during capture, on any of its streams and in any mode"
            );
        }
        self.finish_everything()
    }

    /// Runs all that is queued, as the driver does before it takes away something that work may use.
    pub(super) fn finish_everything(&mut self) -> Result<()> {
        let mut streams: Vec<Handle> = self.streams.items.keys().copied().collect();
        streams.sort_unstable();
        for stream in streams.into_iter().rev() {
            while self.step(stream)? {}
        }
        Ok(())
    }

    /// Runs a stream's oldest work, if it has any.
    fn step(&mut self, stream: Handle) -> Result<bool> {
        let Some(work) = self.streams.get(stream)?.queue.pop_front() else { return Ok(false) };
        let queued = |what| {
            move |error| match error {
                Error::Fault(cause) => Error::Fault(format!("queued {what}: {cause}")),
                status => status,
            }
        };
        // All work but a dependent launch waits for earlier kernels. An event does not count, since on a card it may
        // not.
        if !matches!(work, Work::Launch { shape: Shape { overlaps: true, .. }, .. } | Work::Reach(_)) {
            self.streams.get(stream)?.recent_writes = RecentWrites::default();
        }
        if let Work::Gemm(gemm) | Work::ScaledGemm(gemm, _) = work {
            self.streams.get(stream)?.recent_writes.add_all(gemm.output());
        }
        match work {
            Work::Launch { function, shape, parameters } => {
                self.run_kernel(function, shape, &parameters, stream)?
            }
            Work::Gemm(gemm) => {
                gemm.run(Default::default(), &mut self.memory).map_err(queued("cublasGemmEx"))?
            }
            Work::ScaledGemm(gemm, scales) => {
                gemm.run(scales, &mut self.memory).map_err(queued("cublasLtMatmul"))?
            }
            Work::Copy { to, from, size } => self.transfer(to, from, size).map_err(queued("copy"))?,
            Work::Upload { to, bytes } => {
                self.memory.write(to, &bytes).map_err(Error::from).map_err(queued("copy"))?
            }
            Work::Fill { to, byte, size } => {
                self.memory.fill(to, byte, size).map_err(Error::from).map_err(queued("fill"))?
            }
            Work::Free(address) => self.memory.discard(address),
            Work::Record(_) => fault!("an event record node has left its graph"),
            Work::Reach(mark) => drop(mark.reached.set(Instant::now())),
            Work::Await(ref mark) => self.run_to(mark).or_else(|error| self.put_back(work, stream, error))?,
            Work::Collective(ref queued) => {
                self.run_collective(queued, stream).or_else(|error| self.put_back(work, stream, error))?
            }
        }
        Ok(true)
    }

    fn put_back(&mut self, work: Work, stream: Handle, error: Error) -> Result<()> {
        self.streams.get(stream)?.queue.push_front(work);
        Err(error)
    }

    /// Runs each stream through its collectives, as far as the other ranks have come.
    pub fn run_to_collectives(&mut self) -> Result<()> {
        for stream in Vec::from_iter(self.streams.items.keys().copied()) {
            let last =
                self.streams.get(stream)?.queue.iter().rposition(|work| matches!(work, Work::Collective(_)));
            match last.map_or(Ok(()), |last| (0..=last).try_for_each(|_| self.step(stream).map(drop))) {
                Ok(()) | Err(Error::Blocked) => {}
                fault => return fault,
            }
        }
        Ok(())
    }

    fn run_to(&mut self, mark: &Mark) -> Result<()> {
        while mark.reached.get().is_none() && self.step(mark.stream)? {}
        Ok(())
    }

    pub fn create_event(&mut self) -> Handle {
        self.events.add(Event::Unrecorded)
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result<()> {
        self.events.remove(event)
    }

    pub fn record(&mut self, event: Handle, stream: Handle) -> Result<()> {
        *self.events.get(event)? = if self.is_capturing(stream)? {
            Event::Captured { stream }
        } else {
            let mark = Mark { stream, reached: Arc::default() };
            self.enqueue(stream, Work::Reach(mark.clone()))?;
            Event::Recorded { mark, polled: false }
        };
        Ok(())
    }

    fn mark(&mut self, event: Handle) -> Result<Option<Mark>> {
        match self.events.get(event)? {
            Event::Unrecorded => Ok(None),
            Event::Recorded { mark, .. } => Ok(Some(mark.clone())),
            Event::Captured { .. } => {
                fault!("only its own graph can wait for an event recorded during capture")
            }
        }
    }

    /// Holds back a stream's later work until an event is reached.
    pub fn wait_for_event(&mut self, stream: Handle, event: Handle) -> Result<()> {
        let capturing = self.is_capturing(stream)?;
        if capturing && matches!(*self.events.get(event)?, Event::Captured { stream: own } if own == stream) {
            return Ok(());
        }
        let Some(mark) = self.mark(event)? else { return Ok(()) };
        self.forbid_in_capture(stream, "waiting for an event from outside the graph")?;
        self.enqueue(stream, Work::Await(mark))
    }

    pub fn synchronize_event(&mut self, event: Handle) -> Result<()> {
        self.mark(event)?.map_or(Ok(()), |mark| self.run_to(&mark))
    }

    /// Pending work is not ready at the first asking and done at the second, so that polling meets both answers.
    pub fn query_event(&mut self, event: Handle) -> Result<()> {
        if let Event::Recorded { mark, polled } = self.events.get(event)?
            && mark.reached.get().is_none()
            && !std::mem::replace(polled, true)
        {
            return Err(Status::NotReady.into());
        }
        self.synchronize_event(event)
    }

    pub fn milliseconds_between(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let (Some(start), Some(end)) = (self.mark(start)?, self.mark(end)?) else {
            fault!("an event that was never recorded has no time")
        };
        let (start, end) = start.reached.get().zip(end.reached.get()).ok_or(Status::NotReady)?;
        Ok(end.duration_since(*start).as_secs_f32() * 1000.0)
    }
}
