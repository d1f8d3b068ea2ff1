"""The process in which candidates run, so that a crash or a hang costs only that process.

It is a fresh interpreter: CUDA does not survive a fork, and `multiprocessing` would run the user's script again.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import resource
import select
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from tc import forks
from tc.api.tune.rig import Job, Rig
from tc.diagnostics import BackendError, Error
from tc.pipeline.guards import guarded

START = "import sys; sys.path[:] = sys.argv[2:]; from tc.api.tune.worker import serve; serve(sys.argv[1])"


class CrashError(Exception):
    """The worker died. The message is the last that it printed."""


class HangError(Exception):
    """The worker did not answer in time, and was killed."""


class Worker:
    """Calls the methods of a `Rig`. It starts a process whenever it has none."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None
        with (folder / "job").open("wb") as stream:
            pickle.dump(job, stream, pickle.HIGHEST_PROTOCOL)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def _start(self) -> subprocess.Popen[bytes]:
        with forks.postponed(), (self._folder / "log").open("wb") as log:  # a child would keep the pipes open
            return subprocess.Popen(
                [sys.executable, "-c", START, str(self._folder / "job"), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, "TMPDIR": str(self._folder)},  # a compiler that is killed leaves files behind
                start_new_session=True,  # Ctrl-C is for the search, which kills the worker and its compilers together
            )

    def ask(self, limit: float, method: str, *args: Any) -> Any:
        """Raises the `tc.Error` that the method does, and `HangError` after `limit` seconds."""
        process = self._process = self._process or self._start()
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump((method, args), process.stdin)
            process.stdin.flush()
            answers = select.poll()
            answers.register(process.stdout, select.POLLIN)
            if not answers.poll(1000 * min(max(limit, 0), 1e6)):
                self.stop()
                raise HangError
            answer = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            self.stop()
            last_words = (self._folder / "log").read_text(errors="replace").strip()[-1000:]
            raise CrashError(last_words or f"exit status {process.returncode}") from None
        if isinstance(answer, Error):
            raise answer
        return answer

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a dead group
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
                pass


def serve(job_path: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    with open(job_path, "rb") as stream:
        job = pickle.load(stream)
    rig = Rig(job)
    while True:
        method, args = requests.get()
        try:
            with guarded("tuning", job.unit.name):
                answer = getattr(rig, method)(*args)
        except Error as error:
            answer = error
        except MemoryError:
            answer = BackendError(f"there is not enough memory to tune {job.unit.name}, which copies its arguments")
        pickle.dump(answer, answers)
        answers.flush()


def _listen(requests: queue.SimpleQueue[tuple[str, tuple[Any, ...]]]) -> None:
    """Ends the worker when the search has gone, even in the middle of a kernel that hangs."""
    try:
        stream = os.fdopen(os.dup(0), "rb")
        while True:
            requests.put(pickle.load(stream))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)
