"""Blocked summation: a long float sum is formed from partial sums, so that it does not drift as a running total would.

This marks the sums, and `schedule/totals.py` nests the loops, in whatever unit a mapping's lanes take terms.
"""

from __future__ import annotations

from dataclasses import replace

from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Reduce, Step, steps, volume
from tc.rewrite.device import Device

BLOCK = 256  # terms


def blocked_summation(kernel: Kernel, device: Device) -> list[Kernel]:
    return [replace(kernel, phases=tuple(map(_marked, kernel.phases)))]


def _marked(step: Step) -> Step:
    if isinstance(step, Loop):
        return replace(step, body=tuple(map(_marked, steps(step.body))))
    drifts = isinstance(step, Reduce) and step.op == "add" and step.target.dtype.is_float
    return replace(step, block=BLOCK) if drifts and isinstance(step, Reduce) and volume(step.ranges) > BLOCK else step
