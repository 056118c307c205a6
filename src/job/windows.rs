//! Tells a job's own tmux or screen window from the later windows of the same server.
//!
//! A tmux or screen server that a job started also serves windows that are opened from outside the
//! job. They inherit the job's id from the server, so only the first window is surely the job's.

use std::collections::{HashMap, HashSet};

use super::{JobProcesses, ProcessTable};
use crate::ledger::{Reservation, Stage};
use crate::sys::moment;
use crate::sys::process::ProcessId;
use crate::sys::procfs::Environment;

/// For each program: the variable that has its server's pid, and the one that has the window's number.
const PROGRAMS: [(&str, &str); 2] = [("TMUX", "TMUX_PANE"), ("STY", "WINDOW")];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Window {
    server: i32,
    number: Option<u32>,
}

/// The pids that a forced end must spare: the processes in later windows, and the servers of those windows.
/// A window that uses the job's GPUs is not spared.
///
/// `on_gpus` gives the pids on those GPUs, and is called only if there is a later window. `is_jobs_keeper` says that
/// this process has the variables that the job began with.
pub fn spared(
    job: &JobProcesses,
    members: &[ProcessId],
    is_jobs_keeper: bool,
    on_gpus: impl FnOnce() -> Vec<i32>,
) -> HashSet<i32> {
    let table = ProcessTable::default();
    let mut later = later_windows(job, members, is_jobs_keeper, &table);
    if !later.is_empty() {
        // A process that has a reservation of its own is only a neighbour on a shared GPU.
        let has_own_reservation = |pid: i32| {
            let Some(process) = table.get(pid) else { return false };
            process.job_ids().is_some_and(|ids| !ids.is_empty() && !ids.contains(&job.id))
        };
        let using_gpus: Vec<_> = on_gpus()
            .into_iter()
            .filter(|pid| !has_own_reservation(*pid))
            .filter_map(|pid| later.get(&pid).copied())
            .collect();
        later.retain(|_, window| !using_gpus.contains(window));
    }
    later.into_iter().flat_map(|(pid, window)| [pid, window.server]).collect()
}

/// Finds the members that are in a later window of a server that the job started. Gives the window for each pid.
fn later_windows(
    job: &JobProcesses,
    members: &[ProcessId],
    is_jobs_keeper: bool,
    table: &ProcessTable,
) -> HashMap<i32, Window> {
    let around_job = windows_in(|name| std::env::var(name).ok().filter(|_| is_jobs_keeper));
    let is_from_before_job = |server: ProcessId| job.since.is_after(server) && !members.contains(&server);
    let has_server_of_job = |window: &Window| {
        !around_job.iter().any(|outer| outer.server == window.server)
            && !table.get(window.server).is_some_and(|server| is_from_before_job(server.id))
    };

    // The window that each member's own variables name.
    let mut named = HashMap::new();
    for process in members {
        if let Some(variables) = Environment::of(process.pid, table.files())
            && let Some(window) = windows_in(|name| variables.get(name)).into_iter().find(has_server_of_job)
        {
            named.insert(process.pid, window);
        }
    }

    let mut later = HashMap::new();
    for process in members {
        let windows = table.ancestry(process.pid).filter_map(|ancestor| named.get(&ancestor.id.pid).copied());
        // The outermost window counts, because a later window may start a server of its own.
        if let Some(window) = windows.filter(|window| !is_first(table, process.pid, *window)).last() {
            later.insert(process.pid, window);
        }
    }
    later
}

/// Whether this process is in a later window of a server that a run's command started before it ended.
///
/// Such a window has the job's variables only by accident, and must not share the job's GPUs.
pub fn is_opened_from_outside(reservation: &Reservation) -> bool {
    let Some(label) = reservation.label.as_ref().filter(|_| reservation.stage != Stage::Running) else { return false };
    let is_later = |window: &Window| {
        window.number != Some(0)
            && ProcessId::of(window.server)
                .zip(label.since_ticks)
                .is_some_and(|(server, since)| server.started >= since)
    };
    ["tmux", "screen"].contains(&&*label.job.command)
        && windows_in(|name| std::env::var(name).ok()).iter().any(is_later)
}

/// The windows that a process is in according to its variables: at most one for each program.
fn windows_in(variable: impl Fn(&str) -> Option<String>) -> Vec<Window> {
    let window = |(server, number): (&str, &str)| {
        // tmux gives `SOCKET,PID,SESSION`, and screen gives `PID.NAME`.
        let text = variable(server)?;
        let pid = if server == "TMUX" { text.rsplit(',').nth(1) } else { text.split('.').next() };
        let number = variable(number).and_then(|number| number.trim_start_matches('%').parse().ok());
        Some(Window { server: pid?.parse().ok()?, number })
    };
    PROGRAMS.into_iter().filter_map(window).collect()
}

/// Whether `window`, which the process is in, is the first window of its server.
///
/// screen reuses the number 0, so the window must also be about as old as its server.
fn is_first(table: &ProcessTable, pid: i32, window: Window) -> bool {
    let top = table.ancestry(pid).find(|process| process.stat.parent == window.server);
    let is_late = top
        .zip(table.get(window.server))
        .is_some_and(|(top, server)| top.id.started > server.id.started + 5 * moment::ticks_per_second());
    window.number == Some(0) && !is_late
}
