//! Which devices the ranks of each replica get.

use anyhow::{Result, anyhow, ensure};
use sconce_ops::Isa;

use crate::config::DeviceChoice;
use crate::device::{Device, available_threads};
use crate::numa::Cores;

#[derive(Clone, Debug)]
pub struct Placement {
    /// The first rank's device. The others have the cards after its own.
    pub device: DeviceChoice,
    /// Unless it is empty, the cards to use in place of consecutive ones.
    pub device_ids: Vec<usize>,
    pub isa: Isa,
    /// The CPU threads of all ranks together.
    pub threads: Option<usize>,
    pub ranks: usize,
    /// How many replicas there are at start.
    pub replicas: usize,
}

/// Works on each item on a thread of its own, unless it is the only one. The first error is returned once all have
/// ended.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let items = Vec::from_iter(items);
    if items.len() == 1 {
        return items.into_iter().map(work).collect();
    }
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let results = Vec::from_iter(threads.into_iter().map(|thread| thread.join()));
        results.into_iter().map(|result| result.map_err(|_| anyhow!("a thread has panicked"))?).collect()
    })
}

impl Placement {
    /// Settles `auto`. Where the CPU is not what its user may expect, the remark says why it was chosen.
    pub fn resolve(mut self) -> Result<(Self, Option<String>)> {
        if let (DeviceChoice::Auto | DeviceChoice::Cuda(_), Some(&first)) =
            (self.device, self.device_ids.first())
        {
            self.device = DeviceChoice::Cuda(first);
        }
        let remark;
        (self.device, remark) = Device::resolve(self.device)?;
        let (wanted, cards) = (self.ranks * self.replicas, self.cards());
        ensure!(
            self.device == DeviceChoice::Cpu || wanted <= cards.len(),
            "--tensor-parallel-size {} and --data-parallel-size {} need {wanted} GPUs, and there are {}. Check \
             CUDA_VISIBLE_DEVICES, --device and --device-ids",
            self.ranks,
            self.replicas,
            cards.len()
        );
        Ok((self, remark))
    }

    fn cards(&self) -> Vec<usize> {
        match self.device {
            DeviceChoice::Cuda(first) if self.device_ids.is_empty() => (first..Device::cards()).collect(),
            _ => self.device_ids.clone(),
        }
    }

    /// How many replicas the machine has devices for.
    pub fn most_replicas(&self) -> usize {
        let slots = if self.device == DeviceChoice::Cpu { self.all_threads() } else { self.cards().len() };
        (slots / self.ranks).max(self.replicas)
    }

    fn all_threads(&self) -> usize {
        self.threads.unwrap_or_else(available_threads)
    }

    /// Opens a device for each rank of the replica.
    pub fn open(&self, replica: usize) -> Result<Vec<Device>> {
        let (teams, cards) = (self.ranks * self.replicas, self.cards());
        in_parallel(replica * self.ranks..(replica + 1) * self.ranks, |slot| match self.device {
            DeviceChoice::Cpu => {
                Device::cpu(self.isa, (self.all_threads() / teams).max(1), Cores::of_team(slot, teams))
            }
            _ => Ok(Device::open(DeviceChoice::Cuda(cards[slot]), self.isa, None)?.0),
        })
    }
}
