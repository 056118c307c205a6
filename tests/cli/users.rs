//! More than one user on a host.

use std::os::unix::fs::{chown, lchown, symlink};

use crate::support::*;

#[test]
fn what_gpulock_makes_is_open_to_everyone_whatever_the_umask() {
    let host = Host::new(1);
    let _job = host.sh("umask 077; exec gpulock run \"$@\"").arg("sh").start();
    assert_eq!(host.sh("find locks -type d ! -name labels ! -perm 1777 -o -name labels ! -perm 777 -o -type f ! -name '*.marks.lock' ! -perm -444 -o -type p ! -perm 1622").ok(), "");
    assert_eq!(host.sh("find locks -name '*.lock' -perm 1666 | wc -l").ok(), "1");
}

#[test]
#[ignore = "needs root"]
fn users_share_one_queue_and_one_history() {
    let host = Host::for_many_users(1);
    let mut holder = host.sh("umask 077; exec gpulock run \"$@\"").arg("sh").user(ALICE).start();
    let [mut bob, mut alice] = [BOB, ALICE].map(|user| host.enqueue(host.run("").user(user)));
    let seen = host.gpulock("status --json").user(BOB).json();
    assert_eq!(column(&seen["reservations"], "user"), json!(["61001"]));
    assert_eq!(column(&seen["queue"], "user"), json!(["61002", "61001"]));

    holder.finish();
    bob.starts();
    assert_eq!(host.queue(), [alice.pid]);
    bob.finish();
    alice.finish();
    host.falls_quiet();
    let history = host.gpulock("history --json").user(BOB).json();
    assert_eq!(column(&history["entries"], "user"), json!(["61001", "61002", "61001"]));
}

#[test]
#[ignore = "needs root"]
fn invariant_01_another_users_leftovers_are_no_obstacle() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    host.enqueue(host.run("").user(ALICE)).end_with(SIGKILL);
    kill(host.keeper(job.pid));
    job.end_with(SIGKILL);
    assert_eq!(host.run("").user(BOB).gets(), "0");
}

#[test]
#[ignore = "needs root"]
fn only_the_owner_or_root_may_release() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    assert_mentions(&host.gpulock("release --force").arg(job.id()).user(BOB).fails(125), &["belongs to 61001"]);
    assert_eq!(host.states(), "reserved");
    host.gpulock("release --force").arg(job.id()).ok();
    job.dies_of(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn nobody_holds_for_another_users_process() {
    let host = Host::for_many_users(1);
    let shell = host.call("env").user(ALICE).start();
    let hold = host.gpulock(&format!("hold --format json --pid {}", shell.pid));
    assert_mentions(&hold.user(BOB).fails(125), &["another user"]);
}

#[test]
#[ignore = "needs root"]
fn invariant_10_another_users_id_is_ignored() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    host.run("").within(&mut job).user(BOB).must_wait();

    let impostor = host.call("env").within(&mut job).user(BOB).start();
    host.put_on_gpu(0, impostor.pid);
    assert_eq!(host.status()["gpus"][0]["processes"][0]["outside"], true);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_records_owner_is_its_files_owner() {
    let host = Host::for_many_users(1);
    let mut job = host.run("--note mine").user(ALICE).start();
    chown(host.label(&mut job), Some(BOB), None).unwrap();
    let row = &host.status()["reservations"][0];
    assert_eq!([&row["user"], &row["note"]], [&json!("61001"), &Value::Null]);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_another_users_link_is_not_taken_for_the_lock_folder() {
    let host = Host::for_many_users(1);
    host.sh("mkdir -m 777 target").ok();
    symlink(host.path("target"), host.path("locks")).unwrap();
    lchown(host.path("locks"), Some(BOB), None).unwrap();
    host.run("").user(ALICE).refused();
    assert_eq!(names_in(host.path("target")), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn other_users_see_what_keeps_a_reservation_lingering() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    let background = job.background();
    job.finish();
    let kept_by = || column(&host.gpulock("status --json").user(BOB).json()["reservations"][0]["kept_by"], "pid");
    eventually("bob sees it", || kept_by() == json!([background]));
}
