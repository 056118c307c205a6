"""Reserve GPUs for this Python process, through the ``gpulock`` command.

    with gpulock.reserve():
        train()

Reserve before CUDA starts. CUDA reads ``CUDA_VISIBLE_DEVICES`` once, at its first use in the process, and
``torch.cuda.is_available()`` is such a use.

The locks and the queue belong to the command. This module only calls it and sets the variables that it prints.
"""

from __future__ import annotations

import contextlib
import os
import warnings
from typing import Any, Iterable, Iterator, Mapping

from . import _command, _cuda, _process
from ._errors import CudaStartedWarning, Error, Timeout
from ._hold import Hold as _Hold
from ._hold import Reservation

__all__ = [
    "CudaStartedWarning",
    "Error",
    "Reservation",
    "Timeout",
    "claim",
    "current_gpu",
    "release",
    "reserve",
    "status",
]

_TOO_LATE = "CUDA has already started in this process and will ignore the new reservation; reserve earlier"


@contextlib.contextmanager
def reserve(
    gpus: int | str | None = None,
    share: float | str | None = None,
    timeout: float | str | None = None,
    *,
    devices: int | str | Iterable[int | str] | None = None,
    model: str | None = None,
    min_memory: str | None = None,
    free_memory: str | None = None,
    priority: int | None = None,
    time_limit: float | str | None = None,
    idle_limit: float | str | None = None,
    reclaim_after: float | str | None = None,
    note: str | None = None,
    set_env: bool = True,
) -> Iterator[Reservation]:
    """Hold GPUs for a ``with`` block, and point ``os.environ`` at them until it ends.

    Enter it before CUDA starts. Once started, CUDA stays on those GPUs after the block too, so a process that
    needs a GPU more than once should use `claim`, or do each piece of work in a subprocess.

    A block inside another reservation divides that one. Only one thread at a time can have blocks open that set
    the variables.

    Args:
        gpus: How many, or ``"all"``. The default is 1, or with `devices` all of those. 0 hides every GPU.
        share: Part of each GPU: ``0.25``, ``"1/3"`` or ``"10G"``.
        timeout: Seconds to wait, or a duration like ``"10m"``. 0 does not wait, and None waits for ever.
        devices: Only these GPUs: ids, UUIDs, or a list like ``"0-3,6"``.
        model: Only GPUs whose name contains this.
        min_memory: Only GPUs with this much memory in total, like ``"40G"``.
        free_memory: A share of this size, like ``"10G"``, on any GPU that has the room. Not with `share`.
        priority: Higher is served first.
        time_limit: End the reservation after this long. The code is not stopped, and then runs unreserved.
        idle_limit: End the reservation once the process has had no CUDA context on the GPUs for this long.
        reclaim_after: Once the GPUs have done no work for this long, end the reservation as soon as that lets another
            job start. It is never ended while the process has a CUDA context there.
        note: Shown by ``gpulock status`` and ``gpulock history``.
        set_env: False leaves ``os.environ`` alone, so that each thread can have a GPU of its own. The code must
            then use `Reservation.cuda_devices` or `Reservation.environment`. CUDA may have started already.

    Raises:
        Timeout: No GPU came free in time.
        Error: Anything else. Either way nothing is held and ``os.environ`` is as it was.
    """
    request = _request(
        gpus,
        share,
        timeout,
        devices,
        model,
        min_memory,
        free_memory,
        priority,
        time_limit,
        idle_limit,
        reclaim_after,
        note,
    )
    process = _process.current
    with contextlib.ExitStack() as stack:
        if set_env:
            stack.enter_context(process.turn())
            environment = os.environ.copy()
            if _cuda.has_started():
                warnings.warn(_TOO_LATE, CudaStartedWarning, stacklevel=3)
        else:
            environment = stack.enter_context(process.steady_environment())
        hold = _Hold(_command.hold(request, environment), environment)
        try:
            if set_env:
                process.open(hold)
            yield hold.reservation
        finally:
            # A forked child that leaves the block must not end its parent's hold.
            if process is _process.current:
                if hold in process.blocks:
                    process.close(hold)
                hold.release()


