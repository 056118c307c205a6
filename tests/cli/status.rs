//! `gpulock status`, from real jobs to each format.

use crate::support::*;

const HOSTILE_NAME: &[u8] = b"Evil \"card\" \\ \x1b[2J";

#[track_caller]
fn assert_has(row: &Value, fields: Value) {
    for (field, value) in fields.as_object().unwrap() {
        assert_eq!(row.get(field), Some(value), "{field} in {row:#}");
    }
}

fn my_name() -> String {
    let uid = nix::unistd::getuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// One GPU in each state, and a waiter.
fn crowded_host() -> (Host, [Job; 3]) {
    let host = Host::new(5);
    host.change(|machine| {
        machine.cards[2].unowned_mib = 9000;
        machine.cards[3].error = GPU_LOST;
        machine.cards[4] = Card { name: HOSTILE_NAME, total_mib: None, ..Card::default() };
    });
    let whole = host.run("--note baseline --time-limit 2h").start();
    let share = host.run("--share 0.25").start();
    let waiter = host.enqueue(host.run("--devices 0,1 --share 0.5 --priority -2 --note sweep"));
    host.change(|machine| machine.clients.push((0, whole.pid, 4000, COMPUTE)));
    (host, [whole, share, waiter])
}

#[test]
fn json_has_every_promised_field() {
    let begun = jiff::Timestamp::now();
    let (host, [mut whole, _share, waiter]) = crowded_host();
    let (status, user, id) = (host.status(), my_name(), whole.id());
    let gpus = &status["gpus"];
    assert_has(&status, json!({"version": 1, "driver_error": null}));
    assert_eq!(column(gpus, "state"), json!(["reserved", "shared", "busy", "unavailable", "free"]));
    assert_has(&gpus[0], json!({"id": "0", "uuid": host.uuid(0), "name": "NVIDIA H100 80GB HBM3", "reason": null}));
    assert_has(&gpus[0], json!({"memory_total_mib": 81559, "memory_used_mib": 4000, "utilization": 90}));
    assert_has(&gpus[0]["processes"][0], json!({"pid": whole.pid, "user": user, "memory_mib": 4000}));
    assert_has(&gpus[0]["processes"][0], json!({"reservation": id, "outside": false}));
    assert_has(&gpus[3], json!({"uuid": null, "memory_used_mib": null, "utilization": null, "processes": []}));
    assert!(gpus[2]["reason"].is_string() && gpus[3]["reason"].is_string());

    let (first, queued) = (&status["reservations"][0], &status["queue"][0]);
    assert_has(first, json!({"id": id, "state": "running", "user": user, "pid": whole.pid, "command": "sh"}));
    assert_has(first, json!({"note": "baseline", "gpus": [host.uuid(0)], "share": null}));
    assert_has(&status["reservations"][1], json!({"note": null, "share": 0.25, "until": null}));
    assert_has(queued, json!({"user": user, "pid": waiter.pid, "command": "sh", "note": "sweep"}));
    assert_has(queued, json!({"count": 2, "share": 0.5, "priority": -2}));
    assert!(queued["id"].is_string() && is_alive(first["keeper_pid"].as_i64().unwrap() as i32));
    assert!([begun, time(&first["since"]), time(&queued["since"]), time(&first["until"])].is_sorted());
}

#[test]
fn a_process_is_attributed_by_descent_or_id_and_nobody_is_accused_on_a_guess() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let child = job.ask("(unset GPULOCK_ID; exec sleep 600) & echo $!").parse().unwrap();
    let (detached, intruder) = (host.call("env").within(&mut job).start(), host.shell());
    [child, detached.pid, intruder.pid, i32::MAX].into_iter().for_each(|pid| host.put_on_gpu(0, pid));

    let processes = &host.status()["gpus"][0]["processes"];
    assert_eq!(column(processes, "outside"), json!([false, false, true, null]));
    assert_eq!(column(processes, "reservation"), json!([job.id(), job.id(), null, null]));
}

#[test]
fn bare_gpulock_shows_the_table() {
    let (host, [whole, _share, _waiter]) = crowded_host();
    let table = host.gpulock("").ok();
    assert_mentions(&table, &["reserved", "shared", "busy", "unavailable", "WAITING", &whole.pid.to_string()]);
    assert!(!table.contains('\x1b'), "{table:?}");
}

#[test]
fn metrics_agree_with_the_state_and_leave_out_the_unknown() {
    let (host, _jobs) = crowded_host();
    let metrics = host.gpulock("status --format prometheus").ok();
    let state =
        |state, value| format!("gpulock_gpu_state{{gpu=\"0\",uuid=\"{}\",state=\"{state}\"}} {value}\n", host.uuid(0));
    assert_mentions(&metrics, &[&state("reserved", 1), &state("free", 0), "\ngpulock_queue_length 1\n"]);
    assert!(!metrics.contains("memory_used_bytes{gpu=\"4\"") && !metrics.contains('\x1b'), "{metrics}");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let (host, _jobs) = crowded_host();
    let check = "gpulock status --format prometheus >metrics && promtool check metrics <metrics 2>&1";
    assert_eq!(host.sh(check).ok(), "");
    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_eq!(host.sh(check).ok(), "");
    assert_mentions(&host.read("metrics"), &["gpulock_driver_up 0"]);
}

