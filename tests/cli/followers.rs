//! `--after` and `--after-any`.

use crate::support::*;

fn after(host: &Host, option: &str, jobs: &[&Submitted]) -> Submitted {
    let ids: Vec<_> = jobs.iter().map(|job| &*job.id).collect();
    host.accept(host.submit(option).arg(ids.join(",")))
}

#[track_caller]
fn comes_to(host: &Host, states: &str) {
    poll(|| (host.job_states() == states).then_some(()));
    assert_eq!(host.job_states(), states, "{}", column(&host.gpulock("jobs --json").json()["jobs"], "reason"));
}

/// Returns once a `gpulock wait` has come to this job.
#[track_caller]
fn comes_to_wait_for(wait: i32, id: &str) {
    let is_lifeline = |fd: &String| {
        let path = std::fs::read_link(format!("/proc/{wait}/fd/{fd}"));
        path.is_ok_and(|path| path.ends_with(format!("live/{id}")))
    };
    eventually("it waits", || names_in(format!("/proc/{wait}/fd")).iter().any(is_lifeline));
}

#[test]
fn a_follower_has_no_place_and_keeps_no_gpu_until_all_have_succeeded() {
    let host = Host::new(3);
    let (a, b) = (host.accept(host.submit("")), host.accept(host.submit("")));
    let last = after(&host, "-g 3 --after", &[&a, &b]);
    assert_eq!((host.run("").gets(), host.queued_ids()), ("2".into(), vec![]));
    assert_eq!(host.job(&last.id)["after"], json!([a.id, b.id]));
    assert_mentions(&host.gpulock("jobs").ok(), &["waits for 2 jobs", &a.id]);
    assert_mentions(&host.gpulock("extend").args([&last.id, "1h"]).fails(125), &["once it has started"]);

    a.exit_with(0);
    host.wait_for(&a).ok();
    assert_eq!(host.job(&last.id)["reason"], format!("it waits for job {}", b.id));
    assert_mentions(&host.gpulock("status --mine").ok(), &[&last.id, &format!("waits for job {}", b.id)]);
    b.exit_with(0);
    last.exit_with(0);
    host.wait_for(&last).ok();
    assert_eq!(host.job(&last.id)["reason"], Value::Null);
    host.falls_quiet();
    assert!(names_in(host.record_folder().join("live")).is_empty());
}

#[test]
fn one_failure_skips_all_that_follow_at_once_and_its_rerun_brings_them_back() {
    let host = Host::new(2);
    let (bad, slow) = (host.accept(host.submit("")), host.accept(host.submit("")));
    let second = after(&host, "--after", &[&slow, &bad]);
    let third = after(&host, "--after", &[&second]);
    let tidy = after(&host, "--after-any", &[&third]);
    bad.exit_with(3);
    tidy.exit_with(0);
    comes_to(&host, "failed running skipped skipped ok");
    assert_mentions(&host.wait_for(&second).fails(125), &["skipped", &bad.id, "failed"]);

    assert_eq!(host.gpulock("rerun").arg(&bad.id).ok(), [&*bad.id, &second.id, &third.id].join("\n"));
    for job in [&third, &second, &bad, &slow] {
        job.exit_with(0);
    }
    host.gpulock("wait --mine").ok();
    assert_eq!([bad.tries(), second.tries(), third.tries(), tidy.tries()], [2, 1, 1, 1]);
}

#[test]
fn a_job_that_needs_two_failed_ones_follows_again_with_the_second() {
    let host = Host::new(2);
    let (a, b) = (host.accept(host.submit("")), host.accept(host.submit("")));
    let last = after(&host, "--after", &[&a, &b]);
    a.exit_with(3);
    b.exit_with(3);
    comes_to(&host, "failed failed skipped");
    assert_eq!(host.gpulock("rerun").arg(&a.id).ok(), a.id);
    assert_eq!(host.gpulock("rerun").arg(&b.id).ok(), format!("{}\n{}", b.id, last.id));
    assert_eq!(host.job_states(), "running running waiting");
}

#[test]
fn jobs_are_rerun_after_those_that_they_follow_whatever_order_is_typed() {
    let host = Host::new(1);
    let first = host.accept(host.submit(""));
    let second = after(&host, "--after", &[&first]);
    first.exit_with(3);
    comes_to(&host, "failed skipped");
    host.gpulock("rerun").arg(&second.id).arg(&first.id).ok();
    comes_to(&host, "running waiting");
}

