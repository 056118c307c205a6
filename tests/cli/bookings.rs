//! `book`: what it takes, what it refuses, and who can run on a booked GPU.

use crate::support::*;

const CAROL: u32 = 61003;

#[test]
fn a_booking_is_listed_survives_a_reboot_and_is_cancelled_by_a_short_id() {
    let host = Host::with_history(3);
    let id = host.book("--devices 2,1 --from 2h --for 90M --note").arg("demo \x1b[2J").ok();
    host.run("true").ok();
    host.power_cut();
    let booking = &host.bookings()[0];
    assert_eq!((&booking["id"], &booking["gpus"]), (&json!(id), &json!([host.uuid(1), host.uuid(2)])));
    assert_eq!(time(&booking["until"]).duration_since(time(&booking["from"])).as_mins(), 90);
    assert_mentions(&host.gpulock("status --mine").ok(), &[&id, "1,2", r"# demo \u{1b}[2J"]);
    assert_mentions(&host.gpulock("completions --jobs --bookings").ok(), &[&format!("{id}\tbooking demo")]);
    assert_mentions(&host.gpulock("status --format prometheus").ok(), &["gpulock_bookings{kind=\"booking\"} 1"]);

    host.gpulock("cancel --mine").ok();
    assert_mentions(&host.gpulock("cancel").arg(&id).arg("ffffffffffff").fails(125), &["Nothing was cancelled"]);
    assert_eq!(host.booking_files().len(), 1);
    host.gpulock("cancel").arg(id[..5].to_uppercase()).ok();
    assert_eq!((host.bookings(), host.booking_files()), (json!([]), vec![]));
}

#[test]
fn bad_input_is_refused_with_its_cause_and_stores_nothing() {
    let host = Host::with_history(2);
    let cases = [
        ("--from 2020-01-01T10:00 --for 1h", "in the past"),
        ("--from -1h --for 1h", "in the past"),
        ("--from soon --for 1h", "not a time"),
        ("--for -1h", "end before it begins"),
        ("--for 0", "more than 0"),
        ("--from 1h", "--for"),
        ("--devices 7 --for 1h", "no GPU 7"),
        ("--gpus 3 --for 1h", "only 2 can serve"),
        ("--gpus 0 --for 1h", "1 GPU or more"),
        ("--model a100 --for 1h", "does not match"),
        ("--from 2033-03-27T02:30 --for 1h", "daylight saving skips"),
        ("--from 2033-10-30T02:30 --for 1h", "daylight saving repeats"),
    ];
    for (args, cause) in cases {
        assert_mentions(&host.book(args).env("TZ", "CET-1CEST,M3.5.0,M10.5.0/3").fails(125), &[cause]);
    }
    assert_mentions(&host.sh("gpulock book --for 1h >/dev/full").fails(125), &["standard output"]);
    assert_eq!(host.booking_files(), [""; 0]);
    assert_mentions(&Host::new(1).book("--for 1h").fails(125), &["history folder", "gpulock setup"]);
}

#[test]
fn an_ended_booking_is_cleared() {
    let host = Host::with_history(1);
    let id = host.book("--for 1h").ok();
    assert!(host.booking_file(&id).exists());
    assert_eq!(host.gpulock("status --json").on_kernel("CLOCK_AHEAD").json()["bookings"], json!([]));
    assert_eq!(host.booking_files(), [""; 0]);
}

#[test]
fn a_simulated_pools_bookings_are_its_own() {
    let host = Host::with_history(1);
    host.book("--simulate 1 --for 1h").ok();
    let count = |args: &str| host.gpulock("status --json").words(args).json()["bookings"].as_array().unwrap().len();
    assert_eq!(["--simulate 1", "--simulate 1 --dir locks/", "--simulate 1 --dir other", ""].map(count), [1, 1, 0, 0]);
}

