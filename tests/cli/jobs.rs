//! Guarantee 4: a job is all that it started, and nothing else. Its end is explained.

use crate::support::*;

/// Ways for a launcher to start a worker that outlives it. None passes on a descriptor.
const LAUNCHES: [&str; 3] = ["WORKER &", "setsid WORKER &", "(setsid WORKER &)"];

fn launcher(host: &Host, request: &str) -> Job {
    host.run(request).without_descriptors().start()
}

/// Returns the worker's pid.
fn launch(job: &mut Job, how: &str) -> i32 {
    let line = how.replace("WORKER", "sh -c 'echo $$ >pid; exec sleep 600'");
    job.ask(&format!("rm -f pid; mkfifo pid; {line}"));
    job.ask("cat pid").parse().unwrap()
}

#[test]
fn invariant_04_a_worker_keeps_the_gpu_however_it_was_started_and_its_launcher_ended() {
    for (how, is_killed) in LAUNCHES.into_iter().zip([true, false, true]) {
        let host = Host::new(1);
        let mut job = launcher(&host, "");
        let worker = launch(&mut job, how);
        if is_killed {
            job.end_with(SIGKILL)
        } else {
            job.finish()
        }

        assert_mentions(&host.run("").must_wait(), &["lingering"]);
        assert_eq!(column(&host.reservation(job.pid)["kept_by"], "pid"), json!([worker]), "{how}");
        kill(worker);
        assert_eq!(host.run("").gets(), "0", "{how}");
    }
}

