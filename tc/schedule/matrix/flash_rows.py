"""What a thread keeps for each of its rows while tiles of scores stream past."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tc.analysis import bounds
from tc.analysis.flash import Flash, RowReduction, Softmax, comparisons
from tc.ir import build, walk
from tc.ir.dtypes import F32
from tc.ir.expr import Expr, Op, Select
from tc.ir.factors import is_positive, unrounded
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
        self, emitter: Emitter, flash: Flash, layout: Fragment, seconds: Sequence[Fragment], batch: Point, rough: bool
    ) -> None:
        """`rough` is for weights that will be rounded to 16 bits, far more coarsely than the hardware's `exp` errs."""
        self.emitter, self.flash, self.layout, self.seconds = emitter, flash, layout, seconds
        self.lefts = [_roughly(flash, s.left) if rough and flash.is_recomputed else s.left for s in flash.seconds]
        count = layout.rows.count
        self.rough = rough and flash.softmax is not None and flash.softmax.top.dtype is F32
        if flash.softmax:  # a rough softmax's scale joins the constant that `exp2` needs anyway
            whole = flash.softmax.argument, build.const(1, flash.softmax.top.dtype)
            self.argument, self.scale = _without_scale(whole[0], once=flash.is_recomputed) if self.rough else whole
            self.rate = emitter.let(emitter.value(walk.substitute(flash.softmax.rate, batch)), "rate")
            if self.rough:
                self.rate = emitter.let(build.mul(build.mul(self.scale, self.rate), math.log2(math.e)), "rate")
        self.states = [[filled(emitter, r.result.name, count, e) for e in r.monoid.identity] for r in flash.reductions]
        top = flash.softmax.top if flash.softmax else None
        self.owed: Array | None = None  # with it, each row's rescaling of the products waits for `settle`
        self.tops = filled(emitter, top.name, count, build.const(-math.inf, top.dtype)) if top else None

    def take(self, scores: Fragment, window: Window, is_plain: Expr, assumed: Point) -> list[Array]:
        """Takes in one tile, and returns the left operand of each second product."""
        emitter, flash = self.emitter, self.flash
        tile = _Tile(emitter, flash, scores, window)
        if flash.softmax:
            self._weigh(tile, flash.softmax, is_plain, assumed)
        arrays: dict[Expr, Array] = {flash.softmax.weight: tile.weights} if flash.softmax and tile.weights else {}
        computed = {e: emitter.registers("left", e.dtype, scores.size) for e in self.lefts if e not in arrays}

        def absorb(assumed: Point | None) -> None:
            for reduction, state in zip(flash.reductions, self.states):
                monoid = reduction.monoid
                with tile.each_score() as (i, j), emitter.when(tile.takes(i, j, reduction, assumed)):
                    cells = tuple(element(array, i) for array in state)
                    terms = walk.rewrite_all(walk.rewrite_all(monoid.terms, given=assumed), given=tile.point(i, j))
                    assign_all(emitter, cells, monoid.absorb(cells, [tuple(terms)]))
            if computed:
                tile.fill(computed, assumed, 0)

        if (computed and flash.is_recomputed) or not assumed.keys().isdisjoint(walk.nodes(*flash.terms)):
            self._plain_or_edge(is_plain, assumed, absorb)
        else:
            absorb(None)
        return [(arrays | computed)[left] for left in self.lefts]

    def _plain_or_edge(self, is_plain: Expr, assumed: Point, emit: Callable[[Point | None], None]) -> None:
        emitter = self.emitter
        is_plain = emitter.value(is_plain)
        with emitter.block() as plain:
            emit(assumed)
        with emitter.block() as edge:
            emit(None)
        decided = {build.TRUE: plain, build.FALSE: edge}
        emitter.emit(*decided.get(is_plain, [If(is_plain, tuple(plain), tuple(edge))]))

    def _exp(self, x: Expr) -> Expr:
        exponent = build.mul(x, self.rate)
        return Intrinsic(_FAST_EXP2, (exponent,), F32) if self.rough else build.op("exp", exponent)

    def _weigh(self, tile: _Tile, softmax: Softmax, is_plain: Expr, assumed: Point) -> None:
        emitter, layout = self.emitter, self.layout
        weights = emitter.registers("weights", softmax.weight.dtype, layout.size)
        self._plain_or_edge(is_plain, assumed, lambda known: tile.fill({self.argument: weights}, known, -math.inf))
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
        if self.owed:
            emitter.assign(element(self.owed, i), factor)
        else:
            self._rescale_products(i, factor)

    def settle(self) -> None:
        if self.owed and self.flash.softmax:
            with self.emitter.loop("i", 0, self.owed.size, unroll=0) as i:
                self._rescale_products(i, element(self.owed, i))

    def _rescale_products(self, i: Expr, factor: Expr) -> None:
        emitter, flash = self.emitter, self.flash
        for totals in (own for own, second in zip(self.seconds, flash.seconds) if flash.is_weighted(second.left)):
            with emitter.loop("j", 0, totals.columns.count, unroll=0) as j:
                total = totals.cell(totals.arrays[0], i, j)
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
        return [*weighted, *filter(None, [self.tops]), *(totals.arrays[0] for totals in self.seconds)]

    def results(self, i: Expr) -> Point:
        """What stands for each reduction's variable, after `finish`."""
        found: Point = {
            reduction.result: reduction.monoid.finish(tuple(element(array, i) for array in state))[0]
            for reduction, state in zip(self.flash.reductions, self.states)
        }
        if self.flash.softmax and self.tops:
            found[self.flash.softmax.top] = build.mul(element(self.tops, i), self.scale)
        return found


