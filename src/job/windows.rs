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

/// The pids that a forced end must spare: those of later windows, unless the window is on the job's GPUs,
/// and of their servers. `on_gpus` is asked only if there is such a window. `is_jobs_keeper` says that we have the
/// variables that the job began with.
pub fn spared(
    job: &JobProcesses,
    members: &[ProcessId],
    is_jobs_keeper: bool,
    on_gpus: impl FnOnce() -> Vec<i32>,
) -> HashSet<i32> {
    let table = ProcessTable::default();
    let home = windows_in(|name| std::env::var(name).ok().filter(|_| is_jobs_keeper));
    let is_jobs = |window: &Window| {
        !home.iter().any(|home| home.server == window.server)
            && !table
                .get(window.server)
                .is_some_and(|server| job.since.is_after(server.id) && !members.contains(&server.id))
    };
    let in_own_right = |process: &ProcessId| {
        let variables = Environment::of(process.pid, table.files())?;
        let window = windows_in(|name| variables.get(name)).into_iter().find(is_jobs)?;
        Some((process.pid, window))
    };
    let stated: HashMap<i32, Window> = members.iter().filter_map(in_own_right).collect();
    // The outermost counts, as a later window may start a server of its own.
    let later_window = |pid: i32| {
        let windows = table.ancestry(pid).filter_map(|process| stated.get(&process.id.pid).copied());
        windows.filter(|window| !is_first(&table, pid, *window)).last()
    };
    let mut later: HashMap<i32, Window> =
        members.iter().filter_map(|process| Some((process.pid, later_window(process.pid)?))).collect();
    if !later.is_empty() {
        // With a reservation of its own, it is a neighbour on a shared GPU.
        let has_its_own = |pid: &i32| {
            table.get(*pid).is_some_and(|it| it.job_ids().is_some_and(|ids| !ids.is_empty() && !ids.contains(&job.id)))
        };
        let using: Vec<_> =
            on_gpus().iter().filter(|pid| !has_its_own(pid)).filter_map(|pid| later.get(pid).copied()).collect();
        later.retain(|_, window| !using.contains(window));
    }
    later.into_iter().flat_map(|(pid, window)| [pid, window.server]).collect()
}

/// Whether this process is in a later window of a server that a run's command started, and then left. Such a window
/// has the job's variables only by accident, and must not share the job's GPUs.
pub fn is_opened_from_outside(reservation: &Reservation) -> bool {
    let Some(label) = reservation.label.as_ref().filter(|_| reservation.stage != Stage::Running) else { return false };
    let is_later = |window: &Window| {
        window.number != Some(0)
            && ProcessId::of(window.server).zip(label.since_ticks).is_some_and(|(it, since)| it.started >= since)
    };
    ["tmux", "screen"].contains(&&*label.job.command)
        && windows_in(|name| std::env::var(name).ok()).iter().any(is_later)
}

fn windows_in(variable: impl Fn(&str) -> Option<String>) -> Vec<Window> {
    let window = |(server, number): (&str, &str)| {
        // tmux gives SOCKET,PID,SESSION and screen PID.NAME.
        let text = variable(server)?;
        let pid = if server == "TMUX" { text.rsplit(',').nth(1) } else { text.split('.').next() };
        let number = variable(number).and_then(|number| number.trim_start_matches('%').parse().ok());
        Some(Window { server: pid?.parse().ok()?, number })
    };
    PROGRAMS.into_iter().filter_map(window).collect()
}

/// screen gives the number 0 out again, so the window must also be about as old as its server.
fn is_first(table: &ProcessTable, pid: i32, window: Window) -> bool {
    let top = table.ancestry(pid).find(|process| process.stat.parent == window.server);
    let is_late = top
        .zip(table.get(window.server))
        .is_some_and(|(top, server)| top.id.started > server.id.started + 5 * moment::ticks_per_second());
    window.number == Some(0) && !is_late
}
