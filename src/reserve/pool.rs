//! The GPUs that could ever serve a request. A request that none could serve fails here, at once.

use anyhow::{Result, bail, ensure};

use super::request::{Count, OutsideUse, Request};
use crate::gpu::{Gpu, Inventory, Uuid, mask};
use crate::ledger::{Holder, Portion};
use crate::text;
use crate::units::{self, MIB, WHOLE};

pub struct Candidate {
    pub gpu: Gpu,
    pub uuid: Uuid,
    /// The whole GPU, or the parent's part of it.
    pub capacity: u64,
    pub portion: Portion,
}

pub struct Pool {
    /// In order of preference.
    pub candidates: Vec<Candidate>,
    pub count: usize,
}

impl Pool {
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
        let mut considered = Vec::new();
        for selector in &request.devices {
            let new: Vec<_> = selector.find(all)?.into_iter().filter(|gpu| !considered.contains(gpu)).collect();
            considered.extend(new);
        }
        if request.devices.is_empty() {
            considered.extend(visible.iter().copied().chain(all.iter().filter(|gpu| !visible.contains(gpu))));
        }

        let (mut candidates, mut refusals) = (Vec::new(), Vec::new());
        let mut wanted = 0;
        for gpu in considered {
            let unsuited = unsuited(request, gpu);
            wanted += usize::from(unsuited.is_none());
            let outcome = match (unsuited, mask) {
                (_, Some(mask)) if !visible.contains(&gpu) => Err(format!("not in {}", mask::show(mask))),
                (Some(why), _) if gpu.fault.is_none() => Err(why),
                _ => candidate(request, gpu, parent),
            };
            match outcome {
                Ok(candidate) => candidates.push(candidate),
                Err(why) => refusals.push((gpu.id(), why)),
            }
        }

        let wholes = candidates.iter().filter(|candidate| candidate.gpu.slice.is_none()).count();
        let count = match request.count {
            Count::Exactly(count) => count,
            Count::All if wholes > 0 => wholes,
            Count::All => candidates.len().max(1),
            Count::EachListed => wanted.max(1),
        };
        if count > 1 || (request.count == Count::All && wholes > 0) {
            let slices = candidates.extract_if(.., |candidate| candidate.gpu.slice.is_some());
            let why = "a MIG slice, and CUDA gives a process only one (--gpus 1)";
            refusals.extend(slices.map(|slice| (slice.gpu.id(), why.to_owned())));
        }
        if candidates.len() < count {
            let usable = text::join(candidates.iter().map(|candidate| candidate.gpu.id()), ",");
            bail!(
                "cannot ever reserve {}: {}\n{}Change the request; `gpulock status` shows this host's GPUs.",
                text::count(count, "GPU"),
                if usable.is_empty() {
                    "none can serve".to_owned()
                } else {
                    format!("only {} can serve ({usable})", candidates.len())
                },
                text::join(refusals.chunk_by(|a, b| a.1 == b.1).map(refusal_line), ""),
            );
        }
        Ok(Pool { candidates, count })
    }

    pub fn uuids(&self) -> Vec<Uuid> {
        self.candidates.iter().map(|candidate| candidate.uuid.clone()).collect()
    }

    pub fn find(&self, gpu: &Uuid) -> Option<&Candidate> {
        self.candidates.iter().find(|candidate| candidate.uuid == *gpu)
    }

    pub fn share(&self) -> Option<f64> {
        Portion::share(self.candidates.iter().map(|candidate| candidate.portion))
    }
}

fn refusal_line(alike: &[(String, String)]) -> String {
    let why = alike.first().map_or("", |(_, why)| why);
    format!("GPU {}: {}\n", text::join(alike.iter().map(|(id, _)| id), ","), text::escape(why))
}

/// Why `--model` or `--min-memory` rules the GPU out.
fn unsuited(request: &Request, gpu: &Gpu) -> Option<String> {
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
    match (parts > capacity, gpu.memory) {
        (false, _) => Ok(Candidate {
            gpu: gpu.clone(),
            uuid,
            capacity,
            portion: Portion { parts, shared: request.share.is_some() },
        }),
        (true, Some(memory)) if capacity == WHOLE => Err(format!("{option} is more than its {} MiB", memory / MIB)),
        (true, _) => Err(format!(
            "{option} is more than the {} that this job is nested in",
            units::show_share(units::fraction(capacity))
        )),
    }
}
