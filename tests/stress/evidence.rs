//! What really happened to a submitted job, and whether its record agrees.
//!
//! Each job has one file. Its command and the test add lines that start with `@`. It is also the job's log, so
//! gpulock's messages are in order with those lines.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

const KILLED: u8 = 137;
const TERMINATED: u8 = 143;
const UNKNOWN: u8 = 125;

/// A job in `jobs --json`.
#[derive(Debug, Deserialize)]
pub struct Record {
    pub id: String,
    pub state: String,
    pub command: Vec<String>,
    pub tries: usize,
    pub exit_status: Option<u8>,
    pub started: Option<jiff::Timestamp>,
}

impl Record {
    /// Whether it is the record of the job with this number.
    pub fn is_of(&self, number: usize) -> bool {
        self.command.windows(2).any(|words| words[0] == "testify" && words[1] == format!("jobs/{number}"))
    }
}

/// The options that say how often a job may start.
pub struct Allowance {
    pub retries: usize,
    pub is_preemptible: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    Started,
    /// The command did all its work, and exited with this status.
    Finished(u8),
    /// The command exited early with this status, because of SIGTERM.
    Stopped(u8),
    /// The command found another copy of itself running.
    RanTwice,
    /// The supervisor said that the job queues again after a preemption.
    Preempted,
    /// The test signalled one of the job's processes.
    Hit,
    CancelAsked,
    /// `cancel` returned 0.
    Cancelled,
    RerunAsked,
    /// `rerun` said that the job still waits or runs.
    RerunRefused,
    /// `rerun` returned 0.
    RerunAccepted,
    /// `wait` returned 0.
    WaitSucceeded,
}

impl Event {
    fn parse(line: &str) -> Option<Event> {
        let Some(note) = line.strip_prefix('@') else {
            let refusal = line.ends_with("still waits or runs").then_some(Event::RerunRefused);
            return line.ends_with("it queues again").then_some(Event::Preempted).or(refusal);
        };
        let (word, status) = note.split_once(' ').unwrap_or((note, ""));
        Some(match word {
            "started" => Event::Started,
            "finished" => Event::Finished(status.parse().unwrap()),
            "stopped" => Event::Stopped(status.parse().unwrap()),
            "ran-twice" => Event::RanTwice,
            "hit" => Event::Hit,
            "cancel-asked" => Event::CancelAsked,
            "cancelled" => Event::Cancelled,
            "rerun-asked" => Event::RerunAsked,
            "rerun-accepted" => Event::RerunAccepted,
            "wait-succeeded" => Event::WaitSucceeded,
            _ => panic!("unknown evidence: {line}"),
        })
    }

    fn is_from_command(&self) -> bool {
        matches!(self, Event::Started | Event::Finished(_) | Event::Stopped(_))
    }
}

/// Adds a line to a job's file. It starts with a line break, in case a killed process has left half a message.
pub fn note(file: &Path, word: &str) {
    File::options().append(true).open(file).unwrap().write_all(format!("\n@{word}\n").as_bytes()).unwrap();
}

pub struct Evidence {
    pub text: String,
    events: Vec<Event>,
}

impl Evidence {
    pub fn read(file: &Path) -> Evidence {
        let text = fs::read_to_string(file).unwrap().replace("\n\n", "\n");
        Evidence { events: text.lines().filter_map(Event::parse).collect(), text }
    }

    pub fn count(&self, event: Event) -> usize {
        self.events.iter().filter(|it| **it == event).count()
    }

    fn has(&self, event: Event) -> bool {
        self.events.contains(&event)
    }

    /// How often the command had done all its work, but counted as preempted and ran again.
    pub fn finished_but_preempted(&self) -> usize {
        let events: Vec<_> = self.events.iter().filter(|it| it.is_from_command() || **it == Event::Preempted).collect();
        events.windows(3).filter(|it| matches!(it, [Event::Finished(_), Event::Preempted, Event::Started])).count()
    }

