//! From a glob of stable links to the devices that they point at.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use berth_shared::proto::PoolState;

use crate::{
    fs::Dir,
    host::{
        DevDir,
        mounts::DeviceNumber,
        roots::{Roots, glob},
    },
    on_disk::POOL_ID_FILE,
    problem::Problem,
};

const MAX_MATCHES: usize = 4096;
const MAX_LINKS_FOLLOWED: usize = 8;

/// The matching links, by their paths on the host. What leads to no block device is passed over.
pub fn expand(dev: &DevDir, roots: &Roots, pattern: &str) -> Result<BTreeMap<String, DeviceNumber>, Problem> {
    let (root, rest) = roots.split(pattern)?;
    let no_match =
        || Problem::new(PoolState::Missing, "it matches no link to a block device: attach one, or correct it");
    let root_dir = match Dir::open_trusted(&dev.path_in_container(root)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(no_match()),
        opened => opened?,
    };
    let mut paths = vec![PathBuf::from(".")];
    for level in &rest {
        paths = match_level(&root_dir, paths, &level.to_string_lossy())?;
    }
    let mut found = BTreeMap::new();
    for link in paths.iter().map(|path| normalise(&root.join(path))) {
        if let (Some(text), Some(number)) = (link.to_str(), resolve(dev, link.clone())) {
            found.insert(text.to_owned(), number);
        }
    }
    if found.is_empty() { Err(no_match()) } else { Ok(found) }
}

/// The entries of the directories `parents` whose names match `pattern`.
fn match_level(root_dir: &Dir, parents: Vec<PathBuf>, pattern: &str) -> Result<Vec<PathBuf>, Problem> {
    let matches = glob(pattern)?;
    let mut found = Vec::new();
    for parent in parents {
        let Ok(Some(dir)) = root_dir.child_on_any_mount(&parent) else { continue };
        // Links in a pool are a tenant's.
        if dir.has(POOL_ID_FILE).unwrap_or(true) {
            continue;
        }
        for entry in dir.entries()? {
            let name = entry?.name;
            if matches(name.as_ref()) {
                found.push(parent.join(name));
            }
        }
    }
    if found.len() > MAX_MATCHES {
        return Err(Problem::refused(format!("it matches more than {MAX_MATCHES} names: narrow it")));
    }
    Ok(found)
}

/// Follows a link as the host would.
fn resolve(dev: &DevDir, mut path: PathBuf) -> Option<DeviceNumber> {
    for _ in 0..MAX_LINKS_FOLLOWED {
        let in_container = dev.path_in_container(&path);
        let node = fs::symlink_metadata(&in_container).ok()?;
        if !node.is_symlink() {
            let is_device = node.file_type().is_block_device() && path.starts_with("/dev");
            return is_device.then(|| DeviceNumber::from_raw(node.rdev()));
        }
        path = normalise(&path.parent()?.join(fs::read_link(in_container).ok()?));
    }
    None
}

/// Resolves `..` without looking at the disk.
fn normalise(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            clean.pop();
        } else {
            clean.push(component);
        }
    }
    clean
}
