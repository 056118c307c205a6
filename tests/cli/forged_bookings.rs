//! Bookings that were written by hand or damaged (guarantee 12).

use crate::support::*;

#[test]
#[ignore = "needs root"]
fn invariant_12_a_booking_written_by_hand_gets_no_more_than_book_would_give() {
    let host = Host::for_many_users(2);
    host.configure("max_gpus_per_user = 1\nmax_time_limit = '1d'");
    let both = json!([host.uuid(0), host.uuid(1)]);
    let cases = [
        ("drain", json!(true), "only root can drain"),
        ("until", Value::Null, "damaged"),
        ("until", in_minutes(30), "damaged"),
        ("whole_host", json!(true), "damaged"),
        ("id", json!("00000000ffff"), "damaged"),
        ("note", json!("x".repeat(501)), "damaged"),
        ("until", in_minutes(8 * 24 * 60), "book_ahead"),
        ("until", in_minutes(2 * 24 * 60), "max_time_limit"),
        ("gpus", both, "max_gpus_per_user"),
    ];
    for (field, value, cause) in cases {
        let id = host.write_booking(BOB, 1, |booking| booking[field] = value);
        assert_mentions(&host.gpulock("status").user(ALICE).exits(0).stderr(), &[&id, "61002", "passed over", cause]);
        assert_eq!((host.bookings(), host.run("--devices 0").user(ALICE).gets()), (json!([]), "0".into()));
        host.gpulock("cancel").arg(id).user(BOB).ok();
    }
    host.write_booking(BOB, 1, |_| {});
    assert_eq!(column(&host.bookings(), "user"), json!(["61002"]));
    host.run("--devices 0").user(ALICE).must_wait();
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_later_file_takes_no_booked_time_whatever_its_name_and_dates() {
    let host = Host::for_many_users(1);
    let bobs = host.write_booking(BOB, 1, |it| (it["from"], it["until"]) = (in_minutes(600), in_minutes(660)));
    clock_ticks();
    let id = host.book("--for 2h").user(ALICE).ok();
    host.write_booking(BOB, 1, |booking| booking["from"] = in_minutes(-5));
    host.call("touch --date 2020-01-01").arg(host.booking_file(&bobs)).user(BOB).ok();
    assert_eq!(column(&host.bookings(), "id"), json!([id]));
    assert_eq!(host.run("").user(ALICE).gets(), "0");
    host.run("--time-limit 1m").user(BOB).must_wait();
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_forged_booking_keeps_no_job_from_being_extended_or_cancelled() {
    let host = Host::for_many_users(1);
    for canceller in [ALICE, 0] {
        let mut job = host.run("--time-limit 3h").user(ALICE).start();
        let id = job.id();
        host.write_booking(BOB, u64::from_str_radix(&id, 16).unwrap(), |_| {});
        host.gpulock("extend").args([&id, "1h"]).user(ALICE).ok();
        host.gpulock("cancel").arg(&id[..5]).user(canceller).ok();
        job.dies_of(SIGTERM);
        assert_eq!(std::fs::remove_file(host.booking_file(&id)).is_ok(), canceller == ALICE);
    }
}

#[test]
fn invariant_12_a_damaged_booking_is_named_and_spoils_no_other() {
    let host = Host::with_history(2);
    let (whole, cut) = (host.book("--for 1h").ok(), host.book("--for 1h").ok());
    std::fs::write(host.booking_file(&cut), &std::fs::read(host.booking_file(&cut)).unwrap()[..40]).unwrap();
    make_fifo(host.booking_file("000000000001"));
    std::os::unix::fs::symlink(host.booking_file(&whole), host.booking_file("000000000002")).unwrap();
    std::fs::File::create(host.booking_file("000000000003")).unwrap().set_len(1 << 40).unwrap();
    let status = host.gpulock("status --json").exits(0);
    assert_mentions(&status.stderr(), &[&cut, "000000000001", "000000000002", "000000000003", "rm -r"]);
    assert_mentions(&host.gpulock("doctor").ok(), &["warn  bookings", &cut]);
    assert_eq!(column(&host.bookings(), "id"), json!([whole]));
    assert_eq!(host.run("true").exits(0).stderr(), "");

    chmod(host.booking_file(&whole), 0o666);
    assert_mentions(&host.gpulock("status").exits(0).stderr(), &["others can write it"]);
    host.gpulock("cancel 000000000001 000000000002 000000000003").args([whole, cut]).ok();
    assert_eq!(host.booking_files(), [""; 0]);
}

#[test]
#[ignore = "needs root and user namespaces"]
fn invariant_12_a_user_namespace_makes_nobody_root() {
    let host = Host::for_many_users(2);
    let inside = |args: &str| host.call("unshare --map-root-user gpulock").words(args).user(ALICE);
    assert_mentions(&inside("drain").fails(125), &["only root"]);
    host.drain("--devices 1");
    assert_mentions(&inside("run --nonblock --devices 1 true").fails(75), &["drained"]);

    let mut job = inside("run --time-limit 3h").start();
    host.write_booking(BOB, 1, |booking| booking["drain"] = json!(true));
    job.ask("gpulock extend 1h");
}

#[test]
fn a_folder_that_cannot_be_read_is_named() {
    let host = Host::with_history(1);
    chmod(host.path("history"), 0o300);
    assert_mentions(&host.gpulock("status").not_root().exits(0).stderr(), &["cannot read the bookings"]);
    chmod(host.path("history"), 0o700);
}
