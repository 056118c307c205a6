//! Holds that ended while their process went on. That process still has the GPUs in its mask, and may use them at
//! any moment, so they are handed out last. Anyone can forge this, and it decides only a preference.

use nix::fcntl::OFlag;

use super::names::ExpiredName;
use super::{Id, JobLabel, Ledger};
use crate::gpu::Uuid;
use crate::sys::process;

impl Ledger {
    pub fn note_expired(&self, id: Id, hold: &JobLabel, gpus: Vec<Uuid>) {
        let Some(process) = hold.process() else { return };
        for gpu in gpus {
            let _ = self.format.create(&ExpiredName { id, process, gpu }.text(), OFlag::O_RDONLY, 0o1644);
        }
    }

    /// The GPUs of expired holds whose process still lives. The rest are removed, as far as we may.
    pub fn gpus_of_expired_holds(&self) -> Vec<Uuid> {
        let (live, dead): (Vec<_>, Vec<_>) =
            self.expired().into_iter().partition(|it| it.process.is_alive() || process::is_hidden(it.process.pid));
        dead.iter().for_each(|it| self.format.remove(&it.text()));
        live.into_iter().map(|it| it.gpu).collect()
    }

    /// For a hold of our own whose process has put its variables back.
    pub fn forget_expired(&self, id: Id) {
        let ours = self.format.owned_by(crate::sys::uid());
        self.expired().iter().filter(|it| it.id == id).for_each(|it| ours.remove(&it.text()));
    }

    fn expired(&self) -> Vec<ExpiredName> {
        self.format.names().unwrap_or_default().iter().filter_map(|name| ExpiredName::parse(name)).collect()
    }
}
