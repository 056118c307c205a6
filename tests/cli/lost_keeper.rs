//! A job whose keeper was killed can still be ended, and only that job.

use crate::support::*;

#[test]
fn cancel_and_a_forced_release_end_the_whole_job() {
    for command in ["cancel", "release --force"] {
        let host = Host::new(2);
        let (mut job, mut other) = (host.run("").start(), host.run("").start());
        let daemon = job.ask("setsid env -i sleep 600 & echo $!").parse().unwrap();
        kill(host.keeper(job.pid));
        host.gpulock(command).arg(job.id()).ok();
        job.dies_of(SIGTERM);
        assert_mentions(&(job.stdout() + &job.stderr()), &["ending job", "cancelled by"]);
        assert!(!is_alive(daemon));
        assert_eq!([host.run("").gets(), other.ask("echo alive")], ["0", "alive"]);
    }
}

#[test]
fn the_command_that_ends_the_job_is_not_taken_for_a_part_of_it() {
    for command in ["cancel", "release --force"] {
        let host = Host::new(1);
        let mut job = host.run("").start();
        kill(host.keeper(job.pid));
        clock_ticks();
        let mut slow = host.gpulock(command).arg(job.id()).on_kernel("PARENT_IS_SLOW").spawn();
        job.dies_of(SIGTERM);
        host.write("go", "");
        slow.exits(0);
    }
}

#[test]
fn a_daemon_that_outlives_command_and_keeper_is_named_and_can_be_ended() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let (id, daemon) = (job.id(), job.background());
    kill(host.keeper(job.pid));
    job.finish();
    let complaint = host.gpulock("release").arg(&id).fails(125);
    assert_mentions(&complaint, &["lost its keeper", &daemon.to_string(), "--force"]);
    assert!(is_alive(daemon));

    host.gpulock("release --force").arg(&id).ok();
    assert!(!is_alive(daemon));
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn what_the_command_had_started_before_is_spared_with_or_without_a_label() {
    for change in ["true", "rm locks/v1/labels/*.held"] {
        let host = Host::new(1);
        let mut job = host.sh(r#"sleep 600 & echo $! >earlier; exec gpulock run "$@""#).arg("sh").start();
        kill(host.keeper(job.pid));
        host.sh(change).ok();
        host.gpulock("cancel").arg(job.id()).ok();
        job.dies_of(SIGTERM);
        assert!(is_alive(host.read("earlier").trim().parse().unwrap()), "{change}");
    }
}

#[test]
fn a_child_with_no_id_and_no_descriptors_is_ended_with_no_label_too() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    clock_ticks();
    let close_all = "for fd in {3..99}; do eval exec $fd\\>\\&-; done; exec env -i sleep 600";
    let child = job.ask(&format!("bash -c '{close_all}' & echo $!")).parse().unwrap();
    eventually("it runs", || proc_status(child, "Name").is_some_and(|name| name == "sleep"));
    kill(host.keeper(job.pid));
    host.sh("rm locks/v1/labels/*.held").ok();
    host.gpulock("cancel").arg(job.id()).ok();
    assert!(!is_alive(child));
}

#[test]
fn a_process_that_has_got_a_leftovers_pid_is_spared() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let (id, daemon, keeper) = (job.id(), job.background(), host.keeper(job.pid));
    job.finish();
    host.comes_to_linger();
    kill(keeper);
    clock_ticks();
    let mut later = host.shell();
    host.sh(&format!(r#"sed -i 's/"kept_by":\[/&{},/' locks/v1/labels/*.held"#, later.pid)).ok();
    host.gpulock("cancel").arg(&id).ok();
    assert!(!is_alive(daemon));
    assert_eq!(later.ask("echo alive"), "alive");
}

#[test]
fn a_hold_is_released_and_its_process_is_left_alone() {
    for line in
        [r#"eval "$(gpulock release)""#, "gpulock cancel $$", "rm locks/v1/labels/*.held; gpulock cancel --mine"]
    {
        let host = Host::new(1);
        let mut shell = host.shell();
        shell.hold("");
        kill(host.keeper(shell.pid));
        shell.ask(line);
        assert_eq!([host.run("").gets(), shell.ask("echo alive")], ["0", "alive"], "{line}");
    }
}

#[test]
fn a_plain_release_of_a_hold_ends_no_nested_run() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    let mut inner = host.run("").within(&mut shell).start();
    let (worker, keeper) = (inner.background(), host.keeper(inner.pid));
    kill(host.keeper(shell.pid));
    // With its keeper stopped, the nested run seems to be about to end, and so the release is not refused.
    stop(keeper);
    inner.finish();
    let _release = host.gpulock("release").arg(shell.id()).spawn();
    eventually("the hold ends", || host.processes_named("gpulock-anchor").is_empty());
    signal(keeper, SIGCONT);
    eventually("it lingers or is ended", || host.reservation(inner.pid)["state"] == "lingering" || !is_alive(worker));
    host.assert_stays_reserved();
    assert!(is_alive(worker));
}

/// A run that notes each SIGTERM and goes on, and whose keeper is killed. Returns once a `cancel` has told it to end.
fn being_cancelled(host: &Host, run: Call) -> (Process, Process) {
    let script = "trap 'echo TERM >>told' TERM; echo ready >&2; until read line; do :; done";
    let mut job = run.words("bash -c").arg(script).spawn();
    job.says("ready");
    kill(host.keeper(job.pid));
    let cancel = host.gpulock("cancel").arg(job.pid.to_string()).spawn();
    eventually("it is told", || host.path("told").exists());
    (job, cancel)
}

#[test]
fn a_second_cancel_sends_no_second_sigterm() {
    let host = Host::new(1);
    let (mut job, mut first) = being_cancelled(&host, host.run(""));
    let mut second = host.gpulock("cancel").arg(job.pid.to_string()).spawn();
    eventually("each has its keeper", || host.processes_named("gpulock-keeper").len() == 2);
    host.assert_stays_reserved();
    assert_eq!(host.read("told"), "TERM\n");
    job.end_with(SIGKILL);
    first.exits(0);
    second.exits(0);
}

#[test]
fn nor_does_the_end_of_the_run_around_it() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let (_inner, _first) = being_cancelled(&host, host.run("").within(&mut outer));
    let _second = host.gpulock("cancel").arg(outer.id()).spawn();
    outer.dies_of(SIGTERM);
    host.assert_stays_reserved();
    assert_eq!(host.read("told"), "TERM\n");
}

