//! Reads `environ` and `cmdline` in /proc. The kernel takes these from the process's own memory, so a read waits for
//! as long as that process is stuck in a driver, or on a dead file server.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::signal::SigSet;

use super::read_proc_file;
use super::signals::Blocked;

const PATIENCE: Duration = Duration::from_secs(2);
/// Once one process is stuck, its fellow workers usually are too.
const PATIENCE_AFTER_ONE: Duration = Duration::from_millis(200);

/// The reads that have not come back, each with its path.
static STUCK: Mutex<Vec<(String, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// Reads on a thread, which can be given up on. Starting that costs far more than a read, so one serves many.
#[derive(Default)]
pub struct MemoryFiles(Cell<Option<Reader>>);

struct Reader {
    paths: Sender<String>,
    answers: Receiver<Option<Vec<u8>>>,
    thread: JoinHandle<()>,
}

impl MemoryFiles {
    /// None if it cannot be read, or not in good time.
    pub(super) fn read(&self, pid: i32, file: &str) -> Option<Vec<u8>> {
        let path = format!("/proc/{pid}/{file}");
        let mut stuck = STUCK.lock().ok()?;
        stuck.retain(|(_, thread)| !thread.is_finished());
        if stuck.iter().any(|(other, _)| *other == path) {
            return None;
        }
        // At the limit on processes there is no thread to be had.
        let Some(reader) = self.0.take().or_else(Reader::start) else { return read_proc_file(&path) };
        reader.paths.send(path.clone()).ok()?;
        match reader.answers.recv_timeout(if stuck.is_empty() { PATIENCE } else { PATIENCE_AFTER_ONE }) {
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

/// No thread is left behind, as `--confine` cannot make a user namespace beside one.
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
        let ((paths, asked), (reply, answers)) = (mpsc::channel::<String>(), mpsc::channel());
        let serve = move || asked.iter().for_each(|path| drop(reply.send(read_proc_file(&path))));
        // A thread that stays must not get the signals that we catch later.
        let _blocked = Blocked::new(&SigSet::all());
        let thread = thread::Builder::new().stack_size(64 * 1024).spawn(serve).ok()?;
        Some(Reader { paths, answers, thread })
    }
}
