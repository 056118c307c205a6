//! Which GPUs a job gets: ones that have room for it, and that are wired to each other.

use crate::support::*;

const PIX: i32 = 10;
const PHB: i32 = 30;
const NODE: i32 = 40;
const SYS: i32 = 50;

/// Each pair's PCIe level and NVLinks. -1 is links to a switch.
fn wired(gpus: usize, numa: fn(usize) -> i32, link: fn(usize, usize) -> (i32, i32)) -> Host {
    let host = Host::with((0..gpus).map(|gpu| Card { numa: numa(gpu), ..Card::default() }).collect());
    let pairs = (0..gpus).flat_map(|b| (0..b).map(move |a| (a, b)));
    host.change(|machine| machine.links = pairs.map(|(a, b)| (a, b, link(a, b).0, link(a, b).1)).collect());
    host
}

fn bridged() -> Host {
    wired(4, |_| 0, |a, b| (SYS, if a / 2 == b / 2 { 12 } else { 0 }))
}

fn with_use(mib: &[i32]) -> Host {
    Host::with(mib.iter().map(|mib| Card { unowned_mib: *mib, ..Card::default() }).collect())
}

#[test]
fn a_dgx_1_gives_its_double_links_and_its_quads() {
    // The hybrid cube-mesh of eight V100s.
    let host = wired(
        8,
        |gpu| gpu as i32 / 4,
        |a, b| {
            let is = |pairs: [(usize, usize); 8]| i32::from(pairs.contains(&(a, b)));
            let single = is([(0, 1), (0, 2), (1, 3), (2, 6), (3, 7), (4, 5), (4, 6), (5, 7)]);
            let double = is([(0, 3), (0, 4), (1, 2), (1, 5), (2, 3), (4, 7), (5, 6), (6, 7)]);
            (
                if a / 2 == b / 2 {
                    PIX
                } else if a / 4 == b / 4 {
                    PHB
                } else {
                    SYS
                },
                single + 2 * double,
            )
        },
    );
    assert_eq!([host.run("--gpus 2").gets(), host.run("--gpus 4").gets()], ["2,3", "0,1,2,3"]);
    let _job = host.run("--devices 2").start();
    assert_eq!([host.run("--gpus 2").gets(), host.run("--gpus 4").gets()], ["6,7", "4,5,6,7"]);
}

#[test]
fn on_an_nvswitch_host_every_set_is_as_good_but_for_pcie() {
    let host = wired(8, |_| 0, |a, b| (if a / 2 == b / 2 { PIX } else { NODE }, -1));
    let _job = host.run("").start();
    assert_eq!(["", "--gpus 2", "--gpus 3"].map(|request| host.run(request).gets()), ["1", "2,3", "1,2,3"]);
}

#[test]
fn a_two_socket_pcie_host_keeps_a_job_on_one_socket() {
    let by_pcie = wired(8, |_| 0, |a, b| (if a / 4 == b / 4 { NODE } else { SYS }, 0));
    let by_numa_alone = wired(8, |gpu| gpu as i32 / 4, |_, _| (SYS, 0));
    for host in [by_pcie, by_numa_alone] {
        let _job = host.run("--devices 1").start();
        assert_eq!(["", "--gpus 3", "--gpus 4"].map(|request| host.run(request).gets()), ["0", "0,2,3", "4,5,6,7"]);
    }
}

#[test]
fn a_linked_pair_is_given_whole_and_spared_but_never_waited_for() {
    let host = bridged();
    host.put_on_gpu(2, i32::MAX);
    assert_eq!(host.run("").gets(), "3");
    host.clear_gpus();
    let _first = host.run("--devices 0").start();
    assert_eq!(["--gpus 2", "--gpus 2 --devices 1,2,3"].map(|request| host.run(request).gets()), ["2,3", "1,2"]);
    let _second = host.run("--devices 3").start();
    assert_eq!(host.run("--gpus 2").gets(), "1,2");
}

