//! `--next`, and `rerun --next`.

use crate::support::*;

fn add(host: &Host, name: &str, options: &str) -> Call {
    host.submit(options).args(["sh", "-c", &format!("echo {name} >>order")])
}

#[track_caller]
fn order(host: &Host, count: usize) -> String {
    eventually("all have run", || host.words_in("order").len() == count);
    host.words_in("order").join(" ")
}

#[test]
fn the_last_to_ask_goes_first_but_not_before_a_higher_priority() {
    let host = Host::new(1);
    let mut holder = host.run("").start();
    let plain = ["a", "b", "c", "d"].map(|name| add(&host, name, "").ok());
    let high = add(&host, "high", "--priority 1").ok();
    let next = add(&host, "next", "--next").ok();
    assert_eq!(host.gpulock("rerun --next").arg(&plain[3]).ok(), plain[3]);
    assert_eq!(host.queued_ids(), [&high, &plain[3], &next, &plain[0], &plain[1], &plain[2]].map(String::clone));
    let mut run = host.enqueue(host.run("--next --priority 1"));
    holder.finish();
    run.starts();
    assert!(host.words_in("order").is_empty());
    run.finish();
    assert_eq!(order(&host, 6), "high d next a b c");
}

#[test]
fn it_holds_among_followers_that_are_let_go_together() {
    let host = Host::new(1);
    let gate = host.accept(host.submit(""));
    let follow = |name: &str, options: &str| add(&host, name, &format!("--after {} {options}", gate.id)).ok();
    let ids = ["a", "b", "c"].map(|name| follow(name, ""));
    follow("low", "--next --priority -1");
    follow("next", "--next");
    host.gpulock("rerun --next").arg(&ids[2]).ok();
    gate.exit_with(0);
    assert_eq!(order(&host, 5), "next c a b low");
}

#[test]
fn rerun_moves_only_a_waiting_job_and_changes_nothing_else_of_it() {
    let host = Host::new(1);
    let (running, waiting) = (host.accept(host.submit("")), host.accept(host.submit("")));
    assert_mentions(&host.gpulock("rerun --next").arg(&running.id).fails(125), &["still waits or runs"]);
    host.gpulock("rerun --next --time-limit 1h").arg(&waiting.id).fails(125);
}

#[test]
fn a_move_lasts_through_a_power_cut_and_until_a_follower_joins_the_queue() {
    let host = Host::new(1);
    let _holder = host.run("").start();
    let gate = host.accept(host.submit("-g 0 --retries 1"));
    let [first, moved] = ["a", "b"].map(|name| add(&host, name, "").ok());
    let follower = add(&host, "c", &format!("--after {}", gate.id)).ok();
    host.gpulock("rerun --next").arg(&moved).ok();
    host.power_cut();
    let _holder = host.run("").start();
    host.gpulock("resume").ok();
    host.gpulock("rerun --next").arg(&follower).ok();
    gate.exit_with(0);
    let expected = [follower, moved, first];
    eventually("they are in that order", || host.queued_ids() == expected);
}

#[test]
#[ignore = "needs root"]
fn it_costs_other_users_no_turn() {
    for rule in ["fair", "arrival"] {
        let host = Host::for_many_users(1);
        host.configure(&format!("order = {rule:?}"));
        chmod(host.write("order", ""), 0o666);
        let mut holder = host.run("").start();
        for name in ["b1", "a1", "b2", "a2", "b3", "a3", "b4", "a4", "b5"] {
            let options = if ["a3", "a4"].contains(&name) { "--next" } else { "" };
            add(&host, name, options).user(if name.starts_with('a') { ALICE } else { BOB }).ok();
        }
        holder.finish();
        assert_eq!(order(&host, 9), "b1 a4 b2 a3 b3 a1 b4 a2 b5", "{rule}");
    }
}

#[test]
#[ignore = "needs root"]
fn nobody_gives_way_to_the_jobs_that_a_user_puts_before_a_large_request() {
    let host = Host::for_many_users(2);
    let _holder = host.run("-d 0").start();
    host.submit("-g 2 true").user(ALICE).ok();
    eventually("a GPU is kept", || host.status()["gpus"][1]["reason"].is_string());
    host.run("--time-limit 1m true").user(BOB).ok();
    let mut first = host.run("--next").user(ALICE).start();
    let (_second, mut bobs) = (host.enqueue(host.run("--next").user(ALICE)), host.enqueue(host.run("").user(BOB)));
    first.finish();
    bobs.starts();
}
