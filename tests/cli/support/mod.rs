//! A throw-away host, and processes on it that act when told.

mod bookings;
mod host;
mod machine;
mod measured;
mod process;
mod standin;
mod submitted;
mod terminal;

use std::path::Path;
use std::time::{Duration, Instant};

pub use bookings::in_minutes;
pub use host::Host;
pub use machine::*;
pub use nix::sys::signal::Signal::{self, *};
pub use process::{Call, Job, Process};
pub use serde_json::{Value, json};
pub use submitted::Submitted;
pub use terminal::Terminal;

pub const MASK: &str = "CUDA_VISIBLE_DEVICES";
/// Users that need no account.
pub const ALICE: u32 = 61001;
pub const BOB: u32 = 61002;

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// None if it did not come in time.
pub fn poll<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let found = look();
        if found.is_some() || start.elapsed() > PATIENCE {
            return found;
        }
        std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    assert!(poll(|| holds().then_some(())).is_some(), "never happened: {what}");
}

#[track_caller]
pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

/// One field of each object in a JSON array.
#[track_caller]
pub fn column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[track_caller]
pub fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[track_caller]
pub fn signal(pid: i32, signal: Signal) {
    try_signal(pid, signal).unwrap();
}

/// For a process that may have gone.
#[track_caller]
pub fn try_signal(pid: i32, signal: Signal) -> nix::Result<()> {
    assert!(pid > 1);
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal)
}

/// Returns once the process has gone.
#[track_caller]
pub fn kill(pid: i32) {
    signal(pid, SIGKILL);
    eventually("the killed process goes", || !is_alive(pid));
}

/// Returns once the process has stopped.
#[track_caller]
pub fn stop(pid: i32) {
    signal(pid, SIGSTOP);
    eventually("the process stops", || proc_status(pid, "State").is_some_and(|state| state.starts_with('T')));
}

/// A line of /proc/PID/status.
pub fn proc_status(pid: i32, field: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().to_owned()))
}

/// A process whose first thread has ended keeps its descriptors until the others have too.
pub fn is_alive(pid: i32) -> bool {
    proc_status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
        || proc_status(pid, "Threads").is_some_and(|threads| threads.parse().is_ok_and(|count: u32| count > 1))
}

/// The names in a folder, sorted. None at all if it is missing.
pub fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

pub fn chmod(path: impl AsRef<Path>, mode: u32) {
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).unwrap();
}

pub fn make_fifo(path: impl AsRef<Path>) {
    nix::unistd::mkfifo(path.as_ref(), nix::sys::stat::Mode::from_bits_truncate(0o622)).unwrap();
}

/// Makes a FIFO and keeps it open, which is how an entry in the lock folder shows that it lives.
pub fn lifeline(path: impl AsRef<Path>) -> std::fs::File {
    make_fifo(&path);
    std::fs::File::options().read(true).write(true).open(path).unwrap()
}

/// The writing end of a pipe that nobody reads.
pub fn closed_pipe() -> std::io::PipeWriter {
    let (_, mut writer) = std::io::pipe().unwrap();
    // A fork on another thread has the reading end until its exec.
    eventually("the pipe is closed", || std::io::Write::write(&mut writer, b" ").is_err());
    writer
}

/// Returns in a later clock tick, which is the unit of a process's start time.
pub fn clock_ticks() {
    let start = std::time::Instant::now();
    eventually("the clock moves on", || start.elapsed().as_millis() > 20);
}
