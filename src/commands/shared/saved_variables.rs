//! What a shell's variables were before each `hold`. The record is kept in the shell itself, in GPULOCK_SAVED.
//! So the shell can get its variables back even after the hold has expired or failed.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use crate::config;
use crate::gpu::mask;
use crate::ledger::{Id, Variables};
use crate::reserve::environment;

const NAME: &str = "GPULOCK_SAVED";
/// Holds that expire and are never released would otherwise make the record grow without end.
const MAX_BYTES: usize = 24 * 1024;

/// Each event with the variables as they were before it, oldest first.
#[derive(Default, Serialize, Deserialize)]
pub struct SavedVariables(Vec<(HoldEvent, Variables)>);

#[derive(PartialEq, Serialize, Deserialize)]
enum HoldEvent {
    Held(Id),
    /// A hold failed, in this session and within this reservation. The place matters because a scheduler's job or a
    /// `run --gpus 0` inherits the record, and there an empty mask is intended.
    Failed {
        session: i32,
        within: Option<String>,
    },
}

fn failure_here() -> HoldEvent {
    HoldEvent::Failed {
        session: nix::unistd::getsid(None).map_or(0, i32::from),
        within: config::variable(environment::ID),
    }
}

impl SavedVariables {
    pub fn inherited() -> SavedVariables {
        let bytes = config::variable(NAME).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
    }

    /// Forgets the last event if it is a failed hold. Returns the variables from before that failure, if the mask is
    /// empty only because of it.
    pub fn take_failure(&mut self) -> Option<Variables> {
        let (event, before) = self.0.pop_if(|(event, _)| matches!(event, HoldEvent::Failed { .. }))?;
        (event == failure_here() && mask::inherited().as_deref() == Some("")).then(|| environment::only_ours(before))
    }

    /// Forgets this hold and all that came after it, and returns the variables from before it.
    pub fn take_hold(&mut self, id: Id) -> Option<Variables> {
        let at = self.0.iter().position(|(event, _)| *event == HoldEvent::Held(id))?;
        self.0.drain(at..).next().map(|(_, before)| environment::only_ours(before))
    }

    pub fn add_hold(&mut self, id: Id, before: Variables) {
        self.0.push((HoldEvent::Held(id), before));
    }

    pub fn add_failure(&mut self, before: Variables) {
        self.0.push((failure_here(), before));
    }

    /// The name and value that store the record in the shell. An empty record unsets the variable.
    pub fn into_variable(mut self) -> (String, Option<String>) {
        let encode = |saved: &SavedVariables| serde_json::to_vec(saved).unwrap_or_default();
        while encode(&self).len() > MAX_BYTES {
            self.0.remove(0);
        }
        (NAME.to_owned(), (!self.0.is_empty()).then(|| URL_SAFE_NO_PAD.encode(encode(&self))))
    }
}
