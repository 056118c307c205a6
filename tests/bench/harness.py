"""The benchmark's tools: a private gpulock to run, and ways to time it and to judge a figure."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SILENT = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Bench:
    def __init__(self, binary: Path, folder: Path) -> None:
        self.folder, self.missed = folder, False
        # A copy, so that a rebuild cannot change it between rounds.
        self.gpulock = str(shutil.copy(binary, folder / "gpulock"))
        (folder / "config.toml").write_text(f'history_dir = "{folder}"\n')
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "GPULOCK_DIR": str(folder / "locks"),
            "GPULOCK_CONFIG": str(folder / "config.toml"),
        }

    def spawn(self, argv: list[str], **options) -> subprocess.Popen:
        return subprocess.Popen(argv, cwd=self.folder, **{"env": self.env, **SILENT, **options})

    def seconds(self, argv: list[str], **options) -> float:
        start = time.perf_counter()
        assert self.spawn(argv, **options).wait() == 0, argv
        return time.perf_counter() - start

    def simulated(self, gpus: int, *request: str) -> list[str]:
        return [self.gpulock, "run", "--simulate", str(gpus), *request]

    def status(self, gpus: int) -> dict:
        argv = [self.gpulock, "status", "--json", "--simulate", str(gpus)]
        return json.loads(self.spawn(argv, stdout=subprocess.PIPE).communicate()[0])

    def stand_in_driver(self, gpus: int = 1) -> dict[str, str]:
        """The environment for GPUs behind the stand-in driver, which starts as slowly as an H100's."""
        source, library = ROOT / "tests/standin/driver.c", self.folder / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
        (self.folder / "contexts").mkdir()
        (self.folder / "calls").touch()
        cards = (f"gpu GPU-{row:08} {row} 81559 0 0 0 0 0 -1 Stand-in\n" for row in range(gpus))
        (self.folder / "host").write_text("driver 0 15 7\n" + "".join(cards))
        return {**self.env, "LD_LIBRARY_PATH": str(self.folder)}

    def list_on_gpu(self, pids: list[int]) -> None:
        with (self.folder / "host").open("a") as host:
            host.writelines(f"proc 0 {pid} 100 C\n" for pid in pids)

    def idle_share_of_a_core(self) -> float:
        """Of every process that runs the binary under test."""

        def cpu_seconds() -> float:
            total = 0
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    if str((process / "exe").readlink()) == self.gpulock:
                        total += sum(int(task.read_text().split()[0]) for task in process.glob("task/*/schedstat"))
            return total / 1e9

        time.sleep(2)
        before, start = cpu_seconds(), time.monotonic()
        time.sleep(6)
        return (cpu_seconds() - before) / (time.monotonic() - start)

    def holder(self, prefix: list[str], **options) -> subprocess.Popen:
        """A job that has started, and ends when the FIFO `end` is opened."""
        script = self.folder / "holder"
        if not script.exists():
            script.write_text("#!/bin/sh\necho >started\n: <end\n")
            script.chmod(0o755)
            os.mkfifo(self.folder / "started")
            os.mkfifo(self.folder / "end")
        job = self.spawn([*prefix, str(script)], **options)
        (self.folder / "started").read_text()
        return job

    def end_holder(self) -> None:
        (self.folder / "end").write_text("")

    def rivals(self, slots: int) -> dict[str, list[str]]:
        """Command prefixes that share out so many slots, each in its cheapest form: with no driver."""
        state = str(self.folder / f"reslock-{slots}.json")
        if shutil.which("reslock"):
            self.seconds(["reslock", "set", "-s", state, "cpu_cores", str(slots)])
        prefixes = {
            "reslock": ["reslock", "run", "-s", state, "--cpu", "1", "--"],
            "gpurun": ["gpurun", "--gpus", ",".join(map(str, range(slots)))],
            "sem": ["sem", "--will-cite", "--fg", "--id", f"bench{slots}", "-j", str(slots)],
        }
        return {name: prefix for name, prefix in prefixes.items() if shutil.which(name)}

    def judge(self, what: str, value: float, target: float, unit: str, detail: str = "") -> None:
        self.missed |= value > target
        verdict = "met" if value <= target else "MISSED"
        print(f"{what}: {value:.2f}{unit} (at most {target}{unit}: {verdict}) {detail}", flush=True)

    def compare(
        self,
        what: str,
        measure: Callable[[list[str]], float],
        ours: list[str],
        baseline: list[str],
        rounds: int,
        target: float,
        rivals: dict[str, list[str]] | None = None,
    ) -> None:
        def medians(prefix: list[str], rounds: int) -> list[float]:
            pairs = [(measure(prefix), measure(baseline)) for _ in range(rounds)]
            return [statistics.median(side) for side in zip(*pairs)]

        a, b = medians(ours, rounds)
        self.judge(what, a / b, target, "x", f"{a * 1e3:.2f} ms against {b * 1e3:.2f} ms")
        for name, prefix in (rivals or {}).items():
            try:
                a, b = medians(prefix, max(1, min(rounds // 4, 15)))
                print(f"    {name}: {a / b:.1f}x, {a * 1e3:.0f} ms", flush=True)
            except AssertionError as failure:
                print(f"    {name}: no figure, as this failed: {failure}", flush=True)


def proc_field(pid: int, file: str, name: str) -> int:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"\n{name}:")[1].split()[0])


def cost(bench: Bench, args: list[str], **options) -> tuple[float, float]:
    """The seconds that a gpulock command takes, and its peak memory in MiB."""
    start = time.perf_counter()
    _, status, usage = os.wait4(bench.spawn([bench.gpulock, *args], **options).pid, 0)
    assert status == 0, args
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def end(processes: list[subprocess.Popen]) -> None:
    for process in processes:
        process.kill()
        process.wait()
