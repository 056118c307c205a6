//! The lifelines of submitted jobs.
//!
//! Each job has one lifeline, which lasts through all its tries. Only the job's owner and root can write to it.

use std::fs::{File, Permissions};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::lifeline::{self, is_fifo};
use super::ownership::under_a_free_name;
use super::{Cause, Id, JobKey, Ledger, names};
use crate::sys;

const MODE: u32 = 0o1600;
/// The mode of a cancelled job's lifeline.
const CANCELLED: u32 = 0o5600;
/// How long a status is kept if nobody waits for it.
const STATUS_KEPT_SECONDS: i64 = 7 * 86400;

/// A submitted job, as the lock folder shows it.
pub struct Submission {
    pub job: JobKey,
    name: String,
    /// The exit status. It is there from the job's end until `wait` has reported it.
    pub status: Option<u8>,
    /// When the job was submitted, or when it ended, in seconds and nanoseconds.
    ctime: (i64, i64),
}

/// Messages from a job's processes to its supervisor.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum JobEvent {
    /// The request failed before it was queued, and `submit` has been told why.
    Refused,
    /// The job has been given its GPUs.
    Started,
    /// gpulock has ended the job.
    Ended(Cause),
    /// The command had finished, but the processes that it left running were ended.
    LeftoversEnded,
    /// Root has cancelled the job. Its owner did not ask for that, and does not know of it yet.
    CancelledByRoot,
}

impl Ledger {
    /// Makes the lifeline of a newly submitted job.
    pub fn submit(&self, id: Id) -> Result<OwnSubmission> {
        self.submitted.publish_lifeline(&names::submission(id, None), MODE).map(OwnSubmission)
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

    /// A descriptor that wakes poll when the job's last try has ended.
    ///
    /// None if that try has ended already, or if we may not open the lifeline.
    pub fn watch_submission(&self, job: JobKey) -> Result<Option<File>> {
        self.submitted.owned_by(job.owner).lifeline(&names::submission(job.id, None))
    }

    /// Sleeps until the job's last try has ended. Returns false if the deadline comes first.
    pub fn wait_for_submission(&self, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
        Ok(self.watch_submission(job)?.is_none_or(|lifeline| sys::fd::wait(&[lifeline.as_fd()], deadline)))
    }

    /// Sends an event to the job's supervisor. Does nothing for a job that was not submitted.
    pub fn tell_supervisor(&self, job: JobKey, event: JobEvent) {
        if let Ok(Some(lifeline)) = self.watch_submission(job) {
            lifeline::write_message(&lifeline, &event);
        }
    }

    /// Marks the job as cancelled, so that no further try starts.
    pub fn cancel_submission(&self, job: JobKey) -> Result<()> {
        if job.owner != sys::uid() {
            self.tell_supervisor(job, JobEvent::CancelledByRoot);
        }
        if let Some(lifeline) = self.watch_submission(job)? {
            lifeline.set_permissions(Permissions::from_mode(CANCELLED))?;
        }
        Ok(())
    }

    /// Leaves a job's status for `wait`. The status goes into the lifeline's name, which takes no space.
    pub fn leave_status(&self, id: Id, status: u8) {
        let _ = under_a_free_name(|tag| {
            let name = names::submission(id, Some(status)) + &names::tag_field(tag);
            Ok(self.submitted.rename(&names::submission(id, None), &name)?)
        });
        self.forget_old_statuses();
    }

    fn forget_old_statuses(&self) {
        let long_ago = jiff::Timestamp::now().as_second() - STATUS_KEPT_SECONDS;
        for submission in self.submissions().unwrap_or_default() {
            let (changed_at, _) = submission.ctime;
            if submission.status.is_some() && changed_at < long_ago {
                self.forget_submission(&submission);
            }
        }
    }

    /// Removes the lifeline of one of our own jobs, and leaves no status.
    pub fn withdraw_submission(&self, id: Id) {
        self.submitted.remove(&names::submission(id, None));
    }

    /// Removes a submitted job from the lock folder. Does nothing for another user's job.
    pub fn forget_submission(&self, submission: &Submission) {
        self.submitted.owned_by(sys::uid()).remove(&submission.name);
    }
}

/// The supervisor's end of a submitted job's lifeline.
pub struct OwnSubmission(File);

impl OwnSubmission {
    pub fn is_cancelled(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| metadata.mode() & 0o7777 == CANCELLED)
    }

    /// The events that have come since the last call.
    pub fn events(&self) -> Vec<JobEvent> {
        lifeline::read_messages(&self.0).unwrap_or_default()
    }
}

/// The descriptor wakes poll when an event comes.
impl AsFd for OwnSubmission {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
