//! The keeper stays out of the job's way, and either of the two can be killed.

use std::os::unix::process::CommandExt;

use crate::support::*;

#[test]
fn the_keeper_survives_the_signals_that_a_whole_job_gets() {
    let host = Host::new(1);
    let mut job = host.run("").without_descriptors().start();
    let keeper = host.keeper(job.pid);
    for sent in [SIGINT, SIGHUP, SIGQUIT, SIGTSTP, SIGTERM, SIGUSR1, SIGUSR2] {
        signal(keeper, sent);
    }
    host.run("").must_wait();

    // Only a keeper that is alive and awake can write this.
    job.finish();
    host.falls_quiet();
    assert!(host.gpulock("history --json").json()["entries"][0]["ended"].is_string());
}

#[test]
fn killing_the_jobs_process_group_spares_the_keeper() {
    let host = Host::new(1);
    let mut run = host.run("");
    run.command.process_group(0);
    let mut job = run.start();
    job.background();
    nix::sys::signal::killpg(nix::unistd::Pid::from_raw(job.pid), SIGKILL).unwrap();
    job.dies_of(SIGKILL);
    host.falls_quiet();
    assert!(host.gpulock("history --json").json()["entries"][0]["ended"].is_string());
}

fn assert_helpers_hold_nothing_of_the_callers(host: &Host, shell: Call) {
    std::fs::create_dir(host.path("work")).unwrap();
    let script = "cd work; exec gpulock run --touch \"$@\" 7>low 9>high 2>errors";
    let job = shell.arg("-c").arg(script).arg("sh").start();
    let target = |pid: i32, link: &str| std::fs::read_link(format!("/proc/{pid}/{link}")).ok();
    let callers = ["cwd", "fd/0", "fd/1", "fd/2", "fd/7", "fd/9"].map(|link| target(job.pid, link).unwrap());
    let holds_one = |pid: i32| {
        let fds = names_in(format!("/proc/{pid}/fd")).into_iter().map(|fd| format!("fd/{fd}"));
        fds.chain(["cwd".to_owned()]).filter_map(|link| target(pid, &link)).any(|open| callers.contains(&open))
    };
    assert!(host.processes().contains(&host.keeper(job.pid)));
    eventually("the helpers let go", || host.processes().into_iter().all(|pid| pid == job.pid || !holds_one(pid)));
}

#[test]
fn the_keeper_holds_none_of_the_callers_descriptors_nor_its_folder() {
    let host = Host::new(1);
    assert_helpers_hold_nothing_of_the_callers(&host, host.call("sh"));
}

#[test]
fn the_keeper_lets_go_on_a_kernel_without_close_range() {
    let host = Host::new(1);
    assert_helpers_hold_nothing_of_the_callers(&host, host.call("sh").on_kernel("BEFORE_5_3"));
}

#[test]
fn a_pipe_ends_with_the_command_though_the_reservation_lingers() {
    let host = Host::new(1);
    assert_eq!(host.sh("gpulock run sh -c 'sleep 600 >/dev/null & echo done' | cat").ok(), "done");
    assert_eq!(host.status()["reservations"][0]["state"], "lingering");
}

#[test]
fn a_job_keeps_its_gpu_when_its_keeper_is_killed() {
    let host = Host::new(1);
    let mut job = host.run("--time-limit 1h").start();
    let mut next = host.enqueue(host.run(""));
    kill(host.keeper(job.pid));

    let row = host.reservation(job.pid);
    assert_eq!([&row["state"], &row["keeper_pid"], &row["until"]], [&json!("running"), &Value::Null, &Value::Null]);
    assert_eq!(host.queue(), [next.pid]);
    job.finish();
    next.starts();
}

#[test]
fn a_kernel_without_pidfds_still_sees_jobs_end() {
    let host = Host::new(1);
    let run = || host.run("").on_kernel("BEFORE_5_3");
    let mut job = run().without_descriptors().start();
    let fds = format!("/proc/{}/fd", host.keeper(job.pid));
    let mut open = names_in(&fds).into_iter().filter_map(|fd| std::fs::read_link(format!("{fds}/{fd}")).ok());
    assert!(!open.any(|file| file.to_string_lossy().contains("pidfd")), "the stand-in kernel had no effect");
    run().must_wait();

    // Nobody reaps it, and a zombie has no GPU.
    let mut next = host.enqueue(run());
    signal(job.pid, SIGKILL);
    next.finish();
    job.dies_of(SIGKILL);
    assert_eq!(run().gets(), "0");
}

#[test]
fn a_kernel_without_pidfds_still_ends_holds_and_keeps_time_limits() {
    let host = Host::new(1);
    let mut shell = host.call("env").on_kernel("BEFORE_5_3").start();
    shell.hold("");
    host.run("").must_wait();
    shell.finish();
    host.run("--time-limit 100ms sleep 600").on_kernel("BEFORE_5_3").spawn().dies_of(SIGTERM);
    host.falls_quiet();
}

#[test]
fn only_the_job_has_its_command_line() {
    let host = Host::new(1);
    let job = host.run("--touch env SCRIPT=train.py").start();
    let others: Vec<_> = host.processes().into_iter().filter(|pid| *pid != job.pid).collect();
    assert!(others.contains(&host.keeper(job.pid)));
    for line in others.iter().filter_map(|pid| std::fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()) {
        assert!(!line.contains("train.py") && (line.is_empty() || line.starts_with("gpulock-")), "{line:?}");
    }
}

#[test]
fn a_helper_that_dies_is_started_again_after_a_pause() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("--touch --idle-limit 1h");
    let only = |name| poll(|| Some(host.processes_named(name)).filter(|all| all.len() == 1)).unwrap()[0];
    for name in ["gpulock-touch", "gpulock-anchor"] {
        let (first, killed) = (only(name), std::time::Instant::now());
        kill(first);
        assert_ne!(only(name), first);
        assert!(killed.elapsed().as_secs() >= 1, "{name}");
    }
    eventually("the new context is the job's", || {
        column(&host.status()["gpus"][0]["processes"], "reservation") == json!([shell.id()])
    });

    kill(host.keeper(shell.pid));
    assert!(host.is_locked(0), "the new anchor has the lock");
    shell.finish();
    host.falls_quiet();
}

#[test]
fn an_idle_limit_outlasts_a_killed_driver_and_one_that_fails() {
    let host = Host::new(1);
    let mut shell = host.shell();
    host.put_on_gpu(0, shell.pid);
    shell.hold("--idle-limit 300ms");
    host.assert_stays_reserved();
    host.change(|machine| (machine.error, machine.clients) = (UNKNOWN_ERROR, vec![(0, shell.pid, 1, COMPUTE)]));
    let calls = host.driver_calls();
    host.processes_named("gpulock-driver").into_iter().for_each(|pid| _ = try_signal(pid, SIGKILL));
    eventually("it tries again", || host.driver_calls() > calls);
    host.change(|machine| (machine.error, machine.clients) = (0, Vec::new()));
    shell.says("idle limit");
    host.run("true").ok();
}
