//! The snapshot as a table, for people to read.

use std::collections::BTreeSet;

use super::cells::{note, span};
use super::grid::{self, Cell, Ink, Row, Screen};
use super::jobs;
use super::snapshot::{GpuState, GpuStatus, ProcessStatus, ReservationState, ReservationStatus, Snapshot};
use crate::gpu::Uuid;
use crate::ledger::Id;
use crate::{text, units};

const HEADINGS: [&str; 10] = ["GPU", "NAME", ">MEMORY", ">UTIL", "STATE", "USER", ">PID", ">FOR", ">LEFT", "COMMAND"];

pub fn render(snapshot: &Snapshot, screen: Screen) -> String {
    let mut out = String::new();
    if let Some(error) = &snapshot.driver_error {
        out += &screen.paragraph(0, &Cell::new(error).ink(Ink::Red));
    } else if snapshot.gpus.is_empty() {
        out += "The driver shows no GPU.\n";
    }
    // On a narrow screen, a name that every GPU shares is given once.
    let names: BTreeSet<_> = snapshot.gpus.iter().flat_map(|gpu| &gpu.name).collect();
    let title = names.first().filter(|_| names.len() == 1 && !screen.is_wide());
    if let Some(name) = title {
        out += &screen.paragraph(0, &Cell::new(format!("{} × {name}", snapshot.gpus.len())).ink(Ink::Dim));
    }

    let table = Table { snapshot, wide: screen.is_wide(), shows_names: title.is_none() };
    let is_shown =
        |gpu: &&GpuStatus| !snapshot.is_mine_only || !table.reservations_on(gpu.uuid.as_ref(), None).is_empty();
    let mut rows: Vec<_> = snapshot.gpus.iter().filter(is_shown).flat_map(|gpu| table.gpu_rows(gpu)).collect();
    rows.extend(table.rows_of_hidden_gpus());
    if !rows.is_empty() {
        out += &grid::render(&HEADINGS, &rows, screen);
    }
    let active: Vec<_> = snapshot.other_jobs.iter().filter(|job| job.progress.state.is_active()).cloned().collect();
    if snapshot.is_mine_only && snapshot.reservations.is_empty() && snapshot.queue.is_empty() && active.is_empty() {
        out += "You have no job running or waiting.\n";
    }
    if !snapshot.queue.is_empty() {
        out += "\n";
        out += &super::waiters::render(snapshot, screen);
    }
    if !snapshot.bookings.is_empty() {
        out += "\n";
        out += &super::bookings::render(snapshot, screen);
    }
    if !active.is_empty() {
        out += "\n";
        out += &jobs::table(&active, &|_| None, snapshot.now, screen, false);
    }
    for hint in jobs::resume_hints(&snapshot.other_jobs) {
        out += &screen.paragraph(0, &Cell::new(format!("! {hint}")).ink(Ink::Yellow));
    }
    out
}

struct Table<'a> {
    snapshot: &'a Snapshot,
    wide: bool,
    /// Whether the NAME column is filled.
    shows_names: bool,
}

