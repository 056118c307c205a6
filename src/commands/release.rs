//! `gpulock release`: tells a keeper to end its reservation, and gives a shell its variables back.

use std::io::IsTerminal;

use anyhow::{Context, Result, bail, ensure};

use super::shared::job_names::{self, KnownJobs};
use super::shared::saved_variables::SavedVariables;
use super::shared::{ending, live_jobs};
use crate::cli::ReleaseArgs;
use crate::config::{self, Config};
use crate::ledger::{Cause, Id, IdPrefix, JobKey, Ledger, Order, Reservation, Stage, Variables};
use crate::reserve::environment;
use crate::shell::Shell;
use crate::{sys, text};

pub fn release(config: &Config, args: &ReleaseArgs) -> Result<()> {
    let lines = end_and_restore(config, args);
    // As with `hold`, a script that evaluates our output must see a failure. A person needs no such line.
    if let Err(error) = &lines
        && args.id.is_none()
        && !std::io::stdout().is_terminal()
    {
        text::print(&Shell::fail(crate::exit::status_of(error)))?;
    }
    text::print(&lines?)?;
    Ok(())
}

/// Ends the reservation, and returns the shell lines that put the variables back.
fn end_and_restore(config: &Config, args: &ReleaseArgs) -> Result<String> {
    let named = args.id.map(|prefix| whole_id(config, prefix)).transpose()?;
    let inherited = config::variable(environment::ID).map(|id| id.parse::<Id>().context(environment::ID));
    // A shell that is in another reservation keeps its variables as they are.
    let is_in_another = matches!((&inherited, named), (Some(Ok(inherited)), Some(named)) if *inherited != named);
    let id = named.map(Ok).or(inherited).transpose()?;

    let mut saved = SavedVariables::inherited();
    let before_failure = saved.take_failure().filter(|_| args.id.is_none());
    let before_hold = id.filter(|_| !is_in_another).and_then(|id| saved.take_hold(id));
    let has_saved = before_failure.is_some() || before_hold.is_some();
    let mut variables = match (id, before_hold, before_failure) {
        // After a failed hold there is nothing to end, unless an earlier hold still lasts.
        (_, None, Some(before)) if !is_hold(config, id) => before,
        (Some(id), before_hold, _) => end_and_get_variables(config, id, before_hold, args.force)?,
        (None, ..) => {
            bail!("no reservation is named, and GPULOCK_ID is not set\nGive an id; `gpulock status --json` lists them.")
        }
    };
    if has_saved {
        variables.extend([saved.into_variable()]);
    }
    Ok(if is_in_another { String::new() } else { args.format.assign(&variables) })
}

fn whole_id(config: &Config, prefix: IdPrefix) -> Result<Id> {
    if let Some(id) = prefix.whole() {
        return Ok(id);
    }
    let live = live_jobs::list(&Ledger::open(config.lock_folder())?, &[])?;
    // This shell's own hold may have expired.
    let usable = environment::inherited_ids();
    let known =
        KnownJobs { live: &live, usable: &usable, unusable: &job_names::recorded_if_short(config, Some(prefix)) };
    known.complete(prefix, true)?.ok_or_else(|| job_names::no_such_id(prefix))
}

/// Ends the reservation, and returns the variables from before it. They come from its label if that has them, or else
/// from `saved`, the shell's own record.
fn end_and_get_variables(config: &Config, id: Id, saved: Option<Variables>, force: bool) -> Result<Variables> {
    let from_label = end(config, id, EndOptions { only_ours: saved.is_some(), force })?;
    match (from_label, saved) {
        (Some(from_label), saved) if from_label.is_empty() => Ok(saved.unwrap_or_default()),
        (Some(from_label), _) => Ok(from_label),
        (None, Some(saved)) => {
            text::say(&format!("hold {id} had already ended; its variables are put back"));
            Ok(saved)
        }
        (None, None) => bail!(
            "there is no reservation {id}; it may have ended already\n`gpulock status --json` lists the ids. If it \
             left its variables in this shell, unset CUDA_VISIBLE_DEVICES, GPU_ASSIGNED_ID and GPULOCK_ID."
        ),
    }
}

