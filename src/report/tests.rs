//! The whole output of each report, for made-up hosts, against the files in `snapshots/`.

use insta::assert_snapshot;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use super::history::{Grouping, HistoryReport, LiveReservation, Query};
use super::snapshot::{
    BookingStatus, GpuState, GpuStatus, Lingerer, ProcessStatus, ReservationState, ReservationStatus, WaiterStatus,
};
use super::{Screen, Snapshot, prometheus, table};
use crate::gpu::{MeasuredUse, Uuid};
use crate::ledger::Id;

fn minutes_ago(minutes: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 - 60 * minutes).unwrap()
}

fn plain(columns: usize) -> Screen {
    Screen { columns, colour: false }
}

fn uuid(card: usize) -> Uuid {
    format!("GPU-{card}{card}aa11bb-0000-0000-0000-000000000000").try_into().unwrap()
}

fn id(pid: i32) -> Id {
    format!("{pid:012x}").parse().unwrap()
}

fn gpu(card: usize, state: GpuState, used: u64, processes: Vec<ProcessStatus>) -> GpuStatus {
    GpuStatus {
        id: card.to_string(),
        uuid: Some(uuid(card)),
        name: Some("NVIDIA H100 80GB HBM3".into()),
        state,
        reason: None,
        memory_total_mib: Some(81559),
        memory_used_mib: Some(used),
        utilization: Some(if used > 0 { 97 } else { 0 }),
        processes,
        unused_by: Vec::new(),
        is_only_drained: false,
    }
}

fn used(card: usize, percent: f64, peak_mib: u64, idle_seconds: f64) -> MeasuredUse {
    MeasuredUse { gpu: uuid(card), utilization: Some(percent), peak_memory_mib: Some(peak_mib), idle_seconds }
}

fn outsider(pid: i32, user: &str) -> ProcessStatus {
    let user = Some(user.into());
    let command_line = Some("python eval.py".into());
    ProcessStatus { pid, user, memory_mib: Some(700), reservation: None, outside: Some(true), command_line }
}

fn reservation(pid: i32, user: &str, cards: &[usize], line: &str) -> ReservationStatus {
    ReservationStatus {
        id: id(pid),
        state: ReservationState::Running,
        user: user.into(),
        pid: Some(pid),
        keeper_pid: Some(pid + 2),
        command: line.split(' ').next().map(Into::into),
        note: None,
        gpus: cards.iter().copied().map(uuid).collect(),
        share: None,
        since: Some(minutes_ago(134)),
        until: None,
        parent: None,
        kept_by: Vec::new(),
        preemptible: false,
        out_of_reach: Vec::new(),
        used: None,
        idle_since: None,
        idle_gpus: Vec::new(),
        is_reclaimable: false,
        is_leaving: false,
        is_hold: false,
        lost_keeper: false,
        command_line: Some(line.into()),
    }
}

fn waiter(pid: i32, user: &str, count: usize, cards: std::ops::Range<usize>) -> WaiterStatus {
    WaiterStatus {
        id: id(pid),
        user: user.into(),
        pid: Some(pid),
        command: Some("python".into()),
        note: None,
        count: Some(count),
        share: None,
        priority: 0,
        since: minutes_ago(3),
        gpus: cards.map(uuid).collect(),
        parent: None,
        stopped: false,
        reason: "GPU 3 is held by user2 (jupyter, pid 43000)".into(),
        starts: None,
        preemptible: false,
        place: pid as usize % 100,
        command_line: None,
    }
}

fn host(gpus: Vec<GpuStatus>, reservations: Vec<ReservationStatus>, queue: Vec<WaiterStatus>) -> Snapshot {
    Snapshot {
        version: 1,
        driver_error: None,
        gpus,
        reservations,
        queue,
        bookings: Vec::new(),
        warning: None,
        now: minutes_ago(0),
        zone: TimeZone::UTC,
        is_mine_only: false,
        other_jobs: Vec::new(),
    }
}

