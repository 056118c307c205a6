//! `gpulock submit`.

use std::os::unix::fs::MetadataExt;

use crate::support::*;

#[test]
fn it_prints_only_the_id_and_jobs_start_in_the_order_submitted() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let ids = [(); 6].map(|()| host.submit("--log all.log printenv GPULOCK_ID").ok());
    assert_eq!(host.queued_ids(), ids);
    holder.finish();
    host.gpulock("wait").words(&ids.join(" ")).ok();
    let log = host.read("all.log");
    assert_eq!(log.lines().filter(|line| ids.iter().any(|id| id == line)).collect::<Vec<_>>(), ids);
}

#[test]
fn output_and_errors_are_appended_to_the_log_and_input_is_empty() {
    let host = Host::new(1);
    let script = "echo out; echo error >&2; readlink /proc/self/fd/0";
    let id = host.submit("sh -c").arg(script).ok();
    host.gpulock("wait").arg(&id).ok();
    assert_eq!(host.read(&format!("gpulock-{id}.log")), "out\nerror\n/dev/null\n");

    host.write("named.log", "before\n");
    let id = host.submit("-q --log named.log echo after").ok();
    host.gpulock("wait").arg(&id).ok();
    assert_eq!(host.read("named.log"), "before\nafter\n");
    assert!(!host.path(&format!("gpulock-{id}.log")).exists());
}

#[test]
fn a_job_keeps_its_folder_umask_and_environment() {
    let host = Host::new(2);
    let _holder = host.run("").start();
    let line = r#"mkdir work && cd work && umask 027 && WORD='a b' gpulock submit --log log sh -c "$0""#;
    let id = host.sh(line).arg(r#"basename "$(pwd -P)"; umask; echo "$WORD"; echo $GPU_ASSIGNED_ID"#).ok();
    host.gpulock("wait").arg(id).ok();
    assert_eq!(host.read("work/log"), "work\n0027\na b\n1\n");
    assert_eq!(host.path("work/log").metadata().unwrap().mode() & 0o777, 0o640);
}

#[test]
fn running_and_waiting_jobs_outlive_the_terminal() {
    let host = Host::new(1);
    let mut terminal = Terminal::new();
    let _gate = lifeline(host.path("gate"));
    let script = "gpulock submit sh -c 'read line <gate' >ids; gpulock submit true >>ids; echo ready; exec sleep 600";
    let mut shell = terminal.call(&host, "env --default-signal=HUP sh -c").arg(script).spawn();
    terminal.shows("ready");
    drop(terminal);
    shell.dies_of(SIGHUP);
    std::fs::write(host.path("gate"), "\n").unwrap();
    assert_eq!(host.read("ids").lines().count(), 2);
    host.gpulock("wait").words(&host.read("ids")).ok();
}

#[test]
fn what_run_would_refuse_is_refused_with_the_same_status_and_leaves_nothing() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    eventually("the holder is in the history", || !names_in(host.path("history")).is_empty());
    let files = || (names_in(host.path("")), host.records(), names_in(host.path("locks/v1/submitted")));
    let before = files();
    for (request, status) in [
        ("--gpus 2 true", 125),
        ("--devices 7 true", 125),
        ("--share 2 true", 125),
        ("--nonblock true", 75),
        ("./config.toml", 126),
        ("no-such-program", 127),
    ] {
        assert_eq!(host.submit(request).fails(status).lines().next(), host.run(request).fails(status).lines().next());
        assert_eq!(files(), before, "{request}");
    }
    assert_mentions(&host.submit("--log missing/log true").fails(125), &["cannot open the log", "--log"]);
    assert_mentions(&host.submit("--retries -1 true").fails(125), &["whole number"]);
    assert_eq!(files(), before);
    assert_eq!(names_in(host.record_folder()), ["live"]);
    assert_eq!(names_in(host.record_folder().join("live")), [""; 0]);
    host.gpulock("wait --mine").ok();
}

