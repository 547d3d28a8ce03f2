//! One budget for the host memory that all requests take. Each is charged before it takes any.
//!
//! A request has to leave some of the budget free, and the more the larger it is. So large requests are refused
//! first, and cannot keep small ones out.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// A request leaves this many times its own size free, but no more than this part of the budget.
const HEADROOM_FACTOR: usize = 4;
const HEADROOM_DIVISOR: usize = 8;
/// How long a loan waits for other loans that stand in its way.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OverBudget {
    #[error(
        "The request needs {} MiB of host memory or more, and --request-memory-bytes allows one {} MiB. Ask for fewer \
         choices, logprobs or tokens, or send less",
        needed.div_ceil(1 << 20), max >> 20
    )]
    TooLarge { needed: usize, max: usize },
    #[error("Other requests hold the host memory that --request-memory-bytes allows. Try again later")]
    Busy,
}

#[derive(Clone, Debug)]
pub struct MemoryBudget(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    limit: usize,
    used: Mutex<Used>,
    repaid: Condvar,
}

#[derive(Debug, Default)]
struct Used {
    charged: usize,
    lent: usize,
}

/// Without a limit.
impl Default for MemoryBudget {
    fn default() -> Self {
        Self::new(usize::MAX)
    }
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self(Arc::new(Shared { limit, used: Mutex::default(), repaid: Condvar::new() }))
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn used(&self) -> usize {
        let used = self.lock();
        used.charged + used.lent
    }

    /// A new charge, of no bytes yet.
    pub fn charge(&self) -> Charge {
        Charge(Arc::new(Account { budget: self.clone(), bytes: AtomicUsize::new(0) }))
    }

    fn lock(&self) -> MutexGuard<'_, Used> {
        self.0.used.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What one request holds of the budget, until the last clone of this is dropped.
#[derive(Clone, Debug)]
pub struct Charge(Arc<Account>);

#[derive(Debug)]
struct Account {
    budget: MemoryBudget,
    /// Changed only under the budget's lock.
    bytes: AtomicUsize,
}

/// A charge to a budget without a limit.
impl Default for Charge {
    fn default() -> Self {
        MemoryBudget::default().charge()
    }
}

impl Charge {
    /// Fails if the request could not have this much more even alone. Otherwise returns how much of the budget may
    /// be in use for it to have it.
    pub fn check(&self, bytes: usize) -> Result<usize, OverBudget> {
        let (limit, needed) = (self.0.budget.limit(), self.0.bytes.load(Relaxed).saturating_add(bytes));
        let max = limit - limit / HEADROOM_DIVISOR;
        if needed > max {
            return Err(OverBudget::TooLarge { needed, max });
        }
        Ok(limit - bytes - needed.saturating_mul(HEADROOM_FACTOR).min(limit - max))
    }

    pub fn grow(&self, bytes: usize) -> Result<(), OverBudget> {
        let mut used = self.0.budget.lock();
        if used.charged + used.lent > self.check(bytes)? {
            return Err(OverBudget::Busy);
        }
        used.charged += bytes;
        self.0.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }

    /// Grows without a check, for memory that another charge is about to give up.
    pub fn take_over(&self, bytes: usize) {
        let mut used = self.0.budget.lock();
        used.charged += bytes;
        self.0.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn shrink(&self, bytes: usize) {
        let mut used = self.0.budget.lock();
        let bytes = bytes.min(self.0.bytes.load(Relaxed));
        used.charged -= bytes;
        self.0.bytes.fetch_sub(bytes, Relaxed);
    }

    /// Lends memory to work that waits for nothing, such as tokenizing. It blocks while only other loans are in its
    /// way, so a thread must not ask for a second while it has one.
    pub fn borrow(&self, bytes: usize) -> Result<Loan<'_>, OverBudget> {
        let (budget, allowed) = (&self.0.budget, self.check(bytes)?);
        let waits = |used: &mut Used| used.charged <= allowed && used.charged + used.lent > allowed;
        let waited = budget.0.repaid.wait_timeout_while(budget.lock(), PATIENCE, waits);
        let (mut used, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if used.charged + used.lent > allowed {
            return Err(OverBudget::Busy);
        }
        used.lent += bytes;
        Ok(Loan { budget, bytes })
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.budget.lock().charged -= *self.bytes.get_mut();
    }
}

#[must_use]
pub struct Loan<'a> {
    budget: &'a MemoryBudget,
    bytes: usize,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.budget.lock().lent -= self.bytes;
        self.budget.0.repaid.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_requests_leave_room_for_small_ones_and_all_comes_back() {
        let budget = MemoryBudget::new(800);
        let [large, medium, small] = [0; 3].map(|_| budget.charge());
        assert_eq!(large.grow(usize::MAX), Err(OverBudget::TooLarge { needed: usize::MAX, max: 700 }));
        assert_eq!(
            [large.grow(700), large.grow(1)],
            [Ok(()), Err(OverBudget::TooLarge { needed: 701, max: 700 })]
        );
        assert_eq!([medium.grow(21), small.grow(20)], [Err(OverBudget::Busy), Ok(())]);
        large.shrink(100);
        assert_eq!((medium.grow(21), budget.used()), (Ok(()), 641));
        let clone = small.clone();
        drop([large, medium, small]);
        assert_eq!(budget.used(), 20);
        drop(clone);
        assert_eq!(budget.used(), 0);
    }

    #[test]
    fn a_loan_waits_for_other_loans_and_not_for_charges() {
        let (budget, inside) = (MemoryBudget::new(800), AtomicUsize::new(0));
        let work = || {
            let charge = budget.charge();
            let _loan = charge.borrow(400).unwrap();
            assert_eq!(inside.fetch_add(1, Relaxed), 0);
            std::thread::yield_now();
            inside.fetch_sub(1, Relaxed);
        };
        std::thread::scope(|scope| (0..20).for_each(|_| drop(scope.spawn(work))));
        let holder = budget.charge();
        holder.grow(400).unwrap();
        assert_eq!((budget.charge().borrow(400).err(), budget.used()), (Some(OverBudget::Busy), 400));
    }
}
