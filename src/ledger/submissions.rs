//! Submitted jobs: a lifeline for each, which lasts through all its tries. Only its owner and root can write to it.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::lifeline::is_fifo;
use super::ownership::under_a_free_name;
use super::{Cause, Id, JobKey, Ledger, names};
use crate::sys;

const MODE: u32 = 0o1600;
const CANCELLED: u32 = 0o5600;
/// A status that nobody has waited for is dropped after this many seconds.
const KEPT_FOR: i64 = 7 * 86400;

pub struct Submission {
    pub job: JobKey,
    name: String,
    /// Once it has ended, and until that has been reported.
    pub status: Option<u8>,
    /// When it was submitted, or when it ended.
    pub changed: (i64, i64),
}

/// What a job's processes tell the one that stays with it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum JobEvent {
    Refused,
    Started,
    Ended(Cause),
    /// The command had finished, but what it left running was ended.
    LeftoversEnded,
    /// Its owner did not ask for this, and is yet to learn of it.
    CancelledByRoot,
}

impl Ledger {
    pub fn submit(&self, id: Id) -> Result<OwnSubmission> {
        self.submitted.publish_lifeline(&names::submission(id, None), MODE).map(OwnSubmission)
    }

    /// Live or not, oldest first.
    pub fn submissions(&self) -> Result<Vec<Submission>> {
        let read = |name: &String| {
            let (id, status) = names::parse_submission(name)?;
            let stat = self.submitted.stat(name).ok().filter(is_fifo)?;
            let job = JobKey { id, owner: stat.st_uid };
            Some(Submission { job, name: name.clone(), status, changed: (stat.st_ctime, stat.st_ctime_nsec) })
        };
        let mut all: Vec<_> = self.submitted.entries()?.iter().filter_map(read).collect();
        all.sort_by_key(|submission| submission.changed);
        Ok(all)
    }

    /// A descriptor that wakes poll when the job's last try has ended. None if it has, or if we may not look.
    pub fn watch_submission(&self, job: JobKey) -> Result<Option<File>> {
        self.submitted.owned_by(job.owner).lifeline(&names::submission(job.id, None))
    }

    /// Returns whether the job's last try has ended by the deadline.
    pub fn wait_for_submission(&self, job: JobKey, deadline: Option<Instant>) -> Result<bool> {
        Ok(self.watch_submission(job)?.is_none_or(|lifeline| sys::fd::wait(&[lifeline.as_fd()], deadline)))
    }

    /// Does nothing for a job that was not submitted.
    pub fn tell_supervisor(&self, job: JobKey, event: JobEvent) {
        if let (Ok(Some(mut lifeline)), Ok(line)) = (self.watch_submission(job), serde_json::to_string(&event)) {
            let _ = lifeline.write(format!("\n{line}\n").as_bytes());
        }
    }

    /// No further try of it starts after this.
    pub fn cancel_submission(&self, job: JobKey) -> Result<()> {
        if job.owner != sys::uid() {
            self.tell_supervisor(job, JobEvent::CancelledByRoot);
        }
        if let Some(lifeline) = self.watch_submission(job)? {
            lifeline.set_permissions(Permissions::from_mode(CANCELLED))?;
        }
        Ok(())
    }

    /// Leaves a job's status for `wait`, in a name that takes no space.
    pub fn leave_status(&self, id: Id, status: u8) {
        let _ = under_a_free_name(|tag| {
            let name = names::submission(id, Some(status)) + &names::tag_field(tag);
            Ok(self.submitted.rename(&names::submission(id, None), &name)?)
        });
        let long_ago = jiff::Timestamp::now().as_second() - KEPT_FOR;
        let is_old = |it: &Submission| it.status.is_some() && it.changed.0 < long_ago;
        self.submissions().into_iter().flatten().filter(is_old).for_each(|it| self.forget_submission(&it));
    }

    /// Removes the lifeline of a job of our own that leaves no status.
    pub fn withdraw_submission(&self, id: Id) {
        self.submitted.remove(&names::submission(id, None));
    }

    /// Does nothing for another user's.
    pub fn forget_submission(&self, submission: &Submission) {
        self.submitted.owned_by(sys::uid()).remove(&submission.name);
    }
}

pub struct OwnSubmission(File);

impl OwnSubmission {
    pub fn is_cancelled(&self) -> bool {
        self.0.metadata().is_ok_and(|metadata| metadata.mode() & 0o7777 == CANCELLED)
    }

    /// Those that have come since the last call.
    pub fn events(&self) -> Vec<JobEvent> {
        let mut bytes = [0; 4096];
        let length = (&self.0).read(&mut bytes).unwrap_or(0);
        bytes[..length].split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok()).collect()
    }
}

/// Wakes poll when a note comes.
impl AsFd for OwnSubmission {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
