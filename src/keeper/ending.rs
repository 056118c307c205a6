//! Ends a job: one line on why, SIGTERM, and SIGKILL after the grace.

use std::io::Write;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::job::{Census, Job, Tracker, windows};
use crate::ledger::Cause;
use crate::sys::process::{Process, ProcessId};
use crate::{sys, text};

/// From SIGTERM to SIGKILL.
pub const GRACE: Duration = Duration::from_secs(30);

pub struct Ending {
    cause: Cause,
    kill_at: Instant,
    /// Nested runs, whose own keepers tell them. Many programs take a second SIGTERM for "skip the checkpoint".
    nested: Vec<Job>,
    /// Those that have been told and may still live. None before the first.
    told: Option<Vec<ProcessId>>,
}

pub struct Progress {
    /// The processes that were told in this step.
    pub told: Vec<ProcessId>,
    /// A process to wait for, and until when. None once all have gone.
    pub waiting_for: Option<(Option<Process>, Instant)>,
}

impl Ending {
    pub fn new(cause: Cause, nested: Vec<Job>) -> Ending {
        Ending { cause, kill_at: Instant::now() + GRACE, nested, told: None }
    }

    /// Signals whoever is due. `on_gpus` gives the pids on the job's GPUs.
    pub fn press(&mut self, tracker: &mut Tracker, command: &Process, on_gpus: impl FnOnce() -> Vec<i32>) -> Progress {
        let killing = Instant::now() >= self.kill_at;
        let until = if killing { Instant::now() + Duration::from_secs(1) } else { self.kill_at };
        // What they start while tidying up is left in peace until they have gone.
        if let Some(told) = self.told.as_mut().filter(|_| !killing) {
            while let Some(last) = told.last() {
                match last.open() {
                    Some(process) => return Progress { told: Vec::new(), waiting_for: Some((Some(process), until)) },
                    None => told.pop(),
                };
            }
        }

        let mut targets = tracker.processes();
        let spared = windows::spared(&tracker.job, &targets, on_gpus);
        targets.retain(|process| !spared.contains(&process.pid));
        // Where /proc is missing or another namespace's, the command is all that can be reached.
        let unlisted = Some(command).filter(|_| !sys::procfs::is_ours() && !command.has_ended());
        if self.told.is_none() && (!targets.is_empty() || !command.has_ended()) {
            let words = format!("ending job {}: {}", tracker.job.id, self.cause);
            match targets.iter().find_map(|process| process.open()) {
                Some(oldest) if command.has_ended() => tell(&oldest, &words),
                _ => tell(command, &words),
            }
        }
        let census = Census::default();
        let is_ours_to_tell = |process: &&ProcessId| !self.nested.iter().any(|job| job.includes(&census, process.pid));
        let due: Vec<_> = targets.iter().filter(|process| killing || is_ours_to_tell(process)).collect();
        let send = |process: &Process| {
            process.signal(if killing { Signal::SIGKILL } else { Signal::SIGTERM });
            // A stopped process would not act on the SIGTERM.
            process.signal(Signal::SIGCONT);
        };
        // One at a time, as a job can have more processes than we may have descriptors.
        due.into_iter().filter_map(|process| process.open()).for_each(|process| send(&process));
        unlisted.into_iter().for_each(send);
        self.told = Some(targets.clone());
        let next = targets.last().map(|last| last.open()).or(unlisted.map(|command| Process::open(command.pid)));
        Progress { waiting_for: next.map(|next| (next, until)), told: targets }
    }
}

/// Writes one line on a process's stderr, if that can be done.
pub fn tell(process: &Process, words: &str) {
    let Some(process) = Process::open(process.pid).filter(|_| !process.has_ended()) else { return };
    let line = format!("gpulock: {}\n", text::inert(words));
    // On a thread, because a full pipe or a dead file server must not put off the end.
    let (done, finished) = std::sync::mpsc::channel();
    let write = move || done.send(process.stderr().map(|mut stderr| stderr.write_all(line.as_bytes())));
    if std::thread::Builder::new().spawn(write).is_ok() {
        let _ = finished.recv_timeout(Duration::from_secs(1));
    }
}
