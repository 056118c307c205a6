//! All that is done for releases 0.1 and 0.2, which may share a host with this one.
//!
//! To drop that support, delete this file and each use of it that the compiler then names. docs/protocol.md says what
//! users see of those releases. These differences need no code, as their jobs look like jobs that lost a file:
//!
//! - Neither release has a marks file, and both rename `ID.job` when they close it.
//! - Their labels lack some fields, which are optional for that reason. A waiter of 0.1 has no `Terms`.
//! - 0.1 reads no label past 64 KiB, so a reservation's label stays within that.
//! - A waiter of 0.1 rings nobody when it is served, so the first waiter polls while anyone is being served.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use nix::sys::signal::Signal;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

use super::lockfile::try_lock;
use super::names::SHAPE_PREFIX;
use super::timing::as_uptime;
use super::{
    BRIEF_WAIT, HEARTBEAT, Id, JobKey, JobLabel, LockMode, Obstacle, Place, QueueEntry, Reservation, ReservationLabel,
    TicketLabel, WaitState, lifeline,
};
use crate::gpu::Uuid;
use crate::sys::process::Process;
use crate::sys::procfs;
use crate::{rules, units};

// Settings. 0.1 reads the host's file but not the host's folder, and refuses a key that it does not know.

/// The rules that 0.2 knows. It too refuses any other key in the host's file.
const RULES_OF_0_2: [&str; 6] =
    ["order", "short_job", "max_gpus_per_user", "max_priority", "default_time_limit", "max_time_limit"];

/// Returns a warning if an older release cannot run with this key in the host's file.
pub fn check_key_in_host_file(key: &str, file: &str, folder: &str) -> Option<String> {
    let releases = if RULES_OF_0_2.contains(&key) { "0.1" } else { "0.1 and 0.2" };
    let warning = || format!("gpulock {releases} cannot run while {key} is in {file}; move it to {folder}");
    rules::is_key(key).then(warning)
}

/// Checks a key that is set in the host's folder. Fails or returns a warning if 0.1 would need to see that key.
pub fn check_key_in_host_folder(key: &str, file: &str, folder: &str) -> Result<Option<String>> {
    match key {
        "dir" => bail!("gpulock 0.1 would not see it here, and so hand out the GPUs again; move it to {file}"),
        "exclude" => Ok(Some(format!("gpulock 0.1 does not see {key} in {folder}; move it to {file}"))),
        _ => Ok(None),
    }
}

// Waiters of 0.1. They do not plan for others, ring nobody, and cannot be rung. Each waits for every earlier ticket.

/// Whether the ticket is of 0.1. That release uses all the bits of a shape for its hash, so the prefix is missing.
pub fn is_0_1(place: &Place) -> bool {
    place.shape >> 40 != SHAPE_PREFIX
}

pub fn is_any_waiter_0_1(entries: &[QueueEntry]) -> bool {
    entries.iter().any(|entry| entry.is_awake && is_0_1(&entry.place))
}

/// Whether this waiter must be served in order of arrival.
///
/// A waiter of 0.1 waits for every earlier ticket. If an earlier ticket waited for it too, neither would ever start.
pub fn needs_arrival_order(place: &Place) -> bool {
    is_0_1(place)
}

/// How often the keeper of a job that gives way plans without being rung. A waiter of 0.1 never rings it, and one of
/// 0.2 does not if the job is only idle.
pub const PLAN_UNRUNG_EVERY: Duration = HEARTBEAT;

/// The modification time that a heartbeat gives a ticket. 0.1 needs a time of day there to see that a waiter is awake.
pub(super) const TICKET_MTIME: TimeSpec = TimeSpec::UTIME_NOW;

/// The time since the last heartbeat of a waiter of 0.1. None for any other waiter.
pub(super) fn ticket_age(place: &Place, lifeline: &Metadata) -> Option<Duration> {
    let modified = lifeline.modified().ok().filter(|_| is_0_1(place))?;
    Some(SystemTime::now().duration_since(modified).unwrap_or_else(|ahead| ahead.duration()))
}

