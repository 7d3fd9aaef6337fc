//! Work on a disk that may never answer. One such disk must not hold up the survey of the others.

use std::{
    collections::HashSet,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use berth_shared::proto::PoolState;
use parking_lot::Mutex;

use super::Problem;

const LIMIT: Duration = Duration::from_secs(10);

/// The paths that have work under way.
#[derive(Default)]
pub struct Patience(Arc<Mutex<HashSet<String>>>);

impl Patience {
    /// Runs `work` on a thread of its own, and waits a while for it. Until it ends, no other work starts on `path`.
    pub fn run<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce() -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let silent =
            || Problem::new(PoolState::Failed, "its disk does not answer: check the disk and the kernel's log");
        if !self.0.lock().insert(path.to_owned()) {
            return Err(silent());
        }
        let ((sender, answer), busy, key) = (mpsc::channel(), self.0.clone(), path.to_owned());
        let spawned = thread::Builder::new().spawn(move || {
            let result = work();
            busy.lock().remove(&key);
            sender.send(result).ok();
        });
        spawned.inspect_err(|_| _ = self.0.lock().remove(path))?;
        answer.recv_timeout(LIMIT).unwrap_or_else(|_| Err(silent()))
    }
}
