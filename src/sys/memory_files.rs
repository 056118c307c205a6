//! Reads `environ` and `cmdline` in /proc. The kernel takes these from the process's own memory, so a read waits for
//! as long as that process is stuck in a driver, or on a dead file server.

use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::SigSet;

use super::procfs::read_bytes;
use super::signals::Blocked;

const PATIENCE: Duration = Duration::from_secs(2);
/// Once one process is stuck, its fellow workers usually are too.
const PATIENCE_AFTER_ONE: Duration = Duration::from_millis(200);

/// The reads that have not come back, each with its path.
static STUCK: Mutex<Vec<(String, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// None if it cannot be read, or not in good time.
pub(super) fn read(pid: i32, file: &str) -> Option<Vec<u8>> {
    let path = format!("/proc/{pid}/{file}");
    let mut stuck = STUCK.lock().ok()?;
    stuck.retain(|(_, reader)| !reader.is_finished());
    if stuck.iter().any(|(other, _)| *other == path) {
        return None;
    }
    let ((sender, answer), copy) = (mpsc::sync_channel(1), path.clone());
    // A thread that stays must not get the signals that we catch later.
    let blocked = Blocked::new(&SigSet::all());
    let reader = thread::Builder::new().stack_size(64 * 1024).spawn(move || drop(sender.send(read_bytes(&copy))));
    drop(blocked);
    // At the limit on processes there is no thread to be had.
    let Ok(reader) = reader else { return read_bytes(&path) };
    match answer.recv_timeout(if stuck.is_empty() { PATIENCE } else { PATIENCE_AFTER_ONE }) {
        Err(RecvTimeoutError::Timeout) => {
            stuck.push((path, reader));
            None
        }
        bytes => reader.join().ok().and(bytes.ok()?),
    }
}
