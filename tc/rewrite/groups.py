"""Turns a grouped product from a scatter into a contraction: each block of rows sums the groups that reach it.

O(t,n) += X(t,k) * W(e,n,k)             G(b,j) = the groups that reach block b, of which there are count(b)
    where t in lo(e):hi(e)      =>      P(b,r,n) +=! lo(e) <= t < hi(e) ? X(t,k) * W(e,n,k) : 0
                                            where j in 0:count(b), e = G(b,j), t = b * rows + r

So groups may overlap, be empty or come in any order, no atomics are needed, and only live weights are read.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tc.analysis.contraction import is_contraction
from tc.ir import build, walk
from tc.ir.dtypes import I32, I64
from tc.ir.expr import Expr, Tensor, Var, axis, extent, extents
from tc.ir.program import Loop, Map, Node, Program, Range, Reduce, Step, Update, identity, steps
from tc.options import Gpu
from tc.rewrite.device import Device

_SHORTEST_DEPTH = 4
_MOST_ROWS, _FEWEST_ROWS = 128, 16
_LARGEST_TABLE = 1 << 24  # blocks times groups


def gather_groups(program: Program, device: Device) -> Program:
    def region(body: Iterable[Node]) -> Iterator[Step]:
        for step in steps(body):
            if isinstance(step, Loop):
                yield replace(step, body=tuple(region(step.body)))
            else:
                yield from (isinstance(step, Update) and _gathered(step, device)) or [step]

    return replace(program, body=tuple(region(program.body)))


def _gathered(update: Update, device: Device) -> list[Step] | None:
    varying = [r for r in update.ranges if not r.constant]
    if not update.op or len(varying) != 1 or varying[0].index not in update.subscripts:
        return None
    over, target = varying[0], update.target
    place = update.subscripts.index(over.index)
    kept = [s for s in update.subscripts if isinstance(s, Var) and s in update.axes]
    groups = [a for a in update.axes if a in walk.variables(over.lo, over.hi) and a not in kept]
    depth = [a for a in update.axes if a not in (*kept, *groups)]
    length = target.shape[place]
    covers = extent(kept) * length == target.size and len(set(kept)) == len(kept)
    if not (covers and target.size and groups and extent(groups)) or extent(depth) < _SHORTEST_DEPTH:
        return None
    batch = [a for a in kept if a in walk.variables(over.lo, over.hi)]  # as under a mapped call
    if walk.has_checks(update.value, update.predicate) or not build.in_bounds([over.index], [length]):
        return None
    rows = _block_length(length, extent(groups), isinstance(device.target, Gpu))
    block, row = axis("block", -(-length // rows)), axis(over.index.name, rows)
    if extent([*batch, block, *groups]) > _LARGEST_TABLE:
        return None
    listing, count, group = _listed(update, over, [*batch, block], groups, rows)
    position = build.add(build.mul(block, rows), row)
    given = {**dict(zip(groups, build.unflatten(group, extents(groups)))), over.index: position}
    inside = [build.lt(position, length), *walk.rewrite_all(over.conditions, walk.unchecked)]
    term = build.select(build.both(*inside, update.predicate), update.value, identity(update.op, target.dtype))
    axes = (*batch, block, row, *(a for a in kept if a not in batch))
    total = Tensor(target.name, target.dtype, extents(axes))
    ranges = (count, *map(Range.of, depth))
    sums = Reduce(total, axes, update.op, ranges, walk.substitute(term, given), update.origin, update.absorbed)
    if not is_contraction(sums):
        return None
    own = [axis(over.index.name, n) if s is over.index else s if isinstance(s, Var) else axis("i", n)
           for s, n in zip(update.subscripts, target.shape)]  # fmt: skip
    found = walk.substitute(sums.element, {block: build.div(own[place], rows), row: build.mod(own[place], rows)})
    value = build.op(update.op, build.load(update.base, own), found)
    return [*listing, sums, Map(target, tuple(own), value, update.origin)]


def _block_length(length: int, groups: int, on_gpu: bool) -> int:
    """A block that two groups share is computed twice, but a shorter one reads the weights more often."""
    wanted = length // groups // (1 if on_gpu else 2)
    return min(length, max(_FEWEST_ROWS, min(_MOST_ROWS, 1 << wanted.bit_length() >> 1)))


def _listed(
    update: Update, over: Range, outer: Sequence[Var], groups: Sequence[Var], rows: int
) -> tuple[list[Step], Range, Expr]:
    """Statements that list each block's groups, a range over its list, and the group at that place."""
    each, place, origin = axis("group", extent(groups)), axis("place", extent(groups)), update.origin
    lo, hi = walk.rewrite_all([over.lo, over.hi], given=dict(zip(groups, build.unflatten(each, extents(groups)))))
    first = build.mul(outer[-1], rows)
    reaches = build.cast(build.lt(build.op("max", lo, first), build.op("min", hi, build.add(first, rows))), I32)
    count = Reduce(Tensor("groups", I32, extents(outer)), tuple(outer), "add", (Range.of(each),), reaches, origin)
    axes, key = (*outer, place), walk.rewrite(build.sub(1, reaches), walk.unchecked)
    order = Reduce(Tensor("group", I64, extents(axes)), axes, "argsort", (Range.of(each),), key, origin)

    def clamped(value: Expr, most: int) -> Expr:  # only so that its bounds are known
        return build.op("min", build.op("max", build.cast(value, I64), 0), most)

    listed = Range.between("listed", build.const(0), clamped(count.element, each.extent))
    return [count, order], listed, clamped(build.load(order.target, (*outer, listed.index)), each.extent - 1)
