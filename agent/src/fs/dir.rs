//! An open directory, and what can be done relative to it.

use std::{
    ffi::CString,
    fs::File,
    io::{self, Read, Write},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use berth_shared::crash;
use rustix::{
    fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags, ResolveFlags, Statx, StatxFlags},
    io::Errno,
    path::Arg,
};

use crate::heartbeat;

/// A file has this before its name until it is written whole.
pub const TEMPORARY: &str = ".berth-new.";
/// No file that the agent reads is larger.
const MAX_FILE_BYTES: u64 = 4 << 20;

const DIRECTORY: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);
const BELOW: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const CONFINED: ResolveFlags = BELOW.union(ResolveFlags::NO_XDEV);

#[derive(Debug)]
pub struct Dir(OwnedFd);

fn optional<T>(result: Result<T, Errno>) -> io::Result<Option<T>> {
    heartbeat::beat();
    match result {
        Err(Errno::NOENT) => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Dir {
    /// Opens a path from the agent's own command line, which may pass through links.
    pub fn open_trusted(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, DIRECTORY, Mode::empty())?))
    }

    /// A directory below this one, on the same mount.
    pub fn child(&self, name: impl Arg) -> io::Result<Option<Self>> {
        optional(fs::openat2(self, name, DIRECTORY, Mode::empty(), CONFINED).map(Self))
    }

    /// A directory below this one, on any mount: the way from a root to a pool.
    pub fn descend(&self, path: impl Arg) -> io::Result<Option<Self>> {
        optional(fs::openat2(self, path, DIRECTORY, Mode::empty(), BELOW).map(Self))
    }

    /// The directory above, on the same mount. The caller must check that it is the one expected.
    pub fn parent(&self) -> io::Result<Self> {
        Ok(Self(fs::openat2(self, "..", DIRECTORY, Mode::empty(), ResolveFlags::NO_XDEV)?))
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Opens a directory, making it first if need be.
    pub fn ensure_child(&self, name: impl Arg + Copy, mode: u32) -> io::Result<Self> {
        match fs::mkdirat(self, name, Mode::from_raw_mode(mode)) {
            Ok(()) => crash::point("made a directory"),
            Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        self.child(name)?.ok_or_else(|| Errno::NOENT.into())
    }

    pub fn stat(&self) -> io::Result<Statx> {
        Ok(fs::statx(self, "", AtFlags::EMPTY_PATH, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID)?)
    }

    pub fn stat_entry(&self, name: impl Arg) -> io::Result<Option<Statx>> {
        optional(fs::statx(self, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::BASIC_STATS))
    }

    pub fn has(&self, name: &str) -> io::Result<bool> {
        Ok(self.stat_entry(name)?.is_some())
    }

    /// Each entry's name, and whether it is a directory.
    pub fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<(CString, bool)>>> {
        let real = |entry: &Result<fs::DirEntry, Errno>| {
            !entry.as_ref().is_ok_and(|entry| matches!(entry.file_name().to_bytes(), b"." | b".."))
        };
        Ok(fs::Dir::read_from(self)?.filter(real).map(|entry| {
            let entry = entry?;
            heartbeat::beat();
            let kind = match entry.file_type() {
                FileType::Unknown => self.stat_entry(entry.file_name())?.map(|stat| file_type(&stat)),
                known => Some(known),
            };
            Ok((entry.file_name().to_owned(), kind == Some(FileType::Directory)))
        }))
    }

    /// Opens a regular file for reading. Anything else is an error, since opening a device can have effects.
    pub fn open_file(&self, name: impl Arg + Copy) -> io::Result<Option<File>> {
        self.open_regular(name, OFlags::RDONLY | OFlags::NONBLOCK)
    }

    pub fn open_to_write(&self, name: &str) -> io::Result<Option<File>> {
        self.open_regular(name, OFlags::RDWR)
    }

    fn open_regular(&self, name: impl Arg + Copy, flags: OFlags) -> io::Result<Option<File>> {
        if self.stat_entry(name)?.is_some_and(|stat| file_type(&stat) != FileType::RegularFile) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not a regular file"));
        }
        optional(fs::openat2(self, name, flags | OFlags::CLOEXEC, Mode::empty(), CONFINED).map(File::from))
    }

    /// Makes a file that only root can read. Fails if there is one.
    pub fn create_file(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat2(self, name, flags, Mode::from_raw_mode(0o600), CONFINED)?;
        crash::point("made a file");
        Ok(file.into())
    }

    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.open_file(name)? else { return Ok(None) };
        let mut content = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut content)?;
        Ok(Some(content))
    }

    /// Replaces a file durably. After a crash it has its old content or its new.
    pub fn write(&self, name: &str, content: &[u8]) -> io::Result<()> {
        let temporary = format!("{TEMPORARY}{name}");
        self.remove_file(&temporary)?;
        let mut file = self.create_file(&temporary)?;
        file.write_all(content)?;
        file.sync_all()?;
        heartbeat::beat();
        crash::point("wrote a file");
        fs::renameat(self, &temporary, self, name)?;
        crash::point("replaced a file");
        self.sync()
    }

    /// The text of a symbolic link. Any other entry is an error of the kind `InvalidInput`.
    pub fn read_link(&self, name: &str) -> io::Result<Option<String>> {
        optional(fs::readlinkat(self, name, Vec::new()).map(|text| text.to_string_lossy().into_owned()))
    }

    /// Replaces a symbolic link durably.
    pub fn write_link(&self, name: &str, text: &str) -> io::Result<()> {
        let temporary = format!("{TEMPORARY}{name}");
        self.remove_file(&temporary)?;
        fs::symlinkat(text, self, &temporary)?;
        fs::renameat(self, &temporary, self, name)?;
        crash::point("replaced a link");
        self.sync()
    }

    /// Renames an entry durably, if it exists. It never replaces another.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        if !self.has(from)? {
            return Ok(());
        }
        // Not every filesystem has RENAME_NOREPLACE. Callers hold the directory's lock.
        if self.has(to)? {
            return Err(io::Error::new(io::ErrorKind::AlreadyExists, format!("both {from} and {to} exist")));
        }
        fs::renameat(self, from, self, to)?;
        crash::point("renamed");
        self.sync()
    }

    /// Removes an entry that is not a directory, if it exists.
    pub fn remove_file(&self, name: impl Arg) -> io::Result<()> {
        optional(fs::unlinkat(self, name, AtFlags::empty()).map(|()| crash::point("removed a file"))).map(drop)
    }

    /// Removes what interrupted writes have left.
    pub fn remove_temporaries(&self) -> io::Result<()> {
        for entry in self.entries()? {
            let (name, _) = entry?;
            if name.to_bytes().starts_with(TEMPORARY.as_bytes()) {
                self.remove_file(&name)?;
            }
        }
        Ok(())
    }

    /// Removes an empty directory, if it exists.
    pub fn remove_dir(&self, name: impl Arg) -> io::Result<()> {
        optional(fs::unlinkat(self, name, AtFlags::REMOVEDIR).map(|()| crash::point("removed a directory"))).map(drop)
    }

    /// Blocks while the filesystem is frozen, and writes nothing: the kernel waits before it looks the name up.
    pub fn wait_until_thawed(&self) {
        fs::unlinkat(self, ".berth-never-made", AtFlags::empty()).ok();
        heartbeat::beat();
    }

    pub fn sync(&self) -> io::Result<()> {
        fs::fsync(self)?;
        heartbeat::beat();
        crash::point("flushed a directory");
        Ok(())
    }

    /// Takes a lock that every process on the host sees, until this is dropped. False if another holds it.
    pub fn try_lock(&self) -> io::Result<bool> {
        match fs::flock(self, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }
}

fn file_type(stat: &Statx) -> FileType {
    FileType::from_raw_mode(stat.stx_mode.into())
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
