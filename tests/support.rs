//! What both suites use: waiting, running programs, and calling asynchronous clients from plain tests.

use std::{
    fmt::Debug,
    process::Command,
    sync::LazyLock,
    thread::sleep,
    time::{Duration, Instant},
};

use tokio::runtime::Runtime;

/// Generous, since it only bounds how long a failure takes.
pub const PATIENCE: Duration = Duration::from_secs(150);

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    RUNTIME.block_on(future)
}

/// Reads until `holds`, and returns that reading. A failure shows the last one.
#[track_caller]
pub fn until<T: Debug>(what: &str, mut read: impl FnMut() -> T, holds: impl Fn(&T) -> bool) -> T {
    let (start, mut pause) = (Instant::now(), Duration::from_millis(10));
    loop {
        let reading = read();
        if holds(&reading) {
            return reading;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}; last saw {reading:#?}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(250));
    }
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    until(what, holds, |held| *held);
}

/// A program's output, or its complaint.
pub fn attempt(command: &mut Command) -> Result<String, String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(format!("{command:?}: {}: {}{}", output.status, text(&output.stdout), text(&output.stderr))),
    }
}

#[track_caller]
pub fn run(command: &mut Command) -> String {
    attempt(command).unwrap()
}

#[track_caller]
pub fn from_harness(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run these tests with `make test`"))
}

/// Fetches a page over HTTP/1.0, with its status line and headers.
pub fn http_get(address: (&str, u16), path: &str) -> String {
    use std::io::{Read, Write};
    let (mut stream, mut page) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut page)).unwrap();
    page
}

pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

pub fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// A script that runs `command` on the filesystem at `path`, and fails unless that is a loop device's. Freezing or
/// shutting down a path that is not mounted would hit the machine's own disk.
pub fn on_loop_filesystem(command: &str, path: &str) -> String {
    format!("case $(findmnt -no SOURCE --mountpoint {path}) in /dev/loop*) {command} {path};; *) exit 1;; esac")
}
