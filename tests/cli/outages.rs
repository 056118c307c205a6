//! A waiter keeps its id and its place, whatever happens around it, and stalls nobody.

use crate::support::*;

fn ids(host: &Host) -> Value {
    column(&host.status()["queue"], "id")
}

#[track_caller]
fn assert_served_with_their_ids(waiters: &mut [Job], ids: &Value) {
    for (job, id) in waiters.iter_mut().zip(ids.as_array().unwrap()) {
        assert_eq!(job.id(), *id);
        job.finish();
    }
}

#[test]
fn invariant_07_waiters_outlast_a_driver_that_fails_for_a_while() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut waiters = [(); 4].map(|()| host.enqueue(host.run("")));
    let ids = ids(&host);
    host.change(|machine| machine.error = UNKNOWN_ERROR);
    host.processes_named("gpulock-driver").into_iter().for_each(|pid| _ = try_signal(pid, SIGKILL));
    holder.finish();
    eventually("the first is in trouble", || host.status()["queue"][0]["reason"].to_string().contains("driver"));
    // Longer than a stopped waiter is waited for: it tries a few times a second.
    let calls = host.driver_calls();
    eventually("it tries a dozen times more", || host.driver_calls() > calls + 12);
    host.change(|machine| machine.error = 0);
    host.run("").must_wait();
    assert_served_with_their_ids(&mut waiters, &ids);
}

#[test]
fn a_waiter_gives_up_on_a_driver_that_fails_for_longer_than_its_limit() {
    let host = Host::new(1);
    host.configure("driver_timeout = '2s'");
    let mut holder = host.run("").start();
    let [mut first, mut second] = [(); 2].map(|()| host.enqueue(host.run("")));
    holder.finish();
    first.starts();
    host.change(|machine| machine.error = UNKNOWN_ERROR);
    host.processes_named("gpulock-driver").into_iter().for_each(|pid| _ = try_signal(pid, SIGKILL));
    first.finish();
    second.exits(125);
}

#[test]
fn invariant_08_a_waiter_whose_own_driver_hangs_is_passed() {
    let (host, other) = (Host::new(1), Host::new(1));
    host.configure("driver_timeout = '1h'");
    let mut holder = host.run("").start();
    let mut stuck = host.enqueue(host.run("").env("LD_LIBRARY_PATH", other.path("lib")));
    let mut next = host.enqueue(host.run(""));
    other.change(|machine| machine.hang = Some("query"));
    holder.finish();
    next.finish();
    assert_mentions(host.status()["queue"][0]["reason"].as_str().unwrap(), &["driver does not answer"]);
    other.change(|machine| machine.hang = None);
    stuck.starts();
}

#[test]
fn invariant_07_a_step_of_the_clock_changes_no_order_and_opens_no_gap() {
    let host = Host::new(2);
    let _holder = host.run("--time-limit 1h").start();
    let _large = host.enqueue(host.run("--gpus 2"));
    for step in ["CLOCK_AHEAD", "CLOCK_BEHIND"] {
        host.run("--time-limit 2h").on_kernel(step).must_wait();
        assert_eq!(host.run("--time-limit 30m").on_kernel(step).gets(), "1");
    }
}

#[test]
fn invariant_07_waiters_outlast_a_cleaner_and_a_damaged_label() {
    let damages = [
        "find locks -depth ! -type p ! -name '*.lock' -exec sh -c 'rm -d $0 || true' {} ';'",
        "rm -r locks/v1",
        "for label in locks/v1/labels/*; do echo junk >$label; done",
    ];
    for damage in damages {
        let host = Host::new(1);
        host.put_on_gpu(0, i32::MAX);
        let mut waiters = [(); 3].map(|()| host.enqueue(host.run("")));
        let before = ids(&host);
        host.sh(damage).spawn().wait();
        eventually("the queue is as it was", || ids(&host) == before);
        host.clear_gpus();
        assert_served_with_their_ids(&mut waiters, &before);
    }
}

