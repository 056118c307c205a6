//! The host's rules: its bounds, and the files that may set them.

use crate::support::*;

fn host(gpus: usize, rules: &str) -> Host {
    let host = Host::for_many_users(gpus);
    host.configure(rules);
    host
}

fn run(host: &Host, request: &str) -> Call {
    host.run(request).not_root()
}

/// The time limit that a job gets, in minutes.
fn limit(host: &Host, run: Call) -> Option<i64> {
    let mut job = run.start();
    let row = host.reservation(job.pid);
    job.finish();
    let minutes = || (time(&row["until"]).duration_since(time(&row["since"])).as_secs_f64() / 60.0).round() as i64;
    row["until"].is_string().then(minutes)
}

#[test]
fn a_request_past_the_cap_waits_until_its_user_has_less() {
    let host = host(4, "max_gpus_per_user = 2");
    let mut jobs = ["", "--share 0.5"].map(|request| run(&host, request).start());
    assert_mentions(&run(&host, "").must_wait(), &["max_gpus_per_user, which is 2"]);
    run(&host, "--share 0.5").gets();
    let mut waiter = host.enqueue(run(&host, ""));
    jobs[1].finish();
    waiter.starts();
}

#[test]
#[ignore = "needs root"]
fn a_request_past_the_cap_holds_nobody_up() {
    let host = host(3, "max_gpus_per_user = 2");
    let _job = host.run("").user(ALICE).start();
    let _capped = host.enqueue(host.run("--gpus 2 --priority 9").user(ALICE));
    assert_eq!(host.run("--gpus 2").user(BOB).gets(), "1,2");
}

#[test]
fn invariant_07_a_large_request_is_not_starved_by_its_users_later_ones() {
    let host = host(4, "max_gpus_per_user = 2");
    let mut jobs = [(); 2].map(|()| run(&host, "").start());
    let (mut large, mut small) = (host.enqueue(run(&host, "--gpus 2")), host.enqueue(run(&host, "")));
    jobs[0].finish();
    host.comes_to_reservations(1);
    assert_mentions(&run(&host, "").must_wait(), &["an earlier job of this user goes first"]);
    jobs[1].finish();
    large.starts();
    assert!(!small.has_started());
    large.finish();
    small.starts();
}

#[test]
fn racing_requests_never_pass_the_cap() {
    let host = host(8, "max_gpus_per_user = 2");
    let mut jobs: Vec<_> = (0..10).map(|_| run(&host, "").submit()).collect();
    while jobs.len() >= 2 {
        let running = |jobs: &[Job]| jobs.iter().filter(|job| job.has_started()).count();
        eventually("each runs or waits", || running(&jobs) >= 2 && running(&jobs) + host.queue().len() == jobs.len());
        assert_eq!(running(&jobs), 2);
        // Both at once, so that the waiters race again.
        let mut ending: Vec<_> = jobs.extract_if(.., |job| job.has_started()).collect();
        ending.iter_mut().for_each(|job| job.close_input());
        ending.iter_mut().for_each(|job| job.exits(0));
    }
}

#[test]
fn a_request_larger_than_the_cap_is_refused() {
    let host = host(3, "max_gpus_per_user = 2");
    for request in ["--gpus 3", "--gpus all"] {
        assert_mentions(&run(&host, request).refused(), &["max_gpus_per_user"]);
    }
    assert_mentions(&host.submit("--gpus 3").not_root().refused(), &["max_gpus_per_user"]);
}