    /// Fails if the record, or the status of `wait`, is not true. Nothing of the job may be left to run or resume.
    pub fn check(&self, allowance: &Allowance, record: &Record, wait_status: u8) -> Result<()> {
        ensure!(!self.has(Event::RanTwice), "it ran twice at once");
        self.check_order()?;
        self.check_tries(allowance, record.tries)?;
        let expected = self.check_state(allowance, record)?;
        ensure!(wait_status == expected, "`wait` exited with {wait_status}, not {expected}");
        Ok(())
    }

    fn check_order(&self) -> Result<()> {
        let mut is_cancelled = false;
        let mut was_cancelled_before_rerun = false;
        let mut has_succeeded = false;
        for event in &self.events {
            match event {
                Event::Cancelled => is_cancelled = true,
                Event::RerunAsked => was_cancelled_before_rerun = std::mem::take(&mut is_cancelled),
                Event::RerunRefused => is_cancelled = was_cancelled_before_rerun,
                Event::Started => ensure!(!is_cancelled, "it started after `cancel` had returned 0"),
                Event::Finished(0) => has_succeeded = true,
                Event::WaitSucceeded => ensure!(has_succeeded, "`wait` returned 0 before it had succeeded"),
                _ => {}
            }
        }
        Ok(())
    }

    fn check_tries(&self, allowance: &Allowance, tries: usize) -> Result<()> {
        let starts = self.count(Event::Started);
        ensure!(tries >= starts, "only {tries} of its {starts} starts are recorded");
        let upsets = self.count(Event::Hit) + self.count(Event::Preempted);
        // A try can be ended before its command has noted anything.
        ensure!(tries - starts <= upsets + self.count(Event::CancelAsked), "{tries} tries, but only {starts} starts");

        let runs = 1 + self.count(Event::RerunAsked) - self.count(Event::RerunRefused);
        let most = runs * (1 + allowance.retries) + if allowance.is_preemptible { upsets } else { 0 };
        ensure!(tries <= most, "it had {tries} tries, and at most {most} are allowed");
        let successes = self.count(Event::Finished(0));
        ensure!(successes <= runs + upsets, "it ran again after a success, with no cause");
        // A kill may end the line of `--on-end`, but nothing may repeat it or make it lie.
        let told = self.text.lines().filter(|line| *line == "told of ok").count();
        ensure!(told <= successes.min(runs), "its success was announced {told} times");
        Ok(())
    }

    /// Returns the status that `wait` must exit with.
    fn check_state(&self, allowance: &Allowance, record: &Record) -> Result<u8> {
        let last = self.events.iter().copied().rfind(Event::is_from_command);
        let failure = record.exit_status.filter(|status| *status != 0);
        // A signal that was meant for a waiter can reach it just as it becomes the command.
        let was_killed = matches!(failure, Some(KILLED | TERMINATED)) && self.has(Event::Hit);
        let is_true_failure = failure.is_some_and(|status| last == Some(Event::Finished(status)));
        match record.state.as_str() {
            "ok" => {
                ensure!(last == Some(Event::Finished(0)), "its last try did not succeed");
                ensure!(record.exit_status == Some(0), "its status is not 0");
                ensure!(record.tries > self.count(Event::RerunAccepted) || self.was_upset(), "a rerun was lost");
                Ok(0)
            }
            "failed" => {
                ensure!(is_true_failure || was_killed, "its last try did not fail with that status");
                ensure!(record.tries > allowance.retries || self.has(Event::CancelAsked), "it has a retry left");
                Ok(failure.unwrap())
            }
            "cancelled" => {
                ensure!(self.has(Event::CancelAsked), "nobody cancelled it");
                Ok(failure.unwrap_or(TERMINATED))
            }
            "interrupted" => {
                ensure!(self.has(Event::Hit), "nothing interrupted it");
                ensure!(record.tries > 0, "it was never let start");
                ensure!(!allowance.is_preemptible && record.tries > allowance.retries, "`resume` has left it out");
                Ok(failure.unwrap_or(UNKNOWN))
            }
            "skipped" => {
                ensure!(record.tries == 0, "it had started");
                Ok(UNKNOWN)
            }
            state => bail!("it is {state}"),
        }
    }

    /// Whether the job may have been paused or cancelled before a start. A rerun then adds no try.
    fn was_upset(&self) -> bool {
        self.has(Event::Hit) || self.has(Event::CancelAsked)
    }
}
