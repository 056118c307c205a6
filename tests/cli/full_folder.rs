//! A full lock folder refuses no job.

use crate::support::*;

/// A host whose lock folder is a small filesystem of its own, which only commands from `call` see.
struct SmallHost {
    shell: Job,
    host: Host,
}

impl SmallHost {
    fn new(gpus: usize) -> SmallHost {
        let host = Host::new(gpus);
        let mut shell = host.call("unshare --mount --propagation private").start();
        shell.ask("mkdir locks && mount -t tmpfs -o size=256k,nr_inodes=100 none locks && gpulock run -g all true");
        eventually("its keeper has gone", || host.processes() == [shell.pid]);
        SmallHost { shell, host }
    }

    fn call(&self, args: &str) -> Call {
        self.host.call(&format!("nsenter --target {} --mount --wd gpulock {args}", self.shell.pid))
    }

    fn fill(&mut self) {
        self.shell.expect(1, "cat /dev/zero >>locks/filler");
    }

    fn queue(&self) -> Value {
        self.call("status --json").json()["queue"].clone()
    }

    fn enqueue(&self, request: &str) -> Job {
        let mut job = self.call("run").words(request).submit();
        job.says("waiting");
        job
    }
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn jobs_with_no_room_for_a_label_queue_show_and_run_in_turn() {
    let mut host = SmallHost::new(2);
    host.fill();
    let mut holder = host.call("run --devices 0").start();
    let mut waiters = [(); 3].map(|()| host.enqueue("--devices 0"));
    assert_eq!(column(&host.queue(), "pid"), json!([null, null, null]));
    assert_mentions(&host.call("status").ok(), &["no room for its description"]);
    assert_eq!(host.call("run").gets(), "1", "they hold back no GPU that they do not want");

    holder.finish();
    for waiter in &mut waiters {
        waiter.starts();
        waiter.finish();
    }
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_waiter_with_no_label_is_served_behind_a_planner_that_wants_another_gpu() {
    let mut host = SmallHost::new(2);
    let _first = host.call("run --devices 0").start();
    let _planner = host.enqueue("--devices 0");
    host.fill();
    let mut second = host.call("run --devices 1").start();
    let mut waiter = host.enqueue("--devices 1");
    second.finish();
    waiter.starts();
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn jobs_with_no_label_can_be_extended_released_and_cancelled() {
    let mut host = SmallHost::new(2);
    host.fill();
    let mut job = host.call("run --time-limit 1h").start();
    assert_mentions(&job.ask("gpulock extend 2h"), &["now has 2h59m left"]);
    assert_mentions(&job.expect(125, "gpulock extend $$"), &["no duration is given"]);
    assert_mentions(&job.expect(125, "gpulock cancel $$"), &["no description", "Give the id"]);
    host.shell.hold("");
    let mut waiter = host.enqueue("");
    host.call("cancel").arg(host.queue()[0]["id"].as_str().unwrap()).ok();
    waiter.dies_of(SIGTERM);
    host.shell.ask(r#"eval "$(gpulock release)""#);
    host.call("cancel").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(host.call("run --gpus 2").gets(), "0,1");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn descriptions_come_back_once_there_is_room() {
    let mut host = SmallHost::new(1);
    host.fill();
    let (holder, waiter) = (host.call("run").start(), host.enqueue(""));
    host.shell.ask("rm locks/filler");
    eventually("both are described", || {
        let status = host.call("status --json").json();
        status["reservations"][0]["pid"] == holder.pid && status["queue"][0]["pid"] == waiter.pid
    });
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn with_no_inode_left_a_job_waits_for_one() {
    let mut host = SmallHost::new(1);
    host.shell.ask("for n in $(seq 100); do touch locks/filler$n; done; true");
    assert_mentions(&host.call("run").must_wait(), &["No space", "Free some space"]);
    let mut waiter = host.enqueue("");
    assert_mentions(&host.call("cancel --mine").fails(125), &["no inodes left", "Ctrl-C"]);
    host.shell.ask("rm locks/filler*");
    waiter.starts();
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn waiters_that_have_the_last_inodes_give_them_up_for_a_free_gpu() {
    let mut host = SmallHost::new(1);
    host.shell.ask("exec 9<$(echo locks/*.lock); flock 9");
    let mut waiters = [(); 4].map(|()| host.call("run true").spawn());
    waiters.iter_mut().for_each(|waiter| waiter.says("waiting"));
    host.shell.ask("for n in $(seq 100); do touch locks/filler$n; done; exec 9<&-");
    waiters.iter_mut().for_each(|waiter| waiter.exits(0));
}
