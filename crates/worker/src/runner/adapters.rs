//! Which adapter is in which of the device's slots.

use sconce_engine::{Adapter, Fault, Span};
use sconce_models::CausalLm;

pub struct Slots {
    /// Each slot and the id of its adapter, from the one that was used longest ago.
    order: Vec<(usize, Option<u64>)>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { order: (0..count).map(|slot| (slot, None)).collect() }
    }

    /// Loads the spans' adapters that are missing. Returns [`sconce_ops::Batch::adapters`].
    pub fn assign(&mut self, spans: &[Span], network: &CausalLm) -> Result<Vec<u32>, Fault> {
        let mut wanted = Vec::from_iter(spans.iter().filter_map(|span| span.adapter));
        wanted.sort_by_key(|adapter| (self.place(adapter).is_none(), adapter.id()));
        wanted.dedup_by_key(|adapter| adapter.id());
        if wanted.len() > self.order.len() {
            return Err("a step has more adapters than there are slots".into());
        }
        // Adapters that are loaded come first, so that none of them is replaced.
        for adapter in &wanted {
            let (slot, held) = self.order.remove(self.place(adapter).unwrap_or(0));
            if held != Some(adapter.id()) {
                network
                    .load_adapter(slot, adapter.weights.downcast_ref().ok_or("an adapter has no weights")?)?;
            }
            self.order.push((slot, Some(adapter.id())));
        }
        let number = |span: &Span| Some(self.order[self.place(span.adapter?)?].0 as u32 + 1);
        let spans = spans.iter().filter(|_| !wanted.is_empty());
        Ok(spans.flat_map(|span| std::iter::repeat_n(number(span).unwrap_or(0), span.rows())).collect())
    }

    fn place(&self, adapter: &Adapter) -> Option<usize> {
        self.order.iter().position(|&(_, id)| id == Some(adapter.id()))
    }
}
