//! `--reclaim-after`: an idle job gives way, but only to someone, and never in doubt.

use crate::support::*;

/// Proves that a job is not reclaimed, by waiting for its GPU for ten times its limit and through several readings.
#[track_caller]
fn assert_is_kept(host: &Host, job: &mut Job) {
    let waiter = host.enqueue(host.run("--ignore-busy"));
    host.await_readings(&job.id(), 5);
    job.ask("true");
    assert!(!waiter.has_started());
}

#[test]
fn an_idle_job_is_warned_and_ends_only_for_a_waiter() {
    let host = Host::new(2);
    let mut job = host.idle_job("");
    let id = job.id();
    host.put_on_gpu(0, job.pid);
    job.says("is idle");
    assert_mentions(&host.gpulock("status").ok(), &["gives way"]);
    assert_eq!(host.run("").gets(), "1");
    host.run("--gpus 2").must_wait();
    host.run("--devices 0 --preemptible --timeout 0.7 true").fails(75);
    assert_eq!(job.stderr().matches("is idle").count(), 1);
    job.ask("true");

    let mut waiter = host.run("--devices 0").submit();
    job.dies_of(SIGTERM);
    host.clear_gpus();
    waiter.starts();
    assert_mentions(&job.stderr(), &["it was idle, and a job of"]);
    assert_eq!(host.ended(&id)["outcome"], "reclaimed");
    assert_mentions(&host.gpulock("history").ok(), &["(reclaimed)"]);
}

#[test]
fn a_waiter_that_came_first_is_served_once_the_limit_has_passed() {
    for quirk in ["zero_samples", "empty_samples", "no_encoder"] {
        let host = Host::new(1);
        host.change(|machine| machine.quirks.push(quirk));
        let mut job = host.run("--reclaim-after 1.5").start();
        let id = job.id();
        host.run("true").ok();
        job.dies_of(SIGTERM);
        let entry = host.ended(&id);
        assert!(time(&entry["ended"]).duration_since(time(&entry["started"])).as_secs_f64() >= 1.5, "{entry}");
    }
}

#[test]
fn any_work_keeps_a_job_up_to_the_last_moment() {
    let idle = Work::default();
    for work in [Work { kernels: Some(1), ..idle }, Work { encoder: 1, ..idle }, Work { decoder: 1, ..idle }] {
        let host = Host::new(1);
        let mut job = host.idle_job("");
        host.set_work(0, work);
        assert_is_kept(&host, &mut job);
    }
}

#[test]
fn a_burst_between_two_readings_starts_the_count_again() {
    let host = Host::new(1);
    let mut job = host.idle_job("");
    let burst_at = jiff::Timestamp::now();
    host.set_work(0, Work { burst_at: Some(burst_at), ..Work::default() });
    let id = job.id();
    let idle_since = || Some(host.last_reading(&id)["idle_since"][0].take()).filter(Value::is_string);
    eventually("it is idle anew", || idle_since().is_some_and(|since| time(&since) > burst_at));
    assert!(host.reservation(job.pid)["use"][0]["utilization"].as_f64() > Some(0.0));
}

#[test]
fn a_failed_reading_or_a_driver_with_no_samples_counts_as_work() {
    let doubts: [fn(&mut Machine); 2] =
        [|machine| machine.cards[0].work.error = UNKNOWN_ERROR, |machine| machine.quirks.push("no_samples")];
    for doubt in doubts {
        let host = Host::new(1);
        let mut job = host.idle_job("");
        host.change(doubt);
        assert_is_kept(&host, &mut job);
    }
}

#[test]
fn a_driver_that_has_no_samples_of_work_that_it_has_shown_is_not_trusted() {
    let host = Host::new(1);
    host.change(|machine| machine.quirks.push("lost_samples"));
    host.set_kernels(0, 90);
    let mut job = host.run("--reclaim-after 0.1").start();
    host.await_readings(&job.id(), 1);
    host.set_kernels(0, 0);
    assert_is_kept(&host, &mut job);
}

#[test]
fn a_job_is_kept_while_its_run_on_a_further_gpu_lasts() {
    let host = Host::new(2);
    let mut job = host.idle_job("");
    job.ask("env -u CUDA_VISIBLE_DEVICES gpulock run sleep 600 & further=$!");
    host.comes_to_reservations(2);
    assert_is_kept(&host, &mut job);
    job.ask("kill $further");
    host.run("--devices 0 true").ok();
}

