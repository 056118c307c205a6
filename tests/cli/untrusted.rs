//! Invariant 12: anything can turn up in the lock folder.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::*;

const ID: &str = "0123456789ab";

/// Ways to put something at a path. Links lead to the file `precious`, or to a missing one.
const PLANTS: [fn(&Host, &Path); 6] = [
    |host, path| symlink(host.write("precious", "untouched"), path).unwrap(),
    |host, path| symlink(host.path("elsewhere"), path).unwrap(),
    |_, path| make_fifo(path),
    |_, path| fs::create_dir(path).unwrap(),
    |_, path| File::create(path).unwrap().set_len(1 << 36).unwrap(),
    |_, path| fs::write(path, "[".repeat(60_000)).unwrap(),
];

fn used_host(gpus: usize) -> Host {
    let host = Host::new(gpus);
    host.write("precious", "untouched");
    host.run("true").ok();
    host.falls_quiet();
    host
}

#[track_caller]
fn assert_nothing_was_written_elsewhere(host: &Host) {
    assert_eq!(host.read("precious"), "untouched");
    assert!(!host.path("elsewhere").exists());
}

#[test]
fn invariant_12_planted_records_reserve_nothing_and_hang_nothing() {
    for plant in PLANTS {
        let host = used_host(1);
        let claim = format!("held/{ID}.x1000000000.{}", host.uuid(0));
        let others = ["held/ID.job", "held/new.x", "queue/9.1.ID.top.1", "labels/ID.held", "labels/ID.wait"];
        for name in others.map(|name| name.replace("ID", ID)).into_iter().chain([claim]) {
            plant(&host, &host.path("locks/v1").join(name));
        }
        assert_eq!(host.states(), "free");
        assert_eq!(host.run("").gets(), "0");
        host.gpulock("release --force").arg(ID).fails(125);
        assert_nothing_was_written_elsewhere(&host);
    }
}

#[test]
fn invariant_12_a_replaced_label_hides_no_holder() {
    for plant in PLANTS {
        let host = used_host(1);
        let mut job = host.run("").start();
        let label = host.label(&mut job);
        fs::remove_file(&label).unwrap();
        plant(&host, &label);

        assert_eq!(column(&host.status()["reservations"], "id"), json!([job.id()]));
        assert_mentions(&host.gpulock("status").ok(), &["reserved"]);
        assert_mentions(&host.gpulock("release").arg(job.id()).fails(125), &["--force"]);
        let mut next = host.enqueue(host.run(""));
        job.finish();
        next.starts();
        assert_nothing_was_written_elsewhere(&host);
    }
}

#[test]
fn invariant_12_a_lockfile_that_is_not_a_file_is_refused() {
    for plant in &PLANTS[..4] {
        let host = used_host(2);
        fs::remove_file(host.lockfile(0)).unwrap();
        plant(&host, &host.lockfile(0));
        assert_mentions(&host.run("--devices 0").refused(), &["not a plain file"]);
        assert_eq!(host.run("--devices 1").gets(), "1");
        host.status();
        assert_nothing_was_written_elsewhere(&host);
    }
}

#[test]
fn invariant_12_a_link_in_place_of_a_folder_is_not_followed() {
    for folder in ["locks/v1", "locks/v1/held", "locks/v1/queue", "locks/v1/labels"] {
        let host = used_host(1);
        fs::remove_dir_all(host.path(folder)).unwrap();
        fs::create_dir(host.path("target")).unwrap();
        symlink(host.path("target"), host.path(folder)).unwrap();
        assert_mentions(&host.run("").refused(), &[folder, "not a folder"]);
        assert_eq!(names_in(host.path("target")), [""; 0]);
    }
}

