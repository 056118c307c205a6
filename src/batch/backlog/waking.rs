//! Starts the supervisor of a parked job. That is a new `gpulock submit` with the job's own variables, as for `rerun`.
//!
//! Its standard output is the job's lifeline, so that the job never looks lost. Its standard input is a socket,
//! which brings an order, and which it closes once the job has its place.

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd;
use serde::{Deserialize, Serialize};

use crate::batch::{NAME, again};
use crate::ledger::SupervisorInbox;
use crate::record::Record;
use crate::sys::channel::Channel;
use crate::sys::signals::InheritedSignals;
use crate::sys::{fork, start};

#[derive(Serialize, Deserialize)]
pub struct WakingOrder {
    pub arrival: Duration,
    pub signals: InheritedSignals,
}

/// The woken process's side.
pub struct Waking {
    pub order: WakingOrder,
    pub to_backlog: Channel,
}

impl Waking {
    pub fn receive() -> Result<Waking> {
        let to_backlog = Channel::from(UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?));
        let order = to_backlog.receive().context("only gpulock itself can use --wake")?;
        Ok(Waking { order, to_backlog })
    }
}

/// Returns our end of the socket. After an error the job has not been started, and never will be by this call.
pub(super) fn wake(record: &Record, lifeline: &SupervisorInbox, order: &WakingOrder) -> Result<Channel> {
    let command = [vec!["gpulock".into()], again::submit_args(record, "--wake", &[])].concat();
    let variables = record.environment()?.into_iter().map(|(name, value)| (name.0, value.0));

    // With any other name, even for a moment, it would count as a part of the job that has submitted this one.
    let program = record.folder.path_of_program_as(NAME);
    let (ours, theirs) = Channel::pair()?;
    fork::detach(NAME, fork::KeptFds::of([theirs.as_fd(), lifeline.as_fd()]), || {
        if unistd::dup2_stdin(&theirs).and_then(|()| unistd::dup2_stdout(lifeline)).is_ok() {
            start::exec_with(program.as_os_str(), &command, variables);
        }
    })?;
    ours.send(order);
    Ok(ours)
}
