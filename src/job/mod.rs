//! Which processes belong to a job. Lingering, limits, forced endings and `status` all ask here.
//!
//! A job is its command, every process of its owner that carries its id or its lifeline, every
//! process in a container that carries its id, and all that descend from any of those.

mod process_table;
mod tracker;
pub mod windows;

use std::cell::OnceCell;
use std::collections::HashSet;

pub use process_table::ProcessTable;
pub use tracker::JobTracker;

use crate::gpu::{BusyRule, GpuProcess, Usage};
use crate::ledger::{Id, JobKey, Kind, Ledger, Reservation, Stage, compat};
use crate::sys::moment::Moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, FileId};
use process_table::ProcessInfo;

/// The variable that has the id of a process's reservation.
pub const ID: &str = "GPULOCK_ID";
/// The variable that lists the ids of the reservations around a nested one, outermost first.
/// If the nested reservation ends, its processes are still within the outer ones.
pub const PARENTS: &str = "GPULOCK_PARENTS";

/// gpulock's own processes, each named `gpulock-NAME`. They inherit a job's variables, but are not part of the job.
const HELPERS: [&str; 6] = ["keeper", "anchor", "driver", "touch", "submit", "on-end"];
/// Programs that ask a daemon to start a container. The container's processes do not descend from the job.
const CONTAINER_CLIENTS: [&str; 6] = ["docker", "docker-compose", "nvidia-docker", "podman", "nerdctl", "ctr"];

/// Whether a process is part of a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Membership {
    Inside,
    Outside,
    Unknown,
}

/// The facts that are needed to recognize one job's processes.
pub struct JobProcesses {
    pub id: Id,
    owner: u32,
    /// The command, and the processes that were already found to be in the job. They stay in it if their parents end.
    known: HashSet<ProcessId>,
    /// When a run began. The children that its process had before then are not part of the job.
    since: Moment,
    lifeline: Option<FileId>,
    /// Whether a process is in the job if it carries the id. False once a later try can have that id.
    goes_by_id: bool,
    /// Whether the command's descendants can be found. False if the label is damaged or from another container.
    is_traceable: bool,
    has_container_client: OnceCell<bool>,
}

impl JobProcesses {
    /// The job as the lock folder describes it.
    ///
    /// Anyone can write in that folder, so the result must never be the reason that a process is signalled.
    pub fn of(ledger: &Ledger, reservation: &Reservation, table: &ProcessTable) -> JobProcesses {
        let holder = &reservation.holder;
        let label = reservation.label.as_ref().filter(|label| label.job.local_pid().is_some());
        let since = label.filter(|label| label.kind == Kind::Run).and_then(|label| label.since_ticks).unwrap_or(0);
        let command = label.filter(|_| reservation.stage == Stage::Running).and_then(|label| label.job.process());
        let left_behind = label.iter().flat_map(|label| &label.kept_by).filter_map(|pid| table.get(*pid));
        let newest = label.and_then(|label| label.kept_by_ticks).unwrap_or(u64::MAX);
        let left_behind = left_behind
            .filter(|process| (since..=newest).contains(&process.id.started) && process.owner() == Some(holder.owner));
        let lifeline = ledger.job_lifeline(holder).ok().flatten().and_then(|file| file.metadata().ok());
        JobProcesses {
            id: holder.id,
            owner: holder.owner,
            known: left_behind.map(|process| process.id).chain(command).collect(),
            since: Moment::at(since),
            lifeline: lifeline.map(|metadata| procfs::file_id(&metadata)),
            goes_by_id: true,
            is_traceable: label.is_some(),
            has_container_client: OnceCell::new(),
        }
    }

