//! Ends a job whose keeper was killed. A new keeper is started for just that, so that the end goes on if whoever
//! asked for it is interrupted.

use std::os::fd::AsFd;
use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::ending::{self, Ending};
use crate::config::Config;
use crate::job::{JobProcesses, ProcessTable, Tracker};
use crate::ledger::{Cause, DRIVER_STEP, Ledger, Order, Reservation, SigtermTurn};
use crate::sys::process::{Process, ProcessId};
use crate::sys::{fork, procfs};

pub struct StandIn {
    /// None if it has finished already.
    keeper: Option<Process>,
    owner: u32,
    /// The job's processes, as they were when it began.
    processes: Vec<ProcessId>,
}

impl StandIn {
    pub fn start(config: &Config, ledger: &Ledger, lost: &Reservation, order: Order) -> Result<StandIn> {
        let (job, owner) = (JobProcesses::without_keeper(ledger, lost), lost.holder.owner);
        let processes = job.processes(&ProcessTable::default(), &procfs::pids());
        let turn = ledger.take_sigterm_turn(&lost.holder);
        // With this the claim lasts until the whole job has gone, and not just those that have its descriptors.
        let lifeline = ledger.join(&lost.holder);
        let keep =
            fork::KeptFds::of(ledger.fds().into_iter().chain(lifeline.as_ref().map(AsFd::as_fd)).chain(turn.fd()));
        let work = || {
            // A hold's process is never signalled. If its label and its marks are lost, the anchor tells what it is.
            let anchors = anchors(&job);
            let is_run = !ledger.is_hold(lost) && anchors.is_empty();
            match order {
                Order::Force(cause) if is_run => end_run(config, ledger, lost, cause, job, &turn),
                _ => end_hold(ledger, lost, order, &anchors),
            }
        };
        Ok(StandIn { keeper: Process::open(fork::detach(super::NAME, keep, work)?), owner, processes })
    }

    /// Whether it has done all that it can.
    pub fn has_finished(&self) -> bool {
        self.keeper.as_ref().is_none_or(Process::has_ended)
    }

    /// What is left of the job, if all of that is out of its reach.
    pub fn out_of_reach(&self) -> Vec<i32> {
        let left: Vec<_> = self.processes.iter().filter(|process| process.is_alive()).collect();
        let is_stuck = left.iter().all(|process| !ending::can_reach(**process, Some(self.owner)));
        left.iter().filter(|_| is_stuck).map(|process| process.pid).collect()
    }
}

fn anchors(job: &JobProcesses) -> Vec<Process> {
    let table = ProcessTable::default();
    let found = procfs::pids().into_iter().filter_map(|pid| table.get(pid)).filter(|it| job.is_anchor(it));
    found.filter_map(|anchor| anchor.id.open()).collect()
}

fn end_hold(ledger: &Ledger, hold: &Reservation, order: Order, anchors: &[Process]) {
    if let Order::Force(cause) = order {
        ending::pass_on(ledger, hold.holder.key(), cause);
    }
    if let Some(label) = hold.label.as_ref().filter(|_| !anchors.is_empty()) {
        ledger.note_expired(hold.holder.id, &label.job, hold.holder.claims.keys().cloned().collect());
    }
    for anchor in anchors {
        anchor.signal(Signal::SIGKILL);
        anchor.ends_by(Some(Instant::now() + DRIVER_STEP));
    }
}

fn end_run(config: &Config, ledger: &Ledger, run: &Reservation, cause: Cause, job: JobProcesses, turn: &SigtermTurn) {
    ending::note_cut_short(ledger, run, cause);
    let mut ending = Ending::for_owner(cause, ending::end_nested(ledger, run.holder.key(), cause), run.holder.owner);
    ending.only_kills = matches!(turn, SigtermTurn::Anothers);
    let gpus: Vec<_> = run.holder.claims.keys().cloned().collect();
    let command = run.label.as_ref().and_then(|label| label.job.process()).filter(|it| job.knows(*it));
    let (command, mut tracker) = (command.and_then(ProcessId::open), Tracker::of(job));
    let on_gpus = || ending::pids_on(config, &gpus);
    while let Some((next, until)) = ending.step(&mut tracker, command.as_ref(), on_gpus).waiting_for {
        next.map(|next| next.ends_by(Some(until)));
    }
}