/// Cancels a waiter of 0.1 by SIGTERM, because it takes no orders. Does nothing for any other waiter.
pub(super) fn signal_waiter_of_0_1(place: &Place, owner: u32, lifeline: &File) -> Result<()> {
    if !is_0_1(place) {
        return Ok(());
    }
    // The waiter is the process that keeps this very ticket alive.
    let ticket = procfs::file_id(&lifeline.metadata()?);
    let has_ticket = |pid: i32| procfs::files_open_for_reading(pid, &place.id.to_string()).contains(&ticket);
    let pids = procfs::pids().into_iter().filter(|pid| procfs::owner(*pid) == Some(owner) && has_ticket(*pid));
    // Check again once the process is open, in case its pid has just gone to another process.
    if let Some(process) = pids.filter_map(Process::open).find(|process| has_ticket(process.pid)) {
        process.signal(Signal::SIGTERM);
    }
    Ok(())
}

/// Lists in a waiter's label the GPUs that obstacles keep it from. Returns whether the list has changed.
///
/// 0.1 reads no `Obstacle`. Without this list, it would wait behind that waiter for GPUs that the waiter cannot use.
pub fn list_blocked(label: &mut TicketLabel, blocked: Vec<Uuid>) -> bool {
    let is_change = !lists_blocked(label, &blocked);
    label.want.busy = blocked;
    is_change
}

/// Whether `list_blocked` has put exactly these GPUs in the label.
pub fn lists_blocked(label: &TicketLabel, blocked: &[Uuid]) -> bool {
    label.want.busy == blocked
}

/// Whether this is a waiter of 0.1 that says it cannot have the GPU.
///
/// Among waiters with the same shape, the label of the earliest one counts for all.
pub fn says_it_is_blocked(entries: &[QueueEntry], entry: &QueueEntry, gpu: &Uuid) -> bool {
    if !is_0_1(&entry.place) {
        return false;
    }
    let first = entries.iter().find(|other| other.is_awake && other.place.shape == entry.place.shape);
    let Some(label) = first.and_then(|first| first.label.as_ref()) else { return false };
    label.want.busy.contains(gpu) || label.want.locked.contains(gpu)
}

// Jobs of 0.1.

/// The `gpulock-NAME` processes that only 0.1 starts.
pub const HELPERS_OF_0_1: [&str; 4] = ["idle", "sentry", "timer", "confine"];

/// The end of a job's time limit as uptime, from the time of day that 0.1 gives. `now` is the present uptime.
pub fn end_of_limit(label: &ReservationLabel, now: Duration) -> Option<Duration> {
    Some(now.saturating_add(units::time_between(Timestamp::now(), label.until?)))
}

/// Fails if the label has a time limit. Call it for a job with no limit as uptime: only 0.1 gives just a time of day.
pub fn check_is_not_0_1(id: Id, label: Option<&ReservationLabel>) -> Result<()> {
    ensure!(
        label.is_none_or(|label| label.until.is_none()),
        "job {id} was started by gpulock 0.1, which cannot extend\nLet it run out."
    );
    Ok(())
}

// Labels of 0.1 and 0.2. They do not name the job that they describe.

fn is_older(label: &JobLabel) -> bool {
    label.id.is_none()
}

/// Whether a stranger could have moved this label here from another job. If so, the pid in it needs other proof.
pub fn may_be_swapped(label: &JobLabel) -> bool {
    is_older(label)
}

/// Whether an older release's label stands under the name of a newer job. Only newer jobs have marks.
pub(super) fn is_misplaced(label: &JobLabel, has_marks: impl FnOnce() -> bool) -> bool {
    is_older(label) && has_marks()
}

/// Whether the waiter is of an older release. It makes no check before a preemption, so none is waited for.
pub fn never_says_it_is_ready(label: &TicketLabel) -> bool {
    is_older(&label.job)
}

// Waiters and extensions of 0.2.

