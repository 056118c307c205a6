//! Takes a snapshot of the host. Doing so takes nothing that a job needs, and creates nothing.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::snapshot::{self, GpuState, Lingerer, OutOfReach, ReservationState, Snapshot};
use super::{bookings, queue};
use crate::booking::Calendar;
use crate::config::Config;
use crate::exit::Stop;
use crate::gpu::{Detail, Driver, Gpu, GpuProcess, Usage, Uuid, WhileWaiting};
use crate::job::{self, JobProcesses, Membership, ProcessTable};
use crate::ledger::{Id, Kind, Ledger, Portion, Reservation, Stage};
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs};
use crate::text;
use crate::units::MIB;

/// A reservation, with the means to tell which processes are its job's.
struct Holding<'a> {
    reservation: &'a Reservation,
    job: JobProcesses,
}

/// The driver's answer: every GPU, and each one's usage or why that could not be read.
#[derive(Default)]
struct Cards {
    gpus: Vec<Gpu>,
    usage: BTreeMap<Uuid, Result<Usage, String>>,
}

/// A lock on a GPU that has no reservation, as by flock(1).
#[derive(Clone, Copy)]
struct PlainFlock {
    /// The process that took it, if that is known.
    pid: Option<i32>,
}

impl Snapshot {
    pub fn take(config: &Config, driver: &mut Driver, while_waiting: WhileWaiting) -> Result<Snapshot> {
        let inventory = driver.inventory(while_waiting);
        Snapshot::with(config, || {
            let mut inventory = inventory?;
            inventory.exclude(&config.exclude);
            let uuids = inventory.uuids();
            let usage = driver.read(&uuids, Detail::Full, while_waiting)?.usage;
            Ok(Cards { gpus: inventory.gpus, usage: uuids.into_iter().zip(usage).collect() })
        })
    }

    /// A snapshot of the lock folder alone, to show until the driver answers.
    pub fn while_the_driver_hangs(config: &Config) -> Result<Snapshot> {
        Snapshot::with(config, || Err(anyhow!("waiting for the NVIDIA driver to answer")))
    }

    fn with(config: &Config, ask_driver: impl FnOnce() -> Result<Cards>) -> Result<Snapshot> {
        let ledger = Ledger::open(config.lock_folder())?;
        // Read the tickets, then the claims, and then the driver. So a waiter that is served meanwhile is seen twice
        // rather than missed, and the GPU use of a job that has just ended is not mistaken for outside use.
        let entries = ledger.all_waiters()?;
        let mut reservations = ledger.settled_reservations()?;
        let (Cards { gpus, mut usage }, driver_error) = match ask_driver() {
            Ok(cards) => (cards, None),
            Err(error) if error.is::<Stop>() => return Err(error),
            Err(error) => (Cards::default(), Some(text::one_line(&error))),
        };

        reservations.sort_by_key(|r| (r.label.as_ref().map(|label| label.since), r.holder.id));
        let table = ProcessTable::default();
        let holdings: Vec<_> = reservations
            .iter()
            .map(|reservation| Holding { reservation, job: JobProcesses::of(&ledger, reservation, &table) })
            .collect();
        let pids = std::cell::LazyCell::new(procfs::pids);
        let unclaimed = usage.keys().filter(|gpu| !reservations.iter().any(|r| r.holder.claims.contains_key(gpu)));
        let flocks = ledger.locked_gpus(&unclaimed.collect::<Vec<_>>());
        let mut rows = Vec::new();
        for gpu in &gpus {
            let usage = gpu.uuid.as_ref().and_then(|uuid| usage.remove(uuid));
            let unlockable = gpu.uuid.as_ref().and_then(|uuid| ledger.check_lockfile(uuid).err());
            let gpu = &Gpu { fault: gpu.fault.clone().or(unlockable.as_ref().map(text::one_line)), ..gpu.clone() };
            let flock = flocks.iter().find(|(locked, _)| Some(locked) == gpu.uuid.as_ref());
            rows.push(gpu_row(config, gpu, usage, &holdings, &table, flock.map(|(_, pid)| PlainFlock { pid: *pid })));
        }
        let calendar = Rc::new(Calendar::read(config)?);
        let host = queue::Host {
            config,
            ledger: &ledger,
            calendar: &calendar,
            gpus: &gpus,
            reservations: &reservations,
            flocks: &flocks,
        };
        let queue = host.waiters(&entries, &mut rows);
        let now = Timestamp::now();
        bookings::mark_gpus(&calendar, &mut rows, now);
        Ok(Snapshot {
            version: 1,
            driver_error,
            bookings: bookings::list(&calendar, &rows, &reservations),
            warning: calendar.warning(config),
            gpus: rows,
            reservations: holdings.iter().map(|holding| reservation_row(holding, &gpus, &table, || &pids)).collect(),
            queue,
            now,
            // Only the bookings are shown in local time.
            zone: if calendar.bookings.is_empty() { TimeZone::UTC } else { TimeZone::system() },
            is_mine_only: false,
            other_jobs: Vec::new(),
        })
    }
}

