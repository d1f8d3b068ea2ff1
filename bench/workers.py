"""Work that may crash or hang is done by a child process, a row at a time, so that it costs only that row."""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any

Row = dict[str, Any]  # it has an "error" if it failed


def failure(error: BaseException) -> Row:
    return {"error": f"{type(error).__name__}: {error}"[:2000], "traceback": traceback.format_exc()[-4000:]}


def in_turn(names: Iterable[str], group: Callable[[str], str]) -> list[str]:
    """One of each group, then another of each, so that a run that is cut short has met them all."""
    counts: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
    return sorted(names, key=lambda name: next(counts[group(name)]))


def serve(channel: Connection, names: Iterable[str], answer: Callable[[str], Row]) -> None:
    """The child's side: says what rows it has, and then answers each name that it is sent."""
    channel.send({"names": list(names)})
    while True:
        try:
            name = channel.recv()
        except EOFError:
            return
        try:
            channel.send(answer(name))
        except Exception as error:
            channel.send(failure(error))


def _start(module: str, channel: Connection, *settings: object) -> None:
    os.setpgrp()  # so that what it starts can be killed with it
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        importlib.import_module(module).work(channel, *settings)
    except Exception as error:
        channel.send(failure(error))


def _die_with_parent() -> None:
    """A hung kernel must not keep the GPU after the parent has been killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(0, signal.SIGKILL)


class Worker:
    """Runs `work(channel, *settings)` of a module, which the parent need not be able to import.

    A fault spoils a CUDA context for good, so the child is replaced after a failure, unless the row says "healthy".
    """

    def __init__(self, module: str, *settings: object) -> None:
        self._module, self._settings = module, settings
        self._process: multiprocessing.process.BaseProcess | None = None
        self._greeting: Row = {}
        self._lock, self._ended = threading.Lock(), False

    def start(self, patience: float) -> Row:
        """Its "names", or the "error" that keeps it from working."""
        with self._lock:
            if self._ended:
                return {"error": "stopped"}
            if self._process is not None:
                return self._greeting
            context = multiprocessing.get_context("spawn")
            self._channel, theirs = context.Pipe()
            self._process = context.Process(target=_start, args=(self._module, theirs, *self._settings))
            self._process.start()
            theirs.close()
        self._greeting = self._receive(patience)
        return self._greeting

    def row(self, name: str, patience: float) -> Row:
        greeting = self.start(patience)
        return greeting if "error" in greeting else self._receive(patience, name)

    def _receive(self, patience: float, request: str | None = None) -> Row:
        try:
            if request is not None:
                self._channel.send(request)
            row = self._channel.recv() if self._channel.poll(patience) else {"error": f"no answer in {patience:g} s"}
        except (EOFError, OSError):
            row = {"error": "the process died"}
        if not row.pop("healthy", "error" not in row):
            self._kill()
        return row

    def _kill(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.kill()
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.join(5)  # a process that is stuck in the driver may never end
                self._process = None

    def close(self) -> None:
        """For good. Another thread's `row` then returns at once."""
        self._ended = True
        self._kill()
