//! Reads the history's entries, and joins each job's first and last lines.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::figures::{self, FiguresLine};
use super::file::HistoryFile;
use super::{History, HistoryEntry, VERSION};
use crate::text;

/// A file server's clock may be this many seconds behind ours.
const CLOCK_SLACK: i64 = 3600;

impl History {
    /// Every entry with its user's uid, oldest first.
    pub fn entries(&self) -> Result<Vec<(u32, HistoryEntry)>> {
        let mut entries = Vec::new();
        let collect = |owner, entry| {
            entries.push((owner, entry));
            Ok(())
        };
        self.scan(|_| Some(Timestamp::MIN), collect)?;
        entries.sort_unstable_by_key(|(_, entry)| (entry.started, entry.id));
        Ok(entries)
    }

    /// Calls `each` once for every entry, with its user's uid, in no order. Returns one of the files that were left out
    /// because others could have written them, if there are any.
    ///
    /// `written_since` takes a uid. It says how far back that user's files matter, or None to leave the user out.
    pub fn scan(
        &self,
        written_since: impl Fn(u32) -> Option<Timestamp>,
        mut each: impl FnMut(u32, HistoryEntry) -> Result<()>,
    ) -> Result<Option<PathBuf>> {
        let mut files = self.files()?;
        files.retain(|file| file.has_prefix(&self.prefix));
        let mut by_owner: BTreeMap<u32, Vec<&HistoryFile>> = BTreeMap::new();
        for file in &files {
            by_owner.entry(file.owner).or_default().push(file);
        }
        for (owner, mut files) in by_owner {
            let Some(since) = written_since(owner) else { continue };
            files.retain(|file| file.metadata.mtime() >= since.as_second() - CLOCK_SLACK);
            join_lines(&files, |entry| each(owner, entry))?;
        }
        Ok(files.into_iter().find(HistoryFile::is_untrusted).map(|file| file.path))
    }

    /// The files of every user, for real and for simulated GPUs. They are sorted by their last write, oldest first.
    pub fn files(&self) -> Result<Vec<HistoryFile>> {
        let mut all = Vec::new();
        for dir in &self.folders {
            match HistoryFile::all_in(dir) {
                Err(error) if error.kind() == ErrorKind::NotFound || !self.is_configured => {}
                files => {
                    let advice = || format!("check history_dir in the settings: cannot read {}", text::show_path(dir));
                    all.extend(files.with_context(advice)?);
                }
            }
        }
        all.sort_by(|a, b| (a.metadata.mtime(), &a.path).cmp(&(b.metadata.mtime(), &b.path)));
        Ok(all)
    }
}

/// Calls `each` once for every try in one user's files. It gets the try's last line, or the first if there is no last.
fn join_lines(files: &[&HistoryFile], mut each: impl FnMut(HistoryEntry) -> Result<()>) -> Result<()> {
    let mut begun = HashMap::new();
    let mut ended = HashSet::new();
    // A try's two lines can be in different files.
    for entry in files.iter().flat_map(|file| file.lines("")).filter(is_valid) {
        // The id alone does not name a try, because a job that is tried again keeps its id.
        let key = (entry.id, entry.started);
        if entry.ended.is_none() && !ended.contains(&key) {
            begun.entry(key).or_insert(entry);
        } else if ended.insert(key) {
            begun.remove(&key);
            each(entry)?;
        }
    }
    if !begun.is_empty() {
        for line in files.iter().flat_map(|file| file.lines::<FiguresLine>(figures::PREFIX)) {
            if let Some(entry) = begun.get_mut(&(line.use_of, line.started)) {
                entry.used = Some(line.gpus);
            }
        }
    }
    begun.into_values().try_for_each(each)
}

fn is_valid(entry: &HistoryEntry) -> bool {
    entry.version == VERSION && entry.share.is_none_or(|share| (0.0..=1.0).contains(&share))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::history::file::parse_lines;

    /// As the first release wrote it. Every later release must read this line.
    const V1: &str = r#"{"v":1,"id":"0123456789ab","parent":null,"command":"python","note":"fold 3","gpus":["GPU-1"],"ids":["0"],"share":0.5,"queued":"2026-01-01T00:00:00Z","started":"2026-01-01T00:01:00Z","ended":"2026-01-01T02:01:00Z"}"#;

    fn parse(bytes: &[u8]) -> impl Iterator<Item = HistoryEntry> {
        parse_lines(bytes, "").filter(is_valid)
    }

    #[test]
    fn version_1_reads_back_whole() {
        let entries: Vec<_> = parse(V1.as_bytes()).collect();
        assert_eq!(serde_json::to_string(&entries).unwrap(), format!("[{V1}]"));
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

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
