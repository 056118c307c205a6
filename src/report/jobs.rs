//! A user's submitted jobs, as a table, in full, or as JSON. None of these shows a job's variables.

mod commands;

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use super::cells::{note, span};
use super::figures;
use super::grid::{self, Cell, Ink, Row, Screen};
use crate::gpu::MeasuredUse;
use crate::ledger::Id;
use crate::record::{Bytes, JobState, Record};
use crate::{exit, text};

const HEADINGS: [&str; 7] = ["ID", "STATE", "GPUS", ">TIME", ">USE", ">PEAK", "COMMAND"];
/// A longer list is folded. It then shows every running job, and a few of each other state.
const MAX_UNFOLDED: usize = 40;
const SHOWN_OF_EACH_STATE: usize = 8;

/// Finds the figures of a job's last try.
pub type FiguresOf<'a> = &'a dyn Fn(&Record) -> Option<Vec<MeasuredUse>>;

#[derive(Serialize)]
struct JobsJson<'a> {
    version: u32,
    jobs: Vec<JobJson<'a>>,
}

/// One job in `jobs --json`, whose fields scripts rely on.
#[derive(Serialize)]
struct JobJson<'a> {
    id: Id,
    state: JobState,
    reason: Option<&'a str>,
    command: Vec<String>,
    folder: String,
    log: String,
    note: Option<&'a str>,
    after: &'a [Id],
    after_any: &'a [Id],
    tries: u32,
    exit_status: Option<u8>,
    submitted: Timestamp,
    started: Option<Timestamp>,
    ended: Option<Timestamp>,
    #[serde(rename = "use")]
    used: Option<Vec<MeasuredUse>>,
}

pub fn json(jobs: &[Record], figures_of: FiguresOf) -> Result<String> {
    let jobs = jobs.iter().map(|job @ Record { spec, progress, .. }| JobJson {
        id: spec.id,
        state: progress.state,
        reason: progress.reason.as_deref(),
        command: spec.command.iter().map(Bytes::to_text).collect(),
        folder: spec.folder.to_text(),
        log: spec.log.to_text(),
        note: spec.note.as_deref(),
        after: &spec.after,
        after_any: &spec.after_any,
        tries: progress.tries,
        exit_status: progress.exit_status,
        submitted: spec.submitted,
        started: progress.started,
        ended: progress.ended,
        used: figures_of(job),
    });
    text::json(&JobsJson { version: 1, jobs: jobs.collect() })
}

/// The jobs, a row each. If `may_fold`, a long list leaves some out, and says how many.
pub fn table(jobs: &[Record], figures_of: FiguresOf, now: Timestamp, screen: Screen, may_fold: bool) -> String {
    let shown = if may_fold && jobs.len() > MAX_UNFOLDED { unfolded(jobs) } else { jobs.iter().collect() };
    let mut rows: Vec<_> = shown.iter().map(|job| row_without_command(job, figures_of(job).as_deref(), now)).collect();
    let room = screen.columns.saturating_sub(grid::start_of_last_column(&HEADINGS, &rows));
    let commands: Vec<_> = shown.iter().map(|job| &job.spec.command[..]).collect();
    for (row, command) in rows.iter_mut().zip(commands::fit_all(&commands, room)) {
        row.cells.push(Cell::new(command));
    }
    name_folders_of_twins(&shown, &mut rows);
    name_dependencies(&shown, &mut rows);
    let mut out = grid::render(&HEADINGS, &rows, screen);
    if shown.len() < jobs.len() {
        let more = format!("… and {} more; --failed and --json leave none out", jobs.len() - shown.len());
        out += &screen.paragraph(0, &Cell::new(more).ink(Ink::Dim));
    }
    out
}

/// Adds the folder to the rows of jobs that have the same command in different folders.
fn name_folders_of_twins(jobs: &[&Record], rows: &mut [Row]) {
    let mut folders: HashMap<_, HashSet<_>> = HashMap::new();
    for Record { spec, .. } in jobs {
        folders.entry(&spec.command).or_default().insert(&spec.folder);
    }
    for (job, row) in jobs.iter().zip(rows).filter(|(job, _)| folders[&job.spec.command].len() > 1) {
        row.asides.insert(0, Cell::new(format!("in {}", job.spec.folder.to_text())).ink(Ink::Dim));
    }
}

/// Says under a follower what it waits for, or was skipped for. A sweep's jobs have one reason, which is given once.
fn name_dependencies(jobs: &[&Record], rows: &mut [Row]) {
    let mut last = None;
    for (job, row) in jobs.iter().zip(rows) {
        let is_held = job.is_following() || job.progress.state == JobState::Skipped;
        let reason = job.progress.reason.as_ref().filter(|_| is_held);
        if std::mem::replace(&mut last, reason) != reason {
            row.warnings.extend(reason.map(|reason| Cell::new(reason).ink(Ink::Dim)));
        } else if reason.is_some() {
            row.asides.insert(0, Cell::new("(likewise)").ink(Ink::Dim));
        }
    }
}

/// The jobs that a folded list shows: the running ones, the next to start, and the last to have ended.
fn unfolded(jobs: &[Record]) -> Vec<&Record> {
    let mut ids = HashSet::new();
    for (state, mut alike) in by_state(jobs) {
        if state.has_ended() {
            alike.sort_by_key(|job| std::cmp::Reverse(job.progress.ended));
        } else {
            alike.sort_by_key(|job| job.progress.queued);
        }
        let most = if state == JobState::Running { alike.len() } else { SHOWN_OF_EACH_STATE };
        ids.extend(alike.iter().take(most).map(|job| job.spec.id));
    }
    jobs.iter().filter(|job| ids.contains(&job.spec.id)).collect()
}

