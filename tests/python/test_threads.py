"""`reserve(set_env=False)`: a GPU for each thread."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from gpu_host import PATIENCE, python

import gpulock

TRIALS = """
from concurrent.futures import ThreadPoolExecutor

def trial(_):
    with gpulock.reserve(set_env=False) as held:
        (number,) = held.cuda_devices()
        # The stand-in driver lists one context for each GPU and process.
        if number not in opened:
            opened.add(number)
            gpu_job.start_cuda(number)
        gpu_job.work(*held.gpus, number)

def trials(count):
    list(ThreadPoolExecutor(count).map(trial, range(count)))

opened = set()
"""


@pytest.fixture(autouse=True)
def on_the_host(host):
    with mock.patch.dict(os.environ, host.env, clear=True):
        yield


def enter(**options):
    with gpulock.reserve(timeout=0, **options) as held:
        return held.gpus


def test_threads_get_a_gpu_each_and_take_turns_despite_their_own_contexts(host):
    process = host.spawn(*python(TRIALS + "trials(6)"), stderr=subprocess.PIPE)
    running = {job.args[0]: job for job in (host.job() for _ in range(4))}
    assert sorted(running) == ["0", "1", "2", "3"]
    assert {(job.mask, job.env.get("GPULOCK_ID")) for job in running.values()} == {(None, None)}
    assert [held["parent"] for held in host.status()["reservations"]] == [None] * 4
    host.wait_for_queue(2)
    for gpu in "20":
        running[gpu].finish()
        running[gpu] = host.job()
        assert running[gpu].args == [gpu, int(gpu)]
    for job in running.values():
        job.finish()
    assert "Warning" not in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0
    host.wait_until_free()


def test_a_thread_does_not_follow_its_process_onto_a_siblings_gpu(host):
    script = """
with gpulock.reserve(devices=2, set_env=False):
    gpu_job.start_cuda(2)
    trials(1)
"""
    host.spawn(*python(TRIALS + script))
    assert host.job().args == ["0", 0]


@pytest.mark.parametrize("context", ["before it waits", "while it waits"])
def test_a_waiting_thread_passes_a_waiter_that_finds_the_processs_context_busy(host, context):
    script = """
from threading import Thread
with gpulock.reserve(set_env=False):
    gpu_job.work()
    opened.add(0)
    Thread(target=trials, args=[1]).start()
    gpu_job.work()
"""
    host.spawn(*python(TRIALS + script), env={"CUDA_VISIBLE_DEVICES": "1"})
    first = host.job()
    host.spawn("gpulock", "run", "--devices", "1", "--", "gpu-job", "colleague")
    host.wait_for_queue(1)
    if context == "before it waits":
        first.start_cuda()
    first.finish()
    second = host.job()
    host.wait_for_queue(2)
    if context == "while it waits":
        second.start_cuda()
    second.finish()
    assert host.job().args == ["1", 0]


@pytest.mark.parametrize("setting", ["mask", "uuids", "simulated", "run", "claim", "block"])
def test_device_numbers_count_within_what_the_process_sees(host, setting):
    env = {
        "mask": {"CUDA_VISIBLE_DEVICES": "1,3"},
        "uuids": {"CUDA_VISIBLE_DEVICES": f"{host.uuids[1]},{host.uuids[3]}"},
        "simulated": {"CUDA_VISIBLE_DEVICES": "1,3", "GPULOCK_SIMULATE": "4"},
    }.get(setting)
    start = {"claim": "gpulock.claim(devices='1,3'); ", "block": "with gpulock.reserve(devices='1,3'): "}
    under = ["gpulock", "run", "--devices", "1,3", "--"] if setting == "run" else []
    host.spawn(*under, *python(TRIALS + start.get(setting, "") + "trials(2)"), env=env)
    assert sorted(host.job().args for _ in range(2)) == [["1", 0], ["3", 1]]


def test_device_numbers_follow_cuda_where_it_orders_the_cards_differently(host):
    with (host.lib / "host").open("a") as driver:
        print("quirk reversed", file=driver)
    script = "with gpulock.reserve(devices=0, set_env=False) as held: print(held.cuda_devices())"
    assert host.call(*python(script), env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"})[0] == "(3,)\n"


def test_a_gpu_that_cuda_cannot_see_has_no_device_number(host):
    script = """
        with gpulock.reserve(devices=0):
            gpu_job.start_cuda()
        with gpulock.reserve(devices=1, set_env=False) as held:
            held.cuda_devices()
    """
    assert "gpulock.Error: CUDA in this process cannot see GPU 1" in host.call(*python(script), status=1)[1]


def test_a_subprocess_gets_the_reservation_through_its_environment(host):
    os.environ["GPULOCK_SHARE"] = "left over"
    before = dict(os.environ)
    with gpulock.reserve(devices=2, set_env=False) as held:
        assert dict(os.environ) == before
        host.spawn("gpu-job", env=held.environment())
        job = host.job()
        assert (job.mask, job.env["GPULOCK_ID"], job.env.get("GPULOCK_SHARE")) == ("2", held.id, None)
    assert host.states() == ["free"] * 4


def test_a_thread_does_not_nest_in_a_siblings_block():
    with ThreadPoolExecutor(1) as sibling, ThreadPoolExecutor(1) as thread:
        block = contextlib.ExitStack()
        sibling.submit(block.enter_context, gpulock.reserve()).result(PATIENCE)
        with pytest.raises(gpulock.Error, match="another thread is changing"):
            thread.submit(enter, set_env=False).result(PATIENCE)
        sibling.submit(block.close).result(PATIENCE)
        assert thread.submit(enter, set_env=False).result(PATIENCE) == ("0",)


def test_the_mask_cannot_change_under_a_threads_block():
    with gpulock.reserve(set_env=False):
        for change in (enter, gpulock.claim):
            with pytest.raises(gpulock.Error, match="cannot change CUDA_VISIBLE_DEVICES"):
                change()
    assert enter() == ("0",)
