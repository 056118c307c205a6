//! Invariant 10: a nested run divides its parent's reservation.

use crate::support::*;

#[test]
fn invariant_10_tasks_spread_over_the_parents_gpus() {
    let host = Host::new(3);
    host.write(
        "task",
        "mkdir on-$GPU_ASSIGNED_ID && gpulock status >/dev/null && rmdir on-$GPU_ASSIGNED_ID && echo $GPU_ASSIGNED_ID",
    );
    let done = host.run("--devices 1,2 sh -c").arg("seq 12 | xargs -n 1 -P 6 gpulock run sh task").ok();
    assert_eq!(done.lines().filter(|gpu| ["1", "2"].contains(gpu)).count(), 12, "{done}");
}

#[test]
fn invariant_10_inner_runs_exclude_each_other_and_pass_the_outer_queue() {
    let host = Host::new(2);
    let mut parent = host.run("--gpus 2").start();
    let outsider = host.enqueue(host.run("--priority 9"));
    let mut inner = [(); 2].map(|()| host.run("").within(&mut parent).start());
    assert_eq!(inner.each_mut().map(Job::gpus), ["0", "1"]);
    assert_eq!(host.reservation(inner[0].pid)["parent"], parent.id());

    let mut third = host.enqueue(host.run("").within(&mut parent));
    inner[1].finish();
    assert_eq!(third.gpus(), "1");
    assert_eq!(host.queue(), [outsider.pid]);
}

#[test]
fn invariant_10_an_inner_run_cannot_reach_past_its_parent() {
    let host = Host::new(2);
    let mut parent = host.run("").start();
    host.run("--gpus 2").within(&mut parent).refused();
    assert_mentions(&host.run("--devices 1").within(&mut parent).env(MASK, "0,1").refused(), &["nested in"]);
}

#[test]
fn invariant_03_an_inner_run_that_is_half_released_does_not_make_its_parent_linger() {
    let host = Host::new(1);
    let mut parent = host.run("").start();
    let mut inner = host.run("").within(&mut parent).start();
    let id = inner.id();
    let keepers = [parent.pid, inner.pid].map(|pid| host.keeper(pid));
    keepers.into_iter().for_each(stop);
    inner.finish();
    parent.finish();
    // A keeper removes these first, and the claim last.
    for name in [format!("held/{id}.job"), format!("labels/{id}.held")] {
        std::fs::remove_file(host.path("locks/v1").join(name)).unwrap();
    }

    let refusal = host.run("").must_wait();
    assert!(!refusal.contains("lingering"), "--nonblock does not wait for a job that lingers: {refusal}");
    keepers.into_iter().for_each(|keeper| signal(keeper, SIGCONT));
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_released_hold_lingers_for_an_inner_run_that_has_lost_its_label() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    let mut inner = host.run("").within(&mut shell).without_descriptors().start();
    shell.ask("gpulock release");
    eventually("its keeper has the order", || host.reservation(shell.pid)["state"] == "lingering");
    stop(host.keeper(inner.pid));
    std::fs::remove_file(host.label(&mut inner)).unwrap();
    assert_mentions(&host.run("").must_wait(), &["lingering"]);
}

#[test]
fn invariant_10_the_parent_lasts_until_its_inner_runs_end() {
    let host = Host::new(2);
    let mut parent = host.run("--gpus 2 --linger 0").start();
    let mut inner = host.run("").within(&mut parent).without_descriptors().start();
    parent.finish();

    host.run("").must_wait();
    assert!(host.is_locked(0));
    inner.finish();
    assert_eq!(host.run("--gpus 2").gets(), "0,1");
}

