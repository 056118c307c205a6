//! `gpulock jobs`, and submitted jobs in `status --mine`.

use std::os::unix::ffi::OsStrExt;

use crate::support::*;

#[test]
fn json_has_every_field_and_no_variable() {
    let host = Host::new(1);
    let submit = host.submit("--note fold --log out echo").arg("two words").arg(std::ffi::OsStr::from_bytes(b"\xff"));
    let id = submit.env("TOKEN", "hunter2").ok();
    host.gpulock("wait").arg(&id).ok();
    let listed = host.gpulock("jobs --format json").json();
    let job = &listed["jobs"][0];
    let expected = json!({"id": id, "state": "ok", "reason": null, "command": ["echo", "two words", "\u{fffd}"],
        "folder": host.path("").components().as_path(), "log": host.path("out"), "note": "fold", "after": [],
        "after_any": [], "tries": 1, "exit_status": 0, "submitted": job["submitted"], "started": job["started"],
        "ended": job["ended"], "use": job["use"]});
    assert_eq!(listed, json!({"version": 1, "jobs": [expected]}));
    let details = host.gpulock("jobs").arg(&id).ok();
    assert_mentions(&details, &["echo 'two words'", "--note=fold", host.path("out").to_str().unwrap(), "umask"]);
    assert!(!details.contains("hunter2"), "{details}");
}

#[test]
fn failed_keeps_what_went_wrong_and_clear_keeps_what_has_not_ended() {
    let host = Host::new(1);
    let [good, bad] = ["true", "false"].map(|command| host.submit(command).ok());
    host.gpulock("wait --mine").fails(1);
    let [interrupted, paused] = [(); 2].map(|()| host.accept(host.submit("")));
    host.power_cut();
    let [running, waiting, cancelled] = [(); 3].map(|()| host.accept(host.submit("")));
    host.gpulock("cancel").arg(&cancelled.id).ok();
    let ids = |args: &str| column(&host.gpulock("jobs --json").words(args).json()["jobs"], "id");
    assert_eq!(host.job_states(), "ok failed interrupted paused running waiting cancelled");
    assert_eq!(ids("--failed"), json!([bad, interrupted.id]));

    assert_mentions(&host.gpulock("jobs --clear").exits(0).stderr(), &["4 records"]);
    assert_eq!(ids(""), json!([paused.id, running.id, waiting.id]));
    assert!(host.path(&format!("gpulock-{good}.log")).exists());
    assert_mentions(&host.gpulock("wait").arg(&good).fails(125), &["record has been deleted"]);
}

#[test]
fn the_table_fits_the_screen_and_shows_what_differs_as_text() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let line = "true experiments/vision/train_resnet.py --config configs/imagenet/base.yaml --epochs 90 --lr";
    for rate in ["0.1", "0.025", "\x1b[2J"] {
        host.submit(line).arg(rate).ok();
    }
    let narrow = host.gpulock("jobs").env("COLUMNS", "80").ok();
    assert_mentions(&narrow, &["--lr 0.1\n", "--lr 0.025\n", r"\u{1b}[2J", "3 jobs: 3 waiting"]);
    assert!(narrow.lines().all(|line| line.chars().count() <= 80), "{narrow}");
    assert_mentions(&host.gpulock("jobs").ok(), &[&format!("{line} 0.025")]);
}

#[test]
fn a_long_list_is_folded_and_counted() {
    let host = Host::new(1);
    let failed = host.submit("--gpus 0 false").ok();
    let ids = [(); 45].map(|()| host.submit("--gpus 0 true").ok()).join(" ");
    host.gpulock("wait").words(&ids).ok();
    let table = host.gpulock("jobs").ok();
    assert_mentions(&table, &[&failed, "failed 1", "37 more"]);
    assert_eq!((table.lines().count(), table.lines().last()), (12, Some("46 jobs: 45 ok, 1 failed")));
}

#[test]
fn status_shows_my_jobs_that_use_no_gpu() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--gpus 0"));
    let table = host.gpulock("status --mine").ok();
    assert!(table.contains(&job.id) && !table.contains("no job") && !table.contains("resume"), "{table}");
    host.gpulock("cancel --waiting --mine").ok();
    job.exit_with(0);
    host.wait_for(&job).ok();
}

#[test]
fn submit_jobs_and_status_say_that_jobs_are_paused() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    host.submit("true").ok();
    host.power_cut();
    let said = |args: &str| {
        let process = host.gpulock(args).exits(0);
        process.stdout() + &process.stderr()
    };
    for args in ["submit true", "jobs", "jobs --failed", "status --mine"] {
        assert_mentions(&said(args), &["paused", "gpulock resume"]);
    }
    host.gpulock("resume").ok();
    host.gpulock("wait --mine").ok();
    assert!(!said("submit true").contains("paused"));
}

#[test]
fn a_simulated_pool_has_a_list_of_its_own() {
    let host = Host::new(1);
    let id = host.submit("--simulate 1 true").ok();
    assert_mentions(&host.gpulock("jobs").exits(0).stderr(), &["another pool", "--simulate"]);
    assert_mentions(&host.gpulock("jobs --simulate 1").ok(), &[&id]);
    host.gpulock("wait").arg(&id).ok();
}

#[test]
fn clear_keeps_what_resume_would_take_and_can_be_given_ids() {
    let host = Host::new(1);
    let [first, _] = [(); 2].map(|()| host.submit("true").ok());
    host.gpulock("wait --mine").ok();
    let job = host.accept(host.submit("--retries 1"));
    host.power_cut();
    host.gpulock("jobs --clear").arg(&first[..6]).ok();
    assert_mentions(&host.gpulock("jobs --clear").arg(&job.id).fails(125), &["is kept", "gpulock cancel"]);
    assert_eq!(host.job_states(), "ok interrupted");
    host.gpulock("jobs --clear").ok();
    assert_eq!(host.gpulock("resume").ok(), job.id);
}

#[test]
fn jobs_that_differ_only_in_their_folder_show_it() {
    let host = Host::new(1);
    host.sh("for fold in fold-a fold-b; do mkdir $fold; (cd $fold; gpulock submit true); done").ok();
    host.submit("echo").ok();
    let table = host.gpulock("jobs").ok();
    assert_mentions(&table, &["/fold-a", "/fold-b"]);
    assert_eq!(table.matches(" in /").count(), 2, "{table}");
}
