//! Jobs that are so deep in the queue that they have no process.

use crate::support::*;

const UNPARKED: usize = 100;
const NOTE_TURN: &str = "sh -c 'echo $I >>order'";

/// GPU 0 is held, and as many jobs wait for it as have a process. They note their turns.
fn deep_queue(gpus: usize) -> (Host, Job, Vec<String>) {
    let host = Host::new(gpus);
    let holder = host.run("-d 0").start();
    let ids = host.sweep(UNPARKED, &format!("-d 0 {NOTE_TURN}"));
    (host, holder, ids)
}

fn numbers(range: std::ops::RangeInclusive<usize>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

#[test]
fn they_are_listed_cancelled_moved_and_served_in_order_like_any_other() {
    let (host, mut holder, first) = deep_queue(1);
    let before = host.processes_named("gpulock-submit").len();
    let deep = host.sweep(30, "-d 0 --note 'lr sweep' sh -c 'echo $((I + 100)) >>order' secret");
    assert_eq!(host.processes_named("gpulock-submit").len(), before + 1);
    assert_eq!((host.queued_ids(), host.parked_ids()), ([&first[..], &deep].concat(), deep.clone()));
    let queue = host.status()["queue"].take();
    for field in ["user", "command", "count", "gpus", "priority", "reason", "stopped", "preemptible"] {
        assert_eq!(queue[129][field], queue[0][field], "{field}");
    }
    assert_eq!(queue[129]["note"], "lr sweep");
    assert_eq!(host.sh("grep -rl -D skip secret locks; true").ok(), "");
    assert_mentions(&host.gpulock("status --format prometheus").ok(), &["gpulock_queue_length 130"]);

    host.gpulock("cancel").arg(&deep[9][..8]).ok();
    assert_eq!((&host.job(&deep[9])["state"], host.queued_ids().len()), (&json!("cancelled"), 129));
    host.gpulock("rerun --next").arg(&deep[29]).ok();
    assert_eq!(host.queued_ids()[0], deep[29]);
    host.gpulock("cancel").args(&first[50..55]).ok();
    eventually("the first hundred have a pid again", || host.parked_ids() == [&deep[5..9], &deep[10..29]].concat());

    let mut wait = host.gpulock("wait").arg(&deep[28]).spawn();
    holder.finish();
    wait.exits(0);
    let expected = [130..=130, 1..=50, 56..=109, 111..=129].map(numbers).concat();
    assert_eq!(host.words_in("order"), expected);
    host.falls_quiet();
    assert_eq!((host.records(), names_in(host.record_folder().join("live"))), (vec![], vec![]));
}

#[test]
fn no_later_request_passes_them_if_they_are_woken_more_slowly_than_they_run() {
    let host = Host::new(4);
    let mut holder = host.run("-g all").start();
    host.sweep(UNPARKED + 150, NOTE_TURN);
    let mut later = host.enqueue(host.run("-g all"));
    holder.finish();
    later.starts();
    assert_eq!(host.words_in("order").len(), UNPARKED + 150);
}

#[test]
fn a_stopped_backlog_is_passed_like_a_stopped_waiter() {
    let (host, mut holder, _) = deep_queue(1);
    let deep = host.sweep(2, "-d 0 true");
    let mut later = host.enqueue(host.run(""));
    let backlog = host.backlogs()[0];
    stop(backlog);
    holder.finish();
    later.starts();
    later.finish();
    signal(backlog, SIGCONT);
    host.gpulock("wait").args(&deep).ok();
}

#[test]
fn one_that_could_start_or_must_give_up_does_so_on_time() {
    let (host, _holder, _) = deep_queue(2);
    host.sweep(2, "-d 0 true");
    host.gpulock("wait").arg(host.submit("true").ok()).ok();
    host.submit("-d 0 --nonblock true").fails(75);
    host.submit("-d 0 no-such-program").fails(127);
    let impatient = host.submit("-d 0 --timeout 1 true").ok();
    assert_mentions(&host.gpulock("wait").arg(&impatient).fails(75), &["within 1s"]);

    // A second class has its own front, and moves while the first is stuck.
    let mut other = host.run("-d 1").start();
    let ids = host.sweep(8, &format!("-d 1 {NOTE_TURN}"));
    assert_eq!(host.parked_ids()[2..], ids[2..]);
    other.finish();
    host.gpulock("wait").args(&ids).ok();
    assert_eq!(host.words_in("order"), numbers(1..=8));
}

#[test]
fn waiters_that_were_rerun_for_another_gpu_no_longer_count_as_ahead() {
    let (host, mut holder, first) = deep_queue(2);
    let other = host.accept(host.submit("-d 1"));
    // This keeps the backlog alive.
    host.submit("--after").args([&other.id, "true"]).ok();
    let parked = host.sweep(1, &format!("-d 0 {NOTE_TURN}"));
    host.gpulock("cancel").args(&parked).args(&first).ok();
    host.gpulock("rerun -d 1").args(&first).ok();
    holder.finish();
    host.gpulock("wait").args(host.sweep(1, "-d 0 true")).ok();
}

#[test]
fn a_shorter_limit_is_not_parked_behind_longer_ones_because_it_may_pass_them() {
    let host = Host::new(2);
    let _holder = host.run("--time-limit 1h").start();
    let mut other = host.run("").start();
    host.submit("-g 2 true").ok();
    host.sweep(UNPARKED + 5, "--time-limit $((i + 120))m true");
    let short = host.submit("--time-limit 10m true").ok();
    assert_eq!(host.parked_ids().len(), 6);
    other.finish();
    host.gpulock("wait").arg(&short).ok();
}

#[test]
fn each_runs_in_the_surroundings_that_it_was_submitted_in() {
    let (host, mut holder, _) = deep_queue(1);
    host.write(
        "sub/show",
        "nice; ulimit -n; umask; pwd; ionice; echo $ODD; exec grep -E 'Cpus_allowed:|Sig(Ign|Blk)' /proc/self/status",
    );
    let prefixes = [
        "",
        "nice -n 5",
        "prlimit --nofile=333",
        "taskset 1",
        "ionice -c 3",
        "nohup",
        "env --block-signal=USR2,RTMIN+2 ODD=1",
    ];
    for (at, prefix) in prefixes.iter().enumerate() {
        let submit = format!("{prefix} gpulock submit -d 0 --log parked{at} sh show");
        host.sh(&format!("cd sub; umask 0{at}7; {prefix} sh show >direct{at}; {submit}")).ok();
    }
    assert_eq!(host.parked_ids().len(), prefixes.len());
    holder.finish();
    host.gpulock("wait --mine").ok();
    for (at, prefix) in prefixes.iter().enumerate() {
        let shown = |name: &str| -> Vec<String> {
            let text = host.read(&format!("sub/{name}{at}"));
            text.lines().filter(|line| !line.starts_with("gpulock:")).map(str::to_owned).collect()
        };
        assert_eq!(shown("parked"), shown("direct"), "{prefix}");
    }
}

#[test]
fn a_killed_backlog_or_a_power_cut_loses_none_and_resume_keeps_their_order() {
    let (host, _holder, first) = deep_queue(1);
    let deep = host.sweep(20, "-d 0 sh -c 'echo $((I + 100)) >>order'");
    for how in [SIGKILL, SIGTERM] {
        let [backlog] = host.backlogs()[..] else { panic!("one process has them all") };
        let mut wait = host.gpulock("wait").arg(&deep[5]).spawn();
        signal(backlog, how);
        wait.exits(125);
        assert_eq!(host.job_states(), ["waiting ".repeat(UNPARKED), "paused ".repeat(20)].concat().trim());
        assert_eq!(host.queued_ids(), first);
        assert_eq!(host.gpulock("resume").ok(), deep.join("\n"));
        assert_eq!(host.parked_ids(), deep);
    }
    host.power_cut();
    let mut holder = host.run("").start();
    assert_eq!(host.gpulock("resume").ok(), [first, deep.clone()].concat().join("\n"));
    assert_eq!((host.parked_ids(), host.gpulock("resume").ok()), (deep, String::new()));
    holder.finish();
    host.gpulock("wait --mine").ok();
    assert_eq!(host.words_in("order"), numbers(1..=120));
}

#[test]
fn a_stopped_backlog_holds_up_no_submit_and_a_lost_list_comes_back() {
    let (host, mut holder, _) = deep_queue(1);
    let mut deep = host.sweep(2, "-d 0 true");
    let stopped = host.backlogs()[0];
    stop(stopped);
    deep.extend(host.sweep(2, "-d 0 true"));
    signal(stopped, SIGCONT);
    host.sh("rm locks/v1/labels/backlog.*").ok();
    eventually("all are listed", || host.parked_ids() == deep);
    holder.finish();
    host.gpulock("wait --mine").ok();
    assert!(deep.iter().all(|id| host.job(id)["tries"] == 1));
}

#[test]
fn a_retry_at_the_back_of_a_long_queue_is_parked_too() {
    let host = Host::new(1);
    let failing = host.accept(host.submit("--retries 1"));
    let blocker = host.accept(host.submit(""));
    host.sweep(UNPARKED, "true");
    failing.exit_with(3);
    eventually("it is parked", || host.parked_ids() == [&*failing.id]);
    blocker.exit_with(0);
    failing.exit_with(4);
    host.wait_for(&failing).fails(4);
    assert_eq!(failing.tries(), 2);
}

#[test]
fn one_whose_log_or_folder_cannot_be_found_again_is_not_parked_or_is_paused() {
    let (host, mut holder, _) = deep_queue(1);
    host.submit("-d 0 --log /dev/stderr true").ok();
    let lost = host.sh("mkdir sub; cd sub; gpulock submit -d 0 --log ../log touch ../ran").ok();
    assert_eq!(host.parked_ids(), [&*lost]);
    std::fs::remove_dir(host.path("sub")).unwrap();
    holder.finish();
    assert_mentions(&host.gpulock("wait").arg(&lost).fails(125), &["paused", "has been deleted"]);
    assert!(!host.path("ran").exists());
}

#[test]
fn broken_settings_pause_none_of_them() {
    let (host, mut holder, first) = deep_queue(1);
    let deep = host.sweep(3, "-d 0 true");
    host.configure("no such = key");
    holder.finish();
    eventually("the first hundred run", || host.words_in("order").len() == first.len());
    let own = host.write("own.toml", "");
    assert_eq!(host.run("true").env("GPULOCK_CONFIG", own).ok(), "");
    host.configure("");
    host.gpulock("wait").args(&deep).ok();
}

#[test]
fn nested_ones_keep_their_parent_and_end_with_it() {
    for is_cancelled in [false, true] {
        let host = Host::new(1);
        let mut outer = host.run("").start();
        let mut inner = host.run("").within(&mut outer).start();
        let ids = host.sweep_call(UNPARKED + 3, "sh -c 'echo $GPULOCK_PARENTS >>parents'").within(&mut outer).ok();
        assert_eq!(host.parked_ids().len(), 3);
        let id = outer.id();
        if is_cancelled {
            host.gpulock("cancel").arg(&id).ok();
            host.gpulock("wait").args(ids.lines()).fails(143);
            assert_eq!(host.job_states(), "cancelled ".repeat(UNPARKED + 3).trim());
        } else {
            outer.finish();
            inner.finish();
            host.gpulock("wait --mine").ok();
            assert_eq!(host.words_in("parents"), vec![id; UNPARKED + 3]);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn others_see_them_and_pass_them_and_only_root_can_cancel_one() {
    let host = Host::for_many_users(1);
    let mut holder = host.run("").start();
    let first = host.accept(host.submit("").user(ALICE));
    host.sweep_call(UNPARKED + 2, "true").user(ALICE).ok();
    let deep = host.parked_ids();
    let mut colleague = host.run("").user(BOB).submit();
    colleague.says("or more in the queue");
    let seen = host.gpulock("status --json").user(BOB).json();
    assert_eq!((&seen["queue"][1]["pid"], &seen["queue"][103]["id"]), (&json!(colleague.pid), &json!(deep[2])));
    assert_mentions(&host.gpulock("cancel").arg(&deep[0]).user(BOB).fails(125), &["belongs to"]);
    host.gpulock("cancel").arg(&deep[0][..8]).ok();
    assert_eq!(host.parked_ids(), deep[1..]);

    holder.finish();
    first.exit_with(0);
    colleague.starts();
    colleague.finish();
    assert_mentions(&host.gpulock("wait --mine").user(ALICE).fails(143), &[&deep[0], "cancelled by root"]);
}

#[test]
fn invariant_12_a_forged_list_keeps_no_gpu_and_sends_no_escapes() {
    let host = Host::new(1);
    host.run("true").ok();
    let _lifeline = lifeline(host.path("locks/v1/queue/backlog.0"));
    let job = json!({"job": {"id": "0123456789ab", "at": 1, "of": 7, "run": "\u{1b}[2J", "note": "\u{1b}]0;x"}});
    host.write("locks/v1/labels/backlog.0", format!("{{\"left\":3}}\n{job}\n{{\"job\":"));
    assert_eq!((host.parked_ids(), host.run("--nonblock").gets()), (vec!["0123456789ab".into()], "0".into()));
    assert!(!host.gpulock("status").ok().contains('\u{1b}'));
}
