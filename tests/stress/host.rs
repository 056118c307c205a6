//! A throw-away host with stand-in GPUs, on which any user can run gpulock and the judge.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

pub const GPUS: usize = 4;
/// `wait` reads the whole history, so a long run would grow ever slower with only one.
const JOBS_PER_HISTORY: u64 = 250;

pub struct Host {
    root: TempDir,
}

impl Host {
    pub fn new() -> Host {
        let root = tempfile::Builder::new().prefix("gpulock-stress.").tempdir().unwrap();
        let host = Host { root };
        let open_to_all = |path: PathBuf, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        fs::create_dir(host.path("contexts")).unwrap();
        fs::copy(env!("CARGO_BIN_EXE_gpulock"), host.path("gpulock")).unwrap();
        host.compile("stress/judge.c", "judge", &[]);
        host.compile("standin/driver.c", "libnvidia-ml.so.1", &["-shared", "-fPIC", "-ldl"]);
        host.set_busy(false);
        for name in ["marks", "judged", "waited", "overlaps", "calls", "errors"] {
            File::create(host.path(name)).unwrap();
        }
        fs::read_dir(host.path("")).unwrap().for_each(|entry| open_to_all(entry.unwrap().path(), 0o777));
        open_to_all(host.path(""), 0o1777);
        host
    }

    /// Makes every GPU look in use outside gpulock, or free.
    pub fn set_busy(&self, is_busy: bool) {
        let mib = if is_busy { 40_000 } else { 0 };
        let gpus = (0..GPUS)
            .map(|gpu| format!("gpu GPU-{gpu:08}-0000-0000-0000-000000000000 {gpu} 81559 {mib} 0 0 0 0 -1 Stand-in\n"));
        fs::write(self.path("next"), format!("driver 0 0 0\n{}", gpus.collect::<String>())).unwrap();
        fs::rename(self.path("next"), self.path("host")).unwrap();
    }

    fn compile(&self, source: &str, name: &str, flags: &[&str]) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(source);
        assert!(
            Command::new("cc")
                .arg(source)
                .arg("-O1")
                .args(flags)
                .arg("-o")
                .arg(self.path(name))
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    /// How many times the judge has added to this file.
    pub fn tally(&self, name: &str) -> u64 {
        self.path(name).metadata().unwrap().len()
    }

    pub fn errors(&self) -> String {
        fs::read_to_string(self.path("errors")).unwrap()
    }

    /// The present history folder. `judge testify` is not counted, so its jobs all have the same one.
    pub fn history(&self) -> PathBuf {
        self.path(&format!("history-{}", self.tally("judged") / JOBS_PER_HISTORY))
    }

    /// A file that names the present history folder.
    fn settings(&self) -> PathBuf {
        let history = self.history();
        let file = history.with_extension("toml");
        if fs::create_dir(&history).is_ok() {
            fs::write(&file, format!("history_dir = {history:?}\n")).unwrap();
            fs::set_permissions(&history, Permissions::from_mode(0o1777)).unwrap();
            fs::set_permissions(&file, Permissions::from_mode(0o644)).unwrap();
        }
        file
    }

    pub fn command(&self, line: &str, user: Option<u32>) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(self.path(words.next().unwrap()));
        command.args(words).current_dir(self.path("")).stdin(Stdio::null()).env_clear();
        command.stderr(File::options().append(true).open(self.path("errors")).unwrap());
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("").display())).env("LD_LIBRARY_PATH", self.path(""));
        command.env("GPULOCK_DIR", self.path("locks")).env("GPULOCK_CONFIG", self.settings());
        if let Some(user) = user {
            command.uid(user).gid(user);
        }
        command
    }

    /// What jobs and waiters have in the lock folder.
    pub fn records(&self) -> Vec<PathBuf> {
        let parts = fs::read_dir(self.path("locks/v1")).into_iter().flatten().flatten();
        parts
            // The links to users' records lead out of the lock folder.
            .filter(|part| !part.path().is_symlink())
            .flat_map(|part| fs::read_dir(part.path()))
            .flatten()
            .flatten()
            .filter(|entry| !entry.file_name().to_string_lossy().starts_with("links."))
            .map(|entry| entry.path())
            .collect()
    }
}
