//! Watches the jobs that parked jobs follow, and says when a follower must be looked at again.

use std::collections::{HashMap, HashSet, VecDeque};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use crate::ledger::{Id, SupervisorLine};
use crate::record::{Dependencies, JobSpec, Records};
use crate::sys::fd;

/// How often to look at a job that has no supervisor to sleep on: one that is paused, or parked in another backlog.
const POLL: Duration = Duration::from_secs(1);
/// With thousands of those, the pause is this many times as long as a look at all of them takes.
const POLL_FACTOR: u32 = 100;
const POSTPONEMENT: Duration = Duration::from_millis(200);

pub struct Followers {
    /// For each follower, at most how many jobs it still waits for.
    open: HashMap<Id, usize>,
    /// For each of those jobs, its followers in order, and whether they need its success.
    awaited: HashMap<Id, Vec<(Id, bool)>>,
    watched: Vec<(Id, SupervisorLine)>,
    /// The awaited jobs that may have changed.
    to_look_at: HashSet<Id>,
    /// The followers that may be ready, or may have to be skipped.
    to_decide: VecDeque<Id>,
    /// Those that could not be decided, and when to try again.
    postponed: Vec<Id>,
    next_try: Instant,
    next_poll: Instant,
}

impl Followers {
    pub fn new() -> Followers {
        Followers {
            open: HashMap::new(),
            awaited: HashMap::new(),
            watched: Vec::new(),
            to_look_at: HashSet::new(),
            to_decide: VecDeque::new(),
            postponed: Vec::new(),
            next_try: Instant::now(),
            next_poll: Instant::now() + POLL,
        }
    }

    /// Notes that a job waits for the `open` ones among those that it follows.
    pub fn add(&mut self, follower: &JobSpec, open: &[Id]) {
        let must_succeed: HashSet<_> = follower.after.iter().collect();
        self.open.insert(follower.id, open.len());
        for id in open {
            let followers = self.awaited.entry(*id).or_default();
            if followers.is_empty() {
                self.to_look_at.insert(*id);
            }
            followers.push((follower.id, must_succeed.contains(id)));
        }
    }

    pub fn remove(&mut self, follower: Id) {
        self.open.remove(&follower);
    }

    /// Notes that a job is no longer parked here, or that its supervisor has gone.
    pub fn note_change(&mut self, id: Id) {
        if self.awaited.contains_key(&id) {
            self.to_look_at.insert(id);
        }
    }

    /// Looks at the awaited jobs that may have ended. Those that are parked here cannot.
    pub fn look(&mut self, records: &Records, is_parked_here: impl Fn(Id) -> bool) {
        let began = Instant::now();
        let is_poll = began >= self.next_poll;
        if is_poll {
            self.to_look_at.extend(self.awaited.keys());
        }
        let watched: HashSet<_> = self.watched.iter().map(|(id, _)| *id).collect();
        let ids: Vec<_> = self.to_look_at.drain().filter(|id| !watched.contains(id) && !is_parked_here(*id)).collect();
        for id in ids {
            // Find the supervisor first, because it records the job's end before it goes.
            let supervisor = records.folders.iter().find_map(|folder| folder.supervisor_of(id).ok().flatten());
            let standing = Dependencies::new(records).standing(id);
            if standing.is_final() {
                self.note_end(id, standing.has_gone_wrong());
            } else if let Some(supervisor) = supervisor.filter(|_| self.watched.len() < fd::limit() / 8) {
                self.watched.push((id, supervisor));
            }
        }
        if is_poll {
            self.next_poll = Instant::now() + POLL.max(began.elapsed() * POLL_FACTOR);
        }
    }

    fn note_end(&mut self, id: Id, has_gone_wrong: bool) {
        for (follower, needs_success) in self.awaited.remove(&id).unwrap_or_default() {
            let Some(open) = self.open.get_mut(&follower) else { continue };
            *open = open.saturating_sub(1);
            if *open == 0 || (needs_success && has_gone_wrong) {
                self.open.remove(&follower);
                self.to_decide.push_back(follower);
            }
        }
    }

    pub fn postpone(&mut self, follower: Id) {
        self.postponed.push(follower);
        self.next_try = Instant::now() + POSTPONEMENT;
    }

    pub fn next_to_decide(&mut self) -> Option<Id> {
        if self.to_decide.is_empty() && Instant::now() >= self.next_try {
            self.to_decide.extend(self.postponed.drain(..));
        }
        self.to_decide.pop_front()
    }

    pub fn has_undecided(&self) -> bool {
        !self.to_decide.is_empty()
    }

    /// When there is next something to do, unless a supervisor goes before that.
    pub fn next_step(&self) -> Option<Instant> {
        let is_busy = !self.to_decide.is_empty() || !self.to_look_at.is_empty();
        let next_try = (!self.postponed.is_empty()).then_some(self.next_try);
        fd::earliest([is_busy.then(Instant::now), next_try, (!self.open.is_empty()).then_some(self.next_poll)])
    }

    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.watched.iter().map(|(_, supervisor)| supervisor.0.as_fd())
    }

    /// Marks the watched jobs whose supervisor has gone, so that they are read again.
    pub fn note_supervisors_gone(&mut self) {
        let gone = self.watched.extract_if(.., |(_, supervisor)| fd::is_ready(&supervisor.0));
        self.to_look_at.extend(gone.map(|(id, _)| id));
    }
}
