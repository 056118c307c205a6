//! `gpulock resume`, after a power cut or a kill.

use crate::support::*;

#[test]
fn it_queues_the_paused_jobs_in_order_and_the_interrupted_ones_that_may_run_again() {
    let host = Host::new(3);
    let running = ["", "--retries 1", "--preemptible"].map(|request| host.accept(host.submit(request)));
    let queued = [(); 5].map(|()| host.submit("-q --gpus 3 --log order printenv GPULOCK_ID").ok());
    running.iter().for_each(|job| job.starts_try(1));
    host.power_cut();
    assert_eq!(host.job_states(), "interrupted ".repeat(3) + &["paused"; 5].join(" "));

    let mut racers = [(); 3].map(|()| host.gpulock("resume").spawn());
    racers.iter_mut().for_each(|racer| racer.exits(0));
    let printed: String = racers.iter().map(|racer| racer.stdout()).collect();
    assert_eq!(printed, format!("{}\n{}\n{}\n", running[1].id, running[2].id, queued.join("\n")));
    running[1..].iter().for_each(|job| job.starts_try(2));
    running[1..].iter().for_each(|job| job.exit_with(0));
    host.gpulock("wait").words(&printed).ok();
    assert_eq!(host.read("order"), queued.join("\n") + "\n");
    assert_eq!((running[0].tries(), host.gpulock("resume").ok()), (1, String::new()));
}

#[test]
fn an_interruption_uses_a_retry() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--retries 1"));
    for (tries, resumed) in [(1, &*job.id), (2, "")] {
        job.starts_try(tries);
        host.power_cut();
        assert_eq!(host.gpulock("resume").ok(), resumed);
    }
}

#[test]
fn a_job_that_outlives_gpulocks_processes_is_never_doubled_and_can_be_cancelled() {
    // Its GPU keeps it alive, or its own process, or a process that has only its id.
    let drops_all = "for fd in /proc/$$/fd/???; do eval \"exec ${fd##*/}>&-\"; done; sleep 600 & echo ready";
    for (request, script) in [
        ("", "echo ready; exec sleep 600"),
        ("--gpus 0", "echo ready; exec env -i /bin/sleep 600"),
        ("", &format!("{drops_all}; read line <gate")),
    ] {
        let host = Host::new(2);
        let _gate = lifeline(host.path("gate"));
        let id = host.submit("--retries 3 --log log").words(request).words("bash -c").arg(script).ok();
        eventually("it is ready", || host.read("log").contains("ready"));
        host.kill_at_once(&["gpulock-submit", "gpulock-keeper"].map(|name| host.processes_named(name)).concat());
        host.write("gate", "\n");
        eventually("its shell has gone", || host.processes_named("bash").is_empty());

        assert_eq!((host.gpulock("resume").ok(), host.job_states()), (String::new(), "running".to_owned()), "{script}");
        host.gpulock("rerun").arg(&id).fails(125);
        host.gpulock("wait --timeout 0").arg(&id).fails(75);
        host.gpulock("cancel").arg(&id).ok();
        assert_eq!((host.gpulock("resume").ok(), host.job_states()), (String::new(), "cancelled".to_owned()));
        assert_eq!(host.read("log").matches("ready").count(), 1);
    }
}

#[test]
fn a_job_that_ends_after_its_supervisor_was_killed_is_no_success() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    host.kill_at_once(&host.processes_named("gpulock-submit"));
    let mut wait = host.wait_for(&job).spawn();
    job.exit_with(0);
    wait.exits(125);
    assert_eq!(host.job_states(), "interrupted");
}

#[test]
fn cancel_takes_jobs_out_of_its_reach() {
    let host = Host::new(1);
    let _jobs = ["--retries 1", ""].map(|request| host.accept(host.submit(request)));
    host.power_cut();
    host.gpulock("cancel --mine").ok();
    assert_eq!((host.gpulock("resume").ok(), host.job_states()), (String::new(), "cancelled cancelled".to_owned()));
    assert_eq!(names_in(host.record_folder().join("live")), [""; 0]);
}

#[test]
fn a_job_that_was_part_of_another_runs_again_only_within_that() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let mut inner = host.run("").within(&mut outer).start();
    let nested = host.accept(host.submit("").within(&mut outer));
    let pause = || {
        host.kill_at_once(&host.processes_named("gpulock-submit"));
        host.wait_for(&nested).fails(125);
    };
    pause();
    assert_eq!(host.gpulock("resume").ok(), nested.id);
    pause();
    inner.finish();
    outer.finish();
    host.falls_quiet();
    let resume = host.gpulock("resume").exits(0);
    assert_mentions(&resume.stderr(), &["was part of job", "which is gone", "gpulock cancel"]);
    host.gpulock("rerun").arg(&nested.id).fails(125);
    for said in [host.wait_for(&nested).fails(125), host.gpulock("logs -f").exits(0).stderr()] {
        assert!(said.contains("cannot be resumed from here: 1 paused") && !said.contains("would queue"), "{said}");
    }
    assert_eq!((resume.stdout(), nested.tries()), (String::new(), 0));
}

