//! The state that a submitted job's record gives, whatever happens to the job.

use crate::support::*;

/// Says that it is ready, and exits 0 when it is told to end.
const SAVES: &str = "trap 'exit 0' TERM; echo ready; sleep 600 & wait";

fn submit_saver(host: &Host, request: &str) -> String {
    let id = host.submit(request).words("sh -c").arg(SAVES).ok();
    eventually("it is ready", || host.read(&format!("gpulock-{id}.log")).contains("ready"));
    id
}

fn the_one_named(host: &Host, name: &str) -> i32 {
    let found = host.processes_named(name);
    assert_eq!(found.len(), 1, "{name}");
    found[0]
}

#[test]
fn each_way_to_end_has_its_state_and_its_status() {
    let host = Host::new(4);
    // A limit must leave the command time to start, even on a slow disk.
    let cases = [
        ("", "exit 0", "ok", 0, 0),
        ("", "exit 3", "failed", 3, 3),
        ("--gpus 0 --time-limit 1h", "exit 0", "ok", 0, 0),
        ("--time-limit 8s", "exec sleep 600", "time-limit", 143, 143),
        ("--gpus 0 --time-limit 8s --retries 1", "exec sleep 600", "time-limit", 143, 143),
        ("--time-limit 8s", "sleep 600 & exit 0", "time-limit", 0, 143),
        ("", "kill -TERM $$", "failed", 143, 143),
    ];
    let ids = cases.map(|(request, script, ..)| host.submit(request).words("sh -c").arg(script).ok());
    for (id, (_, script, state, own_status, wait_status)) in ids.into_iter().zip(cases) {
        host.gpulock("wait").arg(&id).exits(wait_status);
        let job = host.job(&id);
        assert_eq!(json!([job["state"], job["exit_status"], job["tries"]]), json!([state, own_status, 1]), "{script}");
        assert!(time(&job["submitted"]) <= time(&job["started"]) && time(&job["started"]) <= time(&job["ended"]));
    }
}

#[test]
fn a_job_with_no_gpu_that_ends_in_time_is_ok_however_slow_its_supervisor() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--gpus 0 --time-limit 8s"));
    let supervisor = the_one_named(&host, "gpulock-submit");
    stop(supervisor);
    job.exit_with(0);
    // This job takes as long as the limit.
    host.run("--time-limit 8s sleep 600").spawn().dies_of(SIGTERM);
    signal(supervisor, SIGCONT);
    host.wait_for(&job).ok();
}

#[test]
fn a_job_that_gives_up_waiting_has_failed_with_the_status_for_that() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let id = host.submit("--timeout 1s --retries 3 true").ok();
    assert_mentions(&host.gpulock("wait").arg(&id).fails(75), &["did not get GPU 0"]);
    assert_eq!(json!([host.job(&id)["state"], host.job(&id)["tries"]]), json!(["failed", 0]));
    let id = host.submit("--timeout 1s --conflict-exit-code 0 true").ok();
    assert_mentions(&host.gpulock("wait").arg(&id).exits(0).stderr(), &["did not get GPU 0"]);
}

#[test]
fn a_shutdown_is_no_success_and_starts_nothing() {
    let host = Host::new(1);
    let running = ["--retries 3", "--gpus 0 --retries 3"].map(|request| submit_saver(&host, request));
    let queued = host.accept(host.submit(""));
    // systemd goes through a cgroup oldest first.
    for pid in [host.processes_named("gpulock-submit"), host.processes()].concat() {
        let _ = try_signal(pid, SIGTERM);
    }
    host.falls_quiet();
    assert_eq!(host.job_states(), "interrupted interrupted paused");
    for id in &running {
        assert_mentions(&host.gpulock("wait").arg(id).fails(125), &["interrupted", "shut down"]);
        assert_eq!(json!([host.job(id)["tries"], host.job(id)["exit_status"]]), json!([1, 0]));
    }
    assert_eq!(queued.tries(), 0);
    let entry = host.ended(&running[0]);
    assert_eq!(json!([entry["outcome"], entry["exit_status"]]), json!([null, 0]));
}

#[test]
fn a_supervisor_that_is_told_to_end_leaves_its_command_alone() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--retries 1"));
    signal(the_one_named(&host, "gpulock-submit"), SIGTERM);
    job.exit_with(3);
    host.wait_for(&job).fails(3);
    assert_eq!((host.job_states(), job.tries()), ("interrupted".to_owned(), 1));
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_shutdown_counts_even_if_the_supervisor_has_had_no_signal_yet() {
    for (script, has_leftovers) in [("read line <gate", false), ("read line <gate &", true)] {
        let host = Host::new(1);
        let _gate = lifeline(host.path("gate"));
        host.write("state", "running");
        let (state, asked) = (host.path("state"), host.write("asked", ""));
        chmod(host.write("systemctl", format!("#!/bin/sh\ncat {state:?}; echo >>{asked:?}")), 0o755);
        let mut shell = host.call("unshare --mount --propagation private").start();
        shell.ask("mount -n -t tmpfs none /run && mkdir -p /run/systemd/system");
        shell.ask("mount -n --bind systemctl /usr/bin/systemctl");
        let id = shell.ask(&format!("gpulock submit -q --retries 1 sh -c '{script}'"));
        if has_leftovers {
            eventually("systemd is asked at the command's end", || !host.read("asked").is_empty());
        }
        host.write("state", "stopping");
        host.write("gate", "\n");
        assert_mentions(&host.gpulock("wait").arg(&id).fails(125), &["interrupted", "shut down"]);
        assert_eq!(json!([host.job(&id)["tries"], host.job(&id)["exit_status"]]), json!([1, 0]), "{script}");
    }
}

