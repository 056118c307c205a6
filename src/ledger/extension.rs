//! Extending a time limit. The new end goes into the job's marks.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::lifeline::Probe;
use super::marks::MarksFile;
use super::{Holder, Id, Ledger, Reservation, TimeLimit, compat, lifeline, names, orders};

/// The right to extend one job.
///
/// It is held from reading the old limit until the new limit shows, so that two extensions add up.
pub struct Extension<'a> {
    ledger: &'a Ledger,
    /// The writing end of the keeper's lifeline.
    keeper: File,
    marks: Option<MarksFile>,
    /// The name of `lifeline`.
    name: String,
    /// Shows other `extend` commands that this one is at work. None if the folder has no room for it.
    lifeline: Option<File>,
}

impl Ledger {
    /// Takes the right to extend this holder. Waits until the deadline for any other extension to finish.
    pub fn begin_extension(&self, holder: &Holder, deadline: Instant) -> Result<Extension<'_>> {
        let id = holder.id;
        loop {
            let keeper = self.keeper_of(holder)?.with_context(|| {
                format!("job {id} has lost its keeper, and with it its limit\nThere is nothing to extend.")
            })?;
            // We look for rivals after publishing our lifeline, so of two rivals at least one sees the other.
            let tag = Id::new()?;
            let name = names::extension(id, tag);
            let lifeline = self.held.publish_lifeline(&name, lifeline::MODE).ok();
            let extension = Extension { ledger: self, keeper, marks: self.marks_file(holder), lifeline, name };
            if !self.is_being_extended(holder, Some(&extension.name))? {
                compat::wait_for_extend_of_0_2(&extension.keeper)?;
                return Ok(extension);
            }
            drop(extension);
            ensure!(Instant::now() < deadline, "another extension of job {id} has not finished\nTry again.");
            std::thread::sleep(tag.jitter() * 10);
        }
    }

    /// Whether the job's owner or root has an extension of this job at work, other than the one named `except`.
    pub fn is_being_extended(&self, holder: &Holder, except: Option<&String>) -> Result<bool> {
        for name in self.held.names()?.iter().filter(|name| names::is_extension(name, holder.id)) {
            if let Probe::Alive(_, metadata) = self.held.probe(name)?
                && Some(name) != except
                && [0, holder.owner].contains(&metadata.uid())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The reservation's time limit. It comes from the marks if they have one, and otherwise from the label.
    pub fn time_limit(&self, reservation: &Reservation) -> Option<TimeLimit> {
        let marked = self
            .marks(&reservation.holder)
            .and_then(|marks| Some(TimeLimit { since: marks.since?, until: marks.until? }));
        marked.or_else(|| reservation.label.as_ref()?.time_limit())
    }
}

impl Extension<'_> {
    /// Writes the new end to the marks, as uptime. Returns whether the keeper is sure to see it before the old end.
    pub fn record(&self, old: TimeLimit, until: Duration) -> bool {
        let is_recorded = |marks: &MarksFile| marks.set_times(None, Some(until)).is_ok() && !marks.is_removed();
        self.marks.as_ref().is_some_and(is_recorded) && crate::sys::uptime() < old.until
    }

    /// Sends the new end to the keeper. Repeat this until the keeper answers, because anyone's `touch` can erase it.
    pub fn send(&self, until: Duration) -> Result<()> {
        compat::send_end(&self.keeper, until)?;
        orders::ring(&self.keeper);
        Ok(())
    }
}

impl Drop for Extension<'_> {
    fn drop(&mut self) {
        if self.lifeline.is_some() {
            self.ledger.held.remove(&self.name);
        }
    }
}
