//! The history as a list, as sums, or as JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::ValueEnum;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::grid::{self, Cell, Ink, Row, Screen};
use super::table::{note, span};
use crate::gpu::Uuid;
use crate::history::{Entry, Outcome};
use crate::ledger::Id;
use crate::{sys, text, units};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Grouping {
    User,
    Gpu,
}

pub struct Report {
    jobs: Vec<Job>,
    from: Timestamp,
    now: Timestamp,
}

/// An entry as `history --json` gives it.
#[derive(Serialize)]
struct Job {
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
    /// Only where the end is unknown.
    last_seen: Option<Timestamp>,
    #[serde(skip)]
    ids: Vec<String>,
}

#[derive(Default, Serialize)]
struct Total {
    /// The user's name, or the GPU's UUID.
    key: String,
    jobs: usize,
    gpu_hours: f64,
    #[serde(skip)]
    id: String,
}

#[derive(Serialize)]
pub struct Json<'a> {
    version: u32,
    entries: &'a [Job],
    #[serde(skip_serializing_if = "Option::is_none")]
    totals: Option<Vec<Total>>,
}

impl Report {
    /// Keeps the jobs that had a GPU at any time in the last `since`.
    pub fn new(entries: Vec<(u32, Entry)>, live: &[Id], now: Timestamp, since: Option<Duration>) -> Report {
        let from = since.and_then(|since| now.checked_sub(since).ok()).unwrap_or(Timestamp::MIN);
        let job = |(uid, entry): (u32, Entry)| {
            let Entry { id, parent, command, note, gpus, ids, share, queued, started, ended, .. } = entry;
            let running = ended.is_none() && live.contains(&id);
            Job {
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
                ids,
            }
        };
        let jobs = entries
            .into_iter()
            .map(job)
            .filter(|job| job.running || job.ended.or(job.last_seen).unwrap_or(job.started) >= from)
            .collect();
        Report { jobs, from, now }
    }

    pub fn json(&self, by: Option<Grouping>) -> Json<'_> {
        Json { version: 1, entries: &self.jobs, totals: by.map(|by| self.totals(by)) }
    }

    /// If its keeper was killed, this is when it was last seen, which version 0.1 did not record.
    fn end(&self, job: &Job) -> Option<Timestamp> {
        job.ended.or(job.running.then_some(self.now)).or(job.last_seen)
    }

    pub fn list(&self, zone: &TimeZone, screen: Screen) -> String {
        let row = |job: &Job| {
            let share = job.share.map(|share| format!(" {}", units::show_share(share))).unwrap_or_default();
            let mut row = Row::from(vec![
                Cell::new(zone.to_datetime(job.started).strftime("%Y-%m-%d %H:%M")),
                Cell::new(&job.user).at_most(screen.columns / 7),
                Cell::new(format!("{}{share}", job.ids.join(","))).at_most(screen.columns / 5),
                Cell::new(span(job.queued, job.started)),
                Cell::known(self.end(job).map(|end| span(job.started, end))),
                Cell::new(&job.command),
            ]);
            row.asides.extend(job.running.then(|| Cell::new("(running)").ink(Ink::Green)));
            row.asides.extend(ending(job).map(|words| Cell::new(format!("({words})")).ink(Ink::Yellow)));
            row.asides.extend(job.parent.map(|_| Cell::new("(nested)").ink(Ink::Dim)));
            row.asides.extend(note(&job.note));
            row
        };
        let rows: Vec<_> = self.jobs.iter().map(row).collect();
        render(&["STARTED", "USER", "GPUS", ">WAITED", ">HELD", "COMMAND"], &rows, screen)
    }

    /// A nested run's time is its parent's, and is not counted again.
    fn totals(&self, by: Grouping) -> Vec<Total> {
        let mut totals: BTreeMap<String, Total> = BTreeMap::new();
        for job in self.jobs.iter().filter(|job| job.parent.is_none()) {
            let seconds =
                self.end(job).map_or(0.0, |end| end.duration_since(job.started.max(self.from)).as_secs_f64().max(0.0));
            let hours = seconds / 3600.0 * job.share.unwrap_or(1.0);
            let mut add = |key: String, id: &str, hours: f64| {
                let total = totals.entry(key).or_default();
                id.clone_into(&mut total.id);
                total.jobs += 1;
                total.gpu_hours += hours;
            };
            match by {
                Grouping::User => add(job.user.clone(), "", hours * job.gpus.len() as f64),
                Grouping::Gpu => job.gpus.iter().zip(&job.ids).for_each(|(gpu, id)| add(gpu.to_string(), id, hours)),
            }
        }
        let mut totals: Vec<_> = totals.into_iter().map(|(key, total)| Total { key, ..total }).collect();
        match by {
            Grouping::User => totals.sort_by(|a, b| b.gpu_hours.total_cmp(&a.gpu_hours)),
            Grouping::Gpu => totals.sort_by_cached_key(|total| {
                total.id.split(':').map(|part| part.parse().ok()).collect::<Vec<Option<u32>>>()
            }),
        }
        totals
    }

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
                Cell::new(&total.id).at_most(6),
                key,
                Cell::new(total.jobs),
                Cell::new(format!("{:.2}", total.gpu_hours)),
                bar,
            ])
        };
        let headings = ["GPU", if by == Grouping::Gpu { "UUID" } else { "USER" }, ">JOBS", ">GPU-HOURS", ""];
        let mut out = render(&headings, &totals.iter().map(row).collect::<Vec<_>>(), screen);
        let unknown = self.jobs.iter().filter(|job| job.parent.is_none() && self.end(job).is_none()).count();
        if unknown > 0 {
            out += &screen.paragraph(
                0,
                &Cell::new(format!("The hours leave out {} whose end is unknown.", text::count(unknown, "job")))
                    .ink(Ink::Dim),
            );
        }
        out
    }
}

/// How a job ended, unless it ended well.
fn ending(job: &Job) -> Option<String> {
    match (job.outcome, job.exit_status) {
        (Some(Outcome::TimeLimit), _) => Some("time limit".to_owned()),
        (Some(Outcome::Cancelled), _) => Some("cancelled".to_owned()),
        (Some(Outcome::Failed), Some(status)) => Some(format!("exit {status}")),
        _ => job.last_seen.map(|_| "keeper killed".to_owned()),
    }
}

fn render(headings: &[&str], rows: &[Row], screen: Screen) -> String {
    if rows.is_empty() {
        "No jobs are recorded for that time.\n".to_owned()
    } else {
        grid::render(headings, rows, screen)
    }
}
