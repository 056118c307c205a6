//! Moving a time limit. The new end goes into the job's marks.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::lifeline::Probe;
use super::marks::MarksFile;
use super::{Holder, Id, Ledger, Reservation, TimeLimit, compat, lifeline, names, orders};

/// The right to extend one job. It is held from reading the old limit to seeing the new one, so that two add up.
pub struct Extension<'a> {
    ledger: &'a Ledger,
    keeper: File,
    marks: Option<MarksFile>,
    name: String,
    /// None if the folder has no room for it.
    lifeline: Option<File>,
}

impl Ledger {
    /// Waits for any other extension of this holder to finish.
    pub fn begin_extension(&self, holder: &Holder, deadline: Instant) -> Result<Extension<'_>> {
        let id = holder.id;
        loop {
            let keeper = self.keeper_of(holder)?.with_context(|| {
                format!("job {id} has lost its keeper, and with it its limit\nThere is nothing to extend.")
            })?;
            // Publish, then look: of two rivals, at least one sees the other.
            let tag = Id::new()?;
            let name = names::extension(id, tag);
            let lifeline = self.held.publish_lifeline(&name, lifeline::MODE).ok();
            let extension = Extension { ledger: self, keeper, marks: self.marks_file(holder), lifeline, name };
            if !extension.has_a_rival(holder)? {
                return compat::wait_for_extend_of_0_2(&extension.keeper).map(|()| extension);
            }
            drop(extension);
            ensure!(Instant::now() < deadline, "another extension of job {id} has not finished\nTry again.");
            std::thread::sleep(tag.jitter() * 10);
        }
    }

    pub fn time_limit(&self, reservation: &Reservation) -> Option<TimeLimit> {
        let marked =
            self.marks(&reservation.holder).and_then(|it| Some(TimeLimit { since: it.since?, until: it.until? }));
        marked.or_else(|| reservation.label.as_ref()?.time_limit())
    }
}

impl Extension<'_> {
    fn has_a_rival(&self, holder: &Holder) -> Result<bool> {
        for name in self.ledger.held.names()?.iter().filter(|name| names::is_extension(name, holder.id)) {
            if let Probe::Alive(_, metadata) = self.ledger.held.probe(name)?
                && *name != self.name
                && [0, holder.owner].contains(&metadata.uid())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Records the new end, as uptime. Returns true if the keeper is sure to find it before the old one.
    pub fn record(&self, old: TimeLimit, until: Duration) -> bool {
        let is_recorded = |marks: &MarksFile| marks.set_times(None, Some(until)).is_ok() && !marks.is_removed();
        self.marks.as_ref().is_some_and(is_recorded) && crate::sys::uptime() < old.until
    }

    /// Sends it to the keeper. It is safe to repeat, and must be, as anyone's `touch` can wipe it out.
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
