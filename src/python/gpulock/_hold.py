"""One reservation: what the caller is told of it, and how the module follows and ends it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from pathlib import Path
from typing import Mapping

from . import _command, _cuda


@dataclasses.dataclass(frozen=True)
class Reservation:
    """What was granted."""

    id: str | None
    """The id that ``gpulock release`` takes. None for ``gpus=0``."""
    gpus: tuple[str, ...]
    """The GPUs' ids, as ``gpulock status`` prints them. Unless `set_env` is false, CUDA numbers them from 0."""
    uuids: tuple[str, ...]
    """The GPUs' UUIDs, in the same order."""
    share: float | None
    """The fraction of each GPU. None for whole GPUs."""
    _variables: Mapping[str, str | None] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def cuda_devices(self) -> tuple[int, ...]:
        """The numbers that CUDA gives these GPUs in this process, as in ``f"cuda:{number}"``.

        It asks CUDA, and so starts it. Raises `Error` if CUDA cannot see one of them.
        """
        return tuple(map(_cuda.device_number, self.gpus, self.uuids))

    def environment(self) -> dict[str, str]:
        """A copy of ``os.environ`` for a subprocess, which then sees only these GPUs, numbered from 0."""
        return changed(os.environ.copy(), self._variables)


def changed(environment: Mapping[str, str], variables: Mapping[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in {**environment, **variables}.items() if value is not None}


class Hold:
    """A reservation that ``gpulock hold`` has made for this process."""

    def __init__(self, variables: Mapping[str, str | None], environment: Mapping[str, str]) -> None:
        def entries(name: str) -> tuple[str, ...]:
            return tuple(filter(None, (variables[name] or "").split(",")))

        id, share = variables["GPULOCK_ID"], variables["GPULOCK_SHARE"]
        self.reservation = Reservation(
            id, entries("GPU_ASSIGNED_ID"), entries("GPULOCK_UUIDS"), float(share) if share else None, variables
        )
        self.variables = variables
        self.before = {name: environment.get(name) for name in variables}
        # For later commands, in case the program changes PATH or GPULOCK_DIR.
        self._environment = changed(environment, variables)
        self._lifeline: Path | None = None

    def release(self) -> None:
        _command.release(self.reservation.id, self._environment)

    def is_live(self) -> bool:
        """Whether the hold lasts. False once it has been told to end, even if nested jobs still keep its GPUs.

        ``status`` decides. But ``status`` starts the driver, so later calls first try the hold's lifeline.
        """
        id = self.reservation.id
        if id is None or (self._lifeline and _has_reader(self._lifeline)):
            return True
        shown = _command.find(id, self._environment)
        if shown is None or shown["state"] == "lingering":
            return False
        self._lifeline = self._lifeline or _find_lifeline(id, shown["keeper_pid"])
        return True


def _find_lifeline(id: str, keeper: int | None) -> Path | None:
    """The FIFO ``held/ID.job`` of docs/protocol.md. The keeper has it open, wherever the settings put the folder."""
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{keeper}/fd").iterdir():
            with contextlib.suppress(OSError):
                file = Path(os.readlink(descriptor))
                if file.name == f"{id}.job":
                    return file
    return None


def _has_reader(lifeline: Path) -> bool:
    """Whether a hold's lifeline is alive.

    It loses its name as soon as the hold begins to end. It loses its reader if the hold is killed.
    """
    try:
        descriptor = os.open(lifeline, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except OSError:
        return False
    try:
        # Anyone can put a file under a name that has come free.
        return os.fstat(descriptor).st_uid == os.geteuid()
    finally:
        os.close(descriptor)
