//! The directory that holds a volume's data, within the volume's folder.
//!
//! It is named `staged` until the volume is committed, `data` while it is in use, and `trash` while it is wiped. Only
//! `data` is ever a PersistentVolume's path.

use std::io;

use berth_shared::proto::Permissions;

use crate::fs::{Dir, remove::make_writable};

pub const STAGED: &str = "staged";
pub const DATA: &str = "data";
pub const TRASH: &str = "trash";

/// Makes `staged`, with the owner and mode that the volume is to have.
pub fn stage(folder: &Dir, permissions: Permissions) -> io::Result<()> {
    let dir = folder.ensure_child(STAGED, 0o700)?;
    dir.set_owner_and_mode(permissions.uid, permissions.gid, permissions.mode)?;
    dir.sync()
}

/// Renames `staged` to `data`, if that is yet to be done.
pub fn publish(folder: &Dir) -> io::Result<()> {
    folder.rename(STAGED, DATA)
}

/// Renames `staged` or `data` to `trash`, if that is yet to be done.
pub fn withdraw(folder: &Dir) -> io::Result<()> {
    folder.rename(STAGED, TRASH)?;
    match folder.rename(DATA, TRASH) {
        // The tenant has made it immutable or read-only.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::EROFS)) => {
            let data = folder.child(DATA)?.ok_or(error)?;
            make_writable(&data, &data.stat()?)?;
            folder.rename(DATA, TRASH)
        }
        renamed => renamed,
    }
}