fn gpu_row(
    config: &Config,
    gpu: &Gpu,
    usage: Option<Result<Usage, String>>,
    all: &[Holding],
    table: &ProcessTable,
    flock: Option<PlainFlock>,
) -> snapshot::GpuStatus {
    let (usage, fault) = match usage.transpose() {
        Ok(usage) => (usage.unwrap_or_default(), gpu.fault.clone()),
        Err(why) => (Usage::default(), gpu.fault.clone().or(Some(why))),
    };
    let mut here: Vec<_> = all.iter().filter(|holding| portion_of(gpu, holding.reservation).is_some()).collect();
    // Innermost first, because a process belongs to the innermost reservation that includes it.
    here.sort_by_key(|holding| std::cmp::Reverse(holding.reservation.holder.ancestors.len()));

    let (state, reason) = if !here.is_empty() {
        let outermost = here.iter().map(|holding| holding.reservation).filter(|r| r.holder.parent.is_none());
        let is_shared = outermost.filter_map(|r| portion_of(gpu, r)).all(|portion| portion.shared);
        (if is_shared { GpuState::Shared } else { GpuState::Reserved }, fault)
    } else if fault.is_some() {
        (GpuState::Unavailable, fault)
    } else if let Some(flock) = flock {
        let who = procfs::describe_if_known(flock.pid);
        (GpuState::Reserved, Some(format!("locked by {who} with no reservation, as by flock(1)")))
    } else if let Some(why) = config.busy.reason(&usage, |_| false) {
        (GpuState::Busy, Some(why))
    } else {
        (GpuState::Free, None)
    };
    snapshot::GpuStatus {
        id: gpu.id(),
        uuid: gpu.uuid.clone(),
        name: gpu.name.clone(),
        state,
        reason,
        memory_total_mib: gpu.memory.map(|bytes| bytes / MIB),
        memory_used_mib: usage.memory.map(|bytes| bytes / MIB),
        utilization: usage.utilization,
        processes: usage.processes.iter().map(|client| process_row(config, client, &here, table, flock)).collect(),
        unused_by: unused_by(config, &usage, &here, table),
        is_only_drained: false,
    }
}

fn portion_of(gpu: &Gpu, reservation: &Reservation) -> Option<Portion> {
    reservation.holder.claims.get(gpu.uuid.as_ref()?).copied()
}

