//! Submits jobs, kills gpulock's processes at random moments, and resumes. At the end, each accepted job must be in
//! exactly one true state, and must never have run twice at once.
//!
//! STRESS_JOBS and STRESS_SEED ask for a longer or another run. The seed fixes the jobs and the sequence of faults.
//! What each fault hits depends on the scheduler.

mod pipelines;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::Deserialize;

use crate::evidence::{self, Allowance, Event, Evidence, Record};
use crate::faults::{self, HitJobs, JOB_MARK};
use crate::host::Host;
use crate::{AT_ONCE, STUCK, alone, descendants, kill_descendants, setting};

/// A long run has many rounds, each on a new host, because `resume` reads every record and old ones are deleted.
const JOBS_PER_ROUND: u64 = 250;
/// What a run must have covered.
const COVERED: [&str; 12] = [
    "fault: kill gpulock",
    "fault: kill one",
    "fault: power cut",
    "fault: shutdown",
    "state: ok",
    "state: failed",
    "state: cancelled",
    "state: interrupted",
    "resumed",
    "rerun",
    "preempted",
    "outlived gpulock",
];

#[test]
fn each_job_has_one_true_state() {
    assert_true_states(&[None], &COVERED, |round| round.run());
}

#[test]
#[ignore = "needs root"]
fn each_job_of_three_users_has_one_true_state() {
    assert_true_states(&[Some(61001), Some(61002), Some(61003)], &COVERED, |round| round.run());
}

type Counts = BTreeMap<String, usize>;

fn assert_true_states(users: &[Option<u32>], covered: &[&str], run: fn(&mut Round)) {
    let _alone = alone();
    // Supervisors and keepers then become our children, so we can find them, and signal nothing that is not ours.
    nix::sys::prctl::set_child_subreaper(true).unwrap();
    let mut rng = Rng::with_seed(setting("STRESS_SEED", 1));
    let rounds = setting("STRESS_JOBS", JOBS_PER_ROUND).div_ceil(JOBS_PER_ROUND);
    let mut counts = Counts::new();
    let missed = |counts: &Counts| covered.iter().find(|name| counts.get(**name).is_none_or(|count| *count == 0));
    // A short run can miss an event by chance, so it goes on for a while until it has seen each.
    for number in 0..rounds + 3 {
        if number < rounds || missed(&counts).is_some() {
            let mut round = Round::new(users, rng.fork(), &mut counts);
            run(&mut round);
            round.resume_until_done();
            round.assert_records_are_true();
            round.assert_nothing_is_left();
        }
    }
    println!("{counts:#?}");
    assert_eq!(missed(&counts), None);
}

struct Job {
    user: Option<u32>,
    allowance: Allowance,
    /// A `cancel` or a `rerun` may be under way. With only one at a time, the evidence has them in their true order.
    is_being_changed: bool,
    /// The job that it follows, if any.
    follows: Option<pipelines::Link>,
}

/// A command in flight whose status matters, with the number of its job.
enum Call {
    Cancel(usize),
    Rerun(usize),
    Wait(usize),
}

struct Round<'a> {
    host: Host,
    users: &'a [Option<u32>],
    rng: Rng,
    jobs: Vec<Job>,
    calls: HashMap<Pid, Call>,
    /// When a process last ended, or the present wait began.
    last_progress: Instant,
    counts: &'a mut Counts,
}

