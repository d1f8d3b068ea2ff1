"""Reductions as monoids: a state, a way to take terms in, and a way to merge two states.

`merge` is commutative bit for bit, so that threads which exchange states all end with the same one.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tc.analysis import bounds
from tc.diagnostics import Origin
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Tensor
from tc.ir.factors import accumulate, is_positive
from tc.ir.program import Centred, Range, Reduce, Rescaled, bounds_of, identity, origins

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
    def block(self) -> int | None:
        """The most terms for one run of `absorb`, if more would lose accuracy."""
        return min((r.block for r in self.reductions if r.block), default=None)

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
        """The value of each target. It may read the targets before it, of this monoid and earlier ones."""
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
class Sums(Monoid):
    """Independent sums over the same ranges."""

    reductions: tuple[Reduce, ...]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return tuple(r.value for r in self.reductions)

    @property
    def identity(self) -> State:
        return tuple(identity("add", target.dtype) for target in self.targets)

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        return functools.reduce(self.merge, batch, state)

    def merge(self, a: State, b: State) -> State:
        return tuple(map(functools.partial(accumulate, "add"), a, b))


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
    """A maximum, and sums of weights that are rescaled whenever it grows. All have the maximum's indices."""

    reductions: tuple[Reduce, ...]

    @property
    def sums(self) -> list[Rescaled]:
        return [r.online for r in self.reductions if isinstance(r.online, Rescaled)]

    @property
    def terms(self) -> tuple[Expr, ...]:
        return self.reductions[0].value, *(s.factor for s in self.sums)

    @property
    def identity(self) -> State:
        return tuple(identity(r.op, r.target.dtype) for r in self.reductions)

    @staticmethod
    def _weight(x: Expr, top: Expr, rate: Expr) -> Expr:
        """While every term so far is -inf they weigh nothing, where `-inf - -inf` would be NaN."""
        if is_positive(rate):
            return build.op("exp", build.mul(build.sub(x, build.select(build.eq(top, -math.inf), 0, top)), rate))
        return build.select(build.eq(x, -math.inf), 0, build.op("exp", build.mul(build.sub(x, top), rate)))

    def absorb(self, state: State, batch: Sequence[tuple[Expr, ...]]) -> State:
        top = _tree(functools.partial(build.op, "max"), [state[0], *(terms[0] for terms in batch)])
        totals = []
        for n, s in enumerate(self.sums, 1):
            added = _tree(build.add, [build.mul(self._weight(terms[0], top, s.rate), terms[n]) for terms in batch])
            totals.append(build.op("fma", state[n], self._weight(state[0], top, s.rate), added))
        return top, *totals

    def merge(self, a: State, b: State) -> State:
        top = build.op("max", a[0], b[0])
        rescaled = (
            [build.mul(p[n], self._weight(p[0], top, s.rate)) for p in (a, b)] for n, s in enumerate(self.sums, 1)
        )
        return top, *(build.add(*pair) for pair in rescaled)

    def finish(self, state: State) -> Sequence[Expr]:
        is_nan = build.both(bounds.has_terms(self.ranges), build.eq(state[0], -math.inf))
        return state[0], *(build.mul(build.select(is_nan, math.nan, t), s.scale) for t, s in zip(state[1:], self.sums))


@dataclass(frozen=True)
class Welford(Monoid):
    """The sum of `scale * (x - centre)^2` before `centre` is known, from a count, a mean and squared deviations."""

    reductions: tuple[Reduce]
    centred: Centred

    @property
    def terms(self) -> tuple[Expr, ...]:
        return (self.centred.x,)

    @property
    def identity(self) -> State:
        return (build.const(0, self.centred.x.dtype),) * 3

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
        gap = build.sub(mean, self.centred.centre)
        total = build.mul(build.op("fma", build.mul(gap, count), gap, squares), self.centred.scale)
        return (build.select(bounds.has_terms(self.ranges), total, 0),)


def monoid_of(reduction: Reduce) -> Monoid:
    return Position((reduction,)) if reduction.gives_position else Plain((reduction,))


def online(reductions: Sequence[Reduce]) -> list[Monoid]:
    """Monoids for substituted reductions, in which those that are marked `online` wait for no earlier pass."""
    monoids: list[Monoid] = []
    for reduction in reductions:
        if isinstance(reduction.online, Centred):
            monoids.append(Welford((reduction,), reduction.online))
        elif monoids and (follower := _following(monoids[-1], reduction)):
            monoids[-1] = OnlineSoftmax((*monoids[-1].reductions, follower))
        else:
            monoids.append(monoid_of(reduction))
    return monoids


def _following(leader: Monoid, total: Reduce) -> Reduce | None:
    """The sum over the indices of the maximum that it is rescaled by, if that leads the monoid and has its terms."""
    top, found = leader.reductions[0], total.online
    if not isinstance(found, Rescaled) or found.top is not top.target or found.guard is not build.TRUE:
        return None
    if (
        walk.loads(found.rate)
        or walk.mentions(found.rate, total.axes)
        or bounds_of(top.ranges) != bounds_of(total.ranges)
    ):
        return None
    moved = total.rewritten(given={own.index: r.index for own, r in zip(total.ranges, top.ranges)})
    return replace(moved, ranges=top.ranges)
