//! The history as JSON. It has every job even beside a sum, so a long one waits in a temporary file to be sorted.

use std::io::{self, Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use jiff::Timestamp;
use tempfile::SpooledTempFile;

use super::{HistoryReport, ReportedJob};
use crate::ledger::Id;
use crate::text;

const KEPT_IN_MEMORY: usize = 32 << 20;
const PRINTED_AT_ONCE: usize = 64 << 10;
const NO_ROOM: &str = "set TMPDIR to a folder with room, or ask for a shorter period: cannot use a temporary file";

pub struct Spool {
    file: SpooledTempFile,
    length: u64,
    /// Each job's start and id, and the offset and length of its text.
    places: Vec<(Timestamp, Id, u64, usize)>,
}

impl Spool {
    pub(super) fn new() -> Spool {
        Spool { file: SpooledTempFile::new(KEPT_IN_MEMORY), length: 0, places: Vec::new() }
    }

    pub(super) fn push(&mut self, job: &ReportedJob) -> Result<()> {
        let line = text::json(job)?;
        let object = line.trim_end();
        self.file.write_all(object.as_bytes()).context(NO_ROOM)?;
        self.places.push((job.started, job.id, self.length, object.len()));
        self.length += object.len() as u64;
        Ok(())
    }
}

impl HistoryReport {
    /// `print` returns false once the reader has gone.
    pub fn write_json(mut self, mut print: impl FnMut(&str) -> Result<bool>) -> Result<()> {
        let Spool { file, places, .. } = &mut self.spool;
        places.sort_unstable();
        let mut out = String::from(r#"{"version":1,"entries":["#);
        for (at, (_, _, offset, length)) in places.iter().enumerate() {
            out.extend((at > 0).then_some(','));
            file.seek(SeekFrom::Start(*offset)).context(NO_ROOM)?;
            out += &io::read_to_string(Read::take(&mut *file, *length as u64)).context(NO_ROOM)?;
            if out.len() > PRINTED_AT_ONCE && !print(&std::mem::take(&mut out))? {
                return Ok(());
            }
        }
        out.push(']');
        if let Some(by) = self.query.by {
            out += &format!(r#","totals":{}"#, text::json(&self.totals(by))?.trim_end());
        }
        print(&(out + "}\n")).map(drop)
    }
}
