//! Starts an engine for each replica, and gives the server the means to add more.

use std::sync::Arc;

use anyhow::Result;
use sconce_engine::{EngineConfig, Executor, Limits, LoadReplica, Replica, Replicas, Speculation};
use sconce_server::{Metrics, Publishers};
use sconce_worker::{Backends, DeviceChoice, LoadPlan, MemoryPlan, Placement, Steps, Worker, WorkerConfig};

use crate::args::{self, Policy, ServeArgs};

/// What all replicas have in common.
pub struct Blueprint {
    pub placement: Placement,
    pub memory_plan: MemoryPlan,
    pub load_plan: Arc<LoadPlan>,
    pub worker_config: WorkerConfig,
    pub metrics: Arc<Metrics>,
    pub publishers: Option<Arc<Publishers>>,
}

impl Blueprint {
    pub fn start(
        self,
        workers: Vec<Worker>,
        config: EngineConfig,
        limits: Limits,
        args: &ServeArgs,
    ) -> Result<Replicas> {
        let replicas = workers
            .into_iter()
            .enumerate()
            .map(|(index, worker)| self.observed(index, worker))
            .collect::<Result<_>>()?;
        let most = match (args.parallel.elastic_ep_max_dp_size, self.placement.most_replicas()) {
            (Some(asked), _) if self.placement.device == DeviceChoice::Cpu => asked,
            (asked, room) => asked.unwrap_or(room).min(room),
        };
        let add: LoadReplica =
            Box::new(move |index| self.add(index).map_err(|error| format!("{error:#}").into()));
        Replicas::start(config, limits, replicas, args.parallel.enable_elastic_ep.then_some((most, add)))
            .map_err(anyhow::Error::from_boxed)
    }

    /// Connects a worker to the metrics and to the publisher of cache events.
    fn observed(&self, index: usize, worker: Worker) -> Result<Replica> {
        let publisher = self
            .publishers
            .as_ref()
            .map(|publishers| publishers.publisher(index, &worker.cache_layout().groups));
        Ok((Box::new(worker), self.metrics.observer(index, publisher.transpose()?)?))
    }

    fn add(&self, index: usize) -> Result<Replica> {
        // An added replica logs no graph statistics: their reporter would go on after the replica is removed.
        let config = WorkerConfig { graph_stats_interval: None, ..self.worker_config };
        let backends =
            Backends::new(self.placement.open(index)?, &self.memory_plan, self.load_plan.model(), &config)?;
        self.observed(index, Worker::load(self.load_plan.clone(), index, backends, || ())?)
    }
}

pub fn engine_config(args: &args::Engine, steps: Steps, speculation: Option<Speculation>) -> EngineConfig {
    EngineConfig {
        max_num_seqs: steps.sequences,
        max_num_batched_tokens: steps.tokens,
        prefix_caching: args.enable_prefix_caching != Some(false),
        priorities: args.scheduling_policy == Policy::Priority,
        overlap: steps.overlap,
        seed: args.seed.cast_unsigned(),
        speculation,
    }
}
