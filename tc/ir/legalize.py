"""Legalization for the printer: rewrites a flat program into the part of the IR that TC can express.

TC has no checks to write down, no predicate on a write, no bounds on a written index that depend on other indices or
on data, and wants to see for itself that `=` writes no element twice.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.diagnostics import CompileError
from tc.ir import build, trips, walk
from tc.ir.continuing import rejoined
from tc.ir.dtypes import BOOL, I32, I64
from tc.ir.expr import Cast, Check, Const, Expr, Load, Op, Select, Site, Tensor, Var, axis, extents, numbered_axes
from tc.ir.program import Carry, Flag, Loop, Map, Node, Range, Reduce, Statement, Update, any_of, bounds_of, identity

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "mod", "neg", "min", "max"})


def legalize(body: Sequence[Node], hidden: Container[str]) -> list[Node]:
    """The statements in printable form. `hidden` names the built-ins that cannot be used, such as `min` and `max`."""
    legal: list[Node] = []
    for node in body:
        if isinstance(node, Loop):
            legal += _with_one_flag(replace(node, body=tuple(legalize(node.body, hidden))))
            continue
        assert isinstance(node, Statement), "only an inlined program can be printed"
        statement = _rectangular(node) if isinstance(node, Update) else node
        tables = {
            (check.site, check.extent): Tensor("inside", BOOL, (check.extent,)) for check in _unrepeated(statement)
        }
        legal += [Map(table, numbered_axes(table.shape), build.TRUE, node.origin) for table in tables.values()]
        plain = _unchecked(statement, hidden, tables)
        legal += _update(plain) if isinstance(plain, Update) else _bounded(plain)
    return rejoined(legal)


def _with_one_flag(loop: Loop) -> list[Node]:
    """`while` tests a scalar, so a mapped loop goes on while any of its points does."""
    if not (flag := loop.flag) or not flag.current.shape:
        return [loop]
    first, again = (any_of(tensor, loop.origin) for tensor in (flag.initial, flag.next))
    carries = [Carry(**vars(carry)) for carry in loop.carries]
    carries.append(Flag(first.target, replace(first.target), again.target, replace(first.target)))
    return [first, replace(loop, carries=tuple(carries), body=(*loop.body, again))]


def _unrepeated(statement: Statement) -> list[Check]:
    """The checks that no access of the statement would make again, such as those against the end of a view."""
    places = [(load.tensor, load.subscripts) for load in walk.loads(*statement.expressions)]
    places += [(statement.base, statement.subscripts)] if isinstance(statement, Update) else []
    reached = [pair for tensor, subscripts in places for pair in zip(subscripts, tensor.shape)]

    def meets(subscript: Expr, check: Check) -> bool:
        least, most = build.sub(subscript, check.value).bounds
        return least <= 0 <= most and most - least < max(1, check.extent)

    checks = [node for node in walk.nodes(*statement.expressions) if isinstance(node, Check)]
    return [c for c in checks if not any(extent == c.extent and meets(s, c) for s, extent in reached)]


def _unchecked(statement: Statement, hidden: Container[str], tables: Mapping[tuple[Site, int], Tensor]) -> Statement:
    """A check with a table becomes a read of that, which is all true."""

    def rule(node: Expr) -> Expr | None:
        match node:
            case Check(value, extent, site):
                return build.load(tables[site, extent], [value]) if (site, extent) in tables else build.TRUE
            case Op("min" | "max" as name, (a, b)) if name in hidden:
                wins = build.op("lt" if name == "min" else "gt", a, b)
                return build.select(build.either(wins, build.op("ne", a, a)) if a.dtype.is_float else wins, a, b)
        return None

    def unfoldable(node: Expr) -> Expr | None:
        """The select that checks a range's end has equal sides, and would fold away with its checks."""
        if isinstance(node, Select) and node.then is node.otherwise and node.dtype is I64:
            return build.select(node.condition, node.then, build.add(node.then, build.cast(node.condition, I64)))
        return None

    return statement.rewritten(unfoldable).rewritten(rule)


def _arithmetic(node: Expr) -> bool:
    if node.dtype.is_float or node.dtype is BOOL:
        return False
    return isinstance(node, Var | Const | Cast) or (isinstance(node, Op) and node.name in _ARITHMETIC)


def _bounded(statement: Map | Reduce) -> list[Statement]:
    """A bound that is more than arithmetic on integers, read or not, is worked out by a statement of its own."""
    if isinstance(statement, Map):
        return [statement]
    bounding = set(walk.variables(*bounds_of(statement.ranges)))
    if outer := tuple(r for r in statement.ranges if r.constant and r.index in bounding):
        # A bound may use only left-hand indices, so these are reduced afterwards.
        axes = (*statement.axes, *(r.index for r in outer))
        part = replace(statement.target, shape=extents(axes))
        first = replace(statement, target=part, axes=axes, ranges=tuple(r for r in statement.ranges if r not in outer))
        return [*_bounded(first), replace(statement, ranges=outer, value=build.load(part, axes))]
    before: list[Statement] = []

    def simple(end: Expr) -> Expr:
        if all(_arithmetic(n) or isinstance(n, Load) for n in walk.nodes(end, children=walk.outside_subscripts)):
            return end
        used = walk.variables(end)
        if any(r.index in used for r in statement.ranges):
            return end
        axes = tuple(a for a in statement.axes if a in used) or (axis("i", 1),)
        before.append(Map(Tensor("bound", end.dtype, extents(axes)), axes, end, statement.origin))
        return build.load(before[-1].target, axes)

    ranges = tuple(Range(r.index, simple(r.lo), simple(r.hi)) for r in statement.ranges)
    return [*before, replace(statement, ranges=ranges)]