#[test]
fn preemptible_jobs_and_nested_runs_are_outside_the_cap() {
    let host = host(5, "max_gpus_per_user = 1");
    let _preemptible = run(&host, "--preemptible --gpus 2").start();
    let mut job = run(&host, "").start();
    assert_eq!(run(&host, "--preemptible --gpus 2").gets(), "3,4");
    assert_eq!(job.ask("gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "2");
}

#[test]
fn a_priority_over_the_maximum_is_refused() {
    let host = host(1, "max_priority = 5");
    assert_mentions(&run(&host, "--priority 6").refused(), &["max_priority", "--priority 5 or less"]);
    assert_eq!(run(&host, "--priority 5").gets(), "0");
}

#[test]
fn a_request_with_no_limit_gets_the_default_or_else_the_maximum() {
    let (default, maximum) = ("default_time_limit = '1h'\n", "max_time_limit = '3h'\n");
    let host = host(1, "");
    for (rules, request, minutes) in [
        (String::new(), "", None),
        (default.to_owned(), "", Some(60)),
        (default.to_owned(), "--time-limit 9h", Some(540)),
        (maximum.to_owned(), "", Some(180)),
        (format!("{default}{maximum}"), "", Some(60)),
        (format!("{default}{maximum}"), "--time-limit 3h", Some(180)),
    ] {
        host.configure(&rules);
        assert_eq!(limit(&host, run(&host, request)), minutes, "{rules}{request}");
    }
    assert_mentions(&run(&host, "--time-limit 181m").refused(), &["max_time_limit", "3h"]);
}

#[test]
fn the_default_limit_ends_a_job() {
    let host = host(1, "default_time_limit = '300ms'");
    let mut job = run(&host, "sleep 600").spawn();
    job.dies_of(SIGTERM);
    assert_mentions(&job.stderr(), &["time limit"]);
}

#[test]
#[ignore = "needs root"]
fn the_bounds_do_not_bind_root() {
    let host = host(2, "max_gpus_per_user = 1\nmax_priority = 0\ndefault_time_limit = '1h'\nmax_time_limit = '2h'");
    assert_eq!(limit(&host, host.run("--gpus 2 --priority 9")), None);
    assert_eq!(limit(&host, host.run("--time-limit 3h")), Some(180));
}

#[test]
fn a_users_own_file_cannot_set_a_rule() {
    let host = Host::new(1);
    for (key, value) in [
        ("order", "'fair'"),
        ("short_job", "'1h'"),
        ("max_gpus_per_user", "9"),
        ("max_priority", "9"),
        ("default_time_limit", "'1h'"),
        ("max_time_limit", "'1h'"),
    ] {
        host.write(".config/gpulock/config.toml", format!("{key} = {value}"));
        assert_mentions(&host.run("").unset("GPULOCK_CONFIG").refused(), &[key, "rule of the host", "/etc/gpulock.d"]);
    }
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn the_hosts_folder_is_read_in_name_order_and_may_have_keys_of_a_later_version() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("umask 022; gpulock setup; echo 'max_priority = 1' >/etc/gpulock.toml; mkdir -p /etc/gpulock.d");
    for (name, line) in [
        ("10-first.toml", "max_priority = 2"),
        ("20-last.toml", "max_priority = 3"),
        ("30-new.toml", "not_yet_known = 1"),
        ("40-old.toml.bak", "max_priority = 4"),
        (".50-hidden.toml", "not even TOML"),
    ] {
        shell.ask(&format!("echo '{line}' >/etc/gpulock.d/{name}"));
    }
    let run = "setpriv --reuid 61001 --regid 61001 --clear-groups gpulock run";
    assert_mentions(&shell.expect(125, &format!("{run} --priority 4 true")), &["--priority 3 or less"]);
    shell.ask(&format!("{run} --priority 3 true"));
    assert_mentions(&shell.ask("gpulock doctor"), &["not_yet_known", "move it to /etc/gpulock.d"]);
}

#[test]
fn the_mask_that_hides_gpus_from_logins_is_no_mask_but_an_empty_one_stays_empty() {
    let host = Host::new(2);
    assert_eq!(host.run("--gpus all").env(MASK, "use-gpulock").gets(), "0,1");
    assert_eq!(host.run("").env(MASK, "use-gpulock").sees(MASK), host.run("").sees(MASK));
    assert_mentions(&host.run("").env(MASK, "").refused(), &[MASK]);

    let mut shell = host.call("env").env(MASK, "use-gpulock").start();
    shell.hold("");
    assert_ne!(shell.var(MASK), "use-gpulock");
    shell.ask("eval \"$(gpulock release)\"");
    assert_eq!(shell.var(MASK), "use-gpulock");
}

#[test]
fn a_nested_request_gets_no_default_limit_and_no_time_past_the_maximum() {
    let host = host(1, "default_time_limit = '1h'");
    let mut outer = run(&host, "--time-limit 5h").start();
    assert_eq!(limit(&host, run(&host, "").within(&mut outer)), None);

    host.configure("max_time_limit = '5h'");
    let start = std::time::Instant::now();
    eventually("the outer job has used some time", || start.elapsed().as_millis() > 1500);
    let inner = run(&host, "--time-limit 5h").within(&mut outer).start();
    let [outer, inner] = [outer.pid, inner.pid].map(|pid| host.reservation(pid));
    let span = |row: &Value| time(&row["until"]).duration_since(time(&row["since"]));
    assert!(span(&inner) < span(&outer), "{inner} in {outer}");
}

#[test]
fn a_waiter_gets_a_limit_that_was_set_while_it_waited() {
    let host = host(1, "");
    let mut holder = run(&host, "").start();
    let mut waiter = host.enqueue(run(&host, ""));
    host.configure("max_time_limit = '1h'");
    holder.finish();
    waiter.starts();
    assert!(host.reservation(waiter.pid)["until"].is_string());
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn settings_that_some_users_or_versions_would_not_see_are_refused() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("umask 022; gpulock setup; mkdir -p /etc/gpulock.d; echo 'dir = \"/run/x\"' >/etc/gpulock.d/a.toml");
    assert_mentions(&shell.expect(125, "gpulock run true"), &["move it to /etc/gpulock.toml"]);
    shell.ask("echo 'max_priority = 1' >/etc/gpulock.d/a.toml; chmod 600 /etc/gpulock.d/a.toml");
    assert_mentions(&shell.expect(1, "gpulock doctor"), &["chmod a+rX /etc/gpulock.d/a.toml"]);
}

fn own_uid_when_not_root() -> u32 {
    Some(nix::unistd::geteuid().as_raw()).filter(|uid| *uid != 0).unwrap_or(ALICE)
}

#[test]
fn a_users_table_replaces_or_lifts_only_the_bounds_that_it_names() {
    let for_all = "max_gpus_per_user = 1\nmax_priority = 1\nmax_time_limit = '1h'\nreclaim_after = '2h'";
    let own = "max_gpus_per_user = 2\nmax_time_limit = ' None'";
    let host =
        host(3, &format!("{for_all}\n[user.{}]\n{own}\n[user.{BOB}]\nmax_priority = 9", own_uid_when_not_root()));
    assert_eq!(limit(&host, run(&host, "--gpus 2")), None);
    assert_mentions(&run(&host, "--gpus 3").refused(), &["max_gpus_per_user is 2"]);
    assert_mentions(&run(&host, "--priority 2").refused(), &["max_priority"]);
    let report = host.gpulock("doctor").not_root().ok().split_whitespace().collect::<Vec<_>>().join(" ");
    assert_mentions(&report, &["7d, max_gpus_per_user 2, max_priority 1, reclaim_after 2h", "includes [user."]);
    host.configure("reclaim_after = 2");
    assert_mentions(&host.gpulock("doctor").not_root().ok(), &["reclaim_after 2s", "under a minute"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_users_table_goes_by_name_and_wins_over_a_later_file() {
    let host = Host::for_many_users(2);
    let mut shell = host.private_machine();
    shell.ask("mkdir -p /etc/gpulock.d && gpulock setup >/dev/null");
    shell.ask(
        "printf '[user.Nobody]\\r\\nmax_gpus_per_user = 2\\r\\nlater = 1\\r\\n[user.nobdy]' >/etc/gpulock.d/10.toml",
    );
    shell.ask("echo 'max_gpus_per_user = 1' >/etc/gpulock.d/20.toml && chmod -R a+rX /etc/gpulock.d");
    shell.ask("setpriv --reuid nobody gpulock run --gpus 2 true");
    shell.expect(125, &format!("setpriv --reuid {ALICE} gpulock run --gpus 2 true"));
    let phrases = ["\"nobdy\"", "\"user.Nobody.later\"", "Root has no limits", "max_gpus_per_user 1"];
    assert_mentions(&shell.ask("gpulock doctor || true"), &phrases);
}

#[test]
fn a_bad_rule_names_its_file_and_its_key_whoever_it_is_for() {
    for (rules, phrases) in [
        ("reclaim_after = 0", ["\"reclaim_after\"", "more than 0"]),
        ("grace = 'none'", ["\"grace\"", "not a duration"]),
        ("max_time_limit = 'none'", ["\"max_time_limit\"", "leave the key out"]),
        ("user = 'alice'", ["\"user\"", "[user.NAME]"]),
        ("[user]\nmax_priority = 1", ["\"user.max_priority\"", "[user.NAME]"]),
        ("[user.61009]\nreclaim_after = 'soon'", ["\"user.61009.reclaim_after\"", "not a duration"]),
        ("[user.61009]\ngrace = '1m'", ["\"user.61009.grace\"", "can set only"]),
        ("[user.first.last]\nmax_priority = 1", ["\"user.first.last\"", "in quotes"]),
    ] {
        let message = host(1, rules).run("").refused();
        assert_mentions(&message, &phrases);
        assert_mentions(&message, &["config.toml"]);
    }
}

#[test]
fn the_grace_is_the_hosts_for_every_forced_end() {
    let host = host(1, "grace = '0.2'");
    let deaf = |request: &str| host.run(request).arg("env").arg("--ignore-signal=TERM").start();
    for request in ["--time-limit 1", "--gpus 0 --time-limit 1"] {
        // With the default grace, the job would outlast this wait and exit 0.
        let mut job = deaf(request);
        job.tell("sleep 20; exit 0");
        job.dies_of(SIGKILL);
    }
    host.configure("grace = '1h'");
    let mut patient =
        host.run("--time-limit 1 sh -c").arg("trap 'echo saving >&2; read line' TERM; read line; exit 0").spawn();
    patient.says("saving");
    host.assert_stays_reserved();
    patient.finish();
}

#[test]
fn the_policy_in_the_manual_can_be_copied() {
    let page = include_str!("../../docs/admin.md");
    let policy = page.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let host = host(1, policy);
    assert_eq!(limit(&host, run(&host, "")), Some(24 * 60));
    host.configure(&policy.replace("serving", &own_uid_when_not_root().to_string()));
    assert_eq!(limit(&host, run(&host, "")), None);
}
