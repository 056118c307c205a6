//! From a request to GPUs in hand: observe the host, let `schedule` plan, then claim or sleep.

mod attempt;
pub mod environment;
pub mod lookout;
mod memory;
mod notice;
pub mod observe;
mod pool;
pub mod preemption;
pub mod reason;
mod request;
mod scope;
mod spot;
mod wait;

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

pub use request::{Applicant, Count, OutsideUse, Request, Submitted, TouchMode};

use crate::config::Config;
use crate::gpu::touch::{self, Touch};
use crate::gpu::{Gpu, Uuid};
use crate::ledger::{Claim, Holder, Id, Ledger};
use crate::text;
use lookout::Lookout;
use notice::Notice;
use scope::Scope;
use spot::Spot;
use wait::{Outcome, Wait};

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

pub fn reserve(config: &Config, request: &Request, applicant: &Applicant) -> Result<Grant> {
    request.check(&config.rules)?;
    let spot = Spot::new(request, applicant);
    let mut driver = config.driver();
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    let mut scope = Scope::new(config.clone(), request, applicant, &inventory)?;
    let lookout = Lookout::new(config, request, applicant, driver, scope.pool.uuids())?;
    let mut wait = Wait::new(spot, lookout, Notice::new(config.flags.quiet));
    loop {
        let faults = match wait.run(&scope)? {
            Outcome::Won(claim) => {
                let gpus: Vec<_> = claim.bids.iter().filter_map(|bid| inventory.find(&bid.gpu)).cloned().collect();
                wait.lookout.driver.rest();
                let (touches, faults) = touch(config, request, &gpus, scope.parent.is_some())?;
                if faults.is_empty() {
                    let ancestors = scope.parent.as_ref().map(Holder::lineage).unwrap_or_default();
                    let (priority, indices_are_stable) = (request.priority, wait.lookout.indices_are_stable);
                    return Ok(Grant {
                        time_limit: scope.time_limit(request),
                        ledger: scope.ledger,
                        claim,
                        gpus,
                        ancestors,
                        priority,
                        indices_are_stable,
                        touches,
                        status_from_parent: applicant.submitted.and_then(|it| it.status_from_parent.try_clone().ok()),
                    });
                }
                wait.withdrawn.add(claim.release(&scope.ledger));
                faults
            }
            Outcome::Faulty(gpu, why) => vec![(gpu, why)],
            Outcome::Outdated => Vec::new(),
        };
        faults.iter().for_each(|(gpu, why)| inventory.mark_faulty(gpu, why.clone()));
        let settings = scope.changed_settings().unwrap_or_else(|| scope.settings.clone());
        // A parent that only we keep alive must be let go of before we look for one again.
        drop(scope);
        scope = Scope::new(settings, request, applicant, &inventory)?;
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
            touch::Outcome::Open(touch) if mode == TouchMode::Keep && !gpu.exclusive_process => kept.push(touch),
            touch::Outcome::Open(touch) => brief.push(touch),
            // A GPU that others have filled shows as taken already.
            touch::Outcome::Occupied(_) if expects_company => {}
            touch::Outcome::Occupied(why) | touch::Outcome::Failed(why) => {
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
