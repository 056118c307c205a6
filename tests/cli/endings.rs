//! How reservations end: lingering (invariant 4), limits, and `release`.

use std::time::{Duration, Instant};

use crate::support::*;

/// A limit that the test lets pass.
const LIMIT: &str = "300ms";

#[test]
fn invariant_04_a_background_process_keeps_the_reservation_until_it_ends() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let background = job.background();
    job.finish();

    let row = host.reservation(job.pid);
    assert_eq!(row["state"], "lingering");
    assert_eq!(column(&row["kept_by"], "pid"), json!([background]));
    assert_mentions(&host.run("").must_wait(), &[row["id"].as_str().unwrap()]);
    kill(background);
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_04_lingering_ends_once_the_gpu_has_been_left_alone() {
    let host = Host::new(1);
    let mut job = host.run("--linger").arg(LIMIT).start();
    let background = job.background();
    host.put_on_gpu(0, background);
    job.finish();
    host.assert_stays_reserved();

    host.clear_gpus();
    host.run("true").ok();
    host.comes_to_reservations(0);
    assert!(is_alive(background) && !host.is_locked(0));
}

#[test]
fn invariant_04_neither_a_touch_nor_a_stranger_is_use() {
    let host = Host::new(1);
    let stranger = host.shell();
    let mut job = host.run("--touch --linger").arg(LIMIT).start();
    job.background();
    host.put_on_gpu(0, stranger.pid);
    job.finish();
    eventually("the reservation ends", || host.states() == "busy");
}

#[test]
fn invariant_04_linger_does_not_count_while_the_command_runs() {
    let host = Host::new(1);
    let _job = host.run("--linger").arg(LIMIT).start();
    host.assert_stays_reserved();
}

#[test]
fn invariant_04_an_idle_limit_counts_the_same_way() {
    let host = Host::new(1);
    let mut shell = host.shell();
    let child = shell.background();
    host.put_on_gpu(0, child);
    shell.hold(&format!("--touch --ignore-busy --idle-limit {LIMIT}"));
    host.assert_stays_reserved();

    host.clear_gpus();
    host.run("true").ok();
    assert_eq!(shell.ask("echo alive"), "alive");
}

#[test]
fn a_gpu_is_not_called_idle_on_a_guess() {
    let host = Host::new(1);
    let mut job = host.run("--linger").arg(LIMIT).start();
    job.background();
    // As in a container: memory in use, and no process listed.
    host.change(|machine| machine.cards[0].unowned_mib = 9000);
    job.finish();
    host.assert_stays_reserved();
}

#[test]
fn a_time_limit_ends_the_command_and_its_descendants_and_nobody_else() {
    let host = Host::new(1);
    let bystander = host.shell();
    let begun = Instant::now();
    let mut job = host.run("--time-limit 1 sh -c").arg("(setsid sleep 600 &); sleep 600 & wait").spawn();
    job.dies_of(SIGTERM);
    assert!(begun.elapsed() >= Duration::from_secs(1));

    eventually("only the bystander is left", || host.processes() == [bystander.pid]);
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_time_limit_counts_from_the_grant() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut job = host.enqueue(host.run("--time-limit 1h"));
    let freed = jiff::Timestamp::now();
    holder.finish();
    job.starts();
    let left = time(&host.reservation(job.pid)["until"]).duration_since(freed).as_secs();
    assert!((3600..3700).contains(&left), "{left}");
}

#[test]
fn a_time_limit_works_without_a_gpu() {
    Host::new(1).run("--gpus 0 --time-limit 100ms sleep 600").spawn().dies_of(SIGTERM);
}

#[test]
#[ignore = "needs over 30 seconds"]
fn a_command_that_ignores_its_time_limit_is_killed_after_the_grace() {
    let host = Host::new(1);
    let begun = Instant::now();
    let mut job = host.sh("trap '' TERM; exec gpulock run --time-limit 100ms sleep 600").spawn();
    eventually("it has the GPU", || host.states() == "reserved");
    host.assert_stays_reserved();
    job.dies_of(SIGKILL);
    assert!(begun.elapsed() >= Duration::from_secs(30));
    host.run("true").ok();
}

#[test]
fn a_time_limit_ends_a_hold_and_spares_its_process() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold(&format!("--time-limit {LIMIT}"));
    host.run("true").ok();
    assert_eq!(shell.ask("echo alive"), "alive");
}

#[test]
fn release_ends_a_lingering_reservation_and_spares_its_processes() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let (id, background) = (job.id(), job.background());
    job.finish();
    host.gpulock("release").arg(id).ok();
    assert!(!host.is_locked(0) && is_alive(background));
}

#[test]
fn release_refuses_a_running_command() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    assert_mentions(&host.gpulock("release").arg(job.id()).fails(125), &["--force"]);
    assert_eq!(host.states(), "reserved");
    job.finish();
}