#[test]
fn of_racing_bookings_as_many_win_as_there_are_gpus() {
    for gpus in [1, 1, 1, 3, 3] {
        let host = Host::with_history(gpus);
        let mut racers: Vec<_> = (0..8).map(|_| host.book("--from 1h --for 1h").spawn()).collect();
        let mut statuses: Vec<_> = racers.iter_mut().map(|racer| racer.wait().code().unwrap()).collect();
        statuses.sort();
        assert_eq!(statuses, [vec![0; gpus], vec![75; 8 - gpus]].concat());
        let mut printed: Vec<_> =
            racers.iter().flat_map(|racer| racer.stdout().lines().map(String::from).next()).collect();
        printed.sort();
        let mut listed: Vec<String> = serde_json::from_value(column(&host.bookings(), "id")).unwrap();
        listed.sort();
        assert_eq!((printed, host.booking_files().len()), (listed, gpus));
    }
}

#[test]
#[ignore = "needs root"]
fn of_a_booking_and_an_endless_job_that_race_one_wins() {
    let host = Host::for_many_users(1);
    for round in 0..30 {
        // As after a boot, when the job has to make the lock folder.
        if round % 2 == 0 {
            host.sh("rm -rf locks").ok();
        }
        let mut book = host.book("--from 1h --for 1h").user(ALICE).spawn();
        let mut job = host.run("--nonblock").user(BOB).submit();
        let is_booked = book.wait().success();
        let has_started = job.until("started or gave up", |job| {
            let (started, refused) = (job.stdout().contains("<started>"), job.stderr().contains("cannot get"));
            (started || refused).then_some(started)
        });
        assert!(!(is_booked && has_started), "both won: {}", host.gpulock("status").ok());
        drop(job);
        host.falls_quiet();
        if is_booked {
            host.gpulock("cancel").arg(book.stdout().trim()).ok();
        }
    }
}

#[test]
#[ignore = "needs root"]
fn only_gpus_that_are_sure_to_be_free_are_booked() {
    let host = Host::for_many_users(7);
    let requests = [(BOB, ""), (BOB, "--time-limit 1h"), (BOB, "--preemptible"), (ALICE, ""), (BOB, "--time-limit 1m")];
    let jobs = requests.map(|(user, request)| host.run(request).user(user).start());
    kill(host.keeper(jobs[4].pid));
    host.put_on_gpu(5, std::process::id() as i32);
    let _flock = host.flock("", 6);
    let refusal = host.book("--gpus 3 --from 30m --for 1h").user(ALICE).fails(75);
    assert_mentions(&refusal, &["only 2 are sure", "GPU 0 is held by job", "has no time limit", "another 59m"]);
    assert_mentions(&refusal, &["GPU 4 is held", "GPU 5 is busy", "GPU 6 is locked"]);

    let id = host.book("--gpus 3 --from 2h --for 1h").user(ALICE).ok();
    assert_eq!(host.bookings()[0]["gpus"], json!([1, 2, 3].map(|row| host.uuid(row))));
    assert_mentions(&host.book("-d 1 --from 179m --for 1h").user(CAROL).fails(75), &["booked for 61001", &id]);
    assert_mentions(&host.gpulock("cancel").arg(&id).user(CAROL).fails(125), &["belongs to 61001"]);
    host.book("-d 1 --from 181m --for 1h").user(CAROL).ok();
    host.gpulock("cancel").arg(&id[..6]).ok();
    assert_eq!(column(&host.bookings(), "user"), json!(["61003"]));
}

#[test]
#[ignore = "needs root"]
fn a_booking_keeps_away_from_those_of_others_and_says_if_one_follows() {
    let host = Host::for_many_users(2);
    host.book("--from 5h --for 1h").user(BOB).ok();
    assert!(!host.book("--from 1h --for 1h").user(ALICE).exits(0).stderr().contains("--time-limit"));
    assert_eq!(host.bookings()[0]["gpus"], json!([host.uuid(1)]));
    assert_mentions(&host.book("-d 0 --for 1h").user(ALICE).exits(0).stderr(), &["--time-limit", "booked for 61002"]);
    let warnings = |user| host.gpulock("status").user(user).ok().matches("! your jobs need a time limit").count();
    assert_eq!([ALICE, BOB].map(warnings), [1, 0]);
}

