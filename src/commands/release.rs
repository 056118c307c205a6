//! `gpulock release`: asks a keeper to end its reservation. It signals no process itself.

use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::saved::Saved;
use crate::cli::Release;
use crate::config::{self, Config};
use crate::job::{Census, Job};
use crate::keeper::GRACE;
use crate::ledger::{Cause, Holder, Id, Kind, Ledger, Order, Reservation, Stage, Variables};
use crate::reserve::environment;
use crate::shell::Shell;
use crate::{sys, text};

/// How long a keeper gets to answer, beyond any grace for the command.
pub const ANSWER: Duration = Duration::from_secs(10);

pub fn release(config: &Config, args: &Release) -> Result<()> {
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

fn restoring(config: &Config, args: &Release) -> Result<String> {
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
        (Some(id), before_hold, _) => match (end(config, id, args.force)?, before_hold) {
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
    let all = Ledger::open(config).and_then(|ledger| ledger.reservations()).unwrap_or_default();
    all.iter().any(|r| Some(r.holder.id) == id && r.label.as_ref().is_some_and(|label| label.kind == Kind::Hold))
}

/// Returns the variables as they were before, if it was a hold of our own. None if there is no such reservation.
pub fn end(config: &Config, id: Id, force: bool) -> Result<Option<Variables>> {
    let ledger = Ledger::open(config)?;
    let mut all = ledger.settled_reservations()?;
    // Ours first, in case someone has forged a namesake.
    all.sort_by_key(|r| r.holder.owner != sys::uid());
    let Some(reservation) = all.iter().find(|r| r.holder.id == id) else { return Ok(None) };
    let (holder, label) = (&reservation.holder, reservation.label.as_ref());
    check_owner(id, holder.owner)?;
    if !holder.has_keeper {
        return Err(keeperless(&ledger, reservation));
    }
    if let Some(label) = label.filter(|label| label.kind == Kind::Run && reservation.stage == Stage::Running && !force)
    {
        bail!(
            "reservation {id} is still running {} (pid {})\nLet it finish, or end it with: gpulock release --force {id}",
            text::inert(&label.job.command),
            label.job.pid
        );
    }
    ensure!(
        force || label.is_some(),
        "reservation {id} has no readable label, and may be running\nEnd it with --force."
    );

    if force {
        ledger.cancel_submission(id)?;
    }
    ledger
        .order(holder, if force { Order::Force(Cause::Cancelled { by: Some(sys::uid()) }) } else { Order::Release })?;
    let nested = all.iter().filter(|r| r.holder.is_within(holder) && r.stage != Stage::Ending).count();
    if nested > 0 && !force {
        if !config.flags.quiet {
            text::say(&format!(
                "reservation {id} lasts until its {} end; --force ends them now",
                text::count(nested, "nested job")
            ));
        }
    } else {
        wait_for_the_end(&ledger, holder, Instant::now() + ANSWER + if force { GRACE } else { Duration::ZERO })?;
    }
    let before = label.filter(|_| holder.owner == sys::uid()).map(|label| label.before.clone());
    Ok(Some(environment::only_ours(before.unwrap_or_default())))
}

pub fn check_owner(id: Id, owner: u32) -> Result<()> {
    ensure!(
        [0, owner].contains(&sys::uid()),
        "job {id} belongs to {}\nOnly they, or root, can do that.",
        sys::user_name(owner)
    );
    Ok(())
}

/// For a holder that has been told to end.
pub fn wait_for_the_end(ledger: &Ledger, holder: &Holder, deadline: Instant) -> Result<()> {
    while let Some(left) =
        ledger.reservations()?.iter().find(|r| (r.holder.id, r.holder.owner) == (holder.id, holder.owner))
    {
        if !left.holder.has_keeper {
            return Err(keeperless(ledger, left));
        }
        ensure!(
            ledger.watch(&left.holder)?.is_none_or(|lifeline| sys::fd::wait(&[lifeline.as_fd()], Some(deadline))),
            "reservation {} has not ended yet\nIts keeper may be stopped, or a process stuck in the driver; see `gpulock status`.",
            holder.id
        );
    }
    Ok(())
}

fn keeperless(ledger: &Ledger, reservation: &Reservation) -> anyhow::Error {
    let census = Census::default();
    let processes = Job::of(ledger, reservation, &census).processes(&census, &sys::procfs::pids());
    let pids = text::join(processes.iter().map(|process| process.pid), " ");
    let holders = if pids.is_empty() {
        "processes that cannot be seen from here".to_owned()
    } else {
        format!("these processes: {pids}")
    };
    anyhow::anyhow!(
        "reservation {} has lost its keeper, and is held by {holders}\nEnd them to free the GPUs.",
        reservation.holder.id
    )
}
