"""Ends a `while` loop that has run off the end of a tensor.

A read that fails its check gives 0, so the condition might hold up to a limit that the author never meant to reach.
"""

from __future__ import annotations

from collections.abc import Sequence

from tc.inline.scope import Scope
from tc.inline.statements import define
from tc.ir import build, walk
from tc.ir.expr import Check, Expr, Select, Tensor, Var
from tc.ir.program import Node, Statement, Update, bounds_of, domain, writes


def survives(scope: Scope, step: Var, carried: Sequence[Tensor], mapped: Sequence[Var]) -> Expr:
    """Whether the checks that move from step to step have passed, at the first and last point of each statement.

    `scope.body` is the loop's. Each test goes before its statement, which may overwrite what the test reads.
    """
    body: list[Node] = [*scope.body]
    changing: set[Tensor | Var] = {step, *carried, *(tensor for node in body for tensor in writes(node))}
    scope.body.clear()
    tests = []
    for node in body:
        if isinstance(node, Statement) and walk.has_checks(*node.expressions):
            test = _at_corners(node, changing, mapped)
            if test is not build.TRUE:
                tests.append(scope.read(define(scope, "inside", (), test, node.origin, *mapped), ()))
        scope.body.append(node)
    return build.both(*tests)


def _at_corners(statement: Statement, changing: set[Tensor | Var], mapped: Sequence[Var]) -> Expr:
    own = [r for r in domain(statement) if r.index not in mapped]
    if any(r.constant and not r.index.extent for r in own):
        return build.TRUE
    if varying := [r for r in own if not r.constant]:
        roots = bounds_of(varying[:1])
    elif isinstance(statement, Update):
        roots = [build.select(statement.predicate, e, 0) for e in (statement.value, *statement.subscripts)]
    else:
        roots = [statement.value]
    test = _passes(roots, changing)
    corners = ({r.index: build.const(r.index.bounds[end]) for r in own if r.constant} for end in (0, 1))
    return build.both(*(walk.substitute(test, corner) for corner in corners))


def _passes(roots: Sequence[Expr], changing: set[Tensor | Var]) -> Expr:
    """Whether evaluating them fails none of the checks that depend on something `changing`."""
    found: dict[Expr, Expr] = {}
    for node in walk.nodes(*roots, children=lambda e: [child for child in e.children if child.checked]):
        parts = [found.get(child, build.TRUE) for child in node.children]
        if isinstance(node, Select):
            parts[1:] = [build.select(walk.rewrite(node.condition, walk.unchecked), *parts[1:])]
        elif isinstance(node, Check) and not changing.isdisjoint([*walk.variables(node), *walk.tensors(node)]):
            parts.append(walk.rewrite(node, walk.unchecked))
        found[node] = build.both(*parts)
    return build.both(*(found[root] for root in roots))
