//! `gpulock extend`: adds to a time limit. The keeper moves its own deadline.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::shared::ending::{self, KEEPER_TIMEOUT};
use super::shared::job_names::{self, JobName, KnownJobs};
use super::shared::live_jobs::{self, LiveJob, LiveState};
use crate::booking::Calendar;
use crate::cli::{ExtendArgs, TypedJob};
use crate::config::Config;
use crate::ledger::{BRIEF_WAIT, JobKey, Ledger, Reservation, TimeLimit, compat};
use crate::plan::Observation;
use crate::plan::planner;
use crate::record::{Record, Records};
use crate::reserve::environment;
use crate::{sys, text, units};

/// A job's limit begins up to this long after the plan that let it start, because the touch comes between.
const LATE_START: Duration = Duration::from_secs(60);

pub fn extend(config: &Config, args: &ExtendArgs) -> Result<()> {
    let ledger = Ledger::open(config.lock_folder())?;
    // Only its record shows a job that follows others.
    let named = args.job.and_then(|typed| Records::open(config).ok()?.get(typed.whole_id()?).ok()?);
    let follower = named.filter(Record::is_following);
    let all = live_jobs::list_for(&ledger, follower.as_slice(), args.job.or(args.more.as_job).as_slice())?;
    let name = match args.job {
        Some(typed) => {
            check_is_no_booking(config, &all, typed)?;
            KnownJobs { live: &all, usable: &[], unusable: &job_names::recorded_if_short(config, typed.prefix) }
                .resolve(typed)?
        }
        None => own_job(&all, args)?,
    };
    let found = live_jobs::find(&all, name)?;
    ensure!(
        found.iter().all(|job| job.key.id == found[0].key.id),
        "process {name} has several reservations\nGive the id of one."
    );
    match found[..] {
        [job] => extend_job(config, &ledger, job, args.more.time, KEEPER_TIMEOUT),
        _ => extend_each(config, &ledger, &found, args.more.time),
    }
}

/// Fails if the id is that of a booking or a drain, and of no job.
fn check_is_no_booking(config: &Config, all: &[LiveJob], typed: TypedJob) -> Result<()> {
    let Some(id) = typed.whole_id().filter(|id| all.iter().all(|job| job.key.id != *id)) else { return Ok(()) };
    match Calendar::read(config)?.bookings.iter().find(|booking| booking.id == id) {
        Some(booking) => {
            bail!("{id} is a {}, and only a job can be extended\nMake another that follows it.", booking.kind())
        }
        None => Ok(()),
    }
}

/// Extends several users' jobs that have the same id. This is for root, who cannot tell which of them are forged.
///
/// Each job is waited for only briefly, so that a forged job cannot delay the real one.
fn extend_each(config: &Config, ledger: &Ledger, jobs: &[&LiveJob], more: Duration) -> Result<()> {
    let mut has_extended_one = false;
    for job in jobs {
        match extend_job(config, ledger, job, more, BRIEF_WAIT) {
            Ok(()) => has_extended_one = true,
            Err(error) => {
                text::say(&format!("{}'s job of that id was not extended: {error:#}", sys::user_name(job.key.owner)))
            }
        }
    }
    ensure!(has_extended_one, "several users have a job of that id, and none was extended\nTo mean one, give its pid.");
    Ok(())
}

/// The job that this process is in.
///
/// A lone number could be seconds, or the name of a job whose duration was forgotten. So this fails if a job has that
/// name.
fn own_job(all: &[LiveJob], args: &ExtendArgs) -> Result<JobName> {
    if let Some(typed) = args.more.as_job {
        let id = typed.whole_id().filter(|id| all.iter().any(|job| job.key.id == *id));
        let pid = typed.pid.filter(|pid| all.iter().any(|job| job.may_have_pid(*pid)));
        if let Some(name) = id.map(JobName::Id).or(pid.map(JobName::Pid)) {
            bail!(
                "{name} names a job, and no duration is given\n\
                 Add one: gpulock extend {name} 2h. For that many seconds more for this job, write {name}s."
            );
        }
    }
    let own = environment::inherited_ids().first().copied().map(JobName::Id);
    own.context("no job is named, and GPULOCK_ID is not set\nGive one, as in: gpulock extend JOB 2h")
}

/// Adds to one job's limit. It waits up to `timeout` for another `extend` to end, and again for the keeper to answer.
fn extend_job(config: &Config, ledger: &Ledger, job: &LiveJob, more: Duration, timeout: Duration) -> Result<()> {
    let id = job.key.id;
    ensure!(
        job.state == LiveState::Running,
        "job {id} has no GPU now, and only a limit on GPUs can be extended\nIf it waits, extend it once it has started."
    );
    let extension = ledger.begin_extension(&read_reservation(ledger, job.key)?.holder, Instant::now() + timeout)?;
    let (reservation, limit) = current_limit(ledger, job.key)?;
    let until = limit.until.saturating_add(more);
    let total = whole_seconds(until.saturating_sub(limit.since));
    check_length(config, ledger, &reservation, until, total)?;
    let calendar = Calendar::read(config)?;
    check_meets_no_booking(&calendar, &reservation, limit, until)?;
    check_delays_nobody(config, ledger, calendar, &reservation, until, total)?;

    // If the keeper is sure to find the new end, we wait for its answer only so that `status` shows the new limit.
    // That wait is short, because the answer is a label, which may never come.
    let is_sure = extension.record(limit, until);
    let deadline = Instant::now() + if is_sure { BRIEF_WAIT } else { timeout };
    while read_reservation(ledger, job.key)?.label.is_none_or(|label| label.until_uptime < Some(until)) {
        if Instant::now() >= deadline {
            ensure!(is_sure, "job {id}'s keeper has not answered\n{}", ending::advice_for_silent_keeper(&reservation));
            break;
        }
        extension.send(until)?;
        std::thread::sleep(Duration::from_millis(2));
    }
    if !config.flags.quiet {
        text::say(&format!("job {id} now has {} left", units::show_duration(until.saturating_sub(sys::uptime()))));
    }
    Ok(())
}

