//! What an operator can tell the engine, apart from requests.

use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub enum Control {
    /// Requests that arrive wait for [`Control::Resume`].
    Pause {
        mode: PauseMode,
        clear_cache: bool,
    },
    Resume,
    /// Level 0 only stops. Levels 1 and 2 give up the device's memory.
    Sleep {
        mode: PauseMode,
        level: u8,
    },
    /// After a sleep, the engine goes on once it has both.
    Wake {
        weights: bool,
        cache: bool,
    },
    /// Refused while anything runs, unless that may be preempted.
    DropPrefixCache {
        preempt: bool,
    },
    DropImages,
    /// By their names, or all. A name with `-N` after it means that prompt of the request.
    Abort(Option<Vec<String>>),
    Transfer(Transfer),
    /// Checks these weights.
    StageWeights(NewWeights),
    /// Swaps those in. What runs is recomputed with them.
    CommitWeights,
}

#[derive(Clone, Debug)]
pub enum NewWeights {
    /// By default the one that the present ones came from.
    Folder(Option<PathBuf>),
    /// The present ones, but for the tensors that a trainer has broadcast.
    Received,
}

/// The steps by which a trainer sends weights over NCCL.
#[derive(Clone, Debug)]
pub enum Transfer {
    Join(TrainerGroup),
    /// Forgets what has been received.
    Begin,
    Receive(Arc<Broadcasts>),
}

/// Where the id of a trainer's NCCL communicator comes from.
#[derive(Clone, Debug)]
pub enum Rendezvous {
    /// The host and the port of PyTorch's `TCPStore`.
    Store(String, u16),
    Id(Box<[u8; 128]>),
}

/// The trainer is its rank 0.
#[derive(Clone, Debug)]
pub struct TrainerGroup {
    pub rendezvous: Rendezvous,
    /// The rank of the first replica's first card.
    pub rank_offset: usize,
    pub world_size: usize,
}

#[derive(Debug)]
pub struct Broadcasts {
    /// Each with its name, PyTorch's name of its type, and its shape.
    pub tensors: Vec<(String, String, Vec<usize>)>,
    /// With this, they are joined as bytes, and a broadcast ends with the first that takes it beyond so many.
    pub packed_bytes: Option<usize>,
}

/// What becomes of the requests that are in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseMode {
    Abort,
    Wait,
    Keep,
}

/// The state that orders have left the engine in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineState {
    pub paused: bool,
    /// The level, if it sleeps.
    pub sleep: Option<u8>,
    pub lacks_weights: bool,
    pub lacks_cache: bool,
}

impl EngineState {
    pub(crate) fn is_stopped(self) -> bool {
        self.paused || self.sleep.is_some()
    }
}

/// An executor's part in a command. No step is under way, and but for transfers and staging, nothing in the cache is needed.
#[derive(Clone, Debug)]
pub enum WorkerCommand {
    /// With `discard`, the weights that come back need not be the same.
    Release {
        discard: bool,
    },
    RestoreWeights,
    RestoreCache,
    Transfer(Transfer),
    Stage(NewWeights),
    Commit,
}

/// Why a [`WorkerCommand`] has not been made.
#[derive(Debug)]
pub enum CommandError {
    /// All is as it was.
    Refused(String),
    /// No whole model is left.
    Broken(Fault),
}

/// A failure of the device or of the model as a whole, after which nothing can be served.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;
