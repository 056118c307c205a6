//! What a waiter tells its user. One line says why it waits, and for how long. On a terminal, a *live line* then shows
//! its progress.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::attempt::Blockage;
use super::pool::Pool;
use super::position::{MAX_COUNTED, MAX_ESTIMATED, Position, may_have_estimate};
use super::scope::Scope;
use super::waiter::Waiter;
use crate::plan::reason::reason;
use crate::{sys, text, units};

/// In a longer queue, the live line is drawn only when the waiter wakes anyway.
const MAX_TICKING: usize = 50;

/// Prints the messages of one wait, and remembers which it has printed.
pub struct WaitNotice {
    quiet: bool,
    since: Instant,
    has_announced: bool,
    has_announced_no_room: bool,
    /// Whether the live line is wanted: the wait has been announced, on a terminal.
    is_live: bool,
    is_drawn: bool,
    /// What the live line shows, and when to read that again.
    position: Option<(Position, Instant)>,
}

// In each method, `queue_length` need not be exact.
impl WaitNotice {
    pub fn new(quiet: bool) -> WaitNotice {
        WaitNotice {
            quiet,
            since: Instant::now(),
            has_announced: false,
            has_announced_no_room: false,
            is_live: false,
            is_drawn: false,
            position: None,
        }
    }

    pub fn has_announced(&self) -> bool {
        self.has_announced
    }

    /// Prints why we wait, and when we expect to start.
    pub fn announce(&mut self, scope: &Scope, waiter: &Waiter, blockage: &Blockage, queue_length: usize) -> Result<()> {
        self.has_announced = true;
        if self.quiet {
            return Ok(());
        }
        let may_have_estimate = may_have_estimate(&blockage.seen);
        let is_worth_reading = queue_length <= if may_have_estimate { MAX_ESTIMATED } else { MAX_COUNTED };
        let is_worth_reading = is_worth_reading && !has_parked_jobs(scope);
        let position = is_worth_reading.then(|| Position::read(scope, waiter, true)).transpose()?;
        let start = match position.and_then(|position| position.starts) {
            Some(starts) => format!("; {}", expected_start(starts)),
            // The reason then says how to start now.
            None if blockage.wait.would_start_with.is_some() => String::new(),
            None if may_have_estimate && position.is_none() => "; see `gpulock status` for its start".to_owned(),
            None => "; start time unknown".to_owned(),
        };
        let why = explain(scope, blockage, position, queue_length);
        text::say(&format!("waiting for {}: {why}{start}{}", wanted(&scope.pool), scope.mask_hint));
        self.is_live = text::can_redraw(io::stderr());
        Ok(())
    }

    /// Says, once, that the lock folder has no inode left for a ticket.
    pub fn announce_no_room(&mut self, error: &anyhow::Error) {
        if !self.has_announced_no_room && !self.quiet {
            text::say(&format!("waiting for room in the lock folder: {error}"));
        }
        self.has_announced_no_room = true;
    }

    /// The message of a waiter that gives up.
    pub fn refusal(&self, scope: &Scope, waiter: &Waiter, blockage: &Blockage, queue_length: usize) -> Result<String> {
        if self.quiet {
            return Ok(String::new());
        }
        let position =
            (1..=MAX_COUNTED).contains(&queue_length).then(|| Position::read(scope, waiter, false)).transpose()?;
        let wanted = wanted(&scope.pool);
        let why = explain(scope, blockage, position, queue_length) + &scope.mask_hint;
        Ok(match waiter.request.timeout.filter(|timeout| !timeout.is_zero()) {
            Some(timeout) => {
                let timeout = units::show_exact_duration(timeout);
                format!("did not get {wanted} within {timeout}: {why}\nTry again later, or raise --timeout.")
            }
            None if blockage.wait.preempts.is_empty() => {
                format!("cannot get {wanted} now: {why}\nTry again later, or let gpulock wait.")
            }
            None => format!(
                "cannot get {wanted} now: {why}\n\
                 A job gives way only to a job that waits. Let it wait, as with --timeout {}.",
                units::show_exact_duration(scope.settings.rules.grace + Duration::from_secs(30))
            ),
        })
    }

    /// Updates the live line, and returns when to do so next.
    pub fn redraw(&mut self, scope: &Scope, waiter: &Waiter, queue_length: usize) -> Result<Option<Instant>> {
        // A background job would scribble over the prompt, or be stopped for trying.
        let is_in_background = || nix::unistd::tcgetpgrp(io::stderr()).is_ok_and(|it| it != nix::unistd::getpgrp());
        if !self.is_live || is_in_background() {
            return Ok(None);
        }
        let now = Instant::now();
        let position = match self.position {
            Some((position, read_again_at)) if now < read_again_at => position,
            _ => {
                let position = Position::read(scope, waiter, true)?;
                // Reading the position costs more in a longer queue, so it is done less often there.
                self.position = Some((position, Instant::now() + Duration::from_millis(200 * queue_length as u64)));
                position
            }
        };
        let waited = units::show_exact_duration(Duration::from_secs(self.since.elapsed().as_secs()));
        let mut line = format!("gpulock: place {} in the queue, waited {waited}", position.ahead + 1);
        if let Some(starts) = position.starts {
            line += &format!(", {}", expected_start(starts));
        }
        let columns = terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
        let _ = io::stderr().write_all(format!("\r{}\x1b[K", text::fit(&line, columns.saturating_sub(1))).as_bytes());
        self.is_drawn = true;
        Ok((queue_length < MAX_TICKING).then(|| now + Duration::from_secs(1)))
    }

    /// Erases the live line.
    pub fn clear(&mut self) {
        if std::mem::take(&mut self.is_drawn) {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

fn expected_start(starts: Duration) -> String {
    match starts.saturating_sub(sys::uptime()) {
        left if left < Duration::from_secs(1) => "expected to start shortly".to_owned(),
        left => format!("expected to start in {}", units::show_duration(left)),
    }
}

/// What the request waits for, such as "GPU 0,1" or "2 GPUs".
fn wanted(pool: &Pool) -> String {
    let gpus = if pool.count == pool.candidates.len() && pool.count <= 4 {
        format!("GPU {}", text::join(pool.candidates.iter().map(|candidate| candidate.gpu.id()), ","))
    } else {
        text::count(pool.count, "GPU")
    };
    match pool.share() {
        Some(share) => format!("{} of {gpus}", units::show_share(share)),
        None => gpus,
    }
}

/// The reason, and how many others wait.
fn explain(scope: &Scope, blockage: &Blockage, position: Option<Position>, queue_length: usize) -> String {
    let why = reason(&blockage.seen, &blockage.plan, blockage.my_entry(), &scope.gpus);
    match position {
        Some(Position { ahead: 0, .. }) => why,
        Some(Position { ahead, .. }) => format!("{why}; {ahead} ahead in the queue"),
        None if queue_length == 0 => why,
        None if has_parked_jobs(scope) => format!("{why}; {queue_length} or more in the queue"),
        None => format!("{why}; {queue_length} in the queue"),
    }
}

/// Whether the queue is longer than its tickets show.
fn has_parked_jobs(scope: &Scope) -> bool {
    scope.ledger.backlog_owners().is_ok_and(|owners| !owners.is_empty())
}
