//! Listing the paths that a survey must look at. It reads no disk.

use std::collections::BTreeSet;

use berth_shared::{ids::PoolId, proto::PoolState};

use super::{
    config::{PoolConfig, PoolSettings},
    known_pools::KnownPools,
};
use crate::{
    host::{
        mounts::MountTable,
        roots::{CleanPath, Roots, glob},
    },
    pool::Pool,
    problem::Problem,
};

/// A path that is, was, or is to become a pool.
pub struct Candidate {
    pub path: String,
    pub settings: PoolSettings,
    /// False if only a PersistentVolume or the agent's state names the path.
    pub is_declared: bool,
}

impl Candidate {
    /// The entry for a path at which no pool can be served.
    pub fn with_problem(&self, id: Option<PoolId>, problem: Problem) -> Pool {
        Pool {
            id,
            path: self.path.clone(),
            storage: self.settings.storage.clone(),
            offered: self.is_declared,
            cordoned: false,
            layout: self.settings.kind.layout,
            problem: Some(problem),
            sizes_enforced: false,
            filesystem: None,
            device: None,
        }
    }
}

/// Returns every path to look at, once, and an entry for each declaration that leads to no such path.
pub fn list(
    config: &PoolConfig,
    known: &KnownPools,
    roots: &Roots,
    mounts: &MountTable,
) -> (Vec<Candidate>, Vec<Pool>) {
    let mut refused = Vec::new();
    for invalid in &config.refused {
        let settings = PoolSettings { storage: invalid.storage.clone(), ..PoolSettings::default() };
        let candidate = Candidate { path: invalid.path.clone(), settings, is_declared: true };
        refused.push(candidate.with_problem(None, invalid.problem.clone()));
    }
    let mut declared = Vec::new();
    for (pattern, settings) in &config.declared {
        let candidate = |path| Candidate { path, settings: settings.clone(), is_declared: true };
        match expand(pattern, roots, mounts) {
            Ok(paths) => declared.extend(paths.into_iter().map(candidate)),
            Err(problem) => refused.push(candidate(pattern.clone()).with_problem(None, problem)),
        }
    }

    // Of two LocalStorages that declare one path, the one that already has the pool comes first, and keeps it.
    declared
        .sort_by_key(|new| known.pools.get(&new.path).is_none_or(|old| old.settings.storage != new.settings.storage));
    let mut candidates: Vec<Candidate> = Vec::new();
    for candidate in declared {
        match candidates.iter().find(|first| first.path == candidate.path).map(|first| &first.settings.storage) {
            None => candidates.push(candidate),
            Some(owner) if *owner == candidate.settings.storage => {}
            Some(owner) => {
                let problem = Problem::refused(format!("LocalStorage {owner} has this pool: use another path"));
                refused.push(candidate.with_problem(None, problem));
            }
        }
    }
    for path in config.expected.keys().chain(known.pools.keys()) {
        if candidates.iter().all(|candidate| candidate.path != *path) {
            let settings = known.pools.get(path).map(|pool| pool.settings.clone()).unwrap_or_default();
            candidates.push(Candidate { path: path.clone(), settings, is_declared: false });
        }
    }
    (candidates, refused)
}

/// A plain path itself, or the host's mount points that a glob matches.
fn expand(pattern: &str, roots: &Roots, mounts: &MountTable) -> Result<BTreeSet<String>, Problem> {
    let pattern = pattern.parse::<CleanPath>().map_err(Problem::refused)?.to_string();
    roots.split(&pattern)?;
    if !pattern.contains(['*', '?', '[']) {
        return Ok([pattern].into());
    }
    let matches = glob(&pattern)?;
    let points: BTreeSet<_> = mounts
        .points()
        .filter(|point| matches(point))
        .filter(|point| mounts.covering(point).is_some_and(|visible| visible.point == *point))
        .filter_map(|point| point.to_str().map(str::to_owned))
        .collect();
    if points.is_empty() {
        return Err(Problem::new(PoolState::Unmounted, "the glob matches no mount point: mount a disk there"));
    }
    Ok(points)
}
