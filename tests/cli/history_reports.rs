//! Choosing from the history by time and user, and CSV.

use std::fs::File;
use std::time::SystemTime;

use crate::support::*;

/// A job on two GPUs, with its times in March 2026 as `DDTHH`.
fn line(id: u32, started: &str, ended: Option<&str>, note: &str) -> String {
    let time = |text: &str| format!("2026-03-{text}:00:00Z");
    let entry = json!({
        "v": 1, "id": format!("{id:012x}"), "command": "train", "note": note, "gpus": ["GPU-1", "GPU-2"],
        "ids": ["0", "1"], "queued": time(started), "started": time(started), "ended": ended.map(time),
    });
    format!("{entry}\n")
}

fn notes(host: &Host, options: &str) -> Value {
    column(&host.gpulock("history --json").words(options).env("TZ", "UTC").json()["entries"], "note")
}

#[test]
fn dates_are_local_and_hours_are_cut_to_the_period() {
    let host = Host::new(1);
    let jobs = [line(1, "01T20", Some("02T06"), "night"), line(2, "03T12", Some("03T13"), "later")];
    host.write("history/history-v1.0.a.jsonl", jobs.concat());
    assert_eq!(notes(&host, "--until 2026-03-03"), json!(["night"]));
    assert_eq!(notes(&host, "--since 2026-03-03"), json!(["later"]));
    for (zone, hours) in [("UTC0", 8.0), ("EAST-2", 4.0)] {
        let sum = host.gpulock("history --json --by user --since 2026-03-01 --until").arg(" 2026-03-02 ");
        assert_eq!(sum.env("TZ", zone).json()["totals"][0]["gpu_hours"], hours);
    }
    assert_mentions(&host.gpulock("history --since 2026-02-30").fails(125), &["2026-03-01"]);
    assert_mentions(&host.gpulock("history --since 1d --until 2d").fails(125), &["earlier than --until"]);
}

#[test]
fn lines_are_joined_across_files_and_each_try_is_an_entry() {
    let host = Host::new(1);
    host.write("history/history-v1.0.a.jsonl", line(1, "01T01", Some("01T02"), "one") + &line(1, "01T03", None, "two"));
    host.write("history/history-v1.0.b.jsonl", line(1, "01T01", None, "one") + &line(1, "01T03", Some("01T04"), "two"));
    let entries = &host.gpulock("history --format json").json()["entries"];
    assert_eq!(column(entries, "ended"), json!(["2026-03-01T02:00:00Z", "2026-03-01T04:00:00Z"]));
}

#[test]
fn an_old_file_is_read_only_for_a_job_that_still_runs() {
    let host = Host::new(1);
    let mut job = host.run("--note long").start();
    eventually("it is in the history", || notes(&host, "") == json!(["long"]));
    kill(host.keeper(job.pid));
    // Without its label, nothing says when it began.
    std::fs::remove_file(host.label(&mut job)).unwrap();
    let file = host.path("history").join(names_in(host.path("history")).remove(0));
    File::open(file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(notes(&host, "--since 1h"), json!(["long"]));
    job.finish();
    assert_eq!((notes(&host, "--since 1h"), notes(&host, "")), (json!([]), json!(["long"])));
}

#[test]
fn json_too_long_for_memory_is_whole_and_sorted() {
    let host = Host::new(1);
    let note = "n".repeat(100_000);
    let jobs = (0..400).rev().map(|id| line(id, "01T01", Some("01T02"), &note));
    host.write("history/history-v1.0.a.jsonl", jobs.collect::<String>());
    let ids: Vec<_> = (0..400).map(|id| format!("{id:012x}")).collect();
    assert_eq!(column(&host.gpulock("history --json").json()["entries"], "id"), json!(ids));
    assert_mentions(&host.gpulock("history --json").env("TMPDIR", host.path("missing")).fails(125), &["TMPDIR"]);
}

#[test]
fn csv_has_a_header_and_no_formula() {
    let host = Host::new(1);
    assert_eq!(host.gpulock("history --format CSV --by gpu").ok().trim(), "gpu,jobs,gpu_hours,idle_gpu_hours");
    host.write("history/history-v1.0.a.jsonl", line(1, "01T01", Some("01T04"), "=1+1,\"a\"\nb"));
    let shown = host.gpulock("history --format csv").ok();
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(shown.as_bytes()).deserialize().map(Result::unwrap).collect();
    assert_eq!((rows.len(), &*rows[0]["note"], &*rows[0]["gpu_hours"]), (1, r#"'=1+1,"a"\nb"#, "6.000000"));
    assert_mentions(&host.gpulock("history --format csv --by gpu").ok(), &["GPU-2,1,3.000000,"]);
    assert_eq!(rows[0]["idle_gpu_hours"], "");
}

#[test]
#[ignore = "needs root"]
fn a_user_is_chosen_by_name_or_uid() {
    let host = Host::new(1);
    host.write("history/history-v1.0.a.jsonl", line(1, "01T01", Some("01T02"), "root's"));
    let alices = host.write("history/history-v1.61001.a.jsonl", line(2, "01T01", Some("01T02"), "alice's"));
    std::os::unix::fs::chown(alices, Some(ALICE), None).unwrap();
    assert_eq!((notes(&host, "--user Root"), notes(&host, "--user 61001")), (json!(["root's"]), json!(["alice's"])));
    assert_mentions(&host.gpulock("history --user no-such-name").fails(125), &["no such user"]);
}
