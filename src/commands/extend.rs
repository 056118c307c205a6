//! `gpulock extend`: adds to a time limit. The keeper moves its own deadline.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::jobs::{self, State};
use super::release::ANSWER;
use crate::cli::{Extend, JobName};
use crate::config::Config;
use crate::ledger::{Ledger, Reservation};
use crate::reserve::environment;
use crate::reserve::observe::{Entry, Observation};
use crate::{schedule, sys, text, units};

pub fn extend(config: &Config, args: &Extend) -> Result<()> {
    let (name, more) = (args.job, args.more);
    let own = || environment::inherited_ids().first().copied().map(JobName::Id);
    let name = name
        .or_else(own)
        .context("no job is named, and GPULOCK_ID is not set\nGive one, as in: gpulock extend JOB 2h")?;
    let ledger = Ledger::open(config)?;
    let all = jobs::list(&ledger)?;
    let [job] = jobs::find(&all, name)?[..] else {
        bail!("process {name} has several reservations\nGive the id of one.")
    };
    let id = job.id;
    ensure!(
        job.state == State::Running,
        "job {id} has no GPU now, so no limit is running\nExtend it once it has started."
    );
    let look = || {
        let found = ledger.reservations()?.into_iter().find(|r| (r.holder.id, r.holder.owner) == (id, job.owner));
        found.with_context(|| format!("job {id} has ended\n`gpulock history` says how."))
    };

    // Held from reading the old limit to seeing the new one, so that two extensions add up.
    let request = ledger.ask_for_time(&look()?.holder, Instant::now() + ANSWER)?;
    let reservation = look()?;
    let label = reservation.label.as_ref().filter(|label| label.until.is_some());
    let label = label.with_context(|| format!("job {id} has no time limit\nThere is nothing to extend."))?;
    let until = label
        .until_uptime
        .with_context(|| format!("job {id} was started by gpulock 0.1, which cannot extend\nLet it run out."))?;
    ensure!(
        sys::uptime() < until && !label.is_leaving,
        "job {id} is being ended already\nStart it again with a longer limit."
    );

    let so_far =
        label.until.and_then(|until| until.duration_since(label.since).try_into().ok()).unwrap_or(Duration::ZERO);
    // The limit began a moment after the grant.
    let total = Duration::from_secs((so_far + more).as_secs());
    ensure!(total <= units::LONGEST, "that would make the limit too long; the most is 3650d");
    let in_all = ledger.time_since_outermost_grant(&reservation.holder) + (until + more).saturating_sub(sys::uptime());
    let is_nested = reservation.holder.parent.is_some();
    config.rules.check_time_limit(if is_nested { Duration::from_secs(in_all.as_secs()) } else { total })?;
    check_delays_nobody(config, &ledger, &reservation, until + more, total)?;

    request.send(until + more)?;
    let deadline = Instant::now() + ANSWER;
    while look()?.label.is_none_or(|label| label.until_uptime < Some(until + more)) {
        ensure!(
            Instant::now() < deadline,
            "job {id}'s keeper has not answered\nIt may be stopped; see `gpulock status`."
        );
        std::thread::sleep(Duration::from_millis(2));
    }
    if !config.flags.quiet {
        text::say(&format!(
            "job {id} now has {} left",
            units::show_duration((until + more).saturating_sub(sys::uptime()))
        ));
    }
    Ok(())
}

/// A job that was let in ahead of a request, on the strength of its limit, must keep to its word.
fn check_delays_nobody(
    config: &Config,
    ledger: &Ledger,
    job: &Reservation,
    until: Duration,
    total: Duration,
) -> Result<()> {
    let passed = job.label.as_ref().map(|label| &label.ahead_of[..]).unwrap_or_default();
    let places = ledger.places(job.holder.parent)?;
    if !places.iter().any(|place| passed.contains(&place.id)) {
        return Ok(());
    }
    let entries = places.iter().filter_map(|place| Entry::read(ledger, place).transpose()).collect::<Result<_>>()?;
    let reservations = ledger.reservations()?;
    let parent = reservations.iter().map(|r| r.holder.clone()).find(|holder| Some(holder.id) == job.holder.parent);
    let mut world = Observation::of(ledger, parent.as_ref(), entries, reservations).plan().world;
    let before = schedule::starts(&world);
    world.holders.iter_mut().filter(|holder| holder.id == job.holder.id).for_each(|holder| holder.until = Some(until));
    for ((waiter, before), after) in world.waiters.iter().zip(before).zip(schedule::starts(&world)) {
        // Where nobody knows when it could start, only a short job may be in its way.
        let is_delayed =
            before.map_or(total > config.rules.short_job, |before| after.is_none_or(|after| after > before));
        ensure!(
            !(is_delayed && passed.contains(&waiter.id)),
            "job {} started ahead of {}'s request {} because it would end in time, and this would delay that\n\
             Ask for less, or save the work and queue again.",
            job.holder.id,
            sys::user_name(waiter.owner),
            waiter.id
        );
    }
    Ok(())
}
