//! The files that `setup --hide` and `setup --guard` install, and how paths are written for systemd.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::config::{self, Config};
use crate::text;

const TIMER: &str = "gpulock-guard.timer";

/// Each path with its contents.
pub type FilesToWrite = Vec<(&'static str, String)>;

/// The login scripts that hide the GPUs.
pub fn hide_files() -> FilesToWrite {
    // Debian's csh reads a folder of its own, and fish never reads /etc/profile.d.
    let has_login_d = Path::new("/etc/csh/login.d").is_dir() || Path::new("/etc/debian_version").exists();
    let csh = if has_login_d { "/etc/csh/login.d/gpulock.csh" } else { "/etc/profile.d/gpulock.csh" };
    vec![
        ("/etc/profile.d/gpulock.sh", include_str!("hide.sh").to_owned()),
        (csh, include_str!("hide.csh").to_owned()),
        ("/etc/fish/conf.d/gpulock.fish", include_str!("hide.fish").to_owned()),
    ]
}

/// The systemd service and timer that run `guard`.
pub fn guard_files(config: &Config, program: &Path) -> FilesToWrite {
    let mut command = format!("{} guard", command_word(program));
    // The service reads the host's settings, but has none of our variables and options. So pass on a lock folder that
    // came from those.
    let overrides_the_host = config.flags.dir.is_some()
        || ["GPULOCK_DIR", "GPULOCK_CONFIG"].into_iter().any(|name| config::variable(name).is_some());
    if overrides_the_host && let Some(dir) = &config.dir {
        command += &format!(" --dir {}", command_word(dir).replace('$', "$$"));
    }
    vec![
        ("/etc/systemd/system/gpulock-guard.service", include_str!("guard.service").replace("@COMMAND@", &command)),
        ("/etc/systemd/system/gpulock-guard.timer", include_str!("guard.timer").to_owned()),
    ]
}

/// A path as one word of a unit's command line, where `;` can separate commands.
fn command_word(path: &Path) -> String {
    systemd_word(path, &[';'])
}

/// A path as one word in a systemd file. It is put in quotes if it needs them, or if it has one of `also_special`.
pub fn systemd_word(path: &Path, also_special: &[char]) -> String {
    let word = text::escape(&path.to_string_lossy().replace('\\', r"\\").replace('"', "\\\"").replace('%', "%%"));
    if word.contains([' ', '\'', '\\']) || word.contains(also_special) { format!("\"{word}\"") } else { word }
}

pub fn own_path() -> Result<PathBuf> {
    std::env::current_exe().context("the timer needs gpulock's path, and /proc must be mounted to find it")
}

/// Fails if a user other than root can replace the program. The timer runs it as root, so that user could become root.
pub fn check_only_root_can_change(program: &Path) -> Result<()> {
    for path in program.ancestors() {
        let metadata = path.metadata().with_context(|| format!("cannot examine {}", path.display()))?;
        let is_sticky_folder = metadata.is_dir() && metadata.mode() & 0o1000 != 0;
        let write_bits = if metadata.gid() == 0 { 0o002 } else { 0o022 };
        let others_can_write = metadata.mode() & write_bits != 0;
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
    let advice = |error: anyhow::Error| {
        anyhow::anyhow!(
            "the guard's files are in place, but systemctl cannot start {TIMER}: {error}\n\
             On a host without systemd, run `gpulock guard` from root's crontab."
        )
    };
    systemctl(&["enable", TIMER]).map_err(advice)?;
    // This is the test that sd_booted(3) makes. The folder is missing while an image is being built.
    if !Path::new("/run/systemd/system").is_dir() {
        text::say(&format!("systemd is not running, so {TIMER} starts at the next boot"));
        return Ok(());
    }
    systemctl(&["daemon-reload"]).and_then(|()| systemctl(&["restart", TIMER])).map_err(advice)
}

fn systemctl(args: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").args(args).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
