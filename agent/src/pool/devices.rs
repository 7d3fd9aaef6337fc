//! Deciding what becomes of each device that a glob matches, a record holds or a PersistentVolume names.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use berth_shared::{
    identifiers::{self, Identifiers},
    ids::{PoolId, VolumeId, short_hash},
    proto::{Layout, PoolState},
};

use super::Pool;
use crate::{
    device::{
        Device,
        ids::Recorded,
        links,
        probe::{self, Content},
        records::Records,
        sysfs::sectors_changed,
        topology::{LastShown, Topology},
    },
    host::{
        Dev,
        mounts::{DeviceNumber, MountTable},
    },
    place::{Problem, roots::Roots},
    watchdog::{Hung, Watchdog},
};

/// Not every device counts its writes, and none counts another host's.
const PROBE_AGAIN: Duration = Duration::from_secs(600);

/// Stands for the kernel's list of devices, whose reading can hang on a loop device's file.
const ALL_DEVICES: DeviceNumber = DeviceNumber(0, 0);

/// What the controller last said of devices.
#[derive(Debug, Default)]
pub struct Declaration {
    /// Globs with their LocalStorages, in order of precedence.
    pub globs: Vec<(String, String)>,
    /// Globs that are not served, with their LocalStorages and the reason.
    pub refused: Vec<(String, String, Problem)>,
    /// The LocalStorages whose wipe method may leave data for the next tenant.
    pub allow_residue: BTreeSet<String>,
    pub expected: BTreeMap<PoolId, Expected>,
}

/// What PersistentVolumes say of one device.
#[derive(Debug, Default)]
pub struct Expected {
    pub path: String,
    pub storage: String,
    /// Those on this node.
    pub volumes: Vec<VolumeId>,
    /// Whether one of another node names it, or may.
    pub elsewhere: bool,
    /// Whether that one surely means this disk.
    pub same_disk: bool,
    /// What one of this node says that the device shows.
    pub identifiers: Identifiers,
    /// The content that one of this node adopts.
    pub adopt_token: Option<String>,
    /// Whether that one is bound, which vouches for it where the node has no records.
    pub bound: bool,
}

/// What earlier surveys learnt at a cost.
#[derive(Default)]
pub struct Cache {
    last_shown: LastShown,
    /// Each with the state of the device that it was read in, and when.
    contents: HashMap<PoolId, (String, Instant, Content)>,
}

pub struct Survey<'a> {
    dev: &'a Dev,
    records: &'a Records,
    watchdog: &'a Arc<Watchdog>,
    /// Absent until the controller has said which devices PersistentVolumes name.
    declaration: Option<&'a Declaration>,
    cache: &'a mut Cache,
    topology: Topology,
    /// The devices that have a folder, and whether it holds a volume.
    recorded: BTreeMap<PoolId, bool>,
    identifiers: BTreeMap<PoolId, Recorded>,
    /// The devices that hold a volume, or that a PersistentVolume names.
    owned: BTreeSet<PoolId>,
}

fn listing(id: Option<PoolId>, path: &str, storage: &str, offered: bool) -> Pool {
    Pool {
        id,
        path: path.into(),
        storage: storage.into(),
        offered,
        cordoned: false,
        layout: Layout::Device,
        problem: None,
        sizes_enforced: true,
        disk: None,
        device: None,
    }
}