#[test]
fn links_are_asked_for_once_and_only_where_there_is_a_choice() {
    let host = bridged();
    let memos = || host.sh("find locks -name 'links.*' -exec cat {} +").ok();
    for request in ["--gpus all", "--devices 1", "--gpus 2 --devices 0-3"] {
        host.run(request).gets();
    }
    assert_eq!(memos(), "");
    let _first = host.run("--devices 0").start();
    assert_eq!(host.run("--gpus 2").gets(), "2,3");
    host.change(|machine| machine.links.clear());
    assert_eq!(host.run("--gpus 2").gets(), "2,3");

    // As after a reboot, on a folder that outlasts one.
    host.sh("sed -i 's/\"boot\":\"/&x/' locks/v1/labels/links.*").ok();
    assert_eq!(host.run("--gpus 2").gets(), "1,2");
}

#[test]
fn under_cgroups_the_links_follow_the_cards() {
    let host = bridged();
    assert_eq!(host.run("--gpus 2").gets(), "0,1");
    host.change(|machine| machine.cards[0].error = NO_PERMISSION);
    assert_eq!(host.run("--gpus 2").sees("GPULOCK_UUIDS"), format!("{},{}", host.uuid(2), host.uuid(3)));
}

#[test]
fn invariant_12_links_that_hang_or_are_forged_cost_only_the_preference() {
    let host = bridged();
    let _first = host.run("--devices 0").start();
    host.change(|machine| machine.hang = Some("links"));
    assert_eq!(host.run("--gpus 2").gets(), "1,2");
    host.change(|machine| machine.hang = None);
    assert_eq!(host.run("--gpus 2").gets(), "1,2", "it is not asked again at once");

    for pairs in ["", "/w==", "////////////////"] {
        let links = json!({"gpus": [host.uuid(0), host.uuid(1), host.uuid(1), "GPU-9"], "pairs": pairs});
        let name = names_in(host.path("locks/v1/labels")).into_iter().find(|name| name.starts_with("links")).unwrap();
        let name = format!("locks/v1/labels/{name}");
        let mut memo: Value = serde_json::from_str(host.read(&name).lines().last().unwrap()).unwrap();
        memo["links"] = links;
        host.write(&name, memo.to_string());
        assert_eq!(host.run("--gpus 2").gets(), "1,2");
    }
}

#[test]
fn a_share_passes_over_a_card_that_has_no_room() {
    let host = Host::new(2);
    let (first, stranger) = (host.run("--share 5G").start(), host.shell());
    for pid in [first.pid, stranger.pid, i32::MAX] {
        host.change(|machine| machine.clients = vec![(0, pid, 75000, COMPUTE)]);
        assert_eq!(host.run("--share 40G").gets(), "1");
        assert_mentions(&host.run("--share 40G --devices 0").must_wait(), &["short of memory"]);
    }
    // A share's own use is not counted twice, and a little other use not at all.
    host.change(|machine| machine.clients = vec![(0, first.pid, 4000, COMPUTE), (0, stranger.pid, 1500, COMPUTE)]);
    assert_eq!(host.run("--share 80G").gets(), "0");
}

#[test]
fn ignore_busy_takes_an_idle_card_and_then_the_emptiest() {
    let host = with_use(&[78000, 30000, 0]);
    assert_eq!(
        ["", "--gpus 2", "--gpus 1 --devices 0,2"].map(|it| host.run("--ignore-busy").words(it).gets()),
        ["2", "1,2", "0"]
    );
    let _job = host.run("").start();
    assert_eq!(["--share 20G", "--share 70G"].map(|share| host.run("--ignore-busy").words(share).gets()), ["1", "1"]);
}

