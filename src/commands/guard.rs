//! `gpulock guard`: one pass over the reserved GPUs. It reports intruders and warns their users. It ends them only
//! with `--kill-after`.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::config::Config;
use crate::gpu::Driver;
use crate::guard::{self, Intruder, Sightings};
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs, terminal};
use crate::{text, units};

pub fn guard(config: &Config, kill_after: Option<Duration>) -> Result<()> {
    ensure!(
        sys::uid() == 0,
        "guard needs root\nRun `sudo gpulock guard`; `gpulock status` shows anyone who is on a reserved GPU."
    );
    let sightings = Sightings::open(&config.lock_folder().path())?;
    let mut driver = config.driver();
    let due = report_and_warn(&guard::intruders(config, &mut driver)?, sightings, kill_after)?;

    let terminated = signal_intruders(config, &mut driver, &due, Signal::SIGTERM)?;
    let deadline = Some(Instant::now() + config.rules.grace);
    let survives = |process: &ProcessId| process.open().is_some_and(|process| !process.ends_by(deadline));
    let survivors: Vec<_> = terminated.into_iter().filter(survives).collect();
    signal_intruders(config, &mut driver, &survivors, Signal::SIGKILL)?;
    Ok(())
}

/// Prints a line for each intruder, and warns its user once. Returns the processes that are due to be ended.
fn report_and_warn(
    intruders: &[Intruder],
    mut sightings: Sightings,
    kill_after: Option<Duration>,
) -> Result<Vec<ProcessId>> {
    let mut report = String::new();
    let mut due = Vec::new();
    for intruder in intruders {
        let mut doubt = intruder.doubt;
        let mut remark = String::new();
        if let Some((process, user)) = intruder.stranger {
            let sighting = sightings.note(process);
            if doubt.is_none() && sighting.was_in_doubt {
                doubt = Some("there was doubt about it before");
            }
            sighting.was_in_doubt = doubt.is_some();
            let grace = kill_after.filter(|_| doubt.is_none());
            let left = grace.map(|grace| (sighting.first_seen + grace).saturating_sub(sys::uptime()));
            if left == Some(Duration::ZERO) {
                due.push(process);
            } else {
                if let Some(left) = left {
                    remark += &format!("; it will be ended in {}", units::show_duration(left));
                }
                if !sighting.was_told {
                    sighting.was_told = terminal::tell(user, process.pid, &warning(intruder, left));
                }
            }
        }
        if let Some(doubt) = doubt {
            remark += &format!("; only reported, as {doubt}");
        }
        report += &format!("{}{remark}\n", describe(intruder));
    }
    sightings.save()?;
    text::print(&report)?;
    Ok(due)
}

/// Looks again, and signals the processes in `due` that are still intruders. Returns the processes that it signalled.
///
/// Each of them was alive before the driver is asked again here. So a pid that the driver gives cannot be that of an
/// earlier process.
fn signal_intruders(config: &Config, driver: &mut Driver, due: &[ProcessId], signal: Signal) -> Result<Vec<ProcessId>> {
    let mut report = String::new();
    let mut sent = Vec::new();
    let intruders = if due.is_empty() { Vec::new() } else { guard::intruders(config, driver)? };
    for intruder in &intruders {
        let Some(id) = intruder.may_be_ended().filter(|id| due.contains(id) && !sent.contains(id)) else { continue };
        let Some(process) = id.open() else { continue };
        let line = format!("{}; sent {signal}", describe(intruder));
        process.signal_and_continue(signal);
        if let Some((_, user)) = intruder.stranger {
            terminal::tell(user, id.pid, &format!("gpulock: {line}"));
        }
        report += &(line + "\n");
        sent.push(id);
    }
    text::print(&report)?;
    Ok(sent)
}

fn describe(intruder: &Intruder) -> String {
    let Intruder { pid, gpu, holders, .. } = intruder;
    format!("GPU {gpu} is reserved by {}, but in use by {}", text::escape(holders), procfs::describe(*pid))
}

fn warning(intruder: &Intruder, left: Option<Duration>) -> String {
    let threat = left.map(|left| format!(" It will be ended in {}.", units::show_duration(left))).unwrap_or_default();
    format!("gpulock: {}. Please stop that process, and start it with `gpulock run`.{threat}", describe(intruder))
}
