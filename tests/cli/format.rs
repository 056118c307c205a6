//! Version 1 of the lock folder, written by hand. Jobs outlive upgrades, so a change that breaks
//! these tests needs a new version.

use crate::support::*;

/// Its last line counts. The pid is from another container, so nothing here depends on it.
const RESERVATION_LABEL: &str = concat!(
    r#"{"job":{"pid":7,"pid_namespace":1,"command":"train","note":"by hand","queued":"2025-01-02T03:04:05Z"},"#,
    r#""kind":"run","since":"2025-01-02T03:05:00Z","until":null,"keeper_pid":null,"touch_pids":[],"#,
    r#""lingering":false,"before":{}}"#,
    "\n",
    r#"{"job":{"pid":7,"pid_namespace":1,"command":"train","note":"by hand","queued":"2025-01-02T03:04:05Z"},"#,
    r#""kind":"run","since":"2025-01-02T03:05:00Z","until":"2099-01-01T00:00:00Z","keeper_pid":8,"touch_pids":[],"#,
    r#""lingering":false,"before":{},"from_a_later_release":true}"#,
    "\n",
);

const TICKET_LABEL: &str = concat!(
    r#"{"job":{"pid":9,"pid_namespace":1,"command":"eval","note":null,"queued":"2025-01-02T03:06:00Z"},"#,
    r#""want":{"gpus":["UUID"],"count":1,"rule":0,"busy":[]},"share":null}"#,
    "\n",
);

fn with_folders() -> Host {
    let host = Host::new(2);
    host.sh("mkdir -p locks/v1/held locks/v1/queue locks/v1/labels").ok();
    host
}

#[test]
fn a_version_1_share_is_understood() {
    let host = with_folders();
    let mut flock = host.flock("--shared", 1);
    let claim = format!("0123456789ab.s750000000.{}", host.uuid(1));
    let lifelines = [&claim, "0123456789ab.job"].map(|name| lifeline(host.path("locks/v1/held").join(name)));
    host.write("locks/v1/labels/0123456789ab.held", RESERVATION_LABEL);

    let row = host.reservation(7);
    let fields = ["id", "state", "keeper_pid", "command", "note", "gpus", "share", "since", "until"];
    let (since, until) = ("2025-01-02T03:05:00Z", "2099-01-01T00:00:00Z");
    let expected = json!(["0123456789ab", "running", 8, "train", "by hand", [host.uuid(1)], 0.75, since, until]);
    assert_eq!(json!(fields.map(|field| row[field].clone())), expected);
    assert_eq!(host.run("--share 0.25").gets(), "1");
    assert_eq!(host.run("--share 0.26").gets(), "0");

    let mut waiter = host.enqueue(host.run("--devices 1"));
    flock.finish();
    drop(lifelines);
    waiter.starts();
    assert!(!host.records().contains(&claim));
}

#[test]
fn a_version_1_ticket_is_understood() {
    let host = with_folders();
    let ticket = lifeline(host.path("locks/v1/queue/5.1f.0123456789ab.top.2a"));
    host.write("locks/v1/labels/0123456789ab.wait", TICKET_LABEL.replace("UUID", &host.uuid(0)));

    let row = &host.status()["queue"][0];
    let fields = ["id", "pid", "command", "count", "priority"].map(|field| row[field].clone());
    assert_eq!(json!(fields), json!(["0123456789ab", 9, "eval", 1, 5]));
    assert_eq!(host.run("--priority 6").gets(), "0");
    // Its heartbeat.
    ticket.set_modified(std::time::SystemTime::now()).unwrap();
    assert_eq!(host.run("--priority 5").gets(), "1");
}

#[test]
fn a_run_writes_version_1_names() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let id = job.id();
    let claim = format!("x1000000000.{}", host.uuid(0));
    assert_eq!(host.records(), ["job", "job.closed", "marks.lock", &claim, "held"].map(|end| format!("{id}.{end}")));
    assert_eq!(names_in(host.path("locks")), [format!("{}.lock", host.uuid(0)), "v1".to_owned()]);
}
