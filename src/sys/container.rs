//! Whether a process is in a container. No single sign is enough: `--pid=host` shares the host's pid namespace, and
//! kernels before 4.1 have no `NSpid`.

use std::fs;
use std::path::PathBuf;

use super::procfs;

/// Words in the cgroups that container engines make.
const ENGINES: [&str; 6] = ["docker", "libpod", "containerd", "kubepods", "crio", "lxc"];

/// Whether the process is in a container that we are not in. None if we cannot tell, as for another user's process.
pub fn contains(pid: i32) -> Option<bool> {
    if procfs::status(pid)?.in_inner_namespace || is_in_an_engines_cgroup(pid) {
        return Some(true);
    }
    // A service can have its own mount namespace, so ours need not be the host's. Compare with our ancestors' too.
    let parent = |pid: &i32| Some(procfs::stat(*pid)?.parent);
    let us_and_ancestors = || std::iter::successors(Some(std::process::id() as i32), parent).take(100);
    let differs = |kind: &str| {
        let theirs = Some(namespace(pid, kind)?);
        Some(us_and_ancestors().all(|other| namespace(other, kind) != theirs))
    };
    Some(differs("pid")? || differs("mnt")?)
}

fn namespace(pid: i32, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok()
}

/// Whether the process is in a container engine's cgroup that is not ours.
///
/// Anyone may read a process's cgroup, while only its user and root may see its namespaces.
fn is_in_an_engines_cgroup(pid: i32) -> bool {
    let theirs = procfs::read(pid, "cgroup").unwrap_or_default();
    ENGINES.iter().any(|engine| theirs.contains(engine)) && Some(theirs) != procfs::read("self", "cgroup")
}

/// Whether this host is WSL. WSL2 uses the Windows driver, and runs everything in a pid namespace without a container.
pub fn host_is_wsl() -> bool {
    procfs::read(".", "version").is_some_and(|version| version.to_lowercase().contains("microsoft"))
}
