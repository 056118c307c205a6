#!/usr/bin/env python3
"""Measures gpulock. Each time is set against a baseline taken in the same run, in alternating rounds.

    cargo build --release && tests/bench/bench.py [--binary PATH] [--tmp DIR] [WORK ...]

reslock, gpurun (see requirements.txt) and GNU parallel's sem are measured too, where they are on PATH. So are
task-spooler's tsp, and pueue.
Exits 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bookings import booked_launch, drain_end
from harness import ROOT, Bench, cost, end, proc_field
from sweeps import chain, other_queues, sweep


def launch(bench: Bench) -> None:
    def measure(prefix: list[str]) -> float:
        return bench.seconds([*prefix, "true"])

    bench.compare("launch against flock", measure, bench.simulated(8), ["flock", "lock"], 1000, 2, bench.rivals(8))


def hand_off(bench: Bench, crowd: int = 0, settling: float = 0.15) -> None:
    env = bench.stand_in_driver()

    def measure(prefix: list[str]) -> float:
        holder = bench.holder(prefix, env=env)
        waiter = bench.spawn([*prefix, "echo", "next"], env=env, stdout=subprocess.PIPE)
        # Time to settle into waiting. The rivals poll, so theirs varies, to catch them at any phase.
        time.sleep(settling if prefix[0] in (bench.gpulock, "flock") else 1.5 + time.time() % 0.5)
        assert waiter.poll() is None, f"{prefix} did not wait"
        start = time.perf_counter()
        bench.end_holder()
        assert b"next\n" in waiter.stdout, prefix
        gap = time.perf_counter() - start
        holder.wait()
        waiter.stdout.read()
        waiter.wait()
        return gap

    what = f"hand-off against flock{f', beside {crowd} processes' if crowd else ''}"
    what += ", from a measured job" if settling > 1 else ""
    bench.compare(what, measure, [bench.gpulock, "run"], ["flock", "lock"], 60, 2.5, {} if crowd else bench.rivals(1))


def crowded_hand_off(bench: Bench) -> None:
    crowd = [bench.spawn(["sleep", "600"]) for _ in range(2000)]
    try:
        hand_off(bench, len(crowd))
    finally:
        end(crowd)


def measured_hand_off(bench: Bench) -> None:
    """The job has had its first reading, so it has a helper and figures to write."""
    hand_off(bench, settling=1.3)


def measuring(bench: Bench) -> None:
    """Eight jobs, in their first seconds and once they are read at the usual pace. Then all are idle past a limit."""
    env = bench.stand_in_driver(8)
    for what, limit, pauses in [("measuring eight jobs", "1h", [0, 15]), ("eight that would give way", "1m", [62])]:
        argv = [bench.gpulock, "run", "--reclaim-after", limit, "sleep", "600"]
        jobs = [bench.spawn(argv, env=env) for _ in range(8)]
        try:
            for pause in pauses:
                time.sleep(pause)
                bench.judge(f"{what}, after a pause of {pause} s", bench.idle_share_of_a_core() * 100, 1, "% of a core")
        finally:
            end(jobs)


def batch(bench: Bench) -> None:
    def measure(prefix: list[str]) -> float:
        xargs = f"xargs -P {100 if prefix else 8} -I @ {' '.join(prefix)} sleep 0.08"
        return bench.seconds(["sh", "-c", f"seq 100 | {xargs}"])

    bench.compare("100 tasks against xargs -P 8", measure, bench.simulated(8), [], 5, 1.12, bench.rivals(8))


def queue_of(bench: Bench, length: int) -> tuple[float, float, float]:
    """The idle waiters' share of a core, their MiB each, and the seconds to serve each."""
    holder = bench.holder(bench.simulated(4, "--gpus", "all"))
    waiters = [bench.spawn(bench.simulated(4, "true")) for _ in range(length)]
    while len(bench.status(4)["queue"]) < length:
        time.sleep(0.1)

    def cpu_seconds() -> float:
        return sum(int(Path(f"/proc/{waiter.pid}/schedstat").read_text().split()[0]) for waiter in waiters) / 1e9

    time.sleep(1)
    before = cpu_seconds()
    time.sleep(6)
    idle = (cpu_seconds() - before) / 6
    mib = statistics.mean(proc_field(waiter.pid, "smaps_rollup", "Pss") for waiter in waiters) / 1024
    start = time.perf_counter()
    bench.end_holder()
    assert all(job.wait() == 0 for job in [holder, *waiters])
    return idle, mib, (time.perf_counter() - start) / length


