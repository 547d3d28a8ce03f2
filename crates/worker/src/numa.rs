//! Keeps a rank's threads on one NUMA node. Memory is placed where it is first written, so its weights are there too.

use std::cell::RefCell;
use std::sync::Arc;

/// The cores that a thread may run on.
#[derive(Clone, Debug, PartialEq)]
pub struct Cores(Arc<[usize]>);

impl Cores {
    /// The cores for one of this many `teams` of threads. `None` where there is nothing to choose.
    pub fn of_team(team: usize, teams: usize) -> Option<Self> {
        share(&nodes(), team, teams)
    }

    /// Binds the calling thread, and those that it starts from now on.
    pub fn enter(&self) {
        thread_local! {
            static BOUND: RefCell<Option<Cores>> = const { RefCell::new(None) };
        }
        if BOUND.replace(Some(self.clone())).as_ref() != Some(self) {
            bind(&self.0);
        }
    }
}

/// Neighbouring teams share a node, or one has several.
fn share(nodes: &[Vec<usize>], team: usize, teams: usize) -> Option<Cores> {
    let first = team % teams * nodes.len() / teams;
    let end = ((team % teams + 1) * nodes.len() / teams).max(first + 1);
    (nodes.len() > 1 && teams > 1).then(|| Cores(nodes[first..end].concat().into()))
}

/// The cores of each node that this process may use, if there are any.
#[cfg(target_os = "linux")]
fn nodes() -> Vec<Vec<usize>> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let numbered = |folder: &std::path::Path, prefix: &str| {
        let number = |entry: std::fs::DirEntry| {
            entry.file_name().to_str()?.strip_prefix(prefix)?.parse::<usize>().ok()
        };
        std::collections::BTreeSet::from_iter(
            std::fs::read_dir(folder).into_iter().flatten().flatten().filter_map(number),
        )
    };
    let (root, Ok(allowed)) = (std::path::Path::new("/sys/devices/system/node"), sched_getaffinity(None))
    else {
        return Vec::new();
    };
    let cores = |node: usize| {
        let all = numbered(&root.join(format!("node{node}")), "cpu").into_iter();
        Vec::from_iter(all.filter(|&core| core < CpuSet::MAX_CPU && allowed.is_set(core)))
    };
    numbered(root, "node").into_iter().map(cores).filter(|cores| !cores.is_empty()).collect()
}

#[cfg(target_os = "linux")]
fn bind(cores: &[usize]) {
    let mut set = rustix::thread::CpuSet::new();
    cores.iter().for_each(|&core| set.set(core));
    if let Err(error) = rustix::thread::sched_setaffinity(None, &set) {
        tracing::warn!("Cannot bind a rank's threads to the cores {cores:?}: {error}");
    }
}

#[cfg(not(target_os = "linux"))]
fn nodes() -> Vec<Vec<usize>> {
    Vec::new()
}

#[cfg(not(target_os = "linux"))]
fn bind(_cores: &[usize]) {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn teams_are_spread_evenly_over_the_nodes() {
        let nodes = [vec![0, 4], vec![1], vec![2], vec![3]];
        let of = |nodes, teams| {
            Vec::from_iter((0..teams).filter_map(|team| Some(share(nodes, team, teams)?.0.to_vec())))
        };
        assert_eq!(of(&nodes[..2], 4), [vec![0, 4], vec![0, 4], vec![1], vec![1]]);
        assert_eq!(of(&nodes, 2), [vec![0, 4, 1], vec![2, 3]]);
        assert!(of(&nodes, 1).is_empty() && of(&nodes[..1], 2).is_empty());
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_thread_and_those_that_it_starts_stay_on_their_cores() {
        let allowed = || rustix::thread::sched_getaffinity(None).unwrap();
        let core = (0..).find(|&core| allowed().is_set(core)).unwrap();
        let bound = std::thread::spawn(move || {
            Cores([core].into()).enter();
            std::thread::spawn(allowed).join().unwrap()
        });
        let bound = bound.join().unwrap();
        assert!(bound.is_set(core) && bound.count() == 1);
    }
}