#[test]
fn a_job_whose_id_cannot_be_printed_does_not_run() {
    let host = Host::new(1);
    assert_mentions(&host.sh("gpulock submit touch ran >/dev/full").fails(125), &["standard output"]);
    // A file past its size limit takes an empty write, but not the id.
    let mut holder = host.run("").start();
    host.write("ids", [b'\n'; 20_000]);
    let line = "trap '' XFSZ; ulimit -f 16; gpulock submit touch ran >>ids";
    assert_mentions(&host.sh(line).fails(125), &["standard output", "is cancelled"]);
    holder.finish();
    host.falls_quiet();
    assert!(!host.path("ran").exists());
}

#[test]
fn python_is_unbuffered_unless_the_user_has_said_otherwise() {
    let host = Host::new(1);
    for submit in [host.submit(""), host.submit("").env("PYTHONUNBUFFERED", "")] {
        host.gpulock("wait").arg(submit.words("--log log printenv PYTHONUNBUFFERED").ok()).ok();
    }
    assert_eq!(host.read("log"), "1\n\n");
}

#[test]
fn each_retry_waits_twice_as_long_and_a_cancel_ends_that_wait() {
    let host = Host::new(1);
    let id = host.submit("--retries 99 false").ok();
    eventually("it waits after its fifth try", || {
        let job = host.job(&id);
        job["tries"].as_u64() >= Some(5) && job["state"] == "waiting"
    });
    host.gpulock("cancel").arg(&id).ok();
    assert_mentions(&host.gpulock("wait").arg(&id).fails(143), &["was cancelled"]);
    let starts = column(&host.gpulock("history --json").json()["entries"], "started");
    for (pair, least) in starts.as_array().unwrap().windows(2).zip([100, 200, 400, 800]) {
        assert!(time(&pair[1]).duration_since(time(&pair[0])).as_millis() >= least, "{starts}");
    }
}

#[test]
fn a_refusal_spares_a_log_that_was_there() {
    let host = Host::new(1);
    host.write("old.log", "earlier work\n");
    host.submit("--log old.log --gpus 2 true").fails(125);
    assert_eq!(host.read("old.log"), "earlier work\n");
}

#[test]
fn arguments_and_variables_are_stored_only_in_the_record() {
    let host = Host::new(1);
    let submit = || host.submit("sh -c").arg("sleep 600").arg("--token=hunter2").env("TOKEN", "hunter2").ok();
    let ids = [submit(), submit()];
    let search = "grep -rlsD skip --exclude-dir='jobs.*' $0 locks history; find locks | grep $0; true";
    let files_with = |word: &str| host.sh(search).arg(word).ok();
    assert_ne!(files_with(&ids[1]), "");
    assert_eq!(files_with("hunter2"), "");
    host.gpulock("cancel --mine").ok();
    host.falls_quiet();
    assert_eq!(files_with("hunter2"), "");
}

#[test]
fn a_failed_command_is_tried_again_until_it_succeeds_or_has_no_retries_left() {
    let host = Host::new(1);
    for (request, statuses) in
        [("", &[3][..]), ("--retries 2", &[3, 4, 5]), ("--retries 2", &[3, 0]), ("--gpus 0 --retries 1", &[3, 4])]
    {
        let job = host.accept(host.submit(request));
        // The last would end a try too many.
        statuses.iter().chain(&[99]).for_each(|status| job.exit_with(*status));
        host.wait_for(&job).exits(statuses[statuses.len() - 1].into());
        assert_eq!(job.tries(), statuses.len(), "{request}");
    }
}

#[test]
fn a_retry_goes_to_the_back_of_the_queue() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--retries 1"));
    let mut next = host.enqueue(host.run(""));
    job.exit_with(1);
    next.starts();
    eventually("it queues again", || host.queued_ids() == [&*job.id]);
    assert_mentions(&job.log(), &["failed with status 1"]);
    next.finish();
    job.starts_try(2);
}

#[test]
fn a_job_that_reaches_its_time_limit_is_not_tried_again() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--retries 3 --time-limit 300ms"));
    host.wait_for(&job).fails(143);
    assert_eq!(job.log().matches("has reached its time limit").count(), 1);
}

#[test]
fn inside_a_job_it_says_that_it_ends_with_that_job() {
    let host = Host::new(1);
    let mut outer = host.run("").start();
    assert_mentions(&host.submit("true").within(&mut outer).exits(0).stderr(), &["is part of job", &outer.id()]);
}