#[test]
fn a_booking_keeps_away_from_its_users_own_long_job_or_says_so() {
    let host = Host::with_history(2);
    let mut job = host.run("").start();
    let said = host.book("--from 2h --for 2").exits(0).stderr();
    assert_mentions(&said, &["booked GPU 1", "(in 2h00m, for 2s)"]);
    assert_mentions(
        &host.book("-d 0 --for 1h").exits(0).stderr(),
        &["(now, for 1h00m)", &format!("Your job {}", job.id())],
    );
}

#[test]
#[ignore = "needs root"]
fn an_extension_counts_before_its_keeper_has_seen_it() {
    let host = Host::for_many_users(1);
    let mut job = host.run("--time-limit 10m").user(BOB).start();
    stop(host.keeper(job.pid));
    host.gpulock("extend").args([&job.id(), "5h"]).user(BOB).ok();
    assert_mentions(&host.book("--from 20m --for 1h").user(ALICE).fails(75), &["may run for another 5h"]);
}

#[test]
#[ignore = "needs root"]
fn a_request_that_a_booking_blocks_stops_no_extension() {
    let host = Host::for_many_users(3);
    let id = host.book("--devices 0 --from 1h --for 1h").user(ALICE).ok();
    let _large = host.enqueue(host.run("--gpus 3").user(BOB));
    let _endless = host.run("--devices 1").user(CAROL).start();
    let mut short = host.run("--devices 0 --time-limit 10m").user(CAROL).start();
    host.gpulock("extend").args([&short.id(), "45m"]).user(CAROL).ok();
    assert_mentions(&host.gpulock("extend").args([&id, "1h"]).user(ALICE).fails(125), &["is a booking"]);
}

#[test]
#[ignore = "needs root"]
fn a_reason_names_the_booking_that_decides() {
    let host = Host::for_many_users(2);
    host.book("--devices 0 --from 10m --for 10m").user(ALICE).ok();
    host.book("--devices 0,1 --from 3h --for 10m").user(ALICE).ok();
    assert_mentions(&host.run("").user(BOB).must_wait(), &["GPU 1 is booked for 61001 in 2h59m; it would start"]);

    let host = Host::for_many_users(2);
    host.book("--devices 0 --for 1h").user(ALICE).ok();
    let _jobs = ["--devices 0 --preemptible", ""].map(|request| host.run(request).user(CAROL).start());
    assert_mentions(&host.run("").user(BOB).must_wait(), &["GPU 0 is booked for 61001"]);
}

#[test]
#[ignore = "needs root"]
fn the_hosts_bounds_apply() {
    let host = Host::for_many_users(4);
    host.configure("max_gpus_per_user = 2\nmax_time_limit = '3d'\n[user.61002]\nmax_gpus_per_user = 3");
    let refusal = |args: &str| host.book(args).user(ALICE).fails(125);
    assert_mentions(&refusal("--from 6d --for 25h"), &["book_ahead", "7d"]);
    assert_mentions(&refusal("--for 4d"), &["max_time_limit", "3d"]);
    assert_mentions(&refusal("--gpus 3 --for 1h"), &["max_gpus_per_user is 2"]);
    for args in ["--from 1h --for 1h", "--from 3h --for 1h", "--for 3d"] {
        host.book(args).user(ALICE).ok();
    }
    assert_mentions(&refusal("--from 30m --for 1h"), &["3 GPUs at one time"]);
    host.book("--gpus 3 --from 6d --for 1d").user(BOB).ok();
    assert_eq!(host.gpulock("status --json").user(ALICE).json()["bookings"].as_array().unwrap().len(), 4);

    host.configure("book_ahead = '0'");
    assert_mentions(&refusal("--for 1m"), &["only root can book"]);
    host.book("--gpus all --from 30d --for 30d").ok();
    assert_eq!(column(&host.bookings(), "user"), json!(["root"]));
}

