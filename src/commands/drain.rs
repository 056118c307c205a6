//! `gpulock drain`: sets GPUs aside for nobody. Each preemptible job's own keeper then ends it.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::shared::set_aside::{self, describe_booking, describe_job, describe_times};
use crate::booking::{Booking, BookingFolder, Calendar};
use crate::cli::DrainArgs;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::gpu::{Gpu, Selector, Uuid};
use crate::ledger::{Ledger, Reservation, TicketLabel};
use crate::plan::Observation;
use crate::plan::planner::Verdict;
use crate::{sys, text};

/// How often `--wait` looks at what sends no event: outside use, a cancel, and a step of the clock.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// How many jobs and bookings in the way are named.
const MAX_NAMED: usize = 16;

pub fn drain(config: &Config, args: &DrainArgs) -> Result<()> {
    ensure!(
        sys::uid() == 0 && BookingFolder::of(config).obeys_our_root(),
        "only root can drain\nRun it on the host, with sudo. To keep GPUs for yourself, use `gpulock book`."
    );
    let folder = BookingFolder::existing(config)?;
    text::check_can_print()?;
    let ledger = Ledger::open(config.lock_folder())?;
    let devices = args.devices();
    let (all, gpus) = match config.driver().inventory(&mut || Ok(())) {
        Ok(inventory) if devices.is_empty() => (Vec::new(), inventory.uuids()),
        Ok(inventory) => (inventory.gpus.clone(), named_gpus(&devices, &inventory.gpus)?),
        // A broken driver is a good reason to drain a host.
        Err(_) if devices.is_empty() => (Vec::new(), Vec::new()),
        Err(error) => bail!("{error:#}\nWithout the driver, only a drain of every GPU can be made."),
    };
    let from = args.common.from.unwrap_or_else(Timestamp::now);
    let mut drain = Booking::new(from, args.length, args.common.note.clone())?;
    drain.is_drain = true;
    drain.takes_whole_host = devices.is_empty();
    drain.gpus = gpus;

    folder.publish(&drain)?;
    folder.flush()?;
    text::print(&format!("{}\n", drain.id))?;
    ledger.ring_host_queue();
    let jobs = ledger.reservations()?;
    for job in jobs.iter().filter(|job| job.is_preemptible() && drain.covers_job(job)) {
        ledger.ring_keeper(&job.holder)?;
    }
    if !config.flags.quiet {
        announce(&drain, &Calendar::read(config)?, &jobs, &all);
    }
    if args.wait { wait_until_empty(config, &drain) } else { Ok(()) }
}

/// The GPUs that `--devices` names, even excluded ones.
fn named_gpus(devices: &[Selector], all: &[Gpu]) -> Result<Vec<Uuid>> {
    let mut named = Vec::new();
    for selector in devices {
        for gpu in selector.find(all)? {
            let Some(uuid) = &gpu.uuid else {
                bail!("GPU {} does not answer, so its UUID is not known\nDrain every GPU, or use exclude.", gpu.id())
            };
            if !named.contains(uuid) {
                named.push(uuid.clone());
            }
        }
    }
    Ok(named)
}

fn announce(drain: &Booking, calendar: &Calendar, jobs: &[Reservation], all: &[Gpu]) {
    let overridden = calendar.bookings.iter().filter(|other| drain.overrides(other)).map(|other| {
        format!("It overrides booking {} of {}, {}.\n", other.id, sys::user_name(other.owner), describe_times(other))
    });
    let staying = jobs.iter().filter(|job| drain.is_blocked_by(job));
    let staying = staying.map(|job| format!("It does not end {}.\n", describe_job(job)));
    let remarks: String = staying.take(MAX_NAMED).chain(overridden.take(MAX_NAMED)).collect();
    let what = describe_booking(drain, all);
    text::say(&format!("draining {what}\n{remarks}To end the drain: gpulock cancel {}", drain.id));
}

