"""The indices of a statement.

A statement is evaluated twice. In a `Survey` its indices have no ranges yet, and the subscripts are only noted. In
a `Domain` they have, each subscript is proved or checked, and calls are emitted.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tc.diagnostics import CallSite, Origin, Span
from tc.ir import build, walk
from tc.ir.dtypes import I32, I64, DType
from tc.ir.expr import Check, Expr, Var, axis
from tc.ir.program import Range
from tc.poly import proofs
from tc.sema.accesses import Doubt, Guard, Reach
from tc.sema.context import Fault, Frame
from tc.sema.ranges import Clause, Subscript
from tc.sema.values import Axis, Scalar, Uses, shifted
from tc.sema.wording import listed, quoted

_UNKNOWN = (-(1 << 30), 1 << 30)
_MOST_DOUBTS = 16  # for each def; the rest are left to their run-time checks


def index_value(name: str, value: Expr, dtype: DType) -> Scalar:
    names = frozenset({name})
    return Scalar(build.cast(value, dtype), dtype, Uses(names, names), exact=value, adapts=True)


def counter_type(lo: Scalar, hi: Scalar, last: int = -1) -> DType:
    """The type of an index or a loop variable whose values lie from `lo` to `hi + last`."""
    if lo.constant is not None and hi.constant is not None:
        return I32 if I32.holds(lo.constant, hi.constant + last) else I64
    return I64 if any(end.dtype.bits == 64 for end in (lo, hi)) else I32


@dataclass
class Survey:
    indices: dict[str, tuple[Var, Span]] = field(default_factory=dict)
    subscripts: list[Subscript] = field(default_factory=list)
    consumed: dict[str, tuple[str, Span]] = field(default_factory=dict)  # labels, with the call that consumes each

    def index(self, name: str, span: Span) -> Scalar:
        if name not in self.indices:
            self.indices[name] = Var(name, I64, _UNKNOWN), span
        return index_value(name, self.indices[name][0], I32)

    def check(self, reach: Reach) -> Expr:
        lo, hi = reach.axis.start, reach.axis.start + reach.axis.extent - reach.length + 1
        self.subscripts.append(Subscript(reach.value, lo, hi, reach.tensor, reach.span, reach.bare, reach.guard.tested))
        return build.TRUE


@dataclass(frozen=True)
class Domain:
    frame: Frame
    ranges: dict[str, Range] = field(default_factory=dict)  # a range's bounds use only earlier ones
    values: dict[str, Scalar] = field(default_factory=dict)
    clauses: dict[Var, Clause] = field(default_factory=dict)  # of the ranges that are not constant
    reaches: list[Reach] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    checks: dict[tuple[str, int, Expr, int], Expr] = field(default_factory=dict)
    trusted: dict[Var, Range] = field(default_factory=dict)  # what a proof may assume of a range with checked ends

    def add_constant(self, name: str, lo: int, hi: int, span: Span) -> None:
        if max(abs(lo), abs(hi)) >= 1 << 60:
            raise self.frame.misfit(span, f"the range of `{name}`, {lo}:{hi}, is too large")
        index = axis(name.replace("...", "d"), max(0, hi - lo))
        self.ranges[name] = Range.of(index)
        self.values[name] = index_value(name, shifted(index, lo), counter_type(Scalar.integer(lo), Scalar.integer(hi)))

    def add_clause(self, name: str, clause: Clause) -> None:
        lo, hi = clause.lo, clause.hi
        if lo.constant is not None and hi.constant is not None:
            return self.add_constant(name, lo.constant, hi.constant, clause.spans[1])
        first, last = build.known(lo.index), build.known(hi.index)
        if first is not None and last is not None:
            return self.add_constant(name, first, last, clause.spans[1])
        self.ranges[name] = Range.between(name, lo.index, hi.index)
        self.clauses[self.ranges[name].index] = clause
        self.values[name] = index_value(name, self.ranges[name].index, counter_type(lo, hi))

    def only(self, names: Iterable[str]) -> Domain:
        """The same, with just these indices and those that their bounds use."""
        kept = set(names)
        for name, r in reversed(self.varying()):
            kept.update(self.clauses[r.index].uses.indices if name in kept else ())
        return replace(self, ranges={name: r for name, r in self.ranges.items() if name in kept})

    def varying(self) -> list[tuple[str, Range]]:
        return [(name, r) for name, r in self.ranges.items() if r.index in self.clauses]

    def with_axes(self, axes: Sequence[Axis]) -> Domain:
        return replace(self, ranges=self.ranges | {f"#{a.var.serial}": Range.of(a.var) for a in axes})

    @property
    def is_empty(self) -> bool:
        return is_empty([*self.frame.loops, *self.ranges.values()])

    def index(self, name: str, span: Span) -> Scalar:
        return self.values[name]

    def start(self, name: str) -> int:
        """The first value of an index with a constant range."""
        return self.values[name].index.bounds[0]

    def escape(self, position: Expr, extent: int, guard: Guard) -> proofs.Escape | None:
        least, most = position.bounds
        if (least >= 0 and most < extent) or self.frame.session.probing or self.is_empty:
            return None
        ranges = [*self.frame.loops, *(self.trusted.get(r.index, r) for r in self.ranges.values())]
        assumed = [part for condition in self.frame.assumed for part in build.conjuncts(condition)]
        escape = proofs.escape(position, extent, ranges, [*assumed, *guard.conditions])
        return replace(escape, certain=False) if escape and self.frame.assumed else escape

    def is_reached(self, guard: Guard) -> bool:
        """Whether what lies under the guard is certainly evaluated somewhere."""
        escape = self.escape(build.const(-1), 0, guard)
        return escape is not None and escape.certain

    def check(self, reach: Reach) -> Expr:
        """The condition under which the reach is in bounds: true, where that can be proved."""
        self.reaches.append(reach)
        ends = dict.fromkeys([0, reach.length - 1] if reach.length else [])
        if not ends and (escape := self.escape(reach.position, reach.axis.extent + 1, reach.guard)):
            self._note(reach, reach.position, reach.axis.extent + 1, escape)
        return build.both(*[self._check(reach, shifted(reach.position, end)) for end in ends])

    def _check(self, reach: Reach, position: Expr) -> Expr:
        escape = self.escape(position, reach.axis.extent, reach.guard)
        if escape is None:
            return build.TRUE
        self._note(reach, position, reach.axis.extent, escape)
        self.frame.has_checks = True
        # One check for equal accesses, so that they remain equal expressions.
        key = reach.tensor, reach.number, position, reach.axis.extent
        return self.checks.setdefault(key, Check(position, reach.axis.extent, reach.site))

    def _note(self, reach: Reach, position: Expr, extent: int, escape: proofs.Escape) -> None:
        ranges = (*self.frame.loops, *self.ranges.values())
        self._judge(Doubt(reach, position, extent, ranges, tuple(reach.guard.conditions)), escape, reach.value.uses)

    def inherit(self, doubt: Doubt, given: dict[Expr, Expr], uses: Uses, guard: Guard, site: CallSite) -> None:
        """Looks again at an access in a callee, whose scalar parameters are `given` here and built from `uses`."""
        position, start, *conditions = walk.rewrite_all(
            [doubt.position, doubt.reach.value.index, *doubt.conditions], None, given
        )
        reach = replace(doubt.reach, value=replace(doubt.reach.value, exact=start), guard=guard)
        if not conditions and all(r.constant for r in doubt.ranges):
            self.reaches.append(reach)
        inner = [Range(r.index, *walk.rewrite_all([r.lo, r.hi], given=given)) for r in doubt.ranges]
        ranges, tests = (*self.frame.loops, *self.ranges.values(), *inner), (*guard.conditions, *conditions)
        if not self.is_empty and (escape := proofs.escape(position, doubt.extent, ranges, tests)):
            self._judge(Doubt(reach, position, doubt.extent, ranges, tests, (site, *doubt.calls)), escape, uses)

    def _judge(self, doubt: Doubt, escape: proofs.Escape, uses: Uses) -> None:
        frame, reach = self.frame, doubt.reach
        self.doubts.append(doubt)
        if frame.assumed:
            return
        if not escape.certain and not uses.opaque and len(frame.doubts) < _MOST_DOUBTS:
            frame.doubts.append(doubt)
        if not escape.certain or frame.fault:
            return
        values = {r.index: (name, self.values[name].index) for name, r in self.ranges.items() if name in self.values}
        values |= {r.index: (r.index.name, frame.scalars[r.index.name].index) for r in frame.loops}
        there = {var: build.const(at) for var, at in escape.point.items()}
        point = [
            f"{values[var][0]} = {walk.substitute(values[var][1], there).bounds[0]}"
            for var in escape.point
            if var in values and values[var][0] in uses.indices | uses.loops
        ]
        start, when = reach.axis.start, f" when {listed(sorted(point))}" if point else ""
        found = f"the subscript {quoted(reach.span)} of `{reach.tensor}` reaches {escape.value + start}{when}"
        covered = f"axis {reach.number} of `{reach.tensor}` covers {start}:{start + reach.axis.extent}"
        frame.fault = Fault(Origin(reach.span, doubt.calls), f"{found}, which is out of bounds: {covered}")


def is_empty(ranges: Iterable[Range]) -> bool:
    return any(r.lo.bounds[0] >= r.hi.bounds[1] for r in ranges)


Space = Survey | Domain
