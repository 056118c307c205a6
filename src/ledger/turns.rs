//! What `--next` must remember, so that it costs other users no turn.
//!
//! Such a job is served in the turn of its user's first waiter. Its own, later turn is then *left over*, and goes to
//! the user's other waiters. A failure here affects only the order of service.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use nix::fcntl::OFlag;

use super::{Ledger, Place, names};
use crate::sys;

/// Room for over 1,000 turns.
const LARGEST: u64 = 64 * 1024;

/// A turn in the queue: a ticket's priority, and its arrival.
pub type Turn = (i32, Duration);

impl Place {
    pub fn turn(&self) -> Turn {
        (self.priority.0, Duration::from_nanos(self.arrival))
    }
}

impl Ledger {
    /// The turns that this user's `--next` jobs have left over. Some may have passed.
    pub fn left_over_turns(&self, user: u32) -> Vec<Turn> {
        let mut text = String::new();
        if let Some(file) = self.format.owned_by(user).open_file(&names::turns(user)) {
            let _ = file.take(LARGEST).read_to_string(&mut text);
        }
        // A later time is from before a reboot.
        let now = sys::uptime();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).filter(|(_, at): &Turn| *at <= now).collect()
    }

    /// Notes that our `--next` job at this place has been served. `queue` are the places of its queue.
    pub fn note_borrowed_turn(&self, place: &Place, queue: &[Place]) {
        let (me, name) = (sys::uid(), names::turns(sys::uid()));
        let ours = queue.iter().filter(|other| self.is_own_ticket(other));
        let Some(first) = ours.map(|other| other.turn().1).min() else { return };
        if first >= place.turn().1 {
            return;
        }
        if self.left_over_turns(me).iter().all(|(_, at)| *at < first) {
            self.format.owned_by(me).remove(&name);
        }
        let append = OFlag::O_WRONLY | OFlag::O_APPEND;
        let file = self.format.create(&name, append, 0o1644).or_else(|_| self.format.open(&name, append));
        let is_usable = |it: std::fs::Metadata| it.is_file() && it.uid() == me && it.nlink() == 1 && it.len() < LARGEST;
        if let (Ok(mut file), Ok(line)) = (file, serde_json::to_string(&place.turn()))
            && file.metadata().is_ok_and(is_usable)
        {
            let _ = file.write_all(format!("{line}\n").as_bytes());
        }
    }
}
