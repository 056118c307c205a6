//! Writes a job's entry in the history. A thread does the writing, because a home folder on a dead server must not
//! keep a GPU reserved.

use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::messages::CommandEnd;
use crate::config::Config;
use crate::gpu::MeasuredUse;
use crate::history::{History, HistoryEntry, Outcome};
use crate::reserve::Grant;
use crate::sys::channel::Channel;

/// A message from the keeper to the thread that writes.
enum HistoryUpdate {
    Alive { time: Timestamp, used: Option<Vec<MeasuredUse>> },
    Ended { time: Timestamp, outcome: Option<Outcome>, status: Option<u8>, used: Option<Vec<MeasuredUse>> },
}

pub struct HistoryWriter {
    updates: Sender<HistoryUpdate>,
    /// None if the thread could not be started.
    thread: Option<JoinHandle<()>>,
}

impl HistoryWriter {
    /// Starts the thread, which first records that the job has begun.
    pub fn begin(config: &Config, grant: &Grant) -> HistoryWriter {
        let parent = grant.to_supervisor.clone();
        let history = History::new(config);
        let mut entry = entry_of(grant);
        let (updates, inbox) = mpsc::channel();
        let write = move || {
            let line = history.begin(&entry);
            let mut figures_line = None;
            for update in inbox {
                match update {
                    HistoryUpdate::Alive { time, used } => {
                        entry.used = used;
                        if let Some(line) = &line {
                            line.set_last_seen(time);
                            history.note_figures(&entry, &mut figures_line);
                        }
                    }
                    HistoryUpdate::Ended { time, outcome, status, used } => {
                        let seen = parent.as_deref().and_then(read_end_from);
                        let status = status.or(seen.map(|seen| seen.status));
                        let is_interrupted = seen.is_some_and(|seen| seen.is_interrupted);
                        entry.ended = Some(time);
                        entry.outcome = outcome.or(status.filter(|_| !is_interrupted).map(Outcome::of_status));
                        entry.exit_status = status;
                        entry.used = used;
                        return history.end(&entry);
                    }
                }
            }
        };
        HistoryWriter { updates, thread: std::thread::Builder::new().stack_size(256 * 1024).spawn(write).ok() }
    }

    /// Records that the job still runs. Its hours and figures then count even if its keeper is killed, as Slurm does.
    pub fn note_alive(&self, used: Option<Vec<MeasuredUse>>) {
        let _ = self.updates.send(HistoryUpdate::Alive { time: Timestamp::now(), used });
    }

    /// Records the job's end. If no outcome is given, the exit status decides the outcome.
    pub fn note_end(&self, outcome: Option<Outcome>, status: Option<u8>, used: Option<Vec<MeasuredUse>>) {
        let _ = self.updates.send(HistoryUpdate::Ended { time: Timestamp::now(), outcome, status, used });
    }

    /// Returns once the end is written.
    pub fn finish(self) {
        if let Some(thread) = self.thread {
            let _ = thread.join();
        }
    }
}

fn read_end_from(parent: &Channel) -> Option<CommandEnd> {
    parent.receive_by(Instant::now() + Duration::from_secs(10))
}

fn entry_of(grant: &Grant) -> HistoryEntry {
    let claim = &grant.claim;
    let job = &claim.label.job;
    HistoryEntry {
        version: crate::history::VERSION,
        id: claim.id,
        parent: grant.ancestors.last().copied(),
        command: job.command.clone(),
        note: job.note.clone(),
        gpus: claim.gpus(),
        ids: grant.gpus.iter().map(|gpu| gpu.id()).collect(),
        share: claim.share(),
        queued: job.queued,
        started: claim.label.since,
        ended: None,
        priority: Some(grant.priority),
        outcome: None,
        exit_status: None,
        used: None,
        last_seen: None,
    }
}
