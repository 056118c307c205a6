//! What counts as use of a GPU (guarantee 11).

use super::{GpuProcess, Usage};
use crate::sys::procfs::{self, MemoryFiles};
use crate::units::MIB;

/// The settings that decide whether a GPU is busy.
#[derive(Clone, Debug)]
pub struct BusyRule {
    /// More bytes than this in use make a GPU busy, whoever has them.
    pub memory: u64,
    /// Names of processes that do not count.
    pub ignore: Vec<String>,
}

impl BusyRule {
    /// Whether this kind of process makes a GPU busy. Display programs, the MPS server and ignored names do not.
    pub fn counts(&self, client: &GpuProcess) -> bool {
        !client.draws && !client.is_mps_server && !is_named(client.pid, &self.ignore, &MemoryFiles::default())
    }

    /// Whether this process alone makes a GPU busy, by its kind or by its memory.
    ///
    /// A training job that also renders looks like a display program, so only its memory shows it.
    pub fn is_busy_with(&self, client: &GpuProcess) -> bool {
        client.memory.is_some_and(|bytes| bytes > self.memory) || self.counts(client)
    }

    /// Why the GPU is busy, if it is, leaving out the excused processes and their memory.
    pub fn reason(&self, usage: &Usage, is_excused: impl Fn(&GpuProcess) -> bool) -> Option<String> {
        let (excused, others): (Vec<_>, Vec<_>) = usage.processes.iter().partition(|client| is_excused(client));
        let users: Vec<_> = others.iter().filter(|client| self.is_busy_with(client)).collect();
        if let Some((first, rest)) = users.split_first() {
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            return Some(format!("in use by {}{more}", procfs::describe(first.pid)));
        }
        // If the driver does not say how much memory an excused process has, that process may have all of it.
        let excused_bytes = excused.iter().map(|client| client.memory).sum::<Option<u64>>()?;
        let used = usage.live_memory()?.saturating_sub(excused_bytes);
        let by = if others.is_empty() { " by no listed process" } else { "" };
        (used > self.memory).then(|| format!("{} MiB in use{by} (if normal, raise busy_memory)", used / MIB))
    }
}

pub fn is_mps_server(pid: i32, files: &MemoryFiles) -> bool {
    is_named(pid, &["nvidia-cuda-mps-server"], files)
}

/// Whether the process's program or script has one of these names. Folders and case are ignored.
fn is_named(pid: i32, names: &[impl AsRef<str>], files: &MemoryFiles) -> bool {
    if names.is_empty() {
        return false;
    }
    // The kernel's name for a process is that of its program or its script, but cut to 15 bytes.
    let short_name = procfs::stat(pid).map(|stat| stat.name).unwrap_or_default();
    let words = procfs::command_line(pid, files).unwrap_or_default();
    let mut words = words.iter().map(|word| procfs::file_name(word));
    let program = words.next();
    // For a script, the first word is the interpreter, and the second has the script's name in full.
    let script = words.next().filter(|word| !short_name.is_empty() && word.starts_with(&short_name));
    let mut own_names = [program, script, Some(&short_name)].into_iter().flatten().filter(|own| !own.is_empty());
    own_names.any(|own| names.iter().any(|name| own.eq_ignore_ascii_case(procfs::file_name(name.as_ref()))))
}
