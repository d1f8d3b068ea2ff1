"""Gives a scatter into few rows of a large temporary just those rows, as for the gradient of a 16-bit embedding.

W(ids(t), d) += g(t, d)     =>      slot(ids(t)) max= t
                                    rows(slot(ids(t)), d) += g(t, d)
                                    W(e, d) = slot(e) >= 0 ? W(e, d) + rows(slot(e), d) : W(e, d)

The last is a map, so the statement that narrows the table takes it in.
"""

from __future__ import annotations

from dataclasses import replace

from tc.ir import build, walk
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr, Tensor, Var, extent, extents, numbered_axes
from tc.ir.program import Map, Program, Range, Step, Update, identity, reads, steps

_SMALLEST_BYTES = 1 << 20
_SHORTEST_ROW = 8


def compact_scatters(program: Program) -> Program:
    body = list(steps(program.body))
    mapped = {step.target for step in body if isinstance(step, Map)}
    needed_whole = {*program.outputs, *(t for step in body if not isinstance(step, Map) for t in reads(step))}

    def rewritten(step: Step) -> list[Step]:
        is_temporary = isinstance(step, Update) and step.base in mapped and step.target not in needed_whole
        return (isinstance(step, Update) and is_temporary and _compacted(step)) or [step]

    return replace(program, body=tuple(new for step in body for new in rewritten(step)))


def _compacted(update: Update) -> list[Step] | None:
    target, origin = update.target, update.origin
    if not update.op or target.nbytes < _SMALLEST_BYTES or not all(r.constant for r in update.ranges):
        return None
    gathered = [n for n, s in enumerate(update.subscripts) if walk.loads(s)]
    key = [update.subscripts[n] for n in gathered]
    writers = [a for a in update.axes if a in walk.variables(*key, update.predicate)]
    table = tuple(target.shape[n] for n in gathered)
    row = tuple(length for n, length in enumerate(target.shape) if n not in gathered)
    unset = Tensor("slot", I32, table)
    if not 0 < 2 * extent(writers) <= min(unset.size, 1 << 31) or target.size < _SHORTEST_ROW * unset.size:
        return None
    slot = replace(unset)
    empty, rows = (Tensor(f"{target.name}_rows", target.dtype, (extent(writers), *row)) for _ in range(2))

    def in_rows(subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        own = build.cast(build.load(slot, [subscripts[n] for n in gathered]), I64)
        clamped = build.op("min", build.op("max", own, 0), extent(writers) - 1)  # only so that its bounds are known
        return clamped, *(s for n, s in enumerate(subscripts) if n not in gathered)

    axes = numbered_axes(target.shape)
    old, is_hit = build.load(update.base, axes), build.le(0, build.load(slot, [axes[n] for n in gathered]))
    number = build.cast(_flat(writers), I32)
    return [
        Map(unset, numbered_axes(table), build.const(-1, I32), origin),
        Update(slot, unset, tuple(map(Range.of, writers)), tuple(key), number, origin, update.predicate, "max"),
        Map(empty, numbered_axes(empty.shape), identity(update.op, target.dtype), origin),
        replace(update, target=rows, base=empty, subscripts=in_rows(update.subscripts)),
        Map(target, axes, build.select(is_hit, build.op(update.op, old, build.load(rows, in_rows(axes))), old), origin),
    ]


def _flat(axes: list[Var]) -> Expr:
    position: Expr = build.const(0)
    for index, length in zip(axes, extents(axes)):
        position = build.add(build.mul(position, length), index)
    return position
