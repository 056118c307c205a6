"""What bookings cost a launch, and how soon a waiter starts after a drain. Both need root."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
from datetime import datetime

from harness import Bench, end

USERS = (61001, 61002)


def booked_launch(bench: Bench) -> None:
    """Two users have 100 bookings each, on seven of the eight GPUs."""
    if os.geteuid() != 0:
        print("a launch beside bookings: not measured, as several users need root")
        return
    bench.folder.chmod(0o1777)
    for number in range(200):
        booking = ["--devices", str(number % 7), "--from", f"{60 + 30 * number}m", "--for", "1h", "--note", "a demo"]
        bench.seconds([bench.gpulock, "book", "--simulate", "8", *booking], user=USERS[number % 2])
    assert len(bench.status(8)["bookings"]) == 200

    def measure(prefix: list[str]) -> float:
        return bench.seconds([*prefix, "true"])

    bench.compare("launch beside 200 bookings against flock", measure, bench.simulated(8), ["flock", "lock"], 1000, 2.5)


def drain_end(bench: Bench) -> None:
    """Through the stand-in driver, which the waiter must start again."""
    if os.geteuid() != 0:
        print("the end of a drain: not measured, as that needs root")
        return
    env = bench.stand_in_driver()

    def gpulock(*args: str) -> str:
        return bench.spawn([bench.gpulock, *args], env=env, stdout=subprocess.PIPE).communicate()[0].decode().strip()

    def delay(is_cancelled: bool) -> float:
        drain = gpulock("drain", "--for", "1h" if is_cancelled else "0.7")
        until = json.loads(gpulock("status", "--json"))["bookings"][0]["until"]
        waiter = bench.spawn([bench.gpulock, "run", "date", "+%s.%N"], env=env, stdout=subprocess.PIPE)
        # Python reads no more than microseconds.
        ended = datetime.fromisoformat(until[:19] + "+00:00").timestamp() + float("0" + until[19:-1])
        if is_cancelled:
            time.sleep(0.3)
            ended = time.time()
            gpulock("cancel", drain)
        return float(waiter.communicate()[0]) - ended

    for what, is_cancelled in [("a drain's end", False), ("the start of its cancel", True)]:
        delays = [delay(is_cancelled) for _ in range(20)]
        assert min(delays) > 0, "a job started during the drain"
        bench.judge(
            f"longest from {what} to a job", max(delays), 0.1, " s", f"median {statistics.median(delays):.3f} s"
        )

    gpulock("drain", "--for", "1h")
    waiters = [bench.spawn([bench.gpulock, "run", "true"], env=env) for _ in range(100)]
    try:
        while len(json.loads(gpulock("status", "--json"))["queue"]) < len(waiters):
            time.sleep(0.1)
        calls = (bench.folder / "calls").stat().st_size
        bench.judge("100 waiters during a drain", bench.idle_share_of_a_core() * 100, 1, "% of a core")
        bench.judge("their calls to the driver", (bench.folder / "calls").stat().st_size - calls, 0, "")
    finally:
        end(waiters)
