//! Settings, weakest first: the host's file, the host's folder, the user's file, variables, flags.

mod user_tables;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use directories::ProjectDirs;
use toml::Value;

use crate::gpu::{BusyRule, Driver, Selector, Source};
use crate::ledger::{Location, compat};
use crate::rules::{self, Bounds, Rules};
use crate::{sys, text, units};
use user_tables::UserTable;

pub const HOST_FILE: &str = "/etc/gpulock.toml";
/// More settings files for the host. An unknown key here is skipped, and is no error. So new keys go here.
pub const HOST_FOLDER: &str = "/etc/gpulock.d";
/// The variables that say which files are read.
pub const FILE_VARIABLES: [&str; 3] = ["GPULOCK_CONFIG", "HOME", "XDG_CONFIG_HOME"];
/// All the keys but the rules.
const KEYS: [&str; 6] = ["dir", "history_dir", "exclude", "busy_memory", "ignore_processes", "driver_timeout"];
const LARGEST_FILE: u64 = 64 * 1024;

/// The options that every command takes.
#[derive(Clone, Default)]
pub struct Flags {
    pub dir: Option<PathBuf>,
    pub simulate: Option<usize>,
    pub quiet: bool,
}

#[derive(Clone)]
pub struct Config {
    pub flags: Flags,
    pub source: Source,
    /// The lock folder. None for the default.
    pub dir: Option<PathBuf>,
    pub history_dir: Option<PathBuf>,
    /// `history_dir` as the host has set it, whatever the user's own file says.
    pub host_history_dir: Option<PathBuf>,
    pub exclude: Vec<Selector>,
    pub busy: BusyRule,
    pub driver_timeout: Duration,
    pub rules: Rules,
    /// The limits on a user who has no table.
    bounds_for_all: Bounds,
    pub user_tables: Vec<UserTable>,
    /// The files that were read.
    pub files: Vec<PathBuf>,
    /// What `doctor` should say about those files.
    pub warnings: Vec<String>,
}

/// An environment variable's value, trimmed. A variable that is set but blank counts as unset.
pub fn variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// Like `variable`, but the value is kept exactly as it is.
fn path_variable(name: &str) -> Option<PathBuf> {
    variable(name).and(std::env::var_os(name)).map(PathBuf::from)
}

pub fn user_dirs() -> Option<ProjectDirs> {
    ProjectDirs::from("", "", "gpulock")
}

impl Config {
    pub fn load(flags: Flags) -> Result<Config> {
        Config::load_with(flags, user_dirs())
    }

    /// Loads the settings without the user's file, which must not affect what root does.
    pub fn load_for_host(flags: Flags) -> Result<Config> {
        Config::load_with(flags, None)
    }

    fn load_with(flags: Flags, user: Option<ProjectDirs>) -> Result<Config> {
        let simulate = match (flags.simulate, variable("GPULOCK_SIMULATE")) {
            (None, Some(text)) => Some(Source::parse_count(&text).context("GPULOCK_SIMULATE")?),
            (flag, _) => flag,
        };
        let mut config = Config {
            source: simulate.map_or(Source::Nvml, Source::Simulated),
            flags,
            dir: None,
            history_dir: None,
            host_history_dir: None,
            exclude: Vec::new(),
            busy: BusyRule { memory: 2_000_000_000, ignore: Vec::new() },
            driver_timeout: Duration::from_secs(60),
            rules: Rules::default(),
            bounds_for_all: Bounds::default(),
            user_tables: Vec::new(),
            files: Vec::new(),
            warnings: Vec::new(),
        };
        config.read_files(user)?;
        config.bounds_for_all = config.rules.bounds;
        config.rules.bounds = config.bounds_of(sys::uid());
        if config.source.is_simulated() {
            config.dir = None;
        }
        if let Some(dir) = config.flags.dir.clone().or_else(|| path_variable("GPULOCK_DIR")) {
            // A script saved with CRLF would otherwise use a folder of its own, and ignore everyone else's locks.
            let name = dir.to_string_lossy();
            ensure!(
                name.trim() == name,
                "the lock folder {} has a space or line ending around its name\nRemove it from --dir or GPULOCK_DIR.",
                text::quote(&dir)
            );
            config.dir =
                Some(std::path::absolute(&dir).with_context(|| format!("cannot locate {}", text::quote(&dir)))?);
        }
        Ok(config)
    }

    /// These settings with the present `exclude` and rules, if those have changed. A broken file changes nothing.
    pub fn if_changed(&self) -> Option<Config> {
        let Config { exclude, rules, bounds_for_all, user_tables, .. } = Config::load(self.flags.clone()).ok()?;
        let is_same = exclude == self.exclude
            && rules == self.rules
            && bounds_for_all == self.bounds_for_all
            && user_tables == self.user_tables;
        (!is_same).then(|| Config { exclude, rules, bounds_for_all, user_tables, ..self.clone() })
    }

