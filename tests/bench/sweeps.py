"""The benchmark's long queues: a sweep, a chain, and the same sweep in two other tools."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import Bench, cost, proc_field

GPUS = 8
# How many jobs count as the head of a queue.
HEAD = 399
PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Tool:
    """The command lines of one queue that runs 8 jobs at a time."""

    submit: list[str]
    wait: list[str]


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Makes every detached process our child, so that its processor time is counted when it ends."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)


def descendants(pid: int) -> list[int]:
    children = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            children += map(int, (task / "children").read_text().split())
    return children + [below for child in children for below in descendants(child)]


def cpu_seconds() -> float:
    """Of all processes that have been below this one. Call it when they are idle."""
    time.sleep(1)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    total = usage.ru_utime + usage.ru_stime
    for pid in descendants(os.getpid()):
        with contextlib.suppress(OSError):
            total += (
                sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{pid}").glob("task/*/schedstat")) / 1e9
            )
            # The time of the children that it has reaped.
            total += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")")[-1].split()[13:15])) / 100
    return total


def submit_many(bench: Bench, tool: Tool, count: int, words: str = "true") -> tuple[float, float]:
    """The seconds, and the processor's seconds, for each job of a shell loop."""
    before = cpu_seconds()
    seconds = bench.seconds(
        ["sh", "-c", f'for _ in $(seq {count}); do id=$("$@" {words}) || exit; done', "sh", *tool.submit]
    )
    return seconds / count, (cpu_seconds() - before) / count


def footprint() -> tuple[int, float]:
    """How many processes are below this one, and their memory (PSS) in MiB."""
    pids = descendants(os.getpid())
    return len(pids), sum(proc_field(pid, "smaps_rollup", "Pss") for pid in pids) / 1024


def drain(bench: Bench, tool: Tool, count: int) -> tuple[float, float]:
    """Ends the job that blocks the queue. Returns the seconds, and the processor's seconds, for each job."""
    before, start = cpu_seconds(), time.perf_counter()
    bench.end_holder()
    bench.seconds(tool.wait)
    return (time.perf_counter() - start) / count, (cpu_seconds() - before) / count


def blocked_gpulock(bench: Bench, gpus: int = GPUS) -> Tool:
    bench.holder(bench.simulated(gpus, "--gpus", "all"))
    gpulock = [bench.gpulock, "--simulate", str(gpus)]
    return Tool([*gpulock, "submit", "--log", "/dev/null"], [*gpulock, "wait", "--mine"])


def clear(bench: Bench, gpus: int = GPUS) -> None:
    bench.seconds([bench.gpulock, "--simulate", str(gpus), "jobs", "--clear"])


def report(name: str, bench: Bench, tool: Tool, count: int) -> None:
    """Prints what a sweep of so many jobs costs."""
    submit_many(bench, tool, count - 50)
    (_, submit), (processes, mib) = submit_many(bench, tool, 50), footprint()
    seconds, cpu = drain(bench, tool, count)
    print(
        f"{name}, {count} jobs: {processes} processes in {mib:.0f} MiB; one more submit takes {submit * 1e3:.1f} ms of CPU, "
        f"and a job {cpu * 1e3:.1f} ms ({seconds * 1e3:.1f} ms by the clock)",
        flush=True,
    )


def fill_behind_a_stop(bench: Bench, tool: Tool, count: int) -> tuple[float, float, float]:
    """Queues so many jobs. The one after the `HEAD` blocks the queue again.

    Returns the seconds for each of the first 100 submits and of the last 100, and the processor's for the last.
    """
    first, _ = submit_many(bench, tool, 100)
    submit_many(bench, tool, HEAD - 100)
    submit_many(bench, tool, 1, f"--gpus all {bench.folder}/holder")
    if count > HEAD + 101:
        submit_many(bench, tool, count - HEAD - 101)
    return first, *submit_many(bench, tool, 100)


def run_the_head(bench: Bench) -> float:
    """The processor's seconds for each job before the stop."""
    before = cpu_seconds()
    bench.end_holder()
    (bench.folder / "started").read_text()
    return (cpu_seconds() - before) / HEAD


