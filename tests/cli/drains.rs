//! `drain`: emptying GPUs for maintenance, and what the queue does meanwhile.

use crate::support::*;

#[test]
#[ignore = "needs root"]
fn a_drain_ends_only_preemptible_jobs_and_the_queue_keeps_its_order() {
    let host = Host::for_many_users(2);
    let mut steady = host.run("").user(ALICE).start();
    let filler = host.accept(host.submit("--preemptible").user(BOB));
    eventually("it runs", || host.states() == "reserved reserved");
    assert_mentions(&host.gpulock("drain").user(ALICE).fails(125), &["only root"]);
    let mut drain = host.gpulock("drain --wait --note").arg("new driver").spawn();
    drain.says("It does not end job");
    eventually("it gives way", || host.states() == "reserved unavailable");
    assert_mentions(&host.read(&format!("gpulock-{}.log", filler.id)), &["preempted for a drain"]);

    let mut waiters = ["-g 2", "-g 2"].map(|request| host.enqueue(host.run(request).user(ALICE)));
    assert_eq!(host.run("").user(ALICE).within(&mut steady).gets(), "0");
    assert_eq!(drain.stdout().lines().count(), 1);
    assert!(is_alive(drain.pid));
    steady.finish();
    drain.exits(0);
    let status = host.status();
    assert_eq!(column(&status["gpus"], "reason"), json!(vec!["drained (new driver)"; 2]));
    assert_eq!(status["queue"][0]["reason"], "GPUs 0,1 are drained (new driver)");
    assert_eq!((&status["bookings"][0]["user"], &status["bookings"][0]["until"]), (&Value::Null, &Value::Null));
    assert_eq!(host.run("--devices 1").gets(), "1");
    host.run("").must_wait();
    assert!(!host.run("--devices 0 --preemptible").user(BOB).must_wait().contains("would start"));

    let id = drain.stdout();
    host.gpulock("cancel").arg(&id).user(ALICE).fails(125);
    host.gpulock("cancel").arg(&id).ok();
    waiters[0].starts();
    assert_eq!(host.queue()[0], waiters[1].pid);
}

#[test]
#[ignore = "needs root"]
fn a_request_that_a_drain_blocks_holds_back_no_other_gpu_and_keeps_its_place() {
    let host = Host::for_many_users(2);
    let id = host.drain("--devices 0 --for 1h");
    let mut large = host.enqueue(host.run("--gpus 2").user(BOB));
    let mut small = host.run("").user(BOB).start();
    let later = host.enqueue(host.run("").user(BOB));
    assert_mentions(&host.gpulock("status").ok(), &["2 GPUs", "GPU 0 is drained for another 59m"]);
    host.gpulock("cancel").arg(id).ok();
    eventually("the GPU is kept", || host.status()["gpus"][0]["reason"].as_str().is_some_and(|it| it.contains("kept")));
    small.finish();
    large.starts();
    assert!(!later.has_started());
}

#[test]
#[ignore = "needs root"]
fn a_cancel_wakes_the_queue_with_no_timeout() {
    let host = Host::for_many_users(2);
    let id = host.drain("");
    let mut waiters = [ALICE, BOB].map(|user| host.enqueue(host.run("").user(user).on_kernel("NO_TIMEOUTS")));
    host.gpulock("cancel").arg(id).ok();
    waiters[0].starts();
}

