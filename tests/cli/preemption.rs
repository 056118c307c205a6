//! `--preemptible`.

use crate::support::*;

#[test]
fn it_gives_way_to_an_ordinary_job_and_the_history_says_so() {
    let host = Host::new(1);
    let mut job = host.run("--preemptible").start();
    let id = job.id();
    assert_eq!(host.reservation(job.pid)["preemptible"], true);
    host.run("--priority -5 true").ok();
    job.dies_of(SIGTERM);
    assert_mentions(&job.stderr(), &["preempted for a job of"]);
    assert_eq!(host.ended(&id)["outcome"], "preempted");
    assert_mentions(&host.gpulock("history").ok(), &["preempted"]);
}

#[test]
fn it_keeps_its_gpu_while_it_saves_its_work() {
    let host = Host::new(1);
    let script = "trap 'echo saving >&2; read line; exit 0' TERM; echo ready >&2; read line";
    let mut job = host.run("--preemptible sh -c").arg(script).spawn();
    job.says("ready");
    let mut waiter = host.enqueue(host.run(""));
    job.says("saving");
    assert_eq!(host.queue(), [waiter.pid]);
    job.finish();
    waiter.starts();
}

#[test]
fn it_ends_only_once_that_lets_the_waiter_start() {
    let host = Host::new(2);
    let (mut job, mut holder) = (host.run("--preemptible").start(), host.run("").start());
    let mut large = host.enqueue(host.run("--gpus 2"));
    host.run("--devices 1 --timeout 1.2 true").fails(75);
    job.ask("true");
    holder.finish();
    large.starts();
    job.dies_of(SIGTERM);
}

#[test]
fn no_more_end_than_are_needed_and_the_youngest_go_first() {
    let host = Host::new(4);
    let mut jobs = [(); 3].map(|()| host.run("--preemptible").start());
    let _on_the_idle_gpu = host.run("").start();
    let _preempts_one = host.run("").start();
    jobs[2].dies_of(SIGTERM);
    jobs[..2].iter_mut().for_each(|job| job.finish());
}

#[test]
fn the_youngest_goes_first_also_within_one_clock_tick() {
    for has_the_lower_id in [true, false] {
        let host = Host::new(2);
        let mut jobs = [(); 2].map(|()| host.run("--preemptible").start()).map(|mut job| (job.id(), job));
        jobs.sort_by_key(|(id, _)| id.clone());
        let (older, younger) = if has_the_lower_id { (1, 0) } else { (0, 1) };
        for (at, since) in [(older, "2020-01-01T00:00:00.001Z"), (younger, "2020-01-01T00:00:00.002Z")] {
            let in_one_tick = |label: &mut Value| (label["since_ticks"], label["since"]) = (json!(1), json!(since));
            host.forge(&format!("{}.held", jobs[at].0), in_one_tick);
        }
        host.run("true").ok();
        jobs[younger].1.dies_of(SIGTERM);
        jobs[older].1.finish();
    }
}

#[test]
fn neither_nonblock_nor_another_preemptible_job_preempts() {
    let host = Host::new(1);
    let mut job = host.run("--preemptible").start();
    assert_mentions(&host.run("").must_wait(), &[", preemptible)", "--timeout 1m"]);
    host.run("--preemptible --priority 9 --timeout 1.2 true").fails(75);
    job.finish();
}

#[test]
fn one_whose_keeper_was_killed_is_not_said_to_be_preemptible() {
    let host = Host::new(1);
    let job = host.run("--preemptible").start();
    kill(host.keeper(job.pid));
    assert!(!host.run("").must_wait().contains("preemptible"));
}

#[test]
fn it_waits_behind_all_others_but_may_use_a_kept_gpu() {
    let host = Host::new(2);
    let _holder = host.run("").start();
    let large = host.enqueue(host.run("--gpus 2"));
    host.run("").must_wait();
    let _filler = host.run("--preemptible").start();
    let early = host.enqueue(host.run("--preemptible --priority 9"));
    let late = host.enqueue(host.run("--devices 0 --priority -9"));
    assert_eq!(host.queue(), [large.pid, late.pid, early.pid]);
}

#[test]
fn a_submitted_one_queues_again_and_uses_no_retry() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--preemptible --retries 1"));
    for number in 1..=2 {
        job.starts_try(number);
        host.run("true").ok();
    }
    job.starts_try(3);
    [3, 4, 99].into_iter().for_each(|status| job.exit_with(status));
    host.wait_for(&job).fails(4);
    assert_eq!(job.tries(), 4);
}

#[test]
fn it_is_not_ended_for_a_job_that_an_outsider_would_still_block() {
    let host = Host::with(vec![Card { unowned_mib: 30000, ..Card::default() }]);
    let mut job = host.run("--preemptible --free-memory 40G").start();
    for request in ["--free-memory 60G", "--gpus 1"] {
        host.run(request).words("--timeout 2.5 true").fails(75);
        job.ask("true");
    }
    host.run("--free-memory 45G true").ok();
    job.dies_of(SIGTERM);
}

