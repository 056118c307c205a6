//! Invariant 12: nothing that Bob does in a shared folder ends Alice's job, keeps it from being ended or extended,
//! or changes its status or history.

use crate::support::*;

/// As after `setup`: the folders are root's.
fn host(gpus: usize) -> Host {
    let host = Host::for_many_users(gpus);
    host.run("--gpus all true").ok();
    host.falls_quiet();
    host
}

fn alice(host: &Host, args: &str) -> Call {
    host.gpulock(args).user(ALICE)
}

/// The name that her file would get, from that of root's.
fn alices_history_name(host: &Host) -> String {
    names_in(host.path("history")).remove(0).replacen(".0.", &format!(".{ALICE}."), 1)
}

/// Bob's shell, in the lock folder. `alive NAME...` makes lifelines that last as long as the host.
fn bob(host: &Host) -> Job {
    let mut shell = host.call("env").user(BOB).start();
    shell.ask("cd locks/v1; alive() { for n; do mkfifo -m 622 $n; exec 9<>$n; sleep 600 & exec 9>&-; done; }");
    shell
}

#[test]
#[ignore = "needs root"]
fn invariant_12_swapped_labels_end_the_job_that_was_named_and_no_other() {
    let host = host(2);
    let (mut named, mut other) = (alice(&host, "run").start(), alice(&host, "run").start());
    let (a, b) = (named.id(), other.id());
    bob(&host).ask(&format!("cd labels; mv {a}.held x; mv {b}.held {a}.held; mv x {b}.held"));
    alice(&host, "cancel").arg(named.pid.to_string()).ok();
    named.dies_of(SIGTERM);
    assert_eq!(other.ask("echo alive"), "alive");
    assert_eq!(host.reservation(other.pid)["id"], b);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_waiter_whose_every_name_is_taken_runs_as_any_other() {
    for plant in ["mkdir -p $n/full", "touch $n", "alive $n", "ln -s /nowhere $n"] {
        let host = host(2);
        let mut holder = host.run("--gpus 2").start();
        let mut job = host.enqueue(alice(&host, "run --gpus 2 --time-limit 1h"));
        let id = host.queued_ids().remove(0);
        let names = format!(
            "labels/{id}.wait labels/{id}.next labels/{id}.held held/{id}.job held/{id}.job.closed submitted/{id} \
             held/{id}.marks.lock held/{id}.{0}.lock served.{ALICE}",
            host.uuid(0)
        );
        // Alice's waiter may put its label back first.
        let mut bob = bob(&host);
        bob.ask(&format!("rm labels/{id}.wait; for n in {names}; do {plant}; done; true"));
        bob.ask(&format!("touch held/{id}.x1000000000.{} held/{id}.x1000000000.{}", host.uuid(0), host.uuid(1)));
        holder.finish();
        job.starts();
        assert_eq!(host.reservation(job.pid)["id"], id, "{plant}");
        assert_eq!(job.ask("gpulock extend -q 1h && gpulock run --nonblock -d 0 printenv GPU_ASSIGNED_ID"), "0");

        kill(host.keeper(job.pid));
        assert_eq!(host.reservation(job.pid)["id"], id, "its own lifeline keeps it");
        alice(&host, "cancel").arg(&id).ok();
        job.dies_of(SIGTERM);
    }
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_namesake_shields_no_job_and_stalls_no_nested_run() {
    let host = host(2);
    let mut job = alice(&host, "run --devices 1 --time-limit 1h").start();
    let (id, free, held) = (job.id(), host.uuid(0), host.uuid(1));
    let mut bob = bob(&host);
    bob.ask(&format!("alive held/{id}.x1000000000.{free} held/{id}-00000000000b.x1000000000.{held}"));
    bob.ask(&format!("alive queue/9.1.00000000000c.{id}.91a2000000000000"));
    bob.ask(r#"touch -a -d @$(cut -d. -f1 /proc/uptime) queue/9.*"#);
    assert_eq!(job.ask("gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "1");
    host.gpulock("extend").arg(&id).arg("1h").ok();

    let _by_root = host.gpulock("release --force").arg(&id).spawn();
    job.dies_of(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_preemptible_namesake_gets_no_other_job_preempted() {
    let host = host(2);
    let mut job = alice(&host, "run --devices 0 --preemptible").start();
    let (id, gpu) = (job.id(), host.uuid(1));
    let mut bob = bob(&host);
    bob.ask(&format!("alive held/{id}.x1000000000.{gpu}; cp labels/{id}.held labels/copy"));
    bob.ask(&format!("(while :; do cp labels/copy labels/next; mv labels/next labels/{id}.held; done &)"));
    host.run("--devices 1 --timeout 3 true").fails(75);
    assert_eq!(job.ask("echo alive"), "alive");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_locks_and_touches_keep_no_job_from_being_extended() {
    let host = host(1);
    let mut job = alice(&host, "run --time-limit 1h").start();
    job.ask("gpulock run true");
    // Bob's shell would block on the lifeline of a job that has ended.
    host.comes_to_reservations(1);
    let mut bob = bob(&host);
    bob.ask("for n in held/*; do (exec 9>>$n && flock -n 9 && { sleep 600 & }); done; true");
    bob.ask("(while :; do touch -c held/*; rm -f labels/*.held; done 2>/dev/null & echo $! >../../vandal)");
    let extensions = [(); 3].map(|()| alice(&host, "extend").arg(job.id()).arg("1h").spawn());
    extensions.into_iter().for_each(|mut extension| extension.exits(0));
    kill(host.read("vandal").trim().parse().unwrap());
    eventually("its label is back", || host.status()["reservations"][0]["pid"] == job.pid);
    let row = host.reservation(job.pid);
    assert_eq!(time(&row["until"]).duration_since(time(&row["since"])).as_mins(), 240);
    job.ask("gpulock run --nonblock true");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_forged_cause_changes_no_outcome() {
    let host = host(1);
    for cause in [r#""TimeLimit""#, r#"{"Preempted":{"by":0}}"#] {
        let mut job = alice(&host, "run").start();
        let (id, keeper) = (job.id(), host.keeper(job.pid));
        // Stopped, so that the forged line comes after the true one.
        stop(keeper);
        let mut cancel = alice(&host, "cancel").arg(&id).spawn();
        let mut bob = bob(&host);
        eventually("the order is given", || bob.ask("stat -c %a held/*.x*") == "5632");
        bob.ask(&format!("printf '\\n%s\\n' '{cause}' | tee held/*.x*"));
        signal(keeper, SIGCONT);
        cancel.exits(0);
        assert_eq!(host.ended(&id)["outcome"], "cancelled");
    }
}

#[test]
#[ignore = "needs root"]
fn invariant_12_planted_statuses_and_results_change_nothing_for_wait() {
    let host = host(2);
    let job = host.accept(alice(&host, "submit --devices 0"));
    let (id, mut bob) = (&job.id, bob(&host));
    let entry = json!({"v": 1, "id": id, "command": "x", "gpus": [], "ids": [], "queued": "2099-01-01T00:00:00Z",
        "started": "2099-01-01T00:00:00Z", "ended": "2099-01-01T00:00:00Z", "outcome": "ok", "exit_status": 0});
    bob.ask(&format!("touch submitted/{id}.0 submitted/{id}.3; alive held/{id}.x1000000000.{}", host.uuid(1)));
    bob.ask(&format!(
        r#"printf '%s\n' '{{"submitted":"{id}","status":0}}' '{entry}' >../../history/history-v1.x.jsonl"#
    ));
    job.exit_with(3);
    host.wait_for(&job).user(ALICE).fails(3);

    bob.ask(&format!("alive submitted/{id}"));
    host.wait_for(&job).user(ALICE).fails(3);
    assert_mentions(&host.wait_for(&job).fails(125), &["forged", "sudo -u"]);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_planted_result_alone_does_not_stop_root_from_reading_the_record() {
    let host = host(1);
    let id = alice(&host, "submit sh -c").arg("exit 3").ok();
    bob(&host).ask(&format!(r#"echo '{{"submitted":"{id}","status":0}}' >../../history/history-v1.x.jsonl"#));
    host.gpulock("wait").arg(&id).fails(3);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_taken_name_does_not_hide_the_place_of_a_users_records() {
    let host = host(1);
    let links = || names_in(host.path("locks/v1")).into_iter().filter(|name| name.starts_with("records."));
    alice(&host, "submit true").ok();
    host.falls_quiet();
    let name = links().next().unwrap();
    std::fs::remove_file(host.path("locks/v1").join(&name)).unwrap();
    bob(&host).ask(&format!("touch {name}"));
    for _ in 0..2 {
        alice(&host, "submit false").ok();
    }
    assert_eq!(links().count(), 2);
    let elsewhere = host.write("elsewhere.toml", "history_dir = '/proc/none'");
    chmod(&elsewhere, 0o644);
    alice(&host, "wait --mine").env("GPULOCK_CONFIG", elsewhere).fails(1);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_names_that_are_taken_first_cost_no_record_and_no_cancel() {
    let host = host(1);
    let name = alices_history_name(&host).replace("history-v1", "jobs").replace(".jsonl", "");
    let mut bob = bob(&host);
    bob.ask(&format!("mkdir -m 777 ../../history/{name}"));
    let job = host.accept(alice(&host, "submit --gpus 0"));
    job.exit_with(3);
    host.wait_for(&job).user(ALICE).fails(3);
    assert_eq!(names_in(host.path("history").join(&name)), [""; 0]);

    eventually("the supervisor has gone", || host.processes() == [bob.pid]);
    bob.ask(&format!("mkdir submitted/{}", job.id));
    alice(&host, "rerun").arg(&job.id).ok();
    job.starts_try(2);
    host.gpulock("cancel").arg(&job.id).ok();
    assert_mentions(&alice(&host, "wait --mine").fails(143), &["cancelled by root"]);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_history_file_that_was_named_first_costs_no_entry() {
    let host = host(1);
    let name = alices_history_name(&host);
    bob(&host).ask(&format!("touch ../../history/{name}; chmod 666 ../../history/{name}"));
    let id = alice(&host, "run").sees("GPULOCK_ID");
    assert_eq!(host.ended(&id)["user"], ALICE.to_string());
    assert_eq!(host.read(&format!("history/{name}")), "");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_label_that_names_anothers_pid_does_not_stop_root_from_cancelling_that() {
    let host = host(2);
    let (mut job, mut bobs) = (alice(&host, "run").start(), host.run("").user(BOB).start());
    stop(host.keeper(bobs.pid));
    let forge = format!(r#"s/"pid":{},/"pid":{},/; s/"pid_started":[0-9]*/"pid_started":null/"#, bobs.pid, job.pid);
    bobs.ask(&format!("sed -i '{forge}' locks/v1/labels/$GPULOCK_ID.held"));
    host.gpulock("cancel").arg(job.pid.to_string()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(bobs.ask("echo alive"), "alive");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_lockfile_that_is_linked_as_a_label_is_not_its_owners_word() {
    let host = host(1);
    let (mut job, mut bystander) = (host.run("").start(), host.shell());
    kill(host.keeper(job.pid));
    let label = format!("labels/{}.held", job.id());
    let mut forged: Value =
        serde_json::from_str(host.read(&format!("locks/v1/{label}")).lines().last().unwrap()).unwrap();
    (forged["job"]["pid"], forged["job"]["pid_started"]) = (json!(bystander.pid), Value::Null);
    bob(&host).ask(&format!("ln -f ../*.lock {label} && echo '{forged}' >{label}"));
    host.gpulock("cancel").arg(job.id()).ok();
    job.dies_of(SIGTERM);
    assert_eq!(bystander.ask("echo alive"), "alive");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_an_owners_file_that_is_moved_or_linked_is_no_status() {
    let host = host(1);
    let job = host.accept(host.submit(""));
    job.starts_try(1);
    let (id, mut bob) = (&job.id, bob(&host));
    bob.ask(&format!("mv labels/{id}.held submitted/{id}.0 && ln ../*.lock submitted/{id}.0.00000000000b"));
    bob.ask("ln ../*.lock ../../history/history-v1.0.x.jsonl");
    job.exit_with(3);
    host.wait_for(&job).fails(3);
    bob.ask(&format!(r#"echo '{{"submitted":"{id}","status":0}}' >../../history/history-v1.0.x.jsonl"#));
    host.wait_for(&job).fails(3);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_label_that_names_no_job_does_not_describe_a_new_one() {
    let host = host(1);
    let mut job = alice(&host, "run").start();
    let label = format!("locks/v1/labels/{}.held", job.id());
    stop(host.keeper(job.pid));
    // As an older version's is, which Bob could have moved here.
    job.ask(&format!(r#"sed -i 's/"id":"[0-9a-f]*",//' {label}"#));
    assert_eq!(host.status()["reservations"][0]["pid"], Value::Null);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_history_name_that_comes_and_goes_costs_no_entry() {
    let host = host(1);
    let name = alices_history_name(&host);
    let mut bob = bob(&host);
    bob.ask(&format!("cd ../../history; touch x; (while :; do mv x {name}; mv {name} x; done 2>/dev/null &)"));
    for _ in 0..10 {
        let id = alice(&host, "run").sees("GPULOCK_ID");
        assert_eq!(host.ended(&id)["user"], ALICE.to_string());
    }
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_flood_of_claims_keeps_no_preemptible_job_from_being_ended() {
    let host = host(1);
    let mut job = alice(&host, "run --preemptible").start();
    let mut bob = bob(&host);
    let link = "for n in range(4000): os.link('x', f'held/{n:012x}.s1.GPU-{n:08x}-0000-0000-0000-000000000000')";
    bob.ask(&format!(r#"alive x; python3 -c "import os; exec(\"{link}\")"; echo | tee held/*.x1*"#));
    alice(&host, "cancel").arg(job.id()).ok();
    job.dies_of(SIGTERM);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_an_owners_socket_that_is_moved_is_no_claim() {
    let host = host(2);
    let mut job = alice(&host, "run --devices 0").start();
    // As with a dead lifeline, opening it fails with ENXIO.
    job.ask(r#"python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind("locks/v1/labels/s")'; chmod 666 locks/v1/labels/s"#);
    bob(&host).ask(&format!("mv labels/s held/{}.x1000000000.{}", job.id(), host.uuid(1)));
    assert_eq!(host.states(), "reserved free");
}

#[test]
#[ignore = "needs root"]
fn invariant_12_an_owners_writable_file_that_is_moved_is_no_history() {
    let host = host(1);
    let name = alices_history_name(&host);
    host.sh("mkdir -m 777 project; touch project/notes; chmod 666 project/notes").user(ALICE).ok();
    let mut bob = bob(&host);
    bob.ask(&format!("cd ../..; mv project/notes history/{name}"));
    let job = host.accept(alice(&host, "submit"));
    job.exit_with(3);
    host.wait_for(&job).user(ALICE).fails(3);
    assert_eq!(host.read(&format!("history/{name}")), "");

    bob.ask(&format!(r#"echo '{{"submitted":"{}","status":0}}' >history/{name}"#, job.id));
    host.wait_for(&job).user(ALICE).fails(3);
    assert_mentions(&host.gpulock("history").exits(0).stderr(), &[&name, "chmod go-w"]);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_name_that_is_taken_while_a_job_runs_does_not_hide_it_at_its_end() {
    let host = host(1);
    let mut job = alice(&host, "run --share 0.75 sh -c").arg("trap '' TERM; exec \"$@\"").arg("sh").start();
    let (id, keeper) = (job.id(), host.keeper(job.pid));
    bob(&host).ask(&format!("mkdir held/{id}.job.closed; true"));
    let _cancel = alice(&host, "cancel").arg(&id).spawn();
    job.says("ending job");
    kill(keeper);
    assert_eq!(host.reservation(job.pid)["id"], id);
}

#[test]
#[ignore = "needs root"]
fn invariant_12_a_namesake_that_can_be_extended_hides_no_failure_from_root() {
    let host = host(2);
    let id = alice(&host, "submit --devices 0 sleep 600").ok();
    let mut bobs = host.run("--devices 1 --time-limit 1h").user(BOB).start();
    let (claim, marks) = (format!("x1000000000.{}", host.uuid(1)), "marks.00000000000b.lock");
    bobs.ask(&format!("cd locks/v1/held; ln $GPULOCK_ID.{claim} {id}.{claim}.00000000000b"));
    bobs.ask(&format!("ln $GPULOCK_ID.marks.lock {id}.{marks}"));
    let said = host.gpulock("extend").arg(&id).arg("1h").exits(0).stderr();
    assert_mentions(&said, &[&format!("{ALICE}'s job of that id was not extended"), "has no time limit"]);
}
