//! A LoRA adapter, as the engine sees it.

use std::any::Any;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct Adapter {
    id: u64,
    pub name: String,
    /// Only the executor knows what they mean.
    pub weights: Box<dyn Any + Send + Sync>,
}

impl Adapter {
    pub fn new(name: String, weights: Box<dyn Any + Send + Sync>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), name, weights }
    }

    /// No other adapter has this id, even one that is loaded later under the same name.
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl std::fmt::Debug for Adapter {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Adapter").field("id", &self.id).field("name", &self.name).finish_non_exhaustive()
    }
}
