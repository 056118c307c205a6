//! What a shell's variables were before each `hold`. It travels in a variable of the shell's own, so
//! that the shell can get them back after the hold has expired, or has failed.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::gpu::mask;
use crate::ledger::{Id, Variables};
use crate::reserve::environment;

const NAME: &str = "GPULOCK_SAVED";
/// Holds that expire and are never released would otherwise make it grow for good.
const MAX_BYTES: usize = 24 * 1024;

/// Oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct Saved(Vec<(Event, Variables)>);

#[derive(PartialEq, Serialize, Deserialize)]
enum Event {
    Held(Id),
    /// Where it failed. A scheduler's job or a `run --gpus 0` inherits this, and has an empty mask in earnest.
    Failed {
        session: i32,
        within: Option<String>,
    },
}

fn failure_here() -> Event {
    Event::Failed { session: nix::unistd::getsid(None).map_or(0, i32::from), within: config::variable(environment::ID) }
}

impl Saved {
    pub fn inherited() -> Saved {
        let bytes = config::variable(NAME).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// If the mask is empty only because a hold failed: what that failure replaced.
    pub fn take_failure(&mut self) -> Option<Variables> {
        let (event, before) = self.0.pop_if(|(event, _)| matches!(event, Event::Failed { .. }))?;
        (event == failure_here() && mask::inherited().as_deref() == Some("")).then(|| environment::only_ours(before))
    }

    /// Forgets this hold and all that came after it, and returns what it replaced.
    pub fn take_hold(&mut self, id: Id) -> Option<Variables> {
        let at = self.0.iter().position(|(event, _)| *event == Event::Held(id))?;
        self.0.drain(at..).next().map(|(_, before)| environment::only_ours(before))
    }

    pub fn add_hold(&mut self, id: Id, before: Variables) {
        self.0.push((Event::Held(id), before));
    }

    pub fn add_failure(&mut self, before: Variables) {
        self.0.push((failure_here(), before));
    }

    /// The assignment that stores it in the shell.
    pub fn into_variable(mut self) -> (String, Option<String>) {
        let encode = |saved: &Saved| serde_json::to_vec(saved).unwrap_or_default();
        while encode(&self).len() > MAX_BYTES {
            self.0.remove(0);
        }
        (NAME.to_owned(), (!self.0.is_empty()).then(|| URL_SAFE_NO_PAD.encode(encode(&self))))
    }
}