#[test]
#[ignore = "needs root"]
fn a_step_of_the_clock_leaves_nobody_asleep() {
    let host = Host::for_many_users(2);
    let stepping = |call: Call| call.user(ALICE).on_kernel("CLOCK_STEPS");
    host.drain("--devices 0 --for 1h");
    host.drain("--devices 1 --from 2h --for 7d");
    let mut filler = stepping(host.run("--preemptible")).start();
    let mut waiter = host.enqueue(stepping(host.run("")));
    waiter.says("waiting");
    host.write("stepped", "");
    assert_eq!(waiter.gpus(), "0");
    filler.dies_of(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn before_a_drain_jobs_must_end_in_time_and_cannot_be_extended_into_it() {
    let host = Host::for_many_users(3);
    let mut overlong = host.run("--time-limit 3h").user(BOB).start();
    let booking = host.book("--devices 2 --from 1h --for 2h").user(ALICE).ok();
    let said = host.gpulock("drain --from 2h").exits(0).stderr();
    assert_mentions(&said, &["every GPU from", &overlong.id(), &format!("overrides booking {booking}")]);
    assert_mentions(
        &host.gpulock("status").ok(),
        &["! overridden by drain", &format!("may still be on its GPUs then: 61002 (pid {})", overlong.pid)],
    );
    assert_mentions(&host.run("").user(ALICE).must_wait(), &["to be drained in 1h59m", "--time-limit 1h59m"]);
    assert_mentions(&host.book("-d 1 --from 3h --for 1h").user(ALICE).fails(75), &["drained from"]);
    assert_mentions(&host.gpulock("extend").args([&overlong.id(), "1m"]).user(BOB).fails(125), &["to be drained"]);
    let mut filler = host.run("--preemptible --time-limit 1h").user(BOB).start();
    host.gpulock("extend").args([&filler.id(), "5h"]).user(BOB).ok();
}

#[test]
#[ignore = "needs root"]
fn wait_counts_outside_use_and_plain_locks_and_fails_if_the_drain_goes() {
    let host = Host::for_many_users(3);
    let (_spared, mut flock) = (host.run("--devices 2").start(), host.flock("", 1));
    host.put_on_gpu(0, std::process::id() as i32);
    let mut drain = host.gpulock("drain --devices 0,1 --wait").spawn();
    drain.says("GPU 1 is locked by");
    flock.finish();
    drain.says("GPU 0 is busy");
    host.clear_gpus();
    drain.exits(0);

    assert_mentions(&host.gpulock("drain --for 0.2 --wait").exits(75).stderr(), &["has ended before"]);
    let mut drain = host.gpulock("drain --from 1h --wait").spawn();
    let id = drain.until("printed its id", |drain| drain.stdout().lines().next().map(String::from));
    host.gpulock("cancel").arg(id).ok();
    drain.exits(75);
}

#[test]
#[ignore = "needs root"]
fn a_whole_host_can_be_drained_with_no_driver_and_its_new_gpus_are_drained_too() {
    let host = Host::for_many_users(1);
    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_mentions(&host.gpulock("drain --devices 0").fails(125), &["only a drain of every GPU"]);
    assert_mentions(&host.gpulock("drain --wait").exits(0).stderr(), &["outside use cannot be seen"]);
    host.change(|machine| (machine.error, machine.cards) = (0, vec![Card::default(); 2]));
    assert_eq!(host.states(), "unavailable unavailable");
    assert_eq!(host.bookings()[0]["gpus"], json!([host.uuid(0), host.uuid(1)]));
    host.run("").user(ALICE).must_wait();
}

#[test]
#[ignore = "needs root"]
fn the_drain_of_another_host_that_shares_the_folder_is_not_ours() {
    let host = Host::for_many_users(1);
    host.write_booking(0, 1, |it| {
        (it["drain"], it["whole_host"], it["from"]) = (json!(true), json!(true), in_minutes(-1));
        it["gpus"] = json!(["GPU-elsewhere"]);
    });
    assert_eq!((host.run("").user(ALICE).gets(), host.bookings()), ("0".into(), json!([])));
}

#[test]
#[ignore = "needs root"]
fn waiters_leave_the_driver_closed_during_a_drain_and_root_can_test_it() {
    let host = Host::for_many_users(1);
    host.drain("");
    let mut waiter = host.enqueue(host.run("").user(ALICE));
    waiter.says("drained");
    eventually("the driver is closed", || host.processes_named("gpulock-driver").is_empty());
    assert_mentions(&host.gpulock("doctor --test").ok(), &["0 bookings and 1 drain", "passed on 1 of 1"]);
    assert_mentions(&host.gpulock("doctor --test").user(BOB).exits(75).stdout(), &["it is drained"]);
    assert!(!waiter.has_started());
}
