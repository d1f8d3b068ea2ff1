"""Reductions as monoids: a state, a way to take terms in, and a way to merge two states.

`merge` is commutative bit for bit, so that threads which exchange states all end with the same one.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Cast, Expr, Load, Op, Tensor
from tc.ir.factors import accumulate
from tc.ir.program import Range, Reduce, identity, origins

State = tuple[Expr, ...]


class Monoid(ABC):
    """Gives the targets of one or more `Reduce` statements in one pass over `ranges`."""

    reductions: tuple[Reduce, ...]

    @property
    def ranges(self) -> tuple[Range, ...]:
        return self.reductions[0].ranges

    @property
    def targets(self) -> list[Tensor]:
        return [r.target for r in self.reductions]

    @property
    def origins(self) -> list[Origin]:
        return origins(self.reductions)

    @property
    def drifts(self) -> bool:
        """Whether one long run of `absorb` would lose accuracy, so that it must be done in blocks."""
        return any(r.op == "add" and r.target.dtype.is_float for r in self.reductions)

    @property
    @abstractmethod
    def terms(self) -> tuple[Expr, ...]:
        """What is evaluated at each point, over the kernel's outer axes and `ranges`."""

    @property
    @abstractmethod
    def identity(self) -> State: ...

    @abstractmethod
    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        """Takes in the terms of some points, which come after those taken in so far."""

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...

    def finish(self, state: State) -> Sequence[Expr]:
        """The value of each target. It may read the targets of earlier monoids."""
        return state


def _tree(combine: Callable[[Expr, Expr], Expr], values: Sequence[Expr]) -> Expr:
    middle = len(values) // 2
    return combine(_tree(combine, values[:middle]), _tree(combine, values[middle:])) if middle else values[0]


@dataclass(frozen=True)
class Plain(Monoid):
    """A sum, product, minimum or maximum."""

    reductions: tuple[Reduce]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.reductions[0].value,)

    @property
    def identity(self) -> State:
        return (identity(self.reductions[0].op, self.targets[0].dtype),)

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        combine = functools.partial(accumulate, self.reductions[0].op)
        return (functools.reduce(combine, (term for (term,) in batch), state[0]),)

    def merge(self, a: State, b: State) -> State:
        return (build.op(self.reductions[0].op, a[0], b[0]),)


@dataclass(frozen=True)
class Position(Monoid):
    """`argmin` or `argmax`: the extreme so far and its first index, which is the greatest one before any term."""

    reductions: tuple[Reduce]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.reductions[0].value, self.ranges[0].index

    @property
    def identity(self) -> State:
        return identity(self.reductions[0].op, self.terms[0].dtype), build.const(I64.limits[1])

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        return functools.reduce(self.merge, batch, state)

    def merge(self, a: State, b: State) -> State:
        def beats(x: Expr, y: Expr) -> Expr:
            ahead = build.lt(x, y) if self.reductions[0].op == "argmin" else build.lt(y, x)
            if not x.dtype.is_float:
                return ahead
            return build.op("or", ahead, build.op("and", build.op("isnan", x), build.op("not", build.op("isnan", y))))

        tied_earlier = build.op("and", build.op("not", beats(a[0], b[0])), build.lt(b[1], a[1]))
        take = build.op("or", beats(b[0], a[0]), tied_earlier)
        return tuple(build.select(take, new, old) for old, new in zip(a, b))

    def finish(self, state: State) -> Sequence[Expr]:
        return (build.select(build.eq(state[1], self.identity[1]), -1, state[1]),)


@dataclass(frozen=True)
class OnlineSoftmax(Monoid):
    """The maximum of `x`, and the sum of `exp(x - maximum)`, rescaled whenever the maximum grows."""

    reductions: tuple[Reduce, Reduce]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.reductions[0].value,)

    @property
    def identity(self) -> State:
        return tuple(identity(r.op, r.target.dtype) for r in self.reductions)

    @staticmethod
    def _weight(x: Expr, top: Expr) -> Expr:
        """While every term so far is -inf they weigh nothing, where `-inf - -inf` would be NaN."""
        return build.op("exp", build.sub(x, build.select(build.eq(top, -math.inf), 0, top)))

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        top = _tree(functools.partial(build.op, "max"), [state[0], *(x for (x,) in batch)])
        added = _tree(build.add, [self._weight(x, top) for (x,) in batch])
        return top, build.op("fma", state[1], self._weight(state[0], top), added)

    def merge(self, a: State, b: State) -> State:
        top = build.op("max", a[0], b[0])
        return top, build.add(*(build.mul(total, self._weight(old, top)) for old, total in (a, b)))

    def finish(self, state: State) -> Sequence[Expr]:
        return state[0], build.select(build.eq(state[0], -math.inf), math.nan, state[1])


