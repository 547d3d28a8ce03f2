//! Tensor parallelism: a runner for each rank, on a thread of its own, under one scheduler.
//!
//! Every rank gets every call. All end with the same logits and sample the same tokens, so the first one's results
//! serve.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Result, anyhow};
use rayon::{ThreadPool, ThreadPoolBuilder};
use sconce_engine::{
    BlockCopy, CacheLayout, Executor, Fault, MediaItem, ModelTraits, Outcome, SampleRequest, Span,
};
use sconce_ops::Backend;

use crate::numa::Cores;
use crate::runner::Runner;

struct Team {
    /// For all but the first rank, which runs on the caller's thread.
    threads: Option<ThreadPool>,
    cores: Vec<Option<Cores>>,
}

impl Team {
    /// Gives each rank its item. The results are in the ranks' order.
    fn run<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(usize, I) -> T + Sync,
    ) -> Vec<T> {
        let tasks = Vec::from_iter(items.into_iter().map(|item| Mutex::new((Some(item), None))));
        let run = |rank: usize| {
            self.cores[rank].iter().for_each(Cores::enter);
            let (item, result) = &mut *tasks[rank].lock().unwrap_or_else(PoisonError::into_inner);
            *result = item.take().map(|item| work(rank, item));
        };
        match &self.threads {
            None => run(0),
            Some(threads) => threads.in_place_scope(|scope| {
                scope.spawn_broadcast(|_, thread| run(1 + thread.index()));
                run(0);
            }),
        }
        tasks
            .into_iter()
            .filter_map(|task| task.into_inner().unwrap_or_else(PoisonError::into_inner).1)
            .collect()
    }
}

pub struct Ranks {
    team: Team,
    runners: Vec<Runner>,
}

impl Ranks {
    /// Loads all ranks at once. That takes no collective, so one's failure leaves none waiting.
    pub fn load(
        backends: Vec<Box<dyn Backend>>,
        cores: Vec<Option<Cores>>,
        load: impl Fn(usize, Box<dyn Backend>) -> Result<Runner> + Sync,
    ) -> Result<Self> {
        let threads = ThreadPoolBuilder::new()
            .num_threads(backends.len() - 1)
            .thread_name(|index| format!("rank-{}", index + 1));
        let team = Team { threads: (backends.len() > 1).then(|| threads.build()).transpose()?, cores };
        let runners = team.run(backends, load).into_iter().collect::<Result<_>>()?;
        Ok(Self { team, runners })
    }

    /// Runs `work` on every rank. A rank that fails or panics ends the others' waits for it. The error is that of the
    /// first to fail.
    pub fn each<T: Send>(
        &mut self,
        work: impl Fn(&mut Runner) -> Result<T, Fault> + Sync,
    ) -> Result<Vec<T>, Fault> {
        if self.runners.len() == 1 {
            return self.team.run(&mut self.runners, |_, runner| work(runner)).into_iter().collect();
        }
        let first_fault = Mutex::new(None);
        let results = self.team.run(&mut self.runners, |rank, runner| {
            let result = catch_unwind(AssertUnwindSafe(|| work(runner)))
                .unwrap_or_else(|_| Err("it has panicked".into()));
            let note = |fault| {
                let mut first = first_fault.lock().unwrap_or_else(PoisonError::into_inner);
                first.get_or_insert(format!("rank {rank}: {fault}"));
                runner.backend().abort_collectives();
            };
            result.map_err(note).ok()
        });
        match first_fault.into_inner().unwrap_or_else(PoisonError::into_inner) {
            Some(fault) => Err(fault.into()),
            None => Ok(results.into_iter().flatten().collect()),
        }
    }

    /// [`Self::each`], for work that is not part of a step.
    pub fn prepare(&mut self, work: impl Fn(&mut Runner) -> Result<()> + Sync) -> Result<()> {
        let each = self.each(|runner| work(runner).map_err(|error| format!("{error:#}").into()));
        each.map(drop).map_err(|fault| anyhow!(fault))
    }

    fn first<T: Send>(&mut self, work: impl Fn(&mut Runner) -> Result<T, Fault> + Sync) -> Result<T, Fault> {
        Ok(self.each(work)?.swap_remove(0))
    }

    /// The engine's watchdog covers only steps, so the warm-up has a time limit of its own.
    pub fn warm_up(&mut self, patience: Duration) -> Result<()> {
        let ((done, waiting), backend) = (channel::<()>(), self.runners[0].backend().clone());
        let is_alone = self.runners.len() == 1;
        std::thread::scope(|scope| {
            scope.spawn(move || {
                if !is_alone && waiting.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                    tracing::error!(
                        "The ranks have not warmed up within --distributed-timeout-seconds, {patience:?}"
                    );
                    backend.abort_collectives();
                }
            });
            let _done = done;
            self.prepare(Runner::warm_up)
        })
    }
}

impl Drop for Ranks {
    /// Drops the runners side by side, since NCCL lets go of a communicator only together with its peers.
    fn drop(&mut self) {
        self.team.run(std::mem::take(&mut self.runners), |_, runner| drop(runner));
    }
}

impl Executor for Ranks {
    fn cache_layout(&self) -> &CacheLayout {
        self.runners[0].cache_layout()
    }

    fn model_traits(&self) -> ModelTraits {
        self.runners[0].model_traits()
    }

    fn knows(&self, image: &MediaItem) -> bool {
        self.runners[0].knows(image)
    }

    fn encode(&mut self, image: &MediaItem, step_tokens: usize) -> Result<(), Fault> {
        self.first(|runner| runner.encode(image, step_tokens))
    }

    fn drop_images(&mut self) {
        self.team.run(&mut self.runners, |_, runner| runner.drop_images());
    }

    fn copy_blocks(&mut self, copies: &[BlockCopy]) -> Result<(), Fault> {
        self.first(|runner| runner.copy_blocks(copies))
    }

    fn await_copies(&mut self, ticket: u64) -> Result<(), Fault> {
        self.first(|runner| runner.await_copies(ticket))
    }

    fn unfinished_copy(&mut self) -> Result<Option<u64>, Fault> {
        Ok(self.each(Runner::unfinished_copy)?.into_iter().flatten().min())
    }

    fn forward(&mut self, spans: &[Span]) -> Result<(), Fault> {
        self.first(|runner| runner.forward(spans))
    }

    fn forward_and_sample(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.first(|runner| runner.forward_and_sample(spans, requests))
    }

    fn start_next_round(&mut self, spans: &[Span], requests: &[SampleRequest]) -> Result<bool, Fault> {
        self.first(|runner| runner.start_next_round(spans, requests))
    }

    fn drafts(&mut self) -> Result<Vec<(usize, u32)>, Fault> {
        self.first(Runner::drafts)
    }

    fn sample(&mut self, requests: &[SampleRequest]) -> Result<(), Fault> {
        self.first(|runner| runner.sample(requests))
    }

    fn collect(&mut self) -> Result<Outcome, Fault> {
        let mut outcomes = self.each(Runner::collect)?;
        let ids = |outcome: &Outcome| {
            Vec::from_iter(outcome.tokens.iter().map(|(_, token)| token.as_ref().ok().map(|token| token.id)))
        };
        // Their caches would go on with different texts.
        match outcomes[1..].iter().position(|other| ids(other) != ids(&outcomes[0])) {
            Some(index) => Err(format!("rank {} has sampled other tokens than rank 0", index + 1).into()),
            None => Ok(outcomes.swap_remove(0)),
        }
    }
}
