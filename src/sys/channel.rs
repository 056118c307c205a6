//! A socket between two of our own processes, which carries lines of JSON.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fd;

/// One end of the socket. Its descriptor wakes poll when a message comes, or the other end goes.
pub struct Channel(UnixStream);

impl Channel {
    pub fn pair() -> Result<(Channel, Channel)> {
        let (one, other) = UnixStream::pair().context("cannot make a socket; check `ulimit -n`")?;
        Ok((Channel(one), Channel(other)))
    }

    pub fn send(&self, message: &impl Serialize) {
        if let Ok(text) = serde_json::to_string(message) {
            // If this fails, the next `receive` returns None.
            let _ = (&self.0).write_all((text + "\n").as_bytes());
        }
    }

    /// Waits for the next message. None once the other end has gone.
    ///
    /// The two ends must take turns to send, because a second message that has come already is lost.
    pub fn receive<T: DeserializeOwned>(&self) -> Option<T> {
        let mut text = String::new();
        BufReader::new(&self.0).read_line(&mut text).ok()?;
        serde_json::from_str(&text).ok()
    }

    /// Like `receive`, but it also returns None if the deadline comes first.
    pub fn receive_by<T: DeserializeOwned>(&self, deadline: Instant) -> Option<T> {
        if fd::wait(&[self.as_fd()], Some(deadline)) { self.receive() } else { None }
    }

    /// Makes this end count as gone, though its descriptor stays open.
    pub fn close(&self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }

    /// All the messages that have come. It does not wait. None once the other end has gone and no message is left.
    pub fn receive_ready<T: DeserializeOwned>(&self) -> Option<Vec<T>> {
        if !fd::is_ready(self) {
            return Some(Vec::new());
        }
        let mut bytes = vec![0; 1 << 15];
        let length = (&self.0).read(&mut bytes).ok().filter(|length| *length > 0)?;
        Some(serde_json::Deserializer::from_slice(&bytes[..length]).into_iter().map_while(Result::ok).collect())
    }
}

impl From<UnixStream> for Channel {
    fn from(socket: UnixStream) -> Channel {
        Channel(socket)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