/// Whether every waiter plans with `--next`. If not, nobody may, or two waiters could each wait for the other.
pub fn all_know_next(entries: &[QueueEntry]) -> bool {
    let mut labels = entries.iter().filter(|entry| entry.is_awake && !entry.is_parked()).flat_map(|entry| &entry.label);
    labels.all(|label| label.terms.as_ref().is_some_and(|terms| terms.knows_next))
}

/// A ticket's mode. The extra bit says that the waiter knows of bookings. Its name cannot say so, because 0.1 does not
/// see a ticket that has a further field.
pub(super) const TICKET_MODE: u32 = lifeline::MODE | KNOWS_BOOKINGS;
const KNOWS_BOOKINGS: u32 = 0o100;

pub(super) fn knows_bookings(ticket: &Metadata) -> bool {
    ticket.mode() & KNOWS_BOOKINGS != 0
}

/// Whether this waiter plans for others, if it is the first that is awake.
pub(super) fn can_be_first(place: &Place) -> bool {
    !is_0_1(place) && !place.is_placeholder()
}

/// The waiter of 0.2 that plans for everyone, beside our own first waiter. If ours rang it, the two could keep each
/// other awake.
pub fn older_first_waiter(entries: &[QueueEntry]) -> Option<JobKey> {
    let first = entries.iter().find(|entry| entry.is_awake && can_be_first(&entry.place))?;
    (!first.knows_bookings).then(|| first.key())
}

/// The description of an obstacle that `list_set_aside` has made.
const SET_ASIDE: &str = "booked or drained";

/// Lists GPUs in a waiter's label as locked, because of a booking. 0.2 then plans as if nobody could have them.
///
/// Without this, its waiters would wait behind a request that cannot start, and leave other GPUs idle.
pub fn list_set_aside(state: &mut WaitState, gpus: &[Uuid]) {
    let as_lock = |gpu: &Uuid| Obstacle { why: SET_ASIDE.to_owned(), ..Obstacle::locked(gpu, None, Duration::ZERO) };
    state.obstacles.extend(gpus.iter().map(as_lock));
}

pub fn is_set_aside(obstacle: &Obstacle) -> bool {
    obstacle.why == SET_ASIDE
}

/// The GPUs that `list_set_aside` has put in a label.
pub fn listed_as_set_aside(label: &TicketLabel) -> impl Iterator<Item = &Uuid> {
    label.state.obstacles.iter().filter(|obstacle| is_set_aside(obstacle)).map(|obstacle| &obstacle.gpu)
}

/// Whether this waiter keeps off the GPUs that any label lists as set aside.
pub fn heeds_set_aside(entry: &QueueEntry) -> bool {
    !entry.knows_bookings && !is_0_1(&entry.place)
}

/// Whether this is a preemptible job of 0.2. It gives way to no drain, nor on a GPU that is listed as set aside.
pub fn plans_its_own_preemption(job: &Reservation) -> bool {
    job.is_preemptible() && job.label.as_ref().is_some_and(|label| is_older(&label.job))
}

/// Sends a new end of the time limit to a keeper as 0.2 does: as the access time of the keeper's lifeline.
pub(super) fn send_end(keeper: &File, until: Duration) -> Result<()> {
    futimens(keeper, &until.into(), &TimeSpec::UTIME_OMIT).context("cannot reach the job")
}

/// The end of the time limit that `send_end` last sent to this keeper.
pub(super) fn end_sent_to(keeper: &File) -> Option<Duration> {
    let metadata = keeper.metadata().ok()?;
    as_uptime(metadata.atime(), metadata.atime_nsec())
}

/// Takes the flock on the keeper's lifeline, by which the `extend` commands of 0.2 take turns.
///
/// Anyone can take that flock, so this waits only briefly and then goes on without it.
pub(super) fn wait_for_extend_of_0_2(keeper: &File) -> Result<()> {
    let deadline = Instant::now() + BRIEF_WAIT;
    while !try_lock(keeper, LockMode::Exclusive)? && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}
