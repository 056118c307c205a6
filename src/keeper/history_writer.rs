//! A job's entry in the history. A thread writes it, because a home folder on a dead server must not
//! keep a GPU reserved.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use jiff::Timestamp;

use crate::config::Config;
use crate::history::{History, HistoryEntry, Outcome};
use crate::reserve::Grant;

enum News {
    Alive(Timestamp),
    Ended(Timestamp, Option<Outcome>, Option<u8>),
}

pub struct HistoryWriter {
    news: Sender<News>,
    writer: Option<JoinHandle<()>>,
}

impl HistoryWriter {
    pub fn begin(config: &Config, grant: &mut Grant) -> HistoryWriter {
        let parent = grant.status_from_parent.take();
        let (history, mut entry) = (History::new(config), entry_of(grant));
        let (news, inbox) = mpsc::channel();
        let write = move || {
            let line = history.begin(&entry);
            for news in inbox {
                match news {
                    News::Alive(now) => line.iter().for_each(|line| line.set_last_seen(now)),
                    News::Ended(now, outcome, status) => {
                        let status = status.or_else(|| ask(parent?));
                        let outcome = outcome.or(status.map(Outcome::of_status));
                        (entry.ended, entry.outcome, entry.exit_status) = (Some(now), outcome, status);
                        return history.end(&entry);
                    }
                }
            }
        };
        HistoryWriter { news, writer: std::thread::Builder::new().stack_size(256 * 1024).spawn(write).ok() }
    }

    /// So that the job's hours count even if its keeper is killed, as Slurm does.
    pub fn note_alive(&self) {
        let _ = self.news.send(News::Alive(Timestamp::now()));
    }

    /// Without an outcome, the status decides it.
    pub fn note_end(&self, outcome: Option<Outcome>, exit_status: Option<u8>) {
        let _ = self.news.send(News::Ended(Timestamp::now(), outcome, exit_status));
    }

    /// Returns once the end is written.
    pub fn finish(self) {
        drop(self.writer.map(JoinHandle::join));
    }
}

/// Before Linux 6.15 only a command's parent learns its status. A submitted job's parent passes it on.
fn ask(mut parent: UnixStream) -> Option<u8> {
    let mut status = [0];
    parent.set_read_timeout(Some(Duration::from_secs(10))).ok()?;
    parent.read_exact(&mut status).ok().map(|()| status[0])
}

fn entry_of(grant: &Grant) -> HistoryEntry {
    let (claim, job) = (&grant.claim, &grant.claim.label.job);
    HistoryEntry {
        version: crate::history::VERSION,
        id: claim.id,
        parent: grant.ancestors.last().copied(),
        command: job.command.clone(),
        note: job.note.clone(),
        gpus: claim.gpus(),
        ids: grant.gpus.iter().map(|gpu| gpu.id()).collect(),
        share: claim.share(),
        queued: job.queued,
        started: claim.label.since,
        ended: None,
        priority: Some(grant.priority),
        outcome: None,
        exit_status: None,
        last_seen: None,
    }
}
