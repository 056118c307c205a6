//! The same faults, for a sweep that is deep enough to be parked, and for chains of jobs that follow each other.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Call, JOBS_PER_ROUND, Round, assert_true_states};
use crate::evidence::Record;
use crate::{descendants, faults};

const COVERED: [&str; 10] = [
    "fault: kill backlog",
    "fault: kill gpulock",
    "fault: kill one",
    "fault: power cut",
    "fault: shutdown",
    "parked at a fault",
    "state: ok",
    "state: skipped",
    "state: cancelled",
    "resumed",
];

/// Starts the job's command. It first notes if the job before it, whose file is `$1`, has not succeeded.
const CHECK_SUCCESS: &str = r#"grep -q '^@finished 0' "$1" || echo 'it started too early'; shift; exec "$@""#;

#[derive(Clone, Copy)]
pub struct Link {
    before: usize,
    needs_success: bool,
}

#[test]
fn chains_and_a_deep_sweep_lose_no_job_and_start_none_early() {
    assert_true_states(&[None], &COVERED, |round| round.run_pipelines());
}

impl Round<'_> {
    fn run_pipelines(&mut self) {
        fs::write(self.host.path("check-success"), CHECK_SUCCESS).unwrap();
        self.host.set_busy(true);
        for number in 0..JOBS_PER_ROUND {
            let is_link = self.rng.u8(..4) == 0;
            if is_link {
                self.submit_link()
            } else {
                self.submit_as(self.users[0], "", false, "")
            }
            // A job that is submitted during a fault may never print its id.
            let (last, deadline) = (number as usize, Instant::now() + Duration::from_millis(200));
            while self.id_of(last).is_none() && Instant::now() < deadline {
                self.go_on_for(1);
            }
            match self.rng.u8(..100) {
                0..4 => self.call(Call::Cancel, 60),
                4..6 => self.call(Call::Wait, 60),
                6..9 if number > 150 => self.cause_any_fault(),
                _ => {}
            }
        }
        self.host.set_busy(false);
        for _ in 0..12 {
            let pause = self.rng.u64(200..1500);
            self.go_on_for(pause);
            self.call(Call::Cancel, 200);
            self.cause_any_fault();
        }
    }

    /// Submits a job that follows one of the newest, which often follows another.
    fn submit_link(&mut self) {
        let newest = self.jobs.len().saturating_sub(8)..self.jobs.len();
        let link = newest.clone().rfind(|number| self.jobs[*number].follows.is_some()).filter(|_| self.rng.u8(..4) > 0);
        let before = link.or(self.rng.choice(newest));
        let Some((before, id)) = before.and_then(|number| Some((number, self.id_of(number)?))) else {
            return self.submit_as(self.users[0], "", false, "");
        };
        let needs_success = self.rng.u8(..3) > 0;
        let amount = ["", "", "-g 0", "-g 2"][self.rng.usize(..4)];
        let (option, wrapper) = if needs_success {
            ("after", format!("sh check-success jobs/{before}"))
        } else {
            ("after-any", String::new())
        };
        self.submit_as(self.users[0], &format!("{amount} --{option} {id}"), false, &wrapper);
        self.jobs.last_mut().unwrap().follows = Some(Link { before, needs_success });
    }

    fn go_on_for(&mut self, millis: u64) {
        let deadline = Instant::now() + Duration::from_millis(millis);
        self.reap_until(|| Instant::now() >= deadline);
    }

    fn cause_any_fault(&mut self) {
        let status = self.gpulock("status --json", self.users[0]).stdout(Stdio::piped()).output().unwrap();
        let status: serde_json::Value = serde_json::from_slice(&status.stdout).unwrap();
        let parked = status["queue"].as_array().unwrap().iter().filter(|waiter| waiter["pid"].is_null()).count();
        self.count("parked at a fault", parked);
        // Each kind comes in turn, so that a short run has them all.
        self.count("faults", 1);
        let choice = self.counts["faults"] % 7 + 1;
        if choice == 1 || choice == 7 {
            let backlogs = descendants().into_iter().filter(|(pid, _)| faults::is_backlog(*pid));
            let killed =
                backlogs.filter(|(pid, _)| nix::sys::signal::kill(*pid, nix::sys::signal::SIGKILL).is_ok()).count();
            self.count("fault: kill backlog", killed);
        } else {
            self.cause_fault(choice as u8);
        }
        self.resume();
    }

    /// Fails if a job has started, or has been skipped, against what the job before it has done.
    pub(super) fn check_link(&self, number: usize, records: &[Record]) -> Result<()> {
        let record_of = |number: usize| records.iter().find(|record| record.is_of(number));
        let Some(own) = record_of(number) else { return Ok(()) };
        let Some(Link { before, needs_success }) = self.jobs[number].follows else {
            ensure!(own.state != "skipped", "it is skipped, and follows no job");
            return Ok(());
        };
        let other = record_of(before).context("the job before it has no record")?;
        let must_be_skipped = needs_success && other.state != "ok";
        ensure!(!fs::read_to_string(self.file_of(number))?.contains("too early"), "it started too early");
        ensure!(own.state == "cancelled" || (own.state == "skipped") == must_be_skipped, "it follows {other:?}");
        if let Some(started) = own.started {
            ensure!(
                !must_be_skipped && other.started.is_none_or(|other| other < started),
                "it started before {other:?}"
            );
        }
        Ok(())
    }
}