#[test]
fn invariant_02_a_live_claim_that_is_not_understood_takes_its_whole_gpu() {
    let host = used_host(2);
    let plant = |name: &str| lifeline(host.path("locks/v1").join(name.replace("ID", ID).replace("GPU", &host.uuid(0))));
    let _senseless = ["held/ID.x1", "held/notes", "queue/1.2.3"].map(plant);
    for name in ["held/ID.s0.GPU", "held/ID.x18446744073709551615.GPU", "held/.s1.GPU", "held/ID.m5.more.GPU"] {
        let claim = plant(name);
        assert_eq!([host.states(), host.run("--share 0.1").gets()], ["reserved free", "1"], "{name}");
        drop(claim);
        eventually("it is dead", || host.states() == "free free");
    }
    let _with_more_fields = plant("held/ID.s500000000.GPU.later");
    assert_eq!([host.run("--share 0.5").gets(), host.run("--share 0.6").gets()], ["0", "1"]);
}

#[test]
fn invariant_12_claims_that_are_nested_in_each_other_hang_nothing() {
    let host = used_host(1);
    let mut job = host.run("").start();
    let lineages = ["00000000000a-00000000000b", "00000000000b-00000000000a", "00000000000c-00000000000c"];
    let _lifelines =
        lineages.map(|lineage| lifeline(host.path(&format!("locks/v1/held/{lineage}.x1000000000.{}", host.uuid(0)))));
    assert_mentions(&host.gpulock("status").ok(), &[&job.pid.to_string()]);
    host.run("").must_wait();
    job.finish();
}

#[test]
fn invariant_12_extreme_values_in_labels_break_no_report() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let waiter = host.enqueue(host.run(""));
    let ticket = host.status()["queue"][0]["id"].as_str().unwrap().to_owned();
    let (earliest, latest) = (json!(jiff::Timestamp::MIN), json!(jiff::Timestamp::MAX));
    for (when, number, share) in [(&earliest, i32::MIN, -1e308), (&latest, i32::MAX, 1e308), (&latest, 0, 0.0)] {
        let distort = |label: &mut Value| {
            label["job"]["queued"] = when.clone();
            label["job"]["note"] = json!("長".repeat(1000));
            label["job"]["pid"] = json!(number);
            (label["since"], label["until"]) = (when.clone(), when.clone());
            (label["keeper_pid"], label["share"]) = (json!(number), json!(share));
            label["want"]["count"] = json!(number as usize);
        };
        host.forge(&format!("{}.held", job.id()), distort);
        host.forge(&format!("{ticket}.wait"), distort);
        assert_mentions(&host.gpulock("status").ok(), &["reserved", "WAITING"]);
        assert_mentions(&host.gpulock("status --format prometheus").ok(), &["gpulock_queue_length 1"]);
        host.run("").must_wait();
    }
    assert!(!waiter.has_started());
}

#[test]
fn invariant_12_the_longest_times_in_labels_break_no_plan() {
    let host = Host::new(2);
    let mut job = host.run("--time-limit 1h").start();
    let waiters = ["--gpus 2", "--gpus 2", ""].map(|request| host.enqueue(host.run(request).words("--time-limit 2h")));
    let (id, tickets) = (job.id(), host.queued_ids());
    // Or they would put their labels right.
    waiters.iter().map(|waiter| waiter.pid).chain([host.keeper(job.pid)]).for_each(stop);
    fs::remove_file(host.path(&format!("locks/v1/held/{id}.marks.lock"))).unwrap();
    let longest = json!(std::time::Duration::MAX);
    for ticket in &tickets {
        host.forge(&format!("{ticket}.wait"), |label| {
            (label["terms"]["time_limit"], label["terms"]["short_job"]) = (longest.clone(), longest.clone());
            (label["watch"]["kept_since"], label["watch"]["ready_to_preempt"]) = (longest.clone(), longest.clone());
            (label["terms"]["max_parts"], label["job"]["words"]) = (json!(u64::MAX), json!(u64::MAX));
        });
    }
    for change in ["since_ticks", "kept_by_ticks", "until_uptime"] {
        let value = if change == "until_uptime" { longest.clone() } else { json!(u64::MAX) };
        host.forge(&format!("{id}.held"), |label| label[change] = value);
        // Their heartbeats.
        host.sh("touch -a -d @$(cut -d' ' -f1 /proc/uptime) locks/v1/queue/*").ok();
        assert_mentions(&host.gpulock("status").ok(), &["reserved", "WAITING"]);
        host.status();
        host.run("--gpus 2").must_wait();
    }
    assert_mentions(&host.gpulock("extend").arg(&id).arg("1h").fails(125), &["too long"]);
}

