//! Several jobs on one GPU.

use crate::support::*;

#[test]
fn an_amount_is_a_fraction_a_percentage_or_a_size() {
    let host = Host::with(vec![Card { total_mib: Some(40960), ..Card::default() }]);
    for amount in ["0.25", "1/4", "25%", "10GiB", "10gib"] {
        assert_eq!(host.run("--share").arg(amount).sees("GPULOCK_SHARE"), "0.25", "{amount}");
    }
    assert_eq!(host.run("").start().var("GPULOCK_SHARE"), "unset");
}

#[test]
fn shares_fill_one_gpu_before_the_next() {
    let host = Host::new(2);
    let mut thirds = [(); 3].map(|()| host.run("--share 1/3 --nonblock").start());
    assert_eq!(thirds.each_mut().map(Job::gpus), ["0"; 3]);
    assert_eq!(host.states(), "shared free");
    assert_eq!(host.run("--share 1%").gets(), "1");

    thirds[1].finish();
    assert_eq!(host.run("--share 1/3 --devices 0").gets(), "0");
    host.run("--share 0.34 --devices 0").must_wait();
}

#[test]
fn tenths_add_up_to_exactly_the_whole() {
    let host = Host::new(1);
    let _shares = ["0.1", "0.2", "0.3", "0.3", "0.1"].map(|amount| host.run("--nonblock --share").arg(amount).start());
    host.run("--share 0.001").must_wait();
}

#[test]
fn a_share_prefers_a_gpu_that_has_shares_to_a_free_one() {
    let host = Host::new(3);
    let _share = host.run("--share 0.25 --devices 2").start();
    assert_eq!(host.run("--share 0.5").gets(), "2");
    assert_eq!(host.run("--share 0.5 --gpus 2").gets(), "0,2");
}

#[test]
fn shares_and_whole_reservations_exclude_each_other() {
    let host = Host::new(1);
    let mut whole = host.run("").start();
    let mut shares = [(); 2].map(|()| host.enqueue(host.run("--share 0.1")));
    whole.finish();
    shares.iter_mut().for_each(Job::starts);

    let mut next = host.enqueue(host.run(""));
    assert_mentions(&host.run("--share 0.1").must_wait(), &["1 ahead"]);
    shares[0].finish();
    assert_eq!(host.queue(), [next.pid]);
    shares[1].finish();
    next.starts();
}

#[test]
fn concurrent_joiners_fill_the_gpu_and_never_overfill_it() {
    for _ in 0..3 {
        let host = Host::new(1);
        let mut jobs: Vec<_> = (0..10).map(|_| host.run("--share 0.25").submit()).collect();
        while !jobs.is_empty() {
            let started = || jobs.iter().filter(|job| job.has_started()).count();
            eventually("the GPU is full and the rest wait", || {
                assert!(started() <= 4, "{} quarters on one GPU", started());
                started() == jobs.len().min(4) && host.queue().len() == jobs.len() - started()
            });
            let running: Vec<_> = jobs.extract_if(.., |job| job.has_started()).collect();
            running.into_iter().for_each(|mut job| job.finish());
        }
    }
}

#[test]
fn joiners_that_all_saw_the_same_room_do_not_all_take_it() {
    let host = Host::new(1);
    let _first = host.run("--share 0.5").start();
    // That list is asked for after the holders have been counted, and before the claim.
    host.change(|machine| machine.hang = Some("mps"));
    let mut joiners = [(); 3].map(|()| host.run("--share 0.5").submit());
    joiners.iter_mut().for_each(|joiner| joiner.says("slow to answer"));
    host.change(|machine| machine.hang = None);

    let started = || joiners.iter().filter(|joiner| joiner.has_started()).count();
    eventually("each has started or waits", || started() > 0 && started() + host.queue().len() == 3);
    assert_eq!(started(), 1);
}

#[test]
fn a_share_counts_for_its_size_whatever_happens_to_its_label() {
    let host = Host::new(1);
    let mut share = host.run("--share 0.75").start();
    let label = host.label(&mut share);
    let check = || {
        host.run("--share 0.5").must_wait();
        assert_eq!(host.run("--share 0.25").gets(), "0");
        assert_eq!(column(&host.status()["reservations"], "share"), json!([0.75]));
    };
    std::fs::write(&label, b"{\"job\":\xff").unwrap();
    check();
    std::fs::remove_file(&label).unwrap();
    check();
}

#[test]
fn a_share_counts_after_its_keeper_is_killed() {
    let host = Host::new(1);
    let mut share = host.run("--share 0.75").start();
    kill(host.keeper(share.pid));
    host.run("--share 0.5").must_wait();
    share.finish();
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_shared_flock_keeps_shares_out_as_its_size_is_unknown() {
    let host = Host::new(1);
    let mut flock = host.flock("--shared", 0);
    host.run("--share 0.1").must_wait();
    host.run("").must_wait();

    let mut share = host.enqueue(host.run("--share 0.1"));
    flock.finish();
    share.starts();
    assert!(host.is_locked(0));
}

#[test]
fn a_held_process_gets_its_share_where_it_is_and_not_on_the_fullest_gpu() {
    let host = Host::new(2);
    let _other = host.run("--share 0.25").start();
    let mut shell = host.shell();
    host.put_on_gpu(1, shell.pid);
    shell.hold("--share 0.25");
    assert_eq!(shell.gpus(), "1");
}
