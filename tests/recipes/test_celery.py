"""celery_app.py, in a real prefork worker with a real Redis."""

import os
import signal
import subprocess
import sys

import pytest
from gpu_host import PATIENCE, eventually, need

import gpulock

celery = pytest.importorskip("celery")
pytest.importorskip("redis")

# A task that stays running until the test ends it, added to the recipe's app.
TASKS = """
import gpu_job
from celery_app import app

work = app.task(gpu_job.work, name="work")
"""


@pytest.fixture
def client(host):
    need("redis-server")
    socket = host.root / "redis"
    host.spawn("redis-server", "--port", "0", "--unixsocket", socket, "--save", "", stdout=subprocess.DEVNULL)
    eventually(socket.exists, "Redis listens")
    url = host.env["REDIS_URL"] = f"redis+socket://{socket}"
    with celery.Celery(broker=url, backend=url, set_as_current=False) as client:
        yield client


def start_worker(host, *options, env=None):
    (host.root / "tasks.py").write_text(TASKS)
    options = ["--concurrency=4", "--include=tasks", "--without-mingle", "--without-gossip", *options]
    return host.spawn(sys.executable, "-m", "celery", "--app=celery_app", "worker", *options, env=env)


def holders(host):
    """Each reserved GPU's number, by the pid that has it."""
    return {held["pid"]: str(host.uuids.index(held["gpus"][0])) for held in host.status()["reservations"]}


def fill(host, client):
    """Has all four children run a task at once."""
    for _ in range(4):
        client.send_task("work", ignore_result=True)
    tasks = {task.mask: task for task in (host.job() for _ in range(4))}
    assert sorted(tasks) == ["0", "1", "2", "3"]
    assert holders(host) == {task.pid: gpu for gpu, task in tasks.items()}
    return tasks


def test_four_children_hold_four_gpus_from_start_to_shutdown(host, client):
    worker = start_worker(host)
    eventually(lambda: len(holders(host)) == 4, "every child has a GPU")
    assert client.send_task("celery_app.which_gpu").get(PATIENCE) in ("0", "1", "2", "3")
    for task in fill(host, client).values():
        task.finish()
    worker.terminate()
    assert worker.wait(PATIENCE) == 0
    host.wait_until_free()


@pytest.mark.parametrize("fate", ["killed", "recycled"])
def test_a_new_child_takes_the_vacant_gpu(host, client, fate):
    start_worker(host, *(["--max-tasks-per-child=1"] if fate == "recycled" else []))
    tasks = fill(host, client)
    old = tasks["2"]
    if fate == "killed":
        os.kill(old.pid, signal.SIGKILL)
    else:
        old.finish()
    eventually(lambda: holders(host).keys() - {task.pid for task in tasks.values()}, "a new child has a GPU")
    client.send_task("work", ignore_result=True)
    new = host.job()
    assert (new.mask, new.parent) == ("2", old.parent)
    assert new.pid != old.pid


def test_a_child_without_a_gpu_fails_its_task_until_one_is_free(host, client):
    outsider = host.occupy("--gpus", "all")
    start_worker(host, env={"GPU_WAIT": "0"})
    # Had it run, this task would still be waiting for the test to end it.
    with pytest.raises(gpulock.Timeout, match="cannot get 1 GPU now"):
        client.send_task("work", ["too early"]).get(PATIENCE)

    outsider.finish()
    eventually(lambda: outsider.pid not in holders(host), "the outsider has gone")
    assert [task.args for task in fill(host, client).values()] == [[]] * 4
