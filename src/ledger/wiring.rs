//! A cache of the links between GPUs. Anyone can forge it, but it decides only a preference.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Id, Ledger, label_file, names};
use crate::gpu::{Links, Uuid};
use crate::sys::{self, procfs};

/// How long to wait before asking again, if the driver gave no answer. The pause doubles, up to about an hour.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const MAX_DOUBLINGS: u32 = 7;

#[derive(Serialize, Deserialize)]
struct CachedLinks {
    /// The id of the boot in which the driver was asked.
    boot: String,
    /// When the driver was asked, as uptime.
    asked: Duration,
    /// How many times before this the driver gave no answer.
    failures: u32,
    /// None while the driver is being asked, and if it did not answer.
    links: Option<Links>,
}

impl CachedLinks {
    fn is_due_again(&self) -> bool {
        let pause = FIRST_PAUSE * 2u32.pow(self.failures.min(MAX_DOUBLINGS));
        self.links.is_none() && sys::uptime().abs_diff(self.asked) >= pause
    }
}

impl Ledger {
    /// The links among these GPUs, which are those that this process can see.
    ///
    /// `ask` asks the driver. One answer serves that set of GPUs until a reboot. With no answer, no link is known.
    pub fn links(&self, gpus: &[Uuid], ask: impl FnOnce() -> Option<Links>) -> Links {
        let name = names::links(gpus);
        let boot = procfs::boot_id();
        let cached = self.labels.stat(&name).ok().and_then(|stat| self.read_label::<CachedLinks>(&name, stat.st_uid));
        let failures = match cached.filter(|cached| cached.boot == boot) {
            Some(cached) if cached.is_due_again() => cached.failures.saturating_add(1),
            Some(cached) => return cached.links.unwrap_or_default(),
            None => 0,
        };
        let mut cached = CachedLinks { boot, asked: sys::uptime(), failures, links: None };
        // If the cache cannot be written, do not ask. Otherwise every launch would spend the time to ask.
        let Some(file) = Id::new().ok().and_then(|draft| self.replace_label(&name, draft, &cached).ok()) else {
            return Links::default();
        };
        cached.links = ask();
        let _ = label_file::append(&file, &cached);
        cached.links.unwrap_or_default()
    }
}
