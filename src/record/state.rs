//! A submitted job's states, and what a crash makes of each.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::exit;
use crate::sys::process::ProcessId;
use crate::sys::procfs;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum JobState {
    /// In the queue, between two tries, or behind a job that it follows.
    Waiting,
    Running,
    /// It had not started, and the host lost it. It stays so until it is resumed or cancelled.
    Paused,
    Ok,
    Failed,
    TimeLimit,
    Cancelled,
    /// It was idle, and was ended for another job.
    Reclaimed,
    /// It was running at a shutdown, or when its supervisor was killed.
    Interrupted,
    /// A job that it was to follow did not succeed.
    Skipped,
}

impl JobState {
    /// What the state becomes when the job's supervisor, and all else of the job, has gone without a word.
    pub fn after_crash(self) -> JobState {
        match self {
            JobState::Waiting => JobState::Paused,
            JobState::Running => JobState::Interrupted,
            JobState::Paused
            | JobState::Ok
            | JobState::Failed
            | JobState::TimeLimit
            | JobState::Cancelled
            | JobState::Reclaimed
            | JobState::Interrupted
            | JobState::Skipped => self,
        }
    }

    /// Whether the job goes on by itself.
    pub fn is_active(self) -> bool {
        matches!(self, JobState::Waiting | JobState::Running)
    }

    pub fn has_ended(self) -> bool {
        !self.is_active() && self != JobState::Paused
    }

    /// Whether `--failed` takes the job.
    pub fn has_failed(self) -> bool {
        self.has_ended() && !matches!(self, JobState::Ok | JobState::Cancelled)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// The part of a record that changes.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct JobProgress {
    pub state: JobState,
    pub reason: Option<String>,
    /// How often the command has started, reruns included.
    pub tries: u32,
    pub retries_left: u32,
    pub exit_status: Option<u8>,
    /// When it last went to the back of the queue. `resume` keeps this order.
    pub queued: Timestamp,
    /// The start of its last try, and that try's GPUs.
    pub started: Option<Timestamp>,
    pub gpus: Option<String>,
    pub ended: Option<Timestamp>,
    /// Its owner knows how it ended, so `wait --mine` leaves it out.
    pub reported: bool,
    /// Only while it runs.
    pub command: Option<CommandProcess>,
    /// It has yet to join the queue, because of the jobs that it follows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub follows: bool,
}

impl JobProgress {
    /// A job that joins the queue now.
    pub fn waiting(tries: u32, retries_left: u32) -> JobProgress {
        JobProgress {
            state: JobState::Waiting,
            reason: None,
            tries,
            retries_left,
            exit_status: None,
            queued: Timestamp::now(),
            started: None,
            gpus: None,
            ended: None,
            reported: false,
            command: None,
            follows: false,
        }
    }

    /// Whether the job is one for `resume`.
    pub fn is_resumable(&self, is_preemptible: bool) -> bool {
        match self.state {
            JobState::Paused => true,
            JobState::Interrupted => is_preemptible || self.retries_left > 0,
            _ => false,
        }
    }

    /// The job leaves its present state for one in which nothing of it runs.
    pub fn stop(&mut self, state: JobState, reason: Option<String>) {
        self.state = state;
        self.reason = reason;
        self.ended = state.has_ended().then(Timestamp::now);
        self.command = None;
    }

    /// The progress of an active job of which nothing is left. Nobody knows when that happened.
    pub(super) fn after_crash(&self) -> JobProgress {
        let reason = match &self.command {
            Some(command) if command.is_of_this_boot() => "gpulock's processes were killed",
            Some(_) => "the host went down",
            None => "the host went down, or gpulock's processes were killed",
        };
        JobProgress { state: self.state.after_crash(), reason: Some(reason.to_owned()), command: None, ..self.clone() }
    }

    /// The status that `wait` exits with. Exit 0 after SIGTERM is not a success.
    pub fn status_for_wait(&self) -> u8 {
        let failure = self.exit_status.filter(|status| *status != exit::OK);
        match self.state {
            JobState::Ok | JobState::Failed => self.exit_status.unwrap_or(exit::FAILED),
            JobState::TimeLimit | JobState::Cancelled | JobState::Reclaimed => failure.unwrap_or(exit::TERMINATED),
            JobState::Interrupted => failure.unwrap_or(exit::FAILED),
            JobState::Waiting | JobState::Running | JobState::Paused | JobState::Skipped => exit::FAILED,
        }
    }
}

/// A running command's process. A pid means something only in one boot and one pid namespace.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CommandProcess {
    boot: String,
    namespace: Option<u64>,
    process: ProcessId,
}

impl CommandProcess {
    pub fn of(process: ProcessId) -> CommandProcess {
        CommandProcess { boot: procfs::boot_id(), namespace: procfs::pid_namespace(), process }
    }

    pub(super) fn is_of_this_boot(&self) -> bool {
        self.boot == procfs::boot_id()
    }

    /// The process. Its pid is 0, which no process has, if the pid is of another namespace.
    pub fn process(&self) -> ProcessId {
        let pid = if self.namespace == procfs::pid_namespace() { self.process.pid } else { 0 };
        ProcessId { pid, ..self.process }
    }
}
