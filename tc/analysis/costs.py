"""The cost model: what an operation costs, how long a range is likely to be, and how much work fills a device.

The figures only rank choices. The unit is one addition on one element.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from tc.ir import build, walk
from tc.ir.expr import Cast, Const, Expr, Load, Op, Select, Var, extent
from tc.ir.kernel import Kernel
from tc.ir.program import Loop, Map, Node, Range, Statement, domain, evaluated_over, steps, volume
from tc.ir.words import MATH
from tc.plan import is_size_name

SLOW = 12  # a division or a transcendental function
DRAW = 8  # a random number, which is a quarter of a block of Philox
FREE = 2  # operations that are worth doing however often the value is read
HIDDEN = 48  # operations that the time to move one element to memory and back would hide
ENOUGH_ROWS = 64  # to keep a device busy with each row done in one place
LONGEST_ROW = 1 << 17  # that is done in one place sooner than another launch would start
COLUMNS_TOGETHER = 32  # neighbouring columns are read as one, so they count as one row
LIGHT_ITERATION = 256  # operations in one iteration of a loop that cost less than a launch
FEW = 4  # elements along an axis that are better written out one by one
SHORT_RANGE = 32  # terms; skipping some of fewer saves less than unrolling them all does

_SLOW_NAMES = MATH.keys() - {"fabs", "fmax", "fmin", "fma", "floor", "ceil", "trunc", "copysign"} | {"div", "mod"}
_UNKNOWN_LENGTH = 64  # assumed of a range that nothing bounds, and the least assumed of one read from data
_UNBOUNDED = 1 << 30
_IDLE_SHARE = 0.6  # of the capacity of a class of sizes


def data_nodes(*roots: Expr) -> Iterator[Expr]:
    """Leaves out subscripts, whose arithmetic loops mostly do once."""
    return walk.nodes(*roots, children=walk.outside_subscripts)


def _costs(*roots: Expr) -> Iterator[tuple[int, bool]]:
    """For each node, its cost and whether it is arithmetic on data, rather than part of any access."""
    data: set[Expr] = set()
    for node in data_nodes(*roots):
        # A scale such as `rsqrt(N)` is computed once, for all the elements.
        varies = node.dtype.is_float and any(v.within for v in walk.variables(node))
        if isinstance(node, Load) or varies or not data.isdisjoint(node.children):
            data.add(node)
        computes = isinstance(node, Op | Select) or (isinstance(node, Cast) and node.dtype.bits < node.value.dtype.bits)
        on_data = computes and not data.isdisjoint(walk.always_evaluated(node))
        if isinstance(node, Op) and node.name == "uniform" and node in data:
            yield DRAW, True
        elif not isinstance(node, Const | Var):
            yield SLOW if on_data and isinstance(node, Op) and node.name in _SLOW_NAMES else 1, on_data


def arithmetic(*roots: Expr) -> int:
    """What computing the values again costs, beyond reading their operands through a view or a padding."""
    return sum(cost for cost, on_data in _costs(*roots) if on_data)


def has_slow_operation(*roots: Expr) -> bool:
    return any(cost >= DRAW for cost, _ in _costs(*roots))


def expression_work(*roots: Expr) -> int:
    """With the loads, conversions and guards."""
    return max(1, sum(cost for cost, _ in _costs(*roots)))


def likely_length(over: Range) -> int:
    """Ends that are read from data probably share out what they bound. Those that follow an index leave half."""
    most = volume([over])
    if over.constant or most >= _UNBOUNDED:
        return most if over.constant else _UNKNOWN_LENGTH
    if (mean := segment_length(over)) is not None:
        return min(most, max(_UNKNOWN_LENGTH, mean))
    middle = {v: build.const(sum(v.bounds) // 2) for v in walk.variables(over.lo, over.hi) if v.within}
    lo, hi = walk.rewrite_all([over.lo, over.hi], given=middle)
    return min(most, max(1, build.sub(hi, lo).bounds[1]))


def live_share(index: Var, kernel: Kernel) -> float:
    """How much of an outer axis is likely to be needed, where a length passed at launch may end it early."""
    for condition in kernel.needed:
        variables = set(walk.variables(condition))
        lengths = [v.bounds[1] for v in variables if is_size_name(v.name)]
        if lengths and variables.intersection(kernel.outer) == {index}:
            return 1 - _IDLE_SHARE * min(1, index.extent / max(1, *lengths))
    return 1


def segment_length(over: Range) -> int | None:
    """The mean length of ranges that start where data says, if they share out what they bound."""
    segments = [load.tensor.size for load in walk.loads(over.lo) if walk.variables(load)]
    return max(1, volume([over]) // max(segments)) if segments else None


def likely_volume(ranges: Iterable[Range]) -> int:
    return math.prod(map(likely_length, ranges))


def likely_evaluations(statement: Statement) -> int:
    return likely_volume(evaluated_over(statement))


def point_work(kernel: Kernel) -> int:
    """For one outer point."""

    def work(body: Iterable[Node]) -> Iterator[int]:
        for node in steps(body):
            if isinstance(node, Loop):
                yield likely_length(node.range) * sum(work(node.body))
            else:
                inner = (r for r in domain(node) if r.index not in kernel.outer)
                yield likely_volume(inner) * (1 + expression_work(*node.expressions))

    return max(1, sum(work(kernel.phases)))


def has_short_epilogue(kernel: Kernel) -> bool:
    """Whether all that has inner axes is a few elements, made from long reductions."""
    wide = [s for s in kernel.statements if kernel.inner(s)]
    is_short = all(isinstance(s, Map) and extent(kernel.inner(s)) <= FEW and not s.value.checked for s in wide)
    is_long = any(likely_volume(r.ranges) >= SHORT_RANGE for r in kernel.reductions)
    return bool(wide) and is_short and is_long and not kernel.has_loop
