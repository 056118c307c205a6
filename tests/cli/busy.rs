//! Invariant 11: what counts as use outside gpulock.

use crate::support::*;

#[test]
fn invariant_11_a_compute_process_or_mps_client_makes_a_gpu_busy() {
    let host = Host::new(2);
    let outsider = host.process_named("trainer");
    for lists in [COMPUTE, MPS_CLIENT] {
        host.change(|machine| machine.clients = vec![(0, outsider.pid, 1, lists)]);
        assert_eq!(host.states(), "busy free");
        assert_eq!(host.run("").gets(), "1");
        assert_mentions(&host.run("--devices 0").must_wait(), &["busy", "trainer", &outsider.pid.to_string()]);
        assert_eq!(host.run("--devices 0 --ignore-busy").gets(), "0");
    }
}

#[test]
fn invariant_11_a_process_from_another_container_counts() {
    let host = Host::new(1);
    host.put_on_gpu(0, i32::MAX);
    host.run("").must_wait();
}

#[test]
fn invariant_11_memory_counts_above_the_limit() {
    let host = Host::new(2);
    // Either side of 2G, which is 1907.3 MiB.
    host.change(|machine| (machine.cards[0].unowned_mib, machine.cards[1].unowned_mib) = (1908, 1907));
    assert_eq!(host.states(), "busy free");
    assert_eq!(host.run("").gets(), "1");
    host.configure("busy_memory = '3G'");
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn invariant_11_desktops_the_mps_server_and_ignored_names_count_only_for_their_memory() {
    let host = Host::new(1);
    host.configure("ignore_processes = ['a-monitor-with-a-long-name']");
    for (name, lists) in [
        ("gnome-shell", DESKTOP),
        ("Xorg", GRAPHICS),
        ("nvidia-cuda-mps-server", COMPUTE),
        ("a-monitor-with-a-long-name", COMPUTE),
    ] {
        let process = host.process_named(name);
        host.change(|machine| machine.clients = vec![(0, process.pid, 400, lists)]);
        assert_eq!(host.run("").gets(), "0", "{name}");
        assert_eq!(host.status()["gpus"][0]["processes"][0]["outside"], false, "{name}");
        host.change(|machine| machine.clients[0].2 = 5000);
        host.run("").must_wait();
    }
}

#[test]
fn invariant_11_the_held_process_is_excused_and_is_held_where_it_is() {
    let host = Host::new(2);
    let [mut notebook, stranger] = [(); 2].map(|()| host.shell());
    host.change(|machine| machine.clients = vec![(1, notebook.pid, 30000, COMPUTE), (1, stranger.pid, 1, COMPUTE)]);
    notebook.expect(75, "gpulock hold --pid $$ --nonblock --devices 1");

    host.change(|machine| machine.clients.truncate(1));
    notebook.hold("--nonblock");
    assert_eq!(notebook.gpus(), "1");
}

#[test]
fn invariant_11_nested_runs_and_joining_shares_skip_the_test() {
    let host = Host::new(2);
    let mut whole = host.run("").start();
    let share = host.run("--share 0.5").start();
    host.put_on_gpu(0, whole.pid);
    host.put_on_gpu(1, share.pid);
    assert_eq!(host.run("").within(&mut whole).gets(), "0");
    assert_eq!(host.run("--share 0.5").gets(), "1");
}

#[test]
fn invariant_11_the_first_share_does_not_skip_the_test() {
    let host = Host::new(1);
    host.change(|machine| machine.cards[0].unowned_mib = 9000);
    host.run("--share 0.1").must_wait();
}

#[test]
fn memory_that_is_freed_late_delays_the_next_job_and_no_more() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let mut next = host.enqueue(host.run(""));
    host.change(|machine| machine.cards[0].unowned_mib = 70000);
    job.finish();

    let calls = host.driver_calls();
    eventually("the waiter has looked several times", || host.driver_calls() > calls + 20);
    assert_eq!(host.queue(), [next.pid]);
    host.change(|machine| machine.cards[0].unowned_mib = 0);
    next.starts();
}

#[test]
fn a_large_job_that_also_draws_is_named() {
    let host = Host::new(1);
    let renderer = host.shell();
    host.change(|machine| machine.clients = vec![(0, renderer.pid, 30000, DESKTOP)]);
    assert_mentions(&host.run("").must_wait(), &[&renderer.pid.to_string()]);
    let _job = host.run("--ignore-busy").start();
    assert_mentions(&host.gpulock("status").ok(), &["intruder", &renderer.pid.to_string()]);
}

#[test]
fn an_ignored_name_is_matched_in_full() {
    let host = Host::new(2);
    host.configure("ignore_processes = ['a_long_monitor_name']");
    let processes = ["a_long_monitor_name", "a_long_monitor_other"].map(|name| host.process_named(name));
    processes.iter().enumerate().for_each(|(row, process)| host.put_on_gpu(row, process.pid));
    assert_eq!(host.states(), "free busy");
}
