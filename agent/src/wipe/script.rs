//! Running an admin's cleanup script.

use std::{
    collections::BTreeMap,
    io::{self, PipeReader, Read},
    os::{fd::AsFd, unix::process::CommandExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    str::FromStr,
    thread::sleep,
    time::{Duration, Instant},
};

use berth_shared::text;
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{Signal, killpg},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::{Pid, getpgid},
};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{fs::Dir, sys::process::inherit_descriptor};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const MAX_LOGGED_BYTES: usize = 64 << 10;
const TAIL_BYTES: usize = 400;
const CHECK_PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// How long killed processes get to die.
const GRACE: Duration = Duration::from_secs(5);

/// The commands that scripts' names stand for. No call can add one.
#[derive(Clone, Debug, Default)]
pub struct Scripts(BTreeMap<String, Vec<String>>);

impl FromStr for Scripts {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        match serde_json::from_str::<BTreeMap<String, Vec<String>>>(json) {
            Ok(commands) if commands.values().all(|words| !words.is_empty()) => Ok(Self(commands)),
            _ => Err(r#"give each name a list of words, as in {"quick": ["/scripts/quick.sh"]}"#.into()),
        }
    }
}

pub struct ScriptRun<'a> {
    pub name: &'a str,
    /// The environment variable that tells the script what to wipe.
    pub variable: &'a str,
    pub path: &'a Path,
    /// The volume's folder. The script holds its lock too, for as long as any of its processes lives.
    pub locked_folder: &'a Dir,
    pub stall_timeout: Duration,
    /// A figure that changes while the volume is worked on.
    pub activity: &'a dyn Fn() -> u64,
}

impl Scripts {
    pub fn run(&self, run: &ScriptRun) -> io::Result<()> {
        let failed = |what: &str| io::Error::other(format!("the script {} {what}", run.name));
        let Some((program, arguments)) = self.0.get(run.name).and_then(|words| words.split_first()) else {
            return Err(failed("is unknown: add it to the Helm value agent.cleanupScripts"));
        };
        let (pipe, writer) = io::pipe()?;
        let mut command = Command::new(program);
        command.args(arguments).env_clear().env("PATH", PATH).env(run.variable, run.path).current_dir("/");
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        inherit_descriptor(&mut command, run.locked_folder)?;
        let mut child = command.spawn().map_err(|error| failed(&format!("cannot start: {error}")))?;
        let group = Pid::from_raw(child.id().cast_signed());

        // `command` keeps the pipe open, so a read never sees its end.
        let mut output = Output { pipe, bytes: 0, tail: Vec::new() };
        let status = wait_unless_stalled(&mut child, group, &mut output, run);
        kill_and_reap(group);
        let outcome = match status? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => format!("failed ({status})"),
            None => format!("showed no progress for {:?} and was ended", run.stall_timeout),
        };
        Err(failed(&format!("{outcome}; its {} bytes of output end with: {}", output.bytes, output.printable_tail())))
    }
}

/// Waits for the script's end. Returns nothing if it stalls first.
fn wait_unless_stalled(
    child: &mut Child,
    group: Pid,
    output: &mut Output,
    run: &ScriptRun,
) -> io::Result<Option<ExitStatus>> {
    let mut last_figures = None;
    let mut last_progress_at = Instant::now();
    let mut last_check_at = Instant::now();
    loop {
        output.read_some(PollTimeout::from(20u8))?;
        if let Some(status) = child.try_wait()? {
            // One read empties the pipe. Anything after that is from a process that the script left behind.
            output.read_some(PollTimeout::ZERO)?;
            return Ok(Some(status));
        }
        if last_check_at.elapsed() < CHECK_PROGRESS_EVERY {
            continue;
        }
        last_check_at = Instant::now();
        let figures = Some((output.bytes, disk_io_of(group), (run.activity)()));
        if figures != last_figures {
            last_figures = figures;
            last_progress_at = last_check_at;
        } else if last_progress_at.elapsed() >= run.stall_timeout {
            return Ok(None);
        }
    }
}

/// The bytes that the processes of a group have read from storage and written to it.
fn disk_io_of(group: Pid) -> u64 {
    let Ok(mut system) = System::new() else { return 0 };
    let only_io = ProcessRefreshKind::nothing().without_tasks().with_disk_usage();
    system.refresh_processes_specifics(ProcessesToUpdate::All, true, only_io);
    let is_in_group = |pid: &sysinfo::Pid| getpgid(Some(Pid::from_raw(pid.as_u32().cast_signed()))) == Ok(group);
    let members = system.processes().iter().filter(|(pid, _)| is_in_group(pid));
    members.map(|(_, process)| process.disk_usage()).map(|io| io.total_read_bytes + io.total_written_bytes).sum()
}

/// Kills what is left of the script, and reaps it: as a container's first process, the agent inherits its orphans.
fn kill_and_reap(group: Pid) {
    killpg(group, Signal::SIGKILL).ok();
    let any_member = Pid::from_raw(-group.as_raw());
    let deadline = Instant::now() + GRACE;
    while Instant::now() < deadline {
        match waitpid(any_member, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::StillAlive) => sleep(Duration::from_millis(10)),
            // nix returns EINVAL after it has reaped a process that a real-time signal killed.
            Ok(_) | Err(Errno::EINVAL) => {}
            Err(_) => break,
        }
    }
}

/// A script's output: the start goes to the log, the end is kept, and the rest is only counted.
struct Output {
    pipe: PipeReader,
    bytes: usize,
    tail: Vec<u8>,
}

impl Output {
    /// Reads what the script has written, waiting for some at most as long as `timeout`.
    fn read_some(&mut self, timeout: PollTimeout) -> io::Result<()> {
        match poll(&mut [PollFd::new(self.pipe.as_fd(), PollFlags::POLLIN)], timeout) {
            Ok(0) | Err(Errno::EINTR) => return Ok(()),
            other => other?,
        };
        let mut buffer = [0; 64 << 10];
        let length = self.pipe.read(&mut buffer)?;
        let chunk = buffer.get(..length).unwrap_or_default();
        let logged = chunk.get(..length.min(MAX_LOGGED_BYTES.saturating_sub(self.bytes))).unwrap_or_default();
        for line in String::from_utf8_lossy(logged).lines() {
            tracing::info!(output = text::printable(line, 1024), "script");
        }
        self.bytes = self.bytes.saturating_add(length);
        self.tail.extend(chunk.get(length.saturating_sub(TAIL_BYTES)..).unwrap_or_default());
        self.tail.drain(..self.tail.len().saturating_sub(TAIL_BYTES));
        Ok(())
    }

    /// Escaping makes the tail longer, so it is cut once more.
    fn printable_tail(&self) -> String {
        let mut escaped = text::printable(String::from_utf8_lossy(&self.tail).trim(), usize::MAX);
        escaped.split_off(escaped.ceil_char_boundary(escaped.len().saturating_sub(TAIL_BYTES)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[allow(clippy::zombie_processes, reason = "the function under test reaps them")]
    fn a_group_is_reaped_whole_although_a_real_time_signal_has_killed_a_member() {
        let first = Command::new("sh").args(["-c", "kill -40 $$"]).process_group(0).spawn().unwrap();
        let group = Pid::from_raw(first.id().cast_signed());
        let second = Command::new("sleep").arg("30").process_group(group.as_raw()).spawn().unwrap();
        while !std::fs::read_to_string(format!("/proc/{group}/stat")).unwrap().contains(") Z ") {
            sleep(Duration::from_millis(1));
        }
        kill_and_reap(group);
        assert!(!Path::new(&format!("/proc/{}", second.id())).exists());
    }
}
