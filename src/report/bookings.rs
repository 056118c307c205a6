//! The bookings' part of a snapshot, and their table.

use jiff::Timestamp;

use super::cells::note;
use super::grid::{self, Cell, Ink, Row, Screen};
use super::snapshot::{BookingStatus, GpuState, GpuStatus, Snapshot};
use crate::booking::{Booking, Calendar};
use crate::gpu::Uuid;
use crate::ledger::Reservation;
use crate::{sys, text};

const HEADINGS: [&str; 5] = ["BOOKING", "USER", "GPUS", "FROM", "UNTIL"];
/// Beyond so many rows, bookings that have not begun are only counted.
const MAX_ROWS: usize = 10;
/// How many jobs in a booking's way are named.
const MAX_NAMED: usize = 3;

/// The bookings of this host. Those of another host that shares the history folder are left out.
pub fn list(calendar: &Calendar, gpus: &[GpuStatus], jobs: &[Reservation]) -> Vec<BookingStatus> {
    let status = |booking: &Booking| {
        let visible: Vec<Uuid> =
            gpus.iter().flat_map(|gpu| &gpu.uuid).filter(|it| booking.covers(it)).cloned().collect();
        let hidden = booking.gpus.iter().filter(|gpu| !visible.contains(gpu)).cloned();
        let name = |job: &Reservation| {
            let pid = job.label.as_ref().map(|label| format!(" (pid {})", label.job.pid));
            format!("{}{}", sys::user_name(job.holder.owner), pid.unwrap_or_default())
        };
        (booking.is_of_this_host || !visible.is_empty()).then(|| BookingStatus {
            id: booking.id,
            user: booking.user().map(sys::user_name),
            gpus: visible.iter().cloned().chain(hidden).collect(),
            from: booking.from,
            until: booking.until,
            note: booking.note.clone(),
            takes_whole_host: booking.takes_whole_host,
            in_the_way: jobs.iter().filter(|job| booking.is_blocked_by(job)).map(name).collect(),
            warning: warning(calendar, booking),
        })
    };
    calendar.bookings.iter().filter_map(status).collect()
}

/// What has come after a booking was made, and so may surprise its user.
fn warning(calendar: &Calendar, booking: &Booking) -> Option<String> {
    if let Some(drain) = calendar.drain_over(booking) {
        return Some(format!("overridden by drain {}", drain.id));
    }
    let next = calendar.next_after(booking).filter(|_| booking.user() == Some(sys::uid()))?;
    Some(format!("your jobs need a time limit that ends before {} {}", next.kind(), next.id))
}

/// Gives each GPU that is set aside now its reason. An empty GPU that is drained becomes unavailable.
pub fn mark_gpus(calendar: &Calendar, gpus: &mut [GpuStatus], now: Timestamp) {
    for gpu in gpus {
        let Some(booking) = gpu.uuid.as_ref().and_then(|uuid| calendar.in_force_on(uuid, now)) else { continue };
        let reasons = [Some(booking.describe(now)), gpu.reason.take()];
        gpu.reason = Some(text::join(reasons.into_iter().flatten(), "; "));
        if booking.is_drain && gpu.state == GpuState::Free {
            gpu.state = GpuState::Unavailable;
            gpu.is_only_drained = true;
        }
    }
}

pub fn render(snapshot: &Snapshot, screen: Screen) -> String {
    let is_shown = |(at, booking): &(usize, &BookingStatus)| {
        *at < MAX_ROWS || snapshot.is_mine_only || booking.user.is_none() || booking.from <= snapshot.now
    };
    let shown = snapshot.bookings.iter().enumerate().filter(is_shown);
    let rows: Vec<_> = shown.map(|(_, booking)| row(snapshot, booking, screen)).collect();
    let mut out = grid::render(&HEADINGS, &rows, screen);
    if rows.len() < snapshot.bookings.len() {
        let more = format!("{} more; --mine shows yours, and --json all", snapshot.bookings.len() - rows.len());
        out += &screen.paragraph(0, &Cell::new(more).ink(Ink::Dim));
    }
    out
}

fn row(snapshot: &Snapshot, booking: &BookingStatus, screen: Screen) -> Row {
    let time = |time: Timestamp| Cell::new(snapshot.zone.to_datetime(time).strftime("%Y-%m-%d %H:%M"));
    let user = booking.user.as_ref().map_or_else(|| Cell::new("(drain)").ink(Ink::Red), Cell::new);
    let id = |uuid: &Uuid| match snapshot.gpus.iter().find(|gpu| gpu.uuid.as_ref() == Some(uuid)) {
        Some(gpu) => gpu.id.clone(),
        None => format!("{:.12}", uuid.to_string()),
    };
    let gpus = if booking.takes_whole_host { "all".to_owned() } else { text::join(booking.gpus.iter().map(id), ",") };
    let mut row = Row::from(vec![
        Cell::new(booking.id),
        user.at_most(if screen.is_wide() { 20 } else { 9 }),
        Cell::new(gpus).at_most(if screen.is_wide() { 36 } else { 19 }),
        if booking.from <= snapshot.now { Cell::new("now") } else { time(booking.from) },
        booking.until.map_or_else(|| Cell::new("no end"), time),
    ]);
    row.asides.extend(note(&booking.note));
    row.warnings.extend(booking.warning.iter().map(|warning| Cell::new(format!("! {warning}")).ink(Ink::Yellow)));
    if !booking.in_the_way.is_empty() {
        let mut names = text::join(booking.in_the_way.iter().take(MAX_NAMED), ", ");
        if booking.in_the_way.len() > MAX_NAMED {
            names += &format!(" and {} more", booking.in_the_way.len() - MAX_NAMED);
        }
        let verb = if booking.from <= snapshot.now { "still on its GPUs" } else { "may still be on its GPUs then" };
        row.warnings.push(Cell::new(format!("! {verb}: {names}")).ink(Ink::Yellow));
    }
    row
}
