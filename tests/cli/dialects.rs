//! Drivers that answer differently from an H100's, and what their silence may be taken to prove.

use crate::support::*;

fn jetson() -> Host {
    Host::with(vec![Card { name: b"Orin", total_mib: None, has_minor: false, has_prefix: false, ..Card::default() }])
}

fn with_quirk(quirk: &'static str) -> Host {
    let host = Host::new(1);
    host.change(|machine| machine.quirks = vec![quirk]);
    host
}

#[test]
fn old_pages_do_not_make_a_gh200_busy_but_its_processes_do() {
    let host = with_quirk("numa_memory");
    host.change(|machine| machine.cards[0].unowned_mib = 20000);
    assert_eq!([host.states(), host.run("").gets()], ["free", "0"]);
    for (mib, lists) in [(500, COMPUTE), (9000, DESKTOP)] {
        host.change(|machine| machine.clients = vec![(0, i32::MAX, mib, lists)]);
        host.run("").must_wait();
    }
}

#[test]
fn a_gpu_whose_processes_cannot_be_listed_is_never_called_idle() {
    let behind_mps = with_quirk("no_mps_list");
    let server = behind_mps.process_named("nvidia-cuda-mps-server");
    behind_mps.put_on_gpu(0, server.pid);
    for host in [&with_quirk("no_lists"), &jetson(), &behind_mps] {
        let mut shell = host.shell();
        shell.hold("--idle-limit 300ms");
        host.assert_stays_reserved();
        assert!(!host.gpulock("status").ok().contains("not using it"));
        shell.finish();

        let mut job = host.run("--linger 0").start();
        job.background();
        job.finish();
        host.assert_stays_reserved();
    }
}

#[test]
fn drawing_an_unexplained_context_and_a_working_mps_server_are_all_use() {
    let host = Host::new(1);
    let (mut shell, server) = (host.shell(), host.process_named("nvidia-cuda-mps-server"));
    host.put_on_gpu(0, shell.pid);
    shell.hold("--idle-limit 300ms");
    let uses = [(vec![(0, shell.pid, 100, GRAPHICS)], 0), (vec![], 900), (vec![(0, server.pid, 20000, COMPUTE)], 0)];
    for (clients, unowned) in uses {
        host.change(|machine| (machine.clients, machine.cards[0].unowned_mib) = (clients, unowned));
        host.assert_stays_reserved();
    }
}

#[test]
#[ignore = "needs root and pid namespaces"]
fn in_a_container_an_empty_list_needs_the_memory_to_vouch_for_it() {
    let host = with_quirk("empty_lists");
    let mut shell = host.call("unshare --pid --fork --mount-proc --kill-child").start();
    host.put_on_gpu(0, 1);
    shell.hold("--idle-limit 300ms");
    host.assert_stays_reserved();
    // The older call's figure has no exact zero, so it vouches for nothing.
    host.change(|machine| machine.quirks.push("failing_v2"));
    host.assert_stays_reserved();
    host.change(|machine| (machine.quirks, machine.clients) = (vec![], vec![]));
    host.run("true").ok();
}

#[test]
fn a_thread_in_the_list_stands_for_its_process() {
    let host = Host::new(1);
    let (sender, receiver) = std::sync::mpsc::channel::<()>();
    let (told, thread) = std::sync::mpsc::channel();
    let worker = std::thread::spawn(move || told.send(nix::unistd::gettid().as_raw()).map(|()| receiver.recv()));
    host.put_on_gpu(0, thread.recv().unwrap());
    let pid = std::process::id();

    host.gpulock(&format!("hold --nonblock --idle-limit 300ms --pid {pid}")).ok();
    let process = &host.status()["gpus"][0]["processes"][0];
    assert_eq!([&process["pid"], &process["outside"]], [&json!(pid), &json!(false)]);
    host.assert_stays_reserved();
    drop(sender);
    assert!(worker.join().is_ok());
}

#[test]
fn an_older_call_serves_where_the_newer_one_fails() {
    let host = with_quirk("failing_v2");
    assert_eq!(host.run("").gets(), "0");
    assert_eq!(host.status()["gpus"][0]["memory_total_mib"], 81559);
    host.put_on_gpu(0, i32::MAX);
    assert_eq!(host.states(), "busy");
}

#[test]
fn a_uuid_without_a_prefix_keeps_its_lockfile_and_gains_one_in_the_mask() {
    let host = jetson();
    let uuid = host.uuid(0);
    for name in [&uuid, &uuid[..8], &uuid.to_uppercase(), &format!("GPU-{uuid}")] {
        assert_eq!(host.run("--touch --devices").arg(name).gets(), "0", "{name}");
    }
    let mut job = host.run("--uuid").start();
    assert_eq!([job.var(MASK), job.var("GPULOCK_UUIDS")], [format!("GPU-{uuid}"), uuid.clone()]);
    assert_eq!(job.ask("gpulock run --nonblock printenv GPU_ASSIGNED_ID"), "0");
    assert!(host.is_locked(0));

    host.change(|machine| machine.error = VERSION_MISMATCH);
    assert_mentions(&host.gpulock("setup --print").ok(), &[&format!("{uuid}.lock")]);
}

#[test]
fn a_mig_slice_can_be_named_by_its_instances() {
    let slice = Card { total_mib: Some(9728), parent: Some(0), ..Card::default() };
    let host = Host::with(vec![Card { mig: true, ..Card::default() }, slice.clone(), slice]);
    let name = |instances| format!("MIG-{}/{instances}", host.uuid(0));
    assert_eq!(host.run("").env(MASK, name("2/0")).gets(), "0:1");
    assert_eq!(host.run("--devices").arg(name("1/0")).gets(), "0:0");
    for instances in ["3/0", "2/1", "2", "2/0/0"] {
        assert_mentions(&host.run("").env(MASK, name(instances)).refused(), &["shows no GPU"]);
    }
}

#[test]
fn the_toolkits_stub_is_never_loaded_for_the_touch() {
    let host = Host::new(1);
    host.add_cuda_stub();
    assert_eq!(host.run("--touch").gets(), "0");
    assert_eq!(names_in(host.path("lib/contexts")).len(), 1);
}

#[test]
fn a_fault_of_the_host_is_not_blamed_on_the_request_or_a_card() {
    let host = with_quirk("no_fabric");
    let complaint = host.run("--touch").refused();
    assert_mentions(&complaint, &["802", "fabric manager"]);
    assert!(!complaint.contains("request"), "{complaint}");
    host.change(|machine| machine.quirks = vec!["no_uvm"]);
    let _holder = host.run("").start();
    assert_mentions(&host.run("--touch").refused(), &["999", "nvidia_uvm"]);
    host.change(|machine| machine.error = NOT_LOADED);
    assert_mentions(&host.run("").refused(), &["stub", "LD_LIBRARY_PATH"]);
}
