//! The ways in which a host loses gpulock's processes. Only processes below the test are signalled.

use std::collections::{BTreeSet, HashSet};
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use crate::descendants;

/// A variable that holds the number of the job that a process belongs to. It is empty in other commands.
pub const JOB_MARK: &str = "STRESS_JOB";

/// The numbers of the jobs that had a process signalled.
pub type HitJobs = BTreeSet<usize>;

/// Kills every gpulock process. The commands live on.
pub fn kill_gpulock() -> HitJobs {
    signal_until_none_is_new(Signal::SIGKILL, is_gpulock)
}

/// Kills one gpulock process, if there is any.
pub fn kill_one(choice: usize) -> HitJobs {
    let victims: Vec<_> = descendants().into_iter().filter(|(_, name)| is_gpulock(name)).collect();
    // A process shows no variables while it execs, and we must know whose it is.
    let victim = victims.get(choice % victims.len().max(1)).and_then(|(pid, _)| Some((*pid, mark_of(*pid)?)));
    let Some((pid, mark)) = victim else { return HitJobs::new() };
    let _ = kill(pid, Signal::SIGKILL);
    mark.parse().into_iter().collect()
}

/// Sends SIGTERM to every process once, as a shutdown does.
pub fn terminate_all() -> HitJobs {
    descendants().into_iter().filter_map(|(pid, _)| signal_and_name_job(pid, Signal::SIGTERM)).collect()
}

/// Kills every process. They are all stopped first, so that none sees another die.
pub fn kill_all_at_once() -> HitJobs {
    let mut hit = signal_until_none_is_new(Signal::SIGSTOP, |_| true);
    hit.extend(signal_until_none_is_new(Signal::SIGKILL, |_| true));
    hit
}

/// Whether the process has a backlog's lifeline open. It has the same name as a supervisor.
pub fn is_backlog(pid: Pid) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    let mut open =
        fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().flat_map(|fd| fd.path().read_link());
    name.trim() == "gpulock-submit" && open.any(|path| path.to_string_lossy().contains("/live/backlog."))
}

fn is_gpulock(name: &str) -> bool {
    name.starts_with("gpulock")
}

/// Lists again after each pass, because a process can fork before its signal comes.
fn signal_until_none_is_new(signal: Signal, is_target: fn(&str) -> bool) -> HitJobs {
    let mut signalled = HashSet::new();
    let mut hit = HitJobs::new();
    loop {
        let mut targets = descendants();
        targets.retain(|(pid, name)| is_target(name) && signalled.insert(*pid));
        if targets.is_empty() {
            return hit;
        }
        hit.extend(targets.into_iter().filter_map(|(pid, _)| signal_and_name_job(pid, signal)));
    }
}

fn signal_and_name_job(pid: Pid, signal: Signal) -> Option<usize> {
    let mark = mark_of(pid);
    let _ = kill(pid, signal);
    mark?.parse().ok()
}

/// Returns once a new child shows its mark, or has ended. A fault before that would not be noted for its job.
pub fn wait_for_mark(child: Pid) {
    let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
    while mark_of(child).is_none() && waitid(Id::Pid(child), flags) == Ok(WaitStatus::StillAlive) {
        std::thread::yield_now();
    }
}

fn mark_of(pid: Pid) -> Option<String> {
    let variables = fs::read_to_string(format!("/proc/{pid}/environ")).ok()?;
    variables.split('\0').find_map(|variable| Some(variable.strip_prefix(JOB_MARK)?.strip_prefix('=')?.to_owned()))
}
