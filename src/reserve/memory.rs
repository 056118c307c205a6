//! Tells apart the use of a GPU by gpulock's own jobs, and by everything else.

use crate::gpu::{BusyRule, GpuProcess, Usage, Uuid};
use crate::job::{self, JobProcesses, ProcessTable};
use crate::ledger::{Excess, Ledger, Reservation};
use crate::plan::Observation;
use crate::units::WHOLE;

/// The driver's answer about one GPU, with all that is needed to say whose use it is.
pub struct GpuUse<'a> {
    pub ledger: &'a Ledger,
    pub seen: &'a Observation,
    pub gpu: &'a Uuid,
    pub usage: &'a Usage,
    pub rule: &'a BusyRule,
    /// A process whose use is the request's own.
    pub excused: Option<i32>,
}

/// The memory that can be traced to a job or to the excused process.
#[derive(Default)]
struct TracedUse {
    bytes: u64,
    /// The parts that jobs use beyond their shares.
    overuse: u64,
    /// How much of `overuse` is by preemptible jobs.
    preemptible_overuse: u64,
}

impl GpuUse<'_> {
    /// How much memory is in use beyond the sizes of the GPU's shares.
    ///
    /// Each share counts as its size or its use, whichever is more. Use that cannot be traced to a share is counted on
    /// top of them all. So in doubt, a request waits.
    pub fn excess(&self, total_bytes: u64) -> Excess {
        let table = ProcessTable::default();
        let traced = self.trace(&table, total_bytes);
        let untraced_bytes = self.usage.live_memory().or(self.usage.memory).unwrap_or(0).saturating_sub(traced.bytes);
        let untraced = if untraced_bytes > self.rule.memory { as_parts(untraced_bytes, total_bytes) } else { 0 };
        let maybe_by_shares = untraced.min(self.most_hidden_use_by_shares());
        let all_give_way = self.seen.holders_of(self.gpu).all(Reservation::gives_way);
        Excess {
            overuse: traced.overuse + maybe_by_shares,
            other: untraced - maybe_by_shares,
            preemptible: traced.preemptible_overuse + if all_give_way { maybe_by_shares } else { 0 },
        }
    }

    /// Finds the job of each process on the GPU, and adds up their memory.
    fn trace(&self, table: &ProcessTable, total_bytes: u64) -> TracedUse {
        let (excused, mut untraced): (Vec<_>, Vec<_>) =
            self.usage.processes.iter().partition(|client| Some(client.pid) == self.excused);
        let mut traced =
            TracedUse { bytes: excused.iter().filter_map(|client| client.memory).sum(), ..TracedUse::default() };
        for reservation in self.seen.holders_of(self.gpu) {
            if untraced.is_empty() {
                break;
            }
            let job = JobProcesses::of(self.ledger, reservation, table);
            let is_in_job = |pid: i32| reservation.touch_pids().contains(&pid) || job.includes(table, pid);
            let clients = untraced.extract_if(.., |client| is_in_job(client.pid));
            let bytes: u64 = clients.filter_map(|client| client.memory).sum();
            let overuse = as_parts(bytes, total_bytes).saturating_sub(reservation.holder.claims[self.gpu].parts);
            traced.bytes += bytes;
            traced.overuse += overuse;
            if reservation.is_preemptible() {
                traced.preemptible_overuse += overuse;
            }
        }
        traced
    }

    /// How many parts of the untraced use may belong to the shares, and so end with them.
    ///
    /// That is none if the driver says whose all the memory is. A share that may have started beside outside use is
    /// left out.
    fn most_hidden_use_by_shares(&self) -> u64 {
        let usage = self.usage;
        let is_unclear = usage.may_hide_processes || usage.processes.iter().any(|client| client.memory.is_none());
        if !is_unclear {
            return 0;
        }
        let shares = self.seen.holders_of(self.gpu).filter(|share| !share.accepts_outsiders());
        shares.map(|share| share.holder.claims[self.gpu].parts).sum()
    }

    /// Why the GPU would still be busy after its jobs had ended. None if it would be clear.
    pub fn why_busy_without_jobs(&self) -> Option<String> {
        let GpuUse { ledger, seen, gpu, usage, rule, excused } = *self;
        let table = ProcessTable::default();
        let jobs: Vec<_> =
            seen.holders_of(gpu).map(|r| (r.touch_pids(), JobProcesses::of(ledger, r, &table))).collect();
        let belongs_to_a_job = |pid: i32| {
            let is_nested_touch = || !jobs.is_empty() && table.get(pid).is_some_and(|it| job::is_helper(&it));
            jobs.iter().any(|(touches, job)| touches.contains(&pid) || job.includes(&table, pid)) || is_nested_touch()
        };
        let is_excused = |client: &GpuProcess| Some(client.pid) == excused || belongs_to_a_job(client.pid);
        if jobs.is_empty() || seen.holders_of(gpu).any(Reservation::accepts_outsiders) {
            return rule.reason(usage, is_excused);
        }

        // The GPU was clear when these jobs took it, so use that cannot be traced is most likely theirs. Only a process
        // that is surely outside all of them counts.
        let is_intruder = |client: &GpuProcess| {
            job::is_intruder(rule, &table, jobs.iter().map(|(_, job)| job), client) && !is_excused(client)
        };
        if !usage.processes.iter().any(is_intruder) {
            return None;
        }
        rule.reason(usage, |client| !is_intruder(client))
    }
}

/// Converts bytes to parts of a GPU, up to the whole.
fn as_parts(bytes: u64, total_bytes: u64) -> u64 {
    (u128::from(bytes) * u128::from(WHOLE) / u128::from(total_bytes.max(1))).min(WHOLE.into()) as u64
}