#[test]
fn a_job_is_not_ended_for_its_own_request_even_if_that_has_lost_its_variables() {
    let host = Host::new(1);
    let mut job = host.idle_job("");
    for unset in ["", "-u GPULOCK_ID -u GPULOCK_PARENTS"] {
        job.expect(75, &format!("env -u CUDA_VISIBLE_DEVICES {unset} gpulock run --timeout 1.2 true"));
    }
    host.run("true").ok();
}

#[test]
fn of_two_that_must_both_end_neither_does_until_both_have_been_read_again() {
    let host = Host::new(2);
    let (mut first, second) = (host.idle_job(""), host.idle_job(""));
    let keeper = host.keeper(second.pid);
    stop(keeper);
    host.set_kernels(1, 90);
    let _waiter = host.enqueue(host.run("--gpus 2"));
    host.await_readings(&first.id(), 5);
    signal(keeper, SIGCONT);
    host.await_readings(&first.id(), 5);
    assert!(is_alive(first.pid) && is_alive(second.pid));
}

#[test]
fn a_waiter_takes_the_gpu_of_a_job_that_is_being_cancelled_and_spares_an_idle_one() {
    let host = Host::new(2);
    let (mut idle, mut cancelled) = (host.idle_job(""), host.run("").start());
    cancelled.ask("trap 'echo saving >&2; read line; exit 0' TERM");
    let mut cancel = host.gpulock("cancel").arg(cancelled.id()).spawn();
    cancelled.says("saving");
    assert_mentions(&host.gpulock("status").ok(), &["being ended"]);
    let mut waiter = host.enqueue(host.run(""));
    host.await_readings(&idle.id(), 5);
    cancelled.finish();
    cancel.exits(0);
    assert_eq!(waiter.gpus(), "1");
}

#[test]
fn a_job_that_outlasts_its_grace_is_no_longer_counted_on() {
    let host = Host::new(2);
    host.configure("grace = '3s'");
    let mut stuck = host.idle_job("");
    stuck.ask("trap 'echo saving >&2; read line' TERM");
    host.set_kernels(1, 90);
    let mut other = host.run("--reclaim-after 0.1").start();
    let keeper = host.keeper(stuck.pid);
    let mut waiter = host.run("").submit();
    stuck.says("saving");
    stop(keeper);
    host.set_kernels(1, 0);
    other.dies_of(SIGTERM);
    waiter.starts();
}

#[test]
fn a_hung_reading_keeps_a_job() {
    let host = Host::new(1);
    let mut job = host.idle_job("");
    host.change(|machine| machine.hang = Some("work"));
    host.assert_stays_reserved();
    job.ask("true");
}

#[test]
fn a_restarted_helper_or_a_stopped_keeper_starts_the_count_again() {
    let host = Host::new(1);
    let mut job = host.idle_job("");
    let id = job.id();
    let counts_anew = |from| {
        let since = || Some(host.last_reading(&id)["idle_since"][0].take()).filter(Value::is_string);
        eventually("it is idle anew", || since().is_some_and(|since| time(&since) > from));
    };
    let killed_at = jiff::Timestamp::now();
    for helper in host.processes_named("gpulock-driver") {
        let _ = try_signal(helper, SIGKILL);
    }
    counts_anew(killed_at);

    let keeper = host.keeper(job.pid);
    stop(keeper);
    host.run("--timeout 1.5 true").fails(75);
    let continued_at = jiff::Timestamp::now();
    signal(keeper, SIGCONT);
    counts_anew(continued_at);
}

#[test]
fn invariant_12_a_forged_label_makes_no_job_idle() {
    let host = Host::new(1);
    host.set_kernels(0, 90);
    let mut job = host.run("--reclaim-after 1h").start();
    let id = job.id();
    host.await_readings(&id, 1);
    let mut label: Value =
        serde_json::from_str(host.read(&format!("locks/v1/labels/{id}.held")).lines().last().unwrap()).unwrap();
    label["measured"]["gives_way_since"] = json!({"secs": 1, "nanos": 0});
    host.sh("echo \"$1\" >>\"$0\"").arg(host.label(&mut job)).arg(label.to_string()).ok();
    host.assert_stays_reserved();
    job.ask("true");
}

#[test]
fn preemptible_jobs_go_first_and_no_more_idle_ones_end_than_are_needed() {
    let host = Host::new(3);
    let idle = [host.idle_job(""), host.idle_job("")];
    let alive = || idle.iter().filter(|job| is_alive(job.pid)).count();
    let mut preemptible = host.run("--preemptible --reclaim-after 0.1").start();
    let id = preemptible.id();
    let _first = host.run("").start();
    assert_eq!((&host.ended(&id)["outcome"], alive()), (&json!("preempted"), 2));
    let _second = host.run("").start();
    assert_eq!(alive(), 1);
}

