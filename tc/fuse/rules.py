"""When statements may share a kernel, and when that pays. A refusal is a reason that `explain` shows."""

from __future__ import annotations

from collections.abc import Sequence

from tc.analysis import costs
from tc.analysis.contraction import is_contraction
from tc.analysis.scatters import is_histogram
from tc.fuse import graph
from tc.ir import walk
from tc.ir.expr import Expr, Load, Var, extent
from tc.ir.kernel import Kernel
from tc.ir.program import Map, Reduce, Statement, Update, bounds_of, domain, expressions, is_sort, reads, volume

_MOST_STATEMENTS = 48
_MOST_NODES = 2000
_MOST_SIBLING_CONTRACTIONS = 4


def _streamed(statement: Statement, over: Sequence[Var]) -> list[Load]:
    return [load for load in walk.loads(statement.value) if walk.mentions(load, over)]


def are_siblings(a: Statement, b: Statement) -> bool:
    """Whether the two run over the same points and at each read the same element, or do the same costly work."""
    if type(a) is not type(b) or isinstance(a, Update) or a.target.shape != b.target.shape:
        return False
    mine, theirs = domain(a), domain(b)
    renamed: dict[Expr, Expr] = {other.index: own.index for own, other in zip(mine, theirs)}
    ends = walk.rewrite_all(bounds_of(theirs), given=renamed)
    if ends != bounds_of(mine) or is_contraction(a) != is_contraction(b):
        return False
    other = walk.substitute(b.value, renamed)
    common = set(walk.loads(a.value)).intersection(walk.loads(other))
    if is_contraction(a):
        return not common.isdisjoint(_streamed(a, [r.index for r in mine[len(a.axes) :]]))
    if any(2 * load.tensor.size >= volume(mine) for load in common):
        return True
    shared = set(costs.data_nodes(a.value)).intersection(costs.data_nodes(other)) if isinstance(a, Reduce) else ()
    return costs.arithmetic(*(e for e in shared if walk.mentions(e, [mine[-1].index]))) >= costs.SLOW


def in_place_refusal(kernel: Kernel) -> str | None:
    """What `Kernel` promises about updates."""
    members = kernel.statements
    flat = not any(map(kernel.inner, members))
    for update in (s for s in members if isinstance(s, Update)):
        name, others = update.target.name, [s for s in members if s is not update]
        if any(update.target in reads(s) or s.target is update.base for s in others):
            return f"{name} is updated in place, and must be whole before and after"
        if not all(r.constant for r in update.ranges) or (update.op and not flat) or (others and is_histogram(update)):
            return f"the update of {name} has a domain of its own"
        if not flat and update.base in graph.loaded(update):
            return f"{name} is read where it is updated"
        for other in others:
            loads = [load for load in walk.loads(*other.expressions) if load.tensor is update.base]
            in_step = flat and not update.op and all(load.subscripts == update.subscripts for load in loads)
            if loads and not (in_step and not kernel.reductions):
                return f"{name} is read here, and so cannot be overwritten yet"
    return None


def refusal(kernel: Kernel) -> str | None:
    """Why the kernel is not a map, a reduction with its epilogue, or work on one row at a time.

    `kernel.stored` has only what is already known to be stored.
    """
    members, reductions = kernel.statements, kernel.reductions
    nodes = walk.count(*expressions(members))
    if len(members) > _MOST_STATEMENTS or nodes > _MOST_NODES:
        return "the kernel is large enough"
    if any(map(is_sort, members)):
        return "a sort has its kernel to itself"
    if reason := in_place_refusal(kernel):
        return reason
    wide = [] if costs.has_short_epilogue(kernel) else [s for s in members if kernel.inner(s)]
    if any(isinstance(s, Reduce) for s in wide) or (wide and not reductions):
        return "it needs elements that other threads compute"
    made = {s.target for s in members}
    if any(map(is_contraction, reductions)):
        alone = all(is_contraction(r) and made.isdisjoint(reads(r)) for r in reductions)
        fits = alone and not wide and len(reductions) <= _MOST_SIBLING_CONTRACTIONS
        return None if fits else "a contraction shares its kernel only with siblings and an epilogue"
    if wide or any(not made.isdisjoint(reads(r)) for r in reductions):
        return _row_refusal(kernel, wide)
    return None


def _row_refusal(kernel: Kernel, wide: Sequence[Statement]) -> str | None:
    length = max(volume(reduction.ranges) for reduction in kernel.reductions)
    if any(extent(kernel.inner(s)) > 2 * length for s in wide):
        return "it is much larger than the reduction, and wants more threads"
    made, directions = {s.target for s in kernel.statements}, set()
    for s in (*kernel.reductions, *wide):
        along = [r.index for r in s.ranges] if isinstance(s, Reduce) else kernel.inner(s)
        operands = [load for load in _streamed(s, along) if load.tensor not in made]
        largest = max(operands, key=lambda load: load.tensor.size, default=None)
        from_memory = largest is not None and (isinstance(s, Reduce) or 8 * largest.tensor.size > s.target.size)
        if largest and from_memory:
            directions.add(_runs_along(largest.subscripts, along))
        # A value that is made from memory may well stay in the kernel, and then its own layout does not matter.
        if isinstance(s, Map) and (s.target in kernel.stored or not from_memory):
            directions.add(_runs_along(s.axes, along))
    if len(directions) > 1:
        return "it runs along the other axis of memory"
    together = 1 if False not in directions else min(costs.COLUMNS_TOGETHER, kernel.points)
    if kernel.points < costs.ENOUGH_ROWS * together and length * together > costs.LONGEST_ROW:
        return "there are too few rows to keep the device busy, so the reduction is split"
    return None


def _runs_along(subscripts: Sequence[Expr], indices: Sequence[Var]) -> bool:
    """Whether neighbours in memory differ in one of `indices`."""
    moving = [s for s in subscripts if s.bounds[0] != s.bounds[1]]
    return not moving or walk.mentions(moving[-1], indices)
