//! Holds the map of the source to the source.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::{read, shipped};

/// Each row of the map's first table: the part, and the files that the row names.
fn parts() -> Vec<(String, Vec<String>)> {
    let map = read("docs/source.md");
    let rows = map.lines().take_while(|line| *line != "## Tests").filter(|line| line.starts_with("| `"));
    let row = |line: &str| {
        let mut quoted = line.split('`').skip(1).step_by(2).map(str::to_owned);
        (quoted.next().unwrap(), quoted.filter(|word| word.ends_with(".rs")).collect())
    };
    rows.map(row).collect()
}

fn module(part: &str) -> &str {
    part.trim_end_matches(".rs").trim_end_matches('/')
}

/// All the Rust in a file or a folder, without the unit tests at the end of a file.
fn code_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| code_in(&entry.unwrap().path())).collect(),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => {
            fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
        }
        Err(_) => String::new(),
    }
}

/// The `a` of each `crate::a`, and the `a` and `b` of each `crate::{a, b}`.
fn modules_used(code: &str) -> BTreeSet<&str> {
    let mut used = BTreeSet::new();
    for rest in code.split("crate::").skip(1) {
        match rest.strip_prefix('{') {
            Some(list) => used.extend(list.split('}').next().unwrap().split(',').map(str::trim)),
            None => used.extend(rest.split(|c: char| !c.is_alphanumeric() && c != '_').next()),
        }
    }
    used
}

#[test]
fn the_map_has_every_part_and_names_only_files_that_exist() {
    let (parts, main) = (parts(), read("src/main.rs"));
    let declared: BTreeSet<_> = main.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).collect();
    assert_eq!(parts.iter().map(|(part, _)| module(part)).collect::<BTreeSet<_>>(), declared);
    for (part, files) in &parts {
        for file in files {
            assert!(shipped(&format!("src/{part}{file}")).exists(), "there is no src/{part}{file}");
        }
    }
}

#[test]
fn each_part_uses_only_those_below_it() {
    let parts = parts();
    for (at, (part, _)) in parts.iter().enumerate() {
        let code = code_in(&shipped(&format!("src/{part}")));
        assert!(!code.is_empty(), "{part} has no code");
        let used = modules_used(&code);
        for (above, _) in &parts[..at] {
            assert!(!used.contains(module(above)), "{part} uses {above}, which is above it in docs/source.md");
        }
    }
}
