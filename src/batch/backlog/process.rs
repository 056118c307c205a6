//! A backlog's state and loop, and how it takes a job. `decisions` and `due` have the loop's other steps.
//!
//! It writes nothing when it dies. Its jobs' records then read as `paused`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::due::Woken;
use super::followers::Followers;
use super::handover::{Answer, Offer};
use super::line::{self, Due, Line, Rank};
use super::tickets::OwnTickets;
use crate::batch::on_end::LineQueue;
use crate::config::Config;
use crate::keeper::OUTER_JOB_ENDS;
use crate::ledger::{BacklogList, Cause, Id, JobKey, JobLabel, Ledger, ParkedJob, Placeholder, SHORT_STEP};
use crate::record::{BacklogLifeline, Dependencies, JobState, OwnRecord, Parking, Record, RecordFolder, Records};
use crate::sys::channel::Channel;
use crate::sys::fd::{self, earliest};
use crate::sys::signals::{InheritedSignals, SignalCatcher};
use crate::sys::{self, procfs};

/// How long a process that has connected may take to name its job.
const OFFER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Backlog<'a> {
    pub config: &'a Config,
    /// Whether the settings could be read from here at our start. A relative path may keep them from that.
    pub can_check_settings: bool,
    pub folder: Rc<RecordFolder>,
    /// A job may follow one whose record is in another folder.
    pub records: Records,
    pub lifeline: BacklogLifeline,
    listener: UnixListener,
    /// The socket's path and inode.
    socket: (&'a Path, u64),
    signals: SignalCatcher,
    pub for_jobs: InheritedSignals,
    /// Every job that is parked here, with the inode of its own lifeline.
    pub parked: HashMap<Id, Option<u64>>,
    pub followers: Followers,
    pub line: Line,
    pub tickets: OwnTickets,
    pub list: BacklogList,
    /// By class.
    pub placeholders: HashMap<u64, Placeholder>,
    ledger: Option<Arc<Ledger>>,
    pub woken: Vec<Woken>,
    pub on_end: LineQueue,
    /// The jobs that have been cancelled, and whose records do not say so yet.
    pub cancelled: HashMap<Id, Cause>,
    /// When to see whether a job in `line` is due.
    pub next_review: Instant,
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
        // Make that link now, because the disk may be full when it is needed.
        folder.path_of_program_as(crate::batch::NAME);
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
            placeholders: HashMap::new(),
            ledger: None,
            woken: Vec::new(),
            on_end: LineQueue::default(),
            cancelled: HashMap::new(),
            next_review: Instant::now(),
            parent: None,
        })
    }

    /// Returns when no job is left, or at SIGTERM.
    pub fn run(mut self) {
        while self.read_signals() {
            self.read_rings();
            self.note_placed_jobs();
            self.take_a_job();
            self.end_cancelled_jobs();
            self.decide_followers();
            self.wake_a_job_if_due();
            self.publish_list();
            self.on_end.start_some();
            if self.parked.is_empty() && self.woken.is_empty() && self.on_end.is_empty() {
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
                self.note_cancel(id, Cause::Cancelled { by: None });
            }
            // These may have been too new to get the signal themselves.
            for woken in &self.woken {
                self.folder.mark_cancelled(woken.id);
            }
        }
        true
    }

    fn sleep(&mut self) {
        if self.line.is_empty() && self.woken.is_empty() {
            self.parent = None;
            self.placeholders.clear();
            self.tickets.stop_watching();
        }
        let (lines, next_line) = self.on_end.next_step();
        let until = earliest([
            next_line,
            self.next_waking().filter(|_| !self.line.is_empty()),
            self.followers.next_step(),
            (!self.cancelled.is_empty()).then(Instant::now),
        ]);
        let own = [self.lifeline.as_fd(), self.listener.as_fd(), self.signals.as_fd()];
        let woken = self.woken.iter().map(|woken| woken.channel.as_fd());
        let mut fds: Vec<_> = own.into_iter().chain(woken).chain(lines).chain(self.followers.fds()).collect();
        let first_ticket = fds.len();
        // While a job is being woken, no other could be.
        fds.extend(self.tickets.fds().filter(|_| self.woken.is_empty() && !self.line.is_empty()));
        if fd::wait_for_which(&fds, until).last().is_some_and(|at| *at >= first_ticket) {
            self.next_review = Instant::now();
        }
    }

    fn read_rings(&mut self) {
        if fd::is_ready(&self.lifeline) {
            self.lifeline.clear_rings();
            for id in self.parked.keys().copied().collect::<Vec<_>>() {
                self.read_marks(id);
            }
        }
    }

    fn take_a_job(&mut self) {
        let channel = match self.listener.accept() {
            Ok((socket, _)) => Channel::from(socket),
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            // The connection stays ready, so without a pause we would spin.
            Err(_) => return std::thread::sleep(SHORT_STEP),
        };
        channel.send(&());
        if let Some(offer) = channel.receive_by::<Offer>(Instant::now() + OFFER_TIMEOUT) {
            let answer: Answer = self.take(&offer).map_err(|error| format!("{error:#}"));
            channel.send(&answer);
        }
    }

    /// Returns false if the job needs a ticket now, and its sender can give it one.
    fn take(&mut self, offer: &Offer) -> Result<bool> {
        let id = offer.id;
        let record = self.folder.read_existing(id)?;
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

    fn park(&mut self, id: Id) -> Result<()> {
        if self.lifeline.is_removed() {
            let _ = fs::remove_file(self.socket.0);
        }
        self.lifeline.park(id)?;
        self.parked.insert(id, self.folder.lifeline_inode(id));
        Ok(())
    }

    pub fn join_line(&mut self, record: &Record, arrival: Duration) {
        let spec = &record.spec;
        let is_like_the_others = spec.parking.is_some_and(|it| self.line.has_class(it.class) && it.timeout.is_none());
        if !is_like_the_others || arrival > sys::uptime() {
            self.next_review = Instant::now();
        }
        self.line.add(spec.id, arrival, spec.parking);
        if let Some(Parking { class, time_limit, .. }) = spec.parking {
            let program = spec.command.first().map(|word| word.to_text()).unwrap_or_default();
            let command = JobLabel::short_command(procfs::file_name(&program));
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
        let rank = Rank::of(record.spec.id, arrival, record.spec.parking);
        let is_due = record.spec.parking.is_none_or(|parking| line::needs_ticket(rank, &parking, &self.tickets.awake));
        if is_due {
            self.next_review = Instant::now();
        }
        is_due
    }

    fn is_first_due(&mut self, id: Id) -> bool {
        self.woken.is_empty() && matches!(self.review(), Ok(Due::Now(first)) if first == id)
    }

    /// The lock folder, made anew if a cleaner has removed it.
    pub fn ledger(&mut self) -> Result<Arc<Ledger>> {
        let ledger = match self.ledger.take().filter(|ledger| ledger.is_intact()) {
            Some(ledger) => ledger,
            None => Arc::new(Ledger::create(self.config.lock_folder())?),
        };
        Ok(self.ledger.insert(ledger).clone())
    }

    fn publish_list(&mut self) {
        if self.list.is_outdated()
            && let Ok(ledger) = self.ledger()
        {
            self.list.publish(&ledger);
        }
    }

    /// Opens a parked job's record and its own lifeline. Fails if another process has taken the job from us.
    pub fn take_over(&self, id: Id) -> Result<(Record, OwnRecord)> {
        let record = self.folder.read_existing(id)?;
        let own = OwnRecord::take_over(&record)?;
        let is_ours = self.lifeline.has(id) && self.parked.get(&id) == Some(&own.inbox.inode());
        ensure!(is_ours && record.progress.state == JobState::Waiting, "job {id} is no longer parked here");
        Ok((record, own))
    }

    /// Lets go of a job. If nothing else looks after it, it then reads as paused.
    pub fn forget(&mut self, id: Id) {
        // A job that is being woken stays in the list until it has its ticket.
        if self.woken.last().is_none_or(|woken| woken.id != id) {
            self.list.remove(id);
        }
        self.lifeline.unpark(id);
        self.parked.remove(&id);
        self.line.remove(id);
        self.followers.remove(id);
        self.followers.note_change(id);
    }
}
