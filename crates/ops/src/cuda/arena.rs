//! The memory of activations.
//!
//! A slot has one width, and room for the largest batch whatever the batch at hand. So every step takes the same slots
//! in the same order: the warm-up makes them all, and a graph can keep their addresses. A [`crate::Trace`] has said
//! beforehand how much that takes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::{DType, Device, Result, bail};

use super::lock;
use super::memory::{self, Buffer};
use crate::Activation;

struct Slot {
    buffer: Buffer,
    lent: AtomicBool,
}

impl Slot {
    fn try_lend(self: &Arc<Self>, shape: (usize, usize)) -> Result<Option<Activation>> {
        if self.lent.swap(true, Ordering::AcqRel) {
            return Ok(None);
        }
        let loan = Loan(self.clone());
        Ok(Some(Activation::in_slot(
            self.buffer.tensor.narrow(0, 0, shape.0 * shape.1)?.reshape(shape)?,
            loan,
        )))
    }
}

struct Loan(Arc<Slot>);

impl Drop for Loan {
    fn drop(&mut self) {
        self.0.lent.store(false, Ordering::Release);
    }
}

/// Where a recorded operation leaves its result each time that it is replayed.
pub struct Claim {
    slot: Arc<Slot>,
    shape: (usize, usize),
}

impl Claim {
    pub fn redeem(&self) -> Result<Activation> {
        self.slot
            .try_lend(self.shape)?
            .ok_or_else(|| candle_core::Error::msg("a graph's result is still in use"))
    }
}

pub struct Arena {
    device: Device,
    planned_bytes: usize,
    slots: Mutex<Vec<Arc<Slot>>>,
}

impl Arena {
    pub fn new(device: Device, planned_bytes: usize) -> Self {
        Self { device, planned_bytes, slots: Mutex::default() }
    }

    /// Returns unwritten rows, and their address.
    pub fn lend(&self, dtype: DType, shape: (usize, usize), max_rows: usize) -> Result<(Activation, u64)> {
        if !(1..=max_rows).contains(&shape.0) {
            bail!("an operation has {} rows, and the plan is for 1 to {max_rows}", shape.0);
        }
        let (len, mut slots) = (max_rows * shape.1, lock(&self.slots));
        loop {
            for slot in slots.iter() {
                let tensor = &slot.buffer.tensor;
                if (tensor.dtype(), tensor.elem_count()) == (dtype, len)
                    && let Some(rows) = slot.try_lend(shape)?
                {
                    return Ok((rows, slot.buffer.address));
                }
            }
            let bytes = |slot: &Arc<Slot>| {
                slot.buffer.tensor.elem_count() * slot.buffer.tensor.dtype().size_in_bytes()
            };
            if slots.iter().map(bytes).sum::<usize>() + len * dtype.size_in_bytes() > self.planned_bytes {
                bail!("the activations need more than the {} bytes that were planned", self.planned_bytes);
            }
            slots.push(Arc::new(Slot { buffer: Buffer::new(&self.device, dtype, len)?, lent: false.into() }));
        }
    }

    /// A graph writes its buffers without asking.
    pub fn ensure_idle(&self) -> Result<()> {
        if lock(&self.slots).iter().any(|slot| slot.lent.load(Ordering::Acquire)) {
            bail!("a result of an earlier step is still in use");
        }
        Ok(())
    }

    pub fn claim(&self, rows: &Activation) -> Result<Claim> {
        let address = memory::address(rows.tensor(), rows.tensor().dtype())?;
        match lock(&self.slots).iter().find(|slot| slot.buffer.address == address) {
            Some(slot) => Ok(Claim { slot: slot.clone(), shape: rows.tensor().dims2()? }),
            None => bail!("a graph's result must come straight from an operation"),
        }
    }
}
