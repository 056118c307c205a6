//! The lifelines of submitted jobs, through which others reach a job's supervisor.
//!
//! A job has two, and they last through all its tries. One is in the lock folder, for root, stand-in keepers and older
//! releases. The other is beside the job's record. Only the job's owner and root can write to either.

use std::fs::{File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::fcntl::OFlag;
use nix::sys::stat::{FileStat, fstat, futimens};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use super::folder::Folder;
use super::lifeline::{self, is_fifo};
use super::ownership::under_a_free_name;
use super::timing::as_uptime;
use super::{Cause, Id, JobKey, Ledger, names, orders};
use crate::sys;

const MODE: u32 = 0o1600;
/// The mode of a cancelled job's lifeline.
const CANCELLED: u32 = 0o5600;
/// The same, if root has cancelled a parked job. Nobody reads that job's lifeline, so a message would be lost.
const CANCELLED_BY_ROOT: u32 = 0o5700;

/// What others have asked of a job. They set it on the job's lifeline, dead or alive.
#[derive(Clone, Copy, Default)]
pub struct JobMarks {
    pub is_cancelled: bool,
    /// This is known only for a job that was parked then.
    pub is_cancelled_by_root: bool,
    /// When `rerun --next` last moved the job, as uptime. It is the lifeline's access time.
    pub moved_at: Option<Duration>,
}

impl JobMarks {
    pub fn of(lifeline: &FileStat) -> JobMarks {
        let mode = lifeline.st_mode & 0o7777;
        JobMarks {
            is_cancelled: [CANCELLED, CANCELLED_BY_ROOT].contains(&mode),
            is_cancelled_by_root: mode == CANCELLED_BY_ROOT,
            moved_at: as_uptime(lifeline.st_atime, lifeline.st_atime_nsec),
        }
    }
}

/// A submitted job, as the lock folder shows it.
pub struct Submission {
    pub job: JobKey,
    name: String,
    /// The exit status that 0.2 leaves here, from a job's end until `wait` has reported it.
    pub status: Option<u8>,
    /// When the job was submitted, or when it ended, in seconds and nanoseconds.
    ctime: (i64, i64),
}

/// Messages to a job's supervisor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum JobEvent {
    /// gpulock is about to end the job, or has taken it out of the queue.
    Ended(Cause),
    /// After `Ended`: the command had finished by then, but the processes that it left running were ended.
    LeftoversEnded,
    /// After `Ended`: the whole job had finished by then, so nothing was cut short.
    HadFinished,
    /// Root has cancelled the job. Its owner did not ask for that, and does not know of it yet.
    CancelledByRoot,
}

impl Ledger {
    /// Makes a submitted job's lifeline in the lock folder.
    pub fn publish_submission(&self, id: Id) -> Result<SupervisorInbox> {
        // The id of a job that runs again is known beforehand, so a stranger may have taken its name.
        under_a_free_name(|tag| SupervisorInbox::publish(&self.submitted, names::submission(id, tag)))
    }

    /// Removes a lifeline that `publish_submission` made.
    pub fn withdraw_submission(&self, inbox: SupervisorInbox) {
        self.submitted.owned_by(sys::uid()).remove(&inbox.name);
    }

    /// All submitted jobs in the lock folder, live or not, oldest first.
    pub fn submissions(&self) -> Result<Vec<Submission>> {
        let read = |name: &String| {
            let (id, status) = names::parse_submission(name)?;
            let stat = self.submitted.stat(name).ok().filter(is_fifo)?;
            let job = JobKey { id, owner: stat.st_uid };
            Some(Submission { job, name: name.clone(), status, ctime: (stat.st_ctime, stat.st_ctime_nsec) })
        };
        let mut all: Vec<_> = self.submitted.list_and_sweep()?.iter().filter_map(read).collect();
        all.sort_by_key(|submission| submission.ctime);
        Ok(all)
    }

    /// Whether the supervisor behind this lifeline lives. False too if we may not open the lifeline.
    pub fn is_supervised(&self, submission: &Submission) -> Result<bool> {
        Ok(self.submitted.owned_by(submission.job.owner).lifeline(&submission.name)?.is_some())
    }

