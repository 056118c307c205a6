//! Takes a snapshot, without taking or making anything that a job needs.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use jiff::Timestamp;

use super::queue;
use super::snapshot::{self, GpuState, Lingerer, OutOfReach, ReservationState, Snapshot};
use crate::config::Config;
use crate::exit::Stop;
use crate::gpu::{Client, Detail, Driver, Gpu, Usage, Uuid, WhileWaiting};
use crate::job::{self, JobProcesses, Membership, ProcessTable};
use crate::ledger::{Kind, Ledger, Reservation, Stage};
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs};
use crate::text;
use crate::units::MIB;

type Holding<'a> = (&'a Reservation, JobProcesses);
type Cards = (Vec<Gpu>, BTreeMap<Uuid, Result<Usage, String>>);

impl Snapshot {
    pub fn take(config: &Config, driver: &mut Driver, while_waiting: WhileWaiting) -> Result<Snapshot> {
        let inventory = driver.inventory(while_waiting);
        Snapshot::with(config, || {
            let mut inventory = inventory?;
            inventory.exclude(&config.exclude);
            let uuids = inventory.uuids();
            let usage = driver.read(&uuids, Detail::Full, while_waiting)?.usage;
            Ok((inventory.gpus, uuids.into_iter().zip(usage).collect()))
        })
    }

    pub fn while_the_driver_hangs(config: &Config) -> Result<Snapshot> {
        Snapshot::with(config, || Err(anyhow!("waiting for the NVIDIA driver to answer")))
    }

    fn with(config: &Config, ask_driver: impl FnOnce() -> Result<Cards>) -> Result<Snapshot> {
        let ledger = Ledger::open(config.lock_folder())?;
        // In this order, a waiter that is served meanwhile is seen twice, not missed; and the use
        // of a job that has just ended is not taken for an outsider's.
        let entries = ledger.queue_entries(&ledger.all_places()?)?;
        let mut reservations = ledger.settled_reservations()?;
        let ((gpus, mut usage), driver_error) = match ask_driver() {
            Ok(surveyed) => (surveyed, None),
            Err(error) if error.is::<Stop>() => return Err(error),
            Err(error) => (Default::default(), Some(text::one_line(&error))),
        };

        reservations.sort_by_key(|r| (r.label.as_ref().map(|label| label.since), r.holder.id));
        let table = ProcessTable::default();
        let holdings: Vec<Holding> = reservations.iter().map(|r| (r, JobProcesses::of(&ledger, r, &table))).collect();
        let pids = std::cell::LazyCell::new(procfs::pids);
        let unclaimed = usage.keys().filter(|gpu| !holdings.iter().any(|(r, _)| r.holder.claims.contains_key(gpu)));
        let flocks = ledger.locked(&unclaimed.collect::<Vec<_>>());
        let rows = gpus.iter().map(|gpu| {
            let usage = gpu.uuid.as_ref().and_then(|uuid| usage.remove(uuid));
            let unlockable = gpu.uuid.as_ref().and_then(|uuid| ledger.check_lockfile(uuid).err());
            let gpu = &Gpu { fault: gpu.fault.clone().or(unlockable.as_ref().map(text::one_line)), ..gpu.clone() };
            let flock = flocks.iter().find(|(locked, _)| Some(locked) == gpu.uuid.as_ref()).map(|(_, pid)| *pid);
            gpu_row(config, gpu, usage, &holdings, &table, flock)
        });
        let mut rows: Vec<_> = rows.collect();
        let host = queue::Host { config, ledger: &ledger, gpus: &gpus, reservations: &reservations, flocks: &flocks };
        let queue = host.waiters(&entries, &mut rows);
        Ok(Snapshot {
            version: 1,
            driver_error,
            gpus: rows,
            reservations: holdings.iter().map(|holding| reservation_row(holding, &gpus, &table, || &pids)).collect(),
            queue,
            now: Timestamp::now(),
            is_mine_only: false,
        })
    }
}