def claim(
    gpus: int | str | None = None,
    share: float | str | None = None,
    timeout: float | str | None = None,
    *,
    devices: int | str | Iterable[int | str] | None = None,
    model: str | None = None,
    min_memory: str | None = None,
    free_memory: str | None = None,
    priority: int | None = None,
    time_limit: float | str | None = None,
    idle_limit: float | str | None = None,
    reclaim_after: float | str | None = None,
    note: str | None = None,
) -> Reservation:
    """Hold GPUs until `release`, or until this process ends. For notebooks, and a process pool's ``initializer``.

    Call it before CUDA starts. The arguments and errors are those of `reserve`.

    While the reservation lasts, later calls return it, whatever they ask for. Once it has ended, the next call
    restores the variables and reserves anew. If CUDA has started by then, that call waits for the same GPUs,
    because the process cannot move.

    A forked child makes a claim of its own, which divides its parent's reservation if there is one.
    """
    process = _process.current
    with process.claiming:
        if process.claimed and process.claimed.is_live():
            return process.claimed.reservation
        request = _request(
            gpus,
            share,
            timeout,
            devices,
            model,
            min_memory,
            free_memory,
            priority,
            time_limit,
            idle_limit,
            reclaim_after,
            note,
        )
        with process.turn():
            if process.blocks:
                raise Error("claim() would outlast the reserve() block around it\nCall it before the block.")
            if process.claimed:
                _command.tell(f"gpulock: reservation {process.claimed.reservation.id} has ended; reserving again\n")
                _forget_claim(process, process.claimed)
            environment = os.environ.copy()
            if process.cuda_stays_on:
                variables = _hold_the_same_gpus(process.cuda_stays_on, request, environment)
            else:
                process.cuda_started_before_claim = _cuda.has_started()
                if process.cuda_started_before_claim:
                    warnings.warn(_TOO_LATE, CudaStartedWarning, stacklevel=2)
                variables = _command.hold(request, environment)
            process.claimed = _Hold(variables, environment)
            _process.assign(variables)
            return process.claimed.reservation


def release() -> None:
    """End this process's `claim`, and restore the variables. Without a claim it does nothing.

    If CUDA has started, it stays on those GPUs. Do not use it again before the next `claim`.
    """
    process = _process.current
    with process.claiming:
        claimed = process.claimed
        if claimed is None:
            return
        with process.turn():
            if process.blocks:
                raise Error("release() would end the claim that a reserve() block divides\nCall it after the block.")
            claimed.release()
            _forget_claim(process, claimed)
    if process.cuda_stays_on:
        warnings.warn(
            f"CUDA stays on GPU {','.join(claimed.reservation.gpus)}, which is busy for others while this process "
            "has a context there; end the process or restart the kernel to free it",
            CudaStartedWarning,
            stacklevel=2,
        )


def current_gpu() -> str | None:
    """The id of this process's GPU, like ``"2"``, or ``"0,1"`` for several. None without one.

    It reads ``GPU_ASSIGNED_ID``, so it also answers in subprocesses and under ``gpulock run``.
    """
    return os.environ.get("GPU_ASSIGNED_ID") or None


def status() -> dict[str, Any]:
    """The host's ``gpus``, ``reservations`` and ``queue``, as ``gpulock status --json`` gives them."""
    return _command.status(os.environ)


def _request(
    gpus: int | str | None,
    share: float | str | None,
    timeout: float | str | None,
    devices: int | str | Iterable[int | str] | None,
    model: str | None,
    min_memory: str | None,
    free_memory: str | None,
    priority: int | None,
    time_limit: float | str | None,
    idle_limit: float | str | None,
    reclaim_after: float | str | None,
    note: str | None,
) -> dict[str, object]:
    return {
        "gpus": gpus,
        "share": share,
        "timeout": timeout,
        "devices": devices if devices is None or isinstance(devices, (int, str)) else ",".join(map(str, devices)),
        "model": model,
        "min-memory": min_memory,
        "free-memory": free_memory,
        "priority": priority,
        "time-limit": time_limit,
        "idle-limit": idle_limit,
        "reclaim-after": reclaim_after,
        "note": note,
    }


def _forget_claim(process: _process.Process, claimed: _Hold) -> None:
    if claimed.reservation.gpus and _cuda.has_started() and not process.cuda_started_before_claim:
        process.cuda_stays_on = claimed
    _process.assign(claimed.before)
    process.claimed = None


def _hold_the_same_gpus(
    old: _Hold, request: Mapping[str, object], environment: Mapping[str, str]
) -> dict[str, str | None]:
    """Holds the GPUs of an earlier claim again, because CUDA has started on them.

    Any other GPU would be held and unused, while CUDA worked on a GPU that may be someone else's.
    """
    gpus = old.reservation.gpus
    why = f"CUDA has started on GPU {','.join(gpus)} and cannot move. For other GPUs, restart the process or kernel."
    if str(request["gpus"]).lower() not in ("none", "all", str(len(gpus))):
        raise Error(f"cannot claim gpus={request['gpus']}\n{why}")
    # Keep the old values, which list the GPUs in the order in which CUDA read them.
    same = {name: old.variables[name] for name in ("CUDA_VISIBLE_DEVICES", "GPU_ASSIGNED_ID", "GPULOCK_UUIDS")}
    pool = {**environment, "CUDA_VISIBLE_DEVICES": ",".join(old.reservation.uuids)}
    try:
        return {**_command.hold({**request, "gpus": len(gpus)}, pool), **same}
    except Error as error:
        raise type(error)(f"{error}\n{why}") from None