impl<'a> Survey<'a> {
    /// Reads the devices. On a node that has nothing to do with any, it reads none.
    pub fn begin(
        dev: &'a Dev,
        records: &'a Records,
        watchdog: &'a Arc<Watchdog>,
        declaration: Option<&'a Declaration>,
        cache: &'a mut Cache,
    ) -> io::Result<Self> {
        let recorded = records.list()?;
        let occupied = recorded.iter().filter(|(_, occupied)| **occupied).map(|(id, _)| id);
        let owned: BTreeSet<_> = occupied.chain(declaration.iter().flat_map(|d| d.expected.keys())).cloned().collect();
        let mut identifiers = records.identifiers(recorded.keys());
        for (id, expected) in declaration.iter().flat_map(|declaration| &declaration.expected) {
            if !expected.volumes.is_empty() && !recorded.contains_key(id) {
                let named = expected.identifiers.clone();
                identifiers
                    .insert(id.clone(), if named.is_empty() { Recorded::OnlyId } else { Recorded::Identifiers(named) });
            }
        }
        let mut topology = Topology::default();
        if !owned.is_empty() || declaration.is_some_and(|declaration| !declaration.globs.is_empty()) {
            let own_dev = dev.clone();
            topology = watchdog.run(ALL_DEVICES, move || Topology::read(&own_dev)).map_err(io::Error::other)??;
            topology.identify(dev, watchdog, &identifiers, &mut cache.last_shown);
        }
        Ok(Self { dev, records, watchdog, declaration, cache, topology, recorded, identifiers, owned })
    }

    /// The devices that are a tenant's, or lie within one that is. No pool may be on them.
    pub fn taken(&self) -> BTreeSet<DeviceNumber> {
        let is_owned = |number| self.topology.may_be_owned(number, &self.owned);
        self.topology
            .0
            .keys()
            .copied()
            .filter(|&number| is_owned(number) || self.topology.is_within(number, &self.owned))
            .collect()
    }

    pub fn finish(mut self, roots: &Roots, mounts: &MountTable, pools: &[Pool]) -> Vec<Pool> {
        let (mut found, mut seen) = (Vec::new(), BTreeSet::new());
        for (pattern, storage) in self.declaration.iter().flat_map(|declaration| &declaration.globs) {
            let (dev, roots, glob) = (self.dev.clone(), roots.clone(), pattern.clone());
            let disk = mounts.covering(pattern.as_ref()).map_or(ALL_DEVICES, |mount| mount.source.device);
            let matched = self.watchdog.run(disk, move || links::expand(&dev, &roots, &glob));
            let matched = matched.map_err(Problem::from).flatten().unwrap_or_else(|problem| {
                found.push(Pool { problem: Some(problem), ..listing(None, pattern, storage, true) });
                BTreeMap::new()
            });
            for (link, number) in matched.into_iter().filter(|(_, number)| seen.insert(*number)) {
                match self.admit(number) {
                    Ok(id) if found.iter().any(|other| other.id.as_ref() == Some(&id)) => {}
                    Ok(id) => found.push(listing(Some(id), &link, storage, true)),
                    Err(problem) => found.push(Pool { problem: Some(problem), ..listing(None, &link, storage, true) }),
                }
            }
        }
        for (pattern, storage, problem) in self.declaration.iter().flat_map(|declaration| &declaration.refused) {
            found.push(Pool { problem: Some(problem.clone()), ..listing(None, pattern, storage, true) });
        }
        for id in &self.owned {
            if found.iter().all(|other| other.id.as_ref() != Some(id)) {
                let expected = self.declaration.and_then(|declaration| declaration.expected.get(id));
                let (path, storage) =
                    expected.map_or((id.as_str(), ""), |expected| (&expected.path, &expected.storage));
                found.push(listing(Some(id.clone()), path, storage, false));
            }
        }
        for pool in &mut found {
            let Some(id) = &pool.id else { continue };
            match self.topology.find(id, &self.owned) {
                Ok(mut device) => {
                    pool.problem = self.judge(&mut device, &pool.storage, mounts, pools).err();
                    pool.device = Some(device);
                }
                Err(problem) => pool.problem = Some(self.disagreement(id).unwrap_or(problem)),
            }
        }
        // The record of a device that is away, and that nothing names, is kept for its return. It is nobody's problem.
        let is_forgotten =
            |id: &PoolId| self.declaration.is_some_and(|declaration| !declaration.expected.contains_key(id));
        found.retain(|pool| {
            let is_away = pool.device.is_none() && !pool.offered;
            !(is_away && pool.id.as_ref().is_some_and(is_forgotten))
        });
        self.cache.contents.retain(|id, _| {
            self.recorded.get(id) != Some(&true) && found.iter().any(|pool| pool.id.as_ref() == Some(id))
        });
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found
    }

