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
    /// After a sleep, the engine goes on once it has both its weights and its cache.
    Wake {
        weights: bool,
        cache: bool,
    },
    /// Refused while anything runs, unless that may be preempted.
    DropPrefixCache {
        preempt: bool,
    },
    DropImages,
    /// Aborts the requests with these names, or all. A name with `-N` after it means that prompt of the request.
    Abort(Option<Vec<String>>),
    Transfer(Transfer),
    /// Checks these weights.
    StageWeights(NewWeights),
    /// Swaps in the staged weights. Running sequences are recomputed with them.
    CommitWeights,
}

#[derive(Clone, Debug)]
pub enum NewWeights {
    /// A checkpoint's folder, by default the one that the present weights came from.
    Folder(Option<PathBuf>),
    /// The present weights, but for the tensors that a trainer has broadcast.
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

/// An NCCL group whose rank 0 is the trainer.
#[derive(Clone, Debug)]
pub struct TrainerGroup {
    pub rendezvous: Rendezvous,
    /// The rank of the first replica's first card.
    pub rank_offset: usize,
    pub world_size: usize,
}

#[derive(Debug)]
pub struct Broadcasts {
    /// Each tensor's name, PyTorch's name of its type, and its shape.
    pub tensors: Vec<(String, String, Vec<usize>)>,
    /// If set, tensors are packed together, and a broadcast ends with the first that takes it beyond this size.
    pub packed_bytes: Option<usize>,
}

/// What becomes of the requests that are in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PauseMode {
    Abort,
    Wait,
    Keep,
}

/// The state that commands have left the engine in.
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

/// An executor's part in a command. No step is under way, and but for transfers and staging, nothing in the cache is
/// needed.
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

/// Why a [`WorkerCommand`] has not been carried out.
#[derive(Debug)]
pub enum CommandError {
    /// All is as it was.
    Refused(String),
    /// No whole model is left.
    Broken(Fault),
}

/// A failure of the device or of the model as a whole, after which nothing can be served.
pub type Fault = Box<dyn std::error::Error + Send + Sync>;
