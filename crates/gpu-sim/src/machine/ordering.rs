//! What orders the accesses of different warps to shared memory, beside block barriers: `mbarrier`s, and the fences that
//! `wgmma` needs. It is kept warp by warp, so one lane's arrival stands for its whole warp.

use std::collections::HashMap;

/// A time on shared memory's clock.
pub type Stamp = u32;
pub const WARPS: usize = 32;

/// For each warp, the time before which its accesses are known to be over.
#[derive(Clone, Copy, Default)]
pub struct View {
    pub ordered: [Stamp; WARPS],
    /// Like `ordered`, for `wgmma`, to which a write is visible only after a proxy fence.
    pub fenced: [Stamp; WARPS],
}

impl View {
    fn join(&mut self, other: &Self) {
        for (own, theirs) in [(&mut self.ordered, &other.ordered), (&mut self.fenced, &other.fenced)] {
            own.iter_mut().zip(theirs).for_each(|(own, theirs)| *own = (*own).max(*theirs));
        }
    }
}

struct Mbarrier {
    arrivals: u64,
    pending: u64,
    /// The parity of the phase that is under way.
    parity: u64,
    /// The joined views of the warps that have arrived: so far, and at the end of the last phase.
    gathering: View,
    completed: View,
}

#[derive(Default)]
pub struct Ordering {
    /// A view for each warp. It is empty until the block uses an `mbarrier` or a proxy fence.
    views: Vec<View>,
    mbarriers: HashMap<u32, Mbarrier>,
}

impl Ordering {
    pub fn clear(&mut self) {
        self.views.clear();
        self.mbarriers.clear();
    }

    pub fn is_used(&self) -> bool {
        !self.views.is_empty()
    }

    pub fn view(&self, warp: usize) -> Option<&View> {
        self.views.get(warp)
    }

    fn view_mut(&mut self, warp: usize) -> &mut View {
        self.views.resize(WARPS, View::default());
        &mut self.views[warp]
    }

    pub fn block_barrier(&mut self) {
        if let Some(mut all) = self.views.first().copied() {
            self.views.iter().for_each(|view| all.join(view));
            self.views.fill(all);
        }
    }

    /// A proxy fence covers the warp's own writes, and all that are ordered before it.
    pub fn fence_proxy(&mut self, warp: usize, now: Stamp, block_met: Stamp) {
        let View { ordered, fenced } = self.view_mut(warp);
        fenced
            .iter_mut()
            .zip(ordered)
            .for_each(|(fenced, ordered)| *fenced = block_met.max(*ordered).max(*fenced));
        fenced[warp] = now;
    }

    pub fn init(&mut self, address: u32, arrivals: u64) {
        let (gathering, completed) = Default::default();
        self.mbarriers
            .insert(address, Mbarrier { arrivals, pending: arrivals, parity: 0, gathering, completed });
    }

    fn mbarrier(&mut self, address: u32) -> Result<&mut Mbarrier, String> {
        self.mbarriers.get_mut(&address).ok_or_else(|| "the mbarrier has not been initialized".into())
    }

    pub fn arrive(&mut self, address: u32, warp: usize, now: Stamp) -> Result<(), String> {
        let mut view = *self.view_mut(warp);
        view.ordered[warp] = now;
        let mbarrier = self.mbarrier(address)?;
        mbarrier.gathering.join(&view);
        mbarrier.pending -= 1;
        if mbarrier.pending == 0 {
            (mbarrier.pending, mbarrier.completed) = (mbarrier.arrivals, mbarrier.gathering);
            mbarrier.parity ^= 1;
        }
        Ok(())
    }

    /// Whether the phase with this parity has ended.
    pub fn test(&mut self, address: u32, warp: usize, parity: u64) -> Result<bool, String> {
        let mbarrier = self.mbarrier(address)?;
        if mbarrier.parity == parity {
            return Ok(false);
        }
        let completed = mbarrier.completed;
        self.view_mut(warp).join(&completed);
        Ok(true)
    }
}
