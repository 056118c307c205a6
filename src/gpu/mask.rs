//! `CUDA_VISIBLE_DEVICES`, read as the CUDA driver reads it.

use anyhow::{Result, bail};

use super::{Gpu, Selector};
use crate::text;

pub const NAME: &str = "CUDA_VISIBLE_DEVICES";

/// A mask that hides every GPU from CUDA, so that a shell has no GPU until it reserves one. gpulock ignores this mask.
pub const HIDDEN: &str = "use-gpulock";

/// The mask that this process was started with, unless it is `HIDDEN`.
pub fn inherited() -> Option<String> {
    std::env::var_os(NAME).map(|mask| mask.to_string_lossy().into_owned()).filter(|mask| limits_the_pool(mask))
}

pub fn limits_the_pool(mask: &str) -> bool {
    !mask.trim().eq_ignore_ascii_case(HIDDEN)
}

/// The variable with this value, for a message.
pub fn show(mask: &str) -> String {
    format!("{NAME}={}", text::quote(mask))
}

/// The GPUs that a mask shows, in its order. The mask ends at its first entry that names no GPU.
pub fn visible<'a>(mask: &str, gpus: &'a [Gpu]) -> Result<Vec<&'a Gpu>> {
    let setting = show(mask);
    let mut shown: Vec<&Gpu> = Vec::new();
    for named in mask.split(',').map(|entry| named_by(entry, gpus)).take_while(|named| !named.is_empty()) {
        if let Some(twice) = named.iter().find(|gpu| shown.contains(gpu)) {
            bail!("{setting} names GPU {} twice, which CUDA refuses\nList each GPU once.", twice.id());
        }
        shown.extend(named);
    }
    if shown.is_empty()
        && mask.starts_with("GPU-")
        && let Some(lost) = gpus.iter().find(|gpu| gpu.uuid.is_none())
    {
        bail!("{setting} shows no GPU, and may name GPU {}, which does not answer\nSee `gpulock doctor`.", lost.id());
    }
    if shown.is_empty() {
        bail!(
            "{setting} shows no GPU, and gpulock never widens it\nUnset it, or list GPUs like 0,1. \
             Under a scheduler, ask it for a GPU; for a job that needs none, use --gpus 0.\nAfter a failed hold, evaluate `gpulock release`."
        );
    }
    Ok(shown)
}

/// The GPUs that one entry of a mask names. A card in MIG mode stands for its slices.
fn named_by<'a>(entry: &str, gpus: &'a [Gpu]) -> Vec<&'a Gpu> {
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        let prefix = entry.trim_end();
        if prefix.len() <= "GPU-".len() {
            return Vec::new();
        }
        return Selector::Uuid(prefix.to_owned()).find(gpus).unwrap_or_default();
    }
    // CUDA reads a number as strtoul does: blanks, a sign, and digits. It ignores the rest, so `0-3` is GPU 0.
    let entry = entry.trim_ascii_start();
    let digits = entry.strip_prefix('+').unwrap_or(entry).split(|c: char| !c.is_ascii_digit()).next();
    let card = digits.and_then(|digits| digits.parse().ok());
    gpus.iter().filter(|gpu| Some(gpu.card) == card).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(mask: &str) -> Option<Vec<usize>> {
        let mut gpus = crate::gpu::simulated::inventory(4).gpus;
        gpus[3].uuid = Some("GPU-7abc".to_owned().try_into().unwrap());
        Some(visible(mask, &gpus).ok()?.iter().map(|gpu| gpu.card).collect())
    }

    #[test]
    fn entries_are_read_as_the_driver_reads_them() {
        for mask in ["0,", " 0", "0 ", "00", "+0", "0abc", "0\r", "0 1", "0;1", "0-3", "0,-1", "0,7,1", "0,,1"] {
            assert_eq!(read(mask), Some(vec![0]), "{mask:?}");
        }
        for mask in ["GPU-7", "GPU-7ABC", "GPU-7abc,junk"] {
            assert_eq!(read(mask), Some(vec![3]), "{mask:?}");
        }
        assert_eq!(read("2, 0"), Some(vec![2, 0]));
    }

    #[test]
    fn masks_that_show_nothing_are_errors() {
        let numbers =
            ["", ",0", "-1", "7,0", "\"0\"", "[0]", "all", "none", "NoDevFiles", "0,0", "99999999999999999999"];
        for mask in numbers.into_iter().chain(["gpu-7", "7abc", "GPU-", " GPU-7", "GPU-0", "GPU-7,3"]) {
            assert_eq!(read(mask), None, "{mask:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn a_fuzzed_mask_shows_each_gpu_once_and_one_for_each_entry(mask in r"(([ +-]?[0-9]{0,2}|GPU-[07a-cé]{0,9}|\PC{0,3}),?){0,6}") {
            let cards = read(&mask).unwrap_or_default();
            let distinct: std::collections::HashSet<_> = cards.iter().collect();
            prop_assert!(distinct.len() == cards.len() && cards.len() <= mask.split(',').count());
        }
    }
}
