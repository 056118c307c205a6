//! The records' files: their format, who can read them, damage, and how long they are kept.

use std::fs;
use std::hash::Hasher;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

/// Writes a record in version 1 of the format, with these changes to its progress. Every release must read it.
fn write_v1(host: &Host, id: &str, changes: Value) {
    let mut progress = json!({"state": "ok", "reason": null, "tries": 1, "retries_left": 0, "exit_status": 0,
        "queued": "2026-01-01T00:00:00Z", "started": "2026-01-01T00:01:00Z", "gpus": "0", "ended": jiff::Timestamp::now(),
        "reported": false, "command": null});
    progress.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let first = format!("{:495}", format!(r#"{{"v":1,"progress":{progress}}}"#));
    let mut checksum = fnv::FnvHasher::default();
    checksum.write(first.as_bytes());

    let variable = |name: &str, file: &str| json!([name, host.path(file)]);
    let variables = [("GPULOCK_DIR", "locks"), ("GPULOCK_CONFIG", "config.toml"), ("LD_LIBRARY_PATH", "lib")];
    let environment = format!("{}\n", json!(variables.map(|(name, file)| variable(name, file))));
    let is_on_a_host = fs::metadata("/proc/self/ns/pid").unwrap().ino() == 0xEFFF_FFFC;
    let container = (!is_on_a_host).then_some("");
    let job = json!({"id": id, "submitted": "2026-01-01T00:00:00Z", "command": ["/bin/echo", [104, 105]],
        "options": ["--gpus=1", "--note=old"], "note": "old", "preemptible": false, "folder": host.path(""), "umask": 18,
        "log": host.path("old.log"), "pool": {"lock_folder": host.path("locks"), "simulated": false}, "within": [],
        "owners": [0], "parent": null, "scheduler_job": null, "container": container, "after": [], "after_any": []});
    let second = json!({"job": job, "environment_bytes": environment.len()});
    let path = host.record_folder().join(id);
    fs::write(&path, format!("{first}{:016x}\n{second}\n{environment}", checksum.finish())).unwrap();
    chmod(path, 0o600);
}

/// A host on which one job has succeeded, and that job's id.
fn host_with_a_job() -> (Host, String) {
    let host = Host::new(1);
    let id = host.submit("true").ok();
    host.falls_quiet();
    (host, id)
}

fn make_tidying_due(host: &Host) {
    host.call("touch -d yesterday").arg(host.record_folder().join("lock")).ok();
}

#[test]
fn version_1_is_listed_and_resumed() {
    let (host, _) = host_with_a_job();
    write_v1(&host, "0123456789ab", json!({"state": "waiting", "exit_status": null, "ended": null}));
    let job = host.job("0123");
    assert_eq!(json!([job["state"], job["command"], job["note"]]), json!(["paused", ["/bin/echo", "hi"], "old"]));
    assert_eq!(host.gpulock("resume").ok(), "0123456789ab");
    host.gpulock("wait 0123").ok();
    assert_eq!(host.read("old.log"), "hi\n");
}

#[test]
fn resume_leaves_a_job_that_an_earlier_supervisor_has_run_meanwhile() {
    let (host, _) = host_with_a_job();
    write_v1(&host, "0123456789ab", json!({"state": "paused", "exit_status": null, "ended": null}));
    // A `resume` that is killed can leave a supervisor that has not yet written the record.
    let path = host.record_folder().join("live/0123456789ab");
    let supervisor = lifeline(&path);
    let mut resume = host.gpulock("resume").spawn();
    let waits_for_it = |pid: &i32| {
        let fds = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        fds.filter_map(|fd| fd.path().read_link().ok()).any(|target| target == path)
    };
    let submit = resume.until("it waits", |resume| {
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", resume.pid)).ok()?;
        children.trim().parse().ok().filter(waits_for_it)
    });
    stop(submit);
    write_v1(&host, "0123456789ab", json!({}));
    drop(supervisor);
    signal(submit, SIGCONT);
    resume.exits(0);
    assert_eq!((resume.stdout(), host.job_states()), (String::new(), "ok ok".to_owned()));
}

#[test]
fn a_record_that_cannot_be_used_is_named_and_spoils_no_other() {
    let (host, good) = host_with_a_job();
    let id = host.submit("true").env("TOKEN", "hunter2").ok();
    host.falls_quiet();
    let path = host.record_folder().join(&id);
    let whole = fs::read_to_string(&path).unwrap();
    for (contents, why) in [
        (String::new(), "damaged"),
        (whole[..600].to_owned(), "damaged"),
        (whole[..whole.len() - 5].to_owned(), "damaged"),
        (whole.replacen(r#""tries":1"#, r#""tries":2"#, 1), "damaged"),
        (whole.replacen(r#"["true"]"#, r#""hunter2""#, 1), "damaged"),
        (fs::read_to_string(host.record_folder().join(&good)).unwrap(), "that of job"),
        (whole.replacen(r#"{"v":1"#, r#"{"v":2"#, 1), "newer gpulock"),
    ] {
        fs::write(&path, contents).unwrap();
        for args in ["jobs", "resume", "rerun --failed", "wait --mine"] {
            let said = host.gpulock(args).exits(0).stderr();
            assert!(said.contains(&id) && said.contains(why) && !said.contains("hunter2"), "{args}: {said}");
        }
        assert_eq!(host.job_states(), "ok");
        for command in ["jobs", "wait", "logs", "rerun"] {
            assert_mentions(&host.gpulock(command).arg(&id).fails(125), &[why]);
        }
    }
    assert_mentions(&host.gpulock("jobs --clear").arg(&id).fails(125), &["newer gpulock"]);
    assert!(path.exists(), "a newer version's record is kept");
    fs::write(&path, "").unwrap();
    host.gpulock("jobs --clear").arg(&id).ok();
    assert_eq!((path.exists(), host.job_states()), (false, "ok".to_owned()));
}

#[test]
fn a_fifo_a_link_or_a_folder_in_a_records_place_blocks_nothing() {
    let (host, good) = host_with_a_job();
    let folder = host.record_folder();
    make_fifo(folder.join("00000000000a"));
    std::os::unix::fs::symlink(&good, folder.join("00000000000b")).unwrap();
    fs::create_dir(folder.join("00000000000c")).unwrap();
    assert_eq!(host.gpulock("jobs").exits(0).stderr().matches("passed over").count(), 3);
    host.gpulock("jobs --clear").ok();
    assert_eq!(host.gpulock("jobs").exits(0).stderr(), "");
}

#[test]
fn the_damaged_record_of_a_job_that_never_ended_is_no_success() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    host.power_cut();
    fs::write(host.record_folder().join(&job.id), "").unwrap();
    assert_mentions(&host.gpulock("wait --mine").fails(125), &[&job.id, "damaged"]);
}

#[test]
fn records_are_private_whatever_the_umask_and_not_used_once_they_are_not() {
    let host = Host::new(1);
    let id = host.sh("umask 0; gpulock submit false").ok();
    host.falls_quiet();
    let (folder, file) = (host.record_folder(), host.record_folder().join(&id));
    assert_eq!([&folder, &file].map(|path| path.metadata().unwrap().mode() & 0o777), [0o700, 0o600]);
    chmod(&file, 0o660);
    assert_mentions(&host.gpulock("rerun").arg(&id).fails(125), &["other users can open it"]);
    chmod(&folder, 0o755);
    for args in ["wait --mine", &format!("wait {id}"), &format!("logs {id}")] {
        assert_mentions(&host.gpulock(args).fails(125), &["other users can open it", "chmod"]);
    }
    let new = host.submit("true").ok();
    assert!(!folder.join(&new).exists());
    host.gpulock("wait").arg(&new).ok();
}

#[test]
#[ignore = "needs root"]
fn nobody_reads_or_runs_another_users_record() {
    let host = Host::for_many_users(1);
    let id = host.submit("--log /dev/null true --key=hunter2").user(ALICE).env("TOKEN", "hunter3").ok();
    host.gpulock("wait").arg(&id).user(ALICE).ok();
    assert_eq!(host.sh("grep -rlsD skip hunter .; true").user(BOB).ok(), "");
    for command in ["jobs", "logs", "rerun"] {
        host.gpulock(command).arg(&id).user(BOB).fails(125);
        host.gpulock(command).arg(&id).fails(125);
    }
    host.call("chown 61002").arg(host.record_folder().join(&id)).ok();
    assert_mentions(&host.gpulock("jobs").user(ALICE).exits(0).stderr(), &[&id, "not your own"]);
}

#[test]
#[ignore = "needs root and UTS namespaces"]
fn hosts_that_share_a_home_keep_their_records_apart() {
    let host = Host::new(1);
    let mut other = host.call("unshare --uts").start();
    other.ask("echo other-host >/proc/sys/kernel/hostname; export GPULOCK_DIR=$PWD/locks");
    let job = host.accept(host.submit("--preemptible"));
    job.starts_try(1);
    host.kill_at_once(&host.processes().into_iter().filter(|pid| *pid != other.pid).collect::<Vec<_>>());
    assert_eq!(other.ask("gpulock resume; gpulock jobs"), "You have no submitted job.");
    assert_eq!(host.gpulock("resume").ok(), job.id);
}

#[test]
fn with_no_history_the_record_is_in_the_lock_folder() {
    let host = Host::new(1);
    host.write("config.toml", "history_dir = '/proc/none'");
    let submit = host.submit("sh -c").arg("exit 3").exits(0);
    assert_mentions(&submit.stderr(), &["will not survive a reboot"]);
    host.gpulock("wait").arg(submit.stdout().trim()).fails(3);
    assert_eq!(host.job_states(), "failed");
}

#[test]
fn an_ended_job_is_kept_for_30_days_and_a_paused_one_for_good() {
    let (host, recent) = host_with_a_job();
    let days_ago = |days: i64| jiff::Timestamp::now() - jiff::SignedDuration::from_hours(days * 24);
    write_v1(&host, "00000000000a", json!({"ended": days_ago(31)}));
    write_v1(&host, "00000000000b", json!({"ended": days_ago(29)}));
    write_v1(&host, "00000000000c", json!({"state": "paused", "ended": null}));
    write_v1(&host, "00000000000d", json!({"state": "running", "ended": null}));
    host.sh("touch -d '40 days ago' $0/0000*").arg(host.record_folder()).ok();
    // The second time, the job that a crash interrupted has been written as such.
    for _ in 0..2 {
        make_tidying_due(&host);
        let ids = column(&host.gpulock("jobs --json").json()["jobs"], "id");
        assert_eq!(ids, json!(["00000000000b", "00000000000c", "00000000000d", recent]));
    }
}

#[test]
fn the_newest_10000_are_kept_but_a_failure_that_nobody_has_seen_goes_last() {
    let (host, _) = host_with_a_job();
    let long_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1);
    write_v1(&host, "f00000000001", json!({"state": "failed", "exit_status": 3, "ended": long_ago}));
    write_v1(&host, "f00000000002", json!({"ended": long_ago}));
    (0..9_997).for_each(|number| write_v1(&host, &format!("{number:012x}"), json!({})));
    make_tidying_due(&host);
    host.submit("true").ok();
    host.falls_quiet();
    let names = names_in(host.record_folder());
    assert_eq!(names.iter().filter(|name| name.len() == 12).count(), 10_000);
    assert!(!names.contains(&"f00000000002".to_owned()));
    host.gpulock("wait --mine").fails(3);
}

#[test]
fn a_user_may_have_10000_jobs_that_have_not_ended() {
    let (host, ended) = host_with_a_job();
    let live = host.record_folder().join("live");
    for id in (0..10_000).map(|number| format!("{number:012x}")) {
        write_v1(&host, &id, json!({"state": "paused", "ended": null}));
        make_fifo(live.join(id));
    }
    assert_mentions(&host.submit("true").fails(125), &["at most 10000"]);
    assert_mentions(&host.gpulock("rerun").arg(&ended).fails(125), &["at most 10000"]);
    host.gpulock("cancel 000000000007").ok();
    host.submit("true").ok();
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_folder_that_is_mounted_twice_counts_once() {
    let (host, _) = host_with_a_job();
    let mut shell = host.call("unshare --mount").start();
    shell.ask("export GPULOCK_DIR=$PWD/locks; mkdir twin; mount --bind history twin");
    shell.ask("ln -s $PWD/twin locks/v1/records.0.twin");
    assert_mentions(&shell.ask("timeout 20 gpulock jobs --clear 2>&1"), &["deleted 1 record"]);
}

#[test]
#[ignore = "needs root"]
fn a_job_can_be_submitted_below_a_folder_that_is_closed_to_its_user() {
    let host = Host::for_many_users(1);
    let as_alice = format!("setpriv --reuid={ALICE} --regid={ALICE} --clear-groups");
    let line =
        format!("mkdir -m 700 closed; mkdir -m 777 closed/open; cd closed/open; {as_alice} gpulock submit echo hi");
    let id = host.sh(&line).ok();
    host.gpulock("wait").arg(&id).user(ALICE).ok();
    assert_eq!(host.read(&format!("closed/open/gpulock-{id}.log")), "hi\n");
}