impl<'a> Round<'a> {
    fn new(users: &'a [Option<u32>], rng: Rng, counts: &'a mut Counts) -> Round<'a> {
        let host = Host::new();
        fs::create_dir(host.path("jobs")).unwrap();
        fs::set_permissions(host.path("jobs"), Permissions::from_mode(0o755)).unwrap();
        File::create(host.path("resumed")).unwrap();
        Round { host, users, rng, jobs: Vec::new(), calls: HashMap::new(), last_progress: Instant::now(), counts }
    }

    fn run(&mut self) {
        for _ in 0..JOBS_PER_ROUND {
            // The queue must be short at times, or preemptible jobs would never start.
            let most = self.rng.usize(3..=AT_ONCE * 2);
            self.reap_until(|| descendants().iter().filter(|(_, name)| is_in_flight(name)).count() < most);
            self.submit();
            std::thread::sleep(Duration::from_micros(self.rng.u64(..30_000)));
            match self.rng.u8(..100) {
                0..12 => self.call(Call::Cancel, 6),
                12..24 => self.call(Call::Rerun, 20),
                24..32 => self.call(Call::Wait, 6),
                32..38 => self.resume(),
                38..52 => {
                    let choice = self.rng.u8(..10);
                    self.cause_fault(choice);
                    self.resume();
                }
                _ => {}
            }
        }
    }

    fn submit(&mut self) {
        let rng = &mut self.rng;
        let user = self.users[rng.usize(..self.users.len())];
        let amount = ["", "", "", "-g 0", "-g 0", "-g 2", "-g 3", "-s 1/2"][rng.usize(..8)];
        let is_preemptible = rng.u8(..3) == 0 && amount != "-g 0";
        self.submit_as(user, amount, is_preemptible, "");
    }

    /// `wrapper` goes before the job's command.
    fn submit_as(&mut self, user: Option<u32>, request: &str, is_preemptible: bool, wrapper: &str) {
        let rng = &mut self.rng;
        let number = self.jobs.len();
        let retries = [0, 0, 1, 2][rng.usize(..4)];
        let preemptible = if is_preemptible { "--preemptible" } else { "" };
        // Some exit with 0 on SIGTERM, as a program does that saves a checkpoint.
        let on_sigterm = [0, 143][rng.usize(..2)];
        let statuses = ["0 0", "0 0", "0 0", "3 0", "3 4"][rng.usize(..5)];
        // Some are long enough to be still running when `resume` comes.
        let longest = [20_000, 20_000, 60_000, 300_000][rng.usize(..4)];
        let micros = rng.u32(..longest);

        File::create(self.file_of(number)).unwrap().set_permissions(Permissions::from_mode(0o666)).unwrap();
        let options = format!("--log jobs/{number} {request} --retries {retries} {preemptible}");
        let line = format!("submit -q {options} {wrapper} judge testify jobs/{number} {on_sigterm} {statuses}");
        let mut command = self.gpulock(&line, user);
        command.env(JOB_MARK, number.to_string()).env("WORK_MICROS", micros.to_string());
        command.env("GPULOCK_ON_END", "echo; echo told of $GPULOCK_STATE");
        let pid = spawn(command.stdout(File::create(self.file_of(number).with_extension("id")).unwrap()));
        faults::wait_for_mark(pid);
        self.jobs.push(Job {
            user,
            allowance: Allowance { retries, is_preemptible },
            is_being_changed: false,
            follows: None,
        });
    }

    /// Starts a command for one of the newest jobs.
    fn call(&mut self, call: fn(usize) -> Call, newest: usize) {
        let number = self.jobs.len().saturating_sub(self.rng.usize(1..=newest));
        let Some(id) = self.id_of(number).filter(|_| !self.jobs[number].is_being_changed) else { return };
        let call = call(number);
        let verb = match call {
            Call::Cancel(_) => "cancel",
            Call::Rerun(_) => "rerun",
            Call::Wait(_) => "wait",
        };
        let mut command = self.gpulock(&format!("{verb} -q {id}"), self.jobs[number].user);
        if !matches!(call, Call::Wait(_)) {
            command.stderr(File::options().append(true).open(self.file_of(number)).unwrap());
            self.jobs[number].is_being_changed = true;
            evidence::note(&self.file_of(number), &format!("{verb}-asked"));
        }
        self.calls.insert(spawn(&mut command), call);
    }

    /// Starts `resume` for every user, at times two or three at once.
    fn resume(&mut self) {
        let copies = [1, 1, 2, 3][self.rng.usize(..4)];
        for user in self.users.repeat(copies) {
            let ids = File::options().append(true).open(self.host.path("resumed")).unwrap();
            spawn(self.gpulock("resume -q", user).stdout(ids));
        }
    }

    fn cause_fault(&mut self, choice: u8) {
        let name = match choice {
            0..3 => {
                self.note_hits(faults::kill_gpulock());
                self.count("outlived gpulock", descendants().iter().filter(|(_, name)| name == "judge").count());
                "kill gpulock"
            }
            3 => {
                self.cut_power();
                "power cut"
            }
            4 => {
                self.note_hits(faults::terminate_all());
                // A shutdown waits only so long for processes to end.
                let deadline = Instant::now() + Duration::from_millis(self.rng.u64(..300));
                self.reap_until(|| Instant::now() >= deadline);
                self.cut_power();
                "shutdown"
            }
            _ => {
                let choice = self.rng.usize(..);
                self.note_hits(faults::kill_one(choice));
                "kill one"
            }
        };
        self.count(&format!("fault: {name}"), 1);
    }

    fn cut_power(&mut self) {
        self.note_hits(faults::kill_all_at_once());
        while self.reap() {
            self.note_hits(faults::kill_all_at_once());
        }
        let locks = self.host.path("locks");
        if locks.exists() {
            fs::remove_dir_all(locks).unwrap();
        }
    }

    fn note_hits(&self, jobs: HitJobs) {
        for number in jobs {
            evidence::note(&self.file_of(number), "hit");
        }
    }

    /// Returns once the condition holds, or no process is left.
    fn reap_until(&mut self, condition: impl Fn() -> bool) {
        self.last_progress = Instant::now();
        while self.reap() && !condition() {
            let is_stuck = self.last_progress.elapsed() > STUCK;
            assert!(!is_stuck, "stuck, with {:?} and {:#?}", descendants(), self.host.records());
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Returns whether any process is left.
    fn reap(&mut self) -> bool {
        loop {
            let (pid, status) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => return false,
                Ok(WaitStatus::Exited(pid, status)) => (pid, Some(status)),
                Ok(WaitStatus::Signaled(pid, Signal::SIGKILL | Signal::SIGTERM, _)) => (pid, None),
                other => panic!("{other:?}: {}", self.host.errors()),
            };
            self.last_progress = Instant::now();
            if let Some(call) = self.calls.remove(&pid) {
                self.note_answer(call, status);
            }
        }
    }

    /// `status` is None if the command was killed.
    fn note_answer(&mut self, call: Call, status: Option<i32>) {
        match call {
            Call::Wait(number) if status == Some(0) => evidence::note(&self.file_of(number), "wait-succeeded"),
            Call::Wait(_) => {}
            Call::Cancel(number) => {
                if status == Some(0) {
                    evidence::note(&self.file_of(number), "cancelled");
                }
                self.jobs[number].is_being_changed = false;
            }
            Call::Rerun(number) if status == Some(0) => {
                evidence::note(&self.file_of(number), "rerun-accepted");
                self.jobs[number].is_being_changed = false;
            }
            // One that was killed, or whose `submit` was, may still queue the job.
            Call::Rerun(_) => {}
        }
    }

    /// Returns once every process has ended, and `resume` finds nothing more.
    fn resume_until_done(&mut self) {
        self.reap_until(|| false);
        for _ in 0..3 {
            let before = self.host.tally("resumed");
            self.resume();
            self.reap_until(|| false);
            if self.host.tally("resumed") == before {
                return self.count("resumed", fs::read_to_string(self.host.path("resumed")).unwrap().lines().count());
            }
        }
        panic!("`resume` finds jobs again and again: {}", self.host.errors());
    }

    fn assert_records_are_true(&mut self) {
        assert_eq!(self.host.tally("overlaps"), 0, "two jobs were on one GPU");
        let records: Vec<_> = self.users.iter().flat_map(|user| self.records_of(*user)).collect();
        let mut untrue = Vec::new();
        for number in 0..self.jobs.len() {
            let evidence = Evidence::read(&self.file_of(number));
            let own: Vec<_> = records.iter().filter(|record| record.is_of(number)).collect();
            if let Err(error) = self.check_job(number, &own, &evidence).and_then(|()| self.check_link(number, &records))
            {
                untrue.push(format!("job {number}: {error}\n{own:?}{}", evidence.text));
            }
            for record in own {
                self.count(&format!("state: {}", record.state), 1);
            }
            self.count("submitted", 1);
            self.count("accepted", self.id_of(number).into_iter().count());
            self.count("started", evidence.count(Event::Started));
            self.count("rerun", evidence.count(Event::RerunAccepted));
            self.count("preempted", evidence.count(Event::Preempted));
            self.count("preempted, though it had finished", evidence.finished_but_preempted());
        }
        assert!(untrue.is_empty(), "{}", untrue.join("\n"));
        let errors = self.host.errors();
        assert!(!errors.contains("panicked") && !errors.contains("passed over"), "{errors}");
    }

    fn check_job(&self, number: usize, records: &[&Record], evidence: &Evidence) -> Result<()> {
        let job = &self.jobs[number];
        let id = self.id_of(number);
        ensure!(id.is_some() || evidence.count(Event::Hit) > 0, "`submit` refused it: {}", self.host.errors());
        ensure!(!evidence.text.contains("panicked"), "gpulock panicked");
        // A `submit` that was killed may have left a record without printing its id. That record must be true too.
        let record = match records {
            [] if id.is_none() && evidence.count(Event::Started) == 0 => return Ok(()),
            [record] if id.is_none_or(|id| id == record.id) => record,
            _ => bail!("it does not have exactly one record"),
        };
        let wait = self.gpulock(&format!("wait -q --timeout 10 {}", record.id), job.user).status()?;
        evidence.check(&job.allowance, record, wait.code().unwrap() as u8)
    }

    fn records_of(&self, user: Option<u32>) -> Vec<Record> {
        #[derive(Deserialize)]
        struct Listing {
            jobs: Vec<Record>,
        }
        let output = self.gpulock("jobs --json", user).stdout(Stdio::piped()).output().unwrap();
        serde_json::from_slice::<Listing>(&output.stdout).unwrap().jobs
    }

    fn assert_nothing_is_left(&mut self) {
        for user in self.users {
            // What a killed process leaves is tidied only now and then. `--clear` does it at once.
            for line in ["jobs -q --clear", "run --nonblock --gpus all true"] {
                assert!(self.gpulock(line, *user).status().unwrap().success(), "{line}: {}", self.host.errors());
            }
        }
        self.reap_until(|| false);
        let list = |folder: PathBuf| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let folders: Vec<_> = list(self.host.history()).filter(|path| path.join("live").exists()).collect();
        assert_eq!(folders.len(), self.users.len());
        let mut left = self.host.records();
        for folder in folders {
            left.extend(list(folder.join("live")));
            left.extend(
                list(folder).filter(|path| !["live", "lock", "gpulock-submit"].iter().any(|name| path.ends_with(name))),
            );
        }
        assert_eq!(left, Vec::<PathBuf>::new());
    }

    fn gpulock(&self, line: &str, user: Option<u32>) -> Command {
        let mut command = self.host.command(&format!("gpulock {line}"), user);
        command.env(JOB_MARK, "").stdout(Stdio::null());
        command
    }

    fn file_of(&self, number: usize) -> PathBuf {
        self.host.path(&format!("jobs/{number}"))
    }

    /// The id that `submit` has printed. None if the job is not accepted.
    fn id_of(&self, number: usize) -> Option<String> {
        let printed = fs::read_to_string(self.file_of(number).with_extension("id")).unwrap();
        printed.strip_suffix('\n').map(str::to_owned)
    }

    fn count(&mut self, name: &str, more: usize) {
        *self.counts.entry(name.to_owned()).or_default() += more;
    }
}

impl Drop for Round<'_> {
    /// After a failure, so that nothing outlives the test.
    fn drop(&mut self) {
        kill_descendants();
    }
}

/// Whether a process of this name is a supervisor, a waiter, or a command that the test has started.
fn is_in_flight(name: &str) -> bool {
    matches!(name, "gpulock" | "gpulock-submit")
}

fn spawn(command: &mut Command) -> Pid {
    Pid::from_raw(command.spawn().unwrap().id() as i32)
}
