//! What a waiter tells its user: one line on why, and on a terminal a live one on how long.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::placement::{Outside, Slot};
use super::pool::Pool;
use super::request::Request;
use crate::ledger::{Ledger, Place, Reservation, Stage};
use crate::{sys, text, units};

const MAX_NAMED: usize = 4;

pub struct Notice {
    quiet: bool,
    pub stale_mask: String,
    since: Instant,
    announced: bool,
    /// The live line is wanted: we have announced the wait, on a terminal.
    live: bool,
    drawn: bool,
    /// How many were ahead, and when to count again.
    ahead: Option<(usize, Instant)>,
}

impl Notice {
    pub fn new(quiet: bool) -> Notice {
        Notice {
            quiet,
            stale_mask: String::new(),
            since: Instant::now(),
            announced: false,
            live: false,
            drawn: false,
            ahead: None,
        }
    }

    /// Speaks only the first time.
    pub fn announce(&mut self, pool: &Pool, why: impl FnOnce() -> Result<String>) -> Result<()> {
        if !self.quiet && !std::mem::replace(&mut self.announced, true) {
            text::say(&format!("waiting for {}: {}{}", wanted(pool), why()?, self.stale_mask));
            self.live = text::can_redraw(io::stderr());
        }
        Ok(())
    }

    pub fn refusal(&self, request: &Request, pool: &Pool, why: &str) -> String {
        let why = format!("{why}{}", self.stale_mask);
        match request.patience().filter(|patience| !patience.is_zero()) {
            _ if self.quiet => String::new(),
            Some(patience) => format!(
                "did not get {} within {}: {why}\nTry again later, or raise --timeout.",
                wanted(pool),
                humantime::format_duration(patience)
            ),
            None => format!("cannot get {} now: {why}\nTry again later, or let gpulock wait.", wanted(pool)),
        }
    }

    /// Updates the live line, and returns when to do so next. `depth` is roughly how many are ahead.
    pub fn redraw(&mut self, depth: usize, count_ahead: impl FnOnce() -> Result<usize>) -> Result<Option<Instant>> {
        if !self.live {
            return Ok(None);
        }
        let now = Instant::now();
        // A background job would scribble over the prompt, or be stopped for trying.
        if nix::unistd::tcgetpgrp(io::stderr()).is_ok_and(|group| group != nix::unistd::getpgrp()) {
            return Ok(Some(now + Duration::from_secs(2)));
        }
        // Counting costs more the deeper we are, so the deep count less often.
        let (ahead, _) = match self.ahead {
            Some(counted) if now < counted.1 => counted,
            _ => {
                let ahead = count_ahead()?;
                *self.ahead.insert((ahead, now + Duration::from_millis(200 * ahead as u64)))
            }
        };
        let line = format!("gpulock: place {} in the queue, waited {}", ahead + 1, clock(self.since.elapsed()));
        let columns = terminal_size::terminal_size_of(io::stderr()).map_or(80, |(width, _)| usize::from(width.0));
        let _ = io::stderr().write_all(format!("\r{}\x1b[K", text::fit(&line, columns.saturating_sub(1))).as_bytes());
        self.drawn = true;
        Ok(Some(now + Duration::from_secs(if depth < 50 { 1 } else { 10 })))
    }

    pub fn clear(&mut self) {
        if std::mem::take(&mut self.drawn) {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
    }
}

fn clock(waited: Duration) -> String {
    humantime::format_duration(Duration::from_secs(waited.as_secs())).to_string()
}

fn wanted(pool: &Pool) -> String {
    let gpus = match pool.count == pool.candidates.len() && pool.count <= MAX_NAMED {
        true => format!("GPU {}", text::join(pool.candidates.iter().map(|candidate| candidate.gpu.id()), ",")),
        false => text::count(pool.count, "GPU"),
    };
    pool.share().map_or(gpus.clone(), |share| format!("{} of {gpus}", units::show_share(share)))
}

pub fn count_ahead(ledger: &Ledger, place: &Place) -> Result<usize> {
    ledger.places_ahead_of(place)?.into_iter().map(|place| Ok(usize::from(ledger.waiter(place)?.is_some()))).sum()
}

/// Who is in the way, in one line.
pub fn explain(ledger: &Ledger, pool: &Pool, slots: &[Slot], rivals: &[Reservation], place: &Place) -> Result<String> {
    let ids = |has: &dyn Fn(&crate::gpu::Uuid) -> bool| {
        text::join(
            pool.candidates.iter().filter(|candidate| has(&candidate.uuid)).map(|candidate| candidate.gpu.id()),
            ",",
        )
    };
    let mut parts = Vec::new();
    for slot in slots {
        let id = ids(&|gpu| *gpu == slot.gpu);
        match &slot.outside {
            Outside::Busy(why) => parts.push(format!("GPU {id} is busy, {why}")),
            _ if slot.locked => {
                let pid = ledger.locked(&[&slot.gpu]).pop().and_then(|(_, pid)| pid);
                parts.push(format!(
                    "GPU {id} is locked by {}",
                    pid.map_or("another process".to_owned(), sys::procfs::describe)
                ));
            }
            _ => {}
        }
    }
    let mut held: Vec<_> =
        rivals.iter().map(|rival| (ids(&|gpu| rival.holder.claims.contains_key(gpu)), rival)).collect();
    held.sort_by(|a, b| a.0.cmp(&b.0));
    let more = (parts.len() + held.len()).saturating_sub(MAX_NAMED);
    parts.extend(held.iter().take(MAX_NAMED).map(|(ids, rival)| format!("GPU {ids} is held by {}", describe(rival))));
    parts.truncate(MAX_NAMED);
    parts.extend((more > 0).then(|| format!("{more} more in `gpulock status`")));

    // Far back, an exact count is not worth opening every ticket.
    let listed = ledger.places_ahead_of(place)?.len();
    let ahead = if listed > 20 { listed } else { count_ahead(ledger, place)? };
    parts.extend((ahead > 0).then(|| format!("{ahead} ahead in the queue")));
    Ok(if parts.is_empty() { "others are taking the GPUs".to_owned() } else { parts.join("; ") })
}

fn describe(rival: &Reservation) -> String {
    let user = sys::user_name(rival.holder.owner);
    let Some(label) = &rival.label else { return user };
    let command = text::fit(&text::inert(&label.job.command), 30);
    match rival.stage {
        Stage::Lingering => {
            format!("{user} (lingering after {command}, pid {}; id {})", label.job.pid, rival.holder.id)
        }
        _ => format!("{user} ({command}, pid {})", label.job.pid),
    }
}
