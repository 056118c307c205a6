//! The history's sums for each user or GPU, and the jobs that wasted most.

use std::collections::BTreeMap;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::{Grouping, HistoryReport, ReportedJob, render, start_cell};
use crate::ledger::Id;
use crate::report::cells::note;
use crate::report::grid::{Cell, Ink, Row, Screen};
use crate::text;

/// How many wasteful jobs are named.
const MAX_WASTES: usize = 5;

#[derive(Default)]
pub struct Totals {
    by_key: BTreeMap<String, Total>,
    /// How many jobs have no hours, because their end is unknown.
    unknown_ends: usize,
    /// The largest first.
    wastes: Vec<Waste>,
}

/// The sums for one user or one GPU.
#[derive(Clone, Default, Serialize)]
pub struct Total {
    /// The user's name, or the GPU's UUID.
    pub key: String,
    pub jobs: usize,
    pub gpu_hours: f64,
    /// None if no job was measured.
    pub idle_gpu_hours: Option<f64>,
    /// The GPU's id, as the latest job saw it.
    #[serde(skip)]
    gpu_id: String,
    /// When that job started.
    #[serde(skip)]
    latest_start: Timestamp,
}

/// One job's idle hours.
struct Waste {
    hours: f64,
    id: Id,
    started: Timestamp,
    user: String,
    command: String,
    note: Option<String>,
    is_running: bool,
}

impl Totals {
    fn add(&mut self, key: String, gpu_id: &str, started: Timestamp, hours: f64, idle_hours: Option<f64>) {
        let total = self.by_key.entry(key).or_default();
        if started >= total.latest_start {
            gpu_id.clone_into(&mut total.gpu_id);
            total.latest_start = started;
        }
        total.jobs += 1;
        total.gpu_hours += hours;
        if let Some(idle_hours) = idle_hours {
            *total.idle_gpu_hours.get_or_insert(0.0) += idle_hours;
        }
    }

    fn add_waste(&mut self, job: &ReportedJob, hours: f64) {
        let rank = self.wastes.partition_point(|larger| larger.hours >= hours);
        if rank < MAX_WASTES {
            let (user, command, note) = (job.user.clone(), job.command.clone(), job.note.clone());
            let waste = Waste { hours, id: job.id, started: job.started, user, command, note, is_running: job.running };
            self.wastes.insert(rank, waste);
            self.wastes.truncate(MAX_WASTES);
        }
    }
}

impl HistoryReport {
    pub(super) fn add_to_totals(&mut self, job: &ReportedJob, by: Grouping) {
        let hours = self.hours(job);
        if hours.is_none() {
            self.totals.unknown_ends += 1;
        }
        let (hours, idle_hours) = (hours.unwrap_or(0.0), self.idle_hours(job, None));
        match by {
            Grouping::User => {
                self.totals.add(job.user.clone(), "", job.started, hours * job.gpus.len() as f64, idle_hours)
            }
            Grouping::Gpu => {
                for (gpu, id) in job.gpus.iter().zip(&job.gpu_ids) {
                    let idle_hours = self.idle_hours(job, Some(gpu));
                    self.totals.add(gpu.to_string(), id, job.started, hours, idle_hours);
                }
            }
        }
        if let Some(idle_hours) = idle_hours.filter(|hours| *hours > 0.0) {
            self.totals.add_waste(job, idle_hours);
        }
    }

    /// The totals in the order to show them: users by their hours, and GPUs by their ids.
    pub(super) fn totals(&self, by: Grouping) -> Vec<Total> {
        let mut totals: Vec<_> =
            self.totals.by_key.iter().map(|(key, total)| Total { key: key.clone(), ..total.clone() }).collect();
        match by {
            Grouping::User => totals.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours)),
            Grouping::Gpu => totals.sort_by_cached_key(|total| {
                total.gpu_id.split(':').map(|part| part.parse().ok()).collect::<Vec<Option<u32>>>()
            }),
        }
        totals
    }

    /// The totals as a table, with a bar for each. The jobs that wasted most follow.
    pub fn bars(&self, by: Grouping, zone: &TimeZone, screen: Screen) -> String {
        let totals = self.totals(by);
        let most = totals.iter().map(|total| total.gpu_hours).fold(f64::MIN_POSITIVE, f64::max);
        let has_idle_hours = totals.iter().any(|total| total.idle_gpu_hours.is_some());
        let longest = screen.columns.saturating_sub(if has_idle_hours { 58 } else { 48 }).clamp(1, 60) as f64;
        let row = |total: &Total| {
            let key = if by == Grouping::Gpu {
                Cell::new(format!("{:.12}", total.key))
            } else {
                Cell::new(&total.key).at_most(20)
            };
            let bar = Cell::new("█".repeat((total.gpu_hours / most * longest).ceil() as usize)).ink(Ink::Cyan);
            Row::from(vec![
                Cell::new(&total.gpu_id).at_most(6),
                key,
                Cell::new(total.jobs),
                Cell::new(show_hours(total.gpu_hours)),
                if has_idle_hours { Cell::known(total.idle_gpu_hours.map(show_hours)) } else { Cell::default() },
                bar,
            ])
        };
        let headings = ["GPU", if by == Grouping::Gpu { "UUID" } else { "USER" }, ">JOBS", ">GPU-HOURS", ">IDLE", ""];
        let mut out = render(&headings, &totals.iter().map(row).collect::<Vec<_>>(), screen);
        if self.totals.unknown_ends > 0 {
            let jobs = text::count(self.totals.unknown_ends, "job");
            let remark = format!("The hours leave out {jobs} whose end is unknown.");
            out += &screen.paragraph(0, &Cell::new(remark).ink(Ink::Dim));
        }
        if !self.totals.wastes.is_empty() {
            let rows: Vec<_> = self.totals.wastes.iter().map(|waste| waste.row(zone, screen)).collect();
            out += "\nThe jobs with the most idle GPU-hours:\n";
            out += &render(&[">IDLE", "USER", "STARTED", "ID", "COMMAND"], &rows, screen);
        }
        out
    }
}

impl Waste {
    fn row(&self, zone: &TimeZone, screen: Screen) -> Row {
        let mut row = Row::from(vec![
            Cell::new(show_hours(self.hours)),
            Cell::new(&self.user).at_most(screen.columns / 7),
            start_cell(self.started, zone),
            Cell::new(self.id),
            Cell::new(&self.command),
        ]);
        if self.is_running {
            row.asides.push(Cell::new("(running)").ink(Ink::Green));
        }
        row.asides.extend(note(&self.note));
        row
    }
}

fn show_hours(hours: f64) -> String {
    format!("{hours:.2}")
}
