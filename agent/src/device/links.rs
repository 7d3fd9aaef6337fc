//! From a glob of stable links to the devices that they point at.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use berth_shared::proto::PoolState;

use super::Dev;
use crate::{
    fs::Dir,
    host::mounts::DeviceNumber,
    place::{
        ID_FILE, Problem,
        roots::{Roots, glob},
    },
};

const MAX_MATCHES: usize = 4096;
const MAX_HOPS: usize = 8;

/// The matching links, by their paths on the host. What leads to no block device is passed over.
pub fn expand(dev: &Dev, roots: &Roots, pattern: &str) -> Result<BTreeMap<String, DeviceNumber>, Problem> {
    let (root, rest) = roots.split(pattern)?;
    let no_match =
        || Problem::new(PoolState::Missing, "it matches no link to a block device: attach one, or correct it");
    let top = match Dir::open_trusted(&dev.localise(root)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(no_match()),
        top => top?,
    };
    let mut paths = vec![PathBuf::from(".")];
    for level in &rest {
        let (matches, mut below) = (glob(&level.to_string_lossy())?, Vec::new());
        for path in paths {
            // Links in a pool are a tenant's.
            let Some(dir) = top.descend(&path).ok().flatten().filter(|dir| dir.has(ID_FILE).is_ok_and(|is| !is)) else {
                continue;
            };
            for entry in dir.entries()? {
                below
                    .extend(entry?.0.to_str().ok().filter(|name| matches(Path::new(name))).map(|name| path.join(name)));
            }
        }
        if below.len() > MAX_MATCHES {
            return Err(Problem::refused(format!("it matches more than {MAX_MATCHES} names: narrow it")));
        }
        paths = below;
    }
    let links = paths.iter().map(|path| normalise(&root.join(path)));
    let found: BTreeMap<_, _> =
        links.filter_map(|link| Some((link.to_str()?.to_owned(), resolve(dev, link)?))).collect();
    if found.is_empty() { Err(no_match()) } else { Ok(found) }
}

/// Follows a link as the host would.
fn resolve(dev: &Dev, mut path: PathBuf) -> Option<DeviceNumber> {
    for _ in 0..MAX_HOPS {
        let local = dev.localise(&path);
        let node = fs::symlink_metadata(&local).ok()?;
        if !node.is_symlink() {
            return (node.file_type().is_block_device() && path.starts_with("/dev"))
                .then(|| DeviceNumber::from_raw(node.rdev()));
        }
        path = normalise(&path.parent()?.join(fs::read_link(local).ok()?));
    }
    None
}

fn normalise(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut clean, component| {
        if component == Component::ParentDir {
            _ = clean.pop()
        } else {
            clean.push(component)
        }
        clean
    })
}
