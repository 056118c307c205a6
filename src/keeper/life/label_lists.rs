//! Keeps up the label's lists of processes: those that keep the reservation, and those that we may not signal.

use super::Keeper;
use crate::sys::process::ProcessId;

/// The most pids that one list in the label may have. Room in the label is limited.
const MAX_LISTED_PIDS: usize = 100;

impl Keeper<'_> {
    pub(super) fn publish_lingering(&mut self, processes: &[ProcessId]) {
        self.publish_kept_by(processes, true);
    }

    /// Writes in the label which processes keep the reservation, unless the label says so already.
    pub(super) fn publish_kept_by(&mut self, processes: &[ProcessId], lingering: bool) {
        let pids = listed_pids(processes);
        let label = &self.claim.label;
        if label.lingering == lingering && label.waits_for_kept_by && label.kept_by == pids {
            return;
        }
        self.claim.relabel(|label| {
            label.lingering = lingering;
            label.waits_for_kept_by = true;
            label.kept_by = pids;
            label.kept_by_ticks = processes.iter().take(MAX_LISTED_PIDS).map(|process| process.started).max();
        });
    }

    pub(super) fn publish_out_of_reach(&mut self, processes: &[ProcessId]) {
        let pids = listed_pids(processes);
        if self.claim.label.out_of_reach != pids {
            self.claim.relabel(|label| label.out_of_reach = pids);
        }
    }
}

fn listed_pids(processes: &[ProcessId]) -> Vec<i32> {
    processes.iter().take(MAX_LISTED_PIDS).map(|process| process.pid).collect()
}
