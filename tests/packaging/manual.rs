//! The man page is not generated, so these hold it to what the binary says of itself.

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

/// The options in a help text, as `-g, --gpus N|all`, each with its text.
fn options(help: &str) -> Vec<(String, String)> {
    let mut options: Vec<(String, String)> = Vec::new();
    for line in help.lines().skip_while(|line| *line != "Options:").filter(|line| line.starts_with(' ')) {
        if line.starts_with("  -") || line.starts_with("      --") {
            let (term, text) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
            options.push((term.replace(['<', '>'], ""), text.to_owned()));
        } else if let Some((_, text)) = options.last_mut() {
            *text += &format!(" {}", line.trim());
        }
    }
    options
}

fn commands() -> Vec<String> {
    let help = gpulock(&["--help"]);
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    lines.map(|line| line.split_whitespace().next().unwrap().to_owned()).collect()
}

/// The options that the page gives a command.
fn documented(command: &str) -> Vec<(String, String)> {
    let own = format!("gpulock {command}");
    let mut all = entries(&own);
    all.extend(entries("OPTIONS FOR EVERY COMMAND").into_iter().filter(|(term, _)| term != "-V, --version"));
    if section(&own).replace('\n', " ").contains("REQUEST OPTIONS") {
        all.extend(entries("REQUEST OPTIONS"));
    }
    all
}

fn names(options: Vec<(String, String)>) -> BTreeSet<String> {
    options.into_iter().map(|(term, _)| term).collect()
}

/// The `a, b` of `[label: a, b]`.
fn bracketed<'a>(text: &'a str, label: &str) -> Vec<&'a str> {
    let inside = text.split_once(&format!("[{label}: ")).and_then(|(_, rest)| rest.split_once(']'));
    inside.map_or(Vec::new(), |(values, _)| values.split(", ").collect())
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
fn it_has_the_options_that_each_command_has() {
    assert_eq!(terms("OPTIONS FOR EVERY COMMAND"), names(options(&gpulock(&["--help"]))));
    for command in commands().iter().filter(|command| *command != "help") {
        assert_eq!(names(documented(command)), names(options(&gpulock(&[command, "--help"]))), "gpulock {command}");
    }
}

#[test]
fn it_gives_each_options_choices_and_default() {
    for command in commands().iter().filter(|command| *command != "help") {
        let documented = documented(command);
        for (option, help) in options(&gpulock(&[command, "--help"])) {
            let text = documented.iter().find(|(term, _)| *term == option).map_or("", |(_, text)| text);
            for choice in bracketed(&help, "possible values") {
                let mut words = text.split(|c: char| !c.is_alphanumeric());
                assert!(words.any(|word| word == choice), "{command} {option} lacks {choice}");
            }
            for default in bracketed(&help, "default") {
                assert!(text.contains(&format!("Default: {default}.")), "{command} {option} defaults to {default}");
            }
        }
    }
}

#[test]
fn its_prose_and_examples_use_no_option_that_is_gone() {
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
    assert!(page().lines().next().unwrap().contains(&format!("\"{}\"", gpulock(&["--version"]).trim())));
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
