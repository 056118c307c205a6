//! What others ask of a keeper.
//!
//! An order travels as the mode of the keeper's lifeline, which the kernel lets only the owner and root
//! set. Its cause travels as a line written to the lifeline. Anyone can write one, so that only picks the words.

use std::fs::{File, Metadata, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::lifeline::Probe;
use super::{Holder, Ledger};

/// The values are odd ones, so that no `chmod -R` gives an order by accident.
const RELEASE: u32 = 0o5622;
const FORCE: u32 = 0o5632;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Release,
    Force(Cause),
}

/// Why a job is ended.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Cause {
    TimeLimit,
    Cancelled { by: Option<u32> },
}

fn mode(lifeline: &Metadata) -> u32 {
    lifeline.mode() & 0o7777
}

impl Ledger {
    /// Tells a holder's keeper to end it. Does nothing if it has no keeper.
    pub fn order(&self, holder: &Holder, order: Order) -> Result<()> {
        let Probe::Alive(mut lifeline, metadata) = self.held.probe(&holder.name)? else { return Ok(()) };
        if let Order::Force(cause) = order {
            let _ = lifeline.write(format!("\n{}\n", serde_json::to_string(&cause)?).as_bytes());
        }
        let wanted = if order == Order::Release && mode(&metadata) != FORCE { RELEASE } else { FORCE };
        lifeline.set_permissions(Permissions::from_mode(wanted)).context("cannot reach the reservation's keeper")?;
        // If the pipe is full, the keeper has a wake-up coming already.
        let _ = lifeline.write(b"!");
        Ok(())
    }
}

/// The keeper's end.
#[derive(Default)]
pub(super) struct Inbox {
    cause: Option<Cause>,
}

impl Inbox {
    pub fn read(&mut self, mut lifeline: &File) {
        let mut bytes = [0; 4096];
        let length = lifeline.read(&mut bytes).unwrap_or(0);
        let causes = bytes[..length].split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let could_order = |uid| [0, crate::sys::uid()].contains(&uid);
        let is_possible = |cause: &Cause| !matches!(cause, Cause::Cancelled { by: Some(uid) } if !could_order(*uid));
        self.cause = causes.rev().find(is_possible).or(self.cause);
    }

    pub fn new_order(&mut self, lifeline: &File) -> Option<Order> {
        match mode(&lifeline.metadata().ok()?) {
            RELEASE => Some(Order::Release),
            FORCE => {
                // Taken, so that a later order can be told from it.
                lifeline.set_permissions(Permissions::from_mode(super::lifeline::MODE)).ok()?;
                // The cause was written before the mode was set.
                self.read(lifeline);
                Some(Order::Force(self.cause.unwrap_or(Cause::Cancelled { by: None })))
            }
            _ => None,
        }
    }
}
