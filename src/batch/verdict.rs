//! What follows from one try of a job. This is a pure function of what the supervisor saw.

use serde::{Deserialize, Serialize};

use crate::exit::{self, Stop};
use crate::ledger::{self, Cause, JobEvent};
use crate::record::JobState;
use crate::{sys, text};

/// The most characters of an error that a try passes on.
const LONGEST_MESSAGE: usize = 2000;

const STOPPED: &str = "the host shut down, or gpulock's processes were told to end";

/// All that is known of a try that has ended.
#[derive(Default)]
pub(super) struct TryReport {
    /// The command's exit status. None if the command was never let start.
    pub status: Option<u8>,
    /// What gpulock itself ran into, before the command or in starting it.
    pub error: Option<TryError>,
    pub events: Vec<JobEvent>,
    /// The job is marked as cancelled.
    pub is_cancelled: bool,
    /// The host is shutting down, or the supervisor has been told to end.
    pub is_stopping: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TryError {
    pub kind: TryErrorKind,
    pub status: u8,
    pub message: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum TryErrorKind {
    /// The request's own: its timeout has passed, or its program is missing.
    Request,
    /// The host lacks processes, memory or space.
    Shortage,
    /// Any other fault of the host, such as a dead driver, or an excluded GPU.
    Host,
    /// The waiter got a signal.
    Signal,
}

impl TryError {
    pub fn of(error: &anyhow::Error) -> TryError {
        let kind = match error.downcast_ref() {
            Some(Stop::With(..) | Stop::Cancelled(_)) => TryErrorKind::Request,
            Some(Stop::Signal(_)) => TryErrorKind::Signal,
            None if sys::is_shortage(error) || ledger::is_out_of_room(error) => TryErrorKind::Shortage,
            None => TryErrorKind::Host,
        };
        let message = text::shorten(&format!("{error:#}"), LONGEST_MESSAGE);
        TryError { kind, status: exit::status_of(error), message }
    }

    /// The message on one line, without its remedy.
    fn cause(&self) -> String {
        let lines: Vec<_> = self.message.trim_end().lines().collect();
        let cause = lines[..lines.len().saturating_sub(1).max(1).min(lines.len())].join("; ");
        // A waiter with -q gives up with no message.
        if cause.is_empty() { "it got no GPU in time".to_owned() } else { cause }
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum TryVerdict {
    /// The job ends, or is paused.
    Stop { state: JobState, status: Option<u8>, reason: Option<String> },
    /// The command failed, and a retry is used.
    Retry(String),
    /// It was preempted, and queues again without using a retry.
    Requeue(String),
    /// It could not start because of a shortage, and tries until that has passed.
    Delay(String),
    /// It could not start for another reason. It is paused if that lasts.
    Trouble(String),
}

impl TryReport {
    /// Why gpulock set out to end the try. A cancel counts even if the try was being preempted already.
    fn cause(&self) -> Option<Cause> {
        let causes =
            || self.events.iter().filter_map(|event| if let JobEvent::Ended(it) = event { Some(*it) } else { None });
        let marked = self.is_cancelled.then_some(Cause::Cancelled { by: None });
        let cancel = if self.events.contains(&JobEvent::CancelledByRoot) {
            Some(Cause::Cancelled { by: Some(0) })
        } else {
            causes().filter(|cause| matches!(cause, Cause::Cancelled { .. })).max_by_key(is_named).or(marked)
        };
        match causes().next() {
            Some(Cause::TimeLimit) => Some(Cause::TimeLimit),
            first => cancel.or(first),
        }
    }

    /// Whether the job's owner cancelled it, and so needs no report of that.
    pub fn is_cancelled_by_owner(&self) -> bool {
        match self.cause() {
            Some(Cause::Cancelled { by: Some(uid) }) => uid == sys::uid(),
            Some(Cause::Cancelled { by: None }) => self.is_cancelled,
            _ => false,
        }
    }

    pub fn verdict(&self, is_preemptible: bool, retries_left: u32) -> TryVerdict {
        let cause = self.cause();
        let stop = |state, reason| TryVerdict::Stop { state, status: self.status, reason };
        if let Some(cause) = cause.filter(|_| self.was_cut_short()) {
            return match cause {
                Cause::Preempted { .. } if is_preemptible => TryVerdict::Requeue(cause.to_string()),
                _ => stop(state_for(cause), Some(cause.to_string())),
            };
        }
        let Some(status) = self.status else { return self.verdict_before_start() };
        let reason = self.error.as_ref().map(TryError::cause);
        match cause {
            // The command has finished, so it is not run again. But its workers had not, so it is no success.
            Some(cause) if status == exit::OK && self.events.contains(&JobEvent::LeftoversEnded) => {
                stop(state_for(cause), Some(format!("the processes that it left running were ended: {cause}")))
            }
            _ if self.is_stopping => stop(JobState::Interrupted, Some(STOPPED.to_owned())),
            _ if status == exit::OK => stop(JobState::Ok, None),
            Some(Cause::Cancelled { .. }) => stop(JobState::Failed, reason),
            _ if retries_left > 0 => TryVerdict::Retry(format!("the command failed with status {status}")),
            _ => stop(JobState::Failed, reason),
        }
    }

    /// Whether the command was kept from starting, or from finishing by itself, if there is a cause for that.
    fn was_cut_short(&self) -> bool {
        let was_ended = self.events.iter().any(|event| matches!(event, JobEvent::Ended(_)));
        let had_finished = self.events.iter().any(|it| matches!(it, JobEvent::HadFinished | JobEvent::LeftoversEnded));
        self.status.is_none() || (was_ended && !had_finished)
    }

    fn verdict_before_start(&self) -> TryVerdict {
        let paused =
            |reason: &str| TryVerdict::Stop { state: JobState::Paused, status: None, reason: Some(reason.into()) };
        match &self.error {
            _ if self.is_stopping => paused(STOPPED),
            Some(error) if error.kind == TryErrorKind::Request => {
                TryVerdict::Stop { state: JobState::Failed, status: Some(error.status), reason: Some(error.cause()) }
            }
            Some(error) if error.kind == TryErrorKind::Shortage => TryVerdict::Delay(error.cause()),
            Some(error) if error.kind == TryErrorKind::Host => TryVerdict::Trouble(error.cause()),
            _ => paused("its waiting process was killed"),
        }
    }
}

fn is_named(cause: &Cause) -> bool {
    matches!(cause, Cause::Cancelled { by: Some(_) })
}

fn state_for(cause: Cause) -> JobState {
    match cause {
        Cause::TimeLimit => JobState::TimeLimit,
        Cause::Reclaimed { .. } => JobState::Reclaimed,
        // A job that is not preemptible is preempted only with the job around it.
        Cause::Cancelled { .. } | Cause::Preempted { .. } => JobState::Cancelled,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PREEMPTED: JobEvent = JobEvent::Ended(Cause::Preempted { by: 7 });
    const CANCELLED: JobEvent = JobEvent::Ended(Cause::Cancelled { by: Some(7) });
    const TIME_LIMIT: JobEvent = JobEvent::Ended(Cause::TimeLimit);

    /// The verdict on a preemptible job with a retry left, as one word.
    fn word_for(report: TryReport) -> String {
        match report.verdict(true, 1) {
            TryVerdict::Stop { state, .. } => state.to_string(),
            TryVerdict::Retry(_) => "retry".into(),
            TryVerdict::Requeue(_) => "requeue".into(),
            TryVerdict::Delay(_) => "delay".into(),
            TryVerdict::Trouble(_) => "trouble".into(),
        }
    }

    #[test]
    fn a_command_keeps_its_own_status_only_if_nothing_cut_it_short() {
        for (status, events, word) in [
            (0, &[][..], "ok"),
            (3, &[], "retry"),
            (0, &[PREEMPTED], "requeue"),
            (0, &[CANCELLED], "cancelled"),
            (0, &[TIME_LIMIT], "time-limit"),
            (0, &[JobEvent::Ended(Cause::Reclaimed { by: 7 })], "reclaimed"),
            (0, &[PREEMPTED, CANCELLED], "cancelled"),
            (0, &[TIME_LIMIT, CANCELLED], "time-limit"),
            (0, &[PREEMPTED, JobEvent::HadFinished], "ok"),
            (3, &[PREEMPTED, JobEvent::HadFinished], "retry"),
            (3, &[CANCELLED, JobEvent::HadFinished], "failed"),
            (0, &[TIME_LIMIT, JobEvent::LeftoversEnded], "time-limit"),
        ] {
            let report = TryReport { status: Some(status), events: events.to_vec(), ..TryReport::default() };
            assert_eq!(word_for(report), word, "{status} after {}", serde_json::to_string(events).unwrap());
        }
    }

    #[test]
    fn a_shutdown_is_no_success_and_starts_no_retry() {
        for (status, word) in [(Some(0), "interrupted"), (Some(3), "interrupted"), (None, "paused")] {
            assert_eq!(word_for(TryReport { status, is_stopping: true, ..TryReport::default() }), word);
        }
    }

    #[test]
    fn a_job_that_has_not_started_fails_only_by_its_own_fault() {
        for (kind, word) in [
            (TryErrorKind::Request, "failed"),
            (TryErrorKind::Shortage, "delay"),
            (TryErrorKind::Host, "trouble"),
            (TryErrorKind::Signal, "paused"),
        ] {
            let error = TryError { kind, status: exit::FAILED, message: String::new() };
            assert_eq!(word_for(TryReport { error: Some(error), ..TryReport::default() }), word);
        }
    }
}