@dataclass(frozen=True)
class Welford(Monoid):
    """The sum of `scale * (x - centre)^2` before `centre` is known, from a count, a mean and squared deviations."""

    reductions: tuple[Reduce]
    x: Expr
    centre: Expr
    scale: Expr

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.x,)

    @property
    def identity(self) -> State:
        return (build.const(0, self.x.dtype),) * 3

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        share = 1 / len(batch)
        first = batch[0][0]  # measuring from one of the terms keeps the mean of equal terms exact
        mean = build.op("fma", _tree(build.add, [build.sub(x, first) for (x,) in batch]), share, first)
        squares = functools.reduce(
            functools.partial(accumulate, "add"), (build.mul(d, d) for d in (build.sub(x, mean) for (x,) in batch))
        )
        return self._extend(state, (build.const(len(batch), mean.dtype), mean, squares))

    @staticmethod
    def _extend(a: State, b: State) -> State:
        count, gap = build.add(a[0], b[0]), build.sub(b[1], a[1])
        share = build.div(b[0], build.op("fmax", count, 1))
        between = build.mul(build.mul(gap, build.mul(a[0], share)), gap)
        return count, build.op("fma", gap, share, a[1]), build.add(a[2], b[2], between)

    def merge(self, a: State, b: State) -> State:
        swap = build.either(build.lt(a[0], b[0]), build.both(build.eq(a[0], b[0]), build.lt(b[1], a[1])))
        return self._extend(*(tuple(map(functools.partial(build.select, swap), p, q)) for p, q in ((b, a), (a, b))))

    def finish(self, state: State) -> Sequence[Expr]:
        count, mean, squares = state
        gap = build.sub(mean, self.centre)
        return (build.mul(build.op("fma", build.mul(gap, count), gap, squares), self.scale),)


@dataclass(frozen=True)
class Merging(Monoid):
    """The second stage of a split reduction, whose terms are the first stage's states."""

    reductions: tuple[Reduce, ...]
    first: Monoid
    parts: Range
    partials: tuple[Expr, ...]

    @property
    def ranges(self) -> tuple[Range, ...]:
        return (self.parts,)

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.partials

    @property
    def identity(self) -> State:
        return self.first.identity

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        return functools.reduce(self.merge, batch, state)

    def merge(self, a: State, b: State) -> State:
        return self.first.merge(a, b)

    def finish(self, state: State) -> Sequence[Expr]:
        return self.first.finish(state)


def monoid_of(reduction: Reduce) -> Monoid:
    return Position((reduction,)) if reduction.gives_position else Plain((reduction,))


def running(reductions: Sequence[Reduce]) -> list[Monoid]:
    """Monoids for substituted reductions, in which a softmax's sum or a variance waits for no earlier pass."""
    monoids: list[Monoid] = []
    for reduction in reductions:
        for position, earlier in enumerate(monoids):
            if isinstance(earlier, Plain) and (joint := _running(earlier.reductions[0], reduction)):
                if isinstance(joint, OnlineSoftmax):
                    monoids[position] = joint
                else:
                    monoids.append(joint)
                break
        else:
            monoids.append(monoid_of(reduction))
    return monoids


def _unrounded(e: Expr) -> Expr:
    """What a value was before it was stored in 16 bits and read back."""
    match e:
        case Cast(Cast(value, narrow)) if narrow.is_float and narrow.bits == 16 and value.dtype is e.dtype:
            return value
    return e


def _running(first: Reduce, second: Reduce) -> Monoid | None:
    shapes = [[r.index.within if r.constant else None for r in reduction.ranges] for reduction in (first, second)]
    if shapes[0] != shapes[1] or None in shapes[0] or second.op != "add" or not second.target.dtype.is_float:
        return None
    indices = {r.index for r in second.ranges}
    x = walk.substitute(first.value, {a.index: b.index for a, b in zip(first.ranges, second.ranges)})
    term = _unrounded(second.value)  # a sum's terms may keep more precision
    match first.op, term:
        case "max", Op("exp", (Op("sub", (value, top)),)) if value is x:
            exact = _unrounded(top) if isinstance(x, Cast) and top.children[:1] and _same_width(x, top) else top
            return OnlineSoftmax((first, second)) if isinstance(exact, Load) and exact.tensor is first.target else None
        case "add", Op("mul", (square, scale)):
            if walk.mentions(scale, indices):
                square, scale = term, build.const(1, term.dtype)
            return _variance(first.target, x, second, square, scale)
    return None


def _same_width(x: Expr, top: Expr) -> bool:
    """A maximum of 16-bit values loses nothing when it is stored in their type."""
    return x.children[0].dtype is top.children[0].dtype


def _variance(mean: Tensor, summed: Expr, second: Reduce, square: Expr, scale: Expr) -> Monoid | None:
    match square:
        case Op("mul", (Op("sub", (x, centre)) as a, b)) if a is b and x in (summed, *summed.children[:1]):
            invariant = {r.index for r in second.ranges}.isdisjoint(walk.variables(centre))
            if invariant and mean in walk.tensors(centre):
                return Welford((second,), x, centre, scale)
    return None