def waiters(bench: Bench) -> None:
    (_, _, short), (idle, mib, long) = queue_of(bench, 100), queue_of(bench, 1000)
    bench.judge("1,000 idle waiters' share of a core", idle * 100, 5, "%")
    bench.judge("each waiter's memory (PSS)", mib, 1, " MiB")
    bench.judge("cost of a job, 1,000 waiting against 100", long / short, 2, "x", f"{long * 1e3:.2f} ms a job")


def records(bench: Bench) -> None:
    """One `submit`, on a tmpfs and on a disk, and a list of 10,000 records."""
    # An ordinary login has about this much in its variables, and each record holds them all.
    env = {**bench.env, "GPULOCK_SIMULATE": "1", **{f"VARIABLE_{n}": "x" * 100 for n in range(50)}}
    submit = [bench.gpulock, "submit", "--log", "/dev/null", "true", "train.py", "--config", "base.yaml", "--lr", "0.1"]

    def one_submit(env: dict[str, str]) -> float:
        seconds = bench.seconds(submit, env=env)
        bench.seconds([bench.gpulock, "wait", "--mine"], env=env)
        return seconds

    # The build folder is on a disk.
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as disk:
        (bench.folder / "disk.toml").write_text(f'history_dir = "{disk}"\n')
        on_disk = {**env, "GPULOCK_CONFIG": str(bench.folder / "disk.toml"), "GPULOCK_DIR": str(bench.folder / "other")}
        pairs = [(one_submit(env), one_submit(on_disk)) for _ in range(200)]
        time.sleep(1)
    in_memory, flushed = (statistics.median(side) * 1e3 for side in zip(*pairs))
    bench.judge("submit", in_memory, 10, " ms", f"{flushed:.2f} ms with the record on a disk")

    [folder] = bench.folder.glob("jobs.*")
    files = list(folder.glob("?" * 12))
    record = files[0].read_text()
    for number in range(10_000 - len(files)):
        copy = folder / f"{number:012x}"
        copy.write_text(record.replace(files[0].name, copy.name))
        copy.chmod(0o600)
    for options in ([], ["--json"]):
        seconds, mib = cost(bench, ["jobs", *options], env=env)
        bench.judge(" ".join(["10,000 records in jobs", *options]), seconds, 0.5, " s")
        bench.judge("memory for that list", mib, 100, " MiB")
    listed = bench.spawn([bench.gpulock, "jobs", "--json"], env=env, stdout=subprocess.PIPE).communicate()[0]
    assert len(json.loads(listed)["jobs"]) == 10_000
    bench.judge("submit beside them", statistics.median(one_submit(env) for _ in range(20)) * 1e3, 10, " ms")


