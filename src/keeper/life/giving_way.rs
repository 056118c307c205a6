//! What a keeper does in every state about its job's use of the GPUs: it measures that, and gives way to a waiter.

use super::Keeper;
use crate::job::{self, ProcessTable};
use crate::keeper::ending;
use crate::keeper::meter::Meter;
use crate::keeper::preemption::PreemptionWatch;
use crate::keeper::reclaim::Reclaim;
use crate::ledger::Cause;

impl Keeper<'_> {
    /// Asks the driver if that is due. Once it has answered, puts the figures in the label.
    pub(super) fn measure(&mut self) {
        if !self.meter.as_mut().is_some_and(Meter::update) {
            return;
        }
        let was_offered = self.reclaim.as_ref().and_then(Reclaim::offered_at).is_some();
        // A job that is being ended stays on offer. Otherwise a second job would be ended for the same waiter.
        if self.cause.is_none() {
            self.update_reclaim();
        }
        let offered_at = self.reclaim.as_ref().and_then(Reclaim::offered_at);
        let measured = self.meter.as_ref().and_then(|meter| meter.measurements(offered_at));
        self.claim.relabel(|label| label.measured = measured);
        if was_offered != offered_at.is_some() {
            let _ = self.ledger.places(None).and_then(|places| self.ledger.ring_first_waiter(&places));
        }
    }

    fn update_reclaim(&mut self) {
        let (Some(meter), Some(mut reclaim)) = (&self.meter, self.reclaim) else { return };
        let warning = reclaim.update(meter, || !self.is_hold() || self.is_hold_unused(meter));
        self.reclaim = Some(reclaim);
        if reclaim.offered_at().is_some() {
            self.preemption.get_or_insert_with(PreemptionWatch::new).note_ring();
        } else {
            self.preemption = None;
        }
        if let Some(warning) = warning {
            self.warn(&warning);
        }
    }

    /// Whether no process of a hold is on its GPUs, and nothing is nested in it. Only then need nothing be signalled.
    fn is_hold_unused(&self, meter: &Meter) -> bool {
        let table = ProcessTable::default();
        let membership = |pid| self.tracker.job.membership(&table, pid);
        !meter
            .usage
            .iter()
            .any(|usage| job::may_use(&self.config.busy, usage, &self.claim.label.touch_pids, membership))
            && self.ledger.holders_within(self.key()).is_ok_and(|nested| nested.is_empty())
    }

    /// Writes on the stderr of the command, or of the oldest process that it has left.
    fn warn(&mut self, warning: &str) {
        let id = self.claim.id;
        if self.is_hold() {
            ending::tell(self.process, &format!("hold {id} is idle: {warning}, unless a process of it is on them"));
            return;
        }
        let left = if self.process.has_ended() { self.tracker.processes() } else { Vec::new() };
        let oldest = left.iter().find_map(|process| process.open());
        ending::tell(oldest.as_ref().unwrap_or(self.process), &format!("job {id} is idle: {warning}"));
    }

    /// Why the job must end now for a waiter, if it must.
    pub(super) fn cause_to_give_way(&mut self) -> Option<Cause> {
        let job = self.key();
        let by = self.preemption.as_mut()?.preempting_user(&self.ledger, job)?;
        match (&mut self.reclaim, &mut self.meter) {
            (Some(reclaim), Some(meter)) => reclaim.is_confirmed(meter).then_some(Cause::Reclaimed { by }),
            _ => Some(Cause::Preempted { by }),
        }
    }
}
