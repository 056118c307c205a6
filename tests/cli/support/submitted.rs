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
