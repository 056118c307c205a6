//! What counts as use of a GPU (guarantee 11).

use super::{Client, Usage};
use crate::sys::procfs::{self, MemoryFiles};
use crate::units::MIB;

#[derive(Clone, Debug)]
pub struct BusyRule {
    /// More bytes than this in use make a GPU busy, whoever has them.
    pub memory: u64,
    /// Names of processes that do not count.
    pub ignore: Vec<String>,
}

impl BusyRule {
    /// Display programs, the MPS server and ignored names are on a GPU without taking it.
    pub fn counts(&self, client: &Client) -> bool {
        !client.draws && !client.is_mps_server && !is_named(client.pid, &self.ignore, &MemoryFiles::default())
    }

    /// Whether the process alone makes a GPU busy, as a training job that also renders does by its memory.
    pub fn blames(&self, client: &Client) -> bool {
        client.memory.is_some_and(|bytes| bytes > self.memory) || self.counts(client)
    }

    /// Why the GPU is busy, if it is, leaving out the excused processes and their memory.
    pub fn reason(&self, usage: &Usage, is_excused: impl Fn(&Client) -> bool) -> Option<String> {
        let (excused, others): (Vec<_>, Vec<_>) = usage.processes.iter().partition(|client| is_excused(client));
        let users: Vec<_> = others.iter().filter(|client| self.blames(client)).collect();
        if let Some((first, rest)) = users.split_first() {
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            return Some(format!("in use by {}{more}", procfs::describe(first.pid)));
        }
        // Where an excused process's part is not reported, all of it may be that process's.
        let excused_bytes = excused.iter().map(|client| client.memory).sum::<Option<u64>>()?;
        let used = usage.live_memory()?.saturating_sub(excused_bytes);
        let by = if others.is_empty() { " by no listed process" } else { "" };
        (used > self.memory).then(|| format!("{} MiB in use{by} (if normal, raise busy_memory)", used / MIB))
    }
}

pub fn is_mps_server(pid: i32, files: &MemoryFiles) -> bool {
    is_named(pid, &["nvidia-cuda-mps-server"], files)
}

fn is_named(pid: i32, names: &[impl AsRef<str>], files: &MemoryFiles) -> bool {
    if names.is_empty() {
        return false;
    }
    // The kernel's name for a process is a script's name too, but is cut to 15 bytes.
    let short = procfs::stat(pid).map(|stat| stat.name).unwrap_or_default();
    let words = procfs::command_line(pid, files).unwrap_or_default();
    let is_the_program = |(at, word): &(usize, &str)| *at == 0 || (!short.is_empty() && word.starts_with(&short));
    let in_full = words.iter().take(2).map(|word| procfs::file_name(word)).enumerate().filter(is_the_program);
    let known: Vec<_> = in_full.map(|(_, word)| word).chain([short.as_str()]).filter(|word| !word.is_empty()).collect();
    names.iter().any(|name| known.iter().any(|known| known.eq_ignore_ascii_case(procfs::file_name(name.as_ref()))))
}
