//! Waiting: invariants 7, 8 and 9, and what a waiter says.

use crate::support::*;

/// Each must start while all after it still wait.
#[track_caller]
fn assert_served_in_order(host: &Host, mut jobs: Vec<Job>) {
    while !jobs.is_empty() {
        let mut next = jobs.remove(0);
        next.starts();
        assert_eq!(host.queue(), jobs.iter().map(|job| job.pid).collect::<Vec<_>>());
        next.finish();
    }
}

#[test]
fn invariant_07_waiters_are_served_by_priority_then_arrival() {
    let host = Host::new(1);
    let holder = host.run("").start();
    let [a, b, c, d, e] = [0, -1, 5, 0, 5].map(|priority| host.enqueue(host.run(&format!("--priority {priority}"))));
    assert_served_in_order(&host, vec![holder, c, e, a, d, b]);
}

#[test]
fn invariant_07_unlike_requests_keep_their_order() {
    let host = Host::new(2);
    let holder = host.run("--gpus 2").start();
    let requests = ["--devices 0", "--gpus 2 --share 0.5", "--devices 0 --ignore-busy", "--gpus 2", "--devices 1"];
    let waiters = requests.map(|request| host.enqueue(host.run(request)));
    assert_served_in_order(&host, [holder].into_iter().chain(waiters).collect());
}

#[test]
fn invariant_07_a_large_request_is_not_starved() {
    let host = Host::new(2);
    let holder = host.run("").start();
    let large = host.enqueue(host.run("--gpus 2"));

    let spare = &host.status()["gpus"][1];
    assert_eq!(spare["state"], "free");
    assert_mentions(spare["reason"].as_str().unwrap(), &["kept", &large.pid.to_string()]);
    host.run("").must_wait();
    assert_eq!(host.run("--priority 1").gets(), "1");
    let small = host.enqueue(host.run(""));
    assert_served_in_order(&host, vec![holder, large, small]);
}

#[test]
fn invariant_07_a_waiter_blocks_only_the_gpus_that_it_wants() {
    let host = Host::new(3);
    let _holder = host.run("--devices 0").start();
    let _waiter = host.enqueue(host.run("--devices 0,1"));
    assert_eq!(host.run("").gets(), "2");
}

#[test]
fn invariant_07_one_that_waits_on_outside_use_holds_nobody_up() {
    let host = Host::new(2);
    host.change(|machine| machine.cards[0].unowned_mib = 9000);
    let mut large = host.enqueue(host.run("--gpus 2"));
    assert_eq!(host.run("").gets(), "1");
    assert_eq!(host.run("--devices 0 --ignore-busy").gets(), "0");
    host.change(|machine| machine.cards[0].unowned_mib = 0);
    large.starts();
}

#[test]
fn invariant_07_order_is_kept_when_outside_use_ends() {
    let host = Host::new(2);
    host.change(|machine| machine.cards[0].unowned_mib = 9000);
    let waiters = ["--devices 0", "--gpus 2", "--devices 0"].map(|request| host.enqueue(host.run(request)));
    host.change(|machine| machine.cards[0].unowned_mib = 0);
    // The newcomer sees the GPU clear, most likely before the waiters do.
    host.run("--devices 0").must_wait();
    assert_served_in_order(&host, waiters.into());
}

#[test]
fn invariant_07_a_waiter_with_stricter_settings_holds_nobody_up() {
    let host = Host::new(1);
    host.change(|machine| machine.cards[0].unowned_mib = 1000);
    let strict = host.write("strict.toml", host.read("config.toml") + "busy_memory = '500M'");
    let mut waiter = host.enqueue(host.run("").env("GPULOCK_CONFIG", strict));

    host.run("true").ok();
    assert_eq!(host.queue(), [waiter.pid]);
    host.change(|machine| machine.cards[0].unowned_mib = 0);
    waiter.starts();
}

#[test]
fn invariant_08_killed_waiters_are_passed_over() {
    let host = Host::new(1);
    let holder = host.run("").start();
    let [mut head, second, mut third, last] = [(); 4].map(|()| host.enqueue(host.run("")));
    head.end_with(SIGKILL);
    third.end_with(SIGKILL);
    assert_served_in_order(&host, vec![holder, second, last]);
    host.falls_quiet();
    assert_eq!(host.records(), [""; 0]);
}

