"""Reserve GPUs for this Python process, through the ``gpulock`` command.

    with gpulock.reserve():
        train()

Reserve before CUDA starts. CUDA reads ``CUDA_VISIBLE_DEVICES`` once, at its first use in the process, and
``torch.cuda.is_available()`` is such a use.

The locks and the queue belong to the command. This module only calls it and sets the variables that it prints.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import warnings
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping

__all__ = ["CudaStartedWarning", "Error", "Reservation", "Timeout", "claim", "current_gpu", "reserve", "status"]

_NO_GPU_IN_TIME = 75
_FAILED = 125
# How the messages begin that say why `hold` has not returned yet.
_PROGRESS = ("gpulock: waiting for ", "gpulock: passing over ", "gpulock: the NVIDIA driver is slow")


class Error(Exception):
    """gpulock failed or refused. The text is its message."""


class Timeout(Error, TimeoutError):
    """No GPU came free in time."""


class CudaStartedWarning(RuntimeWarning):
    """CUDA has already chosen this process's GPUs, and will not follow a new reservation."""


@dataclasses.dataclass(frozen=True)
class Reservation:
    """What was granted."""

    id: str | None
    """The id that ``gpulock release`` takes. None for ``gpus=0``."""
    gpus: tuple[str, ...]
    """The GPUs' ids, as ``gpulock status`` prints them. CUDA numbers them from 0, in this order."""
    uuids: tuple[str, ...]
    """The GPUs' UUIDs, in the same order."""
    share: float | None
    """The fraction of each GPU. None for whole GPUs."""


class _Process:
    """What this process has reserved. A forked child has reserved nothing, so it gets a new one."""

    def __init__(self) -> None:
        # Held by the one thread that may change the variables, until its last block ends.
        self.turn = threading.RLock()
        self.claiming = threading.Lock()
        self.claimed: Reservation | None = None
        self.blocks: list[_Block] = []


@dataclasses.dataclass(eq=False)
class _Block:
    """An open ``with reserve()``."""

    before: dict[str, str | None]


_process = _Process()


def _forget_the_parent() -> None:
    global _process
    _process = _Process()


os.register_at_fork(after_in_child=_forget_the_parent)


@contextlib.contextmanager
def reserve(
    gpus: int | str | None = None,
    share: float | str | None = None,
    timeout: float | str | None = None,
    *,
    devices: int | str | Iterable[int | str] | None = None,
    model: str | None = None,
    min_memory: str | None = None,
    priority: int | None = None,
    note: str | None = None,
) -> Iterator[Reservation]:
    """Hold GPUs for a ``with`` block, and point ``os.environ`` at them until it ends.

    Enter it before CUDA starts. Once started, CUDA stays on those GPUs after the block too, so a process that
    needs a GPU more than once should use `claim`, or do each piece of work in a subprocess.

    A block inside another reservation divides that one. Only one thread at a time can have blocks open.

    Args:
        gpus: How many, or ``"all"``. The default is 1, or with `devices` all of those. 0 hides every GPU.
        share: Part of each GPU: ``0.25``, ``"1/3"`` or ``"10G"``.
        timeout: Seconds to wait, or a duration like ``"10m"``. 0 does not wait, and None waits for ever.
        devices: Only these GPUs: ids, UUIDs, or a list like ``"0-3,6"``.
        model: Only GPUs whose name contains this.
        min_memory: Only GPUs with this much memory in total, like ``"40G"``.
        priority: Higher is served first.
        note: Shown by ``gpulock status`` and ``gpulock history``.

    Raises:
        Timeout: No GPU came free in time.
        Error: Anything else. Either way nothing is held and ``os.environ`` is as it was.
    """
    request = _request(gpus, share, timeout, devices, model, min_memory, priority, note)
    process = _process
    with _turn(process):
        _warn_if_cuda_has_started(stacklevel=4)
        variables = _hold(request)
        # Kept for `release`, in case the block changes PATH or GPULOCK_DIR.
        environment = {**os.environ, **{name: value for name, value in variables.items() if value is not None}}
        block = _Block({name: os.environ.get(name) for name in variables})
        process.blocks.append(block)
        try:
            _assign(variables)
            yield _reservation(variables)
        finally:
            # A forked child that leaves the block must not end its parent's hold.
            if process is _process:
                _close(process.blocks, block)
                _release(variables["GPULOCK_ID"], environment)


def claim(
    gpus: int | str | None = None,
    share: float | str | None = None,
    timeout: float | str | None = None,
    *,
    devices: int | str | Iterable[int | str] | None = None,
    model: str | None = None,
    min_memory: str | None = None,
    priority: int | None = None,
    note: str | None = None,
) -> Reservation:
    """Hold GPUs until this process ends, however it ends. Made to be a process pool's ``initializer``.

    Call it before CUDA starts. The arguments and errors are those of `reserve`.

    After one call has succeeded, later ones return the same reservation, whatever they ask for. A forked child
    makes a claim of its own, which divides its parent's reservation if there is one.
    """
    process = _process
    with process.claiming:
        if process.claimed is None:
            with _turn(process):
                if process.blocks:
                    raise Error("claim() would outlast the reserve() block around it\nCall it before the block.")
                _warn_if_cuda_has_started(stacklevel=3)
                variables = _hold(_request(gpus, share, timeout, devices, model, min_memory, priority, note))
                _assign(variables)
                process.claimed = _reservation(variables)
        return process.claimed


