"""slurm-job.sh and cryoSPARC's cluster_script.sh, submitted to a real Slurm in each of its three set-ups."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from datetime import datetime
from pathlib import Path

import jinja2
import pytest
from gpu_host import PATIENCE, RECIPES, eventually, need, need_namespaces

HERE = Path(__file__).resolve().parent
JOB = RECIPES / "slurm-job.sh"


class Slurm:
    """Slurm's commands, run from a host."""

    def __init__(self, host, setup, pid, conf):
        self.host, self.setup = host, setup
        self.enter = ["nsenter", "--net", f"--target={pid}", "env", f"SLURM_CONF={conf}"]

    def call(self, *argv):
        return self.host.call(*self.enter, *argv)[0].strip()

    def submit(self, *argv):
        return self.call("sbatch", "--parsable", *argv)

    def gres(self, count):
        return [] if self.setup == "no-gres" else [f"--gres=gpu:{count}"]

    def outcome(self, job):
        """Waits for the job's end, and returns its state and exit status."""
        ended = r"JobState=(COMPLETED|FAILED|CANCELLED)\b.*?\bExitCode=(\d+)"
        found = eventually(
            lambda: re.search(ended, self.call("scontrol", "show", "job", job), re.DOTALL), f"{job} ends"
        )
        return found[1], int(found[2])


@pytest.fixture(scope="module")
def lab(request):
    need("slurmd", "slurmctld", "sbatch", "munged", "ip", "ss")
    need_namespaces("--net", "--mount")
    setup = request.param
    has_cgroup_v1 = all(os.access(f"/sys/fs/cgroup/{name}/tasks", os.W_OK) for name in ("devices", "freezer"))
    if setup == "constrained" and not has_cgroup_v1:
        pytest.skip("needs cgroup v1, with the devices and freezer controllers")
    with tempfile.TemporaryDirectory(prefix="slurm-lab.") as folder:
        command = ["unshare", "--net", "--mount", HERE / "slurm-lab.sh", folder, setup]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "ready\n", "Slurm did not start"
            yield setup, process.pid, f"{folder}/slurm.conf"


@pytest.fixture
def slurm(host, lab):
    slurm = Slurm(host, *lab)
    yield slurm
    slurm.call("scancel", "--quiet", "--partition=lab")
    eventually(lambda: not slurm.call("squeue", "--noheader"), "Slurm has no jobs")
    # pytest shows this if the test failed.
    for output in host.root.rglob("*.out"):
        print(output.name, output.read_text())


def pytest_generate_tests(metafunc):
    """Runs each test in the set-up that its class names."""
    metafunc.parametrize("lab", [metafunc.cls.setup_name], indirect=True, scope="module")


