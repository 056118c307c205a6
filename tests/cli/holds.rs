//! `hold` and `release`, in real shells.

use crate::support::*;

/// Values that a careless quoting would run, split or expand.
const AWKWARD: [&str; 6] = [
    "",
    "it's \"so\"",
    "two  blanks; touch pwned",
    "$(touch pwned) `touch pwned` $HOME",
    r"a\ b\\ \",
    "* !! ~ {a,b} #",
];

struct Shell {
    command: &'static str,
    /// REQUEST stands for the options.
    hold: &'static str,
    release: &'static str,
    status: &'static str,
}

const SH: Shell = Shell {
    command: "sh",
    hold: r#"eval "$(gpulock hold --pid $$ REQUEST)""#,
    release: r#"eval "$(gpulock release)""#,
    status: "$?",
};
const BASH: Shell = Shell { command: "bash", ..SH };
const TCSH: Shell = Shell {
    command: "tcsh -f",
    hold: r#"eval "`gpulock hold --pid $$ --format csh REQUEST`""#,
    release: r#"eval "`gpulock release --format csh`""#,
    status: "$status",
};
const FISH: Shell = Shell {
    command: "fish --no-config",
    hold: "gpulock hold --pid $fish_pid --format fish REQUEST | source",
    release: "gpulock release --format fish | source",
    status: "$status",
};

impl Shell {
    fn script(&self, host: &Host, request: &str, lines: &[&str]) -> Call {
        let script = lines.join("\n").replace("HOLD", &self.hold.replace("REQUEST", request));
        let script = script.replace("RELEASE", self.release).replace("STATUS", &format!("echo {}", self.status));
        host.call(self.command).arg(host.write("script", script + "\n"))
    }

    fn holds_and_releases(&self) {
        let host = Host::new(2);
        let show = r#"sh -c 'echo "${CUDA_VISIBLE_DEVICES-unset} ${GPULOCK_SHARE-unset}"'"#;
        let probe = "env -u GPULOCK_ID -u CUDA_VISIBLE_DEVICES gpulock run -q --nonblock --devices 1 true";
        let lines = ["HOLD", "STATUS", show, probe, "STATUS", "RELEASE", "STATUS", show, probe, "STATUS"];
        assert_eq!(self.script(&host, "--devices 1 --share 0.5", &lines).ok(), "0\n1 0.5\n75\n0\nunset unset\n0");
    }

    fn restores_awkward_values(&self) {
        let host = Host::new(2);
        let lines = ["HOLD", "RELEASE", "printenv GPU_ASSIGNED_ID", "printenv CUDA_VISIBLE_DEVICES"];
        for value in AWKWARD {
            let script = self.script(&host, "", &lines).env("GPU_ASSIGNED_ID", value).env(MASK, "1, 0");
            assert_eq!(script.ok(), format!("{value}\n1, 0"));
        }
        assert!(!host.path("pwned").exists());
    }

    fn gets_out_of_an_expired_or_failed_hold(&self) {
        let host = Host::new(3);
        let _holder = host.run("--devices 0").start();
        let show = r#"sh -c 'echo "[${CUDA_VISIBLE_DEVICES-unset}] ${GPULOCK_SAVED-clean}"'"#;
        let expire = "env -u GPULOCK_ID gpulock run -q true";
        let expired = self.script(&host, "--time-limit 0.1", &["HOLD", expire, "RELEASE", "STATUS", show]);
        assert_eq!(expired.env(MASK, "2,1").ok(), "0\n[2,1] clean");

        let failing = &self.hold.replace("REQUEST", "--devices 0 --nonblock");
        let lines = [failing, failing, "HOLD", "printenv GPU_ASSIGNED_ID", "RELEASE", show];
        assert_eq!(self.script(&host, "--nonblock", &lines).ok(), "1\n[unset] clean");
        assert_eq!(self.script(&host, "--nonblock", &lines).env(MASK, "0,2").ok(), "2\n[0,2] clean");
        assert_eq!(self.script(&host, "", &[failing, "RELEASE", "STATUS", show]).ok(), "0\n[unset] clean");
    }

    fn fails_visibly(&self) {
        let host = Host::new(1);
        let _holder = host.run("").start();
        let show = r#"sh -c 'echo "[${CUDA_VISIBLE_DEVICES-unset}]"'"#;
        for (request, code) in [("--nonblock", 75), ("--gpus 2", 125), ("--frobnicate", 125)] {
            assert_eq!(self.script(&host, request, &["HOLD", "STATUS", show]).ok(), format!("{code}\n[]"), "{request}");
        }
        assert_eq!(self.script(&host, "", &["RELEASE", "STATUS", "true"]).ok(), "125");
    }
}

