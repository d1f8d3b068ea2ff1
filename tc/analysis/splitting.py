"""Whether a kernel's reductions can be cut into parts that are computed side by side."""

from __future__ import annotations

from tc.analysis import bounds
from tc.ir import build, walk
from tc.ir.expr import Expr
from tc.ir.kernel import Kernel
from tc.ir.program import Centred, Reduce, Rescaled, Update, bounds_of, is_sort


def can_split(kernel: Kernel) -> bool:
    """They run over the same ranges, and none waits for another unless it is online."""
    if kernel.has_loop or not kernel.reductions or any(map(kernel.inner, kernel.reductions)):
        return False
    if any(map(is_sort, kernel.reductions)):  # its mapping has runs and merges of its own
        return False
    reductions, outputs = kernel.substituted()
    ranges = reductions[0].ranges
    if not ranges or not bounds.are_independent(ranges) or any(_ends(r) != _ends(reductions[0]) for r in reductions):
        return False
    made = {r.target for r in reductions}
    if not all(made.isdisjoint(walk.tensors(*_terms(r), *bounds_of(r.ranges))) for r in reductions):
        return False
    scatters = any(isinstance(output.statement, Update) and output.statement.op for output in outputs)
    wide = [r for output in outputs for r in output.ranges]
    return not (wide and scatters) and all(r.constant for r in wide)


def _ends(reduction: Reduce) -> list[Expr]:
    return walk.rewrite_all(bounds_of(reduction.ranges), walk.unchecked)


def _terms(reduction: Reduce) -> list[Expr]:
    """What a part evaluates."""
    match reduction.online:
        case Centred(x):
            return [x]
        # Under a guard that leaves no term, the scale may be infinite though the sum is 0.
        case Rescaled(_, x, rate, guard, factor, scale) if guard is build.TRUE or not walk.loads(scale):
            return [x, rate, guard, factor]
    return [reduction.value]