#[test]
fn a_job_of_a_schedulers_allocation_runs_again_only_within_that() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--preemptible").env("SLURM_JOB_ID", "7"));
    host.power_cut();
    assert_mentions(&host.gpulock("resume").exits(0).stderr(), &["SLURM_JOB_ID=7"]);
    assert_eq!(host.gpulock("resume").env("SLURM_JOB_ID", "8").ok(), "");
    assert_eq!(host.gpulock("resume").env("SLURM_JOB_ID", "7").ok(), job.id);
}

#[test]
fn a_job_that_cannot_be_queued_stays_paused_with_the_cause_and_stops_no_other() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let homeless = host.sh("mkdir work; cd work; gpulock submit true").ok();
    let other = host.submit("true").ok();
    host.power_cut();
    std::fs::remove_dir_all(host.path("work")).unwrap();
    assert_eq!(host.gpulock("resume").exits(125).stdout().trim(), other);
    assert_mentions(&host.gpulock("wait").arg(&homeless).fails(125), &["is paused", "/work has been deleted"]);
}

#[test]
fn a_job_whose_program_cannot_start_for_now_stays_paused() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let write = |script: &str| chmod(host.write("train", script), 0o755);
    write("#!/bin/sh\n");
    let id = host.submit("./train").ok();
    host.power_cut();
    std::fs::remove_file(host.path("train")).unwrap();
    host.gpulock("resume").fails(127);
    write("#!/not/mounted/python\n");
    host.gpulock("resume").fails(127);
    assert_eq!(json!([host.job(&id)["state"], host.job(&id)["tries"]]), json!(["paused", 0]));
    write("#!/bin/sh\n");
    assert_eq!(host.gpulock("resume").ok(), id);
    host.gpulock("wait").arg(&id).ok();
}

#[test]
fn a_log_that_has_become_a_fifo_holds_up_no_other_job() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let [_, other] = ["--log log true", "true"].map(|request| host.submit(request).ok());
    host.power_cut();
    std::fs::remove_file(host.path("log")).unwrap();
    make_fifo(host.path("log"));
    let resume = host.gpulock("resume").exits(125);
    assert_mentions(&resume.stderr(), &["cannot open the log", "rerun --log"]);
    assert_eq!(resume.stdout().trim(), other);
}

#[test]
#[ignore = "needs root"]
fn a_folder_that_another_user_has_made_in_place_of_the_jobs_is_not_used() {
    for (submit, planted) in [
        (
            "cd tmp/work; gpulock submit --log /dev/null sh train.sh",
            "mkdir -m 777 tmp/work; echo true >tmp/work/train.sh",
        ),
        ("cd tmp/work; gpulock submit --log /dev/null true", "ln -s / tmp/work"),
        ("gpulock submit --log tmp/work/log true", "mkdir -m 777 tmp/work; ln -s /dev/null tmp/work/log"),
        ("ln -s tmp/work/log link; gpulock submit --log link true", "mkdir -m 777 tmp/work"),
        ("ln -s tmp/work/log link; gpulock submit --log link true", "mkdir tmp/work; ln -s /dev/null tmp/work/log"),
    ] {
        let host = Host::for_many_users(1);
        let _holder = host.run("").start();
        host.call("mkdir -m 1777 tmp").ok();
        let id = host.sh(&format!("mkdir tmp/work; {submit}")).user(ALICE).ok();
        host.kill_at_once(&host.processes());
        std::fs::remove_dir_all(host.path("tmp/work")).unwrap();
        host.sh(planted).user(BOB).ok();
        for args in ["resume", &format!("rerun {id}")] {
            assert_mentions(&host.gpulock(args).user(ALICE).fails(125), &["tmp/work now belongs to"]);
        }
    }
}

#[test]
fn a_folder_that_is_missing_while_its_owner_is_checked_is_not_used() {
    for (submit, refusal) in [
        ("cd tmp/work; gpulock submit --log /dev/null true", "tmp/work has been deleted"),
        ("gpulock submit --log tmp/work/log true", "tmp/work does not exist"),
    ] {
        let host = Host::new(1);
        let id = host.sh(&format!("mkdir -p tmp/work; {submit}")).on_kernel("PATH_IS_RACED").ok();
        host.gpulock("wait").arg(&id).ok();
        assert_mentions(&host.gpulock("rerun").arg(&id).fails(125), &[refusal]);
    }
}

