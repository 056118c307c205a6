//! The host at one moment. Serialised, it is `status --json`, whose fields scripts rely on.

use std::collections::HashSet;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Serialize;

use crate::config::Config;
use crate::gpu::{MeasuredUse, Uuid};
use crate::ledger::Id;
use crate::record::{Dependencies, Record, Records};

/// The most characters of a command line that a snapshot keeps.
const LONGEST_COMMAND_LINE: usize = 500;

/// Joins a process's arguments for a `command_line` field.
pub(super) fn command_line(arguments: &[String]) -> String {
    arguments.join(" ").chars().take(LONGEST_COMMAND_LINE).collect()
}

#[derive(Serialize)]
pub struct Snapshot {
    pub version: u32,
    pub driver_error: Option<String>,
    pub gpus: Vec<GpuStatus>,
    pub reservations: Vec<ReservationStatus>,
    /// In serving order.
    pub queue: Vec<WaiterStatus>,
    /// In the order in which they begin.
    pub bookings: Vec<BookingStatus>,
    /// Names the bookings' files that are passed over.
    #[serde(skip)]
    pub warning: Option<String>,
    #[serde(skip)]
    pub now: Timestamp,
    #[serde(skip)]
    pub zone: TimeZone,
    #[serde(skip)]
    pub is_mine_only: bool,
    /// For `--mine`: the user's unfinished jobs that neither have GPUs nor are in the queue.
    #[serde(skip)]
    pub other_jobs: Vec<Record>,
}

impl Snapshot {
    /// Leaves out the reservations, waiters and bookings of other users.
    pub fn mine_only(mut self, config: &Config) -> Snapshot {
        let me = crate::sys::user_name(crate::sys::uid());
        self.reservations.retain(|reservation| reservation.user == me);
        self.queue.retain(|waiter| waiter.user == me);
        self.bookings.retain(|booking| booking.user.as_ref().is_none_or(|user| *user == me));
        let shown: HashSet<_> =
            self.reservations.iter().map(|it| it.id).chain(self.queue.iter().map(|it| it.id)).collect();
        let unfinished = |records: Records| {
            let mut jobs = records.unfinished()?.records;
            Dependencies::explain(&records, &mut jobs);
            Ok(jobs)
        };
        let mut other_jobs = Records::open(config).and_then(unfinished).unwrap_or_default();
        other_jobs.retain(|record| !shown.contains(&record.spec.id));
        Snapshot { is_mine_only: true, other_jobs, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "&str")]
pub enum GpuState {
    Free,
    Reserved,
    Shared,
    Busy,
    Unavailable,
}

impl GpuState {
    pub const ALL: [GpuState; 5] =
        [GpuState::Free, GpuState::Reserved, GpuState::Shared, GpuState::Busy, GpuState::Unavailable];
}

impl From<GpuState> for &'static str {
    fn from(state: GpuState) -> &'static str {
        match state {
            GpuState::Free => "free",
            GpuState::Reserved => "reserved",
            GpuState::Shared => "shared",
            GpuState::Busy => "busy",
            GpuState::Unavailable => "unavailable",
        }
    }
}

#[derive(Serialize)]
pub struct GpuStatus {
    pub id: String,
    pub uuid: Option<Uuid>,
    pub name: Option<String>,
    pub state: GpuState,
    pub reason: Option<String>,
    pub memory_total_mib: Option<u64>,
    pub memory_used_mib: Option<u64>,
    pub utilization: Option<u32>,
    pub processes: Vec<ProcessStatus>,
    /// The reservations that are known not to be using this GPU, each with its user.
    #[serde(skip)]
    pub unused_by: Vec<(Id, String)>,
    /// It would be free but for a drain.
    #[serde(skip)]
    pub is_only_drained: bool,
}

#[derive(Serialize)]
pub struct ProcessStatus {
    pub pid: i32,
    pub user: Option<String>,
    pub memory_mib: Option<u64>,
    pub reservation: Option<Id>,
    /// Whether it is outside use. None if that is not certain.
    pub outside: Option<bool>,
    /// Arguments are read live, as ps would, and only for the table. They are never put where they could be stored.
    #[serde(skip)]
    pub command_line: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReservationState {
    Running,
    Lingering,
}

#[derive(Serialize)]
pub struct ReservationStatus {
    pub id: Id,
    pub state: ReservationState,
    pub user: String,
    pub pid: Option<i32>,
    pub keeper_pid: Option<i32>,
    pub command: Option<String>,
    pub note: Option<String>,
    pub gpus: Vec<Uuid>,
    pub share: Option<f64>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub parent: Option<Id>,
    /// The processes that keep it lingering.
    pub kept_by: Vec<Lingerer>,
    pub preemptible: bool,
    /// The processes that are left of a job that was told to end. Their own user, or root, must end them.
    pub out_of_reach: Vec<OutOfReach>,
    #[serde(rename = "use")]
    pub used: Option<Vec<MeasuredUse>>,
    /// Since when none of its GPUs has worked.
    pub idle_since: Option<Timestamp>,
    /// Each of its GPUs that does no work now, and since when.
    #[serde(skip)]
    pub idle_gpus: Vec<(Uuid, Timestamp)>,
    #[serde(skip)]
    pub is_reclaimable: bool,
    #[serde(skip)]
    pub is_leaving: bool,
    #[serde(skip)]
    pub is_hold: bool,
    #[serde(skip)]
    pub lost_keeper: bool,
    #[serde(skip)]
    pub command_line: Option<String>,
}

#[derive(Serialize)]
pub struct Lingerer {
    pub pid: i32,
    pub command: String,
}

#[derive(Serialize)]
pub struct OutOfReach {
    pub pid: i32,
    pub user: String,
}

/// One waiter. The fields that come from its label are None while the lock folder has no room for the label.
#[derive(Serialize)]
pub struct WaiterStatus {
    pub id: Id,
    pub user: String,
    /// None too for a parked job.
    pub pid: Option<i32>,
    pub command: Option<String>,
    pub note: Option<String>,
    pub count: Option<usize>,
    pub share: Option<f64>,
    pub priority: i32,
    pub since: Timestamp,
    /// The waiter can use any `count` of these GPUs.
    pub gpus: Vec<Uuid>,
    pub parent: Option<Id>,
    /// The waiter is stopped or frozen, and is passed over meanwhile.
    pub stopped: bool,
    pub reason: String,
    /// When the waiter would start, if every job runs to its time limit.
    pub starts: Option<Timestamp>,
    pub preemptible: bool,
    /// Its place in the queue, counted from 1.
    #[serde(skip)]
    pub place: usize,
    #[serde(skip)]
    pub command_line: Option<String>,
}

#[derive(Serialize)]
pub struct BookingStatus {
    pub id: Id,
    /// None for a drain.
    pub user: Option<String>,
    pub gpus: Vec<Uuid>,
    pub from: Timestamp,
    pub until: Option<Timestamp>,
    pub note: Option<String>,
    #[serde(skip)]
    pub takes_whole_host: bool,
    /// The user and the pid of each job that may be on its GPUs once it has begun, and does not give way.
    #[serde(skip)]
    pub in_the_way: Vec<String>,
    /// What another booking or a drain means to this one's user.
    #[serde(skip)]
    pub warning: Option<String>,
}
