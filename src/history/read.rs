//! Reads the history a line at a time, and joins each job's first and last lines.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{History, HistoryEntry, VERSION, open_to_read};
use crate::units::MIB;

/// Anyone can plant an endless file, or an endless line, in the host's folder.
pub const LARGEST_READ: u64 = 256 * MIB;
const LONGEST_LINE: u64 = MIB;
/// A file server's clock may be this many seconds behind ours.
const CLOCK_SLACK: i64 = 3600;

impl History {
    /// Every entry with its user's uid, oldest first.
    pub fn read(&self) -> Result<Vec<(u32, HistoryEntry)>> {
        let mut entries = Vec::new();
        self.scan(
            |_| Some(Timestamp::MIN),
            |owner, entry| {
                entries.push((owner, entry));
                Ok(())
            },
        )?;
        entries.sort_unstable_by_key(|(_, entry)| (entry.started, entry.id));
        Ok(entries)
    }

    /// Gives each entry once, with its user's uid, in no order.
    ///
    /// `written_since` says how far back each user's files matter, or None to leave that user out.
    pub fn scan(
        &self,
        written_since: impl Fn(u32) -> Option<Timestamp>,
        mut each: impl FnMut(u32, HistoryEntry) -> Result<()>,
    ) -> Result<()> {
        for (owner, files) in self.files_by_owner()? {
            let Some(since) = written_since(owner) else { continue };
            // The two lines can be in different files, and a job that is tried again keeps its id.
            let (mut begun, mut ended) = (HashMap::new(), HashSet::new());
            for (_, path) in files.iter().filter(|(written, _)| *written >= since.as_second() - CLOCK_SLACK) {
                let Some((file, _)) = open_to_read(path).filter(|(_, metadata)| metadata.uid() == owner) else {
                    continue;
                };
                for entry in parse(BufReader::with_capacity(1 << 16, file.take(LARGEST_READ))) {
                    let key = (entry.id, entry.started);
                    if entry.ended.is_none() && !ended.contains(&key) {
                        begun.entry(key).or_insert(entry);
                    } else if ended.insert(key) {
                        begun.remove(&key);
                        each(owner, entry)?;
                    }
                }
            }
            begun.into_values().try_for_each(|entry| each(owner, entry))?;
        }
        Ok(())
    }

    /// Each with the second in which it was last written to, oldest first.
    fn files_by_owner(&self) -> Result<BTreeMap<u32, Vec<(i64, PathBuf)>>> {
        let mut by_owner: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for dir in &self.folders {
            let files = match self.files(dir) {
                Err(error) if error.kind() == io::ErrorKind::NotFound || !self.is_configured => Vec::new(),
                files => files
                    .with_context(|| format!("check history_dir in the settings: cannot read {}", dir.display()))?,
            };
            for (path, metadata) in files {
                by_owner.entry(metadata.uid()).or_default().push((metadata.mtime(), path));
            }
        }
        by_owner.values_mut().for_each(|files| files.sort_unstable());
        Ok(by_owner)
    }
}

fn parse(mut input: impl BufRead) -> impl Iterator<Item = HistoryEntry> {
    let is_sound =
        |entry: &HistoryEntry| entry.version == VERSION && entry.share.is_none_or(|share| (0.0..=1.0).contains(&share));
    let mut line = Vec::new();
    std::iter::from_fn(move || {
        loop {
            line.clear();
            input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line).ok().filter(|length| *length > 0)?;
            let text = str::from_utf8(&line).ok().filter(|text| *text != "\n");
            if let Some(entry) = text.and_then(|text| serde_json::from_str(text).ok()).filter(is_sound) {
                return Some(entry);
            }
        }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    /// As the first release wrote it. Every later release must read this line.
    const V1: &str = r#"{"v":1,"id":"0123456789ab","parent":null,"command":"python","note":"fold 3","gpus":["GPU-1"],"ids":["0"],"share":0.5,"queued":"2026-01-01T00:00:00Z","started":"2026-01-01T00:01:00Z","ended":"2026-01-01T02:01:00Z"}"#;

    #[test]
    fn version_1_reads_back_whole() {
        let entries: Vec<_> = parse(V1.as_bytes()).collect();
        assert_eq!(serde_json::to_string(&entries).unwrap(), format!("[{V1}]"));
    }

    proptest! {
        #![proptest_config(crate::units::seeded())]

        #[test]
        fn a_fuzzed_line_spoils_no_other(edits in prop::collection::vec(any::<(Index, u8)>(), 0..4), cut in any::<Index>()) {
            let mut damaged = V1.as_bytes()[..=cut.index(V1.len())].to_vec();
            for (at, byte) in edits {
                *at.get_mut(&mut damaged) = byte;
            }
            let file = [V1.as_bytes(), &damaged, V1.as_bytes()].join(&b'\n');
            let intact = parse(&file[..]).filter(|entry| serde_json::to_string(entry).unwrap() == V1).count();
            prop_assert!(intact >= 2);
        }
    }
}
