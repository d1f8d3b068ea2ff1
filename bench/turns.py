"""Processes compile side by side, and each then has the machine to itself to take its timings."""

from __future__ import annotations

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path


class Turns:
    """A readers-writer lock on files in `folder`, so that a process that is killed lets go of it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._held("queue", fcntl.LOCK_EX):
            pass  # those who wait to be alone go first, or each would sit out another's whole compilation
        with self._held("machine", fcntl.LOCK_SH):
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        with self._held("queue", fcntl.LOCK_SH), self._held("machine", fcntl.LOCK_EX):
            yield

    @contextlib.contextmanager
    def _held(self, name: str, mode: int) -> Iterator[None]:
        with (self._folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, mode)
            yield
