//! Deciding which paths are pools: from what is declared, what PersistentVolumes name, and what is on the disks.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::Arc,
};

use berth_shared::{
    ids::PoolId,
    proto::{Layout, PoolState},
};

use super::{
    Disk, Pool, Unserved,
    memory::{Kind, Memory, Remembered, Terms},
    site::{Site, Views, promised_at},
    space::Limits,
};
use crate::{
    host::{
        Host,
        mounts::{DeviceNumber, MountTable, Place},
    },
    place::{
        ID_FILE, Problem,
        roots::{CleanPath, Roots, glob},
    },
    watchdog::Watchdog,
};

/// Pools below this folder may be on the root filesystem by default.
const HOME: &str = "/var/lib/berth/pools";

/// What the controller last said.
#[derive(Debug, Default)]
pub struct Declaration {
    /// Paths or globs, in order of precedence.
    pub pools: Vec<(String, Terms)>,
    /// Paths or globs that are not served, with their LocalStorages and the reason.
    pub refused: Vec<(String, String, Problem)>,
    /// The pool IDs that PersistentVolumes name at each path.
    pub expected: BTreeMap<String, BTreeSet<PoolId>>,
    /// The IDs or paths of the pools and devices that take no new volumes.
    pub cordoned: BTreeSet<String>,
}

struct Candidate {
    path: String,
    terms: Terms,
    declared: bool,
}

impl Candidate {
    fn layout(&self) -> Layout {
        match self.terms.kind {
            Kind::Dedicated => Layout::Dedicated,
            Kind::Image => Layout::Image,
            Kind::Directory | Kind::DirectoryWithQuota | Kind::DirectoryWithoutQuota => Layout::Directory,
        }
    }
}

/// What a survey looks with.
#[derive(Clone, Copy)]
pub struct Tools<'a> {
    pub node: &'a str,
    pub host: &'a Host,
    pub roots: &'a Roots,
    pub watchdog: &'a Arc<Watchdog>,
}

struct Survey<'a> {
    node: &'a str,
    host: &'a Host,
    roots: &'a Roots,
    views: &'a Arc<Views>,
    watchdog: &'a Arc<Watchdog>,
    declaration: &'a Declaration,
    /// The devices that are a tenant's. Absent if the devices cannot be read.
    taken: Option<&'a BTreeSet<DeviceNumber>>,
    memory: &'a mut Memory,
    pools: Vec<Pool>,
}

/// Looks at every path, mints the pools that are new, and updates `memory`.
pub fn survey(
    Tools { node, host, roots, watchdog }: Tools,
    declaration: &Declaration,
    taken: Option<&BTreeSet<DeviceNumber>>,
    memory: &mut Memory,
) -> io::Result<(Vec<Pool>, Vec<Unserved>)> {
    let views =
        Arc::new(Views { host: host.mounts()?, own: MountTable::read("/proc/thread-self/mountinfo".as_ref())? });
    let mut survey =
        Survey { node, host, roots, views: &views, watchdog, declaration, taken, memory, pools: Vec::new() };
    let candidates = survey.candidates();
    let mut sites = survey.inspect(&candidates);
    // Of two that overlap, the first wins: one in use, then one known here, then one with an ID.
    sites.sort_by_key(|(candidate, site)| {
        let id = site.as_ref().ok().and_then(|site| site.id.as_ref());
        let remembered = survey.memory.pools.get(&candidate.path).map(|pool| &pool.id);
        (!survey.expected_at(&candidate.path).any(|expected| Some(expected) == id), id.is_none(), id != remembered)
    });
    let (mut problems, mut refused_sites, mut unserved) = (BTreeMap::new(), Vec::new(), Vec::new());
    for (candidate, site) in sites {
        let with_volumes = site.as_ref().ok().filter(|site| site.id.is_some() || site.has_unserved_volumes);
        let place = with_volumes.map(|site| site.place.clone());
        unserved.extend(site.as_ref().err().and_then(|problem| survey.uninspected(candidate, problem)));
        if let Err(problem) = site.and_then(|site| survey.accept(candidate, site)) {
            problems.insert(&candidate.path, problem);
            refused_sites.extend(place.map(|place| (&candidate.path, place)));
        }
    }
    unserved.extend(survey.count_unserved(refused_sites));
    for candidate in &candidates {
        let has_volumes = unserved.iter().any(|unserved| unserved.path == candidate.path);
        survey.report_absent(candidate, problems.remove(&candidate.path), has_volumes);
    }
    survey.pools.sort_by(|a, b| a.path.cmp(&b.path));
    Ok((survey.pools, unserved))
}

