//! What is remembered of the links between GPUs. Anyone can forge it, and it decides only a preference.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Id, Ledger, label_file, names};
use crate::gpu::{Links, Uuid};
use crate::sys::{self, procfs};

/// After a question that got no answer, the next comes this much later. The pause doubles, up to about an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const MOST_DOUBLINGS: u32 = 7;

#[derive(Serialize, Deserialize)]
struct Memo {
    boot: String,
    /// As uptime.
    asked: Duration,
    /// How many earlier questions got no answer.
    failures: u32,
    /// None while the driver is being asked, and if it did not answer.
    links: Option<Links>,
}

impl Memo {
    fn is_due_again(&self) -> bool {
        let pause = FIRST_PAUSE * 2u32.pow(self.failures.min(MOST_DOUBLINGS));
        self.links.is_none() && sys::uptime().abs_diff(self.asked) >= pause
    }
}

impl Ledger {
    /// The links among the GPUs that are visible here. One answer from `ask` serves that set of GPUs until a reboot.
    /// Until there is one, no link is known.
    pub fn links(&self, gpus: &[Uuid], ask: impl FnOnce() -> Option<Links>) -> Links {
        let (name, boot) = (names::links(gpus), procfs::boot_id());
        let memo = self.labels.stat(&name).ok().and_then(|stat| self.read_label::<Memo>(&name, stat.st_uid));
        let failures = match memo.filter(|memo| memo.boot == boot) {
            Some(memo) if memo.is_due_again() => memo.failures.saturating_add(1),
            Some(memo) => return memo.links.unwrap_or_default(),
            None => 0,
        };
        let mut memo = Memo { boot, asked: sys::uptime(), failures, links: None };
        // If nothing can be remembered, every launch would pay for the asking.
        let Some(file) = Id::new().ok().and_then(|draft| self.replace_label(&name, draft, &memo).ok()) else {
            return Links::default();
        };
        memo.links = ask();
        let _ = label_file::append(&file, &memo);
        memo.links.unwrap_or_default()
    }
}
