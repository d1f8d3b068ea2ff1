"""What a range leaves of the tiles along one side, and the repair of totals that a guard let NaN into."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tc.analysis import bounds
from tc.ir import build
from tc.ir.expr import Const, Expr, Op, Var
from tc.ir.factors import poisoned
from tc.loops import Array
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter
from tc.schedule.gpu.warps import shuffled
from tc.schedule.matrix.problem import Flat
from tc.schedule.matrix.tiles import Fragment


@dataclass(frozen=True)
class LiveTiles:
    """`count` tiles from `first`. What fails `inside`, a condition on the side's axes, must be loaded as zeros."""

    first: Expr
    count: Expr
    inside: Expr = build.TRUE


def live_tiles(
    emitter: Emitter, side: Flat, length: int, live: Sequence[Expr], tile: bounds.Tile, least: int
) -> LiveTiles:
    """The tiles of `length` in which some point of the block's tile has a live term, and `least` at any rate."""
    tiles = side.tiles(length)
    first: Expr = build.const(0)
    last, stride = first, 1
    inside: list[Expr] = []
    has_terms: list[Expr] = []
    for index in reversed(side.axes):
        own = tile.hull(index, live, [a for a in side.axes if a is not index])
        lo, hi = (_named(emitter, end, index) for end in (own.lo, own.hi))
        first, last = build.add(first, build.mul(lo, stride)), build.add(last, build.mul(build.sub(hi, 1), stride))
        has_terms.append(build.lt(lo, hi))
        is_aligned = len(side.axes) == 1 and all(unit_of(end, index) % length == 0 for end in (own.lo, own.hi))
        inside += [] if is_aligned and (not least or has_terms[-1] is build.TRUE) else build.within(index, lo, hi)
        stride *= index.extent
    start = emitter.let(build.op("min", build.div(first, length), tiles - 1), "first_tile")
    count = build.op("min", build.sub(build.add(build.div(last, length), 1), start), tiles)
    count = build.select(build.both(*has_terms), build.op("max", count, least), least)
    return LiveTiles(start, emitter.let(count, "tiles"), build.both(*inside))


def unit_of(end: Expr, index: Var) -> int:
    """What an end is a multiple of, unless it is the end of the axis: every mapping pads that anyway."""
    match end:
        case Const(value):
            return 0 if value >= index.extent else int(value)
        case Op("min" | "max", ends):
            return math.gcd(*(unit_of(own, index) for own in ends))
    return _unit(end)


def _unit(e: Expr) -> int:
    if isinstance(e, Op) and e.name in ("min", "max"):
        return math.gcd(*map(_unit, e.args))
    form = build.linear(e)
    return math.gcd(form.constant, *(f * (1 if term is e else _unit(term)) for term, f in form.terms.items()))


def _named(emitter: Emitter, end: Expr, index: Var) -> Expr:
    """Keeps in view what it is a multiple of, so that the lanes of a vector share their guard."""
    unit = math.gcd(unit_of(end, index), index.extent)
    return build.mul(emitter.let(build.div(emitter.value(end), unit), f"{index.name}_end"), unit)


def is_suspect(emitter: Emitter, layout: Fragment, arrays: Iterable[Array]) -> Expr:
    """Whether a value in the arrays is not finite, in any of the lanes that share this one's rows."""
    suspect = emitter.mutable("suspect", build.FALSE)
    for array in (array for array in arrays if array.dtype.is_float):
        probe = emitter.mutable("probe", build.const(0, array.dtype))
        with emitter.loop("n", 0, array.size, unroll=0) as n:
            emitter.assign(probe, poisoned(probe, [element(array, n)]))
        emitter.assign(suspect, build.op("or", suspect, build.op("isnan", probe)))
    for step in range(layout.lanes_across.bit_length() - 1):
        emitter.assign(suspect, build.op("or", suspect, emitter.let(shuffled(suspect, 1 << step), "other")))
    return suspect
