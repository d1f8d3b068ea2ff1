"""FlashAttention-style fusion: finds a contraction whose result is only reduced along its columns, and not stored.

The result, the *scores*, feeds reductions for each row, and perhaps second products. Nearest neighbours, a loss over
logits, two small layers, attention and each part of its gradient all have this form. A sum that is marked `Rescaled`
does not wait for its maximum: this is the online softmax.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.analysis.contraction import Accumulation, Contraction, contraction_of, unwidened, without_nan_tests
from tc.analysis.masks import Masks
from tc.analysis.monoids import Monoid, monoid_of
from tc.ir import build, walk
from tc.ir.dtypes import BF16, F16
from tc.ir.expr import COMPARISONS, Cast, Check, Expr, Load, Op, Select, Tensor, Var, extent, extents
from tc.ir.factors import Factor, factors_of, is_positive, product_of, scaled, unrounded
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, Rescaled, Update, bounds_of, volume

_MOST_REDUCTIONS = 8
_WIDEST_SECOND = 256  # results of the second product for each row, which stay in registers
_WIDEST_RECOMPUTED = 512  # where the scores would otherwise be stored, a mapping may take the results in parts
_MOST_NODES = 400
_MOST_MASKS = 8


@dataclass(frozen=True)
class Softmax:
    top: Var  # stands for the maximum in the outputs
    argument: Expr
    rate: Expr  # of the batch
    weight: Var  # stands for `exp((argument - top) * rate)`, with the maximum so far


@dataclass(frozen=True)
class RowReduction:
    monoid: Monoid  # over the columns
    guard: Expr  # false for a term that is left out
    result: Var


@dataclass(frozen=True)
class SecondProduct:
    """For each row and each point of `axes`, the sum over the columns of `left * right`."""

    accumulation: Accumulation
    axes: tuple[Var, ...]
    left: Expr  # of the scores
    right: Expr  # of the batch, the columns and `axes`
    result: Var


@dataclass(frozen=True)
class Flash:
    """Variables stand for what the kernel makes: expressions here load only its inputs."""

    first: Contraction
    scores: tuple[Var, ...]  # the total of each of its accumulations
    softmax: Softmax | None
    reductions: tuple[RowReduction, ...]
    seconds: tuple[SecondProduct, ...]
    outputs: tuple[Output, ...]  # one for each row, or over the axes of one second product
    live: tuple[Expr, ...]  # where one is false, a score is in no range
    is_exact: bool  # otherwise a row with a result that is not finite must be evaluated again, term by term
    data_masks: tuple[Expr, ...] = ()  # conditions that read the columns' data; where one is false, no score counts

    @property
    def expressions(self) -> list[Expr]:
        """All that is evaluated for each tile of scores."""
        found = [*self.first.left, *self.first.right, *(e for r in self.reductions for e in r.monoid.terms)]
        found += [self.softmax.argument] if self.softmax else []
        return found + [operand for second in self.seconds for operand in (second.left, second.right)]

    @property
    def is_recomputed(self) -> bool:
        """Whether other kernels have the same scores, which must then agree to the bit."""
        return self.first.accumulations[0].statement.recomputed

    @property
    def terms(self) -> list[Expr]:
        """What is evaluated for each score, after the softmax."""
        return [*(e for r in self.reductions for e in (r.guard, *r.monoid.terms)), *(s.left for s in self.seconds)]

    def __str__(self) -> str:
        if not self.seconds:
            return "reduced contraction"
        count = len(self.scores) + len(self.seconds)
        return "attention" if self.softmax else f"{'two' if count == 2 else count} products"

    def unmasked(self, tile: bounds.Tile) -> tuple[list[Expr], dict[Expr, Expr]]:
        """Conditions for the masks to leave all of a tile of scores, and the values that their own then have."""
        found = _masks(self.softmax.argument) if self.softmax else {}
        if self.is_recomputed:
            found |= {c: build.TRUE for r in self.reductions for c in build.conjuncts(r.guard)}
            found |= {
                c: build.TRUE for s in self.seconds for c in bounds.guarded(s.left, build.const(0, s.left.dtype))[0]
            }
            found |= _masks(*self.terms)
        tested = [(c, value) for c, value in found.items() if bounds.is_positional(c)][:_MOST_MASKS]
        assumed = {c: value for c, value in tested if tile.points([c]).is_exact}
        return [tile.nowhere([build.op("not", c) if v is build.TRUE else c]) for c, v in assumed.items()], assumed

    def outputs_of(self, second: SecondProduct) -> list[Output]:
        return [output for output in self.outputs if second.result in walk.variables(*output.expressions)]

    def is_weighted(self, *terms: Expr) -> bool:
        return self.softmax is not None and self.softmax.weight in walk.variables(*terms)


def _masks(*terms: Expr) -> dict[Expr, Expr]:
    """The conditions that choose -inf, each with the value that does not."""
    found: dict[Expr, Expr] = {}
    for node in (node for node in walk.nodes(*terms) if isinstance(node, Select) and node.dtype.is_float):
        masked = build.const(-math.inf, node.dtype)
        if node.otherwise is masked:
            found.update(dict.fromkeys(build.conjuncts(node.condition), build.TRUE))
        elif node.then is masked:
            found[node.condition] = build.FALSE
    return found


def comparisons(e: Expr, scores: Container[Tensor | Var]) -> list[Expr]:
    """Those that may look for a tie between something that comes of the scores and something that is stored."""

    def is_scored(side: Expr) -> bool:
        return any(source in scores for source in (*walk.tensors(side), *walk.variables(side)))

    tests = (node for node in walk.nodes(e) if isinstance(node, Op) and node.name in COMPARISONS)
    return [test for test in tests if is_scored(test) and all(is_scored(x) or walk.loads(x) for x in test.args)]


def flash_of(kernel: Kernel) -> Flash | None:
    if not _has_the_shapes(kernel):
        return None
    reductions, outputs = kernel.substituted()
    made = {r.target for r in reductions}
    leading = [r for r in reductions if made.isdisjoint(walk.tensors(*r.expressions))]
    later = [r for r in reductions if r not in leading]
    columns = kernel.inner(leading[0])
    if not later or any(extents(kernel.inner(r)) != extents(columns) for r in leading):
        return None
    if walk.count(*(r.value for r in later)) > _MOST_NODES:
        return None
    renamed = [_over(r, dict(zip(kernel.inner(r), columns))) for r in leading]
    first = contraction_of(renamed, (*kernel.outer, *columns), columns)
    return _Matcher(kernel, first).flash(later, outputs) if first and first.is_exact and not first.live else None


def _has_the_shapes(kernel: Kernel) -> bool:
    """Rules most kernels out without looking at an expression."""
    first, *rest = kernel.reductions
    columns = extent(kernel.inner(first))
    if not 1 <= len(rest) < _MOST_REDUCTIONS or columns == 1:
        return False
    shapes = [(extent(kernel.inner(r)), volume(r.ranges)) for r in rest]
    widest = _WIDEST_RECOMPUTED if first.recomputed else _WIDEST_SECOND
    along = [width for width, length in shapes if length <= columns and width <= widest]
    return bool(along) and len(along) + shapes.count((columns, volume(first.ranges))) >= len(rest)


def _over(statement: Reduce, new: dict[Var, Var]) -> Reduce:
    axes = tuple(new.get(a, a) for a in statement.axes)
    return replace(statement, axes=axes, value=walk.substitute(statement.value, new))


class _Matcher:
    def __init__(self, kernel: Kernel, first: Contraction) -> None:
        self.kernel, self.first = kernel, first
        self.scores = tuple(Var(a.statement.target.name, a.statement.target.dtype) for a in first.accumulations)
        self.leading = {a.statement.target: (a, score) for a, score in zip(first.accumulations, self.scores)}
        self.results: dict[Tensor, Expr] = {}
        self.softmax: Softmax | None = None
        self.top: Tensor | None = None
        self.masks: tuple[Expr, ...] = ()  # where one is false, the softmax's weight is 0
        self.reductions: list[RowReduction] = []
        self.seconds: list[SecondProduct] = []
        self.is_recomputed = first.accumulations[0].statement.recomputed
        self.is_exact = True

    def flash(self, later: Sequence[Reduce], outputs: Sequence[Output]) -> Flash | None:
        aligned = [found for found in map(self._over_columns, later) if found]
        if len(aligned) < len(later):
            return None
        followers = [s.online for s, _ in aligned if isinstance(s.online, Rescaled)]
        if followers and any(map(self.kernel.inner, later)):
            aligned = [(s.rewritten(self._unrounded), live) for s, live in aligned]
        ranges = dict.fromkeys(live for _, live in aligned)
        live = next(iter(ranges)) if len(ranges) == 1 else (build.either(*(build.both(*own) for own in ranges)),)
        for statement, own in aligned:
            if followers and statement.target is followers[0].top:
                taken = self._take_top(statement, own, followers[0].rate)
            else:
                taken = self._take(statement, own, is_narrower=own != live)
            if not taken:
                return None
        stores = [store for store in map(self._store, outputs) if store]
        # Padding rows hold another row's scores, and must not fail a check because of them.
        terms = walk.nodes(*(s.value for s, _ in aligned))
        if (
            not stores
            or len(stores) < len(outputs)
            or any(isinstance(e, Check) and walk.mentions(e, self.scores) for e in terms)
        ):
            return None
        parts = self.softmax, tuple(self.reductions), tuple(self.seconds), tuple(stores)
        is_checked = walk.has_checks(*self.first.left, *self.first.right)  # a tile that is skipped would check nothing
        return Flash(
            self.first,
            self.scores,
            *parts,
            () if is_checked else live,
            self.is_exact,
            () if is_checked else self._data_masks([s for s, _ in aligned]),
        )

    def _data_masks(self, members: Sequence[Reduce]) -> tuple[Expr, ...]:
        lists = [[] if s.gives_position or walk.has_checks(s.value) else Masks().live(s) for s in members]
        known = {*self.kernel.outer, *self.first.columns, *self.kernel.scalars}
        shared = [c for c in lists[0] if all(c in own for own in lists) and self._is_closed(c)]
        reading = [c for c in shared if any(walk.mentions(load, self.first.columns) for load in walk.loads(c))]
        return tuple(c for c in reading if known.issuperset(walk.variables(c)))

    def _over_columns(self, statement: Reduce) -> tuple[Reduce, tuple[Expr, ...]] | None:
        """Over all the first product's columns, with variables for the scores; and the conditions of its ranges."""
        columns = self.first.columns
        ranges = {r.index: r for r in statement.ranges if not r.constant or r.index.extent != 1}
        loads = [load for load in walk.loads(statement.value) if load.tensor in self.leading]
        places = {self._columns_of(load) for load in loads}
        ends = bounds_of(statement.ranges)
        if len(places) != 1 or not walk.is_harmless(*ends) or not self._is_closed(*ends):
            return None
        (place,) = places
        if len(ranges) != len(place) or set(place) != ranges.keys() or any(i.bounds[0] < 0 for i in place):
            return None
        if any(walk.mentions(end, self.kernel.inner(statement)) for end in ends):
            return None
        given: dict[Expr, Expr] = dict(zip(place, columns))
        live = [c for index, r in ranges.items() for c in bounds.limits(given[index], r)]
        for load in loads:
            accumulation, score = self.leading[load.tensor]
            given[load] = accumulation.finish(score)
        moved = replace(statement, ranges=tuple(map(Range.of, columns))).rewritten(given=given)
        return moved, tuple(walk.rewrite_all(live, given=given))

    def _columns_of(self, load: Load) -> tuple[Expr, ...]:
        axes = self.leading[load.tensor][0].statement.axes
        return tuple(load.subscripts[axes.index(column)] for column in self.first.columns)

    def _unrounded(self, node: Expr) -> Expr | None:
        """Keeps what comes of the scores in full precision, where the program stores it in its operands' 16 bits."""
        narrow = {unwidened(operand).dtype for operand in (*self.first.left, *self.first.right)} & {F16, BF16}
        match None if self.is_recomputed else node:  # kernels that share statistics must round alike
            case Op("div", (a, b)) if narrow and a.dtype.is_float and is_positive(b) and walk.mentions(a, self.scores):
                return build.mul(a, build.div(1, b))
            case Cast(inner) if inner.dtype in narrow and (
                walk.mentions(inner, self.scores) or not self._is_closed(inner)
            ):
                return unrounded(node)
        return None

    def _is_closed(self, *terms: Expr) -> bool:
        """Whether they wait for no reduction along the row."""
        return {r.target for r in self.kernel.reductions}.isdisjoint(walk.tensors(*terms))

    def _resolved(self, e: Expr) -> Expr:
        return walk.rewrite(e, lambda node: self.results.get(node.tensor) if isinstance(node, Load) else None)

    def _take_top(self, top: Reduce, live: tuple[Expr, ...], rate: Expr) -> bool:
        dtype, masked = top.target.dtype, build.const(-math.inf, top.target.dtype)
        argument = build.select(build.both(*live), top.value, masked)
        self.softmax = Softmax(Var(top.target.name, dtype), argument, rate, Var("weight", dtype))
        self.top, self.masks = top.target, (*live, *bounds.guarded(top.value, masked)[0])
        self.results[top.target] = self.softmax.top
        self.is_exact &= is_positive(rate)
        return self._is_closed(argument) and not walk.mentions(rate, self.first.rows)

    def _take(self, statement: Reduce, live: tuple[Expr, ...], is_narrower: bool) -> bool:
        result, online = Var(statement.target.name, statement.target.dtype), statement.online
        if any(second.accumulation.statement.target in walk.tensors(statement.value) for second in self.seconds):
            return False
        guards, inside, outside = list(live), [("mul", statement.value)], list[Factor]()
        if self.softmax and isinstance(online, Rescaled) and (online.top, online.rate) == (self.top, self.softmax.rate):
            guards += bounds.conjuncts(online.guard)
            inside = [("mul", self.softmax.weight), *factors_of(online.factor)]
            outside = [("mul", online.scale), ("mul", _one_if_finite(self.softmax.top))]
            self.is_exact &= not guards
        elif statement.op == "add":
            is_product = self.is_recomputed and self.kernel.inner(statement)
            plain = without_nan_tests(statement.value) if is_product else statement.value
            self.is_exact &= plain is statement.value
            own, term = bounds.guarded(plain, build.const(0, result.dtype))
            guards += own
            varying = (*self.first.columns, *self.scores)
            is_plain = plain is statement.value and not guards
            outside = [f for f in factors_of(term) if is_plain and not walk.mentions(f[1], varying)]
            inside = [f for f in factors_of(term) if f not in outside]
        if not self._is_closed(*guards, *(e for _, e in inside)):
            return False
        self.results[statement.target] = scaled(result, [(name, self._resolved(e)) for name, e in outside])
        if self.kernel.inner(statement):
            return self._take_product(statement, guards, inside, result, live if is_narrower else ())
        term = product_of(inside, result)
        self.reductions.append(
            RowReduction(monoid_of(replace(statement, value=term)), self._guard(guards, term), result)
        )
        return True

    def _guard(self, guards: Sequence[Expr], term: Expr) -> Expr:
        """A masked weight is 0 already."""
        is_weight = self.softmax and term is self.softmax.weight
        return build.both(*(g for g in guards if not (is_weight and bounds.implies(self.masks, g))))

    def _take_product(
        self, statement: Reduce, guards: Sequence[Expr], factors: Sequence[Factor], result: Var, live: Sequence[Expr]
    ) -> bool:
        axes, per_score = self.kernel.inner(statement), (*self.first.rows, *self.scores)
        if (
            (self.seconds and not self.is_recomputed)
            or statement.op != "add"
            or any(walk.mentions(g, axes) for g in guards if walk.mentions(g, per_score))
        ):
            return False
        left = product_of([f for f in factors if not walk.mentions(f[1], axes)], result)
        right: Expr | None = product_of([f for f in factors if walk.mentions(f[1], axes)], result)
        assert right is not None
        if walk.mentions(right, per_score) or not walk.loads(right):
            return False
        if guards:  # the mapping itself loads nothing beyond the ranges that all the statements share
            own = [g for g in guards if not walk.mentions(g, per_score) and (g in live or g not in self.masks)]
            left = build.select(self._guard([g for g in guards if not walk.mentions(g, axes)], left), left, 0)
            right = bounds.in_bounds_only(build.select(build.both(*own), right, 0))
            self.is_exact = False
        if right is not None:
            self.seconds.append(SecondProduct(Accumulation(statement, ((left, right),)), axes, left, right, result))
        return right is not None

    def _store(self, output: Output) -> Output | None:
        loads = walk.loads(*output.expressions)
        if any(load.tensor in self.leading for load in loads) or not all(r.constant for r in output.ranges):
            return None
        products = {second.accumulation.statement.target: second.accumulation.statement for second in self.seconds}
        reads = [load for load in loads if load.tensor in products]
        if not output.ranges and not reads:
            return output.reading(self.results)
        if len(reads) != 1 or (isinstance(output.statement, Update) and output.statement.op):
            return None
        product = products[reads[0].tensor]
        axes = self.kernel.inner(product)
        place = [reads[0].subscripts[product.axes.index(a)] for a in axes]
        lengths: dict[Expr, int] = {r.index: r.index.extent for r in output.ranges}
        if len(lengths) != len(place) or lengths != dict(zip(place, extents(axes))):
            return None
        return output.at(dict(zip(place, axes))).reading(self.results)


def _one_if_finite(top: Expr) -> Expr:
    """Or NaN, as `exp(x - top)` is in a row that is all -inf."""
    return build.add(build.sub(top, top), 1)