def _substituted(update: Update, index: Var, value: Expr) -> Update:
    return update.rewritten(given={index: value})


def _rectangular(update: Update) -> Update:
    """Runs a range whose bounds are not size expressions as a longer one, under a predicate."""
    conditions = []
    for n in range(len(update.ranges)):
        old, indices = update.ranges[n], {r.index for r in update.ranges}
        if all(_arithmetic(node) and node not in indices for node in walk.nodes(old.lo, old.hi)):
            continue
        name, (least, most) = old.index.name, old.index.bounds
        if walk.has_checks(old.hi) and most - least < I32.limits[1]:  # its ends were clamped to an axis
            new = Range.of(axis(name, most - least + 1))
            value = build.add(new.index, least)
            conditions += build.within(value, old.lo, old.hi)[::-1]
        else:
            length = build.sub(old.hi, old.lo)
            limit = _limit(update, old.index, length)
            fixed = build.known(limit)
            new = Range.between(name, build.const(0), limit) if fixed is None else Range.of(axis(name, max(fixed, 0)))
            value = build.add(old.lo, new.index)
            conditions.append(build.lt(new.index, length))
        update = _substituted(update, old.index, value)
        update = replace(update, ranges=(*update.ranges[:n], new, *update.ranges[n + 1 :]))
    return replace(update, predicate=build.both(*conditions, update.predicate))


def _limit(update: Update, index: Var, length: Expr) -> Expr:
    indices = {r.index for r in update.ranges}
    if limit := trips.linear_limit(length, lambda scalar: scalar not in indices):
        return limit
    assumed = set(build.conjuncts(update.predicate))
    checked = trips.checked_limit(index, update.expressions, assumed, lambda term: index not in walk.variables(term))
    if checked is None:
        raise CompileError.at(update.origin, f"this cannot be printed without calls: {index.name} has no known limit")
    return build.const(checked)


def _update(update: Update) -> Iterator[Statement]:
    for single in [r.index for r in update.ranges if r.constant and r.index.extent == 1]:
        update = _substituted(update, single, build.const(0))
        update = replace(update, ranges=tuple(r for r in update.ranges if r.index is not single))
    predicate, base = update.predicate, update.base
    always = predicate is build.TRUE
    never = predicate is build.FALSE or any(r.constant and not r.index.extent for r in update.ranges)
    inside = build.in_bounds(update.subscripts, base.shape)
    if never or not (base.size or always):
        axes = numbered_axes(base.shape)
        yield Map(update.target, axes, build.load(base, axes), update.origin)
    elif update.op:
        nothing = build.const(-0.0, base.dtype) if update.op == "add" else identity(update.op, base.dtype)
        subscripts = update.subscripts if inside else tuple(build.select(predicate, s, 0) for s in update.subscripts)
        value = build.select(predicate, update.value, nothing)
        yield replace(update, subscripts=subscripts, value=value, predicate=build.TRUE)
    elif (always and _affine(update)) or ((always or inside) and _one_to_one(update)):
        value = build.select(predicate, update.value, build.load(base, update.subscripts))
        yield replace(update, value=value, predicate=build.TRUE)
    else:
        yield from _by_scatter(update)


def _by_scatter(update: Update) -> Iterator[Statement]:
    """Scatters the values, and marks where they went, with `max`: it keeps every value as it is."""
    base, axes = update.base, numbered_axes(update.base.shape)
    wide = base.dtype.numeric
    reads = []
    for name, value in (("written", build.const(1, I32)), (f"new_{base.name}", build.cast(update.value, wide))):
        empty, filled = (Tensor(name, value.dtype, base.shape) for _ in range(2))
        yield Map(empty, axes, identity("max", value.dtype), update.origin)
        yield from _update(replace(update, target=filled, base=empty, value=value, op="max"))
        reads.append(build.load(filled, axes))
    value = build.select(build.eq(reads[0], 1), build.cast(reads[1], base.dtype), build.load(base, axes))
    yield Map(update.target, axes, value, update.origin)


def _affine(update: Update) -> bool:
    """Whether the subscripts are affine. Sema can then prove, as the IR promises, that no element is written twice."""

    def affine(node: Expr) -> bool:
        if isinstance(node, Op):
            return node.name in ("add", "sub") or (
                node.name in ("mul", "div", "mod") and isinstance(node.args[1], Const)
            )
        return isinstance(node, Var | Const) or (isinstance(node, Cast) and not node.wraps)

    nodes = set(walk.nodes(*update.subscripts))
    return all(map(affine, nodes)) and all(r.index in nodes for r in update.ranges)


def _one_to_one(update: Update) -> bool:
    """Whether each index can be read off one subscript, as a digit in a sum of multiples of indices and scalars."""
    unknown = {r.index for r in update.ranges}
    forms = [build.linear(s).terms for s in update.subscripts if trips.is_linear(s, lambda _: True)]
    while unknown:
        for terms in forms:
            spans = {t: abs(factor) * (t.bounds[1] - t.bounds[0]) for t, factor in terms.items() if t in unknown}
            if found := [t for t in spans if abs(terms[t]) > sum(spans.values()) - spans[t]]:
                unknown.difference_update(found)
                break
        else:
            return False
    return True