#[test]
fn a_second_cancel_still_kills_if_the_first_ones_keeper_is_stopped() {
    let host = Host::new(1);
    let (mut job, _first) = being_cancelled(&host, host.run(""));
    host.processes_named("gpulock-keeper").into_iter().for_each(stop);
    let _second = host.gpulock("cancel").arg(job.pid.to_string()).spawn();
    job.dies_of(SIGKILL);
}

#[test]
fn nested_runs_end_with_their_parent_whichever_keeper_is_lost() {
    for (outer_is_hold, lost) in [false, true].into_iter().flat_map(|hold| [(hold, 0..1), (hold, 1..2), (hold, 0..2)]) {
        let host = Host::new(1);
        let mut outer = if outer_is_hold { host.shell() } else { host.run("").start() };
        if outer_is_hold {
            outer.hold("");
        }
        let mut inner = host.run("").within(&mut outer).start();
        [outer.pid, inner.pid].map(|pid| host.keeper(pid))[lost].iter().for_each(|keeper| kill(*keeper));
        host.gpulock("cancel").arg(outer.id()).ok();
        inner.dies_of(SIGTERM);
        assert_eq!(host.run("").gets(), "0");
        assert_eq!(is_alive(outer.pid), outer_is_hold);
    }
}

#[test]
fn a_job_that_was_being_ended_never_waits_for_its_own_gpus() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    job.ask("trap '' TERM");
    let cancel = host.gpulock("cancel").arg(job.id()).spawn();
    job.says("ending job");
    let _first = host.enqueue(host.run(""));
    let mut earlier = host.run("true").within(&mut job).spawn();
    earlier.says("waiting");
    let keeper = host.keeper(job.pid);
    // Stopped, `cancel` starts no keeper in its place.
    stop(cancel.pid);
    kill(keeper);
    earlier.exits(125);
    assert_mentions(&host.run("true").within(&mut job).fails(125), &["has lost its keeper", "gpulock cancel"]);
}

#[test]
fn a_submitted_job_that_exits_0_when_cancelled_has_not_succeeded() {
    let host = Host::new(1);
    let id = host.submit("--log log sh -c").arg("trap 'exit 0' TERM; echo ready; sleep 600 & wait").ok();
    eventually("it is ready", || host.read("log").contains("ready"));
    kill(host.status()["reservations"][0]["keeper_pid"].as_i64().unwrap() as i32);
    host.gpulock("cancel").arg(&id).ok();
    host.gpulock("wait").arg(&id).fails(143);
}

#[test]
fn nor_has_one_that_is_ended_with_the_run_around_it() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let submit = host.submit("--log log sh -c").arg("trap 'exit 0' TERM; echo ready; sleep 600 & wait");
    let id = submit.within(&mut outer).ok();
    eventually("it is ready", || host.read("log").contains("ready"));
    kill(host.status()["reservations"][1]["keeper_pid"].as_i64().unwrap() as i32);
    host.gpulock("cancel").arg(outer.id()).ok();
    host.gpulock("wait").arg(&id).fails(143);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_root_ends_no_process_that_a_users_label_merely_names() {
    let host = Host::for_many_users(1);
    let (mut job, mut bystander) = (host.run("").user(BOB).start(), host.call("env").user(ALICE).start());
    kill(host.keeper(job.pid));
    host.forge(&format!("{}.held", job.id()), |label| {
        (label["job"]["pid"], label["job"]["pid_started"]) = (json!(bystander.pid), Value::Null);
        (label["kept_by"], label["since_ticks"]) = (json!([bystander.pid]), json!(0));
    });
    host.gpulock("cancel").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(bystander.ask("echo alive"), "alive");
}