fn busy_host() -> Snapshot {
    let own = ProcessStatus { reservation: Some(id(41210)), outside: Some(false), ..outsider(41210, "user1") };
    let gpus = vec![
        gpu(0, GpuState::Reserved, 62000, vec![own]),
        gpu(1, GpuState::Reserved, 40700, vec![outsider(50901, "user3")]),
        GpuStatus { unused_by: vec![(id(42000), "user2".into())], ..gpu(2, GpuState::Reserved, 0, vec![]) },
        gpu(3, GpuState::Shared, 30000, vec![]),
        gpu(4, GpuState::Reserved, 9000, vec![]),
        GpuStatus {
            reason: Some("in use".into()),
            ..gpu(5, GpuState::Busy, 12000, vec![outsider(50877, "user3"), outsider(50878, "user3")])
        },
        gpu(6, GpuState::Reserved, 500, vec![]),
        GpuStatus {
            reason: Some("kept for user1 (pid 60001), who waits for 2 GPUs".into()),
            ..gpu(7, GpuState::Free, 0, vec![])
        },
    ];
    let reservations = vec![
        ReservationStatus {
            note: Some("fold 3".into()),
            until: Some(minutes_ago(-45)),
            used: Some(vec![used(0, 93.5, 62000, 0.0), used(1, 0.0, 40000, 7800.0)]),
            idle_gpus: vec![(uuid(1), minutes_ago(130))],
            ..reservation(41210, "user1", &[0, 1], "python train.py")
        },
        ReservationStatus {
            is_hold: true,
            used: Some(vec![used(2, 0.0, 0, 8040.0)]),
            idle_since: Some(minutes_ago(134)),
            idle_gpus: vec![(uuid(2), minutes_ago(134))],
            is_reclaimable: true,
            ..reservation(42000, "user2", &[2], "bash")
        },
        ReservationStatus { share: Some(0.25), ..reservation(43000, "user2", &[3], "jupyter lab") },
        ReservationStatus {
            share: Some(0.5),
            lost_keeper: true,
            keeper_pid: None,
            ..reservation(43100, "a-very-long-user-name", &[3], "vllm serve")
        },
        reservation(44000, "user1", &[4], "xargs -P 16 -n 1 gpulock run -- ./task --with many --more arguments"),
        ReservationStatus {
            parent: Some(id(44000)),
            since: Some(minutes_ago(1)),
            ..reservation(44010, "user1", &[4], "task 17")
        },
        ReservationStatus {
            state: ReservationState::Lingering,
            kept_by: vec![Lingerer { pid: 45007, command: "sccache".into() }],
            ..reservation(45000, "user2", &[6], "make")
        },
    ];
    let queue = vec![
        WaiterStatus {
            priority: 5,
            starts: Some(minutes_ago(-45)),
            note: Some("deadline".into()),
            ..waiter(60001, "user1", 2, 0..8)
        },
        WaiterStatus { share: Some(0.5), ..waiter(60002, "user2", 1, 3..4) },
        WaiterStatus {
            stopped: true,
            reason: "it is stopped, so others pass it".into(),
            ..waiter(60003, "user3", 1, 0..4)
        },
    ];
    let booking = BookingStatus {
        id: id(70001),
        user: Some("user3".into()),
        gpus: vec![uuid(2), uuid(3)],
        from: minutes_ago(10),
        until: Some(minutes_ago(-50)),
        note: Some("demo".into()),
        takes_whole_host: false,
        in_the_way: vec!["user2 (pid 42000)".into()],
        warning: None,
    };
    let drain = BookingStatus {
        id: id(70002),
        user: None,
        gpus: (0..8).map(uuid).collect(),
        from: minutes_ago(-1440),
        until: None,
        note: Some("new driver".into()),
        takes_whole_host: true,
        in_the_way: Vec::new(),
        warning: None,
    };
    Snapshot { bookings: vec![booking, drain], ..host(gpus, reservations, queue) }
}

/// Mixed, sliced, silent and lost cards, a damaged label, and a hostile note.
fn odd_host() -> Snapshot {
    let named = |card, name: &str| GpuStatus { name: Some(name.into()), ..gpu(card, GpuState::Free, 0, vec![]) };
    let unknown = |gpu| GpuStatus { memory_total_mib: None, memory_used_mib: None, utilization: None, ..gpu };
    let gpus = vec![
        GpuStatus {
            id: "0:0".into(),
            state: GpuState::Reserved,
            utilization: None,
            memory_total_mib: Some(20096),
            ..named(0, "NVIDIA H100 80GB HBM3 MIG 2g.20gb")
        },
        GpuStatus { state: GpuState::Reserved, ..unknown(named(1, "NVIDIA GB10 \"\\\n")) },
        GpuStatus {
            uuid: None,
            name: None,
            state: GpuState::Unavailable,
            reason: Some("the card does not answer".into()),
            ..unknown(named(2, ""))
        },
    ];
    let damaged = ReservationStatus {
        pid: None,
        command: None,
        command_line: None,
        since: None,
        ..reservation(2, "user2", &[1], "")
    };
    let note = Some("\x1b[2J\nforged_metric 1\u{202e} 実験".into());
    host(gpus, vec![ReservationStatus { note, ..reservation(1, "user\"1", &[0], "sh \x07") }, damaged], vec![])
}

