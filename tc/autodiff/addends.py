"""The term that one read adds to the adjoint of its tensor, and the changes of variables that make it a plain sum.

A convolution reads `X(y + p)`, so many points add to one element. With `h = y + p` as an index in place of `y`, the
subscript no longer mentions `p`, and the term is a sum over `p` for each `h`: another convolution.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tc.analysis import coverage
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Op, Select, Tensor, Var, axis
from tc.ir.program import Range, bounds_of, needed_for
from tc.poly import inverse
from tc.poly.model import follows

_LONGEST_AXIS = 1 << 30  # past this, only the limits of a type bound an index
_MOST_FORKS = 6  # both edges of three axes, which is 27 pieces


@dataclass(frozen=True)
class AdjointTerm:
    """Adds `value` to the element at `subscripts`, for each point of `ranges` where all of `guards` hold."""

    ranges: tuple[Range, ...]
    subscripts: tuple[Expr, ...]
    guards: tuple[Expr, ...]
    value: Expr

    @property
    def indices(self) -> list[Var]:
        return [r.index for r in self.ranges]

    @property
    def kept(self) -> tuple[Range, ...]:
        """The ranges that decide the element, and those that their bounds depend on."""
        return needed_for(self.subscripts, self.ranges)

    @property
    def summed(self) -> tuple[Range, ...]:
        kept = self.kept
        return tuple(r for r in self.ranges if r not in kept)

    @property
    def term(self) -> Expr:
        return build.select(build.both(*self.guards), self.value, 0)

    def covers(self, tensor: Tensor) -> bool:
        """Whether it has no guards and meets every element, in whatever order."""
        return not self.guards and coverage.meets_all(self.ranges, self.subscripts, tensor.shape)

    def changed(self, given: Mapping[Expr, Expr], axes: Iterable[Var] = (), guards: Iterable[Expr] = ()) -> AdjointTerm:
        """The term with the indices in `given` written over new `axes`, at the points where `guards` hold too."""
        given, ranges = dict(given), [Range.of(a) for a in axes if a.extent != 1]
        units: dict[Expr, Expr] = {a: build.const(0) for a in axes if a.extent == 1}
        given = dict(zip(given, walk.rewrite_all(given.values(), given=units))) | units
        varying = []
        for old in (r for r in self.ranges if r.index not in given):
            lo, hi = walk.rewrite_all([old.lo, old.hi], given=given)
            length = build.known(build.sub(hi, lo))
            if old.constant:
                ranges.append(old)
            elif length is None:
                varying.append(Range.between(old.index.name, lo, hi))
                given[old.index] = varying[-1].index
            else:
                ranges.append(Range.of(axis(old.index.name, max(0, length))))
                given[old.index] = build.add(lo, ranges[-1].index)
        rank = len(self.subscripts)
        value, *rest = walk.rewrite_all([self.value, *self.subscripts, *guards, *self.guards], given=given)
        conditions = dict.fromkeys(part for guard in rest[rank:] for part in build.conjuncts(guard))
        order = {index.name: n for n, index in enumerate(self.indices)}
        ranges.sort(key=lambda r: order.get(r.index.name, len(order)))
        return AdjointTerm((*ranges, *varying), tuple(rest[:rank]), tuple(conditions), value)


def _unchecked(e: Expr) -> Expr:
    """The expression without its checks, if that lets isl follow it. The forward statement then makes them."""
    return e if walk.loads(e) else walk.rewrite(e, walk.unchecked)


def is_plain(e: Expr) -> bool:
    """Whether the expression has no read and no check, and so may be evaluated anywhere."""
    return not walk.reads_or_checks(e)


def simplified(addend: AdjointTerm) -> AdjointTerm | None:
    """The term with no guard that always holds and no axis longer than they allow. `None` if it has no points."""
    if any(r.constant and not r.index.extent for r in addend.ranges) or build.FALSE in addend.guards:
        return None
    plain = [guard for guard in addend.guards if is_plain(guard)]
    tested = set(walk.variables(*plain))
    axes = [r.index for r in addend.ranges if r.constant and (r.index in tested or r.index.extent == 1)]
    if not axes:
        return addend
    ends = inverse.hull(addend.ranges, plain, axes)
    if ends is None:
        return None
    shorter = {a: (axis(a.name, hi - lo + 1), lo) for a, (lo, hi) in zip(axes, ends) if hi - lo + 1 < max(2, a.extent)}
    given: dict[Expr, Expr] = {old: build.add(new, lo) for old, (new, lo) in shorter.items()}
    return pruned(addend.changed(given, [new for new, _ in shorter.values()]))


def pruned(addend: AdjointTerm) -> AdjointTerm:
    """The term with the guards that read nothing first, and as few of them as will do."""
    plain = inverse.essential(addend.ranges, [guard for guard in addend.guards if is_plain(guard)])
    return replace(addend, guards=(*plain, *(guard for guard in addend.guards if not is_plain(guard))))


def separated(addend: AdjointTerm) -> Iterator[AdjointTerm]:
    """Terms that add up to this one, in which few indices are left in the subscripts, and those few are axes."""
    ranges = tuple(Range(r.index, _unchecked(r.lo), _unchecked(r.hi)) for r in addend.ranges)
    worked = [e for e in addend.subscripts if e.children] + bounds_of(r for r in ranges if not r.constant)
    if worked and all(map(is_plain, worked)) and follows(worked, addend.indices):
        tests = tuple(map(_unchecked, addend.guards))
        if boxed := _boxed(replace(addend, ranges=ranges, guards=tests).changed({})):
            yield from _skewed(boxed)
            return
    if simple := simplified(addend):
        yield simple


def by_cases(addend: AdjointTerm) -> Iterator[AdjointTerm]:
    """One term for each piece of subscripts that clamp or reflect, so that the interior pays nothing for the edges."""
    indices = set(addend.indices)
    forks = [(node, sides) for node in walk.nodes(*addend.subscripts) if (sides := _sides(node))]
    forks = [(node, sides) for node, sides in forks if walk.mentions(node, indices)]
    if not 0 < len(forks) <= _MOST_FORKS or not all(map(is_plain, addend.subscripts)):
        yield addend
        return
    node, (condition, then, otherwise) = forks[0]
    for guard, value in ((condition, then), (build.op("not", condition), otherwise)):
        subscripts = tuple(walk.rewrite_all(addend.subscripts, given={node: value}))
        if piece := simplified(
            replace(addend, subscripts=subscripts, guards=(*build.conjuncts(guard), *addend.guards))
        ):
            yield from by_cases(piece)


def _sides(node: Expr) -> tuple[Expr, Expr, Expr] | None:
    """An integer as a condition and the two values that it chooses between."""
    match node:
        case Op("min" | "max" as name, (a, b)) if node.dtype.is_integer:
            return build.op("le" if name == "min" else "ge", a, b), a, b
        case Op("abs", (a,)) if node.dtype.is_integer:
            return build.le(0, a), a, build.op("neg", a)
        case Select(condition, then, otherwise) if node.dtype.is_integer:
            return condition, then, otherwise
    return None


def _boxed(addend: AdjointTerm) -> AdjointTerm | None:
    """Makes an axis of each index of the subscripts, and a guard of its bounds. `None` if one has no useful limit."""
    while varying := [r for r in addend.kept if not r.constant]:
        r = varying[-1]
        starts = (build.const(0), r.lo)  # a window that slides is shorter when it is counted from its own start
        plain = [guard for guard in addend.guards if is_plain(guard)]
        ends = inverse.hull(addend.ranges, plain, [build.sub(r.index, start) for start in starts])
        if ends is None:
            return replace(addend, guards=(build.FALSE,))
        start, (lo, hi) = min(zip(starts, ends), key=lambda choice: choice[1][1] - choice[1][0])
        if hi - lo > _LONGEST_AXIS:
            return None
        new = axis(r.index.name, hi - lo + 1)
        others = {earlier.index for earlier in addend.ranges if not earlier.constant}
        if others.intersection(walk.variables(r.lo, r.hi)):
            return None
        value = build.add(start, new, lo)
        addend = addend.changed({r.index: value}, [new], build.within(value, r.lo, r.hi))
    return addend


def _skewed(addend: AdjointTerm) -> Iterator[AdjointTerm]:
    simple = simplified(addend)
    if simple is None:
        return
    for long, short, period, shift in _collisions(simple):
        # Without a contraction to feed, one kernel that gathers is better than one for each residue.
        if period == 1 or simple.summed:
            for part in _by_residue(simple, long, short, period, shift):
                yield from _skewed(part)
            return
    yield simple


def _collisions(addend: AdjointTerm) -> Iterator[tuple[Var, Var, int, int]]:
    """Pairs of axes such that `period` more of the shorter and `shift` less of the longer read the same element."""
    axes = sorted((r.index for r in addend.kept), key=lambda index: -index.extent)
    for node in walk.nodes(*addend.subscripts):
        terms = build.linear(node).terms if node.dtype is I64 else {}
        for long, short in itertools.combinations([a for a in axes if a in terms], 2):
            period = abs(terms[long]) // math.gcd(terms[long], terms[short])
            shift = terms[short] * period // terms[long]
            if period < short.extent and abs(shift) < long.extent:
                step = Var("step")  # with no bounds for folding to lean on
                moved: dict[Expr, Expr] = {
                    long: build.sub(long, build.mul(step, shift)),
                    short: build.add(short, build.mul(step, period)),
                }
                if tuple(walk.rewrite_all(addend.subscripts, given=moved)) == addend.subscripts:
                    yield long, short, period, shift


def _by_residue(addend: AdjointTerm, long: Var, short: Var, period: int, shift: int) -> Iterator[AdjointTerm]:
    """Writes `short` as `period * tap + residue`. The residues that have one tap more get a term of their own."""
    taps, longer = divmod(short.extent, period)
    for first, last, count in ((0, longer, taps + 1), (longer, period, taps)):
        if first < last:
            residue, tap = axis(f"{short.name}_phase", last - first), axis(short.name, count)
            reach = shift * (count - 1)
            position = axis(long.name, long.extent + abs(reach))
            old = build.sub(build.add(position, min(0, reach)), build.mul(tap, shift))
            given: dict[Expr, Expr] = {long: old, short: build.add(build.mul(tap, period), residue, first)}
            yield addend.changed(given, [position, residue, tap], build.within(old, 0, long.extent))
