"""pool.py, under each way in which Python starts workers."""

import re
import sys

import pytest
from gpu_host import PATIENCE, RECIPES

each_method = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def start(host, method, calls, workers, under=()):
    script = (
        f"import multiprocessing, gpu_job, pool; multiprocessing.set_start_method({method!r})\n"
        f"assert pool.run(gpu_job.work, range({calls}), {workers}) == [0] * {calls}"
    )
    return host.spawn(*under, sys.executable, "-c", script)


def test_the_recipe_runs_as_it_is(host):
    output = host.call(sys.executable, RECIPES / "pool.py", "2", "a", "b", "c")[0]
    assert re.fullmatch(r"a ran on GPU \d\nb ran on GPU \d\nc ran on GPU \d\n", output)


@each_method
def test_four_gpus_run_four_calls_at_once(host, method):
    pool = start(host, method, calls=8, workers=4)
    rounds = []
    for _ in range(2):
        calls = [host.job() for _ in range(4)]
        assert sorted(call.mask for call in calls) == ["0", "1", "2", "3"]
        rounds.append({call.pid: call.mask for call in calls})
        for call in calls:
            call.finish()
    assert rounds[0] == rounds[1]
    assert pool.wait(PATIENCE) == 0
    host.wait_until_free()


@each_method
def test_workers_divide_the_reservation_that_the_pool_runs_in(host, method):
    pool = start(host, method, calls=3, workers=3, under=["gpulock", "run", "--devices", "2,3", "--"])
    first, second = host.job(), host.job()
    assert {first.mask, second.mask} == {"2", "3"}
    # The third worker has no GPU, takes no call, and does not keep the pool from ending.
    host.wait_for_queue(1)
    first.finish()
    third = host.job()
    assert (third.pid, third.mask) == (first.pid, first.mask)
    second.finish()
    third.finish()
    assert pool.wait(PATIENCE) == 0
