//! Which processes belong to a reservation, and how they are ended.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::ledger::{Claim, Id, Ledger, Reservation, Stage};
use crate::reserve::environment;
use crate::sys;
use crate::sys::process::Process;
use crate::sys::procfs::{self, FileId};

/// From SIGTERM to SIGKILL.
pub const GRACE: Duration = Duration::from_secs(30);

pub struct Family {
    id: Id,
    owner: u32,
    /// The command or held process, while it lives and its pid means something here.
    head: Option<i32>,
    /// The job's lifeline, which background processes inherit.
    lifeline: Option<FileId>,
    pub(super) touches: Vec<i32>,
    /// Its label is damaged or from another container, so descent cannot be traced.
    untraceable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribution {
    To(Id),
    Outside,
    Unknown,
}

impl Family {
    pub fn of(ledger: &Ledger, reservation: &Reservation) -> Family {
        let (holder, label) = (&reservation.holder, reservation.label.as_ref());
        let local = label.and_then(|label| Some((label.job.local_pid()?, label)));
        let lifeline = ledger.job_lifeline(holder.id, holder.owner).ok().flatten();
        Family {
            id: holder.id,
            owner: holder.owner,
            head: local.map(|(pid, _)| pid).filter(|_| reservation.stage == Stage::Running),
            lifeline: lifeline.map(|(_, metadata)| procfs::file_id(&metadata)),
            touches: local.map(|(_, label)| label.touch_pids.clone()).unwrap_or_default(),
            untraceable: local.is_none(),
        }
    }

    /// Built from the keeper's own memory, so that nothing in the shared folder decides who is signalled.
    pub(super) fn of_claim(claim: &Claim) -> Family {
        let stat = nix::sys::stat::fstat(claim.job_watch()).ok();
        Family {
            lifeline: stat.map(|stat| (stat.st_dev, stat.st_ino)),
            ..Family::without_reservation(claim.id, claim.label.job.pid)
        }
    }

    pub(super) fn without_reservation(id: Id, pid: i32) -> Family {
        Family { id, owner: sys::uid(), head: Some(pid), lifeline: None, touches: Vec::new(), untraceable: false }
    }

    /// To the first of the families that includes the process.
    pub fn attribute<'a>(families: impl IntoIterator<Item = &'a Family>, pid: i32) -> Attribution {
        let mut verdict = Attribution::Outside;
        for family in families {
            match family.includes(pid) {
                Some(true) => return Attribution::To(family.id),
                Some(false) => {}
                None => verdict = Attribution::Unknown,
            }
        }
        verdict
    }

    fn includes(&self, pid: i32) -> Option<bool> {
        let owner = procfs::owner(pid)?;
        if self.touches.contains(&pid) || self.head.is_some_and(|head| ancestry(pid).any(|ancestor| ancestor == head)) {
            return Some(true);
        }
        if owner != self.owner {
            return Some(false);
        }
        let is_marked = |pid| procfs::owner(pid) == Some(self.owner) && self.marks(pid) == Some(true);
        let marked = ancestry(pid).skip(1).any(is_marked) || self.marks(pid)?;
        (marked || !self.untraceable).then_some(marked)
    }

    /// Whether the process carries the reservation's id or lifeline. None if we may not look.
    fn marks(&self, pid: i32) -> Option<bool> {
        Some(procfs::has_variable(pid, &format!("{}={}", environment::ID, self.id))? || self.holds_lifeline(pid))
    }

    fn holds_lifeline(&self, pid: i32) -> bool {
        self.lifeline.is_some_and(|lifeline| procfs::has_open_for_reading(pid, lifeline))
    }

    /// The processes that keep the reservation alive, as far as this user may see them.
    pub fn holders(&self) -> Vec<i32> {
        procfs::pids()
            .into_iter()
            .filter(|pid| procfs::owner(*pid) == Some(self.owner) && self.holds_lifeline(*pid))
            .collect()
    }

    /// The known, the marked, and all that descend from them, apart from the head and gpulock's own helpers.
    fn members(&self, head: &Process, known: &[Process]) -> Vec<Process> {
        let pids = procfs::pids();
        let is_marked = |pid: &i32| procfs::owner(*pid) == Some(self.owner) && self.marks(*pid) == Some(true);
        let alive = known.iter().chain([head]).filter(|process| !process.has_ended()).map(|process| process.pid);
        let roots: HashSet<_> = pids.iter().copied().filter(is_marked).chain(alive).collect();
        let is_member = |pid: &i32| {
            ancestry(*pid).any(|ancestor| roots.contains(&ancestor))
                && procfs::stat(*pid).is_some_and(|stat| !stat.ended && !sys::fork::is_helper_name(&stat.name))
        };
        // A job can have more processes than we may have descriptors.
        pids.into_iter().filter(|pid| *pid != head.pid).filter(is_member).filter_map(Process::without_fd).collect()
    }

    /// SIGTERM, then SIGKILL after the grace. Returns once all have gone. `beforehand` is shown who is to be told.
    pub(super) fn terminate(&self, head: &Process, beforehand: impl FnOnce(&[Process])) {
        let kill_at = Instant::now() + GRACE;
        let mut members = self.members(head, &[]);
        beforehand(&members);
        while !members.is_empty() || !head.has_ended() {
            let killing = Instant::now() >= kill_at;
            for member in [head].into_iter().chain(&members) {
                member.signal(if killing { Signal::SIGKILL } else { Signal::SIGTERM });
                // A stopped process would not act on the SIGTERM.
                member.signal(Signal::SIGCONT);
            }
            // What they start while tidying up is left in peace until they have gone.
            let until = if killing { Instant::now() + Duration::from_secs(1) } else { kill_at };
            head.ends_by(Some(until));
            for member in &members {
                if let Some(watched) = Process::open(member.pid).filter(|_| !member.has_ended()) {
                    watched.ends_by(Some(until));
                }
            }
            // One that was known only by its descent may be an orphan by now.
            members = self.members(head, &members);
        }
    }
}

/// The process, its parent, and so on. Bounded, because pids can be reused while we read.
fn ancestry(pid: i32) -> impl Iterator<Item = i32> {
    std::iter::successors(Some(pid), |pid| Some(procfs::stat(*pid)?.parent).filter(|parent| *parent > 0)).take(1000)
}
