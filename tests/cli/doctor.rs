//! `gpulock doctor`.

use crate::support::*;

/// The verdict on a topic, and the rest of the report from there.
#[track_caller]
fn finding(doctor: Call, code: i32, topic: &str) -> (String, String) {
    let report = doctor.exits(code).stdout();
    let is_about = |line: &&str| !line.starts_with(' ') && line.split_whitespace().nth(1) == Some(topic);
    let mut lines = report.lines().skip_while(|line| !is_about(line));
    let first = lines.next().unwrap_or_else(|| panic!("nothing on {topic} in:\n{report}"));
    let remedy: String = lines.take_while(|line| line.starts_with(' ')).collect();
    (first[..4].trim().to_owned(), format!("{first}{remedy}"))
}

#[track_caller]
fn assert_warns(doctor: Call, topic: &str, phrase: &str) {
    let (verdict, words) = finding(doctor, 0, topic);
    assert_eq!(verdict, "warn", "{words}");
    assert_mentions(&words, &[phrase]);
}

#[track_caller]
fn assert_fails(doctor: Call, topic: &str, phrase: &str) {
    let (verdict, words) = finding(doctor, 1, topic);
    assert_eq!(verdict, "FAIL", "{words}");
    assert_mentions(&words, &[phrase]);
}

#[test]
fn a_sound_host_passes_and_is_left_as_it_was() {
    let host = Host::new(2);
    for topic in ["driver", "mask", "mode", "persistence", "memory", "settings", "folder", "history"] {
        assert_eq!(finding(host.gpulock("doctor"), 0, topic).0, "ok", "{topic}");
    }
    assert!(!host.path("locks").exists() && !host.path("history").exists());
}

#[test]
fn what_stops_gpulock_fails_with_its_remedy() {
    let host = Host::new(1);
    let doctor = || host.gpulock("doctor");
    assert_fails(doctor().env(MASK, ""), "mask", "Unset it");
    assert_fails(doctor().words("--dir config.toml/locks"), "folder", "sudo gpulock setup");
    assert_fails(doctor().on_kernel("ALL_ON_NFS").words("--dir lib"), "folder", "NFS");
    std::fs::create_dir_all(host.lockfile(0)).unwrap();
    assert_fails(doctor(), "folder", "not a plain file");
    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_fails(doctor(), "driver", "reboot");
    host.configure("nonsense = 1");
    assert_fails(doctor(), "settings", "nonsense");
}

#[test]
fn what_only_hinders_gpulock_is_a_warning() {
    let host = Host::new(3);
    let doctor = || host.gpulock("doctor");
    host.configure("exclude = ['7']");
    host.change(|machine| {
        machine.persistence_off = true;
        machine.cards[1].mode = EXCLUSIVE_PROCESS;
        machine.cards[2].error = GPU_LOST;
    });
    std::fs::create_dir(host.path("locks")).unwrap();
    assert_warns(doctor(), "persistence", "nvidia-smi -pm 1");
    assert_warns(doctor(), "mode", "exclusive-process");
    assert_warns(doctor(), "driver", "GPU 2");
    assert_warns(doctor(), "settings", "exclude names 7");
    assert_warns(doctor(), "folder", "1777");
    assert_warns(doctor().env(MASK, "0-1"), "mask", "no ranges");
}

#[test]
fn slurm_is_checked_for_constrained_devices() {
    let host = Host::new(1);
    let doctor = || host.gpulock("doctor").env("SLURM_CONF", host.write("slurm/slurm.conf", ""));
    host.write("slurm/cgroup.conf", "# ConstrainDevices=yes\n");
    assert_warns(doctor(), "slurm", "ConstrainDevices=yes");
    host.write("slurm/cgroup.conf", "constraindevices = YES\r\n");
    assert_eq!(finding(doctor(), 0, "slurm").0, "ok");
}

#[test]
fn memory_that_no_process_has_gets_a_setting_that_frees_the_gpu() {
    let host = Host::with(vec![Card { unowned_mib: 2880, ..Card::default() }]);
    assert_warns(host.gpulock("doctor"), "memory", "busy_memory = \"5G\"");
    assert_mentions(&host.run("").must_wait(), &["by no listed process", "raise busy_memory"]);
    host.configure("busy_memory = \"5G\"");
    assert_eq!(finding(host.gpulock("doctor"), 0, "memory").0, "ok");
    assert_eq!(host.run("").gets(), "0");
}

#[test]
fn a_driver_that_lists_no_process_is_a_warning() {
    let host = Host::new(1);
    host.change(|machine| machine.quirks = vec!["no_lists"]);
    assert_warns(host.gpulock("doctor"), "processes", "--idle-limit");
}

