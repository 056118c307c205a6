//! What a backlog decides for a parked job: that it is cancelled, is skipped, or may join the queue.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::process::Backlog;
use crate::batch::older;
use crate::history::History;
use crate::ledger::{Cause, Id};
use crate::record::{Dependencies, JobState, Readiness, Record};
use crate::sys;

/// How long to go on with one kind of work, such as skipping thousands of jobs, before new jobs get an answer.
const SLICE: Duration = Duration::from_millis(50);

impl Backlog<'_> {
    pub fn read_marks(&mut self, id: Id) {
        let marks = self.folder.marks(id);
        if marks.is_cancelled {
            self.note_cancel(
                id,
                Cause::Cancelled { by: Some(if marks.is_cancelled_by_root { 0 } else { sys::uid() }) },
            );
        } else if let Some(moved_at) = marks.moved_at {
            self.line.move_to_front(id, moved_at);
            self.next_review = Instant::now();
        }
    }

    pub fn note_cancel(&mut self, id: Id, cause: Cause) {
        self.line.remove(id);
        self.followers.remove(id);
        self.next_review = Instant::now();
        self.cancelled.entry(id).or_insert(cause);
    }

    pub fn end_cancelled_jobs(&mut self) {
        let until = Instant::now() + SLICE;
        while let Some((&id, &cause)) = self.cancelled.iter().next().filter(|_| Instant::now() < until) {
            self.cancelled.remove(&id);
            self.end(id, JobState::Cancelled, cause.to_string(), cause == Cause::Cancelled { by: Some(sys::uid()) });
        }
    }

    /// Records the end of a job that never had a process. If that fails, the job is left to read as paused.
    fn end(&mut self, id: Id, state: JobState, reason: String, is_known_to_owner: bool) {
        if let Ok((record, mut own)) = self.take_over(id) {
            own.progress.stop(state, Some(reason));
            own.progress.reported = is_known_to_owner;
            // Whoever has waited for this end must not find the job in the queue.
            self.list.remove(id);
            if own.save().is_ok() {
                older::write_result(&History::new(self.config), id, &own.progress);
                self.on_end.add(&record, &own.progress);
            }
            self.lifeline.unpark(id);
            own.close();
        }
        self.forget(id);
    }

    pub fn decide_followers(&mut self) {
        self.followers.note_supervisors_gone();
        self.followers.look(&self.records, |id| self.parked.contains_key(&id));
        let until = Instant::now() + SLICE;
        let records = self.records.clone();
        let mut dependencies = Dependencies::new(&records);
        while Instant::now() < until
            && let Some(id) = self.followers.next_to_decide()
        {
            if !self.parked.contains_key(&id) {
                continue;
            }
            match self.folder.read_existing(id) {
                Ok(record) if record.is_following() => self.act_on(&record, dependencies.readiness(&record.spec)),
                Ok(_) => {}
                Err(_) => self.forget(id),
            }
        }
    }

    pub fn act_on(&mut self, record: &Record, readiness: Readiness) {
        let id = record.spec.id;
        if self.folder.marks(id).is_cancelled || self.cancelled.contains_key(&id) {
            return self.read_marks(id);
        }
        let is_done = match readiness {
            Readiness::WaitsFor(open) => return self.followers.add(&record.spec, &open),
            Readiness::SkippedFor(other) => self.skip(id, other),
            Readiness::Ready => self.let_into_queue(id),
        };
        if !is_done {
            self.followers.postpone(id);
        }
    }

    /// Returns false if that must be decided again.
    fn skip(&mut self, id: Id, other: Id) -> bool {
        // Under the lock, a `rerun` of the other job either finds this one skipped, or has queued the other already.
        let Ok(Some(_lock)) = self.folder.try_lock() else { return false };
        let mut dependencies = Dependencies::new(&self.records);
        if !dependencies.standing(other).has_gone_wrong() {
            return false;
        }
        let reason = dependencies.why_skipped(other);
        self.end(id, JobState::Skipped, reason, false);
        true
    }

    fn let_into_queue(&mut self, id: Id) -> bool {
        let Ok((record, mut own)) = self.take_over(id) else {
            self.forget(id);
            return true;
        };
        own.progress.follows = false;
        own.progress.queued = Timestamp::now();
        // If a power cut undoes this, `resume` only decides it again.
        if own.save_unflushed().is_err() {
            return false;
        }
        self.join_line(&record, sys::uptime());
        self.next_review = Instant::now();
        self.read_marks(id);
        true
    }
}
