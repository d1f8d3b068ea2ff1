"""Whether accesses reach every element of a tensor, so that what it held before cannot matter."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from tc.ir import build, walk
from tc.ir.expr import Expr, Var
from tc.ir.program import Map, Range, Update, volume
from tc.poly import dependences
from tc.poly.budget import TooHard, bounded


def is_permutation(ranges: Sequence[Range], subscripts: Sequence[Expr], shape: Sequence[int]) -> bool:
    """Whether the subscripts are distinct axes among the ranges, each as long as the tensor is there."""
    axes = {r.index for r in ranges if r.constant}
    long = [(s, n) for s, n in zip(subscripts, shape) if n != 1 or s.children]
    return len(dict(long)) == len(long) and all(isinstance(s, Var) and s in axes and s.extent == n for s, n in long)


def meets_all(ranges: Sequence[Range], subscripts: Sequence[Expr], shape: Sequence[int]) -> bool:
    """Whether the subscripts meet every element, in any order and however often."""
    if is_permutation(ranges, subscripts, shape) and all(build.sub(r.hi, r.lo).bounds[0] > 0 for r in ranges):
        return True
    spans = all(s.bounds[0] <= 0 and s.bounds[1] >= length - 1 for s, length in zip(subscripts, shape))
    if not spans or volume(ranges) < math.prod(shape) or any(map(walk.reads_or_checks, subscripts)):
        return False
    with contextlib.suppress(TooHard), bounded():
        return dependences.meets_everything(ranges, subscripts, shape)
    return False


def write_all(updates: Sequence[tuple[Sequence[Range], Update]], start: Map | None = None) -> bool:
    """Whether plain updates, each inside its loops, together write every element, whatever the scalars and data."""
    size = updates[0][1].target.size
    if sum(volume([*loops, *update.ranges]) for loops, update in updates) < size:
        return False
    for loops, update in updates:  # no two points of an update write one element, so it is enough to count them
        is_box = not loops and all(r.constant for r in update.ranges) and update.predicate is build.TRUE
        if is_box and volume(update.ranges) == size:
            return True
    return dependences.write_everything(updates, start)
