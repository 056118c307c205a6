//! Lines for a shell to evaluate. Each ends in a semicolon, as csh's backquotes join lines into one.

use clap::ValueEnum;

use crate::ledger::Variables;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Shell {
    Sh,
    Csh,
    Fish,
}

impl Shell {
    pub fn assign(self, variables: &Variables) -> String {
        let line =
            |(name, value): (&String, &Option<String>)| match (self, value.as_deref().map(|value| self.quote(value))) {
                (Shell::Sh, Some(value)) => format!("export {name}={value};\n"),
                (Shell::Sh, None) => format!("unset {name};\n"),
                (Shell::Csh, Some(value)) => format!("setenv {name} {value};\n"),
                (Shell::Csh, None) => format!("unsetenv {name};\n"),
                (Shell::Fish, Some(value)) => format!("set -gx {name} {value};\n"),
                // Erasing what is not set would count as a failure.
                (Shell::Fish, None) => format!("set -e -g {name}; or true;\n"),
            };
        variables.iter().map(line).collect()
    }

    /// A last line that gives the evaluation this status, without ending the shell.
    pub fn fail(status: u8) -> String {
        format!("/bin/sh -c 'exit {status}';\n")
    }

    pub fn quote(self, value: &str) -> String {
        let inside = match self {
            Shell::Sh => value.replace('\'', r"'\''"),
            // No line break survives csh's backquotes.
            Shell::Csh => value.replace('\'', r"'\''").replace('!', r"\!").replace('\n', " "),
            Shell::Fish => value.replace('\\', r"\\").replace('\'', r"\'"),
        };
        format!("'{inside}'")
    }
}
