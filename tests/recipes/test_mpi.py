"""mpi-job.sh and relion.sh, under Open MPI. RELION itself is not run."""

from pathlib import Path

import pytest
from gpu_host import PATIENCE, RECIPES, need, need_namespaces

# mpirun listens on every address that it can see, so it gets a network with nothing but loopback.
OFF_THE_NETWORK = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def open_mpi(host):
    need("mpirun", "ompi_info", "ip")
    need_namespaces("--net")
    host.install("rank", Path(__file__).with_name("mpi_rank.py"))
    settings = {"plm": "isolated", "pml": "ob1", "btl": "self,vader", "rmaps_base_oversubscribe": "1"}
    settings["btl_vader_backing_directory"] = str(host.root)
    host.env.update({f"OMPI_MCA_{name}": value for name, value in settings.items()})
    host.env.update(TMPDIR=str(host.root), OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")


def test_two_jobs_with_more_ranks_than_gpus_take_turns(host):
    env = {"GPUS": "3", "RANKS": "4"}
    jobs = [host.spawn(*OFF_THE_NETWORK, RECIPES / "mpi-job.sh", "rank", env=env) for _ in range(2)]
    for waiting in (1, 0):
        ranks = [host.job() for _ in range(4)]
        host.wait_for_queue(waiting)
        (held,) = host.status()["reservations"]
        assert {(rank.mask, rank.env["GPULOCK_ID"]) for rank in ranks} == {("0,1,2", held["id"])}
        for rank in ranks:
            rank.finish()
    assert [job.wait(PATIENCE) for job in jobs] == [0, 0]
    host.wait_until_free()


def test_relions_devices_count_within_the_mask(host):
    host.occupy("--devices", "0,2")
    job = host.spawn(*OFF_THE_NETWORK, RECIPES / "relion.sh", "rank", "--i", "my particles.star")
    ranks = sorted((host.job() for _ in range(3)), key=lambda rank: rank.env["OMPI_COMM_WORLD_RANK"])
    assert [rank.args for rank in ranks] == [["--i", "my particles.star", "--gpu", "0:1"]] * 3
    # As RELION does: the leader takes no device, and the workers take one entry each.
    for worker, device in zip(ranks[1:], ranks[0].args[-1].split(":")):
        worker.start_cuda(device)
    on_gpus = [[(it["pid"], it["outside"]) for it in gpu["processes"]] for gpu in host.status()["gpus"]]
    assert on_gpus == [[], [(ranks[1].pid, False)], [], [(ranks[2].pid, False)]]
    for rank in ranks:
        rank.finish()
    assert job.wait(PATIENCE) == 0


def test_reserving_for_each_rank_deadlocks(host):
    host.set_gpus(2)
    each_rank = ["mpirun", "-n", "3", "gpulock", "run", "--timeout", "3", "--", "rank"]
    output, errors = host.call(*OFF_THE_NETWORK, *each_rank, status=75)
    # Two ranks held the GPUs and waited for the third, which waited for a GPU.
    assert output.count("waiting for the other ranks") == 2
    assert "all ranks are here" not in output
    assert "did not get 1 GPU within 3s" in errors
    host.wait_until_free()
