"""gpulock in the namespaces that make a container, and the Docker scripts against a stand-in for `docker run`."""

import json
import os
import signal
from pathlib import Path

import pytest
from gpu_host import PATIENCE, RECIPES, need_namespaces

CONTAINER = ["unshare", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture(autouse=True)
def docker(host):
    need_namespaces("--pid", "--mount", "--net", "--mount-proc")
    host.install("docker", Path(__file__).resolve().parent / "standin_docker.py")


def pid_1(container):
    """Its pid on the host."""
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = stat.read_bytes().rpartition(b")")[2].split()[1]
        except (OSError, IndexError):
            continue
        if int(parent) == container.pid:
            return int(stat.parent.name)
    raise AssertionError("the container has ended")


def test_as_pid_1_it_passes_on_the_status_and_finishes_the_history(host):
    container = host.spawn(*CONTAINER, "gpulock", "run", "--", "gpu-job")
    job = host.job()
    assert (job.parent, job.gpu, host.states()[0]) == (1, "0", "reserved")
    job.finish(7)
    assert container.wait(PATIENCE) == 7
    assert host.states()[0] == "free"
    (entry,) = json.loads(host.call("gpulock", "history", "--json")[0])["entries"]
    assert entry["ended"] is not None


@pytest.mark.parametrize("waiting", [False, True], ids=["running", "waiting"])
def test_as_pid_1_it_passes_on_the_signal_of_docker_stop(host, waiting):
    if waiting:
        host.occupy("--gpus", "all")
    container = host.spawn(*CONTAINER, "gpulock", "run", "--", "gpu-job")
    if waiting:
        host.wait_for_queue(1)
    else:
        host.job()
    os.kill(pid_1(container), signal.SIGTERM)
    assert container.wait(PATIENCE) == 128 + signal.SIGTERM
    status = host.status()
    assert (len(status["reservations"]), status["queue"]) == (1 if waiting else 0, [])


def test_a_killed_container_frees_its_gpu(host):
    container = host.spawn(*CONTAINER, "gpulock", "run", "--", "gpu-job")
    host.job()
    assert host.states()[0] == "reserved"
    os.kill(pid_1(container), signal.SIGKILL)
    host.wait_until_free()


def test_containers_that_share_the_lock_folder_queue_with_the_host(host, tmp_path):
    def start_container():
        env = {"HISTORY_DIR": str(tmp_path)}
        return host.spawn(RECIPES / "docker-shared.sh", "test-image", "--gpus", "2", "--", "gpu-job", env=env)

    on_the_host = host.occupy("--gpus", "2")
    container = start_container()
    first = host.job()
    assert (first.mask, first.parent, first.env.get("GPULOCK_DIR")) == ("2,3", 1, None)
    host.call("gpulock", "run", "--nonblock", "--", "true", status=75)

    start_container()
    host.wait_for_queue(1)
    first.finish()
    assert container.wait(PATIENCE) == 0
    assert (host.job().mask, on_the_host.mask) == ("2,3", "0,1")


def test_a_container_heeds_the_hosts_drain(host, tmp_path):
    host.locks.mkdir()
    host.call("gpulock", "drain", "--devices", "0-2")
    env = {"HISTORY_DIR": str(tmp_path), "GPULOCK_CONFIG": os.devnull}
    argv = [RECIPES / "docker-shared.sh", "test-image", "--", "printenv", "GPU_ASSIGNED_ID"]
    assert host.call(*argv, env=env) == ("3\n", "")


def test_docker_is_given_the_reserved_uuids(host):
    host.occupy("--devices", "0")
    container = host.spawn(RECIPES / "docker-run.sh", "test-image", "gpu-job", "two words", env={"GPUS": "2"})
    job = host.job()
    assert job.env["DOCKER_GPUS"] == f'"device={host.uuids[1]},{host.uuids[2]}"'
    assert (job.args, host.states()) == (["two words"], ["reserved", "reserved", "reserved", "free"])
    assert job.env["GPULOCK_ID"] == host.status()["reservations"][1]["id"]
    job.finish(7)
    assert container.wait(PATIENCE) == 7
    assert host.states() == ["reserved", "free", "free", "free"]
