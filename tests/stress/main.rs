//! Mixed requests under a hail of signals and cancels, watched by an independent judge (judge.c).
//!
//! STRESS_JOBS and STRESS_SEED ask for a longer or another run. The seed fixes the requests, and the
//! sequence of signals; which process each one hits depends on the scheduler.

mod crashes;
mod evidence;
mod faults;
mod host;

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use host::{GPUS, Host};

const AT_ONCE: usize = 12;
/// Marks a job that has no descriptors. Only its keeper holds its GPUs, so that one is not killed.
const NEEDS_KEEPER: &str = "NEEDS_KEEPER";
/// With no job judged for this long, a GPU is stuck.
const STUCK: Duration = Duration::from_secs(90);

#[test]
fn no_overlap_and_nothing_left_behind() {
    assert_sound(&[None]);
}

#[test]
#[ignore = "needs root"]
fn several_users_never_overlap_and_leave_nothing_behind() {
    assert_sound(&[Some(61001), Some(61002), Some(61003)]);
}

#[test]
fn the_judge_catches_a_broken_lock() {
    let _alone = alone();
    let host = Host::new();
    let mut storm = Storm::new(&host, &[None]);
    storm.lock_is_broken = true;
    storm.blow(|| host.tally("overlaps") > 0 || host.tally("judged") >= 2000);
    assert!(host.tally("overlaps") > 0);
}

