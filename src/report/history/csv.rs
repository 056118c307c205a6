//! The history for a spreadsheet.

use anyhow::Result;

use super::{Grouping, HistoryReport};
use crate::text;

const JOB_COLUMNS: &str = "id,user,command,note,gpus,share,priority,queued,started,ended,running,outcome,\
    exit_status,parent,gpu_hours,idle_gpu_hours";

impl HistoryReport {
    pub fn csv(&self) -> Result<String> {
        let mut out = csv::Writer::from_writer(Vec::new());
        if let Some(by) = self.query.by {
            out.write_record([
                if by == Grouping::User { "user" } else { "gpu" },
                "jobs",
                "gpu_hours",
                "idle_gpu_hours",
            ])?;
            for total in self.totals(by) {
                let idle = total.idle_gpu_hours.map(show_hours);
                out.serialize((as_text(&total.key), total.jobs, show_hours(total.gpu_hours), idle))?;
            }
        } else {
            out.write_record(JOB_COLUMNS.split(','))?;
            for job in self.oldest_first() {
                out.serialize((
                    job.id,
                    as_text(&job.user),
                    as_text(&job.command),
                    job.note.as_deref().map(as_text),
                    as_text(&text::join(&job.gpus, " ")),
                    job.share,
                    job.priority,
                    job.queued,
                    job.started,
                    job.ended,
                    job.running,
                    job.outcome,
                    job.exit_status,
                    job.parent,
                    self.hours(job).map(|hours| show_hours(hours * job.gpus.len() as f64)),
                    self.idle_hours(job, None).map(show_hours),
                ))?;
            }
        }
        Ok(String::from_utf8(out.into_inner()?)?)
    }
}

fn show_hours(hours: f64) -> String {
    format!("{hours:.6}")
}

/// Puts a `'` before whatever a spreadsheet could take for a formula.
///
/// That includes text after a `;`. In many countries a spreadsheet starts a new cell there, and ignores our commas and
/// quotes.
fn as_text(words: &str) -> String {
    let defuse = |piece: &str| {
        let first = piece.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let is_formula = first.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{piece}", if is_formula { "'" } else { "" })
    };
    text::join(text::escape(words).split(';').map(defuse), ";")
}

#[cfg(test)]
mod tests {
    use super::as_text;

    #[test]
    fn no_text_can_start_a_formula() {
        let cases = [("=1", "'=1"), (" @a", "' @a"), ("a;+1", "a;'+1"), ("\t-1", r"\t-1"), ("lr=1e-3", "lr=1e-3")];
        for (given, written) in cases {
            assert_eq!(as_text(given), written);
        }
    }
}