#[test]
fn invariant_04_a_worker_is_found_without_pidfds() {
    let host = Host::new(1);
    let mut job = host.run("").on_kernel("BEFORE_5_3").without_descriptors().start();
    let worker = launch(&mut job, LAUNCHES[2]);
    job.finish();
    host.run("").must_wait();
    kill(worker);
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_04_a_worker_that_is_still_starting_is_found() {
    let host = Host::new(20);
    // Each shell hands over to the next and exits, so there is always one in the midst of a fork or an exec.
    host.write("relay", "if [ $1 = 0 ]; then exec sleep 600; fi; sh relay $(($1 - 1)) &");
    for hops in 0..20 {
        host.run("--nonblock").without_descriptors().words("sh relay").arg((hops + 1).to_string()).ok();
    }
    eventually("every relay is at its end", || host.processes_named("sleep").len() == 20);
    assert_eq!(host.states(), ["reserved"; 20].join(" "));
}

#[test]
fn invariant_04_a_worker_with_no_mark_is_kept_once_it_has_been_seen_with_its_parent() {
    let host = Host::new(1);
    let mut job = launcher(&host, "");
    let worker = launch(&mut job, "( (env -u GPULOCK_ID WORKER; :) & )");
    // The keeper notes the time, and its job's new processes, in one beat.
    let last_seen = || Some(host.first_history_line()?["last_seen"].take());
    for _ in 0..2 {
        let before = poll(last_seen);
        eventually("the keeper beats", || last_seen().is_some_and(|now| Some(now) != before));
    }
    kill(proc_status(worker, "PPid").unwrap().parse().unwrap());
    job.end_with(SIGKILL);
    host.run("").must_wait();
    host.put_on_gpu(0, worker);
    assert_eq!(host.status()["gpus"][0]["processes"][0]["outside"], false);
}

#[test]
fn invariant_04_a_workers_share_is_not_given_twice() {
    let host = Host::new(1);
    let _neighbour = host.run("--share 0.05").start();
    let mut job = launcher(&host, "--share 0.9");
    launch(&mut job, LAUNCHES[1]);
    job.finish();
    host.run("--share 0.9").must_wait();
}

#[test]
fn invariant_03_a_helper_that_ends_just_after_the_command_fails_no_nonblock() {
    let host = Host::new(1);
    host.sh("for _ in 1 2 3 4; do gpulock run --nonblock sh -c 'sleep 0.05 &' || exit; done").ok();
}

#[test]
fn a_limit_reaches_the_worker_of_a_launcher_that_has_gone() {
    for request in ["", "--gpus 0"] {
        let host = Host::new(1);
        let run = host.run(request).words("--time-limit 500ms").without_descriptors();
        let job = run.words("sh -c").arg("(setsid sleep 600 &)").exits(0);
        host.falls_quiet();
        assert_mentions(&job.stderr(), &["time limit"]);
    }
}

#[test]
fn what_the_process_had_started_before_the_job_is_not_ended_and_keeps_nothing() {
    let host = Host::new(1);
    let mut shell = host.shell();
    let earlier = shell.background();
    shell.tell("exec gpulock run --time-limit 100ms sleep 600");
    shell.dies_of(SIGTERM);
    assert_eq!(host.run("").gets(), "0");
    assert!(is_alive(earlier));
}

#[test]
fn an_ending_is_explained_on_the_jobs_stderr_and_in_the_history() {
    let host = Host::new(2);
    for kernel in ["CURRENT", "BEFORE_5_3"] {
        let mut limited =
            host.run("--time-limit 100ms sh -c").arg("echo $GPULOCK_ID; sleep 600").on_kernel(kernel).spawn();
        let mut forced = host.run("").on_kernel(kernel).start();
        let id = forced.id();
        host.gpulock("release --force").arg(&id).ok();
        limited.dies_of(SIGTERM);
        forced.dies_of(SIGTERM);

        let me = host.ended(&id)["user"].as_str().unwrap().to_owned();
        assert_eq!(forced.stderr(), format!("gpulock: ending job {id}: cancelled by {me}\n"));
        assert_eq!(host.ended(&id)["outcome"], "cancelled");
        assert_mentions(&limited.stderr(), &["time limit"]);
        assert_eq!(host.ended(limited.stdout().trim())["outcome"], "time-limit");
    }
}

#[test]
fn a_nested_job_ends_for_its_parents_reason() {
    let host = Host::new(1);
    let mut job = host.run("--time-limit 2").start();
    job.ask("mkfifo id; gpulock run sh -c 'echo $GPULOCK_ID >id; exec sleep 600' &");
    let inner = job.ask("cat id");
    job.dies_of(SIGTERM);
    assert_eq!(host.ended(&inner)["outcome"], "time-limit");
}

#[test]
fn a_full_stderr_does_not_put_off_the_end() {
    let host = Host::new(1);
    let (_reader, writer) = std::io::pipe().unwrap();
    let mut call = host.run("--time-limit 300ms sh -c").arg("exec cat /dev/zero >&2");
    call.command.stderr(writer);
    call.spawn().dies_of(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn a_job_is_told_when_root_cancels_it() {
    let host = Host::for_many_users(1);
    let mut job = host.run("").user(ALICE).start();
    host.gpulock("release --force").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_mentions(&job.stderr(), &["cancelled by root"]);
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn a_containers_process_is_the_jobs_by_its_id_and_is_not_accused_on_a_guess() {
    let host = Host::for_many_users(2);
    std::os::unix::fs::symlink("/bin/sh", host.path("bin/docker")).unwrap();
    let mut client = host.run("").user(ALICE).start();
    client.ask("mkfifo -m 666 ready; docker -c 'echo >ready; sleep 600; :' & cat ready");
    let _plain = host.run("").user(ALICE).start();
    let id = client.id();
    let container = host.call("unshare --pid --fork --kill-child env").arg(format!("GPULOCK_ID={id}")).start();
    let inside = host.processes().into_iter().find(|pid| proc_status(*pid, "PPid") == Some(container.pid.to_string()));
    (0..2).for_each(|row| host.put_on_gpu(row, inside.unwrap()));

    let outside = |user| {
        let gpus = &host.gpulock("status --json").user(user).json()["gpus"];
        json!([0, 1].map(|row| gpus[row]["processes"][0]["outside"].clone()))
    };
    assert_eq!(host.status()["gpus"][0]["processes"][0]["reservation"], id);
    assert_eq!([0, ALICE, BOB].map(outside), [json!([false, true]), json!([null, true]), json!([null, true])]);
}

#[test]
fn a_run_with_no_gpu_stays_part_of_the_job_that_started_it() {
    let host = Host::new(1);
    let mut job = launcher(&host, "");
    let worker = launch(&mut job, "(gpulock run --gpus 0 WORKER &)");
    host.gpulock("release --force").arg(job.id()).ok();
    assert!(!is_alive(worker));
}

#[test]
#[ignore = "needs tcsh"]
fn tcsh_is_told_though_it_moves_its_stderr() {
    let host = Host::new(1);
    let mut job = host.run("--time-limit 500ms tcsh -fc").arg("sleep 600; true").spawn();
    job.wait();
    assert_mentions(&job.stderr(), &["time limit"]);
}

#[test]
#[ignore = "needs python3"]
fn invariant_04_a_worker_whose_first_thread_has_ended_is_found() {
    let host = Host::new(1);
    let mut job = launcher(&host, "");
    let code = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[600]).start(); \
                ctypes.CDLL(None).pthread_exit(0)";
    let worker: i32 = job.ask(&format!("(python3 -c '{code}' & echo $!)")).parse().unwrap();
    eventually("its first thread ends", || proc_status(worker, "State").is_some_and(|state| state.starts_with('Z')));
    job.finish();
    host.run("").must_wait();
    kill(worker);
}
