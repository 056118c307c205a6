//! Who had which GPU, from real jobs to `gpulock history`.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use crate::support::*;

const MIB: u64 = 1 << 20;

/// Once every keeper has written its last.
fn entries(host: &Host) -> Value {
    host.falls_quiet();
    host.gpulock("history --json").json()["entries"].clone()
}

/// Runs a job, and returns the file that it was written to.
fn first_job(host: &Host) -> PathBuf {
    host.run("--note first true").ok();
    host.falls_quiet();
    host.path("history").join(names_in(host.path("history")).remove(0))
}

#[test]
fn an_entry_exists_from_the_grant_and_is_completed_at_the_end() {
    let host = Host::new(2);
    let mut holder = host.run("").start();
    let mut job = host.enqueue(host.run("--gpus 2 --share 0.5 --note sweep"));
    let freed = jiff::Timestamp::now();
    holder.finish();
    let id = job.id();
    let early = poll(|| host.gpulock("history --json").json()["entries"].get(1).cloned()).unwrap();
    assert_eq!([&early["id"], &early["ended"]], [&json!(id), &Value::Null]);
    job.finish();

    let entry = &entries(&host)[1];
    let fields = ["id", "command", "note", "gpus", "share"].map(|field| entry[field].clone());
    assert_eq!(json!(fields), json!([id, "sh", "sweep", [host.uuid(0), host.uuid(1)], 0.5]));
    assert!([time(&entry["queued"]), freed, time(&entry["started"]), time(&entry["ended"])].is_sorted());
    assert_mentions(&host.gpulock("history").ok(), &["sweep", "0,1"]);
}

#[test]
fn a_request_that_was_never_served_leaves_no_entry() {
    let host = Host::new(1);
    let mut holder = host.run("--note served").start();
    host.run("").must_wait();
    host.enqueue(host.run("")).end_with(SIGTERM);
    holder.finish();
    assert_eq!(column(&entries(&host), "note"), json!(["served"]));
}

#[test]
fn a_job_whose_keeper_is_killed_counts_until_it_was_last_seen() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let seconds = |entry: &Value| time(&entry["last_seen"]).duration_since(time(&entry["started"])).as_secs_f64();
    eventually("one line says that it has run for 2 s", || {
        host.first_history_line().is_some_and(|entry| seconds(&entry) >= 2.0)
    });
    kill(host.keeper(job.pid));
    job.finish();

    let entry = &entries(&host)[0];
    assert_eq!([&entry["ended"], &entry["outcome"]], [&Value::Null; 2]);
    let hours = host.gpulock("history --by user --json").json()["totals"][0]["gpu_hours"].as_f64().unwrap();
    assert!(seconds(entry) >= 2.0 && (hours * 3600.0 - seconds(entry)).abs() < 1e-6, "{hours} for {entry}");
    assert_mentions(&host.gpulock("history").ok(), &["(keeper killed)"]);
}

#[test]
#[ignore = "needs Linux 6.15"]
fn the_exit_status_is_recorded_whether_or_not_the_parent_has_collected_it() {
    let host = Host::new(1);
    for (ending, status, outcome) in [("exit 0", 0, "ok"), ("exit 3", 3, "failed"), ("kill -9 $$", 137, "failed")] {
        for is_collected in [true, false] {
            let mut job = host.run("--priority -2").start();
            let (id, keeper) = (job.id(), host.keeper(job.pid));
            stop(keeper);
            job.tell(ending);
            is_collected.then(|| job.wait());
            signal(keeper, SIGCONT);
            let entry = host.ended(&id);
            assert_eq!(
                json!([entry["exit_status"], entry["outcome"], entry["priority"]]),
                json!([status, outcome, -2])
            );
        }
    }
    assert_mentions(&host.gpulock("history").ok(), &["(exit 3)", "(exit 137)"]);
}

#[test]
fn where_the_kernel_does_not_tell_the_outcome_is_unknown() {
    let host = Host::new(1);
    let entry = host.ended(&host.run("").on_kernel("BEFORE_5_3").sees("GPULOCK_ID"));
    assert_eq!([&entry["exit_status"], &entry["outcome"]], [&Value::Null; 2]);
}

#[test]
fn concurrent_writers_lose_nothing() {
    let host = Host::new(8);
    host.sh("seq 40 | xargs -P 16 -I N gpulock run --note N true").ok();
    let entries = entries(&host);
    let ended = entries.as_array().unwrap().iter().filter(|entry| entry["ended"].is_string());
    let mut notes: Vec<u32> = ended.map(|entry| entry["note"].as_str().unwrap().parse().unwrap()).collect();
    notes.sort_unstable();
    assert_eq!(notes, Vec::from_iter(1..=40));
}

#[test]
fn a_torn_or_foreign_line_spoils_nothing_else() {
    let host = Host::new(1);
    let mut file = File::options().append(true).open(first_job(&host)).unwrap();
    file.write_all(b"\0\0\xff\n{\"v\":2,\"id\":7}\n{\"v\":1,\"id\":\"01234").unwrap();
    host.run("--note second true").ok();
    assert_eq!(column(&entries(&host), "note"), json!(["first", "second"]));
}

