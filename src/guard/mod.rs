//! Finds who is on a reserved GPU outside its jobs, and whether that is sure enough to end them.
//!
//! Root runs this on a folder that anyone can write to. So a label can only spare a process. To end one takes
//! the kernel's word: who has the flock, and when files and processes came to be.

mod sightings;

use std::cell::LazyCell;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

pub use sightings::Sightings;

use crate::config::Config;
use crate::gpu::{Client, Detail, Driver, Gpu, Usage, Uuid};
use crate::job::{JobProcesses, Membership, ProcessTable};
use crate::ledger::{Ledger, Reservation};
use crate::sys::process::ProcessId;
use crate::sys::{self, container, moment, procfs};
use crate::text;

/// The kernel stamps files and processes with coarse clocks.
const MARGIN: SignedDuration = SignedDuration::from_millis(100);

pub struct Intruder {
    pub pid: i32,
    /// The GPU's id, and the users who have reserved it.
    pub gpu: String,
    pub holders: String,
    /// The process and its user, if it is surely no part of a job there.
    pub stranger: Option<(ProcessId, u32)>,
    /// Why it must not be ended.
    pub doubt: Option<&'static str>,
}

impl Intruder {
    pub fn may_be_ended(&self) -> Option<ProcessId> {
        self.stranger.filter(|_| self.doubt.is_none()).map(|(process, _)| process)
    }
}

pub fn intruders(config: &Config, driver: &mut Driver) -> Result<Vec<Intruder>> {
    // The driver first: a job that it lists has made its claim by then.
    let inventory = driver.inventory(&mut || Ok(()))?;
    let uuids = inventory.uuids();
    let usage = driver.read(&uuids, Detail::Busy, &mut || Ok(()))?.usage;
    let ledger = Ledger::open(config.lock_folder())?;
    let reservations = ledger.settled_reservations()?;
    let table = ProcessTable::default();

    let mut found = Vec::new();
    for (uuid, usage) in uuids.iter().zip(&usage) {
        let here = reservations.iter().filter(|r| r.holder.claims.contains_key(uuid));
        let jobs: Vec<_> = here.map(|r| (r, JobProcesses::of(&ledger, r, &table))).collect();
        if let (Some(gpu), Ok(usage), false) = (inventory.find(uuid), usage, jobs.is_empty()) {
            found.extend(ReservedGpu { config, ledger: &ledger, table: &table, uuid, usage, jobs }.intruders(gpu));
        }
    }
    Ok(found)
}

struct ReservedGpu<'a> {
    config: &'a Config,
    ledger: &'a Ledger,
    table: &'a ProcessTable,
    uuid: &'a Uuid,
    usage: &'a Usage,
    jobs: Vec<(&'a Reservation, JobProcesses)>,
}

