//! `--touch`: a context that makes the driver show a GPU as taken.

use crate::support::*;

/// How many processes the driver lists on each GPU.
fn contexts(host: &Host) -> Vec<usize> {
    host.status()["gpus"].as_array().unwrap().iter().map(|gpu| gpu["processes"].as_array().unwrap().len()).collect()
}

#[test]
fn a_context_is_kept_on_each_reserved_gpu_and_is_no_intruder() {
    let host = Host::new(3);
    let mut job = host.run("--devices 0,2 --touch").start();
    assert_eq!(contexts(&host), [1, 0, 1]);
    let context = &host.status()["gpus"][2]["processes"][0];
    assert_eq!([&context["reservation"], &context["outside"]], [&json!(job.id()), &json!(false)]);
    job.finish();
    assert_eq!(contexts(&host), [0, 0, 0]);
}

#[test]
fn the_context_is_gone_before_the_gpu_is_handed_on() {
    let host = Host::new(1);
    host.sh("for i in 1 2 3 4 5 6 7 8; do gpulock run --nonblock --touch true || exit; done").ok();
    let mut job = host.run("--touch").start();
    let mut next = host.enqueue(host.run("--ignore-busy"));
    job.end_with(SIGKILL);
    next.starts();
    assert_eq!(contexts(&host), [0]);
}

#[test]
fn once_and_exclusive_process_mode_close_it_before_the_command() {
    let host = Host::with(vec![Card::default(), Card { mode: EXCLUSIVE_PROCESS, ..Card::default() }]);
    let _jobs = ["--touch=once", "--touch"].map(|request| host.run(request).start());
    assert_eq!(names_in(host.path("lib/contexts")).len(), 2, "both were touched");
    assert_eq!(contexts(&host), [0, 0]);
}

#[test]
fn a_card_that_fails_the_touch_is_passed_over() {
    let host = Host::new(3);
    host.change(|machine| machine.cards[1].cuda_error = 214);
    let mut job = host.run("--gpus 2 --touch").start();
    assert_eq!(job.gpus(), "0,2");
    assert_mentions(&job.stderr(), &["passing over GPU 1", "214"]);
    assert_eq!(contexts(&host), [1, 0, 1]);

    assert_mentions(&host.run("--devices 1 --touch").refused(), &["failed the touch"]);
    assert!(!host.is_locked(1));
}

#[test]
fn a_stub_incomplete_or_missing_libcuda_is_a_clear_error() {
    let host = Host::new(2);
    for (driver, cause) in [("STUB_CUDA", "toolkit's stub"), ("INCOMPLETE_CUDA", "has no cuCtxCreate")] {
        host.use_driver(driver);
        assert_mentions(&host.run("--touch").refused(), &[cause, "leave out --touch"]);
        host.falls_quiet();
    }
    host.write("lib/libcuda.so.1", "");
    assert_mentions(&host.run("--touch").refused(), &["libcuda cannot be loaded"]);
    assert_eq!(host.run("--gpus 2").gets(), "0,1");
}

#[test]
fn a_touch_that_hangs_ends_the_run_and_leaves_nothing() {
    let host = Host::new(1);
    host.configure("driver_timeout = '2s'");
    host.change(|machine| machine.hang = Some("touch"));
    assert_mentions(&host.run("--touch").refused(), &["did not finish the touch"]);
    host.falls_quiet();
    assert!(!host.is_locked(0));
}

#[test]
fn a_context_does_not_outlive_a_killed_keeper_and_job() {
    let host = Host::new(1);
    let mut job = host.run("--touch").start();
    kill(host.keeper(job.pid));
    job.finish();
    host.falls_quiet();
    assert_eq!(host.states(), "free");
}

#[test]
fn a_share_starts_on_a_gpu_that_its_neighbours_have_left_no_room_to_touch() {
    let host = Host::new(1);
    let _neighbour = host.run("--share 0.5").start();
    host.change(|machine| machine.cards[0].cuda_error = 2);
    assert_eq!(host.run("--share 0.5 --touch").gets(), "0");
}

#[test]
fn a_missing_libcuda_is_found_before_the_wait() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    host.use_driver("INCOMPLETE_CUDA");
    assert_mentions(&host.run("--touch").refused(), &["libcuda"]);
}
