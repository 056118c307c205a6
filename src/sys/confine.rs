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
    enter_namespace().and_then(|()| close_nodes(open)).map_err(|error| {
        anyhow!(
            "cannot confine the command: {error:#}\nThis host must allow user namespaces: see the sysctls \
             user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns. Or leave out --confine."
        )
    })
}

/// After a boot, the first CUDA program loads this module through a setuid helper, which a user namespace disarms.
pub fn load_cuda_module() {
    if !Path::new("/dev/nvidia-uvm").exists() {
        let mut modprobe = Command::new("nvidia-modprobe");
        let _ = modprobe.args(["-u", "-c=0"]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    }
}

/// Tries it in another process, so that a host that forbids it is known before any wait.
pub fn check_allowed() -> Result<()> {
    let complaint = fork::in_child(|_| to_minors(&[]).err().map(|error| error.to_string()).unwrap_or_default())?;
    ensure!(complaint.is_empty(), "{complaint}");
    Ok(())
}

fn enter_namespace() -> Result<()> {
    // Root needs no user namespace, and would lose its powers in one.
    if unshare(CloneFlags::CLONE_NEWNS).is_err() {
        let (uid, gid) = (Uid::effective(), Gid::effective());
        let enter = || unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS);
        // This is refused to a process with threads, and one that was just joined takes a moment to go.
        let deadline = Instant::now() + Duration::from_secs(1);
        let mut entered = enter();
        while entered == Err(Errno::EINVAL) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            entered = enter();
        }
        entered.context("cannot make a user namespace")?;
        for (file, text) in [
            ("setgroups", "deny".to_owned()),
            ("uid_map", format!("{uid} {uid} 1")),
            ("gid_map", format!("{gid} {gid} 1")),
        ] {
            fs::write(format!("/proc/self/{file}"), text).with_context(|| format!("cannot write {file}"))?;
        }
    }
    // The host's later mounts still arrive; ours stay here.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE).context("cannot make the mounts private")
}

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
