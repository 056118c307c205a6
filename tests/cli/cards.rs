//! Every kind of card and driver, working and broken.

use crate::support::*;

/// Card 0 is whole, and card 1 has two slices.
fn with_mig() -> Host {
    let slice = Card { name: b"H100 MIG 1g.10gb", total_mib: Some(9728), parent: Some(1), ..Card::default() };
    Host::with(vec![Card::default(), Card { mig: true, ..Card::default() }, slice.clone(), slice])
}

#[test]
fn mig_slices_are_reserved_one_by_one_and_named_by_uuid() {
    let host = with_mig();
    assert_eq!(column(&host.status()["gpus"], "id"), json!(["0", "1:0", "1:1"]));
    let mut jobs = [(); 3].map(|()| host.run("--nonblock").start());
    assert_eq!(jobs.each_mut().map(Job::gpus), ["0", "1:0", "1:1"]);
    assert_eq!(jobs.each_mut().map(|job| job.var(MASK)), [0, 2, 3].map(|row| host.uuid(row)));
    host.run("").must_wait();
}

#[test]
fn several_gpus_never_means_mig_slices() {
    let host = with_mig();
    assert_eq!(host.run("--gpus all").gets(), "0");
    assert_mentions(&host.run("--gpus 2").refused(), &["MIG slice"]);
    host.run("--devices 1:0,1:1").refused();
}

#[test]
fn a_mig_slice_can_be_asked_for_masked_and_busy() {
    let host = with_mig();
    assert_eq!(host.run("--devices 1:1").gets(), "1:1");
    assert_eq!(host.run("").env(MASK, host.uuid(3)).gets(), "1:1");
    host.put_on_gpu(2, i32::MAX);
    assert_eq!(host.states(), "free busy free");
    assert_eq!(host.run("--devices 1 --gpus 1").gets(), "1:1");
}

#[test]
fn a_mig_card_without_slices_is_unavailable() {
    let host = Host::with(vec![Card { mig: true, ..Card::default() }, Card::default()]);
    assert_eq!(host.states(), "unavailable free");
    assert_eq!(host.run("").gets(), "1");
}

#[test]
fn mixed_models_are_chosen_by_name_or_size() {
    let host = Host::with(vec![Card { name: b"Tesla T4", total_mib: Some(15360), ..Card::default() }, Card::default()]);
    for (request, gpu) in
        [("--model h100", "1"), ("--min-memory 80GB", "1"), ("--share 20G", "1"), ("--gpus all --model t4", "0")]
    {
        assert_eq!(host.run(request).gets(), gpu, "{request}");
    }
    host.run("--min-memory 80GiB").refused();
    let _large = host.run("--model H100").start();
    host.run("--model H100").must_wait();
}

#[test]
fn a_card_that_reports_no_memory_is_usable_and_shown_as_unknown() {
    let host = Host::with(vec![Card { name: b"GB10 \xff", total_mib: None, has_minor: false, ..Card::default() }]);
    let gpu = &host.status()["gpus"][0];
    assert_eq!([&gpu["memory_total_mib"], &gpu["memory_used_mib"]], [&Value::Null; 2]);
    assert_eq!(host.run("--share 0.5 --model gb10").gets(), "0");
    assert_mentions(&host.run("--share 1G").refused(), &["fraction"]);
    host.run("--min-memory 1G").refused();
}

#[test]
fn under_cgroups_numbers_change_and_the_lock_does_not() {
    let host = Host::new(2);
    let mut outside = host.run("--devices 1").start();
    host.change(|machine| machine.cards[0].error = NO_PERMISSION);
    host.run("").env(MASK, "0").must_wait();
    outside.finish();

    let mut inside = host.run("").env(MASK, "0").start();
    assert_eq!([inside.var(MASK), inside.var("GPULOCK_UUIDS")], ["0".to_owned(), host.uuid(1)]);
}

#[test]
fn mps_makes_the_mask_use_uuids() {
    let host = Host::new(2);
    let server = host.process_named("nvidia-cuda-mps-server");
    host.put_on_gpu(1, server.pid);
    assert_eq!(host.run("").sees(MASK), host.uuid(0));

    // A daemon that has had no client yet has no server.
    host.clear_gpus();
    host.write("mps/control", "");
    assert_eq!(host.run("").sees(MASK), host.uuid(0));
}

#[test]
fn a_prohibited_card_is_never_handed_out() {
    let host = Host::with(vec![Card { mode: PROHIBITED, ..Card::default() }, Card::default()]);
    assert_eq!(host.run("--gpus all").gets(), "1");
    assert_mentions(&host.run("--devices 0").refused(), &["Prohibited"]);
}

