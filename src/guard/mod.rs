//! Finds intruders: processes that are on a reserved GPU, but in none of its jobs. Decides whether each may be ended.
//!
//! Root runs this on a folder that anyone can write to. So a label can spare a process, but can never get it ended.
//! That needs facts from the kernel: who has the flock, and when files and processes were created.

mod sightings;

use std::cell::LazyCell;
use std::collections::BTreeSet;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

pub use sightings::Sightings;

use crate::config::Config;
use crate::gpu::{Detail, Driver, Gpu, GpuProcess, Usage, Uuid};
use crate::job::{JobProcesses, Membership, ProcessTable};
use crate::ledger::{Holder, Ledger, Reservation};
use crate::sys::process::ProcessId;
use crate::sys::{self, container, moment, procfs};
use crate::text;

/// How much later than the reservation a process must have started. The kernel's times for both are coarse.
const MARGIN: SignedDuration = SignedDuration::from_millis(100);

/// A process that is on a reserved GPU, and is not known to be in any job there.
pub struct Intruder {
    pub pid: i32,
    /// The GPU's id.
    pub gpu: String,
    /// The names of the users who have reserved the GPU.
    pub holders: String,
    /// The process and its uid, if it is surely not part of a job on the GPU.
    pub stranger: Option<(ProcessId, u32)>,
    /// Why the process must not be ended, if there is a reason.
    pub doubt: Option<&'static str>,
}

impl Intruder {
    /// The process, if there is no doubt about it.
    pub fn may_be_ended(&self) -> Option<ProcessId> {
        self.stranger.filter(|_| self.doubt.is_none()).map(|(process, _)| process)
    }
}

