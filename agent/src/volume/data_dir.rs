//! The directory that holds a volume's data, within the volume's folder.
//!
//! It is named `staged` until the volume is committed, `data` while it is in use, `sealed` once a move has closed it,
//! and `trash` while it is wiped. Only `data` is ever a PersistentVolume's path.

use std::io;

use berth_shared::proto::Permissions;

use super::record::Record;
use crate::fs::{Dir, remove::make_writable};

pub const STAGED: &str = "staged";
pub const DATA: &str = "data";
pub const SEALED: &str = "sealed";
pub const TRASH: &str = "trash";

/// Makes `staged`, with the owner and mode that the volume is to have.
pub fn stage(folder: &Dir, permissions: Permissions) -> io::Result<()> {
    let dir = folder.ensure_child(STAGED, 0o700)?;
    dir.set_owner_and_mode(permissions.uid, permissions.gid, permissions.mode)?;
    dir.sync()
}

/// Renames `staged` or `sealed` to `data`, if that is yet to be done.
pub fn publish(folder: &Dir) -> io::Result<()> {
    folder.rename(STAGED, DATA)?;
    folder.rename(SEALED, DATA)
}

/// The name that the directory has in the record's state.
pub fn name_for(record: &Record) -> &'static str {
    match record {
        Record { wiping: true, .. } => TRASH,
        Record { seal: Some(_), .. } => SEALED,
        Record { pv_uid: Some(_), .. } => DATA,
        _ => STAGED,
    }
}

pub fn open(folder: &Dir, record: &Record) -> io::Result<Dir> {
    folder.child(name_for(record))?.ok_or_else(|| io::Error::other("its data is gone: restore it from a backup"))
}

/// Renames the directory to `sealed` or `trash`, as the record says, if that is yet to be done.
pub fn withdraw(folder: &Dir, record: &Record) -> io::Result<()> {
    if record.wiping {
        folder.rename(STAGED, TRASH)?;
        folder.rename(SEALED, TRASH).or_else(|error| unprotect_and_rename(folder, SEALED, TRASH, error))?;
    }
    let name = name_for(record);
    folder.rename(DATA, name).or_else(|error| unprotect_and_rename(folder, DATA, name, error))
}

fn unprotect_and_rename(folder: &Dir, from: &str, to: &str, error: io::Error) -> io::Result<()> {
    match error.raw_os_error() {
        // The tenant has made it immutable or read-only.
        Some(libc::EPERM | libc::EROFS) => {
            let data = folder.child(from)?.ok_or(error)?;
            make_writable(&data, &data.stat()?)?;
            folder.rename(from, to)
        }
        _ => Err(error),
    }
}