#[test]
fn a_forced_release_ends_everything_even_if_stopped_and_returns_once_the_gpus_are_free() {
    let host = Host::new(2);
    let mut job = host.run("--gpus 2").start();
    let mut inner = host.run("").within(&mut job).start();
    let (id, background) = (job.id(), job.background());
    stop(background);

    host.gpulock("release --force").arg(id).ok();
    assert!(!host.is_locked(0) && !host.is_locked(1) && !is_alive(background));
    job.dies_of(SIGTERM);
    inner.dies_of(SIGTERM);
}

#[test]
fn a_forced_release_lets_the_command_tidy_up_on_its_gpu() {
    let host = Host::new(1);
    let script = "trap 'echo tidying >&2; read line; exit 3' TERM; echo ready >&2; sleep 600 & wait; wait";
    let mut job = host.run("sh -c").arg(script).spawn();
    job.says("ready");
    let mut release = host.gpulock("release --force").arg(host.reservation(job.pid)["id"].as_str().unwrap()).spawn();
    job.says("tidying");
    host.run("").must_wait();

    job.close_input();
    job.exits(3);
    release.exits(0);
    assert!(!host.is_locked(0));
}

#[test]
fn invariant_04_a_worker_with_a_clean_environment_is_use_by_its_lingering_launcher() {
    let host = Host::new(1);
    let mut job = host.run("--linger").arg(LIMIT).start();
    // The worker has neither the id nor the descriptors; only its parent does.
    let worker = host.call("env -i").without_descriptors();
    let worker: Vec<_> = worker.command.get_args().map(|word| word.to_str().unwrap()).collect();
    job.ask(&format!("mkfifo pid; (env {} sh -c 'echo $$ >pid; exec sleep 600'; :) &", worker.join(" ")));
    host.put_on_gpu(0, job.ask("cat pid").parse().unwrap());
    job.finish();
    host.assert_stays_reserved();
}

#[test]
#[ignore = "needs over 30 seconds"]
fn a_forced_end_follows_a_child_that_it_has_orphaned() {
    let host = Host::new(1);
    let mut job = host.run("").without_descriptors().start();
    job.ask("mkfifo pid; env -i sh -c 'trap \"\" TERM; echo $$ >pid; exec sleep 600' &");
    let child = job.ask("cat pid").parse().unwrap();
    host.gpulock("release --force").arg(job.id()).ok();
    assert!(!is_alive(child));
}

#[test]
fn a_nested_command_is_told_to_end_only_once() {
    for change in ["true", "rm locks/v1/labels/$GPULOCK_ID.held"] {
        let host = Host::new(1);
        let mut parent = host.run("").start();
        let tidy = "sleep 600 & echo >ready; wait; sleep 0.3 & wait";
        host.write("inner", format!("trap 'echo TERM >>told' TERM; {change}; {tidy}"));
        parent.ask("mkfifo ready; gpulock run sh inner & cat ready");
        host.gpulock("release --force").arg(parent.id()).ok();
        assert_eq!(host.read("told"), "TERM\n", "{change}");
    }
}

#[test]
fn a_job_that_is_being_ended_keeps_its_share_when_its_keeper_is_killed() {
    let host = Host::new(1);
    let _neighbour = host.run("--share 0.25").start();
    let mut job = host.run("--share 0.75 sh -c").arg("trap '' TERM; exec \"$@\"").arg("sh").start();
    let (id, keeper) = (job.id(), host.keeper(job.pid));
    let _release = host.gpulock("release --force").arg(&id).spawn();
    eventually("it closes", || !host.records().contains(&format!("{id}.job")));
    kill(keeper);
    host.run("--share 0.75").must_wait();
}

#[test]
fn a_blanket_chmod_of_the_folder_gives_no_order() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let background = job.background();
    host.call("chmod -R a+rwx locks").ok();
    job.finish();
    eventually("its label is put back", || host.status()["reservations"][0]["kept_by"][0]["pid"] == background);
    host.assert_stays_reserved();
}

#[test]
fn invariant_03_the_gpu_is_free_straight_after_a_time_limit() {
    let host = Host::new(1);
    host.sh(
        "for _ in 1 2 3 4 5; do gpulock run --time-limit 50ms sleep 600; gpulock run --nonblock true || exit; done",
    )
    .ok();
}

#[test]
fn a_forced_end_reaches_more_processes_than_there_are_descriptors() {
    let host = Host::new(1);
    let mut job = host.sh("ulimit -n 40; exec gpulock run \"$@\"").arg("sh").start();
    job.ask("for _ in $(seq 80); do sleep 600 & done");
    host.gpulock("release --force").arg(job.id()).ok();
    host.falls_quiet();
}
