"""What this process has reserved, and which of its threads may change ``os.environ``."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Iterator, Mapping

from ._errors import Error
from ._hold import Hold


class Process:
    def __init__(self) -> None:
        self.claiming = threading.Lock()
        self.claimed: Hold | None = None
        self.cuda_started_before_claim = False
        # An ended claim under which CUDA started. The process can use no other GPUs.
        self.cuda_stays_on: Hold | None = None
        # The open blocks that have set the variables, outermost first.
        self.blocks: list[Hold] = []

        # Guards `_turns` and `_readers`, and is never held while waiting.
        self._guard = threading.Lock()
        # The one thread that may change the variables. It is listed once for each turn that it has open.
        self._turns: list[threading.Thread] = []
        # How many blocks with set_env=False are open or waiting.
        self._readers = 0

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Gives this thread the right to change the variables, or raises `Error`."""
        thread = threading.current_thread()
        with self._guard:
            if self._turns and self._turns[0] is not thread:
                raise Error(
                    "another thread is using gpulock, and a process has only one CUDA_VISIBLE_DEVICES\n"
                    "Reserve once for all the threads, or give each its own GPU with reserve(set_env=False)."
                )
            if self._readers:
                raise Error(
                    "cannot change CUDA_VISIBLE_DEVICES while a reserve(set_env=False) block depends on it\n"
                    "Make this call before or after those blocks."
                )
            self._turns.append(thread)
        try:
            yield
        finally:
            # Not under the guard, which a forked child may have inherited locked.
            self._turns.pop()

    @contextlib.contextmanager
    def steady_environment(self) -> Iterator[dict[str, str]]:
        """Yields a copy of ``os.environ``. Until the block ends, no reservation starts to change the variables."""
        with self._guard:
            owners = set(self._turns)
            # Threads may divide what the main thread reserved for them. Another thread's GPU is for its own work.
            is_for_us = owners <= {threading.current_thread(), threading.main_thread()}
            if not is_for_us or len(self._turns) > len(self.blocks):
                raise Error(
                    "another thread is changing CUDA_VISIBLE_DEVICES for a reservation of its own\n"
                    "Use set_env=False in every thread, or reserve in the main thread before the others start."
                )
            environment = os.environ.copy()
            self._readers += 1
        try:
            yield environment
        finally:
            if self is current:
                with self._guard:
                    self._readers -= 1

    def open(self, block: Hold) -> None:
        # Under the guard, so that no thread copies half of the variables.
        with self._guard:
            self.blocks.append(block)
            assign(block.variables)

    def close(self, block: Hold) -> None:
        place = self.blocks.index(block)
        del self.blocks[place]
        if place == len(self.blocks):
            assign(block.before)
        else:
            # Coroutines and generators can leave blocks out of order. The later block restores for both.
            self.blocks[place].before.update(block.before)


def assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


current = Process()


def _forget_the_parent() -> None:
    """A forked child has reserved nothing."""
    global current
    current = Process()


os.register_at_fork(after_in_child=_forget_the_parent)
