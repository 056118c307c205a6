//! GPUs that are set aside. A *booking* keeps them for one user, and a *drain* is root's booking for nobody.
//!
//! Each is one file in the host's history folder, so it needs no process and survives a reboot. Anyone can write there.
//! So `file` decides whose a booking is, and `calendar` gives each one the checks that `book` makes.

mod calendar;
mod file;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use calendar::Calendar;
pub use file::{BookingFolder, is_booking_file};

use crate::gpu::Uuid;
use crate::ledger::{Id, JobKey, Reservation, compat};
use crate::{sys, text, units};

const VERSION: u32 = 1;

/// A booking or a drain. Serialised, it is the file's contents.
#[derive(Clone, Serialize, Deserialize)]
pub struct Booking {
    v: u32,
    pub id: Id,
    /// The file's owner.
    #[serde(skip)]
    pub owner: u32,
    /// In a user namespace, the host's root and all other users from outside have one uid.
    #[serde(skip)]
    pub is_owner_unknown: bool,
    #[serde(rename = "drain")]
    pub is_drain: bool,
    /// The host that it was made on. Several may share a history folder.
    host: String,
    #[serde(skip)]
    pub is_of_this_host: bool,
    pub gpus: Vec<Uuid>,
    /// A drain that names no GPU also takes those that its host gains, as by a new card or new MIG slices.
    #[serde(rename = "whole_host")]
    pub takes_whole_host: bool,
    pub from: Timestamp,
    /// Only a drain may have no end.
    pub until: Option<Timestamp>,
    pub note: Option<String>,
}

impl Booking {
    /// A booking for our own user. It has no GPUs yet.
    pub fn new(from: Timestamp, length: Option<Duration>, note: Option<String>) -> Result<Booking> {
        Ok(Booking {
            v: VERSION,
            id: Id::new()?,
            owner: sys::uid(),
            is_owner_unknown: false,
            is_drain: false,
            host: sys::host_name()?,
            is_of_this_host: true,
            gpus: Vec::new(),
            takes_whole_host: false,
            from,
            until: length.map(|length| from.checked_add(length)).transpose()?,
            note,
        })
    }

    pub fn key(&self) -> JobKey {
        JobKey { id: self.id, owner: self.owner }
    }

    /// Who the GPUs are kept for. None for a drain.
    pub fn user(&self) -> Option<u32> {
        (!self.is_drain).then_some(self.owner)
    }

    pub fn covers(&self, gpu: &Uuid) -> bool {
        (self.takes_whole_host && self.is_of_this_host) || self.gpus.contains(gpu)
    }

    pub fn shares_gpu(&self, other: &Booking) -> bool {
        self.gpus.iter().any(|gpu| other.covers(gpu)) || other.gpus.iter().any(|gpu| self.covers(gpu))
    }

    /// Whether it has any of the job's GPUs. A nested run has none of its own.
    pub fn covers_job(&self, job: &Reservation) -> bool {
        job.holder.parent.is_none() && job.holder.claims.keys().any(|gpu| self.covers(gpu))
    }

    fn end(&self) -> Timestamp {
        self.until.unwrap_or(Timestamp::MAX)
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.end() <= now
    }

    pub fn is_in_force(&self, at: Timestamp) -> bool {
        self.from <= at && at < self.end()
    }

    pub fn overlaps_in_time(&self, other: &Booking) -> bool {
        self.from < other.end() && other.from < self.end()
    }

    /// Whether this is a drain, and takes some of a user's booking.
    pub fn overrides(&self, other: &Booking) -> bool {
        self.is_drain && !other.is_drain && self.overlaps_in_time(other) && self.shares_gpu(other)
    }

    /// Zero once it has begun.
    pub fn begins_in(&self, now: Timestamp) -> Duration {
        units::time_between(now, self.from)
    }

    pub fn ends_in(&self, now: Timestamp) -> Option<Duration> {
        self.until.map(|until| units::time_between(now, until))
    }

    /// Whether the job is on its GPUs, and in its way.
    pub fn is_blocked_by(&self, job: &Reservation) -> bool {
        self.covers_job(job) && self.would_be_blocked_by(job)
    }

    /// Whether the job would be in its way, if it had the same GPU. The user's own job never is.
    pub fn would_be_blocked_by(&self, job: &Reservation) -> bool {
        self.user() != Some(job.holder.owner) && self.may_meet(job)
    }

    /// Whether the job may still run once this has begun, and would not give way.
    ///
    /// A job that is only idle does not count as giving way, because it can begin to work again.
    pub fn may_meet(&self, job: &Reservation) -> bool {
        !self.can_preempt(job) && job.time_left().is_none_or(|left| left > self.begins_in(Timestamp::now()))
    }

    /// Whether the job is preemptible, and its keeper would end it for this.
    pub fn can_preempt(&self, job: &Reservation) -> bool {
        job.is_preemptible() && !(self.is_drain && compat::plans_its_own_preemption(job))
    }

    /// "booking" or "drain".
    pub fn kind(&self) -> &'static str {
        if self.is_drain { "drain" } else { "booking" }
    }

    /// A description that completes "GPU 0 is …".
    pub fn describe(&self, now: Timestamp) -> String {
        let has_begun = self.from <= now;
        let what = match self.user() {
            Some(user) => format!("booked for {}", text::fit_name(&sys::user_name(user))),
            None if has_begun => "drained".to_owned(),
            None => "to be drained".to_owned(),
        };
        let when = match self.ends_in(now) {
            _ if !has_begun => format!(" in {}", units::show_duration(self.begins_in(now))),
            Some(left) => format!(" for another {}", units::show_duration(left)),
            None => String::new(),
        };
        format!("{what}{when}{}", self.quoted_note())
    }

    /// The note in brackets, to follow other words. Empty if there is none.
    pub fn quoted_note(&self) -> String {
        let note = self.note.as_ref().filter(|note| !note.is_empty());
        note.map(|note| format!(" ({})", text::escape(note))).unwrap_or_default()
    }
}
