//! The variables through which a job learns its GPUs.

use super::Grant;
use crate::config::{self, Config};
use crate::gpu::{Gpu, mask};
pub use crate::job::ID;
use crate::job::{self, PARENTS};
use crate::ledger::{Holder, Id, Variables};
use crate::text;

const ORDER: &str = "CUDA_DEVICE_ORDER";
pub const ASSIGNED: &str = "GPU_ASSIGNED_ID";
const UUIDS: &str = "GPULOCK_UUIDS";
const SHARE: &str = "GPULOCK_SHARE";
const DIR: &str = "GPULOCK_DIR";
const SIMULATE: &str = "GPULOCK_SIMULATE";

/// Every variable that gpulock ever sets.
const NAMES: [&str; 9] = [mask::NAME, ORDER, ASSIGNED, UUIDS, ID, PARENTS, SHARE, DIR, SIMULATE];

fn variables(pairs: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Variables {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}

/// The variables for a job that has been granted GPUs.
///
/// The mask names GPUs by number where that is safe, because several launchers and older PyTorch fail on UUIDs.
pub fn for_grant(grant: &Grant, config: &Config, as_uuids: bool) -> Variables {
    let ids = text::join(grant.gpus.iter().map(Gpu::id), ",");
    let uuids = text::join(grant.claim.bids.iter().map(|bid| &bid.gpu), ",");
    let for_mask = text::join(grant.claim.bids.iter().map(|bid| bid.gpu.for_mask()), ",");
    let mut all = without_gpus(Some(grant.claim.id));
    all.extend(variables([
        (mask::NAME, Some(if as_uuids || !grant.indices_are_stable { for_mask } else { ids.clone() })),
        (ASSIGNED, Some(ids)),
        (UUIDS, Some(uuids)),
        (PARENTS, (!grant.ancestors.is_empty()).then(|| text::join(&grant.ancestors, ","))),
        (SHARE, grant.claim.share().map(|share| share.to_string())),
    ]));
    all.extend(for_nested_runs(config));
    all
}

/// The variables that show a job no GPU.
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

/// The variables for a run with no GPU. It stays part of the jobs that it was started in.
pub fn of_run_without_gpus(id: Id) -> Variables {
    let mut all = without_gpus(Some(id));
    let outer = inherited_ids();
    if !outer.is_empty() {
        all.insert(PARENTS.to_owned(), Some(text::join(outer.iter().rev(), ",")));
    }
    all
}

/// The reservations that this process is in according to its environment, innermost first.
pub fn inherited_ids() -> Vec<Id> {
    job::ids_in(config::variable)
}

/// A remark for a job whose pool is small only because a reservation ended and left its mask behind.
pub fn stale_mask_hint(holders: &[Holder], ids: &[Id], mask: &str) -> String {
    let is_same = |value: String| mask.replace("GPU-", "") == value.replace("GPU-", "");
    let was_set_by_us = [ASSIGNED, UUIDS].into_iter().filter_map(config::variable).any(is_same);
    match ids.first() {
        Some(id) if was_set_by_us && !holders.iter().any(|holder| ids.contains(&holder.id)) => format!(
            "; {} was left by reservation {id}, which has ended (to use any GPU, unset it or evaluate `gpulock release`)",
            mask::show(mask)
        ),
        _ => String::new(),
    }
}

/// Drops every variable that gpulock never sets. No other name may reach a shell.
pub fn only_ours(mut variables: Variables) -> Variables {
    variables.retain(|name, _| NAMES.contains(&name.as_str()));
    variables
}

/// The variables that leave a script with no GPU after a failed hold. An earlier hold's id stays, for `release`.
pub fn after_failure() -> Variables {
    variables([(mask::NAME, Some(String::new())), (ASSIGNED, None), (UUIDS, None), (SHARE, None)])
}

/// The variables that lead a nested gpulock to the same lock folder and the same GPUs.
///
/// It needs them because it is not given our flags, and may run in another working folder.
fn for_nested_runs(config: &Config) -> Variables {
    let is_relative = std::env::var_os(DIR).is_some_and(|dir| std::path::Path::new(&dir).is_relative());
    let dir = config.dir.as_ref().filter(|_| config.flags.dir.is_some() || is_relative).and_then(|dir| dir.to_str());
    let passed_on = [(DIR, dir.map(str::to_owned)), (SIMULATE, config.flags.simulate.map(|count| count.to_string()))];
    variables(passed_on.into_iter().filter(|(_, value)| value.is_some()))
}

/// The present values of the variables that a reservation would change.
pub fn present_values(config: &Config) -> Variables {
    values_of(without_gpus(None).into_keys().chain([PARENTS.to_owned()]).chain(for_nested_runs(config).into_keys()))
}

/// The present values of these variables.
pub fn values_of(names: impl Iterator<Item = String>) -> Variables {
    names.map(|name| (name.clone(), std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))).collect()
}
