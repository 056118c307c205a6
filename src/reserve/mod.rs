//! From a request to GPUs in hand: observe the host, let `schedule` plan, then claim or sleep.

mod attempt;
pub mod environment;
mod memory;
mod notice;
mod obstacles;
mod pool;
mod request;
mod ring;
mod scope;
mod wait;
mod waiter;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub use request::{Count, OutsideUse, Request, Requester, Submitted, TouchMode};

use crate::config::Config;
use crate::gpu::touch::{self, Touch, TouchResult};
use crate::gpu::{Gpu, Uuid};
use crate::ledger::{Claim, Holder, Id, Ledger};
use crate::text;
use notice::WaitNotice;
use obstacles::ObstacleFinder;
use scope::Scope;
use wait::{WaitEnd, WaitLoop};
use waiter::Waiter;

pub struct Grant {
    pub ledger: Arc<Ledger>,
    pub claim: Box<Claim>,
    pub gpus: Vec<Gpu>,
    /// The reservations that it is nested in, outermost first.
    pub ancestors: Vec<Id>,
    pub priority: i32,
    pub time_limit: Option<Duration>,
    pub indices_are_stable: bool,
    pub touches: Vec<Touch>,
    /// Only for a submitted job.
    pub status_from_parent: Option<UnixStream>,
}

pub fn reserve(config: &Config, request: &Request, requester: &Requester) -> Result<Grant> {
    request.check(&config.rules)?;
    let waiter = Waiter::new(request, requester);
    let mut driver = config.driver();
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    let mut scope = Scope::new(config.clone(), request, requester, &inventory)?;
    let finder = ObstacleFinder::new(config, request, requester, driver, scope.pool.uuids())?;
    let mut wait = WaitLoop::new(waiter, finder, WaitNotice::new(config.flags.quiet));
    loop {
        let faults = match wait.run(&scope)? {
            WaitEnd::Won(claim) => {
                let gpus: Vec<_> = claim.bids.iter().filter_map(|bid| inventory.find(&bid.gpu)).cloned().collect();
                wait.finder.driver.stop_helper();
                let (touches, faults) = touch(config, request, &gpus, scope.parent.is_some())?;
                if faults.is_empty() {
                    let ancestors = scope.parent.as_ref().map(Holder::lineage).unwrap_or_default();
                    let (priority, indices_are_stable) = (request.priority, wait.finder.indices_are_stable);
                    return Ok(Grant {
                        time_limit: scope.time_limit(request),
                        ledger: scope.ledger,
                        claim,
                        gpus,
                        ancestors,
                        priority,
                        indices_are_stable,
                        touches,
                        status_from_parent: requester.submitted.and_then(|it| it.status_from_parent.try_clone().ok()),
                    });
                }
                wait.withdrawn.add(claim.release(&scope.ledger));
                faults
            }
            WaitEnd::Faulty(gpu, why) => vec![(gpu, why)],
            WaitEnd::Outdated => Vec::new(),
        };
        faults.iter().for_each(|(gpu, why)| inventory.mark_faulty(gpu, why.clone()));
        let settings = scope.changed_settings().unwrap_or_else(|| scope.settings.clone());
        // A parent that only we keep alive must be let go of before we look for one again.
        drop(scope);
        scope = Scope::new(settings, request, requester, &inventory)?;
        for (gpu, why) in faults.iter().filter(|_| !config.flags.quiet) {
            text::say(&format!("passing over GPU {}: {why}", inventory.find(gpu).map(Gpu::id).unwrap_or_default()));
        }
    }
}

type Touched = (Vec<Touch>, Vec<(Uuid, String)>);

/// Returns the contexts to keep, or else the cards that failed.
fn touch(config: &Config, request: &Request, gpus: &[Gpu], nested: bool) -> Result<Touched> {
    let Some(mode) = request.touch.filter(|_| !config.source.is_simulated()) else { return Ok(Touched::default()) };
    let expects_company = nested || request.share.is_some() || request.outside_use != OutsideUse::Avoided;
    let uuids: Vec<_> = gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect();
    let (mut kept, mut brief, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for ((outcome, uuid), gpu) in touch::open(&uuids, config.driver_timeout)?.into_iter().zip(uuids).zip(gpus) {
        match outcome {
            // In exclusive-process mode, a kept context would lock the command out.
            TouchResult::Open(touch) if mode == TouchMode::Keep && !gpu.exclusive_process => kept.push(touch),
            TouchResult::Open(touch) => brief.push(touch),
            // A GPU that others have filled shows as taken already.
            TouchResult::Occupied(_) if expects_company => {}
            TouchResult::Occupied(why) | TouchResult::Failed(why) => {
                faults.push((uuid, format!("it failed the touch: {why}")))
            }
        }
    }
    if !faults.is_empty() {
        brief.append(&mut kept);
    }
    touch::close(brief);
    Ok((kept, faults))
}
