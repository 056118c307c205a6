//! `gpulock extend`.

use crate::support::*;

/// From the job's start to its limit.
fn minutes(host: &Host, job: &Job) -> i64 {
    let row = host.reservation(job.pid);
    (time(&row["until"]).duration_since(time(&row["since"])).as_secs_f64() / 60.0).round() as i64
}

fn extend(host: &Host, job: &Job, more: &str) -> Call {
    host.gpulock(&format!("extend {} {more}", job.pid))
}

#[test]
fn it_adds_to_the_limit_of_a_job_named_by_pid_or_id_or_from_inside() {
    let host = Host::new(1);
    let mut job = host.run("--time-limit 1h").start();
    extend(&host, &job, "30m").ok();
    assert_eq!(minutes(&host, &job), 90);
    job.ask("gpulock extend $GPULOCK_ID 20m && gpulock extend 10m");
    assert_eq!(minutes(&host, &job), 120);
}

#[test]
fn a_job_outlasts_its_first_limit() {
    let host = Host::new(1);
    // On a slow machine the limit can pass before the job has extended it, and then it has a longer one.
    let has_outlasted = |seconds: &u32| {
        let script = "gpulock extend 1h && echo extended >&2 && read line";
        let mut job = host.run(&format!("--time-limit {seconds} sh -c")).arg(script).spawn();
        eventually("it is extended or ended", || job.stderr().contains("extended\n") || !is_alive(job.pid));
        job.stderr().contains("extended\n") && {
            host.run(&format!("--timeout {} true", seconds + 1)).fails(75);
            job.end_with(SIGKILL);
            true
        }
    };
    assert!([1, 4, 16].iter().any(has_outlasted));
}

#[test]
fn extensions_at_the_same_time_add_up() {
    let host = Host::new(1);
    let job = host.run("--time-limit 1h").start();
    [(); 4].map(|()| extend(&host, &job, "1h").spawn()).iter_mut().for_each(|extend| extend.exits(0));
    assert_eq!(minutes(&host, &job), 300);
}

#[test]
fn it_needs_a_limit_that_is_running() {
    let host = Host::new(1);
    let unlimited = host.run("").start();
    let waiter = host.enqueue(host.run("--time-limit 1h"));
    assert_mentions(&extend(&host, &unlimited, "1h").fails(125), &["has no time limit"]);
    assert_mentions(&extend(&host, &waiter, "1h").fails(125), &["once it has started"]);
    assert_mentions(&host.gpulock("extend 1h").fails(125), &["no job is named"]);
}

#[test]
fn it_stops_at_max_time_limit() {
    let host = Host::for_many_users(1);
    host.configure("max_time_limit = '2h'");
    let job = host.run("--time-limit 1h").not_root().start();
    assert_mentions(&extend(&host, &job, "61m").not_root().fails(125), &["max_time_limit", "2h"]);
    assert_eq!(minutes(&host, &job), 60);
    extend(&host, &job, "59m").not_root().ok();
    extend(&host, &job, "2m").not_root().fails(125);
}

#[test]
fn a_backfilled_job_may_not_delay_the_request_that_it_passed() {
    // The gap ends with the holder's limit, or else is as long as a short job.
    for (holder, filler, fits, delays) in [("--time-limit 2h", "1h", "30m", "1h"), ("", "5m", "5m", "10m")] {
        let host = Host::new(2);
        let _holder = host.run(holder).start();
        let mut large = host.enqueue(host.run("--gpus all"));
        let filler = host.run("--time-limit").arg(filler).start();
        extend(&host, &filler, fits).ok();
        let before = minutes(&host, &filler);
        assert_mentions(&extend(&host, &filler, delays).fails(125), &["would delay", &host.queued_ids()[0]]);
        assert_eq!(minutes(&host, &filler), before);

        large.end_with(SIGTERM);
        extend(&host, &filler, delays).ok();
    }
}

#[test]
fn nor_may_one_that_passed_its_users_own_request_under_the_cap() {
    let host = Host::for_many_users(4);
    host.configure("max_gpus_per_user = 2");
    let _holder = host.run("--time-limit 2h").not_root().start();
    let _sweep = [(); 2].map(|()| host.enqueue(host.run("--gpus 2").not_root()));
    let filler = host.run("--time-limit 1h").not_root().start();
    extend(&host, &filler, "30m").not_root().ok();
    assert_mentions(&extend(&host, &filler, "1h").not_root().fails(125), &["would delay"]);
}

#[test]
fn a_job_that_passed_nobody_may_delay_a_waiter() {
    let host = Host::new(1);
    let job = host.run("--time-limit 1h").start();
    let _waiter = host.enqueue(host.run(""));
    extend(&host, &job, "1h").ok();
    assert_eq!(minutes(&host, &job), 120);
}

#[test]
#[ignore = "needs root"]
fn only_the_owner_or_root_may_extend_and_root_may_pass_the_maximum() {
    let host = Host::for_many_users(1);
    host.configure("max_time_limit = '2h'");
    let job = host.run("--time-limit 1h").user(ALICE).start();
    assert_mentions(&extend(&host, &job, "1m").user(BOB).fails(125), &["belongs to 61001"]);
    extend(&host, &job, "2h").ok();
    assert_eq!(minutes(&host, &job), 180);
}

#[test]
fn a_job_with_no_duration_is_not_taken_for_seconds() {
    let host = Host::new(2);
    let (mut job, mut other) = (host.run("--time-limit 1h").start(), host.run("--time-limit 1h").start());
    for name in [other.pid.to_string(), other.id(), job.pid.to_string()] {
        assert_mentions(&job.expect(125, &format!("gpulock extend {name}")), &[&format!("gpulock extend {name} 2h")]);
    }
    assert_eq!([minutes(&host, &job), minutes(&host, &other)], [60, 60]);
    // No pid is this large.
    job.ask("gpulock extend 6000000");
    assert_eq!(minutes(&host, &job), 100_060);
}
