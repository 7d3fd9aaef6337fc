//! All that a copy of a tree must keep, read with none of Berth's code.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::fs::{SeekFrom, lgetxattr, llistxattr, seek};

/// A description of each entry, by its path. A path can be longer than any that the kernel takes.
pub fn list(top: &Path) -> BTreeMap<PathBuf, String> {
    let mut listing = BTreeMap::new();
    visit(top, PathBuf::new(), &mut HashMap::new(), &mut listing);
    listing
}

#[track_caller]
pub fn assert_same(expected: &BTreeMap<PathBuf, String>, found: &BTreeMap<PathBuf, String>) {
    for path in expected.keys().chain(found.keys()) {
        assert_eq!(expected.get(path), found.get(path), "{path:?}");
    }
}

fn visit(at: &Path, name: PathBuf, first_names: &mut HashMap<u64, PathBuf>, listing: &mut BTreeMap<PathBuf, String>) {
    let meta = fs::symlink_metadata(at).unwrap();
    let content = if meta.is_symlink() {
        format!("{:?}", fs::read_link(at).unwrap())
    } else if meta.is_file() {
        format!("{} bytes, {:x}", meta.len(), hash_content(&File::open(at).unwrap()))
    } else {
        format!("device {}", meta.rdev())
    };
    let first_name = first_names.entry(meta.ino()).or_insert(name.clone());
    let line = format!(
        "{:o} {}:{} {}.{:09} {content} {:?} also {first_name:?}",
        meta.mode(),
        meta.uid(),
        meta.gid(),
        meta.mtime(),
        meta.mtime_nsec(),
        attributes(at)
    );
    listing.insert(name.clone(), line);
    if meta.is_dir() {
        let dir = File::open(at).unwrap();
        let short = PathBuf::from(format!("/proc/self/fd/{}", dir.as_raw_fd()));
        let mut children: Vec<_> = fs::read_dir(&short).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        children.sort();
        for child in children {
            visit(&short.join(&child), name.join(&child), first_names, listing);
        }
    }
}

/// Hashes each block that is not all zeroes, with its offset. Holes are skipped, so a sparse file can be huge.
fn hash_content(file: &File) -> u64 {
    let (mut hasher, mut offset, mut block) = (DefaultHasher::new(), 0, [0; 4096]);
    while let Ok(data) = seek(file, SeekFrom::Data(offset)) {
        offset = data / 4096 * 4096;
        let length = file.read_at(&mut block, offset).unwrap();
        if block[..length].iter().any(|byte| *byte != 0) {
            (offset, &block[..length]).hash(&mut hasher);
        }
        offset += 4096;
    }
    hasher.finish()
}

fn attributes(at: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut names = vec![0; 65_536];
    let length = llistxattr(at, &mut names[..]).unwrap();
    let read = |name: &[u8]| {
        let mut value = vec![0; 65_536];
        let length = lgetxattr(at, name, &mut value[..]).unwrap();
        (name.escape_ascii().to_string(), value[..length].to_vec())
    };
    names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}
