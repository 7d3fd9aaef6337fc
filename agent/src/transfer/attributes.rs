//! Owners, modes, times and extended attributes.

use std::{
    ffi::OsStr,
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
};

use berth_shared::transfer::{Attributes, ExtendedAttribute, Time};
use nix::{
    fcntl::AtFlags,
    sys::{
        stat::{FchmodatFlags, Mode, UtimensatFlags, fchmod, fchmodat, futimens, utimensat},
        time::TimeSpec,
    },
    unistd::{fchown, fchownat},
};
use rustix::{
    fs::{self, FileType, Statx, StatxTimestamp, XattrFlags},
    io::Errno,
};

use super::link::malformed;
use crate::fs::{Dir, file_type};

/// The most that the names and values of one file's extended attributes may take together.
const MAX_EXTENDED_BYTES: usize = 256 << 10;
/// The kernel's limit for one value, and for the list of names.
const MAX_VALUE_BYTES: usize = 64 << 10;
/// Berth's own marks, XFS's second view of the ACLs, and settings that only btrfs has.
const NOT_COPIED: [&[u8]; 3] = [b"trusted.berth.", b"trusted.SGI_ACL_", b"btrfs."];
/// SELinux labels every file, and lets no label be removed.
const SELINUX_LABEL: &[u8] = b"security.selinux";

#[derive(Clone, Copy)]
pub enum Target<'a> {
    Open(BorrowedFd<'a>),
    /// A symbolic link or a special file, which must never be opened.
    Named(&'a Dir, &'a OsStr),
}

/// For the calls that take no directory. It can lead nowhere but to an entry of `dir`.
fn path_of(dir: &Dir, name: &OsStr) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd())).join(name)
}

fn is_copied(name: &[u8]) -> bool {
    !name.is_empty() && NOT_COPIED.iter().all(|prefix| !name.starts_with(prefix))
}

impl Target<'_> {
    fn names(self) -> io::Result<Vec<Vec<u8>>> {
        let size = match self {
            Self::Open(file) => fs::flistxattr_query(file),
            Self::Named(dir, name) => fs::llistxattr_query(path_of(dir, name)),
        };
        if let Ok(0) | Err(Errno::OPNOTSUPP) = size {
            return Ok(Vec::new());
        }
        let mut names = vec![0; MAX_VALUE_BYTES];
        let length = match self {
            Self::Open(file) => fs::flistxattr(file, &mut names[..])?,
            Self::Named(dir, name) => fs::llistxattr(path_of(dir, name), &mut names[..])?,
        };
        names.truncate(length);
        Ok(names.split(|byte| *byte == 0).filter(|name| is_copied(name)).map(Vec::from).collect())
    }

    fn extended(self) -> io::Result<Vec<ExtendedAttribute>> {
        let mut all = Vec::new();
        let mut total_bytes = 0;
        for name in self.names()? {
            let mut value = vec![0; MAX_VALUE_BYTES];
            let read = match self {
                Self::Open(file) => fs::fgetxattr(file, &*name, &mut value[..]),
                Self::Named(dir, entry) => fs::lgetxattr(path_of(dir, entry), &*name, &mut value[..]),
            };
            if read == Err(Errno::NODATA) {
                continue;
            }
            value.truncate(read?);
            value.shrink_to_fit();
            total_bytes += name.len() + value.len() + 8;
            if total_bytes > MAX_EXTENDED_BYTES {
                return Err(io::Error::other("its extended attributes take more than 256Ki: remove some"));
            }
            all.push(ExtendedAttribute { name, value });
        }
        Ok(all)
    }

    pub fn read(self, stat: &Statx) -> io::Result<Attributes> {
        Ok(Attributes {
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            mode: mode_of(stat),
            accessed: Some(time_of(stat.stx_atime)),
            modified: Some(time_of(stat.stx_mtime)),
            extended: self.extended()?,
        })
    }

    /// Sets what differs from `now`, which is the target's present status.
    pub fn apply(self, wanted: &Attributes, now: &Statx) -> io::Result<()> {
        if wanted.mode > 0o7777 || wanted.extended.iter().any(|attribute| !is_copied(&attribute.name)) {
            return Err(malformed("a mode or an extended attribute that is never sent"));
        }
        // A new owner clears the set-ID bits and the capabilities, and an ACL changes the mode. Hence the order.
        let has_other_owner = (now.stx_uid, now.stx_gid) != (wanted.uid, wanted.gid);
        if has_other_owner {
            let (uid, gid) = (Some(wanted.uid.into()), Some(wanted.gid.into()));
            match self {
                Self::Open(file) => fchown(file, uid, gid)?,
                Self::Named(dir, name) => fchownat(dir, name, uid, gid, AtFlags::AT_SYMLINK_NOFOLLOW)?,
            }
        }
        let has_set_extended = self.set_extended(&wanted.extended)?;
        if file_type(now) != FileType::Symlink && (has_other_owner || has_set_extended || mode_of(now) != wanted.mode) {
            let mode = Mode::from_bits_truncate(wanted.mode);
            match self {
                Self::Open(file) => fchmod(file, mode)?,
                Self::Named(dir, name) => fchmodat(dir, name, mode, FchmodatFlags::FollowSymlink)?,
            }
        }
        if file_type(now) != FileType::Directory || wanted.modified != Some(time_of(now.stx_mtime)) {
            let (accessed, modified) = (timespec(wanted.accessed)?, timespec(wanted.modified)?);
            match self {
                Self::Open(file) => futimens(file, &accessed, &modified)?,
                Self::Named(dir, name) => utimensat(dir, name, &accessed, &modified, UtimensatFlags::NoFollowSymlink)?,
            }
        }
        Ok(())
    }

    /// Returns whether it changed any. A new file can have inherited an ACL that its original lacks.
    fn set_extended(self, wanted: &[ExtendedAttribute]) -> io::Result<bool> {
        let present = self.extended()?;
        let mut has_changed = false;
        for ExtendedAttribute { name, .. } in &present {
            if name != SELINUX_LABEL && wanted.iter().all(|attribute| attribute.name != *name) {
                has_changed = true;
                match self {
                    Self::Open(file) => fs::fremovexattr(file, &**name)?,
                    Self::Named(dir, entry) => fs::lremovexattr(path_of(dir, entry), &**name)?,
                }
            }
        }
        for ExtendedAttribute { name, value } in wanted.iter().filter(|attribute| !present.contains(attribute)) {
            has_changed = true;
            let set = match self {
                Self::Open(file) => fs::fsetxattr(file, &**name, value, XattrFlags::empty()),
                Self::Named(dir, entry) => fs::lsetxattr(path_of(dir, entry), &**name, value, XattrFlags::empty()),
            };
            set.map_err(|error| {
                io::Error::other(format!(
                    "cannot set its extended attribute {} ({error}): choose a pool whose filesystem can hold it",
                    OsStr::from_bytes(name).display()
                ))
            })?;
        }
        Ok(has_changed)
    }
}

fn mode_of(stat: &Statx) -> u32 {
    u32::from(stat.stx_mode) & 0o7777
}

fn time_of(time: StatxTimestamp) -> Time {
    Time { seconds: time.tv_sec, nanoseconds: time.tv_nsec }
}

fn timespec(time: Option<Time>) -> io::Result<TimeSpec> {
    match time {
        Some(Time { seconds, nanoseconds: nanoseconds @ ..1_000_000_000 }) => {
            Ok(TimeSpec::new(seconds, nanoseconds.into()))
        }
        _ => Err(malformed("a time that is missing or invalid")),
    }
}