#[test]
fn invariant_08_a_stopped_waiter_is_passed_over_and_keeps_its_place() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let [stopped, mut second, third] = [(); 3].map(|()| host.enqueue(host.run("")));
    stop(stopped.pid);
    holder.finish();
    second.starts();

    signal(stopped.pid, SIGCONT);
    eventually("it is awake again", || host.status()["queue"][0]["stopped"] == false);
    assert_served_in_order(&host, vec![second, stopped, third]);
}

#[test]
fn invariant_08_a_stopped_large_waiter_keeps_no_gpu_idle() {
    let host = Host::new(2);
    let _holder = host.run("").start();
    let large = host.enqueue(host.run("--gpus 2"));
    let mut small = host.enqueue(host.run(""));
    stop(large.pid);
    assert_eq!(small.gpus(), "1");
    assert_eq!(host.queue(), [large.pid]);
}

#[test]
fn invariant_08_one_stopped_with_a_lock_in_hand_is_a_holder_and_stalls_nobody_else() {
    let host = Host::new(2);
    // The touch comes between taking the lock and starting the command.
    host.change(|machine| machine.hang = Some("touch"));
    let job = host.run("--touch").submit();
    eventually("it has the lock", || !host.reservation(job.pid).is_null());
    stop(job.pid);
    assert_eq!(host.states(), "reserved free");
    assert_eq!(host.run("").gets(), "1");
}

#[test]
fn invariant_09_waiting_on_a_reservation_leaves_the_driver_alone() {
    let host = Host::new(1);
    // A share is not measured, so all calls are the waiters'.
    let _holder = host.run("--share 1").start();
    let mut waiters: Vec<_> = (0..6).map(|_| host.enqueue(host.run(""))).collect();
    waiters.iter_mut().for_each(|waiter| waiter.says("waiting"));

    // Heartbeats are the clock: a whole one must pass, for every waiter, without a call.
    let beats = || {
        let tickets = std::fs::read_dir(host.path("locks/v1/queue")).unwrap();
        tickets.map(|ticket| ticket.unwrap().metadata().unwrap().modified().unwrap()).collect::<Vec<_>>()
    };
    let next_beat = || {
        let before = beats();
        eventually("every waiter beats", || beats().iter().zip(&before).all(|(now, before)| now > before));
    };
    next_beat();
    let calls = host.driver_calls();
    next_beat();
    assert_eq!(host.driver_calls(), calls);
}

#[test]
fn invariant_09_a_hand_off_costs_the_same_however_long_the_queue() {
    let calls_for_a_hand_off = |depth| {
        let host = Host::new(1);
        let mut holder = host.run("--share 1").start();
        let mut waiters = Vec::new();
        for _ in 0..depth {
            waiters.push(host.run("").submit());
            waiters.last_mut().unwrap().says("waiting");
        }
        let before = host.driver_calls();
        holder.finish();
        waiters[0].starts();
        host.driver_calls() - before
    };
    // The next in line starts its driver too, at a moment that may fall inside the count.
    let one_start = {
        let host = Host::new(1);
        host.run("true").ok();
        host.driver_calls()
    };
    let (short, long) = (calls_for_a_hand_off(2), calls_for_a_hand_off(25));
    assert!(long <= short + 2 * one_start, "{short} driver calls with 2 waiters, {long} with 25");
}

#[test]
fn invariant_09_a_hand_off_needs_no_timer() {
    let host = Host::new(2);
    // They cannot beat either, so the test does it for them.
    let beat = "while :; do touch -c -a -d @$(cut -d ' ' -f 1 /proc/uptime) locks/v1/queue/*; sleep 0.2; done";
    let _beating = host.sh(beat).spawn();
    let mut holders = [(); 2].map(|()| host.run("").start());
    let run = |request| host.enqueue(host.run(request).on_kernel("NO_TIMEOUTS"));
    let [mut planner, mut rung, mut successor] = ["--devices 0", "--devices 1", "--gpus 2"].map(run);
    holders[1].finish();
    rung.starts();
    holders[0].finish();
    planner.finish();
    rung.finish();
    successor.starts();
}

