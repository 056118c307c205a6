//! The history as a list, as sums, as JSON or as CSV. Sums are made as the entries come, and store no entries.

mod csv;
mod json;
mod totals;

use anyhow::Result;
use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::cells::{note, span};
use super::figures;
use super::grid::{self, Cell, Ink, Row, Screen};
use crate::gpu::{MeasuredUse, Uuid};
use crate::history::{HistoryEntry, Outcome};
use crate::ledger::Id;
use crate::{sys, units};
use totals::Totals;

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
    totals: Totals,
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
    #[serde(rename = "use")]
    used: Option<Vec<MeasuredUse>>,
    #[serde(skip)]
    gpu_ids: Vec<String>,
}

impl HistoryReport {
    pub fn new(query: Query, live: Vec<LiveReservation>, now: Timestamp) -> HistoryReport {
        HistoryReport { query, live, now, jobs: Vec::new(), spool: json::Spool::new(), totals: Totals::default() }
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
            used: entry.used.filter(|used| used.iter().all(MeasuredUse::is_plausible)),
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

    /// The hours within the period in which one of a job's GPUs, or all of them, did no work. None if not measured.
    ///
    /// The history does not say when a job was idle. So if the period cuts the job, they count in proportion.
    fn idle_hours(&self, job: &ReportedJob, only: Option<&Uuid>) -> Option<f64> {
        let held = self.end(job)?.duration_since(job.started).as_secs_f64().max(f64::MIN_POSITIVE);
        let used = job.used.as_ref()?.iter().take(job.gpus.len()).filter(|it| only.is_none_or(|gpu| it.gpu == *gpu));
        let idle_gpus = used.map(|gpu| (gpu.idle_seconds / held).min(1.0)).reduce(|a, b| a + b)?;
        Some(self.hours(job)? * idle_gpus)
    }

    /// The jobs as a table.
    pub fn list(&self, zone: &TimeZone, screen: Screen) -> String {
        let rows: Vec<_> = self.oldest_first().into_iter().map(|job| self.job_row(job, zone, screen)).collect();
        render(&["STARTED", "USER", "GPUS", ">WAITED", ">HELD", ">USE", ">PEAK", "COMMAND"], &rows, screen)
    }

    fn job_row(&self, job: &ReportedJob, zone: &TimeZone, screen: Screen) -> Row {
        let share = job.share.map(|share| format!(" {}", units::show_share(share))).unwrap_or_default();
        let [load, peak] = figures::cells(job.used.as_deref());
        let mut row = Row::from(vec![
            start_cell(job.started, zone),
            Cell::new(&job.user).at_most(screen.columns / 7),
            Cell::new(format!("{}{share}", job.gpu_ids.join(","))).at_most(screen.columns / 5),
            Cell::new(span(job.queued, job.started)),
            Cell::known(self.end(job).map(|end| span(job.started, end))),
            load,
            peak.at_most(10),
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
        row.asides.extend(figures::unused_remark(job.used.as_deref()));
        row.asides.extend(note(&job.note));
        row
    }
}

fn start_cell(started: Timestamp, zone: &TimeZone) -> Cell {
    Cell::new(zone.to_datetime(started).strftime("%Y-%m-%d %H:%M"))
}

/// How a job ended, unless it ended well.
fn ending(job: &ReportedJob) -> Option<String> {
    match (job.outcome, job.exit_status) {
        (Some(Outcome::TimeLimit), _) => Some("time limit".to_owned()),
        (Some(Outcome::Cancelled), _) => Some("cancelled".to_owned()),
        (Some(Outcome::Preempted), _) => Some("preempted".to_owned()),
        (Some(Outcome::Reclaimed), _) => Some("reclaimed".to_owned()),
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