#[test]
fn a_history_that_cannot_be_written_never_stops_a_job() {
    let host = Host::new(1);
    host.write("history", "a file where the folder should be");
    for _ in 0..2 {
        assert_eq!(host.run("--nonblock true").exits(0).stderr(), "");
    }
    assert_mentions(&host.gpulock("history").fails(125), &["history_dir"]);
}

#[test]
fn invariant_12_a_link_or_fifo_in_the_history_folder_is_not_followed_and_costs_no_entry() {
    let host = Host::new(1);
    let (file, precious) = (first_job(&host), host.write("precious", "untouched"));
    let plants: [&dyn Fn(); 3] = [
        &|| std::os::unix::fs::symlink(&precious, &file).unwrap(),
        &|| fs::hard_link(&precious, &file).unwrap(),
        &|| make_fifo(&file),
    ];
    for (earlier, plant) in plants.into_iter().enumerate() {
        fs::remove_file(&file).unwrap();
        plant();
        host.run("true").ok();
        assert_eq!(entries(&host).as_array().unwrap().len(), earlier + 1);
        assert_eq!(names_in(host.path("history")).len(), 2, "one spare file serves every job");
        assert_eq!(host.read("precious"), "untouched");
    }
}

#[test]
fn the_size_is_bounded_and_the_oldest_goes_first() {
    let host = Host::new(1);
    let current = first_job(&host);
    // Sparse files, so this costs no disk.
    let old = |age: u64| current.with_extension(format!("{age:012x}.jsonl"));
    for age in 1..=12 {
        let file = File::create(old(age)).unwrap();
        file.set_len(8 * MIB).unwrap();
        file.set_modified(std::time::SystemTime::now() - std::time::Duration::from_secs(age * 3600)).unwrap();
    }
    File::options().write(true).open(&current).unwrap().set_len(8 * MIB).unwrap();
    host.run("--note second true").ok();
    host.falls_quiet();

    let files = fs::read_dir(host.path("history")).unwrap();
    assert!(files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() <= 72 * MIB);
    assert!(old(1).exists() && !old(12).exists());
    (1..=12).for_each(|age| drop(fs::remove_file(old(age))));
    assert_eq!(column(&entries(&host), "note"), json!(["first", "second"]));
}

/// Written by hand, so this also pins version 1 of the format.
fn record_past_jobs(host: &Host) {
    let ago = |hours| jiff::Timestamp::now() - jiff::SignedDuration::from_hours(hours);
    let line = |id: &str, parent: Option<&str>, rows: &[usize], share: Option<f64>, started, ended| {
        let gpus: Vec<_> = rows.iter().map(|row| host.uuid(*row)).collect();
        let ids: Vec<_> = rows.iter().map(usize::to_string).collect();
        let entry = json!({
            "v": 1, "id": id, "parent": parent, "command": "train", "note": null, "gpus": gpus, "ids": ids,
            "share": share, "queued": ago(started), "started": ago(started), "ended": ago(ended),
        });
        format!("{entry}\n")
    };
    let lines = [
        line("00000000000a", None, &[0, 1], None, 100, 97),
        line("00000000000b", Some("00000000000a"), &[0], None, 99, 98),
        line("00000000000c", None, &[1], Some(0.5), 10, 2),
    ];
    host.write("history/history-v1.0.elsewhere.jsonl", lines.concat());
}

#[test]
fn hours_are_summed_by_user_or_gpu_with_shares_as_fractions_and_nested_runs_once() {
    let host = Host::new(2);
    record_past_jobs(&host);
    let hours = |args| {
        let totals = column(&host.gpulock("history --json").words(args).json()["totals"], "gpu_hours");
        totals.as_array().unwrap().iter().map(|hours| format!("{:.1}", hours.as_f64().unwrap())).collect::<Vec<_>>()
    };
    assert_eq!(hours("--by user"), ["10.0"]);
    assert_eq!(hours("--by gpu"), ["3.0", "7.0"]);
    assert_eq!(hours("--by gpu --since 6h"), ["2.0"]);
    assert_mentions(&host.gpulock("history --by gpu").ok(), &["3.00", "7.00", "█"]);
    assert_eq!(column(&host.gpulock("history --json --since 1d").json()["entries"], "id"), json!(["00000000000c"]));
}

#[test]
fn on_an_older_kernel_a_submitted_jobs_outcome_is_known_and_a_runs_is_said_not_to_be() {
    for kernel in ["BEFORE_6_15", "BEFORE_5_3"] {
        let host = Host::new(1);
        let job = host.accept(host.submit("--retries 2").on_kernel(kernel));
        [3, 137, 0].into_iter().for_each(|status| job.exit_with(status));
        host.wait_for(&job).ok();
        host.run("false").on_kernel(kernel).exits(1);
        let entries = entries(&host);
        assert_eq!(column(&entries, "exit_status"), json!([3, 137, 0, null]), "{kernel}");
        assert_eq!(column(&entries, "outcome"), json!(["failed", "failed", "ok", null]), "{kernel}");
        assert_eq!(host.gpulock("history").ok().matches("outcome unknown").count(), 1);
    }
}
