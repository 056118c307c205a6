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
    /// Lines that set each variable, or unset it if its value is None.
    pub fn assign(self, variables: &Variables) -> String {
        variables.iter().map(|(name, value)| self.assign_one(name, value.as_deref())).collect()
    }

    fn assign_one(self, name: &str, value: Option<&str>) -> String {
        match (self, value.map(|value| self.quote(value))) {
            (Shell::Sh, Some(value)) => format!("export {name}={value};\n"),
            (Shell::Sh, None) => format!("unset {name};\n"),
            (Shell::Csh, Some(value)) => format!("setenv {name} {value};\n"),
            (Shell::Csh, None) => format!("unsetenv {name};\n"),
            (Shell::Fish, Some(value)) => format!("set -gx {name} {value};\n"),
            // In fish, erasing a variable that is not set counts as a failure.
            (Shell::Fish, None) => format!("set -e -g {name}; or true;\n"),
        }
    }

    /// A last line that makes `eval` return this status, without ending the shell.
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
