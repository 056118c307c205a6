//! Which waiters and keepers to wake. To ring one is to write a byte to its lifeline.

use std::collections::HashSet;

use anyhow::Result;

use crate::ledger::{JobKey, Ledger, Place, QueueEntry, compat};
use crate::plan::planner::Verdict;
use crate::plan::{Observation, Plan};

/// Rings the first waiter among these places, which plans for everyone.
pub fn first_waiter(ledger: &Ledger, places: &[Place]) -> Result<()> {
    if let Some(ticket) = ledger.first_awake_ticket(places.iter())? {
        ticket.ring();
    }
    Ok(())
}

/// Rings each waiter and keeper that has something to do, unless it is in `rung` already.
///
/// Only the first waiter does this, so that two waiters who see things differently cannot keep each other awake.
pub fn those_due(ledger: &Ledger, seen: &Observation, plan: &Plan, rung: &mut HashSet<JobKey>) -> Result<()> {
    let needs_blocked_gpus = compat::is_any_waiter_0_1(&seen.entries);
    for (entry, verdict) in plan.entries.iter().map(|at| &seen.entries[*at]).zip(&plan.verdicts) {
        if let Verdict::Wait(wait) = verdict {
            for holder in wait.preempts.iter().map(|at| &plan.world.holders[*at]) {
                if !holder.is_leaving && rung.insert(holder.key()) {
                    ring_keeper(ledger, seen, holder.key())?;
                }
            }
        }
        let is_due = match (verdict, &entry.label) {
            (Verdict::Wait(wait), Some(label)) => {
                let has_new_kept_gpus = !wait.keeps.is_empty() && !label.watch.minds_kept_gpus;
                let is_outdated =
                    needs_blocked_gpus && !compat::lists_blocked(label, &seen.lastingly_blocked(label, wait));
                has_new_kept_gpus || is_outdated
            }
            _ => true,
        };
        if is_due && !compat::is_0_1(&entry.place) && rung.insert(entry.key()) {
            ledger.ring_waiter(&entry.place)?;
        }
    }
    ring_unlabelled(ledger, &seen.entries, rung)
}

fn ring_keeper(ledger: &Ledger, seen: &Observation, job: JobKey) -> Result<()> {
    match seen.reservations.iter().find(|reservation| reservation.holder.key() == job) {
        Some(reservation) => ledger.ring_keeper(&reservation.holder),
        None => Ok(()),
    }
}

/// A waiter that has no room for a label is in nobody else's plan, so it must plan for itself. Of several that want
/// the same, only the first has a chance.
fn ring_unlabelled(ledger: &Ledger, entries: &[QueueEntry], rung: &mut HashSet<JobKey>) -> Result<()> {
    let mut shapes = HashSet::new();
    for entry in entries.iter().filter(|entry| entry.is_awake) {
        let is_first = shapes.insert((entry.owner, entry.place.shape));
        if is_first && entry.place.is_bare() && rung.insert(entry.key()) {
            ledger.ring_waiter(&entry.place)?;
        }
    }
    Ok(())
}
