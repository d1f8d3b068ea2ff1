"""What a thread keeps for each of its rows while tiles of scores stream past."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager

from tc.analysis.flash import Flash, RowReduction, Softmax
from tc.ir import build, walk
from tc.ir.dtypes import F32
from tc.ir.expr import Expr, Op, Select
from tc.ir.factors import is_positive
from tc.loops import Array, If, Intrinsic, Primitive
from tc.schedule.builder import element
from tc.schedule.emitter import Emitter, Point
from tc.schedule.gpu.warps import shuffled
from tc.schedule.matrix.epilogue import Window
from tc.schedule.matrix.tiles import Fragment, assign_all, filled, merge_lanes
from tc.schedule.matrix.warp_tiles import MMA_HEADER

_FAST_EXP2 = Primitive("tc_fast_exp2", MMA_HEADER)
_LARGEST_EXPONENT = 1024  # its rounding changes a weight by 2^-14 at most


class Rows:
    """Lanes that share a row agree on its maximum after each tile. Their other states are merged only at the end."""

    def __init__(
        self, emitter: Emitter, flash: Flash, layout: Fragment, second: Fragment | None, batch: Point, rough: bool
    ) -> None:
        """`rough` is for weights that will be rounded to 16 bits, far more coarsely than the hardware's `exp` errs."""
        self.emitter, self.flash, self.layout, self.second = emitter, flash, layout, second
        count = layout.rows.count
        self.rough = rough and flash.softmax is not None and flash.softmax.top.dtype is F32
        if flash.softmax:  # a rough softmax's scale joins the constant that `exp2` needs anyway
            whole = flash.softmax.argument, build.const(1, flash.softmax.top.dtype)
            self.argument, self.scale = _without_scale(whole[0]) if self.rough else whole
            self.rate = emitter.let(emitter.value(walk.substitute(flash.softmax.rate, batch)), "rate")
            if self.rough:
                self.rate = emitter.let(build.mul(build.mul(self.scale, self.rate), math.log2(math.e)), "rate")
        self.states = [[filled(emitter, r.result.name, count, e) for e in r.monoid.identity] for r in flash.reductions]
        top = flash.softmax.top if flash.softmax else None
        self.tops = filled(emitter, top.name, count, build.const(-math.inf, top.dtype)) if top else None

    def take(self, scores: Fragment, window: Window, is_plain: Expr, assumed: Point) -> Array | None:
        """Takes in one tile, and returns the second product's left operand."""
        emitter, flash = self.emitter, self.flash
        tile = _Tile(emitter, flash, scores, window)
        if flash.softmax:
            self._weigh(tile, flash.softmax, is_plain, assumed)
        for reduction, state in zip(flash.reductions, self.states):
            monoid = reduction.monoid
            with tile.each_score() as (i, j), emitter.when(tile.takes(i, j, reduction)):
                cells = tuple(element(array, i) for array in state)
                terms = tuple(walk.rewrite_all(monoid.terms, given=tile.point(i, j)))
                assign_all(emitter, cells, monoid.absorb(cells, [terms]))
        if flash.second is None:
            return None
        left = flash.second.left
        if flash.softmax and left is flash.softmax.weight:
            return tile.weights
        values = emitter.registers("left", left.dtype, scores.size)
        tile.fill(values, left, 0)
        return values

    def _exp(self, x: Expr) -> Expr:
        exponent = build.mul(x, self.rate)
        return Intrinsic(_FAST_EXP2, (exponent,), F32) if self.rough else build.op("exp", exponent)

    def _weigh(self, tile: _Tile, softmax: Softmax, is_plain: Expr, assumed: Point) -> None:
        emitter, layout = self.emitter, self.layout
        weights = emitter.registers("weights", softmax.weight.dtype, layout.size)
        is_plain = emitter.value(is_plain)
        with emitter.block() as plain:
            tile.fill(weights, walk.substitute(self.argument, assumed), None)
        with emitter.block() as edge:
            tile.fill(weights, self.argument, -math.inf)
        decided = {build.TRUE: plain, build.FALSE: edge}
        emitter.emit(*decided.get(is_plain, [If(is_plain, tuple(plain), tuple(edge))]))
        tile.weights = weights
        shifts = self._raise_tops(weights)
        if self.rough:
            self._shift_if_large(tile, weights, shifts)
        with tile.each_score() as (i, j):
            weight, shift = layout.cell(weights, i, j), element(shifts, i)
            if self.rough:
                exponent = build.op("fma", weight, self.rate, build.op("neg", build.mul(shift, self.rate)))
                emitter.assign(weight, Intrinsic(_FAST_EXP2, (exponent,), F32))
            else:
                emitter.assign(weight, self._exp(build.sub(weight, shift)))

    def _raise_tops(self, weights: Array) -> Array:
        """Returns what to subtract from each row."""
        emitter, layout = self.emitter, self.layout
        assert self.tops is not None
        shifts = emitter.registers("shift", weights.dtype, layout.rows.count)
        with emitter.loop("i", 0, layout.rows.count, unroll=0) as i:
            old = element(self.tops, i)
            new = emitter.mutable("top", old)
            with emitter.loop("j", 0, layout.columns.count, unroll=0) as j:
                emitter.assign(new, build.op("max", new, layout.cell(weights, i, j)))
            for step in range(layout.lanes_across.bit_length() - 1):
                emitter.assign(new, build.op("max", new, shuffled(new, 1 << step)))
            # While all of a row is -inf it weighs nothing, where -inf - -inf would be NaN.
            emitter.assign(element(shifts, i), build.select(build.eq(new, -math.inf), 0, new))
            self._rescale(i, emitter.let(self._exp(build.sub(old, element(shifts, i))), "shrink"))
            emitter.assign(old, new)
        return shifts

    def _shift_if_large(self, tile: _Tile, weights: Array, shifts: Array) -> None:
        """`x * rate - shift * rate` is one instruction, but rounds a large shift too coarsely: subtract that first."""
        emitter = self.emitter
        sizes = [build.op("fabs", element(shifts, i)) for i in range(shifts.size)]
        largest = functools.reduce(functools.partial(build.op, "fmax"), sizes)
        with emitter.when(build.lt(_LARGEST_EXPONENT, build.mul(largest, self.rate))):
            with tile.each_score() as (i, j):
                weight = self.layout.cell(weights, i, j)
                emitter.assign(weight, build.sub(weight, element(shifts, i)))
            with emitter.loop("i", 0, shifts.size, unroll=0) as i:
                emitter.assign(element(shifts, i), build.const(0, F32))

    def _rescale(self, i: Expr, factor: Expr) -> None:
        emitter, flash = self.emitter, self.flash
        for reduction, state in zip(flash.reductions, self.states):
            if flash.is_weighted(*reduction.monoid.terms):
                emitter.assign(element(state[0], i), build.mul(element(state[0], i), factor))
        if self.second and flash.second and flash.is_weighted(flash.second.left):
            with emitter.loop("j", 0, self.second.columns.count, unroll=0) as j:
                total = self.second.cell(self.second.arrays[0], i, j)
                emitter.assign(total, build.mul(total, factor))

    def finish(self) -> None:
        masks = [1 << step for step in range(self.layout.lanes_across.bit_length() - 1)]
        with self.emitter.loop("i", 0, self.layout.rows.count, unroll=0) as i:
            for reduction, state in zip(self.flash.reductions, self.states):
                merge_lanes(self.emitter, reduction.monoid, [element(array, i) for array in state], masks)

    @property
    def totals(self) -> list[Array]:
        """What is not finite in a row that went wrong. In one with no terms, the maximum is -inf."""
        weighted = [
            state[0] for r, state in zip(self.flash.reductions, self.states) if self.flash.is_weighted(*r.monoid.terms)
        ]
        return [*weighted, *filter(None, [self.tops]), *(self.second.arrays if self.second else ())]

    def results(self, i: Expr) -> Point:
        """What stands for each reduction's variable, after `finish`."""
        found: Point = {
            reduction.result: reduction.monoid.finish(tuple(element(array, i) for array in state))[0]
            for reduction, state in zip(self.flash.reductions, self.states)
        }
        if self.flash.softmax and self.tops:
            found[self.flash.softmax.top] = build.mul(element(self.tops, i), self.scale)
        return found


