//! Noticing changes to the host's mounts and block devices as they happen.

use std::{
    fs::File,
    io::{self, Read},
    os::fd::{AsFd, AsRawFd},
    path::Path,
    thread,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::socket::{AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, socket},
};

/// Calls `changed`, on a thread of its own, whenever the mount table at `mountinfo` changes.
pub fn on_mount_change(mountinfo: &Path, changed: impl Fn() + Send + 'static) -> io::Result<()> {
    let table = File::open(mountinfo)?;
    let watch = move || {
        loop {
            match poll(&mut [PollFd::new(table.as_fd(), PollFlags::POLLPRI)], PollTimeout::NONE) {
                Ok(_) => changed(),
                Err(Errno::EINTR) => {}
                Err(_) => break,
            }
        }
        tracing::warn!("cannot watch the host's mounts; changes are noticed at the next periodic survey");
    };
    thread::Builder::new().name("mounts".into()).spawn(watch).map(drop)
}

/// Calls `changed`, on a thread of its own, whenever the kernel sends a uevent for a block device.
pub fn on_device_change(changed: impl Fn() + Send + 'static) -> io::Result<()> {
    const KERNEL_GROUP: u32 = 1;
    let protocol = SockProtocol::NetlinkKObjectUEvent;
    let uevents = socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?;
    bind(uevents.as_raw_fd(), &NetlinkAddr::new(0, KERNEL_GROUP))?;
    let mut uevents = File::from(uevents);
    let watch = move || {
        let mut buffer = [0; 8192];
        let error = loop {
            match uevents.read(&mut buffer) {
                Ok(length) if is_of_block_device(buffer.get(..length).unwrap_or_default()) => changed(),
                Ok(_) => {}
                // The socket's buffer overflowed, and some events are lost.
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => changed(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break error,
            }
        };
        tracing::warn!(%error, "cannot watch the devices; changes are noticed at the next periodic survey");
    };
    thread::Builder::new().name("devices".into()).spawn(watch).map(drop)
}

fn is_of_block_device(uevent: &[u8]) -> bool {
    uevent.split(|&byte| byte == 0).any(|field| field == b"SUBSYSTEM=block")
}
