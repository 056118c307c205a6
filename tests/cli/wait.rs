//! `gpulock wait`.

use crate::support::*;

#[test]
fn it_exits_with_the_status_of_the_first_named_job_that_failed_even_long_after() {
    let host = Host::new(1);
    let [good, three, four] = [0, 3, 4].map(|status| host.submit("sh -c").arg(format!("exit {status}")).ok());
    let wait = |ids: &[&String]| ids.iter().fold(host.gpulock("wait"), Call::arg);
    assert_mentions(&wait(&[&good, &four, &three]).fails(4), &[&three, &four]);
    host.falls_quiet();
    wait(&[&three, &four]).fails(3);
    assert_eq!(wait(&[&good]).ok(), "");
}

#[test]
fn a_timeout_exits_75_and_leaves_the_jobs_alone() {
    let host = Host::new(1);
    let jobs = [(); 2].map(|()| host.accept(host.submit("")));
    for (job, timeout) in jobs.iter().zip(["0", "50ms"]) {
        assert_mentions(&host.wait_for(job).arg("--timeout").arg(timeout).fails(75), &[&job.id, "It goes on"]);
    }
    jobs.iter().for_each(|job| job.exit_with(0));
    jobs.iter().for_each(|job| _ = host.wait_for(job).ok());
}

#[test]
fn a_command_killed_with_sigkill_gives_137() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    job.starts_try(1);
    let mut wait = host.wait_for(&job).spawn();
    kill(host.status()["reservations"][0]["pid"].as_i64().unwrap() as i32);
    wait.exits(137);
}

#[test]
fn a_job_whose_workers_are_ended_has_failed_though_its_command_exited_0() {
    let host = Host::new(1);
    let submit = |request: &str| host.submit(request).words("sh -c").arg("sleep 600 & exit 0").ok();
    host.gpulock("wait").arg(submit("--time-limit 300ms")).fails(143);
    for (order, has_keeper, status) in [("cancel", true, 143), ("cancel", false, 143), ("release", true, 0)] {
        let id = submit("");
        host.comes_to_linger();
        if !has_keeper {
            kill(host.status()["reservations"][0]["keeper_pid"].as_i64().unwrap() as i32);
        }
        host.gpulock(order).arg(&id).ok();
        host.gpulock("wait").arg(&id).exits(status);
    }
}

#[test]
fn a_job_whose_every_process_is_killed_is_a_failure_and_not_a_hang() {
    let host = Host::new(1);
    let jobs = [(); 2].map(|()| host.accept(host.submit("")));
    jobs[0].starts_try(1);
    host.kill_at_once(&host.processes());
    assert_mentions(&host.wait_for(&jobs[0]).fails(125), &[&jobs[0].id, "was interrupted", "were killed"]);
    assert_mentions(&host.wait_for(&jobs[1]).fails(125), &[&jobs[1].id, "is paused", "gpulock resume"]);
}

#[test]
fn it_waits_for_a_try_that_outlives_the_process_that_stays_with_it() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    job.starts_try(1);
    let [submitter] = host.processes_named("gpulock-submit")[..] else { panic!("one process stays with a job") };
    kill(submitter);
    host.wait_for(&job).words("--timeout 50ms").fails(75);
}

#[test]
fn mine_reports_a_failure_once_even_if_it_came_before_the_wait() {
    let host = Host::new(1);
    host.submit("true").ok();
    let failed = host.submit("sh -c").arg("exit 7").ok();
    host.falls_quiet();
    assert_mentions(&host.gpulock("wait --mine").fails(7), &[&failed]);
    host.gpulock("wait --mine").ok();
}

#[test]
fn mine_follows_jobs_that_jobs_submit_and_a_job_does_not_wait_for_itself() {
    let host = Host::new(1);
    host.submit("gpulock wait --mine").ok();
    host.gpulock("wait --mine").ok();
    host.submit("--gpus 0 env -u CUDA_VISIBLE_DEVICES gpulock submit sh -c").arg("exit 6").ok();
    host.gpulock("wait --mine").fails(6);
}

#[test]
fn an_id_that_was_not_submitted_is_refused_and_a_run_gets_advice() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    assert_mentions(&host.gpulock("wait 0123456789ab").fails(125), &["submitted no job 0123456789ab"]);
    for name in [job.id(), job.pid.to_string()] {
        let advice = format!("tail --pid={}", job.pid);
        assert_mentions(&host.gpulock("wait").arg(name).fails(125), &["submitted no job", "gpulock run", &advice]);
    }
}

