//! A backlog's loop: it takes jobs, ends those that are cancelled or skipped, and wakes those that are due.
//!
//! It writes nothing when it dies. Its jobs' records then read as `paused`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use nix::sys::signal::Signal;

use super::followers::Followers;
use super::handover::{Answer, Offer};
use super::line::{self, Due, Line};
use super::tickets::OwnTickets;
use super::waking::{self, WakingOrder};
use crate::batch::on_end;
use crate::config::Config;
use crate::keeper::OUTER_JOB_ENDS;
use crate::ledger::{BacklogList, Cause, HEARTBEAT, Id, JobKey, Ledger, ParkedJob};
use crate::record::{
    BacklogLifeline, Dependencies, JobState, OwnRecord, Parking, Readiness, Record, RecordFolder, Records,
};
use crate::sys::channel::Channel;
use crate::sys::fd::{self, earliest};
use crate::sys::signals::{InheritedSignals, SignalCatcher};
use crate::sys::{self, procfs};

/// How long to go on with one kind of work, such as skipping thousands of jobs, before new jobs get an answer.
const SLICE: Duration = Duration::from_millis(50);
/// How long a process that has connected may take to name its job.
const OFFER_TIMEOUT: Duration = Duration::from_secs(2);
/// Jobs are woken one at a time, to keep their order. One that takes this long to find its place is passed.
const WAKING_PATIENCE: Duration = Duration::from_secs(10);
const MAX_WAKINGS: usize = 8;
/// The pause before a step that could not be taken is tried again.
const RETRY: Duration = Duration::from_millis(100);

/// A job that has been woken, and has no place yet.
struct Woken {
    id: Id,
    parking: Option<Parking>,
    channel: Channel,
    since: Instant,
}

pub struct Backlog<'a> {
    config: &'a Config,
    /// Whether the settings could be read from here at our start. A relative path may keep them from that.
    can_check_settings: bool,
    folder: Rc<RecordFolder>,
    /// A job may follow one whose record is in another folder.
    records: Records,
    lifeline: BacklogLifeline,
    listener: UnixListener,
    /// The socket's path and inode.
    socket: (&'a Path, u64),
    signals: SignalCatcher,
    for_jobs: InheritedSignals,
    /// Every job that is parked here, with the inode of its own lifeline.
    parked: HashMap<Id, Option<u64>>,
    followers: Followers,
    line: Line,
    tickets: OwnTickets,
    list: BacklogList,
    woken: Vec<Woken>,
    /// The jobs that have been cancelled, and whose records do not say so yet. None is by the job around them.
    cancelled: HashMap<Id, Option<u32>>,
    /// The followers that could not be decided, and when to try again.
    undecided: (Vec<Id>, Instant),
    /// When to see whether a job in `line` is due.
    next_review: Instant,
    /// Keeps the reservation that our jobs are nested in alive, as their waiters would.
    parent: Option<File>,
}

