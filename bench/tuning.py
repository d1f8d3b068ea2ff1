"""What tuning gains on the CPU, and how long it takes: `python -m bench.tuning`."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from typing import Any

import tc
from bench import devices
from bench.catalogue import WORKLOADS
from bench.training import Training

DEFAULTS = ("tmm_medium", "group_conv_32", "mlp3", "kronecker", "wavenet", "train_strided_conv")
MOST_OVERRUN = 5  # seconds
ROUNDS = 101


def _subject(name: str) -> tuple[tc.Function, list[Any]]:
    """A training workload's is its gradient, whose cotangent is its last argument over again."""
    workload = WORKLOADS[name]
    function, arguments = tc.define(workload.source).f, workload.arguments(**workload.host)
    if not isinstance(workload, Training):
        return function, arguments
    floats = [p for p, a in zip(function.parameters[:-1], arguments) if a.dtype.kind == "f"]
    return function.grad(floats), [*arguments, arguments[-1]]


def _in_turns(name: str, found: tc.Options) -> tuple[float, ...]:
    """The round with the median gain. Rounds are short, so that the machine is alike for both sides of one."""
    function, arguments = _subject(name)
    calls = [functools.partial(function, options=options) for options in (tc.Options(), found)]
    rounds = [tuple(devices.Host().wall_time(call, [arguments], 0.02) for call in calls) for _ in range(ROUNDS)]
    return sorted(rounds, key=lambda times: times[0] / times[1])[ROUNDS // 2]


def measure(name: str, seconds: float) -> tuple[float, float, float, tc.Options]:
    """The time that tuning takes from an empty cache; a call's before and after, in a fresh process; the options."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TC_CACHE_DIR"] = cache
        function, arguments = _subject(name)
        start = time.perf_counter()
        found = function.tune(*arguments, seconds=seconds)
        taken = time.perf_counter() - start
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            before, after = fresh.apply(_in_turns, (name, found))
    return taken, before, after, found


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.tuning", description=__doc__)
    parser.add_argument("names", metavar="WORKLOAD", nargs="*", default=DEFAULTS)
    parser.add_argument("--seconds", type=float, default=30)
    request = parser.parse_args()
    if unknown := [name for name in request.names if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]}; they are {', '.join(WORKLOADS)}")
    rows = {name: measure(name, request.seconds) for name in request.names}
    print(f"{devices.Host().name}\n\n| Workload | Tuning, s | Default, us | Tuned, us | Gain | Options |")
    print("|---|---:|---:|---:|---:|---|")
    for name, (taken, before, after, found) in rows.items():
        print(f"| {name} | {taken:.1f} | {before * 1e6:.1f} | {after * 1e6:.1f} | {before / after:.2f} | `{found}` |")
    return int(any(row[0] > request.seconds + MOST_OVERRUN for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