def unlike(bench: Bench) -> None:
    """300 waiters that each want something else, with 256 descriptors each."""
    pools = [pool for size in range(1, 9) for pool in itertools.combinations(range(8), size)]
    shapes = [(",".join(map(str, pool)), count) for pool in pools for count in range(1, len(pool) + 1)]

    def queue(requests: list[tuple[str, int]]) -> tuple[float, float]:
        holder = bench.holder(bench.simulated(8, "--gpus", "all"))
        argvs = [bench.simulated(8, "--devices", pool, "--gpus", str(count), "true") for pool, count in requests]
        jobs = [bench.spawn(["prlimit", "--nofile=256", *argv]) for argv in argvs]
        while len(bench.status(8)["queue"]) < len(jobs):
            time.sleep(0.1)
        idle, start = bench.idle_share_of_a_core(), time.perf_counter()
        bench.end_holder()
        assert all(job.wait() == 0 for job in [holder, *jobs])
        return idle, time.perf_counter() - start

    (_, alike), (idle, mixed) = queue([("0-7", 4)] * 300), queue(random.Random(1).sample(shapes, 300))
    bench.judge("300 different idle waiters' share of a core", idle * 100, 5, "%")
    bench.judge("time to serve them, against 300 alike", mixed / alike, 10, "x", f"{mixed:.2f} s")


def lab_day(bench: Bench) -> None:
    """A day on 8 GPUs, shrunk to seconds: one user's sweep, another's large jobs, and three visitors."""
    if os.geteuid() != 0:
        print("a lab's day: not measured, as several users need root")
        return
    bench.folder.chmod(0o1777)
    rng, sweeper, trainer = random.Random(2), 61001, 61002
    # Each is an arrival, a user, a number of GPUs and a length.
    tasks = [(0.004 * at, sweeper, 1, 5.0 if rng.random() < 0.1 else 0.25) for at in range(160)]
    tasks += [(1 + 2.5 * at, trainer, 8 if at % 2 else 4, 0.3) for at in range(4)]
    tasks += [(rng.uniform(1, 10), rng.randint(61003, 61005), 1, 0.2) for _ in range(20)]
    began, jobs = time.time(), []
    for arrival, user, gpus, length in sorted(tasks):
        time.sleep(max(0, began + arrival - time.time()))
        request = bench.simulated(8, "--gpus", str(gpus), "--time-limit", f"{2 * length + 0.3:.2f}")
        argv = [*request, "sh", "-c", f"date +%s.%N; exec sleep {length}"]
        jobs.append((time.time(), user, length, bench.spawn(argv, user=user, group=user, stdout=subprocess.PIPE)))
    ran = [(user, arrived, float(job.communicate()[0]), length) for arrived, user, length, job in jobs]

    visitors = statistics.mean(start - arrived for user, arrived, start, _ in ran if user > trainer)
    large = max(start - arrived for user, arrived, start, _ in ran if user == trainer)
    span = max(start + length for _, _, start, length in ran) - began
    use = sum(gpus * length for _, _, gpus, length in tasks) / 8 / span
    bench.judge("a lab's day: visitors' mean wait", visitors, 1.5, " s")
    bench.judge("longest wait for several GPUs", large, 9, " s")
    bench.judge("GPUs' idle time", 100 * (1 - use), 22, "%")


def keeper(bench: Bench) -> None:
    """That of a hold, through the stand-in driver: the largest kind."""
    env = bench.stand_in_driver()
    held = bench.spawn(["sleep", "60"])
    bench.seconds([bench.gpulock, "hold", "--pid", str(held.pid)], env=env)
    status = bench.spawn([bench.gpulock, "status", "--json"], env=env, stdout=subprocess.PIPE).communicate()[0]
    pid = json.loads(status)["reservations"][0]["keeper_pid"]
    time.sleep(2)
    bench.judge("a keeper's private memory", proc_field(pid, "smaps_rollup", "Anonymous") / 1024, 1, " MiB")
    end([held])


def shares(bench: Bench) -> None:
    env = bench.stand_in_driver()
    argv = [bench.gpulock, "run", "--share", "0.004", "sh", "-c", "echo; exec sleep 600"]
    jobs = [bench.spawn(argv, env=env, stdout=subprocess.PIPE) for _ in range(200)]
    try:
        assert all(job.stdout.readline() for job in jobs)
        bench.list_on_gpu([job.pid for job in jobs])
        usage = os.wait4(bench.spawn([bench.gpulock, "status"], env=env).pid, 0)[2]
        bench.judge("status of 200 shares, CPU time", usage.ru_utime + usage.ru_stime, 0.5, " s")
    finally:
        end(jobs)


