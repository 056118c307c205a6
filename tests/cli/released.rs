//! Beside the released versions on one lock folder, as on a host with several virtual environments.
//!
//! `.ci/run` builds them, and names their folder in GPULOCK_RELEASED.

use crate::support::*;

const V0_1: &str = "gpulock-0.1";
const V0_2: &str = "gpulock-0.2";
const NEW: &str = "gpulock";
const PAIRS: [(&str, &str); 4] = [(V0_1, NEW), (NEW, V0_1), (V0_2, NEW), (NEW, V0_2)];

fn host(gpus: usize) -> Host {
    with_releases(Host::new(gpus))
}

fn with_releases(host: Host) -> Host {
    let folder = std::env::var("GPULOCK_RELEASED").expect("GPULOCK_RELEASED must name the folder of the releases");
    for name in [V0_1, V0_2] {
        host.call("install").arg(format!("{folder}/{name}")).arg("bin").ok();
    }
    host
}

fn run(host: &Host, version: &str, request: &str) -> Call {
    host.call(version).arg("run").words(request)
}

#[test]
#[ignore = "needs builds of the released versions"]
fn each_keeps_the_other_out_and_shows_and_releases_its_jobs() {
    for (first, second) in PAIRS {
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
#[ignore = "needs builds of the released versions"]
fn neither_waits_behind_the_other_for_a_gpu_that_it_cannot_use() {
    for (first, second) in PAIRS {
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
#[ignore = "needs builds of the released versions"]
fn a_mixed_queue_drains_with_no_overlap() {
    let host = host(4);
    let mut rng = fastrand::Rng::with_seed(1);
    let script = "on=$(echo $GPULOCK_UUIDS | tr , ' '); mkdir $on && rmdir $on";
    let submit = |_| {
        let request = ["", "", "-g 2", "-g 4", "--priority 1", "--time-limit 5m"][rng.usize(..6)];
        run(&host, [V0_1, V0_2, NEW][rng.usize(..3)], request).words("sh -c").arg(script).spawn()
    };
    (0..80).map(submit).collect::<Vec<_>>().iter_mut().for_each(|job| job.exits(0));
}

#[test]
#[ignore = "needs builds of the released versions"]
fn each_reads_the_others_history_and_sees_a_worker_that_has_no_descriptors() {
    let host = host(1);
    run(&host, V0_1, "--note 0.1 true").ok();
    run(&host, V0_2, "--note 0.2 true").ok();
    let mut job = run(&host, NEW, "--note new").without_descriptors().start();
    let worker = job.background();
    job.finish();
    for version in [V0_1, V0_2] {
        assert_mentions(&run(&host, version, "").must_wait(), &["lingering"]);
    }
    kill(worker);
    host.falls_quiet();
    for version in [V0_1, V0_2, NEW] {
        let entries = &host.call(version).words("history --json").json()["entries"];
        assert_eq!(column(entries, "note"), json!(["0.1", "0.2", "new"]));
        assert!(entries.as_array().unwrap().iter().all(|entry| entry["ended"].is_string()));
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn waiters_and_jobs_of_version_0_1_can_be_cancelled_but_not_extended() {
    let host = host(1);
    let mut job = run(&host, V0_1, "--time-limit 1h").start();
    let mut waiters = [(); 2].map(|()| host.enqueue(run(&host, V0_1, "")));
    assert_mentions(&host.gpulock("extend").arg(job.id()).arg("1h").fails(125), &["gpulock 0.1"]);
    host.gpulock("cancel").arg(waiters[0].pid.to_string()).ok();
    waiters[0].dies_of(SIGTERM);
    assert_eq!(host.queue(), [waiters[1].pid]);

    host.gpulock("cancel --mine").ok();
    job.dies_of(SIGTERM);
    waiters[1].dies_of(SIGTERM);
    assert!(!waiters[1].has_started());
}

#[test]
#[ignore = "needs builds of the released versions"]
fn version_0_2_and_this_one_extend_preempt_await_and_cancel_each_others_jobs() {
    for (first, second) in [(V0_2, NEW), (NEW, V0_2)] {
        let host = host(1);
        let mut job = run(&host, first, "--preemptible --time-limit 1h").start();
        let said = host.call(second).words("extend").arg(job.id()).arg("1h").exits(0).stderr();
        assert_mentions(&said, &["1h59m left"]);

        let submit = || host.accept(host.call(first).arg("submit"));
        run(&host, second, "true").ok();
        job.dies_of(SIGTERM);
        let (fails, is_cancelled) = (submit(), submit());
        fails.exit_with(3);
        host.call(second).words("wait").arg(&fails.id).fails(3);
        is_cancelled.starts_try(1);
        host.call(second).words("cancel").arg(&is_cancelled.id).ok();
        host.call(second).words("wait").arg(&is_cancelled.id).fails(143);
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn their_jobs_can_be_cancelled_with_no_keeper_and_are_not_mistaken_for_each_other() {
    for version in [V0_1, V0_2] {
        let host = host(2);
        let (mut named, mut other) = (run(&host, version, "").start(), run(&host, version, "").start());
        let (a, b, keeper) = (named.id(), other.id(), host.keeper(named.pid));
        // Their labels do not say which job they describe.
        host.sh(&format!("cd locks/v1/labels; mv {a}.held x; mv {b}.held {a}.held; mv x {b}.held")).ok();
        host.gpulock("cancel").arg(named.pid.to_string()).fails(125);
        kill(keeper);
        host.gpulock("cancel").arg(a).ok();
        named.dies_of(SIGTERM);
        assert_eq!(other.ask("echo alive"), "alive");
    }
}

#[test]
#[ignore = "needs root, and builds of the released versions"]
fn a_planner_of_version_0_2_leaves_no_gpu_idle_for_a_request_that_the_cap_holds_back() {
    let host = with_releases(Host::for_many_users(3));
    host.configure("max_gpus_per_user = 2\norder = 'arrival'");
    let (_roots, mut ending) = (host.run("--devices 0").start(), host.run("--devices 1").start());
    let _alices = host.run("").user(ALICE).start();
    let _planner = host.enqueue(run(&host, V0_2, "--devices 0"));
    let _held_back = ["--gpus 2", ""].map(|request| host.enqueue(host.run(request).user(ALICE)));
    let mut bobs = host.enqueue(host.run("").user(BOB));
    ending.finish();
    bobs.starts();
}

#[test]
#[ignore = "needs builds of the released versions"]
fn next_and_parked_jobs_strand_no_older_waiter_and_are_stranded_by_none() {
    for old in [V0_1, V0_2] {
        let host = host(1);
        let mut holder = host.run("").start();
        let mut first = run(&host, old, "true").spawn();
        first.says("waiting");
        host.sweep(102, "true");
        let mut last = run(&host, old, "true").spawn();
        last.says("waiting");
        host.submit("--next true").ok();
        assert_eq!(host.parked_ids().len(), 3);
        host.call(old).arg("status").ok();
        holder.finish();
        host.gpulock("wait --mine").ok();
        first.exits(0);
        last.exits(0);
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn an_idle_job_gives_way_to_their_waiters_and_to_one_behind_them_and_theirs_never_do() {
    for version in [V0_1, V0_2] {
        let host = host(2);
        let mut theirs = run(&host, version, "--devices 1").start();
        let mut idle = host.idle_job("");
        let (id, outsider) = (idle.id(), host.shell());
        host.put_on_gpu(0, outsider.pid);
        run(&host, version, "--timeout 2.5 true").fails(75);
        idle.ask("true");
        host.clear_gpus();
        run(&host, version, "true").ok();
        idle.dies_of(SIGTERM);
        assert_eq!(host.ended(&id)["outcome"], "reclaimed");
        let entries = host.call(version).words("history --json").json()["entries"].take();
        assert_eq!(
            entries.as_array().unwrap().iter().filter(|it| it["id"] == id && it["ended"].is_string()).count(),
            1
        );

        let mut idle = host.idle_job("");
        let _first = host.enqueue(run(&host, version, "--devices 1"));
        host.run("true").ok();
        idle.dies_of(SIGTERM);
        assert_eq!(host.reservation(theirs.pid)["use"], Value::Null);
        theirs.finish();
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn a_drain_waits_for_an_older_job_and_status_shows_it() {
    for old in [V0_1, V0_2] {
        let host = with_releases(Host::for_many_users(1));
        host.book("--for 1h").user(ALICE).ok();
        let mut job = run(&host, old, "").user(BOB).start();
        assert_mentions(&host.gpulock("status").ok(), &[&format!("! still on its GPUs: 61002 (pid {})", job.pid)]);
        let mut drain = host.gpulock("drain --wait").spawn();
        drain.says(&format!("It does not end job {}", job.id()));
        assert_eq!(host.call(old).words("history --json").json()["entries"].as_array().unwrap().len(), 1);
        assert!(is_alive(drain.pid));
        job.finish();
        drain.exits(0);
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn a_request_that_a_drain_blocks_strands_no_waiter_of_any_release() {
    for old in [V0_1, V0_2] {
        let host = with_releases(Host::for_many_users(3));
        let (_stays, mut ending) = (host.run("--devices 0").start(), host.run("--devices 2").start());
        let _older_first = host.enqueue(run(&host, old, "--devices 0"));
        let mut large = host.enqueue(host.run("--devices 1,2").user(ALICE));
        let mut small = [old, NEW].map(|version| host.enqueue(run(&host, version, "--devices 2").user(BOB)));
        let id = host.drain("--devices 1");
        ending.finish();
        for job in &mut small {
            job.starts();
            job.finish();
        }
        assert!(!large.has_started());
        host.gpulock("cancel").arg(id).ok();
        large.starts();
    }
}

#[test]
#[ignore = "needs builds of the released versions"]
fn a_preemptible_job_of_version_0_2_gives_way_to_a_bookings_user_alone() {
    let host = with_releases(Host::for_many_users(2));
    let mut filler = run(&host, V0_2, "--preemptible --devices 0").user(BOB).start();
    host.book("--gpus 2 --for 1h").user(ALICE).ok();
    // Longer than its keeper takes to plan again.
    host.run("--timeout 3 true").user(BOB).fails(75);
    assert_eq!(filler.gpus(), "0");
    let _barred = host.enqueue(host.run("--gpus 2").user(BOB));
    let _own = host.run("--gpus 2").user(ALICE).start();
    filler.dies_of(SIGTERM);
}

#[test]
#[ignore = "needs builds of the released versions"]
fn a_drain_waits_for_an_older_waiter_that_starts_and_names_one_that_may() {
    let host = with_releases(Host::for_many_users(1));
    let mut filler = run(&host, V0_2, "--preemptible").user(BOB).start();
    let mut next = host.enqueue(run(&host, V0_2, "--preemptible").user(BOB));
    let mut drain = host.gpulock("drain --wait").spawn();
    drain.says(&format!("It does not end job {}", filler.id()));
    filler.finish();
    next.starts();
    let _newer = host.enqueue(host.run("").user(ALICE));
    let _held_off = host.enqueue(run(&host, V0_2, "").user(BOB).words("--preemptible"));
    assert!(is_alive(drain.pid));
    next.finish();
    drain.exits(0);
    assert_mentions(&drain.stderr(), &["are empty", "waits with an older gpulock"]);
}
