//! The tables `[user.NAME]`, which give one user other limits than everyone's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use toml::Value;

use super::{Config, Origin, scalar};
use crate::rules::Bounds;
use crate::{sys, text};

#[derive(Clone, PartialEq)]
pub struct UserTable {
    /// A login name or a uid.
    pub name: String,
    pub file: PathBuf,
    /// Each key and its value. They have been checked.
    bounds: Vec<(String, String)>,
}

impl UserTable {
    /// Whether the table is for this user. Case is ignored, unless the name is that of another account.
    fn is_for(&self, uid: u32) -> bool {
        if let Ok(number) = self.name.parse::<u32>() {
            return number == uid;
        }
        // The table's name is looked up last, because each look-up can cross the network.
        let own = sys::user_name(uid);
        own == self.name || (own.eq_ignore_ascii_case(&self.name) && sys::uid_of(&self.name) == Some(uid))
    }
}

impl Config {
    /// Reads every user's table, so that a mistake shows to whoever tries first.
    pub(super) fn read_user_tables(&mut self, tables: &Value, path: &Path, origin: Origin) -> Result<()> {
        const FORM: &str = "write a line [user.NAME], and that user's limits under it";
        for (name, table) in tables.as_table().with_context(|| format!("key \"user\": {FORM}"))? {
            let mut bounds = Vec::new();
            let quoted = |key: &str| text::quote(format!("user.{name}{key}"));
            for (key, value) in table.as_table().with_context(|| format!("key {}: {FORM}", quoted("")))? {
                let full_key = quoted(&format!(".{key}"));
                if value.is_table() {
                    bail!("key {full_key}: put a name that has a dot in quotes, like [user.\"first.last\"]");
                }
                if self.skips_unknown_key(key, &full_key, path, origin) {
                    continue;
                }
                let checked = scalar(value).and_then(|text| Bounds::default().set(key, &text).map(|()| text));
                bounds.push((key.clone(), checked.with_context(|| format!("key {full_key}"))?));
            }
            self.user_tables.push(UserTable { name: name.trim().to_owned(), file: path.to_owned(), bounds });
        }
        Ok(())
    }

    /// The tables for a user. Root has no limits, and so has none.
    pub fn tables_of(&self, uid: u32) -> impl Iterator<Item = &UserTable> {
        self.user_tables.iter().filter(move |table| uid != 0 && table.is_for(uid))
    }

    /// A user's own limits over everyone's, whichever file came first.
    pub fn bounds_of(&self, uid: u32) -> Bounds {
        let mut bounds = self.bounds_for_all;
        for (key, text) in self.tables_of(uid).flat_map(|table| &table.bounds) {
            // Each value was checked when it was read.
            let _ = bounds.set(key, text);
        }
        bounds
    }
}