#[test]
fn tables() {
    assert_snapshot!("busy_80", table::render(&busy_host(), plain(80)));
    assert_snapshot!("busy_160", table::render(&busy_host(), plain(160)));
    assert_snapshot!(
        "busy_colour",
        table::render(&busy_host(), Screen { columns: 120, colour: true }).replace('\x1b', "␛")
    );
    assert_snapshot!("odd_80", table::render(&odd_host(), plain(80)));
    assert_snapshot!("idle", table::render(&host(vec![gpu(0, GpuState::Free, 0, vec![])], vec![], vec![]), plain(80)));
    let driver_error = Some("cannot use the NVIDIA driver: NVIDIA driver is not loaded".into());
    assert_snapshot!("no_driver", table::render(&Snapshot { driver_error, gpus: vec![], ..busy_host() }, plain(80)));
}

#[test]
fn sweeps_are_folded_unless_they_are_ours() {
    let run = |at: i32| WaiterStatus {
        command_line: Some(format!("python train.py --seed {at}")),
        ..waiter(60001 + at, ["user1", "user2"][(at % 2 == 1 && at < 4) as usize], 1, 0..8)
    };
    let sweep = || Snapshot {
        queue: (0..9).map(run).collect(),
        ..host(vec![gpu(0, GpuState::Reserved, 0, vec![])], vec![], vec![])
    };
    assert_snapshot!("sweep", table::render(&sweep(), plain(80)));
    assert_snapshot!("sweep_mine", table::render(&Snapshot { is_mine_only: true, ..sweep() }, plain(80)));
}

#[test]
fn no_line_is_wider_than_the_screen() {
    for (snapshot, columns) in
        [busy_host(), odd_host()].iter().flat_map(|host| (4..200).map(move |columns| (host, columns)))
    {
        let shown = table::render(snapshot, plain(columns));
        assert!(shown.lines().all(|line| line.width() <= columns), "at {columns}:\n{shown}");
    }
}

#[test]
fn json_and_metrics() {
    for (name, snapshot) in [("busy", busy_host()), ("odd", odd_host())] {
        assert_snapshot!(format!("{name}_json"), crate::text::json(&snapshot).unwrap().replace("{\"id\"", "\n{\"id\""));
        assert_snapshot!(format!("{name}_metrics"), prometheus::render(&snapshot));
    }
}

fn history(from: Timestamp, by: Option<Grouping>, as_json: bool) -> HistoryReport {
    let entry = |number: i32, uid: u32, cards: &[usize], started, ended: Option<i64>, extra: serde_json::Value| {
        let (gpus, ids): (Vec<_>, Vec<_>) = cards.iter().map(|card| (uuid(*card), card.to_string())).unzip();
        let mut entry = json!({"v": 1, "id": id(number), "command": "python", "gpus": gpus, "ids": ids,
            "queued": minutes_ago(started + i64::from(number)), "started": minutes_ago(started), "ended": ended.map(minutes_ago)});
        entry.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        (uid, serde_json::from_value(entry).unwrap())
    };
    let half_used = [used(0, 93.5, 62000, 0.0), used(1, 0.0, 500, 18000.0)];
    let entries = vec![
        entry(1, 61001, &[0, 1], 600, Some(300), json!({"note": "fold \x1b[1m3", "use": half_used})),
        entry(2, 61001, &[1], 500, Some(400), json!({"parent": id(1)})),
        entry(3, 61002, &[2], 240, Some(0), json!({"share": 0.25})),
        entry(4, 61002, &[0], 200, None, json!({})),
        entry(5, 61002, &[1], 90, None, json!({"use": [used(1, 0.4, 700, 4500.0)]})),
    ];
    let live = vec![LiveReservation { owner: 61002, id: id(5), since: minutes_ago(90) }];
    let mut report = HistoryReport::new(Query { from, until: Timestamp::MAX, by, as_json }, live, minutes_ago(0));
    for (uid, entry) in entries {
        report.add(uid, entry).unwrap();
    }
    report
}

#[test]
fn histories() {
    let by_user = history(Timestamp::MIN, Some(Grouping::User), false);
    assert_snapshot!("history_list", history(Timestamp::MIN, None, false).list(&TimeZone::UTC, plain(80)));
    assert_snapshot!("history_by_user", by_user.bars(Grouping::User, &TimeZone::UTC, plain(80)));
    assert_snapshot!(
        "history_last_hour_by_gpu",
        history(minutes_ago(60), Some(Grouping::Gpu), false).bars(Grouping::Gpu, &TimeZone::UTC, plain(80))
    );
    let mut json = String::new();
    let print = |text: &str| {
        json += text;
        Ok(true)
    };
    history(Timestamp::MIN, Some(Grouping::User), true).write_json(print).unwrap();
    assert_snapshot!("history_json", json.replace("{\"id\"", "\n{\"id\""));
}