impl ReservedGpu<'_> {
    fn intruders(&self, gpu: &Gpu) -> Vec<Intruder> {
        let owners: std::collections::BTreeSet<_> = self.jobs.iter().map(|(r, _)| r.holder.owner).collect();
        let since = LazyCell::new(|| self.surely_reserved_since());
        let intruder = |client: &Client| {
            let stranger = self.stranger(client);
            Intruder {
                pid: client.pid,
                gpu: gpu.id(),
                holders: text::join(owners.iter().map(|uid| sys::user_name(*uid)), ", "),
                stranger: stranger.ok(),
                doubt: stranger.and_then(|(process, _)| self.check_came_later(process, (*since)?)).err(),
            }
        };
        let is_outside = |client: &&Client| self.config.busy.blames(client) && !self.is_inside(client.pid);
        self.usage.processes.iter().filter(is_outside).map(intruder).collect()
    }

    fn is_inside(&self, pid: i32) -> bool {
        let is_touch = |r: &Reservation| {
            r.label.as_ref().is_some_and(|label| label.touch_pids.contains(&pid))
                && procfs::owner(pid) == Some(r.holder.owner)
        };
        self.jobs.iter().any(|(r, job)| is_touch(r) || job.includes(self.table, pid))
    }

    fn stranger(&self, client: &Client) -> Result<(ProcessId, u32), &'static str> {
        if container::host_is_wsl() {
            return Err("under WSL the driver's pids cannot be trusted");
        }
        let process = self.table.get(client.pid).filter(|_| self.pids_are_ours());
        let (owner, process) =
            process.and_then(|it| Some((it.owner()?, it))).ok_or("the process cannot be identified from here")?;
        let is_outside = |job: &JobProcesses| job.membership(self.table, client.pid) == Membership::Outside;
        // Root's job can start processes as anyone.
        let is_named = |id| process.job_ids().is_none_or(|ids| ids.contains(&id));
        let may_be_from_root = |r: &Reservation| r.holder.owner == 0 && is_named(r.holder.id);
        if !self.config.busy.counts(client) {
            Err("it is a display program, the MPS server, or in ignore_processes")
        } else if process.is_in_container() {
            Err("it is in a container, which a job may have started")
        } else if process.in_container().is_none() {
            Err("it cannot be told whether it is in a container")
        } else if owner == 0 {
            Err("it is root's")
        } else if self.jobs.iter().any(|(r, job)| r.holder.owner == owner || !is_outside(job) || may_be_from_root(r)) {
            // As when a server of theirs does the job's work.
            Err("it may be working for a job there")
        } else if self.ledger.lets_a_user_remove_files() && self.shows_a_reservation(client.pid, owner) {
            Err("the lock folder's owner may have removed its reservation; run `sudo gpulock setup`")
        } else {
            Ok((process.id, owner))
        }
    }

    fn shows_a_reservation(&self, pid: i32, owner: u32) -> bool {
        let mut own = self.table.ancestry(pid).take_while(|process| process.owner() == Some(owner));
        own.any(|process| process.job_ids().is_none_or(|ids| !ids.is_empty()) || procfs::has_any_flock(process.id.pid))
    }

    /// In a container the driver may give the host's pids, which name other processes here.
    fn pids_are_ours(&self) -> bool {
        procfs::is_ours() && !procfs::in_container()
    }

    /// From when every reservation on it is proved, by the wall clock and in ticks after boot.
    fn surely_reserved_since(&self) -> Result<(Timestamp, u64), &'static str> {
        let lockers = self.ledger.lockers(self.uuid);
        let is_a_jobs = |pid: &i32| {
            let Some(process) = self.table.get(*pid) else { return true };
            let mut own = self.jobs.iter().filter(|(r, _)| process.owner() == Some(r.holder.owner));
            own.any(|(_, job)| process.stat.name.starts_with("gpulock") || job.includes(self.table, *pid))
        };
        if !lockers.iter().all(is_a_jobs) {
            return Err("the GPU is also locked with no reservation, as by flock(1)");
        }
        let mut since = (Timestamp::MIN, 0);
        for (reservation, _) in &self.jobs {
            let (holder, label) = (&reservation.holder, reservation.label.as_ref());
            match label.and_then(|label| label.accepts_outsiders) {
                Some(true) => return Err("a job there accepted outside use"),
                // A nested run has its parent's GPU, and is proved by the parent's lock.
                Some(false) if holder.parent.is_some() => continue,
                Some(false) => {}
                None => return Err("a job there does not say whether it accepted outside use"),
            }
            let keeper = label.and_then(|label| label.keeper_pid).filter(|pid| lockers.contains(pid));
            let keeper = keeper.and_then(|pid| self.table.get(pid)).filter(|it| it.owner() == Some(holder.owner));
            let keeper = keeper.ok_or("a reservation there has no keeper that holds the lock")?;
            let placed = self.ledger.in_place_since(holder, self.uuid).ok_or("a claim there has been tampered with")?;
            since = (since.0.max(placed), since.1.max(keeper.id.started));
        }
        Some(since).filter(|(time, _)| *time > Timestamp::MIN).ok_or("no reservation there holds the lock")
    }

    /// By both clocks: a keeper can be started ahead of its claim, and the wall clock can be stepped.
    fn check_came_later(&self, process: ProcessId, (time, ticks): (Timestamp, u64)) -> Result<(), &'static str> {
        let is_later = |process: ProcessId| {
            let started = Timestamp::now().checked_sub(moment::age(process));
            process.started > ticks && started.is_ok_and(|started| started.duration_since(time) > MARGIN)
        };
        let is_on_gpu = |pid: i32| self.usage.processes.iter().any(|client| client.pid == pid);
        if !is_later(process) {
            Err("it may be older than the reservation")
        } else if self.table.ancestry(process.pid).any(|up| is_on_gpu(up.id.pid) && !is_later(up.id)) {
            Err("it was started by a process that was there before the reservation")
        } else {
            Ok(())
        }
    }
}
