"""Turns a reduction over a prefix or a suffix, which takes quadratic time, into a loop that the devices run as a scan.

S(t) +=! X(u) where u in 0:t + 1        =>        for t { total += X(t)  S(t) = total }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tc.analysis.scans import SHORTEST
from tc.ir import build, walk
from tc.ir.dtypes import I64
from tc.ir.expr import Expr, Load, Op, Select, Tensor, Var, axis, extents
from tc.ir.program import (
    Carry,
    Loop,
    Map,
    Node,
    Program,
    Range,
    Reduce,
    Step,
    Update,
    bounds_of,
    identity,
    origins,
    reads,
    steps,
    volume,
)

_LONGEST = (1 << 31) - 1  # past this, a bound that comes from data has only its type to limit it


@dataclass(frozen=True)
class _Prefix:
    """Each step of `along` in its `direction` adds one value of `index`, the `edge`, to those that are reduced."""

    along: Var
    direction: int
    index: Var
    edge: Expr
    upwards: bool  # the edge is the greatest value
    term: Expr  # where `conditions` hold. Neither mentions `along`
    conditions: tuple[Expr, ...]
    others: tuple[Range, ...]
    scale: Op | None  # the whole term, if it has a factor that leaves the sum


def scan_prefixes(program: Program) -> Program:
    return replace(program, body=tuple(_region(program.body, program.outputs)))


def _region(body: Iterable[Node], needed: Sequence[Tensor]) -> Iterator[Step]:
    members = list(steps(body))
    if not any(isinstance(step, Loop) or (isinstance(step, Reduce) and _prefix(step)) for step in members):
        yield from members
        return
    readers = defaultdict(list)
    for step in members:
        for tensor in reads(step):
            readers[tensor].append(step)
    waiting: dict[Step, tuple[Reduce, _Prefix]] = {}
    for step in members:
        if step in waiting:
            assert isinstance(step, Map)
            yield from _as_loop(*waiting[step], step)
        elif isinstance(step, Loop):
            yield replace(step, body=tuple(_region(step.body, [carry.next for carry in step.carries])))
        elif isinstance(step, Reduce) and (prefix := _prefix(step)):
            users = readers[step.target]
            if step.target not in needed and len(users) == 1 and users[0] not in waiting and _finishes(users[0], step):
                waiting[users[0]] = step, prefix
            else:
                yield from _as_loop(step, prefix)
        else:
            yield step


def _finishes(step: Step, reduction: Reduce) -> bool:
    """Whether the step needs each element only at its own point, so that the loop can store it instead."""
    if not isinstance(step, Map) or step.target.shape != reduction.target.shape:
        return False
    return all(e is build.load(e.tensor, step.axes) for e in walk.loads(step.value) if e.tensor is reduction.target)


def _ends(bound: Expr, name: str) -> list[Expr]:
    """The operands of nested `min`s or `max`s."""
    if isinstance(bound, Op) and bound.name == name:
        return [end for operand in bound.args for end in _ends(operand, name)]
    return [bound]


def _prefix(reduction: Reduce) -> _Prefix | None:
    if reduction.gives_position:
        return None
    term, guards = reduction.value, []
    nothing = identity(reduction.op, term.dtype)
    while isinstance(term, Select) and nothing in (term.then, term.otherwise):
        kept = term.otherwise is nothing
        guards += build.conjuncts(term.condition if kept else build.op("not", term.condition))
        term = term.then if kept else term.otherwise
    for r in reduction.ranges:
        others = tuple(other for other in reduction.ranges if other is not r)
        if (r.constant and not guards) or any(walk.mentions(end, [r.index]) for end in bounds_of(others)):
            continue
        if any(walk.mentions(end, [other.index for other in others]) or end.checked for end in (r.lo, r.hi)):
            continue
        if volume([r]) > _LONGEST:
            continue
        # The index's own interval may have shown a bound to hold, so these must not be folded.
        inside = [Op("le", (lo, r.index)) for lo in _ends(r.lo, "max")]
        inside += [Op("lt", (r.index, hi)) for hi in _ends(r.hi, "min")]
        for along in (a for a in reduction.axes if a.extent >= SHORTEST):
            moving = [c for c in dict.fromkeys((*inside, *guards)) if walk.mentions(c, [along])]
            if len(moving) != 1 or any(walk.mentions(end, [along]) for end in bounds_of(others)):
                continue
            found = _edge(moving[0], r.index, along)
            rest = tuple(c for c in (*inside, *guards) if c is not moving[0])
            plain = not others and all(build.remake(c, c.children) is build.TRUE for c in rest)
            own, scale = _without_factor(reduction, term, along) if plain else (term, None)
            if found and not walk.mentions(own, [along]):
                return _Prefix(along, found[2], r.index, found[0], found[1], own, rest, others, scale)
    return None


def _edge(condition: Expr, index: Var, along: Var) -> tuple[Expr, bool, int] | None:
    """The last value of `index` for which the condition holds, whether that is its greatest, and which way it grows."""
    if not (isinstance(condition, Op) and condition.name in ("lt", "le") and condition.args[0].dtype is I64):
        return None
    slack = build.linear(build.sub(build.sub(condition.args[1], condition.args[0]), int(condition.name == "lt")))
    if slack.terms.keys() != {index, along} or any(abs(factor) != 1 for factor in slack.terms.values()):
        return None
    sign = slack.terms[index]
    return build.sub(index, build.mul(slack.expr(), sign)), sign < 0, slack.terms[along]


def _without_factor(reduction: Reduce, term: Expr, along: Var) -> tuple[Expr, Op | None]:
    """Takes the divisor out of a running mean."""
    if reduction.op == "add" and isinstance(term, Op) and term.name in ("mul", "div") and term.dtype.is_float:
        indices = [r.index for r in reduction.ranges]
        for own, factor in [term.args, term.args[::-1]][: 1 + (term.name == "mul")]:
            if walk.mentions(factor, [along]) and not walk.mentions(factor, indices) and walk.is_harmless(factor):
                return own, term
    return term, None


def _as_loop(reduction: Reduce, prefix: _Prefix, finish: Map | None = None) -> Iterator[Step]:
    target, origin, along, index = reduction.target, reduction.origin, prefix.along, prefix.index
    columns = tuple(a for a in reduction.axes if a is not along)
    nothing = identity(reduction.op, target.dtype)
    step = axis(along.name, along.extent)
    position = step if prefix.direction > 0 else build.sub(along.extent - 1, step)
    edge = walk.substitute(prefix.edge, {along: position})

    def over(name: str, axes: Sequence[Var], ranges: Sequence[Range], at: Expr) -> Iterator[Step]:
        """The terms at `index = at`, reduced over `ranges`."""
        tests = walk.rewrite_all(prefix.conditions, given={index: at})
        value = build.select(build.both(*tests), walk.substitute(prefix.term, {index: at}), nothing)
        tensor = Tensor(f"{target.name}_{name}", target.dtype, extents(axes))
        if ranges:
            yield from _region(
                [replace(reduction, target=tensor, axes=tuple(axes), ranges=tuple(ranges), value=value)], ()
            )
        else:
            yield Map(tensor, tuple(axes), value, origin, reduction.absorbed)

    def result(made: Sequence[Step]) -> Tensor:
        return made[-1].carries[-1].final if isinstance(made[-1], Loop) else made[-1].target

    # What the first step already has, besides its own term.
    first = walk.substitute(edge, {step: build.const(0)}).bounds[0]
    lo, hi = (index.bounds[0], first) if prefix.upwards else (first + 1, index.bounds[1] + 1)
    if lo < hi:
        earlier = axis(index.name, hi - lo)
        start = list(over("start", columns, [Range.of(earlier), *prefix.others], build.add(earlier, lo)))
    else:
        start = [Map(Tensor(target.name, target.dtype, extents(columns)), columns, nothing, origin)]
    axes = tuple(step if a is along else a for a in reduction.axes)
    terms = list(over("terms", axes, prefix.others, edge))
    term = terms.pop().value if isinstance(terms[-1], Map) else build.load(result(terms), axes)  # type: ignore[union-attr]

    total = Carry(result(start), *(replace(result(start)) for _ in range(3)))
    stepped = Map(
        replace(total.next), columns, build.op(reduction.op, build.load(total.current, columns), term), origin
    )
    value = stepped.element
    if prefix.scale:
        scaled = walk.substitute(prefix.scale, {prefix.term: value})
        has_terms = build.le(index.bounds[0], edge) if prefix.upwards else build.le(edge, index.bounds[1])
        value = build.select(has_terms, walk.substitute(scaled, {along: position}), 0)
    written = tuple(position if a is along else build.subscript(a) for a in reduction.axes)
    if finish:
        own: dict[Expr, Expr] = dict(zip(finish.axes, written))
        value = walk.substitute(finish.value, {**own, Load(target, tuple(map(build.subscript, finish.axes))): value})
        target = finish.target
    stored = Carry(replace(target), replace(target), replace(target), target)
    ranges = tuple(Range.of(a) for a in columns if a.extent != 1)
    told = tuple(origins([reduction, *filter(None, [finish])]))
    body = (
        replace(stepped, absorbed=reduction.absorbed),
        Update(stored.next, stored.current, ranges, written, value, told[-1], absorbed=told[:-1]),
        Update(total.next, total.current, ranges, tuple(map(build.subscript, columns)), stepped.element, origin),
    )
    yield from (*terms, Map(stored.initial, reduction.axes, build.const(0, target.dtype), origin), *start)
    yield Loop(Range.of(step), (total, stored), body, origin)
