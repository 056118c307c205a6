//! `gpulock status --watch` on a terminal.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::sys::signal::Signal;
use nix::sys::termios::{self, LocalFlags, SetArg, Termios};

use crate::config::Config;
use crate::exit::{self, Stop};
use crate::report::{Screen, Snapshot, table};
use crate::sys::signals::{self, CANCELLING, SignalCatcher};
use crate::{sys, text};

pub const PERIOD: Duration = Duration::from_secs(1);

pub fn watch(config: &Config, mine_only: bool) -> Result<()> {
    let narrow = |snapshot: Snapshot| if mine_only { snapshot.mine_only(config) } else { snapshot };
    let mut driver = config.driver();
    driver.be_quiet();
    let signals =
        SignalCatcher::new(&[&CANCELLING[..], &[Signal::SIGQUIT, Signal::SIGTSTP, Signal::SIGWINCH]].concat())?;
    let mut terminal = Terminal { signals, keyboard: None };
    terminal.enter();
    loop {
        let asked = Instant::now();
        let snapshot = Snapshot::take(config, &mut driver, &mut || {
            terminal.handle_input()?;
            // The driver is slow. Say so, or the last frame would look current.
            if asked.elapsed() >= PERIOD {
                draw(&narrow(Snapshot::while_the_driver_hangs(config)?))?;
            }
            Ok(())
        })?;
        let snapshot = narrow(snapshot);
        let next = Instant::now() + PERIOD;
        loop {
            draw(&snapshot)?;
            if !terminal.wait(next) {
                break;
            }
            terminal.handle_input()?;
        }
    }
}

/// Overwrites the last frame in one write. Clearing the screen first would flicker.
fn draw(snapshot: &Snapshot) -> Result<()> {
    let frame = table::render(snapshot, Screen::of_stdout());
    let rows = terminal_size::terminal_size().map_or(24, |(_, height)| usize::from(height.0));
    let mut lines: Vec<_> = frame.lines().map(str::to_owned).collect();
    if lines.len() > rows {
        let hidden = lines.split_off(rows.saturating_sub(1)).len();
        lines.push(format!("… {hidden} more lines"));
    }
    // Erase before each line is written. Erasing after a full line would remove its last character.
    let below = if lines.len() < rows { "\n\x1b[J" } else { "" };
    text::print(&format!("\x1b[H\x1b[K{}{below}", lines.join("\n\x1b[K")))?;
    Ok(())
}

/// The terminal, switched to its alternate screen. Dropping this switches it back.
struct Terminal {
    signals: SignalCatcher,
    /// The settings to restore, if keys are being read.
    keyboard: Option<Termios>,
}

impl Terminal {
    fn enter(&mut self) {
        // In the background, using the keyboard would stop this process while it still blocks the signals.
        let is_in_foreground = nix::unistd::tcgetpgrp(io::stdin()) == Ok(nix::unistd::getpgrp());
        self.keyboard = if is_in_foreground { termios::tcgetattr(io::stdin()).ok() } else { None };
        if let Some(mut quiet) = self.keyboard.clone() {
            quiet.local_flags.remove(LocalFlags::ECHO | LocalFlags::ICANON);
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &quiet);
        }
        let _ = text::print("\x1b[?1049h\x1b[?25l");
    }

    fn leave(&mut self) {
        let _ = text::print("\x1b[?25h\x1b[?1049l");
        if let Some(before) = self.keyboard.take() {
            let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &before);
        }
    }

    /// Returns whether a key or a signal came before the deadline.
    fn wait(&self, deadline: Instant) -> bool {
        let stdin = io::stdin();
        let mut fds = vec![self.signals.as_fd()];
        if self.keyboard.is_some() {
            fds.push(stdin.as_fd());
        }
        sys::fd::wait(&fds, Some(deadline))
    }

    /// Acts on keys and signals. An error ends the watch.
    fn handle_input(&mut self) -> Result<()> {
        match self.signals.caught() {
            Some(Signal::SIGTSTP) => {
                self.leave();
                signals::raise(Signal::SIGTSTP);
                self.enter();
            }
            None | Some(Signal::SIGWINCH) => {}
            Some(signal) => bail!(Stop::Signal(signal)),
        }
        let mut keys = [0; 64];
        if self.keyboard.is_some() && sys::fd::is_ready(io::stdin()) {
            let closed = !nix::unistd::read(io::stdin(), &mut keys).is_ok_and(|count| count > 0);
            if closed || keys.iter().any(|key| key.eq_ignore_ascii_case(&b'q')) {
                bail!(Stop::With(exit::OK, String::new()));
            }
        }
        Ok(())
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.leave();
    }
}
