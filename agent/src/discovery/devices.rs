//! The survey of block devices: listing each that a glob matches, a record holds or a PersistentVolume names.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
};

use berth_shared::{ids::PoolId, layout::Layout, proto::PoolState};

use super::{
    config::DeviceConfig,
    device_globs,
    device_judge::{ContentCache, DeviceJudge},
};
use crate::{
    device::{
        ids::RecordedIdentifiers,
        records::RecordStore,
        topology::{IdentifierCache, Topology},
    },
    host::{
        DevDir,
        mounts::{DeviceNumber, MountTable},
        roots::Roots,
    },
    pool::Pool,
    problem::Problem,
    watchdog::Watchdog,
};

/// What the watchdog counts the reading of the kernel's list of devices to. It can hang on a loop device's file.
const ALL_DEVICES: DeviceNumber = DeviceNumber(0, 0);

/// What earlier surveys have read, and is slow to read again.
#[derive(Default)]
pub struct DeviceCache {
    identifiers: IdentifierCache,
    contents: ContentCache,
}

/// It has two halves, and the survey of the pools on filesystems runs between them, since neither may overlap the other.
pub struct DeviceSurvey<'a> {
    judge: DeviceJudge<'a>,
}

fn entry(id: Option<PoolId>, path: &str, storage: &str) -> Pool {
    Pool {
        id,
        path: path.into(),
        storage: storage.into(),
        offered: true,
        cordoned: false,
        layout: Layout::Device,
        problem: None,
        sizes_enforced: true,
        filesystem: None,
        device: None,
    }
}

fn entry_with_problem(path: &str, storage: &str, problem: Problem) -> Pool {
    Pool { problem: Some(problem), ..entry(None, path, storage) }
}

fn is_listed(id: &PoolId, pools: &[Pool]) -> bool {
    pools.iter().any(|pool| pool.id.as_ref() == Some(id))
}

impl<'a> DeviceSurvey<'a> {
    /// Reads the devices and their identifiers. On a node that has nothing to do with any, it reads none.
    pub fn begin(
        dev: &'a DevDir,
        records: &'a RecordStore,
        watchdog: &'a Arc<Watchdog>,
        config: Option<&'a DeviceConfig>,
        cache: &'a mut DeviceCache,
    ) -> io::Result<Self> {
        let holds_volume = records.list()?;
        let mut owned: BTreeSet<_> =
            holds_volume.iter().filter(|(_, holds)| **holds).map(|(id, _)| id.clone()).collect();
        let mut identifiers = records.identifiers(holds_volume.keys());
        for (id, expected) in config.iter().flat_map(|config| &config.expected) {
            owned.insert(id.clone());
            if !expected.volumes.is_empty() && !holds_volume.contains_key(id) {
                let named = match expected.identifiers.is_empty() {
                    true => RecordedIdentifiers::OnlyId,
                    false => RecordedIdentifiers::Known(expected.identifiers.clone()),
                };
                identifiers.insert(id.clone(), named);
            }
        }
        let mut topology = Topology::default();
        if !owned.is_empty() || config.is_some_and(|config| !config.globs.is_empty()) {
            let own_dev = dev.clone();
            topology = watchdog.run(ALL_DEVICES, move || Topology::read(&own_dev)).map_err(io::Error::other)??;
            topology.identify(dev, watchdog, &identifiers, &mut cache.identifiers);
        }
        let contents = &mut cache.contents;
        let judge =
            DeviceJudge { dev, records, watchdog, config, contents, topology, holds_volume, identifiers, owned };
        Ok(Self { judge })
    }

    /// The devices that are a tenant's, or lie within one that is. No pool may be on them.
    pub fn tenant_devices(&self) -> BTreeSet<DeviceNumber> {
        self.judge.topology.tenant_devices(&self.judge.owned)
    }

    /// Lists the devices, and judges each. `pools` are those that were found on filesystems.
    pub fn finish(mut self, link_roots: &Roots, mounts: &MountTable, pools: &[Pool]) -> Vec<Pool> {
        let config = self.judge.config;
        let mut found = config.map(|config| self.list_declared(config, link_roots, mounts)).unwrap_or_default();
        for id in &self.judge.owned {
            if !is_listed(id, &found) {
                let (path, storage) = match self.judge.expected(id) {
                    Some(expected) => (expected.path.as_str(), expected.storage.as_str()),
                    None => (id.as_str(), ""),
                };
                found.push(Pool { offered: false, ..entry(Some(id.clone()), path, storage) });
            }
        }
        for pool in &mut found {
            self.judge.judge(pool, mounts, pools);
        }

        // The record of a detached device that nothing names is kept for its return, and is not reported.
        let is_unnamed = |id: &PoolId| config.is_some_and(|config| !config.expected.contains_key(id));
        found.retain(|pool| pool.device.is_some() || pool.offered || !pool.id.as_ref().is_some_and(is_unnamed));
        let DeviceJudge { contents, holds_volume, .. } = self.judge;
        contents.retain(|id, _| holds_volume.get(id) != Some(&true) && is_listed(id, &found));
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found
    }

    /// An entry for each device that a glob matches, and for each glob that has a problem.
    fn list_declared(&self, config: &DeviceConfig, link_roots: &Roots, mounts: &MountTable) -> Vec<Pool> {
        let mut found = Vec::new();
        let mut seen = BTreeSet::new();
        for (pattern, storage) in &config.globs {
            let matched = self.expand(pattern, link_roots, mounts).unwrap_or_else(|problem| {
                found.push(entry_with_problem(pattern, storage, problem));
                BTreeMap::new()
            });
            for (link, number) in matched {
                if !seen.insert(number) {
                    continue;
                }
                match self.id_of_match(number) {
                    Ok(id) if is_listed(&id, &found) => {}
                    Ok(id) => found.push(entry(Some(id), &link, storage)),
                    Err(problem) => found.push(entry_with_problem(&link, storage, problem)),
                }
            }
        }
        for invalid in &config.refused {
            found.push(entry_with_problem(&invalid.path, &invalid.storage, invalid.problem.clone()));
        }
        found
    }

    fn expand(
        &self,
        pattern: &str,
        roots: &Roots,
        mounts: &MountTable,
    ) -> Result<BTreeMap<String, DeviceNumber>, Problem> {
        let disk = mounts.covering(pattern.as_ref()).map_or(ALL_DEVICES, |mount| mount.source.device);
        let (dev, roots, pattern) = (self.judge.dev.clone(), roots.clone(), pattern.to_owned());
        self.judge.watchdog.run(disk, move || device_globs::expand(&dev, &roots, &pattern))?
    }

    /// The ID of a device that a glob matches, if it can be a pool at all.
    fn id_of_match(&self, number: DeviceNumber) -> Result<PoolId, Problem> {
        let topology = &self.judge.topology;
        if !topology.devices.contains_key(&number) {
            return Err(Problem::new(PoolState::Missing, "the link leads to an empty or absent device: attach it"));
        }
        if topology.is_within(number, &self.judge.owned) {
            return Err(Problem::refused("it lies within a device that holds a volume, and is that volume's own"));
        }
        let no_identity =
            "it has no WWN, serial or PARTUUID that can be read: give it a serial, or use a GPT partition";
        topology.id_of(number).ok_or_else(|| Problem::refused(no_identity))
    }
}
