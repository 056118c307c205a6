//! What others ask of a keeper or a waiter.
//!
//! An order travels as the mode of the keeper's lifeline, which the kernel lets only the owner and root
//! set. Its cause travels as a line written to the lifeline. Anyone can write one, so that only picks the words,
//! and `marks` has the rest.

use std::fs::{File, Metadata, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result};

use super::marks::MarksFile;
use super::{Cause, Holder, Ledger};

/// The values are odd ones, so that no `chmod -R` gives an order by accident.
const RELEASE: u32 = 0o5622;
const FORCE: u32 = 0o5632;

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Release,
    Force(Cause),
}

fn mode(lifeline: &Metadata) -> u32 {
    lifeline.mode() & 0o7777
}

/// Sends an order down a keeper's or a waiter's lifeline.
pub(super) fn send(mut lifeline: &File, order: Order) -> Result<()> {
    if let Order::Force(cause) = order {
        let _ = lifeline.write(format!("\n{}\n", serde_json::to_string(&cause)?).as_bytes());
    }
    let wanted = if order == Order::Release && !is_forced(&lifeline.metadata()?) { RELEASE } else { FORCE };
    lifeline.set_permissions(Permissions::from_mode(wanted)).context("cannot reach the job")?;
    ring(lifeline);
    Ok(())
}

pub(super) fn ring(mut lifeline: &File) {
    // If the pipe is full, its owner has a wake-up coming already.
    let _ = lifeline.write(b"!");
}

pub(super) fn is_forced(lifeline: &Metadata) -> bool {
    mode(lifeline) == FORCE
}

impl Ledger {
    /// Tells a holder's keeper to end it. Does nothing if it has no keeper.
    pub fn order(&self, holder: &Holder, order: Order) -> Result<()> {
        if let (Order::Force(cause), Some(marks)) = (order, self.marks_file(holder)) {
            marks.set_cause(cause);
        }
        self.keeper_of(holder)?.map_or(Ok(()), |lifeline| send(&lifeline, order))
    }

    /// Has a keeper put its label back, and see whether a preemptible job is in someone's way.
    pub fn ring_keeper(&self, holder: &Holder) -> Result<()> {
        self.keeper_of(holder).map(|lifeline| lifeline.iter().for_each(ring))
    }
}

/// The receiving end.
#[derive(Default)]
pub(super) struct Inbox {
    cause: Option<Cause>,
}

impl Inbox {
    /// Returns whether anything had been written.
    pub fn read(&mut self, mut lifeline: &File) -> bool {
        let mut bytes = [0; 4096];
        let length = lifeline.read(&mut bytes).unwrap_or(0);
        let causes = bytes[..length].split(|byte| *byte == b'\n').filter_map(|line| serde_json::from_slice(line).ok());
        let could_order = |uid| [0, crate::sys::uid()].contains(&uid);
        let is_possible = |cause: &Cause| !matches!(cause, Cause::Cancelled { by: Some(uid) } if !could_order(*uid));
        self.cause = causes.rev().find(is_possible).or(self.cause);
        length > 0
    }

    /// For a waiter, which leaves the order in place so that others pass it over.
    pub fn cancellation(&mut self, lifeline: &File) -> Option<Cause> {
        is_forced(&lifeline.metadata().ok()?).then(|| self.read(lifeline))?;
        Some(Cause::cancelled(self.cause))
    }

    pub fn new_order(&mut self, lifeline: &File, marks: &MarksFile) -> Option<Order> {
        match mode(&lifeline.metadata().ok()?) {
            RELEASE => Some(Order::Release),
            FORCE => {
                // Taken, so that a later order can be told from it.
                lifeline.set_permissions(Permissions::from_mode(super::lifeline::MODE)).ok()?;
                // The cause was written before the mode was set.
                self.read(lifeline);
                Some(Order::Force(marks.true_cause(self.cause)))
            }
            _ => None,
        }
    }
}
