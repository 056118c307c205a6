//! The history as a list, as sums, as JSON or as CSV. Sums are made as the entries come, and store no entries.

mod csv;
mod json;

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::cells::{note, span};
use super::grid::{self, Cell, Ink, Row, Screen};
use crate::gpu::Uuid;
use crate::history::{HistoryEntry, Outcome};
use crate::ledger::Id;
use crate::{sys, text, units};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Grouping {
    User,
    Gpu,
}

/// Which period the report covers, and in what form.
pub struct Query {
    pub from: Timestamp,
    pub until: Timestamp,
    pub by: Option<Grouping>,
    pub as_json: bool,
}

/// A reservation that exists now.
pub struct LiveReservation {
    pub owner: u32,
    pub id: Id,
    /// An entry with this id that started earlier is an earlier try.
    pub since: Timestamp,
}

pub struct HistoryReport {
    query: Query,
    live: Vec<LiveReservation>,
    now: Timestamp,
    /// The jobs, if they are to be listed as a table or as CSV.
    jobs: Vec<ReportedJob>,
    /// The jobs, if they are to be printed as JSON.
    spool: json::Spool,
    totals: BTreeMap<String, Total>,
    /// How many jobs the totals have no hours for, because their end is unknown.
    unknown_ends: usize,
}

/// An entry as `history --json` gives it.
#[derive(Serialize)]
struct ReportedJob {
    id: Id,
    user: String,
    command: String,
    note: Option<String>,
    gpus: Vec<Uuid>,
    share: Option<f64>,
    queued: Timestamp,
    started: Timestamp,
    ended: Option<Timestamp>,
    parent: Option<Id>,
    running: bool,
    priority: Option<i32>,
    outcome: Option<Outcome>,
    exit_status: Option<u8>,
    /// When the job was last known to run. It is given only if the end is unknown.
    last_seen: Option<Timestamp>,
    #[serde(skip)]
    gpu_ids: Vec<String>,
}

/// The sums for one user or one GPU.
#[derive(Clone, Default, Serialize)]
struct Total {
    /// The user's name, or the GPU's UUID.
    key: String,
    jobs: usize,
    gpu_hours: f64,
    /// The GPU's id, as the latest job saw it.
    #[serde(skip)]
    gpu_id: String,
    /// When that job started.
    #[serde(skip)]
    latest_start: Timestamp,
}

impl HistoryReport {
    pub fn new(query: Query, live: Vec<LiveReservation>, now: Timestamp) -> HistoryReport {
        HistoryReport {
            query,
            live,
            now,
            jobs: Vec::new(),
            spool: json::Spool::new(),
            totals: BTreeMap::new(),
            unknown_ends: 0,
        }
    }

    /// Counts the job if it had a GPU at any time in the period.
    pub fn add(&mut self, uid: u32, entry: HistoryEntry) -> Result<()> {
        let HistoryEntry { id, parent, command, note, gpus, ids, share, queued, started, ended, .. } = entry;
        let is_this_try = |live: &LiveReservation| live.id == id && live.owner == uid && live.since <= started;
        let running = ended.is_none() && self.live.iter().any(is_this_try);
        let job = ReportedJob {
            id,
            user: sys::user_name(uid),
            command,
            note,
            gpus,
            share,
            queued,
            started,
            ended,
            parent,
            running,
            priority: entry.priority,
            outcome: entry.outcome,
            exit_status: entry.exit_status,
            last_seen: entry.last_seen.filter(|_| ended.is_none() && !running),
            gpu_ids: ids,
        };
        if self.end(&job).unwrap_or(started) < self.query.from || started >= self.query.until {
            return Ok(());
        }
        if let Some(by) = self.query.by.filter(|_| parent.is_none()) {
            self.add_to_totals(&job, by);
        }
        if self.query.as_json {
            self.spool.push(&job)?;
        } else if self.query.by.is_none() {
            self.jobs.push(job);
        }
        Ok(())
    }

    fn oldest_first(&self) -> Vec<&ReportedJob> {
        let mut jobs: Vec<_> = self.jobs.iter().collect();
        jobs.sort_unstable_by_key(|job| (job.started, job.id));
        jobs
    }

    /// When a job ended, or now if it still runs. If its keeper was killed, when it was last seen, if that is recorded.
    fn end(&self, job: &ReportedJob) -> Option<Timestamp> {
        job.ended.or(job.running.then_some(self.now)).or(job.last_seen)
    }

    /// The hours that a job had on each of its GPUs, within the period. A nested run has none, because its time is
    /// counted as its parent's.
    fn hours(&self, job: &ReportedJob) -> Option<f64> {
        let held = self.end(job)?.min(self.query.until).duration_since(job.started.max(self.query.from));
        let fraction = if job.parent.is_some() { 0.0 } else { job.share.unwrap_or(1.0) };
        Some(held.as_secs_f64().max(0.0) / 3600.0 * fraction)
    }

