//! `gpulock doctor`: a line for each thing that can go wrong, with its remedy.

mod gpus;
mod host;
mod self_test;
mod test_job;

use anyhow::{Result, ensure};

use crate::config::{Config, Flags};
use crate::gpu::{Detail, Inventory};
use crate::sys::systemd::Logind;
use crate::{exit, text};

/// Lines after the first are the remedy.
enum Finding {
    Ok(String),
    /// gpulock works, but not as well as it could.
    Warn(String),
    Fail(String),
    /// It was not tried.
    Skip(String),
}

impl From<Result<Finding>> for Finding {
    fn from(result: Result<Finding>) -> Finding {
        result.unwrap_or_else(|error| Finding::Fail(format!("{error:#}")))
    }
}

/// Prints each finding as it is made, so that a step that hangs can be told.
#[derive(Default)]
struct Findings {
    has_failure: bool,
}

impl Findings {
    fn add(&mut self, topic: &str, finding: impl Into<Finding>) -> Result<()> {
        let finding = finding.into();
        self.has_failure |= matches!(finding, Finding::Fail(_));
        let (verdict, words) = match finding {
            Finding::Ok(words) => ("ok", words),
            Finding::Warn(words) => ("warn", words),
            Finding::Fail(words) => ("FAIL", words),
            Finding::Skip(words) => ("skip", words),
        };
        let words = text::join(words.lines().map(text::escape), &format!("\n{:19}", ""));
        text::print(&format!("{verdict:<4}  {topic:<11}  {words}\n")).map(drop)
    }

    fn status(&self) -> u8 {
        if self.has_failure { exit::UNHEALTHY } else { exit::OK }
    }
}

pub fn doctor(flags: Flags, test: bool) -> Result<u8> {
    if test && let Some(status) = test_job::run_if_asked()? {
        return Ok(status);
    }
    let mut report = Findings::default();
    let config = match Config::load(flags) {
        Ok(config) => config,
        Err(error) => return report.add("settings", Err(error)).map(|()| report.status()),
    };
    if test {
        ensure!(
            !config.source.is_simulated(),
            "a simulated pool has no card to test\nLeave out --simulate and GPULOCK_SIMULATE."
        );
        report.add("versions", self_test::versions())?;
    }
    let inventory = examine(&config, &mut report)?;
    if test && !report.has_failure {
        self_test::run(&config, &inventory, &mut report)?;
    } else if test {
        report.add("test", Finding::Skip("no GPU was tried; fix what failed above first".to_owned()))?;
    }
    Ok(report.status())
}

fn examine(config: &Config, report: &mut Findings) -> Result<Inventory> {
    let mut driver = config.driver();
    let surveyed = driver.inventory(&mut || Ok(())).and_then(|mut inventory| {
        inventory.exclude(&config.exclude);
        Ok((driver.read(&inventory.uuids(), Detail::Full, &mut || Ok(()))?, inventory))
    });
    let inventory = match surveyed {
        Ok((reading, mut inventory)) => {
            for (uuid, usage) in inventory.uuids().iter().zip(&reading.usage) {
                usage.as_ref().err().into_iter().for_each(|why| inventory.mark_faulty(uuid, why.clone()));
            }
            let answering = inventory.gpus.iter().filter(|gpu| gpu.uuid.is_some());
            let usage: Vec<_> = answering.zip(reading.usage).filter_map(|(gpu, on)| Some((gpu, on.ok()?))).collect();
            report.add("driver", gpus::cards(config, &inventory))?;
            report.add("mask", gpus::visible(&inventory, &usage))?;
            report.add("mode", gpus::compute_mode(&inventory))?;
            report.add("persistence", gpus::persistence(&usage))?;
            report.add("memory", gpus::memory(config, &usage))?;
            report.add("processes", gpus::processes(&usage))?;
            inventory
        }
        Err(error) => report.add("driver", Err(error)).map(|()| Inventory::default())?,
    };
    report.add("settings", host::settings(config, &inventory))?;
    report.add("rules", Finding::Ok(config.rules.describe()))?;
    report.add("folder", host::folder(config, &inventory))?;
    report.add("history", host::history(config))?;
    report.add("outcomes", host::outcomes())?;
    report.add("container", host::container(config))?;
    report.add("init", host::init())?;
    report.add("proc", host::hidden_processes())?;
    let logind = Logind::read();
    report.add("logout", host::logout(&logind))?;
    report.add("ipc", host::shared_memory(&logind))?;
    report.add("slurm", host::slurm())?;
    Ok(inventory)
}
