//! What /proc tells of processes and locks. None means that it cannot be told.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::makedev;

/// The kernel gives the host's own pid namespace this fixed number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

const PF_EXITING: u64 = 4;

/// A file's device and inode.
pub type FileId = (u64, u64);

pub fn file_id(metadata: &fs::Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

pub struct Stat {
    pub name: String,
    pub parent: i32,
    /// Clock ticks after boot.
    pub started: u64,
    /// It is being torn down, or has been.
    pub exiting: bool,
    pub ended: bool,
}

fn read(pid: i32, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/{file}")).ok()?).into_owned())
}

pub fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process; none where /proc was mounted for another pid namespace, as its numbers would mislead.
pub fn pids() -> Vec<i32> {
    let ours = fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string());
    if ours { numbers_in("/proc") } else { Vec::new() }
}

pub fn stat(pid: i32) -> Option<Stat> {
    let text = read(pid, "stat")?;
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_whitespace().collect();
    Some(Stat {
        name: name.to_owned(),
        parent: fields.get(1)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
        exiting: fields.get(6)?.parse::<u64>().ok()? & PF_EXITING != 0,
        // A main thread can be a zombie while the other threads run.
        ended: matches!(*fields.first()?, "Z" | "X") && *fields.get(17)? == "1",
    })
}

fn status_number<T: std::str::FromStr>(pid: i32, field: &str) -> Option<T> {
    read(pid, "status")?.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok())
}

/// The real uid.
pub fn owner(pid: i32) -> Option<u32> {
    status_number(pid, "Uid:")
}

/// The pid of the process that has this thread. A process's first thread has the pid itself.
pub fn process_of_thread(thread: i32) -> Option<i32> {
    status_number(thread, "Tgid:")
}

/// For a message: `ana (python, pid 41210)`.
pub fn describe(pid: i32) -> String {
    match owner(pid).zip(stat(pid)) {
        Some((uid, stat)) => format!("{} ({}, pid {pid})", super::user_name(uid), crate::text::inert(&stat.name)),
        None => format!("pid {pid}"),
    }
}

/// The arguments, with the program's folder left off.
pub fn command_line(pid: i32) -> Option<Vec<String>> {
    // At spaces too, because a process that sets its own title leaves it all in one argument.
    let mut words: Vec<_> =
        read(pid, "cmdline")?.split(['\0', ' ']).filter(|word| !word.is_empty()).map(str::to_owned).collect();
    let program = words.first_mut()?;
    *program = file_name(program).to_owned();
    Some(words)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

pub fn has_variable(pid: i32, assignment: &str) -> Option<bool> {
    Some(read(pid, "environ")?.split('\0').any(|entry| entry == assignment))
}

pub fn has_open_for_reading(pid: i32, file: FileId) -> bool {
    fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten().any(|entry| {
        // The link's own mode is the descriptor's access mode. Its text is checked first, because
        // following a link to a dead network mount would hang.
        entry.metadata().is_ok_and(|link| link.mode() & 0o400 != 0)
            && fs::read_link(entry.path()).is_ok_and(|path| path.to_string_lossy().contains(".job"))
            && fs::metadata(entry.path()).is_ok_and(|target| file_id(&target) == file)
    })
}

pub fn pid_namespace() -> Option<u64> {
    Some(fs::metadata("/proc/self/ns/pid").ok()?.ino())
}

pub fn in_container() -> bool {
    pid_namespace() != Some(HOST_PID_NAMESPACE)
}

/// Each flock and the pid that took it. A container is not shown those taken outside it.
pub fn flocks() -> Option<Vec<(FileId, i32)>> {
    let parse = |line: &str| {
        let ["FLOCK", _, _, pid, file, ..] = line.split_whitespace().skip(1).collect::<Vec<_>>()[..] else {
            return None;
        };
        let [major, minor, inode] = file.split(':').collect::<Vec<_>>()[..] else { return None };
        let device = makedev(u64::from_str_radix(major, 16).ok()?, u64::from_str_radix(minor, 16).ok()?);
        Some(((device, inode.parse().ok()?), pid.parse().ok()?))
    };
    Some(fs::read_to_string("/proc/locks").ok()?.lines().filter_map(parse).collect())
}