    /// The jobs as a table.
    pub fn list(&self, zone: &TimeZone, screen: Screen) -> String {
        let rows: Vec<_> = self.oldest_first().into_iter().map(|job| self.job_row(job, zone, screen)).collect();
        render(&["STARTED", "USER", "GPUS", ">WAITED", ">HELD", "COMMAND"], &rows, screen)
    }

    fn job_row(&self, job: &ReportedJob, zone: &TimeZone, screen: Screen) -> Row {
        let share = job.share.map(|share| format!(" {}", units::show_share(share))).unwrap_or_default();
        let mut row = Row::from(vec![
            Cell::new(zone.to_datetime(job.started).strftime("%Y-%m-%d %H:%M")),
            Cell::new(&job.user).at_most(screen.columns / 7),
            Cell::new(format!("{}{share}", job.gpu_ids.join(","))).at_most(screen.columns / 5),
            Cell::new(span(job.queued, job.started)),
            Cell::known(self.end(job).map(|end| span(job.started, end))),
            Cell::new(&job.command),
        ]);
        if job.running {
            row.asides.push(Cell::new("(running)").ink(Ink::Green));
        }
        if let Some(words) = ending(job) {
            row.asides.push(Cell::new(format!("({words})")).ink(Ink::Yellow));
        }
        if job.parent.is_some() {
            row.asides.push(Cell::new("(nested)").ink(Ink::Dim));
        }
        row.asides.extend(note(&job.note));
        row
    }

    fn add_to_totals(&mut self, job: &ReportedJob, by: Grouping) {
        let hours = self.hours(job);
        if hours.is_none() {
            self.unknown_ends += 1;
        }
        let mut add = |key: String, id: &str, gpus: usize| {
            let total = self.totals.entry(key).or_default();
            if job.started >= total.latest_start {
                id.clone_into(&mut total.gpu_id);
                total.latest_start = job.started;
            }
            total.jobs += 1;
            total.gpu_hours += hours.unwrap_or(0.0) * gpus as f64;
        };
        match by {
            Grouping::User => add(job.user.clone(), "", job.gpus.len()),
            Grouping::Gpu => {
                for (gpu, id) in job.gpus.iter().zip(&job.gpu_ids) {
                    add(gpu.to_string(), id, 1);
                }
            }
        }
    }

    /// The totals in the order to show them: users by their hours, and GPUs by their ids.
    fn totals(&self, by: Grouping) -> Vec<Total> {
        let mut totals: Vec<_> =
            self.totals.iter().map(|(key, total)| Total { key: key.clone(), ..total.clone() }).collect();
        match by {
            Grouping::User => totals.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours)),
            Grouping::Gpu => totals.sort_by_cached_key(|total| {
                total.gpu_id.split(':').map(|part| part.parse().ok()).collect::<Vec<Option<u32>>>()
            }),
        }
        totals
    }

    /// The totals as a table, with a bar for each.
    pub fn bars(&self, by: Grouping, screen: Screen) -> String {
        let totals = self.totals(by);
        let most = totals.iter().map(|total| total.gpu_hours).fold(f64::MIN_POSITIVE, f64::max);
        let longest = screen.columns.saturating_sub(48).clamp(1, 60) as f64;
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
                Cell::new(format!("{:.2}", total.gpu_hours)),
                bar,
            ])
        };
        let headings = ["GPU", if by == Grouping::Gpu { "UUID" } else { "USER" }, ">JOBS", ">GPU-HOURS", ""];
        let mut out = render(&headings, &totals.iter().map(row).collect::<Vec<_>>(), screen);
        if self.unknown_ends > 0 {
            let remark = format!("The hours leave out {} whose end is unknown.", text::count(self.unknown_ends, "job"));
            out += &screen.paragraph(0, &Cell::new(remark).ink(Ink::Dim));
        }
        out
    }
}

/// How a job ended, unless it ended well.
fn ending(job: &ReportedJob) -> Option<String> {
    match (job.outcome, job.exit_status) {
        (Some(Outcome::TimeLimit), _) => Some("time limit".to_owned()),
        (Some(Outcome::Cancelled), _) => Some("cancelled".to_owned()),
        (Some(Outcome::Preempted), _) => Some("preempted".to_owned()),
        (Some(Outcome::Failed), Some(status)) => Some(format!("exit {status}")),
        (Some(Outcome::Failed), None) => Some("failed".to_owned()),
        (Some(Outcome::Ok), _) => None,
        (None, _) if job.last_seen.is_some() => Some("keeper killed".to_owned()),
        (None, _) => (!job.running).then(|| "outcome unknown".to_owned()),
    }
}

fn render(headings: &[&str], rows: &[Row], screen: Screen) -> String {
    if rows.is_empty() {
        "No jobs are recorded for that time.\n".to_owned()
    } else {
        grid::render(headings, rows, screen)
    }
}
