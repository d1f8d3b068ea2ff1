"""What every pass runs under: one lock, a net for our own bugs, and the check of its work."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

from tc import forks, sema
from tc.diagnostics import Error, InternalError
from tc.ir.kernel import Kernel
from tc.ir.program import Program

_lock = threading.RLock()  # isl is not thread-safe


@contextlib.contextmanager
def guarded(stage: str, subject: str) -> Iterator[None]:
    """Turns any exception that is not meant for the user into an `InternalError`."""
    try:
        yield
    except (Error, sema.NeedsValue, MemoryError, Warning):
        raise
    except Exception as error:
        cause = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        raise InternalError(f"a bug in tc: {stage} failed on {subject}. Please report it.\n{cause}") from error


@contextlib.contextmanager
def running(stage: str, subject: str) -> Iterator[None]:
    with forks.postponed(), _lock, guarded(stage, subject):
        yield


def verify(program: Program) -> None:
    """Checks a pass's work, if `TC_VERIFY` is set."""
    if os.environ.get("TC_VERIFY"):
        with forks.postponed():
            from tc.ir import verify

        verify.verify(program)


def verify_kernels(kernels: Sequence[Kernel], original: Kernel) -> None:
    """Checks the kernels that stand for `original`, if `TC_VERIFY` is set."""
    if os.environ.get("TC_VERIFY"):
        with forks.postponed():
            from tc.ir import verify

        verify.verify_kernels(kernels, original)


def disabled() -> list[str]:
    """The passes that `TC_DISABLE` names, so that tests can compare results with and without each."""
    return os.environ.get("TC_DISABLE", "").replace(",", " ").split()
