//! Waiting for a condition.

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

/// This is generous, since it only bounds how long a failure takes.
pub const TIMEOUT: Duration = Duration::from_secs(150);

/// Reads until `holds`, and returns that reading. A failure shows the last one.
#[track_caller]
pub fn until<T: Debug>(what: &str, mut read: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        let reading = read();
        if holds(&reading) {
            return reading;
        }
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}; last saw {reading:#?}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    until(what, holds, |held| *held);
}
