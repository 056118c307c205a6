//! What ships beside the binary: the man page, the completions, the tmpfiles entry and the map of the source.

mod completions;
mod manual;
mod source;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

fn shipped(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn read(path: &str) -> String {
    fs::read_to_string(shipped(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// What gpulock prints with no settings at all.
fn gpulock(args: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpulock"));
    let output = command.args(args).env_clear().env("GPULOCK_CONFIG", "/dev/null").output().unwrap();
    assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_tmpfiles_entry_makes_the_folders_that_setup_makes() {
    let (setup, entry) = (gpulock(&["setup", "--print"]), read("src/deb/tmpfiles.conf"));
    let folders: Vec<_> = setup.lines().filter(|line| line.starts_with("d ")).collect();
    let rules: Vec<_> = entry.lines().filter(|line| !line.starts_with('#')).collect();
    assert_eq!(rules, folders);
}