    pub fn lock_folder(&self) -> Location<'_> {
        Location { dir: self.dir.as_deref(), is_simulated: self.source.is_simulated() }
    }

    pub fn driver(&self) -> Driver {
        Driver::new(self.source, self.driver_timeout, self.flags.quiet)
    }

    fn read_files(&mut self, user: Option<ProjectDirs>) -> Result<()> {
        if let Some(path) = path_variable("GPULOCK_CONFIG") {
            return self.read(&path, Origin::Named);
        }
        self.read(Path::new(HOST_FILE), Origin::Host)?;
        for path in files_in(Path::new(HOST_FOLDER))? {
            self.read(&path, Origin::HostFolder)?;
        }
        if let Some(dirs) = user {
            self.read(&dirs.config_dir().join("config.toml"), Origin::User)?;
        }
        Ok(())
    }

    fn read(&mut self, path: &Path, origin: Origin) -> Result<()> {
        let text = File::open(path).and_then(|file| io::read_to_string(file.take(LARGEST_FILE + 1)));
        let text = match (text, origin) {
            (Ok(text), _) => text,
            (Err(error), Origin::Host | Origin::HostFolder | Origin::User) if error.kind() == ErrorKind::NotFound => {
                return Ok(());
            }
            // The home folder is closed to us, as after `su` or in a service.
            (Err(_), Origin::User) if path.symlink_metadata().is_err() => return Ok(()),
            (Err(error), _) => bail!(
                "cannot read the settings in {}: {error}\nIt must be a readable TOML file, saved as UTF-8.",
                text::show_path(path)
            ),
        };
        self.apply(&text, path, origin).with_context(|| format!("bad settings in {}", text::show_path(path)))?;
        self.files.push(path.to_owned());
        Ok(())
    }

    fn apply(&mut self, text: &str, path: &Path, origin: Origin) -> Result<()> {
        ensure!(text.len() as u64 <= LARGEST_FILE, "the file is over 64 KiB; shorten it");
        for (key, value) in parse_toml(text)? {
            if self.skips_unknown_key(&key, &text::quote(&key), path, origin) {
                continue;
            }
            let context = || format!("key {}", text::quote(&key));
            let warning = match origin {
                Origin::Host => compat::check_key_in_host_file(&key, HOST_FILE, HOST_FOLDER),
                Origin::HostFolder => {
                    compat::check_key_in_host_folder(&key, HOST_FILE, HOST_FOLDER).with_context(context)?
                }
                Origin::User | Origin::Named => None,
            };
            self.warnings.extend(warning);
            if key == rules::USER_TABLES && origin != Origin::User {
                self.read_user_tables(&value, path, origin)?;
            } else {
                self.set(&key, &value, origin).with_context(context)?;
            }
        }
        Ok(())
    }

    /// Whether the key is skipped with a warning, as it may be a later release's. `shown` is its whole name, in quotes.
    fn skips_unknown_key(&mut self, key: &str, shown: &str, path: &Path, origin: Origin) -> bool {
        let is_skipped = origin == Origin::HostFolder && !rules::is_key(key) && !KEYS.contains(&key);
        if is_skipped {
            self.warnings.push(format!("{} has the unknown key {shown}, which is skipped", text::show_path(path)));
        }
        is_skipped
    }

    fn set(&mut self, key: &str, value: &Value, origin: Origin) -> Result<()> {
        match key {
            "dir" if origin == Origin::User => {
                bail!("a user's file cannot set it, as everyone must share one folder; move it to {HOST_FILE}")
            }
            _ if origin == Origin::User && rules::is_key(key) => {
                bail!("a user's file cannot set it, as it is a rule of the host; move it to a file in {HOST_FOLDER}")
            }
            "dir" => self.dir = Some(folder(value)?),
            "history_dir" => {
                self.history_dir = Some(folder(value)?);
                if origin != Origin::User {
                    self.host_history_dir.clone_from(&self.history_dir);
                }
            }
            "exclude" => {
                for entry in list(value)? {
                    self.exclude.extend(Selector::parse_list(&entry)?);
                }
            }
            "busy_memory" => self.busy.memory = units::size(&scalar(value)?)?,
            "ignore_processes" => self.busy.ignore = list(value)?,
            "driver_timeout" => self.driver_timeout = units::limit(&scalar(value)?)?,
            _ if rules::is_key(key) => self.rules.set(key, &scalar(value)?)?,
            _ => bail!("unknown; the keys are {}", text::join(KEYS.into_iter().chain(rules::keys()), ", ")),
        }
        Ok(())
    }
}

/// Which settings file is being read.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Host,
    HostFolder,
    User,
    /// The file that GPULOCK_CONFIG names. It replaces all the others.
    Named,
}

/// The `*.toml` files, in the order of their names. An editor's hidden files are left out.
fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = match std::fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("{} must be a folder that everyone can read", folder.display()))?,
    };
    let is_settings = |name: &str| name.ends_with(".toml") && !name.starts_with('.');
    let entries = entries.flatten().filter(|entry| is_settings(&entry.file_name().to_string_lossy().to_lowercase()));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}

/// Parses TOML, with a short error. The parser's own message quotes all of the bad line, however long it is.
fn parse_toml(settings: &str) -> Result<toml::Table> {
    settings.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| settings.get(..span.start)).unwrap_or_default();
        let number = before.matches('\n').count() + 1;
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        let line = settings.lines().nth(number - 1).unwrap_or_default();
        let cause = text::shorten(error.message(), 100);
        anyhow!("line {number}, column {column} is not valid TOML: {cause}\nCorrect that line: {}", text::quote(line))
    })
}

fn scalar(value: &Value) -> Result<String> {
    match value {
        Value::String(text) => Ok(text.trim().to_owned()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Float(number) => Ok(number.to_string()),
        other => Err(anyhow!("expected text in quotes, found {}", other.type_str())),
    }
}

fn list(value: &Value) -> Result<Vec<String>> {
    value.as_array().context("expected a list in brackets, like [\"a\", \"b\"]")?.iter().map(scalar).collect()
}

fn folder(value: &Value) -> Result<PathBuf> {
    let path = PathBuf::from(scalar(value)?);
    ensure!(path.is_absolute(), "{} is not a full path; start it with /", text::quote(&path));
    Ok(path)
}
