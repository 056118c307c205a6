//! What a waiter tells its user: one line on why, and on a terminal a live one on how long.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::attempt::Blockage;
use super::pool::Pool;
use super::scope::Scope;
use super::waiter::Waiter;
use crate::plan::Observation;
use crate::plan::planner;
use crate::plan::reason::reason;
use crate::{text, units};

/// In a longer queue, an exact place is not worth reading every ticket at each arrival.
const MAX_COUNTED: usize = 20;

pub struct WaitNotice {
    quiet: bool,
    since: Instant,
    announced: bool,
    told_of_no_room: bool,
    /// The live line is wanted: we have announced the wait, on a terminal.
    live: bool,
    drawn: bool,
    /// How many were ahead, and when to count again.
    ahead: Option<(usize, Instant)>,
}

impl WaitNotice {
    pub fn new(quiet: bool) -> WaitNotice {
        WaitNotice {
            quiet,
            since: Instant::now(),
            announced: false,
            told_of_no_room: false,
            live: false,
            drawn: false,
            ahead: None,
        }
    }

    pub fn has_announced(&self) -> bool {
        self.announced
    }

    /// `length` is roughly that of the queue.
    pub fn announce(&mut self, scope: &Scope, waiter: &Waiter, blockage: &Blockage, length: usize) -> Result<()> {
        self.announced = true;
        if !self.quiet {
            text::say(&format!("waiting for {}: {}", wanted(&scope.pool), explain(scope, waiter, blockage, length)?));
            self.live = text::can_redraw(io::stderr());
        }
        Ok(())
    }

    /// For a lock folder that has no room even for a name.
    pub fn announce_no_room(&mut self, error: &anyhow::Error) {
        if !std::mem::replace(&mut self.told_of_no_room, true) && !self.quiet {
            text::say(&format!("waiting for room in the lock folder: {error}"));
        }
    }

    pub fn refusal(&self, scope: &Scope, waiter: &Waiter, blockage: &Blockage, length: usize) -> Result<String> {
        if self.quiet {
            return Ok(String::new());
        }
        let (wanted, why) = (wanted(&scope.pool), explain(scope, waiter, blockage, length)?);
        Ok(match waiter.request.timeout.filter(|timeout| !timeout.is_zero()).map(humantime::format_duration) {
            Some(timeout) => {
                format!("did not get {wanted} within {timeout}: {why}\nTry again later, or raise --timeout.")
            }
            None => format!("cannot get {wanted} now: {why}\nTry again later, or let gpulock wait."),
        })
    }

    /// Updates the live line, and returns when to do so next.
    pub fn redraw(&mut self, scope: &Scope, waiter: &Waiter, length: usize) -> Result<Option<Instant>> {
        if !self.live {
            return Ok(None);
        }
        let now = Instant::now();
        // A background job would scribble over the prompt, or be stopped for trying.
        if nix::unistd::tcgetpgrp(io::stderr()).is_ok_and(|group| group != nix::unistd::getpgrp()) {
            return Ok(None);
        }
        // Counting costs more the longer the queue is, so it is then done less often.
        let (ahead, _) = match self.ahead {
            Some(counted) if now < counted.1 => counted,
            _ => *self.ahead.insert((count_ahead(scope, waiter)?, now + Duration::from_millis(200 * length as u64))),
        };
        let waited = humantime::format_duration(Duration::from_secs(self.since.elapsed().as_secs()));
        let line = format!("gpulock: place {} in the queue, waited {waited}", ahead + 1);
        let columns = terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
        let _ = io::stderr().write_all(format!("\r{}\x1b[K", text::fit(&line, columns.saturating_sub(1))).as_bytes());
        self.drawn = true;
        Ok((length < 50).then(|| now + Duration::from_secs(1)))
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.drawn) {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

fn wanted(pool: &Pool) -> String {
    let gpus = match pool.count == pool.candidates.len() && pool.count <= 4 {
        true => format!("GPU {}", text::join(pool.candidates.iter().map(|candidate| candidate.gpu.id()), ",")),
        false => text::count(pool.count, "GPU"),
    };
    pool.share().map_or(gpus.clone(), |share| format!("{} of {gpus}", units::show_share(share)))
}

fn explain(scope: &Scope, waiter: &Waiter, blockage: &Blockage, length: usize) -> Result<String> {
    let queue = match length {
        0 => String::new(),
        1..=MAX_COUNTED => match count_ahead(scope, waiter)? {
            0 => String::new(),
            ahead => format!("; {ahead} ahead in the queue"),
        },
        _ => format!("; {length} in the queue"),
    };
    Ok(format!("{}{queue}{}", reason(&blockage.seen, &blockage.plan, blockage.me, &scope.gpus), scope.mask_hint))
}

fn count_ahead(scope: &Scope, waiter: &Waiter) -> Result<usize> {
    let (ledger, me) = (&scope.ledger, waiter.place.id);
    let places = scope.places()?;
    let others = places.iter().filter(|place| place.id != me).filter_map(|place| ledger.queue_entry(place).transpose());
    let entries = others.chain([Ok(waiter.entry())]).collect::<Result<_>>()?;
    let world = Observation::of(ledger, scope.parent.as_ref(), entries, ledger.reservations()?).plan().world;
    Ok(planner::serving_order(&world).iter().position(|at| world.waiters[*at].id == me).unwrap_or(0))
}
