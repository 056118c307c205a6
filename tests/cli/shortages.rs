//! A shortage of processes, space or inodes refuses a new job at worst. It never loses an accepted one.

use crate::support::*;

/// A root shell in which this folder of the host is a small filesystem of its own.
fn shell_with_small(host: &Host, folder: &str) -> Job {
    let mut shell = host.call("unshare --mount --propagation private").start();
    shell.ask(&format!("mkdir {folder} && mount -t tmpfs -o size=256k,nr_inodes=100 none {folder}"));
    shell
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_full_disk_refuses_a_new_job_but_records_the_ends_of_the_others() {
    let host = Host::new(1);
    let _gate = lifeline(host.path("gate"));
    let mut shell = shell_with_small(&host, "history");
    let running = shell.ask("gpulock submit sh -c 'read line <gate; exit 3'");
    let queued = shell.ask("gpulock submit true");
    shell.expect(1, "cat /dev/zero >history/filler");
    assert_mentions(&shell.expect(125, "gpulock submit touch ran"), &["No space", "Free some space"]);
    assert_eq!(host.queued_ids(), [&*queued]);
    host.write("gate", "\n");
    shell.expect(3, &format!("gpulock wait {running}"));
    shell.ask(&format!("gpulock wait {queued}"));
    assert_mentions(&shell.ask("gpulock jobs"), &["2 jobs: 1 ok, 1 failed"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_lock_folder_with_no_inode_left_delays_a_job() {
    let host = Host::new(1);
    let mut shell = shell_with_small(&host, "locks");
    shell.ask("gpulock wait $(gpulock submit true)");
    eventually("its processes have gone", || host.processes() == [shell.pid]);
    shell.ask("for n in $(seq 100); do touch locks/filler$n; done; true");
    let [kept, cancelled] = [(); 2].map(|()| shell.ask("gpulock submit true"));
    shell.ask(&format!("gpulock cancel {cancelled}; rm locks/filler*; gpulock wait {kept}"));
    assert_eq!(host.job_states(), "ok ok cancelled");
}

#[test]
#[ignore = "needs root and prlimit"]
fn a_limit_on_processes_delays_a_job_and_uses_no_retry() {
    // No other test has this user, whose processes the limit counts.
    const USER: u32 = 61_031;
    let host = Host::for_many_users(4);
    let mut holder = host.run("--gpus all").start();
    let submit = || {
        let mut process = host.call("prlimit --nproc=30 gpulock submit true").user(USER).spawn();
        process.wait().success().then(|| process.stdout().trim().to_owned())
    };
    let ids: Vec<_> = std::iter::from_fn(submit).take(30).collect();
    assert!((5..30).contains(&ids.len()), "{} were accepted", ids.len());
    // These use up what the last refusal left, so that the first try cannot start its keeper.
    let sleepers = [(); 8].map(|()| host.call("sleep 600").user(USER).spawn());
    holder.finish();
    eventually("a job is delayed", || host.read(&format!("gpulock-{}.log", ids[0])).contains("is delayed"));
    drop(sleepers);
    host.gpulock("wait --mine").user(USER).ok();
    let jobs = host.gpulock("jobs --json").user(USER).json();
    assert_eq!(column(&jobs["jobs"], "tries"), json!(vec![1; ids.len()]));
}
