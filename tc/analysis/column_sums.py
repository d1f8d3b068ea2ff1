"""Recognises sums down the columns of what a neighbouring kernel sweeps row by row, as in a norm's gradients.

One sweep can serve both: each worker takes some rows and keeps sums of its own, which a second kernel merges.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis, extents
from tc.ir.kernel import Kernel
from tc.ir.program import Map, Range, Reduce, Statement, Update, domain, expressions, is_sort, reads

_NARROWEST = 32  # columns; shorter rows are better taken several at a time


@dataclass(frozen=True)
class ColumnSums:
    rows: Kernel  # its last phases are the `terms`, which count as stored; a mapping adds them up instead
    terms: tuple[Tensor, ...]
    sums: Kernel  # a reduction for each of the terms, and what is made from those

    @property
    def width(self) -> int:
        return self.sums.points

    def partials(self, count: int) -> list[Tensor]:
        return [Tensor(f"{r.target.name}_parts", r.target.dtype, (count, self.width)) for r in self.sums.reductions]

    def merging(self, partials: Sequence[Tensor]) -> Kernel:
        part, parts = axis("part", partials[0].shape[0]), dict(zip(self.sums.reductions, partials))

        def merged(s: Statement) -> Statement:
            if not isinstance(s, Reduce):
                return s
            return replace(s, ranges=(Range.of(part),), value=build.load(parts[s], (part, *self.sums.outer)))

        return replace(self.sums, phases=tuple(map(merged, self.sums.statements)))


def recognise(kernels: Sequence[Kernel]) -> ColumnSums | None:
    """For kernels that run one after another, and that are together one sweep of rows and some sums of its columns."""
    if not all(map(_is_plain, kernels)):
        return None
    columns = [kernel for kernel in kernels if _sums_columns(kernel)]
    sweeps = [kernel for kernel in kernels if kernel not in columns]
    if len({kernel.points for kernel in columns}) != 1 or len(sweeps) > 1:
        return None
    column = axis("column", columns[0].points)
    phases: list[Statement] = []
    for kernel in columns:
        reductions, outputs = kernel.substituted()
        narrow = [o.statement for o in outputs if not o.ranges and not isinstance(o.statement, Reduce)]
        phases += [_renamed(s, {kernel.outer[0]: column}) for s in (*reductions, *narrow)]
        sweeps += [Kernel(o.statement.axes, (o.statement,), frozenset([o.tensor])) for o in outputs if o.ranges]
    if len(sweeps) != 1:
        return None
    results = {s.target for s in phases}
    stored = frozenset(results.intersection(tensor for kernel in columns for tensor in kernel.stored))
    sums, (sweep,) = Kernel((column,), tuple(phases), stored), sweeps
    if not results.isdisjoint(t for s in (*sweep.statements, *sums.reductions) for t in reads(s)):
        return None
    if any(load is not build.load(load.tensor, s.axes) for s in phases for load in _loads_of(results, s)):
        return None
    rows = _by_rows(sweep, column.extent)
    terms = [_term(reduction, column, rows) for reduction in sums.reductions] if rows else [None]
    if rows is None or None in terms:
        return None
    maps = tuple(term for term in terms if term)
    targets = tuple(term.target for term in maps)
    return ColumnSums(Kernel(rows.outer, (*rows.phases, *maps), rows.stored.union(targets)), targets, sums)


def _is_plain(kernel: Kernel) -> bool:
    """Whole boxes, with nothing in place and nothing to check."""
    members = kernel.statements
    if kernel.has_loop or any(isinstance(s, Update) or is_sort(s) or s.needed is not build.TRUE for s in members):
        return False
    boxes = all(r.constant and r.index.extent for s in members for r in domain(s))
    return boxes and not any(map(kernel.inner, kernel.reductions)) and not walk.has_checks(*expressions(members))


def _sums_columns(kernel: Kernel) -> bool:
    if len(kernel.outer) != 1 or kernel.points < _NARROWEST or not kernel.reductions:
        return False
    if not all(r.op == "add" and r.target.dtype.is_float for r in kernel.reductions):
        return False
    loads = walk.loads(*(r.value for r in kernel.reductions))
    largest = max((load.tensor.size for load in loads), default=0)
    return any(load.tensor.size == largest and load.subscripts[-1:] == kernel.outer for load in loads)


def _loads_of(tensors: set[Tensor], statement: Statement) -> list[Load]:
    return [load for load in walk.loads(*statement.expressions) if load.tensor in tensors]


def _renamed(statement: Statement, names: dict[Var, Var]) -> Statement:
    assert not isinstance(statement, Update)
    moved = statement.rewritten(given=dict[Expr, Expr](names.items()))
    return replace(moved, axes=tuple(names.get(a, a) for a in statement.axes))


def _by_rows(kernel: Kernel, width: int) -> Kernel | None:
    """The kernel with a row at each outer point, if all its rows have this width. A map gives up its last axis."""
    if not kernel.reductions:
        last = [a for a in kernel.statements[-1].axes if a.extent > 1][-1:]
        kernel = replace(kernel, outer=tuple(a for a in kernel.outer if a not in last and a.extent > 1))
    along = [[r.index.extent for r in domain(s) if r.index not in kernel.outer] for s in kernel.statements]
    return kernel if kernel.outer and all([n for n in own if n > 1] in ([], [width]) for own in along) else None


def _term(reduction: Reduce, column: Var, rows: Kernel) -> Map | None:
    """What the reduction adds, over the axes of `rows`. An element that both touch shows which axis is which."""
    indices = {r.index for r in reduction.ranges if r.index.extent > 1}
    elements = {s.target: s.element for s in rows.statements if not isinstance(s, Update)}
    touched = [e for e in (*walk.loads(*expressions(rows.statements)), *elements.values()) if isinstance(e, Load)]
    pairs = ((a, b) for a in walk.loads(reduction.value) for b in touched if a.tensor is b.tensor)
    for mine, theirs in pairs:
        names = {a: b for a, b in zip(mine.subscripts, theirs.subscripts) if a in indices and b in rows.outer}
        covers = len(names) == len(indices) == len(rows.outer) == len(set(names.values()))
        if covers and mine.subscripts[-1] is column and all(a.bounds == b.bounds for a, b in names.items()):
            break
    else:
        return None
    axes = (*rows.outer, column)
    target = Tensor(f"{reduction.target.name}_term", reduction.target.dtype, extents(axes))
    term = Map(target, axes, walk.substitute(reduction.value, names), reduction.origin, reduction.absorbed)
    for load in _loads_of(set(elements), term):  # what the sweep makes is at hand only in its own row
        places = zip(load.subscripts, elements[load.tensor].children)
        if any(own in rows.outer and subscript is not own for subscript, own in places):
            return None
    return term