#[test]
fn a_log_behind_a_link_is_made_again_and_a_circle_of_links_is_refused() {
    let host = Host::new(1);
    let id = host.sh("mkdir logs; ln -s logs/../logs/out link; gpulock submit --log link echo hi").ok();
    for prepare in ["rm logs/out", "true"] {
        host.sh(&format!("gpulock wait {id} && {prepare} && gpulock rerun {id} && gpulock wait {id}")).ok();
    }
    assert_eq!(host.read("logs/out"), "hi\nhi\n");
    host.sh("ln -sf ../link logs/out").ok();
    assert_mentions(&host.gpulock("rerun").arg(&id).fails(125), &["symbolic links", "--log FILE"]);
}

#[test]
#[ignore = "needs root"]
fn a_folder_that_was_another_users_all_along_is_used() {
    let host = Host::for_many_users(1);
    host.sh(&format!("mkdir -m 777 project; chown {BOB} project")).ok();
    let id = host.sh("cd project; gpulock submit true").user(ALICE).ok();
    host.gpulock("wait").arg(&id).user(ALICE).ok();
    assert_eq!(host.gpulock("rerun").arg(&id).user(ALICE).ok(), id);
}

#[test]
#[ignore = "needs root"]
fn the_owner_of_a_logs_folder_is_not_trusted_with_the_jobs_folder() {
    for (at_submit, at_rerun) in [("--log ../../logs/a", ""), ("--log /dev/null", "--log logs/b")] {
        let host = Host::for_many_users(1);
        host.sh(&format!("mkdir -m 1777 tmp logs; chown {BOB} logs")).ok();
        let id = host.sh(&format!("mkdir tmp/work; cd tmp/work; gpulock submit {at_submit} true")).user(ALICE).ok();
        let wait = || host.gpulock("wait").arg(&id).user(ALICE).ok();
        let rerun = |options: &str| host.gpulock("rerun").arg(&id).words(options).user(ALICE);
        for options in [at_rerun, ""] {
            wait();
            rerun(options).ok();
        }
        wait();
        host.sh(&format!("chown {BOB} tmp/work")).ok();
        assert_mentions(&rerun(at_rerun).fails(125), &["tmp/work now belongs to"]);
    }
}

#[test]
fn a_job_of_a_container_runs_again_only_in_that() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--preemptible").env("APPTAINER_CONTAINER", "/images/a.sif"));
    host.power_cut();
    assert_mentions(&host.gpulock("resume").exits(0).stderr(), &["in the container /images/a.sif"]);
    host.gpulock("rerun --failed").fails(125);
    assert_mentions(&host.gpulock("jobs").arg(&job.id).ok(), &["/images/a.sif"]);
    for said in [host.gpulock("status --mine").ok(), host.gpulock("jobs").exits(0).stderr()] {
        assert!(said.contains("cannot be resumed from here: 1 interrupted") && !said.contains("would queue"), "{said}");
    }
    assert_eq!(host.gpulock("resume").env("APPTAINER_CONTAINER", "/images/a.sif").ok(), job.id);
}

#[test]
fn paused_jobs_of_another_pool_are_pointed_out() {
    let host = Host::new(1);
    let _job = host.accept(host.submit("--preemptible"));
    host.power_cut();
    for args in ["resume", "wait --mine", "jobs"] {
        assert_mentions(&host.gpulock(args).words("--dir other").exits(0).stderr(), &["had another pool"]);
    }
}

#[test]
fn it_does_not_undo_a_forced_release_of_a_job_that_had_lost_its_supervisor() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--preemptible"));
    host.kill_at_once(&host.processes_named("gpulock-submit"));
    host.gpulock("release --force").arg(&job.id).ok();
    host.wait_for(&job).fails(143);
    host.gpulock("rerun --gpus 2").arg(&job.id).fails(125);
    assert_eq!((host.gpulock("resume").ok(), host.job_states()), (String::new(), "cancelled".to_owned()));
}

#[test]
#[ignore = "needs root"]
fn it_does_not_undo_roots_cancel_of_a_job_that_had_lost_its_supervisor() {
    let host = Host::for_many_users(1);
    let jobs = [(); 2].map(|()| host.accept(host.submit("--preemptible").user(ALICE)));
    host.kill_at_once(&host.processes_named("gpulock-submit"));
    host.wait_for(&jobs[1]).user(ALICE).fails(125);
    host.gpulock("cancel").arg(&jobs[1].id).user(BOB).fails(125);
    host.gpulock("cancel").arg(&jobs[0].id).arg(&jobs[1].id).ok();
    assert_eq!(host.gpulock("wait --mine").user(ALICE).fails(143).matches("was cancelled").count(), 2);
    assert_eq!(host.gpulock("resume").user(ALICE).ok(), "");
}
