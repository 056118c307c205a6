"""kernel.json and notebook.py, in a real ipykernel that jupyter_client starts as a notebook server does."""

import os
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from gpu_host import PATIENCE, RECIPES

jupyter_client = pytest.importorskip("jupyter_client")
pytest.importorskip("ipykernel")

SETUP, WORK, DONE = re.split(r"^# %%.*\n", (RECIPES / "notebook.py").read_text(), flags=re.MULTILINE)[1:]


class Kernel:
    def __init__(self, host, name):
        files = {"ip": str(host.root / name), "connection_file": str(host.root / f"{name}.json")}
        self.manager = jupyter_client.KernelManager(kernel_name=name, transport="ipc", **files)
        self.manager.start_kernel(cwd=host.root)
        self.client = self.manager.client()
        self.client.start_channels()

    def wait_until_ready(self):
        self.client.wait_for_ready(PATIENCE)
        return self

    def run(self, cell):
        """Returns what the cell prints."""
        messages = []
        reply = self.client.execute_interactive(cell, timeout=PATIENCE, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", reply
        return "".join(it["content"]["text"] for it in messages if it["content"].get("name") == "stdout")

    def interrupt(self):
        self.manager.interrupt_kernel()
        # A kernel that was slow to start has been asked several times whether it is ready.
        replies = iter(lambda: self.client.get_shell_msg(timeout=PATIENCE), None)
        return next(it for it in replies if it["msg_type"] == "execute_reply")["content"]["ename"]

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)


@pytest.fixture
def start(host):
    spec = host.root / ".local/share/jupyter/kernels/gpu"
    spec.mkdir(parents=True)
    shutil.copy(RECIPES / "kernel.json", spec)
    host.env["PATH"] = f"{host.bin}:{Path(sys.executable).parent}:{host.env['PATH']}"
    kernels = []

    def start(name):
        kernels.append(Kernel(host, name))
        return kernels[-1]

    with mock.patch.dict(os.environ, host.env, clear=True):
        yield start
        for kernel in kernels:
            kernel.close()


def test_a_gpu_kernel_holds_its_gpu_through_an_interrupt_and_a_restart_until_shutdown(host, start):
    holder = host.occupy("--gpus", "all")
    kernel = start("gpu")
    host.wait_for_queue(1)
    holder.finish()
    assert kernel.wait_until_ready().run("import os; print(os.environ['CUDA_VISIBLE_DEVICES'])") == "0\n"

    kernel.client.execute("import gpu_job; gpu_job.work()")
    first = host.job().env["GPULOCK_ID"]
    assert kernel.interrupt() == "KeyboardInterrupt"
    assert [(held["id"], held["note"]) for held in host.status()["reservations"]] == [(first, "Jupyter")]

    kernel.manager.restart_kernel()
    second = kernel.wait_until_ready().run("import os; print(os.environ['GPULOCK_ID'])").strip()
    assert [held["id"] for held in host.status()["reservations"]] == [second] != [first]
    kernel.manager.shutdown_kernel()
    host.wait_until_free()


def test_a_cell_reserves_again_after_its_gpu_has_gone_to_someone_else(host, start):
    kernel = start("python3").wait_until_ready()
    kernel.run(SETUP)
    assert host.states() == ["free"] * 4
    assert kernel.run(WORK) == kernel.run(WORK) == "working on GPU 0\n"
    (held,) = host.status()["reservations"]
    host.call("gpulock", "release", held["id"])
    host.occupy()
    assert kernel.run(WORK) == "working on GPU 1\n"
    kernel.run(DONE)
    assert host.states() == ["reserved", "free", "free", "free"]


def test_interrupting_a_cell_that_waits_leaves_the_queue(host, start):
    host.occupy("--gpus", "all")
    kernel = start("python3").wait_until_ready()
    kernel.client.execute(SETUP + WORK)
    host.wait_for_queue(1)
    assert kernel.interrupt() == "KeyboardInterrupt"
    assert host.status()["queue"] == []


def test_a_gpu_kernel_that_gets_no_gpu_in_time_does_not_start(host, start, capfd):
    spec = host.root / ".local/share/jupyter/kernels/gpu/kernel.json"
    spec.write_text(spec.read_text().replace('"20s"', '"200ms"'))
    host.occupy("--gpus", "all")
    with pytest.raises(RuntimeError, match="Kernel died"):
        start("gpu").wait_until_ready()
    assert "did not get 1 GPU within 200ms" in capfd.readouterr().err
