"""Estimates how much work a point is, and how many points make a task."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tc.ir import walk
from tc.ir.expr import Const, Expr, Op, Var
from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Node, Range, domain, steps, volume
from tc.ir.words import MATH
from tc.schedule.rounding import ceiling

TASK_WORK = 1 << 17  # operations on single elements, some microseconds' worth: less does not pay for a second thread
_MOST_TASKS = 4096
_MATH_WORK = 12
_COSTLY = MATH.keys() - {"fabs", "fma", "fmax", "fmin", "copysign"}
_UNKNOWN_LENGTH = 64  # assumed of a range that is read from data, or that a scalar leaves unbounded


def data_nodes(*roots: Expr) -> Iterator[Expr]:
    """Leaves out subscripts, whose arithmetic loops mostly do once."""
    return walk.nodes(*roots, children=walk.outside_subscripts)


def expression_work(*roots: Expr) -> int:
    operations = (node for node in data_nodes(*roots) if not isinstance(node, Const | Var))
    return max(1, sum(_MATH_WORK if isinstance(n, Op) and n.name in _COSTLY else 1 for n in operations))


def likely_volume(ranges: Iterable[Range]) -> int:
    def length(r: Range) -> int:
        most = volume([r])
        return most if r.constant or (most < 1 << 24 and not walk.loads(r.lo, r.hi)) else min(most, _UNKNOWN_LENGTH)

    return math.prod(map(length, ranges))


def point_work(kernel: Kernel) -> int:
    def work(body: Iterable[Node]) -> Iterator[int]:
        for node in steps(body):
            if isinstance(node, Loop):
                yield likely_volume([node.range]) * sum(work(node.body))
            else:
                inner = (r for r in domain(node) if r.index not in kernel.outer)
                yield likely_volume(inner) * (1 + expression_work(*node.expressions))

    return max(1, sum(work(kernel.phases)))


def task_points(points: int, work: int) -> int:
    """How many of the points, each `work` operations, make one task."""
    return max(ceiling(TASK_WORK, work), ceiling(points, _MOST_TASKS))
