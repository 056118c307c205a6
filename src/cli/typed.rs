//! The options of a job as they were typed, for its record.

use std::ffi::OsString;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

use super::RunArgs;

/// Each option that shapes the job, as `--name` or `--name=value`. It adds no option of its own.
///
/// `--after` and `--after-any` are left out, because their ids must first be made whole.
///
/// It must be the first field of its arguments, because clap removes each value that it has put in a field.
pub struct TypedOptions(pub Vec<OsString>);

impl FromArgMatches for TypedOptions {
    fn from_arg_matches(matches: &ArgMatches) -> Result<TypedOptions, clap::Error> {
        let known = RunArgs::augment_args(Command::new(""))
            .arg(clap::arg!(--retries <N>))
            .arg(clap::arg!(on_end: --"on-end" <LINE>));
        let typed: Vec<_> =
            matches.ids().filter(|id| matches.value_source(id.as_str()) == Some(ValueSource::CommandLine)).collect();
        let mut options = Vec::new();
        for arg in known.get_arguments().filter(|arg| typed.contains(&arg.get_id())) {
            let Some(name) = arg.get_long() else { continue };
            let mut option = OsString::from(format!("--{name}"));
            let value = matches.get_raw(arg.get_id().as_str()).and_then(Iterator::last);
            if let Some(value) = value.filter(|_| arg.get_action().takes_values()) {
                option.push("=");
                option.push(value);
            }
            options.push(option);
        }
        Ok(TypedOptions(options))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = TypedOptions::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for TypedOptions {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