#[test]
fn invariant_10_an_inner_run_keeps_its_gpu_when_its_parent_is_killed_outright() {
    let host = Host::new(1);
    let mut parent = host.run("").start();
    let mut inner = host.run("").within(&mut parent).start();
    kill(host.keeper(parent.pid));
    parent.end_with(SIGKILL);

    host.run("").must_wait();
    inner.finish();
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_10_inner_shares_add_up_to_the_parents() {
    let host = Host::new(1);
    let mut parent = host.run("--share 0.5").start();
    assert_eq!(parent.ask("gpulock run --nonblock printenv GPULOCK_SHARE"), "0.5");
    host.run("--share 0.6").within(&mut parent).refused();

    let mut inner = host.run("--share 0.3").within(&mut parent).start();
    assert_eq!(inner.var("GPULOCK_SHARE"), "0.3");
    assert_eq!(host.run("--share 0.2").within(&mut parent).gets(), "0");
    host.run("--share 0.25").within(&mut parent).must_wait();
    host.run("").within(&mut parent).must_wait();
    // They are part of the parent's half, and are not counted again.
    assert_eq!(host.run("--share 0.5").gets(), "0");
}

#[test]
fn invariant_10_runs_and_holds_nest_in_a_hold() {
    let host = Host::new(3);
    let mut shell = host.shell();
    shell.hold("--devices 1,2");
    let outer = shell.id();
    assert_eq!(shell.ask("gpulock run --nonblock gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "1");

    shell.hold("--devices 2");
    assert_eq!(shell.gpus(), "2");
    shell.ask(r#"eval "$(gpulock release)""#);
    assert_eq!([shell.id(), shell.var(MASK)], [outer, "1,2".to_owned()]);
    assert_eq!(host.states(), "free reserved reserved");
}

#[test]
fn invariant_10_a_released_hold_lasts_until_its_inner_run_ends() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    let mut inner = host.run("").within(&mut shell).start();
    assert_mentions(&shell.ask("gpulock release"), &["1 nested job"]);
    eventually("its keeper has the order", || host.reservation(shell.pid)["state"] == "lingering");
    host.run("").must_wait();
    inner.finish();
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_10_a_dead_or_irrelevant_id_is_ignored() {
    let host = Host::new(2);
    let mut parent = host.run("").start();
    for id in ["0123456789ab", "junk", ""] {
        host.run("").env("GPULOCK_ID", id).env(MASK, "0").must_wait();
    }
    // As after srun, which replaces the mask.
    let mut moved = host.run("").within(&mut parent).env(MASK, "1").start();
    assert_eq!(moved.gpus(), "1");
    assert!(host.reservation(moved.pid)["parent"].is_null() && host.is_locked(1));
}

#[test]
fn an_inner_run_finds_the_folder_that_its_parent_was_given() {
    let host = Host::new(1);
    let mut parent = host.run("--dir elsewhere").start();
    let status: Value = serde_json::from_str(&parent.ask("cd /; gpulock run gpulock status --json")).unwrap();
    assert_eq!(column(&status["reservations"], "parent"), json!([null, parent.id()]));
}

#[test]
fn nesting_has_a_stated_limit() {
    let host = Host::new(1);
    assert_eq!(host.run(&"gpulock run ".repeat(11)).arg("echo").arg("deep").ok(), "deep");
    assert_mentions(&host.run(&"gpulock run ".repeat(12)).refused(), &["12 deep"]);
}

#[test]
fn invariant_10_a_run_whose_parent_has_ended_nests_in_the_next_one_out() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    outer.hold("");
    outer.ask("gpulock release >/dev/null");
    assert_eq!(outer.ask("gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "0");
}

#[test]
fn exclude_does_not_apply_again_to_a_parents_gpus() {
    let host = Host::new(1);
    let mut parent = host.run("").start();
    host.configure("exclude = [0]");
    assert_eq!(host.run("").within(&mut parent).gets(), "0");
}

#[test]
fn a_forced_end_reaches_past_a_nested_run_that_has_lost_its_keeper() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    let mut middle = host.run("").within(&mut shell).start();
    let mut inner = host.run("").within(&mut middle).start();
    kill(host.keeper(middle.pid));
    let mut release = host.gpulock("release --force").arg(shell.id()).spawn();
    inner.dies_of(SIGTERM);
    middle.dies_of(SIGTERM);
    release.exits(0);
}
