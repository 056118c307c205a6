//! What a keeper does in every state about its job's use of the GPUs: it measures that, and gives way to a waiter.

use super::Keeper;
use crate::gpu::{Detail, Usage};
use crate::job::{self, ProcessTable};
use crate::keeper::ending;
use crate::keeper::preemption::{Need, PreemptionWatch};
use crate::ledger::{Cause, Reservation};

impl Keeper<'_> {
    /// Asks the driver if that is due. Once it has answered, puts the figures in the label.
    pub(super) fn measure(&mut self) {
        // The processes matter only to whether the job may be reclaimed.
        let is_near_limit = self.reclaim.is_some_and(|reclaim| reclaim.is_warned());
        let detail = if is_near_limit { Detail::BusyAndWork } else { Detail::Work };
        if !self.meter.as_mut().is_some_and(|meter| meter.update(detail)) {
            return;
        }
        let was_offered = self.reclaim.and_then(|reclaim| reclaim.offered_at).is_some();
        if self.cause.is_none() {
            self.update_reclaim();
        }
        let offered_at = self.reclaim.and_then(|reclaim| reclaim.offered_at);
        let measured = self.meter.as_ref().and_then(|meter| meter.measurements(offered_at));
        self.claim.relabel(|label| label.measured = measured);
        self.claim.shorten_label(&self.ledger);
        if was_offered != offered_at.is_some() {
            self.ledger.ring_host_queue();
        }
    }

    fn update_reclaim(&mut self) {
        let (Some(meter), Some(mut reclaim)) = (&self.meter, self.reclaim) else { return };
        let warning = reclaim.update(meter, || self.may_be_reclaimed(&meter.usage));
        self.reclaim = Some(reclaim);
        if reclaim.offered_at.is_some() {
            self.preemption.get_or_insert_with(PreemptionWatch::new).note_ring();
        } else {
            self.preemption = None;
        }
        if let Some(warning) = warning {
            self.warn(&warning);
        }
    }

    /// Whether ending the idle job would free its GPUs, and harm no other work.
    fn may_be_reclaimed(&self, usage: &[Usage]) -> bool {
        let (table, rule, job) = (ProcessTable::default(), &self.config.busy, &self.tracker.job);
        // A waiter of an older release does not look for outside use before a job is ended for it.
        let mut clients = usage.iter().flat_map(|usage| &usage.processes);
        if clients.any(|client| job::is_intruder(rule, &table, [job].into_iter(), client)) {
            return false;
        }

        let Ok(holders) = self.ledger.holders() else { return false };
        let others = holders.into_iter().filter(|it| it.owner == self.key().owner && it.id != job.id);
        let (nested, apart): (Vec<_>, Vec<_>) = others.partition(|it| it.ancestors.contains(&job.id));
        if self.is_hold() {
            // Nothing of a hold is signalled, so all of it must be off the GPUs already.
            let is_on =
                |usage| job::may_use(rule, usage, &self.claim.label.touch_pids, |pid| job.membership(&table, pid));
            return nested.is_empty() && !usage.iter().any(is_on);
        }
        // A run on further GPUs would end with the job that started it, however hard it works.
        let is_ours = |other: &Reservation| {
            let Some(label) = &other.label else { return true };
            label.job.local_pid().iter().chain(&label.kept_by).any(|pid| job.includes(&table, *pid))
        };
        self.ledger.with_labels(apart).is_ok_and(|apart| !apart.iter().any(is_ours))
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

    /// Why the job must end now for a waiter or a drain, if it must.
    pub(super) fn cause_to_give_way(&mut self) -> Option<Cause> {
        let (job, is_hold) = (self.key(), self.is_hold());
        let demand = match self.preemption.as_mut()?.need(self.config, &self.ledger, job)? {
            Need::Waiter(demand) => demand,
            Need::Drain => return Some(Cause::DRAINED),
        };
        let (Some(reclaim), Some(meter)) = (&mut self.reclaim, &mut self.meter) else {
            return Some(Cause::Preempted { by: demand.user });
        };
        let table = ProcessTable::default();
        if let Some(waiter) = demand.waiter.filter(|waiter| !is_hold && self.tracker.job.includes(&table, waiter.pid)) {
            reclaim.own_waiter = Some(waiter);
            return None;
        }
        reclaim.is_confirmed(&demand, meter).then_some(Cause::Reclaimed { by: demand.user })
    }
}