    /// The job of a keeper that was killed, checked well enough that its processes may be signalled.
    ///
    /// The kernel says which processes carry the id or the lifeline, and that is trusted. The label is trusted only
    /// if it surely belongs to this job. In doubt, a process is left out.
    pub fn without_keeper(ledger: &Ledger, reservation: &Reservation) -> JobProcesses {
        let table = ProcessTable::default();
        let mut job = JobProcesses::of(ledger, reservation, &table);
        let carriers: HashSet<_> = procfs::pids()
            .into_iter()
            .filter_map(|pid| table.get(pid))
            .filter(|process| !is_helper(process) && job.carries_id_or_lifeline(process))
            .map(|process| process.id)
            .collect();
        let label = reservation.label.as_ref().filter(|label| {
            label
                .job
                .process()
                .is_some_and(|command| !compat::may_be_swapped(&label.job) || carriers.contains(&command))
        });
        // If the label gives a pid with no start time, that pid may belong to another process by now.
        let is_sure = |process: ProcessId| {
            label.is_some_and(|label| label.kept_by_ticks.is_some() || label.job.process() == Some(process))
        };
        job.known.retain(|process| is_sure(*process) && procfs::owner(process.pid) == Some(job.owner));
        job.known.extend(carriers);
        // Start one tick later, because a process from the same tick as the grant may be older than the grant.
        let from_label = label.and_then(|label| label.since_ticks?.checked_add(1)).map(Moment::at);
        let from_marks = || ledger.marks(&reservation.holder)?.since.map(Moment::after_uptime);
        job.since = from_label.or_else(from_marks).unwrap_or_else(Moment::now);
        job
    }

    /// A job of which only the id and the command are known. Both come from its owner's private record.
    pub fn of_command(job: JobKey, command: ProcessId) -> JobProcesses {
        JobProcesses {
            id: job.id,
            owner: job.owner,
            known: HashSet::from([command]),
            since: Moment::at(command.started),
            lifeline: None,
            goes_by_id: true,
            is_traceable: true,
            has_container_client: OnceCell::new(),
        }
    }

    /// Whether the process is already known to be in the job. This reads nothing from /proc.
    pub fn knows(&self, process: ProcessId) -> bool {
        self.known.contains(&process)
    }

    /// Whether the process keeps this hold's locks.
    pub fn is_anchor(&self, process: &ProcessInfo) -> bool {
        process.stat.name == "gpulock-anchor" && process.owner() == Some(self.owner) && self.holds_lifeline(process)
    }

    pub fn holds_lifeline(&self, process: &ProcessInfo) -> bool {
        self.lifeline.is_some_and(|lifeline| process.lifelines().contains(&lifeline))
    }

    /// Like `includes`, but it tells a process that is surely outside the job from one that may be inside.
    pub fn membership(&self, table: &ProcessTable, pid: i32) -> Membership {
        let Some(process) = table.get(pid) else { return Membership::Unknown };
        if self.includes(table, pid) {
            return Membership::Inside;
        }
        let could_be_ours = match process.owner() {
            Some(owner) if owner == self.owner => {
                !is_helper(&process) && (process.job_ids().is_none() || !self.is_traceable)
            }
            Some(_) => process.is_in_container() && process.job_ids().is_none() && self.has_container_client(table),
            None => true,
        };
        if could_be_ours { Membership::Unknown } else { Membership::Outside }
    }

    /// Whether the process is surely in the job, by itself or through an ancestor.
    pub fn includes(&self, table: &ProcessTable, pid: i32) -> bool {
        for process in table.ancestry(pid).take_while(|process| !is_helper(process)) {
            if self.known.contains(&process.id) {
                return true;
            }
            if self.since.is_after(process.id) {
                return false;
            }
            if self.carries_id_or_lifeline(&process) {
                return true;
            }
        }
        false
    }

    fn carries_id_or_lifeline(&self, process: &ProcessInfo) -> bool {
        let is_owners = process.owner() == Some(self.owner);
        ((is_owners || process.is_in_container()) && self.is_carried_by(process))
            || (is_owners && self.holds_lifeline(process))
    }

    fn is_carried_by(&self, process: &ProcessInfo) -> bool {
        self.goes_by_id && process.job_ids().is_some_and(|ids| ids.contains(&self.id))
    }

