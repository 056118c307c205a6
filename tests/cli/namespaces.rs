//! What needs a machine of its own: the default folders, `setup`, `--confine`, a full disk and PID 1.

use crate::support::*;

const AS_ALICE: &str = "setpriv --reuid 61001 --regid 61001 --clear-groups";
const AS_BOB: &str = "setpriv --reuid 61002 --regid 61002 --clear-groups";
const CONTAINER: &str = "unshare --pid --fork --mount-proc --kill-child";

/// A root shell in which these folders are empty and its own. It starts only if every mount worked.
fn private_shell(host: &Host, folders: &str) -> Job {
    let script = format!("for at in {folders}; do mount -n -t tmpfs -o mode=755 none $at || exit; done; exec \"$@\"");
    host.call("unshare --mount --propagation private sh -c").arg(script).arg("sh").start()
}

/// As on a machine where gpulock has never run, and where only root may write to /run/lock.
fn fresh_machine(host: &Host) -> Job {
    let mut shell = private_shell(host, "/etc /run /var/lib");
    shell.ask("unset GPULOCK_DIR GPULOCK_CONFIG; mkdir -m 755 /run/lock");
    shell
}

/// Starts a job from that shell, in the background.
fn start_job(shell: &mut Job, wrapper: &str) {
    shell.ask(&format!("mkfifo -m 666 started; {wrapper} sh -c 'echo >started; exec sleep 600' & read _ <started"));
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn setup_opens_the_host_to_every_user() {
    let host = Host::for_many_users(2);
    let mut shell = fresh_machine(&host);
    assert_mentions(
        &shell.expect(125, &format!("{AS_ALICE} gpulock run true")),
        &["sudo gpulock setup", "GPULOCK_DIR"],
    );
    assert_mentions(&shell.expect(125, &format!("{AS_ALICE} gpulock setup")), &["needs root"]);

    shell.ask("(umask 077; gpulock setup)");
    assert_eq!(
        shell.ask("stat -c '%a %u' /run/lock/gpulock /var/lib/gpulock /run/lock/gpulock/*.lock"),
        "1777 0\n1777 0\n1666 0\n1666 0"
    );
    shell.ask(&format!("{AS_ALICE} gpulock run true && {AS_BOB} gpulock doctor"));
    eventually("bob sees alice's job", || shell.ask(&format!("{AS_BOB} gpulock history")).contains("61001"));
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn setup_lists_all_that_it_made_for_the_next_boot() {
    let host = Host::for_many_users(2);
    let mut shell = fresh_machine(&host);
    shell.ask("gpulock setup");
    let made = shell.ask(r"find /run/lock/gpulock /var/lib/gpulock -printf '%y %p %m root root -\n' | sort");
    assert_eq!(shell.ask("grep -v '^#' /etc/tmpfiles.d/gpulock.conf | sort"), made);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn setup_is_safe_to_repeat_while_jobs_run() {
    let host = Host::for_many_users(1);
    let mut shell = fresh_machine(&host);
    shell.ask("chmod 1777 /run/lock");
    start_job(&mut shell, &format!("{AS_ALICE} gpulock run"));
    shell.ask("gpulock setup && gpulock setup");
    assert_eq!(shell.ask("stat -c %u /run/lock/gpulock"), "0");
    shell.expect(1, "flock --nonblock /run/lock/gpulock/*.lock true");
    assert_mentions(&shell.expect(75, &format!("{AS_BOB} gpulock run --nonblock true")), &["held by 61001"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_users_settings_add_to_the_hosts_and_cannot_move_the_folder() {
    let host = Host::for_many_users(3);
    let mut shell = fresh_machine(&host);
    shell.ask("echo 'exclude = [0]' >/etc/gpulock.toml");
    host.write(".config/gpulock/config.toml", "exclude = [1]");
    assert_eq!(shell.ask("gpulock run --gpus all printenv GPU_ASSIGNED_ID"), "2");
    eventually("the history is in the user's own folder", || !names_in(host.path(".local/state/gpulock")).is_empty());
    assert_eq!(shell.ask("GPULOCK_CONFIG=config.toml gpulock run --gpus all printenv GPU_ASSIGNED_ID"), "0,1,2");

    host.write(".config/gpulock/config.toml", format!("dir = {:?}", host.path("mine")));
    assert_mentions(&shell.expect(125, "gpulock run true"), &["cannot set it"]);
}

#[test]
#[ignore = "needs root, and mount and user namespaces"]
fn confine_closes_the_other_gpus_with_or_without_root() {
    let host = Host::for_many_users(3);
    let mut shell = private_shell(&host, "/dev");
    // Each one is really the null device.
    shell.ask(
        "(cd /dev; for node in null nvidiactl nvidia0 nvidia1 nvidia2; do mknod -m 666 $node c 1 3 || exit; done)",
    );
    host.write("probe", "for node in /dev/nvidia*; do cat $node 2>/dev/null && echo $node; done; true");

    for user in ["", AS_ALICE] {
        let run = |request| format!("{user} gpulock run --confine {request}");
        // GPU 0 has minor number 2.
        assert_eq!(shell.ask(&run("--devices 0 --touch sh probe")), "/dev/nvidia2\n/dev/nvidiactl");
        assert_eq!(shell.ask(&run("--gpus 0 sh probe")), "/dev/nvidiactl");
        assert_eq!(shell.ask(&run("--devices 1 printenv CUDA_VISIBLE_DEVICES")), host.uuid(1));
        assert_eq!(shell.ask(&run("id -u")), shell.ask(&format!("{user} id -u")));
    }
    assert_eq!(shell.ask("sh probe").lines().count(), 4, "it must not leak out of the job");
}

#[test]
fn confine_fails_at_once_where_the_host_forbids_it() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    assert_mentions(&host.run("--confine").on_kernel("NO_NAMESPACES").refused(), &["cannot confine"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn invariant_12_a_full_disk_costs_labels_and_frees_no_gpu() {
    let host = Host::new(2);
    std::fs::create_dir(host.path("locks")).unwrap();
    let mut shell = private_shell(&host, "locks");
    shell.ask("mount -n -o remount,size=64k locks");
    start_job(&mut shell, "gpulock run");
    shell.expect(1, "cat /dev/zero >locks/filler");

    // A job needs no label to have its GPU to itself.
    let rival = "env -u GPULOCK_ID -u CUDA_VISIBLE_DEVICES gpulock run --quiet --nonblock true";
    assert_eq!(shell.ask(&format!("gpulock run sh -c '{rival}; echo $? $GPU_ASSIGNED_ID'")), "75 1");
    shell.expect(75, "gpulock run --devices 0 --timeout 50ms echo ran");
    assert_mentions(&shell.expect(1, "gpulock doctor"), &["no space left"]);
    let status: Value = serde_json::from_str(&shell.ask("gpulock status --json")).unwrap();
    assert_eq!(column(&status["gpus"], "state"), json!(["reserved", "free"]));
    shell.ask(&format!("gpulock release --force {}", status["reservations"][0]["id"]));
    assert_eq!(shell.ask("rm locks/filler; gpulock run --nonblock --gpus 2 echo ran"), "ran");
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn as_pid_1_gpulock_stays_and_passes_on_the_status() {
    let host = Host::new(1);
    let mut job = host.call(CONTAINER).words("gpulock run").start();
    assert_eq!(job.ask("echo $PPID $(cat /proc/1/comm)"), "1 gpulock");
    assert_eq!(host.status()["reservations"][0]["state"], "running");
    host.run("").must_wait();

    job.tell("sleep 600 & exit 7");
    job.exits(7);
    assert!(host.gpulock("history --json").json()["entries"][0]["ended"].is_string());
    assert_eq!(host.run("").gets(), "0");
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn as_pid_1_gpulock_passes_on_signals_and_reaps_orphans() {
    let host = Host::new(1);
    let mut job = host.call(CONTAINER).words("gpulock run").start();
    let orphan = job.ask("(true & echo $!)");
    eventually("the orphan is reaped", || job.ask(&format!("[ -e /proc/{orphan} ]; echo $?")) == "1");

    // From outside, as `docker stop` sends it.
    let init = host.processes().into_iter().find(|pid| proc_status(*pid, "PPid") == Some(job.pid.to_string()));
    signal(init.unwrap(), SIGTERM);
    job.exits(128 + SIGTERM as i32);
    assert_eq!(host.states(), "free");
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn invariant_01_a_holder_that_a_container_cannot_see_is_not_taken_for_dead() {
    let host = Host::new(2);
    let (mut holder, _flock) = (host.run("").start(), host.flock("", 1));
    let inside = |args| host.call(CONTAINER).arg("gpulock").words(args);
    inside("run").must_wait();
    assert_eq!(column(&inside("status --json").json()["gpus"], "state"), json!(["reserved", "reserved"]));
    assert_mentions(&inside("doctor").ok(), &["in a container"]);

    let mut waiter = inside("run").submit();
    waiter.says("waiting");
    holder.finish();
    assert_eq!(waiter.gpus(), "0");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn setup_does_not_open_a_folder_that_holds_other_files() {
    let host = Host::for_many_users(1);
    let mut shell = fresh_machine(&host);
    shell.ask(
        "mkdir -m 755 /var/lib/logs; : >/var/lib/logs/mail; echo 'history_dir = \"/var/lib/logs\"' >/etc/gpulock.toml",
    );
    assert_mentions(&shell.expect(125, "gpulock setup"), &["/var/lib/logs/gpulock"]);
    assert_eq!(shell.ask("stat -c %a /var/lib/logs"), "755");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn setup_keeps_the_lockfiles_listed_while_the_driver_is_down() {
    let host = Host::for_many_users(2);
    let mut shell = fresh_machine(&host);
    shell.ask("gpulock setup");
    host.change(|machine| machine.error = VERSION_MISMATCH);
    shell.ask("gpulock setup");
    assert_eq!(shell.ask("grep -c '^f ' /etc/tmpfiles.d/gpulock.conf"), "2");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn the_hosts_folder_of_settings_comes_after_its_file_and_may_have_later_keys() {
    let host = Host::for_many_users(3);
    let mut shell = fresh_machine(&host);
    shell.ask("mkdir /etc/gpulock.d; cd /etc; echo 'busy_memory = \"1G\"' >gpulock.toml; cd gpulock.d");
    shell.ask(
        "echo 'busy_memory = \"9G\"' >10.toml; printf 'exclude = [0]\\r\\nlater = 1' >20.toml; echo '[' >20.toml~; cd",
    );
    host.change(|machine| machine.cards[1].unowned_mib = 5000);
    assert_eq!(shell.ask("gpulock run printenv GPU_ASSIGNED_ID"), "1");
    assert_mentions(&shell.ask("gpulock doctor"), &["20.toml has the unknown key \"later\""]);

    shell.ask("echo 'order = \"arrival\"' >>/etc/gpulock.toml");
    assert_mentions(&shell.ask("gpulock doctor"), &["0.1 cannot run while order is in"]);
    host.write(".config/gpulock/config.toml", "short_job = '1d'");
    assert_mentions(&shell.expect(125, "gpulock run true"), &["short_job", "rule of the host"]);
}