def lingering(bench: Bench) -> None:
    env = bench.stand_in_driver()
    argv = [bench.gpulock, "run", "--share", "0.004", "sh", "-c", "sleep 600 >&- & echo $!"]
    workers = [int(bench.spawn(argv, env=env, stdout=subprocess.PIPE).communicate()[0]) for _ in range(100)]
    try:
        bench.list_on_gpu(workers[:50])
        bench.judge("100 lingering shares, half of them on the GPU", bench.idle_share_of_a_core() * 100, 5, "%")
    finally:
        for worker in workers:
            os.kill(worker, signal.SIGKILL)


def history(bench: Bench) -> None:
    bench.seconds(bench.simulated(8, "--note", "a note", "true"))
    time.sleep(0.5)
    [file] = bench.folder.glob("simulated-v1.*")
    lines = [json.loads(line) for line in file.read_text().splitlines() if line]
    # A million measured jobs of long ago, in files of the usual size, beside the one that has just run.
    old = {key: "2020-01-01T00:00:00Z" for key in ("queued", "started", "ended", "last_seen")}
    lines = [{key: value and old.get(key, value) for key, value in line.items()} for line in lines]
    used = [{"gpu": lines[0]["gpus"][0], "utilization": 87.5, "peak_memory_mib": 20000, "idle_seconds": 12.5}]
    figures = {"use_of": "ID", "started": old["started"], "use": used}
    lines = [{**lines[0], "id": "ID"}, figures, {**lines[1], "id": "ID", "use": used}]
    job = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    for part in range(100):
        aside = file.with_suffix(f".{part:012x}.jsonl")
        aside.write_text("".join(job.replace('"ID"', f'"{part << 20 | number:012x}"') for number in range(10_000)))
        os.utime(aside, (1577836800, 1577836800))

    recent, _ = cost(bench, ["history", "--simulate", "8", "--since", "1h"])
    summing, memory = cost(bench, ["history", "--simulate", "8", "--by", "user"])
    bench.judge("the last hour of a million history entries", recent, 0.5, " s")
    bench.judge("summing a million history entries", summing, 10, " s")
    bench.judge("memory for that sum", memory, 150, " MiB")


def real_gpu(bench: Bench) -> None:
    if not shutil.which("nvidia-smi"):
        print("launch on a real GPU: not measured, as there is no nvidia-smi")
        return
    env = {**os.environ, **bench.env}
    ours, query = [bench.gpulock, "run", "true"], ["nvidia-smi", "--query-compute-apps=pid", "--format=csv"]
    bench.compare("real launch against nvidia-smi", lambda argv: bench.seconds(argv, env=env), ours, query, 30, 1.5)


def main() -> int:
    in_order = (
        launch,
        hand_off,
        crowded_hand_off,
        measured_hand_off,
        batch,
        waiters,
        records,
        sweep,
        chain,
        other_queues,
        unlike,
        lab_day,
    )
    in_order += (booked_launch, drain_end, keeper, measuring, shares, lingering, history, real_gpu)
    works = {work.__name__: work for work in in_order}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"default: {' '.join(works)}")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/gpulock")
    parser.add_argument("--tmp", default="/dev/shm", help="where the locks go; the default is a tmpfs, as /run is")
    args = parser.parse_args()
    if unknown := set(args.works) - set(works):
        parser.error(f"unknown work: {', '.join(unknown)}")
    missed = False
    for name in args.works or works:
        with tempfile.TemporaryDirectory(prefix="gpulock-bench.", dir=args.tmp) as folder:
            bench = Bench(args.binary, Path(folder))
            works[name](bench)
            missed |= bench.missed
            # The last keepers may still be writing their history.
            time.sleep(2)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