    /// Whether the process is the supervisor of a job that this job has submitted.
    pub fn has_submitted(&self, process: &ProcessInfo) -> bool {
        process.stat.name == "gpulock-submit"
            && !self.since.is_after(process.id)
            && process.owner() == Some(self.owner)
            && self.is_carried_by(process)
    }

    /// The job's live processes among these pids, oldest first.
    pub fn processes(&self, table: &ProcessTable, pids: &[i32]) -> Vec<ProcessId> {
        let live = pids.iter().filter_map(|pid| table.get(*pid)).filter(|process| !process.stat.ended);
        let mut found: Vec<_> = live.map(|process| process.id).filter(|id| self.includes(table, id.pid)).collect();
        found.sort_unstable();
        found
    }

    fn has_container_client(&self, table: &ProcessTable) -> bool {
        *self.has_container_client.get_or_init(|| {
            let is_client = |pid: &i32| {
                table.get(*pid).is_some_and(|process| CONTAINER_CLIENTS.contains(&process.stat.name.as_str()))
            };
            procfs::pids().into_iter().filter(is_client).any(|pid| self.includes(table, pid))
        })
    }
}

/// The reservations that a process is in according to its variables, innermost first.
pub fn ids_in(variable: impl Fn(&str) -> Option<String>) -> Vec<Id> {
    let Some(id) = variable(ID) else { return Vec::new() };
    let parents = variable(PARENTS).unwrap_or_default();
    [id.as_str()].into_iter().chain(parents.rsplit(',')).filter_map(|id| id.parse().ok()).collect()
}

/// Whether the process has the name of one of gpulock's own, such as a keeper or a touch.
pub fn is_helper(process: &ProcessInfo) -> bool {
    let Some(role) = process.stat.name.strip_prefix("gpulock-") else { return false };
    HELPERS.contains(&role) || compat::HELPERS_OF_0_1.contains(&role)
}

/// Whether a process makes a GPU busy, and is surely outside all of that GPU's jobs. A touch never is.
pub fn is_intruder<'a>(
    rule: &BusyRule,
    table: &ProcessTable,
    mut jobs: impl Iterator<Item = &'a JobProcesses>,
    client: &GpuProcess,
) -> bool {
    rule.is_busy_with(client)
        && !client.is_mps_server
        && jobs.all(|job| job.membership(table, client.pid) == Membership::Outside)
        && !table.get(client.pid).is_some_and(|process| is_helper(&process))
}

/// Whether a job is, or may be, on a GPU. `touches` are the pids of its touch contexts, which do not count as use.
pub fn may_use(rule: &BusyRule, usage: &Usage, touches: &[i32], membership: impl Fn(i32) -> Membership) -> bool {
    let is_touch = |client: &GpuProcess| touches.contains(&client.pid);
    let is = |client: &GpuProcess, wanted| !is_touch(client) && membership(client.pid) == wanted;

    // In a container, the driver may list the touch under its pid on the host. So if the touch is not in the list,
    // one unknown process is taken to be the touch.
    let has_unlisted_touch = !touches.is_empty() && !usage.processes.iter().any(is_touch);
    let could_be_touch = |client: &&GpuProcess| rule.counts(client) && is(client, Membership::Unknown);
    let assumed_touch =
        if has_unlisted_touch { usage.processes.iter().find(could_be_touch).map(|client| client.pid) } else { None };

    // An MPS server is never an outsider, because it may be working for clients that the driver does not list.
    let is_outsider = |client: &GpuProcess| !client.is_mps_server && is(client, Membership::Outside);
    let is_excused = |client: &GpuProcess| is_touch(client) || Some(client.pid) == assumed_touch || is_outsider(client);
    // One of the job's own processes counts as use even if it only draws.
    usage.may_hide_processes
        || usage.processes.iter().any(|client| is(client, Membership::Inside))
        || rule.reason(usage, is_excused).is_some()
}
