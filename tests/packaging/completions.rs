//! The files in completions/, against the binary and at the prompts of real shells.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::pty::{Winsize, openpty};

use crate::{gpulock, read, shipped};

#[test]
fn the_files_are_what_the_binary_prints() {
    for (shell, file) in [("bash", "gpulock.bash"), ("zsh", "_gpulock"), ("fish", "gpulock.fish")] {
        assert!(
            read(&format!("completions/{file}")) == gpulock(&["completions", shell]),
            "out of date; run: cargo run -- completions {shell} > completions/{file}"
        );
    }
}

/// What is typed after `gpulock`, and what Tab adds to it.
type Case = (&'static str, &'static str);

const OWN_WORDS: &[Case] = &[
    ("hist", "ory"),
    ("--simulate 2 stat", "us"),
    ("run --nonb", "lock"),
    ("run -g 2 --conflict", "-exit-code"),
    ("run --touch=on", "ce"),
    ("run --dir fol", "der"),
    ("status --format prom", "etheus"),
    ("status --format=prom", "etheus"),
    ("completions fi", "sh"),
    ("cancel --waiting abc", "def012345"),
    ("cancel 987", "654fedcba"),
    ("wait abc", "def012345"),
    ("logs -f fed", "cba987654"),
    ("rerun --time-limit 2d fed", "cba987654"),
    ("rerun --note fed", ""),
    ("jobs --fa", "iled"),
    ("submit --rer", ""),
    ("cancel --mi", "ne"),
    ("submit --log data", "set.txt"),
    // A value is neither a file nor the command.
    ("run --gpus data", ""),
    ("run --note trainer", ""),
    ("hold --note run trainer", ""),
];

const COMMAND_NAMES_AND_FILES: &[Case] = &[
    ("run trainer", "-on-path"),
    ("run -- trainer", "-on-path"),
    ("submit --retries 2 trainer", "-on-path"),
    ("run --touch trainer", "-on-path"),
    ("run -g 2 trainer-on-path data", "set.txt"),
    ("run -- trainer-on-path --gpus data", "set.txt"),
    // These options would be the command's.
    ("run trainer-on-path --nonb", ""),
    ("run -- --nonb", ""),
];

const COMMAND_ARGUMENTS: &[Case] = &[
    ("run -g 2 -- git checko", "ut"),
    ("run -g 2 git checko", "ut"),
    ("run -qg 2 git checko", "ut"),
    ("run -g2 --share=1/2 -d 1:0 --priority -1 git checko", "ut"),
    ("run --touch git checko", "ut"),
    ("run --touch=once --note 'two words' git checko", "ut"),
    ("--dir run -q run --note run git checko", "ut"),
    ("run git --no-pag", "er"),
    ("run gpulock status --format=prom", "etheus"),
    ("run -- gpulock run -s 0.5 git checko", "ut"),
];

const GPULOCK: &str = r#"case "$2$3" in
    --jobs) printf 'abcdef012345\twaiting\n' ;;
    --jobs--bookings) printf 'abcdef012345\twaiting\n987654fedcba\tbooking\n' ;;
    --jobs--submitted) printf 'fedcba987654\tfailed\n' ;;
    *) printf '%s ' "$@" >words ;;
esac"#;
const PROMPT: &str = "ready>";

