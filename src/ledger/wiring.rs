//! What is remembered of the links between GPUs. Anyone can forge it, and it decides only a preference.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};

use super::{Id, Ledger, label, names};
use crate::gpu::{Links, Uuid};
use crate::sys::{self, procfs};

/// One who began to ask this long ago, and left no answer, was killed.
const GIVEN_UP: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Memo {
    boot: String,
    /// As uptime.
    asked: Duration,
    /// None while the driver is being asked.
    links: Option<Links>,
}

impl Ledger {
    /// The links among the GPUs that are visible here. `ask` is called once a boot for each such set of GPUs,
    /// and others go without an answer until it has returned.
    pub fn links(&self, gpus: &[Uuid], ask: impl FnOnce() -> Links) -> Links {
        let (name, boot) = (names::links(gpus), procfs::boot_id());
        let owner = self.labels.open(&name, OFlag::O_RDONLY).ok().and_then(|file| Some(file.metadata().ok()?.uid()));
        let is_valid =
            |memo: &Memo| memo.boot == boot && (memo.links.is_some() || sys::uptime().abs_diff(memo.asked) < GIVEN_UP);
        if let Some(memo) = owner.and_then(|owner| self.read_label(&name, owner)).filter(is_valid) {
            return memo.links.unwrap_or_default();
        }
        let mut memo = Memo { boot, asked: sys::uptime(), links: None };
        // If nothing can be remembered, every launch would pay for the asking.
        let Some(file) = self.replace_memo(&name, &memo) else { return Links::default() };
        memo.links = Some(ask());
        let _ = label::append(&file, &memo);
        memo.links.unwrap_or_default()
    }

    fn replace_memo(&self, name: &str, memo: &Memo) -> Option<std::fs::File> {
        let draft = names::draft_label(Id::new().ok()?);
        let file = self.create_label(&draft).ok()?;
        let is_in_place = label::append(&file, memo).is_ok() && self.labels.rename(&draft, name).is_ok();
        self.labels.remove(&draft);
        is_in_place.then_some(file)
    }
}
