//! Making, attaching and removing loop devices.

use std::{
    ffi::c_int,
    fs::{File, OpenOptions},
    io,
    os::fd::AsRawFd,
    path::Path,
};

use linux_raw_sys::loop_device::{
    LO_FLAGS_DIRECT_IO, LOOP_CLR_FD, LOOP_CONFIGURE, LOOP_CTL_ADD, LOOP_CTL_REMOVE, LOOP_SET_CAPACITY, loop_config,
};

nix::ioctl_write_int_bad!(loop_ctl_add, LOOP_CTL_ADD);
nix::ioctl_write_int_bad!(loop_ctl_remove, LOOP_CTL_REMOVE);
nix::ioctl_write_ptr_bad!(loop_configure, LOOP_CONFIGURE, loop_config);
nix::ioctl_none_bad!(loop_set_capacity, LOOP_SET_CAPACITY);
nix::ioctl_none_bad!(loop_clr_fd, LOOP_CLR_FD);

/// `/dev/loop-control`.
pub struct LoopControl(File);

impl LoopControl {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Fails if the device exists.
    pub fn add(&self, index: c_int) -> io::Result<()> {
        // SAFETY: this ioctl takes an integer.
        unsafe { loop_ctl_add(self.0.as_raw_fd(), index) }?;
        Ok(())
    }

    /// Fails while the device is attached or open.
    pub fn remove(&self, index: c_int) -> io::Result<()> {
        // SAFETY: this ioctl takes an integer.
        unsafe { loop_ctl_remove(self.0.as_raw_fd(), index) }?;
        Ok(())
    }
}

/// An open loop device.
pub struct LoopFile(File);

impl LoopFile {
    pub fn open(node: &Path) -> io::Result<Self> {
        File::open(node).map(Self)
    }

    /// Attaches `file` to the loop device at `node`. The kernel uses direct I/O where the file's filesystem allows it.
    pub fn attach(node: &Path, file: &File, sector_bytes: u32, label: &str) -> io::Result<()> {
        // Closing a device that was open for writing makes udev probe it, so nothing else opens it that way.
        let device = OpenOptions::new().read(true).write(true).open(node)?;
        // SAFETY: a loop_config is all integers, for which zero is valid.
        let mut config: loop_config = unsafe { std::mem::zeroed() };
        config.fd = file.as_raw_fd().cast_unsigned();
        config.block_size = sector_bytes;
        config.info.lo_flags = LO_FLAGS_DIRECT_IO as u32;
        for (slot, byte) in config.info.lo_file_name.iter_mut().zip(label.bytes().take(63)) {
            *slot = byte;
        }
        // SAFETY: this ioctl reads one loop_config.
        unsafe { loop_configure(device.as_raw_fd(), &config) }?;
        Ok(())
    }

    /// Takes on the file's present size.
    pub fn resize(&self) -> io::Result<()> {
        // SAFETY: this ioctl takes no argument.
        unsafe { loop_set_capacity(self.0.as_raw_fd()) }?;
        Ok(())
    }

    /// Takes effect when the last process closes the device.
    pub fn detach(self) -> io::Result<()> {
        // SAFETY: this ioctl takes no argument.
        unsafe { loop_clr_fd(self.0.as_raw_fd()) }?;
        Ok(())
    }
}
