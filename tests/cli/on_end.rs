//! `--on-end` and GPULOCK_ON_END.

use crate::support::*;

const TELL: &str = r#"echo "$GPULOCK_JOB:$GPULOCK_STATE:$GPULOCK_EXIT_STATUS" >>told"#;

fn submit(host: &Host, options: &str) -> Call {
    host.submit(options).env("GPULOCK_ON_END", format!("{TELL}\r\n"))
}

#[track_caller]
fn assert_told(host: &Host, mut expected: Vec<String>) {
    // A list of processes can miss one that is started as its parent exits.
    poll(|| (host.words_in("told").len() >= expected.len()).then_some(()));
    host.falls_quiet();
    let mut told = host.words_in("told");
    told.sort();
    expected.sort();
    assert_eq!(told, expected);
}

#[test]
fn each_end_is_told_once_with_the_status_that_wait_gives() {
    let host = Host::new(1);
    let running = host.accept(submit(&host, ""));
    let queued = submit(&host, "true").ok();
    let failed = submit(&host, "--retries 2 sh -c").arg("exit 3").ok();
    let late = submit(&host, "--time-limit 1 sh -c").arg("trap 'exit 0' TERM; sleep 600 & wait").ok();
    let ok = submit(&host, "-g 0 true").ok();
    let [follower, skipped] = [(); 2].map(|()| submit(&host, "--after").arg(&failed).arg("true").ok());
    submit(&host, "--on-end= true").ok();
    submit(&host, "no-such-program").fails(127);
    host.gpulock("cancel").args([&follower, &queued, &running.id]).ok();
    let ends = [
        (running.id, "cancelled:143"),
        (queued, "cancelled:143"),
        (follower, "cancelled:143"),
        (failed, "failed:3"),
        (late, "time-limit:143"),
        (ok, "ok:0"),
        (skipped, "skipped:125"),
    ];
    assert_told(&host, ends.map(|(id, end)| format!("{id}:{end}")).into());
}

#[test]
fn a_stop_that_resume_would_undo_is_no_end_until_the_job_is_cancelled() {
    let host = Host::new(2);
    let [last_try, resumable] = ["", "--retries 1"].map(|options| host.accept(submit(&host, options)));
    let queued = submit(&host, "true").ok();
    [&last_try, &resumable].iter().for_each(|job| job.starts_try(1));
    let commands: Vec<i32> = serde_json::from_value(column(&host.status()["reservations"], "pid")).unwrap();
    for pid in [host.processes_named("gpulock-submit"), commands].concat() {
        signal(pid, SIGTERM);
    }
    let interrupted = format!("{}:interrupted:143", last_try.id);
    assert_told(&host, vec![interrupted.clone()]);
    host.gpulock("cancel --mine").ok();
    assert_told(&host, vec![interrupted, format!("{}:cancelled:143", resumable.id), format!("{queued}:cancelled:143")]);
}

#[test]
fn it_holds_no_gpu_delays_nothing_and_changes_no_status() {
    let host = Host::new(1);
    let gate = lifeline(host.path("gate"));
    let line = r#"echo "<$CUDA_VISIBLE_DEVICES$GPULOCK_ID>"; read line <gate; exit 9"#;
    let id = host.submit("--log log --on-end").arg(line).arg("true").ok();
    let follower = host.submit("--after").arg(&id).arg("true").ok();
    host.gpulock("wait").args([&id, &follower]).ok();
    eventually("the line runs", || host.read("log").contains("<>"));
    assert_eq!(host.run("").gets(), "0");
    std::io::Write::write_all(&mut &gate, b"\n").unwrap();
    eventually("its failure is logged", || host.read("log").contains("--on-end: it failed with status 9"));
    host.gpulock("wait").arg(&id).ok();
}

#[test]
fn a_jobs_text_reaches_it_only_as_variables() {
    let host = Host::new(1);
    let odd = "$(touch run); `touch run` ' \" x";
    let line = r#"printf '%s|%s\n' "$GPULOCK_LOG" "$ODD" >>told"#;
    let submit = |rest: &str| host.submit(rest).args(["--log", odd, "--note", odd, "--on-end", line]).env("ODD", odd);
    let failed = submit("").args(["false", odd]).ok();
    submit(&format!("--after {failed}")).args(["true", odd]).ok();
    eventually("both are told", || {
        std::fs::read_to_string(host.path("told")).is_ok_and(|told| told.lines().count() == 2)
    });
    assert_eq!(host.read("told"), format!("{}|{odd}\n", host.path(odd).display()).repeat(2));
    assert!(!host.path("run").exists());
}

#[test]
fn a_rerun_keeps_the_line_or_replaces_it_and_a_job_that_it_submits_does_not_get_it() {
    let host = Host::new(1);
    let id = host.submit("true").env("GPULOCK_ON_END", "echo old >>told; gpulock submit true").ok();
    for (ends, options) in [(1, &[][..]), (2, &["--on-end", "echo new >>told"]), (3, &[])] {
        eventually("its end is told", || host.words_in("told").len() == ends);
        host.gpulock("rerun").arg(&id).args(options).ok();
    }
    eventually("all have run", || host.words_in("told").len() >= 4 && host.job_states() == "ok ok ok");
    host.falls_quiet();
    assert_eq!(host.words_in("told").join(" "), "old old new new");
}

#[test]
fn the_lines_of_many_jobs_that_end_together_all_run_but_only_a_few_at_a_time() {
    for is_paused in [false, true] {
        let host = Host::new(1);
        let gate = lifeline(host.path("gate"));
        let first = host.accept(host.submit(""));
        host.sweep(40, &format!("--after {} --on-end 'echo $I >>told; read line <gate' true", first.id));
        if is_paused {
            host.power_cut();
        }
        host.gpulock("cancel --mine").ok();
        host.gpulock("jobs --clear").ok();
        eventually("the first lines run", || host.words_in("told").len() >= 16);
        assert_eq!(host.processes_named("sh").len(), 16);
        std::io::Write::write_all(&mut &gate, &[b'\n'; 40]).unwrap();
        assert_told(&host, (1..=40).map(|number| number.to_string()).collect());
    }
}

#[test]
#[ignore = "takes a minute"]
fn it_is_ended_after_a_minute_with_all_that_it_started() {
    let host = Host::new(1);
    host.submit("--log log --on-end").arg("trap '' TERM; sleep 600 & sleep 600").arg("true").ok();
    // One wait has less patience than the line has time.
    let has_ended = || poll(|| host.read("log").contains("ended after a minute").then_some(())).is_some();
    assert!(has_ended() || has_ended());
    host.falls_quiet();
}