impl<'a> Backlog<'a> {
    pub fn new(
        config: &'a Config,
        folder: Rc<RecordFolder>,
        listener: UnixListener,
        socket: &'a Path,
        for_jobs: InheritedSignals,
    ) -> Result<Backlog<'a>> {
        listener.set_nonblocking(true)?;
        Ok(Backlog {
            config,
            can_check_settings: Config::load(config.flags.clone()).is_ok(),
            records: Records::in_folder(config, folder.clone()),
            lifeline: BacklogLifeline::new(folder.clone())?,
            folder,
            listener,
            socket: (socket, socket.symlink_metadata().map_or(0, |metadata| metadata.ino())),
            signals: SignalCatcher::of_all(&[Signal::SIGTERM, OUTER_JOB_ENDS].into_iter().collect())?,
            for_jobs,
            parked: HashMap::new(),
            followers: Followers::new(),
            line: Line::default(),
            tickets: OwnTickets::default(),
            list: BacklogList::default(),
            woken: Vec::new(),
            cancelled: HashMap::new(),
            undecided: (Vec::new(), Instant::now()),
            next_review: Instant::now(),
            parent: None,
        })
    }

    /// Returns when no job is left, or at SIGTERM.
    pub fn run(mut self) {
        while self.read_signals() {
            self.take_a_job();
            self.end_cancelled_jobs();
            self.decide_followers();
            self.wake_a_job_if_due();
            self.publish_list();
            if self.parked.is_empty() && self.woken.is_empty() {
                break;
            }
            self.sleep();
        }
        let (path, inode) = self.socket;
        if path.symlink_metadata().is_ok_and(|metadata| metadata.ino() == inode) {
            let _ = fs::remove_file(path);
        }
    }

    /// Returns false if we must end.
    fn read_signals(&mut self) -> bool {
        while let Some(signal) = self.signals.caught() {
            if signal != OUTER_JOB_ENDS {
                return false;
            }
            for id in self.parked.keys().copied().collect::<Vec<_>>() {
                self.note_cancel(id, None);
            }
        }
        true
    }

    fn sleep(&mut self) {
        if self.line.is_empty() || !self.woken.is_empty() {
            self.tickets.stop_watching();
        }
        if self.line.is_empty() && self.woken.is_empty() {
            self.parent = None;
        }
        let until = earliest([
            self.next_waking().filter(|_| !self.line.is_empty()),
            self.followers.next_step(),
            (!self.undecided.0.is_empty()).then_some(self.undecided.1),
            (!self.cancelled.is_empty()).then(Instant::now),
        ]);
        let mut fds = vec![self.lifeline.as_fd(), self.listener.as_fd(), self.signals.as_fd()];
        fds.extend(self.woken.iter().map(|woken| woken.channel.as_fd()).chain(self.followers.fds()));
        let first_ticket = fds.len();
        fds.extend(self.tickets.fds());
        let ready = fd::wait_for_which(&fds, until);

        if ready.last().is_some_and(|at| *at >= first_ticket) {
            self.next_review = Instant::now();
        }
        if ready.iter().any(|at| (3..first_ticket).contains(at)) {
            self.followers.note_supervisors_gone();
            self.note_placed_jobs();
        }
        if ready.contains(&0) {
            self.lifeline.clear_rings();
            for id in self.parked.keys().copied().collect::<Vec<_>>() {
                self.read_marks(id);
            }
        }
    }

    // Taking jobs.

    fn take_a_job(&mut self) {
        let Ok((socket, _)) = self.listener.accept() else { return };
        let channel = Channel::from(socket);
        channel.send(&());
        if let Some(offer) = channel.receive_by::<Offer>(Instant::now() + OFFER_TIMEOUT) {
            let answer: Answer = self.take(&offer).map_err(|error| format!("{error:#}"));
            channel.send(&answer);
        }
    }

    /// Returns false if the job needs a ticket now, and its sender can give it one.
    fn take(&mut self, offer: &Offer) -> Result<bool> {
        let id = offer.id;
        let record = self.read(id)?;
        // A backlog before us has skipped it, and died before it could answer.
        if record.is_finished() {
            return Ok(true);
        }
        ensure!(record.progress.state == JobState::Waiting, "job {id} does not wait");
        // A job that comes back for a retry had its place before.
        self.note_placed_jobs();
        if record.progress.follows {
            self.park(id)?;
            self.records.add_new_folders(self.config);
            let readiness = Dependencies::new(&self.records).readiness(&record.spec);
            self.read_marks(id);
            self.act_on(&record, readiness);
        } else {
            self.join_line(&record, offer.arrival);
            let is_declined = self.needs_ticket(&record, offer.arrival) && offer.may_decline && self.is_first_due(id);
            let parked = if is_declined { Ok(false) } else { self.park(id).map(|()| true) };
            if !matches!(parked, Ok(true)) {
                self.line.remove(id);
                self.list.remove(id);
                return parked;
            }
            self.read_marks(id);
        }
        // Once `submit` has returned, `status` must show the job.
        self.publish_list();
        Ok(true)
    }

    fn read(&self, id: Id) -> Result<Record> {
        match self.folder.read(id) {
            Ok(record) => record.with_context(|| format!("the record of job {id} has been deleted")),
            Err(problem) => bail!(problem.message),
        }
    }

    fn park(&mut self, id: Id) -> Result<()> {
        if self.lifeline.is_removed() {
            let _ = fs::remove_file(self.socket.0);
        }
        self.lifeline.park(id)?;
        self.parked.insert(id, self.folder.lifeline_inode(id));
        Ok(())
    }

    fn join_line(&mut self, record: &Record, arrival: Duration) {
        let spec = &record.spec;
        let is_like_the_others = spec.parking.is_some_and(|it| self.line.has_class(it.class) && it.timeout.is_none());
        if !is_like_the_others || arrival > sys::uptime() {
            self.next_review = Instant::now();
        }
        self.line.add(spec.id, arrival, spec.parking);
        if let Some(Parking { class, time_limit, .. }) = spec.parking {
            let program = spec.command.first().map(|word| word.to_text()).unwrap_or_default();
            let command = procfs::file_name(&program).chars().take(100).collect();
            let (id, arrival, note) = (spec.id, arrival.as_nanos() as u64, spec.note.clone());
            self.list.add(ParkedJob { id, arrival, class, command, note, time_limit });
        }
        if let (None, Some(parent), Ok(ledger)) = (&self.parent, spec.parent, record.ledger()) {
            let holder = ledger.holders().unwrap_or_default().into_iter().find(|it| it.key() == JobKey::ours(parent));
            self.parent = holder.and_then(|holder| ledger.join(&holder));
        }
    }

    /// Whether a job that has just joined the line may be due, by the tickets as we last read them.
    fn needs_ticket(&mut self, record: &Record, arrival: Duration) -> bool {
        let rank = line::rank(record.spec.id, arrival, record.spec.parking);
        let is_due = record.spec.parking.is_none_or(|parking| line::needs_ticket(rank, &parking, &self.tickets.awake));
        if is_due {
            self.next_review = Instant::now();
        }
        is_due
    }

    fn is_first_due(&mut self, id: Id) -> bool {
        self.woken.is_empty() && matches!(self.review(), Ok(Due::Now(first)) if first == id)
    }

    fn publish_list(&mut self) {
        if self.list.is_outdated()
            && let Ok(ledger) = Ledger::create(self.config.lock_folder())
        {
            self.list.publish(&ledger);
        }
    }

    // Ending jobs.

    fn read_marks(&mut self, id: Id) {
        let marks = self.folder.marks(id);
        if marks.is_cancelled {
            self.note_cancel(id, Some(if marks.is_cancelled_by_root { 0 } else { sys::uid() }));
        } else if marks.moved_at.is_some() {
            self.line.hurry(id);
            self.next_review = Instant::now();
        }
    }

    fn note_cancel(&mut self, id: Id, by: Option<u32>) {
        self.line.remove(id);
        self.followers.remove(id);
        self.cancelled.entry(id).or_insert(by);
    }

    fn end_cancelled_jobs(&mut self) {
        let until = Instant::now() + SLICE;
        while let Some((&id, &by)) = self.cancelled.iter().next().filter(|_| Instant::now() < until) {
            self.cancelled.remove(&id);
            self.end(id, JobState::Cancelled, Cause::Cancelled { by }.to_string(), by == Some(sys::uid()));
        }
    }

    /// Records the end of a job that never had a process. If that fails, the job is left to read as paused.
    fn end(&mut self, id: Id, state: JobState, reason: String, is_known_to_owner: bool) {
        if let Ok((record, mut own)) = self.take_over(id) {
            own.progress.stop(state, Some(reason));
            own.progress.reported = is_known_to_owner;
            // Whoever has waited for this end must not find the job in the queue.
            self.list.remove(id);
            if own.save().is_ok() {
                let _ = on_end::start_for(&record, &own.progress);
            }
            self.lifeline.unpark(id);
            own.close();
        }
        self.forget(id);
        self.list.remove(id);
    }

    /// Opens a parked job's record and its own lifeline. Fails if another process has taken the job from us.
    fn take_over(&self, id: Id) -> Result<(Record, OwnRecord)> {
        let record = self.read(id)?;
        let own = OwnRecord::take_over(&record)?;
        let is_ours = self.lifeline.has(id) && self.parked.get(&id) == Some(&own.inbox.inode());
        ensure!(is_ours && record.progress.state == JobState::Waiting, "job {id} is no longer parked here");
        Ok((record, own))
    }

    fn forget(&mut self, id: Id) {
        self.lifeline.unpark(id);
        self.parked.remove(&id);
        self.line.remove(id);
        self.followers.remove(id);
        self.followers.note_change(id);
    }

    // Followers.

    fn decide_followers(&mut self) {
        if Instant::now() >= self.undecided.1 {
            for id in std::mem::take(&mut self.undecided.0) {
                self.followers.decide_again(id);
            }
        }
        self.followers.look(&self.records, |id| self.parked.contains_key(&id));
        let until = Instant::now() + SLICE;
        let records = self.records.clone();
        let mut dependencies = Dependencies::new(&records);
        let mut decided = HashSet::new();
        while Instant::now() < until
            && let Some(id) = self.followers.next_to_decide()
        {
            if !self.parked.contains_key(&id) || !decided.insert(id) {
                continue;
            }
            match self.read(id) {
                Ok(record) if record.is_following() => self.act_on(&record, dependencies.readiness(&record.spec)),
                Ok(_) => {}
                Err(_) => self.forget(id),
            }
        }
    }

    fn act_on(&mut self, record: &Record, readiness: Readiness) {
        let id = record.spec.id;
        if self.folder.marks(id).is_cancelled || self.cancelled.contains_key(&id) {
            return self.read_marks(id);
        }
        let is_done = match readiness {
            Readiness::WaitsFor(open) => return self.followers.add(&record.spec, &open),
            Readiness::SkippedFor(other) => self.skip(id, other),
            Readiness::Ready => self.let_into_queue(id),
        };
        if !is_done {
            self.undecided.0.push(id);
            self.undecided.1 = Instant::now() + RETRY;
        }
    }

    /// Returns false if that must be decided again.
    fn skip(&mut self, id: Id, other: Id) -> bool {
        // Under the lock, a `rerun` of the other job either finds this one skipped, or has queued the other already.
        let Ok(Some(_lock)) = self.folder.try_lock() else { return false };
        let mut dependencies = Dependencies::new(&self.records);
        let standing = dependencies.standing(other);
        if !standing.is_final() || standing.is_success() {
            return false;
        }
        let reason = dependencies.why_skipped(other);
        self.end(id, JobState::Skipped, reason, false);
        true
    }

    fn let_into_queue(&mut self, id: Id) -> bool {
        let Ok((record, mut own)) = self.take_over(id) else {
            self.forget(id);
            return true;
        };
        own.progress.follows = false;
        own.progress.queued = Timestamp::now();
        // If a power cut undoes this, `resume` only decides it again.
        if own.save_unflushed().is_err() {
            return false;
        }
        self.join_line(&record, sys::uptime());
        self.next_review = Instant::now();
        self.read_marks(id);
        true
    }

    // Waking.

    /// Reads our user's tickets, and finds the first job that is due.
    fn review(&mut self) -> Result<Due> {
        self.tickets.read(&Ledger::create(self.config.lock_folder())?, &self.line, &mut self.list)?;
        Ok(self.line.first_due(&self.tickets.awake, sys::uptime()))
    }

    /// When a job may next be woken. None while too many have not found their places.
    fn next_waking(&self) -> Option<Instant> {
        let after_the_last = self.woken.last().map(|woken| woken.since + WAKING_PATIENCE);
        after_the_last.max(Some(self.next_review)).filter(|_| self.woken.len() < MAX_WAKINGS)
    }

    fn wake_a_job_if_due(&mut self) {
        if self.line.is_empty() || self.next_waking().is_none_or(|at| Instant::now() < at) {
            return;
        }
        let pause = match self.review() {
            Ok(Due::Now(id)) if self.wake(id).is_ok() => Duration::ZERO,
            // No event comes when a waiter is stopped.
            Ok(Due::Later(at)) => at.map_or(HEARTBEAT, |at| at.saturating_sub(sys::uptime()).min(HEARTBEAT)),
            Ok(Due::Now(_)) | Err(_) => {
                self.tickets.stop_watching();
                RETRY * 10
            }
        };
        self.next_review = Instant::now() + pause;
    }

    /// After an error, the job is still parked.
    fn wake(&mut self, id: Id) -> Result<()> {
        // A waiter outlasts a broken settings file. So must the thousands of jobs behind it.
        if self.can_check_settings {
            Config::load(self.config.flags.clone())?;
        }
        let (record, own) = match self.take_over(id) {
            Ok(both) => both,
            Err(error) if sys::is_shortage(&error) => return Err(error),
            Err(_) => {
                self.forget(id);
                self.list.remove(id);
                return Ok(());
            }
        };
        let arrival = self.line.arrival_of(id).unwrap_or_else(sys::uptime);
        // The job must not look parked when it ends, or comes back for a retry.
        self.lifeline.unpark(id);
        match waking::wake(&record, &own.inbox, &WakingOrder { arrival, signals: self.for_jobs.clone() }) {
            Ok(channel) => self.woken.push(Woken { id, parking: record.spec.parking, channel, since: Instant::now() }),
            Err(error) if sys::is_shortage(&error) && self.lifeline.park(id).is_ok() => return Err(error),
            Err(_) => self.list.remove(id),
        }
        self.forget(id);
        Ok(())
    }

    /// Takes note of the woken jobs that have found their places, or have ended.
    fn note_placed_jobs(&mut self) {
        for woken in self.woken.extract_if(.., |woken| fd::is_ready(&woken.channel)) {
            self.list.remove(woken.id);
            if let Some(parking) = woken.parking {
                self.tickets.note_woken(woken.id, parking);
            }
            self.next_review = Instant::now();
        }
    }
}