#[test]
fn every_way_of_ending_but_success_skips() {
    for (options, status) in [("--time-limit 0.2", None), ("--retries 1", Some(3)), ("", None)] {
        let host = Host::new(1);
        let first = host.accept(host.submit(options));
        let second = after(&host, "--after", &[&first]);
        match status {
            Some(status) => (0..2).for_each(|_| first.exit_with(status)),
            None if options.is_empty() => drop(host.gpulock("cancel").arg(&first.id).ok()),
            None => {}
        }
        host.wait_for(&second).fails(125);
        assert_eq!((&host.job(&second.id)["state"], second.tries()), (&json!("skipped"), 0), "{options}");
    }
}

#[test]
fn a_retry_that_succeeds_counts_and_so_does_an_end_before_the_submission() {
    let host = Host::new(1);
    let first = host.accept(host.submit("--retries 1"));
    let second = after(&host, "--after", &[&first]);
    [3, 0].into_iter().for_each(|status| first.exit_with(status));
    second.exit_with(4);
    host.wait_for(&second).fails(4);

    host.gpulock("wait").arg(host.submit("--after").arg(&first.id).arg("true").ok()).ok();
    let late = host.submit("--after").arg(&second.id).arg("true").exits(0);
    assert_mentions(&late.stderr(), &["will be skipped", &format!("gpulock rerun {}", second.id)]);
    assert_eq!(host.job_states(), "ok failed ok skipped");
}

#[test]
fn ids_can_be_short_and_parted_in_any_usual_way() {
    let host = Host::new(2);
    let (a, b) = (host.accept(host.submit("")).id, host.accept(host.submit("")).id);
    let short = b[..8].to_uppercase();
    for lists in
        [vec![format!(",{a}, {short},")], vec![format!("{a}\r\n{b}\r\n{a}")], vec![a.clone(), "None".into(), short]]
    {
        let submit = lists.iter().fold(host.submit(""), |call, list| call.arg("--after").arg(list));
        assert_eq!(host.job(&submit.arg("true").ok())["after"], json!([a, b]));
    }
}

#[test]
fn what_cannot_be_followed_or_could_never_run_is_refused_and_leaves_nothing() {
    let host = Host::new(2);
    let first = host.accept(host.submit(""));
    let mut run = host.run("").start();
    for id in ["0123456789ab", "", "next", &run.id(), &format!("{},0123456789ab", first.id)] {
        for option in ["--after", "--after-any"] {
            host.submit(option).arg(id).arg("true").fails(125);
        }
    }
    let follow = |rest: &str| host.submit("--after").arg(&first.id).words(rest);
    assert_mentions(&follow("-g 3 true").fails(125), &["cannot ever reserve"]);
    assert_mentions(&follow("--log /dev/stderr true").fails(125), &["plain file"]);
    assert_mentions(&follow(&format!("{} true", first.id)).fails(125), &["commas"]);
    follow("no-such-program").fails(127);
    assert_eq!(host.job_states(), "running");
    assert_eq!(names_in(host.record_folder().join("live")), [&*first.id]);
    assert_eq!(names_in(host.path("")).iter().filter(|name| name.ends_with(".log")).count(), 1);
}

#[test]
#[ignore = "needs root"]
fn nobody_follows_another_users_job_but_root_can_cancel_a_follower() {
    let host = Host::for_many_users(1);
    let first = host.accept(host.submit("").user(ALICE));
    host.submit("--after").arg(&first.id).arg("true").user(BOB).fails(125);
    host.submit("--after").arg(&first.id).arg("true").fails(125);
    let second = host.submit("--after").arg(&first.id).arg("true").user(ALICE).ok();
    host.gpulock("cancel").arg(&second).ok();
    first.exit_with(0);
    assert_mentions(&host.gpulock("wait --mine").user(ALICE).fails(143), &[&second, "cancelled by root"]);
}

