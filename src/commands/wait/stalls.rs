//! Finds followers that cannot go on while `wait` waits for them, so that it does not hang.

use std::collections::{HashMap, HashSet};

use crate::config::Config;
use crate::ledger::Id;
use crate::record::{Record, Records, Standing};
use crate::reserve::environment;

/// The job that a follower waits for in vain, at any remove.
#[derive(Clone, Copy)]
pub enum Stall {
    /// It is paused or interrupted, or its record is damaged.
    By(Id, Standing),
    /// This `wait` is a part of it.
    ByOurOwnJob(Id),
}

impl Stall {
    pub fn explain(self, follower: Id) -> String {
        match self {
            Stall::By(id, standing @ Standing::Unreadable) => {
                format!("job {follower} waits for {}\n`gpulock jobs {id}` says more.", standing.describe(id))
            }
            Stall::By(id, standing) => {
                format!("job {follower} waits for {}\nIt goes on after `gpulock resume`.", standing.describe(id))
            }
            Stall::ByOurOwnJob(id) => {
                format!("job {follower} follows job {id}, which this wait is a part of\nWait for it from outside.")
            }
        }
    }
}

pub struct Stalls<'a> {
    config: &'a Config,
    /// The followers that have been found stalled. With this, a long chain is read only once.
    known: HashMap<Id, Stall>,
}

impl<'a> Stalls<'a> {
    pub fn new(config: &'a Config) -> Stalls<'a> {
        Stalls {
            config,
            known: environment::inherited_ids().into_iter().map(|id| (id, Stall::ByOurOwnJob(id))).collect(),
        }
    }

    pub fn find(&mut self, follower: &Record) -> Option<Stall> {
        let records = Records::of_user(self.config, follower.folder.owner).ok()?;
        let mut seen = HashSet::new();
        let mut next: Vec<_> = follower.spec.dependencies().collect();
        let stall = loop {
            let id = next.pop()?;
            match (records.get(id), self.known.get(&id)) {
                (Err(_), _) => break Stall::By(id, Standing::Unreadable),
                (Ok(Some(job)), _) if job.is_resumable() => break Stall::By(id, Standing::Stopped(job.progress.state)),
                (Ok(Some(job)), Some(stall)) if job.progress.state.is_active() => break *stall,
                (Ok(Some(job)), _) if job.is_following() => {
                    next.extend(job.spec.dependencies().filter(|id| seen.insert(*id)))
                }
                (Ok(_), _) => {}
            }
        };
        self.known.insert(follower.spec.id, stall);
        Some(stall)
    }
}
