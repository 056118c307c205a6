"""A throw-away host with stand-in GPUs, for the tests of the Python module and of the recipes.

GPULOCK_BINARY names the command under test. The default is target/release/gpulock.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
RECIPES = ROOT / "docs/recipes"
BINARY = Path(os.environ.get("GPULOCK_BINARY", ROOT / "target/release/gpulock")).resolve()
# Seconds for anything that must happen. Only a failing test waits this long.
PATIENCE = 90


def need(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def need_namespaces(*kinds):
    need("unshare", "nsenter")
    if os.geteuid() != 0 or subprocess.call(["unshare", *kinds, "--fork", "true"]) != 0:
        pytest.skip(f"needs root, and unshare {' '.join(kinds)}")


def python(source):
    return sys.executable, "-c", "import os, sys, gpulock, gpu_job\n" + textwrap.dedent(source)


def eventually(look, what):
    """Polls for a change that sends no event, and returns the first true answer."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := look()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.03)
    return answer


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    need("cc")
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/standin/driver.c", "-ldl"], check=True)
    return library


@pytest.fixture
def host(driver, tmp_path):
    assert BINARY.is_file(), f"{BINARY} is missing: run `cargo build --release`, or set GPULOCK_BINARY"
    with contextlib.closing(Host(driver, history=tmp_path)) as host:
        yield host


class Job:
    """The test's end of a running `gpu_job`."""

    def __init__(self, connection):
        connection.settimeout(PATIENCE)
        with connection:
            self.line = connection.makefile("rw")
        hello = json.loads(self.line.readline())
        self.pid, self.parent, self.args, self.env = hello["pid"], hello["parent"], hello["args"], hello["env"]
        self.mask, self.gpu = self.env.get("CUDA_VISIBLE_DEVICES"), self.env.get("GPU_ASSIGNED_ID")
        self.uuids = self.env.get("GPULOCK_UUIDS")

    def start_cuda(self, number=0):
        print("cuda", number, file=self.line, flush=True)
        assert self.line.readline() == "started\n"

    def finish(self, status=0):
        print(status, file=self.line, flush=True)

    def has_ended(self):
        return self.line.readline() == ""


class Host:
    """Four GPUs behind the stand-in driver, a lock folder, and `gpulock` and `gpu-job` on PATH."""

    def __init__(self, driver, history):
        # Not under pytest's folder, whose name can be too long for a socket's.
        self.root = Path(tempfile.mkdtemp(prefix="gpulock-test."))
        self.bin, self.lib, self.locks = self.root / "bin", self.root / "lib", self.root / "locks"
        self.children, self.jobs = [], []

        (self.lib / "contexts").mkdir(parents=True)
        (self.lib / "calls").touch()
        for name in ("libnvidia-ml.so.1", "libcuda.so.1"):
            shutil.copy(driver, self.lib / name)
        self.set_gpus(4)

        self.bin.mkdir()
        shutil.copy(BINARY, self.bin / "gpulock")
        self.install("gpu-job", HERE / "gpu_job.py")
        self.door = socket.socket(socket.AF_UNIX)
        self.door.bind(str(self.root / "door"))
        self.door.listen(128)
        self.door.settimeout(PATIENCE)

        # Outside the root, which a keeper's last entry would otherwise bring back after `close`.
        (self.root / "config.toml").write_text(f'history_dir = "{history}"\n')
        self.env = {
            "PATH": f"{self.bin}:{os.environ['PATH']}",
            "HOME": str(self.root),
            "PYTHONPATH": f"{ROOT}/src/python:{RECIPES}:{HERE}",
            "PYTHONDONTWRITEBYTECODE": "1",
            "LD_LIBRARY_PATH": str(self.lib),
            "GPULOCK_DIR": str(self.locks),
            "GPULOCK_CONFIG": str(self.root / "config.toml"),
            "TEST_DOOR": str(self.root / "door"),
        }

    def close(self):
        for child in self.children:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                pipe.close()
        # A job ends when its line closes.
        self.door.close()
        for job in self.jobs:
            with contextlib.suppress(OSError):
                job.line.close()
        shutil.rmtree(self.root, ignore_errors=True)

    def set_gpus(self, count):
        """The last GPU is a small one of another model."""
        self.uuids = [f"GPU-{index + 1:08x}-aaaa-bbbb-cccc-dddddddddddd" for index in range(count)]
        cards = [(81559, "NVIDIA H100")] * (count - 1) + [(15360, "Tesla T4")]
        lines = [f"gpu {self.uuids[i]} {i} {mib} 0 0 0 0 0 -1 {name}\n" for i, (mib, name) in enumerate(cards)]
        (self.lib / "host").write_text("driver 0 0 0\n" + "".join(lines))

    def install(self, name, script):
        """Puts a Python script on PATH."""
        (self.bin / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"\n')
        (self.bin / name).chmod(0o755)

    def spawn(self, *argv, env=None, **options):
        """Starts a program. A variable that `env` gives as None is unset."""
        env = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        options = {"stdin": subprocess.DEVNULL, "cwd": self.root, "text": True, **options}
        self.children.append(subprocess.Popen(argv, env=env, start_new_session=True, **options))
        return self.children[-1]

    def call(self, *argv, status=0, **options):
        """Runs a program to its end, and returns its stdout and stderr."""
        child = self.spawn(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = child.communicate(timeout=PATIENCE)
        assert child.returncode == status, errors
        return output, errors

    def job(self):
        """Waits for the next `gpu_job` to start, whoever starts it."""
        self.jobs.append(Job(self.door.accept()[0]))
        return self.jobs[-1]

    def occupy(self, *request):
        self.spawn("gpulock", "run", *request, "--", "gpu-job")
        return self.job()

    def status(self):
        return json.loads(self.call("gpulock", "status", "--json")[0])

    def states(self):
        return [gpu["state"] for gpu in self.status()["gpus"]]

    def wait_for_queue(self, length):
        eventually(lambda: len(self.status()["queue"]) == length, f"the queue has {length} in it")

    def wait_until_free(self):
        eventually(lambda: set(self.states()) == {"free"}, "every GPU is free")
