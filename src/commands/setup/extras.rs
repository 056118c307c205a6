//! The files that `setup --hide` and `setup --guard` install.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::config::{self, Config};
use crate::text;

const TIMER: &str = "gpulock-guard.timer";

/// Each path with its contents.
pub type FilesToWrite = Vec<(&'static str, String)>;

pub fn hide() -> FilesToWrite {
    // Debian's csh reads a folder of its own, and fish never reads /etc/profile.d.
    let has_login_d = Path::new("/etc/csh/login.d").is_dir() || Path::new("/etc/debian_version").exists();
    let csh = if has_login_d { "/etc/csh/login.d/gpulock.csh" } else { "/etc/profile.d/gpulock.csh" };
    vec![
        ("/etc/profile.d/gpulock.sh", include_str!("hide.sh").to_owned()),
        (csh, include_str!("hide.csh").to_owned()),
        ("/etc/fish/conf.d/gpulock.fish", include_str!("hide.fish").to_owned()),
    ]
}

pub fn guard(config: &Config, program: &Path) -> FilesToWrite {
    // The service has none of our variables and options, but follows the host's settings.
    let is_our_own = config.flags.dir.is_some()
        || ["GPULOCK_DIR", "GPULOCK_CONFIG"].into_iter().any(|name| config::variable(name).is_some());
    let dir =
        config.dir.iter().filter(|_| is_our_own).flat_map(|dir| ["--dir".to_owned(), word(dir).replace('$', "$$")]);
    let command = text::join([word(program), "guard".to_owned()].into_iter().chain(dir), " ");
    vec![
        ("/etc/systemd/system/gpulock-guard.service", include_str!("guard.service").replace("@COMMAND@", &command)),
        ("/etc/systemd/system/gpulock-guard.timer", include_str!("guard.timer").to_owned()),
    ]
}

/// One word of a unit's command line.
fn word(path: &Path) -> String {
    let word = text::escape(&path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"));
    if word.contains([' ', '\'', '\\', ';']) { format!("\"{word}\"") } else { word }
}

pub fn program() -> Result<PathBuf> {
    std::env::current_exe().context("the timer needs gpulock's path, and /proc must be mounted to find it")
}

/// Whoever can replace the program that the timer runs can become root.
pub fn check_only_root_can_change(program: &Path) -> Result<()> {
    for path in program.ancestors() {
        let metadata = path.metadata().with_context(|| format!("cannot examine {}", path.display()))?;
        let is_sticky_folder = metadata.is_dir() && metadata.mode() & 0o1000 != 0;
        let others_can_write = metadata.mode() & if metadata.gid() == 0 { 0o002 } else { 0o022 } != 0;
        ensure!(
            metadata.uid() == 0 && (!others_can_write || is_sticky_folder),
            "the timer would run {0} as root, but another user can change {1}\n\
             Copy it first: sudo install {0} /usr/local/bin/ && sudo /usr/local/bin/gpulock setup --guard",
            program.display(),
            path.display()
        );
    }
    Ok(())
}

pub fn start_timer() -> Result<()> {
    let systemctl = |args: &[&str]| {
        let output = Command::new("systemctl").args(args).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    };
    let advice = |error: anyhow::Error| {
        anyhow::anyhow!(
            "the guard's files are in place, but systemctl cannot start {TIMER}: {error}\n\
             On a host without systemd, run `gpulock guard` from root's crontab."
        )
    };
    systemctl(&["enable", TIMER]).map_err(advice)?;
    // This is how sd_booted(3) tells. It is missing while an image is being built.
    if !Path::new("/run/systemd/system").is_dir() {
        text::say(&format!("systemd is not running, so {TIMER} starts at the next boot"));
        return Ok(());
    }
    systemctl(&["daemon-reload"]).and_then(|()| systemctl(&["restart", TIMER])).map_err(advice)
}
