//! A tenant that makes every kind of file, and changes them in the ways that a copy can miss.

use std::{
    ffi::OsString,
    fs::{self, File, OpenOptions, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStringExt,
            fs::{FileExt, OpenOptionsExt, PermissionsExt, lchown, symlink},
        },
    },
    path::{Path, PathBuf},
};

use fastrand::Rng;
use rustix::fs::{CWD, FallocateFlags, FileType, Mode, XattrFlags, fallocate, lremovexattr, lsetxattr, mknodat};

/// A shared mapping of a file's first page.
pub struct Mapping(usize);

impl Mapping {
    pub fn new(path: &Path) -> Self {
        fs::write(path, [1; 4096]).unwrap();
        let file = OpenOptions::new().read(true).write(true).open(path).unwrap();
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: this maps a page of an open file at an address that the kernel chooses.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), 4096, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        assert_ne!(address, libc::MAP_FAILED);
        Self(address as usize)
    }

    pub fn write(&self, byte: u8) {
        // SAFETY: the page is mapped, and nothing truncates its file.
        unsafe { (self.0 as *mut u8).write_volatile(byte) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing else has the address.
        unsafe { libc::munmap(self.0 as *mut _, 4096) };
    }
}

pub fn rewrite_keeping_mtime(file: &File, bytes: &[u8]) -> io::Result<()> {
    let before = file.metadata()?;
    file.write_all_at(&bytes[..bytes.len().min(before.len() as usize)], 0)?;
    file.set_modified(before.modified()?)
}

pub struct Tenant {
    random: Rng,
    /// Below this, anything may be changed.
    top: PathBuf,
    /// Links point here.
    outside: PathBuf,
    mapping: Mapping,
}

impl Tenant {
    pub fn new(seed: u64, volume: &Path, outside: &Path) -> Self {
        let top = volume.join("tree");
        fs::create_dir(&top).unwrap();
        // A path that is longer than the kernel takes, and deeper than the agent keeps open.
        let mut deep = File::open(volume).unwrap();
        for _ in 0..90 {
            let next = format!("/proc/self/fd/{}/{}", deep.as_raw_fd(), "d".repeat(100));
            fs::create_dir(&next).unwrap();
            deep = File::open(next).unwrap();
        }
        fs::write(format!("/proc/self/fd/{}/deepest", deep.as_raw_fd()), "here").unwrap();
        let sparse = File::create(volume.join("sparse")).unwrap();
        sparse.write_all_at(b"far", 1 << 36).and_then(|()| sparse.set_len(1 << 37)).unwrap();
        Self {
            random: Rng::with_seed(seed),
            top,
            outside: outside.into(),
            mapping: Mapping::new(&volume.join("mapped")),
        }
    }

    /// A change can fail, as when it finds a file of the wrong type.
    pub fn change_something(&mut self) {
        self.try_change().ok();
    }

    /// Few names are used, so that they meet. Each directory on the way is a real one.
    fn some_path(&mut self) -> PathBuf {
        let names: [&[u8]; 9] = [b"a", b"b", b"c", b"-rf", b"new\nline", b"\xff\xfe", b" ", b"...", &[b'x'; 255]];
        let mut path = self.top.clone();
        loop {
            path.push(OsString::from_vec(self.random.choice(names).unwrap().into()));
            let is_dir = fs::symlink_metadata(&path).is_ok_and(|meta| meta.is_dir());
            if !is_dir || self.random.u8(..6) == 0 || path.as_os_str().len() > 2000 {
                return path;
            }
        }
    }

    fn try_change(&mut self) -> io::Result<()> {
        let (path, other) = (self.some_path(), self.some_path());
        let random = &mut self.random;
        let kind = fs::symlink_metadata(&path).ok().map(|meta| meta.file_type());
        let open = || {
            let mut options = OpenOptions::new();
            let is_free = kind.is_none_or(|kind| kind.is_file());
            is_free.then_some(()).ok_or(io::ErrorKind::Unsupported)?;
            options.write(true).create(true).truncate(false).custom_flags(libc::O_NOFOLLOW).open(&path)
        };
        let mut bytes = vec![0; random.choice([0, 1, 100, 5000, 70_000]).unwrap()];
        random.fill(&mut bytes);
        let offset = random.choice([0, 0, 7, 32_768, 300_000]).unwrap();
        match random.u8(..22) {
            0..4 => open()?.write_all_at(&bytes, offset),
            4..8 => fs::create_dir(path),
            8 => open()?.set_len(offset),
            9 => rewrite_keeping_mtime(&open()?, &bytes),
            10 => Ok(fallocate(open()?, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, offset, 40_000)?),
            11 | 12 => fs::rename(path, other),
            13 => fs::hard_link(path, other),
            14 => fs::remove_file(path),
            15 => {
                if kind.is_some_and(|kind| kind.is_dir()) {
                    fs::rename(&path, other).or_else(|_| fs::remove_dir_all(&path))?;
                }
                symlink(if random.bool() { self.outside.clone() } else { self.outside.join("secret") }, path)
            }
            16 => {
                let kind = random.choice([FileType::Fifo, FileType::Socket, FileType::CharacterDevice]).unwrap();
                Ok(mknodat(CWD, path, kind, Mode::from(0o640), rustix::fs::makedev(1, 3))?)
            }
            17 => lchown(path, Some(random.u32(..70_000)), Some(random.u32(..70_000))),
            18 if kind.is_some_and(|kind| !kind.is_symlink()) => {
                fs::set_permissions(path, Permissions::from_mode(random.u32(..0o10000)))
            }
            19 => {
                let name = random.choice(["user.a", "trusted.b", "security.c"]).unwrap();
                Ok(lremovexattr(&path, name)
                    .or_else(|_| lsetxattr(&path, name, &bytes[..bytes.len().min(200)], XattrFlags::empty()))?)
            }
            20 => {
                let name = random.choice(["system.posix_acl_access", "system.posix_acl_default"]).unwrap();
                Ok(lsetxattr(&path, name, &acl(random.u32(1..70_000)), XattrFlags::empty())?)
            }
            _ => {
                self.mapping.write(random.u8(..));
                Ok(())
            }
        }
    }
}

/// An ACL in the kernel's format, that lets this user read.
fn acl(uid: u32) -> Vec<u8> {
    let entries =
        [(0x01u16, 7u16, u32::MAX), (0x02, 4, uid), (0x04, 5, u32::MAX), (0x10, 5, u32::MAX), (0x20, 0, u32::MAX)];
    let entries =
        entries.map(|(tag, rights, id)| [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    [2u32.to_le_bytes().to_vec(), entries.concat()].concat()
}
