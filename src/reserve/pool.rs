//! The GPUs that could ever serve a request. If there are too few, the request fails here, at once.

use anyhow::{Result, bail, ensure};

use super::request::{Count, OutsideUse, Request};
use crate::gpu::{Gpu, Inventory, Uuid, mask};
use crate::ledger::{Holder, Portion};
use crate::text;
use crate::units::{self, MIB, WHOLE};

/// A GPU that could serve the request.
pub struct Candidate {
    pub gpu: Gpu,
    pub uuid: Uuid,
    /// In parts: the whole GPU, or the parent's part of it.
    pub capacity: u64,
    /// How much of the GPU the request would take.
    pub portion: Portion,
}

pub struct Pool {
    /// In order of preference.
    pub candidates: Vec<Candidate>,
    /// How many of the candidates the request needs.
    pub count: usize,
}

/// A GPU that cannot serve the request.
struct Refusal {
    gpu_id: String,
    why: String,
}

impl Pool {
    /// Finds the candidates. If there are too few, the error says why each other GPU cannot serve.
    pub fn resolve(
        request: &Request,
        inventory: &Inventory,
        mask: Option<&str>,
        parent: Option<&Holder>,
    ) -> Result<Pool> {
        let all = &inventory.gpus;
        ensure!(
            !all.is_empty(),
            "the NVIDIA driver shows no GPU\nSee `nvidia-smi`. To try gpulock without a GPU, add --simulate N."
        );
        let visible = mask.map_or_else(|| Ok(all.iter().collect()), |mask| mask::visible(mask, all))?;

        let mut candidates = Vec::new();
        let mut refusals = Vec::new();
        let mut suited_count = 0;
        for gpu in gpus_to_consider(request, all, &visible)? {
            let why_unsuited = why_unsuited(request, gpu);
            suited_count += usize::from(why_unsuited.is_none());
            let outcome = match (why_unsuited, mask) {
                (_, Some(mask)) if !visible.contains(&gpu) => Err(format!("not in {}", mask::show(mask))),
                (Some(why), _) if gpu.fault.is_none() => Err(why),
                _ => candidate(request, gpu, parent),
            };
            match outcome {
                Ok(candidate) => candidates.push(candidate),
                Err(why) => refusals.push(Refusal { gpu_id: gpu.id(), why }),
            }
        }

        let whole_cards = candidates.iter().filter(|candidate| candidate.gpu.slice.is_none()).count();
        let count = match request.count {
            Count::Exactly(count) => count,
            Count::All if whole_cards > 0 => whole_cards,
            Count::All => candidates.len().max(1),
            Count::EachListed => suited_count.max(1),
        };
        if count > 1 || (request.count == Count::All && whole_cards > 0) {
            let slices = candidates.extract_if(.., |candidate| candidate.gpu.slice.is_some());
            let why = "a MIG slice, and CUDA gives a process only one (--gpus 1)";
            refusals.extend(slices.map(|slice| Refusal { gpu_id: slice.gpu.id(), why: why.to_owned() }));
        }
        if candidates.len() < count {
            bail!(too_few_message(count, &candidates, &refusals));
        }
        Ok(Pool { candidates, count })
    }

    pub fn uuids(&self) -> Vec<Uuid> {
        self.candidates.iter().map(|candidate| candidate.uuid.clone()).collect()
    }

    pub fn find(&self, gpu: &Uuid) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| candidate.uuid == *gpu)
    }

    /// The fraction of a GPU that the request takes. None if it takes whole GPUs.
    pub fn share(&self) -> Option<f64> {
        Portion::share(self.candidates.iter().map(|candidate| candidate.portion))
    }
}

/// The GPUs that the request lists, each once. If it lists none, all GPUs, with the visible ones first.
fn gpus_to_consider<'a>(request: &Request, all: &'a [Gpu], visible: &[&'a Gpu]) -> Result<Vec<&'a Gpu>> {
    if request.devices.is_empty() {
        let hidden = all.iter().filter(|gpu| !visible.contains(gpu));
        return Ok(visible.iter().copied().chain(hidden).collect());
    }
    let mut listed = Vec::new();
    for selector in &request.devices {
        let new: Vec<_> = selector.find(all)?.into_iter().filter(|gpu| !listed.contains(gpu)).collect();
        listed.extend(new);
    }
    Ok(listed)
}

fn too_few_message(count: usize, candidates: &[Candidate], refusals: &[Refusal]) -> String {
    let usable = text::join(candidates.iter().map(|candidate| candidate.gpu.id()), ",");
    let summary = if usable.is_empty() {
        "none can serve".to_owned()
    } else {
        format!("only {} can serve ({usable})", candidates.len())
    };
    format!(
        "cannot ever reserve {}: {summary}\n{}Change the request; `gpulock status` shows this host's GPUs.",
        text::count(count, "GPU"),
        text::join(refusals.chunk_by(|a, b| a.why == b.why).map(refusal_line), ""),
    )
}

/// One line for several GPUs that are refused for the same reason.
fn refusal_line(alike: &[Refusal]) -> String {
    let why = alike.first().map_or("", |refusal| &refusal.why);
    format!("GPU {}: {}\n", text::join(alike.iter().map(|refusal| &refusal.gpu_id), ","), text::escape(why))
}

/// Why `--model` or `--min-memory` rules the GPU out.
fn why_unsuited(request: &Request, gpu: &Gpu) -> Option<String> {
    let name = gpu.name.as_deref().unwrap_or("an unnamed card");
    if let Some(model) = &request.model
        && !gpu.name.as_ref().is_some_and(|name| name.to_lowercase().contains(&model.trim().to_lowercase()))
    {
        return Some(format!("{name} does not match --model {}", text::quote(model)));
    }
    match (request.min_memory?, gpu.memory) {
        (_, None) => Some(format!("{name} does not report its memory, which --min-memory needs")),
        (least, Some(memory)) => {
            (memory < least).then(|| format!("{name} has {} MiB, under --min-memory", memory / MIB))
        }
    }
}

/// Works out how much of a GPU the request would take. The error says why the GPU cannot serve.
fn candidate(request: &Request, gpu: &Gpu, parent: Option<&Holder>) -> Result<Candidate, String> {
    let uuid = gpu.usable().ok_or_else(|| gpu.fault.clone().unwrap_or_default())?.clone();
    let capacity = match parent {
        Some(parent) => {
            parent
                .claims
                .get(&uuid)
                .ok_or_else(|| format!("not in reservation {}, which this job is nested in", parent.id))?
                .parts
        }
        None => WHOLE,
    };
    let option = if request.outside_use == OutsideUse::Fitted { "--free-memory" } else { "--share" };
    let parts = match request.share {
        Some(share) => share.parts_of(gpu.memory).ok_or(format!(
            "it does not report its memory, which a size in {option} needs; give --share as a fraction"
        ))?,
        None => capacity,
    };
    if parts > capacity {
        return Err(match gpu.memory {
            Some(memory) if capacity == WHOLE => format!("{option} is more than its {} MiB", memory / MIB),
            _ => format!(
                "{option} is more than the {} that this job is nested in",
                units::show_share(units::fraction(capacity))
            ),
        });
    }
    Ok(Candidate { gpu: gpu.clone(), uuid, capacity, portion: Portion { parts, shared: request.share.is_some() } })
}
