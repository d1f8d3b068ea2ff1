"""FlashAttention-style fusion: finds a contraction whose result is only reduced along its columns, and not stored.

The result, the *scores*, feeds reductions for each row, and perhaps a second product. Nearest neighbours, a loss over
logits, two small layers and attention all have this form. A sum weighted by `exp(x - top)`, where `top` is the maximum
of `x`, does not wait for the maximum: it is rescaled whenever the maximum so far grows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.analysis.contraction import Accumulation, Contraction, contraction_of, unwidened
from tc.ir import build, walk
from tc.ir.dtypes import BF16, F16, DType
from tc.ir.expr import Cast, Check, Expr, Load, Op, Select, Tensor, Var, extent, extents
from tc.ir.factors import Factor, factors_of, product_of, scaled
from tc.ir.kernel import Kernel, Output
from tc.ir.program import Range, Reduce, Update, volume
from tc.schedule.masking import is_positive
from tc.schedule.matrix.epilogue import reading
from tc.schedule.matrix.softmaxes import exponential_of, with_mask_inside
from tc.schedule.monoids import Monoid, monoid_of

_MOST_REDUCTIONS = 8
_WIDEST_SECOND = 256  # results of the second product for each row, which stay in registers
_MOST_NODES = 400


@dataclass(frozen=True)
class Softmax:
    top: Var  # stands for the maximum in the outputs
    argument: Expr
    sharpness: Expr  # a positive constant
    weight: Var  # stands for `exp((argument - top) * sharpness)`, with the maximum so far


@dataclass(frozen=True)
class RowReduction:
    monoid: Monoid  # over the columns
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
    second: SecondProduct | None
    outputs: tuple[Output, ...]  # one for each row, or over the second product's axes

    @property
    def expressions(self) -> list[Expr]:
        """All that is evaluated for each tile of scores."""
        found = [*self.first.left, *self.first.right, *(e for r in self.reductions for e in r.monoid.terms)]
        found += [self.softmax.argument] if self.softmax else []
        return found + ([self.second.left, self.second.right] if self.second else [])

    def is_weighted(self, *terms: Expr) -> bool:
        return self.softmax is not None and self.softmax.weight in walk.variables(*terms)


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
    return _Matcher(kernel, first).chain(later, outputs) if first else None


def _has_the_shapes(kernel: Kernel) -> bool:
    """Rules most kernels out without looking at an expression."""
    first, *rest = kernel.reductions
    columns = extent(kernel.inner(first))
    if not 1 <= len(rest) < _MOST_REDUCTIONS or columns == 1:
        return False
    shapes = [(extent(kernel.inner(r)), volume(r.ranges)) for r in rest]
    along = [width for width, length in shapes if length == columns and width <= _WIDEST_SECOND]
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
        self.exponential: Factor | None = None
        self.reductions: list[RowReduction] = []
        self.second: SecondProduct | None = None

    def chain(self, later: Sequence[Reduce], outputs: Sequence[Output]) -> Flash | None:
        aligned = [statement for statement in map(self._over_columns, later) if statement]
        if len(aligned) < len(later):
            return None
        top, exact = self._find_softmax([replace(s, value=self._unrounded(s.value)) for s in aligned])
        if not all(map(self._take, exact if top else aligned)):
            return None
        stores = [store for store in map(self._store, outputs) if store]
        if not stores or len(stores) < len(outputs):
            return None
        flash = Flash(self.first, self.scores, self.softmax, tuple(self.reductions), self.second, tuple(stores))
        terms = [s.value for s in aligned]
        # Padding rows hold another row's scores, and must not fail a check because of them.
        checked = any(isinstance(e, Check) and walk.mentions(e, self.scores) for e in walk.nodes(*terms))
        return None if checked or (top and not self._is_closed(top.value)) else flash

    def _over_columns(self, statement: Reduce) -> Reduce | None:
        """With the first product's columns as its reduction indices, and variables for the scores."""
        columns = self.first.columns
        indices = [r.index for r in statement.ranges if r.index.within != (0, 1)]
        loads = [load for load in walk.loads(statement.value) if load.tensor in self.leading]
        places = {self._columns_of(load) for load in loads}
        if len(places) != 1 or not all(r.constant for r in statement.ranges):
            return None
        (place,) = places
        if len(indices) != len(place) or {i: i.extent for i in indices} != dict(zip(place, extents(columns))):
            return None
        given: dict[Expr, Expr] = dict(zip(place, columns))
        for load in loads:
            accumulation, score = self.leading[load.tensor]
            given[load] = accumulation.finish(score)
        value = walk.substitute(statement.value, given)
        return replace(statement, ranges=tuple(map(Range.of, columns)), value=value)

    def _columns_of(self, load: Load) -> tuple[Expr, ...]:
        axes = self.leading[load.tensor][0].statement.axes
        return tuple(load.subscripts[axes.index(column)] for column in self.first.columns)

    def _unrounded(self, value: Expr) -> Expr:
        """Keeps what comes of the scores in full precision, where the program stores it in its operands' 16 bits."""
        narrow = {unwidened(operand).dtype for operand in (*self.first.left, *self.first.right)} & {F16, BF16}
        made = {r.target for r in self.kernel.reductions}

        def rule(node: Expr) -> Expr | None:
            match node:
                case Op("detach", (inner,)):
                    return inner
                case Op("div", (a, b)) if (
                    narrow and a.dtype.is_float and is_positive(b) and walk.mentions(a, self.scores)
                ):
                    return build.mul(a, build.div(1, b))
                case Cast(inner, wide) if inner.dtype in narrow:
                    if walk.mentions(inner, self.scores) or not made.isdisjoint(walk.tensors(inner)):
                        return _widened(inner, wide)
            return None

        return walk.rewrite(value, rule)

    def _find_softmax(self, statements: Sequence[Reduce]) -> tuple[Reduce | None, list[Reduce]]:
        """Its maximum, if there is one, and the other statements."""
        for top in statements:
            if top.op == "max" and top.target.dtype.is_float and not self.kernel.inner(top):
                others = [with_mask_inside(s, top, self.first) for s in statements if s is not top]
                if found := exponential_of(top, [s.value for s in others]):
                    result, dtype = Var(top.target.name, top.target.dtype), top.target.dtype
                    self.softmax = Softmax(result, top.value, found.sharpness, Var("weight", dtype))
                    self.exponential = "mul", found.node
                    self.results[top.target] = result
                    return top, others
        return None, []

    def _is_closed(self, *terms: Expr) -> bool:
        """Whether they wait for no reduction along the row."""
        return {r.target for r in self.kernel.reductions}.isdisjoint(walk.tensors(*terms))

    def _resolved(self, e: Expr) -> Expr:
        return walk.rewrite(e, lambda node: self.results.get(node.tensor) if isinstance(node, Load) else None)

    def _take(self, statement: Reduce) -> bool:
        result = Var(statement.target.name, statement.target.dtype)
        varying = (*self.first.columns, *self.scores)
        factors = factors_of(statement.value) if statement.op == "add" else [("mul", statement.value)]
        inside = [f for f in factors if walk.mentions(f[1], varying)]
        outside = [f for f in factors if f not in inside]
        if self.second and self.second.accumulation.statement.target in walk.tensors(statement.value):
            return False
        outside = [(name, self._resolved(e)) for name, e in outside]
        if self.softmax and self.exponential and statement.op == "add" and inside.count(self.exponential) == 1:
            inside[inside.index(self.exponential)] = ("mul", self.softmax.weight)
            outside = [*map(_as_multiplier, outside), ("mul", _one_if_finite(self.softmax.top))]
        if not self._is_closed(*(e for _, e in inside)):
            return False
        self.results[statement.target] = scaled(result, outside)
        if self.kernel.inner(statement):
            return self._take_product(statement, inside, result)
        own = replace(statement, value=product_of(inside, result))
        self.reductions.append(RowReduction(monoid_of(own), result))
        return True

    def _take_product(self, statement: Reduce, factors: Sequence[Factor], result: Var) -> bool:
        axes = self.kernel.inner(statement)
        left = product_of([f for f in factors if not walk.mentions(f[1], axes)], result)
        right = product_of([f for f in factors if walk.mentions(f[1], axes)], result)
        if self.second or statement.op != "add" or walk.mentions(right, (*self.first.rows, *self.scores)):
            return False
        self.second = SecondProduct(Accumulation(statement, ((left, right),)), axes, left, right, result)
        return bool(walk.loads(right))

    def _store(self, output: Output) -> Output | None:
        loads = walk.loads(*output.expressions)
        if any(load.tensor in self.leading for load in loads) or not all(r.constant for r in output.ranges):
            return None
        product = self.second.accumulation.statement if self.second else None
        reads = [load for load in loads if product and load.tensor is product.target]
        if not output.ranges and not reads:
            return reading([output], self.results)[0]
        if product is None or len(reads) != 1 or (isinstance(output.statement, Update) and output.statement.op):
            return None
        axes = self.kernel.inner(product)
        place = [reads[0].subscripts[product.axes.index(a)] for a in axes]
        lengths: dict[Expr, int] = {r.index: r.index.extent for r in output.ranges}
        if len(lengths) != len(place) or lengths != dict(zip(place, extents(axes))):
            return None
        return reading([output.at(dict(zip(place, axes)))], self.results)[0]


def _widened(narrow: Expr, wide: DType) -> Expr:
    """`narrow` in the type `wide`, without the rounding that made it."""
    match narrow:
        case Cast(value) if value.dtype is wide:
            return value
        case Select(condition, then, otherwise):
            return build.select(condition, _widened(then, wide), _widened(otherwise, wide))
    return build.cast(narrow, wide)


def _as_multiplier(factor: Factor) -> Factor:
    """One division for the row, rather than one for each of its elements."""
    name, e = factor
    return ("mul", build.div(1, e)) if name == "div" else factor


def _one_if_finite(top: Expr) -> Expr:
    """Or NaN, as `exp(x - top)` is in a row that is all -inf."""
    return build.add(build.sub(top, top), 1)
