//! The ranks of tensor parallelism, each a thread of this process, and where they wait for each other.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use candle_core::{Result, Tensor, bail};

use crate::cpu::spin_until;

/// Ranks do equal work, so a longer wait is for a slow one, which may want the core.
const SPIN_TIME: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

struct Group {
    /// How many ranks have arrived, over all barriers so far.
    arrivals: AtomicUsize,
    aborted: AtomicBool,
    /// For each rank, what it has brought to even and to odd barriers. None is two barriers ahead of another.
    tensors: Vec<[Mutex<Option<Tensor>>; 2]>,
}

/// All ranks of a group have to make the same calls in the same order.
#[derive(Clone)]
pub struct Rank {
    index: usize,
    group: Arc<Group>,
}

impl Rank {
    pub fn group(size: usize) -> Vec<Self> {
        let tensors = (0..size).map(|_| Default::default()).collect();
        let group = Arc::new(Group { arrivals: 0.into(), aborted: false.into(), tensors });
        (0..size).map(|index| Self { index, group: group.clone() }).collect()
    }

    pub fn index(&self) -> usize {
        self.index
    }

    pub fn size(&self) -> usize {
        self.group.tensors.len()
    }

    /// Fails every wait of the group, from now on.
    pub fn abort(&self) {
        self.group.aborted.store(true, Ordering::SeqCst);
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.group.aborted.load(Ordering::SeqCst) { bail!("another rank has failed") } else { Ok(()) }
    }

    pub(crate) fn barrier(&self) -> Result<()> {
        let (arrivals, began) = (&self.group.arrivals, Instant::now());
        let all = (arrivals.fetch_add(1, Ordering::AcqRel) + 1).next_multiple_of(self.size());
        while !spin_until(|| arrivals.load(Ordering::Acquire) >= all) {
            self.check()?;
            if began.elapsed() > SPIN_TIME {
                std::thread::sleep(NAP);
            }
        }
        self.check()
    }

    /// Every rank's tensor, in their order.
    pub(crate) fn exchange(&self, own: &Tensor) -> Result<Vec<Tensor>> {
        let parity = self.group.arrivals.load(Ordering::Acquire) / self.size() % 2;
        let place =
            |rank: usize| self.group.tensors[rank][parity].lock().unwrap_or_else(PoisonError::into_inner);
        *place(self.index) = Some(own.clone());
        self.barrier()?;
        let alike = |rank| place(rank).clone().filter(|other| other.shape() == own.shape());
        match (0..self.size()).map(alike).collect() {
            Some(all) => Ok(all),
            None => bail!("the ranks are out of step: not all have brought {own:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    #[test]
    fn each_rank_gets_every_tensor_of_its_own_round_until_one_aborts() {
        std::thread::scope(|scope| {
            for rank in Rank::group(4) {
                scope.spawn(move || {
                    let of = |number: usize| Tensor::new(number as u32, &Device::Cpu).unwrap();
                    for round in 0..500 {
                        let all = rank.exchange(&of(4 * round + rank.index())).unwrap();
                        let numbers = all.iter().map(|tensor| tensor.to_scalar::<u32>().unwrap() as usize);
                        assert!(numbers.eq(4 * round..4 * round + 4));
                    }
                    let _may_have_heard = rank.barrier();
                    match rank.index() {
                        2 => rank.abort(),
                        _ => assert!(rank.exchange(&of(0)).unwrap_err().to_string().contains("another rank")),
                    }
                });
            }
        });
    }
}
