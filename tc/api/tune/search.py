"""The search: from the default, through the hints of other records, to the neighbours of the best so far."""

from __future__ import annotations

import contextlib
import math
import numbers
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tc.api import notices, records, runners
from tc.api.backends import Backend
from tc.api.binding import Binding
from tc.api.records import Record, Subject, Trial
from tc.api.tune import arguments, space
from tc.api.tune.progress import Progress
from tc.api.tune.rig import Job, Race
from tc.api.tune.worker import CrashError, HangError, Worker
from tc.diagnostics import ArgumentError, BackendError, Error
from tc.options import Options
from tc.pipeline import plans
from tc.runtime import cuda

GAIN = 0.97  # a candidate must take at most this share of its rival's time
WINS = 0.6  # and win this share of the rounds
LEAST_BUILD_LIMIT = 10.0  # seconds that any candidate may take to compile
LEAST_RUN_LIMIT = 2.0
_SCREENING, _CONFIRMING, _FINAL = 0.06, 0.2, 0.6  # seconds for each kind of race
_GRACE = 2.0  # seconds past the budget in which the default and the winner may still be measured
_HINTS = 3


class _OutOfTimeError(Exception):
    pass


class _WrongError(Exception):
    pass


_OUTCOMES = {ArgumentError: "impossible", _WrongError: "wrong", CrashError: "crashed", HangError: "hung"}
_FAILURES = (Error, _WrongError, CrashError, HangError)


def tune(
    binding: Binding, values: Sequence[Any], backend: Backend, start: Options, seconds: float, progress: bool
) -> Record:
    """`start` is tried first, and its `tf32` and `fast_math` hold for every candidate."""
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool) or not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds is a positive number, not {seconds!r}")
    if backend.target is None:
        raise ArgumentError("the reference back end makes no kernels, so it has nothing to tune")
    unit, end = binding.unit, time.monotonic() + float(seconds)
    display = Progress(unit.name, float(seconds), progress)
    copied = runners.unusable(binding, backend)
    signature = binding.signature(values, copied)
    checked = notices.check(unit, signature)
    default = Options(tf32=start.tf32, fast_math=start.fast_math)
    if start != default:
        plans.plan(unit, signature, backend.target, start)  # says why, if it is impossible

    subject, compiler = Subject.of(signature, backend, default), plans.compiler_digest()
    constants = {name: signature.value_of(name) for name in sorted(checked.constants)}
    record = records.find(unit, signature, backend, default) or Record(subject, constants, compiler, default)
    if record.compiler != compiler:  # the same options may now make other kernels
        record = replace(record, compiler=compiler, trials=())
    near = (replace(r.options, tf32=start.tf32, fast_math=start.fast_math) for r in records.nearest(unit, subject))
    hints = [start, *[options for options in dict.fromkeys(near) if options != default][:_HINTS]]

    device = binding.home.device if backend.name == "cuda" else None
    if backend.name == "cuda" and device is None:
        device = cuda.current_device()
    job = Job(unit, arguments.pack(binding, values, copied), backend, device, default)
    with _worker(job) as worker:
        return Search(job, worker, record, end, display).run(hints)


@contextlib.contextmanager
def _worker(job: Job) -> Iterator[Worker]:
    try:
        with tempfile.TemporaryDirectory(prefix="tc-tune-", ignore_cleanup_errors=True) as folder:
            worker = Worker(job, Path(folder))
            try:
                yield worker
            finally:
                worker.stop()
    except OSError as error:
        raise BackendError(f"cannot start a process to tune in: {error}. Free some space, or set TMPDIR.") from None


