//! What must be known of a reservation even when its label is lost.
//!
//! It is kept in the mode and the times of the job's lifeline. These take no space, and only the owner and root can
//! set them. Another user can at most `touch` the times, and the keeper puts them back when it is rung.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::sys::stat::futimens;

use super::{Cause, Holder, Kind, Ledger, lifeline};

const HOLD: u32 = 0o100;
/// Why the reservation around this one was ended. With neither bit, an order to end is a cancel.
const TIME_LIMIT: u32 = 0o010;
const PREEMPTED: u32 = 0o001;

/// The start and the end of a time limit, as uptime.
#[derive(Clone, Copy, PartialEq)]
pub struct TimeLimit {
    pub since: Duration,
    pub until: Duration,
}

pub(super) fn mode_for(kind: Kind) -> u32 {
    if kind == Kind::Hold { lifeline::MODE | HOLD } else { lifeline::MODE }
}

pub(super) fn set_time_limit(job: &File, limit: TimeLimit) {
    let _ = futimens(job, &limit.until.into(), &limit.since.into());
}

/// A file's time as uptime. None for a time of day, which is what `touch` leaves.
pub(super) fn as_uptime(seconds: i64, nanos: i64) -> Option<Duration> {
    let time = Duration::new(seconds.try_into().ok()?, nanos.try_into().ok()?);
    (time <= crate::sys::uptime() + crate::units::LONGEST).then_some(time)
}

/// The true cause of an order to end. `claimed` is the one that came with it, which anyone can write.
pub(super) fn true_cause(job: &File, claimed: Option<Cause>) -> Cause {
    match (job.metadata().map_or(0, |metadata| metadata.mode() & (TIME_LIMIT | PREEMPTED)), claimed) {
        (TIME_LIMIT, _) => Cause::TimeLimit,
        (PREEMPTED, Some(cause @ Cause::Preempted { .. })) => cause,
        (PREEMPTED, _) => Cause::Preempted { by: Cause::UNKNOWN_USER },
        _ => Cause::cancelled(claimed),
    }
}

impl Ledger {
    pub(super) fn mark_cause(&self, holder: &Holder, cause: Cause) {
        let bit = match cause {
            Cause::TimeLimit => TIME_LIMIT,
            Cause::Preempted { .. } => PREEMPTED,
            Cause::Cancelled { .. } => return,
        };
        // For reading, as the job may have closed its end.
        let held = self.held.owned_by(holder.owner);
        if let Some(job) = holder.job_names().iter().find_map(|name| held.open(name, OFlag::O_RDONLY))
            && let Ok(metadata) = job.metadata()
        {
            let _ = job.set_permissions(Permissions::from_mode(metadata.mode() | bit));
        }
    }

    pub(super) fn is_marked_as_hold(&self, holder: &Holder) -> bool {
        let held = self.held.owned_by(holder.owner);
        holder.job_names().iter().find_map(|name| held.stat(name)).is_some_and(|stat| stat.st_mode & HOLD != 0)
    }

    pub(super) fn marked_time_limit(&self, holder: &Holder) -> Option<TimeLimit> {
        let [open, _] = holder.job_names();
        let stat = self.held.owned_by(holder.owner).stat(&open)?;
        let since = as_uptime(stat.st_mtime, stat.st_mtime_nsec)?;
        Some(TimeLimit { since, until: as_uptime(stat.st_atime, stat.st_atime_nsec)? })
    }
}