#[test]
fn old_drivers_still_show_processes_and_memory() {
    for driver in ["BEFORE_R510", "BEFORE_R460"] {
        let host = Host::new(3);
        host.use_driver(driver);
        host.change(|machine| {
            machine.clients = vec![(0, i32::MAX, 100, COMPUTE), (0, i32::MAX - 1, 200, COMPUTE)];
            machine.cards[1].unowned_mib = 9000;
        });
        assert_eq!(host.states(), "busy busy free", "{driver}");
        assert_eq!(host.run("").gets(), "2");
        let gpu = &host.status()["gpus"][0];
        assert_eq!(column(&gpu["processes"], "memory_mib"), json!([100, 200]), "{driver}");
        assert_eq!(gpu["memory_total_mib"], 81559);
    }
}

#[test]
fn a_lost_card_spoils_no_other() {
    for error in [GPU_LOST, UNKNOWN_ERROR] {
        let host = Host::new(3);
        host.change(|machine| machine.cards[1].error = error);
        assert_eq!(host.states(), "free unavailable free");
        assert_eq!(host.run("--gpus all").sees(MASK), format!("{},{}", host.uuid(0), host.uuid(2)));
        assert_mentions(&host.run("--devices 1").refused(), &["does not answer"]);
    }
}

#[test]
fn a_card_that_is_lost_during_the_wait_is_passed_over() {
    let host = Host::new(2);
    host.configure("driver_timeout = '2s'");
    let [mut first, mut second] = [(); 2].map(|()| host.run("").start());
    let mut waiter = host.enqueue(host.run(""));
    waiter.says("waiting");
    host.change(|machine| machine.cards[0].error = UNKNOWN_ERROR);
    first.finish();
    waiter.says("passing over GPU 0");
    second.finish();
    assert_eq!(waiter.var(MASK), host.uuid(1));
}

#[test]
fn a_waiter_gives_up_when_its_only_card_is_lost() {
    let host = Host::new(1);
    host.configure("driver_timeout = '2s'");
    host.change(|machine| machine.cards[0].unowned_mib = 9000);
    let mut waiter = host.enqueue(host.run(""));
    host.change(|machine| machine.cards[0].error = GPU_LOST);
    waiter.exits(125);
    assert!(!waiter.has_started());
}

#[test]
fn a_missing_or_failing_driver_is_explained_and_never_simulated() {
    let host = Host::new(0);
    assert_mentions(&host.run("").refused(), &["no GPU", "--simulate"]);
    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_mentions(&host.run("").refused(), &["reboot"]);
    // Not removed, or a real driver on this machine would take its place.
    host.write("lib/libnvidia-ml.so.1", "");
    assert_mentions(&host.run("").refused(), &["libnvidia-ml.so.1", "--simulate"]);
}

#[test]
fn a_hung_driver_ends_run_with_no_lock_while_status_lists_the_holders() {
    let hangs: [fn(&mut Machine); 2] = [|machine| machine.init_ms = 600_000, |machine| machine.hang = Some("query")];
    for hang in hangs {
        let host = Host::new(2);
        let mut holder = host.run("").start();
        host.configure("driver_timeout = '300ms'");
        host.change(hang);
        assert_mentions(&host.run("").refused(), &["did not answer within 300ms"]);
        assert!(!host.is_locked(1));

        let status = host.status();
        assert!(status["driver_error"].is_string());
        assert_eq!(column(&status["reservations"], "pid"), json!([holder.pid]));
        holder.finish();
        host.falls_quiet();
    }
}

#[test]
fn a_hung_driver_does_not_keep_a_lingering_reservation_past_its_end() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    let background = job.background();
    host.change(|machine| machine.hang = Some("query"));
    let calls = host.driver_calls();
    job.finish();
    eventually("the keeper asks the driver", || host.driver_calls() > calls);
    kill(background);
    host.falls_quiet();
    assert!(!host.is_locked(0));
}

#[test]
fn a_slow_start_gets_a_hint_and_a_kill_leaves_no_helper() {
    let host = Host::new(1);
    host.change(|machine| machine.init_ms = 600_000);
    let mut job = host.run("true").spawn();
    job.says("persistence mode");
    job.end_with(SIGKILL);
    host.falls_quiet();
}

#[test]
fn a_waiter_outlasts_a_passing_error() {
    let host = Host::new(1);
    host.put_on_gpu(0, i32::MAX);
    let mut waiter = host.enqueue(host.run(""));
    let is_driver = |pid: &i32| proc_status(*pid, "Name").is_some_and(|name| name == "gpulock-driver");
    let first =
        poll(|| Some(host.processes().into_iter().filter(is_driver).collect::<Vec<_>>()).filter(|all| all.len() == 1));
    host.change(|machine| machine.cards[0].error = UNKNOWN_ERROR);
    eventually("it meets the error, and starts the driver afresh", || !is_alive(first.as_ref().unwrap()[0]));
    host.change(|machine| (machine.cards[0].error, machine.clients) = (0, Vec::new()));
    waiter.starts();
}
