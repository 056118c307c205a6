//! Warnings for commands that would take their work off the reserved GPUs.

use crate::cli::RunArgs;
use crate::reserve::Request;
use crate::sys::procfs::file_name;
use crate::text;

/// Given one of these options, DeepSpeed's launcher deletes CUDA_VISIBLE_DEVICES, and counts from the host's GPU 0.
const DROPS_THE_MASK: [&str; 7] =
    ["--num_gpus", "--num_accelerators", "--num_nodes", "--include", "-i", "--exclude", "-e"];
/// The options of DeepSpeed's launcher that take no value.
const SWITCHES: [&str; 11] = [
    "--bind_cores_to_rank",
    "--elastic_training",
    "--force_multi",
    "--module",
    "--no_local_rank",
    "--no_python",
    "--no_ssh",
    "--no_ssh_check",
    "--quiet",
    "--save_pid",
    "-q",
];

pub fn warn(args: &RunArgs) {
    if Request::from(&args.request).wants_no_gpu() {
        return;
    }
    let words: Vec<_> = args.command.iter().map(|word| word.to_string_lossy()).collect();
    if words.first().is_some_and(|program| file_name(program) == "tmux") {
        text::say(
            "a tmux server that already runs would start the work outside this reservation\n\
             Put gpulock inside: tmux new 'gpulock run -- COMMAND'",
        );
    }
    let words: Vec<&str> = words.iter().map(AsRef::as_ref).collect();
    if let Some(option) = deepspeed_option(&words).or_else(|| deepspeed_option(&as_shell_words(&words))) {
        text::say(&format!(
            "with {option}, DeepSpeed ignores CUDA_VISIBLE_DEVICES, and may use GPUs that others have reserved\n\
             Leave out {option}: it then uses every GPU of this job. Set their number with gpulock's --gpus."
        ));
    }
}

/// Roughly splits a line that is given to `sh -c`. It ignores quotes, which is good enough for a warning.
fn as_shell_words<'a>(words: &[&'a str]) -> Vec<&'a str> {
    let is_gap = |c: char| c.is_whitespace() || ";&|()\\".contains(c);
    words.iter().flat_map(|word| word.split(is_gap)).filter(|word| !word.is_empty()).collect()
}

/// Finds DeepSpeed's launcher in a command, and returns its option that drops the mask.
///
/// The launcher may come after a wrapper such as `conda run`. Its short name `ds` counts only as the first word,
/// because elsewhere that could mean anything.
fn deepspeed_option(words: &[&str]) -> Option<&'static str> {
    let is_launcher = |at: &usize| match file_name(words[*at]) {
        "deepspeed" | "deepspeed.launcher.runner" => true,
        name => name == "ds" && *at == 0,
    };
    (0..words.len()).filter(is_launcher).find_map(|at| option_that_drops_the_mask(&words[at + 1..]))
}

/// The first of the launcher's options that drops the mask. The search ends at the script, which has its own options.
fn option_that_drops_the_mask(arguments: &[&str]) -> Option<&'static str> {
    let mut words = arguments.iter().copied();
    loop {
        let word = words.next().filter(|word| word.starts_with('-'))?;
        let name = if word.starts_with("--") { word.split('=').next()? } else { word.get(..2)? };
        // DeepSpeed accepts the start of an option's name in place of the whole name.
        let is_meant = |option: &&str| *option == name || (name.len() > 3 && option.starts_with(name));
        if let Some(option) = DROPS_THE_MASK.into_iter().find(is_meant) {
            return Some(option);
        }
        if name == word && !SWITCHES.contains(&name) {
            words.next();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_launchers_own_options_count() {
        for (line, found) in [
            ("deepspeed --num_gpus 2 train.py", Some("--num_gpus")),
            ("/opt/bin/deepspeed --master_port 29501 --include=localhost:0 train.py", Some("--include")),
            ("conda run deepspeed --no_python -elocalhost:1 train", Some("-e")),
            ("deepspeed --master_port=29501 train.py --include x", None),
            ("deepspeed --module train --num_gpus 2", None),
            ("python train.py --num_gpus 2", None),
            ("deepspeed -", None),
            ("ds --num_gpu 2 train.py", Some("--num_gpus")),
            ("python -m deepspeed.launcher.runner --num_gpus=2 train.py", Some("--num_gpus")),
            ("uv run --with deepspeed deepspeed --num_gpus 2 train.py", Some("--num_gpus")),
            ("python train.py --data ds -e 10", None),
        ] {
            assert_eq!(deepspeed_option(&line.split(' ').collect::<Vec<_>>()), found, "{line}");
        }
    }
}
