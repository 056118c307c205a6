"""sweep.sh, and the commands that follow it."""

import json

import pytest
from gpu_host import RECIPES


@pytest.fixture
def sweep(host):
    def sweep(**env):
        return host.call(RECIPES / "sweep.sh", "gpu-job", env=env)[0].split()

    yield sweep
    # Submitted jobs outlive the test. This reaches only those in its own lock folder.
    host.call("gpulock", "cancel", "--mine")


def test_nine_runs_keep_four_gpus_full_and_each_has_a_log(host, sweep):
    ids = sweep()
    running = {job.mask: job for job in (host.job() for _ in range(4))}
    mine = json.loads(host.call("gpulock", "status", "--mine", "--json")[0])
    assert sorted(job["id"] for job in mine["reservations"]) == sorted(ids[:4])
    assert [job["id"] for job in mine["queue"]] == ids[4:]
    host.call("gpulock", "wait", "--mine", "--timeout", "0.1", status=75)

    for gpu, id in zip("01230", ids[4:]):
        running[gpu].finish()
        running[gpu] = host.job()
        assert (running[gpu].mask, running[gpu].env["GPULOCK_ID"]) == (gpu, id)
    for job in running.values():
        job.finish()
    host.call("gpulock", "wait", *ids)
    settings = [(rate, seed) for rate in ("0.1", "0.01", "0.001") for seed in "123"]
    assert sorted(job.args for job in host.jobs) == sorted(["--lr", rate, "--seed", seed] for rate, seed in settings)
    for rate, seed in settings:
        assert "gpu-job is done" in (host.root / f"logs/lr{rate}-seed{seed}.log").read_text()


@pytest.mark.parametrize("second_try", [0, 4])
def test_a_failed_run_is_tried_once_more(host, sweep, second_try):
    sweep(RATES="0.1", SEEDS="1")
    host.job().finish(3)
    host.job().finish(second_try)
    host.call("gpulock", "wait", "--mine", status=second_try)


def test_one_run_gives_way_to_an_ordinary_job_and_starts_again(host, sweep):
    ids = sweep(RATES="0.1", SEEDS="1 2 3 4")
    running = {job.mask: job for job in (host.job() for _ in ids)}
    ordinary = host.occupy()
    preempted = running.pop(ordinary.mask)
    assert (ordinary.args, preempted.has_ended()) == ([], True)
    ordinary.finish()
    again = host.job()
    assert again.args == preempted.args
    for job in (again, *running.values()):
        job.finish()
    host.call("gpulock", "wait", *ids)


def test_cancelling_the_sweep_ends_what_runs_and_starts_nothing(host, sweep):
    sweep()
    running = [host.job() for _ in range(4)]
    host.call("gpulock", "cancel", "--mine")
    assert all(job.has_ended() for job in running)
    assert (host.status()["queue"], host.states()) == ([], ["free"] * 4)
    # Any run that had started would be ahead of this one at the test's door.
    assert host.occupy().args == []
