//! The queue as a table.

use std::collections::HashMap;

use super::cells::{note, span};
use super::grid::{self, Cell, Ink, Row, Screen};
use super::snapshot::{GpuState, Snapshot, WaiterStatus};
use crate::{text, units};

const HEADINGS: [&str; 9] = ["WAITING", "ID", "USER", ">PID", "WANTS", ">PRIO", ">FOR", ">STARTS", "COMMAND"];
/// Of a user with more waiters than `MAX_UNFOLDED`, only the first few have rows of their own.
const MAX_UNFOLDED: usize = 5;
const SHOWN_BEFORE_FOLD: usize = 3;

pub fn render(snapshot: &Snapshot, screen: Screen) -> String {
    let mut totals: HashMap<&str, usize> = HashMap::new();
    for waiter in &snapshot.queue {
        *totals.entry(&waiter.user).or_default() += 1;
    }
    let has_priorities = snapshot.queue.iter().any(|waiter| waiter.priority != 0);
    let mut rows = Vec::new();
    let mut seen = HashMap::new();
    let mut last_reason = None;
    for waiter in &snapshot.queue {
        let total = totals[&*waiter.user];
        // How many of this user's waiters come before this one.
        let ahead: usize = *seen.entry(&waiter.user).and_modify(|ahead| *ahead += 1).or_insert(0);
        if snapshot.is_mine_only || total <= MAX_UNFOLDED || ahead < SHOWN_BEFORE_FOLD {
            let mut row = row(snapshot, waiter, screen, has_priorities);
            // A sweep's waiters all wait for the same reason, which is given once.
            if last_reason.replace(&waiter.reason) != Some(&waiter.reason) {
                row.warnings.push(Cell::new(&waiter.reason).ink(if waiter.stopped { Ink::Yellow } else { Ink::Dim }));
            }
            rows.push(row);
        } else if ahead == SHOWN_BEFORE_FOLD {
            let mut row = row(snapshot, waiter, screen, has_priorities);
            row.cells.truncate(3);
            row.cells[0] = Cell::new(format!("{}…", waiter.place));
            row.asides = vec![Cell::new(format!("{} more waiters", total - ahead)).ink(Ink::Dim)];
            rows.push(row);
        }
    }
    grid::render(&HEADINGS, &rows, screen)
}

fn row(snapshot: &Snapshot, waiter: &WaiterStatus, screen: Screen, has_priorities: bool) -> Row {
    let wide = screen.is_wide();
    let starts = waiter.starts.map(|starts| format!("in {}", span(snapshot.now, starts)));
    let mut row = Row::from(vec![
        Cell::new(waiter.place),
        if snapshot.is_mine_only { Cell::new(waiter.id) } else { Cell::default() },
        if snapshot.is_mine_only {
            Cell::default()
        } else {
            Cell::new(&waiter.user).at_most(if wide { 20 } else { 9 })
        },
        // A parked job is known to have no pid.
        if waiter.pid.is_none() && waiter.command.is_some() { Cell::new("-") } else { Cell::known(waiter.pid) },
        Cell::known(wants(snapshot, waiter)).at_most(if wide { 40 } else { 20 }),
        if has_priorities { Cell::new(waiter.priority) } else { Cell::default() },
        Cell::new(span(waiter.since, snapshot.now)),
        starts.map(Cell::new).unwrap_or_default(),
        Cell::known(waiter.command_line.as_ref().or(waiter.command.as_ref())),
    ]);
    if waiter.parent.is_some() {
        row.asides.push(Cell::new("(nested)").ink(Ink::Dim));
    }
    if waiter.preemptible {
        row.asides.push(Cell::new("(preemptible)").ink(Ink::Dim));
    }
    row.asides.extend(note(&waiter.note));
    row
}

/// What a waiter asks for: `2 GPUs`, `1 of 0,1` or `50% of GPU 3`. None if it has no label.
fn wants(snapshot: &Snapshot, waiter: &WaiterStatus) -> Option<String> {
    let usable = snapshot.gpus.iter().filter(|gpu| gpu.state != GpuState::Unavailable || gpu.is_only_drained);
    let (wanted, unwanted): (Vec<_>, Vec<_>) =
        usable.partition(|gpu| gpu.uuid.as_ref().is_some_and(|uuid| waiter.gpus.contains(uuid)));
    let ids = text::join(wanted.iter().map(|gpu| &gpu.id), ",");
    let gpus = match waiter.count? {
        count if unwanted.is_empty() || wanted.is_empty() => text::count(count, "GPU"),
        count if count == wanted.len() => format!("GPU {ids}"),
        count => format!("{count} of {ids}"),
    };
    Some(match waiter.share {
        Some(share) => format!("{} of {gpus}", units::show_share(share)),
        None => gpus,
    })
}
