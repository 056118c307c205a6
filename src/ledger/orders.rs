//! What others ask of a keeper or a waiter.
//!
//! An order travels as the mode of the keeper's lifeline, which the kernel lets only the owner and root
//! set. Its cause travels as a line written to the lifeline. Anyone can write one, so that only picks the words.
//! A later deadline travels as the lifeline's access time, which is as safe as its mode.

use std::fs::{File, Metadata, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::time::TimeSpec;
use serde::{Deserialize, Serialize};

use super::lifeline::Probe;
use super::lockfile::try_lock;
use super::{Holder, Ledger, LockMode};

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
    Preempted { by: u32 },
}

impl std::fmt::Display for Cause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Cause::TimeLimit => f.write_str("it has reached its time limit"),
            Cause::Cancelled { by: Some(uid) } => write!(f, "cancelled by {}", crate::sys::user_name(uid)),
            Cause::Cancelled { by: None } => f.write_str("cancelled by its owner or root"),
            Cause::Preempted { by } => write!(f, "preempted for a job of {}", crate::sys::user_name(by)),
        }
    }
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
        self.keeper_of(holder)?.map_or(Ok(()), |lifeline| send(&lifeline, order))
    }

    /// Has a preemptible job's keeper see whether it is in someone's way.
    pub fn ring_keeper(&self, holder: &Holder) -> Result<()> {
        self.keeper_of(holder).map(|lifeline| lifeline.iter().for_each(ring))
    }

    /// Waits for any other extension of this holder to finish.
    pub fn ask_for_time(&self, holder: &Holder, deadline: Instant) -> Result<TimeRequest> {
        let id = holder.id;
        let lifeline = self.keeper_of(holder)?;
        let lifeline = lifeline.with_context(|| {
            format!("job {id} has lost its keeper, and with it its limit\nThere is nothing to extend.")
        })?;
        while !try_lock(&lifeline, LockMode::Exclusive)? {
            ensure!(Instant::now() < deadline, "another extension of job {id} has not finished\nTry again.");
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(TimeRequest(lifeline))
    }

    fn keeper_of(&self, holder: &Holder) -> Result<Option<File>> {
        Ok(match self.held.probe(&holder.name)? {
            Probe::Alive(lifeline, _) => Some(lifeline),
            _ => None,
        })
    }
}

pub struct TimeRequest(File);

impl TimeRequest {
    /// The new end, as uptime.
    pub fn send(&self, until: Duration) -> Result<()> {
        set_deadline(&self.0, until).map(|()| ring(&self.0)).context("cannot reach the job")
    }
}

pub(super) fn set_deadline(lifeline: &File, until: Duration) -> nix::Result<()> {
    nix::sys::stat::futimens(lifeline, &until.into(), &TimeSpec::UTIME_OMIT)
}

/// None for a time of day, which is what `touch` would leave.
pub(super) fn deadline(lifeline: &File) -> Option<Duration> {
    let until = lifeline.metadata().ok()?.accessed().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    (until <= crate::sys::uptime() + crate::units::LONGEST).then_some(until)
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
        Some(self.cause.unwrap_or(Cause::Cancelled { by: None }))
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
