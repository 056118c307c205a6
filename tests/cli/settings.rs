//! The settings file, and `setup` as far as it goes without root.

use crate::support::*;

#[test]
fn the_variants_that_editors_produce_all_work() {
    let host = Host::new(2);
    let history = host.read("config.toml");
    for variant in [
        format!("{history}exclude = ['0']"),
        format!("\u{feff}{history}exclude = [\"0\"]\n"),
        format!("\u{feff}# ünïcode\n{history}exclude = [\"0\"]\n").replace('\n', "\r\n"),
        format!("{history}\n\texclude\t=\t[\n  0, # broken fan\n]  \n\n"),
        format!("{history}exclude = [' {} ']", host.uuid(0)),
    ] {
        host.write("config.toml", &variant);
        assert_eq!(host.run("--gpus all").gets(), "1", "{variant:?}");
    }
}

#[test]
fn an_excluded_gpu_is_never_handed_out() {
    let host = Host::new(3);
    host.configure("exclude = ['0-1']");
    assert_eq!(host.states(), "unavailable unavailable free");
    assert_mentions(&host.run("--devices 0 --ignore-busy").refused(), &["excluded"]);
}

#[test]
fn a_bad_setting_names_the_file_and_the_key() {
    let host = Host::new(1);
    for (line, key) in [
        ("exlude = ['0']", "exlude"),
        ("exclude = '0'", "exclude"),
        ("exclude = ['first']", "exclude"),
        ("busy_memory = 'lots'", "busy_memory"),
        ("busy_memory = 2G", "busy_memory"),
        ("driver_timeout = 0", "driver_timeout"),
        ("dir = 'relative'", "dir"),
        ("order = 'random'", "order"),
        ("short_job = 'brief'", "short_job"),
        ("ignore_processes = [true]", "ignore_processes"),
        ("[gpulock]\nexclude = []", "\"gpulock\""),
        ("exclude = [“0”]", "exclude"),
    ] {
        host.configure(line);
        assert_mentions(&host.run("").refused(), &["config.toml", key]);
    }
}

#[test]
fn a_named_file_that_cannot_be_read_is_an_error() {
    let host = Host::new(1);
    host.write("utf16.toml", b"\xff\xfe#\0\n\0");
    host.write("huge.toml", "#".repeat(100_000));
    for file in ["utf16.toml", "huge.toml", "missing.toml", "lib"] {
        assert_mentions(&host.run("").env("GPULOCK_CONFIG", file).refused(), &[file]);
    }
}

#[test]
fn the_flag_beats_the_variable_which_beats_the_file() {
    let host = Host::new(1);
    host.configure(&format!("dir = {:?}", host.path("from-file")));
    let used = || ["from-flag", "locks", "from-file"].map(|folder| host.path(folder).exists());
    host.run("--dir from-flag true").ok();
    assert_eq!(used(), [true, false, false]);
    host.run("true").ok();
    assert_eq!(used(), [true, true, false]);
    host.run("true").unset("GPULOCK_DIR").ok();
    assert_eq!(used(), [true; 3]);
}

#[test]
fn a_folder_name_from_a_crlf_script_refused() {
    assert_mentions(&Host::new(1).run("").env("GPULOCK_DIR", "locks\r").refused(), &["line ending"]);
}

#[test]
fn setup_can_show_its_plan_and_make_nothing() {
    let host = Host::new(2);
    let plan = host.gpulock("setup --print").ok();
    for (kind, path) in [('d', host.path("locks")), ('d', host.path("history")), ('f', host.lockfile(1))] {
        assert_mentions(&plan, &[&format!("{kind} {} 1", path.display())]);
        assert!(!path.exists());
    }
}