fn is_hold(config: &Config, id: Option<Id>) -> bool {
    let (Some(id), Ok(ledger)) = (id, Ledger::open(config.lock_folder())) else { return false };
    ledger.reservation(JobKey::ours(id)).ok().flatten().is_some_and(|reservation| ledger.is_hold(&reservation))
}

pub struct EndOptions {
    /// We know that the reservation is our own. So another user's with the same id is forged, and is left alone.
    pub only_ours: bool,
    /// End a running command too.
    pub force: bool,
}

/// Ends the reservation with this id. Returns None if there is none.
///
/// For a hold of our own, it returns the variables as they were before the hold. Otherwise they are empty.
pub fn end(config: &Config, id: Id, options: EndOptions) -> Result<Option<Variables>> {
    let ledger = Ledger::open(config.lock_folder())?;
    let mut all = ledger.settled_reservations()?;
    let unlabelled: Vec<_> =
        all.iter().filter(|r| r.holder.id == id && r.label.is_none()).map(|r| r.holder.key()).collect();
    if !unlabelled.is_empty() {
        ledger.request_labels(&unlabelled)?;
        all = ledger.reservations()?;
    }
    // Root cannot tell which of several users' reservations with one id are forged, and so ends them all.
    let mut found: Vec<_> = all.iter().filter(|r| r.holder.id == id).collect();
    if options.only_ours {
        found.retain(|r| r.holder.owner == sys::uid());
    }
    live_jobs::prefer(&mut found, |r| r.holder.owner == sys::uid());
    for reservation in &found {
        live_jobs::check_owner(reservation.holder.key())?;
    }

    if options.force {
        let keys: Vec<_> = found.iter().map(|r| r.holder.key()).collect();
        ending::mark_cancelled(&mut ending::RecordFolders::new(config), &ledger, &keys)?;
        ending::end(config, &ledger, &keys, Order::Force(Cause::Cancelled { by: Some(sys::uid()) }))?;
    } else {
        // Every reservation is tried before the first error is returned.
        let released: Vec<_> = found.iter().map(|r| release_without_force(config, &ledger, r, &all)).collect();
        released.into_iter().collect::<Result<()>>()?;
    }
    ledger.forget_expired(id);
    let before = |r: &&Reservation| {
        let label = r.label.as_ref().filter(|_| r.holder.owner == sys::uid());
        environment::only_ours(label.map(|label| label.before.clone()).unwrap_or_default())
    };
    Ok(found.first().map(before))
}

/// Ends a hold or a lingering reservation, and signals no process of its job.
fn release_without_force(
    config: &Config,
    ledger: &Ledger,
    reservation: &Reservation,
    all: &[Reservation],
) -> Result<()> {
    let holder = &reservation.holder;
    let id = holder.id;
    match &reservation.label {
        _ if ledger.is_hold(reservation) => {}
        Some(label) if reservation.stage == Stage::Running => bail!(
            "reservation {id} is still running {} (pid {})\nLet it finish, or end it with: gpulock release --force {id}",
            text::escape(&label.job.command),
            label.job.pid
        ),
        Some(_) => {}
        None => bail!("reservation {id} has no readable label, and may be running\nEnd it with --force."),
    }
    let nested = all.iter().filter(|r| r.holder.is_within(holder) && r.stage != Stage::Ending).count();
    if nested == 0 {
        return ending::end(config, ledger, &[holder.key()], Order::Release);
    }
    let nested = text::count(nested, "nested job");
    ensure!(
        holder.has_keeper,
        "reservation {id} has lost its keeper, and still has {nested}\nRelease it after that, or now with --force."
    );
    ledger.order(holder, Order::Release)?;
    if !config.flags.quiet {
        text::say(&format!("reservation {id} lasts until its {nested} end; --force ends them now"));
    }
    Ok(())
}
