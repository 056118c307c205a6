//! The locks themselves: invariants 1, 2, 3 and 5.

use std::os::unix::fs::MetadataExt;

use crate::support::*;

#[test]
fn invariant_01_a_crash_leaves_nothing_to_clean_up() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    kill(host.keeper(job.pid));
    job.end_with(SIGKILL);
    assert!(!host.records().is_empty());

    assert_eq!(host.run("").gets(), "0");
    host.falls_quiet();
    assert_eq!(host.records(), [""; 0]);
}

#[test]
fn invariant_01_a_pid_that_looks_dead_never_frees_a_lock() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let background = job.background();
    kill(host.keeper(job.pid));
    job.end_with(SIGKILL);

    host.run("").must_wait();
    assert_eq!(host.states(), "reserved");
    kill(background);
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_01_the_lock_holds_without_any_record() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    std::fs::remove_dir_all(host.path("locks/v1")).unwrap();

    host.run("").must_wait();
    host.run("--share 0.1").must_wait();
    assert_eq!(host.states(), "reserved");
    let mut next = host.enqueue(host.run(""));
    job.finish();
    next.starts();
}

#[test]
fn invariant_02_racing_jobs_never_meet_on_a_gpu() {
    let host = Host::new(3);
    // mkdir fails if another job is on the same GPU.
    let script = "mkdir on-$GPULOCK_UUIDS && gpulock status >/dev/null && rmdir on-$GPULOCK_UUIDS";
    let jobs: Vec<_> = (0..30).map(|_| host.run("sh -c").arg(script).spawn()).collect();
    jobs.into_iter().for_each(|mut job| job.exits(0));
    assert_eq!(host.states(), "free free free");
}

#[test]
fn invariant_02_gpulock_excludes_flock() {
    let host = Host::new(2);
    let mut job = host.run("").start();
    assert!(host.is_locked(0) && !host.is_locked(1));
    host.call("flock --shared --nonblock").arg(host.lockfile(0)).arg("true").exits(1);

    let mut flock = host.call("flock").arg(host.lockfile(0)).submit();
    job.finish();
    flock.starts();
}

#[test]
fn invariant_02_flock_excludes_gpulock() {
    let host = Host::new(2);
    let mut flock = host.flock("", 0);
    assert_eq!(host.states(), "reserved free");
    assert_eq!(host.run("").gets(), "1");
    assert_mentions(&host.run("--devices 0 --ignore-busy").must_wait(), &["GPU 0 is locked"]);

    let mut waiter = host.enqueue(host.run("--devices 0"));
    flock.finish();
    assert_eq!(waiter.gpus(), "0");
}

#[test]
fn invariant_02_lockfiles_are_made_together_and_never_replaced() {
    let host = Host::new(3);
    host.run("true").ok();
    let lockfiles = [0, 1, 2].map(|row| std::fs::File::open(host.lockfile(row)).unwrap());
    host.run("--gpus all true").ok();
    host.falls_quiet();
    assert_eq!(lockfiles.map(|file| file.metadata().unwrap().nlink()), [1; 3]);
}

#[test]
fn invariant_02_a_deleted_lockfile_frees_nothing() {
    for request in ["", "--share 0.75"] {
        let host = Host::new(1);
        let mut job = host.run(request).start();
        std::fs::remove_file(host.lockfile(0)).unwrap();

        host.run("").must_wait();
        host.run("--share 0.5").must_wait();
        let mut next = host.enqueue(host.run(""));
        job.finish();
        next.starts();
        assert!(host.is_locked(0));
    }
}

#[test]
fn invariant_03_a_gpu_is_free_straight_after_its_command() {
    let host = Host::new(1);
    let script = "for i in 1 2 3 4 5 6 7 8 9 10; do \
                    gpulock run --nonblock true && gpulock run --nonblock true && gpulock status --json || exit; \
                  done";
    let reports = host.sh(script).ok();
    let reports = serde_json::Deserializer::from_str(&reports).into_iter::<Value>();
    let states: Vec<_> = reports.map(|report| report.unwrap()["gpus"][0]["state"].clone()).collect();
    assert_eq!(states, ["free"; 10]);
}

#[test]
fn invariant_03_a_gpu_is_free_straight_after_a_kill() {
    let host = Host::new(1);
    for _ in 0..5 {
        host.run("--nonblock").start().end_with(SIGKILL);
    }
    assert_eq!(host.states(), "free");
}

#[test]
fn invariant_03_a_command_that_closes_its_descriptors_keeps_its_gpu() {
    let host = Host::new(1);
    let mut job = host.run("--linger 0").without_descriptors().start();
    let open = names_in(format!("/proc/{}/fd", job.pid));
    let is_lock = |fd| std::fs::read_link(format!("/proc/{}/fd/{fd}", job.pid)).ok() == Some(host.lockfile(0));
    assert!(!open.iter().any(is_lock));

    assert!(host.is_locked(0));
    host.run("").must_wait();
    assert_eq!(host.reservation(job.pid)["state"], "running");
    job.finish();
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_05_a_job_never_starts_with_fewer_gpus() {
    let host = Host::new(3);
    let mut holder = host.run("--devices 1").start();
    host.run("--gpus 3").must_wait();
    let mut large = host.enqueue(host.run("--gpus all"));

    assert!(!host.is_locked(0) && !host.is_locked(2), "a waiter holds nothing");
    holder.finish();
    assert_eq!(large.gpus(), "0,1,2");
}

#[test]
fn invariant_05_a_lock_that_fails_drops_the_others() {
    for taken in 0..3 {
        let host = Host::new(3);
        let _flock = host.flock("", taken);
        host.run("--gpus 3").must_wait();
        assert_eq!((0..3).filter(|row| host.is_locked(*row)).collect::<Vec<_>>(), [taken]);
    }
}

#[test]
fn invariant_05_crossed_requests_never_deadlock() {
    let host = Host::new(3);
    let script = "on=$(echo $GPULOCK_UUIDS | tr , ' '); mkdir $on && rmdir $on && echo $GPU_ASSIGNED_ID";
    let orders = ["0,1", "1,0", "1,2", "2,1", "2,0", "0,2", "2,1,0"].repeat(3);
    let jobs: Vec<_> = orders.iter().map(|order| host.run("--devices").arg(order).words("sh -c").arg(script)).collect();
    for (mut job, order) in jobs.into_iter().map(Call::spawn).zip(orders).collect::<Vec<_>>() {
        job.exits(0);
        assert_eq!(job.stdout().trim(), order);
    }
}
