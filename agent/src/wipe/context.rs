//! What every kind of wipe is given.

use std::{
    io,
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use super::{
    progress::Progress,
    script::{ScriptRun, Scripts},
};
use crate::{
    fs::Dir,
    volume::{cleanup::Method, record::Record},
};

pub struct WipeContext<'a> {
    pub record: &'a Record,
    pub scripts: &'a Scripts,
    pub progress: &'a Progress,
}

impl WipeContext<'_> {
    /// Runs the record's cleanup script, if it has one. It takes and returns the volume's locked folder.
    ///
    /// The script finds `path` in the environment `variable`. `activity` is a figure that changes while it works.
    pub fn run_script(&self, folder: Dir, variable: &str, path: &Path, activity: &dyn Fn() -> u64) -> io::Result<Dir> {
        let Method::Script { script: name } = &self.record.cleanup.method else { return Ok(folder) };
        let stall_timeout = self.record.cleanup.stall_timeout();
        self.scripts.run(&ScriptRun { name, variable, path, locked_folder: &folder, stall_timeout, activity })?;
        relock(folder)
    }
}

/// Releases a folder's lock and takes it anew, which fails while a process that a script started still has it.
fn relock(folder: Dir) -> io::Result<Dir> {
    let reopened = folder.child(".")?.ok_or(io::ErrorKind::NotFound)?;
    drop(folder);
    let deadline = Instant::now() + Duration::from_secs(2);
    while !reopened.try_lock()? {
        if Instant::now() > deadline {
            return Err(io::Error::other("the script left a process running: end it"));
        }
        sleep(Duration::from_millis(10));
    }
    Ok(reopened)
}
