"""Walks down through calls and loops, gathering their statements."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tc.diagnostics import Origin
from tc.inline import lineages
from tc.inline.loops import flatten_loop
from tc.inline.scope import Scope, Window, fresh
from tc.inline.statements import define, overwrite, place, solid, updatable
from tc.ir import build, descent, walk
from tc.ir.descent import Descent
from tc.ir.expr import Cast, Expr, Load, Tensor, Var, axes_for
from tc.ir.program import Call, Loop, Map, Node, Program, View, copied


def inline(program: Program) -> Program:
    """The same program with no `Call`, and with the same parameters."""
    scope = Scope([], in_place=lineages.in_place(program))
    for parameter in program.parameters:
        if isinstance(parameter, Var):
            scope.scalars[parameter] = parameter
        else:
            scope.windows[parameter] = Window.whole(parameter)
    descent.finish(_body(scope, program.body))

    def last(tensor: Tensor) -> Tensor:
        return solid(scope, scope.windows[tensor], program.origin).tensor

    results = tuple((name, last(tensor)) for name, tensor in program.results)
    updates = tuple((parameter, last(final)) for parameter, final in program.updates)
    return replace(program, body=tuple(scope.body), results=results, updates=updates)


def _body(scope: Scope, body: Sequence[Node]) -> Descent[None]:
    returned = {result for node in body if isinstance(node, Call) for result in node.results}
    for node in reversed(body):
        if isinstance(node, Map) and (source := copied(node)) and source in returned:
            scope.names[source] = scope.names.get(node.target, node.target.name)
    for node in body:
        if isinstance(node, Call):
            yield _call(scope, node)
        elif isinstance(node, Loop):
            yield flatten_loop(scope, node, _body)
        else:
            scope.windows[node.target] = place(scope, node)


def _scalar(scope: Scope, parameter: Var, value: Expr, origin: Origin) -> Expr:
    """Integers stay expressions, for subscripts to be analysed. Other work is done once, as a statement."""
    plain = isinstance(value.value if isinstance(value, Cast) else value, Load) or not value.children
    if (plain or value.dtype.is_integer) and not walk.has_checks(value):
        return value
    return scope.read(define(scope, parameter.name, (), value, origin), ())


def _call(scope: Scope, call: Call) -> Descent[None]:
    callee, origin = call.callee, scope.origin(Origin(call.site.span))
    axes = fresh(call.axes)
    indices: dict[Expr, Expr] = dict(zip(call.axes, axes))
    views = call.updated_views
    (predicate,) = scope.flat([call.predicate], indices)
    if predicate is build.FALSE or not all(a.extent for a in axes):
        for result in call.results:
            zero = build.const(0, result.dtype)
            scope.windows[result] = define(scope, result.name, axes_for(result.shape), zero, origin)
        scope.windows.update({update: scope.windows[view.tensor] for update, view in zip(call.updates, views)})
        return

    for update, view in zip(call.updates, views):
        scope.windows[update] = updatable(scope, view.tensor, update, origin)
    guard = build.both(*build.conjuncts(scope.guard), *build.conjuncts(predicate))
    caller = replace(scope, mapped=(*scope.mapped, *axes), guard=guard)
    inner = Scope(scope.body, (*scope.calls, call.site), caller.mapped, guard, in_place=lineages.in_place(callee))
    inner.names.update({own: scope.names[r] for r, (_, own) in zip(call.results, callee.results) if r in scope.names})
    written = {parameter: update for (parameter, _), update in zip(callee.updates, call.updates)}
    for parameter, argument in zip(callee.parameters, call.arguments):
        if isinstance(parameter, Var):
            assert isinstance(argument, Expr)
            (value,) = caller.flat([argument], indices)
            inner.scalars[parameter] = _scalar(caller, parameter, value, origin)
        else:
            assert isinstance(argument, View)
            viewed = replace(argument, tensor=written.get(parameter, argument.tensor))
            inner.windows[parameter] = caller.view(viewed, indices)

    yield _body(inner, callee.body)

    for result, (_, tensor) in zip(call.results, callee.results):
        scope.windows[result] = _result(inner.windows[tensor], axes, predicate)
    for parameter, final in callee.updates:
        window = inner.windows[final]
        if final not in inner.in_place:
            window = overwrite(inner, inner.windows[parameter], window, origin)
        before = scope.windows[written[parameter]]
        scope.windows[written[parameter]] = replace(before, tensor=window.tensor, mapped=window.mapped)


def _result(window: Window, axes: tuple[Var, ...], predicate: Expr) -> Window:
    """The callee's result as its caller sees it, with the axes that mapped the call as its first."""
    outer = tuple(a for a in window.mapped if a not in axes)
    subscripts = (*window.mapped[len(outer) :], *window.subscripts)
    return Window(window.tensor, outer, (*axes, *window.axes), subscripts, build.both(predicate, window.mask))
