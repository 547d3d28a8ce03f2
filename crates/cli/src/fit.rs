//! What fitting a model on a device takes and gives, whichever device it is.

use std::num::NonZeroUsize;

use anyhow::Result;
use sconce_engine::Costs;
use sconce_models::{Model, WeightTraffic};
use sconce_ops::{Footprint, PAGE_TOKENS, Precision};

use crate::args::{self, ServeArgs};
use crate::drafts::CostModel;
use crate::environment::Environment;
use crate::memory::{self, CachePlan, Memory, Sizes, gib};

/// How much goes into one step, and whether steps overlap.
#[derive(Clone, Copy)]
pub struct Steps {
    pub sequences: usize,
    pub tokens: usize,
    pub overlap: bool,
}

impl Steps {
    /// These are a device's defaults.
    pub fn unless_given(self, args: &args::Engine) -> Self {
        Self {
            sequences: args.max_num_seqs.map_or(self.sequences, NonZeroUsize::get),
            tokens: args.max_num_batched_tokens.unwrap_or(self.tokens),
            overlap: args.async_scheduling.unwrap_or(self.overlap),
        }
    }
}

pub struct MemoryPlan {
    pub cache: Precision,
    pub plan: CachePlan,
    pub steps: Steps,
    pub costs: Costs,
}

pub struct Fitting<'a> {
    pub model: &'a mut Model,
    /// The most in one round.
    pub drafts: usize,
    pub args: &'a ServeArgs,
    pub environment: &'a Environment,
}

impl Fitting<'_> {
    pub fn length(&self) -> Result<usize> {
        memory::wanted_length(&self.args.engine, self.environment, self.model.max_len())
    }

    pub fn plan(
        &self,
        memory: Memory,
        weight_bytes: usize,
        footprint: Footprint,
        steps: Steps,
    ) -> Result<CachePlan> {
        let sizes = Sizes {
            memory,
            weight_bytes,
            block_bytes: footprint.block_bytes,
            groups: &self.model.cache_groups(footprint),
            length: self.length()?,
            step_tokens: steps.tokens,
            drafts: self.drafts,
            copy_bytes: self.model.draft_copy_bytes(),
        };
        memory::plan(&self.args.engine, self.environment, &sizes)
    }

    /// Holds the model to the plan, and returns what its steps then cost. Unquantized weights are `dense`.
    pub fn settle(
        self,
        plan: &CachePlan,
        footprint: Footprint,
        dense: Precision,
        cost_model: fn(WeightTraffic) -> CostModel,
    ) -> Costs {
        log_state(footprint);
        settle_draft_copy(self.model, plan);
        let traffic = self.model.traffic(dense);
        cost_model(traffic).costs(traffic, footprint.state_blocks * footprint.block_bytes)
    }
}

fn log_state(Footprint { block_bytes, state_blocks }: Footprint) {
    if state_blocks > 0 {
        let (size, tokens) = (gib(state_blocks * block_bytes), state_blocks * PAGE_TOKENS);
        tracing::info!(
            "Each recurrent state, and each snapshot of one, takes {size} of that cache, as {tokens} tokens do"
        );
    }
}

fn settle_draft_copy(model: &mut Model, plan: &CachePlan) {
    match model.draft_copy_bytes() {
        0 => {}
        bytes if plan.holds_copy => {
            tracing::info!("Drafts come from a narrower copy of lm_head, which takes {} more", gib(bytes))
        }
        bytes => {
            tracing::info!(
                "Drafts read the whole lm_head: a narrower copy, which is faster, needs {} more",
                gib(bytes)
            );
            model.drop_draft_copy();
        }
    }
}
