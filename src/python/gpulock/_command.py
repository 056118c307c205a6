"""Finds and runs the ``gpulock`` command."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, Mapping

from ._errors import Error, Timeout

_NO_GPU_IN_TIME = 75
_FAILED = 125
# The starts of the messages that say why `hold` is still waiting.
_PROGRESS = ("gpulock: waiting for ", "gpulock: passing over ", "gpulock: the NVIDIA driver is slow")


def hold(request: Mapping[str, object], environment: Mapping[str, str]) -> dict[str, str | None]:
    """Runs ``gpulock hold`` with these options. Returns the variables to set, with None for each variable to unset."""
    options = [f"--{name}={value}" for name, value in request.items() if value is not None]
    messages = []
    with _start(["hold", f"--pid={os.getpid()}", "--format=json", *options], environment) as child:
        assert child.stdout and child.stderr
        try:
            for line in child.stderr:
                if line.startswith(_PROGRESS):
                    tell(line)
                else:
                    messages.append(line)
            child.wait()
        except BaseException:
            # Leave the queue, and give back a GPU that came in the same moment.
            child.terminate()
            child.wait()
            release(json.loads(child.stdout.read() or "{}").get("GPULOCK_ID"), environment)
            raise
        output = child.stdout.read()
    # Where SIGCHLD is ignored every status reads as 0, and only the lack of output shows a failure.
    _check(child.returncode or (0 if output else _FAILED), "".join(messages))
    return {"GPULOCK_ID": None, "GPULOCK_PARENTS": None, "GPULOCK_SHARE": None, **json.loads(output)}


def release(id: str | None, environment: Mapping[str, str]) -> None:
    if id is None:
        return
    try:
        _call(["release", id], environment)
    except Error:
        if find(id, environment):
            raise
        tell(f"gpulock: reservation {id} had already ended\n")


def status(environment: Mapping[str, str]) -> dict[str, Any]:
    return dict(json.loads(_call(["status", "--json"], environment)))


def find(id: str, environment: Mapping[str, str]) -> dict[str, Any] | None:
    """The reservation as ``status`` shows it. None once it has gone."""
    return next((shown for shown in status(environment)["reservations"] if shown["id"] == id), None)


def _call(arguments: list[str], environment: Mapping[str, str]) -> str:
    with _start(arguments, environment) as child:
        output, messages = child.communicate()
    _check(child.returncode, messages)
    return output


def _check(returncode: int, messages: str) -> None:
    if returncode != 0:
        ending = f"was ended by signal {-returncode}" if returncode < 0 else f"exited with status {returncode}"
        text = messages.replace("gpulock: ", "", 1).strip() or f"gpulock {ending}"
        raise Timeout(text) if returncode == _NO_GPU_IN_TIME else Error(text)
    if messages:
        tell(messages)


def tell(text: str) -> None:
    """Writes to ``sys.stderr``, which notebooks and Celery show, unlike descriptor 2.

    ``sys.stderr`` may be closed or None.
    """
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


def _start(arguments: list[str], environment: Mapping[str, str]) -> subprocess.Popen[str]:
    program = _program(environment)
    try:
        return subprocess.Popen(
            [program, *arguments],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise Error(f"cannot run {program}: {error.strerror}") from error


def _program(environment: Mapping[str, str]) -> str:
    """Finds the command. It prefers the copy that was installed with this module, which need not be on PATH."""
    packages = Path(__file__).absolute().parent.parent
    # PREFIX/lib/python3.X/site-packages goes with PREFIX/bin, and `pip install --target DIR` makes DIR/bin.
    prefix = packages.parent.parent.parent if packages.name in ("site-packages", "dist-packages") else packages
    folders = [str(prefix / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path(environment)]
    program = shutil.which("gpulock", path=os.pathsep.join(folders))
    if program is None:
        raise Error("cannot find the gpulock command\nInstall it in this Python environment, or put it on PATH.")
    return program
