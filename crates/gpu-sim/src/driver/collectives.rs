//! NCCL's collectives. Ranks hand each other their buffers in files, so that one may be in another process.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use half::{bf16, f16};

use super::{Device, Element, Handle, Work};
use crate::error::{Error, Result, fault};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    /// A sum.
    AllReduce(Element),
    AllGather,
    Broadcast {
        root: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Collective {
    pub operation: Operation,
    pub send: u64,
    pub receive: u64,
    /// The bytes that each rank sends.
    pub bytes: usize,
}

pub struct Communicator {
    /// NCCL's unique id, which is the path that the names of its files begin with.
    id: PathBuf,
    rank: usize,
    ranks: usize,
    /// How many of its collectives have sent their part, and how many have ended.
    sent: AtomicUsize,
    ended: AtomicUsize,
    aborted: AtomicBool,
}

#[derive(Clone)]
pub struct Queued {
    communicator: Arc<Communicator>,
    collective: Collective,
    is_captured: bool,
}

impl Queued {
    /// All that has to be the same on every rank.
    fn signature(&self) -> String {
        let Collective { operation, bytes, .. } = self.collective;
        format!("{operation:?} of {bytes} bytes{}", if self.is_captured { " in a graph" } else { "" })
    }
}

impl Communicator {
    fn file(&self, number: usize, from: usize, to: usize) -> PathBuf {
        format!("{}.{number}.{from}.{to}", self.id.display()).into()
    }

    /// Every rank's part, once all have sent theirs.
    fn exchange(&self, signature: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let (number, failed) =
            (self.ended.load(Relaxed), |error| format!("cannot use {:?}: {error}", self.id));
        if self.sent.swap(number + 1, Relaxed) == number {
            for file in (0..self.ranks).map(|to| self.file(number, self.rank, to)) {
                let unfinished = file.with_added_extension("new");
                let written = std::fs::write(&unfinished, [signature.as_bytes(), b"\n", own].concat());
                written.and_then(|()| std::fs::rename(unfinished, file)).map_err(failed)?;
            }
        }
        let files = Vec::from_iter((0..self.ranks).map(|from| self.file(number, from, self.rank)));
        if !files.iter().all(|file| file.exists()) {
            return Err(Error::Blocked);
        }
        self.ended.store(number + 1, Relaxed);
        let take = |(from, file)| {
            let mut head = std::fs::read(&file)
                .and_then(|bytes| std::fs::remove_file(file).map(|()| bytes))
                .map_err(failed)?;
            let part = head.split_off(head.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
            let other = String::from_utf8_lossy(&head);
            match other.trim_end() {
                other if other == signature => Ok(part),
                other => fault!(
                    "collectives are in different orders: rank {} has {signature} where rank {from} has {other}",
                    self.rank
                ),
            }
        };
        files.into_iter().enumerate().map(take).collect()
    }
}

/// Sums the ranks' parts, and rounds after each as a ring does.
fn sum(element: Element, mut parts: Vec<Vec<u8>>) -> Vec<u8> {
    fn add<const N: usize>(sum: &mut [u8], part: &[u8], plus: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
        sum.as_chunks_mut()
            .0
            .iter_mut()
            .zip(part.as_chunks().0)
            .for_each(|(sum, &term)| *sum = plus(*sum, term));
    }
    let mut sum = parts.remove(0);
    for part in parts {
        match element {
            Element::Bf16 => {
                add(&mut sum, &part, |a, b| (bf16::from_le_bytes(a) + bf16::from_le_bytes(b)).to_le_bytes())
            }
            Element::F16 => {
                add(&mut sum, &part, |a, b| (f16::from_le_bytes(a) + f16::from_le_bytes(b)).to_le_bytes())
            }
            _ => add(&mut sum, &part, |a, b| (f32::from_le_bytes(a) + f32::from_le_bytes(b)).to_le_bytes()),
        }
    }
    sum
}

impl Device {
    /// `id` is a path that no other communicator has.
    pub fn join_communicator(&mut self, id: &Path, rank: usize, ranks: usize) -> Result<Handle> {
        if rank >= ranks {
            fault!("a communicator of {ranks} has no rank {rank}");
        }
        let (sent, ended, aborted) = Default::default();
        Ok(self.communicators.add(Arc::new(Communicator {
            id: id.into(),
            rank,
            ranks,
            sent,
            ended,
            aborted,
        })))
    }

    /// Its collectives end at once, and leave their results unwritten.
    pub fn abort_communicator(&mut self, communicator: Handle) -> Result<()> {
        self.communicators.get(communicator)?.aborted.store(true, Relaxed);
        self.communicators.remove(communicator)
    }

    pub fn destroy_communicator(&mut self, communicator: Handle) -> Result<()> {
        self.finish_everything()?;
        if Arc::strong_count(self.communicators.get(communicator)?) > 1 {
            fault!("destroying a communicator waits for ever while a graph has its collectives");
        }
        self.communicators.remove(communicator)
    }

    pub fn collective(&mut self, communicator: Handle, collective: Collective, stream: Handle) -> Result<()> {
        thread_local! {
            /// The communicator and the rank of this thread's last call.
            static LAST: RefCell<Option<(PathBuf, usize)>> = const { RefCell::new(None) };
        }
        let communicator = self.communicators.get(communicator)?.clone();
        let Collective { operation, send, receive, bytes } = collective;
        let Communicator { ref id, rank, ranks, .. } = *communicator;
        if LAST.replace(Some((id.clone(), rank))).is_some_and(|last| last.0 == *id && last.1 != rank) {
            fault!("one thread may call for several ranks only inside a group, which is not modelled");
        }
        let (received, in_place) =
            if operation == Operation::AllGather { (ranks * bytes, rank * bytes) } else { (bytes, 0) };
        self.check_range(send, bytes).and_then(|()| self.check_range(receive, received))?;
        if send < receive + received as u64
            && receive < send + bytes as u64
            && send != receive + in_place as u64
        {
            fault!("the buffers of a collective overlap, and it is not in place");
        }
        let is_captured = self.is_capturing(stream)?;
        self.enqueue(stream, Work::Collective(Queued { communicator, collective, is_captured }))
    }

    pub(super) fn run_collective(&mut self, queued: &Queued, stream: Handle) -> Result<()> {
        let Collective { operation, send, receive, bytes } = queued.collective;
        match (queued.communicator.aborted.load(Relaxed), self.hangs) {
            (true, _) => return Ok(()),
            (_, true) => return Err(Error::Blocked),
            _ => {}
        }
        let mut own = vec![0; bytes];
        self.memory.read(send, &mut own)?;
        let mut parts = queued.communicator.exchange(&queued.signature(), &own)?;
        let (name, result) = match operation {
            Operation::AllReduce(_) if self.card.is_broken("ncclAllReduce") => ("ncclAllReduce", own),
            Operation::AllReduce(element) => ("ncclAllReduce", sum(element, parts)),
            Operation::AllGather => ("ncclAllGather", parts.concat()),
            Operation::Broadcast { root } if root < parts.len() => ("ncclBroadcast", parts.swap_remove(root)),
            Operation::Broadcast { root } => fault!("the communicator has no rank {root}"),
        };
        self.memory.write(receive, &result)?;
        self.streams.get(stream)?.recent_writes.add_all(receive..receive + result.len() as u64);
        self.write_census(&format!("{name} read={bytes} written={}\n", result.len()))
    }
}