    /// The ID of a device that a glob matches, if it can be a candidate at all.
    fn admit(&self, number: DeviceNumber) -> Result<PoolId, Problem> {
        if !self.topology.0.contains_key(&number) {
            return Err(Problem::new(PoolState::Missing, "the link leads to an empty or absent device: attach it"));
        }
        if self.topology.is_within(number, &self.owned) {
            return Err(Problem::refused("it lies within a device that holds a volume, and is that volume's own"));
        }
        self.topology.id_of(number).ok_or_else(|| {
            Problem::refused(
                "it has no WWN, serial or PARTUUID that can be read: give it a serial, or use a GPT partition",
            )
        })
    }

    /// Why a device that is not in sight may be attached all the same: a disk that Berth has no record of shows its
    /// identity, but not the rest of its identifiers.
    fn disagreement(&self, id: &PoolId) -> Option<Problem> {
        let Some(Recorded::Identifiers(recorded)) = self.identifiers.get(id) else { return None };
        let (_, name, shown) = self.topology.lookalikes(id).find(|(own, ..)| !self.recorded.contains_key(*own))?;
        let kind = identifiers::unconfirmed(recorded, shown).filter(|_| !self.topology.has(id))?;
        let [then, now] = [recorded, shown].map(|identifiers| identifiers.get(kind).map_or("none", String::as_str));
        Some(Problem::refused(format!(
            "{name} has the identity of the device {id}, but its {kind} is {now} and not {then}, so it is neither used \
             nor wiped: attach the right disk or forget its volume. If it is the same disk, remove \
             devices/{id}/identifiers.json from the agent's state folder"
        )))
    }

    fn judge(
        &mut self,
        device: &mut Device,
        storage: &str,
        mounts: &MountTable,
        pools: &[Pool],
    ) -> Result<(), Problem> {
        let id = device.id.clone();
        let expected = self.declaration.and_then(|declaration| declaration.expected.get(&id));
        device.named_for = expected.map(|expected| expected.volumes.clone()).unwrap_or_default();
        device.named_elsewhere = expected.is_some_and(|expected| expected.elsewhere);
        device.used_elsewhere = expected.is_some_and(|expected| expected.same_disk);
        if self.watchdog.is_hung(device.number) {
            return Err(Hung.into());
        }
        if let Some(Recorded::Unreadable(why)) = self.identifiers.get(&id) {
            return Err(Problem::new(PoolState::Failed, format!("in the agent's state folder, devices/{id}/{why}")));
        }
        match (self.recorded.get(&id), expected) {
            (Some(true), _) => return Ok(()),
            // Its wipe is complete, and its PersistentVolume is about to go.
            (Some(false), Some(expected)) if !device.named_for.is_empty() => {
                device.adopt_token = expected.adopt_token.as_ref().and_then(|_| self.adopt_token(device));
                return Ok(());
            }
            (_, Some(_)) => {
                device.adopt_token = self.adopt_token(device);
                return Err(Problem::refused(match device.named_for.len() {
                    0 => "a PersistentVolume of another node names it: if the disk has moved, adopt its volume here",
                    1 => {
                        "a PersistentVolume that is not bound names it, and no record vouches for that: bind it or adopt it"
                    }
                    _ => {
                        "several PersistentVolumes name it, and no record says which is right: set the others to Retain and delete them"
                    }
                }));
            }
            (_, None) => {}
        }
        let plain_id = PoolId::for_device(&device.identity());
        let named = self.declaration.and_then(|declaration| declaration.expected.get(&plain_id));
        if named.is_some_and(|named| !named.volumes.is_empty())
            && !self.recorded.contains_key(&id)
            && let Some(problem) = self.disagreement(&plain_id)
        {
            return Err(problem);
        }
        self.check_overlap(device, pools)?;
        self.judge_content(device, storage, mounts)
    }

