//! The node as the host sees it. Inside a container every host path looks like a mount, so the agent reads the host's
//! own mount table.

pub mod mounts;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread,
};

use mounts::{Mount, MountTable, Place};
use rustix::{
    event::{PollFd, PollFlags, poll},
    net::{self, AddressFamily, SocketFlags, SocketType, netlink},
};

pub struct Host {
    pub mountinfo: PathBuf,
    pub kubelet_dir: PathBuf,
    pub dev: Dev,
}

/// The host's `/dev`, wherever the agent has it. The container's own is a stale copy.
#[derive(Clone, Debug)]
pub struct Dev(pub PathBuf);

impl Dev {
    /// The node of the device that the kernel calls `name`.
    pub fn node(&self, name: &str) -> PathBuf {
        self.0.join(name.replace('!', "/"))
    }

    /// Where the agent finds a path of the host.
    pub fn localise(&self, path: &Path) -> PathBuf {
        path.strip_prefix("/dev").map_or_else(|_| path.to_owned(), |rest| self.0.join(rest))
    }
}

/// Calls `changed`, on a thread of its own, whenever the kernel announces a change to a block device.
pub fn on_device_change(changed: impl Fn() + Send + 'static) -> io::Result<()> {
    const KERNEL_GROUP: u32 = 1;
    let socket = net::socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        Some(netlink::KOBJECT_UEVENT),
    )?;
    net::bind(&socket, &netlink::SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    thread::Builder::new().name("devices".into()).spawn(move || {
        let mut buffer = [0; 8192];
        loop {
            match rustix::io::retry_on_intr(|| rustix::io::read(&socket, &mut buffer)) {
                Ok(length) if !buffer.get(..length).unwrap_or_default().split(|&c| c == 0).any(|field| field == b"SUBSYSTEM=block") => {}
                // An overflow has lost some.
                Ok(_) | Err(rustix::io::Errno::NOBUFS) => changed(),
                Err(error) => return tracing::warn!(%error, "cannot watch the devices; changes are noticed at the next periodic survey"),
            }
        }
    })?;
    Ok(())
}

impl Host {
    pub fn mounts(&self) -> io::Result<MountTable> {
        MountTable::read(&self.mountinfo)
    }

    /// Calls `changed`, on a thread of its own, whenever the host mounts or unmounts anything.
    pub fn on_mount_change(&self, changed: impl Fn() + Send + 'static) -> io::Result<()> {
        let table = File::open(&self.mountinfo)?;
        thread::Builder::new().name("mounts".into()).spawn(move || {
            while rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&table, PollFlags::PRI)], None)).is_ok() {
                changed();
            }
            tracing::warn!("cannot watch the host's mounts; changes are noticed at the next periodic survey");
        })?;
        Ok(())
    }

    /// What still uses the disk that is mounted at `path`: a pod's mount of it, or a mount on it.
    pub fn user_of_disk(&self, path: &Path, place: &Place) -> io::Result<Option<String>> {
        let is_user = |mount: &&Mount| {
            place.contains(&mount.source) && mount.point.starts_with(&self.kubelet_dir)
                || mount.point.starts_with(path) && mount.point != path
        };
        Ok(self.mounts()?.iter().find(is_user).map(|mount| format!("the mount at {}", mount.point.display())))
    }

    /// What on the host still uses the folder of a withdrawn volume at `path`, which is `place` on its filesystem.
    pub fn user_of(&self, path: &Path, place: &Place) -> io::Result<Option<String>> {
        if let Some(mount) = self.mounts()?.touching(path, place) {
            return Ok(Some(format!("the mount at {}", mount.point.display())));
        }
        // The kernel shows a backing file's path as it was on the mount that it was opened through.
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        for device in fs::read_dir("/sys/block")? {
            let device = device?;
            let backing = match fs::read(device.path().join("loop/backing_file")) {
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => continue,
                backing => backing?,
            };
            let parts: Vec<_> = backing.split(|&c| c == b'/').collect();
            // This volume no longer has `data`, so that is the path of a volume of the same ID in another pool.
            let is_twins = parts.windows(3).any(|way| way == [b"volumes", name, b"data"]);
            if parts.contains(&name) && !is_twins {
                return Ok(Some(format!("the loop device /dev/{}", device.file_name().display())));
            }
        }
        Ok(None)
    }
}
