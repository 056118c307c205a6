//! Which GPUs a request means, the inherited mask (invariant 6), and requests that make no sense.

use crate::support::*;

#[test]
fn devices_are_named_by_id_range_or_uuid() {
    let host = Host::new(4);
    let uuid = host.uuid(2);
    for (request, gpus) in [
        ("--gpus all", "0,1,2,3"),
        ("--devices 1-3", "1,2,3"),
        ("--devices 3,0", "3,0"),
        ("--devices 1,1", "1"),
        ("--devices 3,1,0 --gpus 2", "3,1"),
        (&format!("--devices {uuid}"), "2"),
        (&format!("--devices {}", uuid[..7].to_uppercase()), "2"),
    ] {
        assert_eq!(host.run(request).gets(), gpus, "{request}");
    }
    assert_eq!(host.run("--devices 2 --uuid").sees(MASK), uuid);
}

#[test]
fn a_taken_favourite_gives_way_to_the_next() {
    let host = Host::new(4);
    let _holder = host.run("--devices 3").start();
    assert_eq!(host.run("--devices 3,1,0 --gpus 1").gets(), "1");
}

#[test]
fn bad_input_exits_125_and_locks_nothing() {
    let host = Host::new(2);
    let long_note = format!("--note {}", "x".repeat(501));
    for (request, cause) in [
        ("--frobnicate", "--frobnicate"),
        ("--gpus 3", "only 2"),
        ("--gpus -1", "--gpus"),
        ("--gpus 1.5", "--gpus"),
        ("--gpus 99999999999999999999", "--gpus"),
        ("--devices 2", "no GPU 2"),
        ("--devices 1-0", "1-0"),
        ("--devices 0-99999999999", "0-99999999999"),
        ("--devices GPU-0", "no GPU GPU-0"),
        ("--devices GPU-f", "more of the UUID"),
        ("--devices 0 --gpus 2", "only 1"),
        ("--model V100", "V100"),
        ("--min-memory 1000G", "--min-memory"),
        ("--min-memory much", "--min-memory"),
        ("--share 0", "--share"),
        ("--share 1.5", "--share"),
        ("--share 1/0", "--share"),
        ("--share nan", "--share"),
        ("--share 100G", "--share"),
        ("--timeout soon", "--timeout"),
        ("--timeout -1", "--timeout"),
        ("--time-limit 0", "--time-limit"),
        ("--linger 1e99", "--linger"),
        ("--priority high", "--priority"),
        ("-E 256", "255"),
        ("--touch=twice", "--touch"),
        ("--simulate 0", "--simulate"),
        (&long_note, "500"),
    ] {
        assert_mentions(&host.run(request).refused(), &[cause]);
    }
    host.run("").fails(125);
    host.gpulock("frobnicate").fails(125);
    assert!(!host.is_locked(0) && !host.is_locked(1));
    assert_eq!(host.records(), [""; 0]);
}

#[test]
fn a_refusal_exits_75_or_as_told() {
    let host = Host::new(1);
    let holder = host.run("").start();
    assert_mentions(&host.run("").must_wait(), &["GPU 0", &format!("pid {}", holder.pid)]);
    host.run("--timeout 0 true").fails(75);
    assert_mentions(&host.run("--timeout 100ms true").fails(75), &["100ms"]);
    host.run("--nonblock -E 0 echo ran").fails(0);
    host.run("--gpus 2 -E 9 true").fails(125);
    assert_eq!(host.run("--nonblock --quiet -E 9 true").exits(9).stderr(), "");
    assert_eq!(host.queue(), [0; 0]);
}

#[test]
fn a_folder_that_cannot_be_made_names_both_remedies() {
    let host = Host::new(1);
    let complaint = host.run("--dir config.toml/locks").refused();
    assert_mentions(&complaint, &["config.toml/locks", "sudo gpulock setup", "GPULOCK_DIR"]);
    assert!(!host.path("locks").exists(), "it fell back to another folder");
}

#[test]
fn a_network_filesystem_refused() {
    assert_mentions(&Host::new(1).run("").on_kernel("ALL_ON_NFS").refused(), &["NFS", "GPULOCK_DIR"]);
}

#[test]
fn invariant_06_the_mask_is_read_as_the_driver_reads_it() {
    let host = Host::new(4);
    let uuid = host.uuid(2);
    for (mask, pool) in [
        ("3,1", "3,1"),
        ("1,", "1"),
        (" 1 ", "1"),
        ("01", "1"),
        ("+1", "1"),
        ("1abc", "1"),
        ("1\r", "1"),
        ("1 2", "1"),
        ("1-3", "1"),
        ("1,-1,2", "1"),
        ("1,7,2", "1"),
        (&uuid, "2"),
        (&uuid[..6].to_uppercase(), "2"),
        (&format!("{uuid},junk,1"), "2"),
    ] {
        assert_eq!(host.run("--gpus all").env(MASK, mask).gets(), pool, "{mask:?}");
    }
}

#[test]
fn invariant_06_a_mask_that_shows_nothing_refused() {
    let host = Host::new(2);
    let uuid = host.uuid(0);
    let plain = ["", ",0", "-1", "7,0", "\"0\"", "[0]", "all", "NoDevFiles", "10000", "0,0", "GPU-", &uuid[4..]];
    let of_uuids = [format!(" {uuid}"), uuid.to_lowercase(), format!("{uuid},{uuid}")];
    for mask in plain.map(String::from).into_iter().chain(of_uuids) {
        assert_mentions(&host.run("").env(MASK, mask).refused(), &[MASK]);
    }
}

#[test]
fn invariant_06_the_mask_is_never_widened() {
    let host = Host::new(4);
    let run = |request| host.run(request).env(MASK, "2,3");
    assert_mentions(&run("--devices 0").refused(), &[MASK]);
    assert_mentions(&run("--gpus 3").refused(), &[MASK]);
    assert_eq!(run("--devices 3").sees(MASK), "3");

    let _both = run("--gpus 2").start();
    run("--ignore-busy").must_wait();
    assert_eq!(host.states(), "free free reserved reserved");
}
