"""Lets a large product that is only reduced along its rows stream through one kernel, however few or long the rows.

S(m,n) +=! ...                  S(part,m,n) +=! ...                 for the part's columns
t(m) max=! S(m,n)       =>      t_parts(part,m) max=! S(part,m,n)   and a second kernel merges the parts
x(m) = S(m,y(m))                x(m) max=! n == y(m) ? S(m,n) : -inf
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis.splitting import can_split
from tc.ir import build, walk
from tc.ir.expr import Expr, Load, Tensor, Var, axis, extents
from tc.ir.kernel import Kernel, written_out
from tc.ir.program import Map, Range, Reduce, Statement, identity, reads
from tc.options import Gpu
from tc.rewrite.device import Device
from tc.rewrite.split_reductions import split_by

_SMALLEST = 4 << 20  # bytes; a smaller product stays in cache
_TILE = 128  # rows or columns of a block
_BLOCKS = 4  # for each multiprocessor
_BUSY = 0.9
_SHORTEST_PART, _LONGEST_PART = 512, 1 << 16
_TASK_COLUMNS = (1024, 2048, 4096, 512)


def stream_columns(kernel: Kernel, device: Device) -> list[Kernel]:
    if not _is_reduced_product(kernel):
        return [kernel]
    return next((kernels for kernels in _forms(kernel, device) if device.accepts(kernels[0])), [kernel])


def _forms(kernel: Kernel, device: Device) -> Iterator[list[Kernel]]:
    """The best first."""
    picked, target = _with_picks(kernel), device.target
    whole = [[kernel], [picked]][: 1 if picked is kernel else 2]
    is_short = isinstance(target, Gpu) and kernel.points < _TILE * target.multiprocessors * _BUSY
    yield from () if is_short else whole
    products, rows = _separated(picked)
    (columns,) = extents(kernel.inner(products[0]))
    for length in _lengths(columns, kernel.points, device) if can_split(rows) else ():
        if parts := _in_parts(products, rows, _Parts(axis("part", -(-columns // length)), length, columns)):
            yield parts
    yield from whole if is_short else ()


def _is_reduced_product(kernel: Kernel) -> bool:
    """All with inner axes have the same one, are not stored, and wait for no reduction along the row."""
    if kernel.has_loop or not any(kernel.inner(r) and r.target.nbytes >= _SMALLEST for r in kernel.reductions):
        return False
    wide = [s for s in kernel.statements if kernel.inner(s)]
    shapes, made = {extents(kernel.inner(s)) for s in wide}, {s.target for s in kernel.statements}
    is_local = len(shapes) == 1 == len(shapes.pop()) and kernel.stored.isdisjoint(s.target for s in wide)
    return is_local and all(made.isdisjoint(reads(r)) for r in kernel.substituted()[0] if kernel.inner(r))


def _with_picks(kernel: Kernel) -> Kernel:
    """A read of one column, such as a target's logit, becomes a reduction, since that column is gone by the end."""
    wide = {s.target: s for s in kernel.statements if kernel.inner(s)}
    made = {s.target for s in kernel.statements}
    phases: list[Statement] = []

    def picking(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in wide:
            return None
        maker = wide[node.tensor]
        place = maker.axes.index(kernel.inner(maker)[0])
        wanted, column = node.subscripts[place], replace(maker.axes[place])
        if not walk.is_harmless(wanted) or not made.isdisjoint(walk.tensors(wanted)):
            return None
        element = build.load(node.tensor, (*node.subscripts[:place], column, *node.subscripts[place + 1 :]))
        target = Tensor(node.tensor.name, node.dtype.wide, extents(kernel.outer))
        value = build.select(build.eq(column, wanted), build.cast(element, target.dtype), identity("max", target.dtype))
        phases.append(pick := Reduce(target, kernel.outer, "max", (Range.of(column),), value, maker.origin))
        return build.cast(pick.element, node.dtype)

    for s in kernel.statements:
        rewritten = s.rewritten(picking) if isinstance(s, Map) and s.target not in wide else s
        phases.append(rewritten)
    return kernel if len(phases) == len(kernel.phases) else replace(kernel, phases=tuple(phases))


def _separated(kernel: Kernel) -> tuple[list[Reduce], Kernel]:
    """The products, and the rest as a kernel that reads them."""
    maps: dict[Tensor, Map] = {}
    products, rest = [], []
    for s in (s.rewritten(written_out(maps)) for s in kernel.statements):
        if not kernel.inner(s):
            rest.append(s)
        elif isinstance(s, Map):
            maps[s.target] = s
        elif isinstance(s, Reduce):
            products.append(s)
    return products, replace(kernel, phases=tuple(rest))


def _lengths(columns: int, rows: int, device: Device) -> Iterator[int]:
    """Of a part: enough parts to fill a GPU, or short enough ones for a core's cache."""
    wanted: Sequence[int] = _TASK_COLUMNS
    if isinstance(device.target, Gpu):
        count = max(2, _BLOCKS * device.target.multiprocessors // -(-rows // _TILE))
        wanted = [min(_LONGEST_PART, max(_SHORTEST_PART, -(-columns // (count * _TILE)) * _TILE))]
    for length in wanted:
        near = range(length, length * 3 // 4 - 1, -_TILE // 2)
        if length < columns:
            yield next((n for n in near if columns % n == 0), length)


@dataclass(frozen=True)
class _Parts:
    """Every part is whole: the last overlaps the one before it, and reduces only what is new."""

    part: Var
    length: int
    columns: int

    @property
    def first(self) -> Expr:
        return build.op("min", build.mul(self.part, self.length), self.columns - self.length)

    def apply(self, over: Range) -> tuple[list[Range], Expr]:
        own = axis(over.index.name, self.length)
        lo = build.sub(build.op("max", over.lo, build.mul(self.part, self.length)), self.first)
        hi = build.const(self.length) if over.constant else build.sub(over.hi, self.first)
        ends = (build.op("min", build.op("max", end, 0), self.length) for end in (lo, hi))
        return [Range(own, *ends)], build.add(self.first, own)


def _in_parts(products: Sequence[Reduce], rows: Kernel, cut: _Parts) -> list[Kernel] | None:
    places = {p.target: p.axes.index(rows.inner(p)[0]) for p in products}
    reductions, outputs = rows.substituted()
    for r in reductions:
        loads = [load for load in walk.loads(*r.expressions) if load.tensor in places]
        over = r.ranges[0]
        if len(r.ranges) != 1 or any(load.subscripts[places[load.tensor]] is not over.index for load in loads):
            return None
        if (over.constant and over.index.extent != cut.columns) or not build.in_bounds([over.index], [cut.columns]):
            return None
    if not reductions or not places.keys().isdisjoint(walk.tensors(*(e for o in outputs for e in o.expressions))):
        return None
    parts: dict[Tensor, Reduce] = {}
    for whole in products:
        (column,) = rows.inner(whole)
        own = axis(column.name, cut.length)
        axes = (cut.part, *(own if a is column else a for a in whole.axes))
        moved = whole.rewritten(given={column: build.add(cut.first, own)})
        parts[whole.target] = replace(moved, target=replace(whole.target, shape=extents(axes)), axes=axes)

    def from_part(node: Expr) -> Expr | None:
        if not isinstance(node, Load) or node.tensor not in parts:
            return None
        at = [build.sub(s, cut.first) if n == places[node.tensor] else s for n, s in enumerate(node.subscripts)]
        return build.load(parts[node.tensor].target, (cut.part, *at))

    first, merging = split_by(rows, {0: cut})
    return [replace(first, phases=(*parts.values(), *(s.rewritten(from_part) for s in first.statements))), merging]