#[test]
fn invariant_12_a_ticket_dated_in_the_future_stalls_nobody() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let frozen = host.enqueue(host.run(""));
    stop(frozen.pid);
    host.sh("touch -d 2099-01-01 locks/v1/queue/*").ok();
    holder.finish();
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_12_a_forged_pid_gets_no_stranger_signalled() {
    let host = Host::new(1);
    let mut bystander = host.shell();
    let mut job = host.run("").start();
    host.forge(&format!("{}.held", job.id()), |label| {
        label["job"]["pid"] = json!(bystander.pid);
        label["keeper_pid"] = json!(bystander.pid);
        label["touch_pids"] = json!([bystander.pid]);
    });
    host.gpulock("release --force").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(bystander.ask("echo alive"), "alive");
}

#[test]
fn invariant_12_a_forged_label_sets_no_other_variable() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    host.forge(&format!("{}.held", shell.id()), |label| {
        label["before"] = json!({"EDITOR": "x", "A; touch pwned; B": "", MASK: "7"})
    });
    shell.ask(r#"eval "$(gpulock release)""#);
    assert_eq!([shell.var("EDITOR"), shell.var(MASK)], ["unset", "7"]);
    assert!(!host.path("pwned").exists());
}

#[test]
fn invariant_12_no_escape_reaches_a_terminal() {
    const NASTY: &str = "\x1b[2J\x07\r\u{9b}\u{202e}x";
    let host = Host::new(2);
    let outsider = host.process_named(NASTY);
    host.put_on_gpu(1, outsider.pid);
    let run = || host.run("--note").arg(NASTY).arg(NASTY).arg("-c").arg("echo ready >&2; read line").arg(NASTY).spawn();
    let mut job = run();
    job.says("ready");
    let mut waiter = run();
    waiter.says("waiting");
    eventually("the grant is recorded", || host.gpulock("history --json").json()["entries"][0].is_object());

    let id = host.reservation(job.pid)["id"].as_str().unwrap().to_owned();
    let reports = ["status", "status --format prometheus", "history"].map(|args| host.gpulock(args).ok());
    let complaints = [waiter.stderr(), host.run("").must_wait(), host.gpulock("release").arg(id).fails(125)];
    for text in reports.iter().chain(&complaints) {
        assert!(!text.contains(['\x1b', '\x07', '\r', '\u{9b}', '\u{202e}']), "{text:?}");
    }
    for args in ["status --json", "history --json"] {
        let text = host.gpulock(args).ok();
        assert!(!text.contains(['\x1b', '\x07', '\r', '\u{9b}']), "{text:?}");
    }
    assert_eq!(host.reservation(job.pid)["note"], NASTY);
}

#[test]
fn invariant_12_arguments_are_never_stored() {
    let host = Host::new(1);
    let run = || host.run("env TOKEN=hunter2");
    let (_job, _waiter) = (run().start(), host.enqueue(run()));
    eventually("the grant is recorded", || host.gpulock("history --json").json()["entries"][0].is_object());
    let stored = host.sh("find locks history -print -type f -exec cat {} ';'").ok();
    assert!(stored.contains("\"env\"") && !stored.contains("hunter2"), "{stored}");
}

#[test]
fn invariant_12_a_bad_lockfile_costs_only_its_own_gpu() {
    let host = Host::new(2);
    std::fs::create_dir(host.path("locks")).unwrap();
    make_fifo(host.lockfile(0));
    assert_eq!(host.run("").gets(), "1");
    assert_eq!(host.states(), "unavailable free");
}
