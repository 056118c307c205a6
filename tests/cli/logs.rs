//! `gpulock logs`, and the names of logs.

use crate::support::*;

#[test]
fn it_prints_the_named_jobs_log_or_the_newest_from_any_folder() {
    let host = Host::new(1);
    assert_mentions(&host.gpulock("logs").fails(125), &["no record of a submitted job"]);
    let first = host.submit("-q --log run-%j-100%%-%x.txt echo first").ok();
    host.submit("-q echo second").ok();
    host.gpulock("wait --mine").ok();
    assert_eq!(host.read(&format!("run-{first}-100%-%x.txt")), "first\n");
    assert_eq!(host.sh("cd /; gpulock logs $0; gpulock logs").arg(&first).ok(), "first\nsecond");
}

#[test]
fn it_follows_every_try_and_returns_at_the_end() {
    let host = Host::new(1);
    let job = host.accept(host.submit("--retries 1"));
    let mut follower = host.gpulock("logs -f").spawn();
    for tries in 1..=2 {
        follower.until("it shows the try", |it| (it.stdout().matches("<started>").count() == tries).then_some(()));
        job.exit_with(1);
    }
    follower.exits(0);
    assert_eq!(follower.stdout(), job.log());
}

#[test]
fn a_log_that_is_gone_or_is_no_file_is_named() {
    let host = Host::new(1);
    let [gone, none] = ["gone", "/dev/null"].map(|log| host.submit("--log").arg(log).arg("true").ok());
    std::fs::remove_file(host.path("gone")).unwrap();
    assert_mentions(&host.gpulock("logs").arg(gone).fails(125), &["cannot open the log", "/gone"]);
    assert_mentions(&host.gpulock("logs -f").arg(none).fails(125), &["/dev/null", "keeps nothing"]);
}

#[test]
fn a_log_is_not_copied_onto_itself() {
    let host = Host::new(1);
    for log in ["log", "/dev/stdout"] {
        host.sh(&format!("gpulock submit -q --log {log} echo hi >/dev/null; gpulock wait --mine")).ok();
        assert_mentions(&host.sh("ulimit -f 100; gpulock logs >>log").fails(125), &["also this command's output"]);
        assert_eq!(host.read("log"), "hi\n");
    }
}

#[test]
fn a_log_does_not_depend_on_the_folder_that_it_was_named_in() {
    let host = Host::new(1);
    let id = host.submit("echo hi").ok();
    for command in [format!("rerun {id} --log ../%j.out"), "submit --log ../%j.out echo hi".to_owned()] {
        host.gpulock("wait --mine").ok();
        let id = host.sh(&format!("mkdir top%j%%; cd top%j%%; gpulock {command}")).ok();
        host.gpulock("wait").arg(&id).ok();
        std::fs::remove_dir(host.path("top%j%%")).unwrap();
        assert_eq!(host.job(&id)["log"], json!(host.path("").canonicalize().unwrap().join(format!("{id}.out"))));
        assert_eq!(host.gpulock("logs").arg(&id).ok(), "hi");
    }
    assert_mentions(&host.gpulock("rerun --log nope/log").arg(&id).fails(125), &["nope does not exist", "--log FILE"]);
}