fn by_state(jobs: &[Record]) -> BTreeMap<JobState, Vec<&Record>> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for job in jobs {
        groups.entry(job.progress.state).or_default().push(job);
    }
    groups
}

fn row_without_command(job: &Record, used: Option<&[MeasuredUse]>, now: Timestamp) -> Row {
    let progress = &job.progress;
    let (state, ink) = match (progress.state, progress.exit_status) {
        (JobState::Failed, Some(status)) => (format!("failed {status}"), Ink::Red),
        (state @ JobState::Ok, _) => (state.to_string(), Ink::Green),
        (state @ JobState::Running, _) => (state.to_string(), Ink::Cyan),
        (state @ (JobState::Waiting | JobState::Cancelled), _) => (state.to_string(), Ink::Plain),
        (state @ JobState::Paused, _) => (state.to_string(), Ink::Yellow),
        (state, _) => (state.to_string(), Ink::Red),
    };
    // How long it has waited, or how long its last try has run.
    let time = match (progress.state, progress.started) {
        (JobState::Waiting, _) => Cell::new(span(progress.queued, now)),
        (JobState::Running, Some(started)) => Cell::new(span(started, now)),
        (_, Some(started)) => Cell::known(progress.ended.map(|ended| span(started, ended))),
        (_, None) => Cell::new("-"),
    };
    let gpus = Cell::new(progress.gpus.as_deref().filter(|gpus| !gpus.is_empty()).unwrap_or("-")).at_most(15);
    let mut row = Row::from(vec![Cell::new(job.spec.id), Cell::new(state).ink(ink), gpus, time]);
    row.cells.extend(figures::cells(used));
    row.asides.extend(figures::unused_remark(used));
    row.asides.extend(note(&job.spec.note));
    row
}

/// The list's last line: how many jobs are in each state.
pub fn counts(jobs: &[Record], screen: Screen) -> String {
    screen.paragraph(0, &Cell::new(format!("{}: {}", text::count(jobs.len(), "job"), count_by_state(jobs))))
}

fn count_by_state(jobs: &[Record]) -> String {
    text::join(by_state(jobs).iter().map(|(state, alike)| format!("{} {state}", alike.len())), ", ")
}

/// Says which of these jobs are for `resume`, if any are.
pub fn resume_hints<'a>(jobs: impl IntoIterator<Item = &'a Record>) -> Vec<String> {
    let resumable = jobs.into_iter().filter(|job| job.is_resumable()).cloned();
    let (here, elsewhere): (Vec<_>, Vec<_>) = resumable.partition(|job| job.check_can_run_here().is_ok());
    let mut hints = Vec::new();
    if !here.is_empty() {
        hints.push(format!("jobs that `gpulock resume` would queue again: {}", count_by_state(&here)));
    }
    if !elsewhere.is_empty() {
        let counts = count_by_state(&elsewhere);
        hints.push(format!("jobs that cannot be resumed from here: {counts}; `gpulock resume` says why"));
    }
    hints
}

/// All that the records have, but the variables.
pub fn details(jobs: &[Record], figures_of: FiguresOf, zone: &TimeZone) -> String {
    text::join(jobs.iter().map(|job| details_of(job, &figures_of(job).unwrap_or_default(), zone)), "\n")
}

fn details_of(Record { spec, progress, .. }: &Record, used: &[MeasuredUse], zone: &TimeZone) -> String {
    let time = |time: Timestamp| zone.to_datetime(time).strftime("%Y-%m-%d %H:%M:%S").to_string();
    let options: Vec<_> = spec.options.iter().filter(|it| !it.to_text().starts_with("--after")).cloned().collect();
    let fields = [
        ("id", Some(spec.id.to_string())),
        ("state", Some(progress.state.to_string())),
        ("reason", progress.reason.clone()),
        ("exit status", progress.exit_status.map(exit::describe)),
        ("command", Some(commands::as_shell_line(&spec.command))),
        ("options", Some(commands::as_shell_line(&options))),
        ("after", Some(text::join(&spec.after, " "))),
        ("after any", Some(text::join(&spec.after_any, " "))),
        ("note", spec.note.clone()),
        ("folder", Some(spec.folder.to_text())),
        ("umask", Some(format!("{:04o}", spec.umask))),
        ("log", Some(spec.log.to_text())),
        ("part of", spec.parent.map(|id| format!("job {id}")).or(spec.scheduler_job.clone())),
        ("container", spec.container.clone()),
        ("GPUs", progress.gpus.clone()),
        ("tries", Some(progress.tries.to_string())),
        ("retries left", Some(progress.retries_left.to_string())),
        ("submitted", Some(time(spec.submitted))),
        ("started", progress.started.map(time)),
        ("ended", progress.ended.map(time)),
    ];
    // The figures are in the order of the GPUs' ids.
    let ids = progress.gpus.as_deref().unwrap_or_default().split(',').chain(std::iter::repeat("?"));
    let used = used.iter().zip(ids).map(|(gpu, id)| ("use", Some(format!("GPU {id}: {}", figures::describe(gpu)))));
    let fields = fields.into_iter().chain(used);
    let known = fields.filter_map(|(name, value)| Some((name, value.filter(|value| !value.is_empty())?)));
    known.map(|(name, value)| format!("{name:14}{}\n", text::escape(&value))).collect()
}
