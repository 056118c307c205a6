//! One request's way from its arrival to its GPUs. [`reserve`] tells the whole story. Read the files in this order:
//!
//! 1. `request`: what is asked for, and by whom.
//! 2. `scope` and `pool`: which queue the request is in, and which GPUs could ever serve it.
//! 3. `wait`: the loop that tries, joins the queue and sleeps. It uses `waiter` for our ticket, `ring` to wake other
//!    processes, and `position` and `notice` to tell the user.
//! 4. `attempt`: one try at taking the GPUs. It asks `crate::plan` whose turn it is. It asks `obstacles` and `memory`
//!    what is in the way outside gpulock. Their readings come through `driver_reader`.
//! 5. `environment`: the variables that tell the job which GPUs it got.

mod attempt;
mod driver_reader;
pub mod environment;
mod memory;
mod notice;
mod obstacles;
mod pool;
mod position;
mod request;
mod ring;
mod scope;
mod wait;
mod waiter;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub use pool::Pool;
pub use request::{Count, OutsideUse, Request, Requester, Submitted, TouchMode};

use crate::config::Config;
use crate::gpu::touch::{self, Touch, TouchResult};
use crate::gpu::{Gpu, Uuid, mask};
use crate::ledger::{Claim, Holder, Id, Ledger};
use crate::sys::channel::Channel;
use crate::text;
use notice::WaitNotice;
use obstacles::ObstacleFinder;
use scope::Scope;
use wait::{WaitEnd, WaitLoop};
use waiter::Waiter;

/// A new reservation, with all that its command and its keeper need to know.
pub struct Grant {
    pub ledger: Arc<Ledger>,
    pub claim: Box<Claim>,
    pub gpus: Vec<Gpu>,
    /// The reservations that this one is nested in, outermost first.
    pub ancestors: Vec<Id>,
    pub priority: i32,
    pub time_limit: Option<Duration>,
    /// This and the next follow the host's rules as they were at the grant.
    pub reclaim_after: Option<Duration>,
    pub grace: Duration,
    /// Whether CUDA_VISIBLE_DEVICES can safely name the GPUs by number.
    pub indices_are_stable: bool,
    /// The CUDA contexts that stay open while the job runs.
    pub touches: Vec<Touch>,
    /// See [`Submitted::to_supervisor`]. Only a submitted job has this.
    pub to_supervisor: Option<Arc<Channel>>,
}

impl Grant {
    /// Whether all that the cards do is this job's work. That is not so for a share, a nested run or a MIG slice.
    pub fn has_whole_cards(&self) -> bool {
        self.ancestors.is_empty() && self.claim.share().is_none() && self.gpus.iter().all(|gpu| gpu.slice.is_none())
    }
}

/// Fails if `reserve` would refuse the request at once. It takes no GPU and no place in the queue.
pub fn check(config: &Config, request: &Request) -> Result<()> {
    request.check(&config.rules)?;
    let inventory = config.driver().inventory(&mut || Ok(()))?;
    Scope::new(config.clone(), request, mask::inherited().as_deref(), &inventory)?;
    if request.touch.is_some() && !config.source.is_simulated() {
        touch::check_possible(config.driver_timeout)?;
    }
    Ok(())
}

/// Waits for GPUs that serve the request, and claims them.
///
/// If a card turns out to be faulty, or the scope is outdated, the wait goes on in a new scope.
pub fn reserve(config: &Config, request: &Request, requester: &Requester) -> Result<Grant> {
    request.check(&config.rules)?;
    let waiter = Waiter::new(request, requester);
    let mut driver = config.driver();
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    let mut scope = Scope::new(config.clone(), request, requester.mask.as_deref(), &inventory)?;
    let finder = ObstacleFinder::new(config, request, requester, driver, scope.pool.uuids())?;
    let mut wait = WaitLoop::new(waiter, finder, WaitNotice::new(config.flags.quiet));
    loop {
        let faults = match wait.run(&scope)? {
            WaitEnd::Won(claim) => {
                let gpus: Vec<_> = claim.bids.iter().filter_map(|bid| inventory.find(&bid.gpu)).cloned().collect();
                wait.finder.reader.driver.stop_helper();
                let Touched { touches, faults } = touch(config, request, &gpus, scope.parent.is_some())?;
                if faults.is_empty() {
                    let ancestors = scope.parent.as_ref().map(Holder::lineage).unwrap_or_default();
                    return Ok(Grant {
                        time_limit: scope.time_limit(request),
                        reclaim_after: scope.settings.rules.reclaim_after(request.reclaim_after),
                        grace: scope.settings.rules.grace,
                        ledger: scope.ledger,
                        claim,
                        gpus,
                        ancestors,
                        priority: request.priority,
                        indices_are_stable: wait.finder.indices_are_stable,
                        touches,
                        to_supervisor: requester.submitted.map(|submitted| submitted.to_supervisor.clone()),
                    });
                }
                wait.withdrawn.add(claim.release(&scope.ledger));
                faults
            }
            WaitEnd::Faulty(gpu, why) => vec![(gpu, why)],
            WaitEnd::Outdated => Vec::new(),
        };
        for (gpu, why) in &faults {
            inventory.mark_faulty(gpu, why.clone());
        }
        let settings = scope.settings.if_changed().unwrap_or_else(|| scope.settings.clone());
        // The old scope may be all that keeps our parent alive. So drop it before the new scope looks for a parent.
        drop(scope);
        scope = Scope::new(settings, request, requester.mask.as_deref(), &inventory)?;
        if !config.flags.quiet {
            for (gpu, why) in &faults {
                text::say(&format!("passing over GPU {}: {why}", inventory.find(gpu).map(Gpu::id).unwrap_or_default()));
            }
        }
    }
}

#[derive(Default)]
struct Touched {
    /// The contexts to keep open. Empty if any card failed.
    touches: Vec<Touch>,
    /// The cards that failed, and why.
    faults: Vec<(Uuid, String)>,
}

/// Tests each GPU by opening a CUDA context on it, if the request asks for that.
fn touch(config: &Config, request: &Request, gpus: &[Gpu], is_nested: bool) -> Result<Touched> {
    let Some(mode) = request.touch.filter(|_| !config.source.is_simulated()) else { return Ok(Touched::default()) };
    let expects_other_users = is_nested || request.share.is_some() || request.outside_use != OutsideUse::Avoided;
    let uuids: Vec<_> = gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect();
    let mut kept = Vec::new();
    let mut to_close = Vec::new();
    let mut faults = Vec::new();
    for ((outcome, uuid), gpu) in touch::open(&uuids, config.driver_timeout)?.into_iter().zip(uuids).zip(gpus) {
        match outcome {
            // In exclusive-process mode, a kept context would lock the command out.
            TouchResult::Open(touch) if mode == TouchMode::Keep && !gpu.exclusive_process => kept.push(touch),
            TouchResult::Open(touch) => to_close.push(touch),
            // Other processes have filled this GPU, so it already shows as taken without our context.
            TouchResult::Occupied(_) if expects_other_users => {}
            TouchResult::Occupied(why) | TouchResult::Failed(why) => {
                faults.push((uuid, format!("it failed the touch: {why}")))
            }
        }
    }
    if !faults.is_empty() {
        to_close.append(&mut kept);
    }
    touch::close(to_close);
    Ok(Touched { touches: kept, faults })
}