#[test]
fn free_memory_is_found_beside_outsiders_on_the_emptiest_card() {
    let host = with_use(&[70000, 30000, 3000]);
    assert_eq!(host.run("--free-memory 20G").gets(), "2");
    assert_eq!(host.run("--free-memory 20G --gpus 1 --devices 0-2").gets(), "1");
    let mut job = host.run("--free-memory 40G").start();
    assert_eq!([job.gpus(), host.run("--free-memory 20G").gets()], ["2", "1"], "a promise counts as use");
    assert_eq!(host.states(), "busy busy shared");
    for request in ["900G", "0", "20", "-1G", "20G --share 0.5"] {
        assert_mentions(&host.run("--free-memory").words(request).refused(), &["--free-memory"]);
    }
}

#[test]
fn memory_that_is_promised_is_not_promised_again() {
    let host = with_use(&[30000]);
    let mut racers = [(); 6].map(|()| host.run("--free-memory 30G").submit());
    eventually("all but one wait", || host.queue().len() == 5 && racers.iter().any(Job::has_started));
    assert_eq!(racers.iter().filter(|job| job.has_started()).count(), 1);

    let first = racers.iter().position(Job::has_started).unwrap();
    host.change(|machine| machine.clients = vec![(0, racers[first].pid, 28000, COMPUTE)]);
    assert_eq!(host.run("--free-memory 15G --priority 1").gets(), "0", "what it has allocated counts once");
    host.change(|machine| machine.cards[0].unowned_mib = 0);
    eventually("a second starts", || racers.iter().filter(|job| job.has_started()).count() == 2);
    racers[first].finish();
}

#[test]
fn one_that_waits_for_an_outsiders_memory_holds_nobody_up() {
    let host = with_use(&[50000]);
    let _large = host.enqueue(host.run("--free-memory 60G"));
    assert_eq!(host.run("--free-memory 10G").gets(), "0");
}

#[test]
fn one_that_an_outsider_blocks_keeps_no_room_beside_a_share() {
    let host = with_use(&[30000]);
    let _share = host.run("--free-memory 30G").start();
    let _large = host.enqueue(host.run("--free-memory 60G"));
    assert_eq!(host.run("--free-memory 10G").gets(), "0");
}

#[test]
fn a_share_follows_the_order_of_devices() {
    let host = Host::new(2);
    let _first = host.run("--share 0.2").start();
    assert_eq!(["", "--gpus 1 --devices 1,0"].map(|it| host.run("--share 0.2").words(it).gets()), ["0", "1"]);
}

#[test]
fn links_that_hung_are_asked_for_again_after_a_pause() {
    let host = bridged();
    let _first = host.run("--devices 0").start();
    host.change(|machine| machine.hang = Some("links"));
    assert_eq!(host.run("--gpus 2").gets(), "1,2");
    host.change(|machine| machine.hang = None);
    // The question's age is what counts, and the host may not have been up long enough to move it back.
    host.sh(r#"sed -i 's/"asked":{"secs":/&1000/' locks/v1/labels/links.*"#).ok();
    assert_eq!(host.run("--gpus 2").gets(), "2,3");
}

#[test]
fn all_36_links_of_a_card_count() {
    let host = Host::new(4);
    host.change(|machine| machine.links = vec![(0, 1, 50, 22), (2, 3, 50, 36)]);
    assert_eq!(host.run("--gpus 2").gets(), "2,3");
}

#[test]
fn the_gpu_of_an_expired_hold_goes_last_while_its_process_has_the_mask() {
    let host = Host::new(2);
    let expire = |request: &str| {
        let mut shell = host.shell();
        shell.hold(&format!("--devices 0 {request}"));
        eventually("the hold expires", || host.states() == "free free");
        assert_eq!([host.run("").gets(), host.run("--gpus 2").gets()], ["1", "0,1"], "{request}");
        assert_eq!(host.run("--gpus 1 --devices 0,1").gets(), "0", "the order given decides");
        shell
    };
    expire("--time-limit 100ms").finish();
    assert_eq!(host.run("").gets(), "0");
    let mut shell = expire("--idle-limit 100ms");
    shell.ask(r#"eval "$(gpulock release)""#);
    assert_eq!(host.run("").gets(), "0");
}
