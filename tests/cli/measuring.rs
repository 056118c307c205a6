//! What each reservation has made of its GPUs, in every report.

use crate::support::*;

/// A job on two GPUs that has memory on both, and works on the first. Its `--reclaim-after` makes the readings quick.
fn half_used(host: &Host) -> (Job, String) {
    host.set_kernels(0, 80);
    host.set_kernels(1, 0);
    let mut job = host.run("--gpus 2 --reclaim-after 2").start();
    let id = job.id();
    host.change(|machine| machine.clients = vec![(0, job.pid, 20000, COMPUTE), (1, job.pid, 300, COMPUTE)]);
    host.await_readings(&id, 2);
    eventually("the second is idle", || host.reservation(job.pid)["use"][1]["idle_seconds"].as_f64() > Some(0.0));
    (job, id)
}

#[track_caller]
fn assert_half_used(host: &Host, used: &Value) {
    assert_eq!(column(used, "gpu"), json!([host.uuid(0), host.uuid(1)]));
    assert_eq!(column(used, "utilization"), json!([80.0, 0.0]));
    assert_eq!(column(used, "peak_memory_mib"), json!([20000, 300]));
    assert!(used[0]["idle_seconds"] == 0.0 && used[1]["idle_seconds"].as_f64() > Some(0.0), "{used}");
}

#[test]
fn a_job_that_works_on_one_of_its_gpus_is_plain_to_see() {
    let host = Host::new(2);
    let (mut job, id) = half_used(&host);
    let reservation = host.reservation(job.pid);
    assert_half_used(&host, &reservation["use"]);
    assert_eq!(reservation["idle_since"], Value::Null);
    assert_eq!(host.gpulock("status").ok().matches("(idle ").count(), 1);
    let metrics = host.gpulock("status --format prometheus").ok();
    assert!(metrics.lines().any(|line| line.starts_with("gpulock_idle_reserved_gpus{user=") && line.ends_with(" 1")));

    // The peak stays, though the memory is freed.
    host.clear_gpus();
    host.await_readings(&id, 2);
    job.finish();
    let entry = host.ended(&id);
    assert_half_used(&host, &entry["use"]);
    assert_mentions(&host.gpulock("history").ok(), &["0-80%", "19.6GiB", "(used 1 of 2 GPUs)"]);
    assert_mentions(&host.gpulock("history --since 7d --by user").ok(), &["IDLE", &id]);

    let idle_hours = entry["use"][1]["idle_seconds"].as_f64().unwrap() / 3600.0;
    let by_gpu = column(&host.gpulock("history --by gpu --json").json()["totals"], "idle_gpu_hours");
    assert!(by_gpu[0] == 0.0 && (by_gpu[1].as_f64().unwrap() - idle_hours).abs() < 2e-5, "{by_gpu}");
    for args in ["history --format csv", "history --by user --format csv"] {
        let csv = host.gpulock(args).ok();
        let last_column: Vec<_> = csv.lines().map(|line| line.rsplit(',').next().unwrap()).collect();
        assert_eq!(last_column, ["idle_gpu_hours", &format!("{:.6}", by_gpu[1].as_f64().unwrap())]);
    }
}

#[test]
fn a_job_is_idle_until_any_of_its_gpus_works() {
    let host = Host::new(2);
    let mut job = host.run("--gpus 2 --reclaim-after 2").start();
    eventually("it is idle", || host.reservation(job.pid)["idle_since"].is_string());
    host.set_kernels(1, 1);
    host.await_readings(&job.id(), 2);
    assert_eq!(host.reservation(job.pid)["idle_since"], Value::Null);
    let worked_at = jiff::Timestamp::now();
    host.await_readings(&job.id(), 2);
    host.set_kernels(1, 0);
    let since = poll(|| Some(host.reservation(job.pid)["idle_since"].take()).filter(Value::is_string));
    assert!(time(&since.unwrap()) > worked_at);
}

#[test]
fn the_work_of_the_job_before_is_not_counted() {
    let host = Host::new(1);
    host.set_work(0, Work { burst_at: Some(jiff::Timestamp::now()), ..Work::default() });
    let mut job = host.run("--reclaim-after 2").start();
    host.await_readings(&job.id(), 2);
    assert_eq!(host.reservation(job.pid)["use"][0]["utilization"], 0.0);
}

#[test]
fn shares_nested_runs_slices_and_simulated_gpus_have_no_figures_and_never_give_way() {
    let mig = Card { mig: true, ..Card::default() };
    let host = Host::with(vec![Card::default(), Card::default(), mig, Card { parent: Some(2), ..Card::default() }]);
    host.set_kernels(0, 0);
    let start = |request: &str| host.run("--reclaim-after 0.1").words(request);
    let simulated = start("--simulate 1").start();
    let (share, slice) = (start("-d 1 --share 1").start(), start("-d 2:0").start());
    let mut outer = host.run("-d 0").start();
    let nested = start("").within(&mut outer).start();
    host.await_readings(&outer.id(), 2);
    for job in [share, slice, nested] {
        let reservation = host.reservation(job.pid);
        assert_eq!((&reservation["use"], &reservation["idle_since"]), (&Value::Null, &Value::Null), "{reservation}");
    }
    assert_eq!(host.gpulock("status --json --simulate 1").json()["reservations"][0]["use"], Value::Null);
    host.run("--simulate 1 --timeout 0.5 true").fails(75);
    drop(simulated);
}

