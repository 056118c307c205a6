//! `gpulock guard`: one pass over the reserved GPUs. It reports, tells, and ends only when asked to.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use crate::config::Config;
use crate::gpu::Driver;
use crate::guard::{self, Intruder, Sightings};
use crate::keeper::GRACE;
use crate::sys::process::ProcessId;
use crate::sys::{self, procfs, terminal};
use crate::{text, units};

pub fn guard(config: &Config, kill_after: Option<Duration>) -> Result<()> {
    ensure!(
        sys::uid() == 0,
        "guard needs root\nRun `sudo gpulock guard`; `gpulock status` shows anyone who is on a reserved GPU."
    );
    let mut sightings = Sightings::open(&config.lock_folder().path())?;
    let mut driver = config.driver();
    let (mut report, mut due) = (String::new(), Vec::new());
    for intruder in guard::intruders(config, &mut driver)? {
        let (mut doubt, mut remark) = (intruder.doubt, String::new());
        if let Some((process, user)) = intruder.stranger {
            let sighting = sightings.note(process);
            doubt = doubt.or(sighting.was_in_doubt.then_some("there was doubt about it before"));
            sighting.was_in_doubt = doubt.is_some();
            let grace = kill_after.filter(|_| doubt.is_none());
            let left = grace.map(|grace| (sighting.first_seen + grace).saturating_sub(sys::uptime()));
            if left == Some(Duration::ZERO) {
                due.push(process);
            } else {
                remark.extend(left.map(|left| format!("; it will be ended in {}", units::show_duration(left))));
                sighting.was_told = sighting.was_told || terminal::tell(user, process.pid, &warning(&intruder, left));
            }
        }
        remark.extend(doubt.map(|doubt| format!("; only reported, as {doubt}")));
        report += &format!("{}{remark}\n", describe(&intruder));
    }
    sightings.save()?;
    text::print(&report)?;

    let told = signal(config, &mut driver, &due, Signal::SIGTERM)?;
    let deadline = Some(Instant::now() + GRACE);
    let lasts = |process: &ProcessId| process.open().is_some_and(|process| !process.ends_by(deadline));
    signal(config, &mut driver, &told.into_iter().filter(lasts).collect::<Vec<_>>(), Signal::SIGKILL).map(drop)
}

/// Signals those that a new look still finds to be intruders, and returns them.
///
/// Each lived before the driver was asked again, so the pid that the driver gives is not that of an earlier process.
fn signal(config: &Config, driver: &mut Driver, due: &[ProcessId], signal: Signal) -> Result<Vec<ProcessId>> {
    let (mut report, mut sent) = (String::new(), Vec::new());
    let intruders = if due.is_empty() { Vec::new() } else { guard::intruders(config, driver)? };
    for intruder in &intruders {
        let Some(id) = intruder.may_be_ended().filter(|id| due.contains(id) && !sent.contains(id)) else { continue };
        let Some(process) = id.open() else { continue };
        let line = format!("{}; sent {signal}", describe(intruder));
        process.signal(signal);
        // A stopped process would not act on the SIGTERM.
        process.signal(Signal::SIGCONT);
        if let Some((_, user)) = intruder.stranger {
            terminal::tell(user, id.pid, &format!("gpulock: {line}"));
        }
        report += &(line + "\n");
        sent.push(id);
    }
    text::print(&report).map(|_| sent)
}

fn describe(intruder: &Intruder) -> String {
    let Intruder { pid, gpu, holders, .. } = intruder;
    format!("GPU {gpu} is reserved by {}, but in use by {}", text::escape(holders), procfs::describe(*pid))
}

fn warning(intruder: &Intruder, left: Option<Duration>) -> String {
    let threat = left.map(|left| format!(" It will be ended in {}.", units::show_duration(left))).unwrap_or_default();
    format!("gpulock: {}. Please stop that process, and start it with `gpulock run`.{threat}", describe(intruder))
}