def sweep(bench: Bench) -> None:
    with adopting_orphans():
        for count in (100, 500):
            report("gpulock", bench, blocked_gpulock(bench), count)
            clear(bench)
        tool = blocked_gpulock(bench)
        fill_behind_a_stop(bench, tool, 500)
        short = run_the_head(bench)
        drain(bench, tool, 100)
        clear(bench)

        tool = blocked_gpulock(bench)
        first, last, last_cpu = fill_behind_a_stop(bench, tool, 5000)
        processes, mib = footprint()
        assert len(bench.status(GPUS)["queue"]) == 5000
        bench.judge("processes for 5,000 queued jobs", processes, 400, "")
        bench.judge("their memory (PSS)", mib, 250, " MiB")
        detail = f"{last * 1e3:.1f} ms against {first * 1e3:.1f} ms; {last_cpu * 1e3:.1f} ms of CPU"
        bench.judge("the last submits against the first", last / first, 1.5, "x", detail)
        for command in (["status"], ["status", "--json"], ["jobs"]):
            bench.judge(" ".join(command), cost(bench, ["--simulate", str(GPUS), *command])[0], 0.5, " s")
        bench.judge("a colleague's run, until it has its answer", colleagues_run(bench) * 1e3, 500, " ms")
        long = run_the_head(bench)
        # The target is no more. A tenth is allowed for noise.
        bench.judge("a job's CPU at the head of 5,000 against 500", long / short, 1.1, "x", f"{long * 1e3:.1f} ms")
        seconds, cpu = drain(bench, tool, 5000 - HEAD)
        print(f"the rest: a job takes {cpu * 1e3:.1f} ms of CPU ({seconds * 1e3:.1f} ms by the clock)", flush=True)


def colleagues_run(bench: Bench) -> float:
    """Without root, the colleague is the same user."""
    bench.folder.chmod(0o1777)
    user = {"user": 61001, "group": 61001} if os.geteuid() == 0 else {}
    start = time.perf_counter()
    assert bench.spawn(bench.simulated(GPUS, "--nonblock", "true"), **user).wait() == 75
    return time.perf_counter() - start


def chain(bench: Bench) -> None:
    """300 jobs on one GPU, each after the one before."""
    times = []
    with adopting_orphans():
        for words in ("true", "${id:+--after $id} true"):
            tool = blocked_gpulock(bench, gpus=1)
            submit_many(bench, tool, 300, words)
            times.append(drain(bench, tool, 300)[0])
            clear(bench, gpus=1)
    bench.judge(
        "a chain of 300 against 300 independent jobs", times[1] / times[0], 3, "x", f"{times[1] * 1e3:.1f} ms a job"
    )


def other_queues(bench: Bench, count: int = 500) -> None:
    """task-spooler and pueue, each with a server of its own in the benchmark's folder."""
    folder = str(bench.folder)
    bench.env |= {"TS_SOCKET": f"{folder}/tsp", "TS_SLOTS": str(GPUS), "TMPDIR": folder, "XDG_RUNTIME_DIR": folder}
    with adopting_orphans():
        if shutil.which("tsp"):
            try:
                bench.holder(["tsp", "-n", "-N", str(GPUS)])
                report("task-spooler", bench, Tool(["tsp", "-n"], ["tsp", "-w"]), count)
            finally:
                bench.seconds(["tsp", "-K"])
        if shutil.which("pueued"):
            daemon = bench.spawn(["pueued"])
            try:
                while bench.spawn(["pueue", "parallel", "1"]).wait():
                    time.sleep(0.1)
                # Its first job takes the only slot. The wait then opens the others.
                bench.holder(["pueue", "add", "--"])
                wait = ["sh", "-c", f"pueue parallel {GPUS} && pueue wait --quiet"]
                report("pueue", bench, Tool(["pueue", "add", "--"], wait), count)
                status = bench.spawn(["pueue", "status", "--json"], stdout=subprocess.PIPE).communicate()[0]
                assert all("Done" in task["status"] for task in json.loads(status)["tasks"].values())
            finally:
                daemon.terminate()
                daemon.wait()
