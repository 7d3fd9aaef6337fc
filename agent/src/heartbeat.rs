//! How a thread that works on a disk shows that the disk still answers. The watchdog reads it.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A longer step counts as this long in [`busy_time`], since the rest of it was a stall and not work.
const LONGEST_STEP: Duration = Duration::from_millis(100);

thread_local! {
    static CURRENT: RefCell<Option<Arc<Heartbeat>>> = const { RefCell::new(None) };
}

#[derive(Default)]
pub struct Heartbeat {
    state: Mutex<State>,
    caller_left: AtomicBool,
}

#[derive(Default)]
struct State {
    /// Absent while the thread is not waiting for the disk.
    last: Option<Instant>,
    busy: Duration,
}

impl Heartbeat {
    /// Runs `work` with this as the thread's heartbeat.
    pub fn during<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        self.state.lock().last = Some(Instant::now());
        let outer = CURRENT.replace(Some(self.clone()));
        let result = work();
        CURRENT.set(outer);
        result
    }

    /// How long the thread has been waiting for its disk.
    pub fn silence(&self) -> Duration {
        self.state.lock().last.map_or(Duration::ZERO, |last| last.elapsed())
    }

    /// Notes that nobody waits for the work's result any more.
    pub fn note_caller_left(&self) {
        self.caller_left.store(true, SeqCst);
    }
}

fn with_current<T>(read: impl FnOnce(&Heartbeat) -> T) -> Option<T> {
    CURRENT.with_borrow(|current| current.as_deref().map(read))
}

/// Notes that the disk has answered this thread.
pub fn beat() {
    with_current(|heartbeat| {
        let mut state = heartbeat.state.lock();
        if let Some(last) = state.last {
            state.busy += last.elapsed().min(LONGEST_STEP);
            state.last = Some(Instant::now());
        }
    });
}

/// Runs work that can rightly take long, such as waiting for a lock or for `resize2fs`, without blaming the disk.
pub fn pause<T>(work: impl FnOnce() -> T) -> T {
    let was_running = with_current(|heartbeat| heartbeat.state.lock().last.take()).flatten().is_some();
    let result = work();
    with_current(|heartbeat| heartbeat.state.lock().last = was_running.then(Instant::now));
    result
}

/// Whether the caller of this thread's work has left, or was told that the work failed.
pub fn caller_has_left() -> bool {
    with_current(|heartbeat| heartbeat.caller_left.load(SeqCst)).unwrap_or(false)
}

/// How long this thread's work has taken so far, without its stalls.
pub fn busy_time() -> Duration {
    with_current(|heartbeat| heartbeat.state.lock().busy).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_silence_but_not_work_and_a_pause_is_neither() {
        let heartbeat = Arc::new(Heartbeat::default());
        heartbeat.during(|| {
            heartbeat.state.lock().last = Instant::now().checked_sub(Duration::from_secs(30));
            assert!(heartbeat.silence() >= Duration::from_secs(30));
            beat();
            assert_eq!(busy_time(), LONGEST_STEP);
            pause(|| {
                beat();
                assert_eq!((heartbeat.silence(), busy_time()), (Duration::ZERO, LONGEST_STEP));
            });
        });
    }
}
