"""Hoists bounds checks out of ranges whose ends are read from data or passed at launch.

A subscript that moves with the index is checked at the range's two ends, before the loop. Those are points that the
statement evaluates, so no error is invented: an empty range, or a guard that is false there, skips the check. A range
that fails is clamped or emptied, so that it ends soon even if nobody waits for the verdict. Evaluated over the new
ranges, most such subscripts are proved in bounds, and need no check of their own.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tc.diagnostics import Origin
from tc.ir import build, trips, walk
from tc.ir.expr import Check, Expr, Op, Var
from tc.ir.program import Range, bounds_of, needed_for
from tc.sema.accesses import Doubt
from tc.sema.spaces import Domain, index_value

_FAR = 1 << 32  # an end this far outside is out of bounds, and a multiple of it does not yet overflow


def with_checked_ends(domain: Domain, reduced: Collection[str]) -> Domain | None:
    """The domain for a second evaluation of a statement, or `None` if the first left no such check to hoist.

    The ends of the indices in `reduced` may come to use any of the others.
    """
    new = Domain(domain.frame)
    given: dict[Expr, Expr] = {}
    names = {r.index: name for name, r in domain.ranges.items()}
    outer = [r for name, r in domain.ranges.items() if name not in reduced]
    changed = False
    for name, old in domain.ranges.items():
        if old.index not in domain.clauses:
            new.ranges[name], new.values[name] = old, domain.values[name]
            continue
        ends = _Ends(domain, old, outer if name in reduced else None)
        checked, trusted = ends.checked(given)
        changed |= checked != old
        lo, hi, *sure = walk.rewrite_all(bounds_of([checked, trusted]), given=given)
        r = new.ranges[name] = Range.between(name, lo, hi)
        given[old.index] = r.index
        new.trusted[r.index] = Range(r.index, *sure)
        new.values[name] = index_value(name, r.index, domain.values[name].dtype)
        clause = domain.clauses[old.index]
        used = {names[index] for index in walk.variables(checked.hi) if index in names}
        uses = replace(clause.hi.uses, indices=clause.hi.uses.indices | used)
        new.clauses[r.index] = replace(clause, hi=replace(clause.hi, uses=uses))
    return new if changed else None


@dataclass(frozen=True)
class _Ends:
    domain: Domain
    range: Range
    outer: Sequence[Range] | None  # the left-hand ranges, if this one is reduced over

    def checked(self, earlier: walk.Given) -> tuple[Range, Range]:
        """The range with checks in its ends, and the same without those that a proof may not rest on.

        `earlier` has the narrower indices that those before it have become.
        """
        index, lo, hi = self.range.index, self.range.lo, self.range.hi
        length = build.known(build.sub(hi, lo))
        if length is not None and length <= trips.MOST_IDLE:  # a window keeps its constant length
            return self.range, self.range
        doubts = list({(d.position, d.extent, d.conditions, d.ranges): d for d in self._doubts()}.values())
        hulls = {doubt: hull for doubt in doubts if (hull := self._hull(doubt))}
        first = max((first for first, _ in hulls.values()), default=0)
        last = min((last for _, last in hulls.values()), default=0)
        least, most = (walk.substitute(end, earlier).bounds for end in (lo, hi))
        if max(first, least[0]) < min(last, most[1]):  # a range known to be empty would be dropped, checks and all
            lo, hi = _clamped(lo, first, last), _clamped(hi, first, last)
            inside = {index: Range.between(index.name, lo, hi).index}
            doubts = [d for d in doubts if not build.in_bounds([walk.substitute(d.position, inside)], [d.extent])]
        else:
            hulls = {}
        trusted = hi
        for doubt in (doubt for doubt in doubts if doubt not in hulls):
            passes = self._passes(doubt)
            hi = build.select(passes, hi, lo)
            # A subscript that may overflow can be in bounds at both ends, and not between them.
            if not any(isinstance(node, Op) and node.wraps for node in walk.nodes(doubt.position, *doubt.conditions)):
                trusted = build.select(passes, trusted, lo)
        # Both sides are the same, since clamping has made the range safe: the select is there to report the error.
        hi = build.select(build.both(*(self._passes(doubt, hull) for doubt, hull in hulls.items())), hi, hi)
        return Range(index, lo, hi), Range(index, lo, trusted)

    def _doubts(self) -> list[Doubt]:
        """The unproved subscripts that move with the index, and can be worked out ahead of the statement."""
        index, frame = self.range.index, self.domain.frame
        existing = {array.tensor for array in frame.tensors.values()}
        existing.update(walk.tensors(*bounds_of(self.domain.ranges.values())))
        return [
            doubt
            for doubt in reversed(self.domain.doubts)  # of equal ones, the first is kept
            if doubt.reach.length and index in walk.nodes(doubt.position, children=_outside_reads)
            if existing.issuperset(walk.tensors(doubt.position, *doubt.conditions, *bounds_of(doubt.ranges)))
        ]

    def _inner(self, doubt: Doubt) -> list[Range]:
        """The ranges whose indices a check replaces by their ends. It is made for each value of the others."""
        roots = bounds_of([self.range])
        if self.outer is not None:
            terms = [term for term in build.linear(doubt.position).terms if not isinstance(term, Var)]
            used = walk.variables(*terms, *doubt.conditions, *bounds_of(doubt.ranges))
            roots += [r.index for r in self.outer if r.index in used]
        kept = {*self.domain.frame.loops, *needed_for(roots, doubt.ranges)}
        return [r for r in doubt.ranges if r not in kept]

    def _hull(self, doubt: Doubt) -> tuple[int, int] | None:
        """The constant range outside which the subscript is out of bounds, if no value there can go without it."""
        index, inner, form = self.range.index, self._inner(doubt), build.linear(doubt.position)
        varying = {r for r in inner if not r.constant and r.index is not index}
        # Where another range of the same reduction is empty there are no terms to lose.
        together = self.outer is not None and varying.issubset(self.domain.ranges.values())
        axes = {r.index for r in inner if r.constant}
        if doubt.conditions or (varying and not together) or form.terms.keys() - axes != {index}:
            return None
        factor = form.terms[index]
        low, high = (form - build.Linear({index: factor})).expr().bounds
        return interval(factor, -low, doubt.extent - 1 - high)

    def _passes(self, doubt: Doubt, hull: tuple[int, int] | None = None) -> Expr:
        """Checks the subscript where it is least, and where it is greatest."""
        factors = build.linear(doubt.position).terms
        site = replace(doubt.reach.site, origin=Origin(doubt.reach.span, doubt.calls))
        tests = []
        for greatest in (False, True):
            point: dict[Expr, Expr] = {}
            reached = []
            for r in self._inner(doubt):
                lo, hi = walk.rewrite_all([r.lo, r.hi], given=point)
                reached.append(build.lt(lo, hi))
                end = build.sub(hi, 1) if greatest == (factors.get(r.index, 1) > 0) else lo
                may_wrap = hull and r is self.range and abs(factors[r.index]) > 1
                point[r.index] = _clamped(end, hull[0] - _FAR, hull[1] + _FAR) if hull and may_wrap else end
            position, *guards = walk.rewrite_all([doubt.position, *doubt.conditions], given=point)
            check = build.check(position, doubt.extent, site)
            tests.append(build.select(build.both(*reached, *guards), check, build.TRUE))
        return build.both(*tests)


def _outside_reads(node: Expr) -> Sequence[Expr]:
    """A gathered subscript does not move with its index: that has a check of its own."""
    return () if isinstance(node, Check) else walk.outside_subscripts(node)


def interval(factor: int, least: int, most: int) -> tuple[int, int]:
    """The range of the integers `i` with `least <= factor * i <= most`."""
    if factor < 0:
        factor, least, most = -factor, -most, -least
    return -(-least // factor), most // factor + 1


def _clamped(end: Expr, least: int, most: int) -> Expr:
    return build.op("min", build.op("max", end, least), most)
