//! Jobs in the background, which end when told.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::*;

/// Each try says that it has started, and exits with the next status that comes through a FIFO.
pub struct Submitted {
    pub id: String,
    log: PathBuf,
    statuses: File,
}

impl Host {
    pub fn submit(&self, args: &str) -> Call {
        self.gpulock("submit").words(args)
    }

    pub fn wait_for(&self, job: &Submitted) -> Call {
        self.gpulock("wait").arg(&job.id)
    }

    /// Gives a `gpulock submit` its command, and runs it.
    #[track_caller]
    pub fn accept(&self, submit: Call) -> Submitted {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let fifo = self.path(&format!("statuses-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        let statuses = lifeline(&fifo);
        chmod(&fifo, 0o666);
        let id = submit.words("sh -c").arg(r#"echo "<started>"; read status <"$0"; exit $status"#).arg(fifo).ok();
        Submitted { log: self.path(&format!("gpulock-{id}.log")), id, statuses }
    }

    /// A submitted job, as `jobs --json` gives it.
    #[track_caller]
    pub fn job(&self, id: &str) -> Value {
        self.gpulock("jobs --json").arg(id).json()["jobs"][0].take()
    }

    /// The state of each submitted job, oldest first.
    #[track_caller]
    pub fn job_states(&self) -> String {
        let jobs = self.gpulock("jobs --json").json();
        let states: Vec<String> = serde_json::from_value(column(&jobs["jobs"], "state")).unwrap();
        states.join(" ")
    }

    /// The folder with the records, where only one user has any.
    #[track_caller]
    pub fn record_folder(&self) -> PathBuf {
        let names = names_in(self.path("history"));
        self.path("history").join(names.iter().find(|name| name.starts_with("jobs.")).unwrap())
    }

    /// Kills these processes. All are stopped first, so that none can record the end of another.
    pub fn kill_at_once(&self, processes: &[i32]) {
        for signal in [SIGSTOP, SIGKILL] {
            for pid in processes {
                let _ = try_signal(*pid, signal);
            }
        }
        eventually("they have gone", || !processes.iter().any(|pid| is_alive(*pid)));
    }

    /// Ends every process with no time to react, and loses the lock folder.
    pub fn power_cut(&self) {
        eventually("every process has gone", || {
            let processes = self.processes();
            self.kill_at_once(&processes);
            processes.is_empty()
        });
        std::fs::remove_dir_all(self.path("locks")).unwrap();
    }

    /// Submits so many jobs from a shell loop, and returns their ids. Each has its number in `I`, from 1.
    #[track_caller]
    pub fn sweep(&self, count: usize, args: &str) -> Vec<String> {
        self.sweep_call(count, args).ok().lines().map(str::to_owned).collect()
    }

    pub fn sweep_call(&self, count: usize, args: &str) -> Call {
        self.sh(&format!("for i in $(seq {count}); do I=$i gpulock submit --log /dev/null {args} || exit; done"))
    }

    /// The ids of the waiters that have no process, in serving order.
    #[track_caller]
    pub fn parked_ids(&self) -> Vec<String> {
        let status = self.status();
        let parked = status["queue"].as_array().unwrap().iter().filter(|row| row["pid"].is_null());
        parked.map(|row| row["id"].as_str().unwrap().to_owned()).collect()
    }

    /// The processes that look after parked jobs.
    pub fn backlogs(&self) -> Vec<i32> {
        let has_lifeline = |pid: &i32| {
            let open = names_in(format!("/proc/{pid}/fd")).into_iter();
            let mut paths = open.filter_map(|fd| std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok());
            paths.any(|path| path.to_string_lossy().contains("/live/backlog."))
        };
        self.processes_named("gpulock-submit").into_iter().filter(has_lifeline).collect()
    }

    /// The words in a file that jobs append to.
    pub fn words_in(&self, name: &str) -> Vec<String> {
        std::fs::read_to_string(self.path(name)).unwrap_or_default().split_whitespace().map(str::to_owned).collect()
    }

    /// The waiters' ids, in serving order.
    #[track_caller]
    pub fn queued_ids(&self) -> Vec<String> {
        serde_json::from_value(column(&self.status()["queue"], "id")).unwrap()
    }
}

impl Submitted {
    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// How many have started.
    pub fn tries(&self) -> usize {
        self.log().matches("<started>").count()
    }

    #[track_caller]
    pub fn starts_try(&self, number: usize) {
        eventually("the try starts", || self.tries() >= number);
    }

    /// For the try that runs, or else the next one.
    pub fn exit_with(&self, status: u8) {
        (&self.statuses).write_all(format!("{status}\n").as_bytes()).unwrap();
    }
}
