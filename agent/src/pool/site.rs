//! Looking at one path that is, or could become, a pool.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
};

use berth_shared::{bytes::Bytes, ids::PoolId, proto::PoolState};

use super::{
    identity::{self, VOLUMES},
    owner,
    quota::Enforcement,
    space::Usage,
};
use crate::{
    device::records::volumes_in,
    fs::{Dir, TEMPORARY},
    host::mounts::{Mount, MountTable, Place},
    place::{ID_FILE, Problem, roots::Roots},
};

/// The mount tables of the host and of the agent's container.
pub struct Views {
    pub host: MountTable,
    pub own: MountTable,
}

pub struct Site {
    /// The path's directory, or the deepest one on the way to it.
    dir: Dir,
    /// The directories that are yet to be made below `dir`.
    unmade: Vec<OsString>,
    pub id: Option<PoolId>,
    /// Why the ID cannot be read, if there is a file for it.
    pub id_problem: Option<Problem>,
    /// Whether it has volumes although it has no ID that can be read.
    pub has_unserved_volumes: bool,
    /// Another node that has this very directory.
    pub shared_with: Option<String>,
    /// Whether it is a pool that names no node.
    pub lacks_owner: bool,
    pub place: Place,
    /// The host's mount that the path is on.
    pub mount: Mount,
    /// Whether that mount is below the agent's root, and not one that the root itself is on.
    pub mounted_below_root: bool,
    pub usage: Usage,
    /// Or else what would make the filesystem enforce sizes.
    pub quotas: Result<Enforcement, &'static str>,
}

impl Site {
    /// Changes nothing.
    pub fn inspect(roots: &Roots, views: &Views, node: &str, path: &str) -> Result<Self, Problem> {
        let (root, rest) = roots.split(path)?;
        let (mut dir, mut reached) = (Dir::open_trusted(root)?, root.to_owned());
        let mut names = rest.iter().peekable();
        let mut enclosing: Option<(PathBuf, u64)> = None;
        while let Some(&name) = names.peek() {
            if dir.has(ID_FILE)? || identity::mark_of(&dir)?.is_some() {
                enclosing = Some((reached.clone(), dir.stat()?.stx_mnt_id));
            }
            let Some(child) = dir.descend(name)? else { break };
            dir = child;
            reached.extend(names.next());
        }
        let mount_id = dir.stat()?.stx_mnt_id;
        if let Some((pool, _)) = enclosing.filter(|(_, pool_mount)| *pool_mount == mount_id) {
            return Err(Problem::refused(format!("it lies within the pool {}: use another path", pool.display())));
        }

        let path = Path::new(path);
        let own = views.own.by_id(mount_id).and_then(|mount| mount.place_of(path));
        let host = views.host.covering(path).and_then(|mount| Some((mount, mount.place_of(path)?)));
        let Some((mount, place)) = host.filter(|(_, place)| Some(place) == own.as_ref()) else {
            // The disk may well be there, so this must never count as its loss.
            return Err(Problem::new(
                PoolState::Failed,
                format!(
                    "the agent and the host see different mounts here: if this lasts, restart the agent's pod, and \
                     check that {} is no link on the host and is on a shared mount",
                    root.display()
                ),
            ));
        };
        let unmade: Vec<_> = names.map(ToOwned::to_owned).collect();
        let (id, id_problem) = match unmade.is_empty().then(|| identity::read(&dir)).transpose() {
            Ok(id) => (id.flatten(), None),
            Err(error) => (None, Some(Problem::from(error))),
        };
        let volumes = if id.is_none() && unmade.is_empty() { dir.child(VOLUMES)? } else { None };
        let has_unserved_volumes = volumes.as_ref().map(volumes_in).transpose()?.is_some_and(|ids| !ids.is_empty());
        let is_berths = id.as_ref().is_some_and(|id| !id.is_import());
        let shared_with = if is_berths { owner::other_than(&dir, node)? } else { None };
        let lacks_owner = is_berths && !owner::is_recorded(&dir)?;
        let mounted_below_root = !root.starts_with(&mount.point) || mount.point == path;
        Ok(Self {
            usage: Usage::of(&dir)?,
            quotas: Enforcement::detect(&dir, &mount.fs_type),
            dir,
            unmade,
            id,
            id_problem,
            has_unserved_volumes,
            shared_with,
            lacks_owner,
            place,
            mount: mount.clone(),
            mounted_below_root,
        })
    }

    /// Whether it has more than a new filesystem has, and than a crash while minting leaves.
    pub fn has_files(&self) -> Result<bool, Problem> {
        let is_own =
            |name: &[u8]| [b"lost+found", VOLUMES.as_bytes()].contains(&name) || name.starts_with(TEMPORARY.as_bytes());
        Ok(self.dir.entries()?.any(|entry| !entry.is_ok_and(|(name, _)| is_own(name.to_bytes()))))
    }

    /// Makes the directory, durably, and makes it a pool.
    pub fn mint(mut self) -> Result<PoolId, Problem> {
        for name in self.unmade {
            let child = self.dir.ensure_child(&name, 0o755)?;
            self.dir.sync()?;
            self.dir = child;
        }
        identity::mint(&self.dir)
    }
}

/// The sum of the sizes in the records at `path`, whatever its ID is. Absent if one of them cannot be read.
pub fn promised_at(roots: &Roots, path: &str) -> Option<Bytes> {
    let top = roots.open(path).ok()??;
    // All that is on an imported disk is a tenant's.
    let volumes = if identity::mark_of(&top).ok()?.is_some() { None } else { top.child(VOLUMES).ok()? };
    let Some(volumes) = volumes else { return Some(Bytes::ZERO) };
    let size_of = |id: &berth_shared::ids::VolumeId| super::space::recorded_size(&volumes.child(id.as_str()).ok()??);
    volumes_in(&volumes).ok()?.iter().map(size_of).sum()
}
