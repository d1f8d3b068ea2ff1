"""Puts one statement of a callee into the flat program."""

from dataclasses import replace

from tc.diagnostics import Origin
from tc.inline.scope import Scope, Window, fresh
from tc.ir import build
from tc.ir.expr import Expr, Tensor, Var, extents
from tc.ir.program import Map, Range, Reduce, Statement, Update, copied


def define(scope: Scope, name: str, axes: tuple[Var, ...], value: Expr, origin: Origin, *also: Expr) -> Window:
    """A new tensor, with the mapped axes that `value` and `also` depend on."""
    mapped = scope.mapped_in(value, *also)
    target = Tensor(name, value.dtype, extents((*mapped, *axes)))
    scope.body.append(Map(target, (*mapped, *axes), value, origin))
    return Window.whole(target, mapped, axes)


def solid(scope: Scope, window: Window, origin: Origin, *mapped: Var) -> Window:
    """The same value as a whole tensor that has at least these mapped axes."""
    if window.is_whole and set(mapped) <= set(window.mapped):
        return window
    axes = fresh(window.axes)
    value = scope.read(window, axes)
    return define(scope, window.tensor.name, axes, value, replace(origin, name=""), *window.mapped, *mapped)


def widened(scope: Scope, window: Window, origin: Origin, *mapped: Var) -> Window:
    """The same window, on a tensor that has at least these mapped axes."""
    wide = solid(scope, Window.whole(window.tensor, window.mapped), origin, *mapped)
    return replace(window, tensor=wide.tensor, mapped=wide.mapped)


def updatable(scope: Scope, tensor: Tensor, successor: Tensor, origin: Origin) -> Window:
    """The window through which `tensor` becomes `successor`: the caller's own if that is an `inout` value."""
    window = scope.windows[tensor]
    return window if successor in scope.in_place else solid(scope, window, origin)


def write(scope: Scope, window: Window, update: Update) -> Window:
    """Applies `update`, whose expressions are flat but whose subscripts are the window's, where the guard holds."""
    element = window.narrowed((), update.subscripts)
    predicate = build.both(*build.conjuncts(scope.guard), *build.conjuncts(update.predicate))
    update = replace(update, subscripts=element.subscripts, predicate=predicate)
    window = widened(scope, window, update.origin, *scope.mapped_in(*update.expressions))
    target = replace(window.tensor)
    ranges = (*map(Range.of, window.mapped), *update.ranges)
    subscripts = tuple(map(build.subscript, (*window.mapped, *update.subscripts)))
    scope.body.append(replace(update, target=target, base=window.tensor, ranges=ranges, subscripts=subscripts))
    return replace(window, tensor=target)


def overwrite(scope: Scope, window: Window, value: Window, origin: Origin) -> Window:
    if window.is_whole and scope.guard is build.TRUE:
        return solid(scope, value, origin)
    axes = fresh(value.axes)
    ranges = tuple(map(Range.of, axes))
    return write(scope, window, Update(window.tensor, window.tensor, ranges, axes, scope.read(value, axes), origin))


def place(scope: Scope, statement: Statement) -> Window:
    """What stands for the statement's target from now on."""
    origin = scope.origin(statement.origin)
    name = scope.names.get(statement.target, statement.target.name)
    if isinstance(statement, Update):
        return _update(scope, statement, origin)
    if source := copied(statement):
        return scope.windows[source]
    axes = fresh(statement.axes)
    indices: dict[Expr, Expr] = dict(zip(statement.axes, axes))
    if isinstance(statement, Map):
        return define(scope, name, axes, scope.flat([statement.value], indices)[0], origin)
    ranges = scope.ranges(statement.ranges, indices)
    flat = replace(statement, ranges=ranges, value=scope.flat([statement.value], indices)[0], origin=origin)
    mapped = scope.mapped_in(*flat.expressions)
    target = Tensor(name, statement.target.dtype, extents((*mapped, *axes)))
    scope.body.append(replace(flat, target=target, axes=(*mapped, *axes)))
    window = Window.whole(target, mapped, axes)
    if statement.gives_position:
        return _position(scope, window, flat, indices[statement.ranges[0].index])
    return window


def _position(scope: Scope, window: Window, search: Reduce, index: Expr) -> Window:
    """A range that became constant was moved to start at 0, which the answer must not show."""
    (moved,) = search.ranges
    if index is moved.index or not moved.index.extent:
        return window
    found = scope.read(window, window.axes)
    value = build.add(found, build.linear(index).constant)
    value = build.select(build.lt(found, 0), -1, value) if search.op == "argsort" else value
    return define(scope, window.tensor.name, window.axes, value, search.origin)


def _update(scope: Scope, update: Update, origin: Origin) -> Window:
    indices: dict[Expr, Expr] = {}
    ranges = scope.ranges(update.ranges, indices)
    value, predicate, *subscripts = scope.flat([update.value, update.predicate, *update.subscripts], indices)
    flat = Update(update.target, update.base, ranges, tuple(subscripts), value, origin, predicate, update.op)
    return write(scope, updatable(scope, update.base, update.target, origin), flat)
