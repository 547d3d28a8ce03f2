//! Publishes what each replica's prefix cache stores and removes, for routers. An engine only puts its events in a channel.

mod config;
mod sockets;
mod wire;

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use sconce_engine::{CacheEvent, CacheGroup};
use tokio::runtime::Builder;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

pub use self::config::KvEventsConfig;
use self::sockets::Sockets;
use self::wire::Batch;
use crate::app::since_epoch;

/// A replica's sockets and sequence numbers outlast it, for one that later takes its place.
pub struct Publishers {
    config: KvEventsConfig,
    channels: Mutex<Vec<UnboundedSender<Batch>>>,
}

impl Publishers {
    /// Opens the sockets of so many replicas, which is at least 1.
    pub fn open(config: KvEventsConfig, replicas: usize) -> Result<Self> {
        let publishers = Self { config, channels: Mutex::default() };
        publishers.channel(replicas - 1).map(|_| publishers)
    }

    fn channel(&self, replica: usize) -> Result<UnboundedSender<Batch>> {
        let mut channels = self.channels.lock().unwrap_or_else(PoisonError::into_inner);
        for index in channels.len()..=replica {
            let config = self.config.of_replica(index)?;
            let runtime = Builder::new_current_thread().enable_all().build()?;
            tracing::info!("Engine {index:03}: publishing KV cache events at {}", config.endpoint);
            let sockets = runtime.block_on(Sockets::open(config))?;
            let (sender, batches) = unbounded_channel();
            std::thread::Builder::new()
                .name("kv-events".into())
                .spawn(move || runtime.block_on(sockets.serve(index, batches)))?;
            channels.push(sender);
        }
        Ok(channels[replica].clone())
    }

    /// The publisher of a replica whose cache has these groups. Opening its sockets may block.
    pub fn publisher(&self, replica: usize, groups: &[CacheGroup]) -> Result<Publisher> {
        Ok(Publisher { batches: self.channel(replica)?, groups: groups.into() })
    }
}

pub struct Publisher {
    batches: UnboundedSender<Batch>,
    groups: Arc<[CacheGroup]>,
}

impl Publisher {
    pub(crate) fn publish(&self, events: Vec<CacheEvent>) {
        let time = since_epoch().as_secs_f64();
        let _ = self.batches.send(Batch { time, events, groups: self.groups.clone() });
    }
}

/// A replica's cache goes with it.
impl Drop for Publisher {
    fn drop(&mut self) {
        self.publish(vec![CacheEvent::Cleared]);
    }
}
