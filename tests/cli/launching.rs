//! `run` becomes its command, and is as invisible as `env`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nix::sys::signal::SigSet;

use crate::support::*;

const SIGNALS: &str = "grep -E ^Sig(Blk|Ign) /proc/self/status";

#[test]
fn the_command_gets_its_variables_and_nothing_else_changes() {
    let host = Host::new(3);
    let _first = host.run("").start();
    let plain = host.call("env").env("ODD", "a=b c").ok();
    let wrapped = host.run("--gpus 2 env").env("ODD", "a=b c").env("GPULOCK_SHARE", "0.5").ok();

    assert!(plain.lines().all(|line| wrapped.lines().any(|other| other == line)));
    let mut added: Vec<_> = wrapped.lines().filter(|line| !plain.lines().any(|other| other == *line)).collect();
    added.sort();
    let id = added.remove(2).strip_prefix("GPULOCK_ID=").unwrap();
    assert!(id.len() == 12 && id.chars().all(|digit| digit.is_ascii_hexdigit()), "{id}");
    let uuids = format!("GPULOCK_UUIDS={},{}", host.uuid(1), host.uuid(2));
    assert_eq!(added, ["CUDA_DEVICE_ORDER=PCI_BUS_ID", "CUDA_VISIBLE_DEVICES=1,2", &uuids, "GPU_ASSIGNED_ID=1,2"]);
}

#[test]
fn a_run_that_need_not_wait_is_silent() {
    let run = Host::new(1).run("true").exits(0);
    assert_eq!(run.stdout() + &run.stderr(), "");
}

#[test]
fn the_command_has_the_callers_pid_and_no_child() {
    let host = Host::new(1);
    for request in ["", "--touch --time-limit 1h", "--gpus 0 --time-limit 1h"] {
        let mut job = host.run(request).start();
        assert_eq!(job.ask("echo $$"), job.pid.to_string());
        let is_child = |pid: &i32| proc_status(*pid, "PPid") == Some(job.pid.to_string());
        let children: Vec<_> = names_in("/proc").iter().filter_map(|pid| pid.parse().ok()).filter(is_child).collect();
        assert_eq!(children, [0; 0], "{request}");
        job.finish();
    }
}

#[test]
fn arguments_arrive_byte_for_byte() {
    let host = Host::new(1);
    let arguments = [&b""[..], b"a b", b"--gpus", b"--", b"-q", b"--help", b"*", b"$HOME", b"two\nlines", b"\xff\xfe"];
    let dump = |call: Call| {
        let call = call.words("sh -c").arg(r#"printf '[%s]' "$@" | od -c"#).arg("sh");
        arguments.iter().fold(call, |call, argument| call.arg(OsStr::from_bytes(argument))).ok()
    };
    assert_eq!(dump(host.run("--")), dump(host.call("env")));
    assert_eq!(dump(host.run("")), dump(host.call("env")));
}

#[test]
fn the_status_is_the_commands_own() {
    let host = Host::new(1);
    for code in [0, 1, 75, 125, 255] {
        assert_eq!(host.run("sh -c").arg(format!("exit {code}")).exits(code).stderr(), "");
    }
    for signal in [SIGTERM, SIGKILL, SIGUSR1] {
        host.run("").start().end_with(signal);
    }
}

#[test]
fn ignored_signals_are_inherited_as_under_env() {
    let host = Host::new(1);
    let mut seen = Vec::new();
    for traps in [":", "trap '' PIPE", "trap '' HUP INT TERM USR1"] {
        let under = |wrapper| host.sh(&format!("{traps}; exec \"$@\"")).arg("sh").words(wrapper).words(SIGNALS).ok();
        assert_eq!(under("gpulock run --touch"), under("env"), "{traps}");
        seen.push(under("env"));
    }
    assert!(seen[0] != seen[1] && seen[1] != seen[2], "the traps had no effect: {seen:?}");
}

#[test]
fn blocked_signals_are_inherited_as_under_env_even_after_a_wait() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let unblocked = host.call("env").words(SIGNALS).ok();

    let before = SigSet::thread_get_mask().unwrap();
    SigSet::from_iter([SIGUSR2, SIGHUP]).thread_block().unwrap();
    let (plain, mut wrapped) = (host.call("env").words(SIGNALS).ok(), host.run(SIGNALS).spawn());
    before.thread_set_mask().unwrap();

    wrapped.says("waiting");
    holder.finish();
    wrapped.exits(0);
    assert_ne!(plain, unblocked);
    assert_eq!(wrapped.stdout().trim_end(), plain);
}