/// A storm reaps every child of this process, so only one can blow at a time.
fn alone() -> std::sync::MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// How often each thing that the storm must cover has really happened.
fn events(host: &Host) -> [(&'static str, u64); 5] {
    let errors = host.errors();
    let said =
        |phrases: &[&str]| errors.lines().filter(|line| phrases.iter().all(|it| line.contains(it))).count() as u64;
    [
        ("submitted and waited for", host.tally("waited")),
        ("cancelled while waiting", said(&["has left the queue: cancelled"])),
        ("cancelled while running", said(&["ending job", "cancelled by"])),
        ("preempted", said(&["ending job", "preempted for"])),
        ("queued again after that", said(&["it queues again"])),
    ]
}

fn assert_sound(users: &[Option<u32>]) {
    let _alone = alone();
    let (host, jobs) = (Host::new(), setting("STRESS_JOBS", 500));
    let mut storm = Storm::new(&host, users);
    // A short run can miss an event by chance, so it goes on for a while until it has seen each. It sends no more
    // signals then, or on a slow disk no submitted job would live to its end.
    storm.strikes_until = jobs;
    let has_seen_all = || events(&host).iter().all(|(_, count)| *count > 0) || host.tally("judged") >= jobs + 10_000;
    // This returns only once every process that it led to has ended.
    storm.blow(|| host.tally("judged") >= jobs && has_seen_all() || host.tally("overlaps") > 0);
    println!(
        "{} jobs judged, at most {} records at once; events: {:?}; signals: {:?}",
        host.tally("judged"),
        storm.most_records,
        events(&host),
        storm.sent
    );

    assert_eq!(host.tally("overlaps"), 0, "two jobs were on one GPU");
    for (event, count) in events(&host) {
        assert!(count > 0, "no job was {event}");
    }
    let expected = [
        // A hold's process can be killed at any point.
        "there is no process",
        "so nothing is held",
        // Jobs are ended on purpose.
        "has reached its time limit",
        "cancelled by",
        "preempted for",
        "queues again",
        // `submit` says this of a job that is signalled before it has its place.
        "ended by SIGTERM",
        "the job was ended before it had its place",
        // A submitted job's waiter or supervisor can be signalled later too.
        "is paused: its waiting process was killed",
        "gpulock's processes were told to end",
        // A cancel can come too late, or after the keeper was killed.
        "it may have ended already",
        "has lost its keeper",
    ];
    let errors = host.errors();
    let is_remedy = |line: &str| line.starts_with(' ');
    // How often a start is killed depends on the machine. But each of these needs a kill of its own.
    let after_a_kill = ["cannot start a process", "was killed before it answered"];
    let (failed_starts, unexpected): (Vec<_>, Vec<_>) = errors
        .lines()
        .filter(|line| !is_remedy(line) && !expected.iter().any(|known| line.contains(known)))
        .partition(|line| after_a_kill.iter().any(|known| line.contains(known)));
    assert_eq!(unexpected, [""; 0]);
    println!("{} starts failed, and {} kills could explain that", failed_starts.len(), storm.killed_starts);
    assert!(failed_starts.len() <= storm.killed_starts, "{} kills, but {failed_starts:#?}", storm.killed_starts);
    assert!(storm.most_records < 40 * AT_ONCE, "{} records piled up", storm.most_records);
    for user in users {
        // `wait --mine` reports a paused job every time, but a failure only once.
        assert!(host.command("gpulock cancel -q --mine", *user).status().unwrap().success());
        let wait = || host.command("gpulock wait -q --mine", *user).status().unwrap();
        assert!(wait().success() || wait().success(), "a failure was reported twice");
        // A killed supervisor's lifeline stays in the lock folder for as long as the job's record is kept.
        assert!(host.command("gpulock jobs -q --clear", *user).status().unwrap().success());
        assert!(
            host.command("gpulock run --nonblock --gpus all true", *user).status().unwrap().success(),
            "a GPU is stuck"
        );
    }
    storm.blow(|| true);
    assert_eq!(host.records(), Vec::<std::path::PathBuf>::new());
}

struct Storm<'a> {
    host: &'a Host,
    users: &'a [Option<u32>],
    requests: Rng,
    faults: Rng,
    /// The signals stop once this many jobs are judged.
    strikes_until: u64,
    started: HashSet<Pid>,
    stopped: Vec<(Pid, Instant)>,
    sent: BTreeMap<(String, &'static str), u64>,
    /// How many of the killed processes may have been starting a keeper, a helper or a supervisor.
    killed_starts: usize,
    most_records: usize,
    /// Half of the jobs then lock other files than the rest.
    lock_is_broken: bool,
}

impl<'a> Storm<'a> {
    fn new(host: &'a Host, users: &'a [Option<u32>]) -> Storm<'a> {
        // Keepers then become our children, so we can find them, and signal nothing that is not ours.
        nix::sys::prctl::set_child_subreaper(true).unwrap();
        let mut requests = Rng::with_seed(setting("STRESS_SEED", 1));
        let faults = requests.fork();
        Storm {
            host,
            users,
            requests,
            faults,
            strikes_until: u64::MAX,
            started: HashSet::new(),
            stopped: Vec::new(),
            sent: BTreeMap::new(),
            killed_starts: 0,
            most_records: 0,
            lock_is_broken: false,
        }
    }

    fn blow(&mut self, is_enough: impl Fn() -> bool) {
        let mut progress = (0, Instant::now());
        let mut enough = false;
        loop {
            enough = enough || is_enough();
            while !enough && self.started.len() < AT_ONCE {
                self.start();
            }
            std::thread::sleep(Duration::from_micros(self.faults.u64(..12_000)));
            if !enough {
                match self.faults.u32(..400) {
                    0 => self.collect_failures(),
                    1..30 => self.cancel(),
                    _ if self.host.tally("judged") < self.strikes_until => self.strike(),
                    _ => {}
                }
            }
            for (pid, _) in self.stopped.extract_if(.., |(_, until)| Instant::now() >= *until) {
                let _ = kill(pid, Signal::SIGCONT);
            }
            if !self.reap() && enough {
                return;
            }
            self.most_records = self.most_records.max(self.host.records().len());
            if self.host.tally("judged") > progress.0 {
                progress = (self.host.tally("judged"), Instant::now());
            }
            assert!(progress.1.elapsed() < STUCK, "stuck, with {:?} and {:#?}", descendants(), self.host.records());
        }
    }

    fn start(&mut self) {
        let rng = &mut self.requests;
        let amount =
            ["", "", "", "-g 2", "-g 3", "-s 1/2", "-s 1/3", "-s 25%", "-s 3/4", "-g 2 -s 1/2"][rng.usize(..10)];
        let place = if !amount.contains("-g") && rng.u8(..4) == 0 {
            format!("-d {}", rng.usize(..GPUS))
        } else {
            String::new()
        };
        let manner = ["", "", "", "", "", "--priority 1", "--nonblock", "-w 0.02"][rng.usize(..8)];
        // Limits that never pass, but that let jobs fill gaps; and one that ends its job.
        let limit =
            ["", "", "--time-limit 10m", "--time-limit 1h", "--time-limit 2h", "--time-limit 5ms"][rng.usize(..6)];
        let kind = rng.u8(..12);
        // A hold that is preempted leaves its process on the GPU, by design.
        let preemptible = if kind >= 2 && rng.u8(..if kind == 5 { 2 } else { 12 }) == 0 { "--preemptible" } else { "" };
        // So does a hold's limit.
        let manner =
            format!("{manner} {preemptible} {}", if kind < 2 { limit.replace("5ms", "1m") } else { limit.to_owned() });
        let line = match kind {
            0 | 1 => format!("judge hold {amount} {place} {manner}"),
            2 => format!("gpulock run -q {amount} {place} {manner} judge nest"),
            3 | 4 => format!("gpulock run -q {amount} {place} {manner} judge launch"),
            5 => format!("judge submit {amount} {place} {manner} --retries {}", rng.u8(..2)),
            _ => format!("gpulock run -q {amount} {place} {manner} judge run"),
        };
        let mut command = self.host.command(&line, self.users[rng.usize(..self.users.len())]);
        command.envs(line.ends_with("launch").then_some((NEEDS_KEEPER, "")));
        if self.lock_is_broken && rng.bool() {
            command.env("GPULOCK_DIR", self.host.path("other-locks"));
        }
        // Long enough to be caught running.
        let micros = rng.u32(..if preemptible.is_empty() { 15_000 } else { 60_000 });
        let pid = command.env("WORK_MICROS", micros.to_string()).spawn().unwrap().id();
        self.started.insert(Pid::from_raw(pid as i32));
    }

    /// Cancels a waiter or a running job, as its owner. Never a hold, whose process would stay on the GPU.
    fn cancel(&mut self) {
        let (target, choice) = (["gpulock", "judge"][self.faults.usize(..2)], self.faults.usize(..));
        let is_job = |pid: &Pid| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            ["judge\0run\0", "judge\0nest\0", "judge\0launch\0"].iter().any(|command| line.ends_with(command))
        };
        let jobs: Vec<_> = descendants().into_iter().filter(|(pid, name)| name == target && is_job(pid)).collect();
        let Some((pid, _)) = jobs.get(choice % jobs.len().max(1)) else { return };
        let Ok(process) = fs::metadata(format!("/proc/{pid}")) else { return };
        let owner = self.users.iter().flatten().copied().find(|user| *user == process.uid());
        self.launch(&format!("gpulock cancel {pid}"), owner);
    }

    /// Collects the failures whose own `wait` was killed, or they would pile up.
    fn collect_failures(&mut self) {
        let user = self.users[self.faults.usize(..self.users.len())];
        self.launch("gpulock wait -q --mine", user);
    }

    #[expect(clippy::zombie_processes, reason = "`reap` collects it")]
    fn launch(&self, line: &str, user: Option<u32>) {
        self.host.command(line, user).spawn().unwrap();
    }

    fn strike(&mut self) {
        let signal = [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGSTOP][self.faults.usize(..3)];
        let target = match self.faults.usize(..16) {
            0 => "gpulock-submit",
            other => ["gpulock", "judge", "gpulock-keeper"][other % 3],
        };
        // Now and then, long enough for a waiter to be passed over.
        let pause = Duration::from_millis(if self.faults.u32(..1000) == 0 { 5000 } else { self.faults.u64(..20) });
        let choice = self.faults.usize(..);
        let victims: Vec<_> = descendants().into_iter().filter(|(_, name)| name == target).collect();
        let Some((pid, name)) = victims.get(choice % victims.len().max(1)) else { return };
        let needs_keeper =
            || fs::read_to_string(format!("/proc/{pid}/environ")).is_ok_and(|all| all.contains(NEEDS_KEEPER));
        let signal = if signal == Signal::SIGKILL && target == "gpulock-keeper" && needs_keeper() {
            Signal::SIGSTOP
        } else {
            signal
        };
        // A process that detaches is still the child of the gpulock that waits for it.
        let may_be_starting = target == "gpulock-submit" || (target != "judge" && has_gpulock_as_parent(*pid));
        if kill(*pid, signal).is_ok() {
            self.killed_starts += usize::from(signal == Signal::SIGKILL && may_be_starting);
            *self.sent.entry((name.clone(), signal.as_str())).or_default() += 1;
            self.stopped.extend((signal == Signal::SIGSTOP).then(|| (*pid, Instant::now() + pause)));
        }
    }

    /// Returns whether any process is left.
    fn reap(&mut self) -> bool {
        loop {
            let status = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => return false,
                status => status.unwrap(),
            };
            self.started.retain(|pid| Some(*pid) != status.pid());
            self.stopped.retain(|(pid, _)| Some(*pid) != status.pid());
            // `wait` passes on a job's death by SIGKILL or SIGTERM as 137 or 143.
            let by_design = matches!(
                status,
                WaitStatus::Exited(_, 0 | 9 | 75 | 125 | 137 | 143)
                    | WaitStatus::Signaled(_, Signal::SIGKILL | Signal::SIGTERM, _)
            );
            assert!(by_design, "{status:?}: {}", self.host.errors());
        }
    }
}

