"""batch-xargs.sh and batch-parallel.sh."""

import random
import subprocess

import pytest
from gpu_host import PATIENCE, RECIPES, need


def start(host, tool, tasks, **env):
    need(tool)
    batch = host.spawn(RECIPES / f"batch-{tool}.sh", "gpu-job", "a flag", stdin=subprocess.PIPE, env=env)
    with batch.stdin:
        batch.stdin.writelines(f"{task}\n" for task in tasks)
    return batch


@pytest.mark.parametrize("tool", ["xargs", "parallel"])
def test_100_tasks_keep_8_gpus_full_and_never_meet(host, tool):
    host.set_gpus(8)
    tasks = [f"ana's $scan {number}.mrc" for number in range(100)]
    batch = start(host, tool, tasks)
    running, seen, chance = {}, [], random.Random(0)
    for _ in tasks:
        if len(running) == 8:
            if len(seen) == 8:
                host.wait_for_queue(8)
            running.pop(chance.choice(sorted(running))).finish()
        job = host.job()
        assert job.mask in set("01234567") - set(running)
        running[job.mask] = job
        seen.append(job.args)
    for job in running.values():
        job.finish()
    assert batch.wait(PATIENCE) == 0
    assert sorted(seen) == sorted(["a flag", task] for task in tasks)
    assert host.states() == ["free"] * 8


@pytest.mark.parametrize(("tool", "status"), [("xargs", 123), ("parallel", 1)])
def test_a_failed_task_fails_the_batch(host, tool, status):
    batch = start(host, tool, ["0", "3", "0"])
    for job in (host.job() for _ in range(3)):
        job.finish(job.args[-1])
    assert batch.wait(PATIENCE) == status


def test_parallel_repeats_only_what_failed(host):
    tasks = ["good", "bad", "fine"]
    batch = start(host, "parallel", tasks, LOG="a batch.log")
    for job in (host.job() for _ in tasks):
        job.finish(1 if "bad" in job.args else 0)
    assert batch.wait(PATIENCE) == 1

    batch = start(host, "parallel", tasks, LOG="a batch.log")
    job = host.job()
    job.finish()
    assert (job.args[-1], batch.wait(PATIENCE)) == ("bad", 0)


def test_a_second_parallel_batch_runs_in_full(host):
    for task in ["first", "second"]:
        batch = start(host, "parallel", [task])
        job = host.job()
        job.finish()
        assert (job.args[-1], batch.wait(PATIENCE)) == (task, 0)
