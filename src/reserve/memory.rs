//! How much of a GPU's memory is in use beyond what its shares account for.

use crate::gpu::{BusyRule, Client, Usage, Uuid};
use crate::job::{self, JobProcesses, Membership, ProcessTable};
use crate::ledger::{Excess, Ledger, Reservation};
use crate::plan::Observation;
use crate::units::WHOLE;

/// Each share counts as the more of its size and its use. Use that cannot be traced to a share is counted
/// on top of them all, which errs towards waiting. `excused` is a process whose use is the request's own.
pub fn excess(
    ledger: &Ledger,
    seen: &Observation,
    (gpu, total): (&Uuid, u64),
    usage: &Usage,
    rule: &BusyRule,
    excused: Option<i32>,
) -> Excess {
    let as_parts =
        |bytes: u64| (u128::from(bytes) * u128::from(WHOLE) / u128::from(total.max(1))).min(WHOLE.into()) as u64;
    let (table, mut overuse, mut yielding) = (ProcessTable::default(), 0, 0);
    let (own, mut untraced): (Vec<_>, Vec<_>) = usage.processes.iter().partition(|client| Some(client.pid) == excused);
    let mut traced: u64 = own.iter().filter_map(|client| client.memory).sum();
    for reservation in &seen.reservations {
        let Some(portion) = reservation.holder.claims.get(gpu).filter(|_| !untraced.is_empty()) else { continue };
        let job = JobProcesses::of(ledger, reservation, &table);
        let its =
            untraced.extract_if(.., |it| reservation.touch_pids().contains(&it.pid) || job.includes(&table, it.pid));
        let bytes: u64 = its.filter_map(|client| client.memory).sum();
        traced += bytes;
        let beyond = as_parts(bytes).saturating_sub(portion.parts);
        overuse += beyond;
        yielding += if reservation.is_preemptible() { beyond } else { 0 };
    }
    let other = usage.live_memory().or(usage.memory).unwrap_or(0).saturating_sub(traced);
    let other = if other > rule.memory { as_parts(other) } else { 0 };
    // Where the driver does not say whose it is, this much may be the shares' own, and end with them.
    // That is not assumed of a share that may have started beside outsiders.
    let is_unclear = usage.may_hide_processes || usage.processes.iter().any(|client| client.memory.is_none());
    let promised = seen.holders_of(gpu).filter(|it| !it.accepts_outsiders()).map(|it| it.holder.claims[gpu].parts);
    let maybe_theirs = if is_unclear { other.min(promised.sum()) } else { 0 };
    yielding += if seen.holders_of(gpu).all(Reservation::is_preemptible) { maybe_theirs } else { 0 };
    Excess { overuse: overuse + maybe_theirs, other: other - maybe_theirs, yielding }
}

/// Why a GPU would be busy once its jobs had ended, if it would.
pub fn busy_without_jobs(
    ledger: &Ledger,
    seen: &Observation,
    gpu: &Uuid,
    usage: &Usage,
    rule: &BusyRule,
    excused: Option<i32>,
) -> Option<String> {
    let table = ProcessTable::default();
    let jobs: Vec<_> = seen.holders_of(gpu).map(|it| (it.touch_pids(), JobProcesses::of(ledger, it, &table))).collect();
    let is_a_jobs = |pid: i32| {
        let is_nested_touch = || !jobs.is_empty() && table.get(pid).is_some_and(|it| job::is_helper(&it));
        jobs.iter().any(|(touches, job)| touches.contains(&pid) || job.includes(&table, pid)) || is_nested_touch()
    };
    let is_excused = |client: &Client| Some(client.pid) == excused || is_a_jobs(client.pid);
    if jobs.is_empty() || seen.holders_of(gpu).any(Reservation::accepts_outsiders) {
        return rule.reason(usage, is_excused);
    }
    // The GPU was clear when these jobs took it, so use that cannot be traced is most likely theirs.
    let is_intruder = |client: &Client| {
        let is_outside = || jobs.iter().all(|(_, job)| job.membership(&table, client.pid) == Membership::Outside);
        rule.blames(client) && !client.is_mps_server && !is_excused(client) && is_outside()
    };
    usage.processes.iter().any(is_intruder).then(|| rule.reason(usage, |client| !is_intruder(client)))?
}
