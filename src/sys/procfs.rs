//! Reads facts about processes and locks from /proc. None means that we cannot find out.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use nix::sys::stat::makedev;

pub use super::memory_files::MemoryFiles;
use super::read_proc_file;

/// The kernel gives the host's own pid namespace this fixed number.
const HOST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

// The kernel's flags for a process, in field 9 of /proc/PID/stat.
const PF_EXITING: u64 = 4;
const PF_SIGNALED: u64 = 0x400;
const PF_KTHREAD: u64 = 0x20_0000;

/// A file's device and inode.
pub type FileId = (u64, u64);

pub fn file_id(metadata: &fs::Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

/// What /proc/PID/stat says about a process.
pub struct Stat {
    pub name: String,
    pub parent: i32,
    /// The device number of its controlling terminal, or 0.
    pub terminal: u64,
    /// Clock ticks after boot.
    pub started: u64,
    /// The process has begun to exit. This stays true once it has ended.
    pub exiting: bool,
    /// A fatal signal has reached it. When a process exits, its other threads get one.
    is_killed: bool,
    /// All its threads have ended.
    pub ended: bool,
    pub is_stopped: bool,
    /// The pid belongs to a kernel thread, or to a thread that is not the first of its process.
    pub is_thread: bool,
    /// Where its arguments are in its memory.
    pub(super) arguments: Range<usize>,
    /// None during an exec, before the new variables are in place.
    environment_length: Option<usize>,
    wait_status: Option<i32>,
}

/// Reads `/proc/FOLDER/FILE`. The folder is usually a pid.
pub(super) fn read(folder: impl std::fmt::Display, file: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&read_proc_file(&format!("/proc/{folder}/{file}"))?).into_owned())
}

/// The names in a folder that are numbers, such as pids or descriptors.
pub fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Whether the pids in /proc are those of our pid namespace. False if /proc is missing or was mounted for another.
pub fn shows_our_pids() -> bool {
    fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*std::process::id().to_string())
}

pub fn pids() -> Vec<i32> {
    if shows_our_pids() { numbers_in("/proc") } else { Vec::new() }
}

pub fn stat(pid: i32) -> Option<Stat> {
    parse_stat(&read(pid, "stat")?)
}

pub(super) fn stat_of_self() -> Option<Stat> {
    parse_stat(&read("self", "stat")?)
}

fn parse_stat(text: &str) -> Option<Stat> {
    let (name, rest) = text.split_once('(')?.1.rsplit_once(')')?;
    let fields: Vec<_> = rest.split_whitespace().collect();
    // Numbered as in proc_pid_stat(5).
    let field = |number: usize| fields.get(number - 3).copied();
    let or_zero = |number| field(number).and_then(|text| text.parse::<usize>().ok()).unwrap_or(0);
    let flags: u64 = field(9)?.parse().ok()?;
    Some(Stat {
        name: name.to_owned(),
        parent: field(4)?.parse().ok()?,
        terminal: or_zero(7) as u64,
        started: field(22)?.parse().ok()?,
        exiting: flags & PF_EXITING != 0,
        is_killed: flags & PF_SIGNALED != 0 || or_zero(31) & (1 << (nix::libc::SIGKILL - 1)) != 0,
        // A main thread can be a zombie while the other threads run.
        ended: matches!(field(3)?, "Z" | "X") && matches!(field(20)?, "0" | "1"),
        is_stopped: field(3)? == "T",
        is_thread: field(38) == Some("-1") || flags & PF_KTHREAD != 0,
        arguments: or_zero(48)..or_zero(49),
        // Field 26, the start of the code, is the last thing that exec sets. Sandboxes give 0 for all the addresses.
        environment_length: (or_zero(26) != 0).then(|| or_zero(51).saturating_sub(or_zero(50))),
        wait_status: field(52).and_then(|text| text.parse().ok()),
    })
}

/// Whether every thread of the process is on its way out. No signal can then change its exit status.
pub(super) fn is_exiting(pid: i32) -> bool {
    let is_on_its_way_out = |thread| stat(thread).is_none_or(|stat| stat.exiting || stat.is_killed);
    let threads = numbers_in(&format!("/proc/{pid}/task"));
    shows_our_pids() && !threads.is_empty() && threads.into_iter().all(is_on_its_way_out)
}

