//! Data parallelism: engines with a scheduler and a cache each, behind one handle.

mod routing;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, select_all};
use tokio::sync::{RwLock, watch};

pub(crate) use self::routing::Directory;
use self::routing::{Candidate, choose};
use crate::cache::{CacheScope, HashChain, image_hashes};
use crate::handle::Shared;
use crate::{
    Control, Engine, EngineConfig, EngineState, Executor, Failure, Fault, Limits, Observer, QueueFull,
    QueueLimits, Request,
};

const DRAIN_POLL: Duration = Duration::from_millis(10);

pub type Replica = (Box<dyn Executor>, Arc<dyn Observer>);
/// Loads the replica of this index. It may block.
pub type LoadReplica = Box<dyn Fn(usize) -> Result<Replica, Fault> + Send + Sync>;

struct Elastic {
    load: LoadReplica,
    config: EngineConfig,
    most: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum NotScaled {
    #[error("{0}")]
    Refused(String),
    #[error("The replicas to be removed still had requests after {0:?}, so they go on serving")]
    Undrained(Duration),
}

pub struct Replicas {
    /// The first never leaves.
    engines: watch::Sender<Vec<Arc<Engine>>>,
    first: Arc<Engine>,
    /// How many of the engines get new requests.
    serving: AtomicUsize,
    turn: AtomicUsize,
    shared: Arc<Shared>,
    elastic: Option<Arc<Elastic>>,
    /// Commands read it and scaling writes it, so that no replica misses a command.
    membership: RwLock<()>,
}

impl From<Engine> for Replicas {
    fn from(engine: Engine) -> Self {
        Self::of(vec![engine.into()], None)
    }
}

impl Replicas {
    fn of(engines: Vec<Arc<Engine>>, elastic: Option<Arc<Elastic>>) -> Self {
        let (first, serving) = (engines[0].clone(), engines.len().into());
        let (shared, engines) = (first.shared(), watch::Sender::new(engines));
        Self { engines, first, serving, turn: 0.into(), shared, elastic, membership: RwLock::default() }
    }

    /// There has to be at least one replica. `elastic` has the most that there may later be, and how to load them.
    pub fn start(
        config: EngineConfig,
        limits: Limits,
        replicas: Vec<Replica>,
        elastic: Option<(usize, LoadReplica)>,
    ) -> Result<Self, Fault> {
        let (shared, is_routed) = (Arc::<Shared>::default(), replicas.len() > 1 || elastic.is_some());
        let start = |(index, replica)| {
            Engine::start_replica(
                (config, limits),
                replica,
                (index, shared.clone()),
                is_routed.then(Arc::default),
            )
            .map(Arc::new)
        };
        let engines = replicas.into_iter().enumerate().map(start).collect::<Result<_, _>>()?;
        Ok(Self::of(engines, elastic.map(|(most, load)| Elastic { load, config, most }.into())))
    }

    /// The first engine, to ask for what all have in common.
    pub fn first(&self) -> &Engine {
        &self.first
    }

    pub fn count(&self) -> usize {
        self.serving.load(Ordering::SeqCst)
    }

    fn all(&self) -> Vec<Arc<Engine>> {
        self.engines.borrow().clone()
    }

    /// Whether there is room for another request. [`Engine::submit`] itself refuses none.
    pub fn check_queue(&self, limits: QueueLimits) -> Result<(), QueueFull> {
        self.shared.queue.check(limits)
    }

    /// The replica for a request: the `wanted` one if that serves, and otherwise the best.
    pub fn route(&self, request: &Arc<Request>, wanted: Option<usize>) -> Arc<Engine> {
        let mut engines = self.all();
        engines.truncate(self.count());
        if let Some(engine) =
            engines.get(wanted.unwrap_or(usize::MAX)).or(engines.first().filter(|_| engines.len() == 1))
        {
            return engine.clone();
        }
        let mut chain = HashChain::new(CacheScope::Salted(request), image_hashes(request));
        let hashes = chain.of(&request.prompts[0]);
        let candidates = Vec::from_iter(engines.iter().map(|engine| Candidate {
            cached_pages: engine.directory.as_ref().map_or(0, |directory| directory.cached_pages(hashes)),
            load: engine.load(),
        }));
        engines.swap_remove(choose(&candidates, hashes.len(), self.turn.fetch_add(1, Ordering::Relaxed)))
    }