impl Table<'_> {
    /// The first cells of a GPU's first row, from GPU to STATE. They are called `lead` below.
    fn gpu_cells(&self, gpu: &GpuStatus) -> Vec<Cell> {
        let state = Cell::new(<&str>::from(gpu.state)).ink(match gpu.state {
            GpuState::Free => Ink::Green,
            GpuState::Reserved | GpuState::Shared => Ink::Cyan,
            GpuState::Busy => Ink::Yellow,
            GpuState::Unavailable => Ink::Red,
        });
        let name = if self.shows_names { Cell::known(gpu.name.as_deref().map(short_name)) } else { Cell::default() };
        let load = Cell::known(gpu.utilization.map(|percent| format!("{percent}%")));
        vec![Cell::new(&gpu.id), name.at_most(if self.wide { 28 } else { 11 }), self.memory(gpu), load, state]
    }

    fn gpu_rows(&self, gpu: &GpuStatus) -> Vec<Row> {
        let lead = self.gpu_cells(gpu);
        let outsiders: Vec<_> = gpu.processes.iter().filter(|process| process.outside == Some(true)).collect();
        let holders = self.reservations_on(gpu.uuid.as_ref(), None);
        let mut rows = match (gpu.state, &holders[..]) {
            (GpuState::Reserved, [holder]) => self.family_rows(lead, holder, gpu.uuid.as_ref(), 0),
            (GpuState::Busy, _) if !outsiders.is_empty() => {
                let leads = [lead].into_iter().chain(std::iter::repeat(vec![Cell::default(); 5]));
                return leads.zip(outsiders).map(|(lead, process)| self.outsider_row(lead, process)).collect();
            }
            _ => {
                let mut first = Row::from(lead);
                if gpu.state == GpuState::Shared && !self.snapshot.is_mine_only {
                    let taken: f64 = holders.iter().filter_map(|holder| holder.share).sum();
                    first.asides.push(Cell::new(format!("{} taken", units::show_share(taken))).ink(Ink::Dim));
                }
                let beneath = holders
                    .iter()
                    .flat_map(|holder| self.family_rows(branch_cells(holder, 0), holder, gpu.uuid.as_ref(), 1));
                [first].into_iter().chain(beneath).collect()
            }
        };
        if let Some(first) = rows.first_mut() {
            if let Some(reason) = &gpu.reason {
                first.asides.push(Cell::new(reason).ink(Ink::Dim));
            }
            let what = if holders.is_empty() { "no reservation" } else { "intruder" };
            first.warnings.extend(outsiders.into_iter().map(|process| outsider_warning(process, what)));
        }
        rows
    }

    /// Rows for reservations of GPUs that the driver does not show. Either it has failed, or a cgroup hides them.
    fn rows_of_hidden_gpus(&self) -> Vec<Row> {
        let held: BTreeSet<_> = self.snapshot.reservations.iter().flat_map(|reservation| &reservation.gpus).collect();
        let mut rows = Vec::new();
        for uuid in held.into_iter().filter(|uuid| self.find_gpu(uuid).is_none()) {
            for holder in self.reservations_on(Some(uuid), None) {
                let state = if holder.share.is_some() { GpuState::Shared } else { GpuState::Reserved };
                let mut lead = vec![Cell::default(); 4];
                lead[0] = Cell::new(format!("{:.12}", uuid.to_string()));
                lead.push(Cell::new(<&str>::from(state)).ink(Ink::Cyan));
                rows.extend(self.family_rows(lead, holder, Some(uuid), 0));
            }
        }
        rows
    }

    fn find_gpu(&self, uuid: &Uuid) -> Option<&GpuStatus> {
        self.snapshot.gpus.iter().find(|gpu| gpu.uuid.as_ref() == Some(uuid))
    }

    /// The reservations of a GPU that are nested directly in `parent`, or that are not nested if it is None.
    fn reservations_on(&self, gpu: Option<&Uuid>, parent: Option<Id>) -> Vec<&ReservationStatus> {
        let is_here = |r: &&ReservationStatus| r.parent == parent && gpu.is_some_and(|gpu| r.gpus.contains(gpu));
        self.snapshot.reservations.iter().filter(is_here).collect()
    }

    /// A reservation's row, and those of the runs nested in it.
    fn family_rows(&self, lead: Vec<Cell>, holder: &ReservationStatus, gpu: Option<&Uuid>, depth: usize) -> Vec<Row> {
        let mut rows = vec![self.holder_row(lead, holder, gpu)];
        // Forged records could name each other as parents, or copy an id.
        let is_inner = |inner: &&ReservationStatus| inner.id != holder.id && inner.user == holder.user && depth < 12;
        for inner in self.reservations_on(gpu, Some(holder.id)).into_iter().filter(is_inner) {
            rows.extend(self.family_rows(branch_cells(inner, depth), inner, gpu, depth + 1));
        }
        rows
    }

    fn holder_row(&self, mut cells: Vec<Cell>, holder: &ReservationStatus, gpu: Option<&Uuid>) -> Row {
        let left = holder.until.map(|until| Cell::new(span(self.snapshot.now, until))).unwrap_or_default();
        let command = Cell::known(holder.command_line.as_ref().or(holder.command.as_ref()));
        let age = Cell::known(holder.since.map(|since| span(since, self.snapshot.now)));
        cells.extend([self.user(Some(&holder.user)), Cell::known(holder.pid), age, left, command]);

        let mut row = Row::from(cells);
        row.asides.extend(self.remarks(holder, gpu));
        row.asides.extend(note(&holder.note));
        row.warnings = holder_warnings(holder);
        row
    }

    /// What is special about a reservation, in brackets: `(preemptible, idle 3h14m)`.
    fn remarks(&self, holder: &ReservationStatus, gpu: Option<&Uuid>) -> Option<Cell> {
        let is_unused = gpu
            .and_then(|gpu| self.find_gpu(gpu))
            .is_some_and(|gpu| gpu.unused_by.contains(&(holder.id, holder.user.clone())));
        let mut remarks = Vec::new();
        if holder.is_hold {
            remarks.push(format!("hold {}", holder.id));
        } else if self.snapshot.is_mine_only {
            remarks.push(format!("id {}", holder.id));
        }
        if holder.preemptible {
            remarks.push("preemptible".to_owned());
        }
        if is_unused {
            remarks.push("not using it".to_owned());
        }
        let idle_since = holder.idle_gpus.iter().find(|(idle, _)| Some(idle) == gpu).map(|(_, since)| *since);
        remarks.extend(idle_since.map(|since| format!("idle {}", span(since, self.snapshot.now))));
        if holder.is_leaving {
            remarks.push("being ended".to_owned());
        } else if holder.is_reclaimable {
            remarks.push("gives way".to_owned());
        }
        if holder.lost_keeper {
            remarks.push("keeper gone".to_owned());
        }
        if remarks.is_empty() {
            return None;
        }
        let ink = if is_unused || idle_since.is_some() { Ink::Yellow } else { Ink::Dim };
        Some(Cell::new(format!("({})", remarks.join(", "))).ink(ink))
    }

    fn outsider_row(&self, mut cells: Vec<Cell>, process: &ProcessStatus) -> Row {
        let command = Cell::known(process.command_line.as_ref());
        cells.extend([
            self.user(process.user.as_ref()),
            Cell::new(process.pid),
            Cell::default(),
            Cell::default(),
            command,
        ]);
        Row { cells, asides: vec![Cell::new("(no reservation)").ink(Ink::Yellow)], warnings: Vec::new() }
    }

    fn user(&self, name: Option<&String>) -> Cell {
        Cell::known(name).at_most(if self.wide { 20 } else { 9 })
    }

    fn memory(&self, gpu: &GpuStatus) -> Cell {
        let gib = |mib: Option<u64>| mib.map_or("?".to_owned(), |mib| ((mib + 512) / 1024).to_string());
        match (gpu.memory_used_mib, gpu.memory_total_mib) {
            (None, None) => Cell::new("?"),
            (used, total) => Cell::new(format!("{}/{}{}", gib(used), gib(total), if self.wide { " GiB" } else { "G" })),
        }
    }
}