/// The wait status of a process that has ended. It is available only until the parent reaps the process.
pub(super) fn wait_status(pid: i32) -> Option<i32> {
    // A reader that may not trace the process is shown a false 0. Such a reader cannot read this link either.
    stat(pid)?.wait_status.filter(|_| shows_our_pids() && fs::read_link(format!("/proc/{pid}/ns/pid")).is_ok())
}

/// What /proc/PID/status says about a process or a thread.
pub struct Status {
    /// The real uid.
    pub owner: u32,
    /// The pid of the process that the thread is in. For a process's first thread, that is its own id.
    pub process: i32,
    /// It is in a pid namespace below ours. Before Linux 4.1 this is always false.
    pub(super) in_inner_namespace: bool,
}

pub fn status(pid: i32) -> Option<Status> {
    let text = read(pid, "status")?;
    let field = |name| text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_whitespace()));
    Some(Status {
        owner: field("Uid:")?.next()?.parse().ok()?,
        process: field("Tgid:")?.next()?.parse().ok()?,
        in_inner_namespace: field("NSpid:").is_some_and(|pids| pids.count() > 1),
    })
}

pub fn owner(pid: i32) -> Option<u32> {
    Some(status(pid)?.owner)
}

/// The variables that a process was started with.
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn of(pid: i32, files: &MemoryFiles) -> Option<Environment> {
        if let Some(environment) = Environment::of_thread(pid, files) {
            return Some(environment);
        }
        // The first thread may have ended before the others. If so, try the second thread.
        if !stat(pid)?.exiting {
            return None;
        }
        let second_thread = *numbers_in(&format!("/proc/{pid}/task")).get(1)?;
        Environment::of_thread(second_thread, files)
    }

    fn of_thread(pid: i32, files: &MemoryFiles) -> Option<Environment> {
        // During an exec the file reads as empty or cut short, so we retry. This is common: a launcher tends to exit
        // just when its child calls exec.
        let start = Instant::now();
        loop {
            let bytes = files.read(pid, "environ")?;
            let after = stat(pid).filter(|stat| !stat.exiting)?;
            let is_whole = after.environment_length.map_or(!bytes.is_empty(), |length| length == bytes.len());
            if is_whole || start.elapsed() > Duration::from_millis(500) {
                return Some(Environment(bytes));
            }
            std::thread::sleep(start.elapsed() / 4);
        }
    }

    pub fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|byte| *byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    }
}

/// Describes a process for a message: `ana (python, pid 41210)`.
pub fn describe(pid: i32) -> String {
    match owner(pid).zip(stat(pid)) {
        Some((uid, stat)) => format!("{} ({}, pid {pid})", super::user_name(uid), crate::text::escape(&stat.name)),
        None => format!("pid {pid}"),
    }
}

/// Like `describe`, for a process whose pid may be hidden.
pub fn describe_if_known(pid: Option<i32>) -> String {
    pid.map_or("a process".to_owned(), describe)
}

fn read_command_line(pid: i32, files: &MemoryFiles) -> Option<String> {
    Some(String::from_utf8_lossy(&files.read(pid, "cmdline")?).into_owned())
}

/// The arguments, with the program's folder left off.
pub fn command_line(pid: i32, files: &MemoryFiles) -> Option<Vec<String>> {
    let line = read_command_line(pid, files)?;
    // Split at spaces too, because a process that sets its own title puts the whole title in one argument.
    without_program_folder(line.split(['\0', ' ']).filter(|word| !word.is_empty()).map(str::to_owned).collect())
}

/// The last `count` arguments, which are the command that a wrapper runs. That program's folder is left off.
pub fn last_arguments(pid: i32, count: usize) -> Option<Vec<String>> {
    let line = read_command_line(pid, &MemoryFiles::default())?;
    let words: Vec<_> = line.split_terminator('\0').map(str::to_owned).collect();
    let first = words.len().checked_sub(count)?;
    without_program_folder(words[first..].to_vec())
}

/// Cuts the first word down to its file name. None if there are no words.
fn without_program_folder(mut words: Vec<String>) -> Option<Vec<String>> {
    let program = words.first_mut()?;
    *program = file_name(program).to_owned();
    Some(words)
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The files that a process has open for reading, among those with this text in their path.
pub fn files_open_for_reading(pid: i32, in_path: &str) -> Vec<FileId> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    // The link's text is checked first, because following a link to a dead network mount would hang.
    // The link's own mode shows whether the descriptor is open for reading.
    links
        .filter(|link| fs::read_link(link.path()).is_ok_and(|path| path.to_string_lossy().contains(in_path)))
        .filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o400 != 0))
        .filter_map(|link| fs::metadata(link.path()).ok().map(|target| file_id(&target)))
        .collect()
}