fn check_quotas(terms: &Terms, site: &Site) -> Result<(), Problem> {
    match site.quotas {
        Err(remedy) if terms.kind == Kind::DirectoryWithQuota => Err(Problem::refused(format!(
            "quota is Required, and its {} cannot enforce sizes: {remedy}",
            site.mount.fs_type
        ))),
        _ => Ok(()),
    }
}

impl<'a> Survey<'a> {
    fn expected_at(&self, path: &str) -> impl Iterator<Item = &'a PoolId> + use<'a> {
        self.declaration.expected.get(path).into_iter().flatten()
    }

    /// The filesystem that the host has at a path. It reads no disk.
    fn filesystem_at(&self, path: &str) -> DeviceNumber {
        self.views.host.covering(path.as_ref()).map_or(DeviceNumber(0, 0), |mount| mount.source.device)
    }

    /// Inspects the paths of each filesystem on a thread of its own, so that disks which hang do not add up.
    fn inspect<'c>(&self, candidates: &'c [Candidate]) -> Vec<(&'c Candidate, Result<Site, Problem>)> {
        let mut paths = BTreeMap::<_, Vec<_>>::new();
        for candidate in candidates {
            paths.entry(self.filesystem_at(&candidate.path)).or_default().push(candidate.path.clone());
        }
        let start = |(filesystem, paths): (DeviceNumber, Vec<String>)| {
            let (roots, views, node) = (self.roots.clone(), self.views.clone(), self.node.to_owned());
            let inspect = move |path: String| (path.clone(), Site::inspect(&roots, &views, &node, &path));
            self.watchdog.start(filesystem, move || Vec::from_iter(paths.into_iter().map(inspect)))
        };
        let started: Vec<_> = paths.into_iter().map(start).collect();
        let mut sites: BTreeMap<_, _> =
            started.into_iter().filter_map(|pending| pending.wait().ok()).flatten().collect();
        let hung = || Err(crate::watchdog::Hung.into());
        candidates.iter().map(|candidate| (candidate, sites.remove(&candidate.path).unwrap_or_else(hung))).collect()
    }

    /// A path that had a pool and cannot be inspected may have promised any part of its filesystem.
    fn uninspected(&self, candidate: &Candidate, problem: &Problem) -> Option<Unserved> {
        let mount = self.views.host.covering(candidate.path.as_ref())?;
        let had_pool = match self.memory.pools.get(&candidate.path) {
            Some(remembered) => remembered.mount_point == mount.point,
            None => self.expected_at(&candidate.path).next().is_some(),
        };
        (had_pool && problem.is_unreadable()).then(|| Unserved {
            path: candidate.path.clone(),
            filesystem: mount.source.device,
            promised: None,
        })
    }

    /// Adds up the records at the paths that are not served. A directory that has several paths counts once.
    fn count_unserved(&self, sites: Vec<(&String, Place)>) -> Vec<Unserved> {
        let mut counted: Vec<_> =
            self.pools.iter().filter_map(|pool| Some(pool.disk.as_ref()?.place.clone())).collect();
        let mut unserved = Vec::new();
        for (path, place) in sites {
            if counted.contains(&place) {
                continue;
            }
            let (roots, own_path) = (self.roots.clone(), path.clone());
            let promised = self.watchdog.run(place.device, move || promised_at(&roots, &own_path)).ok().flatten();
            if promised != Some(berth_shared::bytes::Bytes::ZERO) {
                unserved.push(Unserved { path: path.clone(), filesystem: place.device, promised });
            }
            counted.push(place);
        }
        unserved
    }

    /// Every path to look at, once.
    fn candidates(&mut self) -> Vec<Candidate> {
        for (path, storage, problem) in &self.declaration.refused {
            let terms = Terms { storage: storage.clone(), ..Terms::default() };
            self.report(&Candidate { path: path.clone(), terms, declared: true }, None, problem.clone());
        }
        let mut declared = Vec::new();
        for (pattern, terms) in &self.declaration.pools {
            let candidate = |path| Candidate { path, terms: terms.clone(), declared: true };
            match self.expand(pattern) {
                Ok(paths) => declared.extend(paths.into_iter().map(candidate)),
                Err(problem) => self.report(&candidate(pattern.clone()), None, problem),
            }
        }
        declared
            .sort_by_key(|c| self.memory.pools.get(&c.path).is_none_or(|pool| pool.terms.storage != c.terms.storage));

        let mut candidates: Vec<Candidate> = Vec::new();
        for candidate in declared {
            match candidates.iter().find(|owner| owner.path == candidate.path).map(|owner| &owner.terms.storage) {
                None => candidates.push(candidate),
                Some(owner) if *owner == candidate.terms.storage => {}
                Some(owner) => {
                    let problem = Problem::refused(format!("LocalStorage {owner} has this pool: use another path"));
                    self.report(&candidate, None, problem);
                }
            }
        }
        for path in self.declaration.expected.keys().chain(self.memory.pools.keys()) {
            if candidates.iter().all(|candidate| candidate.path != *path) {
                let terms = self.memory.pools.get(path).map(|pool| pool.terms.clone()).unwrap_or_default();
                candidates.push(Candidate { path: path.clone(), terms, declared: false });
            }
        }
        candidates
    }

    /// A path itself, or the host's mount points that a glob matches.
    fn expand(&self, pattern: &str) -> Result<BTreeSet<String>, Problem> {
        let pattern = pattern.parse::<CleanPath>().map_err(Problem::refused)?.to_string();
        self.roots.split(&pattern)?;
        if !pattern.contains(['*', '?', '[']) {
            return Ok([pattern].into());
        }
        let matches = glob(&pattern)?;
        let host = &self.views.host;
        let points: BTreeSet<_> = host
            .points()
            .filter(|point| matches(point))
            .filter(|point| host.covering(point).is_some_and(|mount| mount.point == *point))
            .filter_map(|point| point.to_str().map(str::to_owned))
            .collect();
        if points.is_empty() {
            return Err(Problem::new(PoolState::Unmounted, "the glob matches no mount point: mount a disk there"));
        }
        Ok(points)
    }

    /// Lists the pool at a site, minting it if it is new.
    fn accept(&mut self, candidate: &Candidate, site: Site) -> Result<(), Problem> {
        let Candidate { path, terms, declared } = candidate;
        if let Some(problem) = site.id_problem {
            return Err(problem);
        }
        // Its disk is there, so this must never count as its loss.
        if site.has_unserved_volumes && (!declared || self.expected_at(path).next().is_some()) {
            let remedy = "write it again, with the pool ID that its PersistentVolumes name";
            return Err(Problem::new(
                PoolState::Failed,
                format!("it has volumes, and its {ID_FILE} is gone: {remedy}"),
            ));
        }
        let is_expected = self.expected_at(path).any(|id| Some(id) == site.id.as_ref());
        let named_at = |id| self.declaration.expected.iter().find(|(_, ids)| ids.contains(id)).map(|(path, _)| path);
        let proper_path = site.id.as_ref().filter(|_| !is_expected).and_then(named_at).cloned();
        // A pool that holds volumes is served wherever it is mounted. These rules only withhold new ones.
        let is_imported = site.id.as_ref().is_some_and(PoolId::is_import);
        let withheld =
            self.check_mount(candidate, &site).and_then(|()| check_quotas(terms, &site)).err().filter(|_| !is_imported);
        if !is_expected && proper_path.is_none() {
            if let Some(problem) = withheld.clone().or(self.expected_at(path).next().map(Problem::missing)) {
                return Err(problem);
            }
            if site.id.is_none() && !declared {
                return Ok(());
            }
        }
        self.check_overlap(candidate, &site)?;

        let read_only = site.mount.read_only.then(|| {
            Problem::new(PoolState::ReadOnly, "its filesystem is read-only: check the disk and remount it read-write")
        });
        let on_kubelet_fs = self.is_on(&self.host.kubelet_dir, &site);
        let limits = Limits {
            reserve_percent: terms.reserve_percent.unwrap_or(if terms.kind == Kind::Dedicated {
                0
            } else if on_kubelet_fs {
                20
            } else {
                5
            }),
            overcommit_percent: terms.overcommit_percent.unwrap_or(100),
        };
        let quotas = site.quotas.ok().filter(|_| matches!(terms.kind, Kind::Directory | Kind::DirectoryWithQuota));
        let disk = Disk {
            quotas,
            usage: site.usage,
            place: site.place.clone(),
            fs_type: site.mount.fs_type.clone(),
            limits,
            shared_with: site.shared_with.clone(),
            lacks_owner: site.lacks_owner,
        };
        let mount_point = site.mount.point.clone();
        let id = match (site.id.clone(), &read_only) {
            (Some(id), _) => id,
            (None, Some(problem)) => return Err(problem.clone()),
            (None, None) if self.taken.is_none() => {
                let why = "the node's devices cannot be read, and it could be on a tenant's: see the agent's log";
                return Err(Problem::refused(why));
            }
            (None, None) => {
                let is_whole = terms.kind == Kind::Dedicated;
                let mint = move || match is_whole && site.has_files()? {
                    true => Err(Problem::new(PoolState::LeftAlone, "it holds files: import its volume, or empty it")),
                    false => site.mint(),
                };
                self.watchdog.run(disk.place.device, mint)?.inspect(|id| tracing::info!(%id, path, "made a pool"))?
            }
        };
        let misplaced = proper_path.map(|proper| {
            Problem::new(PoolState::Misplaced, format!("its volumes point at {proper}: mount its disk there"))
        });
        if withheld.is_none() {
            self.memory.pools.insert(path.clone(), Remembered { id: id.clone(), mount_point, terms: terms.clone() });
        }
        self.pools.push(Pool {
            id: Some(id),
            path: path.clone(),
            storage: terms.storage.clone(),
            offered: *declared && withheld.is_none() && !is_imported,
            cordoned: false,
            problem: misplaced.or(read_only),
            layout: candidate.layout(),
            sizes_enforced: quotas.is_some() || candidate.layout() != Layout::Directory,
            disk: Some(disk),
            device: None,
        });
        if let Some(problem) = withheld.filter(|_| *declared) {
            self.report(candidate, None, problem);
        }
        Ok(())
    }

    fn is_on(&self, path: &Path, site: &Site) -> bool {
        self.views.host.covering(path).is_some_and(|mount| mount.source.device == site.place.device)
    }

    /// Some systems keep `/mnt` in memory, or on a writable part of their own disk that is not `/`.
    fn is_on_system_filesystem(&self, site: &Site) -> bool {
        let volatile = matches!(site.mount.fs_type.as_str(), "tmpfs" | "overlay");
        self.is_on("/".as_ref(), site)
            || !site.mounted_below_root && (volatile || self.is_on(&self.host.kubelet_dir, site))
    }

    fn is_whole_disk(&self, candidate: &Candidate, site: &Site) -> bool {
        let is_top = site.mount.point == Path::new(&candidate.path) && site.mount.source.path == Path::new("/");
        is_top && !self.is_on("/".as_ref(), site) && !self.is_on(&self.host.kubelet_dir, site)
    }

    fn check_mount(&self, candidate: &Candidate, site: &Site) -> Result<(), Problem> {
        let unmounted = |message: String| Err(Problem::new(PoolState::Unmounted, message));
        let required = candidate.terms.require_mount.unwrap_or(!Path::new(&candidate.path).starts_with(HOME));
        // The same pool on another mount has only moved, with its data.
        let absent = self.memory.pools.get(&candidate.path).filter(|pool| Some(&pool.id) != site.id.as_ref());
        match absent.map(|pool| &pool.mount_point) {
            Some(was) if !site.mount.point.starts_with(was) => {
                unmounted(format!("{} was a mount point and is not now: mount its disk", was.display()))
            }
            _ if candidate.terms.kind == Kind::Dedicated && !self.is_whole_disk(candidate, site) => unmounted(
                "a Dedicated pool is the top of a filesystem that the node itself does not use: mount a disk there"
                    .into(),
            ),
            _ if required && self.is_on_system_filesystem(site) => {
                unmounted("it is on the node's root filesystem: mount a disk there, or set requireMount: false".into())
            }
            _ => Ok(()),
        }
    }

    fn check_overlap(&self, candidate: &Candidate, site: &Site) -> Result<(), Problem> {
        if self.taken.is_some_and(|taken| taken.contains(&site.place.device)) {
            return Err(Problem::refused("it is on a device that holds a volume: use another path"));
        }
        for (pool, disk) in self.pools.iter().filter_map(|pool| Some((pool, pool.disk.as_ref()?))) {
            // Imported disks may be bind mounts of one filesystem.
            let are_imported = [&pool.id, &site.id].iter().all(|id| id.as_ref().is_some_and(PoolId::is_import));
            let exclusive =
                !are_imported && (candidate.terms.kind == Kind::Dedicated || pool.layout == Layout::Dedicated);
            if exclusive && disk.place.device == site.place.device
                || disk.place.contains(&site.place)
                || site.place.contains(&disk.place)
            {
                return Err(Problem::refused(format!("it overlaps the pool {}: use another path", pool.path)));
            }
            if pool.id == site.id {
                return Err(Problem::refused(format!("it is a copy of the pool {}: unmount one of them", pool.path)));
            }
        }
        Ok(())
    }

    /// Lists the pools that should be at a path and are not, or else why a declared path is no pool.
    fn report_absent(&mut self, candidate: &Candidate, problem: Option<Problem>, has_volumes: bool) {
        let is_listed = |id: &PoolId| self.pools.iter().any(|pool| pool.id.as_ref() == Some(id));
        let mut missing: Vec<_> = self.expected_at(&candidate.path).filter(|id| !is_listed(id)).cloned().collect();
        // A pool that cannot be read keeps its ID and its volumes, even if no PersistentVolume names it.
        if missing.is_empty() && problem.as_ref().is_some_and(Problem::is_unreadable) {
            let remembered = self.memory.pools.get(&candidate.path).map(|pool| pool.id.clone());
            missing.extend(remembered.filter(|id| !is_listed(id)));
        }
        for id in &missing {
            let message = match problem.as_ref().filter(|problem| problem.state != PoolState::Unmounted) {
                Some(problem) => problem.clone(),
                None => Problem::missing(id),
            };
            self.report(candidate, Some(id.clone()), message);
        }
        if let Some(problem) = problem.filter(|_| (candidate.declared || has_volumes) && missing.is_empty()) {
            self.report(candidate, None, problem);
        }
    }

    fn report(&mut self, candidate: &Candidate, id: Option<PoolId>, problem: Problem) {
        let (path, storage) = (candidate.path.clone(), candidate.terms.storage.clone());
        self.pools.push(Pool {
            id,
            path,
            storage,
            offered: candidate.declared,
            cordoned: false,
            layout: candidate.layout(),
            problem: Some(problem),
            sizes_enforced: false,
            disk: None,
            device: None,
        });
    }
}