    /// The job's supervisor. None if it has none, or if we may not open its lifeline.
    pub fn supervisor_of(&self, job: JobKey) -> Result<Option<SupervisorLine>> {
        let files = self.submitted.owned_by(job.owner);
        let usual = names::submission(job.id, None);
        let mut lifeline = files.lifeline(&usual)?;
        if lifeline.is_none() {
            for tagged in self.submitted.names()?.iter().filter(|name| name.starts_with(&usual)) {
                lifeline = lifeline.or(files.lifeline(tagged)?);
            }
        }
        Ok(lifeline.map(SupervisorLine))
    }

    /// Removes a submitted job from the lock folder. Does nothing for another user's job.
    pub fn forget_submission(&self, submission: &Submission) {
        self.submitted.owned_by(sys::uid()).remove(&submission.name);
    }

    /// Removes the chosen jobs of ours. With no record, a dead lifeline would look like a lost job of 0.2.
    pub fn forget_submissions(&self, is_chosen: impl Fn(Id) -> bool) -> Result<()> {
        for submission in self.submissions()?.iter().filter(|submission| is_chosen(submission.job.id)) {
            self.forget_submission(submission);
        }
        Ok(())
    }
}

/// The writing end of a submitted job's lifeline.
pub struct SupervisorLine(pub File);

impl SupervisorLine {
    /// Opens this user's lifeline, even if its supervisor has gone. It looks alive for as long as it is open.
    pub fn even_if_dead(folder: &Folder, name: &str, owner: u32) -> Option<SupervisorLine> {
        let file = folder.open(name, OFlag::O_RDWR).ok()?;
        let stat = fstat(&file).ok()?;
        (is_fifo(&stat) && stat.st_uid == owner).then_some(SupervisorLine(file))
    }

    pub fn tell(&self, event: JobEvent) {
        lifeline::write_message(&self.0, &event);
    }

    /// Marks the job as cancelled, so that no further try starts.
    pub fn cancel(&self, is_parked: bool) -> Result<()> {
        let is_by_root = self.0.metadata()?.uid() != sys::uid();
        if is_by_root {
            self.tell(JobEvent::CancelledByRoot);
        }
        let mode = if is_by_root && is_parked { CANCELLED_BY_ROOT } else { CANCELLED };
        self.0.set_permissions(Permissions::from_mode(mode))?;
        self.ring();
        Ok(())
    }

    /// Marks the job to go before its user's others.
    pub fn move_to_front(&self) -> Result<()> {
        Ok(futimens(&self.0, &sys::uptime().into(), &TimeSpec::UTIME_OMIT)?)
    }

    pub fn ring(&self) {
        orders::ring(&self.0);
    }

    /// Sleeps until the supervisor has gone. Returns false if the deadline comes first.
    pub fn ends_by(&self, deadline: Option<Instant>) -> bool {
        sys::fd::wait(&[self.0.as_fd()], deadline)
    }
}

/// The supervisor's end of a submitted job's lifeline.
pub struct SupervisorInbox {
    lifeline: File,
    name: String,
}

impl SupervisorInbox {
    pub fn publish(folder: &Folder, name: String) -> Result<SupervisorInbox> {
        folder.publish_lifeline(&name, MODE).map(|lifeline| SupervisorInbox { lifeline, name })
    }

    /// Brings a dead lifeline of ours back to life. It keeps its marks.
    pub fn revive(folder: &Folder, name: String) -> Option<SupervisorInbox> {
        let SupervisorLine(lifeline) = SupervisorLine::even_if_dead(folder, &name, sys::uid())?;
        lifeline::keep_access_time(&lifeline);
        lifeline::shrink(&lifeline);
        Some(SupervisorInbox { lifeline, name })
    }

    pub fn marks(&self) -> JobMarks {
        fstat(&self.lifeline).map(|stat| JobMarks::of(&stat)).unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn inode(&self) -> Option<u64> {
        Some(self.lifeline.metadata().ok()?.ino())
    }

    /// Whether the lifeline has lost its name, so that nobody can find it.
    pub fn is_removed(&self) -> bool {
        self.lifeline.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    /// The events that have come since the last call.
    pub fn events(&self) -> Vec<JobEvent> {
        lifeline::read_messages(&self.lifeline).unwrap_or_default()
    }
}

/// The descriptor wakes poll when an event comes.
impl AsFd for SupervisorInbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }
}