    /// Decides whether a device that nothing names is free, and otherwise gives it its tokens.
    fn judge_content(&mut self, device: &mut Device, storage: &str, mounts: &MountTable) -> Result<(), Problem> {
        let id = device.id.clone();
        let left_alone = |why: String| Problem::new(PoolState::LeftAlone, why);
        // A device whose users cannot be told may have some, so it gets no token.
        if let Some(user) = probe::user_of(self.dev, device, &self.topology, mounts)? {
            return Err(left_alone(format!("it is in use by {user}: release it first")));
        }
        let has_partitions = self.topology.partitions(device.number).next().is_some();
        let residue = self.records.residue(&id)?;
        let (objection, fingerprint) = match self.content(device) {
            Err(problem) if problem.state == PoolState::Hung => return Err(problem),
            Err(problem) => (Some(format!("it cannot be probed ({})", problem.message)), 0),
            Ok(content) => (content.objection(has_partitions, residue.is_some()), content.fingerprint),
        };
        let allows_residue = self.declaration.is_some_and(|declaration| declaration.allow_residue.contains(storage));
        let found = match (objection, residue) {
            (Some(objection), _) => objection,
            (None, Some(left)) if !allows_residue && left == fingerprint.to_string() => {
                device.needs_zeroing = true;
                return Ok(());
            }
            (None, Some(_)) if !allows_residue => {
                "its last wipe was weaker than cleanup.method is now, and it may have been written to since".into()
            }
            (None, _) => {
                device.free = true;
                return Ok(());
            }
        };
        // The token stands for this content of this device, once. An annotation that is left behind does nothing.
        let mut token = short_hash([id.as_str(), &fingerprint.to_string(), &self.records.last_enrolment(&id)?]);
        let lapsed = self.records.lapsed_tokens()?;
        while lapsed.contains(&token) {
            token = short_hash([token.as_str()]);
        }
        let remedy = format!("to wipe and use it, annotate the Node with storage.berth.dev/enrol={token}");
        (device.enrol_token, device.adopt_token) = (Some(token), self.adopt_token(device));
        Err(left_alone(format!("{found}: {remedy}")))
    }

    /// It stands for this content, so it is void once the device has been wiped or has had another tenant.
    fn adopt_token(&mut self, device: &Device) -> Option<String> {
        let content = self.content(device).ok()?;
        Some(short_hash(["adopt", device.id.as_str(), &content.fingerprint.to_string()]))
    }

    fn check_overlap(&self, device: &Device, pools: &[Pool]) -> Result<(), Problem> {
        let Some(entry) = self.topology.0.get(&device.number) else { return Ok(()) };
        if self.taken().into_iter().any(|taken| self.topology.beneath(taken).contains(&device.number)) {
            return Err(Problem::refused("it contains a device that holds a volume"));
        }
        let beneath = self.topology.beneath(device.number);
        let encloses = |pool: &&Pool| {
            let whole = pool.layout == Layout::Dedicated
                && pool.disk.as_ref().is_some_and(|disk| beneath.contains(&disk.place.device));
            whole
                || pool.id.is_some()
                    && entry.backing.as_ref().is_some_and(|(_, file)| Path::new(file).starts_with(&pool.path))
        };
        if let Some(pool) = pools.iter().find(encloses) {
            return Err(Problem::refused(format!("it lies within the pool {}", pool.path)));
        }
        if entry.read_only {
            return Err(Problem::new(PoolState::ReadOnly, "it is read-only: check the disk"));
        }
        Ok(())
    }

    /// It is read again once anything was written.
    fn content(&mut self, device: &Device) -> Result<Content, Problem> {
        let generation = self.topology.0.get(&device.number).map(|entry| &entry.generation);
        let [written, discarded] = sectors_changed(&device.name)?;
        let state = format!("{} {generation:?} {written} {discarded}", device.name);
        match self.cache.contents.get(&device.id) {
            Some((then, at, content)) if *then == state && at.elapsed() < PROBE_AGAIN => Ok(content.clone()),
            _ => {
                let node = self.dev.node(&device.name);
                let content = self.watchdog.run(device.number, move || Content::read(&node))??;
                self.cache.contents.insert(device.id.clone(), (state, Instant::now(), content.clone()));
                Ok(content)
            }
        }
    }
}