#[test]
fn it_is_not_ended_while_an_intruder_is_on_its_gpu_and_another_goes_instead() {
    let host = Host::new(2);
    let (mut older, mut newer) = (host.run("--preemptible").start(), host.run("--preemptible").start());
    let intruder = host.shell();
    host.put_on_gpu(1, intruder.pid);
    for request in ["--devices 1", "--devices 1 --share 0.5"] {
        host.run(request).words("--timeout 2.5 true").fails(75);
    }
    assert_eq!(host.run("printenv GPU_ASSIGNED_ID").ok(), "0");
    older.dies_of(SIGTERM);
    assert_eq!(newer.ask("echo alive"), "alive");
}

#[test]
fn use_that_may_be_its_own_does_not_shield_it() {
    let host = Host::new(1);
    let mut job = host.run("--preemptible").start();
    host.put_on_gpu(0, i32::MAX);
    let mut waiter = host.run("").submit();
    job.dies_of(SIGTERM);
    host.clear_gpus();
    waiter.starts();
}

#[test]
fn a_share_that_outgrows_its_size_still_gives_way() {
    let host = Host::new(1);
    let mut job = host.run("--preemptible --share 10G").start();
    host.change(|machine| machine.clients = vec![(0, job.pid, 70000, COMPUTE)]);
    let mut waiter = host.run("--share 40G").submit();
    job.dies_of(SIGTERM);
    host.clear_gpus();
    waiter.starts();
}

#[test]
fn a_submitted_command_that_has_finished_does_not_run_again() {
    let host = Host::new(1);
    let id = host.submit("--preemptible sh -c").arg("echo ran >>runs; sleep 600 & exit 0").ok();
    host.comes_to_linger();
    host.run("true").ok();
    host.gpulock("wait").arg(id).fails(143);
    assert_eq!(host.read("runs"), "ran\n");
}

#[test]
fn an_ordinary_job_that_was_submitted_inside_it_does_not_queue_again() {
    let host = Host::new(1);
    let mut outer = host.run("--preemptible").start();
    let inner = host.accept(host.submit("").within(&mut outer));
    inner.starts_try(1);
    host.run("true").ok();
    host.wait_for(&inner).fails(143);
    assert_eq!(inner.tries(), 1);
}

#[test]
#[ignore = "needs python3 and 1 GiB of memory"]
fn a_command_that_is_already_exiting_keeps_its_own_status() {
    // To free so many small pages takes the kernel long enough for the preemption to come meanwhile.
    const SLOW_EXIT: &str = "import mmap, os
memory = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
memory[::4096] = b'x' * (1 << 18)
print('ready')
open('gate').read(1)
os._exit(0)";
    let host = Host::new(1);
    let _gate = lifeline(host.path("gate"));
    let id = host.submit("--log log --preemptible python3 -c").arg(SLOW_EXIT).ok();
    eventually("it has its memory", || host.read("log").contains("ready"));
    let reservation = &host.status()["reservations"][0];
    let [command, keeper] = ["pid", "keeper_pid"].map(|field| reservation[field].as_i64().unwrap() as i32);
    stop(keeper);
    let mut waiter = host.enqueue(host.run(""));
    host.write("gate", "\n");
    // The figures of its memory go as soon as it begins to exit.
    while proc_status(command, "VmRSS").is_some() {}
    signal(keeper, SIGCONT);
    waiter.starts();
    host.gpulock("wait").arg(&id).ok();
    assert_eq!((&host.job(&id)["tries"], &host.ended(&id)["outcome"]), (&json!(1), &json!("ok")));
}

#[test]
fn a_forced_release_while_it_saves_its_work_is_final() {
    let host = Host::new(1);
    let _gate = lifeline(host.path("gate"));
    let script = "trap 'echo saving; read line <gate; exit 0' TERM; echo started; sleep 600 & wait";
    let id = host.submit("--log log --preemptible sh -c").arg(script).ok();
    eventually("it starts", || host.read("log").contains("started"));
    let _waiter = host.run("true").spawn();
    eventually("it is told to end", || host.read("log").contains("saving"));
    let mut release = host.gpulock("release --force").arg(&id).spawn();
    let mark = || host.call("stat -c %a").arg(host.record_folder().join("live").join(&id)).ok();
    eventually("it is marked as cancelled", || mark() == "5600");
    host.write("gate", "\n");
    release.exits(0);
    host.gpulock("wait").arg(&id).fails(143);
    assert_eq!(host.read("log").matches("started").count(), 1);
}

#[test]
fn nothing_ends_for_a_request_whose_other_gpu_is_locked_or_busy() {
    let host = Host::new(2);
    let (mut soaker, mut flock) = (host.run("--preemptible --devices 0").start(), host.flock("", 1));
    host.run("--gpus 2 --timeout 1 true").fails(75);
    assert_eq!(soaker.ask("echo alive"), "alive");
    flock.finish();

    // The outside use shows only once the job there has ended, and the waiter is not the planner.
    let mut holder = host.run("--devices 1").start();
    let (planner, mut waiter) =
        (host.enqueue(host.run("--devices 1 --priority 1")), host.enqueue(host.run("--gpus 2")));
    host.put_on_gpu(1, i32::MAX);
    holder.finish();
    host.run("--gpus 2 --timeout 1 true").fails(75);
    assert_eq!(soaker.ask("echo alive"), "alive");

    drop(planner);
    host.clear_gpus();
    soaker.dies_of(SIGTERM);
    waiter.starts();
}
