//! Reads `environ` and `cmdline` in /proc. The kernel takes these from the process's own memory, so a read waits for
//! as long as that process is stuck in a driver, or on a dead file server.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::SigSet;

use super::read_proc_file;
use super::signals::BlockedSignals;

const TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout while another read is stuck. Once one process is stuck, its fellow workers usually are too.
const TIMEOUT_WHILE_STUCK: Duration = Duration::from_millis(200);

/// The path and the thread of each read that has timed out and not finished yet.
static STUCK: Mutex<Vec<(String, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// Reads these files on a thread, so that we can give up on a read that hangs.
///
/// Starting a thread costs far more than a read, so one thread serves many reads.
#[derive(Default)]
pub struct MemoryFiles(Cell<Option<Reader>>);

struct Reader {
    paths: Sender<String>,
    answers: Receiver<Option<Vec<u8>>>,
    thread: JoinHandle<()>,
}

impl MemoryFiles {
    /// Reads `/proc/PID/FILE`. None if that fails or times out.
    pub(super) fn read(&self, pid: i32, file: &str) -> Option<Vec<u8>> {
        let path = format!("/proc/{pid}/{file}");
        let mut stuck = STUCK.lock().ok()?;
        stuck.retain(|(_, thread)| !thread.is_finished());
        if stuck.iter().any(|(other, _)| *other == path) {
            return None;
        }
        // At the limit on processes no thread can start, so read without one.
        let Some(reader) = self.0.take().or_else(Reader::start) else { return read_proc_file(&path) };
        reader.paths.send(path.clone()).ok()?;
        match reader.answers.recv_timeout(if stuck.is_empty() { TIMEOUT } else { TIMEOUT_WHILE_STUCK }) {
            Ok(bytes) => {
                self.0.set(Some(reader));
                bytes
            }
            Err(_) => {
                stuck.push((path, reader.thread));
                None
            }
        }
    }
}

/// Ends the thread, because `--confine` cannot make a user namespace while the process has other threads.
impl Drop for MemoryFiles {
    fn drop(&mut self) {
        if let Some(Reader { paths, thread, .. }) = self.0.take() {
            drop(paths);
            let _ = thread.join();
        }
    }
}

impl Reader {
    fn start() -> Option<Reader> {
        let (paths, requests) = mpsc::channel::<String>();
        let (reply, answers) = mpsc::channel();
        let serve = move || {
            for path in &requests {
                let _ = reply.send(read_proc_file(&path));
            }
        };
        // The thread inherits this mask. If it gets stuck and stays, it must not take the signals that we catch later.
        let _blocked = BlockedSignals::new(&SigSet::all());
        let thread = thread::Builder::new().stack_size(64 * 1024).spawn(serve).ok()?;
        Some(Reader { paths, answers, thread })
    }
}
