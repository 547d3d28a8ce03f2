//! The engine as other threads hold it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{oneshot, watch};

use crate::queue::{Queue, QueuePermit};
use crate::replicas::Directory;
use crate::scheduler::Key;
use crate::step_loop::{Command, StepLoop};
use crate::watchdog::{HeartbeatWatch, Listeners};
use crate::{
    Control, EngineConfig, EngineState, Event, Executor, Failure, Fault, Heartbeat, Limits, Observer, Request,
};

/// What the replicas of one server have in common.
#[derive(Default)]
pub(crate) struct Shared {
    /// How many requests have been submitted. A request's number makes its seed, if it has none.
    requests: AtomicU64,
    pub queue: Arc<Queue>,
}

pub struct Engine {
    /// Its index among the replicas.
    index: usize,
    shared: Arc<Shared>,
    pub(crate) directory: Option<Arc<Directory>>,
    commands: UnboundedSender<Command>,
    priorities: bool,
    max_num_seqs: usize,
    takes_snapshots: bool,
    limits: Limits,
    engine_state: watch::Receiver<EngineState>,
    listeners: Arc<Listeners>,
    heartbeat_watch: Arc<HeartbeatWatch>,
    heartbeat: Heartbeat,
}

impl Engine {
    /// Starts the engine's thread, which ends when this and all [`Events`] are dropped.
    pub fn start(
        config: EngineConfig,
        limits: Limits,
        executor: Box<dyn Executor>,
        observer: Arc<dyn Observer>,
    ) -> Result<Self, Fault> {
        Self::start_replica((config, limits), (executor, observer), (0, Arc::default()), None)
    }

    pub(crate) fn start_replica(
        (config, limits): (EngineConfig, Limits),
        (executor, observer): (Box<dyn Executor>, Arc<dyn Observer>),
        (index, shared): (usize, Arc<Shared>),
        directory: Option<Arc<Directory>>,
    ) -> Result<Self, Fault> {
        // A sequence that cannot run even alone would block the queue for ever.
        let layout = executor.cache_layout();
        if layout.blocks_for(limits.max_model_len, config.max_num_batched_tokens) > layout.blocks {
            return Err(
                format!("the cache cannot hold one sequence of {} tokens", limits.max_model_len).into()
            );
        }
        let takes_snapshots = config.prefix_caching && layout.state_blocks() > 0;
        let (commands, inbox) = unbounded_channel();
        let (heartbeat, heartbeat_watch) = (executor.heartbeat(), Arc::<HeartbeatWatch>::default());
        let mut step_loop = StepLoop::new(config, executor, observer, directory.clone());
        let (engine_state, beating) = (step_loop.engine_state(), heartbeat_watch.clone());
        std::thread::Builder::new().name("engine".into()).spawn(move || {
            // A panic drops a local before the captured loop, so the engine is dead before its requests fail.
            let mut inbox = inbox;
            if let Err(fault) = step_loop.run(&mut inbox, &beating) {
                tracing::error!("The engine has stopped: {fault}");
            }
            // After the log, since the process then exits, and before a faulty device is asked to free anything.
            drop(inbox);
        })?;
        Ok(Self {
            commands,
            index,
            shared,
            directory,
            priorities: config.priorities,
            max_num_seqs: config.max_num_seqs,
            takes_snapshots,
            limits,
            engine_state,
            listeners: Arc::default(),
            heartbeat_watch,
            heartbeat,
        })
    }

    /// Whether it has any use for a request's `stable_prefixes`.
    pub fn takes_snapshots(&self) -> bool {
        self.takes_snapshots
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn max_num_seqs(&self) -> usize {
        self.max_num_seqs
    }

    /// The limits under which this engine's requests are to be made.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub(crate) fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    /// The choices of all requests whose events are still wanted.
    pub(crate) fn load(&self) -> usize {
        self.listeners.choices.load(Ordering::Relaxed)
    }

    /// Completes when its thread has ended, and has dropped its executor.
    pub(crate) fn ended(&self) -> impl Future<Output = ()> + use<> {
        let mut state = self.engine_state.clone();
        async move { while state.changed().await.is_ok() {} }
    }

    pub fn submit(&self, request: Arc<Request>) -> Events {
        let priority = if self.priorities { request.priority } else { 0 };
        let key = Key { priority, request: self.shared.requests.fetch_add(1, Ordering::Relaxed), choice: 0 };
        let (sender, receiver) = unbounded_channel();
        let (commands, listeners, choices) =
            (self.commands.clone(), self.listeners.clone(), request.choices());
        let permit =
            QueuePermit::new(&self.shared.queue, choices, request.prompts.iter().map(Vec::len).sum());
        // If the engine has stopped, the sender is dropped here, and the events end at once.
        if listeners.add(key.request, &sender) {
            let _ = commands.send(Command::Add(key, request, sender, permit));
        }
        listeners.choices.fetch_add(choices, Ordering::Relaxed);
        Events { receiver, commands, listeners, key, choices }
    }

    /// Returns how many requests it has aborted, or why it is refused. It is carried out even if this is dropped.
    pub async fn control(&self, control: Control) -> Result<Result<usize, String>, Failure> {
        let (reply, result) = oneshot::channel();
        let _ = self.commands.send(Command::Control(control, reply));
        result.await.map_err(|_| Failure::EngineStopped)
    }

    pub fn engine_state(&self) -> EngineState {
        *self.engine_state.borrow()
    }

    pub fn is_alive(&self) -> bool {
        !self.commands.is_closed() && !self.listeners.have_given_up()
    }

    /// Completes when the engine has faulted, or a step has made no progress for this long.
    pub async fn watch(&self, patience: Duration) {
        tokio::select! {
            () = self.commands.closed() => {}
            () = self.heartbeat_watch.stalled(&self.heartbeat, patience) => {
                tracing::error!("The engine has stopped: a step has made no progress for {patience:?}");
                self.listeners.give_up();
            }
        }
    }
}

/// One request's events. The engine never waits for them to be read, and dropping them aborts the request.
pub struct Events {
    receiver: UnboundedReceiver<Event>,
    commands: UnboundedSender<Command>,
    listeners: Arc<Listeners>,
    key: Key,
    choices: usize,
}

impl Events {
    /// The events of a request that has run elsewhere, or in some other way.
    pub fn recorded(events: impl IntoIterator<Item = Event>) -> Self {
        let (sender, receiver) = unbounded_channel();
        events.into_iter().for_each(|event| _ = sender.send(event));
        Self {
            receiver,
            commands: unbounded_channel().0,
            listeners: Arc::default(),
            key: Key { priority: 0, request: 0, choice: 0 },
            choices: 0,
        }
    }

    /// `None` once every choice has ended, or the engine has.
    pub async fn next(&mut self) -> Option<Event> {
        self.receiver.recv().await
    }

    /// [`Events::next`], for threads that may block.
    pub fn wait(&mut self) -> Option<Event> {
        self.receiver.blocking_recv()
    }

    /// Ends one choice. Events of it that are already on their way still arrive.
    pub fn abort_choice(&self, choice: usize) {
        let _ = self.commands.send(Command::Abort(self.key, choice..choice + 1));
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.listeners.remove(self.key.request);
        self.listeners.choices.fetch_sub(self.choices, Ordering::Relaxed);
        let _ = self.commands.send(Command::Abort(self.key, 0..self.choices));
    }
}