/// Starts `shell` on a terminal, types a line, Tab and Enter, and returns the words that gpulock got.
fn after_tab(shell: &[&str], rc: (&str, &str), typed: &str) -> String {
    let home = tempfile::tempdir().unwrap();
    let (home, bin) = (home.path(), home.path().join("bin"));
    // With its last folder in place, fish does not start making completions from every man page.
    for folder in ["bin", "folder", ".config/fish", ".local/share/fish/generated_completions"] {
        fs::create_dir_all(home.join(folder)).unwrap();
    }
    fs::write(home.join(rc.0), rc.1).unwrap();
    fs::write(home.join("dataset.txt"), "").unwrap();
    for (name, script) in [("trainer-on-path", ""), ("gpulock", GPULOCK)] {
        fs::write(bin.join(name), format!("#!/bin/sh\n{script}\n")).unwrap();
        fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    let pty = openpty(&Winsize { ws_row: 50, ws_col: 200, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    // Unlike openpty's descriptors, the copies are not inherited by other tests' children.
    let [mut terminal, line] = [pty.master, pty.slave].map(|fd| File::from(fd.try_clone().unwrap()));
    let mut child = Command::new("timeout")
        .args(["--signal=KILL", "120", "setsid", "--ctty"])
        .args(shell)
        .current_dir(home)
        .env_clear()
        .env("HOME", home)
        .env("TERM", "vt100")
        .env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()))
        .env("COMPLETIONS", shipped("completions"))
        .env("READY", PROMPT)
        .stdin(line.try_clone().unwrap())
        .stdout(line.try_clone().unwrap())
        .stderr(line)
        .spawn()
        .unwrap();

    let mut screen = String::new();
    let mut chunk = [0; 4096];
    while !screen.contains(PROMPT) {
        let length = terminal.read(&mut chunk).unwrap_or_else(|_| panic!("{shell:?} gave no prompt: {screen}"));
        screen += &String::from_utf8_lossy(&chunk[..length]);
    }
    write!(terminal, "gpulock {typed}\t; exit\r").unwrap();
    // The read fails once the shell has gone.
    while let Ok(length @ 1..) = terminal.read(&mut chunk) {
        screen += &String::from_utf8_lossy(&chunk[..length]);
    }
    assert!(child.wait().unwrap().success(), "{shell:?}: {screen}");
    fs::read_to_string(home.join("words")).unwrap()
}

fn check(shell: &[&str], rc: (&str, &str), cases: &[&[Case]]) {
    let mut wrong = Vec::new();
    for (typed, added) in cases.concat() {
        let words = after_tab(shell, rc, typed);
        // Shells differ in what they leave after a folder or an option.
        if words.trim_end_matches([' ', '/', '=']) != typed.replace('\'', "") + added {
            wrong.push(format!("{typed}<Tab> gave {words}"));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

const ALL: &[&[Case]] = &[OWN_WORDS, COMMAND_NAMES_AND_FILES, COMMAND_ARGUMENTS];

#[test]
#[ignore = "needs bash, bash-completion and git"]
fn bash_completes() {
    let rc = "PS1=$READY; source /usr/share/bash-completion/bash_completion; source \"$COMPLETIONS/gpulock.bash\"";
    check(&["bash", "-i"], (".bashrc", rc), ALL);
}

#[test]
#[ignore = "needs bash"]
fn bash_completes_names_and_files_without_bash_completion() {
    let rc = "PS1=$READY; unset -f _command_offset; source \"$COMPLETIONS/gpulock.bash\"";
    check(&["bash", "-i"], (".bashrc", rc), &[OWN_WORDS, COMMAND_NAMES_AND_FILES]);
}

#[test]
#[ignore = "needs zsh and git"]
fn zsh_completes() {
    let rc = "PS1=$READY; fpath=($COMPLETIONS $fpath); autoload compinit; compinit -u -D";
    check(&["zsh", "--no-global-rcs", "-i"], (".zshrc", rc), ALL);
}

#[test]
#[ignore = "needs zsh"]
fn zsh_completes_when_the_script_is_evaluated() {
    let rc = "PS1=$READY; autoload compinit; compinit -u -D; eval \"$(<$COMPLETIONS/_gpulock)\"";
    check(&["zsh", "--no-global-rcs", "-i"], (".zshrc", rc), &[&[OWN_WORDS[0], COMMAND_NAMES_AND_FILES[0]]]);
}

#[test]
#[ignore = "needs fish and git"]
fn fish_completes() {
    let rc = "function fish_prompt; echo $READY; end; set -p fish_complete_path $COMPLETIONS";
    check(&["fish", "-i"], (".config/fish/config.fish", rc), ALL);
}