class EverySetup:
    def test_each_job_gets_a_gpu_of_its_own_and_scancel_frees_it(self, host, slurm):
        ids = [slurm.submit(*slurm.gres(1), JOB, "--", "gpu-job") for _ in range(4)]
        jobs = {job.env["SLURM_JOB_ID"]: job for job in (host.job() for _ in ids)}
        assert sorted(job.uuids for job in jobs.values()) == host.uuids
        # Under ConstrainDevices every job's GPU is its number 0, and only the UUIDs tell them apart.
        masks = ["0"] * 4 if slurm.setup == "constrained" else ["0", "1", "2", "3"]
        assert sorted(job.mask for job in jobs.values()) == masks
        notes = {reservation["note"]: reservation["gpus"] for reservation in host.status()["reservations"]}
        assert notes == {f"Slurm job {id}": [job.uuids] for id, job in jobs.items()}

        slurm.submit(*slurm.gres(1), JOB, "--", "gpu-job")
        if slurm.setup == "no-gres":
            host.wait_for_queue(1)
        slurm.call("scancel", ids[2])
        assert host.job().uuids == jobs[ids[2]].uuids
        assert slurm.outcome(ids[2])[0] == "CANCELLED"

        slurm.call("scancel", "--partition=lab")
        host.wait_until_free()

    def test_a_job_gets_several_gpus_and_keeps_its_exit_status(self, host, slurm):
        id = slurm.submit(*slurm.gres(2), JOB, "--gpus", "2", "--", "gpu-job", "two words")
        job = host.job()
        assert (job.mask, job.args, host.states().count("reserved")) == ("0,1", ["two words"], 2)
        job.finish(7)
        assert slurm.outcome(id) == ("FAILED", 7)
        host.wait_until_free()

    def test_every_jobs_hours_are_counted(self, host, slurm):
        """However it ends, and though Slurm may kill the keeper with the job."""
        ids = [slurm.submit(*slurm.gres(1), JOB, "--touch", "--", "gpu-job") for _ in range(4)]
        jobs = {job.env["SLURM_JOB_ID"]: job for job in (host.job() for _ in ids)}
        began = time.time()

        def history(*options):
            return json.loads(host.call("gpulock", "history", "--json", *options)[0])

        def seconds():
            return 3600 * sum(total["gpu_hours"] for total in history("--by", "user")["totals"])

        eventually(lambda: seconds() > 4 * 4, "the jobs have run for a while")
        ended = time.time()
        keepers = {reservation["note"]: reservation["keeper_pid"] for reservation in host.status()["reservations"]}
        os.kill(keepers[f"Slurm job {ids[0]}"], signal.SIGKILL)
        slurm.call("scancel", "--full", "--signal=KILL", ids[0], ids[1])
        slurm.call("scancel", ids[2])
        jobs[ids[3]].finish()
        host.wait_until_free()

        entries = history()["entries"]
        assert sorted(entry["note"] for entry in entries) == sorted(keepers)
        for entry in entries:
            assert datetime.fromisoformat(entry["ended"] or entry["last_seen"]).timestamp() >= ended - 2, entry
        assert seconds() >= 4 * (ended - began - 2)

    def test_the_tasks_of_one_srun_divide_the_node(self, host, slurm):
        srun = host.spawn(*slurm.enter, "srun", "--ntasks=4", *slurm.gres(4), "gpulock", "run", "--", "gpu-job")
        tasks = [host.job() for _ in range(4)]
        assert sorted((task.mask, task.uuids) for task in tasks) == list(zip("0123", host.uuids))
        for task in tasks:
            task.finish()
        assert srun.wait(PATIENCE) == 0

    def test_cryosparc_jobs_get_0_1_and_2_gpus(self, host, slurm):
        template = (RECIPES / "cluster_script.sh").read_text()
        if slurm.setup == "no-gres":
            template = re.sub(r"#SBATCH --gres.*\n", "", template)
        started = []
        for count in (0, 1, 2):
            folder = host.root / f"my project/J{count}"
            folder.mkdir(parents=True)
            script = jinja2.Template(template, undefined=jinja2.StrictUndefined).render(
                project_uid="P1",
                job_uid=folder.name,
                job_dir_abs=folder,
                num_cpu=2,
                num_gpu=count,
                ram_gb=8.0,
                run_cmd=f"gpu-job --job {folder.name} > '{folder}/job.log' 2>&1",
            )
            (folder / "queue_sub_script.sh").write_text(script)
            id, job = slurm.submit(folder / "queue_sub_script.sh"), host.job()
            assert job.args == ["--job", folder.name]
            assert len(re.findall(r"\d+", job.mask)) == count
            started.append((id, job, folder))

        assert sorted(uuid for _, job, _ in started[1:] for uuid in job.uuids.split(",")) == host.uuids[:3]
        notes = sorted(reservation["note"] for reservation in host.status()["reservations"])
        assert notes == ["cryoSPARC P1 J1", "cryoSPARC P1 J2"]
        for id, job, folder in started:
            job.finish()
            assert slurm.outcome(id) == ("COMPLETED", 0)
            assert (folder / "job.log").read_text() == "gpu-job is done\n"
            assert "gpulock:" not in (folder / "slurm.out").read_text()


class TestGpusUnknownToSlurm(EverySetup):
    setup_name = "no-gres"

    def test_the_idle_loop_books_slow_starters_on_one_gpu(self, host, slurm):
        host.install("nvidia-smi", HERE / "standin_nvidia_smi.py")
        for _ in range(3):
            slurm.submit(HERE / "idle-loop.sh", "gpu-job")
        slow = [host.job() for _ in range(3)]
        assert [job.mask for job in slow] == ["0", "0", "0"]
        # The loop itself works: it passes over a GPU once a job has got as far as CUDA.
        slow[0].start_cuda()
        slurm.submit(HERE / "idle-loop.sh", "gpu-job")
        assert host.job().mask == "1"

    def test_gpulock_books_the_same_slow_starters_apart(self, host, slurm):
        for _ in range(3):
            slurm.submit(JOB, "--", "gpu-job")
        slow = [host.job() for _ in range(3)]
        assert sorted(job.mask for job in slow) == ["0", "1", "2"]
        for job in slow:
            job.start_cuda()
        assert [len(gpu["processes"]) for gpu in host.status()["gpus"]] == [1, 1, 1, 0]


class TestGres(EverySetup):
    setup_name = "gres"

    def test_a_job_waits_for_the_gpu_that_slurm_gave_it_and_takes_no_other(self, host, slurm):
        outsider = host.occupy("--devices", "0")
        slurm.submit(*slurm.gres(1), JOB, "--", "gpu-job")
        host.wait_for_queue(1)
        outsider.finish()
        assert host.job().mask == "0"

    def test_shard_jobs_share_a_gpu(self, host, slurm):
        for _ in range(2):
            slurm.submit("--gres=shard:1", JOB, "--share", "1/2", "--", "gpu-job")
        assert [host.job().mask for _ in range(2)] == ["0", "0"]
        assert host.states()[0] == "shared"


class TestConstrainDevices(EverySetup):
    setup_name = "constrained"