#[test]
fn looking_makes_nothing_and_never_fails_a_nonblock() {
    let host = Host::new(1);
    host.status();
    assert!(!host.path("locks").exists());

    let _watchers = [(); 2].map(|()| host.sh("while gpulock status >/dev/null; do :; done").spawn());
    host.sh("for i in $(seq 40); do gpulock run --nonblock true || exit; done").ok();
}

#[test]
fn a_closed_pipe_is_no_error() {
    let host = Host::new(1);
    for args in
        ["status", "status --json", "status --format prometheus", "status --watch", "history", "doctor", "--help"]
    {
        let mut call = host.gpulock(args);
        call.command.stdout(closed_pipe());
        assert_eq!(call.exits(0).stderr(), "", "{args}");
    }
}

#[test]
fn a_full_disk_under_the_output_is_an_error() {
    let host = Host::new(1);
    assert_mentions(&host.sh("gpulock status --format prometheus >/dev/full").fails(125), &["No space"]);
}

#[test]
fn colour_is_for_terminals_that_do_not_refuse_it() {
    let host = Host::new(1);
    let mut terminal = Terminal::new();
    let mut is_coloured = |no_color| {
        terminal.call(&host, "sh -c").arg("gpulock status && echo END").env("NO_COLOR", no_color).exits(0);
        terminal.shows("END").contains('\x1b')
    };
    assert_eq!([is_coloured(""), is_coloured("1")], [true, false]);
}

#[test]
fn watch_redraws_in_place_and_leaves_the_terminal_as_it_was() {
    for ending in [None, Some(SIGTERM)] {
        let host = Host::new(1);
        let mut terminal = Terminal::new();
        let modes = terminal.modes();
        let mut watch = terminal.call(&host, "gpulock status --watch").spawn();
        assert_mentions(&terminal.shows("free"), &["\x1b[?1049h"]);
        assert_ne!(terminal.modes(), modes);

        let _job = host.run("").start();
        let redrawn = terminal.shows("reserved");
        assert!(redrawn.contains("\x1b[H") && !redrawn.contains("\x1b[2J"), "{redrawn:?}");
        match ending {
            Some(signal) => watch.end_with(signal),
            None => {
                terminal.press("q");
                watch.exits(0);
            }
        }
        assert_mentions(&terminal.shows("\x1b[?1049l"), &["\x1b[?25h"]);
        assert_eq!(terminal.modes(), modes);
    }
}

#[test]
fn watch_says_so_and_can_be_left_while_the_driver_hangs() {
    let host = Host::new(1);
    host.configure("driver_timeout = '1h'");
    host.change(|machine| machine.hang = Some("query"));
    let mut terminal = Terminal::new();
    let mut watch = terminal.call(&host, "gpulock status --watch").spawn();
    terminal.shows("waiting for the NVIDIA driver");
    terminal.press("q");
    watch.exits(0);
}

#[test]
#[ignore = "needs tmux"]
fn in_tmux_watch_follows_a_resize_and_ctrl_c_brings_the_screen_back() {
    let host = Host::new(1);
    // Its command line is too long for 80 columns.
    let _job = host.run("").start();
    let tmux = |args| host.call("tmux -u -f /dev/null -S tmux.socket").words(args).env("SHELL", "/bin/sh");
    let screen = || tmux("capture-pane -p").ok();
    let is_wide = || screen().lines().any(|line| line.chars().count() > 80);
    tmux("new-session -d -x 80 -y 24").arg("echo before; trap : INT; gpulock status --watch; echo after; cat").ok();
    eventually("the table shows", || screen().contains("reserved"));
    assert!(!screen().contains("before") && !is_wide());

    tmux("resize-window -x 200").ok();
    eventually("the table widens", is_wide);
    // Back again, because tmux 3.3 garbles the old screen after any program that leaves wider lines behind.
    tmux("resize-window -x 80").ok();
    eventually("the table narrows", || screen().contains('…'));
    tmux("send-keys C-c").ok();
    eventually("the old screen is back", || screen().replace("^C", "").split_whitespace().eq(["before", "after"]));
}

#[test]
fn a_sweep_is_folded_in_the_table_and_listed_in_full_by_mine() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let submit = |seed| host.submit(&format!("echo seed-{seed}")).ok();
    let shown = |options: &str| host.gpulock("status").words(options).env("COLUMNS", "200").ok();
    let mut ids: Vec<_> = (0..5).map(submit).collect();
    assert_eq!(shown("").matches("echo seed-").count(), 5);
    ids.push(submit(5));
    assert_eq!(shown("").matches("echo seed-").count(), 3);
    assert_mentions(&shown(""), &["3 more waiters"]);
    assert_eq!(host.queued_ids(), ids);
    assert_mentions(&shown("--mine"), &ids.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
#[ignore = "needs root"]
fn mine_leaves_out_other_users_jobs_and_keeps_the_places() {
    let host = Host::for_many_users(2);
    let mut jobs = [ALICE, BOB].map(|user| host.run("").user(user).start());
    let waiters = [ALICE, BOB].map(|user| host.enqueue(host.run("").user(user)));
    let mine = host.gpulock("status --mine --json").user(BOB).json();
    assert_eq!(column(&mine["reservations"], "pid"), json!([jobs[1].pid]));
    assert_eq!(column(&mine["queue"], "pid"), json!([waiters[1].pid]));
    let table = host.gpulock("status --mine").user(BOB).ok();
    assert_mentions(&table, &[&jobs[1].id(), &format!("\n2        {}", host.queued_ids()[1])]);
    assert!(!table.contains(&jobs[0].id()), "{table}");
}