#[test]
fn it_takes_the_pid_of_a_job_with_or_without_gpus_and_names_the_log() {
    let host = Host::new(1);
    for request in ["", "--gpus 0"] {
        let job = host.accept(host.submit(request));
        job.starts_try(1);
        let [pid] = host.processes_named("sh")[..] else { panic!("the command is one shell") };
        assert_mentions(&host.gpulock("wait --timeout 0").arg(pid.to_string()).fails(75), &[&job.id]);
        job.exit_with(3);
        let log = host.path(&format!("gpulock-{}.log", job.id));
        assert_mentions(&host.wait_for(&job).fails(3), &["failed with status 3", log.to_str().unwrap()]);
    }
}

#[test]
fn mine_reports_a_paused_job_every_time_and_an_interrupted_one_once() {
    let host = Host::new(1);
    let [running, queued] = [(); 2].map(|()| host.accept(host.submit("")));
    host.power_cut();
    assert_mentions(&host.gpulock("wait --mine").fails(125), &[&running.id, &queued.id, "resume"]);
    let again = host.gpulock("wait --mine").fails(125);
    assert!(again.contains(&queued.id) && !again.contains(&running.id), "{again}");
    host.gpulock("cancel").arg(&queued.id).ok();
    host.gpulock("wait --mine").ok();
}

#[test]
fn mine_inside_a_job_with_gpus_is_only_for_what_that_job_submitted() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let _waits_for_its_gpu = host.accept(host.submit(""));
    outer.ask("gpulock submit -q sh -c 'exit 4'");
    assert_mentions(&outer.expect(4, "gpulock wait --mine"), &["status 4"]);
}

#[test]
fn mine_finds_jobs_that_were_submitted_with_another_home_and_none_of_another_pool() {
    let host = Host::new(1);
    host.write("config.toml", "");
    host.submit("sh -c").arg("exit 3").env("HOME", host.path("elsewhere")).ok();
    host.submit("--dir other --simulate 1 sh -c").arg("exit 4").ok();
    host.falls_quiet();
    host.gpulock("wait --mine").fails(3);
    host.gpulock("wait --mine").ok();
    host.gpulock("wait --mine --dir other --simulate 1").fails(4);
}

#[test]
fn a_cleaner_that_removes_the_lifelines_hides_no_job_and_no_cause() {
    let host = Host::new(1);
    let script = "trap 'exit 0' TERM; echo ready; sleep 600 & wait";
    let running = host.submit("--log log sh -c").arg(script).ok();
    let others = ["", "--gpus 0 --retries 1"].map(|request| host.accept(host.submit(request)));
    eventually("it is ready", || host.read("log").contains("ready"));
    std::fs::remove_dir_all(host.path("locks/v1/submitted")).unwrap();
    host.gpulock("wait --mine --timeout 0").fails(75);
    assert_eq!(host.gpulock("resume").ok(), "");
    host.gpulock("cancel").arg(&others[0].id).arg(&others[1].id).ok();
    host.gpulock("release --force").arg(&running).ok();
    host.gpulock("wait").arg(&running).fails(143);
    assert_eq!(host.job_states(), "cancelled cancelled cancelled");
}

#[test]
#[ignore = "needs root"]
fn nobody_waits_for_another_users_job() {
    let host = Host::for_many_users(1);
    let job = host.accept(host.submit("").user(ALICE));
    host.gpulock("wait --mine").user(BOB).ok();
    assert_mentions(&host.wait_for(&job).user(BOB).fails(125), &["belongs to 61001"]);
}

#[test]
#[ignore = "needs root"]
fn mine_reports_what_root_cancelled_but_not_what_the_owner_did() {
    let host = Host::for_many_users(1);
    let jobs = [(); 4].map(|()| host.accept(host.submit("").user(ALICE)));
    jobs[0].starts_try(1);
    host.gpulock("cancel").arg(&jobs[2].id).arg(&jobs[3].id).user(ALICE).ok();
    host.gpulock("cancel").arg(&jobs[0].id).arg(&jobs[1].id).ok();
    host.falls_quiet();
    let report = host.gpulock("wait --mine").user(ALICE).fails(143);
    assert_eq!(jobs.map(|job| report.contains(&job.id)), [true, true, false, false]);
}