#[test]
fn no_second_job_ends_while_the_first_saves_its_work() {
    let host = Host::new(2);
    let mut first = host.idle_job("");
    first.ask("trap 'echo saving >&2; read line; exit 0' TERM");
    host.set_kernels(1, 50);
    let mut second = host.run("--reclaim-after 0.1").start();
    let mut waiter = host.enqueue(host.run(""));
    first.says("saving");
    host.set_kernels(0, 50);
    host.set_kernels(1, 0);
    host.comes_to_give_way(&second.id());
    host.await_readings(&second.id(), 4);
    first.finish();
    waiter.starts();
    second.ask("true");
}

#[test]
fn a_job_is_not_ended_if_outside_use_would_keep_the_waiter_off() {
    let host = Host::new(1);
    let mut job = host.idle_job("");
    let outsider = host.shell();
    host.put_on_gpu(0, outsider.pid);
    let mut waiter = host.enqueue(host.run(""));
    host.await_readings(&job.id(), 5);
    job.ask("true");
    host.clear_gpus();
    waiter.starts();
}

#[test]
fn a_share_can_take_the_place_of_an_idle_job_and_its_nested_runs() {
    let host = Host::new(1);
    let mut outer = host.idle_job("");
    let mut inner = host.run("").within(&mut outer).start();
    let ids = [outer.id(), inner.id()];
    host.run("--share 0.5 true").ok();
    inner.dies_of(SIGTERM);
    assert_eq!(ids.map(|id| host.ended(&id)["outcome"].take()), ["reclaimed", "reclaimed"]);
}

#[test]
fn a_forgotten_process_that_lingers_on_the_gpu_is_reclaimed() {
    let host = Host::new(1);
    host.set_kernels(0, 50);
    let mut job = host.run("--reclaim-after 0.1").start();
    let (id, left) = (job.id(), job.background());
    host.put_on_gpu(0, left);
    job.finish();
    host.comes_to_linger();
    host.set_kernels(0, 0);
    let mut waiter = host.run("").submit();
    eventually("it is ended", || !is_alive(left));
    host.clear_gpus();
    waiter.starts();
    assert_eq!(host.ended(&id)["outcome"], "reclaimed");
}

#[test]
fn a_submitted_job_does_not_queue_again_even_if_it_exits_0() {
    let host = Host::new(1);
    let script = "trap 'exit 0' TERM; sleep 600 & wait";
    let id = host.submit("--reclaim-after 0.1 --retries 2 sh -c").arg(script).ok();
    host.gpulock("wait").arg(host.submit("true").ok()).ok();
    assert_mentions(&host.gpulock("wait").arg(&id).fails(143), &["reclaimed", "idle"]);
    let job = host.job(&id);
    assert_eq!((&job["state"], &job["tries"]), (&json!("reclaimed"), &json!(1)));
}

#[test]
fn a_hold_gives_way_only_while_nothing_of_it_would_have_to_be_signalled() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("--reclaim-after 0.1");
    let id = shell.id();
    host.put_on_gpu(0, shell.pid);
    assert_is_kept(&host, &mut shell);
    let mut nested = host.run("").within(&mut shell).start();
    host.clear_gpus();
    assert_is_kept(&host, &mut shell);
    nested.finish();
    host.run("true").ok();
    assert_eq!(host.ended(&id)["outcome"], "reclaimed");
    shell.ask("true");
    assert_mentions(&shell.stderr(), &["is idle", "has ended"]);
}

#[test]
fn the_hosts_limit_applies_if_it_is_shorter() {
    let host = Host::for_many_users(1);
    for (rule, option) in [("0.1", ""), ("0.1", "--reclaim-after 1h"), ("1h", "--reclaim-after 0.1")] {
        host.configure(&format!("reclaim_after = '{rule}'"));
        let mut job = host.run(option).not_root().start();
        host.run("true").not_root().ok();
        job.dies_of(SIGTERM);
    }
}

#[test]
#[ignore = "needs root"]
fn the_hosts_limit_binds_neither_root_nor_a_user_for_whom_it_is_lifted() {
    let host = Host::for_many_users(3);
    host.configure(&format!("reclaim_after = '0.1'\n[user.{ALICE}]\nreclaim_after = 'none'"));
    let (mut roots, mut alices) = (host.run("").start(), host.run("").user(ALICE).start());
    let mut bobs = host.run("").user(BOB).start();
    let _first = host.run("").start();
    bobs.dies_of(SIGTERM);
    assert_is_kept(&host, &mut roots);
    alices.ask("true");
}