fn wait_until_empty(config: &Config, drain: &Booking) -> Result<()> {
    let mut last_said = String::new();
    loop {
        // Opened each time, because the first job may only now make the lock folder.
        let ledger = Ledger::open(config.lock_folder())?;
        if !Calendar::read(config)?.bookings.iter().any(|other| other.key() == drain.key()) {
            let how = if drain.has_ended(Timestamp::now()) { "has ended" } else { "was cancelled" };
            let advice = "`gpulock status` shows what is on them.";
            bail!(Stop::With(exit::NO_GPU, format!("drain {} {how} before its GPUs were empty\n{advice}", drain.id)));
        }
        let begins_in = drain.begins_in(Timestamp::now());
        if !begins_in.is_zero() {
            std::thread::sleep(begins_in.min(LOOK_EVERY));
            continue;
        }
        // All must end, so it does not matter which one we wait for.
        if let Some(job) = ledger.reservations()?.iter().find(|job| drain.covers_job(job)) {
            if let Some(lifeline) = ledger.watch(&job.holder)? {
                sys::fd::wait(&[lifeline.as_fd()], Some(Instant::now() + LOOK_EVERY));
            }
            continue;
        }
        let outside_use = find_outside_use(config, &ledger, drain)?;
        // Last, because a job of an older release may have started while the driver was asked.
        let seen = Observation::read(config, &ledger, None, &ledger.places(None)?, None)?;
        if seen.reservations.iter().any(|job| drain.covers_job(job)) {
            continue;
        }
        match outside_use.or_else(|| find_starting_waiter(&seen, drain)) {
            Some(what) if what != last_said && !config.flags.quiet => {
                text::say(&format!("waiting: {what}"));
                last_said = what;
            }
            Some(_) => {}
            None => {
                if !config.flags.quiet {
                    announce_empty(&seen, drain);
                }
                return Ok(());
            }
        }
        std::thread::sleep(LOOK_EVERY);
    }
}

/// The waiter that is about to take a drained GPU, as one of an older release does.
fn find_starting_waiter(seen: &Observation, drain: &Booking) -> Option<String> {
    let plan = seen.plan();
    let takes_ours = |verdict: &Verdict| match verdict {
        Verdict::Take(chosen) => chosen.iter().any(|choice| drain.covers(&plan.gpus[choice.gpu])),
        Verdict::Wait(_) => false,
    };
    let waiter = &plan.world.waiters[plan.verdicts.iter().position(takes_ours)?];
    Some(format!("job {} of {} is about to start there", waiter.id, sys::user_name(waiter.owner)))
}

fn announce_empty(seen: &Observation, drain: &Booking) {
    let wants_ours = |label: &TicketLabel| label.want.gpus.iter().any(|gpu| drain.covers(gpu));
    let older = seen.entries.iter().filter(|it| !it.knows_bookings && it.label.as_ref().is_some_and(wants_ours));
    let remarks = older.take(MAX_NAMED).map(|entry| {
        let (id, user) = (entry.place.id, sys::user_name(entry.owner));
        format!("\nJob {id} of {user} waits with an older gpulock, and may still start there. Cancel it first.")
    });
    text::say(&format!("the drained GPUs are empty{}", remarks.collect::<String>()));
}

/// What is still on a drained GPU that has no reservation. If the driver fails, only the locks can tell.
fn find_outside_use(config: &Config, ledger: &Ledger, drain: &Booking) -> Result<Option<String>> {
    let covered = |gpus: Vec<Uuid>| Vec::from_iter(gpus.into_iter().filter(|gpu| drain.covers(gpu)));
    let mut driver = config.driver();
    let from_driver = driver.inventory(&mut || Ok(())).and_then(|inventory| {
        let found = set_aside::outside_use(config, ledger, &mut driver, &covered(inventory.uuids()), None)?;
        let with_id = |(gpu, why)| Some(format!("GPU {} is {why}", inventory.find(&gpu)?.id()));
        Ok(found.into_iter().find_map(with_id))
    });
    from_driver.or_else(|error| {
        let locked = set_aside::plain_flocks(ledger, &covered(ledger.lockfiles()?)).pop_first();
        if locked.is_none() {
            text::say(&format!("no job is left, but outside use cannot be seen: {}", text::one_line(&error)));
        }
        Ok(locked.map(|(gpu, why)| format!("{gpu} is {why}")))
    })
}