impl Drop for Storm<'_> {
    /// After a failure, so that nothing outlives the test.
    fn drop(&mut self) {
        kill_descendants();
    }
}

fn kill_descendants() {
    while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok() {
        descendants().into_iter().for_each(|(pid, _)| _ = kill(pid, Signal::SIGKILL));
    }
}

/// A process's pid, name and parent.
fn read_stat(pid: impl std::fmt::Display) -> Option<(Pid, String, Pid)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let (pid, rest) = stat.split_once(" (")?;
    let (name, rest) = rest.rsplit_once(") ")?;
    Some((Pid::from_raw(pid.parse().ok()?), name.to_owned(), Pid::from_raw(rest.split(' ').nth(1)?.parse().ok()?)))
}

fn has_gpulock_as_parent(pid: Pid) -> bool {
    read_stat(pid).and_then(|(_, _, parent)| read_stat(parent)).is_some_and(|(_, name, _)| name.starts_with("gpulock"))
}

/// Every process below this one, with its name. Parents come before their children.
fn descendants() -> Vec<(Pid, String)> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let mut others: Vec<_> = entries.filter_map(|entry| read_stat(entry.file_name().display())).collect();
    let mut found = vec![(Pid::this(), String::new())];
    let mut next = 0;
    while let Some(&(parent, _)) = found.get(next) {
        found.extend(others.extract_if(.., |(_, _, of)| *of == parent).map(|(pid, name, _)| (pid, name)));
        next += 1;
    }
    found.split_off(1)
}
