//! Ends a job whose keeper was killed. A new keeper, the stand-in, is started only for this. So the job still ends if
//! the command that asked for the end is interrupted.

use std::time::Instant;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::ending::{self, Ending};
use crate::config::Config;
use crate::job::{JobProcesses, JobTracker, ProcessTable};
use crate::ledger::{Cause, DRIVER_STEP, Ledger, Order, Reservation, SigtermTurn};
use crate::sys::process::{Process, ProcessId};
use crate::sys::{fork, procfs};

/// A handle on a stand-in, for the command that started it.
pub struct StandIn {
    /// The stand-in's process. None if it has finished already.
    keeper: Option<Process>,
    owner: u32,
    /// The job's processes, as they were when the stand-in began.
    processes: Vec<ProcessId>,
}

impl StandIn {
    /// Starts a stand-in that carries out `order`. `lost` is the reservation that has lost its keeper.
    pub fn start(config: &Config, ledger: &Ledger, lost: &Reservation, order: Order) -> Result<StandIn> {
        let job = JobProcesses::without_keeper(ledger, lost);
        let processes = job.processes(&ProcessTable::default(), &procfs::pids());
        let turn = ledger.take_sigterm_turn(&lost.holder);
        let keep = fork::KeptFds::of(ledger.fds().into_iter().chain(turn.fd()));
        let work = || {
            // The stand-in holds the job's lifeline. So the claim lasts until the whole job has gone, even the
            // processes that have closed their descriptors. Our caller must not hold it, or it would be ended too.
            let _lifeline = ledger.join(&lost.holder);
            // A hold's process is never signalled. If the label and the marks are lost, an anchor shows it is a hold.
            let anchors = anchors(&job);
            let is_run = !ledger.is_hold(lost) && anchors.is_empty();
            match order {
                Order::Force(cause) if is_run => end_run(config, ledger, lost, cause, job, &turn),
                _ => end_hold(ledger, lost, order, &anchors),
            }
        };
        let pid = fork::detach(super::NAME, keep, work)?;
        Ok(StandIn { keeper: Process::open(pid), owner: lost.holder.owner, processes })
    }

    /// Whether the stand-in has done all that it can.
    pub fn has_finished(&self) -> bool {
        self.keeper.as_ref().is_none_or(Process::has_ended)
    }

    /// The pids that are left of the job, if the stand-in may signal none of them. Otherwise empty.
    pub fn out_of_reach(&self) -> Vec<i32> {
        let left: Vec<_> = self.processes.iter().filter(|process| process.is_alive()).collect();
        let is_stuck = left.iter().all(|process| !ending::can_reach(**process, Some(self.owner)));
        if is_stuck { left.iter().map(|process| process.pid).collect() } else { Vec::new() }
    }
}

fn anchors(job: &JobProcesses) -> Vec<Process> {
    let table = ProcessTable::default();
    let found = procfs::pids().into_iter().filter_map(|pid| table.get(pid)).filter(|process| job.is_anchor(process));
    found.filter_map(|anchor| anchor.id.open()).collect()
}

fn end_hold(ledger: &Ledger, hold: &Reservation, order: Order, anchors: &[Process]) {
    if let Order::Force(cause) = order {
        ending::order_nested_to_end(ledger, hold.holder.key(), cause);
    }
    if !anchors.is_empty()
        && let Some(label) = &hold.label
    {
        ledger.note_expired(hold.holder.id, &label.job, hold.holder.claims.keys().cloned().collect());
    }
    for anchor in anchors {
        anchor.signal(Signal::SIGKILL);
        anchor.ends_by(Some(Instant::now() + DRIVER_STEP));
    }
}

fn end_run(config: &Config, ledger: &Ledger, run: &Reservation, cause: Cause, job: JobProcesses, turn: &SigtermTurn) {
    ending::report_end_to_supervisor(ledger, run, cause);
    let nested = ending::end_nested(ledger, run.holder.key(), cause);
    let mut ending = Ending::for_owner(cause, nested, config.rules.grace, run.holder.owner);
    ending.only_kills = matches!(turn, SigtermTurn::Theirs);
    let gpus: Vec<_> = run.holder.claims.keys().cloned().collect();
    let command = run.label.as_ref().and_then(|label| label.job.process()).filter(|command| job.knows(*command));
    let command = command.and_then(ProcessId::open);
    let mut tracker = JobTracker::of(job);
    ending.run_to_end(&mut tracker, command.as_ref(), || ending::pids_on(config, &gpus));
}
