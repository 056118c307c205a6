//! `gpulock doctor`: a line for each thing that can go wrong, with its remedy.

mod gpus;
mod host;
mod self_test;
mod test_job;

use anyhow::{Result, ensure};

use crate::config::{Config, Flags};
use crate::gpu::{Detail, Driver, Inventory, Reading};
use crate::sys::systemd::Logind;
use crate::{exit, text};

/// The result of one check. In its text, the lines after the first are the remedy.
enum Finding {
    Ok(String),
    /// gpulock works, but not as well as it could.
    Warn(String),
    Fail(String),
    /// The check was not tried.
    Skip(String),
}

impl From<Result<Finding>> for Finding {
    fn from(result: Result<Finding>) -> Finding {
        result.unwrap_or_else(|error| Finding::Fail(format!("{error:#}")))
    }
}

/// Prints each finding as it is made, so that the user can see which step hangs.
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
        text::print(&format!("{verdict:<4}  {topic:<11}  {words}\n"))?;
        Ok(())
    }

    fn status(&self) -> u8 {
        if self.has_failure { exit::UNHEALTHY } else { exit::OK }
    }
}

pub fn doctor(flags: Flags, test: bool) -> Result<u8> {
    if test && let Some(status) = test_job::run_if_asked()? {
        return Ok(status);
    }
    let mut findings = Findings::default();
    let config = match Config::load(flags) {
        Ok(config) => config,
        Err(error) => {
            findings.add("settings", Err(error))?;
            return Ok(findings.status());
        }
    };
    if test {
        ensure!(
            !config.source.is_simulated(),
            "a simulated pool has no card to test\nLeave out --simulate and GPULOCK_SIMULATE."
        );
        findings.add("versions", self_test::versions())?;
    }
    let inventory = examine(&config, &mut findings)?;
    if test && !findings.has_failure {
        self_test::run(&config, &inventory, &mut findings)?;
    } else if test {
        findings.add("test", Finding::Skip("no GPU was tried; fix what failed above first".to_owned()))?;
    }
    Ok(findings.status())
}

/// Makes every check but `--test`. Returns the GPUs that it found.
fn examine(config: &Config, findings: &mut Findings) -> Result<Inventory> {
    let mut driver = config.driver();
    let inventory = match ask_driver(config, &mut driver) {
        Ok((inventory, reading)) => {
            let inventory = examine_gpus(config, inventory, reading, findings)?;
            findings.add("use", gpus::measuring(config, &inventory, &mut driver))?;
            inventory
        }
        Err(error) => {
            findings.add("driver", Err(error))?;
            Inventory::default()
        }
    };
    examine_host(config, &inventory, findings)?;
    Ok(inventory)
}

fn ask_driver(config: &Config, driver: &mut Driver) -> Result<(Inventory, Reading)> {
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    inventory.exclude(&config.exclude);
    let reading = driver.read(&inventory.uuids(), Detail::Full, &mut || Ok(()))?;
    Ok((inventory, reading))
}

/// Returns the inventory, in which the GPUs that could not be read are now marked as faulty.
fn examine_gpus(
    config: &Config,
    mut inventory: Inventory,
    reading: Reading,
    findings: &mut Findings,
) -> Result<Inventory> {
    for (uuid, usage) in inventory.uuids().iter().zip(&reading.usage) {
        if let Err(why) = usage {
            inventory.mark_faulty(uuid, why.clone());
        }
    }
    let answering = inventory.gpus.iter().filter(|gpu| gpu.uuid.is_some());
    let usage: Vec<_> = answering.zip(reading.usage).filter_map(|(gpu, usage)| Some((gpu, usage.ok()?))).collect();
    findings.add("driver", gpus::cards(config, &inventory))?;
    findings.add("mask", gpus::visible(&inventory, &usage))?;
    findings.add("mode", gpus::compute_mode(&inventory))?;
    findings.add("persistence", gpus::persistence(&usage))?;
    findings.add("memory", gpus::memory(config, &usage))?;
    findings.add("processes", gpus::processes(&usage))?;
    Ok(inventory)
}

fn examine_host(config: &Config, inventory: &Inventory, findings: &mut Findings) -> Result<()> {
    findings.add("settings", host::settings(config, inventory))?;
    findings.add("rules", host::rules(config))?;
    findings.add("folder", host::folder(config, inventory))?;
    findings.add("history", host::history(config))?;
    findings.add("bookings", host::bookings(config))?;
    findings.add("outcomes", host::outcomes())?;
    findings.add("container", host::container(config))?;
    findings.add("init", host::init())?;
    findings.add("proc", host::hidden_processes())?;
    let logind = Logind::read();
    findings.add("logout", host::logout(&logind))?;
    findings.add("ipc", host::shared_memory(&logind))?;
    findings.add("slurm", host::slurm())
}