fn gpu_row(
    config: &Config,
    gpu: &Gpu,
    usage: Option<Result<Usage, String>>,
    all: &[Holding],
    table: &ProcessTable,
    flock: Option<Option<i32>>,
) -> snapshot::GpuStatus {
    let (usage, fault) = match usage.transpose() {
        Ok(usage) => (usage.unwrap_or_default(), gpu.fault.clone()),
        Err(why) => (Usage::default(), gpu.fault.clone().or(Some(why))),
    };
    let portion = |r: &Reservation| r.holder.claims.get(gpu.uuid.as_ref()?).copied();
    let mut here: Vec<_> = all.iter().filter(|(r, _)| portion(r).is_some()).collect();
    // A process belongs to the innermost reservation that includes it.
    here.sort_by_key(|(r, _)| std::cmp::Reverse(r.holder.ancestors.len()));
    let mut outermost = here.iter().filter(|(r, _)| r.holder.parent.is_none()).filter_map(|(r, _)| portion(r));

    let (state, reason) = match (fault, flock) {
        (Some(fault), _) if here.is_empty() => (GpuState::Unavailable, Some(fault)),
        (fault, _) if !here.is_empty() => {
            (if outermost.all(|portion| portion.shared) { GpuState::Shared } else { GpuState::Reserved }, fault)
        }
        (_, Some(pid)) => (
            GpuState::Reserved,
            Some(format!(
                "locked by {} with no reservation, as by flock(1)",
                pid.map_or("a process".to_owned(), procfs::describe)
            )),
        ),
        _ => config.busy.reason(&usage, |_| false).map_or((GpuState::Free, None), |why| (GpuState::Busy, Some(why))),
    };
    let process = |client: &Client| {
        let owner =
            here.iter().find(|(r, job)| r.touch_pids().contains(&client.pid) || job.includes(table, client.pid));
        let is_stranger = || here.iter().all(|(_, job)| job.membership(table, client.pid) == Membership::Outside);
        let reservation = owner.map(|(r, _)| r.holder.id);
        let outside = match reservation.is_none() && config.busy.blames(client) {
            true => (flock.is_none() && is_stranger()).then_some(true),
            false => Some(false),
        };
        snapshot::ProcessStatus {
            pid: client.pid,
            user: procfs::owner(client.pid).map(sys::user_name),
            memory_mib: client.memory.map(|bytes| bytes / MIB),
            reservation,
            outside,
            command_line: command_line(table, client.pid),
        }
    };
    let is_unused =
        |(r, job): &&&Holding| !job::may_use(&config.busy, &usage, r.touch_pids(), |pid| job.membership(table, pid));
    // A simulated GPU is never in use, and one that reports nothing tells nothing.
    let observable = !config.source.is_simulated() && usage.memory.is_some();
    snapshot::GpuStatus {
        id: gpu.id(),
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        state,
        reason,
        memory_total_mib: gpu.memory.map(|bytes| bytes / MIB),
        memory_used_mib: usage.memory.map(|bytes| bytes / MIB),
        utilization: usage.utilization,
        processes: usage.processes.iter().map(process).collect(),
        unused_by: here
            .iter()
            .filter(|_| observable)
            .filter(is_unused)
            .map(|(r, _)| (r.holder.id, sys::user_name(r.holder.owner)))
            .collect(),
    }
}

fn reservation_row<'a>(
    (reservation, job): &Holding,
    gpus: &[Gpu],
    table: &ProcessTable,
    pids: impl FnOnce() -> &'a [i32],
) -> snapshot::ReservationStatus {
    let (holder, label) = (&reservation.holder, reservation.label.as_ref());
    let lingering = matches!(reservation.stage, Stage::Lingering | Stage::Ending);
    let lingerer = |it: ProcessId| Some(Lingerer { pid: it.pid, command: table.get(it.pid)?.stat.name.clone() });
    let out_of_reach = |pid: &i32| Some(OutOfReach { pid: *pid, user: sys::user_name(procfs::owner(*pid)?) });
    let mut held: Vec<Uuid> = holder.claims.keys().cloned().collect();
    held.sort_by_key(|uuid| gpus.iter().position(|gpu| gpu.uuid.as_ref() == Some(uuid)));
    let running = label
        .and_then(|label| label.job.local_pid())
        .filter(|pid| reservation.stage == Stage::Running && procfs::owner(*pid) == Some(holder.owner));
    snapshot::ReservationStatus {
        id: holder.id,
        state: if lingering { ReservationState::Lingering } else { ReservationState::Running },
        user: sys::user_name(holder.owner),
        pid: label.map(|label| label.job.pid),
        keeper_pid: label.and_then(|label| label.keeper_pid).filter(|_| holder.has_keeper),
        command: label.map(|label| label.job.command.clone()),
        note: label.and_then(|label| label.job.note.clone()),
        gpus: held,
        share: holder.share(),
        since: label.map(|label| label.since),
        // With its keeper, its limits have gone.
        until: label.and_then(|label| label.until).filter(|_| holder.has_keeper),
        parent: holder.parent,
        kept_by: if lingering {
            job.processes(table, pids()).into_iter().filter_map(lingerer).collect()
        } else {
            Vec::new()
        },
        preemptible: reservation.is_preemptible(),
        out_of_reach: reservation.out_of_reach().iter().take(100).filter_map(out_of_reach).collect(),
        is_hold: label.is_some_and(|label| label.kind == Kind::Hold),
        lost_keeper: !holder.has_keeper,
        command_line: running.and_then(|pid| command_line(table, pid)),
    }
}

fn command_line(table: &ProcessTable, pid: i32) -> Option<String> {
    Some(procfs::command_line(pid, table.files())?.join(" ").chars().take(500).collect())
}