def _without_scale(x: Expr) -> tuple[Expr, Expr]:
    """`x` as a value times a positive constant."""
    masked = build.const(-math.inf, x.dtype)
    match x:
        case Op("mul", (a, b)) if is_positive(a) or is_positive(b):
            constant, rest = (a, b) if is_positive(a) else (b, a)
            value, scale = _without_scale(rest)
            return value, build.mul(scale, constant)
        case Select(condition, then, otherwise) if masked in (then, otherwise):
            value, scale = _without_scale(otherwise if then is masked else then)
            return build.select(condition, *((masked, value) if then is masked else (value, masked))), scale
    return x, build.const(1, x.dtype)


class _Tile:
    def __init__(self, emitter: Emitter, flash: Flash, scores: Fragment, window: Window) -> None:
        self.emitter, self.flash, self.scores, self.window = emitter, flash, scores, window
        self.weights: Array | None = None

    @contextmanager
    def each_score(self) -> Iterator[tuple[Expr, Expr]]:
        with (
            self.emitter.loop("i", 0, self.scores.rows.count, unroll=0) as i,
            self.emitter.loop("j", 0, self.scores.columns.count, unroll=0) as j,
        ):
            yield i, j

    def _column(self, j: Expr) -> Expr:
        return build.add(self.window.column, self.scores.columns.at(j))

    def counts(self, j: Expr, term: Expr) -> Expr:
        """False for padding, unless the term is a weight, which is 0 there anyway."""
        is_weight = self.flash.softmax and term is self.flash.softmax.weight
        return build.TRUE if is_weight else build.lt(self._column(j), self.window.columns.extent)

    def takes(self, i: Expr, j: Expr, reduction: RowReduction) -> Expr:
        guard = walk.substitute(reduction.guard, self.point(i, j))
        return build.both(self.counts(j, reduction.monoid.terms[0] if guard is build.TRUE else guard), guard)

    def point(self, i: Expr, j: Expr) -> Point:
        window, scores = self.window, self.scores
        row = window.rows.clamped(build.add(window.row, scores.rows.at(i)))
        point = window.batch | window.rows.point(row) | window.columns.point(self._column(j))
        point |= {score: scores.cell(array, i, j) for score, array in zip(self.flash.scores, scores.arrays)}
        if self.flash.softmax and self.weights:
            point[self.flash.softmax.weight] = scores.cell(self.weights, i, j)
        return point

    def fill(self, array: Array, term: Expr, padding: float | None) -> None:
        """`padding` is `None` in a tile that has none."""
        with self.each_score() as (i, j):
            value = walk.substitute(term, self.point(i, j))
            if padding is not None:
                value = build.select(self.counts(j, term), value, padding)
            self.emitter.assign(self.scores.cell(array, i, j), self.emitter.value(value))