#[test]
fn a_rerun_that_would_make_a_circle_queues_nothing() {
    let host = Host::new(1);
    let a = host.submit("true").ok();
    let b = host.submit("--after").arg(&a).arg("true").ok();
    let c = host.submit("--after-any").arg(&b).arg("true").ok();
    host.gpulock("wait --mine").ok();
    for line in [format!("{a} --after {a}"), format!("{a} --after-any {c}"), format!("{c} {a} --after {b}")] {
        assert_mentions(&host.gpulock("rerun").words(&line).fails(125), &["circle", "Nothing was queued"]);
    }
    assert_eq!(column(&host.gpulock("jobs --json").json()["jobs"], "tries"), json!([1, 1, 1]));
    host.gpulock("rerun --after none").arg(&b).ok();
    host.gpulock("rerun --after").arg(&c).arg(&a).ok();
    host.gpulock("wait --mine").ok();
    assert_eq!([&host.job(&a)["after"], &host.job(&b)["after"]], [&json!([c]), &json!([])]);
}

#[test]
fn cancelling_a_whole_chain_skips_none_of_it() {
    let host = Host::new(1);
    let first = host.accept(host.submit(""));
    let second = after(&host, "--after", &[&first]);
    after(&host, "--after-any", &[&second]);
    host.gpulock("cancel --mine").ok();
    assert_eq!(host.job_states(), "cancelled cancelled cancelled");
    host.gpulock("wait --mine").ok();
    host.falls_quiet();
}

#[test]
fn a_chain_is_resumed_after_a_power_cut_though_an_earlier_step_was_to_be_cleared() {
    let host = Host::new(2);
    let (done, running) = (host.accept(host.submit("")), host.accept(host.submit("--retries 1")));
    let last = after(&host, "--after", &[&done, &running]);
    done.exit_with(0);
    host.wait_for(&done).ok();
    host.gpulock("jobs --clear").ok();
    assert_mentions(&host.gpulock("jobs --clear").arg(&done.id).fails(125), &[&last.id, "still follows"]);
    host.power_cut();
    assert_eq!(host.job_states(), "ok interrupted paused");
    host.gpulock("resume").ok();
    assert_eq!(host.job_states(), "ok running waiting");
    running.exit_with(0);
    last.exit_with(0);
    host.gpulock("wait --mine").ok();
}

#[test]
fn a_follower_of_a_paused_job_waits_on_but_wait_does_not() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let first = host.accept(host.submit(""));
    let second = after(&host, "--after", &[&first]);
    let third = after(&host, "--after-any", &[&second]);
    let mut wait = host.wait_for(&third).spawn();
    kill(host.queue()[0]);
    wait.exits(125);
    assert_mentions(&wait.stderr(), &[&first.id, "paused", "gpulock resume"]);
    host.gpulock("wait --mine").fails(125);
    assert_eq!(host.job_states(), "paused waiting waiting");

    holder.finish();
    assert_eq!(host.gpulock("resume").ok(), first.id);
    [&first, &second, &third].iter().for_each(|job| job.exit_with(0));
    host.gpulock("wait --mine").ok();
}

#[test]
fn a_skipped_job_is_not_rerun_on_the_strength_of_a_deleted_record() {
    let host = Host::new(1);
    let bad = host.submit("false").ok();
    let skipped = host.submit("--after").arg(&bad).arg("true").ok();
    host.gpulock("wait --mine").fails(1);
    host.falls_quiet();
    host.gpulock("jobs --clear").arg(&bad).ok();
    assert_mentions(&host.gpulock("rerun").arg(&skipped).fails(125), &["deleted", "--after none"]);
    host.gpulock("rerun --after none").arg(&skipped).ok();
    host.gpulock("wait --mine").ok();
}

#[test]
fn a_jobs_own_follower_outlives_its_forced_end_and_its_wait_leaves_that_out() {
    for gpus in ["-g 1", "-g 0"] {
        let host = Host::new(1);
        let line = format!(
            r#"gpulock submit {gpus} --after-any "$GPULOCK_ID" true && gpulock wait --mine && echo ready; sleep 600"#
        );
        let id = host.submit(gpus).args(["--log", "log", "sh", "-c", &line]).ok();
        eventually("it has submitted", || host.read("log").contains("ready"));
        assert_eq!(host.job_states(), "running waiting");
        host.gpulock("cancel").arg(id).ok();
        comes_to(&host, "cancelled ok");
    }
}

