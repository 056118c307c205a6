//! `gpulock completions`: the script that clap generates, and a part of our own. That part completes the command
//! after `run` or `submit`, with that command's own completions.

use anyhow::Result;
use clap::{Arg, Command, CommandFactory, ValueHint};
use clap_complete::Shell;

use super::shared::live_jobs::{self, LiveState};
use crate::booking::{Booking, Calendar};
use crate::cli::{Cli, CompletionShell};
use crate::config::{Config, Flags};
use crate::ledger::{Id, Ledger};
use crate::record::{Bytes, Record, Records};
use crate::{sys, text};

/// Prints a shell's script. With no shell, as for `--jobs`, it prints the user's jobs.
pub fn completions(flags: Flags, shell: Option<CompletionShell>, submitted: bool, bookings: bool) -> Result<()> {
    let output = match shell {
        Some(shell) => script(shell),
        None if submitted => submitted_jobs(&Config::load(flags)?)?,
        None if bookings => Config::load(flags).and_then(|config| Ok(jobs(&config)? + &own_bookings(&config)?))?,
        None => jobs(&Config::load(flags)?)?,
    };
    text::print(&output)?;
    Ok(())
}

fn script(shell: CompletionShell) -> String {
    let mut cli = without_file_names(Cli::command().mut_subcommand("submit", without_hidden_options));
    cli.build();
    let takes_value = takes_value_regex(&cli);
    let ours = |template: &str| template.replace("@TAKES_VALUE@", &takes_value);
    match shell {
        CompletionShell::Bash => generate(Shell::Bash, cli) + &ours(include_str!("completions/wrapped.bash")),
        CompletionShell::Zsh => {
            let script: String = generate(Shell::Zsh, cli).split_inclusive('\n').map(adjust_zsh_line).collect();
            script.replace("\n_gpulock() {\n", &ours(include_str!("completions/wrapped.zsh")))
        }
        CompletionShell::Fish => {
            let script: String = generate(Shell::Fish, cli).split_inclusive('\n').map(adjust_fish_line).collect();
            script + &ours(include_str!("completions/wrapped.fish"))
        }
    }
}

fn adjust_zsh_line(line: &str) -> String {
    // Give each positional argument an action. Without one, zsh shows its help and completes no option beside it.
    let line = if line.starts_with("'-") { line.to_owned() } else { line.replace(":' \\\n", ":()' \\\n") };
    // clap takes the word after --touch for its value, but the value can only follow an `=`.
    line.replace("'--touch=[", "'--touch=-[")
}

fn adjust_fish_line(line: &str) -> String {
    // Offer gpulock's own options only before the command begins.
    let before_command = |name| format!("_subcommand {name}; and not __fish_gpulock_command >/dev/null\"");
    let line = line
        .replace("_subcommand run\"", &before_command("run"))
        .replace("_subcommand submit\"", &before_command("submit"));
    // As for zsh: the word after --touch is not its value.
    if line.contains(" -l touch ") { line.replace(" -r ", " ") } else { line }
}

/// A line for each of the user's jobs that has not ended. It does not ask the driver.
fn jobs(config: &Config) -> Result<String> {
    let unfinished = Records::open(config)?.unfinished()?.records;
    let all = live_jobs::list(&Ledger::open(config.lock_folder())?, &unfinished)?;
    let mut lines = String::new();
    for job in all.into_iter().filter(|job| job.key.owner == sys::uid()) {
        let state = if job.state == LiveState::Waiting { "waiting" } else { "running" };
        lines += &match (job.label, &job.record) {
            (Some(label), _) => {
                job_line(job.key.id, state, &format!("{} {}", label.command, label.note.unwrap_or_default()))
            }
            (None, Some(record)) => recorded_job_line(record),
            (None, None) => job_line(job.key.id, state, ""),
        };
    }
    Ok(lines)
}

/// A line for each of the user's bookings. Root's include the drains.
fn own_bookings(config: &Config) -> Result<String> {
    let own = Calendar::read(config)?.bookings.into_iter().filter(|booking| booking.owner == sys::uid());
    let line = |it: Booking| job_line(it.id, it.kind(), it.note.as_deref().unwrap_or_default());
    Ok(own.map(line).collect())
}

/// A line for each of the user's submitted jobs, newest first.
fn submitted_jobs(config: &Config) -> Result<String> {
    Ok(Records::open(config)?.all()?.records.iter().rev().map(recorded_job_line).collect())
}

fn recorded_job_line(record: &Record) -> String {
    let command = text::join(record.spec.command.iter().map(Bytes::to_text), " ");
    job_line(record.spec.id, &record.progress.state.to_string(), &command)
}

/// A job's id, a tab, and a description.
fn job_line(id: Id, state: &str, what: &str) -> String {
    format!("{id}\t{state} {}\n", text::fit(&text::escape(what.trim()), 40))
}

fn generate(shell: Shell, mut cli: Command) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "gpulock", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// clap would offer the hidden options of `submit` too, and cannot remove an option.
fn without_hidden_options(submit: Command) -> Command {
    let shown = submit.get_arguments().filter(|arg| !arg.is_hide_set()).cloned();
    Command::new("submit")
        .about(submit.get_about().cloned().unwrap_or_default())
        .display_order(submit.get_display_order())
        .args(shown)
}

/// Stops clap from offering file names for every value, as in `--gpus README.md`.
fn without_file_names(command: Command) -> Command {
    let has_no_hint = |arg: &Arg| arg.get_action().takes_values() && arg.get_value_hint() == ValueHint::Unknown;
    command
        .mut_args(|arg| if has_no_hint(&arg) { arg.value_hint(ValueHint::Other) } else { arg })
        .mut_subcommands(without_file_names)
}

/// A regular expression for the options of `run` and `submit` whose value is the next word: `--gpus`, `-g`, `-qg`.
fn takes_value_regex(cli: &Command) -> String {
    let (valued, flags): (Vec<_>, Vec<_>) = cli
        .find_subcommand("submit")
        .into_iter()
        .flat_map(Command::get_arguments)
        .partition(|arg| arg.get_action().takes_values() && !arg.is_require_equals_set());
    let letters = |args: &[&Arg]| args.iter().filter_map(|arg| arg.get_short()).collect::<String>();
    let names = text::join(valued.iter().filter_map(|arg| arg.get_long()), "|");
    format!("^(-[{}]*[{}]|--({names}))$", letters(&flags), letters(&valued))
}
