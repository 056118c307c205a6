//! `gpulock cancel`.

use crate::support::*;

#[test]
fn a_waiter_leaves_the_queue_as_by_sigterm_when_named_by_id_or_pid() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let [mut first, mut second, third] = [(); 3].map(|()| host.enqueue(host.run("")));
    host.gpulock("cancel").arg(&host.queued_ids()[0]).arg(second.pid.to_string()).ok();
    for waiter in [&mut first, &mut second] {
        waiter.dies_of(SIGTERM);
        assert_mentions(&waiter.stderr(), &["has left the queue: cancelled by"]);
    }
    assert_eq!(host.queue(), [third.pid]);
}

#[test]
fn a_running_job_has_ended_when_cancel_returns() {
    let host = Host::new(1);
    for by_pid in [false, true] {
        let mut job = host.run("").start();
        let (id, worker) = (job.id(), job.background());
        host.gpulock("cancel").arg(if by_pid { job.pid.to_string() } else { id.clone() }).ok();
        assert!(!is_alive(worker));
        assert_eq!(host.states(), "free");
        job.dies_of(SIGTERM);
        assert_eq!(host.ended(&id)["outcome"], "cancelled");
    }
}

#[test]
fn a_submitted_job_is_not_tried_again() {
    let host = Host::new(1);
    for request in ["--retries 3", "--retries 3 --gpus 0"] {
        let job = host.accept(host.submit(request));
        job.starts_try(1);
        host.gpulock("cancel").arg(&job.id).ok();
        host.wait_for(&job).fails(143);
        assert_eq!(job.tries(), 1, "{request}");
    }
}

#[test]
fn cancelling_a_sweep_starts_none_of_it() {
    let host = Host::new(3);
    let running = [(); 2].map(|()| host.accept(host.submit("")));
    running.iter().for_each(|job| job.starts_try(1));
    // The idle GPU is kept for the first, so the others could start as soon as that one leaves.
    let waiting: Vec<_> = ["--gpus 3"].iter().chain(&[""; 12]).map(|it| host.accept(host.submit(it))).collect();
    host.gpulock("cancel --mine").ok();
    host.falls_quiet();
    assert_eq!(waiting.iter().map(Submitted::tries).sum::<usize>(), 0);
    assert_eq!(host.gpulock("history --json").json()["entries"].as_array().unwrap().len(), running.len());
}

#[test]
fn waiting_spares_what_runs() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let mut waiter = host.enqueue(host.run(""));
    host.gpulock("cancel --waiting").arg(job.id()).ok();
    host.gpulock("cancel --waiting --mine").ok();
    waiter.dies_of(SIGTERM);
    job.finish();
}

#[test]
fn one_wrong_name_cancels_nothing() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let mut refusal = |name: &str| host.gpulock("cancel").arg(job.id()).arg(name).fails(125);
    assert_mentions(&refusal("0123456789ab"), &["no job 0123456789ab", "Nothing was cancelled"]);
    assert_mentions(&refusal("train.py"), &["12 hex digits"]);
    job.finish();
}

#[test]
#[ignore = "needs root"]
fn only_the_owner_or_root_may_cancel() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    let mut waiter = host.enqueue(host.run("").user(ALICE));
    for name in [job.id(), waiter.pid.to_string()] {
        assert_mentions(&host.gpulock("cancel").arg(name).user(BOB).fails(125), &["belongs to 61001"]);
    }
    host.gpulock("cancel --mine").user(BOB).ok();
    host.gpulock("cancel --mine").ok();
    assert_eq!((host.states(), host.queue()), ("reserved".to_owned(), vec![waiter.pid]));

    host.gpulock("cancel").arg(job.id()).arg(waiter.pid.to_string()).ok();
    job.dies_of(SIGTERM);
    waiter.dies_of(SIGTERM);
    assert_mentions(&waiter.stderr(), &["cancelled by root"]);
}

#[test]
fn a_job_with_no_gpu_and_no_variables_is_ended() {
    let host = Host::new(1);
    let id = host.submit("--log log --gpus 0 env -i /bin/sh -c").arg("echo $$; exec /bin/sleep 60").ok();
    let pid = poll(|| host.read("log").trim().parse().ok()).unwrap();
    host.gpulock("cancel").arg(id).ok();
    assert!(!is_alive(pid));
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn a_pid_that_another_process_has_got_names_no_job() {
    let host = Host::new(1);
    let mut shell = host.call("unshare --pid --fork --kill-child --mount-proc").start();
    let pid: i32 = shell.ask("gpulock run sh -c 'sleep 600 & echo $$'").parse().unwrap();
    eventually("it lingers", || shell.ask("gpulock status").contains("lingering"));
    let reused = shell.ask(&format!("echo {} >/proc/sys/kernel/ns_last_pid; sleep 600 & echo $!", pid - 1));
    assert_eq!(reused, pid.to_string());
    assert_mentions(&shell.expect(125, &format!("gpulock cancel {pid}")), &["no longer", "give its id"]);
    assert_mentions(&shell.ask("gpulock status"), &["lingering"]);

    shell.ask(&format!("kill {pid}; wait {pid}; gpulock cancel {pid}"));
    assert_eq!(host.states(), "free");
}
