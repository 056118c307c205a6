//! The queue's part of a snapshot. It makes the same plan as the waiters do.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;

use super::snapshot::{self, GpuState};
use crate::booking::Calendar;
use crate::config::Config;
use crate::gpu::{Gpu, Uuid};
use crate::ledger::{self, JobKey, JobLabel, Ledger, Obstacle, QueueEntry, Reservation};
use crate::plan::planner::{self, Verdict, World};
use crate::plan::reason::{kept_for, reason};
use crate::plan::{Observation, Plan};
use crate::sys::{self, procfs};

const MAX_ESTIMATED_PARKED: usize = 400;

/// The host as `status` has just found it.
pub struct Host<'a> {
    pub config: &'a Config,
    pub ledger: &'a Ledger,
    pub calendar: &'a Rc<Calendar>,
    pub gpus: &'a [Gpu],
    pub reservations: &'a [Reservation],
    /// The GPUs that a plain flock holds, each with the pid that took it, if that is known.
    pub flocks: &'a [(Uuid, Option<i32>)],
}

impl Host<'_> {
    /// Lists the waiters: first the host's own queue in serving order, and then the nested queues.
    ///
    /// It also writes into `rows` which waiter each free GPU is kept for.
    pub fn waiters(&self, entries: &[QueueEntry], rows: &mut [snapshot::GpuStatus]) -> Vec<snapshot::WaiterStatus> {
        let mut waiters = Vec::new();
        let parent_of = |entry: &QueueEntry| entry.place.parent.map(|id| JobKey { id, owner: entry.owner });
        for parent_key in entries.iter().map(parent_of).collect::<BTreeSet<_>>() {
            let parent = self.reservations.iter().map(|r| &r.holder).find(|holder| Some(holder.key()) == parent_key);
            let queue = entries.iter().filter(|entry| parent_of(entry) == parent_key).cloned().collect();
            let mut seen =
                Observation::of(self.ledger, parent, queue, self.reservations.to_vec(), self.calendar.clone());
            if parent_key.is_none() {
                self.update_obstacles(&mut seen, rows);
            }
            let plan = seen.plan();
            if parent_key.is_none() {
                explain_kept_gpus(rows, &seen, &plan);
            }
            let starts = expected_starts(&seen, &plan);
            let clock = Timestamp::now();
            for at in display_order(&mut seen) {
                let starts = starts.get(&at).copied();
                let starts = starts.and_then(|start| clock.checked_add(start.saturating_sub(seen.now)).ok());
                waiters.extend(waiter_row(
                    &seen.entries[at],
                    waiters.len() + 1,
                    reason(&seen, &plan, at, self.gpus),
                    starts,
                ));
            }
        }
        waiters
    }

    /// Updates the obstacles that waiters have published with what `status` has just read, which is newer.
    fn update_obstacles(&self, seen: &mut Observation, rows: &[snapshot::GpuStatus]) {
        let rule = ledger::busy_rule_id(&self.config.busy, None);
        for (gpu, row) in rows.iter().filter_map(|row| Some((row.uuid.as_ref()?, row))) {
            let why = row.reason.as_deref().unwrap_or_default();
            match row.state {
                GpuState::Busy => seen.note_obstacle(&Obstacle::busy(gpu, why, Duration::ZERO), rule),
                GpuState::Unavailable => seen.note_obstacle(&Obstacle::failing(gpu, why, Duration::ZERO), rule),
                GpuState::Free => seen.note_clear(gpu, rule),
                GpuState::Reserved | GpuState::Shared => {}
            }
        }
        for (gpu, pid) in self.flocks {
            seen.note_obstacle(&Obstacle::locked(gpu, *pid, Duration::ZERO), rule);
        }
    }
}