#[test]
fn numbers_in_the_mask_are_a_warning_under_mps() {
    let host = Host::new(2);
    assert_eq!(finding(host.gpulock("doctor").env(MASK, "1"), 0, "mask").0, "ok");
    host.write("mps/control", "");
    assert_warns(host.gpulock("doctor").env(MASK, "1"), "mask", "MPS");
    assert_eq!(finding(host.gpulock("doctor").env(MASK, host.uuid(1)), 0, "mask").0, "ok");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn gvisor_is_a_warning() {
    let host = Host::new(1);
    host.write("version", "Linux version 4.4.0 #1 SMP Sun Jan 10 15:06:54 PST 2016\n");
    let doctor = host.call("unshare --mount sh -c").arg("mount --bind version /proc/version && gpulock doctor");
    assert_warns(doctor, "container", "gVisor");
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn a_pid_1_that_never_reaps_is_a_warning() {
    let host = Host::new(1);
    let under = |init| host.call("unshare --pid --fork --mount-proc").words(init).words("gpulock doctor");
    // timeout(1) waits for its own child alone.
    assert_warns(under("timeout 60"), "init", "--init");
    assert_eq!(finding(under("gpulock run --gpus 1"), 0, "init").0, "ok");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_read_only_lock_folder_is_named_as_the_cause() {
    let host = Host::new(1);
    let read_only =
        |line| host.call("unshare --mount sh -c").arg(format!("mount --bind -o ro locks locks && exec gpulock {line}"));
    // Never used, then used, then without its lockfile.
    for change in ["mkdir locks", "gpulock run true", "rm locks/*.lock"] {
        host.sh(change).ok();
        host.falls_quiet();
        let complaint = read_only("run true").fails(125);
        assert_mentions(&complaint, &["Read-only", ":ro"]);
        assert!(!complaint.contains("setup") && !complaint.contains("request"), "{complaint}");
        assert_fails(read_only("doctor"), "folder", ":ro");
    }
}

#[test]
fn a_history_file_that_cannot_be_written_is_a_warning() {
    let host = Host::for_many_users(1);
    host.run("true").not_root().ok();
    host.falls_quiet();
    host.sh("chmod a-w history/*").ok();
    assert_warns(host.gpulock("doctor").not_root(), "history", "Permission denied");
}

#[test]
fn a_kernel_that_keeps_exit_statuses_to_the_parent_is_a_warning() {
    assert_warns(Host::new(1).gpulock("doctor").on_kernel("BEFORE_6_15"), "outcomes", "Linux 6.15");
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn hidepid_is_a_warning() {
    let host = Host::new(1);
    let under = |option| {
        let script = format!("mount -t proc -o hidepid={option} proc /proc && gpulock doctor; exit");
        host.call("unshare --pid --fork --mount sh -c").arg(script)
    };
    assert_warns(under("2"), "proc", "MPS server");
    assert_eq!(finding(under("0"), 0, "proc").0, "ok");
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_host_with_only_amd_cards_is_told_that_they_are_not_supported() {
    let host = Host::new(1);
    host.change(|machine| machine.error = NOT_LOADED);
    let with_cards = |vendors: &str, command: &str| {
        let script = format!(
            "mount -t tmpfs none /sys && for vendor in {vendors}; do card=/sys/bus/pci/devices/$vendor; \
             mkdir -p $card; echo $vendor >$card/vendor; echo 0x030000 >$card/class; done; gpulock {command}"
        );
        host.call("unshare --mount sh -c").arg(script)
    };
    assert_fails(with_cards("0x1002", "doctor"), "driver", "AMD GPUs, which are not supported");
    assert!(!with_cards("0x1002", "run true").fails(125).contains("nvidia-smi"));
    assert_mentions(&with_cards("0x1002 0x10de", "run true").fails(125), &["nvidia-smi"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn it_warns_if_a_logout_would_delete_shared_memory() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("gpulock setup; mkdir -p /etc/systemd /var/lib/systemd/linger");
    for (change, warns) in [
        ("echo '#RemoveIPC=yes' >/etc/systemd/logind.conf", true),
        ("echo 'RemoveIPC = No' >>/etc/systemd/logind.conf", false),
        ("echo 'RemoveIPC=yes' >>/etc/systemd/logind.conf", true),
        ("touch /var/lib/systemd/linger/root", false),
    ] {
        assert_eq!(shell.ask(&format!("{change}; gpulock doctor")).contains("RemoveIPC=no"), warns, "{change}");
    }
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn a_full_history_folder_is_a_warning() {
    let host = Host::new(1);
    let script = "mkdir history; mount -t tmpfs -o size=4k none history; cat /dev/zero >history/fill; gpulock doctor";
    assert_warns(host.call("unshare --mount sh -c").arg(script), "history", "No space");
}

#[test]
fn the_rules_in_force_are_shown() {
    let host = Host::new(1);
    let rules = || finding(host.gpulock("doctor"), 0, "rules").1;
    assert!(rules().ends_with("order fair, short_job 15m, grace 30s, book_ahead 7d"), "{}", rules());
    host.configure("order = 'arrival'\nmax_gpus_per_user = 2\nmax_time_limit = '3h'");
    assert_mentions(&host.gpulock("doctor").ok(), &["order arrival", "max_gpus_per_user 2", "max_time_limit 3h"]);
}

#[test]
#[ignore = "needs root and mount namespaces"]
fn it_warns_if_a_logout_would_kill_submitted_jobs() {
    let host = Host::for_many_users(1);
    let mut shell = host.private_machine();
    shell.ask("gpulock setup; mkdir -p /etc/systemd/logind.conf.d");
    for (main, drop_in, warns) in [
        ("#KillUserProcesses=no", "", false),
        ("#KillUserProcesses=yes", "", true),
        ("KillUserProcesses=no", "KillUserProcesses = true", true),
        ("KillUserProcesses=yes", "KillUserProcesses=no", false),
        ("KillUserProcesses=yes", "KillExcludeUsers=root", false),
    ] {
        shell.ask(&format!("echo '{main}' >/etc/systemd/logind.conf"));
        shell.ask(&format!("echo '{drop_in}' >/etc/systemd/logind.conf.d/zz.conf"));
        let report = shell.ask("gpulock doctor");
        assert_eq!(report.contains("loginctl enable-linger"), warns, "{main} {drop_in}\n{report}");
    }
}