#[test]
fn invariant_08_a_waiter_is_passed_over_after_4_seconds_without_a_heartbeat() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let stopped = host.enqueue(host.run(""));
    stop(stopped.pid);
    holder.finish();
    let last_beat = |ago: i64| {
        let uptime = nix::time::ClockId::CLOCK_MONOTONIC.now().unwrap().tv_sec();
        host.sh(&format!("touch -a -d @{} locks/v1/queue/*", uptime - ago)).ok()
    };
    // Within 4 s either way counts as fresh, which gives a slow machine the most time.
    last_beat(-3);
    host.run("").must_wait();
    last_beat(4);
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_cancelled_waiter_dies_of_its_signal_and_leaves_no_ticket() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let before = host.records();
    let mut waiter = host.enqueue(host.run(""));
    waiter.end_with(SIGTERM);
    assert!(!waiter.has_started());
    assert_eq!(host.records(), before);
}

#[test]
fn a_waiter_under_nohup_outlives_a_hangup() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut waiter = host.enqueue(host.call("nohup gpulock run"));
    signal(waiter.pid, SIGHUP);
    holder.finish();
    waiter.starts();
}

#[test]
fn a_waiter_deep_in_the_queue_times_out() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let first = host.enqueue(host.run(""));
    assert_mentions(&host.run("--timeout 200ms true").fails(75), &["1 ahead"]);
    assert_eq!(host.queue(), [first.pid]);
}

#[test]
fn a_waiter_whose_ticket_is_deleted_takes_its_old_place_again() {
    let host = Host::new(1);
    let holder = host.run("").start();
    let first = host.enqueue(host.run(""));
    let ticket = names_in(host.path("locks/v1/queue")).remove(0);
    let second = host.enqueue(host.run(""));
    std::fs::remove_file(host.path("locks/v1/queue").join(ticket)).unwrap();
    eventually("it is back", || host.queue() == [first.pid, second.pid]);
    assert_served_in_order(&host, vec![holder, first, second]);
}

#[test]
fn a_waiter_says_once_who_is_in_its_way_unless_quiet() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut waiter = host.enqueue(host.run(""));
    waiter.says("waiting for GPU 0");
    let mut quiet = host.enqueue(host.run("--quiet"));
    holder.finish();
    waiter.finish();
    quiet.finish();

    assert_mentions(&waiter.stderr(), &[&format!("(sh, pid {})", holder.pid)]);
    assert_eq!(waiter.stderr().lines().count(), 1);
    assert!(!waiter.stderr().contains(['\r', '\x1b']));
    assert_eq!(quiet.stderr(), "");
}

#[test]
fn on_a_terminal_a_live_line_follows_the_queue_and_is_erased() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let mut first = host.enqueue(host.run(""));
    let mut terminal = Terminal::new();
    let mut waiter = terminal.call(&host, "gpulock run echo served").spawn();
    terminal.shows("\rgpulock: place 2 in the queue, waited");

    holder.finish();
    assert!(!terminal.shows("\rgpulock: place 1 in the queue").contains('\n'), "it must redraw in place");
    first.finish();
    assert!(terminal.shows("served").ends_with("\r\x1b[Kserved"));
    waiter.exits(0);
}

#[test]
fn invariant_07_a_waiter_on_plain_flock_holds_nobody_up() {
    let host = Host::new(2);
    let mut outsider = host.flock("", 0);
    let mut large = host.enqueue(host.run("--gpus 2"));
    assert_eq!(host.run("printenv GPU_ASSIGNED_ID").ok(), "1");
    outsider.finish();
    large.starts();
}

#[test]
fn invariant_07_a_waiter_notices_plain_flock_on_a_gpu_that_is_kept_for_it() {
    let host = Host::new(3);
    let (_holder, _outsider) = (host.run("").start(), host.flock("", 2));
    let _large = host.enqueue(host.run("--gpus all"));
    assert_eq!(host.run("printenv GPU_ASSIGNED_ID").ok(), "1");
}