macro_rules! in_shell {
    ($name:ident, $shell:ident $(, $needs:meta)?) => {
        mod $name {
            #[test]
            $(#[$needs])?
            fn holds_and_releases() {
                super::$shell.holds_and_releases();
            }

            #[test]
            $(#[$needs])?
            fn restores_awkward_values() {
                super::$shell.restores_awkward_values();
            }

            #[test]
            $(#[$needs])?
            fn gets_out_of_an_expired_or_failed_hold() {
                super::$shell.gets_out_of_an_expired_or_failed_hold();
            }

            #[test]
            $(#[$needs])?
            fn fails_visibly() {
                super::$shell.fails_visibly();
            }
        }
    };
}

in_shell!(sh, SH);
in_shell!(bash, BASH, ignore = "needs bash");
in_shell!(tcsh, TCSH, ignore = "needs tcsh");
in_shell!(fish, FISH, ignore = "needs fish");

fn hold(host: &Host, pid: i32, request: &str) -> Call {
    host.gpulock(&format!("hold --pid {pid} --format json {request}"))
}

#[test]
fn json_is_a_flat_object_of_the_variables() {
    let host = Host::new(2);
    let worker = host.process_named("worker");
    let variables = hold(&host, worker.pid, "--devices 1").json();
    let row = host.reservation(worker.pid);
    let expected = json!({
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": "1",
        "GPU_ASSIGNED_ID": "1",
        "GPULOCK_ID": row["id"],
        "GPULOCK_UUIDS": host.uuid(1),
    });
    assert_eq!(variables, expected);
    assert_eq!(row["command"], "worker");
    hold(&host, worker.pid, "--devices 1 --nonblock").fails(75);
}

#[test]
fn a_restarted_worker_gets_the_vacant_gpu() {
    let host = Host::new(3);
    let mut workers = [(); 3].map(|()| host.shell());
    workers.iter_mut().for_each(|worker| worker.hold(""));
    // Unlike a run's, a hold's background processes keep nothing.
    workers[1].background();
    workers[1].end_with(SIGKILL);

    let mut replacement = host.shell();
    replacement.hold("--nonblock");
    assert_eq!(replacement.gpus(), "1");
}

#[test]
fn a_hold_survives_the_kill_of_its_keeper() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.hold("");
    kill(host.keeper(shell.pid));
    assert!(host.is_locked(0));

    let mut next = host.enqueue(host.run(""));
    shell.finish();
    next.finish();
    host.falls_quiet();
}

#[test]
fn a_hold_stops_waiting_when_its_process_ends() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let mut shell = host.shell();
    let mut waiter = hold(&host, shell.pid, "").spawn();
    waiter.says("waiting");
    shell.finish();
    waiter.exits(125);
    assert_eq!(host.queue(), [0; 0]);
}

#[test]
fn a_hold_that_nobody_reads_holds_nothing() {
    let host = Host::new(1);
    let shell = host.shell();
    let mut call = hold(&host, shell.pid, "");
    call.command.stdout(closed_pipe());
    call.fails(125);
    assert_eq!(host.states(), "free");
}

#[test]
fn a_failed_hold_stops_a_strict_script() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    SH.script(&host, "--nonblock", &["set -e", "HOLD", "echo carried on"]).fails(75);
}

#[test]
fn a_bad_pid_or_id_exits_125_and_changes_nothing() {
    let host = Host::new(2);
    let mut ended = host.shell();
    let mut shell = host.shell();
    shell.hold("");
    ended.finish();
    for pid in ["0", "-1", "me", "99999999999", &ended.pid.to_string()] {
        host.gpulock("hold --format json --pid").arg(pid).fails(125);
    }
    for id in ["", "../../etc", "0123456789ab", &shell.id()[..3]] {
        host.gpulock("release").arg(id).fails(125);
    }
    assert_eq!(host.states(), "reserved free");
}

#[test]
fn releasing_another_hold_leaves_this_shells_variables_alone() {
    let host = Host::new(2);
    let [mut first, mut second] = [(); 2].map(|()| host.shell());
    first.hold("");
    second.hold("");
    assert_eq!(second.ask(&format!("gpulock release {}", first.id())), "");
    assert_eq!(host.states(), "free reserved");
    assert_eq!(first.ask("echo alive"), "alive");
}

#[test]
fn a_failed_hold_lets_no_other_job_widen_an_empty_mask() {
    let host = Host::new(1);
    let mut shell = host.shell();
    shell.expect(125, r#"eval "$(gpulock hold --pid $$ --gpus 2)""#);
    for wrapper in ["gpulock run --gpus 0", "setsid --wait"] {
        assert_mentions(&shell.expect(125, &format!("{wrapper} gpulock hold --pid $$")), &["never widens"]);
    }
}

#[test]
fn nested_holds_that_have_expired_are_left_one_by_one() {
    let host = Host::new(3);
    let mut shell = host.shell();
    shell.hold("--devices 1,2");
    let outer = shell.id();
    shell.hold("--devices 2");
    host.gpulock("release --force").arg(&outer).ok();
    for mask in ["1,2", "unset"] {
        assert_mentions(&shell.ask(r#"eval "$(gpulock release)""#), &["had already ended"]);
        assert_eq!(shell.var(MASK), mask);
    }
}

#[test]
fn a_job_that_waits_on_an_ended_reservations_mask_is_told_so() {
    let host = Host::new(2);
    let mut shell = host.shell();
    shell.hold("--time-limit 100ms");
    shell.says("has reached its time limit");
    let _next = host.run("--devices 0").start();
    let id = shell.id();
    for request in ["--nonblock", "--timeout 100ms"] {
        let said = shell.expect(75, &format!("gpulock run {request} true"));
        assert_mentions(said.lines().next().unwrap(), &["was left by", &id]);
    }
    assert!(!host.run("").env(MASK, "0").must_wait().contains("left by"));
}
