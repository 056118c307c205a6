//! GPUs as people name them in `--devices` and `exclude`.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};

use super::{Gpu, MAX_GPUS};
use crate::text;

/// A message shortens a UUID to this length. No real UUID is longer.
const LONGEST_UUID: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    /// A card's number, and perhaps a slice's. A card in MIG mode with no slice given stands for all its slices.
    Id(usize, Option<usize>),
    /// A UUID or its start.
    Uuid(String),
}

impl Selector {
    pub fn parse_list(list: &str) -> Result<Vec<Selector>> {
        let mut selectors = Vec::new();
        // Blanks separate like commas, except around the dash of a range.
        let list = text::join(list.split('-').map(str::trim), "-");
        for entry in list.split(|c: char| c == ',' || c.is_whitespace()).filter(|entry| !entry.is_empty()) {
            selectors.extend(Selector::parse(entry).with_context(|| {
                format!(
                    "{} is not a GPU; write ids like 0,2 or 0-3 or 1:0 (below {MAX_GPUS}), or a UUID like GPU-8f3a",
                    text::quote(entry)
                )
            })?);
            ensure!(selectors.len() <= MAX_GPUS, "more than {MAX_GPUS} GPUs are listed; list fewer");
        }
        ensure!(!selectors.is_empty(), "no GPU is listed; write ids like 0,2 or 0-3");
        Ok(selectors)
    }

    /// Parses one entry of a list. A range gives several selectors.
    fn parse(entry: &str) -> Option<Vec<Selector>> {
        let number = |text: &str| text.parse().ok().filter(|number| *number < MAX_GPUS);
        if let Some((kind, rest)) = entry.split_once('-')
            && (kind.eq_ignore_ascii_case("GPU") || kind.eq_ignore_ascii_case("MIG"))
        {
            (!rest.is_empty()).then(|| vec![Selector::Uuid(entry.to_owned())])
        } else if is_bare_uuid(entry) {
            Some(vec![Selector::Uuid(entry.to_owned())])
        } else if let Some((first, last)) = entry.split_once('-') {
            let cards = number(first)?..=number(last)?;
            (!cards.is_empty()).then(|| cards.map(|card| Selector::Id(card, None)).collect())
        } else if let Some((card, slice)) = entry.split_once(':') {
            Some(vec![Selector::Id(number(card)?, Some(number(slice)?))])
        } else {
            Some(vec![Selector::Id(number(entry)?, None)])
        }
    }

    pub fn matches(&self, gpu: &Gpu) -> bool {
        match self {
            Selector::Id(card, slice) => gpu.card == *card && (slice.is_none() || gpu.slice == *slice),
            Selector::Uuid(prefix) => {
                gpu.uuid.iter().chain(&gpu.card_uuid).any(|uuid| uuid.starts_with(prefix))
                    || matches_instance_name(prefix, gpu) == Some(true)
            }
        }
    }

    /// Finds the one GPU, or the slices of the one card, that this selects. Fails if it selects none, or is ambiguous.
    pub fn find<'a>(&self, gpus: &'a [Gpu]) -> Result<Vec<&'a Gpu>> {
        let found: Vec<_> = gpus.iter().filter(|gpu| self.matches(gpu)).collect();
        let Some(first) = found.first() else {
            let all = text::join(gpus.iter().map(Gpu::id), ", ");
            bail!("there is no GPU {self}\nThis host has: {all}. `gpulock status` shows them.")
        };
        let names_the_card = match self {
            Selector::Id(..) => true,
            Selector::Uuid(prefix) => first.card_uuid.as_ref().is_some_and(|uuid| uuid.starts_with(prefix)),
        };
        let is_one_card = names_the_card && found.iter().all(|gpu| gpu.card == first.card);
        ensure!(
            found.len() == 1 || is_one_card,
            "{self} could be any of the GPUs {}\nGive more of the UUID.",
            text::join(found.iter().map(|gpu| gpu.id()), ", ")
        );
        Ok(found)
    }
}

/// Whether this is a UUID without its `GPU-`, or at least the first eight digits of one.
fn is_bare_uuid(entry: &str) -> bool {
    entry.split('-').next().is_some_and(|first| first.len() == 8)
        && entry.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

/// Whether `name` means this slice, in the form `MIG-GPU-CARD/GPU INSTANCE/COMPUTE INSTANCE`.
///
/// CUDA accepts that form as well as a slice's own UUID. None also means no.
fn matches_instance_name(name: &str, gpu: &Gpu) -> Option<bool> {
    let [card, gpu_instance, compute_instance] = name.split('/').collect::<Vec<_>>()[..] else { return None };
    let (kind, card) = card.split_once('-')?;
    let instances = (gpu_instance.parse().ok()?, compute_instance.parse().ok()?);
    Some(kind.eq_ignore_ascii_case("MIG") && gpu.card_uuid.as_ref()?.starts_with(card) && gpu.instances? == instances)
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Selector::Id(card, None) => write!(f, "{card}"),
            Selector::Id(card, Some(slice)) => write!(f, "{card}:{slice}"),
            Selector::Uuid(prefix) => f.write_str(&text::shorten(prefix, LONGEST_UUID)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_as_people_type_them() {
        for (list, clean) in [("3, 1,", "3,1"), ("0 - 2\r\n", "0,1,2"), ("0 2", "0,2"), ("1:0,gpu-8F", "1:0,gpu-8F")] {
            assert_eq!(text::join(Selector::parse_list(list).unwrap(), ","), clean);
        }
        for list in ["", ",", "3-1", "-1", "0-99999999999", "256", "GPU-", "1:", "one", "0-255,0"] {
            assert!(Selector::parse_list(list).is_err(), "{list:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn a_fuzzed_list_is_refused_or_reads_back(list in r"([0-9]{1,3}|[,: -]|GPU-|\PC){0,8}") {
            if let Ok(selectors) = Selector::parse_list(&list) {
                prop_assert!((1..=MAX_GPUS).contains(&selectors.len()));
                prop_assert_eq!(Selector::parse_list(&text::join(&selectors, ",")).unwrap(), selectors);
            }
        }
    }
}
