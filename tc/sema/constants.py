"""The constants at the top of a file."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping

from tc.diagnostics import MAX_NESTING, CompileError
from tc.ir.words import CONSTANTS, PI
from tc.sema.definitions import Constant, Definition, Scope
from tc.sema.nodes import TK_CALL
from tc.sema.resolve import resolve
from tc.sema.wording import suggestion
from tc.syntax import tree

_RESULT = "the value"  # no name that an author can write
_RULE = "a constant is made of literals, built-ins and other constants"


def settle(constants: Mapping[str, Constant], scope: Scope) -> list[Definition]:
    """Resolves each after those that it uses. Gives a def for each that computes it, to be checked as any other is."""
    uses = {name: _used(constant, scope) for name, constant in constants.items()}
    graph = {constants[name]: used for name, used in uses.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        cycle: list[Constant] = error.args[1][:0:-1]
        first = cycle.index(min(cycle, key=lambda constant: constant.syntax.span.start))
        path = " -> ".join(constant.syntax.name.id for constant in (*cycle[first:], *cycle[: first + 1]))
        raise CompileError.at(
            cycle[first].syntax.span, f"this constant is defined in terms of itself: {path}"
        ) from None
    return [_resolved(constant, graph[constant], scope) for constant in order if constant in graph]


def _used(constant: Constant, scope: Scope) -> list[Constant]:
    found = []
    for node in tree.walk(constant.syntax.value):
        if isinstance(node, tree.AxisLength | tree.Subscripted):
            raise CompileError.at(node.span, f"{_RULE}, so it has no tensors")
        if isinstance(node, tree.Name):
            if isinstance(other := scope.get(node.id), Constant):
                found.append(other)
            elif other or node.id not in (*CONSTANTS, PI):
                raise CompileError.at(node.span, f"{_RULE}, and `{node.id}` is none{suggestion(node.id, scope)}")
    return found


def _resolved(constant: Constant, used: list[Constant], scope: Scope) -> Definition:
    span, name, value = constant.syntax.span, constant.syntax.name, constant.syntax.value
    constant.depth = 1 + max((other.depth for other in used), default=0)
    if constant.depth > MAX_NESTING:
        raise CompileError.at(span, f"this constant goes through more than {MAX_NESTING} levels of other constants")
    statement = tree.Assignment(span, (tree.Target(name.span, tree.Name(name.span, _RESULT), None),), "=", value, ())
    syntax = tree.Def(span, name, (), (), (tree.Result(name.span, _RESULT, None),), (statement,))
    definition = Definition(syntax, lambda syntax: resolve(syntax, scope))
    (resolved,) = definition.body.statements
    assert isinstance(resolved, tree.Assignment)
    for call in (node for node in tree.walk(resolved.value) if isinstance(node, TK_CALL)):
        raise CompileError.at(call.span, f"{_RULE}, and `{call.name}` is a def")
    constant.value = resolved.value
    return definition
