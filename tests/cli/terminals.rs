//! Jobs that start tmux or screen, whose servers also serve others.

use crate::support::*;

struct Program {
    /// Each is followed by a shell line to run.
    start: &'static str,
    open_window: &'static str,
}

const TMUX: Program =
    Program { start: "tmux -f /dev/null -S socket new -d sh -c", open_window: "tmux -S socket new -d sh -c" };
const SCREEN: Program = Program { start: "screen -dmS lab sh -c", open_window: "screen -S lab -X screen sh -c" };

/// Returns the pid of what runs in the new window.
fn window(host: &Host, call: Call, name: &str) -> i32 {
    std::fs::create_dir_all(host.path("screens")).unwrap();
    chmod(host.path("screens"), 0o700);
    // Without a `$`, which screen would expand.
    host.write("window", format!("echo $$ >{}; exec sleep 600", host.path(name).display()));
    call.arg(format!("exec sh {}", host.path("window").display())).env("SCREENDIR", host.path("screens")).ok();
    poll(|| std::fs::read_to_string(host.path(name)).ok()?.trim().parse().ok()).unwrap()
}

impl Program {
    fn keeps_the_gpu_and_spares_later_windows(&self) {
        let host = Host::new(1);
        let own = window(&host, host.run(self.start), "own");
        host.run("").must_wait();
        let [editor, trainer] = ["editor", "trainer"].map(|name| window(&host, host.call(self.open_window), name));
        host.put_on_gpu(0, trainer);

        let id = host.status()["reservations"][0]["id"].as_str().unwrap().to_owned();
        host.gpulock("release --force").arg(id).ok();
        assert_eq!([own, editor, trainer].map(is_alive), [false, true, false]);
        assert!(!host.is_locked(0));
        window(&host, host.call(self.open_window), "the-server-still-serves");
    }

    fn ends_whole_without_later_windows(&self) {
        let host = Host::new(1);
        window(&host, host.run(self.start), "own");
        host.gpulock("release --force").arg(host.status()["reservations"][0]["id"].as_str().unwrap()).ok();
        host.falls_quiet();
    }
}

#[test]
#[ignore = "needs tmux"]
fn a_detached_tmux_keeps_the_gpu_and_its_later_windows_are_spared() {
    TMUX.keeps_the_gpu_and_spares_later_windows();
    TMUX.ends_whole_without_later_windows();
}

#[test]
#[ignore = "needs screen"]
fn a_detached_screen_keeps_the_gpu_and_its_later_windows_are_spared() {
    SCREEN.keeps_the_gpu_and_spares_later_windows();
    SCREEN.ends_whole_without_later_windows();
}

#[test]
fn a_job_that_was_started_in_a_window_is_ended_like_any_other() {
    let host = Host::new(1);
    let run = host.run("--time-limit 100ms sleep 600").env("TMUX", "/tmp/socket,77,0").env("TMUX_PANE", "%5");
    run.spawn().dies_of(SIGTERM);
    let run = host.run("--time-limit 100ms env WINDOW=512 sleep 600").env("STY", "77.lab").env("WINDOW", "0");
    run.spawn().dies_of(SIGTERM);
}

#[test]
#[ignore = "needs tmux"]
fn tmux_as_the_command_is_warned_of() {
    let host = Host::new(1);
    assert_mentions(&host.run("tmux -V").exits(0).stderr(), &["outside this reservation"]);
    assert_eq!(host.run("--quiet tmux -V").exits(0).stderr(), "");
}

#[test]
#[ignore = "needs tmux"]
fn invariant_02_a_run_in_a_later_window_does_not_share_the_jobs_gpu() {
    let host = Host::new(2);
    window(&host, host.run(TMUX.start), "own");
    host.call(TMUX.open_window).arg("gpulock run --nonblock true 2>said; echo $? >>said").ok();
    let said = poll(|| std::fs::read_to_string(host.path("said")).ok().filter(|said| said.ends_with("\n75\n")));
    assert_mentions(&said.unwrap(), &["started its server"]);
}

#[test]
#[ignore = "needs tmux"]
fn a_spared_window_keeps_the_gpu_while_the_driver_cannot_tell() {
    let host = Host::new(1);
    let own = window(&host, host.run(TMUX.start), "own");
    let later = window(&host, host.call(TMUX.open_window), "later");
    let id = host.status()["reservations"][0]["id"].as_str().unwrap().to_owned();
    host.change(|machine| machine.quirks = vec!["no_lists"]);
    let _force = host.gpulock("release --force").arg(&id).spawn();
    eventually("the job's own window ends", || !is_alive(own));
    host.assert_stays_reserved();
    host.gpulock("release").arg(&id).ok();
    assert!(is_alive(later) && !host.is_locked(0));
}

#[test]
#[ignore = "needs tmux"]
fn without_a_keeper_a_spared_server_is_named_with_what_ending_it_costs() {
    let host = Host::new(1);
    let own = window(&host, host.run(TMUX.start), "own");
    let later = window(&host, host.call(TMUX.open_window), "later");
    let row = host.status()["reservations"][0].clone();
    kill(row["keeper_pid"].as_i64().unwrap() as i32);
    let complaint = host.gpulock("cancel").arg(row["id"].as_str().unwrap()).fails(125);
    assert_eq!([own, later].map(is_alive), [false, true]);
    let server = proc_status(later, "PPid").unwrap();
    assert_mentions(&complaint, &["with those windows", &format!("kill {server}\n")]);
}
