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
pub use tracker::Tracker;

use crate::gpu::{BusyRule, Client, Usage};
use crate::ledger::{Id, Kind, Ledger, Reservation, Stage, compat};
use crate::sys::moment::Moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::{self, FileId};
use process_table::ProcessInfo;

pub const ID: &str = "GPULOCK_ID";
/// The ids around a nested reservation, outermost first. Should it end, its job is still within those.
pub const PARENTS: &str = "GPULOCK_PARENTS";

/// gpulock's own processes inherit a job's variables, and are no part of it.
const HELPERS: [&str; 5] = ["keeper", "anchor", "driver", "touch", "submit"];
/// Programs that have a daemon start the work.
const CONTAINER_CLIENTS: [&str; 6] = ["docker", "docker-compose", "nvidia-docker", "podman", "nerdctl", "ctr"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Membership {
    Inside,
    Outside,
    Unknown,
}

pub struct JobProcesses {
    pub id: Id,
    owner: u32,
    /// The command, and the processes that were found to be the job's before their ancestors went.
    known: HashSet<ProcessId>,
    /// When a run began. What its process had started before is no part of it.
    since: Moment,
    lifeline: Option<FileId>,
    /// False if its label is damaged or from another container, so that descent cannot be traced.
    is_traceable: bool,
    has_container_client: OnceCell<bool>,
}

impl JobProcesses {
    /// As the lock folder describes it. Anyone can write there, so this must never add to who is signalled.
    pub fn of(ledger: &Ledger, reservation: &Reservation, table: &ProcessTable) -> JobProcesses {
        let holder = &reservation.holder;
        let label = reservation.label.as_ref().filter(|label| label.job.local_pid().is_some());
        let since = label.filter(|label| label.kind == Kind::Run).and_then(|label| label.since_ticks).unwrap_or(0);
        let command = label.filter(|_| reservation.stage == Stage::Running).and_then(|label| label.job.process());
        let left_behind = label.iter().flat_map(|label| &label.kept_by).filter_map(|pid| table.get(*pid));
        let newest = label.and_then(|label| label.kept_by_ticks).unwrap_or(u64::MAX);
        let left_behind = left_behind
            .filter(|facts| (since..=newest).contains(&facts.id.started) && facts.owner() == Some(holder.owner));
        let lifeline = ledger.job_lifeline(holder).ok().flatten().and_then(|file| file.metadata().ok());
        JobProcesses {
            id: holder.id,
            owner: holder.owner,
            known: left_behind.map(|facts| facts.id).chain(command).collect(),
            since: Moment::at(since),
            lifeline: lifeline.map(|metadata| procfs::file_id(&metadata)),
            is_traceable: label.is_some(),
            has_container_client: OnceCell::new(),
        }
    }

    /// For ending a job whose keeper was killed. It takes the kernel's word for who carries the id or the lifeline,
    /// and a label's only if that is surely this job's. In doubt, a process is left out.
    pub fn without_keeper(ledger: &Ledger, reservation: &Reservation) -> JobProcesses {
        let table = ProcessTable::default();
        let mut job = JobProcesses::of(ledger, reservation, &table);
        let all = procfs::pids().into_iter().filter_map(|pid| table.get(pid));
        let marked: HashSet<_> = all.filter(|it| !is_helper(it) && job.marks(it)).map(|it| it.id).collect();
        let label = reservation.label.as_ref().filter(|label| {
            label.job.process().is_some_and(|command| !compat::may_be_swapped(&label.job) || marked.contains(&command))
        });
        // A pid with no start time may have been given out again.
        let is_sure = |process: ProcessId| {
            label.is_some_and(|it| it.kept_by_ticks.is_some() || it.job.process() == Some(process))
        };
        job.known.retain(|process| is_sure(*process) && procfs::owner(process.pid) == Some(job.owner));
        job.known.extend(marked);
        // What began in the very tick of the grant may have begun before it.
        let labelled = label.and_then(|label| label.since_ticks?.checked_add(1)).map(Moment::at);
        let marked = || ledger.marks(&reservation.holder)?.since.map(Moment::after_uptime);
        job.since = labelled.or_else(marked).unwrap_or_else(Moment::now);
        job
    }

    pub fn knows(&self, process: ProcessId) -> bool {
        self.known.contains(&process)
    }

    /// Whether the process keeps this hold's locks.
    pub fn is_anchor(&self, process: &ProcessInfo) -> bool {
        process.stat.name == "gpulock-anchor" && process.owner() == Some(self.owner) && self.has_the_lifeline(process)
    }

    pub fn has_the_lifeline(&self, process: &ProcessInfo) -> bool {
        self.lifeline.is_some_and(|it| process.lifelines().contains(&it))
    }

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

    pub fn includes(&self, table: &ProcessTable, pid: i32) -> bool {
        for process in table.ancestry(pid).take_while(|process| !is_helper(process)) {
            if self.known.contains(&process.id) {
                return true;
            }
            if self.since.is_after(process.id) {
                return false;
            }
            if self.marks(&process) {
                return true;
            }
        }
        false
    }

    fn marks(&self, process: &ProcessInfo) -> bool {
        let is_owners = process.owner() == Some(self.owner);
        let has_id = || process.job_ids().is_some_and(|ids| ids.contains(&self.id));
        ((is_owners || process.is_in_container()) && has_id()) || (is_owners && self.has_the_lifeline(process))
    }

    /// Its live processes among these pids, oldest first.
    pub fn processes(&self, table: &ProcessTable, pids: &[i32]) -> Vec<ProcessId> {
        let live = pids.iter().filter_map(|pid| table.get(*pid)).filter(|process| !process.stat.ended);
        let mut found: Vec<_> = live.map(|process| process.id).filter(|id| self.includes(table, id.pid)).collect();
        found.sort_unstable();
        found
    }

    fn has_container_client(&self, table: &ProcessTable) -> bool {
        *self.has_container_client.get_or_init(|| {
            let is_client = |pid: &i32| table.get(*pid).is_some_and(|it| CONTAINER_CLIENTS.contains(&&*it.stat.name));
            procfs::pids().into_iter().filter(is_client).any(|pid| self.includes(table, pid))
        })
    }
}

/// The reservations that a process's variables say that it is in, innermost first.
pub fn ids_in(variable: impl Fn(&str) -> Option<String>) -> Vec<Id> {
    let Some(id) = variable(ID) else { return Vec::new() };
    let parents = variable(PARENTS).unwrap_or_default();
    [id.as_str()].into_iter().chain(parents.rsplit(',')).filter_map(|id| id.parse().ok()).collect()
}

pub fn is_helper(process: &ProcessInfo) -> bool {
    process
        .stat
        .name
        .strip_prefix("gpulock-")
        .is_some_and(|role| HELPERS.contains(&role) || compat::HELPERS_OF_0_1.contains(&role))
}

/// Whether a job is, or may be, on a GPU. `touches` are the pids of its touch contexts, which are not use.
pub fn may_use(rule: &BusyRule, usage: &Usage, touches: &[i32], membership: impl Fn(i32) -> Membership) -> bool {
    let is_touch = |client: &Client| touches.contains(&client.pid);
    let is = |client: &Client, wanted| !is_touch(client) && membership(client.pid) == wanted;
    // In a container the driver may list the touch under the host's pid for it.
    let has_unlisted_touch = !touches.is_empty() && !usage.processes.iter().any(is_touch);
    let could_be_it = |client: &&Client| has_unlisted_touch && rule.counts(client) && is(client, Membership::Unknown);
    let disguised = usage.processes.iter().find(could_be_it).map(|client| client.pid);
    // An MPS server may be at work for clients that are not listed.
    let is_strangers = |client: &Client| !client.is_mps_server && is(client, Membership::Outside);
    let is_excused = |client: &Client| is_touch(client) || Some(client.pid) == disguised || is_strangers(client);
    // A process of the job's own is use even if it only draws.
    usage.may_hide_processes
        || usage.processes.iter().any(|client| is(client, Membership::Inside))
        || rule.reason(usage, is_excused).is_some()
}
