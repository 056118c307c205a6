//! `gpulock completions`: clap's script for our own words, and a part of ours that hands the command of
//! `run` or `submit` over to that command's completions.

use anyhow::Result;
use clap::{Arg, Command, CommandFactory, ValueHint};
use clap_complete::Shell;

use super::shared::live_jobs;
use crate::cli::{Cli, CompletionShell};
use crate::config::Config;
use crate::ledger::Ledger;
use crate::{sys, text};

pub fn script(shell: CompletionShell) -> String {
    let mut cli = without_file_names(Cli::command());
    cli.build();
    let takes_value = takes_value(&cli);
    let ours = |template: &str| template.replace("@TAKES_VALUE@", &takes_value);
    // clap's scripts take the word after --touch for its value, which can only follow an `=`.
    match shell {
        CompletionShell::Bash => generate(Shell::Bash, cli) + &ours(include_str!("completions/wrapped.bash")),
        CompletionShell::Zsh => {
            // An argument with no action shows its help, and that stops an option beside it from being completed.
            let adjust = |line: &str| {
                if line.starts_with("'-") { line.to_owned() } else { line.replace(":' \\\n", ":()' \\\n") }
            };
            let script: String = generate(Shell::Zsh, cli).split_inclusive('\n').map(adjust).collect();
            script
                .replace("'--touch=[", "'--touch=-[")
                .replace("\n_gpulock() {\n", &ours(include_str!("completions/wrapped.zsh")))
        }
        CompletionShell::Fish => {
            let adjust = |line: &str| {
                let own_words = |name| format!("_subcommand {name}; and not __fish_gpulock_command >/dev/null\"");
                let line = line
                    .replace("_subcommand run\"", &own_words("run"))
                    .replace("_subcommand submit\"", &own_words("submit"));
                if line.contains(" -l touch ") { line.replace(" -r ", " ") } else { line }
            };
            let script: String = generate(Shell::Fish, cli).split_inclusive('\n').map(adjust).collect();
            script + &ours(include_str!("completions/wrapped.fish"))
        }
    }
}

/// A line for each of the user's jobs: its id, a tab, and what it is. It does not ask the driver.
pub fn jobs(config: &Config) -> Result<String> {
    let mine =
        live_jobs::list(&Ledger::open(config.lock_folder())?)?.into_iter().filter(|job| job.key.owner == sys::uid());
    let line = |job: live_jobs::LiveJob| {
        let state = if job.state == live_jobs::LiveState::Waiting { "waiting" } else { "running" };
        let what = job.label.map(|label| format!("{} {}", label.command, label.note.unwrap_or_default()));
        format!("{}\t{state} {}\n", job.key.id, text::fit(&text::escape(what.unwrap_or_default().trim()), 40))
    };
    Ok(mine.map(line).collect())
}

fn generate(shell: Shell, mut cli: Command) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut cli, "gpulock", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

/// Left alone, clap offers file names for every value, as in `--gpus README.md`.
fn without_file_names(command: Command) -> Command {
    let has_no_hint = |arg: &Arg| arg.get_action().takes_values() && arg.get_value_hint() == ValueHint::Unknown;
    command
        .mut_args(|arg| if has_no_hint(&arg) { arg.value_hint(ValueHint::Other) } else { arg })
        .mut_subcommands(without_file_names)
}

/// A regular expression for the options of `run` and `submit` whose value is the next word: `--gpus`, `-g`, `-qg`.
fn takes_value(cli: &Command) -> String {
    let (valued, flags): (Vec<_>, Vec<_>) = cli
        .find_subcommand("submit")
        .into_iter()
        .flat_map(Command::get_arguments)
        .partition(|arg| arg.get_action().takes_values() && !arg.is_require_equals_set());
    let letters = |args: &[&Arg]| args.iter().filter_map(|arg| arg.get_short()).collect::<String>();
    let names = text::join(valued.iter().filter_map(|arg| arg.get_long()), "|");
    format!("^(-[{}]*[{}]|--({names}))$", letters(&flags), letters(&valued))
}
