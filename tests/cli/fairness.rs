//! Guarantee 7: who goes next, and what each waiter is told.

use crate::support::*;

fn waiter(host: &Host, pid: i32) -> Value {
    host.status()["queue"].as_array().unwrap().iter().find(|row| row["pid"] == pid).cloned().unwrap()
}

#[test]
#[ignore = "needs root"]
fn invariant_07_a_sweep_takes_turns_with_a_colleague_unless_the_host_keeps_arrival_order() {
    for (setting, order) in [("", [3, 0, 4, 1, 2]), ("order = ' Arrival '", [0, 1, 2, 3, 4])] {
        let host = Host::for_many_users(1);
        host.configure(setting);
        let mut holder = host.run("").user(ALICE).start();
        let mut waiters = [ALICE, ALICE, ALICE, BOB, BOB].map(|user| host.enqueue(host.run("").user(user)));
        assert_eq!(host.queue(), order.map(|at| waiters[at].pid));
        holder.finish();
        for at in order {
            waiters[at].starts();
            waiters[at].finish();
        }
    }
}

#[test]
#[ignore = "needs root"]
fn invariant_07_another_user_overtakes_a_kept_request_only_once() {
    let host = Host::for_many_users(3);
    let _long = host.run("").user(BOB).start();
    let mut small = host.run("").user(ALICE).start();
    let mut large = host.enqueue(host.run("--gpus 2").user(BOB));
    let [mut first, second] = [(); 2].map(|()| host.enqueue(host.run("").user(ALICE)));
    small.finish();
    first.starts();
    first.finish();
    large.starts();
    assert_eq!(host.queue(), [second.pid]);
}

#[test]
fn invariant_07_a_job_that_ends_in_time_uses_a_kept_gpu() {
    let host = Host::new(3);
    let mut holder = host.run("--time-limit 7d").start();
    let mut large = host.enqueue(host.run("--gpus all"));
    let unlimited = host.enqueue(host.run(""));
    assert_mentions(&host.run("--time-limit 8d").must_wait(), &["GPUs 1,2 are kept for", "--time-limit 6d23h or less"]);

    let mut fillers = [(); 2].map(|()| host.run("--time-limit 6d23h").start());
    let mut queued_filler = host.enqueue(host.run("--time-limit 1d"));
    fillers[0].finish();
    queued_filler.starts();
    [&mut holder, &mut fillers[1], &mut queued_filler].into_iter().for_each(|job| job.finish());
    large.starts();
    assert_eq!(host.queue(), [unlimited.pid]);
}

#[test]
fn invariant_07_short_jobs_fill_a_gap_of_unknown_length_and_delay_the_request_once() {
    let host = Host::new(3);
    host.configure("short_job = '30m'");
    let mut holder = host.run("").start();
    let mut large = host.enqueue(host.run("--gpus all"));
    assert_mentions(&host.run("--time-limit 31m").must_wait(), &["--time-limit 30m or less"]);
    let mut short = host.run("--time-limit 30m").start();
    holder.finish();
    host.run("--time-limit 30m").must_wait();
    short.finish();
    large.starts();
}

#[test]
fn invariant_05_a_job_that_asks_for_a_further_gpu_is_not_held_back_for_a_waiter_that_it_blocks() {
    let host = Host::new(3);
    let mut job = host.run("").start();
    let mut large = host.enqueue(host.run("--gpus all"));
    let _behind_it = host.enqueue(host.run("--devices 1,2"));
    assert_eq!(job.ask("env -u CUDA_VISIBLE_DEVICES gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "1");
    job.finish();
    large.starts();
}

#[test]
fn status_says_when_each_waiter_should_start() {
    let host = Host::new(2);
    let limited = host.run("--time-limit 1h").start();
    let _unlimited = host.run("").start();
    let waiters = ["--devices 0 --time-limit 2h", "--devices 0", "--devices 0", "--devices 1"]
        .map(|it| host.enqueue(host.run(it)));
    let end = time(&host.reservation(limited.pid)["until"]);
    let minutes = |job: &Job| {
        let starts = Some(waiter(&host, job.pid)["starts"].clone()).filter(Value::is_string)?;
        Some((time(&starts).duration_since(end).as_secs_f64() / 60.0).round() as i64)
    };
    assert_eq!(waiters.each_ref().map(minutes), [Some(0), Some(120), None, None]);
    assert_mentions(&host.gpulock("status").ok(), &["STARTS", "in 2h59m"]);
}

#[test]
fn the_table_the_waiting_line_and_the_refusal_give_one_reason() {
    let host = Host::new(4);
    host.put_on_gpu(3, i32::MAX);
    let _holder = host.run("").start();
    let large = host.enqueue(host.run("--gpus 3"));
    let mut small = host.enqueue(host.run(""));
    small.says("waiting");

    let reason = waiter(&host, small.pid)["reason"].as_str().unwrap().to_owned();
    assert_mentions(&reason, &["GPUs 1,2 are kept for", &format!("(pid {})", large.pid), "15m or less"]);
    for text in [small.stderr(), host.run("").must_wait(), host.gpulock("status").env("COLUMNS", "400").ok()] {
        assert_mentions(&text, &[&reason]);
    }
}
