//! The flags for several GPUs.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use sconce_models::Parallelism;
use sconce_worker::DeviceChoice;

use super::values::{Object, json_object, seconds};

#[derive(Args, Debug)]
#[command(next_help_heading = "Several GPUs")]
pub struct Parallel {
    /// Also -tp. GPUs that share one copy of the model. On the CPU, teams of threads
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..))]
    tensor_parallel_size: u8,
    /// Also -dp. Replicas of the model behind the one port, each with its own scheduler and cache
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..))]
    data_parallel_size: u8,
    /// Also -dpl. It has to equal --data-parallel-size, since all replicas run on this machine
    #[arg(long, value_name = "N")]
    data_parallel_size_local: Option<u8>,
    /// Also -pp. Only 1 is supported; use --tensor-parallel-size instead
    #[arg(long, value_name = "N", default_value = "1", value_parser = value_parser!(u8).range(1..))]
    pipeline_parallel_size: u8,
    /// Also -ep. Give each GPU whole experts, and not a part of each
    #[arg(long)]
    enable_expert_parallel: bool,
    /// How --enable-expert-parallel deals the experts out to the GPUs
    #[arg(long, value_name = "STRATEGY", default_value = "linear")]
    expert_placement_strategy: ExpertPlacement,
    /// The GPUs to use, among those that CUDA_VISIBLE_DEVICES shows [default: that of --device, and the next ones]
    #[arg(long, value_name = "N,N", num_args = 1.., value_delimiter = ',')]
    pub device_ids: Vec<usize>,
    /// Let /scale_elastic_ep add and remove replicas
    #[arg(long)]
    pub enable_elastic_ep: bool,
    /// The most replicas that /scale_elastic_ep may ask for [default: as many as there are GPUs for]
    #[arg(long, value_name = "N")]
    pub elastic_ep_max_dp_size: Option<usize>,
    /// How long to wait for other GPUs at start, and for a trainer [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    pub distributed_timeout_seconds: Option<Duration>,
    /// With {"backend": "nccl"}, a trainer may broadcast new weights
    #[arg(long, value_name = "JSON", value_parser = weight_transfer)]
    pub weight_transfer_config: Option<Object>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
enum ExpertPlacement {
    Linear,
    RoundRobin,
}

fn weight_transfer(text: &str) -> Result<Object> {
    let settings = json_object(text)?;
    for (key, value) in &settings {
        ensure!(key == "backend", "its one key is backend");
        ensure!(
            value == "nccl",
            "the backend {value} is not supported. Use nccl, or send weights in a folder"
        );
    }
    Ok(settings)
}

impl Parallel {
    pub fn check(&self, device: DeviceChoice) -> Result<()> {
        let (ranks, replicas, stages) =
            (self.parallelism().ranks, self.replicas(), usize::from(self.pipeline_parallel_size));
        ensure!(
            stages == 1,
            "--pipeline-parallel-size {stages} asks for pipeline parallelism, which sconce does not support. For the same \
             GPUs, start it with --tensor-parallel-size {} in place of both",
            ranks * stages
        );
        ensure!(
            self.data_parallel_size_local.is_none_or(|local| local == self.data_parallel_size),
            "--data-parallel-size-local differs from --data-parallel-size, which asks for several machines. Start one \
             sconce on each, behind a router"
        );
        let ids = &self.device_ids;
        ensure!(BTreeSet::from_iter(ids).len() == ids.len(), "--device-ids names a GPU twice");
        ensure!(
            ids.is_empty() || device != DeviceChoice::Cpu,
            "--device-ids names GPUs, and --device is cpu"
        );
        ensure!(
            !self.enable_elastic_ep || self.elastic_ep_max_dp_size.is_none_or(|most| most >= replicas),
            "--elastic-ep-max-dp-size is less than --data-parallel-size"
        );
        Ok(())
    }

    pub fn parallelism(&self) -> Parallelism {
        Parallelism {
            ranks: self.tensor_parallel_size.into(),
            expert_parallel: self.enable_expert_parallel,
            round_robin: self.expert_placement_strategy == ExpertPlacement::RoundRobin,
        }
    }

    pub fn replicas(&self) -> usize {
        self.data_parallel_size.into()
    }
}