class Search:
    """At every moment `record` holds options that were checked, and beat the default in a race."""

    def __init__(self, job: Job, worker: Worker, record: Record, end: float, display: Progress) -> None:
        self.record = record
        self._job, self._worker, self._end, self._display = job, worker, end, display
        self._build_limit = self._run_limit = math.inf  # until the default has shown what is normal

    def run(self, hints: Sequence[Options]) -> Record:
        interrupted, end = False, self._end
        self._end = end + _GRACE
        try:
            self._display.update(self.record)
            self._measure_default()
            self._measure_best()
            resumed = self.record.options
            self._end = end - _FINAL - 12 * (self.record.default_seconds or 0)
            with contextlib.suppress(_OutOfTimeError):
                self._explore(hints)
            self._end = end + _GRACE
            if self.record.options != resumed:  # the winner of many races may have been lucky
                self._measure_best()
        except _OutOfTimeError:
            if self.record.seconds is None:
                notices.warn(
                    f"the time ran out before {self._job.unit.name} had compiled and run; give it more seconds"
                )
        except KeyboardInterrupt:
            interrupted = True
        records.save(self._job.unit, self.record)
        self._display.finish(self.record, interrupted)
        return self.record

    def _ask(self, limit: float, method: str, *args: Any) -> Any:
        left = self._end - time.monotonic()
        if left <= 0:
            raise _OutOfTimeError
        if not self._worker.is_running:
            limit += self._build_limit
        try:
            return self._worker.ask(min(limit, left), method, *args)
        except HangError:
            if left < limit:
                raise _OutOfTimeError from None
            raise

    def _race(self, candidate: Options, rival: Options, seconds: float) -> Race:
        race: Race = self._ask(self._run_limit + seconds, "race", candidate, rival, seconds)
        return race

    def _verify(self, options: Options) -> None:
        self._ask(self._build_limit, "build", options)
        if not self._ask(self._run_limit, "check", options):
            raise _WrongError

    def _measure_default(self) -> None:
        """Its errors are the caller's, and its times set the limits for the others."""
        default, name, start = self._job.default, self._job.unit.name, time.monotonic()
        try:
            plan = self._ask(math.inf, "plan", default)
            self._ask(math.inf, "build", default)
            built = time.monotonic()
            self._verify(default)
            checked = time.monotonic()
            seconds = self._race(default, default, 0).seconds
        except CrashError as crash:
            raise BackendError(f"the process that tunes {name} died with the default options: {crash}") from None
        except _WrongError:
            reason = "two runs on these arguments give different results, so no candidate could be checked"
            raise ArgumentError(f"cannot tune {name}: {reason}") from None
        self._build_limit = max(LEAST_BUILD_LIMIT, 4 * (built - start))
        self._run_limit = max(LEAST_RUN_LIMIT, 4 * (checked - built) + 40 * seconds)
        if self.record.options == default:
            self.record = replace(self.record, seconds=seconds, default_seconds=seconds)
        if not self.record.trials:
            self._note(Trial(default, "timed", seconds, plan))

    def _measure_best(self) -> None:
        """Goes back to the default unless the best beats it again."""
        best, default = self.record.options, self._job.default
        if best == default:
            return
        seconds = self.record.default_seconds
        try:
            self._verify(best)
            race = self._race(best, default, _FINAL)
            if _is_won(race):
                self._crown(best, race)
                return
            seconds = race.rival_seconds
        except _FAILURES:
            self._worker.stop()
        self.record = replace(self.record, options=default, seconds=seconds, default_seconds=seconds)

    def _crown(self, options: Options, race: Race) -> None:
        self.record = replace(self.record, options=options, seconds=race.seconds, default_seconds=race.rival_seconds)
        records.save(self._job.unit, self.record)

    def _note(self, trial: Trial) -> None:
        self.record = replace(self.record, trials=(*self.record.trials, trial))
        self._display.update(self.record)

    def _explore(self, hints: Sequence[Options]) -> None:
        default, target = self._job.default, self._job.backend.target
        assert target is not None
        shares = {}
        with contextlib.suppress(*_FAILURES):
            shares = self._ask(self._build_limit + self._run_limit, "shares")
        walks = space.Walks(target, len(self.record.trials), shares)
        for trial in self.record.trials:
            walks.learn(default, trial.options, trial.outcome != "same plan")
        while True:
            best, tried = self.record.options, {trial.options for trial in self.record.trials}
            tried |= {best}
            candidate = next((hint for hint in hints if hint not in tried), None) or walks.propose(best, tried)
            if candidate is None:
                return
            trial = self._try(candidate)
            walks.learn(best, candidate, trial.outcome != "same plan")
            self._note(trial)

    def _try(self, candidate: Options) -> Trial:
        best, default, plan = self.record.options, self._job.default, None
        try:
            plan = self._ask(self._build_limit, "plan", candidate)
            if any(trial.plan == plan for trial in self.record.trials):
                return Trial(candidate, "same plan", plan=plan)
            self._verify(candidate)
            race = self._race(candidate, best, _SCREENING)
            if _is_won(race) and (best == default or _is_won(self._race(candidate, best, _CONFIRMING))):
                race = self._race(candidate, default, _CONFIRMING)
                if _is_won(race):
                    self._crown(candidate, race)
            return Trial(candidate, "timed", race.seconds, plan)
        except _FAILURES as failure:
            if not isinstance(failure, ArgumentError):  # it may have damaged the arguments, or the GPU's context
                self._worker.stop()
            return Trial(candidate, _OUTCOMES.get(type(failure), "failed"), plan=plan)


def _is_won(race: Race) -> bool:
    return race.seconds <= GAIN * race.rival_seconds and race.wins >= WINS
