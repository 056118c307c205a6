//! Holds the man page's hand-written parts to what the binary does. src/cli/manual.rs generates the rest.

use std::collections::BTreeSet;
use std::process::Command;

use crate::{gpulock, read, shipped};

const PAGE: &str = "man/gpulock.1";

/// The page's source without its escapes.
fn page() -> String {
    let fonts = [r"\fB", r"\fI", r"\fR", r"\&"];
    fonts.iter().fold(read(PAGE).replace(r"\-", "-"), |page, font| page.replace(font, ""))
}

/// From a heading to the next of any level.
fn section(heading: &str) -> String {
    let page = page();
    let is_heading = |line: &str| line.starts_with(".SH ") || line.starts_with(".SS ");
    let mut lines = page.lines().skip_while(|line| !(is_heading(line) && &line[4..] == heading));
    assert!(lines.next().is_some(), "{PAGE} has no section {heading}");
    lines.take_while(|line| !is_heading(line)).map(|line| format!("{line}\n")).collect()
}

/// The terms that a section defines, each with its text.
fn entries(heading: &str) -> Vec<(String, String)> {
    let section = section(heading);
    let entries = section.split(".TP\n").skip(1).map(|entry| entry.split_once('\n').unwrap());
    entries.map(|(term, text)| (term.trim_start_matches(".B ").to_owned(), text.replace('\n', " "))).collect()
}

fn terms(heading: &str) -> BTreeSet<String> {
    entries(heading).into_iter().map(|(term, _)| term).collect()
}

fn commands() -> Vec<String> {
    let help = gpulock(&["--help"]);
    let lines = help.lines().take_while(|line| *line != "Options:").filter(|line| line.starts_with("  "));
    lines.map(|line| line.split_whitespace().next().unwrap().to_owned()).collect()
}

#[test]
fn the_help_lists_the_commands_in_groups_with_run_and_status_first() {
    assert_eq!(commands()[..2], ["run", "status"]);
    for words in ["--help", "-h", "help"] {
        let help = gpulock(&[words]);
        let groups: Vec<_> = help.split("\n\n").skip(2).take_while(|group| !group.starts_with("Options:")).collect();
        assert_eq!(groups.len(), 6, "{help}");
        assert!(groups.iter().flat_map(|group| group.lines()).all(|line| line.len() <= 80), "{help}");
    }
}

#[test]
fn it_has_the_commands_that_the_binary_has() {
    let page = page();
    let sections: Vec<_> = page.lines().filter_map(|line| line.strip_prefix(".SS gpulock ")).collect();
    assert_eq!(sections, commands());
    let synopses: Vec<_> = page.lines().filter_map(|line| line.strip_prefix(".SY \"gpulock ")).collect();
    assert_eq!(synopses.iter().map(|line| line.trim_end_matches('"')).collect::<Vec<_>>(), commands());
}

#[test]
fn it_has_every_option_and_none_that_is_gone() {
    let help: String = commands().iter().map(|command| gpulock(&["help", command])).collect();
    let long_options = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_alphanumeric() && c != '-');
        words.filter(|word| word.starts_with("--") && word.len() > 2).map(str::to_owned).collect()
    };
    assert_eq!(long_options(&page()), long_options(&(help + &gpulock(&["--help"]))));
}

#[test]
fn it_has_the_variables_that_a_command_is_given() {
    let locks = tempfile::tempdir().unwrap();
    let dir = locks.path().to_str().unwrap();
    let settings = locks.path().join("settings.toml");
    // No history, which the keeper would still be writing as the folder is deleted.
    std::fs::write(&settings, "history_dir = '/dev/null'").unwrap();
    let mut run = Command::new(env!("CARGO_BIN_EXE_gpulock"));
    // A nested share is given every one of them.
    run.args(["run", "--simulate", "1", "--dir", dir, env!("CARGO_BIN_EXE_gpulock"), "run", "--share", "0.5", "env"]);
    let output = run.env_clear().env("GPULOCK_CONFIG", settings).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let given = String::from_utf8(output.stdout).unwrap();
    let given: BTreeSet<_> = given.lines().map(|line| line.split_once('=').unwrap().0.to_owned()).collect();
    assert!(given.is_superset(&terms("Set for the command")), "{given:?}");
    assert!(given.is_subset(&(&terms("Set for the command") | &terms("Read by gpulock"))), "{given:?}");
}

#[test]
fn it_has_this_version_and_the_usual_sections() {
    assert!(
        page()
            .lines()
            .find(|line| line.starts_with(".TH "))
            .unwrap()
            .contains(&format!("\"{}\"", gpulock(&["--version"]).trim()))
    );
    for heading in ["EXIT STATUS", "ENVIRONMENT", "FILES", "EXAMPLES", "CAVEATS"] {
        section(heading);
    }
}

#[test]
#[ignore = "needs mandoc"]
fn mandoc_finds_no_fault() {
    let output = Command::new("mandoc").arg("-Tlint").arg(shipped(PAGE)).output().expect("mandoc");
    assert_eq!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()), "");
    assert!(output.status.success());
}
