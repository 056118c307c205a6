//! Holds that have expired while their process goes on.
//!
//! That process still has the GPUs in its mask, and may use them at any moment. So those GPUs are handed out last.
//! Anyone can forge these records, but they decide only a preference.

use nix::fcntl::OFlag;

use super::names::ExpiredName;
use super::{Id, JobLabel, Ledger};
use crate::gpu::Uuid;
use crate::sys::process;

impl Ledger {
    /// Records that a hold on these GPUs has expired.
    pub fn note_expired(&self, id: Id, hold: &JobLabel, gpus: Vec<Uuid>) {
        let Some(process) = hold.process() else { return };
        for gpu in gpus {
            let _ = self.format.create(&ExpiredName { id, process, gpu }.text(), OFlag::O_RDONLY, 0o1644);
        }
    }

    /// The GPUs of expired holds whose process still lives. Removes the other records, where we are allowed to.
    pub fn gpus_of_expired_holds(&self) -> Vec<Uuid> {
        let is_live = |name: &ExpiredName| name.process.is_alive() || process::is_hidden(name.process.pid);
        let (live, dead): (Vec<_>, Vec<_>) = self.expired_names().into_iter().partition(is_live);
        for name in dead {
            self.format.remove(&name.text());
        }
        live.into_iter().map(|name| name.gpu).collect()
    }

    /// Removes the records of one of our own holds. Call it once the hold's process has put its variables back.
    pub fn forget_expired(&self, id: Id) {
        let ours = self.format.owned_by(crate::sys::uid());
        for name in self.expired_names().iter().filter(|name| name.id == id) {
            ours.remove(&name.text());
        }
    }

    fn expired_names(&self) -> Vec<ExpiredName> {
        self.format.names().unwrap_or_default().iter().filter_map(|name| ExpiredName::parse(name)).collect()
    }
}
