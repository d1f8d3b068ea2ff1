"""Runs isl's scheduler, within a bound on its time as well as on its operations.

On a hard problem the numbers in its integer programs grow until a single operation takes seconds, and nothing can
interrupt it. So all but small problems are solved in a process of their own.
"""

from __future__ import annotations

import functools
import inspect
import os
import subprocess
import sys

import islpy as isl

from tc.poly import budget
from tc.poly.budget import TooHard

MOST_SECONDS = 6.0
_SMALL = 7  # indices of all the statements together


def _solved(problem: str, operations: int) -> str:
    """It uses nothing of this module but `isl`, since its source is also the other process's program."""
    context = isl.Context()
    context.set_schedule_whole_component(1)  # one band for all that depends on each other, so that it is one launch
    context.set_schedule_max_coefficient(4)
    context.set_schedule_max_constant_term(64)
    context.set_schedule_treat_coalescing(0)  # the bound on the coefficients already keeps two loops apart
    context.set_max_operations(operations)
    try:
        return str(isl.ScheduleConstraints.read_from_str(context, problem).compute_schedule().to_str())
    except isl.Error as error:
        return f"!{error}"


@functools.lru_cache(64)  # a nest is asked about several times
def _solved_apart(problem: str, operations: int, seconds: float) -> str:
    program = f"import sys, islpy as isl\n{inspect.getsource(_solved)}\nprint(_solved(sys.stdin.read(), {operations}))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    try:
        command = [sys.executable, "-P", "-c", program]
        done = subprocess.run(command, input=problem, env=environment, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "!maximal number of seconds"
    except OSError as error:
        return f"!{error}"
    return done.stdout if done.returncode == 0 else f"!its process ended with status {done.returncode}"


def solve(problem: isl.ScheduleConstraints, indices: int) -> isl.Schedule:
    text, operations = problem.to_str(), budget.MOST_OPERATIONS
    found = _solved(text, operations) if indices <= _SMALL else _solved_apart(text, operations, MOST_SECONDS)
    if found.startswith("!"):
        raise TooHard.of(found[1:])
    return isl.Schedule(found)
