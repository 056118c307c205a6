//! Orders: what others ask of a keeper or a waiter.
//!
//! An order is sent as the mode of the receiver's lifeline, which only its owner and root can set. The cause is sent as
//! a line that is written to the lifeline. Anyone can write such a line, so it only chooses the wording. The part of
//! the cause that must be true is in `marks`.

use std::fs::{File, Metadata, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result};

use super::marks::MarksFile;
use super::{Cause, Holder, Ledger, lifeline};

/// The modes that give an order. They are unusual, so that no `chmod -R` gives an order by accident.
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
pub(super) fn send(lifeline: &File, order: Order) -> Result<()> {
    if let Order::Force(cause) = order {
        lifeline::write_message(lifeline, &cause);
    }
    // A release must not replace an order to end by force.
    let wanted = if order == Order::Release && !is_forced(&lifeline.metadata()?) { RELEASE } else { FORCE };
    lifeline.set_permissions(Permissions::from_mode(wanted)).context("cannot reach the job")?;
    ring(lifeline);
    Ok(())
}

/// Wakes the owner of a lifeline.
pub(super) fn ring(mut lifeline: &File) {
    // If the pipe is full, its owner has a wake-up coming already.
    let _ = lifeline.write(b"!");
}

/// Whether the lifeline has an order to end by force. For a waiter, this means that it is cancelled.
pub(super) fn is_forced(lifeline: &Metadata) -> bool {
    mode(lifeline) == FORCE
}

/// False for a cancel that names a user who cannot have ordered it. Only this user and root can.
fn could_be_true(cause: &Cause) -> bool {
    match cause {
        Cause::Cancelled { by: Some(uid) } => [0, crate::sys::uid()].contains(uid),
        _ => true,
    }
}

impl Ledger {
    /// Tells a holder's keeper to end the reservation. Does nothing if the holder has no keeper.
    pub fn order(&self, holder: &Holder, order: Order) -> Result<()> {
        if let (Order::Force(cause), Some(marks)) = (order, self.marks_file(holder)) {
            marks.set_cause(cause);
        }
        if let Some(lifeline) = self.keeper_of(holder)? {
            send(&lifeline, order)?;
        }
        Ok(())
    }

    /// Wakes a holder's keeper. The keeper puts its label back, and checks whether it must preempt its job.
    pub fn ring_keeper(&self, holder: &Holder) -> Result<()> {
        if let Some(lifeline) = self.keeper_of(holder)? {
            ring(&lifeline);
        }
        Ok(())
    }
}

/// Receives orders from our own lifeline.
#[derive(Default)]
pub(super) struct Inbox {
    /// The last cause that was written to the lifeline.
    cause: Option<Cause>,
}

impl Inbox {
    /// Reads the lifeline, and remembers the last cause in it. Returns whether anything had been written.
    pub fn read(&mut self, lifeline: &File) -> bool {
        let Some(causes) = lifeline::read_messages(lifeline) else { return false };
        self.cause = causes.into_iter().rfind(could_be_true).or(self.cause);
        true
    }

    /// Why the waiter was cancelled, if it was. The order stays in place, so that others pass over the waiter.
    pub fn cancellation(&mut self, lifeline: &File) -> Option<Cause> {
        if !is_forced(&lifeline.metadata().ok()?) {
            return None;
        }
        self.read(lifeline);
        Some(Cause::cancelled(self.cause))
    }

    /// The order that a keeper has been given, if any.
    pub fn new_order(&mut self, lifeline: &File, marks: &MarksFile) -> Option<Order> {
        match mode(&lifeline.metadata().ok()?) {
            RELEASE => Some(Order::Release),
            FORCE => {
                // Clear the order, so that a later order can be noticed.
                lifeline.set_permissions(Permissions::from_mode(lifeline::MODE)).ok()?;
                // The cause was written before the mode was set.
                self.read(lifeline);
                Some(Order::Force(marks.true_cause(self.cause)))
            }
            _ => None,
        }
    }
}