    /// Gives a command to all engines at once, and sums the results of [`Engine::control`].
    pub async fn control(&self, control: Control) -> Result<Result<usize, String>, Failure> {
        let (_membership, engines) = (self.membership.read().await, self.all());
        let results = join_all(engines.iter().map(|engine| engine.control(control.clone()))).await;
        let results = results.into_iter().collect::<Result<Vec<_>, _>>()?;
        let is_partial = results.iter().any(Result::is_ok);
        let named = |(index, result): (usize, Result<usize, String>)| {
            result.map_err(|reason| match is_partial {
                true => format!("engine {index} has refused, though others have not: {reason}"),
                false => reason,
            })
        };
        Ok(results.into_iter().enumerate().map(named).sum())
    }

    /// The whole counts as paused or asleep if any engine is.
    pub fn engine_state(&self) -> EngineState {
        let states = self.all().into_iter().map(|engine| engine.engine_state());
        states.max_by_key(|state| (state.sleep, state.paused)).unwrap_or_default()
    }

    pub fn is_alive(&self) -> bool {
        self.all().iter().all(|engine| engine.is_alive())
    }

    /// Completes when any engine has faulted, or has made no progress in a step for this long.
    pub async fn watch(&self, patience: Duration) {
        let mut engines = self.engines.subscribe();
        loop {
            let all = engines.borrow_and_update().clone();
            tokio::select! {
                _ = select_all(all.iter().map(|engine| Box::pin(engine.watch(patience)))) => return,
                _ = engines.changed() => {}
            }
        }
    }

    pub fn is_scaling(&self) -> bool {
        self.membership.try_read().is_err()
    }

    /// Adds replicas, or removes the last ones once their requests have ended. The others serve meanwhile. It must be
    /// awaited to its end.
    pub async fn scale(&self, count: usize, drain_timeout: Duration) -> Result<(), NotScaled> {
        let refused = |reason: &str| NotScaled::Refused(reason.into());
        let elastic = self.elastic.as_ref().ok_or_else(|| refused("Scaling needs --enable-elastic-ep"))?;
        if !(1..=elastic.most).contains(&count) {
            return Err(refused(&format!(
                "There is room for 1 to {} replicas, not for {count}",
                elastic.most
            )));
        }
        let _membership = self.membership.try_write().map_err(|_| refused("Another command is under way"))?;
        if self.engine_state().is_stopped() {
            return Err(refused("The engine is paused or asleep. Resume or wake it first"));
        }
        if count > self.count() {
            self.grow(elastic, count).await
        } else {
            self.shrink(count, drain_timeout).await
        }
    }

    async fn grow(&self, elastic: &Arc<Elastic>, count: usize) -> Result<(), NotScaled> {
        let loads = (self.count()..count).map(|index| {
            let (elastic, limits, shared) = (elastic.clone(), *self.first.limits(), self.shared.clone());
            tokio::task::spawn_blocking(move || {
                Engine::start_replica(
                    (elastic.config, limits),
                    (elastic.load)(index)?,
                    (index, shared),
                    Some(Arc::default()),
                )
            })
        });
        let new = join_all(loads)
            .await
            .into_iter()
            .map(|engine| Ok(Arc::new(engine??)))
            .collect::<Result<Vec<_>, Fault>>();
        let new = new.map_err(|fault| NotScaled::Refused(format!("Cannot add a replica: {fault}")))?;
        self.engines.send_modify(|engines| engines.extend(new));
        self.serving.store(count, Ordering::SeqCst);
        Ok(())
    }

    async fn shrink(&self, count: usize, patience: Duration) -> Result<(), NotScaled> {
        let (before, leaving) = (self.serving.swap(count, Ordering::SeqCst), self.all().split_off(count));
        let drained = async {
            while leaving.iter().any(|engine| engine.load() > 0) {
                tokio::time::sleep(DRAIN_POLL).await;
            }
        };
        if tokio::time::timeout(patience, drained).await.is_err() {
            self.serving.store(before, Ordering::SeqCst);
            return Err(NotScaled::Undrained(patience));
        }
        // A request that was routed just now keeps its engine alive until it ends.
        self.engines.send_modify(|engines| engines.truncate(count));
        join_all(leaving.into_iter().map(|engine| engine.ended())).await;
        Ok(())
    }
}
