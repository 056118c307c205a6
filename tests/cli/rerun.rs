//! `gpulock rerun`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn a_job_runs_again_as_it_was_submitted() {
    let host = Host::new(2);
    let odd = OsStr::from_bytes(b"a \xff\n'b");
    let script = r#"echo "$1|$WORD|${OTHER-unset}|$GPU_ASSIGNED_ID|$GPULOCK_ID|$(umask)|$(pwd -P)"; test -e fixed"#;
    let line =
        r#"mkdir work; cd work; umask 027; gpulock submit -q -d 1 --note=-x --touch --log log sh -c "$0" sh "$1""#;
    let id = host.sh(line).arg(script).arg(odd).env("WORD", odd).ok();
    let good = host.submit("true").ok();
    host.gpulock("wait --mine").fails(1);
    let once = std::fs::read(host.path("work/log")).unwrap();
    host.write("work/fixed", "");

    // Not even the driver can be found with these variables.
    let rerun = host.gpulock("rerun --failed").env("WORD", "new").env("OTHER", "set").unset("LD_LIBRARY_PATH");
    assert_eq!(rerun.ok(), id);
    host.gpulock("wait --mine").ok();
    assert_eq!(std::fs::read(host.path("work/log")).unwrap(), once.repeat(2));
    assert_eq!(json!([host.job(&id)["tries"], host.job(&id)["note"], host.job(&good)["tries"]]), json!([2, "-x", 1]));
}

#[test]
fn options_replace_the_recorded_ones_for_good() {
    let host = Host::new(1);
    let id = host.submit("-q --nonblock --free-memory 1G --time-limit 1h --log log printenv GPULOCK_SHARE").ok();
    for options in ["--share 1/2 --timeout 1h --retries 2", "--time-limit 2d"] {
        host.gpulock("wait").arg(&id).ok();
        host.gpulock("rerun").arg(&id).words(options).ok();
    }
    host.gpulock("wait").arg(&id).ok();
    assert!(host.read("log").ends_with("\n0.5\n0.5\n"), "{}", host.read("log"));
    let details = host.gpulock("jobs").arg(&id).ok();
    assert_mentions(&details, &["--share=1/2", "--timeout=1h", "--time-limit=2d", "--retries=2", "--quiet"]);
    assert!(!details.contains("--nonblock") && !details.contains("limit=1h"), "{details}");
}

#[test]
fn a_refusal_leaves_the_record_as_it_was() {
    let host = Host::new(1);
    let id = host.submit("false").ok();
    host.gpulock("wait").arg(&id).fails(1);
    let before = host.gpulock("jobs").arg(&id).ok();
    assert_mentions(&host.gpulock("rerun --gpus 2").arg(&id).fails(125), &[&id, "cannot ever reserve"]);
    assert_eq!(host.gpulock("jobs").arg(&id).ok(), before);
    host.gpulock("wait --mine").ok();
}

#[test]
fn one_job_that_waits_runs_or_is_unknown_queues_nothing() {
    let host = Host::new(1);
    let ended = host.submit("true").ok();
    host.gpulock("wait").arg(&ended).ok();
    let [running, waiting] = [(); 2].map(|()| host.accept(host.submit("")));
    for (id, why) in [(&*running.id, "still waits or runs"), (&waiting.id, "still"), ("0123456789ab", "no record")] {
        assert_mentions(&host.gpulock("rerun").arg(&ended).arg(id).fails(125), &[id, why]);
    }
    assert_eq!(host.job_states(), "ok running waiting");
}

#[test]
fn of_several_that_race_one_queues_the_job() {
    let host = Host::new(4);
    let job = host.accept(host.submit(""));
    job.exit_with(1);
    host.wait_for(&job).fails(1);
    let mut racers = [(); 4].map(|()| host.gpulock("rerun").arg(&job.id).arg(&job.id).spawn());
    assert_eq!(racers.iter_mut().map(|racer| racer.wait()).filter(|status| status.success()).count(), 1);
    job.exit_with(0);
    host.wait_for(&job).ok();
    assert_eq!(job.tries(), 2);
}

#[test]
fn a_job_that_is_rerun_from_inside_another_is_no_part_of_that() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    job.exit_with(1);
    host.wait_for(&job).fails(1);
    let mut outer = host.run("").start();
    outer.ask(&format!("gpulock rerun {}", job.id));
    host.gpulock("cancel").arg(outer.id()).ok();
    job.exit_with(0);
    host.wait_for(&job).ok();
}

#[test]
fn it_can_give_the_job_another_log() {
    let host = Host::new(1);
    let id = host.sh("mkdir work; cd work; gpulock submit echo hi").ok();
    for options in ["--log new-%j-100%%", ""] {
        host.gpulock("wait").arg(&id).ok();
        host.gpulock("rerun").arg(&id).words(options).ok();
    }
    host.gpulock("wait").arg(&id).ok();
    assert_eq!(
        [format!("work/gpulock-{id}.log"), format!("new-{id}-100%")].map(|log| host.read(&log)),
        ["hi\n", "hi\nhi\n"]
    );
}

#[test]
fn the_time_limit_of_an_earlier_try_with_no_gpu_ends_only_what_that_left() {
    let host = Host::new(1);
    let script = "test -e left || { sleep 600 & echo $! >left; exit 1; }; read line <gate";
    let gate = lifeline(host.path("gate"));
    let id = host.submit("--gpus 0 --time-limit 8s sh -c").arg(script).ok();
    host.gpulock("wait").arg(&id).fails(1);
    host.gpulock("rerun --time-limit 1h").arg(&id).ok();
    let left = host.read("left").trim().parse().unwrap();
    eventually("the first limit has passed", || !is_alive(left) && host.processes_named("gpulock-keeper").len() < 2);
    std::io::Write::write_all(&mut &gate, b"\n").unwrap();
    host.gpulock("wait").arg(&id).ok();
}

#[test]
fn wait_mine_sees_the_failure_of_a_job_that_was_rerun_while_it_waited_for_another() {
    let host = Host::new(2);
    let [first, second] = [(); 2].map(|()| host.accept(host.submit("")));
    let mut wait = host.gpulock("wait --mine").spawn();
    let mut comes_to = |job: &Submitted| {
        let lifeline = host.record_folder().join("live").join(&job.id);
        wait.until("it waits for the job", |wait| {
            let mut fds = std::fs::read_dir(format!("/proc/{}/fd", wait.pid)).unwrap().flatten();
            fds.find(|fd| fd.path().read_link().is_ok_and(|target| target == lifeline))
        });
    };
    comes_to(&first);
    first.exit_with(0);
    eventually("it has ended", || host.job_states() == "ok running");
    comes_to(&second);
    host.gpulock("rerun").arg(&first.id).ok();
    first.exit_with(3);
    eventually("it has failed", || host.job_states() == "failed running");
    second.exit_with(0);
    wait.exits(3);
}
