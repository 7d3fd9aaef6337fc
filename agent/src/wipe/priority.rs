//! Keeping a wipe from slowing the volumes that are in use.

use std::{io, panic, thread};

use crate::sys::process::lower_io_priority;

/// Runs work at low I/O priority, on a thread of its own that does not outlive it.
pub fn at_low_io_priority<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("wipe".into()).spawn_scoped(scope, || {
            lower_io_priority()?;
            work()
        })?;
        worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}
