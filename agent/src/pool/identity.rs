//! The ID that a pool carries on its disk.

use std::io;

use berth_shared::{
    crash,
    ids::{PoolId, VolumeId},
};
use rustix::{
    fs::{XattrFlags, fgetxattr, fremovexattr, fsetxattr},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use crate::{
    fs::{Dir, versioned},
    place::{ID_FILE, Problem, roots::Roots},
};

pub const VOLUMES: &str = "volumes";

/// On the directory of an imported volume: its ID. Only root on the host can see or change such an attribute.
const MARK: &str = "trusted.berth.volume";

#[derive(Serialize, Deserialize)]
struct IdFile {
    id: PoolId,
}

pub fn read(pool: &Dir) -> io::Result<Option<PoolId>> {
    // All that is on a marked disk is a tenant's, a file named like a pool's too.
    match mark_of(pool)? {
        Some(volume) => Ok(Some(PoolId::for_import(&volume))),
        None => Ok(versioned::read::<IdFile>(pool, ID_FILE)?.map(|file| file.id)),
    }
}

pub fn mark_of(dir: &Dir) -> io::Result<Option<VolumeId>> {
    let mut value = [0; 64];
    match fgetxattr(dir, MARK, &mut value[..]) {
        Ok(length) => {
            String::from_utf8_lossy(value.get(..length).unwrap_or_default()).parse().map(Some).map_err(io::Error::other)
        }
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

pub fn set_mark(dir: &Dir, volume: Option<&VolumeId>) -> io::Result<()> {
    match volume {
        Some(volume) => fsetxattr(dir, MARK, volume.as_str().as_bytes(), XattrFlags::empty())?,
        None => fremovexattr(dir, MARK)?,
    }
    crash::point("changed a mark");
    dir.sync()
}

/// Makes a directory a pool. The ID comes last, so a pool that has one is complete.
pub fn mint(pool: &Dir) -> Result<PoolId, Problem> {
    if pool.ensure_child(VOLUMES, 0o700)?.entries()?.next().is_some() {
        return Err(Problem::refused(format!(
            "it has a folder {VOLUMES} that is not empty, and no {ID_FILE}: restore that file, or use another path"
        )));
    }
    let id: PoolId = uuid::Uuid::new_v4().to_string().parse().map_err(io::Error::other)?;
    versioned::write(pool, ID_FILE, &IdFile { id: id.clone() })?;
    Ok(id)
}

/// Opens the pool at `path` anew, and checks that it is the pool `id`. All that is done through the result happens on
/// the disk that was checked, whatever is mounted or unmounted meanwhile.
pub fn open(roots: &Roots, path: &str, id: &PoolId) -> Result<Dir, Problem> {
    match roots.open(path)? {
        Some(pool) if read(&pool)?.as_ref() == Some(id) => Ok(pool),
        _ => Err(Problem::missing(id)),
    }
}

/// Likewise, and returns its folder of volumes.
pub fn open_volumes(roots: &Roots, path: &str, id: &PoolId) -> Result<Dir, Problem> {
    let gone = || io::Error::other(format!("its folder {VOLUMES} is gone: restore it, or make an empty one")).into();
    open(roots, path, id)?.child(VOLUMES)?.ok_or_else(gone)
}

impl Problem {
    pub(super) fn missing(id: &PoolId) -> Self {
        Self::new(
            berth_shared::proto::PoolState::Missing,
            format!("pool {id} is not at this path: mount its disk there"),
        )
    }
}
