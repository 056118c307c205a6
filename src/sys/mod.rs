//! Safe wrappers around Linux. Apart from the calls to NVIDIA's libraries, all unsafe code is in here.

pub mod channel;
pub mod confine;
pub mod container;
pub mod fd;
pub mod fork;
mod memory_files;
pub mod moment;
pub mod process;
pub mod procfs;
pub mod signals;
pub mod start;
pub mod surroundings;
pub mod systemd;
pub mod terminal;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::sync::Mutex;
use std::time::Duration;

use nix::errno::Errno;
use nix::time::ClockId;
use nix::unistd::{Uid, User};

/// Time since boot. Unlike an `Instant`, it means the same in every process.
pub fn uptime() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

/// The processor time that this thread has used.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

pub fn uid() -> u32 {
    Uid::effective().as_raw()
}

/// The uid that root's files have here. It is 0, except in a user namespace, such as under `--confine`.
pub fn root_uid() -> u32 {
    nix::sys::stat::stat("/proc").map_or(0, |stat| stat.st_uid)
}

/// The login name, or the number where there is none. Cached, because a look-up can cross the network.
pub fn user_name(uid: u32) -> String {
    static NAMES: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name);
    match NAMES.lock() {
        Ok(mut names) => names.entry(uid).or_insert_with(look_up).clone(),
        Err(_) => look_up(),
    }
}

/// The uid that a number or a login name stands for. A name that no account has is tried in lower case too.
pub fn uid_of(user: &str) -> Option<u32> {
    let named = |name: &str| Some(User::from_name(name).ok()??.uid.as_raw());
    user.parse().ok().or_else(|| named(user)).or_else(|| named(&user.to_lowercase()))
}

/// This host's name, as a part of a file's name. It has only letters, digits and dashes.
pub fn host_name() -> nix::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-"))
}

pub fn is_working_folder_deleted() -> bool {
    nix::unistd::getcwd() == Err(Errno::ENOENT)
}

/// Whether the error is a lack of processes, memory or space, which may well pass.
pub fn is_shortage(error: &anyhow::Error) -> bool {
    let errno_of = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref::<std::io::Error>() {
        Some(error) => error.raw_os_error().map(Errno::from_raw),
        None => cause.downcast_ref::<Errno>().copied(),
    };
    let shortages = [Errno::EAGAIN, Errno::ENOMEM, Errno::ENFILE, Errno::ENOSPC, Errno::EDQUOT];
    error.chain().filter_map(errno_of).any(|errno| shortages.contains(&errno))
}

/// Reads a whole file in /proc.
fn read_proc_file(path: &str) -> Option<Vec<u8>> {
    // These files claim to be empty, so `fs::read` would take them in many small pieces.
    let mut bytes = Vec::with_capacity(4096);
    File::open(path).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}
