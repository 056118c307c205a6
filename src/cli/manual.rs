//! Makes man/gpulock.1 from man/gpulock.1.in and the help. It is a test, so it is no part of the binary.

use std::path::Path;

use clap::{Arg, Args, Command, CommandFactory};

use super::{Cli, RequestArgs};

#[test]
fn the_man_page_is_up_to_date() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("man/gpulock.1");
    if std::env::var_os("UPDATE_MAN_PAGE").is_some() {
        std::fs::write(&path, page()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page(),
        "man/gpulock.1 is out of date; run: UPDATE_MAN_PAGE=1 cargo test --bin gpulock man_page"
    );
}

fn page() -> String {
    let mut cli = Cli::command();
    cli.build();
    let request = RequestArgs::augment_args(Command::new("request"));
    let is_among = |arg: &Arg, command: &Command| command.get_arguments().any(|other| other.get_id() == arg.get_id());

    let mut synopses = String::new();
    let mut commands = String::new();
    let mut request_options = String::new();
    for command in cli.get_subcommands().filter(|command| !command.is_hide_set()) {
        let takes_request = request.get_arguments().all(|arg| is_among(arg, command));
        let args = command.get_arguments().filter(|arg| !arg.is_hide_set() && !is_among(arg, &cli));
        let (shared, mut own): (Vec<_>, Vec<_>) = args.partition(|arg| takes_request && is_among(arg, &request));
        own.sort_by_key(|arg| arg.is_positional());

        let name = escape(command.get_name());
        synopses += &format!(".SY \"gpulock {name}\"\n");
        let about = command.get_long_about().or(command.get_about()).map(ToString::to_string).unwrap_or_default();
        commands += &format!(".SS gpulock {name}\n{}", paragraphs(&about, ".PP"));
        if takes_request {
            synopses += "[\\fIREQUEST\\fR]\n";
            commands += ".PP\nIt takes the REQUEST OPTIONS below.\n";
            request_options = shared.into_iter().map(entry).collect();
        }
        if command.has_subcommands() {
            synopses += "[\\fISUBCOMMAND\\fR]\n";
        }
        synopses.extend(own.iter().map(|arg| synopsis(arg)));
        commands.extend(own.into_iter().map(entry));
    }
    include_str!("../../man/gpulock.1.in")
        .replace("@NOTICE@", "Generated from gpulock.1.in and the help. Edit those, not gpulock.1.")
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"))
        .replace("@SYNOPSES@\n", &synopses)
        .replace("@COMMANDS@\n", &commands)
        .replace("@REQUEST_OPTIONS@\n", &request_options)
        .replace("@COMMON_OPTIONS@\n", &cli.get_arguments().map(entry).collect::<String>())
}

/// An argument as the SYNOPSIS shows it.
fn synopsis(arg: &Arg) -> String {
    let value = choices(arg, "|").or(value_name(arg));
    let words = usage(arg, value, "\\~");
    let dashes = if arg.is_trailing_var_arg_set() { "[\\fB\\-\\-\\fR]\n" } else { "" };
    if arg.is_required_set() { format!("{dashes}{words}\n") } else { format!("{dashes}[{words}]\n") }
}

/// An argument with its help, as a list of options shows it.
fn entry(arg: &Arg) -> String {
    let short = arg.get_short().map(|short| format!("\\fB\\-{short}\\fR, ")).unwrap_or_default();
    let help = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    let mut text = format!(".TP\n{short}{}\n{}", usage(arg, value_name(arg), " "), paragraphs(&help, ".IP"));
    if let Some(choices) = choices(arg, ", ") {
        text += &format!("One of: {choices}.\n");
    }
    if let Some(default) = arg.get_default_values().first()
        && arg.get_action().takes_values()
    {
        text += &format!("Default: {}.\n", escape(&default.to_string_lossy()));
    }
    text
}

fn usage(arg: &Arg, value: Option<String>, space: &str) -> String {
    let long = arg.get_long().map(|long| format!("\\fB\\-\\-{}\\fR", escape(long)));
    let repeats = arg.get_num_args().is_some_and(|range| range.max_values() > 1);
    match (long, value) {
        (Some(long), Some(value)) if arg.is_require_equals_set() => format!("{long}[={value}]"),
        (Some(long), Some(value)) => format!("{long}{space}{value}"),
        (long, value) => long.or(value).unwrap_or_default() + if repeats { "..." } else { "" },
    }
}

fn value_name(arg: &Arg) -> Option<String> {
    let name = arg.get_value_names()?.first().filter(|_| arg.get_action().takes_values())?;
    Some(format!("\\fI{}\\fR", escape(name)))
}

fn choices(arg: &Arg, separator: &str) -> Option<String> {
    let names: Vec<_> = arg.get_possible_values().iter().map(|value| escape(value.get_name())).collect();
    (!names.is_empty()).then(|| names.join(separator))
}

/// Help text as roff. `between` is the roff request that starts a new paragraph.
fn paragraphs(help: &str, between: &str) -> String {
    help.split("\n\n").map(paragraph).collect::<Vec<_>>().join(&format!("{between}\n"))
}

fn paragraph(help: &str) -> String {
    // The help ends in remarks like `[default: 1]`, and has no full stop on its first line.
    let mut text = help.trim().to_owned();
    for (remark, words) in [("[default: ", "Default: "), ("[env: ", "Variable: ")] {
        if let Some((before, rest)) = text.split_once(remark) {
            text = format!("{}. {words}{}", before.trim_end_matches([' ', '.']), rest.replacen(']', "", 1));
        }
    }
    let text = escape(text.trim_end_matches('.')) + ".";
    let options = textwrap::Options::new(76).break_words(false).word_splitter(textwrap::WordSplitter::NoHyphenation);
    // roff wants each sentence on a new line, and takes a line that starts with a dot for a request.
    let lines = text.split_inclusive(". ").flat_map(|sentence| textwrap::wrap(sentence.trim(), &options));
    lines.map(|line| format!("{}{line}\n", if line.starts_with('.') { "\\&" } else { "" })).collect()
}

fn escape(text: &str) -> String {
    text.replace('\\', r"\e").replace('-', r"\-").replace('\'', r"\(aq").replace('`', r"\(ga").replace('~', r"\(ti")
}
