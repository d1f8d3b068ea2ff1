"""Legalization for the printer: rewrites a flat program into the part of the IR that TC can express.

TC has no checks to write down and no predicate on a write, and wants to see for itself that `=` writes no element
twice.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

from tc.ir import build, trips, walk
from tc.ir.continuing import rejoined
from tc.ir.dtypes import BOOL, I32, I64
from tc.ir.expr import Cast, Check, Const, Expr, Op, Select, Site, Tensor, Var, numbered_axes
from tc.ir.program import Carry, Flag, Loop, Map, Node, Statement, Update, any_of, identity


def legalize(body: Sequence[Node], hidden: Container[str]) -> list[Node]:
    """The statements in printable form. `hidden` names the built-ins that cannot be used, such as `min` and `max`."""
    legal: list[Node] = []
    for node in body:
        if isinstance(node, Loop):
            legal += _with_one_flag(replace(node, body=tuple(legalize(node.body, hidden))))
            continue
        assert isinstance(node, Statement), "only an inlined program can be printed"
        tables = {(check.site, check.extent): Tensor("inside", BOOL, (check.extent,)) for check in _unrepeated(node)}
        legal += [Map(table, numbered_axes(table.shape), build.TRUE, node.origin) for table in tables.values()]
        plain = _unchecked(node, hidden, tables)
        legal += _update(plain) if isinstance(plain, Update) else [plain]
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


def _substituted(update: Update, index: Var, value: Expr) -> Update:
    return update.rewritten(given={index: value})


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
