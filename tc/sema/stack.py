"""Room to recurse: the limits allow 200 levels of calls, each inside 200 levels of nesting."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

from tc.diagnostics import MAX_CALL_DEPTH, MAX_NESTING

# Python calls Python without using the C stack, so these cost only heap. A recursion in this package must therefore
# not pass through C: it uses list comprehensions, never `map` or a generator that a built-in consumes.
_FRAMES = 40 * MAX_CALL_DEPTH * MAX_NESTING


class _Room:
    """The limit belongs to the process, so the last thread to leave restores it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.usual = 0

    def after_fork(self) -> None:
        if self.users:
            sys.setrecursionlimit(self.usual)
        self.lock, self.users = threading.Lock(), 0


_room = _Room()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_room.after_fork)


@contextlib.contextmanager
def deep_stack() -> Iterator[None]:
    with _room.lock:
        if not _room.users:
            _room.usual = sys.getrecursionlimit()
            sys.setrecursionlimit(_room.usual + _FRAMES)
        _room.users += 1
    try:
        yield
    finally:
        with _room.lock:
            _room.users -= 1
            if not _room.users:
                sys.setrecursionlimit(_room.usual)
