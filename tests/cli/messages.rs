//! What waiters and errors say: short, and enough to act on.

use crate::support::*;

#[track_caller]
fn only_reason(host: &Host) -> String {
    host.status()["queue"][0]["reason"].as_str().unwrap().to_owned()
}

#[test]
fn a_waiter_says_when_it_expects_to_start() {
    let host = Host::new(1);
    let _holder = host.run("--time-limit 32d30m").start();
    let _waiters = [
        ("--time-limit 2h", "; expected to start in 32d0h\n"),
        ("", "; 1 ahead in the queue; expected to start in 32d2h\n"),
        ("", "; 2 ahead in the queue; start time unknown\n"),
    ]
    .map(|(request, ending)| {
        let mut waiter = host.enqueue(host.run(request));
        waiter.says(ending);
        waiter
    });
}

#[test]
fn a_waiter_expects_no_start_on_a_gpu_that_is_in_outside_use() {
    let host = Host::new(1);
    host.put_on_gpu(0, i32::MAX);
    host.enqueue(host.run("")).says("; start time unknown\n");
}

#[test]
fn a_waiter_expects_no_start_on_a_gpu_that_plain_flock_has() {
    let host = Host::new(2);
    let _holders = [host.run("--devices 0 --time-limit 1h").start(), host.flock("", 1)];
    host.enqueue(host.run("--gpus 2")).says("; start time unknown\n");
}

#[test]
fn a_job_expects_no_start_on_its_own_gpu() {
    let host = Host::new(2);
    let mut job = host.run("--time-limit 1h").start();
    host.enqueue(host.run("--gpus 2").within(&mut job).unset(MASK)).says("; start time unknown\n");
}

#[test]
fn the_live_line_says_when_it_expects_to_start() {
    let host = Host::new(1);
    let _holder = host.run("--time-limit 3d30m").start();
    let mut terminal = Terminal::new();
    let _waiter = terminal.call(&host, "gpulock run true").spawn();
    terminal.shows("s, expected to start in 3d0h");
}

#[test]
fn a_reason_sums_up_many_holders() {
    let host = Host::new(12);
    let _holders: Vec<_> = (0..6).map(|_| host.run("--gpus 2").start()).collect();
    let _waiter = host.enqueue(host.run(""));
    let user = host.status()["queue"][0]["user"].as_str().unwrap().to_owned();
    assert_eq!(only_reason(&host), format!("12 GPUs are held by 6 jobs of {user}"));
}

#[test]
fn a_reason_leaves_out_a_gpu_that_has_room_for_the_share() {
    let host = Host::new(2);
    let holders = [host.run("--devices 0").start(), host.run("--devices 1 --share 0.1").start()];
    let _waiter = host.enqueue(host.run("--gpus 2 --share 0.2"));
    assert_mentions(&only_reason(&host), &["GPU 0 is held by", &format!("pid {})", holders[0].pid)]);
}

#[test]
fn a_reason_names_one_obstacle_and_counts_the_rest() {
    let host = Host::new(4);
    let _holder = host.run("").start();
    for (gpu, pid) in [(1, i32::MAX), (1, i32::MAX - 1), (1, i32::MAX - 2), (2, i32::MAX), (3, i32::MAX)] {
        host.put_on_gpu(gpu, pid);
    }
    let _waiter = host.enqueue(host.run(""));
    assert_eq!(only_reason(&host), "GPU 1 is busy, in use by pid 2147483647 and 2 more; 3 other GPUs are not free");
}

#[test]
fn a_reason_is_one_short_line_whatever_a_label_says() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    host.forge(&format!("{}.held", holder.id()), |label| label["job"]["command"] = json!("実験\n".repeat(200)));
    let _waiter = host.enqueue(host.run(""));
    let reason = only_reason(&host);
    assert_mentions(&reason, &["GPU 0 is held by", &format!("pid {})", holder.pid)]);
    assert!(reason.chars().count() <= 120 && !reason.contains('\n'), "{reason}");
}

#[test]
fn nonblock_suggests_a_timeout_only_where_a_preemption_would_help() {
    let host = Host::new(2);
    let _holders = [host.run("--preemptible").start(), host.run("").start()];
    assert_mentions(&host.run("").must_wait(), &["--timeout"]);
    assert!(!host.run("--gpus 2").must_wait().contains("--timeout"));
    assert!(!host.run("--preemptible").must_wait().contains("--timeout"));
}

#[test]
fn long_durations_are_in_days() {
    let host = Host::new(1);
    host.configure("max_time_limit = '32d'");
    let refusal = host.run("--time-limit 400d12h").not_root().refused();
    assert_mentions(&refusal, &["a time limit of 400d12h is over", "Keep it to 32d in all"]);
}

#[test]
fn a_fault_in_the_settings_is_located_in_a_long_line() {
    let host = Host::new(1);
    host.configure(&format!("ignore_processes = [{}oops]", "'a', ".repeat(100)));
    assert_mentions(&host.run("").refused(), &["line 2, column 521", "oops]"]);
}

#[test]
fn an_error_quotes_only_a_little_of_a_long_value() {
    let host = Host::new(1);
    let check = |what: &str, call: Call, status| {
        let said = call.fails(status);
        assert!(said.len() < 600 && said.lines().count() < 8, "{what}: {said}");
    };
    for long in ["x".repeat(5000), "x y\n".repeat(1000) + "z", format!("GPU-{}", "0".repeat(5000))] {
        for option in [
            "run --gpus",
            "run --devices",
            "run --model",
            "run --share",
            "run --min-memory",
            "run --timeout",
            "run --note",
            "run --simulate",
            "run --dir",
            "submit --log",
        ] {
            check(option, host.gpulock(option).arg(&long).arg("true"), 125);
        }
        for words in ["", "status --format", "history --since", "history --user", "cancel", "wait", "extend", "release"]
        {
            check(words, host.gpulock(words).arg(&long), 125);
        }
        check("an option", host.run("").arg(format!("--{long}")), 125);
        for variable in [MASK, "GPULOCK_SIMULATE", "GPULOCK_DIR", "GPULOCK_CONFIG"] {
            check(variable, host.run("true").env(variable, &long), 125);
        }
        check("a program", host.run("").arg(format!("/nowhere/{}", &long[..3000])), 127);
        for settings in [format!("{long:?} = 1"), format!("dir = {long:?}"), format!("exclude = [{long:?}] x")] {
            let file = host.write("long.toml", &settings);
            check(&settings[..9], host.run("true").env("GPULOCK_CONFIG", file), 125);
        }
    }
}