/// When the waiters should start, by their indices in `seen.entries`. Each step of an estimate is a whole plan, so it
/// covers only the waiters that are served before the last of `MAX_ESTIMATED_PARKED`.
fn expected_starts(seen: &Observation, plan: &Plan) -> BTreeMap<usize, Duration> {
    let mut parked = 0;
    let is_covered = |at: &usize| {
        parked += usize::from(seen.entries[plan.entries[*at]].is_parked());
        parked <= MAX_ESTIMATED_PARKED
    };
    let covered: Vec<_> = planner::serving_order(&plan.world).into_iter().take_while(is_covered).collect();
    let waiters = covered.iter().map(|at| plan.world.waiters[*at].clone()).collect();
    let starts = planner::starts(&World { waiters, ..plan.world.clone() });
    covered.into_iter().zip(starts).filter_map(|(at, start)| Some((plan.entries[at], start?))).collect()
}

/// The entries' indices, in the order to show them.
///
/// A stopped waiter is shown in the place that it gets back when it continues.
fn display_order(seen: &mut Observation) -> Vec<usize> {
    let awake: Vec<_> = seen.entries.iter_mut().map(|entry| std::mem::replace(&mut entry.is_awake, true)).collect();
    let plan = seen.plan();
    for (entry, is_awake) in seen.entries.iter_mut().zip(awake) {
        entry.is_awake = is_awake;
    }
    let unplanned = (0..seen.entries.len()).filter(|at| plan.entries.binary_search(at).is_err());
    planner::serving_order(&plan.world).into_iter().map(|at| plan.entries[at]).chain(unplanned).collect()
}

/// Gives each free GPU that the plan keeps for a waiter a reason that names the first such waiter.
fn explain_kept_gpus(rows: &mut [snapshot::GpuStatus], seen: &Observation, plan: &Plan) {
    for (at, verdict) in plan.entries.iter().zip(&plan.verdicts) {
        let gpus = match verdict {
            Verdict::Take(chosen) => chosen.iter().map(|choice| choice.gpu).collect(),
            Verdict::Wait(wait) => wait.keeps.clone(),
        };
        let is_kept =
            |row: &&mut snapshot::GpuStatus| gpus.iter().any(|gpu| row.uuid.as_ref() == Some(&plan.gpus[*gpu]));
        for row in rows.iter_mut().filter(|row| row.state == GpuState::Free).filter(is_kept) {
            row.reason.get_or_insert_with(|| kept_for(&seen.entries[*at]));
        }
    }
}

/// None if the waiter's label is missing for a moment. A waiter that has no room for a label is shown without one.
fn waiter_row(
    entry: &QueueEntry,
    place: usize,
    reason: String,
    starts: Option<Timestamp>,
) -> Option<snapshot::WaiterStatus> {
    let label = entry.label.as_ref();
    let job = label.map(|label| &label.job);
    let since = match job {
        Some(job) => job.queued,
        None if entry.place.is_bare() => Timestamp::now()
            .checked_sub(sys::uptime().saturating_sub(Duration::from_nanos(entry.place.arrival)))
            .ok()?,
        None => return None,
    };
    Some(snapshot::WaiterStatus {
        place,
        command_line: job.and_then(|job| read_command_line(job, entry.owner)),
        preemptible: label.is_some_and(|label| label.priority_if_preemptible().is_some()),
        id: entry.place.id,
        user: sys::user_name(entry.owner),
        pid: job.map(|job| job.pid).filter(|_| !entry.is_parked()),
        command: job.map(|job| job.command.clone()),
        note: job.and_then(|job| job.note.clone()),
        count: label.map(|label| label.want.count).filter(|count| *count > 0),
        share: label.and_then(|label| label.share),
        priority: entry.priority(),
        since,
        gpus: label.map(|label| label.want.gpus.clone()).unwrap_or_default(),
        parent: entry.place.parent,
        stopped: !entry.is_awake,
        reason,
        starts,
    })
}

/// The command that a waiter will run. Its arguments are read live, as ps would, and never stored.
fn read_command_line(job: &JobLabel, owner: u32) -> Option<String> {
    let process = job.process().filter(|process| process.is_alive() && procfs::owner(process.pid) == Some(owner))?;
    Some(snapshot::command_line(&procfs::last_arguments(process.pid, job.words?)?))
}
