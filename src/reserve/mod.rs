//! From a request to GPUs in hand.

pub mod environment;
mod notice;
mod placement;
mod pool;
mod request;
mod search;
mod waiting;

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::Result;

pub use placement::kept;
pub use request::Request;

use crate::config::Config;
use crate::gpu::touch::{self, Touch};
use crate::gpu::{Driver, Gpu, Inventory, Uuid, mask};
use crate::ledger::{Claim, Holder, Id, JobLabel, Kind, Ledger, Variables};
use crate::sys::process::Process;
use crate::{sys, text};
use notice::Notice;
use pool::Pool;
use request::TouchMode;

/// Who is asking.
pub struct Applicant<'a> {
    pub job: JobLabel,
    pub kind: Kind,
    /// The process that the reservation is for.
    pub process: &'a Process,
    /// The pool, as CUDA_VISIBLE_DEVICES.
    pub mask: Option<String>,
    pub before: Variables,
    /// Run once it is clear that there will be a wait, to fail before it and not after.
    pub before_waiting: &'a dyn Fn() -> Result<()>,
}

pub struct Grant {
    pub ledger: Ledger,
    pub claim: Box<Claim>,
    pub gpus: Vec<Gpu>,
    /// The reservations that it is nested in, outermost first.
    pub ancestors: Vec<Id>,
    pub priority: i32,
    pub indices_are_stable: bool,
    pub touches: Vec<Touch>,
}

/// What stays the same from a request's arrival to its grant.
struct Errand<'a> {
    config: &'a Config,
    request: &'a Request,
    applicant: &'a Applicant<'a>,
    arrival: Duration,
    deadline: Option<Instant>,
}

impl Errand<'_> {
    fn touch(&self) -> Option<TouchMode> {
        self.request.touch.filter(|_| !self.config.source.is_simulated())
    }

    /// Finds now the faults that would otherwise show only after the wait.
    fn rehearse(&self) -> Result<()> {
        (self.applicant.before_waiting)()?;
        self.touch().map_or(Ok(()), |_| touch::rehearse(self.config.driver_timeout))
    }
}

/// How one stay in the queue ends.
enum Outcome {
    Won {
        claim: Box<Claim>,
        indices_are_stable: bool,
    },
    /// This GPU turned out to be unusable, and why.
    Faulty(Uuid, String),
    /// The parent or the ticket has gone. Start again, with the same arrival.
    Displaced,
}

pub fn reserve(config: &Config, request: &Request, applicant: &Applicant) -> Result<Grant> {
    let deadline = request.patience().map(|patience| Instant::now() + patience);
    let errand = Errand { config, request, applicant, arrival: sys::uptime(), deadline };
    let mut driver = config.driver();
    let mut inventory = driver.inventory(&mut || Ok(()))?;
    let mask = applicant.mask.clone();
    let mut notice = Notice::new(config.flags.quiet);
    let mut faults: Vec<(Uuid, String)> = Vec::new();
    loop {
        let ledger = Ledger::create(config)?;
        ledger.make_lockfiles(&inventory.uuids());
        let (parent, _joined) = find_parent(&ledger, &inventory, mask.as_deref())?.unzip();
        // A parent's GPUs have passed this test, and under --confine their numbers have changed since.
        if parent.is_none() {
            inventory.exclude(&config.exclude);
        }
        notice.stale_mask = environment::stale_mask_hint(&ledger.holders()?, mask.as_deref());
        let pool = Pool::resolve(request, &inventory, mask.as_deref(), parent.as_ref())?;
        for (gpu, why) in faults.drain(..).filter(|_| !config.flags.quiet) {
            text::say(&format!("passing over GPU {}: {why}", inventory.find(&gpu).map(Gpu::id).unwrap_or_default()));
        }
        match waiting::wait(&errand, &ledger, &pool, parent.as_ref(), &mut driver, &mut notice)? {
            Outcome::Won { claim, indices_are_stable } => {
                let gpus: Vec<_> = claim.bids.iter().filter_map(|bid| inventory.find(&bid.gpu)).cloned().collect();
                let touches;
                (touches, faults) = touch(&errand, &mut driver, &gpus, parent.is_some())?;
                if faults.is_empty() {
                    return Ok(Grant {
                        ledger,
                        claim,
                        gpus,
                        ancestors: parent.as_ref().map(Holder::lineage).unwrap_or_default(),
                        indices_are_stable,
                        priority: request.priority,
                        touches,
                    });
                }
                claim.release(&ledger);
            }
            Outcome::Faulty(gpu, why) => faults.push((gpu, why)),
            Outcome::Displaced => std::thread::sleep(Id::new()?.jitter()),
        }
        faults.iter().for_each(|(gpu, why)| inventory.mark_faulty(gpu, why.clone()));
    }
}

/// The reservation that this job is nested in (invariant 10), and a descriptor that keeps it alive meanwhile.
fn find_parent(ledger: &Ledger, inventory: &Inventory, mask: Option<&str>) -> Result<Option<(Holder, File)>> {
    let ids = environment::inherited_ids();
    let Some(mask) = mask.filter(|_| !ids.is_empty()) else { return Ok(None) };
    let visible = mask::visible(mask, &inventory.gpus)?;
    let is_named =
        |holder: &Holder| visible.iter().flat_map(|gpu| &gpu.uuid).any(|uuid| holder.claims.contains_key(uuid));
    let mut holders = ledger.holders()?;
    holders.retain(|holder| holder.owner == sys::uid() && is_named(holder));
    let mut live = ids.iter().filter_map(|id| holders.iter().find(|holder| holder.id == *id));
    Ok(live.find_map(|parent| Some((parent.clone(), ledger.join(parent.id)?))))
}

type Touched = (Vec<Touch>, Vec<(Uuid, String)>);

/// Returns the contexts to keep, or else the cards that failed.
fn touch(errand: &Errand, driver: &mut Driver, gpus: &[Gpu], nested: bool) -> Result<Touched> {
    let Some(mode) = errand.touch() else { return Ok(Touched::default()) };
    let expects_company = nested || errand.request.share.is_some() || errand.request.ignore_busy;
    driver.rest();
    let uuids: Vec<_> = gpus.iter().filter_map(|gpu| gpu.uuid.clone()).collect();
    let (mut kept, mut brief, mut faults) = (Vec::new(), Vec::new(), Vec::new());
    for ((outcome, uuid), gpu) in touch::open(&uuids, errand.config.driver_timeout)?.into_iter().zip(uuids).zip(gpus) {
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
