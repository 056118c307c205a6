//! Whether a process is in a container. No one sign is enough: `--pid=host` shares the host's pid namespace, and
//! kernels before 4.1 have no `NSpid`.

use std::fs;
use std::path::PathBuf;

use super::procfs;

/// Words in the cgroups that container engines make.
const ENGINES: [&str; 6] = ["docker", "libpod", "containerd", "kubepods", "crio", "lxc"];

/// Whether it is in one that we are not in. None if that cannot be told, as of another user's process.
pub fn has(pid: i32) -> Option<bool> {
    if procfs::status(pid)?.in_inner_namespace || is_in_an_engines_cgroup(pid) {
        return Some(true);
    }
    // A service can have mounts of its own, so ours need not be the host's. Those of our ancestors count too.
    let parent = |pid: &i32| Some(procfs::stat(*pid)?.parent);
    let us_and_above = || std::iter::successors(Some(std::process::id() as i32), parent).take(100);
    let differs = |kind: &str| {
        let theirs = Some(namespace(pid, kind)?);
        Some(us_and_above().all(|other| namespace(other, kind) != theirs))
    };
    Some(differs("pid")? || differs("mnt")?)
}

fn namespace(pid: i32, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok()
}

/// Anyone may read this, while only its user and root may see a process's namespaces.
fn is_in_an_engines_cgroup(pid: i32) -> bool {
    let theirs = procfs::read(pid, "cgroup").unwrap_or_default();
    ENGINES.iter().any(|engine| theirs.contains(engine)) && Some(theirs) != procfs::read("self", "cgroup")
}

/// WSL2 runs everything in a pid namespace, though that is no container. Its driver is that of Windows.
pub fn host_is_wsl() -> bool {
    procfs::read(".", "version").is_some_and(|version| version.to_lowercase().contains("microsoft"))
}