#[test]
fn what_the_driver_does_not_say_is_null() {
    let host = Host::with(vec![Card { total_mib: None, ..Card::default() }; 2]);
    host.set_work(0, Work { error: UNKNOWN_ERROR, ..Work::default() });
    host.set_kernels(1, 5);
    let mut job = host.run("--gpus 2 --reclaim-after 2").start();
    host.put_on_gpu(1, job.pid);
    host.await_readings(&job.id(), 2);
    let used = host.reservation(job.pid)["use"].take();
    assert_eq!(column(&used, "utilization"), json!([null, 5.0]));
    assert_eq!((&used[0]["idle_seconds"], &used[1]["peak_memory_mib"]), (&json!(0.0), &json!(500)));
}

#[test]
fn a_reading_that_hangs_does_not_delay_the_release() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let id = job.id();
    eventually("the launch's helper goes", || host.processes_named("gpulock-driver").is_empty());
    host.change(|machine| machine.hang = Some("work"));
    eventually("the keeper asks", || !host.processes_named("gpulock-driver").is_empty());
    job.finish();
    host.ended(&id);
    host.falls_quiet();
    assert!(!host.is_locked(0));
}

#[test]
fn measuring_goes_on_after_a_card_has_failed_at_the_first_reading() {
    let host = Host::new(1);
    let mut job = host.run("--reclaim-after 2").start();
    host.change(|machine| machine.cards[0].error = UNKNOWN_ERROR);
    let calls = host.driver_calls();
    eventually("the keeper meets the error", || host.driver_calls() > calls + 2);
    host.change(|machine| machine.cards[0].error = 0);
    host.await_readings(&job.id(), 2);
}

#[test]
fn a_label_stays_short_however_many_readings_there_are() {
    let host = Host::new(8);
    let mut job = host.run("--gpus 8 --reclaim-after 0.1").start();
    host.await_readings(&job.id(), 12);
    assert!(host.label(&mut job).metadata().unwrap().len() < 12 * 1024);
}

#[test]
fn the_figures_outlast_a_killed_keeper() {
    let host = Host::new(2);
    let (job, _) = half_used(&host);
    let entry = || host.gpulock("history --json").json()["entries"][0].take();
    let idle_seconds = || entry()["use"][1]["idle_seconds"].as_f64();
    let first = poll(idle_seconds);
    eventually("they are written again", || idle_seconds() > first);
    kill(host.keeper(job.pid));
    host.power_cut();
    assert_half_used(&host, &entry()["use"]);
    let file = host.read(&format!("history/{}", names_in(host.path("history"))[0]));
    assert_eq!(file.matches("use_of").count(), 1, "{file}");
}

#[test]
fn a_submitted_job_has_the_figures_of_its_last_try() {
    let host = Host::new(1);
    host.set_kernels(0, 40);
    let job = host.accept(host.submit(""));
    eventually("it is measured", || host.job(&job.id)["use"][0]["utilization"] == 40.0);
    job.exit_with(0);
    host.wait_for(&job).ok();
    assert_eq!(host.job(&job.id)["use"], host.ended(&job.id)["use"]);
    assert_mentions(&host.gpulock("jobs").ok(), &["USE", "PEAK", "40%"]);
    assert_mentions(&host.gpulock("jobs").arg(&job.id).ok(), &["GPU 0: 40%, peak 0MiB, idle 0s"]);

    // A share is not measured.
    job.exit_with(0);
    host.gpulock("rerun --share 0.5").arg(&job.id).ok();
    host.wait_for(&job).ok();
    assert_eq!(host.job(&job.id)["use"], Value::Null);
    host.falls_quiet();
    host.gpulock("jobs --clear").ok();
    assert!(names_in(host.record_folder()).iter().all(|name| !name.contains(&job.id)));
}

#[test]
fn odd_figures_in_the_history_cost_no_entry_and_never_exceed_its_hours() {
    let host = Host::new(1);
    let line = |number: usize, used: Value| {
        let (started, ended) = ("2020-01-01T00:00:00Z", "2020-01-01T01:00:00Z");
        json!({"v": 1, "id": format!("{number:012}"), "command": "sh", "gpus": ["GPU-1"], "ids": ["0"],
            "queued": started, "started": started, "ended": ended, "use": used})
        .to_string()
    };
    let idle = |seconds: f64| json!({"gpu": "GPU-1", "idle_seconds": seconds});
    let odd = [Value::Null, json!("later"), json!([idle(-1.0)]), json!([idle(1e300)]), json!([idle(9e4), idle(9e4)])];
    let lines: Vec<_> = odd.into_iter().enumerate().map(|(number, used)| line(number, used)).collect();
    host.write("history/history-v1.0.other.jsonl", lines.join("\n"));
    let totals = |period: &str| host.gpulock("history --json --by user").words(period).json()["totals"][0].take();
    assert_eq!((&totals("")["gpu_hours"], &totals("")["idle_gpu_hours"]), (&json!(5.0), &json!(1.0)));
    assert_eq!(totals("--since 2020-01-01T00:30:00Z")["idle_gpu_hours"], 0.5);
}

#[test]
fn doctor_says_if_the_driver_cannot_show_a_gpu_to_be_idle() {
    let host = Host::new(1);
    assert_mentions(&host.gpulock("doctor").ok(), &["shows how much each GPU works"]);
    host.change(|machine| machine.quirks.push("no_samples"));
    assert_mentions(&host.gpulock("doctor").ok(), &["no samples of the work on GPU 0"]);
}
