//! Closes GPUs' device nodes to this process and its descendants.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{Gid, Uid};

use super::fork;

const NONE: Option<&str> = None;

/// Closes every `/dev/nvidiaN` whose minor number is not in `open`.
pub fn to_minors(open: &[u32]) -> Result<()> {
    enter_mount_namespace().and_then(|()| close_nodes(open)).map_err(|error| {
        anyhow!(
            "cannot confine the command: {error:#}\nThis host must allow user namespaces: see the sysctls \
             user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns. Or leave out --confine."
        )
    })
}

/// Loads the `nvidia_uvm` kernel module if it is missing.
///
/// After a boot, the first CUDA program loads it through a setuid program. That does not work in a user namespace.
pub fn load_cuda_module() {
    if !Path::new("/dev/nvidia-uvm").exists() {
        let mut modprobe = Command::new("nvidia-modprobe");
        let _ = modprobe.args(["-u", "-c=0"]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
}

/// Fails if the host forbids confinement. It tries in a child process, so that the user learns this before any wait.
pub fn check_allowed() -> Result<()> {
    let complaint = fork::in_child(|_| to_minors(&[]).err().map(|error| error.to_string()).unwrap_or_default())?;
    ensure!(complaint.is_empty(), "{complaint}");
    Ok(())
}

fn enter_mount_namespace() -> Result<()> {
    // Root needs no user namespace, and would lose its powers in one.
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        enter_user_and_mount_namespaces()?;
    }
    // The host's later mounts still show here, but our mounts do not show on the host.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE).context("cannot make the mounts private")
}

/// The process keeps its uid and gid in the new user namespace.
fn enter_user_and_mount_namespaces() -> Result<()> {
    let uid = Uid::effective();
    let gid = Gid::effective();
    let enter = || unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS);
    // The kernel refuses this while the process has other threads. A thread that was just joined takes a moment to go.
    let deadline = Instant::now() + Duration::from_secs(1);
    let mut entered = enter();
    while entered == Err(Errno::EINVAL) && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
        entered = enter();
    }
    entered.context("cannot make a user namespace")?;
    for (file, text) in
        [("setgroups", "deny".to_owned()), ("uid_map", format!("{uid} {uid} 1")), ("gid_map", format!("{gid} {gid} 1"))]
    {
        fs::write(format!("/proc/self/{file}"), text).with_context(|| format!("cannot write {file}"))?;
    }
    Ok(())
}

/// Mounts each other GPU's node over itself with `nodev`, so that it cannot be opened.
fn close_nodes(open: &[u32]) -> Result<()> {
    for entry in fs::read_dir("/dev").context("cannot list /dev")? {
        let node = entry?.path();
        let minor = node.to_str().and_then(|path| path.strip_prefix("/dev/nvidia")?.parse().ok());
        if minor.is_none_or(|minor| open.contains(&minor)) {
            continue;
        }
        // A user namespace may not drop flags that the mount already has.
        let present = statvfs(&node)?.flags();
        let mut flags =
            MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NODEV | MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
        flags.set(MsFlags::MS_RDONLY, present.contains(FsFlags::ST_RDONLY));
        mount(Some(&node), &node, NONE, MsFlags::MS_BIND, NONE)
            .and_then(|()| mount(NONE, &node, NONE, flags, NONE))
            .with_context(|| format!("cannot close {}", node.display()))?;
    }
    Ok(())
}
