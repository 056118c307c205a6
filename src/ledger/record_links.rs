//! Links to the places where users keep their jobs' records.
//!
//! Without `setup`, that is in a user's home. Through these links, root finds the records, and so does a command that
//! has another HOME. A link is only a hint: a folder counts only if it is private to its user.

use std::path::{Path, PathBuf};

use nix::fcntl::readlinkat;
use nix::unistd::symlinkat;

use super::{Id, Ledger, fingerprint, names};
use crate::sys;

impl Ledger {
    /// Notes that we keep records in this place. A failure is ignored.
    pub fn note_place_of_records(&self, place: &Path) {
        let name = format!("{}{:016x}", names::records_link(Some(sys::uid())), fingerprint(&place.as_os_str()));
        let link = |name: &str| self.format.fd().and_then(|folder| symlinkat(place, folder, name));
        let is_taken = link(&name).is_err() && self.format.stat(&name).is_ok_and(|stat| stat.st_uid != sys::uid());
        if is_taken
            && !self.places_of_records(Some(sys::uid())).iter().any(|known| known == place)
            && let Ok(tag) = Id::new()
        {
            let _ = link(&format!("{name}.{tag}"));
        }
    }

    /// The places that this user has noted, or any user. Only the user's own links count.
    pub fn places_of_records(&self, user: Option<u32>) -> Vec<PathBuf> {
        let prefix = names::records_link(user);
        let read = |name: &String| {
            let owner = self.format.stat(name).ok()?.st_uid;
            let place = readlinkat(self.format.fd().ok()?, &**name).ok()?;
            name.starts_with(&names::records_link(Some(owner))).then(|| place.into())
        };
        self.format
            .names()
            .unwrap_or_default()
            .iter()
            .filter(|name| name.starts_with(&prefix))
            .filter_map(read)
            .collect()
    }
}
