//! `guard` ends an intruder when told to, and nobody else, whatever is in the lock folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::support::*;

/// With a /run of this host's own, for what it remembers.
fn guard(host: &Host, options: &str) -> String {
    let script = format!("mkdir -p run && mount -n --bind run /run && exec gpulock guard {options}");
    host.call("unshare --mount --propagation private sh -c").arg(script).ok()
}

/// The guard doubts an order of events that is closer than this.
fn let_time_pass() {
    let start = Instant::now();
    eventually("the clocks move on", || start.elapsed() > Duration::from_millis(200));
}

/// Returns once the reservation is complete, and clearly older than whatever comes next.
fn reserve(host: &Host, user: u32, request: &str) -> Job {
    let job = host.run(request).user(user).start();
    eventually("it has a keeper", || host.reservation(job.pid)["keeper_pid"].is_number());
    let_time_pass();
    job
}

fn on_gpu(host: &Host, wrapper: Call) -> Job {
    let process = wrapper.start();
    host.put_on_gpu(0, process.pid);
    process
}

fn bob_on_gpu(host: &Host) -> Job {
    on_gpu(host, host.call("env").user(BOB))
}

#[track_caller]
fn assert_spared(host: &Host, process: &mut Job, reason: &str) {
    let report = guard(host, "--kill-after 0");
    let line = report.lines().find(|line| line.contains(&format!("pid {})", process.pid))).unwrap_or(&report);
    assert_mentions(line, &["only reported", reason]);
    assert_eq!(process.ask("echo alive"), "alive");
}

fn claim(host: &Host) -> PathBuf {
    let held = host.path("locks/v1/held");
    held.join(names_in(&held).into_iter().find(|name| name.ends_with(&host.uuid(0))).unwrap())
}

