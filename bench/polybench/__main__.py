"""Times tc's CPU back end beside Numba, each on one thread: `python -m bench.polybench [names]`."""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

import tc
from bench.polybench import CASES, SOURCE, copied, peers

_TURNS = 5


def _seconds(run: Callable[..., Any], arguments: list[Any]) -> float:
    """Processor time, with that of any compiler that it starts."""
    start = time.process_time() + sum(os.times()[2:4])
    run(*arguments)
    return time.process_time() + sum(os.times()[2:4]) - start


def row(program: tc.Program, name: str) -> str:
    size, make = CASES[name]
    arguments = make(size)
    sides = program[name], numba.njit(error_model="numpy")(getattr(peers, name))
    compiling = _seconds(sides[0].compile, arguments)
    results = [copied(arguments) for _ in sides]
    for side, given in zip(sides, results):
        side(*given)
    for got, wanted in zip(*results):
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-9, err_msg=name)
    turns = [[_seconds(side, copied(arguments)) for side in sides] for _ in range(_TURNS)]
    ours, theirs = map(min, zip(*turns))
    return f"| `{name}` | {size:,} | {1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.2f} | {compiling:.1f} |"


def main(names: list[str]) -> None:
    if unknown := set(names) - CASES.keys():
        sys.exit(f"no such program: {', '.join(sorted(unknown))}; there are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TC_CACHE_DIR=cache, TC_NUM_THREADS="1")
        program = tc.define(SOURCE)
        print("| Program | Size | tc, ms | Numba, ms | Times Numba | tc's compilation, s |\n|---|--:|--:|--:|--:|--:|")
        for name in names or CASES:
            print(row(program, name), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
