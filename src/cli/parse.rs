//! Turns the command line into a command, the help, or a usage error.

use anyhow::anyhow;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, Subcommand, ValueEnum};

use super::{Cli, Command, GlobalArgs, HoldFormat, RunArgs, help};
use crate::text;

/// The most characters of a refused word that clap repeats. The cause that follows may quote a part of it again.
const LONGEST_WORD: usize = 50;

pub enum Parsed {
    Command(Box<Cli>),
    /// Help or the version was asked for.
    Text(String),
    /// A usage error. For `hold`, it comes with the output format that the calling shell is about to evaluate.
    Refused(anyhow::Error, Option<HoldFormat>),
}

/// The words from `run` on. With this, a launch does not pay for building every other command's options.
///
/// clap's `defer` saves less, and hides the options from the completions, which edit them before they are built.
#[derive(Parser)]
#[command(args_override_self = true)]
struct OnlyRun {
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    global: GlobalArgs,
}

pub fn parse() -> Parsed {
    if std::env::args_os().nth(1).is_some_and(|word| word == "run")
        && let Ok(OnlyRun { run, global }) = OnlyRun::try_parse_from(std::env::args_os().skip(1))
    {
        return Parsed::Command(Box::new(Cli { command: Some(Command::Run(run)), global }));
    }
    match Cli::try_parse() {
        Ok(cli) => Parsed::Command(Box::new(cli)),
        Err(version) if version.kind() == ErrorKind::DisplayVersion => Parsed::Text(version.to_string()),
        Err(plain) if plain.kind() == ErrorKind::DisplayHelp => {
            // Making the groups takes time, so it is done only here, and the words are parsed again.
            let grouped = help::with_groups().try_get_matches().err();
            Parsed::Text(grouped.unwrap_or(plain).to_string())
        }
        Err(error) => {
            let message = with_short_quotes(error).to_string().replace("\n\n", "\n");
            Parsed::Refused(anyhow!("{}", message.strip_prefix("error: ").unwrap_or(&message)), hold_format())
        }
    }
}

/// Shortens the words that an error quotes. clap quotes all of a word that it refuses.
fn with_short_quotes(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        let Some(ContextValue::String(word)) = error.get(kind) else { continue };
        let escaped = text::escape(word);
        if escaped.chars().count() > LONGEST_WORD {
            // The tips repeat the word.
            error.remove(ContextKind::Suggested);
        }
        error.insert(kind, ContextValue::String(text::shorten(&escaped, LONGEST_WORD)));
    }
    error
}

/// The `--format` of a `hold` that was refused. It is read by hand, because clap stops at the first bad word.
fn hold_format() -> Option<HoldFormat> {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    if words.iter().find(|word| Command::has_subcommand(word))? != "hold" {
        return None;
    }
    let pieces: Vec<_> = words.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let option = pieces.windows(2).rfind(|pair| pair[0] == "--format");
    let named = option.and_then(|pair| HoldFormat::from_str(pair[1], true).ok());
    Some(named.unwrap_or(HoldFormat::Sh))
}