def _roughly(flash: Flash, left: Expr) -> Expr:
    """For an operand that will be rounded to 16 bits. A reciprocal that overflows leaves its row to the repair."""

    def rule(node: Expr) -> Expr | None:
        match node:
            case Op("exp", (x,)) if x.dtype is F32:
                return Intrinsic(_FAST_EXP2, (build.mul(x, math.log2(math.e)),), F32)
            case Op("div", (a, b)) if a.dtype is F32 and not walk.mentions(b, flash.scores):
                return build.mul(a, build.div(1, b))
        return None

    guards, term = bounds.guarded(left, build.const(0, left.dtype))
    exact: Point = {test: test for test in comparisons(term, flash.scores)}
    return build.select(build.both(*guards), walk.rewrite_all([unrounded(term)], rule, exact)[0], 0)


def _without_scale(x: Expr, once: bool) -> tuple[Expr, Expr]:
    """`x` as a value times a positive constant. Taking out only one factor leaves the product's bits as they are."""
    masked = build.const(-math.inf, x.dtype)
    match x:
        case Op("mul", (a, b)) if is_positive(a) or is_positive(b):
            constant, rest = (a, b) if is_positive(a) else (b, a)
            value, scale = (rest, build.const(1, x.dtype)) if once else _without_scale(rest, once)
            return value, build.mul(scale, constant)
        case Select(condition, then, otherwise) if masked in (then, otherwise):
            value, scale = _without_scale(otherwise if then is masked else then, once)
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

    def takes(self, i: Expr, j: Expr, reduction: RowReduction, assumed: Point | None) -> Expr:
        guard = walk.substitute(walk.substitute(reduction.guard, assumed or {}), self.point(i, j))
        if assumed is not None:
            return guard
        return build.both(self.counts(j, reduction.monoid.terms[0] if guard is build.TRUE else guard), guard)

    def point(self, i: Expr, j: Expr) -> Point:
        window, scores = self.window, self.scores
        row = window.rows.clamped(build.add(window.row, scores.rows.at(i)))
        point = window.batch | window.rows.point(row) | window.columns.point(self._column(j))
        point |= {score: scores.cell(array, i, j) for score, array in zip(self.flash.scores, scores.arrays)}
        if self.flash.softmax and self.weights:
            point[self.flash.softmax.weight] = scores.cell(self.weights, i, j)
        return point

    def fill(self, arrays: dict[Expr, Array], assumed: Point | None, padding: float) -> None:
        """With the terms that are their keys. A tile in which anything is `assumed` has no padding."""
        with self.each_score() as (i, j):
            values = walk.rewrite_all(walk.rewrite_all(arrays, given=assumed), given=self.point(i, j))
            if assumed is None:
                values = [build.select(self.counts(j, term), value, padding) for term, value in zip(arrays, values)]
            for array, value in zip(arrays.values(), self.emitter.values(values)):
                self.emitter.assign(self.scores.cell(array, i, j), value)
