"""Compiles, checks and times candidates. It lives in the worker process, on copies of the arguments."""

from __future__ import annotations

import importlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tc.api import backends, runners
from tc.api.backends import Backend
from tc.api.binding import bind
from tc.api.dispatch import Dispatcher
from tc.api.tune.arguments import Packed, place_of
from tc.ir.dtypes import DType
from tc.options import Options
from tc.pipeline import plans
from tc.pipeline.front import Unit
from tc.plan import launches_of
from tc.runtime import cache

# Candidates add in different orders, and an error in a narrow operand shows in a wide result.
_TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}
_TOLERANCES |= {"float8_e4m3fn": 0.125, "float8_e5m2": 0.25, "complex64": 2e-4, "complex128": 1e-10}
_BATCH_SECONDS = 1e-3
_FEWEST_ROUNDS = 3
_MOST_PREFIXES = 16
_LEAST_SHARE = 0.01
_HOPELESS = 1.5  # times slower than its rival, at which a race ends early

Arrays = list[np.ndarray[Any, Any]]


@dataclass(frozen=True)
class Job:
    unit: Unit
    values: Sequence[Any]  # with each array `Packed`
    backend: Backend
    device: int | None
    default: Options


@dataclass(frozen=True)
class Race:
    """Seconds for a call of each, and the share of the rounds that the candidate won."""

    seconds: float
    rival_seconds: float
    wins: float


def agree(got: np.ndarray[Any, Any], wanted: np.ndarray[Any, Any], tolerance: float) -> bool:
    """Integers exactly. A float within `tolerance` of its own size or the array's typical size, as sums can cancel."""
    if got.tobytes() == wanted.tobytes():
        return True
    if not DType(wanted.dtype.name).is_float:
        return False
    with np.errstate(all="ignore"):
        got, wanted = (a.astype(np.complex128 if a.dtype.kind == "c" else np.float64) for a in (got, wanted))
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = float(np.median(sizes)) if sizes.size else 0.0
        return bool(np.allclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True))


class Rig:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._place = place_of(job.device)
        self._gpu = None if job.device is None else importlib.import_module("cupy").cuda.Device(job.device)
        if self._gpu is not None:
            self._gpu.use()
        self._values = [value.unpack(self._place) if isinstance(value, Packed) else value for value in job.values]
        self._inouts = [n for n, parameter in enumerate(job.unit.parameters) if parameter.inout]
        self._originals = {n: job.values[n].unpack(self._place) for n in self._inouts}
        self._signature = bind(job.unit, self._values).signature(self._values)
        self._dispatcher = Dispatcher(job.unit, job.backend)
        self._wanted: Arrays | None = None

    def _planned(self, options: Options) -> plans.Planned:
        assert self._job.backend.target is not None
        return plans.plan(self._job.unit, self._signature, self._job.backend.target, options)

    def plan(self, options: Options) -> str:
        """A digest that is equal for options that make the same kernels and launches."""
        return cache.digest([repr(self._planned(options).plan.to_json())])[:16]

    def build(self, options: Options) -> None:
        backends.executor(self._job.backend, self._planned(options).plan, self._job.device)

    def check(self, options: Options) -> bool:
        """Whether it computes what the default does."""
        if self._wanted is None:
            self._wanted = self._outcome(self._job.default)
        arrays = [*self._wanted, *(value.content for value in self._job.values if isinstance(value, Packed))]
        types = [array.dtype.name for array in arrays] + ["float16"] * (options.tf32 or options.fast_math)
        tolerance = max((_TOLERANCES.get(name, 0) for name in types), default=0)
        return all(agree(got, wanted, tolerance) for got, wanted in zip(self._outcome(options), self._wanted))

    def _outcome(self, options: Options) -> Arrays:
        """The results and the inouts. Results start as all bits set, since new memory may hold the last answer."""
        outputs = []
        for result in runners.result_types(self._planned(options)):
            filled = np.full(math.prod(result.shape) * result.dtype.bytes, 0xFF, np.uint8)
            outputs.append(self._place.from_numpy(filled.view(result.dtype.numpy).reshape(result.shape)))
        self._restore()
        self._dispatcher.call(self._values, None, outputs or None, None, options, False)
        return [np.array(self._place.to_numpy(a)) for a in (*outputs, *(self._values[n] for n in self._inouts))]

    def _restore(self) -> None:
        for n, original in self._originals.items():
            self._place.assign(self._values[n], original)

    def _time(self, options: Options, calls: int) -> float:
        self._restore()
        self._synchronise()
        start = time.perf_counter()
        for _ in range(calls):
            self._dispatcher.call(self._values, None, None, None, options, True)
        self._synchronise()
        return (time.perf_counter() - start) / calls

    def _synchronise(self) -> None:
        if self._gpu is not None:
            self._gpu.synchronize()

    def shares(self) -> dict[tuple[int, ...], float]:
        """Of the default's time, for the numbers of each set of equal kernels."""
        planned = self._planned(self._job.default)
        entries, told = planned.plan.launches, iter(planned.plan.explanations)
        functions: dict[int, list[str]] = defaultdict(list)
        seconds: dict[int, float] = defaultdict(float)
        # A launch needs those before it, so its time is the difference between two prefixes of the plan.
        step, before = -(-len(entries) // _MOST_PREFIXES) or 1, 0.0
        for first in range(0, len(entries), step):
            taken = self._time_of(replace(planned, plan=replace(planned.plan, launches=entries[: first + step])))
            own = [next(told) for _ in launches_of(entries[first : first + step])]
            for launch in own:
                for number in launch.numbers:
                    functions[number].append(launch.kernel)
                    seconds[number] += max(0, taken - before) / len(own) / len(launch.numbers)
            before = taken
        alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for number, names in functions.items():
            alike[tuple(names)].append(number)
        return {tuple(own): max(_LEAST_SHARE, sum(seconds[n] for n in own) / before) for own in alike.values()}

    def _time_of(self, planned: plans.Planned) -> float:
        dispatcher, times = Dispatcher(self._job.unit, self._job.backend, planner=lambda *_: planned), []
        for _ in range(_FEWEST_ROUNDS):
            self._restore()
            self._synchronise()
            start = time.perf_counter()
            dispatcher.call(self._values, None, None, None, self._job.default, True)
            self._synchronise()
            times.append(time.perf_counter() - start)
        return min(times)

    def race(self, candidate: Options, rival: Options, seconds: float) -> Race:
        """Times the two in turns, so that whatever else slows the machine slows both."""
        pair = (candidate, rival)
        quickest = min(self._time(options, 1) for options in pair * 2)
        calls = max(1, min(200, round(_BATCH_SECONDS / quickest)))
        times: tuple[list[float], list[float]] = ([], [])
        end = time.perf_counter() + seconds
        while len(times[0]) < _FEWEST_ROUNDS or (
            time.perf_counter() < end and min(times[0]) < _HOPELESS * min(times[1])
        ):
            for side in (0, 1) if len(times[0]) % 2 else (1, 0):
                times[side].append(self._time(pair[side], calls))
        ours, theirs = (sorted(side)[len(side) // 4] for side in times)  # noise only adds; the least is a fluke
        return Race(ours, theirs, statistics.fmean(a < b for a, b in zip(*times)))