#[test]
fn invariant_07_nobody_takes_the_turn_of_a_waiter_whose_label_is_lost() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut waiters = [(); 3].map(|()| host.enqueue(host.run("")));
    let ids = ids(&host);
    host.sh("rm locks/v1/labels/*.wait").ok();
    holder.finish();
    host.run("").must_wait();
    assert_served_with_their_ids(&mut waiters, &ids);
}

#[test]
fn waiters_follow_changes_to_exclude() {
    let host = Host::new(2);
    let [_first, mut second] = [(); 2].map(|()| host.run("").start());
    let ahead = host.enqueue(host.run("--devices 0"));
    let mut waiter = host.enqueue(host.run(""));
    let id = ids(&host)[1].clone();
    host.configure("exclude = [1]");
    second.finish();
    eventually("it wants only GPU 0", || host.status()["queue"][1]["gpus"] == json!([host.uuid(0)]));
    assert_eq!(host.queue(), [ahead.pid, waiter.pid]);
    host.configure("");
    assert_eq!([json!(waiter.gpus()), json!(waiter.id())], [json!("1"), id]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn one_users_dead_waiters_do_not_fill_the_folder_for_another() {
    let host = Host::for_many_users(1);
    let mount = "mkdir locks; mount -t tmpfs -o size=64k,mode=1777 none locks && exec \"$@\"";
    let mut shell = host.call("unshare --mount sh -c").arg(mount).arg("sh").start();
    let inside = |user| host.call(&format!("nsenter -t {} -m -w -S {user} -G {user} gpulock run", shell.pid));
    let _holder = inside(0).start();
    let fill = |user| {
        let mut waiters: Vec<_> = (0..12).map(|_| inside(user).submit()).collect();
        waiters.iter_mut().for_each(|waiter| waiter.says("waiting"));
        waiters
    };
    fill(ALICE).iter_mut().for_each(|waiter| waiter.end_with(SIGKILL));
    let _bobs = fill(BOB);
    assert_eq!(shell.ask(&format!("find locks -type f -user {ALICE} -size +0")), "");
}

#[test]
fn invariant_09_of_many_unlike_waiters_few_keep_the_driver_open() {
    let host = Host::new(4);
    host.put_on_gpu(0, i32::MAX);
    // A share is not measured, and so has no helper of its own.
    let _holder = host.run("--devices 1,2 --share 1").start();
    let _large = host.enqueue(host.run("--devices 1-3"));
    let _others: Vec<_> = (1..=20).map(|hours| host.enqueue(host.run(&format!("--time-limit {hours}h")))).collect();
    // One for the kept GPU, and one for the busy one.
    eventually("the others let the driver go", || host.processes_named("gpulock-driver").len() <= 2);
}

#[test]
fn gpus_that_are_freed_together_are_taken_side_by_side() {
    let host = Host::new(4);
    let mut holder = host.run("--gpus all --share 1").start();
    let mut waiters = [(); 4].map(|()| host.enqueue(host.run("")));
    eventually("only the planner has the driver open", || host.processes_named("gpulock-driver").len() == 1);
    host.change(|machine| machine.hang = Some("query"));
    holder.finish();
    eventually("all four ask the driver", || host.processes_named("gpulock-driver").len() == 4);
    host.change(|machine| machine.hang = None);
    waiters.iter_mut().for_each(Job::starts);
}

#[test]
fn a_driver_that_is_always_slow_still_serves_its_waiter() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut waiter = host.enqueue(host.run(""));
    host.change(|machine| machine.quirks = vec!["slow_lists"]);
    holder.finish();
    waiter.starts();
}

#[test]
fn a_holders_lost_label_comes_back() {
    let host = Host::new(1);
    let job = host.run("--time-limit 1h").start();
    host.sh("rm locks/v1/labels/*").ok();
    eventually("its limit is known again", || host.reservation(job.pid)["until"].is_string());
}
