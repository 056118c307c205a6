//! `gpulock release`: has a keeper end its reservation, and gives a shell its variables back.

use std::io::IsTerminal;

use anyhow::{Context, Result, bail, ensure};

use super::shared::saved_variables::Saved;
use super::shared::{ending, live_jobs};
use crate::cli::ReleaseArgs;
use crate::config::{self, Config};
use crate::ledger::{Cause, Id, JobKey, Ledger, Order, Reservation, Stage, Variables};
use crate::reserve::environment;
use crate::shell::Shell;
use crate::{sys, text};

pub fn release(config: &Config, args: &ReleaseArgs) -> Result<()> {
    let lines = restoring(config, args);
    // As with `hold`, a script that evaluates our output must see a failure. A person needs no such line.
    if let Err(error) = &lines
        && args.id.is_none()
        && !std::io::stdout().is_terminal()
    {
        text::print(&Shell::fail(crate::exit::status_of(error)))?;
    }
    text::print(&lines?).map(drop)
}

fn restoring(config: &Config, args: &ReleaseArgs) -> Result<String> {
    let inherited = config::variable(environment::ID).map(|id| id.parse::<Id>().context(environment::ID));
    // A shell that is in another reservation keeps that one's variables.
    let elsewhere = matches!((&inherited, args.id), (Some(Ok(inherited)), Some(named)) if *inherited != named);
    let id = args.id.map(Ok).or(inherited).transpose()?;

    let mut saved = Saved::inherited();
    let before_failure = saved.take_failure().filter(|_| args.id.is_none());
    let before_hold = id.filter(|_| !elsewhere).and_then(|id| saved.take_hold(id));
    let has_saved = before_failure.is_some() || before_hold.is_some();
    let mut variables = match (id, before_hold, before_failure) {
        (_, None, Some(before)) if !is_hold(config, id) => before,
        (Some(id), before_hold, _) => match (end(config, id, before_hold.is_some(), args.force)?, before_hold) {
            (Some(from_label), before) if from_label.is_empty() => before.unwrap_or_default(),
            (Some(from_label), _) => from_label,
            (None, Some(before)) => {
                text::say(&format!("hold {id} had already ended; its variables are put back"));
                before
            }
            (None, None) => bail!(
                "there is no reservation {id}; it may have ended already\n`gpulock status --json` lists the ids. If it \
                 left its variables in this shell, unset CUDA_VISIBLE_DEVICES, GPU_ASSIGNED_ID and GPULOCK_ID."
            ),
        },
        (None, ..) => {
            bail!("no reservation is named, and GPULOCK_ID is not set\nGive an id; `gpulock status --json` lists them.")
        }
    };
    variables.extend(has_saved.then(|| saved.into_variable()));
    Ok(if elsewhere { String::new() } else { args.format.assign(&variables) })
}

fn is_hold(config: &Config, id: Option<Id>) -> bool {
    let (Some(id), Ok(ledger)) = (id, Ledger::open(config.lock_folder())) else { return false };
    ledger.reservation(JobKey::ours(id)).ok().flatten().is_some_and(|reservation| ledger.is_hold(&reservation))
}

/// Returns the variables as they were before, if it was a hold of our own. None if there is no such reservation.
/// With `is_ours`, another user's reservation of that id is known to be forged.
pub fn end(config: &Config, id: Id, is_ours: bool, force: bool) -> Result<Option<Variables>> {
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
    found.retain(|r| !is_ours || r.holder.owner == sys::uid());
    live_jobs::prefer(&mut found, |r| r.holder.owner == sys::uid());
    found.iter().try_for_each(|r| live_jobs::check_owner(r.holder.key()))?;

    if force {
        let keys: Vec<_> = found.iter().map(|r| r.holder.key()).collect();
        keys.iter().try_for_each(|job| ledger.cancel_submission(*job))?;
        ending::end(config, &ledger, &keys, Order::Force(Cause::Cancelled { by: Some(sys::uid()) }))?;
    } else {
        let released: Vec<_> = found.iter().map(|r| let_go(config, &ledger, r, &all)).collect();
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
fn let_go(config: &Config, ledger: &Ledger, reservation: &Reservation, all: &[Reservation]) -> Result<()> {
    let (holder, id) = (&reservation.holder, reservation.holder.id);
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
