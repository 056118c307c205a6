//! The files that `setup`'s options install, and how paths are written for systemd.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

use crate::config::{self, Config};
use crate::sys::{self, systemd};
use crate::{record, text};

const TIMER: &str = "gpulock-guard.timer";
const RESUME_SERVICE: &str = "gpulock-resume.service";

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
    let command = unit_command(config, program, "guard");
    vec![
        ("/etc/systemd/system/gpulock-guard.service", include_str!("guard.service").replace("@COMMAND@", &command)),
        ("/etc/systemd/system/gpulock-guard.timer", include_str!("guard.timer").to_owned()),
    ]
}

/// The systemd services that run `resume` at boot. Root's only finds the users, and starts one service for each.
pub fn resume_files(config: &Config, program: &Path) -> FilesToWrite {
    let with_command = |unit: &str| unit.replace("@COMMAND@", &unit_command(config, program, "resume"));
    vec![
        ("/etc/systemd/system/gpulock-resume.service", with_command(include_str!("resume.service"))),
        ("/etc/systemd/system/gpulock-resume@.service", with_command(include_str!("resume@.service"))),
    ]
}

/// The command line of a service that runs one of our subcommands.
fn unit_command(config: &Config, program: &Path, subcommand: &str) -> String {
    let mut command = format!("{} {subcommand}", command_word(program));
    // The service reads the host's settings, but has none of our variables and options. So pass on a lock folder that
    // came from those.
    let overrides_the_host = config.flags.dir.is_some()
        || ["GPULOCK_DIR", "GPULOCK_CONFIG"].into_iter().any(|name| config::variable(name).is_some());
    if overrides_the_host && let Some(dir) = &config.dir {
        command += &format!(" --dir {}", command_word(dir).replace('$', "$$"));
    }
    command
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
    std::env::current_exe().context("a service needs gpulock's path, and /proc must be mounted to find it")
}

/// Fails if a user other than root can replace the program. A service runs it as root, so that user could become root.
pub fn check_only_root_can_change(program: &Path, option: &str) -> Result<()> {
    for path in program.ancestors() {
        let metadata = path.metadata().with_context(|| format!("cannot examine {}", path.display()))?;
        let is_sticky_folder = metadata.is_dir() && metadata.mode() & 0o1000 != 0;
        let write_bits = if metadata.gid() == 0 { 0o002 } else { 0o022 };
        let others_can_write = metadata.mode() & write_bits != 0;
        ensure!(
            metadata.uid() == 0 && (!others_can_write || is_sticky_folder),
            "systemd would run {0} as root, but another user can change {1}\n\
             Copy it first: sudo install {0} /usr/local/bin/ && sudo /usr/local/bin/gpulock setup {option}",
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
    // It does not run while an image is being built.
    if !systemd::is_running() {
        text::say(&format!("systemd is not running, so {TIMER} starts at the next boot"));
        return Ok(());
    }
    systemctl(&["daemon-reload"]).and_then(|()| systemctl(&["restart", TIMER])).map_err(advice)
}

pub fn enable_resume() -> Result<()> {
    let reload = || if systemd::is_running() { systemctl(&["daemon-reload"]) } else { Ok(()) };
    systemctl(&["enable", RESUME_SERVICE]).and_then(|()| reload()).map_err(|error| {
        anyhow::anyhow!(
            "the files are in place, but systemctl cannot enable {RESUME_SERVICE}: {error}\n\
             On a host without systemd, each user can put `@reboot gpulock resume` in their crontab."
        )
    })
}

/// Starts a service for each user who has records, which runs `resume` as that user. We read none of the records.
pub fn resume_for_every_user(config: &Config) -> Result<()> {
    ensure!(sys::uid() == 0, "--all-users needs root\nLeave it out to resume your own jobs.");
    let has_account = |uid: &u32| matches!(User::from_uid((*uid).into()), Ok(Some(_)));
    let users = record::users_with_records(config)?.into_iter().filter(has_account);
    let started: Vec<_> =
        users.map(|uid| systemctl(&["start", "--no-block", &format!("gpulock-resume@{uid}.service")])).collect();
    started.into_iter().collect::<Result<()>>().map_err(|error| {
        anyhow::anyhow!("cannot start a user's service: {error}\nInstall it with: sudo gpulock setup --resume")
    })
}

fn systemctl(args: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").args(args).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
