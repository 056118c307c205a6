//! The exit statuses, and the errors that carry one.

use std::fmt;

use nix::sys::signal::Signal;

use crate::{sys, text};

pub const OK: u8 = 0;
/// `doctor` found something that stops gpulock from working, or a step of its test failed.
pub const UNHEALTHY: u8 = 1;
/// No GPU in time: `EX_TEMPFAIL` of sysexits.h.
pub const NO_GPU: u8 = 75;
/// gpulock itself failed.
pub const FAILED: u8 = 125;
pub const NOT_EXECUTABLE: u8 = 126;
pub const NOT_FOUND: u8 = 127;
/// The status that a shell reports for a process that SIGTERM ended.
pub const TERMINATED: u8 = 143;

/// An error that says how the process is to end. Any other error exits with [`FAILED`].
#[derive(Debug)]
pub enum Stop {
    /// Print the message, unless it is empty, and exit with this status.
    With(u8, String),
    /// Die of this signal. It was caught only so that we could clean up first.
    Signal(Signal),
    /// Print the message, and die of SIGTERM.
    Cancelled(String),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Stop::With(_, message) | Stop::Cancelled(message) => f.write_str(message),
            Stop::Signal(signal) => write!(f, "ended by {signal}"),
        }
    }
}

impl std::error::Error for Stop {}

/// A command's status, with the signal that it stands for: `137 (SIGKILL)`.
pub fn describe(status: u8) -> String {
    match Signal::try_from(i32::from(status) - 128) {
        Ok(signal) => format!("{status} ({signal})"),
        Err(_) => status.to_string(),
    }
}

pub fn status_of(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Stop::With(status, _)) => *status,
        Some(Stop::Signal(signal)) => 128 + *signal as u8,
        Some(Stop::Cancelled(_)) => TERMINATED,
        None => FAILED,
    }
}

/// Prints the error and returns its exit status. An error that stands for a signal raises that signal.
pub fn report(error: anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Stop::Signal(signal)) => sys::signals::raise(*signal),
        Some(Stop::Cancelled(message)) => {
            text::say(message);
            sys::signals::raise(Signal::SIGTERM);
        }
        Some(Stop::With(_, message)) if message.is_empty() => {}
        _ => text::say(&format!("{error:#}")),
    }
    status_of(&error)
}
