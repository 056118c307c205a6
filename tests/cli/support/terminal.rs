//! A pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::pty::{self, PtyMaster};
use nix::sys::termios::{self, LocalFlags};

use super::{Call, Host, poll};

pub struct Terminal {
    master: PtyMaster,
    slave: File,
    shown: Vec<u8>,
}

impl Terminal {
    /// Not through openpty, whose descriptors would leak into other tests' processes.
    pub fn new() -> Terminal {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let master = pty::posix_openpt(flags).unwrap();
        pty::grantpt(&master).and_then(|()| pty::unlockpt(&master)).unwrap();
        let name = pty::ptsname_r(&master).unwrap();
        let slave = File::options().read(true).write(true).custom_flags(OFlag::O_NOCTTY.bits()).open(name).unwrap();
        Terminal { master, slave, shown: Vec::new() }
    }

    /// A command in the foreground of this terminal.
    pub fn call(&self, host: &Host, line: &str) -> Call {
        let mut call = host.call("setsid --ctty").words(line).env("TERM", "xterm");
        let slave = || self.slave.try_clone().unwrap();
        call.command.stdin(slave()).stdout(slave()).stderr(slave());
        call
    }

    /// Waits for a phrase. Returns all up to its end that was not returned before.
    #[track_caller]
    pub fn shows(&mut self, phrase: &str) -> String {
        let found = poll(|| {
            // This ends in WouldBlock, and keeps what it has read.
            let _ = self.master.read_to_end(&mut self.shown);
            self.shown.windows(phrase.len()).position(|window| window == phrase.as_bytes())
        });
        let Some(at) = found else { panic!("{phrase:?} is not in {:?}", String::from_utf8_lossy(&self.shown)) };
        String::from_utf8(self.shown.drain(..at + phrase.len()).collect()).unwrap()
    }

    /// As a login does.
    pub fn give_to(&self, uid: u32) {
        std::os::unix::fs::fchown(&self.slave, Some(uid), None).unwrap();
    }

    pub fn press(&mut self, keys: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
    }

    pub fn modes(&self) -> LocalFlags {
        termios::tcgetattr(&self.slave).unwrap().local_flags
    }
}
