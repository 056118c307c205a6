//! `gpulock wait`: for submitted jobs, through all their tries.

use std::cell::LazyCell;
use std::time::Instant;

use anyhow::{Result, bail, ensure};

use crate::cli::Wait;
use crate::config::Config;
use crate::exit::{self, Stop};
use crate::history::{History, Outcome};
use crate::ledger::{Id, Ledger};
use crate::reserve::environment;
use crate::{results, sys, text};

const MAX_NAMED: usize = 10;

pub fn wait(config: &Config, args: &Wait) -> Result<u8> {
    let deadline = args.timeout.map(|timeout| Instant::now() + timeout);
    let (ledger, history) = (Ledger::open(config)?, History::new(config));
    let mut ids = args.ids.clone();
    check_are_ours(&ledger, &history, &ids)?;
    let mut done = 0;
    loop {
        if args.mine {
            // Again each time, as a job may submit more. A job that calls this does not wait for itself.
            let (own, all) = (environment::inherited_ids(), ledger.submissions()?);
            let new = all.iter().filter(|it| it.owner == sys::uid() && !own.contains(&it.id)).map(|it| it.id);
            ids.extend(new.filter(|id| !ids.contains(id)).collect::<Vec<_>>());
        }
        if done == ids.len() {
            return report(&ledger, &history, &ids, config.flags.quiet);
        }
        for id in &ids[done..] {
            if !ends_by(&ledger, *id, deadline)? {
                let why =
                    format!("job {id} has not ended within the timeout\nIt goes on; see `gpulock status --mine`.");
                bail!(Stop::With(exit::NO_GPU, if config.flags.quiet { String::new() } else { why }));
            }
        }
        done = ids.len();
    }
}

fn check_are_ours(ledger: &Ledger, history: &History, ids: &[Id]) -> Result<()> {
    // In this order, as a job's result is written before its name goes. The second listing has any that was renamed.
    let listed = [ledger.submissions()?, ledger.submissions()?];
    let results = LazyCell::new(|| results::read(history, ids));
    for id in ids {
        match listed.iter().flatten().find(|submission| submission.id == *id) {
            Some(it) => super::release::check_owner(*id, it.owner)?,
            None => ensure!(
                results.contains_key(id),
                "you have submitted no job {id}\nGive an id that `gpulock submit` printed; `gpulock status --mine` shows them."
            ),
        }
    }
    Ok(())
}

fn ends_by(ledger: &Ledger, id: Id, deadline: Option<Instant>) -> Result<bool> {
    // If the process that stays with it was killed, its last try may go on.
    Ok(ledger.wait_for_submission(id, deadline)? && ledger.wait_for_release(id, deadline)?)
}

fn report(ledger: &Ledger, history: &History, ids: &[Id], quiet: bool) -> Result<u8> {
    let (left, results) = (ledger.submissions()?, results::read(history, ids));
    let entries = LazyCell::new(|| history.read().unwrap_or_default());
    let mut failures = Vec::new();
    for id in ids {
        let left = left.iter().find(|submission| submission.id == *id);
        let last_try = || {
            let (_, entry) = entries.iter().rfind(|(_, entry)| entry.id == *id)?;
            // One that exits 0 when it is told to end has still not finished.
            entry
                .exit_status
                .map(|status| if status == 0 && entry.outcome != Some(Outcome::Ok) { exit::TERMINATED } else { status })
        };
        let status = left.and_then(|left| left.status).or(results.get(id).copied()).or_else(last_try);
        match status {
            Some(0) => {}
            Some(status) => failures.push((status, format!("job {id} failed with status {status}"))),
            None if sys::uid() == 0 => failures.push((
                exit::FAILED,
                format!("job {id} has gone with no status: it was killed outright, or only its owner's history has it"),
            )),
            None => failures
                .push((exit::FAILED, format!("job {id} has gone with no status, as when it is killed outright"))),
        }
        // Where the history cannot be written, a success has no other record.
        if let Some(left) = left.filter(|left| left.owner == sys::uid() && left.status != Some(0)) {
            // For the next `wait`, as the process that should have written this was killed.
            if !results.contains_key(id) {
                results::write(history, *id, status.unwrap_or(exit::FAILED));
            }
            ledger.forget_submission(*id, left.status);
        }
    }
    if !quiet {
        failures.iter().take(MAX_NAMED).for_each(|(_, why)| text::say(why));
        if failures.len() > MAX_NAMED {
            text::say(&format!("{} more failed; see `gpulock history`", failures.len() - MAX_NAMED));
        }
    }
    Ok(failures.first().map_or(exit::OK, |(status, _)| *status))
}