/// Rounds down. A limit begins a moment after the grant, and that moment must not count against the maximum.
fn whole_seconds(duration: Duration) -> Duration {
    Duration::from_secs(duration.as_secs())
}

/// Fails if the new limit is too long for gpulock, or for the host's rules. It ends at `until`, and lasts `total`.
fn check_length(config: &Config, ledger: &Ledger, job: &Reservation, until: Duration, total: Duration) -> Result<()> {
    let left = until.saturating_sub(sys::uptime());
    ensure!(total.max(left) <= units::LONGEST, "that would make the limit too long; the most is 3650d");
    let from_outermost_grant = ledger.time_since_outermost_grant(&job.holder) + left;
    let is_nested = job.holder.parent.is_some();
    config.rules.check_time_limit(if is_nested { whole_seconds(from_outermost_grant) } else { total })
}

fn read_reservation(ledger: &Ledger, job: JobKey) -> Result<Reservation> {
    ledger.reservation(job)?.with_context(|| format!("job {} has ended\n`gpulock history` says how.", job.id))
}

/// The job's reservation and time limit. Fails if there is no limit that can still be moved.
fn current_limit(ledger: &Ledger, job: JobKey) -> Result<(Reservation, TimeLimit)> {
    let id = job.id;
    let mut reservation = read_reservation(ledger, job)?;
    if reservation.label.is_none() {
        ledger.request_labels(&[job])?;
        reservation = read_reservation(ledger, job)?;
    }
    let label = reservation.label.as_ref();
    let Some(limit) = ledger.time_limit(&reservation) else {
        compat::check_is_not_0_1(id, label)?;
        bail!("job {id} has no time limit\nThere is nothing to extend.")
    };
    ensure!(
        sys::uptime() < limit.until
            && (ledger.takes_nested_runs(&reservation.holder) || label.is_none_or(|label| !label.is_leaving)),
        "job {id} is being ended already\nStart it again with a longer limit."
    );
    Ok((reservation, limit))
}

/// Fails if the new limit would run into a drain, or into another user's booking.
///
/// `book` gives no booking that a job's present limit runs into. One that was written by hand must not stop an
/// extension, so such a booking does not count. Nor does such a drain, unless it is sure to be root's.
fn check_meets_no_booking(calendar: &Calendar, job: &Reservation, old: TimeLimit, until: Duration) -> Result<()> {
    let (now, clock) = (sys::uptime(), Timestamp::now());
    for booking in calendar.bookings.iter().filter(|it| it.covers_job(job) && it.owner != job.holder.owner) {
        let begins = now + booking.begins_in(clock);
        let counts = (booking.is_drain && !booking.is_owner_unknown) || old.until <= begins + LATE_START;
        if counts && until > begins && !booking.can_preempt(job) {
            let advice = match begins.saturating_sub(old.until) {
                most if most < Duration::from_secs(1) => "Save the work before its limit".to_owned(),
                most => format!("Ask for {} or less", units::show_duration(most)),
            };
            bail!(
                "job {} has a GPU that is {}, and would run into that\n{advice}.",
                job.holder.id,
                booking.describe(clock)
            );
        }
    }
    Ok(())
}

/// Fails if the new limit would delay a waiter that this job passed. The job was let in first only because its limit
/// said that it would end in time.
fn check_delays_nobody(
    config: &Config,
    ledger: &Ledger,
    calendar: Calendar,
    job: &Reservation,
    until: Duration,
    total: Duration,
) -> Result<()> {
    let Some(label) = &job.label else { return Ok(()) };
    let places = ledger.places(job.holder.parent_key())?;
    if !places.iter().any(|place| label.ahead_of.contains(&place.id)) {
        return Ok(());
    }
    let entries = ledger.queue_entries(&places)?;
    let reservations = ledger.reservations()?;
    let parent =
        reservations.iter().map(|r| r.holder.clone()).find(|holder| Some(holder.key()) == job.holder.parent_key());
    let mut world = Observation::of(ledger, parent.as_ref(), entries, reservations, calendar.into()).plan().world;
    let before = planner::starts(&world);
    for holder in world.holders.iter_mut().filter(|holder| holder.key() == job.holder.key()) {
        holder.until = Some(until);
    }
    for ((waiter, before), after) in world.waiters.iter().zip(before).zip(planner::starts(&world)) {
        let is_delayed = match before {
            Some(before) => after.is_none_or(|after| after > before),
            // If nobody knows when the waiter could start, only a short job may be in its way.
            None => total > config.rules.short_job,
        };
        ensure!(
            !(is_delayed && label.went_ahead_of(waiter.key())),
            "job {} started ahead of {}'s request {} because it would end in time, and this would delay that\n\
             Ask for less, or save the work and queue again.",
            job.holder.id,
            sys::user_name(waiter.owner),
            waiter.id
        );
    }
    Ok(())
}