/// One process on a GPU. `here` has that GPU's reservations, innermost first.
fn process_row(
    config: &Config,
    client: &GpuProcess,
    here: &[&Holding],
    table: &ProcessTable,
    flock: Option<PlainFlock>,
) -> snapshot::ProcessStatus {
    let pid = client.pid;
    let owner =
        here.iter().find(|holding| holding.reservation.touch_pids().contains(&pid) || holding.job.includes(table, pid));
    let outside = if owner.is_some() || !config.busy.is_busy_with(client) {
        Some(false)
    } else if flock.is_none() && here.iter().all(|holding| holding.job.membership(table, pid) == Membership::Outside) {
        Some(true)
    } else {
        None
    };
    snapshot::ProcessStatus {
        pid,
        user: procfs::owner(pid).map(sys::user_name),
        memory_mib: client.memory.map(|bytes| bytes / MIB),
        reservation: owner.map(|holding| holding.reservation.holder.id),
        outside,
        command_line: read_command_line(table, pid),
    }
}

/// The reservations of a GPU that are known not to be using it, each with its user.
fn unused_by(config: &Config, usage: &Usage, here: &[&Holding], table: &ProcessTable) -> Vec<(Id, String)> {
    // A simulated GPU is never in use. Of a GPU that does not even report its memory, we know nothing.
    if config.source.is_simulated() || usage.memory.is_none() {
        return Vec::new();
    }
    let mut unused = Vec::new();
    for Holding { reservation, job } in here {
        if !job::may_use(&config.busy, usage, reservation.touch_pids(), |pid| job.membership(table, pid)) {
            unused.push((reservation.holder.id, sys::user_name(reservation.holder.owner)));
        }
    }
    unused
}

/// `pids` lists every process. It is called only for a lingering reservation.
fn reservation_row<'a>(
    Holding { reservation, job }: &Holding,
    gpus: &[Gpu],
    table: &ProcessTable,
    pids: impl FnOnce() -> &'a [i32],
) -> snapshot::ReservationStatus {
    let holder = &reservation.holder;
    let label = reservation.label.as_ref();
    let lingering = matches!(reservation.stage, Stage::Lingering | Stage::Ending);
    let lingerer = |ProcessId { pid, .. }| Some(Lingerer { pid, command: table.get(pid)?.stat.name.clone() });
    let out_of_reach = |pid: &i32| Some(OutOfReach { pid: *pid, user: sys::user_name(procfs::owner(*pid)?) });
    let mut held: Vec<Uuid> = holder.claims.keys().cloned().collect();
    held.sort_by_key(|uuid| gpus.iter().position(|gpu| gpu.uuid.as_ref() == Some(uuid)));
    let running_pid = label
        .and_then(|label| label.job.local_pid())
        .filter(|pid| reservation.stage == Stage::Running && procfs::owner(*pid) == Some(holder.owner));
    let measured = reservation.measurements();
    let with_idle_since = |gpu: &Uuid| Some((gpu.clone(), measured.filter(|_| holder.has_keeper)?.idle_since(gpu)?));
    let idle_gpus: Vec<_> = held.iter().filter_map(with_idle_since).collect();
    let is_idle = idle_gpus.len() == held.len();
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
        // Without a keeper, nothing enforces the limit.
        until: label.and_then(|label| label.until).filter(|_| holder.has_keeper),
        parent: holder.parent,
        kept_by: if lingering {
            job.processes(table, pids()).into_iter().filter_map(lingerer).collect()
        } else {
            Vec::new()
        },
        preemptible: reservation.is_preemptible(),
        out_of_reach: reservation.out_of_reach().iter().take(100).filter_map(out_of_reach).collect(),
        used: measured.map(|measured| measured.gpus.clone()),
        idle_since: idle_gpus.iter().map(|(_, since)| *since).max().filter(|_| is_idle),
        idle_gpus,
        is_reclaimable: reservation.reclaimable_since().is_some(),
        is_leaving: label.is_some_and(|label| label.is_leaving),
        is_hold: label.is_some_and(|label| label.kind == Kind::Hold),
        lost_keeper: !holder.has_keeper,
        command_line: running_pid.and_then(|pid| read_command_line(table, pid)),
    }
}

fn read_command_line(table: &ProcessTable, pid: i32) -> Option<String> {
    Some(snapshot::command_line(&procfs::command_line(pid, table.files())?))
}
