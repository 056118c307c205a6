//! The variables through which a job learns its GPUs.

use super::Grant;
use crate::config::Config;
use crate::gpu::{Gpu, mask};
use crate::ledger::{Id, Variables};
use crate::text;

pub const ID: &str = "GPULOCK_ID";
const ORDER: &str = "CUDA_DEVICE_ORDER";
const ASSIGNED: &str = "GPU_ASSIGNED_ID";
const UUIDS: &str = "GPULOCK_UUIDS";
const SHARE: &str = "GPULOCK_SHARE";
const DIR: &str = "GPULOCK_DIR";
const SIMULATE: &str = "GPULOCK_SIMULATE";

/// Every variable that gpulock ever sets.
pub const NAMES: [&str; 8] = [mask::NAME, ORDER, ASSIGNED, UUIDS, ID, SHARE, DIR, SIMULATE];

fn variables(pairs: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// Numbers where they can be trusted, because several launchers and older PyTorch choke on UUIDs.
pub fn of(grant: &Grant, config: &Config, as_uuids: bool) -> Variables {
    let ids = text::join(grant.gpus.iter().map(Gpu::id), ",");
    let uuids = text::join(grant.claim.bids.iter().map(|bid| &bid.gpu), ",");
    let mut all = without_gpus(Some(grant.claim.id));
    all.extend(variables([
        (mask::NAME, Some(if as_uuids || !grant.numbers_hold { uuids.clone() } else { ids.clone() })),
        (ASSIGNED, Some(ids)),
        (UUIDS, Some(uuids)),
        (SHARE, grant.claim.share().map(|share| share.to_string())),
    ]));
    all.extend(pool(config));
    all
}

pub fn without_gpus(id: Option<Id>) -> Variables {
    let empty = || Some(String::new());
    let order = Some("PCI_BUS_ID".to_owned());
    variables([
        (mask::NAME, empty()),
        (ORDER, order),
        (ASSIGNED, empty()),
        (UUIDS, empty()),
        (ID, id.map(String::from)),
        (SHARE, None),
    ])
}

/// What leaves a script with no GPU after a failed hold. An earlier hold's id stays, for `release`.
pub fn after_failure() -> Variables {
    variables([(mask::NAME, Some(String::new())), (ASSIGNED, None), (UUIDS, None), (SHARE, None)])
}

/// A nested gpulock must find the same pool, though it is not given our flags and may run in another folder.
fn pool(config: &Config) -> Variables {
    let relative = std::env::var_os(DIR).is_some_and(|dir| std::path::Path::new(&dir).is_relative());
    let dir = config.dir.as_ref().filter(|_| config.flags.dir.is_some() || relative).and_then(|dir| dir.to_str());
    let passed_on = [(DIR, dir.map(str::to_owned)), (SIMULATE, config.flags.simulate.map(|count| count.to_string()))];
    variables(passed_on.into_iter().filter(|(_, value)| value.is_some()))
}

/// The present values of the variables that a reservation would change.
pub fn present(config: &Config) -> Variables {
    let names = without_gpus(None).into_keys().chain(pool(config).into_keys());
    names.map(|name| (name.clone(), std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))).collect()
}
