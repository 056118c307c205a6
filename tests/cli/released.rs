//! Beside version 0.1 on one lock folder, as on a host with several virtual environments.
//!
//! `.ci/run` builds that version, and names it in GPULOCK_RELEASED.

use crate::support::*;

const OLD: &str = "gpulock-0.1";
const NEW: &str = "gpulock";

fn host(gpus: usize) -> Host {
    let host = Host::new(gpus);
    let binary = std::env::var("GPULOCK_RELEASED").expect("GPULOCK_RELEASED must name a build of version 0.1");
    std::os::unix::fs::symlink(binary, host.path("bin").join(OLD)).unwrap();
    host
}

fn run(host: &Host, version: &str, request: &str) -> Call {
    host.call(version).arg("run").words(request)
}

#[test]
#[ignore = "needs a build of version 0.1"]
fn each_keeps_the_other_out_and_shows_and_releases_its_jobs() {
    for (first, second) in [(OLD, NEW), (NEW, OLD)] {
        let host = host(2);
        let (mut whole, share) = (run(&host, first, "").start(), run(&host, first, "--share 0.6").start());
        run(&host, second, "--share 0.5").must_wait();
        assert_eq!(run(&host, second, "--share 0.4").gets(), "1");
        let mut waiters = [first, second].map(|version| host.enqueue(run(&host, version, "")));
        let status = host.call(second).words("status --json").json();
        assert_eq!(column(&status["reservations"], "pid"), json!([whole.pid, share.pid]));
        assert_eq!(column(&status["queue"], "pid"), json!([waiters[0].pid, waiters[1].pid]));

        assert_eq!(run(&host, second, "").within(&mut whole).gets(), "0");
        host.call(second).words("release --force").arg(whole.id()).ok();
        whole.dies_of(SIGTERM);
        waiters.iter_mut().for_each(|waiter| waiter.finish());
    }
}

#[test]
#[ignore = "needs a build of version 0.1"]
fn neither_waits_behind_the_other_for_a_gpu_that_it_cannot_use() {
    for (first, second) in [(OLD, NEW), (NEW, OLD)] {
        let host = host(3);
        let mut holder = host.run("--gpus 3").start();
        let _reporter = host.enqueue(host.run("--devices 0"));
        let _hopeless = host.enqueue(run(&host, first, "--gpus 3"));
        let mut small = [second, first].map(|version| host.enqueue(run(&host, version, "")));
        host.put_on_gpu(0, i32::MAX);
        holder.finish();
        small.iter_mut().for_each(Job::starts);
    }
}

#[test]
#[ignore = "needs a build of version 0.1"]
fn a_mixed_queue_drains_with_no_overlap() {
    let host = host(4);
    let mut rng = fastrand::Rng::with_seed(1);
    let script = "on=$(echo $GPULOCK_UUIDS | tr , ' '); mkdir $on && rmdir $on";
    let submit = |_| {
        let request = ["", "", "-g 2", "-g 4", "--priority 1", "--time-limit 5m"][rng.usize(..6)];
        run(&host, [OLD, NEW][rng.usize(..2)], request).words("sh -c").arg(script).spawn()
    };
    (0..80).map(submit).collect::<Vec<_>>().iter_mut().for_each(|job| job.exits(0));
}

#[test]
#[ignore = "needs a build of version 0.1"]
fn each_reads_the_others_history_and_sees_a_worker_that_has_no_descriptors() {
    let host = host(1);
    run(&host, OLD, "--note old true").ok();
    let mut job = run(&host, NEW, "--note new").without_descriptors().start();
    let worker = job.background();
    job.finish();
    assert_mentions(&run(&host, OLD, "").must_wait(), &["lingering"]);
    kill(worker);
    host.falls_quiet();
    for version in [OLD, NEW] {
        let entries = &host.call(version).words("history --json").json()["entries"];
        assert_eq!(column(entries, "note"), json!(["old", "new"]));
        assert!(entries[0]["ended"].is_string() && entries[1]["ended"].is_string());
    }
}

#[test]
#[ignore = "needs a build of version 0.1"]
fn its_waiters_and_jobs_can_be_cancelled_but_not_extended() {
    let host = host(1);
    let mut job = run(&host, OLD, "--time-limit 1h").start();
    let mut waiters = [(); 2].map(|()| host.enqueue(run(&host, OLD, "")));
    assert_mentions(&host.gpulock("extend").arg(job.id()).arg("1h").fails(125), &["gpulock 0.1"]);
    host.gpulock("cancel").arg(waiters[0].pid.to_string()).ok();
    waiters[0].dies_of(SIGTERM);
    assert_eq!(host.queue(), [waiters[1].pid]);

    host.gpulock("cancel --mine").ok();
    job.dies_of(SIGTERM);
    waiters[1].dies_of(SIGTERM);
    assert!(!waiters[1].has_started());
}
