//! Threads and child processes.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};

/// Gives this thread, and what it starts, the lowest best-effort I/O priority. The idle class could starve for ever.
pub fn lower_io_priority() -> io::Result<()> {
    const WHO_PROCESS: libc::c_long = 1;
    const LOWEST_BEST_EFFORT: libc::c_long = (2 << 13) | 7;
    // SAFETY: ioprio_set takes three integers and touches no memory.
    let result = unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0 as libc::c_long, LOWEST_BEST_EFFORT) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Leaves a descriptor open in the command's process, and in no other child.
pub fn inherit_descriptor(command: &mut Command, descriptor: impl AsFd) -> io::Result<()> {
    let descriptor: OwnedFd = descriptor.as_fd().try_clone_to_owned()?;
    let clear_close_on_exec = move || {
        fcntl(&descriptor, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(())
    };
    // SAFETY: between fork and exec the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(clear_close_on_exec) };
    Ok(())
}
