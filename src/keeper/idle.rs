//! Notices when a reservation has not been on its GPUs for a time (invariant 4).

use std::cell::Cell;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Attribution, Family};
use crate::config::Config;
use crate::gpu::{BusyRule, Client, Detail, Driver, Usage, Uuid};
use crate::ledger::{Claim, Id, Ledger};
use crate::sys::fork::Helper;

/// It runs in a helper, so that a hung driver never makes the keeper miss the job's end.
pub struct Watch {
    helper: Helper,
    /// Once it has spoken or ended: whether it spoke.
    verdict: Cell<Option<bool>>,
}

impl Watch {
    pub fn start(config: &Config, ledger: &Ledger, claim: &Claim, limit: Duration) -> Option<Watch> {
        let gpus: Vec<_> = claim.bids.iter().map(|bid| bid.gpu.clone()).collect();
        let helper = Helper::spawn(c"gpulock-idle", &ledger.fds(), |line| {
            let pause = (limit / 10).clamp(Duration::from_millis(50), Duration::from_secs(2));
            let (mut driver, mut last_used) = (config.driver(), Instant::now());
            loop {
                // What cannot be told counts as use: a GPU is never freed on a guess.
                let used = is_used(config, ledger, &mut driver, claim.id, &gpus).unwrap_or(true);
                if used {
                    last_used = Instant::now();
                } else if last_used.elapsed() >= limit {
                    return line.send(&());
                }
                std::thread::sleep(pause);
            }
        });
        helper.ok().map(|helper| Watch { helper, verdict: Cell::new(None) })
    }

    fn verdict(&self) -> Option<bool> {
        if self.verdict.get().is_none() && self.helper.has_reply_by(Instant::now()) {
            self.verdict.set(Some(self.helper.line.receive::<()>().is_some()));
        }
        self.verdict.get()
    }

    pub fn has_fired(&self) -> bool {
        self.verdict() == Some(true)
    }

    pub fn has_died(&self) -> bool {
        self.verdict() == Some(false)
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.helper.as_fd()
    }
}

fn is_used(config: &Config, ledger: &Ledger, driver: &mut Driver, id: Id, gpus: &[Uuid]) -> Result<bool> {
    let reading = driver.read(gpus, Detail::Busy, &mut || Ok(()))?;
    let mut reservations = ledger.reservations()?;
    reservations.retain(|r| r.holder.id == id || r.holder.ancestors.contains(&id));
    let families: Vec<_> = reservations.iter().map(|r| Family::of(ledger, r)).collect();
    let is_on = |usage: &Usage| shows_use(&config.busy, usage, &families.iter().collect::<Vec<_>>());
    Ok(families.is_empty() || reading.usage.iter().any(|usage| usage.as_ref().map_or(true, is_on)))
}

/// Whether these families are, or may be, on a GPU. A touch context is not use.
pub fn shows_use(rule: &BusyRule, usage: &Usage, families: &[&Family]) -> bool {
    let touches: Vec<_> = families.iter().flat_map(|family| &family.touches).copied().collect();
    let attributed = |client: &Client| Family::attribute(families.iter().copied(), client.pid);
    let is_touch = |client: &Client| touches.contains(&client.pid);
    // In a container the driver may list the touch under the host's pid for it.
    let unlisted_touch = !touches.is_empty() && !usage.processes.iter().any(is_touch);
    let disguised = usage
        .processes
        .iter()
        .find(|client| unlisted_touch && rule.counts(client) && attributed(client) == Attribution::Unknown);
    let is_not_ours = |client: &Client| {
        is_touch(client)
            || disguised.is_some_and(|touch| touch.pid == client.pid)
            || attributed(client) == Attribution::Outside
    };
    // A process of the job's own is use even if it only draws.
    usage.may_hide_processes
        || usage.processes.iter().any(|client| !is_touch(client) && matches!(attributed(client), Attribution::To(_)))
        || rule.reason(usage, is_not_ours).is_some()
}
