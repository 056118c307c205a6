//! Text on its way to a terminal or a pipe. Text from users is escaped, so it cannot control a terminal.

use std::fmt::Debug;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The most bytes in a `--note`.
pub const LONGEST_NOTE: usize = 500;
/// The most characters of a bad value that an error repeats.
const LONGEST_QUOTE: usize = 100;

/// Replaces control and invisible characters, line breaks included, with escapes such as `\n`.
pub fn escape(text: &str) -> String {
    const HARMLESS: [char; 3] = ['"', '\'', '\\'];
    let mut out = String::with_capacity(text.len());
    for piece in text.split_inclusive(HARMLESS) {
        let body = piece.strip_suffix(HARMLESS).unwrap_or(piece);
        out.extend(body.escape_debug());
        out.push_str(&piece[body.len()..]);
    }
    out
}

/// Cuts text down to a number of terminal columns.
pub fn fit(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    if columns == 0 {
        // There is no room for the ellipsis either.
        return String::new();
    }
    let mut kept = String::new();
    // The ellipsis takes one column.
    let mut used = 1;
    for c in text.chars() {
        // A variation selector has no width of its own, but widens the character before it.
        used += if c == '\u{fe0f}' { 1 } else { c.width().unwrap_or(0) };
        if used > columns {
            break;
        }
        kept.push(c);
    }
    kept + "…"
}

/// Cuts a user's or a command's name to what one line of a message has room for.
pub fn fit_name(name: &str) -> String {
    fit(name, 20)
}

/// A value that someone gave, in quotes, for an error. A long one is shortened.
pub fn quote(value: impl Debug) -> String {
    shorten(&format!("{value:?}"), LONGEST_QUOTE)
}

/// A path that someone gave, for an error. A long one is shortened.
pub fn show_path(path: &Path) -> String {
    shorten(&escape(&path.to_string_lossy()), LONGEST_QUOTE)
}

/// Leaves out the middle of text that has more than this many characters.
pub fn shorten(text: &str, most: usize) -> String {
    let length = text.chars().count();
    if length <= most {
        return text.to_owned();
    }
    let start: String = text.chars().take(most / 2).collect();
    let end: String = text.chars().skip(length + 1 - most / 2).collect();
    format!("{start}…{end}")
}

/// A number with its noun: `1 GPU`, `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn join<T: ToString>(items: impl IntoIterator<Item = T>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Joins an error's lines, which are its cause and its remedy, into one line.
pub fn one_line(error: &anyhow::Error) -> String {
    error.to_string().replace('\n', ". ")
}

/// One line of JSON, in pure ASCII. serde_json alone would leave C1 controls and direction marks unescaped.
pub fn json(value: &impl Serialize) -> Result<String> {
    let mut out = String::new();
    for c in serde_json::to_string(value)?.chars() {
        if c < '\x7f' {
            out.push(c);
        } else {
            out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    Ok(out + "\n")
}

/// Whether a stream is a terminal that understands escape sequences.
pub fn can_redraw(stream: impl io::IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// Prints a message on stderr. It uses one write, so that the messages of concurrent jobs do not mix.
pub fn say(message: &str) {
    let lines = join(message.trim_end().split('\n').map(escape), "\n  ");
    let _ = io::stderr().write_all(format!("gpulock: {lines}\n").as_bytes());
}

/// Writes to stdout. Returns false if the reader has gone, which is no error.
pub fn print(text: &str) -> Result<bool> {
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        result => result.map(|()| true).context("cannot write to standard output"),
    }
}

/// Fails if stdout refuses even an empty write, as /dev/full does. A closed stdout is no error, as for `print`.
pub fn check_can_print() -> Result<()> {
    match nix::unistd::write(io::stdout(), &[]) {
        Err(errno @ nix::errno::Errno::ENOSPC) => {
            Err(io::Error::from(errno)).context("cannot write to standard output")
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn ordinary_text_is_left_alone() {
        let text = "it's \"fold 3\" C:\\ 実験 e\u{301}";
        assert_eq!(escape(text), text);
    }

    #[test]
    fn escapes_are_spelled_out() {
        assert_eq!(escape("\x1b[2J\n\u{9b}\u{202e}"), r"\u{1b}[2J\n\u{9b}\u{202e}");
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn any_text_fits_and_survives_json(chars in any::<Vec<char>>(), columns in 0..40usize) {
            let text = String::from_iter(chars);
            let shown = fit(&escape(&text), columns);
            prop_assert!(shown.width() <= columns && !shown.contains(char::is_control));
            let encoded = json(&text).unwrap();
            prop_assert!(encoded.is_ascii());
            prop_assert_eq!(serde_json::from_str::<String>(&encoded).unwrap(), text);
        }
    }
}