#[test]
fn a_user_has_at_most_100() {
    let host = Host::with_history(1);
    host.sh("for hour in $(seq 100); do gpulock book -q --simulate 1 --from ${hour}h --for 1m || exit; done").ok();
    assert_mentions(&host.book("--simulate 1 --for 1m").fails(125), &["at most 100"]);
    assert_mentions(&host.gpulock("status --simulate 1").ok(), &["90 more"]);
}

#[test]
#[ignore = "needs root"]
fn before_a_booking_only_jobs_that_end_in_time_start_there() {
    let host = Host::for_many_users(2);
    host.book("--devices 1 --from 2h --for 1h --note demo").user(ALICE).ok();
    assert_eq!(host.run("--time-limit 1h").user(BOB).gets(), "1");
    let mut endless = host.run("").user(BOB).start();
    assert_eq!(endless.gpus(), "0");
    let advice = "GPU 1 is booked for 61001 in 1h59m (demo); it would start now with --time-limit 1h59m or less";
    for request in ["", "--time-limit 3h", "--share 0.1", "--priority 9"] {
        assert_mentions(&host.run(request).user(BOB).must_wait(), &[advice]);
    }
    assert_mentions(&host.run("").must_wait(), &[advice]);
    assert_eq!([host.run("--preemptible").user(BOB).gets(), host.run("").user(ALICE).gets()], ["1", "1"]);

    let mut waiter = host.enqueue(host.run("").user(BOB));
    waiter.says("expected to start in 2h59m");
    let starts = time(&host.status()["queue"][0]["starts"]).duration_since(time(&host.bookings()[0]["until"]));
    assert_eq!(starts.as_secs(), 0);
    let mut short = host.run("--time-limit 1h").user(CAROL).start();
    let id = short.id();
    host.gpulock("extend").args([&id, "30m"]).user(CAROL).ok();
    let refusal = host.gpulock("extend").args([&id, "1h"]).user(CAROL).fails(125);
    assert_mentions(&refusal, &["booked for 61001", "Ask for 29m or less"]);
}

#[test]
#[ignore = "needs root"]
fn during_a_booking_its_user_goes_first_and_a_job_runs_on_past_its_end() {
    let host = Host::for_many_users(2);
    let id = host.book("--devices 1 --for 1h").user(ALICE).ok();
    assert_eq!(host.run("").user(ALICE).gets(), "1");
    assert_eq!(host.states(), "free free");
    assert_mentions(host.status()["gpus"][1]["reason"].as_str().unwrap(), &["booked for 61001 for another 59m"]);
    assert_mentions(&host.run("-d 1 --time-limit 1").user(BOB).must_wait(), &["it would start now with --preemptible"]);

    let mut filler = host.run("--devices 1 --preemptible").user(CAROL).start();
    let mut urgent = host.enqueue(host.run("--devices 1 --priority 5").user(BOB));
    assert_eq!(filler.gpus(), "1");
    let mut own = host.run("--devices 1").user(ALICE).start();
    filler.dies_of(SIGTERM);
    host.gpulock("cancel").arg(id).user(ALICE).ok();
    assert_eq!((own.gpus(), urgent.has_started()), ("1".into(), false));
    own.finish();
    urgent.starts();
}

#[test]
#[ignore = "needs root"]
fn a_booking_begins_and_ends_by_itself() {
    let host = Host::for_many_users(1);
    host.book("--from 1 --for 1").user(ALICE).ok();
    let until = host.bookings()[0]["until"].as_str().map(|until| until.parse::<jiff::Timestamp>().unwrap());
    let started = host.run("date -u +%FT%T.%NZ").user(BOB).ok();
    assert!(until.is_none_or(|until| time(&json!(started)) >= until));
}

#[test]
#[ignore = "needs root"]
fn a_users_own_history_folder_hides_no_booking() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    host.write(".config/gpulock/config.toml", format!("history_dir = {:?}", host.path("history")));
    shell.ask("gpulock setup --quiet && gpulock drain --quiet && ls /var/lib/gpulock/booking-v1.*");
    assert_mentions(&shell.expect(75, "gpulock run --nonblock true"), &["drained"]);
}
