//! What systemd will do to a user's processes: when a service ends, at a logout, and at a shutdown.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use super::process::Process;
use super::procfs;
use crate::text;

/// How to make processes survive a logout. It mentions root, because without polkit a user may not run the command.
pub const LINGER_ADVICE: &str =
    "That outlives a logout only after `loginctl enable-linger USER`, which root may have to run.";

/// Whether systemd runs this host. This is the test that sd_booted(3) makes.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Whether the host is shutting down. systemd stops its units in turn, so our own SIGTERM may be minutes away.
pub fn is_shutting_down() -> bool {
    if !is_running() {
        return false;
    }
    // The bus may stop just as we ask. The second question then waits until systemd has seen that.
    for _ in 0..2 {
        match system_state().as_deref().map(str::trim) {
            None => break,
            // Users reach systemd only through the system bus, which is among the first units to stop.
            Some("" | "unknown") if has_bus_stopped(Path::new("/run")) => return true,
            Some("" | "unknown") => {}
            Some(state) => return state == "stopping",
        }
    }
    // All that a host with no bus shows. The file is also there during a boot, or by root's hand, with other words.
    std::fs::read_to_string("/run/nologin").is_ok_and(|message| message.starts_with("System is going down"))
}

/// Whether the system bus has left its socket behind. Except in a shutdown, using that starts the bus again.
fn has_bus_stopped(run: &Path) -> bool {
    // Since version 236, systemd keeps a dangling link here for each service that runs.
    let units = run.join("systemd/units");
    let runs = |name: &str| units.join(format!("invocation:{name}.service")).is_symlink();
    run.join("dbus/system_bus_socket").exists() && units.is_dir() && !runs("dbus") && !runs("dbus-broker")
}

/// What `systemctl is-system-running` prints. None if it cannot start, or hangs.
fn system_state() -> Option<String> {
    let mut ask = Command::new("systemctl");
    // A job's own PATH and libraries may not suit it.
    ask.arg("is-system-running").env_clear().env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin");
    let mut child = ask.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let deadline = Instant::now() + Duration::from_secs(5);
    let has_ended = Process::open(child.id() as i32).is_none_or(|process| process.ends_by(Some(deadline)));
    if !has_ended {
        let _ = child.kill();
    }
    String::from_utf8(child.wait_with_output().ok()?.stdout).ok().filter(|_| has_ended)
}

/// The name of the service that we are in, if systemd kills all its processes when its main process ends.
pub fn service_that_ends_its_processes() -> Option<String> {
    let cgroups = procfs::read("self", "cgroup")?;
    let (name, is_user_service) = service_in(&cgroups)?;
    let mut show = Command::new("systemctl");
    if is_user_service {
        show.arg("--user");
    }
    show.args(["show", "--property=KillMode,ExitType,RemainAfterExit", "--", name]);
    // If systemctl fails, systemd's defaults are the best guess.
    let settings = show.stdin(Stdio::null()).output().map(|output| output.stdout).unwrap_or_default();
    let sparing = ["KillMode=process", "KillMode=none", "ExitType=cgroup", "RemainAfterExit=yes"];
    let spares_processes = String::from_utf8_lossy(&settings).lines().any(|line| sparing.contains(&line));
    if spares_processes { None } else { Some(name.to_owned()) }
}

/// Finds a service in the text of /proc/PID/cgroup. Returns its name, and whether a user's own systemd runs it.
fn service_in(cgroups: &str) -> Option<(&str, bool)> {
    let mut of_systemd = cgroups.lines().filter(|line| line.starts_with("0::") || line.contains(":name=systemd:"));
    let path = of_systemd.find(|path| path.ends_with(".service"))?;
    Some((procfs::file_name(path), path.contains("/user@")))
}

/// The text of logind.conf and its drop-ins. A later line overrides an earlier one.
pub struct Logind(String);

impl Logind {
    pub fn read() -> Logind {
        // A drop-in replaces any drop-in of the same name in an earlier folder of this list.
        let places = ["/usr/lib/systemd", "/run/systemd", "/etc/systemd"].map(Path::new);
        let drop_ins = places.iter().flat_map(|dir| std::fs::read_dir(dir.join("logind.conf.d"))).flatten().flatten();
        let drop_ins: BTreeMap<_, _> = drop_ins.map(|entry| (entry.file_name(), entry.path())).collect();
        let drop_ins = drop_ins.into_values().filter(|path| path.extension() == Some("conf".as_ref()));
        let main = places.iter().rev().map(|dir| dir.join("logind.conf")).find(|path| path.exists());
        Logind(text::join(main.into_iter().chain(drop_ins).flat_map(std::fs::read_to_string), "\n"))
    }

    fn value(&self, key: &str) -> Option<&str> {
        let pairs = self.0.lines().filter_map(|line| line.split_once('='));
        pairs.rev().find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim())
    }

    fn is_on(&self, key: &str) -> bool {
        // The main file gives this build's default as a comment.
        let value = self.value(key).or_else(|| self.value(&format!("#{key}")));
        value.is_some_and(|value| ["yes", "y", "true", "t", "on", "1"].contains(&&*value.to_lowercase()))
    }

    /// Whether logind kills this user's processes at a logout.
    ///
    /// By default logind spares root. That is ignored here, because root asks on behalf of the other users.
    pub fn kills_processes_of(&self, user: &str) -> bool {
        let lists_user = |users: &str| users.split_whitespace().any(|name| name == user);
        let only = self.value("KillOnlyUsers").filter(|users| !users.is_empty());
        only.map_or(self.is_on("KillUserProcesses"), lists_user)
            && !self.value("KillExcludeUsers").is_some_and(lists_user)
    }

    /// Whether logind removes this user's shared memory at a logout.
    pub fn removes_shared_memory_of(&self, user: &str) -> bool {
        self.is_on("RemoveIPC") && !Path::new("/var/lib/systemd/linger").join(user).exists()
    }
}

#[cfg(test)]
mod tests {
    use super::{has_bus_stopped, service_in};

    #[test]
    fn the_bus_has_stopped_only_if_it_was_there_and_systemd_shows_that_it_has_gone() {
        for (has_socket, service, has_stopped) in [
            (true, Some("cron"), true),
            (true, Some("dbus"), false),
            (true, Some("dbus-broker"), false),
            (true, None, false),
            (false, Some("cron"), false),
        ] {
            let run = tempfile::tempdir().unwrap();
            if has_socket {
                std::fs::create_dir_all(run.path().join("dbus/system_bus_socket")).unwrap();
            }
            if let Some(service) = service {
                let units = run.path().join("systemd/units");
                std::fs::create_dir_all(&units).unwrap();
                std::os::unix::fs::symlink("0123", units.join(format!("invocation:{service}.service"))).unwrap();
            }
            assert_eq!(has_bus_stopped(run.path()), has_stopped, "{has_socket} {service:?}");
        }
    }

    #[test]
    fn only_a_services_own_cgroup_counts() {
        for (cgroups, found) in [
            ("0::/system.slice/cron.service\n", Some(("cron.service", false))),
            ("4:memory:/\n1:name=systemd:/system.slice/a.service\n0::/\n", Some(("a.service", false))),
            ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/b.service\n", Some(("b.service", true))),
            ("0::/user.slice/user-1000.slice/user@1000.service/app.slice/run-r1.scope\n", None),
            ("0::/user.slice/user-1000.slice/session-3.scope\n", None),
            ("0::/\n", None),
        ] {
            assert_eq!(service_in(cgroups), found, "{cgroups}");
        }
    }
}
