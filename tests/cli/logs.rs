//! `gpulock logs`, and the names of logs.

use crate::support::*;

#[test]
fn it_prints_the_named_jobs_log_or_the_newest_from_any_folder() {
    let host = Host::new(1);
    assert_mentions(&host.gpulock("logs").fails(125), &["submitted no job"]);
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
