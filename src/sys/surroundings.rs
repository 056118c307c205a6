//! What a process passes on to its children, apart from its folder, umask, variables, descriptors and signal mask.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use nix::libc;

use super::{procfs, start};

/// The lines of /proc/self/status that children inherit.
const STATUS_LINES: [&str; 9] =
    ["Uid:", "Gid:", "Groups:", "Cap", "NoNewPrivs:", "Seccomp", "Cpus_allowed:", "Mems_allowed:", "THP_enabled:"];
const WHOLE_FILES: [&str; 6] = ["cgroup", "limits", "oom_score_adj", "personality", "attr/current", "sessionid"];
/// The namespaces, the root folder, and this very program.
const LINKS: [&str; 10] =
    ["ns/cgroup", "ns/ipc", "ns/mnt", "ns/net", "ns/pid", "ns/time", "ns/user", "ns/uts", "root", "exe"];

/// A text that is the same in two processes only if either could start a job for the other.
pub fn describe() -> String {
    let status = procfs::read("self", "status").unwrap_or_default();
    let lines: Vec<_> = status.lines().filter(|line| STATUS_LINES.iter().any(|name| line.starts_with(name))).collect();
    let files = WHOLE_FILES.map(|name| procfs::read("self", name));
    let links = LINKS.map(|name| std::fs::metadata(format!("/proc/self/{name}")).ok().map(|it| (it.dev(), it.ino())));
    format!("{:?}", (lines, files, links, ignored_signals(&status), scheduling(), memory_policy()))
}

/// As the caller had them, except SIGCHLD. A supervisor changes that, and restores it for the job.
fn ignored_signals(status: &str) -> (Option<u64>, bool) {
    let set = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    (set.map(|set| set & !(1 << (libc::SIGCHLD - 1))), start::SIGPIPE_WAS_IGNORED.load(Ordering::Relaxed))
}

/// What nice(1), chrt(1) and ionice(1) set.
fn scheduling() -> (Vec<String>, libc::c_long) {
    let stat = procfs::read("self", "stat").unwrap_or_default();
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect();
    // Numbered as in proc_pid_stat(5).
    let cpu = [19, 40, 41].iter().filter_map(|number| fields.get(number - 3)).map(|field| field.to_string()).collect();
    const IOPRIO_WHO_PROCESS: libc::c_long = 1;
    // SAFETY: the call takes only numbers.
    (cpu, unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0 as libc::c_long) })
}

/// What numactl(1) sets. The first mapping in /proc/self/numa_maps is our program, which has the process's policy.
fn memory_policy() -> Option<String> {
    let mut line = String::new();
    let maps = std::fs::File::open("/proc/self/numa_maps").ok()?;
    BufReader::with_capacity(128, maps).read_line(&mut line).ok()?;
    line.split_whitespace().nth(1).map(str::to_owned)
}