def current_gpu() -> str | None:
    """The id of this process's GPU, like ``"2"``, or ``"0,1"`` for several. None without one.

    It reads ``GPU_ASSIGNED_ID``, so it also answers in subprocesses and under ``gpulock run``.
    """
    return os.environ.get("GPU_ASSIGNED_ID") or None


def status() -> dict[str, Any]:
    """The host's ``gpus``, ``reservations`` and ``queue``, as ``gpulock status --json`` gives them."""
    return _status(os.environ)


@contextlib.contextmanager
def _turn(process: _Process) -> Iterator[None]:
    if not process.turn.acquire(blocking=False):
        raise Error(
            "another thread is using gpulock, and a process has only one CUDA_VISIBLE_DEVICES\n"
            "Reserve once for all the threads, or use processes."
        )
    try:
        yield
    finally:
        # Only its owner can release the lock, and a forked child has no use for this one.
        if process is _process:
            process.turn.release()


def _request(
    gpus: int | str | None,
    share: float | str | None,
    timeout: float | str | None,
    devices: int | str | Iterable[int | str] | None,
    model: str | None,
    min_memory: str | None,
    priority: int | None,
    note: str | None,
) -> list[str]:
    options = {
        "gpus": gpus,
        "share": share,
        "timeout": timeout,
        "devices": devices if devices is None or isinstance(devices, (int, str)) else ",".join(map(str, devices)),
        "model": model,
        "min-memory": min_memory,
        "priority": priority,
        "note": note,
    }
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def _reservation(variables: Mapping[str, str | None]) -> Reservation:
    def entries(name: str) -> tuple[str, ...]:
        return tuple(filter(None, (variables[name] or "").split(",")))

    share = variables["GPULOCK_SHARE"]
    return Reservation(
        variables["GPULOCK_ID"], entries("GPU_ASSIGNED_ID"), entries("GPULOCK_UUIDS"), float(share) if share else None
    )


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _close(blocks: list[_Block], block: _Block) -> None:
    place = blocks.index(block)
    del blocks[place]
    if place == len(blocks):
        _assign(block.before)
    else:
        # Coroutines and generators can leave blocks out of order. The later block restores for both.
        blocks[place].before.update(block.before)


def _warn_if_cuda_has_started(stacklevel: int) -> None:
    """Asks the driver's library only if it is loaded already. Until cuInit, it refuses to count the GPUs."""
    try:
        import ctypes

        count = ctypes.c_int(0)
        refused = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(count))
    except (ImportError, OSError, AttributeError):
        return
    if not refused and count.value > 0:
        message = "CUDA has already started in this process and will ignore the new reservation; reserve earlier"
        warnings.warn(message, CudaStartedWarning, stacklevel=stacklevel)


def _hold(request: list[str]) -> dict[str, str | None]:
    """Returns the variables to set, and None for those to unset."""
    messages = []
    with _start(["hold", f"--pid={os.getpid()}", "--format=json", *request], os.environ) as child:
        assert child.stdout and child.stderr
        try:
            for line in child.stderr:
                if line.startswith(_PROGRESS):
                    _tell(line)
                else:
                    messages.append(line)
            child.wait()
        except BaseException:
            # Leave the queue, and give back a GPU that came in the same moment.
            child.terminate()
            child.wait()
            _release(json.loads(child.stdout.read() or "{}").get("GPULOCK_ID"), os.environ)
            raise
        output = child.stdout.read()
    # Where SIGCHLD is ignored every status reads as 0, and only the lack of output shows a failure.
    _check(child.returncode or (0 if output else _FAILED), "".join(messages))
    return {"GPULOCK_ID": None, "GPULOCK_PARENTS": None, "GPULOCK_SHARE": None, **json.loads(output)}


def _release(id: str | None, environment: Mapping[str, str]) -> None:
    if id is None:
        return
    try:
        _call(["release", id], environment)
    except Error:
        if any(reservation["id"] == id for reservation in _status(environment)["reservations"]):
            raise
        _tell(f"gpulock: reservation {id} had already ended\n")


def _status(environment: Mapping[str, str]) -> dict[str, Any]:
    return dict(json.loads(_call(["status", "--json"], environment)))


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
        _tell(messages)


def _tell(text: str) -> None:
    """Writes to ``sys.stderr``, which notebooks and Celery show, unlike descriptor 2. It may be closed or None."""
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
    """Prefers the command that was installed with this module, whose folder need not be on PATH."""
    packages = Path(__file__).absolute().parent.parent
    # PREFIX/lib/python3.X/site-packages goes with PREFIX/bin, and `pip install --target DIR` makes DIR/bin.
    prefix = packages.parent.parent.parent if packages.name in ("site-packages", "dist-packages") else packages
    folders = [str(prefix / "bin"), sysconfig.get_path("scripts"), *os.get_exec_path(environment)]
    program = shutil.which("gpulock", path=os.pathsep.join(folders))
    if program is None:
        raise Error("cannot find the gpulock command\nInstall it in this Python environment, or put it on PATH.")
    return program
