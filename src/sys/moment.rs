//! Lists the processes that began after some moment, without reading about all the others.
//!
//! If the pids may have wrapped, every process is read, at about 10 µs each.

use std::time::Duration;

use nix::time::ClockId;
use nix::unistd::{SysconfVar, sysconf};

use super::process::ProcessId;
use super::procfs;

/// Listing /proc costs about as much as trying this many pids.
const MAX_TRIED: i32 = 200;
/// We assume that the kernel gives out no more pids than this within one clock tick.
const MAX_PIDS_PER_TICK: i32 = 100;

/// A point in time that can be compared with the start of a process.
#[derive(Clone, Copy)]
pub struct Moment {
    /// Clock ticks after boot, as in a process's start time.
    pub ticks: u64,
    counters: Option<Counters>,
}

/// The last pid that the kernel gave out, and the number of forks since boot.
#[derive(Clone, Copy)]
struct Counters {
    last_pid: i32,
    forks: u64,
}

impl Moment {
    pub fn now() -> Moment {
        Moment { ticks: ticks_now(), counters: Counters::read() }
    }

    pub fn at(ticks: u64) -> Moment {
        Moment { ticks, counters: None }
    }

    /// The first tick that is surely after this uptime. If the host was suspended since then, the result is later.
    pub fn after_uptime(time: Duration) -> Moment {
        let ago = super::uptime().saturating_sub(time);
        Moment::at(ticks_in(since_boot().saturating_sub(ago)) + 1)
    }

    /// Whether a process began before this moment. If it began in the same tick, its pid decides.
    pub fn is_after(self, process: ProcessId) -> bool {
        let has_earlier_pid =
            |counters: Counters| (counters.last_pid - MAX_PIDS_PER_TICK..=counters.last_pid).contains(&process.pid);
        process.started < self.ticks || (process.started == self.ticks && self.counters.is_some_and(has_earlier_pid))
    }

    /// Whether the kernel's last pid is still the same as at this moment.
    ///
    /// This is a cheap way to tell that no process has begun since, unless the pids have wrapped all the way round.
    pub fn has_no_newer_pid(self) -> bool {
        self.counters.is_some_and(|counters| Some(counters.last_pid) == kernel_number("ns_last_pid"))
    }

    /// The pids of all the processes that began between this moment and a later one, oldest first where that
    /// is known. The list may also have pids of older processes, pids of threads, and unused pids.
    pub fn pids_until(self, later: Moment) -> Vec<i32> {
        let Some((from, to)) = self.counters.zip(later.counters) else { return procfs::pids() };
        let range = from.last_pid + 1..=to.last_pid;
        let is_range_sure = !may_have_wrapped(&from, &to);
        if is_range_sure && to.last_pid - from.last_pid <= MAX_TRIED {
            return range.collect();
        }
        // A pid is given out a moment before /proc lists it, so the newest pids are always included.
        let newest = (to.last_pid - MAX_PIDS_PER_TICK).max(0) + 1..=to.last_pid;
        let is_candidate = |pid: &i32| !newest.contains(pid) && (!is_range_sure || range.contains(pid));
        procfs::pids().into_iter().filter(is_candidate).chain(newest.clone()).collect()
    }
}

/// Whether the kernel may have started again from the lowest pid between these two readings.
///
/// A lower last pid shows that. But after as many forks as there are free pids, the last pid can be higher again.
fn may_have_wrapped(from: &Counters, to: &Counters) -> bool {
    let forks = to.forks.wrapping_sub(from.forks);
    to.last_pid < from.last_pid || (forks > 64 && kernel_number("pid_max").is_none_or(|most| forks > most as u64 / 4))
}

impl Counters {
    fn read() -> Option<Counters> {
        // Not /proc/loadavg, whose last pid is made up under lxcfs and gVisor.
        let last_pid = kernel_number("ns_last_pid").filter(|_| procfs::shows_our_pids())?;
        let stat = procfs::read(".", "stat")?;
        let forks = stat.lines().find_map(|line| line.strip_prefix("processes ")?.parse().ok())?;
        Some(Counters { last_pid, forks })
    }
}

fn kernel_number(name: &str) -> Option<i32> {
    procfs::read("sys/kernel", name)?.trim().parse().ok()
}

pub fn ticks_per_second() -> u64 {
    sysconf(SysconfVar::CLK_TCK).ok().flatten().map_or(100, |ticks| ticks as u64)
}

/// The time since the process started.
pub fn age(process: ProcessId) -> Duration {
    Duration::from_millis(ticks_now().saturating_sub(process.started) * 1000 / ticks_per_second())
}

fn ticks_now() -> u64 {
    ticks_in(since_boot())
}

fn ticks_in(time: Duration) -> u64 {
    time.as_millis() as u64 * ticks_per_second() / 1000
}

/// The time since boot. Unlike `uptime`, it includes the time that the host was suspended.
fn since_boot() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(last_pid: i32, forks: u64) -> Moment {
        Moment { ticks: 0, counters: Some(Counters { last_pid, forks }) }
    }

    #[test]
    fn only_the_new_pids_are_tried() {
        assert_eq!(at(500, 10).pids_until(at(503, 13)), [501, 502, 503]);
    }

    #[test]
    fn every_process_is_listed_once_the_pids_may_have_wrapped() {
        let myself = std::process::id() as i32;
        let far = myself + 1000;
        for later in [at(far - 1, 20), at(far + 3, 10_000_000), Moment { ticks: 0, counters: None }] {
            assert!(at(far, 10).pids_until(later).contains(&myself));
        }
    }
}
