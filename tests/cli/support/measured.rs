//! Jobs whose use of their GPUs is measured.

use super::*;

impl Host {
    pub fn set_work(&self, row: usize, work: Work) {
        self.change(|machine| machine.cards[row].work = work);
    }

    pub fn set_kernels(&self, row: usize, percent: i32) {
        self.set_work(row, Work { kernels: Some(percent), ..Work::default() });
    }

    /// What a job's label says of its keeper's last reading. Null before the first.
    pub fn last_reading(&self, id: &str) -> Value {
        let label = self.read(&format!("locks/v1/labels/{id}.held"));
        let last: Option<Value> = label.lines().rev().find_map(|line| serde_json::from_str(line).ok());
        last.unwrap_or_default()["measured"].take()
    }

    /// Returns after so many more readings. The first may have begun before the call.
    #[track_caller]
    pub fn await_readings(&self, id: &str, count: usize) {
        for _ in 0..count {
            let before = self.last_reading(id)["read_at"].take();
            let is_new = |time: &Value| !time.is_null() && *time != before;
            eventually("the keeper reads its GPUs", || is_new(&self.last_reading(id)["read_at"]));
        }
    }

    /// Returns once a job has been idle past its limit.
    #[track_caller]
    pub fn comes_to_give_way(&self, id: &str) {
        eventually("it would give way", || !self.last_reading(id)["gives_way_since"].is_null());
    }

    /// Starts a job that does no work, and returns once it would give way.
    #[track_caller]
    pub fn idle_job(&self, request: &str) -> Job {
        let mut job = self.run("--reclaim-after 0.1").words(request).start();
        self.comes_to_give_way(&job.id());
        job
    }
}
