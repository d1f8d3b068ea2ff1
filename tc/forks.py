"""A forked child has only the thread that forked, so it must not inherit what another thread had half done.

An import, a pass of the compiler and anything else that holds a lock therefore run under `postponed`.
"""

import contextlib
import functools
import importlib

# The hooks of a fork run last first. `logging`'s takes a lock that imports need, so ours must be the later one.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_entrance = threading.RLock()  # a fork holds it, so that it waits only for work that has begun
_busy: dict[int, threading.Lock] = {}  # by thread


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Makes another thread's fork wait. Many threads can be inside, but none may wait there for one that is not."""
    thread, lock = threading.get_ident(), threading.Lock()
    if thread in _busy:
        yield
        return
    with lock:
        try:
            with _entrance:
                _busy[thread] = lock
            yield
        finally:
            _busy.pop(thread, None)


def _wait() -> None:
    _entrance.acquire()
    for thread, lock in list(_busy.items()):
        if thread != threading.get_ident():
            with lock:
                pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait, after_in_parent=_entrance.release, after_in_child=_entrance._at_fork_reinit)  # type: ignore[attr-defined]


@functools.cache
def imported(module: str) -> Any:
    with postponed():
        return importlib.import_module(module)


class cached_property(Generic[T]):
    """As that of `functools`, which before Python 3.12 holds a lock."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
