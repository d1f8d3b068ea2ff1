"""Rebuilds a template with launch scalars in its holes, and every axis at its capacity.

The result is an ordinary program. Within its lengths each tensor holds what the exact program's does; beyond them it
holds anything, and what could go wrong there is guarded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tc.analysis import bounds
from tc.diagnostics import NeedsExactSizes
from tc.ir import build, walk
from tc.ir.dtypes import I64, DType
from tc.ir.expr import Check, Expr, Load, Op, Site, Tensor, Var, numbered_axes
from tc.ir.program import Loop, Map, Program, Range, Reduce, Update, identity
from tc.plan import BoundsCheck, size_name
from tc.sizes.pattern import Pattern, Rule, class_of
from tc.sizes.template import HOLE, KEPT, Number, Template


@dataclass(frozen=True)
class Widened:
    program: Program  # its last parameters are the pattern's scalars
    lengths: Mapping[Tensor, tuple[Expr, ...]]
    checks: Mapping[BoundsCheck, int]  # those whose extent changes now cite one of 0; their places in the template


def widen(template: Template, pattern: Pattern, values: Sequence[Number]) -> Widened:
    """For the class of these values of the pattern's scalars."""
    scalars = tuple(_scalar(n, value, template.holes[pattern.sources[n]][1]) for n, value in enumerate(values))
    builder, rules = _Builder(), iter(zip(pattern.rules, template.holes))
    made: list[Any] = []
    for position, (kind, *parts) in enumerate(template.entries):
        if kind == KEPT:
            made.append(template.kept[position])
        elif kind == HOLE:
            rule, (_, dtype) = next(rules)
            made.append(_filled(rule, dtype, scalars))
        else:
            made.append(builder.make(kind, [made[part] for part in parts]))
    program = replace(made[-1], parameters=(*made[-1].parameters, *scalars))
    if len({p.name for p in program.parameters}) < len(program.parameters):
        raise NeedsExactSizes("a parameter has the name of a size")
    checks: dict[BoundsCheck, int] = {}
    for n, (site, extent) in enumerate(builder.checks):
        first = checks.setdefault(BoundsCheck(site.message(build.known(extent) or 0), site.start), n)
        if builder.checks[first][1] is not extent:
            raise NeedsExactSizes("two bounds checks would report alike")
    changing = {check: n for check, n in checks.items() if build.known(builder.checks[n][1]) is None}
    return Widened(program, builder.shapes, changing)


def _scalar(number: int, value: Number, dtype: DType) -> Var:
    if dtype.is_float:
        return Var(size_name(number), dtype.wide)
    least, most = class_of(int(value))
    return Var(size_name(number), I64, (least, most + 1))


def _filled(rule: Rule, dtype: DType, scalars: Sequence[Var]) -> Expr:
    if rule.scalar is None:
        return build.const(rule.offset, dtype)
    scalar = scalars[rule.scalar]
    return build.cast(scalar if dtype.is_float else build.add(build.mul(scalar, rule.factor), rule.offset), dtype)


class _Builder:
    def __init__(self) -> None:
        self.shapes: dict[Tensor, tuple[Expr, ...]] = {}
        self.lengths: dict[Var, Expr] = {}  # of the axes whose length changes
        self.checks: list[tuple[Site, Expr]] = []

    def make(self, kind: Any, parts: list[Any]) -> object:
        if kind is tuple:
            return tuple(parts)
        if kind is Tensor:
            name, dtype, *lengths = parts
            tensor = Tensor(name, dtype, tuple(length.bounds[1] for length in lengths))
            self.shapes[tensor] = tuple(lengths)
            return tensor
        if kind is Var:
            return self._variable(*parts)
        if kind is Check:
            return self._check(*parts)
        made = kind(*parts)
        if isinstance(made, Expr):
            return build.remake(made, made.children)
        if isinstance(made, Map | Reduce):
            return self._whole(made)
        if isinstance(made, Loop):
            return self._loop(made)
        return self._update(made) if isinstance(made, Update) else made

    def _variable(self, name: str, dtype: DType, lo: Expr | None = None, hi: Expr | None = None) -> Var:
        if lo is None or hi is None:
            return Var(name, dtype)
        index = Var(name, dtype, (lo.bounds[0], hi.bounds[1]))
        if build.known(hi) is None:
            self.lengths[index] = hi
        return index

    def _check(self, value: Expr, extent: Expr, site: Site) -> Expr:
        fixed = build.known(extent)
        self.checks.append((site, extent))
        if fixed is not None:
            return Check(value, fixed, site)
        inside = build.within(value, 0, extent)
        return build.both(build.either(build.both(*inside), Check(value, 0, site)), *inside)

    def _live(self, axes: Sequence[Var]) -> list[Expr]:
        return [build.lt(a, self.lengths[a]) for a in axes if a in self.lengths]

    def _whole(self, statement: Map | Reduce) -> Map | Reduce:
        live = self._live(statement.axes)
        if isinstance(statement, Map):
            idle = build.const(0, statement.value.dtype)
            return replace(statement, value=_guarded(statement.value, (), live, idle))
        ranges = tuple(_confined(r, live) for r in statement.ranges)
        idle = identity(statement.op, statement.value.dtype)
        return replace(statement, ranges=ranges, value=_guarded(statement.value, ranges, live, idle))

    def _loop(self, loop: Loop) -> Loop:
        """An idle point ends at once, since on what it holds it might never."""
        if not (flag := loop.flag) or not walk.variables(*self.shapes[flag.next]):
            return loop
        axes, going = numbered_axes(flag.next.shape), replace(flag.next)
        self.shapes[going] = self.shapes[flag.next]
        value = build.both(*map(build.lt, axes, self.shapes[going]), build.load(flag.next, axes))
        carries = tuple(replace(carry, next=going) if carry is flag else carry for carry in loop.carries)
        return replace(loop, carries=carries, body=(*loop.body, Map(going, axes, value, loop.origin)))

    def _update(self, update: Update) -> Update:
        axes = [r.index for r in update.ranges if build.known(r.lo) == 0 and r.hi is self.lengths.get(r.index)]
        live = self._live(axes)
        ranges = tuple(Range.of(r.index) if r.index in axes else _confined(r, live) for r in update.ranges)
        return replace(update, ranges=ranges, predicate=build.both(*live, update.predicate))


def _confined(over: Range, live: Sequence[Expr]) -> Range:
    """At an idle point its ends follow no data, and its index keeps its promise."""
    if over.constant or over.index.within is None:
        return over
    lo, hi = over.lo, over.hi
    if any(map(walk.reads_or_checks, (lo, hi))):
        used = [c for c in live if walk.variables(c)[0] in walk.variables(lo, hi) or lo.checked or hi.checked]
        lo, hi = (build.select(build.both(*used), end, over.index.within[0]) for end in (lo, hi))
    least, end = over.index.within
    lo = lo if lo.bounds[0] >= least else Op("max", (lo, build.const(least)))
    return Range(over.index, lo, hi if hi.bounds[1] <= end else Op("min", (hi, build.const(end))))


def _guarded(value: Expr, ranges: Sequence[Range], live: Sequence[Expr], idle: Expr) -> Expr:
    """`value`, safe to evaluate at the idle points too. A guard that is not needed would hide what it computes."""
    given = [c for r in ranges for c in bounds.limits(r.index, r)]
    safe = not live or (
        not value.checked
        and all(
            bounds.implies((*given, *guards), limit)
            for node, guards in bounds.guarded_nodes(value)
            if isinstance(node, Load)
            for limit in bounds.load_limits(node)
        )
    )
    return value if safe else build.select(build.both(*live), value, idle)