pub fn has_any_flock(pid: i32) -> bool {
    numbers_in(&format!("/proc/{pid}/fd")).into_iter().any(|fd| is_flocked(pid, fd))
}

fn is_flocked(pid: i32, fd: i32) -> bool {
    read(pid, &format!("fdinfo/{fd}")).is_some_and(|info| info.contains(" FLOCK "))
}

/// Whether a process has a flock on a file with this name.
pub fn has_flock(pid: i32, name: &str, file: FileId) -> bool {
    numbers_in(&format!("/proc/{pid}/fd")).into_iter().any(|fd| {
        let link = format!("/proc/{pid}/fd/{fd}");
        fs::read_link(&link).is_ok_and(|path| path.ends_with(name))
            && is_flocked(pid, fd)
            && fs::metadata(&link).is_ok_and(|target| file_id(&target) == file)
    })
}

/// The number of the descriptor that a process uses as its stderr.
///
/// That is usually 2. But csh points 2 at /dev/null, and keeps the `original` file under another number.
pub(super) fn stderr_number(pid: i32, original: Option<FileId>) -> i32 {
    let folder = format!("/proc/{pid}/fd");
    let is_open = fs::read_link(format!("{folder}/2")).is_ok_and(|path| path.as_os_str() != "/dev/null");
    let is_original =
        |fd: &i32| fs::metadata(format!("{folder}/{fd}")).is_ok_and(|file| Some(file_id(&file)) == original);
    if is_open {
        2
    } else {
        numbers_in(&folder).into_iter().take(32).filter(|fd| *fd > 2).find(is_original).unwrap_or(2)
    }
}

/// A path that opens the same file as a process's descriptor, if the descriptor is open for writing.
pub(super) fn writable_descriptor(pid: i32, fd: i32) -> Option<String> {
    let path = format!("/proc/{pid}/fd/{fd}");
    (shows_our_pids() && fs::symlink_metadata(&path).ok()?.mode() & 0o200 != 0).then_some(path)
}

/// The inode number of our pid namespace.
pub fn pid_namespace() -> Option<u64> {
    static OURS: std::sync::LazyLock<Option<u64>> =
        std::sync::LazyLock::new(|| Some(fs::metadata("/proc/self/ns/pid").ok()?.ino()));
    *OURS
}

/// Whether /proc is mounted with `hidepid`, which keeps users from seeing each other's processes.
pub fn hides_processes() -> bool {
    let mounts = read("self", "mounts").unwrap_or_default();
    let options = mounts.lines().rev().find_map(|line| line.split_once(" /proc proc ")?.1.split(' ').next());
    let level = options.unwrap_or_default().split(',').find_map(|option| option.strip_prefix("hidepid="));
    level.is_some_and(|level| !["0", "off"].contains(&level))
}

pub fn boot_id() -> String {
    read("sys/kernel/random", "boot_id").unwrap_or_default().trim().to_owned()
}

/// Whether we may be outside the host's own pid namespace.
pub fn in_container() -> bool {
    pid_namespace() != Some(HOST_PID_NAMESPACE)
}

/// Each flock and the pid that took it. A container is not shown those taken outside it.
pub fn flocks() -> Option<Vec<(FileId, i32)>> {
    Some(fs::read_to_string("/proc/locks").ok()?.lines().filter_map(parse_flock).collect())
}

/// Parses a line of /proc/locks. None for other kinds of lock, and for a process that only waits.
fn parse_flock(line: &str) -> Option<(FileId, i32)> {
    let ["FLOCK", _, _, pid, file, ..] = line.split_whitespace().skip(1).collect::<Vec<_>>()[..] else {
        return None;
    };
    let [major, minor, inode] = file.split(':').collect::<Vec<_>>()[..] else { return None };
    let device = makedev(u64::from_str_radix(major, 16).ok()?, u64::from_str_radix(minor, 16).ok()?);
    Some(((device, inode.parse().ok()?), pid.parse().ok()?))
}