/// The intruders on all reserved GPUs.
pub fn intruders(config: &Config, driver: &mut Driver) -> Result<Vec<Intruder>> {
    // Ask the driver before reading the claims. Any job that the driver lists has made its claim by then.
    let inventory = driver.inventory(&mut || Ok(()))?;
    let uuids = inventory.uuids();
    let usage = driver.read(&uuids, Detail::Busy, &mut || Ok(()))?.usage;
    let ledger = Ledger::open(config.lock_folder())?;
    let reservations = ledger.settled_reservations()?;
    let table = ProcessTable::default();

    let mut found = Vec::new();
    for (uuid, usage) in uuids.iter().zip(&usage) {
        let jobs: Vec<_> = reservations
            .iter()
            .filter(|reservation| reservation.holder.claims.contains_key(uuid))
            .map(|reservation| (reservation, JobProcesses::of(&ledger, reservation, &table)))
            .collect();
        if !jobs.is_empty()
            && let Some(gpu) = inventory.find(uuid)
            && let Ok(usage) = usage
        {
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

/// The time from which the kernel proves that a GPU has been reserved, by two clocks.
#[derive(Clone, Copy)]
struct ReservedSince {
    /// When the newest claim was in place, by the wall clock.
    time: Timestamp,
    /// When the newest keeper started, in clock ticks after boot.
    ticks: u64,
}

impl ReservedGpu<'_> {
    fn intruders(&self, gpu: &Gpu) -> Vec<Intruder> {
        let owners: BTreeSet<_> = self.jobs.iter().map(|(reservation, _)| reservation.holder.owner).collect();
        let since = LazyCell::new(|| self.surely_reserved_since());
        let mut intruders = Vec::new();
        for client in &self.usage.processes {
            if !self.config.busy.is_busy_with(client) || self.is_in_a_job(client.pid) {
                continue;
            }
            let stranger = self.check_is_stranger(client);
            intruders.push(Intruder {
                pid: client.pid,
                gpu: gpu.id(),
                holders: text::join(owners.iter().map(|uid| sys::user_name(*uid)), ", "),
                stranger: stranger.ok(),
                doubt: stranger.and_then(|(process, _)| self.check_came_later(process, (*since)?)).err(),
            });
        }
        intruders
    }

    /// Whether the process is in one of the GPU's jobs, or is a job's touch.
    fn is_in_a_job(&self, pid: i32) -> bool {
        let is_touch = |reservation: &Reservation| {
            reservation.label.as_ref().is_some_and(|label| label.touch_pids.contains(&pid))
                && procfs::owner(pid) == Some(reservation.holder.owner)
        };
        self.jobs.iter().any(|(reservation, job)| is_touch(reservation) || job.includes(self.table, pid))
    }

    /// Returns the process and its uid if it surely works for no job on the GPU. The error is the reason for doubt.
    fn check_is_stranger(&self, client: &GpuProcess) -> Result<(ProcessId, u32), &'static str> {
        if container::host_is_wsl() {
            return Err("under WSL the driver's pids cannot be trusted");
        }
        let process = self.table.get(client.pid).filter(|_| self.pids_are_ours());
        let (owner, process) = process
            .and_then(|process| Some((process.owner()?, process)))
            .ok_or("the process cannot be identified from here")?;
        let may_carry_id = |id| process.job_ids().is_none_or(|ids| ids.contains(&id));
        let may_work_for = |holder: &Holder, job: &JobProcesses| {
            // The job's owner may have a server that does the job's work.
            holder.owner == owner
                || job.membership(self.table, client.pid) != Membership::Outside
                // A job of root's can start processes as any user.
                || (holder.owner == 0 && may_carry_id(holder.id))
        };
        if !self.config.busy.counts(client) {
            Err("it is a display program, the MPS server, or in ignore_processes")
        } else if process.is_in_container() {
            Err("it is in a container, which a job may have started")
        } else if process.in_container().is_none() {
            Err("it cannot be told whether it is in a container")
        } else if owner == 0 {
            Err("it is root's")
        } else if self.jobs.iter().any(|(reservation, job)| may_work_for(&reservation.holder, job)) {
            Err("it may be working for a job there")
        } else if self.ledger.lets_a_user_remove_files() && self.may_have_had_a_reservation(client.pid, owner) {
            Err("the lock folder's owner may have removed its reservation; run `sudo gpulock setup`")
        } else {
            Ok((process.id, owner))
        }
    }

    /// Whether the process, or an ancestor of the same user, has a flock or may have a job's id.
    fn may_have_had_a_reservation(&self, pid: i32, owner: u32) -> bool {
        let mut own = self.table.ancestry(pid).take_while(|process| process.owner() == Some(owner));
        own.any(|process| process.job_ids().is_none_or(|ids| !ids.is_empty()) || procfs::has_any_flock(process.id.pid))
    }

    /// Whether the driver's pids mean the same as ours. In a container it may give the host's pids, which do not.
    fn pids_are_ours(&self) -> bool {
        procfs::shows_our_pids() && !procfs::in_container()
    }

    /// Whether a process that has the GPU's flock belongs to one of its jobs. A process that has gone counts too.
    fn locks_for_a_job(&self, pid: i32) -> bool {
        let Some(process) = self.table.get(pid) else { return true };
        self.jobs.iter().any(|(reservation, job)| {
            process.owner() == Some(reservation.holder.owner)
                && (process.stat.name.starts_with("gpulock") || job.includes(self.table, pid))
        })
    }

    /// Since when all the reservations on the GPU have surely been in place. The error is the reason for doubt.
    fn surely_reserved_since(&self) -> Result<ReservedSince, &'static str> {
        let flock_pids = self.ledger.flock_pids(self.uuid);
        if !flock_pids.iter().all(|pid| self.locks_for_a_job(*pid)) {
            return Err("the GPU is also locked with no reservation, as by flock(1)");
        }
        let mut since = ReservedSince { time: Timestamp::MIN, ticks: 0 };
        for (reservation, _) in &self.jobs {
            let holder = &reservation.holder;
            let label = reservation.label.as_ref();
            match label.and_then(|label| label.accepts_outsiders) {
                Some(true) => return Err("a job there accepted outside use"),
                // A nested run has its parent's GPU, so the parent's lock is the proof for both.
                Some(false) if holder.parent.is_some() => continue,
                Some(false) => {}
                None => return Err("a job there does not say whether it accepted outside use"),
            }
            let keeper = label
                .and_then(|label| label.keeper_pid)
                .filter(|pid| flock_pids.contains(pid))
                .and_then(|pid| self.table.get(pid))
                .filter(|keeper| keeper.owner() == Some(holder.owner))
                .ok_or("a reservation there has no keeper that holds the lock")?;
            let placed = self.ledger.in_place_since(holder, self.uuid).ok_or("a claim there has been tampered with")?;
            since.time = since.time.max(placed);
            since.ticks = since.ticks.max(keeper.id.started);
        }
        if since.time > Timestamp::MIN { Ok(since) } else { Err("no reservation there holds the lock") }
    }

    /// Checks that the process, and each of its ancestors on the GPU, started after the GPU was reserved.
    ///
    /// Both clocks must agree. A keeper can be started before its claim is made, and the wall clock can jump.
    fn check_came_later(&self, process: ProcessId, since: ReservedSince) -> Result<(), &'static str> {
        let is_later = |process: ProcessId| {
            let started = Timestamp::now().checked_sub(moment::age(process));
            process.started > since.ticks && started.is_ok_and(|started| started.duration_since(since.time) > MARGIN)
        };
        let is_on_gpu = |pid: i32| self.usage.processes.iter().any(|client| client.pid == pid);
        if !is_later(process) {
            Err("it may be older than the reservation")
        } else if self.table.ancestry(process.pid).any(|ancestor| is_on_gpu(ancestor.id.pid) && !is_later(ancestor.id))
        {
            Err("it was started by a process that was there before the reservation")
        } else {
            Ok(())
        }
    }
}
