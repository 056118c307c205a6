//! One file for each subcommand.

mod book;
mod cancel;
mod completions;
mod doctor;
mod drain;
mod extend;
mod guard;
mod history;
mod hold;
mod jobs;
mod logs;
mod release;
mod rerun;
mod run;
mod setup;
mod shared;
mod status;
mod submit;
mod wait;

use anyhow::Result;

use crate::cli::{Command, Parsed, StatusArgs};
use crate::config::Config;
use crate::{exit, text};

/// Runs the subcommand, and returns the exit status.
pub fn dispatch(parsed: Parsed) -> Result<u8> {
    let cli = match parsed {
        Parsed::Command(cli) => *cli,
        Parsed::Text(help) => {
            text::print(&help)?;
            return Ok(exit::OK);
        }
        Parsed::Refused(error, Some(format)) => return Err(hold::print_failure(format, error)),
        Parsed::Refused(error, None) => return Err(error),
    };
    let flags = cli.flags();
    match cli.command.unwrap_or(Command::Status(StatusArgs::default())) {
        Command::Run(args) => return run::run(flags, &args),
        Command::Doctor { test } => return doctor::doctor(flags, test),
        Command::Wait(args) => return wait::wait(&Config::load(flags)?, &args),
        Command::Rerun(args) => return rerun::rerun(&Config::load(flags)?, &args),
        Command::Resume { all_users } => return rerun::resume(flags, all_users),
        Command::Jobs(args) => jobs::jobs(&Config::load(flags)?, &args)?,
        Command::Logs(args) => logs::logs(&Config::load(flags)?, &args)?,
        Command::Submit(args) => submit::submit(flags, &args)?,
        Command::Cancel(args) => cancel::cancel(&Config::load(flags)?, &args)?,
        Command::Extend(args) => extend::extend(&Config::load(flags)?, &args)?,
        Command::Hold(args) => hold::hold(flags, &args).map_err(|error| hold::print_failure(args.format, error))?,
        Command::Release(args) => release::release(&Config::load(flags)?, &args)?,
        Command::Book(args) => book::book(&Config::load(flags)?, &args)?,
        Command::Drain(args) => drain::drain(&Config::load(flags)?, &args)?,
        Command::Status(args) => status::status(&Config::load(flags)?, &args)?,
        Command::History(args) => history::history(&Config::load(flags)?, &args)?,
        Command::Setup(args) => setup::setup(&Config::load_for_host(flags)?, &args)?,
        Command::Guard { kill_after } => guard::guard(&Config::load_for_host(flags)?, kill_after)?,
        Command::Completions { shell, submitted, bookings, .. } => {
            completions::completions(flags, shell, submitted, bookings)?
        }
    }
    Ok(exit::OK)
}
