//! The list of commands in `--help`. clap can put options in groups, but not commands.

use clap::{Command, CommandFactory};

use super::Cli;

/// Each group's first command, and its heading. The commands come in the order of `cli::Command`.
const GROUPS: [(&str, &str); 6] = [
    ("run", "Start here"),
    ("submit", "Jobs in the background"),
    ("cancel", "Any job"),
    ("hold", "A GPU for a shell or a notebook"),
    ("book", "GPUs for a set time"),
    ("doctor", "The host"),
];

/// The command line, with a help that lists the commands in groups.
pub fn with_groups() -> Command {
    let mut cli = Cli::command();
    // `build` adds the `help` command.
    cli.build();
    let width = cli.get_subcommands().map(|command| command.get_name().len()).max().unwrap_or(0);
    let mut list = String::new();
    for command in cli.get_subcommands() {
        let name = command.get_name();
        if let Some((_, heading)) = GROUPS.iter().find(|(first, _)| *first == name) {
            list += &format!("\n{heading}:\n");
        }
        list += &format!("  {name:width$}  {}\n", command.get_about().unwrap_or_default());
    }
    Cli::command()
        .help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n{list}\nOptions:\n{{options}}{{after-help}}"))
}
