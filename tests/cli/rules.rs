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
