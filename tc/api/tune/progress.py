"""What a person sees of a search, on standard error."""

from __future__ import annotations

import shutil
import sys
import time
from collections import Counter

from tc.api.records import Record


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _standing(record: Record) -> str:
    if not record.seconds or not record.default_seconds:
        return repr(record.options)
    return f"{duration(record.seconds)}, {record.default_seconds / record.seconds:.2f}x the default, {record.options}"


class Progress:
    """A terminal gets one line that is rewritten. A log gets a line for each new best."""

    def __init__(self, name: str, seconds: float, shown: bool) -> None:
        self._name, self._seconds = name, seconds
        self._stream = sys.stderr if shown else None
        self._rewrites = self._stream is not None and self._stream.isatty()
        self._start = time.monotonic()
        self._last = ""

    def _write(self, text: str, end: str) -> None:
        if self._stream is not None:
            print(f"\r\x1b[K{text}" if self._rewrites else text, end=end, file=self._stream, flush=True)

    def update(self, record: Record) -> None:
        elapsed, standing = time.monotonic() - self._start, _standing(record)
        line = f"tuning {self._name}: {elapsed:.0f}/{self._seconds:g} s, {len(record.trials)} tried; {standing}"
        if self._rewrites:
            self._write(line[: shutil.get_terminal_size().columns - 1], "")
        elif standing != self._last:
            self._write(line, "\n")
        self._last = standing

    def finish(self, record: Record, interrupted: bool) -> None:
        counts = Counter(trial.outcome for trial in record.trials)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "nothing tried"
        verb = "stopped tuning" if interrupted else "tuned"
        elapsed = time.monotonic() - self._start
        self._write(f"{verb} {self._name} in {elapsed:.1f} s ({tally}): {_standing(record)}", "\n")
