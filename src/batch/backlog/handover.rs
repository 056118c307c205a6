//! Hands a job to the backlog of our surroundings, and starts one if there is none.
//!
//! The backlog greets, we name the job, and it answers. It wakes no job before it has answered. So if it dies without
//! an answer, the job has not started, and can be offered again.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};

use super::UNPARKED;
use super::process::Backlog;
use crate::config::Config;
use crate::ledger::{Id, Ledger, Place, fingerprint};
use crate::record::{JobSpec, OwnRecord, RecordFolder, Records};
use crate::sys::channel::Channel;
use crate::sys::signals::InheritedSignals;
use crate::sys::{self, fork, surroundings};

/// A backlog that does not greet within this time may be stopped. A new one then takes its socket's name.
const GREETING_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TRIES: usize = 10;
/// Each backlog wakes when one of its user's jobs starts. With more of them, parking would cost more than it saves.
const MAX_BACKLOGS: usize = 32;

#[derive(Serialize, Deserialize)]
pub(super) struct Offer {
    pub id: Id,
    /// When it joins the queue, as uptime, unless it follows other jobs.
    pub arrival: Duration,
    /// The backlog may leave a job with us that needs a ticket now.
    pub may_decline: bool,
}

/// Whether the backlog has taken the job, or why it could not.
pub(super) type Answer = Result<bool, String>;

/// Whether a further job of ours could be parked: many wait before it, or some are parked already.
pub fn is_queue_deep(config: &Config) -> bool {
    let Ok(ledger) = Ledger::open(config.lock_folder()) else { return false };
    let has_many = |places: Vec<Place>| {
        places.len() >= UNPARKED
            && places.iter().filter(|place| ledger.is_own_ticket(place)).nth(UNPARKED - 1).is_some()
    };
    our_backlogs(&ledger) > 0 || ledger.all_places().is_ok_and(has_many)
}

fn our_backlogs(ledger: &Ledger) -> usize {
    ledger.backlog_owners().unwrap_or_default().into_iter().filter(|owner| *owner == sys::uid()).count()
}

pub struct Handover<'a> {
    config: &'a Config,
    signals: InheritedSignals,
    /// A hash of all that the backlog's jobs must have in common.
    surroundings: u64,
}

impl<'a> Handover<'a> {
    /// For jobs of the same pool as this one, that were submitted within the same jobs. So is this process.
    pub fn new(config: &'a Config, spec: &JobSpec, signals: InheritedSignals) -> Handover<'a> {
        // A job's next try has the same id, but its end would spare a backlog that is older than that try.
        let try_of = |id: &Id| Some((*id, Records::open(config).ok()?.get(*id).ok()??.progress.tries));
        let within: Vec<_> = spec.within.iter().map(|id| try_of(id).unwrap_or((*id, 0))).collect();
        let surroundings = fingerprint(&(surroundings::describe(), &signals, &spec.pool, within));
        Handover { config, signals, surroundings }
    }

    /// Parks a job whose record says that it waits. The caller must then drop the record, and not close it.
    pub fn park(&self, record: &OwnRecord, arrival: Duration) -> Result<()> {
        self.hand_over(record, &Offer { id: record.id, arrival, may_decline: false }).map(drop)
    }

    /// The same, unless the job needs a ticket now. Returns whether it is parked.
    pub fn offer(&self, record: &OwnRecord) -> Result<bool> {
        self.hand_over(record, &Offer { id: record.id, arrival: sys::uptime(), may_decline: true })
    }

    fn hand_over(&self, record: &OwnRecord, offer: &Offer) -> Result<bool> {
        let path = record.folder.socket_path(self.surroundings)?;
        for _ in 0..MAX_TRIES {
            let socket = match UnixStream::connect(&path) {
                Ok(socket) => socket,
                Err(error) => {
                    if error.kind() == ErrorKind::ConnectionRefused {
                        let _ = fs::remove_file(&path);
                    }
                    let has_too_many =
                        || Ledger::open(self.config.lock_folder()).is_ok_and(|it| our_backlogs(&it) >= MAX_BACKLOGS);
                    ensure!(record.progress.follows || !has_too_many(), "you have too many backlogs");
                    let Some(socket) = self.start_backlog(&record.folder, &path)? else { continue };
                    socket
                }
            };
            let channel = Channel::from(socket);
            if !sys::fd::wait(&[channel.as_fd()], Some(Instant::now() + GREETING_TIMEOUT)) {
                let _ = fs::remove_file(&path);
            } else if channel.receive::<()>().is_some() {
                channel.send(offer);
                if let Some(answer) = channel.receive::<Answer>() {
                    return answer.map_err(|why| anyhow!(why));
                }
            }
        }
        bail!("no gpulock-submit process would take the job\nCheck `ulimit -u` and free memory, and try again.")
    }

    /// Starts a backlog, and returns a connection to it. None if another process has just started one.
    fn start_backlog(&self, folder: &Rc<RecordFolder>, path: &Path) -> Result<Option<UnixStream>> {
        let listener = match UnixListener::bind(path) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => return Ok(None),
            bound => bound.with_context(|| folder.cannot("make a socket beside"))?,
        };
        let Ok(socket) = UnixStream::connect(path) else { return Ok(None) };
        let kept_fds = fork::KeptFds::of(folder.fds().chain([listener.as_fd()]));
        let started = fork::detach(crate::batch::NAME, kept_fds, || {
            if let Ok(backlog) = Backlog::new(self.config, folder.clone(), listener, path, self.signals.clone()) {
                backlog.run();
            }
        });
        started.inspect_err(|_| drop(fs::remove_file(path)))?;
        Ok(Some(socket))
    }
}