/// Changes a reservation's label, as its owner can.
fn relabel(host: &Host, job: &mut Job, field: &str, value: Value) {
    host.forge(&format!("{}.held", job.id()), |label| label[field] = value);
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn an_intruder_is_reported_and_is_ended_only_once_its_time_is_up() {
    let host = Host::for_many_users(2);
    // So that the folders are root's. In the other tests they are the first user's.
    host.run("true").ok();
    let mut job = reserve(&host, ALICE, "--devices 0");
    host.put_on_gpu(0, job.pid);
    let (mut intruder, mut elsewhere) = (bob_on_gpu(&host), host.call("env").user(BOB).start());
    host.put_on_gpu(1, elsewhere.pid);

    assert_mentions(&host.gpulock("guard").user(ALICE).fails(125), &["needs root"]);
    assert_mentions(&guard(&host, "--kill-after 100ms"), &["will be ended"]);
    assert_eq!(guard(&host, ""), format!("GPU 0 is reserved by 61001, but in use by 61002 (sh, pid {})", intruder.pid));
    assert_mentions(&guard(&host, "--kill-after 1h"), &["will be ended in 59m"]);
    intruder.ask("true");
    let_time_pass();
    assert_mentions(&guard(&host, "--kill-after 100ms"), &["sent SIGTERM"]);
    intruder.dies_of(SIGTERM);
    assert_eq!([job.ask("echo alive"), elsewhere.ask("echo alive")], ["alive"; 2]);
}

#[test]
#[ignore = "needs root, the host's pid namespace, and 30 s"]
fn an_intruder_on_a_held_gpu_that_ignores_sigterm_is_killed() {
    let host = Host::for_many_users(1);
    let mut shell = host.call("env").user(ALICE).start();
    shell.hold("");
    let_time_pass();
    let mut intruder = bob_on_gpu(&host);
    intruder.ask("trap '' TERM");
    assert_mentions(&guard(&host, "--kill-after 0"), &["sent SIGTERM", "sent SIGKILL"]);
    intruder.dies_of(SIGKILL);
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_user_is_told_once_on_their_terminal_and_never_through_a_descriptor() {
    // No other test gives this user a terminal, or a process.
    const USER: u32 = 61077;
    let host = Host::for_many_users(1);
    let _job = reserve(&host, ALICE, "");
    let mut terminal = Terminal::new();
    terminal.give_to(USER);
    let intruder = on_gpu(&host, host.call("env").user(USER));
    guard(&host, "");
    assert_mentions(&terminal.shows("`gpulock run`"), &["reserved by 61001", &intruder.pid.to_string()]);
    guard(&host, "");
    guard(&host, "--kill-after 0");
    assert!(!terminal.shows("sent SIGTERM").contains("Please"));
    assert!(!(intruder.stdout() + &intruder.stderr()).contains("reserved"));
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_claim_on_top_of_someone_ends_neither_them_nor_their_workers() {
    let host = Host::for_many_users(1);
    let mut first = bob_on_gpu(&host);
    let mut job = reserve(&host, ALICE, "--ignore-busy");
    relabel(&host, &mut job, "accepts_outsiders", json!(false));
    relabel(&host, &mut job, "since", json!("2020-01-01T00:00:00Z"));
    relabel(&host, &mut job, "since_ticks", json!(0));
    let worker = first.background();
    host.put_on_gpu(0, worker);
    assert_spared(&host, &mut first, "older than the reservation");
    assert!(is_alive(worker));
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_claim_that_was_made_early_counts_from_when_it_was_put_in_place() {
    for moved in ["claim", "folder"] {
        let host = Host::for_many_users(1);
        let _job = reserve(&host, ALICE, "");
        let path = if moved == "claim" { claim(&host) } else { host.path("locks/v1/held") };
        fs::rename(&path, host.path("aside")).unwrap();
        let mut user = bob_on_gpu(&host);
        fs::rename(host.path("aside"), &path).unwrap();
        assert_spared(&host, &mut user, "older than the reservation");
    }
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_claim_needs_its_owners_flock_and_no_other() {
    let host = Host::for_many_users(1);
    let mut job = reserve(&host, ALICE, "--share 0.5");
    let mut user = bob_on_gpu(&host);
    let mut plain = host.flock("--shared", 0);
    assert_spared(&host, &mut user, "as by flock(1)");
    plain.finish();

    let keeper = host.keeper(job.pid);
    relabel(&host, &mut job, "keeper_pid", json!(user.pid));
    assert_spared(&host, &mut user, "no keeper that holds the lock");
    relabel(&host, &mut job, "keeper_pid", json!(keeper));
    job.ask("bash -c 'for fd in /proc/$$/fd/3??; do flock --unlock ${fd##*/}; done; true'");
    assert!(!host.is_locked(0));
    assert_spared(&host, &mut user, "no keeper that holds the lock");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn nobody_is_ended_beside_a_job_that_may_have_accepted_outsiders() {
    let host = Host::for_many_users(1);
    let mut job = reserve(&host, ALICE, "--ignore-busy");
    let mut user = bob_on_gpu(&host);
    assert_spared(&host, &mut user, "accepted outside use");
    relabel(&host, &mut job, "accepts_outsiders", Value::Null);
    assert_spared(&host, &mut user, "does not say");
    relabel(&host, &mut job, "accepts_outsiders", json!(false));
    assert_spared(&host, &mut user, "doubt about it before");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_claim_that_other_users_cannot_see_ends_nobody() {
    let host = Host::for_many_users(1);
    let _job = reserve(&host, ALICE, "");
    chmod(claim(&host), 0o600);
    let_time_pass();
    assert_spared(&host, &mut bob_on_gpu(&host), "tampered with");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn an_old_claim_on_another_gpu_lends_its_age_to_no_new_one() {
    // Whichever of the two the folder lists first.
    for row in [0, 1] {
        let host = Host::for_many_users(2);
        let mut job = reserve(&host, ALICE, "--gpus 2");
        let path = host.path(&format!("locks/v1/held/{}.x1000000000.{}", job.id(), host.uuid(row)));
        fs::remove_file(&path).unwrap();
        let_time_pass();
        let mut user = host.call("env").user(BOB).start();
        host.put_on_gpu(row, user.pid);
        let _claim = lifeline(&path);
        std::os::unix::fs::chown(&path, Some(ALICE), None).unwrap();
        chmod(&path, 0o1622);
        assert_spared(&host, &mut user, "older than the reservation");
    }
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn another_users_share_is_safe_even_without_its_label_or_its_claim() {
    let host = Host::for_many_users(1);
    let _first = reserve(&host, ALICE, "--share 0.5");
    let mut second = reserve(&host, BOB, "--share 0.5");
    host.put_on_gpu(0, second.pid);
    assert_eq!(guard(&host, "--kill-after 0"), "");
    let mut bare = bob_on_gpu(&host);
    fs::remove_file(host.label(&mut second)).unwrap();
    assert_spared(&host, &mut bare, "may be working for a job");

    // The first user made the folder, and so can do this.
    let files = fs::read_dir(host.path("locks/v1/held")).unwrap().map(Result::unwrap);
    files.filter(|file| file.metadata().unwrap().uid() == BOB).for_each(|file| fs::remove_file(file.path()).unwrap());
    assert_spared(&host, &mut second, "may have removed its reservation");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn replacing_the_lockfile_does_not_make_a_flock_holders_next_step_an_intruder() {
    let host = Host::for_many_users(1);
    host.run("true").user(ALICE).ok();
    host.falls_quiet();
    let mut script = host.call("flock --close").arg(host.lockfile(0)).user(BOB).start();
    fs::remove_file(host.lockfile(0)).unwrap();
    let _job = reserve(&host, ALICE, "");
    let step = script.background();
    host.put_on_gpu(0, step);
    assert_mentions(&guard(&host, "--kill-after 0"), &["may have removed its reservation"]);
    assert!(is_alive(step));
}

#[test]
#[ignore = "needs root, and pid namespaces"]
fn root_containers_and_pids_that_name_nobody_are_only_reported() {
    let host = Host::for_many_users(1);
    let _job = reserve(&host, ALICE, "");
    assert_spared(&host, &mut on_gpu(&host, host.call("env")), "root's");

    let container = "unshare --pid --fork --kill-child setpriv --reuid 61002 --regid 61002 --clear-groups";
    let mut container = host.call(container).start();
    let inner = host.processes().into_iter().find(|pid| proc_status(*pid, "PPid") == Some(container.pid.to_string()));
    host.put_on_gpu(0, inner.unwrap());
    host.put_on_gpu(0, i32::MAX);
    assert_mentions(&guard(&host, "--kill-after 0"), &["in a container", "cannot be identified"]);
    assert_eq!(container.ask("echo alive"), "alive");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn its_memory_must_be_in_a_folder_that_only_root_can_use() {
    let host = Host::for_many_users(1);
    fs::create_dir(host.path("run")).unwrap();
    std::os::unix::fs::symlink(host.path("history"), host.path("run/gpulock-guard")).unwrap();
    assert_mentions(&guard(&host, "2>&1 | cat"), &["only root can use"]);
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_worker_that_roots_job_started_as_another_user_is_spared() {
    let host = Host::for_many_users(1);
    let mut job = reserve(&host, 0, "");
    let mut worker = on_gpu(&host, host.call("env").within(&mut job).user(BOB));
    assert_spared(&host, &mut worker, "may be working for a job there");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn a_container_that_shares_the_hosts_pids_is_spared() {
    let host = Host::for_many_users(1);
    host.run("true").ok();
    let mut job = reserve(&host, ALICE, "");
    let container = || host.call(&format!("unshare --mount setpriv --reuid {BOB} --regid {BOB} --clear-groups"));
    assert_spared(&host, &mut on_gpu(&host, container()), "in a container");

    let own = on_gpu(&host, container().env("GPULOCK_ID", job.id()));
    assert!(!guard(&host, "--kill-after 0").contains(&own.pid.to_string()), "it carries the job's id");
}

#[test]
#[ignore = "needs root, and the host's pid namespace"]
fn without_nspid_a_container_is_still_known_and_under_wsl_nothing_is_ended() {
    let host = Host::for_many_users(1);
    host.run("true").ok();
    let _job = reserve(&host, ALICE, "");
    let guard_after = |change: &str| {
        let script = format!("mkdir -p run && mount -n --bind run /run && {change} && gpulock guard --kill-after 0");
        host.call("unshare --mount --propagation private sh -c").arg(script).ok()
    };

    let as_bob = format!("setpriv --reuid {BOB} --regid {BOB} --clear-groups");
    let mut container = host.call("unshare --pid --fork --kill-child").words(&as_bob).start();
    let inner = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", container.pid)).unwrap();
    let inner: i32 = inner.trim().parse().unwrap();
    host.put_on_gpu(0, inner);
    let old_kernel = format!("grep -v ^NS /proc/{inner}/status >status && mount --bind status /proc/{inner}/status");
    assert_mentions(&guard_after(&old_kernel), &["only reported", "in a container"]);
    assert_eq!(container.ask("echo alive"), "alive");

    let mut plain = bob_on_gpu(&host);
    host.write("version", "Linux version 6.6.87.2-microsoft-standard-WSL2\n");
    assert_mentions(&guard_after("mount --bind version /proc/version"), &["only reported", "WSL"]);
    assert_eq!(plain.ask("echo alive"), "alive");
}