#[test]
fn closed_standard_streams_stay_closed() {
    let host = Host::new(1);
    let report = "for fd in 0 1 2; do if [ -e /proc/$$/fd/$fd ]; then open=$open$fd; fi; done; echo $open >open";
    for (closing, open) in [("<&-", "12\n"), (">&-", "02\n"), ("<&- >&- 2>&-", "\n")] {
        for wrapper in ["env", "gpulock run --"] {
            host.sh(&format!("{wrapper} sh -c '{report}' {closing}")).ok();
            assert_eq!(host.read("open"), open, "{wrapper} {closing}");
        }
    }
}

#[test]
fn input_descriptors_folder_and_umask_pass_through() {
    let host = Host::new(1);
    let under = |wrapper| {
        let command = "cat; echo to five >&5; pwd; umask; ulimit -n";
        host.sh(&format!("cd lib; umask 027; echo input | {wrapper} sh -c '{command}' 5>&1")).ok()
    };
    assert_eq!(under("gpulock run"), under("env"));
    assert_mentions(&under("env"), &["input\nto five\n", "027"]);
}

#[test]
fn a_scripts_own_descriptors_do_not_overwrite_the_lock() {
    let host = Host::new(1);
    let mut job = host.run("").start();
    job.ask("exec 3>log 4>log 5>log 6>log 7>log 8>log 9>log");
    kill(host.keeper(job.pid));
    assert!(host.is_locked(0));
}

#[test]
fn a_command_that_cannot_run_exits_126_or_127_and_keeps_no_gpu() {
    let host = Host::new(1);
    host.write("plain", "true");
    host.sh(r"printf '#!/bin/sh\r\ntrue\r\n' >crlf; chmod +x crlf").ok();
    for (command, code, why) in [
        ("no-such-program", 127, "not found"),
        ("./missing", 127, "not found"),
        ("./crlf", 127, "CRLF"),
        ("./plain", 126, "chmod"),
        ("./lib", 126, "Permission denied"),
    ] {
        // A folder on PATH that cannot be searched would turn 127 into 126.
        let run = host.run("--nonblock").arg(command).env("PATH", host.path("bin"));
        assert_mentions(&run.fails(code), &[command, why]);
        assert_eq!(host.states(), "free");
    }
}

#[test]
fn a_mistyped_command_fails_before_the_wait() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    host.write("plain", "true");
    assert!(!host.run("pyhton").fails(127).contains("waiting"));
    assert!(!host.run("./plain").fails(126).contains("waiting"));
}

#[test]
fn no_gpus_needs_no_driver_and_no_folder() {
    let host = Host::new(1);
    host.change(|machine| machine.error = UNKNOWN_ERROR);
    let mut job = host.run("--gpus 0").env(MASK, "0").start();
    assert_eq!([job.var(MASK), job.gpus(), job.var("GPULOCK_UUIDS")], ["", "", ""]);
    assert_eq!(host.driver_calls(), 0);
    assert!(!host.path("locks").exists());
}

#[test]
fn a_simulated_pool_needs_no_driver_and_keeps_apart_from_real_gpus() {
    let host = Host::new(1);
    let mut job = host.run("--simulate 2").start();
    assert_eq!(host.run("").env("GPULOCK_SIMULATE", "2").gets(), "1");
    assert_eq!(job.ask("gpulock run --nonblock printenv GPULOCK_UUIDS"), job.var("GPULOCK_UUIDS"));
    assert_eq!(host.driver_calls(), 0);

    assert_eq!(host.status()["reservations"], json!([]));
    assert_eq!(host.gpulock("history --json").json()["entries"], json!([]));
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_launcher_that_would_drop_the_mask_is_warned_of() {
    let host = Host::new(1);
    std::os::unix::fs::symlink("/bin/true", host.path("bin/deepspeed")).unwrap();
    for command in ["run", "submit"] {
        let said = |words: &str| host.gpulock(command).words(words).exits(0).stderr();
        assert_mentions(&said("deepspeed --num_gpus 1 train.py"), &["Leave out --num_gpus"]);
        host.falls_quiet();
        assert_eq!(said("deepspeed train.py --num_gpus 1"), "");
        host.falls_quiet();
    }
    for words in [
        &["sh", "-c", "deepspeed \\\n  --num_gpus 1 train.py"][..],
        &["sh", "-c", "cd .;deepspeed --num_gpus 1 train.py"],
        &["deepspeed", "--launcher_args", "-a b", "--num_gpus", "1", "train.py"],
    ] {
        assert_mentions(&words.iter().fold(host.run(""), Call::arg).exits(0).stderr(), &["Leave out --num_gpus"]);
    }
}