#[test]
fn a_job_whose_supervisor_is_killed_before_it_has_a_record_is_refused_and_leaves_nothing() {
    let host = Host::new(1);
    host.write("flush-1", "");
    assert_mentions(&host.submit("touch ran").on_kernel("SUPERVISOR_DIES").fails(125), &["was killed"]);
    host.falls_quiet();
    assert!(!host.path("ran").exists());
    assert_eq!(names_in(host.record_folder()), ["live"]);
    assert_eq!([host.record_folder().join("live"), host.path("locks/v1/submitted")].map(names_in).concat(), [""; 0]);
    host.gpulock("wait --mine").ok();
}

#[test]
fn a_rerun_whose_supervisor_is_killed_is_refused_only_if_the_record_is_as_it_was() {
    // The draft becomes the record between the second flush and the third.
    for (flush, status, state) in [(2, 125, "ok"), (3, 0, "paused")] {
        let host = Host::new(1);
        let id = host.submit("true").on_kernel("SUPERVISOR_DIES").ok();
        host.gpulock("wait").arg(&id).ok();
        let _holder = host.run("").start();
        host.write(&format!("flush-{flush}"), "");
        host.gpulock("rerun --log new").arg(&id).exits(status);
        eventually("the job has that state", || host.job_states() == state);
        assert_eq!(host.path("new").exists(), status == 0);
    }
}

#[test]
fn a_job_is_accepted_if_only_the_process_that_started_its_supervisor_is_killed() {
    let host = Host::new(1);
    let job = host.accept(host.submit("").on_kernel("ITS_PARENT_DIES"));
    job.exit_with(3);
    host.wait_for(&job).fails(3);
}

#[test]
fn a_waiting_job_is_paused_if_either_of_its_processes_is_killed() {
    for (name, how) in [("gpulock", SIGKILL), ("gpulock", SIGTERM), ("gpulock-submit", SIGKILL)] {
        let host = Host::new(1);
        let mut holder = host.run("").start();
        let job = host.accept(host.submit("--retries 1"));
        signal(the_one_named(&host, name), how);
        assert_mentions(&host.wait_for(&job).fails(125), &["is paused", "killed"]);
        holder.finish();
        host.falls_quiet();
        assert_eq!(job.tries(), 0, "{name} {how}");
    }
}

#[test]
fn a_job_that_the_host_turns_away_is_paused_and_says_why() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let job = host.accept(host.submit(""));
    host.configure("exclude = ['0']");
    holder.finish();
    assert_mentions(&host.wait_for(&job).fails(125), &["is paused", "exclude"]);
    assert_mentions(&host.gpulock("resume").fails(125), &[&job.id, "not queued again"]);
    host.configure("");
    assert_eq!(host.gpulock("resume").ok(), job.id);
    job.exit_with(0);
    host.wait_for(&job).ok();
}

#[test]
fn a_job_whose_folder_was_deleted_says_so() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let submit = |command: &str| host.sh(&format!("cd work && gpulock submit {command}")).ok();
    chmod(host.write("work/train.sh", "#!/bin/sh\n"), 0o755);
    let (script, reader, good) = (submit("./train.sh"), submit("cat train.sh"), submit("true"));
    std::fs::remove_dir_all(host.path("work")).unwrap();
    holder.finish();
    for (id, status) in [(&script, 127), (&reader, 1)] {
        let said = host.gpulock("wait").arg(id).fails(status);
        assert!(said.contains("has been deleted") && !said.contains("PATH"), "{said}");
    }
    host.gpulock("wait").arg(&good).ok();
    assert_mentions(host.job(&good)["reason"].as_str().unwrap(), &["has been deleted"]);
    assert_mentions(&host.gpulock("rerun").arg(&script).fails(125), &["folder", "has been deleted"]);
}

#[test]
fn jobs_that_are_ended_with_the_job_that_submitted_them_are_cancelled() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let ids = ["", "--gpus 0"]
        .map(|request| host.submit(request).words("--log log sh -c").arg(SAVES).within(&mut outer).ok());
    let waiting = host.accept(host.submit("--retries 1").within(&mut outer));
    eventually("both are ready", || host.read("log").matches("ready").count() == 2);
    host.gpulock("cancel").arg(outer.id()).ok();
    host.gpulock("wait").words(&ids.join(" ")).arg(&waiting.id).fails(143);
    assert_eq!(host.job_states(), "cancelled cancelled cancelled");
}

#[test]
fn so_is_one_that_is_between_two_tries() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    let id = host.submit("--retries 20 false").within(&mut outer).ok();
    eventually("its pause is long", || host.job(&id)["tries"].as_u64() >= Some(4) && host.job_states() == "waiting");
    host.gpulock("cancel").arg(outer.id()).ok();
    host.gpulock("wait --timeout 20").arg(&id).exits(143);
    assert_eq!(host.job_states(), "cancelled");
}

#[test]
fn a_job_can_be_cancelled_after_a_cleaner_has_removed_the_lock_folder() {
    let host = Host::new(1);
    let id = submit_saver(&host, "");
    std::fs::remove_dir_all(host.path("locks")).unwrap();
    host.gpulock("cancel").arg(&id).ok();
    assert_eq!((host.job_states(), host.processes_named("sleep")), ("cancelled".to_owned(), Vec::new()));
}

#[test]
fn a_status_that_stands_for_a_signal_names_it() {
    let host = Host::new(1);
    let id = host.submit("sh -c").arg("kill -KILL $$").ok();
    assert_mentions(&host.gpulock("wait").arg(&id).fails(137), &["status 137 (SIGKILL)"]);
}
