//! `gpulock release`: asks a keeper to end its reservation. It signals no process itself.

use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::cli::Release;
use crate::config::{self, Config};
use crate::keeper::{Family, GRACE};
use crate::ledger::{Id, Kind, Ledger, Order, Reservation, Stage, Variables};
use crate::reserve::environment;
use crate::shell::Shell;
use crate::{sys, text};

/// How long a keeper gets to answer, beyond any grace for the command.
const ANSWER: Duration = Duration::from_secs(10);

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
    let elsewhere = matches!((&inherited, args.id), (Some(Ok(inherited)), Some(named)) if *inherited != named);
    let id = match args.id {
        Some(id) => id,
        None => inherited.context(
            "no reservation is named, and GPULOCK_ID is not set\nGive an id; `gpulock status --json` lists them.",
        )??,
    };
    let before = end(config, id, args.force)?;
    // A shell that is in another reservation keeps that one's variables.
    Ok(if elsewhere { String::new() } else { args.format.assign(&before) })
}

/// Returns the variables as they were before, if it was a hold of our own.
pub fn end(config: &Config, id: Id, force: bool) -> Result<Variables> {
    let ledger = Ledger::open(config)?;
    let mut all = ledger.settled_reservations()?;
    // Ours first, in case someone has forged a namesake.
    all.sort_by_key(|r| r.holder.owner != sys::uid());
    let reservation = all.iter().find(|r| r.holder.id == id).with_context(|| {
        format!(
            "there is no reservation {id}; it may have ended already\n`gpulock status --json` lists the ids. If it was \
             this shell's hold, unset CUDA_VISIBLE_DEVICES, GPU_ASSIGNED_ID and GPULOCK_ID."
        )
    })?;
    let (holder, label) = (&reservation.holder, reservation.label.as_ref());
    let owner = sys::user_name(holder.owner);
    ensure!(
        [0, holder.owner].contains(&sys::uid()),
        "reservation {id} belongs to {owner}\nAsk them, or root, to release it."
    );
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

    let lifeline = ledger.watch(holder)?;
    ledger.order(holder, if force { Order::Force } else { Order::Release })?;
    let nested = all.iter().filter(|r| r.holder.is_within(holder) && r.stage != Stage::Ending).count();
    if nested > 0 && !force {
        if !config.flags.quiet {
            text::say(&format!(
                "reservation {id} lasts until its {} end; --force ends them now",
                text::count(nested, "nested job")
            ));
        }
    } else {
        let deadline = Instant::now() + ANSWER + if force { GRACE } else { Duration::ZERO };
        ensure!(
            lifeline.is_none_or(|lifeline| sys::fd::wait(&[lifeline.as_fd()], Some(deadline))),
            "reservation {id} has not ended yet\nIts keeper may be stopped, or a process stuck in the driver; see `gpulock status`."
        );
        if let Some(left) = ledger.reservations()?.iter().find(|r| r.holder.id == id && r.holder.owner == holder.owner)
        {
            return Err(keeperless(&ledger, left));
        }
    }
    // Only names that we set, and only from our own label, ever reach the shell.
    let before = label.filter(|_| holder.owner == sys::uid()).into_iter().flat_map(|label| label.before.clone());
    Ok(before.filter(|(name, _)| environment::NAMES.contains(&name.as_str())).collect())
}

fn keeperless(ledger: &Ledger, reservation: &Reservation) -> anyhow::Error {
    let pids = text::join(Family::of(ledger, reservation).holders(), " ");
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
