//! `gpulock doctor --test`.

use crate::support::*;

fn test(host: &Host, code: i32) -> String {
    host.gpulock("doctor --test").exits(code).stdout()
}

/// The rows on which a context was ever made.
fn opened(host: &Host) -> String {
    names_in(host.path("lib/contexts")).iter().map(|name| &name[..1]).collect()
}

#[test]
fn each_free_gpu_is_tried_and_the_others_are_named_and_spared() {
    let host = Host::new(5);
    host.configure("exclude = [4]");
    host.put_on_gpu(3, i32::MAX);
    let mut job = host.run("--devices 1").start();
    let report = test(&host, 0);
    assert_mentions(&report, &["driver 580.178.04", "second request is refused", " ms)", "passed on 2 of 5 GPUs"]);
    assert_mentions(&report, &["GPU 1        it is reserved", "GPU 3        it is busy", "GPU 4        excluded"]);
    assert_eq!([opened(&host), host.states()], ["02", "free reserved free busy unavailable"]);
    job.finish();
}

#[test]
fn it_keeps_to_the_mask_and_to_the_folder_that_it_is_given() {
    let host = Host::new(2);
    assert_mentions(&host.gpulock("doctor --test --dir other").env(MASK, "1").ok(), &["not in CUDA_VISIBLE_DEVICES"]);
    assert_eq!(opened(&host), "1");
    assert!(!host.path("locks").exists());
}

#[test]
fn a_wrong_card_fails_with_the_remedy_and_is_never_opened() {
    let host = Host::new(2);
    host.change(|machine| machine.quirks = vec!["reversed"]);
    let _neighbour = host.run("--devices 1").start();
    assert_mentions(&test(&host, 1), &["CUDA finds GPU 1", "Give --uuid"]);
    assert_eq!([opened(&host), host.states()], ["0", "free reserved"]);
}

#[test]
fn a_card_that_fails_does_not_stop_the_test_of_the_next() {
    let host = Host::with(vec![Card { cuda_error: 214, ..Card::default() }, Card::default()]);
    assert_mentions(&test(&host, 1), &["FAIL  GPU 0", "214", "GPU 1        it is free again"]);
    host.change(|machine| machine.quirks = vec!["no_fabric"]);
    assert_mentions(&test(&host, 1), &["fabric manager"]);
}

#[test]
fn a_driver_that_is_known_to_list_nothing_skips_that_step() {
    let host = Host::new(1);
    host.change(|machine| machine.quirks = vec!["no_lists"]);
    assert_mentions(&test(&host, 0), &["skip  GPU 0        the driver lists no process"]);
}

#[test]
fn mig_slices_and_a_uuid_without_a_prefix_pass() {
    let slice = Card { parent: Some(0), ..Card::default() };
    let bare = Card { has_prefix: false, ..Card::default() };
    let host = Host::with(vec![Card { mig: true, ..Card::default() }, bare, slice.clone(), slice]);
    assert_mentions(&test(&host, 0), &["passed on 3 of 3"]);
}

#[test]
fn nothing_passes_that_was_not_tried() {
    let host = Host::new(2);
    host.gpulock("doctor --test --simulate 2").fails(125);
    let mut holder = host.run("").start();
    let _large = host.enqueue(host.run("--gpus 2"));
    assert_mentions(&test(&host, 75), &["another job wants it"]);
    holder.expect(75, "gpulock doctor --test");
    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_mentions(&test(&host, 1), &["no GPU was tried"]);
    assert_eq!(opened(&host), "");
}

#[test]
fn a_cuda_that_hangs_fails_and_leaves_nothing() {
    let host = Host::new(1);
    host.configure("driver_timeout = '2s'");
    host.change(|machine| machine.hang = Some("touch"));
    assert_mentions(&test(&host, 1), &["hangs"]);
    host.falls_quiet();
    assert_eq!(host.states(), "free");
}
