//! A reservation from its grant to its release. The keeper sleeps throughout, and wakes only for events.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::{Family, idle};
use crate::config::Config;
use crate::gpu::touch;
use crate::history::{Entry, History};
use crate::ledger::{Claim, DRIVER_STEP, HEARTBEAT, Kind, Ledger, Order};
use crate::reserve::Grant;
use crate::sys::fd::{self, earliest};
use crate::sys::process::Process;
use crate::sys::{memory, procfs};

/// Of the processes that outlive a command. Each takes room in the label, and may take a descriptor.
const MAX_FOLLOWED: usize = 100;

pub struct Terms<'a> {
    pub process: &'a Process,
    pub anchor: Option<&'a Process>,
    pub deadline: Option<Instant>,
    pub idle: Option<Duration>,
}

pub fn keep(config: &Config, grant: Grant, terms: Terms) {
    let (history, mut entry) = (History::new(config), Entry::of(&grant));
    // On a thread of its own, because a home folder on a dead server must not keep a GPU reserved.
    let (finished, ending) = std::sync::mpsc::channel();
    let scribe = std::thread::Builder::new().stack_size(256 * 1024).spawn(move || {
        history.append(&entry);
        // Most of what has been run so far is not needed again for hours.
        memory::shed_code();
        entry.ended = ending.recv().ok();
        history.append(&entry);
    });

    let Grant { ledger, claim, touches, .. } = grant;
    let mut claim = claim.without_job_end();
    claim.label.keeper_pid = Some(std::process::id() as i32);
    let left_behind = wait_for_the_end(config, &ledger, &mut claim, &terms);
    // They too lose the lifeline before their GPU memory is free.
    let deadline = Instant::now() + DRIVER_STEP;
    for process in left_behind.iter().filter(|process| procfs::stat(process.pid).is_some_and(|stat| stat.exiting)) {
        process.ends_by(Some(deadline));
    }
    touch::close(touches);
    terms.anchor.iter().for_each(|anchor| anchor.signal(Signal::SIGKILL));
    let ended = jiff::Timestamp::now();
    claim.release(&ledger);
    let _ = finished.send(ended);
    drop(scribe.map(|scribe| scribe.join()));
}

/// Returns the processes that the command was seen to leave behind.
fn wait_for_the_end(config: &Config, ledger: &Ledger, claim: &mut Claim, terms: &Terms) -> Vec<Process> {
    let mut left_behind = Vec::new();
    let is_run = claim.label.kind == Kind::Run;
    let (mut deadline, mut idle_watch) = (terms.deadline, None);
    // Once it is over, only nested runs are waited for.
    let (mut over, mut forced) = (false, false);
    loop {
        let order = claim.order();
        let expired = deadline.take_if(|deadline| Instant::now() >= *deadline).is_some();
        if !forced && (order == Some(Order::Force) || (expired && is_run)) {
            forced = true;
            force(ledger, claim, terms.process);
        }
        let ended = terms.process.has_ended();
        over |= forced || expired;
        over |= order == Some(Order::Release) && (ended || !is_run);
        over |= ended && (!is_run || claim.job_has_gone());
        over |= idle_watch.as_ref().is_some_and(idle::Watch::has_fired);

        let mut inner = None;
        let mut retry = None;
        if over {
            idle_watch = None;
            claim.close_to_nested_runs(ledger);
            // It must outlast every nested run (invariant 10), so any one of them will do to sleep on.
            let watched =
                ledger.holders_within(claim.id).and_then(|all| all.first().map(|one| ledger.watch(one)).transpose());
            match watched {
                Ok(None) => return left_behind,
                Ok(Some(None)) => continue,
                Ok(Some(lifeline)) => inner = lifeline,
                Err(_) => retry = Some(Instant::now() + HEARTBEAT),
            }
        } else if let Some(limit) = terms.idle.filter(|_| ended || !is_run)
            && idle_watch.as_ref().is_none_or(idle::Watch::has_died)
        {
            idle_watch = idle::Watch::start(config, ledger, claim, limit);
            retry = idle_watch.is_none().then(|| Instant::now() + HEARTBEAT);
        }
        if (ended || over) && !claim.label.lingering {
            let holders = if over { Vec::new() } else { Family::of_claim(claim).holders() };
            left_behind.extend(holders.into_iter().take(MAX_FOLLOWED).filter_map(Process::open));
            let kept_by = left_behind.iter().map(|process| process.pid).collect();
            claim.relabel(|label| (label.lingering, label.kept_by) = (true, kept_by));
        }

        let mut fds = vec![claim.bell()];
        fds.extend(terms.process.fd().filter(|_| !ended));
        fds.extend((ended && !over).then(|| claim.job_watch()));
        fds.extend(idle_watch.iter().map(AsFd::as_fd).chain(inner.iter().map(AsFd::as_fd)));
        fd::wait(&fds, earliest([deadline, retry, terms.process.next_look().filter(|_| !ended)]));
    }
}

/// Ends a run's processes, and then whatever is still nested in the reservation.
fn force(ledger: &Ledger, claim: &mut Claim, command: &Process) {
    claim.close_to_nested_runs(ledger);
    if claim.label.kind == Kind::Run {
        Family::of_claim(claim).terminate(command, |members| {
            let kept_by = members.iter().take(MAX_FOLLOWED).map(|member| member.pid).collect();
            claim.relabel(|label| (label.terminating, label.kept_by) = (true, kept_by));
        });
    }
    // Each is told by one keeper only, as many programs take a second SIGTERM for "skip the checkpoint".
    let nested = ledger.holders_within(claim.id).unwrap_or_default();
    for inner in nested.iter().filter(|inner| !nested.iter().any(|outer| outer.has_keeper && inner.is_within(outer))) {
        let _ = ledger.order(inner, Order::Force);
    }
}