#[test]
fn a_timeout_counts_from_when_the_follower_joins_the_queue() {
    let host = Host::new(2);
    let first = host.accept(host.submit("-d 0"));
    let mut holder = host.run("-d 1").start();
    let (in_time, late) =
        (after(&host, "-d 0 --nonblock --after", &[&first]), after(&host, "-d 1 -w 0.1 --after", &[&first]));
    first.exit_with(0);
    in_time.exit_with(0);
    host.wait_for(&in_time).ok();
    host.wait_for(&late).fails(75);
    holder.finish();
}

#[test]
fn an_earlier_success_does_not_stand_for_a_skipped_rerun_whose_record_is_cleared() {
    let host = Host::new(2);
    let id = host.submit("true").ok();
    host.gpulock("wait").arg(&id).ok();
    let bad = host.accept(host.submit(""));
    host.gpulock("rerun --after").args([&bad.id, &id]).ok();
    let mut wait = host.gpulock("wait").arg(&id).spawn();
    comes_to_wait_for(wait.pid, &id);
    stop(wait.pid);
    bad.exit_with(3);
    eventually("the records are cleared", || {
        host.gpulock("jobs --clear").ok().is_empty() && host.job_states().is_empty()
    });
    signal(wait.pid, SIGCONT);
    wait.exits(125);
}

#[test]
fn wait_mine_does_not_report_a_stall_that_resume_has_ended() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let first = host.submit("true").ok();
    let second = host.submit("--after").args([&first, "true"]).ok();
    let long = host.accept(host.submit("-g 0"));
    kill(host.queue()[0]);
    comes_to(&host, "paused waiting running");
    let mut wait = host.gpulock("wait --mine").spawn();
    comes_to_wait_for(wait.pid, &long.id);
    holder.finish();
    eventually("it is resumed", || host.gpulock("resume").ok() == first);
    host.gpulock("wait").arg(second).ok();
    long.exit_with(0);
    wait.exits(0);
}

#[test]
fn followers_end_with_the_try_that_submitted_them_even_while_they_are_being_woken() {
    let host = Host::new(1);
    let gate = host.accept(host.submit("-g 0"));
    let follow = format!("gpulock submit --log /dev/null --after {} sleep 600", gate.id);
    let script = format!(
        "test -e tried || {{ touch tried; {follow}; exit 3; }}; for i in $(seq 30); do {follow}; done; sleep 600"
    );
    let outer = host.submit("--retries 1 sh -c").arg(script).ok();
    eventually("all are submitted", || host.job_states().split(' ').count() == 33);
    let of_first_try = host.gpulock("jobs --json").json()["jobs"][2]["id"].as_str().unwrap().to_owned();
    gate.exit_with(0);
    eventually("some are woken", || host.queued_ids().len() > 1);
    host.gpulock("cancel").args([&of_first_try, &outer]).ok();
    comes_to(&host, &format!("ok{}", " cancelled".repeat(32)));
}

#[test]
fn one_followers_lost_settings_or_program_hold_up_no_other() {
    let host = Host::new(1);
    let gate = host.accept(host.submit(""));
    let own = host.write("own.toml", host.read("config.toml"));
    let follow = |rest: &str| host.submit("--after").arg(&gate.id).words(rest);
    let first = follow("true").env("GPULOCK_CONFIG", &own).ok();
    chmod(host.write("gone", "#!/bin/sh"), 0o755);
    (0..9).for_each(|_| drop(follow("-g 0 --retries 20 ./gone").ok()));
    let last = follow("true").ok();
    host.gpulock("cancel").arg(first).ok();
    host.sh("rm own.toml gone").ok();
    gate.exit_with(0);
    host.gpulock("wait").arg(last).ok();
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_forged_list_does_not_keep_root_from_cancelling_a_follower() {
    let host = Host::for_many_users(1);
    let first = host.accept(host.submit("").user(ALICE));
    let second = host.submit("--after").args([&first.id, "true"]).user(ALICE).ok();
    let line = json!({"job": {"id": second, "at": 1, "of": 1, "run": "x"}});
    let mut forger = host.call("env").user(BOB).start();
    forger
        .ask(&format!("cd locks/v1; mkfifo queue/backlog.x; exec 7<>queue/backlog.x; echo '{line}' >labels/backlog.x"));
    host.gpulock("cancel").arg(&second[..8]).ok();
    host.gpulock("wait").arg(&second).user(ALICE).fails(143);
}