/// Lines that name the processes that keep a reservation from ending.
fn holder_warnings(holder: &ReservationStatus) -> Vec<Cell> {
    let mut warnings = Vec::new();
    if holder.state == ReservationState::Lingering {
        let processes =
            text::join(holder.kept_by.iter().take(3).map(|by| format!("{} (pid {})", by.command, by.pid)), ", ");
        let by = if processes.is_empty() { String::new() } else { format!(", kept by {processes}") };
        warnings.push(Cell::new(format!("lingering{by}; id {}", holder.id)).ink(Ink::Yellow));
    }
    for process in holder.out_of_reach.iter().take(3) {
        let who = if process.user == "root" { "root".to_owned() } else { format!("{} or root", process.user) };
        let words = format!("! told to end, but pid {} is another user's: {who} must end it", process.pid);
        warnings.push(Cell::new(words).ink(Ink::Red));
    }
    warnings
}

/// The first cells of a row for a share or a nested run, which goes beneath its GPU's row.
fn branch_cells(holder: &ReservationStatus, depth: usize) -> Vec<Cell> {
    let what = holder.share.map_or("nested".to_owned(), units::show_share);
    let mut cells = vec![Cell::default(); 4];
    cells.push(Cell::new(format!("{:depth$}└ {what}", "", depth = depth.min(3))).ink(Ink::Cyan));
    cells
}

fn outsider_warning(process: &ProcessStatus, what: &str) -> Cell {
    let user = process.user.as_deref().unwrap_or("?");
    let memory = process.memory_mib.map(|mib| format!(", {mib} MiB")).unwrap_or_default();
    let command = text::fit(process.command_line.as_deref().unwrap_or("?"), 30);
    Cell::new(format!("! {what}: {user}, pid {}{memory}: {command}", process.pid)).ink(Ink::Red)
}

/// The part of a name that tells cards apart: a MIG slice's profile, or the model without its maker.
fn short_name(name: &str) -> String {
    let model = name.find("MIG ").map_or(name, |at| &name[at..]);
    text::join(model.split(' ').filter(|word| !matches!(*word, "NVIDIA" | "GeForce")), " ")
}
