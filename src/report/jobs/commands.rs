//! Fits the commands of a list into one column. A sweep's commands are long and nearly alike, so the parts that they
//! share are left out first.

use std::collections::HashMap;

use unicode_width::UnicodeWidthStr;

use crate::record::Bytes;
use crate::text;

/// How many characters are kept before the place where two long words begin to differ.
const LEAD_IN: usize = 8;
/// A command with more parts is only cut at the edge. The search for what to keep would take too long.
const MAX_PARTS: usize = 200;

/// The words as one line for sh. Only a word that needs quotes gets them.
pub fn as_shell_line(words: &[Bytes]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-+=/.,:@%".contains(c);
    let quote = |word: String| {
        if !word.is_empty() && word.chars().all(is_plain) { word } else { format!("'{}'", word.replace('\'', r"'\''")) }
    };
    text::join(words.iter().map(Bytes::to_text).map(quote), " ")
}

/// Each command in at most `room` columns, with `…` for what is left out.
pub fn fit_all(commands: &[&[Bytes]], room: usize) -> Vec<String> {
    let all: Vec<_> = commands.iter().map(|command| parts_of(&text::escape(&as_shell_line(command)))).collect();
    let mut counts: HashMap<&str, usize> = HashMap::new();
    for part in all.iter().flatten() {
        *counts.entry(part).or_default() += 1;
    }
    let fit = |(at, parts): (usize, &Vec<String>)| {
        let neighbours = [at.checked_sub(1), Some(at + 1)].into_iter().flatten().filter_map(|at| all.get(at));
        let others: Vec<_> = neighbours.flatten().collect();
        let shortened: Vec<_> = parts.iter().map(|part| from_first_difference(part, &others, room / 2)).collect();
        let rarity: Vec<_> = parts.iter().map(|part| counts[part.as_str()]).collect();
        let whole = parts.join(" ");
        if whole.width() <= room || parts.len() > MAX_PARTS { whole } else { keep_rarest(&shortened, &rarity, room) }
    };
    all.iter().enumerate().map(fit).map(|line| text::fit(&line, room)).collect()
}

/// Splits a line at its spaces, but keeps an option and its value together.
fn parts_of(line: &str) -> Vec<String> {
    let mut parts: Vec<String> = Vec::new();
    for word in line.split(' ') {
        match parts.last_mut() {
            Some(last) if last.starts_with('-') && !last.contains([' ', '=']) && !word.starts_with("--") => {
                *last += &format!(" {word}");
            }
            _ => parts.push(word.to_owned()),
        }
    }
    parts
}

/// Cuts the start off a part that is wider than `most`, as far as another part starts in the same way.
fn from_first_difference(part: &str, others: &[&String], most: usize) -> String {
    if part.width() <= most || others.len() > 2 * MAX_PARTS {
        return part.to_owned();
    }
    let shared = |other: &&String| part.chars().zip(other.chars()).take_while(|(a, b)| a == b).count();
    let longest = others.iter().filter(|other| **other != part).map(shared).max().unwrap_or(0);
    match longest.saturating_sub(LEAD_IN) {
        0 | 1 => part.to_owned(),
        skipped => text::fit(&format!("…{}", part.chars().skip(skipped).collect::<String>()), most),
    }
}

/// Keeps as many parts as fit: first those that the fewest commands have, and among equals the earliest.
fn keep_rarest(parts: &[String], counts: &[usize], room: usize) -> String {
    let mut order: Vec<_> = (0..parts.len()).collect();
    order.sort_by_key(|at| counts[*at]);
    // A command that is like no other is simply cut at the edge.
    if counts.iter().all(|count| Some(count) == counts.first()) {
        return parts.join(" ");
    }
    let mut is_kept = vec![false; parts.len()];
    for (rank, at) in order.into_iter().enumerate() {
        is_kept[at] = true;
        is_kept[at] = rank == 0 || join_kept(parts, &is_kept).width() <= room;
    }
    join_kept(parts, &is_kept)
}

fn join_kept(parts: &[String], is_kept: &[bool]) -> String {
    let mut shown: Vec<_> =
        parts.iter().zip(is_kept).map(|(part, is_kept)| if *is_kept { part } else { "…" }).collect();
    shown.dedup_by(|next, previous| *next == "…" && *previous == "…");
    shown.join(" ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn fit(lines: &[impl AsRef<str>], room: usize) -> Vec<String> {
        let words = |line: &str| line.split('|').map(|word| Bytes(word.into())).collect::<Vec<_>>();
        let commands: Vec<_> = lines.iter().map(|line| words(line.as_ref())).collect();
        fit_all(&commands.iter().map(Vec::as_slice).collect::<Vec<_>>(), room)
    }

    #[test]
    fn every_setting_that_a_sweep_varies_stays_visible() {
        let line =
            |rate, seed| format!("python|experiments/vision/train.py|--lr|{rate}|--config|base.yaml|--seed|{seed}");
        let shown = fit(&[line(0.1, 1), line(0.1, 2), line(0.5, 1), line(0.5, 2), "make".to_owned()], 32);
        assert_eq!(shown[0], "python … --lr 0.1 … --seed 1");
        assert_eq!(shown[3], "python … --lr 0.5 … --seed 2");
        assert_eq!(shown[4], "make");
    }

    #[test]
    fn so_does_a_difference_inside_a_shell_line_or_a_long_path() {
        for line in [
            "sh|-c|cd /data/projects/vision && python train.py --epochs 90 --fold X",
            "go|/a/very/long/path/to/all/of/the/data/foldX/and/so/on/for/a/while/config.yaml",
        ] {
            let shown = fit(&["7", "8"].map(|fold| line.replace('X', fold)), 30);
            assert!(shown[0].contains('7') && shown[1].contains('8'), "{shown:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::units::proptest_config())]

        #[test]
        fn any_commands_fit(lines in prop::collection::vec("[-ab |'\n実]{0,40}", 0..5), room in 0..30usize) {
            for shown in fit(&lines, room) {
                prop_assert!(shown.width() <= room && !shown.contains(char::is_control));
            }
        }
    }
}
