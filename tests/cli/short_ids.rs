//! An id may be shortened to its first 4 or more digits.

use crate::support::*;

#[test]
fn every_command_takes_the_start_of_an_id_in_any_case() {
    let host = Host::new(2);
    let job = host.accept(host.submit("--time-limit 1h"));
    // Too long to be a pid.
    let short = format!(" {} ", job.id[..8].to_uppercase());
    job.starts_try(1);
    for (before, after) in [("jobs", ""), ("logs", ""), ("extend", "1h"), ("cancel", ""), ("rerun", "")] {
        host.gpulock(before).arg(&short).words(after).ok();
    }
    host.gpulock("release --force").arg(&short).ok();
    host.gpulock("wait").arg(&short).fails(143);

    let mut run = host.run("").start();
    host.gpulock("cancel").arg(&run.id()[..8]).ok();
    run.dies_of(SIGTERM);
}

#[test]
fn too_few_digits_and_an_unknown_start_are_refused() {
    let host = Host::new(1);
    for command in ["jobs", "logs", "rerun", "wait", "cancel", "release"] {
        assert_mentions(&host.gpulock(command).arg("abc").fails(125), &["first 4 or more"]);
        assert_mentions(&host.gpulock(command).arg("abcd").fails(125), &["abcd", "gpulock jobs"]);
    }
}

#[test]
fn a_start_that_an_ended_job_has_too_ends_nothing() {
    let host = Host::new(1);
    let job = host.accept(host.submit(""));
    let twin = format!("{}{}", &job.id[..8], if job.id.ends_with("0000") { "1111" } else { "0000" });
    std::fs::write(host.record_folder().join(&twin), "").unwrap();
    for command in ["cancel", "release --force", "wait", "logs"] {
        assert_mentions(&host.gpulock(command).arg(&job.id[..8]).fails(125), &[&job.id, &twin, "more digits"]);
    }
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn a_number_that_is_a_pid_and_the_start_of_an_id_is_refused() {
    let host = Host::new(1);
    let mut shell = host.call("unshare --pid --fork --kill-child --mount-proc").start();
    shell.ask("echo 4320 >/proc/sys/kernel/ns_last_pid; gpulock run sleep 600 >/dev/null 2>&1 &");
    eventually("it runs", || shell.ask("gpulock status").contains("4321"));
    let _lifeline = lifeline(host.path("locks/v1/submitted/4321abcdef01"));
    for line in ["cancel 4321", "extend 4321 1h", "wait 4321"] {
        assert_mentions(&shell.expect(125, &format!("gpulock {line}")), &["pid", "start of an id"]);
    }
    std::fs::remove_file(host.path("locks/v1/submitted/4321abcdef01")).unwrap();
    shell.ask("gpulock cancel 4321");
}
