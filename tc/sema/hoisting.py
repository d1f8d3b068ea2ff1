"""Moves work out of a statement into an earlier one, whose axes are the indices that the work depends on."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tc.diagnostics import Origin, Span
from tc.ir import build, walk
from tc.ir.dtypes import BOOL
from tc.ir.expr import Check, Expr, Load, Tensor, Var, axis
from tc.ir.program import Call, Map, Program, Range, Reduce
from tc.sema.accesses import Guard, Reach
from tc.sema.range_checks import interval
from tc.sema.spaces import Domain
from tc.sema.values import Array, Axis, Uses, shifted
from tc.sema.wording import quoted

_WIDEST_GUESS = 1 << 24


@dataclass(frozen=True)
class Cover:
    """Axes that take in every value of some indices. A range that varies is covered by a constant one around it."""

    axes: tuple[Var, ...]
    given: dict[Expr, Expr]  # the varying indices, in terms of their axes
    inside: tuple[Expr, ...]  # for each of them, the condition that it is in its range
    positions: tuple[Expr, ...]  # where the statement finds its value
    valid: Expr  # the checks on `positions`

    def moved(self, *roots: Expr) -> list[Expr]:
        return walk.rewrite_all(roots, None, self.given) if self.given else list(roots)

    def ranges(self, ranges: Sequence[Range], live: Expr) -> tuple[Range, ...]:
        """Inner ranges, made empty where `live` is false, since their bounds may read data."""
        ends = [[build.select(live, end, 0) for end in self.moved(r.lo, r.hi)] for r in ranges]
        return tuple(r if r.constant else Range(r.index, *pair) for r, pair in zip(ranges, ends))

    def tensor(self, like: Tensor) -> Tensor:
        return replace(like, shape=(*(a.extent for a in self.axes), *like.shape))

    def array(self, name: str, tensor: Tensor, axes: tuple[Axis, ...], uses: Uses) -> Array:
        return Array(name, tensor, axes, (*self.positions, *(a.var for a in axes)), self.valid, uses)


NO_COVER = Cover((), {}, (), (), build.TRUE)


def _hull(domain: Domain, index: Var, guard: Guard) -> tuple[int, int, Reach | None]:
    """Outside this range, some subscript that is always evaluated with `guard` is out of bounds."""
    assert index.within is not None
    (lo, hi), limiting = index.within, None
    around = set(guard.chain())
    for reach in domain.reaches:
        form = build.linear(reach.position)
        if reach.guard in around and reach.length and list(form.terms) == [index]:
            first, last = interval(form.terms[index], -form.constant, reach.axis.extent - 1 - form.constant)
            if first > lo or last < hi or limiting is None:
                lo, hi, limiting = max(lo, first), min(hi, last), reach
    return lo, max(lo, hi), limiting


def _refuse_unlimited(domain: Domain, index: Var) -> None:
    """Asks for the launch scalars in its bounds as constants, if that would help."""
    clause = domain.clauses[index]
    purpose = f"the range of `{index.name}`, which subscripts no axis that would limit it,"
    for end, span in zip((clause.lo, clause.hi), clause.spans):
        if end.uses.opaque:
            remedy = f"give {quoted(span)} limits, as in `max(0, min({span.text}, 1000))`"
            raise domain.frame.misfit(span, f"{purpose} is read from data, and a call is made for each value; {remedy}")
        if end.uses.launch or end.uses.loops:
            domain.frame.constant(replace(end, uses=replace(end.uses, indices=frozenset())), span, purpose)
    for name, outer in domain.varying():
        if name in clause.uses.indices:
            _refuse_unlimited(domain, outer.index)


def cover(domain: Domain, ranges: Sequence[Range], guard: Guard) -> Cover:
    axes: list[Var] = []
    positions: list[Expr] = []
    checks: list[Expr] = []
    given: dict[Expr, Expr] = {}
    for r in ranges:
        if r.constant:
            axes.append(r.index)
            positions.append(r.index)
            continue
        lo, hi, limiting = _hull(domain, r.index, guard)
        if limiting is None and hi - lo > _WIDEST_GUESS:
            _refuse_unlimited(domain, r.index)
        axes.append(axis(r.index.name, hi - lo))
        positions.append(shifted(r.index, -lo))
        given[r.index] = shifted(axes[-1], lo)
        if limiting and domain.escape(positions[-1], hi - lo, guard):
            domain.frame.has_checks = True
            checks.append(Check(positions[-1], hi - lo, replace(limiting.site, start=lo)))
    # The statement itself makes the checks in the ends.
    inside = [walk.rewrite(build.both(*r.conditions), walk.unchecked) for r in ranges if not r.constant]
    return Cover(
        tuple(axes), given, tuple(walk.rewrite_all(inside, given=given)), tuple(positions), build.both(*checks)
    )


def ranges_used(domain: Domain, roots: Sequence[Expr]) -> list[Range]:
    used = set(walk.variables(*roots))
    return [r for r in domain.ranges.values() if r.index in used]


def hoist(domain: Domain, roots: Sequence[Expr], guard: Guard, may_fail: bool, span: Span) -> tuple[Cover, Expr]:
    """The axes over which to evaluate `roots` ahead of the statement, and the points at which to do so."""
    mapped = ranges_used(domain, roots)
    covering = cover(domain, mapped, guard)
    others = [r for r in domain.ranges.values() if r not in mapped]
    conditions = [*covering.inside, *covering.moved(*guard.conditions)]
    if domain.is_empty or build.FALSE in conditions or not all(a.extent for a in covering.axes):
        return covering, build.FALSE
    foreign = {r.index for r in others}

    def is_local(condition: Expr) -> bool:
        return foreign.isdisjoint(walk.variables(condition))

    if all(r.constant for r in others) and all(map(is_local, conditions)):
        return covering, build.both(*conditions)
    if not may_fail and walk.is_harmless(*covering.moved(*roots)):
        return covering, build.TRUE
    # Whether the statement needs the value depends on its other indices too.
    needed = covering.tensor(Tensor("needed", BOOL, ()))
    ranges = covering.ranges(others, build.both(*filter(is_local, covering.inside)))
    domain.frame.body.append(Reduce(needed, covering.axes, "max", ranges, build.both(*conditions), Origin(span)))
    return covering, build.load(needed, covering.axes)


def as_expressions(program: Program, arguments: Sequence[Expr]) -> list[Expr] | None:
    """The results of a def that has only scalars, as expressions of its arguments."""
    if not all(isinstance(parameter, Var) for parameter in program.parameters):
        return None
    given: dict[Expr, Expr] = {p: a for p, a in zip(program.parameters, arguments) if isinstance(p, Var)}
    for node in program.body:
        if isinstance(node, Map) and not node.axes:
            given[Load(node.target, ())] = walk.substitute(node.value, given)
        elif isinstance(node, Call) and not node.axes:
            scalars = [argument for argument in node.arguments if isinstance(argument, Expr)]
            predicate, *scalars = walk.rewrite_all([node.predicate, *scalars], given=given)
            values = as_expressions(node.callee, scalars)
            if values is None:
                return None
            for result, value in zip(node.results, values):
                given[Load(result, ())] = build.select(predicate, value, build.const(0, value.dtype))
        else:
            return None
    return [given[Load(tensor, ())] for _, tensor in program.results]
