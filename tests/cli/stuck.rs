//! Processes that gpulock cannot signal, or cannot read about.

use crate::support::*;

#[test]
#[ignore = "needs root, and a temporary folder that allows setuid"]
fn a_child_under_another_uid_is_named_with_who_must_end_it() {
    for has_keeper in [true, false] {
        let host = Host::for_many_users(1);
        host.sh(&format!("install -o {BOB} -m 4755 $(command -v setpriv) bin/as-bob")).ok();
        let mut job = host.run("").user(ALICE).start();
        // Without a keeper, what began in the clock tick of the grant is taken to have begun before it.
        clock_ticks();
        let child = job.ask(&format!("as-bob --reuid {BOB} sleep 600 & echo $!")).parse().unwrap();
        eventually("it runs", || proc_status(child, "Name").is_some_and(|name| name == "sleep"));
        if !has_keeper {
            kill(host.keeper(job.pid));
        }

        let id = job.id();
        let complaint = host.gpulock("cancel").arg(&id).user(ALICE).fails(125);
        job.dies_of(SIGTERM);
        assert_mentions(&complaint, &[&format!("{BOB} (sleep, pid {child})"), "root"]);
        assert_mentions(&job.stderr(), &[&format!("Ask {BOB} or root to end it: kill {child}")]);
        if has_keeper {
            assert_eq!(host.reservation(job.pid)["out_of_reach"], json!([{"pid": child, "user": BOB.to_string()}]));
            assert_mentions(&host.gpulock("status").env("COLUMNS", "200").ok(), &["or root must end it"]);
        }
        assert_mentions(&host.gpulock("cancel").arg(&id).fails(125), &[&format!("kill {child}")]);
        host.run("").must_wait();
        kill(child);
        host.run("true").ok();
    }
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_process_whose_variables_cannot_be_read_holds_up_no_end() {
    let host = Host::new(1);
    let mut machine = host.call("unshare --mount --propagation private").start();
    let mut job = host.call(&format!("nsenter --target {} --mount --wd gpulock run", machine.pid)).start();
    // A FIFO blocks its reader, as the file of a process that is stuck in a driver does.
    let stuck = machine.background();
    machine.ask(&format!("mkfifo fifo && mount --bind fifo /proc/{stuck}/environ"));
    host.gpulock("cancel").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(host.run("").gets(), "0");
    assert!(is_alive(stuck));
}

#[test]
fn a_stopped_keeper_is_named_and_takes_its_orders_when_it_continues() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("--time-limit 1h");
    let (id, keeper) = (shell.id(), host.keeper(shell.pid));
    stop(keeper);
    for left in ["1h59m", "2h59m"] {
        assert_mentions(&shell.ask("gpulock extend 1h"), &[left]);
    }
    assert_mentions(&host.gpulock("release").arg(id).fails(125), &[&format!("kill -CONT {keeper}")]);
    signal(keeper, SIGCONT);
    host.run("true").ok();
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_job_that_hidepid_hides_is_still_running() {
    let host = Host::for_many_users(1);
    let _job = host.run("").user(ALICE).start();
    let status = format!(
        "mount -t proc -o hidepid=2 proc /proc; setpriv --reuid {BOB} --regid {BOB} --clear-groups gpulock status --json"
    );
    let status = host.call("unshare --mount --propagation private sh -ec").arg(status).json();
    assert_eq!(status["reservations"][0]["state"], "running");
}
