"""A range and a guard say the same thing. This turns either into the other, and asks what they leave of a tile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tc.ir import build, walk
from tc.ir.build import Linear, Operand
from tc.ir.dtypes import BOOL, I64
from tc.ir.expr import Expr, Load, Op, Select, Var, axis, extents
from tc.ir.program import Range, Reduce, bounds_of, identity
from tc.poly import budget
from tc.poly.extremes import Points

_MOST_TESTED = 8  # conditions in one expression that isl is asked about
_FAR = 1 << 62


def negation(condition: Expr) -> Expr:
    """With `not` moved inside an `||`, so that the result has conjuncts."""
    match condition:
        case Select(first, build.TRUE, second):
            return build.both(negation(first), negation(second))
    return build.op("not", condition)


def conjuncts(condition: Expr) -> list[Expr]:
    """As `build.conjuncts`, but also through `&` and a negated `||`."""
    found, pending = [], build.conjuncts(condition)[::-1]
    while pending:
        match part := pending.pop():
            case Op("and", (a, b)) if part.dtype is BOOL:
                pending += (*build.conjuncts(a), *build.conjuncts(b))[::-1]
            case Op("not", (Select(_, build.TRUE, _) as either,)):
                pending += build.conjuncts(negation(either))[::-1]
            case _:
                found.append(part)
    return found


def guarded(value: Expr, otherwise: Expr) -> tuple[list[Expr], Expr]:
    """`value` as `guards ? rest : otherwise`."""
    guards: list[Expr] = []
    while isinstance(value, Select) and otherwise in (value.then, value.otherwise):
        taken = value.otherwise is otherwise
        guards += conjuncts(value.condition if taken else negation(value.condition))
        value = value.then if taken else value.otherwise
    return guards, value


def guarded_nodes(root: Expr) -> Iterator[tuple[Expr, list[Expr]]]:
    """Each node, with the conditions on every path to it."""
    guards: dict[Expr, list[Expr]] = {root: []}
    for node in reversed(list(walk.nodes(root))):
        extra: list[list[Expr]] = [[]] * len(node.children)
        if isinstance(node, Select):
            extra[1:] = map(conjuncts, (node.condition, negation(node.condition)))
        for child, more in zip(node.children, extra):
            found = guards[node] + more
            guards[child] = [c for c in guards[child] if c in found] if child in guards else found
        yield node, guards[node]


def is_positional(condition: Expr) -> bool:
    """Whether it depends only on indices, scalars and integer data, and may be evaluated anywhere."""
    return walk.is_harmless(condition) and not any(node.dtype.is_float for node in walk.nodes(condition))


def limits(position: Expr, over: Range) -> list[Expr]:
    """The conditions for a position to lie in the range. An end that is a minimum or maximum gives several."""
    found = [build.le(lo, position) for lo in _alternatives(over.lo, "max")]
    found += [build.lt(position, hi) for hi in _alternatives(over.hi, "min")]
    return [condition for condition in found if condition is not build.TRUE]


def _alternatives(end: Expr, name: str) -> list[Expr]:
    """Cuts only where the sides depend on different variables: a clamp stays whole."""
    match end:
        case Op(op, (a, b)) if op == name and all(map(walk.variables, (a, b))):
            return [*_alternatives(a, name), *_alternatives(b, name)]
    return [end]


def box_length(over: Range) -> int:
    """Of the axis that holds all of the range. It starts at 0 if it can, so that subscripts stay bare and aligned."""
    least, most = over.index.bounds
    return over.index.extent if over.constant else most + 1 - min(0, least)


def box_of(ranges: Sequence[Range]) -> tuple[tuple[Var, ...], dict[Expr, Expr], list[Expr]]:
    """Axes that hold the ranges, each old index in terms of them, and the conditions for a point to be in them."""
    axes = [r.index if r.constant else axis(r.index.name, box_length(r)) for r in ranges]
    moved = [(r, build.add(build.subscript(a), min(0, r.index.bounds[0]))) for r, a in zip(ranges, axes)]
    given: dict[Expr, Expr] = {r.index: position for r, position in moved if position is not r.index}
    conditions = [c for r, position in moved if not r.constant for c in limits(position, r)]
    return tuple(a for a in axes if a.extent != 1), given, walk.rewrite_all(conditions, given=given)


def as_box(reduction: Reduce) -> Reduce:
    """Over constant ranges, with a guard that leaves out the same terms. It gives no position."""
    axes, given, conditions = box_of(reduction.ranges)
    moved, guard = reduction.rewritten(given=given), build.both(*conditions)
    value = build.select(guard, moved.value, identity(reduction.op, reduction.value.dtype))
    online = moved.online if guard is build.TRUE else None
    return replace(moved, ranges=tuple(map(Range.of, axes or [axis("k", 1)])), value=value, online=online)


def solved(index: Var, condition: Expr) -> tuple[Expr | None, Expr | None] | None:
    """The `lo` and `hi` for which a linear comparison is exactly `lo <= index < hi`. Either may be absent."""
    condition = _without_overflow(condition) or condition
    if not isinstance(condition, Op) or condition.name not in ("lt", "le", "eq") or condition.args[0].dtype is not I64:
        return None
    form = build.linear(condition.args[0]) - build.linear(condition.args[1])
    factor = form.terms.get(index, 0)
    rest = form - Linear({index: factor})
    if not factor or any(walk.mentions(term, [index]) for term in rest.terms):
        return None

    def after(last: Expr) -> Expr:
        """A scalar that stands for "no limit" may be the greatest integer."""
        return build.add(build.op("min", last, index.bounds[1]) if last.bounds[1] == I64.limits[1] else last, 1)

    size, limit, strict = abs(factor), (rest * (-1 if factor > 0 else 1)).expr(), condition.name == "lt"
    above, below = build.div_up(limit, size), after(build.div(limit, size))
    if condition.name == "eq":
        return above, below
    return (None, above if strict else below) if factor > 0 else (below if strict else above, None)


def _without_overflow(node: Expr) -> Expr | None:
    """A rule for comparisons. `k - m < u` is solved as `k < u + m`, so `u` is clamped far beyond any index."""
    if not isinstance(node, Op) or node.name not in ("lt", "le", "eq") or node.args[0].dtype is not I64:
        return None
    form = build.linear(node.args[0]) - build.linear(node.args[1])
    wide = [term for term in form.terms if max(map(abs, term.bounds)) > _FAR]
    if len(wide) != 1 or abs(form.terms[wide[0]]) != 1 or all(isinstance(e, Var | Load) for e in node.args):
        return None
    return walk.substitute(node, {wide[0]: build.op("min", build.op("max", wide[0], -_FAR), _FAR)})


def clipped(over: Range, conditions: Iterable[Expr], unknown: Sequence[Var] = ()) -> tuple[Range, list[Expr]]:
    """The range within those conditions that bound its index and mention none of `unknown`, and the other conditions.

    Both ends stay within the old ones.
    """
    lo, hi, rest = over.lo, over.hi, []
    others = [index for index in unknown if index is not over.index]
    for condition in conditions:
        usable = walk.is_harmless(condition) and not walk.mentions(condition, others)
        ends = solved(over.index, condition) if usable else None
        if ends is None:
            rest.append(condition)
            continue
        lo = lo if ends[0] is None else build.op("max", lo, build.op("min", ends[0], over.hi.bounds[1]))
        hi = hi if ends[1] is None else build.op("min", hi, build.op("max", ends[1], over.lo.bounds[0]))
    return Range(over.index, lo, hi), rest


@dataclass(frozen=True)
class Tile:
    """Any point of a tile: `point` is in terms of the `hidden` axes, and is real where `inside` holds."""

    point: Mapping[Expr, Expr]
    hidden: tuple[Var, ...] = ()
    inside: tuple[Expr, ...] = ()

    def along(self, axes: Sequence[Var], first: Expr, length: int, end: Operand) -> Tile:
        """With one more side: `length` flat positions of the axes from `first`, as far as `end`."""
        own = axis("own", length)
        position = build.add(first, own)
        point = dict(self.point)
        point.update(zip(axes, build.unflatten(position, extents(axes))))
        return Tile(point, (*self.hidden, own), (*self.inside, build.lt(position, end)))

    def points(self, conditions: Iterable[Expr], varying: Sequence[Var] = ()) -> Points:
        """Those at which the conditions hold."""
        moved = walk.rewrite_all(conditions, _without_overflow, self.point)
        return Points((*self.hidden, *varying), [*moved, *self.inside])

    def nowhere(self, conditions: Iterable[Expr]) -> Expr:
        """True only if the conditions hold at none of the points."""
        with contextlib.suppress(budget.TooHard), budget.bounded():
            return self.points(conditions).is_empty(self.hidden)
        return build.FALSE

    def hull(self, index: Var, conditions: Sequence[Expr], free: Sequence[Var] = ()) -> Range:
        """A range of an axis outside which the conditions fail at all the points, for any values of `free`.

        A comparison that is the same all over the tile is met exactly.
        """
        moving = [a for a, at in self.point.items() if isinstance(a, Var) and walk.mentions(at, self.hidden)]
        over, rest = clipped(Range.of(index), conditions, (*moving, *free))
        over = Range(index, *walk.rewrite_all([over.lo, over.hi], given=self.point))
        rest = [c for c in rest if is_positional(c) and walk.mentions(c, [index])]
        if not rest:
            return over
        with contextlib.suppress(budget.TooHard), budget.bounded():  # a wider range only costs time
            lo, hi = self.points(rest, (index, *free)).interval(index, (*self.hidden, *free))
            return clipped(over, [build.le(lo, index), build.lt(index, hi)])[0]
        return over


def hull(index: Var, conditions: Sequence[Expr]) -> Range:
    """A range of an axis outside which the conditions fail."""
    return Tile({}).hull(index, conditions)


@functools.lru_cache(maxsize=256)
def implies(given: tuple[Expr, ...], condition: Expr) -> bool:
    if condition is build.TRUE or condition in given:
        return True
    known = [c for c in given if is_positional(c)]
    return condition is not build.FALSE and is_positional(condition) and Points((), [*known, negation(condition)]).never


def assuming(given: Sequence[Expr], e: Expr) -> Expr:
    """`e` without the guards that the conditions decide."""
    indices = walk.variables(*given)
    tests = [part for node in walk.nodes(e) if isinstance(node, Select) for part in conjuncts(node.condition)]
    decided: dict[Expr, Expr] = {}
    for test in [t for t in dict.fromkeys(tests) if walk.mentions(t, indices)][:_MOST_TESTED]:
        if implies(tuple(given), test):
            decided[test] = build.TRUE
        elif implies(tuple(given), negation(test)):
            decided[test] = build.FALSE
    return walk.substitute(e, decided)


def has_terms(ranges: Sequence[Range]) -> Expr:
    """Whether independent ranges have a point."""
    return walk.rewrite(build.both(*(build.lt(r.lo, r.hi) for r in ranges)), walk.unchecked)


def are_independent(ranges: Sequence[Range]) -> bool:
    return not any(walk.mentions(end, [r.index for r in ranges]) for end in bounds_of(ranges))


def in_bounds_only(e: Expr) -> Expr | None:
    """`e`, safe to evaluate where a guard above it is false; `None` if that could report a false error."""

    def guard(node: Expr) -> Expr | None:
        return build.select(build.both(*load_limits(node)), node, 0) if isinstance(node, Load) else None

    return None if walk.has_checks(e) else walk.rewrite(e, guard)


def load_limits(load: Load) -> list[Expr]:
    """The conditions for it to be in bounds."""
    ends = (end for s, n in zip(load.subscripts, load.tensor.shape) for end in build.within(s, 0, n))
    return [end for end in ends if end is not build.TRUE]
